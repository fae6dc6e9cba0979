//! The clients' side of the pooler: all that is the same for every wire protocol.
//!
//! One [`Frontend`] serves all listeners. It holds the [`Directory`] of pools and users, and the one [`Registry`] of
//! clients. A protocol reads and writes the messages, and calls this module at each step:
//!
//! 1. [`accept()`] hands a new connection to the listener's protocol. Either side may speak first.
//! 2. [`Frontend::begin_login`] gives a [`LoginPermit`], which bounds how many logins run and for how long.
//!    [`Frontend::locate`] then finds the real address of a client that has come through a load balancer.
//! 3. A [`Login`] decides whether the client may come in, finds its [`Route`] and registers it. `auth` checks who
//!    it is, and `on_demand` makes its pool if a [`PoolEntry`] stands for many.
//! 4. The protocol's relay moves bytes with the functions in [`pump`]. A client of the console gets its answers from
//!    an [`Interpreter`] instead.
//!
//! Whatever is refused here is a [`ClientError`], which each protocol renders with its own error codes.

mod accept;
mod attempt;
mod auth;
mod console;
mod directory;
mod entry;
mod error;
#[cfg(fuzzing)]
pub mod fuzzing;
mod leak;
mod limits;
mod login;
mod mode;
mod moves;
mod on_demand;
mod profile;
pub mod pump;
mod registry;
mod relayed;
mod replica_route;
mod route;
mod rules;
pub mod scram;
mod scramble;
mod stall;
pub mod stored_code;
#[cfg(test)]
mod tests;
mod text_store;
mod users;
mod vacate;
mod words;

