//! Asks the server why clients have been waiting on it for long. Any answer also shows that it is not frozen.

use std::{
    cmp::Reverse,
    time::{Duration, Instant},
};

use super::{Connector, LockWaits, Pool, PoolState, PooledConnection, diagnosis::LONG_WAIT};
use crate::net::Endpoint;

/// Reading the server's locks holds up its lock manager for a moment, so the same queries are asked about this seldom.
const LOCK_QUESTION_INTERVAL: Duration = Duration::from_secs(8);

/// What one server last said about locks.
pub struct LockReport {
    pub server: Endpoint,
    /// The report is about the requests that had begun by then.
    pub asked_at: Instant,
    /// Its `waiting` is sorted.
    pub waits: LockWaits,
}

pub async fn run<C: Connector>(pool: &Pool<C>, connection: &mut C::Connection) -> Result<(), String> {
    let (server, asked_at) = (connection.info().server, Instant::now());
    let pids = to_ask_about(&pool.state.lock(), &server, asked_at);
    let mut waits = pool.connector.lock_waits(connection, &pids).await?;
    waits.waiting.sort_unstable();
    if !pids.is_empty() {
        pool.state.lock().locks = Some(LockReport { server, asked_at, waits });
    }
    Ok(())
}

/// Returns the sessions with a long wait, longest first, or none if the last report still covers them all.
fn to_ask_about<K: PooledConnection>(state: &PoolState<K>, server: &Endpoint, now: Instant) -> Vec<i32> {
    let at_server = state.backends.values().filter(|entry| entry.info.server == *server);
    let waits = at_server.filter_map(|entry| Some((entry.borrower()?.activity(now).server_wait()?, entry.info.pid)));
    let mut long: Vec<_> = waits.filter(|(wait, _)| *wait >= LONG_WAIT).collect();
    long.sort_unstable_by_key(|(wait, _)| Reverse(*wait));
    let age = state.locks.as_ref().filter(|last| last.server == *server).map(|last| now - last.asked_at);
    let is_covered = |age| age < LOCK_QUESTION_INTERVAL && long.iter().all(|(wait, _)| *wait >= age + LONG_WAIT);
    if age.is_some_and(is_covered) { Vec::new() } else { long.into_iter().map(|(_, pid)| pid).collect() }
}
