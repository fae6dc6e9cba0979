//! What a pool needs from a wire protocol.

use std::{io, net::SocketAddr, task::Waker, time::Duration};

use futures_util::future::BoxFuture;

use super::{Maintenance, Product, Variant};
use crate::{
    budget::{Budget, ClaimLocks},
    credentials::Conninfo,
    hosts::{ConnectError, Dialer, Search},
    net::Endpoint,
};

/// How long a server may take to answer a check.
pub const CHECK_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a server may take to close its end, with nothing running and with a query to stop.
pub const QUIET_CLOSE: Duration = Duration::from_secs(5);
pub const BUSY_CLOSE: Duration = Duration::from_secs(30);

/// Opens, maintains and closes the connections of one pool.
pub trait Connector: Send + Sync + 'static {
    type Connection: PooledConnection;
    type Dialer: Dialer;
    const PRODUCT: Product;
    /// Whether a check can ask about other users than its connection's own. If not, the pool tries a login as each.
    const SEES_OTHER_LOGINS: bool = true;

    fn connect(&self, conninfo: &Conninfo) -> impl Future<Output = Result<Self::Connection, ConnectError>> + Send;

    /// Opens the control connection, which holds the pool's claim in a budget.
    fn connect_control(
        &self,
        conninfo: &Conninfo,
        budget: &Budget,
    ) -> impl Future<Output = Result<Self::Connection, ConnectError>> + Send;

    /// Runs one maintenance task. A check also returns those of `logins` that the server no longer knows.
    fn maintain(
        &self,
        connection: &mut Self::Connection,
        task: Maintenance,
        logins: &[String],
    ) -> impl Future<Output = Result<Vec<String>, String>> + Send;

    /// Whether `server` now refuses credentials that it once accepted.
    fn is_login_gone(&self, _conninfo: &Conninfo, _server: &Endpoint) -> impl Future<Output = bool> + Send {
        async { false }
    }

    /// Asks which of the server's sessions in `pids` wait for a lock. The first has waited longest. With no `pids` it
    /// only makes a round trip.
    fn lock_waits(
        &self,
        connection: &mut Self::Connection,
        pids: &[i32],
    ) -> impl Future<Output = Result<LockWaits, String>> + Send;

    /// Prepares a search of the pool's hosts, with which the pool rebalances and watches for a failover.
    fn search(&self, conninfo: &Conninfo) -> impl Future<Output = io::Result<Search<'_, Self::Dialer>>> + Send;

    /// Whether the servers in `url` are known to be down. The pool asks this when Vault cannot issue credentials, so
    /// there is no login to try. Answer false if a probe without a login would do harm, as it does on MySQL.
    fn is_unreachable(url: &Conninfo) -> impl Future<Output = bool> + Send;
}

/// Work that a protocol would otherwise do before a client's request. The pool has it done along with the check of a
/// connection that was used recently.
pub trait WarmUp<K>: Send + Sync {
    /// An error means that the connection cannot be used again.
    fn warm_up<'a>(&'a self, connection: &'a mut K) -> BoxFuture<'a, Result<(), String>>;
}

/// The sessions that wait for a lock, other than a lock that applications take in order to wait for each other.
#[derive(Debug, Default)]
pub struct LockWaits {
    pub waiting: Vec<i32>,
    /// The session at the head of the chain that the longest waiter is in.
    pub blocker: Option<i32>,
}

/// A connection as a pool sees it. Only `close` may wait for the server.
pub trait PooledConnection: ClaimLocks + Send + 'static {
    fn info(&self) -> ConnectionInfo;

    /// Whether an idle connection has an error or EOF to read. This makes no system call unless the socket is ready.
    fn is_broken(&self) -> bool;

    /// Whether its server is a standby where the pool wants a primary, or the reverse.
    fn is_on_wrong_server(&self) -> bool;

    /// Whether a refresh has found that a new connection would start with other defaults.
    fn is_outdated(&self) -> bool;

    /// Registers `waker` to be woken when an idle connection may have broken.
    fn watch(&self, waker: &Waker);

    /// Stops whatever runs on the connection, and returns once the server has closed its end or timed out.
    fn close(&mut self) -> impl Future<Output = ()> + Send;
}

/// The facts about a connection that do not change while it is open.
#[derive(Debug)]
pub struct ConnectionInfo {
    /// The name by which the server knows the connection's user.
    pub login: String,
    pub pid: i32,
    pub variant: Variant,
    pub server: Endpoint,
    pub local: Option<SocketAddr>,
    pub tls: Option<Box<str>>,
    /// How often a round trip must confirm that the server is still primary or standby, as the pool wants.
    pub role_check_interval: Option<Duration>,
    /// Whether the URL allows a better server to turn up, so that the pool must rebalance.
    pub may_rebalance: bool,
    /// Whether the URL asks for a primary, so that the pool must watch for a failover.
    pub may_be_superseded: bool,
}
