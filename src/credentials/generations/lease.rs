//! When one lease ends, and when to renew it, look it up and revoke it.

use std::time::{Duration, Instant};

use crate::{
    clock::{Backoff, before, earlier, next_after},
    credentials::{LeaseRequest, LeaseTerms, Lifetime, Rotation, TokenStatus, TtlStatus, VAULT_RETRY},
};

/// Vault counts in whole seconds, so its figures and ours differ by up to this.
pub const MAX_ROUNDING: Duration = Duration::from_secs(2);
/// How long new connections wait to hear that a lease was not revoked after all.
const SUSPICION_TIMEOUT: Duration = Duration::from_secs(1);

/// The schedule of one lease. It has at most one request to Vault in flight.
#[derive(Debug)]
pub struct Lease {
    lifetime: Lifetime,
    token: TokenStatus,
    rotate_before: Option<Duration>,
    lookup_at: Instant,
    /// The request that Vault has yet to answer, and when it was sent.
    in_flight: Option<(LeaseRequest, Instant)>,
    /// When a connection broke, as it would if the lease were being revoked.
    suspected_at: Option<Instant>,
    retry: Backoff,
    /// The lease may last until this, as after a renewal whose answer was lost.
    may_last_until: Option<Instant>,
    is_gone: bool,
}

impl Lease {
    pub fn new((lifetime, token): LeaseTerms, rotate_before: Option<Duration>, lookup_at: Instant) -> Self {
        let (in_flight, suspected_at, may_last_until) = (None, None, None);
        let (retry, is_gone) = (VAULT_RETRY, false);
        Self { lifetime, token, rotate_before, lookup_at, in_flight, suspected_at, retry, may_last_until, is_gone }
    }

    pub fn set_rotate_before(&mut self, rotate_before: Option<Duration>) {
        self.rotate_before = rotate_before;
    }

    /// Returns the latest time to which renewals are known to be able to keep the lease.
    pub fn real_end(&self) -> Instant {
        self.hard_end().unwrap_or(self.ends_at())
    }

    /// Returns the time beyond which no renewal reaches, if Vault has shown it for the lease or for its token.
    pub fn hard_end(&self) -> Option<Instant> {
        earlier(self.lifetime.real_end(), self.token.lifetime.as_ref().and_then(Lifetime::real_end))
    }

    /// Whether a renewal has been sent, or none is possible. Either way, asking for the real end would add nothing.
    pub fn has_asked_for_end(&self) -> bool {
        self.in_flight.is_some() || !self.lifetime.is_new()
    }

    /// Returns when a successor will be due if renewals go on working. Unlike `stale_at`, no renewal moves it.
    pub fn planned_rotation(&self, fetched_at: Instant) -> Option<Instant> {
        let [own, of_token] = self.rotations().map(|rotation| Some(rotation?.begins_at));
        let runs_short_at = own.and(self.lifetime.real_end()).map(|end| before(end, self.shorter_ttl() / 2));
        let first = [own, of_token, runs_short_at, self.token.replaced_at].into_iter().flatten().min()?;
        Some(first.max(fetched_at + self.shorter_ttl() / 8))
    }

    /// Returns when new work must have left the lease, so that what runs on it has its time.
    pub fn rotation_ends_at(&self) -> Option<Instant> {
        let [own, of_token] = self.rotations().map(|rotation| Some(rotation?.ends_at));
        earlier(own, of_token)
    }

    /// Returns the time that long work really has, if that is less than `rotate_before` asks for.
    pub fn shortfall(&self) -> Option<Duration> {
        let left = |lifetime: &Lifetime, wanted| Some(lifetime.real_end()? - lifetime.rotation(wanted)?.ends_at);
        let of_token = self.token.lifetime.as_ref().and_then(|token| left(token, None));
        let least = left(&self.lifetime, self.rotate_before).into_iter().chain(of_token).min()?;
        (least + MAX_ROUNDING < self.rotate_before?).then_some(least)
    }

    /// Returns the rotations that the lease's real end and its token's call for. Each counts only if a successor would
    /// last longer.
    fn rotations(&self) -> [Option<Rotation>; 2] {
        let token = self.token.lifetime.as_ref();
        let ends = token.and_then(Lifetime::real_end).zip(self.lifetime.real_end());
        let is_futile = self.token.is_newest && ends.is_some_and(|(token, own)| token < own + MAX_ROUNDING);
        let of_token = token.and_then(|token| token.rotation(None)).filter(|_| !self.token.is_newest);
        [self.lifetime.rotation(self.rotate_before).filter(|_| !is_futile), of_token]
    }

    /// A lease ends with the token that fetched it, whatever its own duration says.
    pub fn ends_at(&self) -> Instant {
        self.capped_by_token(self.lifetime.ends_at)
    }

    /// Returns the time by which Vault will have revoked the lease by itself.
    fn surely_ends_at(&self) -> Instant {
        self.capped_by_token(self.may_last_until.map_or(self.lifetime.ends_at, |at| at.max(self.lifetime.ends_at)))
    }

    fn capped_by_token(&self, end: Instant) -> Instant {
        self.token.lifetime.as_ref().map_or(end, |token| token.ends_at.min(end))
    }

    /// Returns the lease's TTL or its token's, whichever is shorter.
    pub fn shorter_ttl(&self) -> Duration {
        self.token.lifetime.as_ref().map_or(self.lifetime.ttl, |token| token.ttl.min(self.lifetime.ttl))
    }

    /// Returns when a successor is due.
    pub fn stale_at(&self, fetched_at: Instant) -> Option<Instant> {
        let [own, of_token] = self.rotations().map(|rotation| Some(rotation?.begins_at));
        let planned = earlier(own, of_token).map(|at| at.max(fetched_at + self.shorter_ttl() / 8));
        earlier(planned, self.runs_short_at(fetched_at))
    }

