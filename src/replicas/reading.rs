//! What a wire protocol must find out about a primary and its replicas.

use crate::pool::Connector;

/// A point in a primary's history, such as an LSN or a set of GTIDs.
pub trait Position: Clone + PartialEq + Send + 'static {
    /// Whether a server at this position has every transaction that one at `other` has.
    fn includes(&self, other: &Self) -> bool;

    /// Whether a replica at this position cannot have got there by following a primary that is at `primary` now.
    fn is_ahead_of(&self, primary: &Self) -> bool;
}

/// What does not change while a connection is open.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct ServerFacts {
    /// A digest that a primary shares with its replicas.
    pub cluster: u64,
    /// A digest that tells one server from another, and from itself before a restart if the protocol can.
    pub instance: u64,
    /// Transactions are SERIALIZABLE by default.
    pub is_serializable: bool,
}

/// What the primary had at some moment after it was asked.
pub struct PrimaryReading<P> {
    pub server: ServerFacts,
    /// A replica that follows the primary gets this far, even if nothing more is written. Lag is measured by it.
    pub shipped: P,
    /// This includes every commit that a client can have made or seen, on any server.
    pub latest: P,
}

pub struct ReplicaReading<P> {
    pub server: ServerFacts,
    /// This is `None` if the server takes writes.
    pub replayed: Option<P>,
}

pub struct ReadError {
    pub text: String,
    /// The connection cannot be used again.
    pub is_broken: bool,
}

/// A connector whose servers may have replicas.
pub trait Replicated: Connector {
    type Position: Position;
    /// What one reading of the primary leaves for the next.
    type Memory: Default + Send;

    fn read_primary(
        connection: &mut Self::Connection,
        memory: &mut Self::Memory,
    ) -> impl Future<Output = Result<PrimaryReading<Self::Position>, ReadError>> + Send;

    fn read_replica(
        connection: &mut Self::Connection,
    ) -> impl Future<Output = Result<ReplicaReading<Self::Position>, ReadError>> + Send;

    /// Returns what a connection to a replica has found when it was opened.
    fn server_of(connection: &Self::Connection) -> ServerFacts;
}
