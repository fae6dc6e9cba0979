//! Samples a pool for its diagnosis, and keeps a few minutes of its history.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tracing::{info, warn};

use super::{
    ClientState, Condition, PoolState, PooledConnection, Product, Usage,
    diagnosis::{Diagnoser, IDLE_HOLD, Outage, OutageCause, SAMPLE_INTERVAL, Sample},
    ledger::Phase,
};
use crate::clock;

const SAMPLES_A_SECOND: u32 = 1000 / SAMPLE_INTERVAL.subsec_millis();
const SECONDS_KEPT: usize = 300;
const SUSPECTS_NAMED: usize = 3;
const AVERAGING_PERIOD: Duration = Duration::from_secs(60);
/// A request for credentials times out sooner than this, so a connect that is this old is waiting for the server.
const SILENT_CONNECT: Duration = Duration::from_secs(3);
/// When a pause first logs the clients that it waits for, and how often it does after that.
const PAUSE_WARNINGS: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(30)];

/// One second of a pool's life.
#[derive(Debug, Clone, Copy, Default, serde::Serialize)]
pub struct HistoryPoint {
    pub utilization: f32,
    pub waiting: u32,
    pub wait_seconds: f32,
    pub timeouts: u32,
    pub rejections: u32,
}

/// A pool's counts since it started.
#[derive(Debug, Clone, Copy, Default)]
pub struct Totals {
    pub usage: Usage,
    pub waits: u64,
    pub wait_time: Duration,
    timeouts: u64,
    rejections: u64,
    queued: u64,
    refused: u64,
    /// The total time for which connections have been lent, including the loans that have not ended.
    lent_time: Duration,
}

pub struct Monitor {
    pub diagnoser: Diagnoser,
    pub diagnosed_at: Instant,
    pub history: History,
    pause_logged_at: Option<Instant>,
}

/// Turns samples into one point a second, and into the averages over a minute.
pub struct History {
    pub points: VecDeque<HistoryPoint>,
    /// The start and the end of the last whole averaging period.
    pub period: [(Instant, Totals); 2],
    last_sample: Totals,
    last_second: (Instant, Totals),
    samples: u32,
    most_waiting: usize,
}

impl History {
    fn new(now: Instant) -> Self {
        let (points, last_sample) = (VecDeque::new(), Totals::default());
        let last_second = (now, last_sample);
        Self { points, period: [last_second; 2], last_sample, last_second, samples: 0, most_waiting: 0 }
    }

    fn record(&mut self, totals: Totals, waiting: usize, max_size: usize, now: Instant) {
        self.last_sample = totals;
        self.most_waiting = self.most_waiting.max(waiting);
        self.samples = (self.samples + 1) % SAMPLES_A_SECOND;
        if self.samples > 0 {
            return;
        }
        let (began, before) = std::mem::replace(&mut self.last_second, (now, totals));
        let lent = totals.lent_time.saturating_sub(before.lent_time).div_duration_f32(now - began);
        let waited = (totals.wait_time - before.wait_time).as_secs_f32();
        if self.points.len() == SECONDS_KEPT {
            self.points.pop_front();
        }
        self.points.push_back(HistoryPoint {
            utilization: (lent / max_size as f32).min(1.0),
            waiting: std::mem::take(&mut self.most_waiting) as u32,
            wait_seconds: waited / (totals.waits - before.waits).max(1) as f32,
            timeouts: (totals.timeouts - before.timeouts) as u32,
            rejections: (totals.rejections - before.rejections) as u32,
        });
        if self.period[1].0 + AVERAGING_PERIOD <= now {
            self.period = [self.period[1], (now, totals)];
        }
    }
}

impl Monitor {
    pub fn new(product: Product, now: Instant) -> Self {
        let (diagnoser, history) = (Diagnoser::new(product), History::new(now));
        Self { diagnoser, diagnosed_at: now, history, pause_logged_at: None }
    }

    /// Returns whether the pool is at rest. The `skipped` samples before this one count as empty.
    pub fn sample<K: PooledConnection>(&mut self, pool: &str, state: &Mutex<PoolState<K>>, skipped: u32) -> bool {
        let mut state = state.lock();
        let now = Instant::now();
        let (totals, before, waiting) =
            (Totals::collect(&mut state, now), self.history.last_sample, state.ledger.waiting());
        let sample = Sample {
            newly_queued: totals.queued - before.queued,
            refused: totals.refused - before.refused,
            queries: totals.usage.queries - before.usage.queries,
            transactions: totals.usage.transactions - before.usage.transactions,
            query_time: Duration::from_micros(totals.usage.query_micros - before.usage.query_micros),
            ..survey_holders(&state, self.diagnoser.slow(), now)
        };
        let max_size = state.ledger.max_size();
        log_who_blocks_pause(pool, &state, &mut self.pause_logged_at, now);
        drop(state);
        let is_quiet = sample.is_quiet() && waiting == 0;
        // A skipped sample can change the diagnosis too, as when a burst is seen to have passed.
        let mut has_changed = false;
        for ago in (1..=skipped).rev() {
            self.history.record(before, 0, max_size, clock::before(now, SAMPLE_INTERVAL * ago));
            has_changed |= self.diagnoser.handle_sample(Sample { max_size: sample.max_size, ..Sample::default() });
        }
        self.history.record(totals, waiting, max_size, now);
        if self.diagnoser.handle_sample(sample) || has_changed {
            self.diagnosed_at = now;
            let diagnosis = self.diagnoser.diagnosis();
            let state = diagnosis.condition.label();
            let (evidence, advice) = (&diagnosis.evidence, &diagnosis.advice);
            match diagnosis.condition {
                Condition::Healthy | Condition::Burst => info!(pool, state, evidence, advice, "diagnosis changed"),
                _ => warn!(pool, state, evidence, advice, "diagnosis changed"),
            }
        }
        is_quiet && self.diagnoser.diagnosis().condition == Condition::Healthy
    }
}

