//! The start of the last statement that a backend was sent, kept in case its client turns out to be a leak.

use super::Server;
use crate::postgres::sql::{self, Dialect};

const KEPT: usize = 512;

/// Its buffer is made with the backend, so that no query allocates.
pub struct LastStatement {
    start: Vec<u8>,
    dialect: Dialect,
}

impl Default for LastStatement {
    fn default() -> Self {
        Self { start: Vec::with_capacity(KEPT), dialect: Dialect::default() }
    }
}

impl LastStatement {
    pub(super) fn clear(&mut self) {
        self.start.clear();
    }

    pub fn without_literals(&self) -> String {
        let is_cut = self.start.len() == KEPT && !self.start.contains(&0);
        sql::redact(&self.start, self.dialect) + if is_cut { "..." } else { "" }
    }
}

impl Server {
    #[inline]
    pub(super) fn note_statement(&mut self, sql: &[u8], dialect: Dialect) {
        let mut start = &sql[..sql.len().min(KEPT)];
        // In an unknown dialect, nobody can tell where a string with a backslash ends.
        if self.hold.has_unannounced_literals {
            start = &start[..memchr::memchr(b'\\', start).unwrap_or(start.len())];
        }
        start.clone_into(&mut self.last_statement.start);
        self.last_statement.dialect = dialect;
    }
}