use std::{
    collections::HashSet,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

pub use accept::accept;
pub use attempt::Attempt;
pub use auth::{
    AccessRule, AuthMethod, AuthQuery, Authenticated, Authentication, Challenge, Condition, Ldap, LdapLogin,
    LookupError, Password, PasswordHashes, PasswordKind, Pattern, Sources, USER, USER_CAPTURE, is_md5_hash, jwt,
    md5_response,
};
pub use console::{Cell, ColumnType, Columns, Interpreter, Table};
pub use directory::{ConsoleAccess, Directory, ListenRules, TlsRequired};
pub use entry::{EntryRules, PoolEntry};
pub use error::{ClientError, ClientErrorKind, Rejection};
pub use leak::LeakWatch;
use limits::LoginLimits;
pub use limits::{LoginPermit, SPARE_CONNECTIONS};
pub use login::{Login, NewClient};
pub use mode::{Isolation, Mode};
pub use moves::SessionMoves;
pub use on_demand::{OnDemandPools, PoolClaim, PoolFactory, PoolKey, Restriction};
use parking_lot::Mutex;
pub use profile::BackendProfile;
pub use registry::{RegisteredClient, Registration, Registry};
pub use replica_route::replica_name;
pub use route::{LookupResult, ProtocolPool, Route, SuspectRoutine};
pub use rules::SessionRules;
pub use stall::StallTimer;
pub use text_store::{DEFAULT_STATEMENT_BYTES, EvictableText, SharedText, StatementTextStore, TextId, fingerprint};
use tokio::{runtime::Handle, sync::Semaphore};
use tracing::info;
pub use users::{ANY_USER, User, UserRules, Users};
pub use vacate::vacate_while_running;
pub use words::Words;

use crate::{
    clock::Timers,
    net::{
        Peer, Siblings, Stream,
        proxy::{self, HeaderError},
        tls::Acceptor,
    },
    pool::{Borrower, Signal},
    telemetry::{Audit, AuditEvent, LabeledCounter, Scrape},
};

/// This many tokens are checked at once, since any stranger can cause that work.
const MAX_TOKEN_CHECKS: usize = 2;
/// A transaction that begins this long after its client's token has expired is not waited for.
const EXPIRY_GRACE: Duration = Duration::from_secs(3);

pub struct Frontend {
    pub clients: Arc<Registry>,
    pub logins: LoginLimits,
    pub tls: Option<Acceptor>,
    pub timers: Timers,
    pub siblings: Arc<Siblings>,
    pub audit: Audit,
    /// Runs the parts of a login that could hold up a query.
    control: Handle,
    token_checks: Arc<Semaphore>,
    pub statement_texts: Arc<StatementTextStore>,
    directory: Mutex<Arc<Directory>>,
    rejections: Mutex<LabeledCounter>,
}

impl Frontend {
    pub fn new(
        directory: Directory,
        tls: Option<Acceptor>,
        timers: Timers,
        control: Handle,
        siblings: Arc<Siblings>,
    ) -> Arc<Self> {
        let audit = Audit::default();
        Arc::new(Self {
            clients: Arc::new(Registry::new(audit.clone())),
            audit,
            logins: LoginLimits::new(directory.rules.max_pending_logins),
            tls,
            timers,
            control,
            token_checks: Arc::new(Semaphore::new(MAX_TOKEN_CHECKS)),
            siblings,
            statement_texts: Arc::default(),
            directory: Mutex::new(Arc::new(directory)),
            rejections: Mutex::new(LabeledCounter::of(Rejection::REASONS)),
        })
    }

    /// Returns the directory as it is now. Later updates do not change the copy.
    pub fn directory(&self) -> Arc<Directory> {
        self.directory.lock().clone()
    }

    /// Changes the directory in one step. Clients that it no longer admits are told to leave between transactions, and
    /// are returned. Logins wait for `change`, so it must be quick.
    pub fn update(&self, change: impl FnOnce(&mut Directory)) -> Vec<Arc<Borrower>> {
        change(Arc::make_mut(&mut self.directory.lock()));
        let directory = self.directory();
        let dismissed = self.clients.all().into_iter().filter(|client| !directory.still_admits(client));
        dismissed.map(|client| client.borrower).inspect(|borrower| borrower.signals.send(Signal::DISMISS)).collect()
    }

    /// Call it first for each new connection, and keep the permit until the login has ended.
    pub fn begin_login(&self) -> Result<LoginPermit<'_>, Rejection> {
        self.logins.acquire(self.clients.connections(), self.directory().rules.login_timeout)
    }

    /// Returns where the client really is. If `peer` is a load balancer, this reads its PROXY header.
    pub async fn locate(&self, stream: &mut Stream, peer: Peer, deadline: Instant) -> Result<Peer, HeaderError> {
        match (stream, peer) {
            (Stream::Tcp(socket), Peer::Tcp(balancer)) if peer.is_within(&self.directory().rules.proxy_protocol) => {
                let header = self.timers.timeout_at(deadline, Box::pin(proxy::read_header(socket))).await;
                Ok(Peer::behind(balancer, header.map_err(|_| HeaderError::Missing)??.client))
            }
            _ => Ok(peer),
        }
    }

    /// Checks that a client of the console may run a `command` that changes something, and records the answer.
    pub fn authorize(&self, client: &RegisteredClient, command: &str) -> Result<(), ClientError> {
        let (identity, is_allowed) = (&client.borrower.identity, self.directory().is_admin(client));
        self.audit.record(AuditEvent::Console, |line| {
            client.borrower.describe(line).add("command", command).add("allowed", is_allowed);
        });
        if !is_allowed {
            return Err(ClientErrorKind::Forbidden.with("admin access needed"));
        }
        info!(user = &*identity.user, peer = %identity.peer, command, "console command");
        Ok(())
    }

    /// Signals the clients that seem to be past a timeout of their pool. Returns how soon to call it again.
    pub fn signal_overdue(&self, now: Instant) -> Option<Duration> {
        let signal = |route: &Arc<Route>| {
            let timeouts = route.pool.timeouts();
            // Only these timeouts can concern a client that holds no backend.
            let clients = if timeouts.client_idle_timeout.or(timeouts.idle_in_transaction_timeout).is_some() {
                self.clients.of_route(route)
            } else {
                route.pool.holders()
            };
            timeouts.signal_overdue(&clients, now)
        };
        self.directory().all_routes().iter().filter_map(signal).min()
    }

    /// Tells the clients that may not outlive their tokens to leave between transactions.
    pub fn dismiss_expired(&self) {
        let (directory, now) = (self.directory(), SystemTime::now());
        if directory.users.has_expiring_clients {
            self.clients.signal_each(|client| {
                let overdue = directory.expired_for(client, now)?;
                // A client that always has its next request under way is never between transactions.
                let transaction = client.borrower.activity(Instant::now()).transaction.unwrap_or_default();
                let has_gone_on = overdue >= transaction + EXPIRY_GRACE;
                Some(Signal::DISMISS | Signal::EXPIRED | if has_gone_on { Signal::KILL } else { Signal::empty() })
            });
        }
    }

    pub fn report(&self, scrape: &mut Scrape) {
        let rejections = self.rejections.lock().clone();
        scrape.gauge("clients", "Clients that are logged in.", &[], self.clients.count_of_pools() as f64);
        scrape.gauge("pending_logins", "Connections that have not logged in yet.", &[], self.logins.pending() as f64);
        scrape.counter("logins_total", "Clients let in.", &[], self.clients.admitted());
        scrape.counters("login_failures_total", "Logins refused.", &[], "reason", &rejections);
        let remembered = self.statement_texts.bytes() as f64;
        scrape.gauge("statement_bytes", "Statement text remembered for clients.", &[], remembered);
        let directory = self.directory();
        if directory.users.take_tokens() {
            let age = directory.users.age_of_keys().map_or(f64::INFINITY, |age| age.as_secs_f64());
            scrape.gauge("token_keys_age_seconds", "Time since the least fresh keys for tokens were read.", &[], age);
        }
        let mut brokers = HashSet::new();
        for route in &directory.routes() {
            route.protocol.report(scrape, &self.clients.of_route(route));
            route.protocol.replicas().inspect(|replicas| replicas.status().report(scrape, route.pool.name()));
            // Replicas share a broker, whose leases must be counted once.
            let broker = route.pool.credentials().broker.clone();
            if brokers.insert(Arc::as_ptr(&broker)) {
                broker.report(scrape, route.pool.name());
            }
        }
    }
}
