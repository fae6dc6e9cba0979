//! One credential, the phase that it is in, and what that phase allows its connections.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    history::{GenerationRecord, Rotations},
    lease::Lease,
    rules::LeaseRules,
};
use crate::{
    clock::{Backoff, before, earlier, next_after},
    credentials::{Conninfo, EndReason, LeaseRequest, MAX_DRAIN_TIME, Validity},
};

const UNLEASED_DRAIN_TIME: Duration = Duration::from_secs(5);
/// How long a lease that no connection needs is kept, in case one does after all.
const SPARE_TIMEOUT: Duration = Duration::from_secs(5);
const LOGIN_RETRY: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(4));
/// A lease that worked and is then refused was probably revoked, so it is replaced as soon as it is this old.
const MIN_REPLACEMENT_AGE: Duration = Duration::from_millis(500);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum GenerationPhase {
    /// It was fetched, and no login with it has succeeded yet.
    Candidate,
    /// A login with it has succeeded, and new connections use it.
    Current,
    /// It was replaced. Its connections close between transactions, and start none after `retire_by`.
    Draining { retire_by: Instant },
    /// It is no longer valid. Open transactions have until `close_by`.
    Ended { since: Instant, close_by: Instant, reason: EndReason },
}

/// One credential as it was fetched. It is *in service* while it is a candidate or current.
#[derive(Debug)]
pub struct Generation {
    pub lease: Option<Lease>,
    conninfo: Arc<Conninfo>,
    phase: GenerationPhase,
    number: u64,
    fetched_at: Instant,
    current_at: Option<Instant>,
    left_service_at: Option<Instant>,
    /// The operator has asked for a successor. Only a generation with a lease can have this set.
    is_rotation_requested: bool,
    /// The connections that are open, or being opened, with this credential.
    connections: usize,
    last_used: Instant,
    /// When to fetch another lease, because the database refuses this one.
    give_up_at: Option<Instant>,
    login_retry: Backoff,
}

impl Generation {
    pub fn new(number: u64, conninfo: Conninfo, lease: Option<Lease>, now: Instant) -> Self {
        Self {
            lease,
            conninfo: Arc::new(conninfo),
            phase: GenerationPhase::Candidate,
            number,
            fetched_at: now,
            current_at: None,
            left_service_at: None,
            is_rotation_requested: false,
            connections: 0,
            last_used: now,
            give_up_at: None,
            login_retry: LOGIN_RETRY,
        }
    }

    pub fn is_in_service(&self) -> bool {
        matches!(self.phase, GenerationPhase::Candidate | GenerationPhase::Current)
    }

    pub fn is_candidate(&self) -> bool {
        self.phase == GenerationPhase::Candidate
    }

    pub fn is_current(&self) -> bool {
        self.phase == GenerationPhase::Current
    }

    pub fn has_connections(&self) -> bool {
        self.connections > 0
    }

    pub fn is_unclaimed_candidate(&self) -> bool {
        self.is_candidate() && !self.has_connections()
    }

    pub fn wants_trial_login(&self, now: Instant) -> bool {
        self.is_unclaimed_candidate() && self.login_retry.allows(now)
    }

    pub fn is_given_up(&self, now: Instant) -> bool {
        self.give_up_at.is_some_and(|at| at <= now)
    }

    /// Returns when a successor is due. A credential without a lease never goes stale.
    pub fn stale_at(&self) -> Option<Instant> {
        let by_age = self.lease.as_ref()?.stale_at(self.fetched_at);
        earlier(if self.is_rotation_requested { Some(self.fetched_at) } else { by_age }, self.give_up_at)
    }

    pub fn is_stale(&self, now: Instant) -> bool {
        self.stale_at().is_some_and(|at| at <= now)
    }

    /// Whether a new generation may take this one's place. A connection's own lease is replaced only once it is stale.
    pub fn is_replaceable(&self, per_connection: bool, now: Instant) -> bool {
        self.phase == GenerationPhase::Current && (!per_connection || self.is_stale(now))
    }

    /// Ranks the generation for a new connection: the highest serves it, and `None` cannot.
    ///
    /// A candidate gets one login at a time, while a generation that works serves the rest. The newer wins a tie.
    pub fn priority(&self, per_connection: bool, now: Instant) -> Option<(u8, Instant)> {
        let tier = match self.phase {
            _ if per_connection => self.is_unclaimed_candidate().then_some(0)?,
            _ if self.wants_trial_login(now) => 2,
            GenerationPhase::Current if self.give_up_at.is_none() => 1,
            _ => self.is_in_service().then_some(0)?,
        };
        Some((tier, self.fetched_at))
    }

