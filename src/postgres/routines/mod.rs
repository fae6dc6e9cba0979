//! Learns from the catalog which stored code may leave session state, so that a statement that reaches it is probed.
//!
//! `sources` has the SQL, and `catalog` keeps a copy of each `definition`. `graph` turns the copy into the [`Suspects`]
//! that the scan of a client's SQL looks for.
//!
//! There is no timer and no extra connection. A client that holds a backend between transactions calls
//! [`Routines::refresh`] when a poll is due, and so does the check of a backend that was used recently. An unused pool
//! asks nothing. Only a large read gets a task, which borrows a backend for one step at a time. Until it has finished,
//! every statement is suspect.

mod catalog;
mod definition;
mod graph;
mod sources;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeSet,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use catalog::Catalog;
use parking_lot::Mutex;
use tokio::{
    sync::OwnedMutexGuard,
    time::{sleep, timeout},
};
use tracing::{debug, info, warn};

use super::{
    PgConnector,
    backend::{Backend, ScriptError},
    sql::{Effects, Name, Suspects},
};
use crate::{
    frontend::{
        SuspectRoutine,
        stored_code::{MAX_AGE, MAX_WAIT, POLL_INTERVAL, PollClock},
    },
    pool::{Borrower, CloseReason, Pool, PoolHandle},
};

/// More rows than this are read in the background.
const MAX_INLINE_ROWS: u32 = 3000;
/// When the pool has no backend for a background read, a client lends its own for this long at a time.
const MAX_INLINE_TIME: Duration = Duration::from_millis(100);
/// The pause between two background reads, so that a long migration does not cause one for each statement.
const DDL_PAUSE: Duration = Duration::from_millis(300);
/// After DDL on a large catalog, the settings of this many of the newest routines are learned at once.
const NEWEST_ROUTINES: u32 = 20;

type CatalogGuard = OwnedMutexGuard<Catalog>;

/// Why a client asks for a refresh.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Need {
    /// A poll is due, and another client's will do.
    Poll,
    /// The last poll is too old for the client's statement.
    Fresh,
    /// The client's own transaction has run DDL.
    AfterDdl,
}

/// What one pool knows of its database's stored code.
pub struct Routines {
    backends: Arc<Pool<PgConnector>>,
    catalog: Arc<tokio::sync::Mutex<Catalog>>,
    known: Mutex<Known>,
    /// Grows whenever the suspects change. Each turn of each relay reads it.
    version: AtomicU64,
    clock: PollClock,
    /// The operator has declared every routine harmless.
    is_off: AtomicBool,
}

#[derive(Default)]
struct Known {
    suspects: Arc<Suspects>,
    report: Vec<SuspectRoutine>,
    harmless: Vec<String>,
    /// A task is reading the catalog, and holds its lock.
    is_reading: bool,
    /// That task has got no backend, so the clients' polls read a little each.
    is_pool_full: bool,
    /// DDL or a reload has come since the catalog was last compared.
    is_outdated: bool,
    /// `Some` while a refresh looks for changes made elsewhere, whose code may have run unseen. It is `Some(true)` if
    /// the last poll was recent enough for clients to run without waiting for this one.
    discovering: Option<bool>,
    /// The names in `harmless` that no suspect has.
    unmatched: Vec<String>,
    /// Why every statement is suspect for now.
    doubt: Option<String>,
    judges_reads: bool,
}

impl Routines {
    pub fn new(backends: Arc<Pool<PgConnector>>) -> Arc<Self> {
        let suspects = Arc::new(Suspects { anything: graph::anything([]), ..Suspects::default() });
        Arc::new(Self {
            backends,
            catalog: Arc::default(),
            known: Mutex::new(Known { suspects, ..Known::default() }),
            version: AtomicU64::new(0),
            clock: PollClock::default(),
            is_off: AtomicBool::new(false),
        })
    }

    /// Sets the routines that the operator vouches for. `*` stands for all of them.
    pub fn set_harmless(&self, names: &[String]) {
        let mut known = self.known.lock();
        if known.harmless != names {
            (known.harmless, known.is_outdated) = (names.to_vec(), true);
            self.is_off.store(names.iter().any(|name| name == "*"), Ordering::Relaxed);
            self.clock.expire();
            if self.is_off.load(Ordering::Relaxed) {
                self.publish(&mut known, graph::find_suspects(&[]));
            }
        }
    }

    /// Has the scan say from now on whether a replica could run SQL.
    pub fn judge_reads(&self) {
        let mut known = self.known.lock();
        (known.judges_reads, known.is_outdated) = (true, true);
        self.clock.expire();
        if self.is_off.load(Ordering::Relaxed) {
            self.publish(&mut known, graph::find_suspects(&[]));
        }
    }

