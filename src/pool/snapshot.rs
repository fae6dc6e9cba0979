//! A copy of what an operator may want to know about a pool. It is copied so that borrowers do not wait for the reader.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    Borrower, Cap, ConnectionInfo, Diagnosis, Limits, Phase, PoolState, PooledConnection, history::Totals,
    metrics::Counts, monitor::Monitor,
};
use crate::budget::BudgetStatus;

pub struct Snapshot {
    pub taken_at: Instant,
    pub limits: Limits,
    pub budget: Option<BudgetStatus>,
    pub max_db_connections: Option<usize>,
    pub is_paused: bool,
    pub is_disabled: bool,
    pub waiting: usize,
    pub longest_wait: Duration,
    pub connections: Vec<ConnectionSnapshot>,
    pub totals: Totals,
    /// The totals at either end of the last whole minute, or of the time so far.
    pub period: [(Instant, Totals); 2],
    pub diagnosis: Diagnosis,
    /// When each of its findings began to hold, in the same order.
    pub found_at: Vec<Instant>,
    pub usual_query_time: Option<Duration>,
    /// `max_size`, and any connection that the pool may have beyond it.
    pub size: usize,
    pub(super) by_phase: [usize; 5],
    pub(super) counts: Counts,
}

/// A connection that is open.
pub struct ConnectionSnapshot {
    pub id: u64,
    pub info: Arc<ConnectionInfo>,
    pub lease_id: Option<Arc<str>>,
    pub phase: Phase,
    pub opened_at: Instant,
    /// When it was last lent, or else last returned.
    pub used_at: Instant,
    pub must_close: bool,
    pub pin: Option<&'static str>,
    /// What keeps its borrower on a lease that is draining, and when that lease ends.
    pub lease_warning: Option<(&'static str, Instant)>,
    pub borrower: Option<Arc<Borrower>>,
}

impl Snapshot {
    pub(super) fn new<K: PooledConnection>(monitor: &Monitor, state: &mut PoolState<K>) -> Self {
        let now = Instant::now();
        let (totals, ledger) = (Totals::collect(state, now), &state.ledger);
        let connections = state.backends.iter().map(|(slot, entry)| (&ledger.slots()[slot], entry));
        let connections = connections.filter(|(slot, _)| slot.is_open()).map(|(slot, entry)| ConnectionSnapshot {
            id: entry.id,
            info: entry.info.clone(),
            lease_id: entry.credential.lease_id.clone(),
            phase: slot.phase,
            opened_at: slot.opened_at,
            used_at: slot.used_at,
            must_close: slot.must_close(now).is_some(),
            pin: slot.pin,
            lease_warning: entry.lease_warning.zip(slot.validity.drains_until),
            borrower: entry.borrower().cloned(),
        });
        let [start, end] = monitor.history.period;
        Self {
            taken_at: now,
            limits: ledger.limits().clone(),
            budget: state.budget.status.clone(),
            max_db_connections: state
                .caps
                .caps
                .iter()
                .find(|cap| cap.key == Cap::OF_DATABASE)
                .map(|cap| cap.connections),
            is_paused: ledger.is_paused(),
            is_disabled: state.is_disabled,
            waiting: ledger.waiting(),
            longest_wait: ledger.longest_wait(now),
            connections: connections.collect(),
            totals,
            period: [start, if start.0 == end.0 { (now, totals) } else { end }],
            diagnosis: monitor.diagnoser.diagnose(),
            found_at: monitor.conditions.iter().map(|(_, since)| *since).collect(),
            usual_query_time: monitor.diagnoser.usual(),
            size: ledger.max_size(),
            by_phase: Phase::ALL.map(|phase| ledger.count(phase)),
            counts: state.counts.clone(),
        }
    }

    pub fn count(&self, phase: Phase) -> usize {
        self.by_phase[phase as usize]
    }

    /// Returns each connection that a suspected leak holds, with the client and its last statement.
    pub fn leaks(&self) -> impl Iterator<Item = (&ConnectionSnapshot, &Borrower, Box<str>)> {
        self.connections.iter().filter_map(|connection| {
            let borrower = connection.borrower.as_deref()?;
            Some((connection, borrower, borrower.leak.lock().clone()?))
        })
    }
}
