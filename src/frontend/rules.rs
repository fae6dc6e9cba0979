//! The pool's settings that a protocol's tracker obeys.

use super::{Isolation, Mode};

/// A client keeps the rules that were in force when it logged in.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct SessionRules {
    pub mode: Mode,
    pub isolation: Isolation,
    pub move_sessions: bool,
    pub defer_begin: bool,
    pub statements_per_backend: usize,
    pub statement_bytes_per_client: usize,
}

impl SessionRules {
    /// Whether a BEGIN may be answered at once, and sent with the transaction's first statement.
    #[inline]
    pub fn defers_begin(&self) -> bool {
        self.defer_begin && self.mode == Mode::Transaction
    }
}
