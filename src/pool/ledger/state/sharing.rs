//! How the [`Ledger`] makes way for others: pools that share a cap, a DROP DATABASE, and a process that takes over.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{Ledger, MAX_CONNECTING};
use crate::pool::{
    caps::{Cap, Standing},
    ledger::{CloseReason, Phase, room::Room},
};

/// This replaces a longer `idle_timeout` while the process waits for its clients to leave.
const IDLE_TIMEOUT_WHEN_LEAVING: Duration = Duration::from_secs(2);

impl Ledger {
    pub fn handle_capped(&mut self, is_capped: bool) {
        (self.room, self.wants_tick) = (if is_capped { Room::Unasked } else { Room::Uncapped }, true);
    }

    pub fn needs_room(&self) -> bool {
        self.room == Room::Asked
    }

    pub fn is_at_cap(&self) -> bool {
        self.room == Room::Denied
    }

    pub fn standing(&self, caps: Arc<[Cap]>, now: Instant) -> Standing {
        let (connecting, is_held_back) = (self.count(Phase::Connecting), self.needs_room() || self.is_at_cap());
        let unserved = self.waiting().saturating_sub(connecting + self.count(Phase::Maintenance));
        // What else it has asked for, such as a trial login, is asked for again at the next tick.
        let asked = unserved.max(usize::from(self.needs_room() || self.wants_connection(0, now)));
        let most = if is_held_back && self.may_connect(now) {
            (self.capacity() - self.slots().len()).min(MAX_CONNECTING - connecting)
        } else {
            0
        };
        Standing {
            caps,
            held: self.slots().len(),
            closing: self.count(Phase::Closing),
            idle: self.idle().iter().map(|id| now.saturating_duration_since(self.slots()[*id].used_at)).collect(),
            wanted: asked.min(most),
            longest_wait: (self.waiting() > 0).then(|| self.longest_wait(now)),
            is_held_back,
        }
    }

    /// Opens up to `count` connections. Room that it does not use now is lost.
    pub fn handle_room(&mut self, count: usize, is_denied: bool, now: Instant) {
        if self.room == Room::Uncapped {
            return;
        }
        for _ in 0..count {
            if self.may_connect(now) {
                self.actions.push_back(self.slots.connect(now));
            }
        }
        self.room = if is_denied { Room::Denied } else { Room::Unasked };
        self.serve(now);
    }

    /// Closes up to `count` idle connections, those that have been idle for longest first.
    pub fn close_idle(&mut self, count: usize, reason: CloseReason, now: Instant) {
        for id in self.idle().iter().take(count).copied().collect::<Vec<_>>() {
            self.actions.push_back(self.slots.discard(id, reason, now));
        }
    }

    /// Closes the connections that are not lent, and opens none before `until` unless a client comes. It does
    /// nothing while anyone waits, whom it could otherwise starve.
    pub fn handle_vacate(&mut self, until: Instant) {
        if self.waiting() > 0 {
            return;
        }
        let slots = self.slots().iter();
        let unlent: Vec<_> = slots.filter(|(_, slot)| slot.phase != Phase::Lent).map(|(id, _)| id).collect();
        self.handle_retire(CloseReason::Reconnect, |id| unlent.contains(&id));
        self.vacant_until = Some(until);
        // The database is about to come or go, so earlier failures say nothing about the next attempt.
        self.reset_breaker();
    }

    /// Keeps no more connections than `clients` can use, and none for later.
    pub fn handle_wind_down(&mut self, clients: usize, now: Instant) {
        let idle_timeout = self.limits.idle_timeout.unwrap_or(Duration::MAX).min(IDLE_TIMEOUT_WHEN_LEAVING);
        (self.limits.min_size, self.limits.idle_timeout, self.wants_tick) = (0, Some(idle_timeout), true);
        self.close_idle(self.open_count().saturating_sub(clients + self.slots.shared()), CloseReason::Shutdown, now);
    }
}
