//! Looks over a pool's state, and makes the [`Sample`] for its diagnosis.

use std::{
    cmp::Reverse,
    time::{Duration, Instant},
};

use super::{
    Borrower, Phase, PoolState, PooledConnection,
    backends::Entry,
    diagnosis::{Holders, IDLE_HOLD, LockWait, NamedClient, Outage, OutageCause, Sample},
};

pub const CLIENTS_NAMED: usize = 3;
/// A request for credentials times out sooner than this, so a connect that is this old is waiting for the server.
const SILENT_CONNECT: Duration = Duration::from_secs(3);
/// A pool that wants a connection tries again sooner than this, so an older failure is no longer news.
const FAILURE_MEMORY: Duration = Duration::from_secs(5);
/// An unused pool does not try again. Its last failure stands for this long, so that rare clients still get it reported.
const FAILURE_MEMORY_WHEN_UNUSED: Duration = Duration::from_secs(300);

/// The caller adds what has happened since the last sample. A query that takes longer than `slow` counts as slow.
pub fn survey<K: PooledConnection>(state: &PoolState<K>, slow: Duration, now: Instant) -> Sample {
    let mut sample = Sample::of_ledger(&state.ledger, now);
    if is_at_server_limit(state) {
        (sample.max_size, sample.queued) = (state.ledger.open_count(), state.ledger.waiting());
        sample.server_limit = state.connects.failure.as_ref().map(|refusal| refusal.error.clone());
    }
    let cap = state.caps.reached.as_ref().filter(|_| state.ledger.waiting() > 0);
    if cap.is_some() {
        (sample.max_size, sample.needs_connection) = (state.ledger.slots().len(), false);
    }
    Sample {
        budget: state.limiting_budget().map(ToString::to_string),
        cap: cap.cloned(),
        has_no_share: state.limiting_budget().is_some_and(|budget| budget.view.is_standing_back)
            || cap.is_some() && sample.max_size == 0 && sample.longest_wait >= IDLE_HOLD,
        is_disabled: state.is_disabled,
        holders: holders(state, slow, now),
        outage: outage(state, &sample, now),
        credentials: state.credentials.broker.trouble(now),
        ..sample
    }
}

/// Lists the connections that clients hold. Those that leasepool has lent to itself are left out.
fn held<K: PooledConnection>(state: &PoolState<K>) -> impl Iterator<Item = (&Entry<K>, &Borrower)> {
    let lent = state.backends.values().filter_map(|entry| Some((entry, &**entry.borrower()?)));
    lent.filter(|(_, borrower)| !borrower.is_leasepool())
}

fn named<K>((entry, client): (&Entry<K>, &Borrower)) -> NamedClient {
    NamedClient { id: client.id, backend_pid: entry.info.pid, description: client.to_string() }
}

fn holders<K: PooledConnection>(state: &PoolState<K>, slow: Duration, now: Instant) -> Holders {
    let (mut holders, mut suspects) = (Holders { lock_wait: lock_wait(state, now), ..Holders::default() }, Vec::new());
    for (entry, client) in held(state) {
        let (activity, is_leak) = (client.activity(now), client.leak.lock().is_some());
        holders.warned += usize::from(entry.lease_warning.is_some());
        if holders.add(&activity, is_leak, slow) {
            suspects.push((is_leak, activity.lasted, (entry, client)));
        }
    }
    suspects.retain(|(is_leak, ..)| *is_leak || holders.leaks == 0);
    suspects.sort_by_key(|(_, lasted, _)| Reverse(*lasted));
    holders.suspects = suspects.into_iter().take(CLIENTS_NAMED).map(|(.., suspect)| named(suspect)).collect();
    holders
}

/// Counts the requests that were waiting for a lock when the server was last asked, and have not ended since.
fn lock_wait<K: PooledConnection>(state: &PoolState<K>, now: Instant) -> Option<LockWait> {
    let report = state.locks.as_ref().filter(|report| !report.waits.waiting.is_empty())?;
    let at_server = || held(state).filter(|(entry, _)| entry.info.server == report.server);
    let reported = at_server().filter(|(entry, _)| report.waits.waiting.binary_search(&entry.info.pid).is_ok());
    let waits = reported.filter_map(|(_, client)| client.activity(now).server_wait());
    let waits: Vec<_> = waits.filter(|wait| *wait > now.saturating_duration_since(report.asked_at)).collect();
    let blocker_pid = report.waits.blocker;
    Some(LockWait {
        clients: waits.len(),
        longest: waits.into_iter().max()?,
        blocker_pid,
        blocker: at_server().find(|(entry, _)| Some(entry.info.pid) == blocker_pid).map(named),
    })
}

/// A server with no room for more is no outage while it has given some connections. The pool is just that small.
fn is_at_server_limit<K>(state: &PoolState<K>) -> bool {
    state.ledger.is_server_full() && state.ledger.open_count() > 0
}

/// Returns why the pool cannot open a connection, if that is so as far as it knows.
fn outage<K>(state: &PoolState<K>, sample: &Sample, now: Instant) -> Option<Outage> {
    let (ledger, connects) = (&state.ledger, &state.connects);
    if is_at_server_limit(state) {
        return None;
    }
    let memory = if sample.is_unused { FAILURE_MEMORY_WHEN_UNUSED } else { FAILURE_MEMORY };
    let recent = connects.last_failure.as_ref().filter(|(_, at)| now < *at + memory).map(|(outage, _)| outage);
    let mut connecting = ledger.slots().values().filter(|slot| slot.phase == Phase::Connecting);
    let is_silent = connecting.any(|slot| slot.opened_at + SILENT_CONNECT <= now);
    let silence = || Outage { cause: OutageCause::Server, error: "it has not answered".to_owned() };
    connects
        .failure
        .as_ref()
        .filter(|_| sample.needs_connection)
        .or(recent)
        .cloned()
        .or_else(|| is_silent.then(silence))
}
