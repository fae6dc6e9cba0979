//! Runs [`Tokens`] and [`Generations`] for a month on a virtual clock, against a model of Vault with random faults.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use fastrand::Rng;

use super::{
    Conninfo, CredentialError, LeaseRequest, LeaseRules, Lifetime, Syntax, TokenAction, TokenId, Tokens, TtlStatus,
    generations::{BrokerAction, GenerationId, Generations},
};
use crate::clock::next_after;

const SECOND: Duration = Duration::from_secs(1);
const HOUR: Duration = Duration::from_secs(3600);
const CHECK_INTERVAL: Duration = Duration::from_secs(120);
const CONNECTIONS: usize = 3;

/// A token or a lease, as Vault knows it.
#[derive(Clone, Copy)]
struct VaultRecord {
    ends_at: Instant,
    max_at: Instant,
    revoked_at: Option<Instant>,
}

impl VaultRecord {
    fn new((ttl, max_ttl): (Duration, Duration), now: Instant) -> Self {
        Self { ends_at: now + ttl, max_at: now + max_ttl, revoked_at: None }
    }

    fn is_alive(&self, now: Instant) -> bool {
        self.revoked_at.is_none() && now < self.ends_at
    }

    fn left(&self, now: Instant) -> TtlStatus {
        TtlStatus::Remaining(Duration::from_secs((self.ends_at - now).as_secs()))
    }

    fn renew(&mut self, ttl: Duration, now: Instant) -> TtlStatus {
        self.ends_at = self.max_at.min(now + ttl);
        self.left(now)
    }
}

/// An answer from Vault that is still on its way.
enum PendingReply {
    Login(Option<VaultRecord>),
    Token(TokenAction, TtlStatus),
    Fetch(Instant, Option<(TokenId, VaultRecord)>),
    Lease(GenerationId, TtlStatus),
}

/// The state machines under test, with the models of Vault and of a pool.
struct CredentialSimulation {
    now: Instant,
    rng: Rng,
    tokens: Tokens,
    generations: Generations,
    token_ttls: (Duration, Duration),
    lease_ttls: (Duration, Duration),
    rotate_before: Option<Duration>,
    is_per_connection: bool,
    vault_tokens: HashMap<TokenId, VaultRecord>,
    vault_leases: HashMap<GenerationId, (TokenId, VaultRecord)>,
    replies: Vec<(Instant, PendingReply)>,
    down_until: Instant,
    /// The end of the last outage, or the last revocation.
    last_fault_at: Instant,
    connections: Vec<GenerationId>,
    is_asking: bool,
    ask_at: Instant,
    is_stopping: bool,
    rotations: usize,
    /// Each current lease's rotation as it was shown while nothing was wrong, and when that was.
    forecasts: HashMap<u64, (Instant, Instant)>,
    forecasts_met: usize,
}

impl CredentialSimulation {
    fn new(seed: u64) -> Self {
        let (mut rng, now) = (Rng::with_seed(seed), Instant::now());
        let (per_connection, rotate_before) = (seed % 2 == 1, (seed % 3 == 2).then(|| HOUR * rng.u32(1..20) / 2));
        let rules =
            LeaseRules { per_connection, rotate_before, check_interval: Some(CHECK_INTERVAL), ..LeaseRules::default() };
        let mut ttls = || {
            let ttl = HOUR * rng.u32(1..6) / 2;
            (ttl, ttl * rng.u32(1..8))
        };
        Self {
            token_ttls: ttls(),
            lease_ttls: ttls(),
            tokens: Tokens::new(false, rng.fork()),
            generations: Generations::new(rules, false, rng.fork()),
            rotate_before,
            is_per_connection: per_connection,
            now,
            rng,
            vault_tokens: HashMap::new(),
            vault_leases: HashMap::new(),
            replies: Vec::new(),
            down_until: now,
            last_fault_at: now,
            connections: Vec::new(),
            is_asking: false,
            ask_at: now,
            is_stopping: false,
            rotations: 0,
            forecasts: HashMap::new(),
            forecasts_met: 0,
        }
    }

