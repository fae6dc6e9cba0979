//! The one timer behind every pool's diagnosis, leaks and client timeouts.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use crate::{clock, pool::SAMPLE_INTERVAL, postgres::Door};

/// Deadlines that fall closer together than this share one look at the clients.
const SHORTEST_NAP: Duration = Duration::from_millis(50);

pub async fn watch_pools(door: Arc<Door>) {
    let mut sample_at = Instant::now() + SAMPLE_INTERVAL;
    loop {
        let (now, routes) = (Instant::now(), door.directory().routes.clone());
        if sample_at <= now {
            routes.iter().for_each(|route| route.pool.sample());
            sample_at = (sample_at + SAMPLE_INTERVAL).max(now + SAMPLE_INTERVAL / 2);
        }
        let soonest = routes.into_iter().filter_map(|route| route.pool.ring_overdue(now)).min();
        clock::sleep_until(clock::earlier(Some(sample_at), soonest.map(|left| now + left.max(SHORTEST_NAP)))).await;
    }
}
