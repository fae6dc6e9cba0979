//! How the [`Ledger`] sends borrowers away who have another pool to go to.

use std::time::Instant;

use super::Ledger;
use crate::pool::ledger::BorrowErrorKind;

impl Ledger {
    /// Whether a replica's pool refuses a borrower, who would otherwise wait for a resume or a later connect.
    pub(super) fn turns_away(&self, now: Instant) -> bool {
        self.limits.is_replica && (self.is_paused() || self.idle().is_empty() && !self.breaker.allows_connect(now))
    }

    /// A replica's pool is in use for as long as it is checked, even if no client is sent to it.
    pub fn handle_check_wanted(&mut self, now: Instant) {
        if self.limits.is_replica {
            self.used_at = Some(now);
        }
    }

    pub fn turn_away_waiters(&mut self, now: Instant) {
        self.queue.deny(BorrowErrorKind::Unreachable, now, &mut self.actions, |_| true);
    }
}
