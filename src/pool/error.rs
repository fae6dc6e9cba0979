//! What a borrower is told when it gets no connection.

use std::{fmt, sync::Arc, time::Duration};

use super::{BorrowErrorKind, Cap, PoolState, PooledConnection};
use crate::budget::BudgetStatus;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct BorrowError {
    pub kind: BorrowErrorKind,
    pool: Arc<str>,
    max_size: usize,
    waiting: usize,
    waited: Duration,
    is_paused: bool,
    /// Why the last connect failed. It is left out if the pool is at its full size anyway.
    cause: Option<String>,
    budget: Option<BudgetStatus>,
    cap: Option<Cap>,
}

impl BorrowError {
    pub(super) fn new<K: PooledConnection>(
        pool: &Arc<str>,
        state: &PoolState<K>,
        kind: BorrowErrorKind,
        waited: Duration,
    ) -> Self {
        let (ledger, max_size) = (&state.ledger, state.ledger.limits().max_size);
        let outage = state.connects.failure.as_ref().filter(|_| ledger.open_count() < max_size);
        let (cause, budget) = (outage.map(|outage| outage.error.clone()), state.limiting_budget().cloned());
        let (pool, waiting, is_paused) = (pool.clone(), ledger.waiting(), ledger.is_paused());
        Self { kind, pool, max_size, waiting, waited, is_paused, cause, budget, cap: state.caps.reached.clone() }
    }
}

impl fmt::Display for BorrowError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { pool, max_size, waiting, .. } = self;
        let pool_and_size = format!("pool \"{pool}\" (max_size {max_size})");
        let problem = match self.kind {
            BorrowErrorKind::QueueFull => format!("{pool_and_size} has a full queue of {waiting} clients"),
            BorrowErrorKind::TimedOut => format!("no connection of {pool_and_size} came free"),
            BorrowErrorKind::Unreachable | BorrowErrorKind::NoDatabase | BorrowErrorKind::LoginRefused => {
                let cause = self.cause.as_deref().unwrap_or("the server has not answered");
                return write!(f, "pool \"{pool}\" cannot open a connection: {cause}");
            }
            BorrowErrorKind::Stopping => return f.write_str("leasepool is shutting down"),
        };
        write!(f, "pool exhausted: {problem}; waited {} ms", self.waited.as_millis())?;
        if self.is_paused {
            return f.write_str("; the pool is paused, and requests wait for at most pause_timeout");
        }
        self.budget.iter().try_for_each(|budget| write!(f, "; {budget}"))?;
        self.cap.iter().try_for_each(|cap| write!(f, "; the {cap}"))?;
        self.cause.as_ref().map_or(Ok(()), |cause| write!(f, "; the pool cannot grow: {cause}"))
    }
}
