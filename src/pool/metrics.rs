//! What a pool reports to Prometheus.

use std::{sync::Arc, time::Duration};

use super::{BorrowErrorKind, Borrower, ClientState, CloseReason, Condition, Ending, Overdue, Phase, Snapshot, Usage};
use crate::telemetry::{Histogram, LabeledCounter, Scrape};

#[derive(Clone)]
pub struct Counts {
    pub waits: Histogram,
    pub holds: Histogram,
    pub closed: LabeledCounter,
    pub connect_failures: u64,
    /// The checks and the logins that the server has answered well.
    pub checks_passed: u64,
    pub timeouts: u64,
    pub rejections: LabeledCounter,
    pub refused_when_full: u64,
    pub client_timeouts: LabeledCounter,
    pub clients_ended: LabeledCounter,
    pub usage: Usage,
}

impl Default for Counts {
    fn default() -> Self {
        Self {
            waits: Histogram::of_latencies(),
            holds: Histogram::of_latencies(),
            closed: LabeledCounter::of(&CloseReason::labels()),
            connect_failures: 0,
            checks_passed: 0,
            timeouts: 0,
            rejections: LabeledCounter::of(&["queue_full", "unreachable", "shutdown"]),
            refused_when_full: 0,
            client_timeouts: LabeledCounter::of(Overdue::TIMEOUTS),
            clients_ended: LabeledCounter::of(Ending::LABELS),
            usage: Usage::default(),
        }
    }
}

impl Counts {
    pub fn count_borrow_error(&mut self, kind: BorrowErrorKind, waited: Duration) {
        self.refused_when_full += u64::from(matches!(kind, BorrowErrorKind::TimedOut | BorrowErrorKind::QueueFull));
        match kind {
            BorrowErrorKind::TimedOut => {
                self.timeouts += 1;
                self.waits.observe(waited);
            }
            BorrowErrorKind::QueueFull => self.rejections.count("queue_full"),
            BorrowErrorKind::Unreachable | BorrowErrorKind::NoDatabase | BorrowErrorKind::LoginRefused => {
                self.rejections.count("unreachable")
            }
            BorrowErrorKind::Stopping => self.rejections.count("shutdown"),
        }
    }
}

impl Snapshot {
    /// `pin_reasons` are reported even while no connection is pinned for them.
    pub fn report(&self, scrape: &mut Scrape, name: &str, clients: &[Arc<Borrower>], pin_reasons: &[&str]) {
        let pool = ("pool", name);
        for &reason in pin_reasons {
            let count = self.connections.iter().filter(|connection| connection.pin == Some(reason)).count() as f64;
            let help = "Backends held for a client's state.";
            scrape.gauge("pinned_connections", help, &[pool, ("reason", reason)], count);
        }
        let mut by_state = [("idle", 0), ("waiting", 0), ("active", 0)];
        for client in clients {
            match client.activity(self.taken_at).state {
                ClientState::Idle | ClientState::Begun => by_state[0].1 += 1,
                ClientState::Waiting => by_state[1].1 += 1,
                ClientState::Running | ClientState::Holding => by_state[2].1 += 1,
            }
        }
        for (state, count) in by_state {
            scrape.gauge("pool_clients", "Clients that are logged in.", &[pool, ("state", state)], count.into());
        }
        self.report_state(scrape, pool);
        self.budget.iter().for_each(|budget| budget.report(scrape, pool));
        self.counts.report(scrape, &[pool]);
    }

    fn report_state(&self, scrape: &mut Scrape, pool: (&str, &str)) {
        for phase in Phase::ALL {
            let count = self.count(phase) as f64;
            scrape.gauge("pool_connections", "Backend connections.", &[pool, ("state", phase.label())], count);
        }
        for condition in Condition::ALL {
            let (labels, diagnosis) = ([pool, ("state", condition.label())], &self.diagnosis);
            let is_worst = condition == diagnosis.worst.condition;
            scrape.gauge("pool_diagnosis", "1 for the current diagnosis: the worst finding.", &labels, is_worst.into());
            if condition.is_trouble() {
                scrape.gauge(
                    "pool_finding",
                    "1 for each finding that holds.",
                    &labels,
                    diagnosis.has(condition).into(),
                );
            }
        }
        let max_size = self.limits.max_size as f64;
        let warned = self.connections.iter().filter(|connection| connection.lease_warning.is_some()).count();
        let usual = self.usual_query_time.as_ref().map_or(f64::NAN, Duration::as_secs_f64);
        for (name, help, value) in [
            ("pool_max_connections", "The pool's max_size.", max_size),
            (
                "pool_utilization_ratio",
                "Connections in use, over max_size.",
                self.count(Phase::Lent) as f64 / self.size as f64,
            ),
            ("pool_waiting_clients", "Clients queued for a backend.", self.waiting as f64),
            ("pool_paused", "1 from PAUSE until RESUME.", self.is_paused.into()),
            ("suspected_leaks", "Clients idle in a transaction past leak_threshold.", self.leaks().count() as f64),
            (
                "clients_on_draining_lease",
                "Clients that have been warned that their lease will end them.",
                warned as f64,
            ),
            ("usual_query_seconds", "The query time that the diagnosis takes as usual.", usual),
        ] {
            scrape.gauge(name, help, &[pool], value);
        }
        let mut ages = Histogram::of_ages();
        self.connections.iter().for_each(|open| ages.observe(self.taken_at.saturating_duration_since(open.opened_at)));
        scrape.histogram("connection_age_seconds", "Age of the backends that are open now.", &[pool], &ages);
    }
}

impl Counts {
    fn report(&self, scrape: &mut Scrape, pool: &[(&str, &str)]) {
        for (name, help, count) in [
            ("acquire_timeouts_total", "Waits that reached acquire_timeout.", self.timeouts),
            ("connect_failures_total", "Attempts to open a backend that failed.", self.connect_failures),
            ("transactions_total", "Transactions that have ended.", self.usage.transactions),
            ("queries_total", "Requests that the server has answered.", self.usage.queries),
            ("received_bytes_total", "Bytes from clients.", self.usage.received),
            ("sent_bytes_total", "Bytes to clients.", self.usage.sent),
        ] {
            scrape.counter(name, help, pool, count);
        }
        for (name, help, micros) in [
            ("query_seconds_total", "Time spent in requests, without waits for a backend.", self.usage.query_micros),
            ("transaction_seconds_total", "Time spent in transactions.", self.usage.transaction_micros),
        ] {
            scrape.seconds(name, help, pool, Duration::from_micros(micros));
        }
        for (name, help, counter) in [
            ("acquire_rejections_total", "Borrows refused other than by timeout.", &self.rejections),
            ("connections_closed_total", "Backends closed.", &self.closed),
            ("client_timeouts_total", "Clients or queries ended by a timeout of the pool.", &self.client_timeouts),
            ("clients_ended_total", "Clients that leasepool has disconnected.", &self.clients_ended),
        ] {
            scrape.counters(name, help, pool, "reason", counter);
        }
        let help = "Time until a backend was lent or the wait timed out.";
        scrape.histogram("acquire_wait_seconds", help, pool, &self.waits);
        scrape.histogram("connection_hold_seconds", "Time for which a backend was lent.", pool, &self.holds);
    }
}
