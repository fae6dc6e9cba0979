//! Sends reads to a pool's replicas, without showing a client less than it has written or seen. Nothing here knows a
//! wire protocol.
//!
//! Consistency is kept by the clock. The `monitor` reads the primary's position again and again, and the `timeline`
//! keeps each with the moment at which it was asked for. A replica that has replayed a position has all that was
//! committed before that moment. A client's [`Reader`] only notes when the client last had a reply, and may use a
//! replica that has caught up to a later moment. So no client's query carries or waits for a position.
//!
//! - [`Router`](router::Router) makes every decision, and does no I/O. It has a `Standing` for each replica, and
//!   `pace` tells it how soon to look again.
//! - [`Replicas`] keeps the router under one lock, and has a [`Pool`](crate::pool::Pool) for each replica.
//! - A protocol says what each request needs as an [`Access`], and reads positions through [`Replicated`].
//! - [`SecondTry`] keeps a lone read until its first row, in case the replica refuses it.

mod comparison;
mod fallback;
mod monitor;
mod pace;
mod reader;
mod reading;
mod router;
mod second_try;
mod set;
#[cfg(test)]
mod simulation;
mod standing;
mod status;
mod timeline;

use std::time::Duration;

pub use comparison::compare;
pub use fallback::Fallback;
pub use reader::{Access, Claim, Effect, Needs, Reader};
pub use reading::{Position, PrimaryReading, ReadError, ReplicaReading, Replicated, ServerFacts};
pub use second_try::{SecondTry, Verdict};
pub use set::{Destination, ReplicaLogins, Replicas};
pub use status::{ReplicasHandle, ReplicasStatus};

pub const MAX_REPLICAS: usize = 16;

/// The error for a later statement of a transaction that is on a replica.
pub const NEEDS_PRIMARY: &str = "this statement needs the primary, but its read-only transaction is on a replica; try \
    the transaction again, and leasepool will keep this connection on the primary";

/// Returns the error that ends a client which would keep a replica's backend. `reason` is why it is pinned.
pub fn explain_pin(reason: &str) -> String {
    format!(
        "terminating connection because its read-only transaction has left state ({reason}) on a replica; run such SQL \
         in a transaction that is not read-only"
    )
}

/// Which requests go to a replica.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Reads {
    /// Transactions that the client has made read-only.
    Declared,
    /// Those, and a lone SELECT that does nothing but read.
    Auto,
}

/// Whose writes a read must show.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Consistency {
    Client,
    /// Those of all clients of the same user.
    User,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ReplicaRules {
    pub reads: Reads,
    pub consistency: Consistency,
    pub max_lag: Duration,
    /// The replicas have credentials or a role of their own.
    pub has_own_login: bool,
}

impl Reads {
    pub fn label(self) -> &'static str {
        ["declared", "auto"][self as usize]
    }
}

impl Consistency {
    pub fn label(self) -> &'static str {
        ["client", "user"][self as usize]
    }
}