    /// Hands the credential to one new connection, unless that must wait because the lease may be being revoked.
    pub fn claim(&mut self, now: Instant) -> Option<Arc<Conninfo>> {
        self.lease.as_ref().and_then(Lease::suspected_until).is_none_or(|at| at <= now).then(|| {
            self.connections += 1;
            self.conninfo.clone()
        })
    }

    /// Takes the credential back from one connection. A connection's own lease is not used again.
    pub fn release(&mut self, per_connection: bool, rotations: &mut Rotations, now: Instant) {
        self.connections -= 1;
        self.last_used = now;
        if per_connection && self.phase == GenerationPhase::Current {
            if self.is_stale(now) {
                rotations.begin(if self.is_rotation_requested { "manual" } else { "lease" });
            }
            self.drain(now);
        }
    }

    /// Takes over `fetched` if no more than the password differs and there is no lease. Returns whether it did.
    ///
    /// Open connections outlive a change of password, so such a change needs no new generation.
    pub fn adopt_password(&mut self, fetched: &Conninfo, rotations: &mut Rotations) -> bool {
        let is_same_login = self.lease.is_none() && self.conninfo.same_but_for_password(fetched);
        if is_same_login && *self.conninfo != *fetched {
            self.conninfo = Arc::new(fetched.clone());
            rotations.handle_new_password();
        }
        is_same_login
    }

    /// Notes a successful login. Returns whether it made the generation current.
    pub fn handle_accepted(&mut self, now: Instant) -> bool {
        self.give_up_at = None;
        let is_promoted = self.is_candidate();
        if is_promoted {
            (self.phase, self.current_at) = (GenerationPhase::Current, Some(now));
        }
        is_promoted
    }

    /// Notes a refused login. The first refusal has the lease looked up, and sets the time to give up on it.
    pub fn handle_refused(&mut self, candidate_backoff: &mut Backoff, rng: &mut fastrand::Rng, now: Instant) {
        self.login_retry.fail(now, rng);
        let Some(lease) = self.lease.as_mut().filter(|_| self.give_up_at.is_none()) else { return };
        lease.look_up_by(now);
        self.give_up_at = if self.is_candidate() {
            candidate_backoff.fail(now, rng);
            candidate_backoff.retry_at()
        } else {
            Some(self.fetched_at + MIN_REPLACEMENT_AGE)
        };
    }

    pub fn request_rotation(&mut self) {
        self.is_rotation_requested = self.lease.is_some();
    }

    pub fn awaits_rotation(&self) -> bool {
        self.is_rotation_requested && self.is_in_service()
    }