    #[inline]
    pub fn version(&self) -> u64 {
        self.version.load(Ordering::Acquire)
    }

    pub fn suspects(&self) -> (u64, Arc<Suspects>) {
        let known = self.known.lock();
        (self.version(), known.suspects.clone())
    }

    /// Returns what code may do that is not known yet.
    pub fn anything(&self) -> Effects {
        self.known.lock().suspects.anything.clone()
    }

    pub fn report(&self) -> Vec<SuspectRoutine> {
        let known = self.known.lock();
        let all = |reason: &String| SuspectRoutine { kind: "all".into(), name: "*".into(), reason: reason.clone() };
        known.doubt.iter().map(all).chain(known.report.iter().cloned()).collect()
    }

    #[inline]
    pub fn is_older_than(&self, age: Duration, now: Instant) -> bool {
        self.clock.is_older_than(age, now) && !self.is_off.load(Ordering::Relaxed)
    }

    /// Brings the suspects up to date on a backend that is outside any transaction. Returns false if they may still be
    /// out of date. It fails only if the backend is lost.
    pub async fn refresh(self: &Arc<Self>, backend: &mut Backend, need: Need) -> Result<bool, ScriptError> {
        if self.is_off.load(Ordering::Relaxed) {
            return Ok(true);
        }
        let is_reading = {
            let mut known = self.known.lock();
            known.is_outdated |= need == Need::AfterDdl;
            known.is_reading
        };
        let wait = if need == Need::Poll || is_reading { Duration::ZERO } else { MAX_WAIT };
        let (began, outcome) = match self.lock_catalog(wait).await {
            Some(_) if need != Need::AfterDdl && !self.is_older_than(POLL_INTERVAL, Instant::now()) => return Ok(true),
            Some(catalog) => (self.clock.now(), self.catch_up(catalog, backend, need == Need::AfterDdl).await),
            None if need == Need::AfterDdl => {
                self.clock.expire();
                self.known.lock().discovering = None;
                (0, self.suspect_everything(backend, NEWEST_ROUTINES).await)
            }
            None => return Ok(is_reading || !self.is_older_than(MAX_AGE, Instant::now())),
        };
        match outcome {
            Err(lost @ ScriptError::Broken(_)) => {
                self.known.lock().is_outdated = true;
                return Err(lost);
            }
            Err(error) => self.handle_failure(&error),
            Ok(()) => {}
        }
        self.clock.note_poll(began);
        Ok(true)
    }

    async fn lock_catalog(&self, wait: Duration) -> Option<CatalogGuard> {
        match self.catalog.clone().try_lock_owned() {
            Err(_) if !wait.is_zero() => timeout(wait, self.catalog.clone().lock_owned()).await.ok(),
            attempt => attempt.ok(),
        }
    }

    /// Reads what has changed, or hands that to a task if it is much.
    async fn catch_up(
        self: &Arc<Self>,
        mut catalog: CatalogGuard,
        backend: &mut Backend,
        is_own_ddl: bool,
    ) -> Result<(), ScriptError> {
        let is_outdated = self.take_doubts(&mut catalog);
        {
            let mut known = self.known.lock();
            known.discovering =
                (!is_own_ddl && known.doubt.is_none()).then(|| !self.is_older_than(MAX_AGE, Instant::now()));
        }
        let mut newest = NEWEST_ROUTINES;
        if !is_outdated || catalog.rows(false) <= MAX_INLINE_ROWS {
            catalog.poll(backend).await?;
            while catalog.rows(true) <= MAX_INLINE_ROWS {
                if catalog.step(backend).await? {
                    continue;
                } else if !catalog.has_changed {
                    return Ok(());
                }
                catalog = self.find_suspects(catalog).await?;
            }
            if self.known.lock().is_pool_full {
                let began = Instant::now();
                while began.elapsed() < MAX_INLINE_TIME && catalog.step(backend).await? {}
                return Ok(());
            }
            newest = u32::MAX;
        }
        self.suspect_everything(backend, newest).await?;
        self.known.lock().is_reading = true;
        self.backends.spawn(self.clone().read_in_background(catalog));
        Ok(())
    }

    /// Passes on to the catalog that it is outdated. Returns whether it is.
    fn take_doubts(&self, catalog: &mut Catalog) -> bool {
        let mut known = self.known.lock();
        let is_outdated = std::mem::take(&mut known.is_outdated);
        if known.judges_reads {
            catalog.judge_reads();
        }
        if is_outdated {
            catalog.doubt_everything();
        }
        catalog.has_changed |= is_outdated || known.doubt.is_some();
        is_outdated
    }

