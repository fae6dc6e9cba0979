//! Decides when to fetch, renew, replace, drain and revoke credentials. It does no I/O and reads no clock.
//!
//! A *generation* is one credential as it was fetched, with its lease if it has one. It starts as a candidate,
//! becomes current when a login with it succeeds, and drains when a successor becomes current. Its lease is revoked
//! once its last connection has closed.
//!
//! [`Generations`] is the state machine that the broker drives. It is built from these parts:
//!
//! - [`Generation`] is one credential and its phase, and [`Lease`] schedules the requests about its lease.
//! - [`CredentialRequest`] is a new connection that waits for a credential.
//! - [`FetchSchedule`] tracks the reads of the source, and backs off after a failure.
//! - [`Rotations`] and [`GenerationHistory`] keep what metrics and the console show.
//!
//! A request joins the queue in `handle_request`. If no generation can serve it, `poll_action` asks for a fetch, and
//! `handle_fetched` adds a candidate. `poll_action` then answers the request with that generation. The pool reports
//! the login with `handle_accepted` or `handle_refused`, and the end of the connection with `handle_release`.

mod fetches;
mod generation;
mod history;
mod lease;
mod requests;
mod rules;

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use slotmap::{SlotMap, new_key_type};

use self::{
    fetches::FetchSchedule,
    generation::Generation,
    history::{GenerationHistory, Rotations},
    lease::Lease,
    requests::CredentialRequest,
};
pub use self::{
    history::{GenerationRecord, LeaseSchedule},
    lease::MAX_ROUNDING,
    rules::LeaseRules,
};
use super::{Conninfo, CredentialError, EndReason, LeaseRequest, LeaseTerms, TokenStatus, TtlStatus, Validity};
use crate::clock::{Backoff, before, next_after};

/// How long a refused candidate is retried before another lease is fetched. A replica may not have its role yet.
const REFUSAL_BACKOFF: Backoff = Backoff::new(Duration::from_secs(10), Duration::from_secs(600));
/// How long open transactions may go on after their secret was deleted or forbidden.
const WITHDRAWAL_GRACE: Duration = Duration::from_secs(10);
/// When each connection has its own lease, this bounds the database roles that exist without a connection.
const MAX_CANDIDATES: usize = 4;

new_key_type! { pub struct GenerationId; }

/// What [`Generations`] asks the broker to do.
#[derive(Debug)]
pub enum BrokerAction {
    /// Read the source, and then call `handle_fetched` or `handle_fetch_failed`.
    Fetch,
    /// Send this request about the generation's lease, and then call `handle_lease_status`.
    Lease(GenerationId, LeaseRequest),
    /// Drop the generation's lease, which is no longer tracked.
    Forget(GenerationId),
    /// Answer the oldest request. A generation that is handed out must be returned with `handle_release`.
    Answer(Result<(GenerationId, Arc<Conninfo>), CredentialError>),
    /// Report that a successor took over, for this reason.
    Rotated(&'static str),
}

/// All the credentials of one broker, from candidate to revoked.
///
/// Feed it with `handle_*`, call [`poll_action`](Self::poll_action) until it returns `None`, and then sleep until
/// [`next_wake`](Self::next_wake). Each [`BrokerAction`] says which call must follow it.
#[derive(Debug)]
pub struct Generations {
    rules: LeaseRules,
    all: SlotMap<GenerationId, Generation>,
    requests: VecDeque<CredentialRequest>,
    fetches: FetchSchedule,
    rotations: Rotations,
    history: GenerationHistory,
    refusal_backoff: Backoff,
    is_stopping: bool,
    rng: fastrand::Rng,
}

impl Generations {
    /// `is_constant` says that the source needs no periodic read.
    pub fn new(rules: LeaseRules, is_constant: bool, rng: fastrand::Rng) -> Self {
        Self {
            rules,
            all: SlotMap::with_key(),
            requests: VecDeque::new(),
            fetches: FetchSchedule::new(is_constant),
            rotations: Rotations::default(),
            history: GenerationHistory::default(),
            refusal_backoff: REFUSAL_BACKOFF,
            is_stopping: false,
            rng,
        }
    }

    /// Queues a request for the credential of one new connection. Requests are answered in the order they are made.
    pub fn handle_request(&mut self, now: Instant) {
        self.requests.push_back(CredentialRequest::new(&self.fetches, self.rules.read_timeout, now));
    }

