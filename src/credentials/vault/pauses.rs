//! How long requests hold off when Vault limits its rate or is down. Pure: no I/O and no clock.

use std::time::{Duration, Instant};

use crate::{clock::Backoff, credentials::lifetime::VAULT_RETRY};

/// One wrong header must not cost every lease its renewal.
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(60);
/// Each caller backs off by itself, so this only has to keep a thousand of them from adding up.
const WHILE_DOWN: Duration = Duration::from_millis(250);

/// Requests that queue and pause together. Vault's quotas go by path, so a 429 for one lane says little of another.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Lane {
    Renewal,
    Login,
    Revocation,
    /// Reads of a pool's credentials.
    Read,
    /// Lease lookups and users' passwords.
    Background,
}

impl Lane {
    pub const ALL: [Self; 5] = [Self::Renewal, Self::Login, Self::Revocation, Self::Read, Self::Background];
}

/// What came of a request.
#[derive(Debug, Clone, Copy)]
pub struct Outcome {
    /// Whoever gave it. `None` if no answer came.
    pub status: Option<u16>,
    pub is_foreign: bool,
    pub retry_after: Option<Duration>,
    pub sent_at: Instant,
}

#[derive(Debug)]
struct Pause {
    until: Option<Instant>,
    backoff: Backoff,
    /// When the back-off last grew. Requests that were already in flight then tell nothing new.
    grew_at: Option<Instant>,
}

#[derive(Debug)]
pub struct Pauses {
    lanes: [Pause; Lane::ALL.len()],
    rng: fastrand::Rng,
}

impl Pauses {
    pub fn new(rng: fastrand::Rng) -> Self {
        Self { lanes: Lane::ALL.map(|_| Pause { until: None, backoff: VAULT_RETRY, grew_at: None }), rng }
    }

    pub fn handle_outcome(&mut self, lane: Lane, outcome: Outcome, now: Instant) {
        let pause = &mut self.lanes[lane as usize];
        let is_news = pause.grew_at.is_none_or(|at| at < outcome.sent_at);
        let is_down = match outcome.status {
            None | Some(502..=504) => true,
            // One pool's broken role gives 500 too, and must not slow the other pools.
            Some(500..) if lane == Lane::Background => true,
            Some(_) => outcome.is_foreign,
        };
        let own_choice = if outcome.status == Some(429) {
            if is_news {
                pause.backoff.fail(now, &mut self.rng);
                pause.grew_at = Some(now);
            }
            pause.backoff.retry_at()
        } else if is_down {
            Some(outcome.sent_at + WHILE_DOWN)
        } else {
            if is_news {
                pause.backoff.reset();
            }
            return;
        };
        // The jitter keeps a fleet from coming back in step.
        let jitter = 1.0 + self.rng.f64() / 10.0;
        let asked = outcome.retry_after.map(|wait| now + wait.min(LONGEST_RETRY_AFTER).mul_f64(jitter));
        pause.until = pause.until.max(own_choice).max(asked);
    }

    /// `None` if the lane may send now. Background requests also leave the quota to renewals that were refused.
    pub fn paused_until(&self, lane: Lane, now: Instant) -> Option<Instant> {
        let of_renewals = self.lanes[Lane::Renewal as usize].until.filter(|_| lane == Lane::Background);
        self.lanes[lane as usize].until.max(of_renewals).filter(|until| now < *until)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn answered(status: u16, sent_at: Instant) -> Outcome {
        Outcome { status: Some(status), is_foreign: false, retry_after: None, sent_at }
    }

    #[test]
    fn a_pause_lasts_as_long_as_was_asked_within_a_bound_and_spares_other_lanes() {
        for seed in 0..200 {
            let (mut rng, mut now) = (fastrand::Rng::with_seed(seed), Instant::now());
            let mut pauses = Pauses::new(rng.fork());
            for _ in 0..200 {
                now += Duration::from_millis(rng.u64(..20_000));
                let lane = rng.choice(Lane::ALL).unwrap();
                let status = rng.choice([200, 403, 429, 429, 500, 503]).unwrap();
                let retry_after =
                    rng.choice([None, Some(Duration::ZERO), Some(7 * SECOND), Some(Duration::MAX)]).unwrap();
                let before = Lane::ALL.map(|each| pauses.paused_until(each, now));
                pauses.handle_outcome(lane, Outcome { retry_after, ..answered(status, now) }, now);

                let until = pauses.paused_until(lane, now);
                assert!(until >= before[lane as usize] && until <= Some(now + 66 * SECOND), "seed {seed}");
                if matches!(status, 429 | 503) {
                    assert!(until >= Some(now + retry_after.unwrap_or_default().min(60 * SECOND)), "seed {seed}");
                }
                let yields = |other| (lane, other) == (Lane::Renewal, Lane::Background);
                for other in Lane::ALL.into_iter().filter(|other| *other != lane && !yields(*other)) {
                    assert_eq!(pauses.paused_until(other, now), before[other as usize], "seed {seed}");
                }
            }
        }
    }

    #[test]
    fn the_pause_grows_once_for_each_burst_and_starts_over_after_a_success() {
        for seed in 0..50 {
            let (mut pauses, mut now) = (Pauses::new(fastrand::Rng::with_seed(seed)), Instant::now());
            for _ in 0..2 {
                for longest in [200, 400, 800, 1600, 2000, 2000].map(Duration::from_millis) {
                    let sent_at = now;
                    now += Duration::from_millis(5);
                    for status in [429, 200, 429, 429] {
                        pauses.handle_outcome(Lane::Read, answered(status, sent_at), now);
                    }
                    let until = pauses.paused_until(Lane::Read, now).unwrap();
                    assert!((longest / 2..=longest).contains(&(until - now)), "seed {seed}");
                    now = until;
                }
                pauses.handle_outcome(Lane::Read, answered(200, now), now);
            }
        }
    }
}
