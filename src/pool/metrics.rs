//! What a pool reports to Prometheus.

use std::time::{Duration, Instant};

use super::{CloseReason, Connector, Denial, Pool, ledger::Phase};
use crate::telemetry::{Histogram, Scrape, Tally};

const STATES: [(&str, Phase); 5] = [
    ("connecting", Phase::Connecting),
    ("idle", Phase::Idle),
    ("checking", Phase::Tending),
    ("in_use", Phase::Lent),
    ("closing", Phase::Closing),
];

#[derive(Clone)]
pub struct Counts {
    pub waits: Histogram,
    pub holds: Histogram,
    pub closed: Tally,
    pub connect_failures: u64,
    timeouts: u64,
    rejections: Tally,
}

impl Default for Counts {
    fn default() -> Self {
        Self {
            waits: Histogram::of_latencies(),
            holds: Histogram::of_latencies(),
            closed: Tally::of(CloseReason::LABELS),
            connect_failures: 0,
            timeouts: 0,
            rejections: Tally::of(&["queue_full", "unreachable", "shutdown"]),
        }
    }
}

impl Counts {
    pub fn count_denial(&mut self, denial: Denial, waited: Duration) {
        match denial {
            Denial::TimedOut => {
                self.timeouts += 1;
                self.waits.observe(waited);
            }
            Denial::QueueFull => self.rejections.count("queue_full"),
            Denial::Unreachable => self.rejections.count("unreachable"),
            Denial::Stopping => self.rejections.count("shutdown"),
        }
    }
}

impl<C: Connector> Pool<C> {
    /// `pin_reasons` are reported even while no connection is pinned for them.
    pub fn report(&self, scrape: &mut Scrape, pin_reasons: impl Iterator<Item = &'static str>) {
        let now = Instant::now();
        let mut ages = Histogram::of_ages();
        // Copied out, so that borrowers do not wait while the text is built.
        let (counts, census, pins, max_size, waiting) = {
            let state = self.state.lock();
            let ledger = &state.ledger;
            let open = ledger.slots().values().filter(|slot| slot.is_open());
            open.for_each(|slot| ages.observe(now.saturating_duration_since(slot.opened_at)));
            let pins: Vec<_> = ledger.slots().values().filter_map(|slot| slot.pin).collect();
            let census = STATES.map(|(_, phase)| ledger.count(phase));
            (state.counts.clone(), census, pins, ledger.limits().max_size, ledger.waiting())
        };
        let pool = ("pool", self.name());
        for ((state, phase), count) in STATES.into_iter().zip(census) {
            scrape.gauge("pool_connections", "Backend connections.", &[pool, ("state", state)], count as f64);
            if phase == Phase::Lent {
                let share = count as f64 / max_size as f64;
                scrape.gauge("pool_utilization_ratio", "Connections in use, over max_size.", &[pool], share);
            }
        }
        for reason in pin_reasons {
            let count = pins.iter().filter(|pin| **pin == reason).count() as f64;
            scrape.gauge(
                "pinned_connections",
                "Backends held for a client's state.",
                &[pool, ("reason", reason)],
                count,
            );
        }
        let pool = [pool];
        scrape.gauge("pool_max_connections", "The pool's max_size.", &pool, max_size as f64);
        scrape.gauge("pool_waiting_clients", "Clients queued for a backend.", &pool, waiting as f64);
        scrape.histogram(
            "acquire_wait_seconds",
            "Time until a backend was lent or the wait timed out.",
            &pool,
            &counts.waits,
        );
        scrape.counter("acquire_timeouts_total", "Waits that reached acquire_timeout.", &pool, counts.timeouts);
        scrape.tally(
            "acquire_rejections_total",
            "Borrows refused other than by timeout.",
            &pool,
            "reason",
            &counts.rejections,
        );
        scrape.histogram("connection_age_seconds", "Age of the backends that are open now.", &pool, &ages);
        scrape.histogram("connection_hold_seconds", "Time for which a backend was lent.", &pool, &counts.holds);
        scrape.tally("connections_closed_total", "Backends closed.", &pool, "reason", &counts.closed);
        scrape.counter(
            "connect_failures_total",
            "Attempts to open a backend that failed.",
            &pool,
            counts.connect_failures,
        );
        self.broker.report(scrape);
    }
}