    /// Takes what the source gave. Returns the new generation, or `None` if an existing one already matches.
    pub fn handle_fetched(
        &mut self,
        conninfo: Conninfo,
        lease: Option<LeaseTerms>,
        now: Instant,
    ) -> Option<GenerationId> {
        self.fetches.handle_success(lease.is_some(), now + self.rules.lookup_interval(1));
        let per_connection = self.is_per_connection();
        let lookup_at = now + self.rules.lookup_interval(if per_connection { self.live_leases() + 1 } else { 1 });
        let lease = lease.map(|terms| Lease::new(terms, self.rules.rotate_before, lookup_at));

        let mut is_known = false;
        for old in self.all.values_mut().filter(|old| old.is_in_service()) {
            if lease.is_none() && old.adopt_password(&conninfo, &mut self.rotations) {
                is_known = true;
            } else if old.is_candidate() && (!per_connection || old.is_stale(now)) {
                old.drain(now);
            }
        }
        (!is_known).then(|| self.all.insert(Generation::new(self.history.next_number(), conninfo, lease, now)))
    }

    pub fn handle_fetch_failed(&mut self, error: CredentialError, began: Instant, now: Instant) {
        // A lease stays good even if no new one can be had.
        if matches!(error, CredentialError::Withdrawn(_)) && !self.fetches.gives_leases() {
            for generation in self.all.values_mut() {
                generation.end(EndReason::Withdrawn, WITHDRAWAL_GRACE, &mut self.rotations, now);
            }
        }
        self.fetches.handle_failure(error, began, &mut self.rng);
    }

    /// The database accepted a login. A candidate becomes current, and the generation that it replaces drains.
    pub fn handle_accepted(&mut self, id: GenerationId, now: Instant) {
        if !self.all.get_mut(id).is_some_and(|generation| generation.handle_accepted(now)) {
            return;
        }
        self.refusal_backoff.reset();
        let per_connection = self.is_per_connection();
        let others = self.all.iter_mut().filter(|(other, old)| *other != id && old.is_replaceable(per_connection, now));
        let predecessor = others.map(|(_, old)| old).min_by_key(|old| old.stale_at());
        self.rotations.handle_successor(predecessor.map(|old| old.replace(now)));
    }

    /// The database refused a login.
    pub fn handle_refused(&mut self, id: GenerationId, now: Instant) {
        if let Some(generation) = self.all.get_mut(id) {
            generation.handle_refused(&mut self.refusal_backoff, &mut self.rng, now);
        }
    }

    /// A connection broke, as it would if its lease were being revoked.
    pub fn handle_broken(&mut self, id: GenerationId, now: Instant) {
        if let Some(lease) = self.all.get_mut(id).and_then(|generation| generation.lease.as_mut()) {
            lease.suspect_revocation(now);
        }
    }

    /// The database says that the login role no longer exists.
    pub fn handle_role_dropped(&mut self, id: GenerationId, now: Instant) {
        if let Some(generation) = self.all.get_mut(id) {
            generation.end(EndReason::Revoked, self.rules.revocation_grace, &mut self.rotations, now);
        }
    }

    /// A connection closed, or was never opened.
    pub fn handle_release(&mut self, id: GenerationId, now: Instant) {
        let per_connection = self.is_per_connection();
        if let Some(generation) = self.all.get_mut(id) {
            generation.release(per_connection, &mut self.rotations, now);
        }
    }

    /// Takes the status of every Vault token. A lease ends when its token is revoked.
    pub fn handle_tokens(&mut self, tokens: &[TokenStatus], now: Instant) {
        self.fetches.handle_tokens(tokens);
        for generation in self.all.values_mut() {
            if generation.lease.as_mut().is_some_and(|lease| lease.handle_tokens(tokens)) {
                generation.lose_lease(&self.rules, &mut self.rotations, now);
            }
        }
    }

    /// Takes Vault's answer to a [`BrokerAction::Lease`].
    pub fn handle_lease_status(&mut self, id: GenerationId, status: TtlStatus, now: Instant) {
        let interval = self.rules.lookup_interval(if self.is_per_connection() { self.live_leases() } else { 1 });
        let Some(generation) = self.all.get_mut(id) else { return };
        if generation.lease.as_mut().is_some_and(|lease| lease.handle_status(status, interval, &mut self.rng, now)) {
            generation.lose_lease(&self.rules, &mut self.rotations, now);
        }
    }

    /// Starts to replace each lease in service, as if it were near its end. Returns whether the source gives leases.
    pub fn handle_rotate(&mut self) -> bool {
        self.all.values_mut().for_each(Generation::request_rotation);
        self.fetches.skip_backoff();
        self.fetches.gives_leases()
    }

    /// Takes new rules. A shorter check interval applies at once, and a longer one after the next check.
    pub fn handle_rules(&mut self, rules: LeaseRules, now: Instant) {
        self.rules = rules;
        let latest = now + self.rules.lookup_interval(self.live_leases());
        for lease in self.all.values_mut().flat_map(|generation| &mut generation.lease) {
            lease.look_up_by(latest);
            lease.set_rotate_before(self.rules.rotate_before);
        }
        self.fetches.reread_by(latest);
    }

