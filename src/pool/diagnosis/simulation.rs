//! Runs clients on a real [`Ledger`] against a model of a server with faults, on a virtual clock.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use fastrand::Rng;
use slotmap::SlotMap;

use super::{explain::RAISE_MAX_SIZE, *};
use crate::{
    credentials::{CredentialTrouble, FailingStep, Validity},
    pool::{
        Activity, BorrowErrorKind, ClientState, CloseReason, Limits, Maintenance, Phase,
        ledger::{Action, Ledger, SlotId, WaiterId},
    },
};

pub const MILLISECOND: Duration = Duration::from_millis(1);
pub const USUAL: Duration = Duration::from_millis(25);
const STEP: Duration = USUAL;
const LEAK_THRESHOLD: Duration = Duration::from_secs(8);
const LEASE_LEFT: Duration = Duration::from_secs(20);
const CHECK_TIMEOUT: Duration = Duration::from_secs(2);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// No client may go unserved for this long on a pool that is called healthy.
const PROMISE: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    /// The server answers nothing, as after SIGSTOP or behind a link that drops every packet.
    Frozen,
    Down,
    /// Each query takes this long.
    Slow(Duration),
    /// This many clients wait for a lock.
    Locked(usize),
    /// This many more clients stay idle in a transaction.
    Leaks(usize),
    /// This many more clients send query after query.
    Load(usize),
    /// One more client runs a query that lasts as long as the cause. That alone is no fault.
    Report,
    Paused,
    Disabled,
    VaultDown,
    /// One more client is refused at each login, as by `max_clients`.
    LoginLimit,
}

#[derive(Clone, Copy, PartialEq)]
enum Work {
    Queries,
    Leak,
    Report,
}

#[derive(Clone, Copy)]
enum Doing {
    Nothing { until: Instant },
    Queued,
    Holding { slot: SlotId, since: Instant },
}

struct Client {
    work: Work,
    /// The cause that brought the client, which takes it away again.
    cause: Option<Cause>,
    doing: Doing,
    unserved_since: Option<Instant>,
}

pub struct Simulation {
    pub diagnoser: Diagnoser,
    pub rng: Rng,
    pub size: usize,
    ledger: Ledger,
    now: Instant,
    steps: u32,
    next_tick: Option<Instant>,
    clients: SlotMap<WaiterId, Client>,
    /// What the pool has asked of the server, and when.
    tasks: BTreeMap<SlotId, (Action, Instant)>,
    causes: BTreeMap<Cause, Instant>,
    /// What has happened since the last sample.
    sample: Sample,
    times_queued: u64,
    last_failure: Option<(Outage, Instant)>,
    locks_read_at: Option<Instant>,
    has_cause_ended: bool,
}

impl Simulation {
    /// Starts a pool of `size` with `clients` that send query after query.
    pub fn new(seed: u64, size: usize, clients: usize) -> Self {
        let (mut rng, now, seconds) = (Rng::with_seed(seed), Instant::now(), Duration::from_secs);
        let limits = Limits {
            min_size: rng.usize(1..=size),
            max_size: size,
            max_waiters: [0, 1000, 1000][rng.usize(..3)],
            acquire_timeout: seconds([1, 5, 30][rng.usize(..3)]),
            pause_timeout: seconds([5, 120][rng.usize(..2)]),
            check_after: seconds(5),
            validation_interval: seconds(30),
            ..Limits::default()
        };
        let product =
            Product { name: "PostgreSQL", activity_view: "sessions", end_session: |pid| format!("KILL {pid}") };
        let mut sim = Self {
            diagnoser: Diagnoser::new("shop".into(), product),
            ledger: Ledger::new(limits, rng.fork()),
            rng,
            size,
            now,
            steps: 0,
            next_tick: Some(now),
            clients: SlotMap::with_key(),
            tasks: BTreeMap::new(),
            causes: BTreeMap::new(),
            sample: Sample::default(),
            times_queued: 0,
            last_failure: None,
            locks_read_at: None,
            has_cause_ended: false,
        };
        sim.add_clients(clients, Work::Queries, None);
        sim
    }