impl Totals {
    /// Also counts what the clients that hold a connection have used so far.
    pub(super) fn collect<K: PooledConnection>(state: &mut PoolState<K>, now: Instant) -> Self {
        let (counts, ledger) = (&mut state.counts, &state.ledger);
        let mut lent_time = counts.holds.sum();
        for (slot, entry) in &state.backends {
            if let Some(borrower) = entry.borrower() {
                borrower.collect(&mut counts.usage);
                lent_time += now.saturating_duration_since(ledger.slots()[slot].used_at);
            }
        }
        Self {
            usage: counts.usage,
            waits: counts.waits.count(),
            wait_time: counts.waits.sum(),
            timeouts: counts.timeouts,
            rejections: counts.rejections.iter().map(|(_, count)| count).sum(),
            queued: ledger.times_queued(),
            refused: counts.refused_when_full,
            lent_time,
        }
    }
}

fn survey_holders<K: PooledConnection>(state: &PoolState<K>, slow: Duration, now: Instant) -> Sample {
    let mut sample = Sample {
        max_size: state.ledger.size().max(1),
        budget: state.limiting_budget().map(ToString::to_string),
        in_use: state.ledger.count(Phase::Lent),
        is_paused: state.ledger.is_paused(),
        queued: state.ledger.queued(),
        outage: outage(state, now),
        ..Sample::default()
    };
    let mut suspects = Vec::new();
    for borrower in state.holders().filter(|borrower| !borrower.is_leasepool()) {
        let activity = borrower.activity(now);
        match (activity.state, activity.request) {
            (ClientState::Running, Some(age)) if age > slow => sample.slow = (sample.slow.0 + 1, sample.slow.1 + age),
            (ClientState::Idle, _) if activity.lasted >= IDLE_HOLD => sample.sessions += 1,
            (ClientState::Holding, _) => {
                let (is_leak, is_idler) = (borrower.leak.lock().is_some(), activity.lasted >= IDLE_HOLD);
                sample.leaks += usize::from(is_leak);
                sample.idlers += usize::from(is_idler);
                suspects.extend((is_leak || is_idler).then_some((is_leak, activity.lasted, borrower)));
            }
            _ => {}
        }
    }
    suspects.retain(|(is_leak, ..)| *is_leak || sample.leaks == 0);
    suspects.sort_by_key(|(_, lasted, _)| std::cmp::Reverse(*lasted));
    sample.suspects = suspects.iter().take(SUSPECTS_NAMED).map(|(.., borrower)| borrower.to_string()).collect();
    sample
}

fn log_who_blocks_pause<K: PooledConnection>(
    pool: &str,
    state: &PoolState<K>,
    logged_at: &mut Option<Instant>,
    now: Instant,
) {
    let Some(paused_at) = state.ledger.paused_at() else { return *logged_at = None };
    let count = state.holders().count();
    if count == 0 || now < logged_at.map_or(paused_at + PAUSE_WARNINGS[0], |at| at + PAUSE_WARNINGS[1]) {
        return;
    }
    *logged_at = Some(now);
    let named = state.backends.iter().filter_map(|(slot, entry)| {
        let borrower = entry.borrower()?;
        let pin = state.ledger.slots()[slot].pin.map(|reason| format!(", pinned by {reason}")).unwrap_or_default();
        Some(format!("{borrower}: {}{pin}", borrower.activity(now).state.label()))
    });
    let clients = named.take(SUSPECTS_NAMED).collect::<Vec<_>>().join("; ");
    warn!(pool, count, clients, "a pause is waiting for clients; KILL_CLIENT ends one");
}

/// Returns why the pool cannot open a connection, if it needs one now.
fn outage<K>(state: &PoolState<K>, now: Instant) -> Option<Outage> {
    let (ledger, open) = (&state.ledger, state.ledger.open_count());
    let is_needed = open == 0 || ledger.waiting() > 0 && open < ledger.size();
    if !is_needed || ledger.is_paused() {
        return None;
    }
    let mut connecting = ledger.slots().values().filter(|slot| slot.phase == Phase::Connecting);
    let is_silent = connecting.any(|slot| slot.opened_at + SILENT_CONNECT <= now);
    let silence = || Outage { cause: OutageCause::Server, error: "it has not answered".to_owned() };
    state.connects.failure.clone().or_else(|| is_silent.then(silence))
}
