//! The one timer behind every pool's diagnosis, leaks and client timeouts.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::state::App;
use crate::{clock, pool::SAMPLE_INTERVAL};

/// Deadlines that fall closer together than this share one look at the clients.
const MIN_SLEEP: Duration = Duration::from_millis(50);
/// While all pools are at rest, this many samples are skipped, so that an idle process wakes only once a second.
const SKIPPED_AT_REST: u32 = 3;

pub async fn sample_pools(app: Arc<App>) {
    let (mut sample_at, mut skipped) = (Instant::now() + SAMPLE_INTERVAL, 0);
    loop {
        let now = Instant::now();
        if sample_at <= now {
            app.apportion_descriptors();
            let directory = app.frontend.directory();
            app.frontend.dismiss_expired();
            directory.stop_unused_pools(now);
            let busy = directory.all_routes().iter().filter(|route| !route.pool.sample(skipped)).count();
            skipped = if busy == 0 { SKIPPED_AT_REST } else { 0 };
            sample_at = (sample_at + SAMPLE_INTERVAL).max(now + SAMPLE_INTERVAL / 2) + SAMPLE_INTERVAL * skipped;
        }
        let soonest = app.frontend.signal_overdue(now);
        clock::sleep_until(clock::earlier(Some(sample_at), soonest.map(|left| now + left.max(MIN_SLEEP)))).await;
    }
}
