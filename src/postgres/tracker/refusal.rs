//! A request that gets an error in place of a backend, because the pool refused it or the client cancelled it.

use crate::postgres::{
    sql::Flags,
    wire::{PgError, sqlstate},
};

#[derive(Clone, Copy, PartialEq, Eq)]
enum RequestKind {
    /// None of its messages has been read yet.
    Unknown,
    /// A Query or FunctionCall, which ends with its last byte.
    Simple,
    /// Extended-protocol messages, which end with a Sync.
    Batch,
}

/// A refused request. Its messages are read and dropped up to its end, and its error is reported once.
pub struct RefusedRequest {
    error: PgError,
    kind: RequestKind,
    is_reported: bool,
    begins_transaction: bool,
    /// It has a statement that is not a BEGIN.
    has_statement: bool,
}

impl RefusedRequest {
    pub fn new(error: PgError) -> Self {
        Self { error, kind: RequestKind::Unknown, is_reported: false, begins_transaction: false, has_statement: false }
    }

    pub fn is_simple(&self) -> bool {
        self.kind == RequestKind::Simple
    }

    pub fn note_message(&mut self, tag: u8) {
        let is_simple = self.kind == RequestKind::Unknown && matches!(tag, b'Q' | b'F');
        self.kind = if is_simple { RequestKind::Simple } else { RequestKind::Batch };
    }

    pub fn note_sql(&mut self, flags: Flags) {
        self.begins_transaction |= flags.contains(Flags::BEGINS);
        self.has_statement |= flags.contains(Flags::PLANNABLE) || !flags.contains(Flags::BEGINS);
    }

    /// Writes the error, unless that has been done. Returns whether the request has a BEGIN.
    pub fn report(&mut self, to_client: &mut Vec<u8>, defers_begin: bool) -> Result<bool, PgError> {
        // A client rolls back after a statement has failed, but not after a lone BEGIN has.
        let may_fail_transaction = defers_begin && self.has_statement;
        if self.begins_transaction && !may_fail_transaction && self.error.code != sqlstate::QUERY_CANCELED {
            return Err(self.error.clone());
        }
        if !std::mem::replace(&mut self.is_reported, true) {
            self.error.write_error(to_client);
        }
        Ok(self.begins_transaction)
    }
}
