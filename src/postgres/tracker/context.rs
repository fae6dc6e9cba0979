//! The argument that all the message handlers share.

use super::{SessionRules, client::ClientSession, server::ServerSession};
use crate::net::Pipe;

/// Borrows both sessions, the pool's rules and the bytes in transit. It has no state of its own.
pub struct Context<'a, 'p> {
    pub client: &'a mut ClientSession,
    pub server: &'a mut ServerSession,
    pub rules: &'a SessionRules,
    pub pipe: &'a mut Pipe<'p>,
}
