//! Learns from the catalog which routines, triggers and views may leave session state.
//!
//! `catalog` asks the server, and `definition` turns what it finds into the [`Suspects`] that the scan of a client's
//! SQL looks for.
//!
//! There is no timer and no extra connection. When a poll is due, a client runs it on its own backend, before a request
//! that may reach stored code. A poll only compares the server's counters of DDL, and a change has the catalog read.

mod catalog;
mod definition;
#[cfg(test)]
mod tests;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use catalog::Catalog;
use definition::Findings;
use parking_lot::Mutex;
use tokio::time::timeout;
use tracing::{info, warn};

use super::{
    backend::{Backend, QueryError},
    sql::Suspects,
};
use crate::frontend::{
    SuspectRoutine,
    stored_code::{MAX_AGE, MAX_WAIT, POLL_INTERVAL, PollClock},
};

/// A new client has a poll run for it, so that it finds all the DDL from before its login. Such polls may take one part
/// in this many of one backend's time.
const LOGIN_POLL_SHARE: u64 = 50;
/// A client waits this long for a read that it cannot do without.
const LONGEST_WAIT: Duration = Duration::from_secs(10);

/// What one pool knows of its server's stored code. Its moments are those of its clock.
#[derive(Default)]
pub struct Routines {
    catalog: tokio::sync::Mutex<Catalog>,
    known: Mutex<Known>,
    /// The version of the suspects, which each turn of each relay reads.
    version: AtomicU32,
    clock: PollClock,
    /// When DDL last ran through the pool, or its configuration changed.
    outdated_at: AtomicU64,
    next_login_poll: AtomicU64,
    is_off: AtomicBool,
}

#[derive(Default)]
struct Known {
    suspects: Arc<Suspects>,
    report: Vec<SuspectRoutine>,
    harmless: Arc<[String]>,
    unreadable: Vec<String>,
    unmatched: Vec<String>,
    failure: Option<String>,
}

impl Routines {
    /// Sets the routines, triggers and views that the operator vouches for. `*` stands for all of them.
    pub fn set_harmless(&self, names: &[String]) {
        let mut known = self.known.lock();
        if *known.harmless == *names {
            return;
        }
        let is_off = names.iter().any(|name| name == "*");
        known.harmless = names.into();
        self.is_off.store(is_off, Ordering::Relaxed);
        self.note_ddl();
        if is_off {
            (known.report, known.failure) = Default::default();
            self.replace_suspects(&mut known, Suspects { is_all_harmless: true, ..Suspects::default() });
        }
    }

    #[inline]
    pub fn version(&self) -> u32 {
        self.version.load(Ordering::Acquire)
    }

    pub fn suspects(&self) -> Arc<Suspects> {
        self.known.lock().suspects.clone()
    }

    pub fn report(&self) -> Vec<SuspectRoutine> {
        let known = self.known.lock();
        let all = |reason: &String| SuspectRoutine { kind: "all".into(), name: "*".into(), reason: reason.clone() };
        known.failure.iter().map(all).chain(known.report.iter().cloned()).collect()
    }

    #[inline]
    pub fn now(&self) -> u64 {
        self.clock.now()
    }

    pub fn note_ddl(&self) {
        self.outdated_at.fetch_max(self.now(), Ordering::AcqRel);
    }

    #[inline]
    fn is_outdated(&self) -> bool {
        self.clock.polled_at() <= self.outdated_at.load(Ordering::Acquire)
    }

    #[inline]
    pub fn is_due(&self, logged_in_at: u64, now: Instant) -> bool {
        let misses_login = || {
            self.clock.polled_at() < logged_in_at
                && self.clock.moment(now) >= self.next_login_poll.load(Ordering::Relaxed)
        };
        !self.is_off.load(Ordering::Relaxed)
            && (self.is_outdated() || self.clock.is_older_than(POLL_INTERVAL, now) || misses_login())
    }

    /// Whether stored code may have changed since the last poll, beyond the usual window.
    pub fn is_stale(&self, now: Instant) -> bool {
        !self.is_off.load(Ordering::Relaxed) && (self.is_outdated() || self.clock.is_older_than(MAX_AGE, now))
    }

