//! The one timer behind every pool's diagnosis, leaks and client timeouts.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::parts::Parts;
use crate::{clock, pool::SAMPLE_INTERVAL};

/// Deadlines that fall closer together than this share one look at the clients.
const SHORTEST_NAP: Duration = Duration::from_millis(50);
/// So that an idle process looks once a second.
const SKIPPED_AT_REST: u32 = 3;

pub async fn watch_pools(parts: Arc<Parts>) {
    let (mut sample_at, mut skipped) = (Instant::now() + SAMPLE_INTERVAL, 0);
    loop {
        let (now, routes) = (Instant::now(), parts.door.directory().routes.clone());
        if sample_at <= now {
            parts.share_out_descriptors();
            let restless = routes.iter().filter(|route| !route.pool.sample(skipped)).count();
            skipped = if restless == 0 { SKIPPED_AT_REST } else { 0 };
            sample_at = (sample_at + SAMPLE_INTERVAL).max(now + SAMPLE_INTERVAL / 2) + SAMPLE_INTERVAL * skipped;
        }
        let soonest = routes.into_iter().filter_map(|route| route.pool.ring_overdue(now)).min();
        clock::sleep_until(clock::earlier(Some(sample_at), soonest.map(|left| now + left.max(SHORTEST_NAP)))).await;
    }
}