    /// Refuses all requests from now on, and revokes each lease once its connections have closed.
    pub fn handle_stop(&mut self) {
        self.is_stopping = true;
    }

    pub fn poll_action(&mut self, now: Instant) -> Option<BrokerAction> {
        self.all.values_mut().for_each(|generation| generation.end_if_expired(&self.rules, &mut self.rotations, now));
        self.drain_spares(now);
        let rotated = self.rotations.pop().map(BrokerAction::Rotated);
        rotated.or_else(|| self.poll_answer(now)).or_else(|| self.poll_leases(now)).or_else(|| self.poll_fetch(now))
    }

    /// Drains the leases that no connection is going to need.
    fn drain_spares(&mut self, now: Instant) {
        let (is_unused, has_spares) = (self.is_unused(), self.is_per_connection() && self.stale_currents(now) == 0);
        for spare in self.all.values_mut().filter(|each| is_unused || has_spares && each.is_unclaimed_candidate()) {
            spare.drain_if_idle(now);
        }
    }

    /// Answers the oldest request, unless it has to wait.
    fn poll_answer(&mut self, now: Instant) -> Option<BrokerAction> {
        let (request, per_connection) = (self.requests.front()?, self.is_per_connection());
        let usable = self.all.iter().filter_map(|(id, each)| Some((id, each.priority(per_connection, now)?)));
        let answer = match usable.max_by_key(|(_, priority)| *priority) {
            _ if self.is_stopping => Err(CredentialError::stopping()),
            Some(_) if request.awaits_fetch(&self.fetches, now) => return None,
            Some((id, _)) => Ok((id, self.all[id].claim(now)?)),
            None => Err(request.error(&self.fetches, now)?),
        };
        self.requests.pop_front().map(|_| BrokerAction::Answer(answer))
    }

    /// Finds a lease that is due a request, or a generation that can be forgotten.
    fn poll_leases(&mut self, now: Instant) -> Option<BrokerAction> {
        // Operators are shown the next rotation, so one lease learns its real end at once. The rest can wait.
        let mut fresh = self.all.values().filter(|each| each.is_in_service() && !each.is_stale(now));
        let wants_end = !fresh.any(|each| each.lease.as_ref().is_some_and(Lease::has_asked_for_end));
        for (id, generation) in &mut self.all {
            if generation.is_finished(self.is_stopping, now) {
                self.history.push_gone(self.all.remove(id)?.record(now), now);
                return Some(BrokerAction::Forget(id));
            } else if let Some(request) = generation.poll_lease(self.is_stopping, wants_end, now) {
                return Some(BrokerAction::Lease(id, request));
            }
        }
        None
    }

    fn poll_fetch(&mut self, now: Instant) -> Option<BrokerAction> {
        let may_fetch = !self.is_stopping && self.fetches.may_start(now) && !self.is_unused();
        (may_fetch && self.needs_fetch(now)).then(|| {
            self.fetches.start();
            BrokerAction::Fetch
        })
    }

    fn needs_fetch(&self, now: Instant) -> bool {
        if !self.is_per_connection() {
            let is_covered = self.all.values().any(|each| each.is_in_service() && !each.is_stale(now));
            let has_new_request = self.requests.back().is_some_and(|newest| !newest.has_seen_fetch(&self.fetches));
            return self.fetches.in_flight() == 0 && (!is_covered || self.fetches.wants_reread(has_new_request, now));
        }
        // Each waiting request needs a lease of its own, and so does each connection whose lease is stale.
        let fresh = self.count(|each| each.is_candidate() && !each.is_stale(now)) + self.fetches.in_flight();
        let logging_in = self.count(|each| each.is_candidate() && each.has_connections());
        let has_given_up = self.all.values().any(|each| each.is_candidate() && each.is_given_up(now));
        let wanted = self.requests.len() + self.stale_currents(now).max(logging_in);
        fresh < wanted.max(has_given_up.into()).min(MAX_CANDIDATES)
    }

    pub fn next_wake(&self, now: Instant) -> Option<Instant> {
        let of_generations = self.all.values().map(|generation| generation.next_wake(&self.rules, now));
        let of_requests = self.requests.front().and_then(|oldest| oldest.next_wake(now));
        next_after(now, of_generations.chain([self.fetches.next_wake(now), of_requests]))
    }