    /// Polls if that is still due, on a backend that is outside any transaction. It fails only if the backend is lost.
    pub async fn refresh(&self, pool: &str, backend: &mut Backend, logged_in_at: u64) -> Result<(), QueryError> {
        let wait = match self.is_outdated() {
            true => LONGEST_WAIT,
            false if self.clock.is_older_than(MAX_AGE, Instant::now()) || self.clock.polled_at() < logged_in_at => {
                MAX_WAIT
            }
            false => Duration::ZERO,
        };
        self.refresh_within(wait, pool, backend, logged_in_at).await
    }

    /// Polls on an idle backend if that is due, unless another is polling.
    pub async fn keep_fresh(&self, pool: &str, backend: &mut Backend) -> Result<(), QueryError> {
        self.refresh_within(Duration::ZERO, pool, backend, 0).await
    }

    /// Whether a client has needed the catalog yet.
    pub fn is_in_use(&self) -> bool {
        self.clock.polled_at() > 0
    }

    async fn refresh_within(
        &self,
        wait: Duration,
        pool: &str,
        backend: &mut Backend,
        logged_in_at: u64,
    ) -> Result<(), QueryError> {
        let mut catalog = match self.catalog.try_lock() {
            Ok(catalog) => catalog,
            Err(_) if wait.is_zero() => return Ok(()),
            Err(_) => match timeout(wait, self.catalog.lock()).await {
                Ok(catalog) => catalog,
                Err(_) => return Ok(()),
            },
        };
        if !self.is_due(logged_in_at, Instant::now()) {
            return Ok(());
        }
        let (began, outcome) = (self.now(), self.poll(pool, &mut catalog, backend).await);
        self.clock.note_poll(began);
        let Err(QueryError::Sql(error)) = outcome else { return outcome };
        let reason = format!("the catalog cannot be read: {error}");
        if self.known.lock().failure.replace(reason.clone()) != Some(reason) {
            warn!(pool, %error, "cannot read the catalog, so new routines and triggers are not known");
        }
        Ok(())
    }

    async fn poll(&self, pool: &str, catalog: &mut Catalog, backend: &mut Backend) -> Result<(), QueryError> {
        let (began, harmless) = (self.now(), self.known.lock().harmless.clone());
        let has_changed = catalog.has_changed(backend, &harmless, self.is_outdated()).await?;
        // The share of the last few seconds may be spent at once.
        let earliest =
            began.saturating_sub(MAX_AGE.as_micros() as u64).max(self.next_login_poll.load(Ordering::Relaxed));
        let next = earliest + (self.now() - began) * LOGIN_POLL_SHARE;
        self.next_login_poll.store(next.min(began + POLL_INTERVAL.as_micros() as u64), Ordering::Relaxed);
        if has_changed {
            self.publish(pool, catalog.read(backend, harmless).await?);
            if self.clock.polled_at() == 0 && !catalog::may_see_triggers(backend).await? {
                warn!(pool, "the pool's user lacks the right TRIGGER, so any state that triggers leave may go unseen");
            }
        }
        Ok(())
    }

    fn publish(&self, pool: &str, findings: Findings) {
        let mut known = self.known.lock();
        if self.is_off.load(Ordering::Relaxed) {
            return;
        }
        if known.report.len() != findings.report.len() {
            info!(pool, count = findings.report.len(), "suspect routines changed");
        }
        if known.unmatched != findings.unmatched && !findings.unmatched.is_empty() {
            warn!(pool, names = ?findings.unmatched, "harmless_routines has names that match no stored code");
        }
        if known.unreadable != findings.unreadable && !findings.unreadable.is_empty() {
            warn!(
                pool,
                count = findings.unreadable.len(),
                first = ?&findings.unreadable[..findings.unreadable.len().min(5)],
                "the pool's user may not read some stored code, so a client that runs it keeps its backend; grant the \
                 right to read it, or list it in harmless_routines"
            );
        }
        (known.report, known.unmatched, known.unreadable) = (findings.report, findings.unmatched, findings.unreadable);
        known.failure = None;
        if known.suspects.by_key != findings.suspects.by_key || known.suspects.is_all_harmless {
            self.replace_suspects(&mut known, findings.suspects);
        }
    }

    fn replace_suspects(&self, known: &mut Known, mut suspects: Suspects) {
        let old = &known.suspects;
        let is_new = |(key, scan)| old.by_key.get(key) != Some(scan) && definition::describe(scan).is_some();
        suspects.discoveries = old.discoveries + u32::from(suspects.by_key.iter().any(is_new));
        suspects.version = old.version + 1;
        self.version.store(suspects.version, Ordering::Release);
        known.suspects = Arc::new(suspects);
    }
}