    /// Sets limits with which nobody is refused.
    pub fn be_patient(&mut self) {
        let (max_waiters, acquire_timeout) = (1000, Duration::from_secs(3600));
        self.ledger.handle_limits(Limits { max_waiters, acquire_timeout, ..self.ledger.limits().clone() });
    }

    fn add_clients(&mut self, count: usize, work: Work, cause: Option<Cause>) {
        for _ in 0..count {
            self.clients.insert(Client {
                work,
                cause,
                doing: Doing::Nothing { until: self.now },
                unserved_since: None,
            });
        }
    }

    pub fn begin(&mut self, cause: Cause) {
        self.causes.insert(cause, self.now);
        match cause {
            Cause::Leaks(count) => self.add_clients(count, Work::Leak, Some(cause)),
            Cause::Load(count) => self.add_clients(count, Work::Queries, Some(cause)),
            Cause::Report => self.add_clients(1, Work::Report, Some(cause)),
            Cause::Paused => self.ledger.handle_pause(self.now),
            _ => {}
        }
    }

    /// A client that the cause brought leaves, once it has been served.
    pub fn end(&mut self, cause: Cause) {
        self.causes.remove(&cause);
        self.has_cause_ended = true;
        if cause == Cause::Paused {
            self.ledger.handle_resume(self.now);
        }
    }

    /// Returns each change of the worst condition, and after how many seconds it came. It checks the promises meanwhile.
    pub fn run(&mut self, seconds: f64) -> Vec<(Condition, f64)> {
        let (began, mut changes) = (self.now, Vec::new());
        while (self.now - began).as_secs_f64() < seconds {
            (self.now, self.steps) = (self.now + STEP, self.steps + 1);
            self.act_as_server();
            self.clients.keys().collect::<Vec<_>>().into_iter().for_each(|id| self.act_as_client(id));
            if self.ledger.wants_tick() || self.next_tick.is_some_and(|at| at <= self.now) {
                self.next_tick = self.ledger.handle_tick(0, self.now);
            }
            self.carry_out();
            if self.steps.is_multiple_of(SAMPLE_INTERVAL.div_duration_f64(STEP) as u32) {
                let before = self.worst();
                self.take_sample();
                self.check_promises();
                changes.extend((self.worst() != before).then(|| (self.worst(), (self.now - began).as_secs_f64())));
            }
        }
        changes
    }

    pub fn worst(&self) -> Condition {
        self.diagnoser.conditions().next().unwrap_or(Condition::Healthy)
    }

    fn check_promises(&self) {
        let unserved = self.clients.values().filter_map(|client| client.unserved_since);
        let since = unserved.chain(self.causes.get(&Cause::LoginLimit).copied()).min();
        let is_suffering = since.is_some_and(|at| at + PROMISE <= self.now);
        assert!(!is_suffering || self.worst().is_trouble(), "healthy amid {:?}: {:?}", self.ages(), self.diagnoser);

        // It takes a moment to see that queries have become slow.
        let is_slow = |cause: &Cause| matches!(cause, Cause::Slow(_) | Cause::Frozen);
        if self.ages().iter().any(|(cause, age)| is_slow(cause) && *age >= 1500 * MILLISECOND) {
            let diagnosis = self.diagnoser.diagnose();
            let is_risky = diagnosis.findings().any(|finding| finding.advice == RAISE_MAX_SIZE);
            assert!(!is_risky, "a larger pool was advised amid {:?}: {:?}", self.ages(), self.diagnoser);
        }
    }

    fn ages(&self) -> Vec<(Cause, Duration)> {
        self.causes.iter().map(|(cause, at)| (*cause, self.now - *at)).collect()
    }

    fn has(&self, cause: Cause) -> bool {
        self.causes.contains_key(&cause)
    }

    /// Returns why no connection can stay open or be opened, if that is so.
    fn outage(&self) -> Option<Outage> {
        let has_expired = self.causes.get(&Cause::VaultDown).is_some_and(|at| *at + LEASE_LEFT <= self.now);
        let cause =
            if self.has(Cause::Down) { Some(OutageCause::Server) } else { has_expired.then_some(OutageCause::Vault) };
        cause.map(|cause| Outage { cause, error: "it is down".into() })
    }