    /// While Vault is down a request times out, and one in a hundred has had its effect all the same.
    fn send(&mut self, effect: impl FnOnce(&mut Self) -> TtlStatus) -> (Instant, TtlStatus) {
        if self.down_until <= self.now {
            return (self.now + Duration::from_millis(self.rng.u64(1..300)), effect(self));
        }
        if self.rng.u8(..100) == 0 {
            effect(self);
        }
        (self.now + 4 * SECOND, TtlStatus::Unavailable)
    }

    /// Returns when the lease expires or expired, and when it was revoked.
    fn lease_end(&self, id: GenerationId) -> (Instant, Option<Instant>) {
        let (token, lease) = self.vault_leases[&id];
        let token = self.vault_tokens[&token];
        (lease.ends_at.min(token.ends_at), lease.revoked_at.or(token.revoked_at))
    }

    fn has_time_for_long_work(&self, id: GenerationId) -> bool {
        let (token, lease) = self.vault_leases[&id];
        let life = self.lease_ttls.1;
        let left = self.rotate_before.map_or(life / 2, |left| left.min(life * 3 / 4)).min(self.token_ttls.1 / 2);
        self.now + left < lease.max_at.min(self.vault_tokens[&token].max_at) + 5 * SECOND
    }

    fn is_alive(&self, id: GenerationId) -> bool {
        matches!(self.lease_end(id), (ends_at, None) if self.now < ends_at)
    }

    fn act_for_tokens(&mut self, action: TokenAction) {
        let now = self.now;
        let (at, answer) = self.send(|sim| match action {
            TokenAction::Login => TtlStatus::Declined,
            TokenAction::Renew(id, _) | TokenAction::Verify(id) if !sim.vault_tokens[&id].is_alive(now) => {
                TtlStatus::Gone
            }
            TokenAction::Renew(id, ttl) => sim.vault_tokens.get_mut(&id).unwrap().renew(ttl, now),
            TokenAction::Verify(id) => sim.vault_tokens[&id].left(now),
            TokenAction::Retire(id) | TokenAction::Forget(id) => {
                assert!(sim.vault_leases.values().all(|(token, _)| *token != id), "a token went before its leases");
                sim.vault_tokens.remove(&id);
                TtlStatus::Gone
            }
        });
        let login = (answer != TtlStatus::Unavailable).then(|| VaultRecord::new(self.token_ttls, now));
        self.replies.push((
            at,
            if action == TokenAction::Login { PendingReply::Login(login) } else { PendingReply::Token(action, answer) },
        ));
    }

    fn act_for_generations(&mut self, action: BrokerAction) {
        let now = self.now;
        match action {
            BrokerAction::Fetch => {
                let (at, answer) = self.send(|_| TtlStatus::Declined);
                let token = self.tokens.hold_newest(now);
                let usable =
                    token.filter(|token| answer != TtlStatus::Unavailable && self.vault_tokens[token].is_alive(now));
                if let (Some(token), None) = (token, usable) {
                    if answer != TtlStatus::Unavailable {
                        self.tokens.handle_denied(token, now);
                    }
                    self.tokens.handle_release(token);
                }
                self.replies.push((
                    at,
                    PendingReply::Fetch(now, usable.map(|token| (token, VaultRecord::new(self.lease_ttls, now)))),
                ));
            }
            BrokerAction::Lease(id, request) => {
                let (at, answer) = self.send(|sim| {
                    let is_alive = sim.is_alive(id);
                    let (_, lease) = sim.vault_leases.get_mut(&id).unwrap();
                    match request {
                        _ if !is_alive => TtlStatus::Gone,
                        LeaseRequest::Renew(ttl) => lease.renew(ttl, now),
                        LeaseRequest::LookUp => lease.left(now),
                        LeaseRequest::Revoke => {
                            assert!(!sim.connections.contains(&id), "a lease was revoked under a connection");
                            lease.revoked_at = Some(now);
                            TtlStatus::Gone
                        }
                    }
                });
                self.replies.push((at, PendingReply::Lease(id, answer)));
            }
            BrokerAction::Forget(id) => {
                let is_ending = self.lease_end(id).0 <= now + 2 * SECOND || self.token_seems_expired(id);
                assert!(!self.is_alive(id) || is_ending, "a live lease was forgotten");
                self.tokens.handle_release(self.vault_leases.remove(&id).unwrap().0);
            }
            BrokerAction::Answer(answer) => self.connect(answer.map(|(id, _)| id).ok()),
            BrokerAction::Rotated(_) => self.rotations += 1,
        }
    }

