//! Tells the errors that are due to the server's state from those that are due to a client's SQL.

use crate::postgres::wire::{error_field, sqlstate};

/// Describes an error that the diagnosis counts. The words are leasepool's, since the server's may quote a client's data.
/// `was_cancelled` says that leasepool has sent a cancel for the request.
pub fn describe(body: &[u8], was_cancelled: bool) -> Option<&'static str> {
    Some(match error_field(body, b'C')? {
        code if code == sqlstate::QUERY_CANCELED.as_bytes() && !was_cancelled => {
            "PostgreSQL cancelled a query, at statement_timeout or for pg_cancel_backend (SQLSTATE 57014)"
        }
        // NOWAIT gives the same code from another routine, and apps ask for that.
        b"55P03" if error_field(body, b'R')? == b"ProcessInterrupts" => {
            "a query waited for a lock until lock_timeout (SQLSTATE 55P03)"
        }
        b"25006" => "a write was refused, because the server or the transaction is read-only (SQLSTATE 25006)",
        b"53100" => "PostgreSQL's disk is full (SQLSTATE 53100)",
        [b'5', b'3', ..] => "PostgreSQL ran out of memory or of another resource (SQLSTATE class 53)",
        [b'5', b'8', ..] => "PostgreSQL had an I/O error or another system error (SQLSTATE class 58)",
        b"XX001" | b"XX002" => "PostgreSQL found corrupted data (SQLSTATE XX001 or XX002)",
        _ => return None,
    })
}
