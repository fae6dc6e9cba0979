//! Simulates random borrowers and a flaky server on a virtual clock. The ledger is ticked only when it asks to be.

use std::collections::BTreeMap;

use fastrand::Rng;
use slotmap::SlotMap;

use super::*;
use crate::{credentials::EndReason, pool::ledger::breaker::PROBE_TIMEOUT};

const MILLISECOND: Duration = Duration::from_millis(1);

struct Simulation {
    ledger: Ledger,
    rng: Rng,
    now: Instant,
    next_tick: Option<Instant>,
    waiter_ids: SlotMap<WaiterId, ()>,
    /// The waiters that have no answer yet, oldest first.
    waiting: Vec<(WaiterId, Instant)>,
    /// The connections that the server could be counting, each with its phase and the time at which that ends.
    connections: BTreeMap<SlotId, (Phase, Option<Instant>)>,
    validities: BTreeMap<SlotId, Validity>,
    is_down: bool,
    lent: usize,
    last_login: Option<Instant>,
}

impl Simulation {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let max_size = rng.usize(1..8);
        let limits = Limits {
            min_size: rng.usize(0..=max_size),
            max_size,
            max_waiters: rng.usize(0..12),
            max_pinned: None,
            acquire_timeout: MILLISECOND * rng.u32(10..5000),
            pause_timeout: MILLISECOND * rng.u32(10..20_000),
            idle_timeout: Some(MILLISECOND * rng.u32(10..5000)),
            max_lifetime: Some(MILLISECOND * rng.u32(100..20_000)),
            check_after: MILLISECOND * rng.u32(..500),
            validation_interval: MILLISECOND * rng.u32(100..3000),
            is_replica: seed % 5 == 4,
        };
        let now = Instant::now();
        Self {
            ledger: Ledger::new(limits, rng.fork()),
            rng,
            now,
            next_tick: Some(now),
            waiter_ids: SlotMap::with_key(),
            waiting: Vec::new(),
            connections: BTreeMap::new(),
            validities: BTreeMap::new(),
            is_down: false,
            lent: 0,
            last_login: None,
        }
    }

    fn deadline_of(&self, since: Instant) -> Instant {
        let limits = &self.ledger.limits;
        match self.ledger.pause {
            Pause::NeverPaused => since + limits.acquire_timeout,
            Pause::PausedAt(_) => since + limits.pause_timeout,
            Pause::ResumedAt(at) => at.max(since) + limits.acquire_timeout,
        }
    }

    fn start(&mut self, id: SlotId, from: &[Phase], phase: Phase, longest_millis: u32) {
        let before =
            self.connections.insert(id, (phase, Some(self.now + MILLISECOND * self.rng.u32(..longest_millis))));
        assert!(before.map_or(from.is_empty(), |(before, _)| from.contains(&before)), "{before:?} became {phase:?}");
    }

    fn run_actions(&mut self) {
        while let Some(action) = self.ledger.poll_action() {
            match action {
                Action::Connect(id) => self.start(id, &[], Phase::Connecting, 80),
                Action::Maintain(id, _) => self.start(id, &[Phase::Idle], Phase::Maintenance, 20),
                Action::Close(id, _) => self.start(id, &[Phase::Idle], Phase::Closing, 50),
                Action::Lend { slot, waiter, .. } => {
                    assert_eq!(self.waiting.remove(0).0, waiter, "a waiter was passed over, or answered twice");
                    let (validity, state) = (self.validities[&slot], &self.ledger.slots()[slot]);
                    assert!(
                        validity.retire_by.into_iter().chain(validity.ends_at).all(|at| self.now < at),
                        "lent past its term"
                    );
                    assert!(
                        self.now < state.opened_at + self.ledger.limits.max_lifetime.unwrap(),
                        "lent past its lifetime"
                    );
                    assert!(self.now <= state.verified_at + self.ledger.limits.check_after, "lent unchecked");
                    assert!(
                        !self.ledger.is_paused() && state.close_reason.is_none(),
                        "lent against the operator's word"
                    );
                    let is_current = |login: Instant| login <= state.refreshed_at + MILLISECOND * 5000;
                    assert!(self.last_login.is_none_or(is_current), "lent with defaults from long before a login");
                    self.start(slot, &[Phase::Idle], Phase::Lent, 600);
                    self.lent += 1;
                }
                Action::Deny { waiter, kind, .. } => {
                    let index =
                        self.waiting.iter().position(|(waiting, _)| *waiting == waiter).expect("answered twice");
                    let since = self.waiting.remove(index).1;
                    assert!(kind != BorrowErrorKind::TimedOut || self.deadline_of(since) <= self.now);
                }
                Action::Evict(id, _) => self.start(id, &[Phase::Lent], Phase::Lent, 1),
                Action::Recall(id) | Action::AskForRoleCheck(id) => assert_eq!(self.connections[&id].0, Phase::Lent),
                Action::RoleCheckOutsidePool => {
                    assert!(self.connections.values().any(|(phase, _)| *phase == Phase::Lent))
                }
            }
        }
        if self.ledger.wants_tick() {
            self.next_tick = Some(self.now);
        }
        let limits = &self.ledger.limits;
        let phases = |wanted| self.connections.values().filter(|(phase, _)| *phase == wanted).count();
        assert!(self.connections.len() <= limits.max_size && phases(Phase::Connecting) <= MAX_CONNECTING);
        assert!(self.waiting.len() <= limits.max_waiters + limits.max_size);
        assert!(self.ledger.slots().values().filter(|slot| slot.pin.is_some()).count() <= self.ledger.max_pinned());
        for phase in [Phase::Connecting, Phase::Idle, Phase::Maintenance, Phase::Lent, Phase::Closing] {
            assert_eq!(self.ledger.count(phase), phases(phase), "a slot was lost");
        }
    }

    fn finish(&mut self, id: SlotId) {
        let (phase, _) = self.connections.insert(id, (Phase::Idle, None)).unwrap();
        let (now, fails) = (self.now, self.is_down || self.rng.u8(..20) == 0);
        match phase {
            Phase::Connecting if fails => self.ledger.handle_open_failed(id, self.rng.u8(..10) == 0, now),
            Phase::Closing => self.ledger.handle_closed(id, now),
            Phase::Connecting => {
                let validity = Validity {
                    replaceable: true,
                    role_check_interval: Some(MILLISECOND * 2000),
                    ..Validity::OPEN_ENDED
                };
                self.validities.insert(id, validity);
                self.ledger.handle_opened(id, validity, now);
            }
            _ if fails => self.ledger.handle_discard(id, CloseReason::Broken, now),
            Phase::Maintenance => self.ledger.handle_maintained(id, now),
            _ => self.ledger.handle_release(id, self.rng.u8(..10) == 0, now),
        }
        if phase == Phase::Closing || phase == Phase::Connecting && fails {
            self.connections.remove(&id);
        }
    }

    fn run_for(&mut self, span: Duration) {
        let end = self.now + span;
        loop {
            let finishing = self.connections.iter().filter_map(|(id, (_, until))| Some(((*until)?, *id))).min();
            self.now = finishing.map(|(at, _)| at).into_iter().chain(self.next_tick).fold(end, Instant::min);
            match finishing {
                _ if self.next_tick == Some(self.now) => {
                    self.next_tick = self.ledger.handle_tick(usize::from(self.rng.u8(..30) == 0), self.now)
                }
                Some((at, id)) if at == self.now => self.finish(id),
                _ => break,
            }
            self.run_actions();
        }
        assert!(self.waiting.iter().all(|(_, since)| self.now < self.deadline_of(*since)), "a deadline was missed");
        for (id, (phase, _)) in
            self.connections.iter().filter(|(_, (phase, _))| matches!(phase, Phase::Idle | Phase::Lent))
        {
            assert!(self.validities[id].ends_at.is_none_or(|at| self.now < at), "{phase:?} past the end of its term");
        }
    }

    fn random_event(&mut self) {
        let lent = self.connections.iter().find(|(_, (phase, _))| *phase == Phase::Lent).map(|(id, _)| *id);
        match (self.rng.u8(..100), lent) {
            (0, _) => self.is_down = !self.is_down && self.rng.bool(),
            (1, _) => {
                let retire_by = self.now + MILLISECOND * self.rng.u32(..1000);
                let validity = Validity {
                    retire_by: Some(retire_by),
                    ends_at: Some(retire_by + MILLISECOND * 200),
                    ending: EndReason::Rotated,
                    ..Validity::OPEN_ENDED
                };
                for (id, known) in self
                    .validities
                    .iter_mut()
                    .filter(|(id, known)| self.connections.contains_key(id) && known.ends_at.is_none())
                {
                    *known = validity;
                    self.ledger.handle_validity(*id, validity, self.now);
                }
                self.next_tick = Some(self.now);
            }
            (2..8, _) if !self.waiting.is_empty() => {
                let (waiter, _) = self.waiting.remove(self.rng.usize(..self.waiting.len()));
                self.ledger.handle_gave_up(waiter);
            }
            (14, _) if self.rng.u8(..3) == 0 => self.ledger.handle_pause(self.now),
            (15..20, _) => self.ledger.handle_resume(self.now),
            (21..30, _) => {
                self.last_login = Some(self.now);
                self.ledger.handle_login(self.now);
            }
            (20, _) => self.ledger.handle_retire(CloseReason::Reconnect, |_| true),
            (8..14, Some(id)) => _ = self.ledger.handle_pin(id, "test"),
            _ => self.borrow(),
        }
        self.run_actions();
    }

    fn borrow(&mut self) {
        let waiter = self.waiter_ids.insert(());
        self.waiting.push((waiter, self.now));
        match self.ledger.lend_if_ready(None, self.now) {
            Some(slot) => self.ledger.actions.push_back(Action::Lend { slot, waiter, waited: Duration::ZERO }),
            None => self.ledger.handle_borrow(waiter, None, self.now),
        }
        self.run_actions();
    }
}