    fn is_locked(&self, id: WaiterId) -> bool {
        let Some(place) = self.clients.keys().position(|other| other == id) else { return false };
        self.causes.keys().any(|cause| matches!(cause, Cause::Locked(count) if place < *count))
    }

    fn act_as_server(&mut self) {
        let (now, outage, is_frozen) = (self.now, self.outage(), self.has(Cause::Frozen));
        for slot in self.ledger.idle().to_vec().into_iter().filter(|_| outage.is_some()) {
            if self.ledger.slots()[slot].phase == Phase::Idle {
                self.ledger.handle_discard(slot, CloseReason::Broken, now);
            }
        }
        for (slot, (action, began)) in std::mem::take(&mut self.tasks) {
            let timeout = if matches!(action, Action::Connect(_)) { CONNECT_TIMEOUT } else { CHECK_TIMEOUT };
            let timed_out = || Outage { cause: OutageCause::Server, error: "timed out".into() };
            match (action, outage.clone().or(is_frozen.then(timed_out))) {
                _ if outage.is_none() && is_frozen && now < began + timeout => {
                    self.tasks.insert(slot, (action, began));
                }
                (Action::Close(..), _) => self.ledger.handle_closed(slot, now),
                (Action::Connect(_), Some(failure)) => {
                    self.last_failure = Some((failure, now));
                    self.ledger.handle_open_failed(slot, false, now);
                }
                (Action::Connect(_), None) => {
                    (self.last_failure, self.sample.has_passed_check) = (None, true);
                    self.ledger.handle_opened(slot, Validity::OPEN_ENDED, now);
                }
                (_, Some(_)) => self.ledger.handle_discard(slot, CloseReason::Broken, now),
                (_, None) => {
                    self.sample.has_passed_check = true;
                    if action == Action::Maintain(slot, Maintenance::WaitCheck) {
                        self.locks_read_at = Some(now);
                    }
                    self.ledger.handle_maintained(slot, now);
                }
            }
        }
        self.carry_out();
    }

    fn act_as_client(&mut self, id: WaiterId) {
        let (now, Client { work, cause, doing, .. }) = (self.now, &self.clients[id]);
        let is_wanted = cause.is_none_or(|cause| self.has(cause));
        match *doing {
            Doing::Nothing { .. } if !is_wanted => drop(self.clients.remove(id)),
            Doing::Nothing { until } if until <= now => {
                self.clients[id].doing = Doing::Queued;
                self.clients[id].unserved_since.get_or_insert(now);
                self.ledger.handle_borrow(id, None, now);
            }
            Doing::Holding { slot, .. } if self.outage().is_some() => {
                self.ledger.handle_discard(slot, CloseReason::Broken, now);
                self.sample.failures = Some(ClientFailures {
                    count: 1,
                    last_error: "the backend was lost".into(),
                    has_refused_login: false,
                });
                self.retry_later(id);
            }
            Doing::Holding { slot, since } => {
                let slow =
                    self.causes.keys().find_map(|cause| if let Cause::Slow(time) = cause { Some(*time) } else { None });
                let is_done = match work {
                    Work::Queries => since + slow.unwrap_or(USUAL) <= now && !self.is_locked(id),
                    Work::Leak | Work::Report => !is_wanted,
                };
                if is_done && !self.has(Cause::Frozen) {
                    let time = if *work == Work::Leak { USUAL } else { now - since };
                    (self.sample.queries, self.sample.query_time) =
                        (self.sample.queries + 1, self.sample.query_time + time);
                    self.sample.transactions += 1;
                    (self.clients[id].doing, self.clients[id].unserved_since) = (Doing::Nothing { until: now }, None);
                    // Once the pool serves again, a client that runs into another cause starts a new wait.
                    if std::mem::take(&mut self.has_cause_ended) {
                        self.clients.values_mut().flat_map(|other| &mut other.unserved_since).for_each(|at| *at = now);
                    }
                    self.ledger.handle_release(slot, false, now);
                    self.carry_out();
                    return self.act_as_client(id);
                } else if self.clients.len() == 1 && !self.has(Cause::Frozen) && !self.is_locked(id) {
                    // The only client's query, on a server that answers and with no lock in its way, is a long report.
                    self.clients[id].unserved_since.iter_mut().for_each(|at| *at = now);
                }
            }
            _ => {}
        }
        self.carry_out();
    }

