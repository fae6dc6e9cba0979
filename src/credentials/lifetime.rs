//! The renewal schedule of anything that Vault grants for a time: a lease or a token.

use std::time::{Duration, Instant};

use crate::clock::{Backoff, before};

/// Capped low, because service must return within seconds of Vault's return.
pub const VAULT_RETRY: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(2));

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Lifetime {
    /// As first granted. Renewals ask for this again: a smaller increment would shorten the life.
    pub ttl: Duration,
    /// Counted from when the request was sent, so never later than Vault's own deadline.
    pub ends_at: Instant,
    /// Renewing would gain nothing.
    pub is_final: bool,
}

impl Lifetime {
    pub fn new(ttl: Duration, ends_at: Instant, renewable: bool) -> Self {
        Self { ttl, ends_at, is_final: !renewable }
    }

    /// A third of the way through, which leaves time to retry before a successor is due at half.
    pub fn renew_at(&self) -> Option<Instant> {
        (!self.is_final).then(|| before(self.ends_at, self.ttl * 2 / 3))
    }

    /// Vault never states the maximum TTL. A shorter grant than was asked for is the only sign of it.
    pub fn renewed(&mut self, asked_at: Instant, granted: Duration) {
        self.ends_at = asked_at + granted;
        self.is_final = granted < self.ttl;
    }
}

/// What Vault said about a lease or token that it granted earlier.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Answer {
    /// It lives this much longer.
    Remaining(Duration),
    Gone,
    /// Vault will not do this, and asking again at once would not help.
    Declined,
    Unavailable,
}
