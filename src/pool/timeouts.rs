//! The limits on how long a client may stay in one state.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{Activity, Borrower, ClientState, Signal};

/// `None` means no limit.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct ClientTimeouts {
    pub leak_threshold: Option<Duration>,
    pub idle_in_transaction_timeout: Option<Duration>,
    pub query_timeout: Option<Duration>,
    pub client_idle_timeout: Option<Duration>,
}

/// Which of the [`ClientTimeouts`] has passed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Overdue {
    Leak,
    IdleInTransaction,
    Query,
    ClientIdle,
}

impl Overdue {
    pub const TIMEOUTS: &[&str] = &["idle_in_transaction", "query", "client_idle"];

    pub fn timeout_label(self) -> Option<&'static str> {
        Self::TIMEOUTS.get((self as usize).checked_sub(1)?).copied()
    }
}

impl ClientTimeouts {
    /// Whether a query has gone on for too long after the cancel that `query_timeout` sent it.
    pub fn has_outlived_cancel(&self, activity: &Activity) -> bool {
        const CANCEL_GRACE: Duration = Duration::from_secs(2);
        activity.request >= self.query_timeout.map(|limit| limit + CANCEL_GRACE)
    }

    /// Returns each limit that applies to `activity`, with the time left. That is zero once the limit has passed.
    pub fn countdowns(&self, activity: &Activity) -> impl Iterator<Item = (Overdue, Duration)> + use<> {
        let lasted = |state| (activity.state == state).then_some(activity.lasted);
        let between_requests =
            lasted(ClientState::Holding).filter(|_| activity.request.is_none()).or(lasted(ClientState::Begun));
        [
            (Overdue::Leak, self.leak_threshold, lasted(ClientState::Holding)),
            (Overdue::IdleInTransaction, self.idle_in_transaction_timeout, between_requests),
            (Overdue::Query, self.query_timeout, activity.request),
            (Overdue::ClientIdle, self.client_idle_timeout, lasted(ClientState::Idle)),
        ]
        .into_iter()
        .filter_map(|(overdue, limit, spent)| Some((overdue, limit?.saturating_sub(spent?))))
    }

    /// Signals the clients that seem overdue, whose own tasks then decide. Returns how soon to call it again.
    ///
    /// One task calls this for all clients, so that no query needs a timer.
    pub fn signal_overdue(&self, clients: &[Arc<Borrower>], now: Instant) -> Option<Duration> {
        let all = [self.leak_threshold, self.idle_in_transaction_timeout, self.query_timeout, self.client_idle_timeout];
        let mut soonest = all.into_iter().flatten().min()?;
        for client in clients {
            for (overdue, left) in self.countdowns(&client.activity(now)) {
                if !left.is_zero() {
                    soonest = soonest.min(left);
                } else if overdue != Overdue::Leak || client.leak.lock().is_none() {
                    client.signals.send(Signal::OVERDUE);
                }
            }
        }
        Some(soonest)
    }
}
