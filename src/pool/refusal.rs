//! What a borrower is told when it gets no connection.

use std::{fmt, sync::Arc, time::Duration};

use super::Denial;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Refusal {
    pub denial: Denial,
    pub(super) pool: Arc<str>,
    pub(super) max_size: usize,
    pub(super) waiting: usize,
    pub(super) waited: Duration,
    /// Why the last connect failed, if it did.
    pub(super) cause: Option<Arc<str>>,
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { pool, max_size, waiting, .. } = self;
        let waited = self.waited.as_millis();
        match self.denial {
            Denial::QueueFull => write!(
                f,
                "pool exhausted: pool \"{pool}\" (max_size {max_size}) has a full queue of {waiting} clients; waited {waited} ms"
            )?,
            Denial::TimedOut => write!(
                f,
                "pool exhausted: no connection of pool \"{pool}\" (max_size {max_size}) came free; waited {waited} ms"
            )?,
            Denial::Unreachable => {
                let cause = self.cause.as_deref().unwrap_or("the server has not answered");
                return write!(f, "pool \"{pool}\" cannot open a connection: {cause}");
            }
            Denial::Stopping => return f.write_str("leasepool is shutting down"),
        }
        self.cause.as_ref().map_or(Ok(()), |cause| write!(f, "; the pool cannot grow: {cause}"))
    }
}
