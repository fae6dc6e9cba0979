//! A connection to MariaDB or MySQL, and all that leasepool itself says to the server.
//!
//! The pool calls a [`MyConnector`] to open a [`Backend`]. `dial` connects to one address with or without TLS, and
//! `auth` logs in. `baseline` then gives the session the pool's role, settings and database.
//!
//! While a client has the backend, the relay uses its `link` directly. In between, leasepool runs SQL of its own
//! through `query`: `set_up` prepares the backend for a client, and `checks` asks what the pool and its operator want
//! to know. `probe` reads what a client has changed, which is its `variables`, its `holds` and its `leftovers`.
//! `positions` compares a replica with its primary.

mod auth;
mod baseline;
mod checks;
mod connector;
mod dial;
mod holds;
mod leftovers;
mod positions;
mod probe;
mod query;
mod set_up;
mod variables;

use std::{sync::Arc, task::Waker, time::Duration};

pub use connector::MyConnector;
use dial::Way;
pub use dial::{TlsSettings, variant_of};
pub use query::{QueryError, rows_if_allowed};
use tokio::{io::AsyncWriteExt, time::timeout};

use super::{
    state::{Defaults, Value},
    tracker::ServerSession,
    wire::{command, handshake::Greeting, write_command},
};
use crate::{
    budget::{Budget, Claim, ClaimLocks},
    frontend::BackendProfile,
    hosts::{LoadToken, ServerRole, Target},
    net::Link,
    pool::{BUSY_CLOSE, ConnectionInfo, PooledConnection, QUIET_CLOSE, Variant},
    replicas::{SecondTry, ServerFacts},
};

pub const NO_BUDGETS: &str =
    "budgets are not supported for MariaDB and MySQL; remove it, and divide `max_size` instead";

pub struct Backend {
    pub link: Link,
    pub server: ServerSession,
    pub defaults: Arc<Defaults>,
    /// It has carried out a request, so its loss says nothing about the next backend.
    pub has_served: bool,
    pub second_try: SecondTry,
    /// This is `None` until a pool with replicas has asked for it.
    facts: Option<ServerFacts>,
    way: Way,
    greeting: Greeting,
    profile: BackendProfile,
    /// The database that the pool's clients start in.
    database: String,
    /// The roles and the common global variables that it had when it was new.
    baseline: Vec<Value>,
    /// The server has an `init_connect`, which a reset or a change of user would undo.
    pub has_init_connect: bool,
    target: Target,
    is_read_only: bool,
    may_rebalance: bool,
    is_outdated: bool,
    _load_token: LoadToken,
}

impl Backend {
    pub fn variant(&self) -> Variant {
        self.way.variant
    }

    /// Returns whether the server has taken the KILL. If not, it could still hit a later query.
    pub async fn kill_query(&mut self) -> bool {
        self.way.kill("QUERY", self.greeting.connection_id).await
    }
}

impl PooledConnection for Backend {
    fn info(&self) -> ConnectionInfo {
        ConnectionInfo {
            login: self.way.user().to_owned(),
            pid: self.greeting.connection_id as i32,
            variant: self.way.variant,
            server: self.way.endpoint.clone(),
            local: self.link.stream.local_address(),
            tls: self.link.stream.describe_tls(),
            role_check_interval: self.target.check_interval(),
            may_rebalance: self.may_rebalance,
            may_be_superseded: self.target == Target::ReadWrite && !self.may_rebalance,
        }
    }

    #[inline]
    fn is_on_wrong_server(&self) -> bool {
        self.target.mismatch(ServerRole { is_standby: false, is_read_only: self.is_read_only }).is_some()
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

    /// A server does not notice that a query's client has gone, so the query is killed.
    async fn close(&mut self) {
        let is_busy = self.server.is_busy() || self.server.is_broken || !self.link.outbox.is_empty();
        let Self { link, way, greeting, server, .. } = self;
        let ending = async {
            if !is_busy {
                write_command(&mut link.outbox, command::QUIT, &[]);
                link.flush().await;
            }
            link.abandon_output();
            link.stream.shutdown().await.ok();
            link.drain().await;
        };
        let killing = async {
            // A connection that is merely lost ends at once, and costs no second login.
            if !server.is_running() {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
            if !is_busy || way.kill("CONNECTION", greeting.connection_id).await {
                std::future::pending::<()>().await;
            }
        };
        tokio::select! {
            _ = timeout(if is_busy { BUSY_CLOSE } else { QUIET_CLOSE }, ending) => {}
            () = killing => {}
        }
    }
}

impl ClaimLocks for Backend {
    async fn publish(&mut self, _: &Budget, _: Option<Claim>, _: Claim) -> Result<Vec<Claim>, String> {
        Err(NO_BUDGETS.to_owned())
    }

    async fn until_closed(&mut self) {
        self.link.drain().await;
    }
}
