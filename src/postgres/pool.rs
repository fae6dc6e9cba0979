//! One pool as PostgreSQL's clients see it: its session rules, and the greetings that it has learned from backends.

use std::{
    io,
    num::NonZeroUsize,
    sync::{Arc, OnceLock, Weak},
};

use futures_util::future::BoxFuture;
use lru::LruCache;
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

use super::{
    backend::{Backend, BackendProfile, PgConnector, ScriptError},
    listen::Listeners,
    routines::{Need, Routines},
    sql::{IDENTITIES, Name},
    state::{Parameters, Settings, Values},
    tracker::{PIN_REASONS, SessionRules},
    wire::{PgError, sqlstate},
};
use crate::{
    frontend::{
        Frontend, LookupError, LookupResult, Mode, ProtocolPool, SessionMoves, SuspectRoutine, vacate_while_running,
    },
    pool::{BorrowError, BorrowErrorKind, Borrower, CloseReason, Connector as _, Loan, Pool, PoolHandle, WarmUp},
    replicas::{Replicas, ReplicasHandle},
    telemetry::Scrape,
};

const GREETINGS_KEPT: NonZeroUsize = NonZeroUsize::new(1024).expect("not zero");
pub(super) const REPLICATION: &str = "replication";

pub struct PgPool {
    pub backends: Arc<Pool<PgConnector>>,
    /// This is empty until the config has replicas.
    pub replicas: OnceLock<Arc<Replicas<PgConnector>>>,
    pub(super) frontend: Weak<Frontend>,
    pub(super) routines: Arc<Routines>,
    pub(super) listeners: Arc<Listeners>,
    rules: Mutex<SessionRules>,
    pub(super) moves: SessionMoves,
    /// The key is a login's startup settings.
    greetings: Mutex<LruCache<Values, Greeting>>,
}

/// The settings and parameters that the server reported for one set of startup settings.
#[derive(Clone)]
pub(super) struct Greeting {
    /// The settings, as the server spells them.
    pub settings: Arc<Settings>,
    pub parameters: Arc<Parameters>,
    /// The parameters, as the messages that announce them.
    pub announcement: Arc<[u8]>,
    /// What the same backend would have announced without those settings.
    defaults: Arc<Parameters>,
}

impl Greeting {
    fn new(settings: Arc<Settings>, parameters: Arc<Parameters>, defaults: Arc<Parameters>) -> Self {
        Self { settings, announcement: parameters.announcement(), parameters, defaults }
    }
}

impl From<&BorrowError> for PgError {
    fn from(error: &BorrowError) -> Self {
        let code = match error.kind {
            BorrowErrorKind::QueueFull | BorrowErrorKind::TimedOut => sqlstate::TOO_MANY_CONNECTIONS,
            BorrowErrorKind::Unreachable => sqlstate::CONNECTION_FAILURE,
            BorrowErrorKind::NoDatabase => "3D000",
            BorrowErrorKind::LoginRefused => sqlstate::INVALID_AUTHORIZATION,
            BorrowErrorKind::Stopping => sqlstate::ADMIN_SHUTDOWN,
        };
        Self::new(code, error)
    }
}

impl PgPool {
    pub fn new(backends: Arc<Pool<PgConnector>>, rules: SessionRules, frontend: Weak<Frontend>) -> Arc<Self> {
        let greetings = Mutex::new(LruCache::sparse(GREETINGS_KEPT));
        let (routines, listeners) = (Routines::new(backends.clone()), Listeners::new(backends.clone()));
        let pool = Arc::new(Self {
            backends,
            replicas: OnceLock::new(),
            frontend,
            routines,
            listeners,
            rules: Mutex::new(rules),
            moves: SessionMoves::default(),
            greetings,
        });
        pool.backends.set_warm_up(Arc::<Self>::downgrade(&pool));
        pool
    }

    #[inline]
    pub fn name(&self) -> &str {
        self.backends.name()
    }

    /// Has the scan of SQL say from now on whether a replica could run it.
    pub fn scan_for_reads(&self) {
        self.routines.judge_reads();
    }

