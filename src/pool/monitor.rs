//! Samples a pool for its diagnosis and its history, and logs when the diagnosis changes.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tracing::{info, warn};

use super::{
    Condition, Finding, PoolState, PooledConnection, Product,
    diagnosis::{Diagnoser, SAMPLE_INTERVAL, Sample},
    history::{History, Totals},
    survey::{CLIENTS_NAMED, survey},
};
use crate::clock;

/// When a pause first logs the clients that it waits for, and how often it does after that.
const PAUSE_WARNINGS: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(30)];

pub struct Monitor {
    pool: Arc<str>,
    pub diagnoser: Diagnoser,
    /// Each condition that holds, worst first, and when it began. A healthy pool has only that.
    pub conditions: Vec<(Condition, Instant)>,
    pub history: History,
    pause_logged_at: Option<Instant>,
}

impl Monitor {
    pub fn new(pool: Arc<str>, product: Product, now: Instant) -> Self {
        let (diagnoser, history) = (Diagnoser::new(pool.clone(), product), History::new(now));
        Self { pool, diagnoser, conditions: vec![(Condition::Healthy, now)], history, pause_logged_at: None }
    }

    /// Returns whether the pool is at rest. The `skipped` samples before this one count as empty.
    pub fn sample<K: PooledConnection>(&mut self, shared: &Mutex<PoolState<K>>, skipped: u32) -> bool {
        let mut state = shared.lock();
        let now = Instant::now();
        let (totals, before) = (Totals::collect(&mut state, now), self.history.last_sample);
        let sample = Sample { failures: state.failures.take(), ..survey(&state, self.diagnoser.slow(), now) };
        let (waiting, max_size) = (state.ledger.waiting(), state.ledger.max_size());
        log_who_blocks_pause(&self.pool, &state, &mut self.pause_logged_at, now);
        drop(state);
        for ago in (1..=skipped).rev() {
            self.history.record(before, 0, max_size, clock::before(now, SAMPLE_INTERVAL * ago));
            self.diagnoser.handle_sample(Sample { max_size: sample.max_size, ..Sample::default() });
        }
        self.history.record(totals, waiting, max_size, now);
        self.diagnoser.handle_sample(totals.since(&before, sample));
        if self.diagnoser.poll_wait_check() {
            let mut state = shared.lock();
            state.ledger.handle_wait_check_due();
            state.housekeeper.wake_by_ref();
        }
        self.note_changes(now);
        self.diagnoser.is_at_rest()
    }

    /// Makes an operator's command show in the diagnosis at once.
    pub fn handle_command<K>(&mut self, state: &PoolState<K>) {
        self.diagnoser.handle_command(state.ledger.is_paused(), state.is_disabled);
        self.note_changes(Instant::now());
    }

    fn note_changes(&mut self, now: Instant) {
        let known = self.conditions.iter().map(|(condition, _)| *condition);
        if self.diagnoser.conditions().eq(known.filter(|condition| *condition != Condition::Healthy)) {
            return;
        }
        let diagnosis = self.diagnoser.diagnose();
        let dated = |finding: &Finding| {
            let known = self.conditions.iter().find(|(condition, _)| *condition == finding.condition);
            known.copied().unwrap_or((finding.condition, now))
        };
        self.conditions = diagnosis.findings().map(dated).collect();
        let (pool, Finding { condition, evidence, advice, .. }) = (&*self.pool, &diagnosis.worst);
        let others = diagnosis.others.iter().map(|other| format!("{}: {}", other.condition.label(), other.evidence));
        let also = others.reduce(|all, next| format!("{all} {next}"));
        if condition.is_trouble() {
            warn!(pool, state = condition.label(), evidence, advice, also, "diagnosis changed");
        } else {
            info!(pool, state = condition.label(), evidence, advice, "diagnosis changed");
        }
    }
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
    let clients = named.take(CLIENTS_NAMED).collect::<Vec<_>>().join("; ");
    warn!(pool, count, clients, "a pause is waiting for clients; KILL_CLIENT ends one");
}
