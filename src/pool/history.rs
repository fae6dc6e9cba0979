//! A pool's totals, and a few minutes of its history.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use super::{
    PoolState, PooledConnection, Usage,
    diagnosis::{SECOND, Sample},
};

const SECONDS_KEPT: usize = 300;
const AVERAGING_PERIOD: Duration = Duration::from_secs(60);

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
    checks_passed: u64,
    /// The total time for which connections have been lent, including the loans that have not ended.
    lent_time: Duration,
}

/// Turns samples into one point a second, and into the averages over a minute.
pub struct History {
    pub points: VecDeque<HistoryPoint>,
    /// The start and the end of the last whole averaging period.
    pub period: [(Instant, Totals); 2],
    pub last_sample: Totals,
    last_second: (Instant, Totals),
    samples: u32,
    most_waiting: usize,
}

impl History {
    pub fn new(now: Instant) -> Self {
        let (points, last_sample) = (VecDeque::new(), Totals::default());
        let last_second = (now, last_sample);
        Self { points, period: [last_second; 2], last_sample, last_second, samples: 0, most_waiting: 0 }
    }

    pub fn record(&mut self, totals: Totals, waiting: usize, max_size: usize, now: Instant) {
        self.last_sample = totals;
        self.most_waiting = self.most_waiting.max(waiting);
        self.samples = (self.samples + 1) % SECOND;
        if self.samples > 0 {
            return;
        }
        let (began, before) = std::mem::replace(&mut self.last_second, (now, totals));
        let lent = totals.lent_time.saturating_sub(before.lent_time).div_duration_f32(now - began);
        let waited = (totals.wait_time - before.wait_time).as_secs_f32();
        if self.points.len() == SECONDS_KEPT {
            self.points.pop_front();
        } else if self.points.len() == SECONDS_KEPT / 2 {
            // Doubling again would leave two fifths unused.
            self.points.reserve_exact(SECONDS_KEPT / 2);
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
            checks_passed: counts.checks_passed,
            lent_time,
        }
    }

    /// Adds to `sample` what has happened since `before`.
    pub(super) fn since(&self, before: &Self, sample: Sample) -> Sample {
        Sample {
            newly_queued: self.queued - before.queued,
            wait_time: self.wait_time - before.wait_time,
            refused: self.refused - before.refused,
            denied: self.timeouts + self.rejections - before.timeouts - before.rejections,
            queries: self.usage.queries - before.usage.queries,
            transactions: self.usage.transactions - before.usage.transactions,
            query_time: Duration::from_micros(self.usage.query_micros - before.usage.query_micros),
            has_passed_check: self.checks_passed > before.checks_passed,
            ..sample
        }
    }
}