#[test]
fn no_slot_is_lost_or_lent_twice_and_every_waiter_is_answered_once() {
    for seed in 0..150 {
        println!("seed {seed}");
        let mut sim = Simulation::new(seed);
        let pace = sim.rng.u32(5..400);
        for _ in 0..600 {
            sim.random_event();
            let pause = MILLISECOND * sim.rng.u32(..pace);
            sim.run_for(pause);
        }
        assert!(sim.lent > 0);

        sim.is_down = false;
        sim.ledger.handle_resume(sim.now);
        sim.run_actions();
        sim.run_for(MILLISECOND * 30_000);
        let warm = (0..100).map(|_| (sim.run_for(MILLISECOND * 100), sim.ledger.open_count()).1);
        assert!(warm.collect::<Vec<_>>().contains(&sim.ledger.limits.min_size), "min_size was not what stayed warm");

        sim.random_event();
        sim.ledger.handle_stop();
        sim.run_actions();
        sim.run_for(MILLISECOND * 1000);
        assert!(sim.ledger.is_finished() && sim.connections.is_empty() && sim.waiting.is_empty());
    }
}

#[test]
fn steady_traffic_needs_no_tick() {
    let mut sim = Simulation::new(0);
    sim.ledger.limits.min_size = 1;
    sim.run_for(MILLISECOND * 99);
    assert_eq!(sim.ledger.count(Phase::Idle), 1);
    sim.ledger.limits.check_after = Duration::MAX / (1 << 31);
    for loan in 0..100 {
        sim.ledger.handle_borrow(sim.waiter_ids.insert(()), None, sim.now);
        let Some(Action::Lend { slot, .. }) = sim.ledger.poll_action() else { panic!("not lent at once") };
        sim.ledger.handle_release(slot, false, sim.now);
        assert!(sim.ledger.poll_action().is_none() && sim.ledger.wants_tick() == (loan == 0));
    }
}

