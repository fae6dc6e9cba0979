//! Counts the session-mode clients of one pool that have moved to another backend.

use std::sync::atomic::{AtomicU64, Ordering};

use tracing::info;

use crate::telemetry::Scrape;

#[derive(Default)]
pub struct SessionMoves(AtomicU64);

impl SessionMoves {
    pub fn count(&self, pool: &str, why: &str) {
        info!(pool, why, "moving a session to another backend");
        self.0.fetch_add(1, Ordering::Relaxed);
    }

    pub fn report(&self, scrape: &mut Scrape, pool: &str) {
        let (help, moved) = ("Session-mode clients moved to another backend.", self.0.load(Ordering::Relaxed));
        scrape.counter("sessions_moved_total", help, &[("pool", pool)], moved);
    }
}
