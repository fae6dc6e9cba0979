//! The task that keeps a pool's one timer, and notices idle connections that break and credentials that change.

use std::{future::poll_fn, pin::pin, sync::Arc, task::Poll, time::Instant};

use tokio_util::task::AbortOnDropHandle;

use super::{CloseReason, Connector, Phase, Pool, PoolState, PooledConnection, backends::Entry, failover};
use crate::clock::Timers;

/// Runs the pool until it has stopped and its last connection has closed. Spawn it on the relay runtime.
pub async fn run<C: Connector>(pool: Arc<Pool<C>>, timers: Timers) {
    let (mut rebalancer, mut failover_watch) = (None, None);
    let waker = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
    pool.state.lock().housekeeper = waker;
    while let Some(next_tick) = pool.update(tick) {
        // A reload may have turned the audit trail on while clients held backends.
        if pool.audit.is_on() {
            let (state, now) = (pool.state.lock(), Instant::now());
            state.backends.keys().for_each(|slot| pool.audit_loan(&state, slot, now));
        }
        if pool.state.lock().backends.values().any(|entry| entry.info.may_rebalance) {
            let start = || AbortOnDropHandle::new(pool.supervisor.spawn(failover::rebalance(pool.clone())));
            rebalancer.get_or_insert_with(start);
        }
        if pool.state.lock().backends.values().any(|entry| entry.info.may_be_superseded) {
            let start = || AbortOnDropHandle::new(pool.supervisor.spawn(failover::watch(pool.clone())));
            failover_watch.get_or_insert_with(start);
        }
        // Any wake-up leads to a tick, since the ledger and idle sockets wake this task directly.
        let (mut timer, mut news) = (pin!(timers.sleep_until(next_tick)), pin!(pool.credentials_changed.notified()));
        let mut is_woken = false;
        poll_fn(|cx| {
            let is_due = is_woken || timer.as_mut().poll(cx).is_ready() || news.as_mut().poll(cx).is_ready();
            is_woken = true;
            if is_due { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
    }
    pool.finished.cancel();
}

/// Returns when to tick next, or `None` once the pool has stopped.
fn tick<K: PooledConnection>(state: &mut PoolState<K>, now: Instant) -> Option<Option<Instant>> {
    for slot in state.ledger.idle().to_vec() {
        match state.backends.get(slot).and_then(Entry::connection) {
            // Discarding an earlier one may have made the ledger lend or check this one.
            _ if state.ledger.slots()[slot].phase != Phase::Idle => {}
            Some(connection) if !connection.is_broken() => connection.watch(&state.housekeeper),
            _ => state.ledger.handle_discard(slot, CloseReason::Broken, now),
        }
    }
    for (slot, entry) in &state.backends {
        state.ledger.handle_validity(slot, entry.validity(), now);
    }
    let next_tick = state.ledger.handle_tick(state.credentials.broker.trial_logins_wanted(), now);
    state.caps.notify(state.ledger.needs_room());
    // Once the ledger has stopped trying to connect, no success would ever clear the failure.
    state.connects.failure.take_if(|_| !state.ledger.is_failing());
    (!state.ledger.is_finished()).then_some(next_tick)
}