    /// Renewals keep more than half of the shorter TTL ahead. With less, they have failed or were cut short.
    fn runs_short_at(&self, fetched_at: Instant) -> Option<Instant> {
        let slack = |token: &Lifetime| if token.is_final { MAX_ROUNDING } else { Duration::ZERO };
        match (&self.token.lifetime, self.shorter_ttl()) {
            _ if self.token.is_outgoing => Some(fetched_at),
            // A successor would be fetched with the same token, and would end just as soon.
            (Some(token), _) if self.token.is_newest && token.ends_at < self.lifetime.ends_at + slack(token) => None,
            (_, ttl) => Some(before(self.ends_at(), ttl / 2).max(fetched_at + ttl / 8)),
        }
    }

    /// Whether it is the token, and not the lease itself, that calls for a successor.
    pub fn is_limited_by_token(&self, now: Instant) -> bool {
        let [own, of_token] = self.rotations().map(|rotation| rotation.is_some_and(|planned| planned.begins_at <= now));
        self.token.is_outgoing || of_token || !own && self.ends_at() < self.lifetime.ends_at
    }

    /// Whether Vault no longer has the lease, so that there is nothing to revoke.
    pub fn is_gone(&self) -> bool {
        self.is_gone
    }

    /// Whether the lease can be dropped without a revocation. Past its end, Vault revokes it by itself.
    pub fn is_finished(&self, now: Instant) -> bool {
        self.in_flight.is_none() && (self.is_gone || self.surely_ends_at() <= now)
    }

    /// Brings the next lookup forward to `latest`, if it is due after that.
    pub fn look_up_by(&mut self, latest: Instant) {
        self.lookup_at = self.lookup_at.min(latest);
    }

    /// Holds new connections back until a renewal shows that the lease is still there.
    ///
    /// A revocation ends connections first and drops the role after, so a connection that was opened in between
    /// would be left with no role. Vault answers a renewal only when a revocation is over.
    pub fn suspect_revocation(&mut self, now: Instant) {
        if self.retry.retry_at().is_none() {
            self.suspected_at.get_or_insert(now);
        }
    }

    /// Returns when new connections stop waiting for that renewal.
    pub fn suspected_until(&self) -> Option<Instant> {
        Some(self.suspected_at? + SUSPICION_TIMEOUT)
    }

    /// Follows the lease's token. Returns whether the token was revoked, which takes the lease with it.
    pub fn handle_tokens(&mut self, tokens: &[TokenStatus]) -> bool {
        let Some(token) = tokens.iter().find(|token| token.id == self.token.id) else { return false };
        self.token = token.clone();
        self.is_gone |= token.is_revoked;
        token.is_revoked
    }

    /// Returns the request that is due, which is the revocation once the lease is no longer needed.
    ///
    /// `wants_end` brings the first renewal forward, since that shows the real end.
    pub fn poll_request(&mut self, is_needed: bool, wants_end: bool, now: Instant) -> Option<LeaseRequest> {
        // A long `rotate_before` may call for a successor before the first renewal would show the real end.
        let asks_now = (wants_end || self.rotate_before.is_some()) && self.lifetime.is_new();
        let renew_at = asks_now.then_some(now).or(self.suspected_at).or(self.lifetime.renew_at());
        let request = match is_needed {
            _ if self.in_flight.is_some() || !self.retry.allows(now) => return None,
            false => LeaseRequest::Revoke,
            true if renew_at.is_some_and(|at| at <= now) => LeaseRequest::Renew(self.lifetime.increment()),
            true => (self.lookup_at <= now).then_some(LeaseRequest::LookUp)?,
        };
        self.in_flight = Some((request, now));
        Some(request)
    }

    /// Takes Vault's answer to the request in flight. Returns whether it shows that the lease was lost.
    ///
    /// The next lookup is due `interval` after that request was sent.
    pub fn handle_status(
        &mut self,
        status: TtlStatus,
        interval: Duration,
        rng: &mut fastrand::Rng,
        now: Instant,
    ) -> bool {
        let Some((request, sent_at)) = self.in_flight.take() else { return false };
        self.suspected_at.take_if(|at| *at <= sent_at || status == TtlStatus::Unavailable);
        if let LeaseRequest::Renew(increment) = request {
            self.lifetime.handle_renewal(increment, sent_at, status);
            self.may_last_until = match status {
                TtlStatus::Remaining(granted) => Some(sent_at + granted),
                TtlStatus::Unavailable => self.may_last_until.max(Some(now + increment)),
                TtlStatus::Gone | TtlStatus::Declined => self.may_last_until,
            };
        }
        if status == TtlStatus::Unavailable {
            self.retry.fail(sent_at, rng);
            return false;
        }
        self.retry.reset();
        self.lookup_at = sent_at + interval;
        let mut is_lost = false;
        match (request, status) {
            (LeaseRequest::Revoke, _) => self.is_gone = true,
            (_, TtlStatus::Gone) => is_lost = true,
            (LeaseRequest::Renew(_), _) => {}
            // Vault revokes in the background by moving the expiry to the present.
            (_, TtlStatus::Remaining(left)) if sent_at + left + MAX_ROUNDING < self.lifetime.ends_at => {
                self.lifetime.ends_at = sent_at + left.max(Duration::from_secs(1));
                (is_lost, self.may_last_until) = (left.is_zero(), None);
            }
            _ => {}
        }
        self.is_gone |= is_lost;
        is_lost
    }

    pub fn next_wake(&self, now: Instant) -> Option<Instant> {
        let renew_at = self.lifetime.renew_at();
        next_after(now, [renew_at, Some(self.lookup_at), self.retry.retry_at(), Some(self.surely_ends_at())])
    }
}