    pub fn rules(&self) -> SessionRules {
        *self.rules.lock()
    }

    pub(super) async fn borrow(&self, borrower: &Arc<Borrower>) -> Result<Loan<'_, PgConnector>, PgError> {
        self.backends.acquire(borrower).await.map_err(|error| PgError::from(&*error))
    }

    /// Tries the startup settings on a backend, unless the greeting for them is already known.
    pub(super) async fn greeting_for(&self, asked: &Values, borrower: &Arc<Borrower>) -> Result<Greeting, PgError> {
        match self.known_greeting(asked) {
            Some(greeting) => Ok(greeting),
            None => Box::pin(self.learn_greeting(Arc::new(Settings::new(asked.clone())), borrower)).await,
        }
    }

    async fn learn_greeting(&self, asked: Arc<Settings>, borrower: &Arc<Borrower>) -> Result<Greeting, PgError> {
        loop {
            let mut loan = self.borrow(borrower).await?;
            // Many clients may have come at once with the same parameters.
            if let Some(greeting) = self.known_greeting(asked.values()) {
                loan.release();
                return Ok(greeting);
            }
            let _own_request = borrower.begin_own_request();
            match self.apply(&mut loan, &asked).await {
                Ok(spelled) => {
                    let settings = Arc::new(spelled);
                    loan.server.settings = settings.clone();
                    let greeting = Greeting::new(settings, loan.server.parameters.clone(), loan.defaults.clone());
                    self.greetings.lock().put(asked.values().clone(), greeting.clone());
                    loan.release();
                    return Ok(greeting);
                }
                Err(error @ (ScriptError::Sql(..) | ScriptError::TempBuffersFixed)) => {
                    loan.release();
                    return Err(error.to_pg_error());
                }
                Err(error) => {
                    let was_new = !loan.server.has_served;
                    loan.discard(CloseReason::Broken);
                    if was_new {
                        return Err(error.to_pg_error());
                    }
                }
            }
        }
    }

    /// A health check must neither wake an unused pool nor wait for a paused one.
    pub(super) fn greeting_for_health_check(&self, asked: Values) -> Greeting {
        let defaults = self.backends.connector.defaults().unwrap_or_default();
        Greeting::new(Arc::new(Settings::new(asked)), defaults.clone(), defaults)
    }

    /// Puts `settings` in force. If the backend cannot take their `temp_buffers`, that backend is replaced.
    pub(super) async fn apply(
        &self,
        loan: &mut Loan<'_, PgConnector>,
        settings: &Arc<Settings>,
    ) -> Result<Settings, ScriptError> {
        match loan.apply(settings).await {
            Err(ScriptError::TempBuffersFixed) => {}
            outcome => return outcome,
        }
        // A client that is going to be refused anyway must not cost the pool a backend.
        let mut others = settings.values().clone();
        others.remove(&b"temp_buffers"[..]);
        loan.apply(&Arc::new(Settings::new(others))).await?;
        let connector = &loan.pool().connector;
        let reopened = loan.reopen(|conninfo| async move { connector.connect(&conninfo).await }).await;
        reopened.map_err(|cause| ScriptError::Broken(io::Error::other(cause)))?;
        loan.apply(settings).await
    }

    fn known_greeting(&self, asked: &Values) -> Option<Greeting> {
        let defaults = self.backends.connector.defaults()?;
        let mut greetings = self.greetings.lock();
        let plain = || Greeting::new(Arc::default(), defaults.clone(), defaults.clone());
        let known = if asked.is_empty() {
            greetings.get_or_insert_mut(Values::new(), plain)
        } else {
            greetings.get_mut(asked)?
        };
        // When the defaults have changed, what the parameters set is laid over the new ones.
        if known.defaults.fingerprint != defaults.fingerprint {
            let mut parameters = Parameters::clone(&defaults);
            let is_set = |name: &[u8]| match name {
                b"is_superuser" => IDENTITIES.iter().any(|identity| asked.contains_key(*identity)),
                _ => asked.contains_key(&name.to_ascii_lowercase()[..]),
            };
            for (name, value) in known.parameters.iter().filter(|(name, _)| is_set(name)) {
                parameters.set(name, value).ok()?;
            }
            *known = Greeting::new(known.settings.clone(), Arc::new(parameters), defaults);
        }
        Some(known.clone())
    }

    /// Starts to move idle backends out of these databases, for the request that `client` has just sent.
    #[cold]
    pub(super) fn vacate(&self, databases: &[Name], client: &Arc<Borrower>) -> Option<AbortOnDropHandle<()>> {
        let databases = databases.iter().map(|name| String::from_utf8_lossy(name).into_owned()).collect();
        Some(AbortOnDropHandle::new(tokio::spawn(vacate_while_running(
            self.frontend.upgrade()?,
            client.clone(),
            databases,
        ))))
    }

    pub(super) fn too_many_pins(&self, reason: &str, limit: usize) -> PgError {
        let text = self.backends.explain_max_pinned(reason, limit);
        let limits = "A Parse pins once statement_bytes_per_client or listen.max_statement_bytes is used up";
        let text = if reason == "prepared" { format!("{text}. {limits}") } else { text };
        PgError::new(sqlstate::TOO_MANY_CONNECTIONS, text)
    }
}

