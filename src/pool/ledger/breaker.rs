//! What failed connects lead to: retries that back off, waiters that fail fast, and a lower cap.

use std::time::{Duration, Instant};

use crate::clock::{Backoff, earlier};

const RETRY: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(1));
/// Waiters sit out a shorter outage, so that a quick restart goes unnoticed.
const OUTAGE_PATIENCE: Duration = Duration::from_secs(3);
/// Once tripped: how long a waiter may wait for a probe, and how often waiters may bring one forward.
pub const PROBE_PATIENCE: Duration = Duration::from_millis(250);
/// How long a server that has said "too many connections" is not asked for more.
const CEILING_KEPT: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub struct Breaker {
    retry: Backoff,
    /// When the first of a run of failed connects began, and when the last ended.
    failing: Option<(Instant, Instant)>,
    is_tripped: bool,
    ceiling: Option<(usize, Instant)>,
}

impl Default for Breaker {
    fn default() -> Self {
        Self { retry: RETRY, failing: None, is_tripped: false, ceiling: None }
    }
}

impl Breaker {
    pub fn handle_success(&mut self) {
        *self = Self { ceiling: self.ceiling, ..Self::default() };
    }

    /// `open` connections are left.
    pub fn handle_failure(&mut self, began: Instant, open: usize, now: Instant, rng: &mut fastrand::Rng) {
        self.retry.fail(began, rng);
        let unbroken = self.failing.filter(|(_, last)| began < *last + OUTAGE_PATIENCE);
        let since = unbroken.map_or(began, |(since, _)| since);
        self.failing = Some((since, now));
        self.is_tripped = open == 0 && since + OUTAGE_PATIENCE <= now;
    }

    pub fn handle_server_full(&mut self, open: usize, now: Instant) {
        self.ceiling = (open > 0).then_some((open, now + CEILING_KEPT));
    }

    pub fn handle_tick(&mut self, now: Instant) {
        self.ceiling.take_if(|(_, until)| *until <= now);
    }

    /// Whether a probe is worth waiting for. If so, the next is due at once.
    pub fn hasten_probe(&mut self, now: Instant) -> bool {
        let is_due = self.failing.is_none_or(|(_, last)| last + PROBE_PATIENCE <= now);
        if is_due {
            self.retry.hasten();
        }
        is_due
    }

    pub fn is_failing(&self) -> bool {
        self.failing.is_some()
    }

    pub fn is_tripped(&self) -> bool {
        self.is_tripped
    }

    /// How many connections the server had room for.
    pub fn ceiling(&self) -> Option<usize> {
        self.ceiling.map(|(size, _)| size)
    }

    pub fn allows_connect(&self, now: Instant) -> bool {
        self.retry.allows(now)
    }

    pub fn next_wake(&self, now: Instant) -> Option<Instant> {
        earlier(self.retry.retry_at().filter(|at| *at > now), self.ceiling.map(|(_, until)| until))
    }
}
