//! What one client has written and seen, as far as its choice of a replica depends on that. It does no I/O.

use std::time::Instant;

use super::Fallback;

/// After this many reads in a row have fallen back only because of the read before, a client lets a replica catch up.
const FIRST_CATCH_UP: u32 = 4;

/// What a client's next transaction needs, by its first request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Access {
    pub claim: Claim,
    pub effect: Effect,
}

/// Why a transaction may go to a replica.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Claim {
    None,
    /// It is read-only, because the client has said so.
    Declared,
    /// It is one SELECT that only reads.
    Select,
}

/// What a transaction may do on the primary.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Effect {
    /// It reads no table, as with a SET.
    Nothing,
    Reads,
    Writes,
}

/// What keeps a transaction on the primary although it has a [`Claim`].
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Needs {
    pub obstacle: Option<Fallback>,
    /// This is `None` if the server's default decides.
    pub is_serializable: Option<bool>,
    /// The client has set a role, which another login may lack.
    pub has_role: bool,
}

/// A replica by its place in the list, and its epoch.
pub type Visit = (usize, u64);

#[derive(Debug)]
pub struct Reader {
    pub(super) user: u64,
    /// When the client last had a reply that may have shown it data, and when one that may have ended a write.
    pub(super) seen_at: Option<Instant>,
    pub(super) wrote_at: Option<Instant>,
    /// The replica that has all that the client has seen, because that is where it saw the last of it.
    pub(super) home: Option<Visit>,
    /// The replica that the client is using or waiting for.
    pub(super) visit: Option<Visit>,
    pub(super) effect: Effect,
    /// Why the next read must go to the primary.
    pub(super) detour: Option<Fallback>,
    /// How many reads have fallen back since the client last wrote or used a replica.
    trailing_reads: u32,
}

impl Access {
    pub const WRITE: Self = Self { claim: Claim::None, effect: Effect::Writes };
}

impl Reader {
    /// `seen_at` is for a client that has run queries before its pool had replicas.
    pub fn new(user: u64, seen_at: Option<Instant>) -> Self {
        Self {
            user,
            seen_at,
            wrote_at: seen_at,
            home: None,
            visit: None,
            effect: Effect::Writes,
            detour: None,
            trailing_reads: 0,
        }
    }

    /// Call it when the client goes on to another request on the same backend, which was not judged with the first.
    pub fn note_unjudged_request(&mut self) {
        self.effect = Effect::Writes;
    }

    /// Sends the client's next request to the primary, because a replica has not served it after all.
    pub fn fall_back(&mut self, reason: Fallback) {
        self.detour = Some(reason);
    }

    /// Returns what the reply may have been on the primary. On a replica that is nothing.
    pub(super) fn note_reply(&mut self, now: Instant) -> Effect {
        match (self.visit, self.effect) {
            (Some(visit), _) => {
                (self.seen_at, self.home, self.trailing_reads) = (Some(now), Some(visit), 0);
                return Effect::Nothing;
            }
            (None, Effect::Nothing) => {}
            (None, Effect::Reads) => (self.seen_at, self.home) = (Some(now), None),
            (None, Effect::Writes) => {
                (self.seen_at, self.wrote_at, self.home, self.trailing_reads) = (Some(now), Some(now), None, 0);
            }
        }
        self.effect
    }

    /// Counts a read that only the client's earlier reads keep from a replica. Returns whether it should wait for one.
    ///
    /// Each read on the primary is newer than the replicas, so a client that never pauses would stay there for good.
    /// The tries get rarer, since they fail while a replica is slow.
    pub(super) fn is_due_to_catch_up(&mut self) -> bool {
        self.trailing_reads = self.trailing_reads.saturating_add(1);
        let count = self.trailing_reads;
        count >= FIRST_CATCH_UP && count.is_power_of_two() && count.trailing_zeros().is_multiple_of(2)
            || count.is_multiple_of(4096)
    }
}