    /// Whether the lease's token has expired as far as `Tokens` knows, so that nothing is left to revoke the lease
    /// with.
    fn token_seems_expired(&self, id: GenerationId) -> bool {
        let status = self.tokens.status(self.vault_leases[&id].0, self.now).unwrap();
        status.lifetime.unwrap().ends_at <= self.now
    }

    fn connect(&mut self, id: Option<GenerationId>) {
        (self.is_asking, self.ask_at) = (false, self.now + SECOND);
        let Some(id) = id else { return };
        assert!(self.now < self.lease_end(id).0, "an expired credential was handed out");
        if self.is_alive(id) {
            self.generations.handle_accepted(id, self.now);
            self.connections.push(id);
        } else {
            self.generations.handle_refused(id, self.now);
            self.generations.handle_release(id, self.now);
        }
    }

    fn deliver(&mut self, reply: PendingReply) {
        match reply {
            PendingReply::Login(None) => self.tokens.handle_login_failed(self.now),
            PendingReply::Login(Some(token)) => {
                let id =
                    self.tokens.handle_login(Some(Lifetime::new(self.token_ttls.0, token.ends_at, true)), self.now);
                self.vault_tokens.insert(id, token);
            }
            PendingReply::Token(action, answer) => self.tokens.handle_status(action, answer),
            PendingReply::Fetch(began, None) => {
                self.generations.handle_fetch_failed(CredentialError::Unavailable(String::new()), began, self.now)
            }
            PendingReply::Fetch(_, Some((token, lease))) => {
                let terms = (
                    Lifetime::new(self.lease_ttls.0, lease.ends_at, true),
                    self.tokens.status(token, self.now).unwrap(),
                );
                let id = self.generations.handle_fetched(Conninfo::empty(Syntax::PLAIN), Some(terms), self.now);
                self.vault_leases.insert(id.unwrap(), (token, lease));
            }
            PendingReply::Lease(id, answer) => self.generations.handle_lease_status(id, answer, self.now),
        }
    }

    /// Keeps connections open for as long as their validity allows. Returns whether it changed anything.
    fn act_as_pool(&mut self) -> bool {
        let now = self.now;
        let shorter_ttl = self.token_ttls.0.min(self.lease_ttls.0);
        let needs_slot = self.generations.trial_logins_wanted(now) > 0 && self.connections.len() == CONNECTIONS;
        for (index, &id) in self.connections.iter().enumerate() {
            let (validity, (ends_at, revoked_at)) = (self.generations.validity(id, now), self.lease_end(id));
            let is_due = validity.retire_by.into_iter().chain(validity.ends_at).any(|at| at <= now);
            if self.last_fault_at + shorter_ttl < now {
                assert!(now + shorter_ttl / 5 < ends_at, "a short transaction could not have finished");
                assert!(is_due || self.has_time_for_long_work(id), "work could start too near the real end");
            }
            if is_due || self.is_stopping || needs_slot && validity.replaceable {
                self.generations.handle_release(self.connections.remove(index), now);
                return true;
            }
            assert!(now < ends_at, "an expired credential could be lent");
            assert!(
                revoked_at.is_none_or(|at| now < at.max(self.down_until) + CHECK_INTERVAL + 10 * SECOND),
                "a revocation went unnoticed"
            );
        }
        assert!(
            !self.connections.is_empty() || self.is_stopping || now < self.last_fault_at + CHECK_INTERVAL + 20 * SECOND,
            "service did not return"
        );
        let wants_one =
            self.connections.len() < CONNECTIONS && !self.is_asking && !self.is_stopping && self.ask_at <= now;
        if wants_one {
            self.generations.handle_request(now);
            self.is_asking = true;
        }
        wants_one
    }

