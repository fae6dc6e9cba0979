//! A connection to PostgreSQL, and all that leasepool itself says to the server.
//!
//! The pool calls a [`PgConnector`] to open a [`Backend`]. `startup` builds the startup packet, `dial` connects to one
//! address with or without TLS, and `auth` logs in. `baseline` then makes sure that the pool's role and settings hold.
//!
//! While a client has the backend, the relay uses its `link` directly. In between, leasepool runs SQL of its own:
//! resets and checks in `maintenance`, the question of what a client has left behind in `probe`, and a budget's
//! advisory locks in `claims`. `listen` and `locks` hand a client's channels and advisory locks to another backend.
//! `positions` compares a replica with its primary.

mod auth;
mod baseline;
mod claims;
mod connector;
mod dial;
mod listen;
mod lock_waits;
mod locks;
mod maintenance;
mod operators_sql;
mod positions;
mod probe;
mod scram;
pub(super) mod startup;

use std::{sync::Arc, task::Waker, time::Duration};

pub use crate::frontend::BackendProfile;
pub use claims::MEMBER_SETTINGS;
pub use connector::PgConnector;
pub use dial::tls_config;
use dial::{NewSession, PgDialer, Transport};
pub use listen::{Marker, Notification};
pub use locks::{AdvisoryLock, LockMoveError};
pub use maintenance::ScriptError;
pub use probe::ProbeRequest;
pub use startup::{BackendKind, Replication};
use tokio::{io::AsyncWriteExt, time::timeout};
use tokio_util::task::AbortOnDropHandle;

use super::{
    state::Parameters,
    tracker::ServerSession,
    wire::{Fields, write},
};
use crate::{
    hosts::{Found, LoadToken, ServerRole, Target},
    net::Link,
    pool::{BUSY_CLOSE, ConnectionInfo, PooledConnection, QUIET_CLOSE, Variant},
    replicas::SecondTry,
};

const FIRST_RECANCEL: Duration = Duration::from_millis(100);
const LONGEST_RECANCEL: Duration = Duration::from_secs(2);

pub struct Backend {
    pub link: Link,
    pub server: ServerSession,
    /// The parameters that the server announces while no client has set anything.
    pub defaults: Arc<Parameters>,
    /// Notifications that arrived during leasepool's own SQL. They belong to the client that holds the backend.
    pub notifications: Vec<u8>,
    /// The task that clears the way for its last DROP DATABASE or the like. The next such statement replaces it.
    pub vacating: Option<AbortOnDropHandle<()>>,
    pub second_try: SecondTry,
    /// This is `None` until a pool with replicas has asked for it.
    facts: Option<positions::Facts>,
    /// The user that it logged in as. `connect_query` may make it act as another.
    login: String,
    transport: Transport,
    /// The body of the server's BackendKeyData.
    cancel_key: Vec<u8>,
    target: Target,
    may_rebalance: bool,
    /// Digests of the defaults that were stored for its user and database when it logged in.
    stored_defaults: maintenance::Rows,
    is_outdated: bool,
    may_read_roles: bool,
    _load_token: LoadToken,
}

impl Backend {
    fn new(id: u64, found: Found<PgDialer>, may_rebalance: bool) -> Self {
        let NewSession { transport, link, login } = found.session;
        let defaults = Arc::new(login.parameters);
        let mut server = ServerSession::new(id, defaults.clone());
        server.mishandles_role = baseline::mishandles_role(&defaults);
        server.pid = Fields(&login.key).int().unwrap_or(0);
        Self {
            login: String::from_utf8_lossy(defaults.get(b"session_authorization").unwrap_or_default()).into(),
            link,
            server,
            defaults,
            notifications: Vec::new(),
            vacating: None,
            second_try: SecondTry::default(),
            facts: None,
            transport,
            cancel_key: login.key,
            target: found.target,
            may_rebalance,
            stored_defaults: Vec::new(),
            is_outdated: false,
            may_read_roles: true,
            _load_token: found.load_token,
        }
    }

    /// Makes it a backend of one of the pool's `replicas`. Clients must not take their pool for a standby.
    async fn become_replica(&mut self) -> Result<(), ScriptError> {
        for parameters in [&mut self.defaults, &mut self.server.parameters] {
            if parameters.is_standby {
                Arc::make_mut(parameters).set(b"in_hot_standby", b"off")?;
            }
        }
        self.server.is_replica = true;
        self.facts().await.map(drop)
    }

    /// Returns whether the server has passed the signal on. If not, the cancel could still hit a later query.
    pub async fn cancel(&mut self) -> bool {
        self.transport.cancel(&self.cancel_key).await
    }
}

impl PooledConnection for Backend {
    fn info(&self) -> ConnectionInfo {
        ConnectionInfo {
            login: self.login.clone(),
            pid: self.server.pid,
            variant: Variant::default(),
            server: self.transport.endpoint.clone(),
            local: self.link.stream.local_address(),
            tls: self.link.stream.describe_tls(),
            role_check_interval: self.target.check_interval(),
            may_rebalance: self.may_rebalance,
            may_be_superseded: matches!(self.target, Target::ReadWrite | Target::Primary) && !self.may_rebalance,
        }
    }

    fn is_on_wrong_server(&self) -> bool {
        if self.target == Target::Any {
            return false;
        }
        // A client that has made its own session read-only says nothing about the server.
        let is_clients_own = self.server.settings.get(b"default_transaction_read_only").is_some();
        let (now, is_standby) = (&self.server.parameters, self.server.parameters.is_standby);
        let is_read_only = if is_clients_own { &self.defaults } else { now }.is_read_only_by_default;
        self.target.mismatch(ServerRole { is_standby, is_read_only }).is_some()
    }

    fn is_outdated(&self) -> bool {
        self.is_outdated
    }

    /// A server sends an idle connection nothing but the error with which it ends it.
    fn is_broken(&self) -> bool {
        self.link.stream.has_input()
    }

    fn watch(&self, waker: &Waker) {
        self.link.stream.wake_on_input(waker);
    }

    /// This never sends a Sync, which would commit a half-sent batch.
    async fn close(&mut self) {
        let Self { link, server, transport, cancel_key, .. } = self;
        let is_busy = server.owes_replies();
        let is_at_boundary = !is_busy && !server.is_broken && link.outbox.is_empty();
        let ending = async {
            if is_at_boundary {
                link.outbox.extend_from_slice(write::TERMINATE);
                link.flush().await;
            }
            link.abandon_output();
            link.stream.shutdown().await.ok();
            link.drain().await;
        };
        // A cancel that arrives between two of the client's pipelined requests is lost, so it is repeated.
        let cancelling = async {
            let mut pause = if is_busy { Duration::ZERO } else { FIRST_RECANCEL };
            loop {
                tokio::time::sleep(pause).await;
                if !transport.cancel(cancel_key).await {
                    return;
                }
                pause = (pause * 2).clamp(FIRST_RECANCEL, LONGEST_RECANCEL);
            }
        };
        tokio::select! {
            _ = timeout(if is_busy { BUSY_CLOSE } else { QUIET_CLOSE }, ending) => {}
            () = cancelling => {}
        }
    }
}