    async fn read_in_background(self: Arc<Self>, catalog: CatalogGuard) {
        let began = Instant::now();
        match self.read_by_steps(catalog).await {
            Ok(()) => debug!(pool = self.backends.name(), took = ?began.elapsed(), "read the catalog"),
            Err(error) => self.handle_failure(&error),
        }
        self.known.lock().is_reading = false;
    }

    async fn read_by_steps(self: &Arc<Self>, mut catalog: CatalogGuard) -> Result<(), ScriptError> {
        let borrower = Arc::new(Borrower::of_leasepool("leasepool catalog"));
        loop {
            let Ok(mut loan) = self.backends.acquire(&borrower).await else {
                self.known.lock().is_pool_full = true;
                return Ok(());
            };
            let stepped = catalog.step(&mut loan).await;
            if loan.server.is_broken {
                loan.discard(CloseReason::Broken)
            } else {
                loan.release()
            }
            if stepped? {
                continue;
            } else if self.known.lock().is_outdated {
                sleep(DDL_PAUSE).await;
                self.take_doubts(&mut catalog);
            } else if catalog.has_changed || self.known.lock().doubt.is_some() {
                catalog = self.find_suspects(catalog).await?;
            } else {
                return Ok(());
            }
        }
    }

    async fn find_suspects(self: &Arc<Self>, mut catalog: CatalogGuard) -> Result<CatalogGuard, ScriptError> {
        let routines = self.clone();
        let search = tokio::task::spawn_blocking(move || {
            let harmless = routines.known.lock().harmless.clone();
            let findings = catalog.find_suspects(&harmless);
            let mut known = routines.known.lock();
            // Newer DDL has made every statement suspect, and that must last until it has been read too.
            if !(known.is_outdated && known.doubt.is_some() || routines.is_off.load(Ordering::Relaxed)) {
                routines.publish(&mut known, findings);
            }
            drop(known);
            catalog
        });
        search.await.map_err(|error| ScriptError::Broken(error.into()))
    }

    fn publish(&self, known: &mut Known, findings: graph::Findings) {
        if known.report.len() != findings.report.len() {
            info!(pool = self.backends.name(), count = findings.report.len(), "suspect routines changed");
        }
        (known.report, known.doubt, known.is_pool_full) = (findings.report, None, false);
        if known.unmatched != findings.unmatched && !findings.unmatched.is_empty() {
            let pool = self.backends.name();
            warn!(pool, names = ?findings.unmatched, "harmless_routines has names that match no suspect");
        }
        known.unmatched = findings.unmatched;
        let (old, new) = (&known.suspects, &findings.suspects);
        if (&old.by_key, &old.always, &old.anything, old.judges_reads)
            != (&new.by_key, &new.always, &new.anything, known.judges_reads)
        {
            self.replace_suspects(known, findings.suspects);
        }
    }

    fn replace_suspects(&self, known: &mut Known, mut suspects: Suspects) {
        let discovering = known.discovering.filter(|_| !suspects.is_empty());
        suspects.discoveries = known.suspects.discoveries + u32::from(discovering.is_some());
        (suspects.is_in_window, suspects.judges_reads) = (discovering == Some(true), known.judges_reads);
        known.suspects = Arc::new(suspects);
        self.version.fetch_add(1, Ordering::Release);
    }

    /// Makes every statement suspect, also of setting what the `newest` routines set.
    async fn suspect_everything(&self, backend: &mut Backend, newest: u32) -> Result<(), ScriptError> {
        let settings = catalog::preview_settings(backend, newest).await?;
        self.doubt(settings, "the catalog is being read".into());
        Ok(())
    }

    fn handle_failure(&self, error: &ScriptError) {
        let reason = format!("the catalog cannot be read: {error}");
        if self.known.lock().doubt.as_ref() != Some(&reason) {
            warn!(pool = self.backends.name(), %error, "cannot read the catalog, so every transaction is probed");
        }
        self.known.lock().is_outdated = true;
        self.doubt(BTreeSet::new(), reason);
    }

    fn doubt(&self, mut settings: BTreeSet<Name>, reason: String) {
        let mut known = self.known.lock();
        settings.extend(known.suspects.anything.settings.iter().cloned());
        let anything = graph::anything(&settings);
        if known.doubt.replace(reason).is_none() || anything != known.suspects.anything {
            let mut always = known.suspects.always.clone();
            always.include(&anything);
            let suspects = Suspects { by_key: known.suspects.by_key.clone(), always, anything, ..Suspects::default() };
            self.replace_suspects(&mut known, suspects);
        }
        // From here on nothing runs unseen.
        known.discovering = None;
    }
}
