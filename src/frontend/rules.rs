//! The pool's settings that a protocol's tracker obeys.

use super::{Isolation, Mode};

/// A client keeps the rules that were in force when it logged in.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct SessionRules {
    pub mode: Mode,
    pub isolation: Isolation,
    pub move_sessions: bool,
    pub statements_per_backend: usize,
    pub statement_bytes_per_client: usize,
}