#[test]
fn for_a_minute_after_its_use_a_connection_is_checked_ahead_of_its_next_client() {
    let second = Duration::from_secs(1);
    let (check_after, validation_interval) = (second * 5, second * 30);
    for (pause, checks_ahead, is_lent_at_once) in [(3, 0, true), (7, 1, true), (59, 14, true), (70, 14, false)] {
        let limits = Limits { max_size: 1, max_waiters: 1, check_after, validation_interval, ..Limits::default() };
        let (mut ledger, start) = (Ledger::new(limits, fastrand::Rng::with_seed(1)), Instant::now());
        let mut waiters = slotmap::SlotMap::<WaiterId, ()>::with_key();
        ledger.handle_borrow(waiters.insert(()), None, start);
        let Some(Action::Connect(slot)) = ledger.poll_action() else { panic!("nothing is opened") };
        ledger.handle_opened(slot, Validity::OPEN_ENDED, start);
        assert!(matches!(ledger.poll_action(), Some(Action::Lend { .. })));
        ledger.handle_release(slot, false, start);
        let (mut now, mut checks, end) = (start, 0, start + second * pause);
        while now < end {
            let next = ledger.handle_tick(0, now);
            if ledger.poll_action() == Some(Action::Maintain(slot, Maintenance::Check)) {
                checks += 1;
                ledger.handle_maintained(slot, now);
            } else {
                now = next.unwrap();
            }
        }
        ledger.handle_borrow(waiters.insert(()), None, end);
        assert_eq!(
            (checks, matches!(ledger.poll_action(), Some(Action::Lend { .. }))),
            (checks_ahead, is_lent_at_once)
        );
    }
}

