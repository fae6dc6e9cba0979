//! Decides how often positions are read. It does no I/O.

use std::time::{Duration, Instant};

/// While a client may be kept from a replica for want of a newer position, the monitor pauses only this long.
pub const BRISK: Duration = Duration::from_millis(20);
const STEADY: Duration = Duration::from_millis(100);
const IDLE: Duration = Duration::from_secs(1);
/// A pool counts as idle when no read could have used a replica for this long.
const IDLE_AFTER: Duration = Duration::from_secs(30);
/// A replica that has not caught up with a client within this time is not worth the haste.
const BRISK_FOR: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Pace {
    /// When a client last logged in, or last had a read that a replica could serve.
    wanted_at: Option<Instant>,
    /// When a client last saw what the replicas may lack.
    outrun_at: Option<Instant>,
    /// How long the monitor has been told to pause. `None` is until it is woken.
    pause: Option<Duration>,
    wants_wake: bool,
}

impl Pace {
    pub fn handle_demand(&mut self, now: Instant) {
        self.wanted_at = Some(now);
        self.shorten_to(STEADY);
    }

    pub fn handle_outrun(&mut self, now: Instant) {
        if self.is_in_demand(now) {
            self.outrun_at = Some(now);
            self.shorten_to(BRISK);
        }
    }

    fn shorten_to(&mut self, pause: Duration) {
        if self.pause.is_none_or(|planned| planned > pause) {
            (self.pause, self.wants_wake) = (Some(pause), true);
        }
    }

    /// Whether the monitor must cut its pause short.
    pub fn wants_wake(&mut self) -> bool {
        std::mem::take(&mut self.wants_wake)
    }

    pub fn is_in_demand(&self, now: Instant) -> bool {
        self.wanted_at.is_some_and(|at| now < at + IDLE_AFTER)
    }

    /// Returns the pause before the next round, or `None` if a pool that `may_rest` needs none. `slowest` is the
    /// moment up to which all replicas in service have caught up.
    pub fn plan(
        &mut self,
        slowest: Option<Instant>,
        max_lag: Duration,
        may_rest: bool,
        now: Instant,
    ) -> Option<Duration> {
        let is_behind = self.outrun_at.is_some_and(|at| now < at + BRISK_FOR && slowest <= Some(at));
        let usual = if self.is_in_demand(now) { Some(STEADY) } else { Some(IDLE).filter(|_| !may_rest) };
        self.pause = if is_behind { Some(BRISK) } else { usual.map(|usual| usual.min(max_lag / 4)) };
        self.pause
    }
}
