//! The cancels that a process passes to its siblings, because their client is not its own.

use super::{Frontend, Registry};
use crate::pool::Signal;

const CANCEL: u8 = b'C';
const KILL_QUERY: u8 = b'Q';
const KILL: u8 = b'K';

impl Frontend {
    /// Returns whether a sibling has the client with this key.
    pub async fn cancel_at_sibling(&self, pid: i32, secret: &[u8]) -> bool {
        self.siblings.ask(&[&[CANCEL], &pid.to_be_bytes()[..], secret].concat()).await
    }

    /// Returns whether a sibling has a client with this id and this [`owner`](crate::pool::ClientIdentity::owner).
    pub async fn kill_at_sibling(&self, pid: i32, owner: &str, is_of_query: bool) -> bool {
        let kind = if is_of_query { KILL_QUERY } else { KILL };
        self.siblings.ask(&[&[kind], &pid.to_be_bytes()[..], owner.as_bytes()].concat()).await
    }
}

impl Registry {
    /// Carries out a sibling's request, and returns whether it was about a client of this process.
    pub fn answer_sibling(&self, request: &[u8]) -> bool {
        let Some((&[kind, pid @ ..], proof)) = request.split_first_chunk::<5>() else { return false };
        let signal = match kind {
            CANCEL => return self.cancel(i32::from_be_bytes(pid), proof),
            KILL_QUERY => Signal::CANCEL,
            KILL => Signal::KILL,
            _ => return false,
        };
        let found =
            self.get(i32::from_be_bytes(pid)).filter(|client| client.borrower.identity.owner().as_bytes() == proof);
        found.inspect(|client| client.borrower.signals.send(signal)).is_some()
    }
}
