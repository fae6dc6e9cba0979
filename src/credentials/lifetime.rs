//! The renewal schedule of anything that Vault grants for a time: a lease or a token.

use std::time::{Duration, Instant};

use crate::clock::{Backoff, before};

/// The back-off after a failed Vault request. Its cap is low, because service must return within seconds of
/// Vault's return.
pub const VAULT_RETRY: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(2));

/// Vault never states the maximum TTL. But a renewal for this long is cut to the time that is left of it.
pub const BEYOND_ANY_MAXIMUM: Duration = Duration::from_secs(10 * 365 * 24 * 3600);
/// Connections move to a successor within this time.
pub const MAX_DRAIN_TIME: Duration = Duration::from_secs(30);

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Lifetime {
    /// The TTL that was first granted. Renewals ask for it again, since a smaller increment would shorten the life.
    pub ttl: Duration,
    /// This is counted from when the request was sent, so it is never later than Vault's own deadline.
    pub ends_at: Instant,
    /// A renewal would gain nothing: Vault does not allow one, or the maximum TTL has been reached.
    pub is_final: bool,
    began_at: Instant,
    maximum: Maximum,
    /// The question for the maximum may have left far more than `ttl` granted, and the next renewal takes that back.
    is_overlong: bool,
}

/// What is known of the time beyond which no renewal reaches.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Maximum {
    Unasked,
    /// The question got no answer. An ordinary renewal goes first, so that asking can never cost the lease.
    Unanswered,
    /// Vault did not say, as for a periodic token. A renewal that is cut short still shows it.
    Unknown,
    At(Instant),
}

/// When something that has a last possible end must be replaced.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Rotation {
    /// A successor is due.
    pub begins_at: Instant,
    /// Nothing new may start after this.
    pub ends_at: Instant,
}

impl Lifetime {
    pub fn new(ttl: Duration, ends_at: Instant, renewable: bool) -> Self {
        let began_at = before(ends_at, ttl);
        Self { ttl, ends_at, is_final: !renewable, began_at, maximum: Maximum::Unasked, is_overlong: false }
    }

    /// Gives up learning the maximum ahead of time.
    pub fn never_ask_for_maximum(&mut self) {
        self.maximum = Maximum::Unknown;
    }

    /// Whether it can be renewed, and no renewal has been tried yet.
    pub fn is_new(&self) -> bool {
        !self.is_final && self.maximum == Maximum::Unasked && self.ends_at <= self.began_at + self.ttl
    }

    /// A renewal is due a third of the way through, which leaves time to retry before a successor is due at half.
    pub fn renew_at(&self) -> Option<Instant> {
        (!self.is_final).then(|| if self.is_overlong { self.began_at } else { before(self.ends_at, self.ttl * 2 / 3) })
    }

    /// Returns what the next renewal asks for. The first one finds out the maximum.
    pub fn increment(&self) -> Duration {
        if self.maximum == Maximum::Unasked && !self.is_final { BEYOND_ANY_MAXIMUM } else { self.ttl }
    }

    /// Takes Vault's answer to a renewal for `increment`.
    pub fn handle_renewal(&mut self, increment: Duration, sent_at: Instant, status: TtlStatus) {
        let is_question = increment == BEYOND_ANY_MAXIMUM;
        match status {
            TtlStatus::Remaining(granted) => {
                self.ends_at = sent_at + if is_question { granted.min(self.ttl) } else { granted };
                (self.is_final, self.is_overlong) = (granted < self.ttl, is_question && granted > self.ttl);
                self.maximum = match self.maximum {
                    _ if self.is_overlong => Maximum::At(sent_at + granted),
                    _ if is_question => Maximum::Unknown,
                    Maximum::Unanswered => Maximum::Unasked,
                    known => known,
                };
            }
            TtlStatus::Unavailable if is_question => (self.maximum, self.is_overlong) = (Maximum::Unanswered, true),
            TtlStatus::Declined if is_question => self.maximum = Maximum::Unknown,
            TtlStatus::Declined => self.is_final = true,
            TtlStatus::Unavailable | TtlStatus::Gone => {}
        }
    }

    /// Returns the time beyond which no renewal reaches, if that is known.
    pub fn real_end(&self) -> Option<Instant> {
        match self.maximum {
            _ if self.is_final => Some(self.ends_at),
            Maximum::At(at) => Some(at),
            _ => None,
        }
    }

    /// Plans a rotation that leaves running work `rotate_before`, or else half of the whole life. A quarter of the life
    /// is always used, which bounds how many are alive at once.
    pub fn rotation(&self, rotate_before: Option<Duration>) -> Option<Rotation> {
        let life = self.real_end()?.saturating_duration_since(self.began_at);
        let in_service = life - rotate_before.map_or(life / 2, |left| left.min(life * 3 / 4));
        let ends_at = self.began_at + in_service;
        Some(Rotation { begins_at: before(ends_at, MAX_DRAIN_TIME.min(in_service / 5)), ends_at })
    }
}

/// A request to Vault about a lease that it granted earlier.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LeaseRequest {
    Renew(Duration),
    LookUp,
    Revoke,
}

/// What Vault said about a lease or token that it granted earlier.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TtlStatus {
    /// It lives this much longer.
    Remaining(Duration),
    /// It has expired or was revoked.
    Gone,
    /// Vault will not do this, and asking again at once would not help.
    Declined,
    /// No answer came that can be relied on, so the request should be retried.
    Unavailable,
}