    /// Drains the generation because a successor took over. Returns the reason for the rotation.
    pub fn replace(&mut self, now: Instant) -> &'static str {
        self.drain(now);
        match &self.lease {
            None => "changed",
            Some(_) if self.is_rotation_requested => "manual",
            Some(_) if self.give_up_at.is_some() => "refused",
            Some(lease) if lease.is_limited_by_token(now) => "token",
            Some(_) => "lease",
        }
    }

    /// Takes the generation out of service. Its connections are last lent while three tenths of the shorter TTL
    /// remain, so that a transaction which takes a fifth of it can finish, and while `rotate_before` remains of its
    /// whole life.
    pub fn drain(&mut self, now: Instant) {
        let retire_by = self.lease.as_ref().map_or(now + UNLEASED_DRAIN_TIME, |lease| {
            let ttl = lease.shorter_ttl();
            let at = (now + MAX_DRAIN_TIME.min(ttl / 5)).min(before(lease.ends_at(), ttl * 3 / 10));
            lease.rotation_ends_at().map_or(at, |latest| latest.min(at))
        });
        (self.phase, self.left_service_at) = (GenerationPhase::Draining { retire_by }, Some(now));
    }

    /// Drains a spare lease once it has gone unused for long enough.
    pub fn drain_if_idle(&mut self, now: Instant) {
        if self.is_in_service() && self.lease.is_some() && self.last_used + SPARE_TIMEOUT <= now {
            self.drain(now);
        }
    }

    /// Makes the credential invalid, and gives open transactions `grace` to finish. Only the first call counts.
    pub fn end(&mut self, reason: EndReason, grace: Duration, rotations: &mut Rotations, now: Instant) {
        match (self.phase, reason) {
            (GenerationPhase::Ended { .. }, _) => return,
            (GenerationPhase::Current, EndReason::Revoked) => rotations.begin("revoked"),
            (GenerationPhase::Current, EndReason::Withdrawn) => rotations.begin("withdrawn"),
            (GenerationPhase::Current, EndReason::Rotated | EndReason::Expired) => rotations.begin("expired"),
            _ => {}
        }
        self.phase = GenerationPhase::Ended { since: now, close_by: now + grace, reason };
        self.left_service_at.get_or_insert(now);
    }

    pub fn end_if_expired(&mut self, rules: &LeaseRules, rotations: &mut Rotations, now: Instant) {
        let validity = self.validity(rules);
        if validity.ends_at.is_some_and(|at| at <= now) {
            self.end(validity.ending, Duration::ZERO, rotations, now);
        }
    }

    /// Ends the generation because Vault no longer has its lease.
    pub fn lose_lease(&mut self, rules: &LeaseRules, rotations: &mut Rotations, now: Instant) {
        let has_expired = self.lease.as_ref().is_some_and(|lease| lease.ends_at() <= now);
        let reason = if has_expired { EndReason::Expired } else { EndReason::Revoked };
        self.end(reason, rules.revocation_grace, rotations, now);
    }

    fn is_needed(&self, is_stopping: bool) -> bool {
        self.has_connections() || !is_stopping && self.is_in_service()
    }

    /// Whether nothing needs the generation, and nothing of it is left to revoke.
    pub fn is_finished(&self, is_stopping: bool, now: Instant) -> bool {
        !self.is_needed(is_stopping) && self.lease.as_ref().is_none_or(|lease| lease.is_finished(now))
    }

    /// Returns the request about the lease that is due. An ended generation's lease only waits to be revoked.
    pub fn poll_lease(&mut self, is_stopping: bool, wants_end: bool, now: Instant) -> Option<LeaseRequest> {
        let wants_end = wants_end && self.is_in_service() && !self.is_stale(now);
        let (is_needed, has_ended) = (self.is_needed(is_stopping), matches!(self.phase, GenerationPhase::Ended { .. }));
        self.lease.as_mut().filter(|_| !(is_needed && has_ended))?.poll_request(is_needed, wants_end, now)
    }

    pub fn next_wake(&self, rules: &LeaseRules, now: Instant) -> Option<Instant> {
        let spare_until = (!self.has_connections()).then(|| self.last_used + SPARE_TIMEOUT);
        let suspected_until = self.lease.as_ref().and_then(Lease::suspected_until);
        let in_service = [self.stale_at(), self.login_retry.retry_at(), spare_until, suspected_until];
        let of_lease = self.lease.iter().flat_map(|lease| [lease.next_wake(now), self.validity(rules).ends_at]);
        next_after(now, in_service.into_iter().filter(|_| self.is_in_service()).chain(of_lease))
    }

    pub fn validity(&self, rules: &LeaseRules) -> Validity {
        let lease_end = self.lease.as_ref().map(Lease::ends_at);
        let grace_end = lease_end.map(|at| at + rules.expired_grace);
        let role_check_interval = lease_end.map(|_| rules.role_check_interval());
        let validity = Validity { role_check_interval, ..Validity::OPEN_ENDED };
        match self.phase {
            GenerationPhase::Draining { retire_by } => {
                let drains_until = self.lease.as_ref().map(Lease::real_end);
                Validity { retire_by: Some(retire_by), ends_at: lease_end, drains_until, ..validity }
            }
            GenerationPhase::Ended { since, close_by, reason } => {
                let ends_at = earlier(Some(close_by), grace_end);
                Validity { retire_by: Some(since), ends_at, ending: reason, ..Validity::OPEN_ENDED }
            }
            _ => Validity { ends_at: grace_end, ending: EndReason::Expired, ..validity },
        }
    }

    /// Returns when a successor is due. That is in the past while one is being fetched or tried.
    pub fn rotates_at(&self, now: Instant) -> Option<Instant> {
        let planned = self.lease.as_ref().filter(|_| self.is_in_service())?.planned_rotation(self.fetched_at);
        earlier(planned, self.stale_at().filter(|at| *at <= now))
    }

    pub fn record(&self, now: Instant) -> GenerationRecord {
        GenerationRecord {
            number: self.number,
            user: self.conninfo.user().unwrap_or_default().to_owned(),
            lease_id: None,
            state: match self.phase {
                GenerationPhase::Candidate => "candidate",
                GenerationPhase::Current => "current",
                GenerationPhase::Draining { .. } => "draining",
                GenerationPhase::Ended { .. } => "ended",
            },
            fetched_at: self.fetched_at,
            current_at: self.current_at,
            draining_at: self.left_service_at,
            ended_at: match self.phase {
                GenerationPhase::Ended { since, .. } => Some(since),
                _ => None,
            },
            gone_at: None,
            expires_at: self.lease.as_ref().map(Lease::ends_at),
            rotates_at: self.rotates_at(now),
            hard_end_at: self.lease.as_ref().and_then(Lease::hard_end),
            connections: self.connections,
        }
    }
}