#[test]
fn an_outage_trips_the_breaker_and_one_probe_at_a_time_ends_it() {
    for seed in 0..20 {
        let mut sim = Simulation::new(seed);
        (sim.ledger.limits.min_size, sim.ledger.limits.acquire_timeout) = (0, MILLISECOND * 60_000);
        sim.is_down = true;
        sim.borrow();
        sim.run_for(MILLISECOND * 2900);
        if sim.ledger.limits.is_replica {
            assert!(sim.waiting.is_empty(), "a waiter was kept although the primary could serve it");
            continue;
        }
        assert_eq!(sim.waiting.len(), 1, "a short outage is sat out");
        sim.run_for(MILLISECOND * 1300);
        for _ in 0..50 {
            assert!(sim.waiting.is_empty(), "a waiter was kept for a server that is known to be down");
            sim.borrow();
            assert!(sim.connections.len() <= 1);
            sim.run_for(PROBE_TIMEOUT);
        }
        sim.is_down = false;
        sim.ledger.limits.idle_timeout = None;
        sim.run_for(MILLISECOND * 3000);
        assert!(!sim.ledger.breaker.is_tripped(), "it takes no client to find that the server is back");
    }
}

#[test]
fn an_unused_pool_with_min_size_zero_stops_trying_to_connect() {
    let mut sim = Simulation::new(0);
    (sim.ledger.limits.min_size, sim.is_down) = (0, true);
    sim.borrow();
    sim.run_for(MILLISECOND * 9000);
    assert!(sim.ledger.is_failing());
    sim.run_for(MILLISECOND * 1200);
    assert!(!sim.ledger.is_failing() && sim.connections.is_empty() && sim.next_tick.is_none());
}

#[test]
fn a_long_transaction_does_not_make_the_pool_open_and_close_without_end() {
    let mut sim = Simulation::new(0);
    let limits = &mut sim.ledger.limits;
    (limits.min_size, limits.max_size, limits.idle_timeout) = (0, 2, Some(MILLISECOND * 5000));
    let validity = Validity { role_check_interval: Some(MILLISECOND * 2000), ..Validity::OPEN_ENDED };
    let (ledger, mut opened) = (&mut sim.ledger, 0);
    ledger.limits.max_lifetime = None;
    ledger.handle_borrow(sim.waiter_ids.insert(()), None, sim.now);
    for step in 0..600 {
        let now = sim.now + MILLISECOND * 100 * step;
        ledger.handle_tick(0, now);
        while let Some(action) = ledger.poll_action() {
            match action {
                Action::Connect(id) => (opened += 1, ledger.handle_opened(id, validity, now)).1,
                Action::Maintain(id, _) => ledger.handle_maintained(id, now),
                Action::Close(id, _) => ledger.handle_closed(id, now),
                _ => {}
            }
        }
    }
    assert!((2..15).contains(&opened), "{opened} connections in a minute");
}