impl WarmUp<Backend> for PgPool {
    fn warm_up<'a>(&'a self, backend: &'a mut Backend) -> BoxFuture<'a, Result<(), String>> {
        Box::pin(async {
            self.routines.refresh(backend, Need::Poll).await.map(drop).map_err(|error| error.to_string())
        })
    }
}

impl ProtocolPool for PgPool {
    fn handle(&self) -> Arc<dyn PoolHandle> {
        self.backends.clone()
    }

    fn mode(&self) -> Mode {
        self.rules().mode
    }

    fn role(&self) -> Option<String> {
        self.backends.connector.profile().role
    }

    fn set_rules(&self, rules: SessionRules, harmless_routines: &[String]) {
        *self.rules.lock() = rules;
        self.routines.set_harmless(harmless_routines);
    }

    fn set_profile(&self, profile: BackendProfile) {
        self.backends.connector.set_profile(profile);
        self.greetings.lock().clear();
    }

    fn listening_clients(&self) -> usize {
        self.listeners.count()
    }

    fn suspect_routines(&self) -> Vec<SuspectRoutine> {
        self.routines.report()
    }

    fn replicas(&self) -> Option<Arc<dyn ReplicasHandle>> {
        Some(self.replicas.get()?.clone())
    }

    fn report(&self, scrape: &mut Scrape, clients: &[Arc<Borrower>]) {
        let pin_reasons: Vec<_> = PIN_REASONS.iter().map(|(_, reason)| *reason).chain([REPLICATION]).collect();
        self.backends.snapshot().report(scrape, self.name(), clients, &pin_reasons);
        self.moves.report(scrape, self.name());
        let pool = [("pool", self.name())];
        scrape.gauge("listening_clients", "Clients that listen on a channel.", &pool, self.listeners.count() as f64);
    }

    fn look_up<'a>(&'a self, sql: &'a str, user: &'a str) -> BoxFuture<'a, LookupResult> {
        Box::pin(async move {
            let borrower = Arc::new(Borrower::of_leasepool("auth_query"));
            let mut may_retry = true;
            loop {
                let mut loan = self.backends.acquire(&borrower).await.map_err(|error| match error.kind {
                    BorrowErrorKind::NoDatabase => LookupError::NoDatabase,
                    _ => LookupError::Failed(error.to_string()),
                })?;
                let found = loan.look_up(sql, user).await;
                let is_broken = loan.server.is_broken;
                if is_broken {
                    loan.discard(CloseReason::Broken)
                } else {
                    loan.release()
                }
                if !(is_broken && std::mem::take(&mut may_retry)) {
                    return found;
                }
            }
        })
    }
}
