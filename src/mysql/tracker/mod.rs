//! Follows the packets between a client and its backend, and says when the backend is free again. It does no I/O.
//!
//! A [`ClientSession`] lasts as long as its client, and a [`ServerSession`] as long as its backend. The relay gives a
//! client's bytes to [`handle_client`], and a backend's to [`handle_server`]. Both edit a [`Pipe`](crate::net::Pipe),
//! and keep no more than one reply's last packet or one request's first [`HEAD_BYTES`].
//!
//! As a server does, the tracker takes one command at a time. A command goes through these steps:
//!
//! 1. `plan` reads its head, and either answers it or makes a [`Request`] of it. `begin` answers a plain BEGIN.
//! 2. `requests` asks for a backend, and for what `set_up` finds that it needs. It then sends the request on.
//! 3. `replies` passes the reply back in the form that the client's capabilities call for.
//! 4. `outcome` records what the request has left on the backend, in `holds`, `unread` and `leftovers`.
//!
//! In a pool with replicas, `access` says which server a request needs.
//!
//! What takes a round trip of leasepool's own is an [`Interrupt`], which the relay carries out.

mod access;
mod begin;
mod client;
mod copies;
mod framing;
mod holds;
mod leftovers;
mod outcome;
mod parameters;
mod plan;
mod read_back;
mod replies;
mod requests;
mod server;
mod set_up;
#[cfg(test)]
mod tests;
mod unread;

pub use client::ClientSession;
pub use copies::{Saved, Warnings};
pub use leftovers::Linger;
pub use read_back::READ_INSERT_ID;
pub use replies::handle_server;
pub use requests::handle_client;
pub use server::{NextTransaction, ServerSession};
pub use set_up::SetUp;
pub use unread::{Topics, Unread};

use super::{
    sql::{Kill, Scan},
    wire::{MyError, Violation},
};
use crate::pool::Ending;

/// A request up to this size is read whole before any of it is sent. A larger one is streamed.
const HEAD_BYTES: usize = 16 * 1024;

/// Why the tracker cannot go on by itself.
#[derive(Debug, PartialEq)]
pub enum Interrupt {
    /// Do what [`SetUp`] lists, and then call [`ClientSession::plan_again`].
    SetUp,
    /// The client has no use for what its last statement left, so its backend may go back first.
    Settle,
    /// These three wait for [`ClientSession::answer`].
    Reset,
    Kill(Kill),
    ChangeUser(Box<[u8]>),
    /// The client must be ended with this error.
    Fatal(Ending, Box<MyError>),
    /// The backend cannot be used again.
    ServerFault(String),
}

impl From<Violation> for Interrupt {
    fn from(violation: Violation) -> Self {
        Self::ServerFault(violation.to_string())
    }
}

/// A command that needs a backend.
#[derive(Debug, Clone, PartialEq)]
struct Request {
    kind: Kind,
    /// The client's id of the statement that it is about, or zero.
    statement: u32,
    scan: Scan,
    /// The head does not hold all of its SQL, so `scan` is not complete.
    is_large: bool,
    /// Its SQL has a semicolon before its end, if only within a string.
    has_semicolon: bool,
    /// Its SQL reads the same in every character set and `sql_mode`. This is worked out only if it may matter.
    is_unambiguous: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Kind {
    Query,
    Prepare,
    Execute,
    LongData,
    Fetch,
    ResetStatement,
    FieldList,
    Statistics,
    /// Any other command that gets an OK, an error or rows.
    Other,
}