    fn retry_later(&mut self, id: WaiterId) {
        self.clients[id].doing = Doing::Nothing { until: self.now + MILLISECOND * self.rng.u32(50..1500) };
    }

    fn carry_out(&mut self) {
        while let Some(action) = self.ledger.poll_action() {
            match action {
                Action::Connect(slot) | Action::Maintain(slot, _) | Action::Close(slot, _) => {
                    self.tasks.insert(slot, (action, self.now));
                }
                Action::Lend { slot, waiter, waited } => {
                    let client = &mut self.clients[waiter];
                    client.doing = Doing::Holding { slot, since: self.now };
                    client.unserved_since.take_if(|_| client.work != Work::Queries);
                    self.sample.wait_time += waited;
                }
                Action::Deny { waiter, kind, .. } => {
                    self.sample.denied += 1;
                    self.sample.refused += u64::from(kind != BorrowErrorKind::Unreachable);
                    self.retry_later(waiter);
                }
                _ => {}
            }
        }
    }

    fn holders(&self) -> Holders {
        let mut holders = Holders::default();
        for (id, client) in &self.clients {
            let Doing::Holding { since, .. } = client.doing else { continue };
            let (lasted, is_idle) = (self.now - since, client.work == Work::Leak);
            let state = if is_idle { ClientState::Holding } else { ClientState::Running };
            let (request, transaction) = ((!is_idle).then_some(lasted), Some(lasted));
            let activity = Activity { state, lasted, request, transaction, own_request: None };
            holders.add(&activity, is_idle && lasted >= LEAK_THRESHOLD, self.diagnoser.slow());
            if !is_idle && self.is_locked(id) && self.locks_read_at.is_some_and(|at| since + LONG_WAIT <= at) {
                let wait = holders.lock_wait.get_or_insert_default();
                (wait.clients, wait.longest) = (wait.clients + 1, wait.longest.max(lasted));
            }
        }
        holders
    }

    fn take_sample(&mut self) {
        let (now, events) = (self.now, std::mem::take(&mut self.sample));
        let recent = self.last_failure.clone().filter(|(_, at)| now < *at + Duration::from_secs(5));
        let is_silent =
            |(action, began): &(Action, Instant)| matches!(action, Action::Connect(_)) && *began + LONG_WAIT <= now;
        let silence =
            self.tasks.values().any(is_silent).then(|| Outage { cause: OutageCause::Server, error: "silent".into() });
        let trouble = |at: &Instant| CredentialTrouble {
            step: FailingStep::Renewal,
            error: "sealed".into(),
            left: Some(LEASE_LEFT.saturating_sub(now - *at)),
            left_if_renewed: None,
        };
        let is_refused = self.has(Cause::LoginLimit) && self.rng.bool();
        let sample = Sample {
            is_disabled: self.has(Cause::Disabled),
            holders: self.holders(),
            newly_queued: self.ledger.times_queued()
                - std::mem::replace(&mut self.times_queued, self.ledger.times_queued()),
            wait_time: events.wait_time,
            refused: events.refused,
            denied: events.denied,
            failures: events.failures.or(is_refused.then(|| ClientFailures {
                count: 1,
                last_error: "max_clients".into(),
                has_refused_login: true,
            })),
            queries: events.queries,
            transactions: events.transactions,
            query_time: events.query_time,
            has_passed_check: events.has_passed_check,
            outage: recent.map(|(outage, _)| outage).or(silence),
            credentials: self.causes.get(&Cause::VaultDown).map(trouble),
            ..Sample::of_ledger(&self.ledger, now)
        };
        self.diagnoser.handle_sample(sample);
        if self.diagnoser.poll_wait_check() {
            self.ledger.handle_wait_check_due();
        }
    }
}