    pub fn validity(&self, id: GenerationId, now: Instant) -> Validity {
        let Some(generation) = self.all.get(id) else { return Validity::OPEN_ENDED };
        let replaceable = generation.is_replaceable(self.is_per_connection(), now);
        Validity { replaceable, ..generation.validity(&self.rules) }
    }

    /// Counts the candidates that wait for the pool to try a login with them.
    pub fn trial_logins_wanted(&self, now: Instant) -> usize {
        self.count(|generation| generation.wants_trial_login(now))
    }

    /// Whether a lease that the operator wants replaced still has no successor.
    pub fn is_rotating(&self) -> bool {
        self.all.values().any(Generation::awaits_rotation)
    }

    /// Returns when the longest-lived lease in service ends, or `None` if no lease is needed.
    pub fn covered_until(&self, now: Instant) -> Option<Instant> {
        let latest = self.leases_in_service().map(Lease::ends_at).max();
        let needs_none = self.is_unused() || self.is_per_connection() && self.fetches.error().is_none();
        latest.or((!needs_none).then_some(now)).filter(|_| self.fetches.gives_leases())
    }

    /// Returns the time that long work really has, if a lease is too short for `rotate_before`.
    pub fn shortfall(&self) -> Option<Duration> {
        self.all.values().flat_map(|generation| &generation.lease).find_map(Lease::shortfall)
    }

    /// Counts the leases that Vault still has, as far as we know.
    pub fn live_leases(&self) -> usize {
        self.count(|generation| generation.lease.as_ref().is_some_and(|lease| !lease.is_gone()))
    }

    /// Lists the present generations and the last few that are gone, oldest first.
    pub fn history(&self, now: Instant, lease_id: impl Fn(GenerationId) -> Option<Arc<str>>) -> Vec<GenerationRecord> {
        let present = self.all.iter().map(|(id, own)| GenerationRecord { lease_id: lease_id(id), ..own.record(now) });
        self.history.merged_with(present)
    }

    /// Returns `None` if no lease is in service.
    pub fn schedule(&self, now: Instant) -> Option<LeaseSchedule> {
        self.leases_in_service().next().map(|_| LeaseSchedule {
            rotates_at: self.all.values().filter_map(|generation| generation.rotates_at(now)).min(),
            hard_end_at: self.leases_in_service().filter_map(Lease::hard_end).min(),
        })
    }

    /// Returns when the longest-lived lease that has had a login ends, unless it is renewed.
    pub fn works_until(&self) -> Option<Instant> {
        self.current_leases().map(Lease::ends_at).max()
    }

    /// Whether every current lease is in the last quarter of its TTL. One that is renewed or replaced never is.
    pub fn is_running_out(&self, now: Instant) -> bool {
        let short_from = self.current_leases().map(|lease| before(lease.ends_at(), lease.shorter_ttl() / 4)).max();
        short_from.is_some_and(|at| at <= now)
    }

    /// Whether a fetch is under way or needed.
    pub fn awaits_fetch(&self, now: Instant) -> bool {
        self.fetches.in_flight() > 0 || !self.is_unused() && self.needs_fetch(now)
    }

    /// Whether a successor waits for its first login, while the credentials before it still work.
    pub fn awaits_login(&self) -> bool {
        let has = |wanted: fn(&Generation) -> bool| self.all.values().any(wanted);
        has(Generation::is_candidate) && has(Generation::is_current)
    }

    pub fn is_in_service(&self, id: GenerationId) -> bool {
        self.all.get(id).is_some_and(Generation::is_in_service)
    }

    pub fn is_candidate(&self, id: GenerationId) -> bool {
        self.all.get(id).is_some_and(Generation::is_candidate)
    }

    fn leases_in_service(&self) -> impl Iterator<Item = &Lease> {
        self.all.values().filter(|generation| generation.is_in_service()).flat_map(|generation| &generation.lease)
    }

    fn current_leases(&self) -> impl Iterator<Item = &Lease> {
        self.all.values().filter(|generation| generation.is_current()).flat_map(|generation| &generation.lease)
    }

    pub fn is_finished(&self) -> bool {
        self.is_stopping && self.all.is_empty() && self.fetches.in_flight() == 0
    }

    fn is_per_connection(&self) -> bool {
        self.rules.per_connection && self.fetches.gives_leases()
    }

    /// Whether the pool needs no credentials until its next client comes.
    fn is_unused(&self) -> bool {
        self.rules.on_demand && self.requests.is_empty() && !self.all.values().any(Generation::has_connections)
    }

    fn stale_currents(&self, now: Instant) -> usize {
        self.count(|generation| generation.is_replaceable(true, now))
    }

    fn count(&self, condition: impl Fn(&Generation) -> bool) -> usize {
        self.all.values().filter(|generation| condition(generation)).count()
    }
}
