//! Moves idle backends out of the way of a statement that needs a database to itself, such as DROP DATABASE.
//!
//! The server waits a few seconds for other sessions to leave, so the statement is not held back. Backends close only
//! while its request runs, so one that fails at once for want of a privilege closes nothing. One that a client puts
//! behind a slow statement costs only reconnects, since a pool that anyone uses or waits for is left alone.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{Frontend, Route};
use crate::pool::Borrower;

const POLL_INTERVAL: Duration = Duration::from_millis(25);
/// A pool stays empty for this long after each look, which is well beyond the next.
const VACANCY: Duration = Duration::from_millis(500);
/// This is twice as long as the server waits.
const LONGEST: Duration = Duration::from_secs(10);

/// Keeps the pools of `databases` empty for as long as the request of `client` runs, unless they have other clients.
pub async fn vacate_while_running(frontend: Arc<Frontend>, client: Arc<Borrower>, databases: Vec<String>) {
    let is_named = |route: &Arc<Route>| databases.contains(route.pool.database().as_ref().unwrap_or(&route.database));
    let routes: Vec<_> = frontend.directory().all_routes().into_iter().filter(is_named).collect();
    let has_others =
        |route: &Arc<Route>| frontend.clients.of_route(route.of_clients()).iter().any(|other| other.id != client.id);
    // An empty pool may have been failing for want of the database that this statement makes.
    routes.iter().filter(|route| route.pool.is_empty()).for_each(|route| route.pool.vacate(Instant::now()));
    let began = Instant::now();
    while !routes.is_empty() && began.elapsed() < LONGEST {
        tokio::time::sleep(POLL_INTERVAL).await;
        let now = Instant::now();
        if client.activity(now).request.is_none_or(|age| age + POLL_INTERVAL < now - began) {
            return;
        }
        routes.iter().filter(|route| !has_others(route)).for_each(|route| route.pool.vacate(now + VACANCY));
    }
}