    /// With a shared lease and no fault, the rotation comes when it was first said to, whatever renewals came between.
    fn check_forecasts(&mut self) {
        for record in self.generations.history(self.now, |_| None) {
            let is_settled = record.fetched_at + 2 * SECOND < self.now;
            if let Some(at) = record.rotates_at.filter(|_| is_settled) {
                self.forecasts.entry(record.number).or_insert((at, record.fetched_at));
            }
            if let Some(left_at) = record.draining_at
                && let Some((at, fetched_at)) = self.forecasts.remove(&record.number)
                && self.last_fault_at + self.token_ttls.1 < fetched_at
            {
                let (said, took) = (at - fetched_at, left_at - fetched_at);
                // A lease that came just before its token's replacement is kept for up to an eighth of its TTL.
                let came_late = said.max(took) <= self.lease_ttls.0 / 8;
                assert!(
                    came_late || said.abs_diff(took) < 5 * SECOND,
                    "the rotation came after {took:?}, not {said:?}"
                );
                self.forecasts_met += 1;
            }
        }
    }

    fn run_until(&mut self, end: Instant) {
        while self.now < end {
            while let Some(index) = self.replies.iter().position(|(at, _)| *at <= self.now) {
                let (_, reply) = self.replies.remove(index);
                self.deliver(reply);
            }
            loop {
                self.generations.handle_tokens(&self.tokens.statuses(self.now), self.now);
                if let Some(action) = self.tokens.poll_action(self.now) {
                    self.act_for_tokens(action);
                } else if let Some(action) = self.generations.poll_action(self.now) {
                    self.act_for_generations(action);
                } else if !self.act_as_pool() {
                    break;
                }
            }
            if !self.is_per_connection {
                self.check_forecasts();
            }
            let retirements = self.connections.iter().map(|id| self.generations.validity(*id, self.now).retire_by);
            let own =
                [self.tokens.next_wake(self.now), self.generations.next_wake(self.now), Some(self.ask_at), Some(end)];
            self.now = next_after(self.now, self.replies.iter().map(|(at, _)| Some(*at)).chain(retirements).chain(own))
                .unwrap();
        }
    }

    fn inject_fault(&mut self) {
        let target = self.connections.first().copied();
        match (self.rng.u8(..4), target) {
            (0, Some(id)) => self.vault_leases.get_mut(&id).unwrap().1.revoked_at = Some(self.now),
            (1, Some(id)) => self.vault_tokens.get_mut(&self.vault_leases[&id].0).unwrap().revoked_at = Some(self.now),
            (2, _) => self.down_until = self.now + SECOND * self.rng.u32(1..300),
            _ => self.down_until = self.now + SECOND * self.rng.u32(300..7200),
        }
        self.last_fault_at = self.down_until.max(self.now);
    }
}

#[test]
fn a_month_of_faults_never_lends_an_expired_credential_or_loses_a_lease() {
    simulate_a_month_of_faults(0..1);
}

#[test]
fn long_test_of_seven_more_months_of_faults() {
    simulate_a_month_of_faults(1..8);
}

fn simulate_a_month_of_faults(seeds: std::ops::Range<u64>) {
    for seed in seeds {
        println!("seed {seed}");
        let mut sim = CredentialSimulation::new(seed);
        let end = sim.now + 24 * 30 * HOUR;
        while sim.now < end {
            let next_fault_at = sim.last_fault_at + SECOND * sim.rng.u32(1..200_000);
            sim.run_until(next_fault_at);
            sim.inject_fault();
        }
        sim.run_until(sim.last_fault_at + HOUR);
        assert!(sim.rotations > 40, "only {} rotations", sim.rotations);
        assert!(sim.is_per_connection || sim.forecasts_met > 20, "only {} forecasts", sim.forecasts_met);

        sim.is_stopping = true;
        sim.generations.handle_stop();
        sim.tokens.handle_stop();
        sim.run_until(sim.now + 10 * SECOND);
        assert!(sim.generations.is_finished() && sim.tokens.is_finished() && sim.vault_leases.is_empty());
        assert!(sim.vault_tokens.values().all(|token| !token.is_alive(sim.now)), "a token was left alive");
    }
}
