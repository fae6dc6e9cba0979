//! What can be read from the [`Ledger`] without changing it.

use std::time::{Duration, Instant};

use super::{DORMANT_AFTER, Ledger};
use crate::pool::ledger::{Allowance, Limits, Phase, Slot, SlotId, pause::Pause};

/// A smaller pool cannot spare a connection for its listeners, so that one is extra.
const MIN_SIZE_TO_SHARE: usize = 4;

impl Ledger {
    /// The pool's size, less what is reserved and what the server is known to have no room for.
    pub(super) fn capacity(&self) -> usize {
        let size = self.breaker.ceiling().map_or(self.size(), |ceiling| ceiling.min(self.size()));
        size.saturating_sub(self.reserved).max(size.min(1))
    }

    pub(super) fn is_fully_lent(&self) -> bool {
        let capacity = if self.is_at_cap() { self.slots().len().max(1) } else { self.capacity() };
        self.is_in_service() && self.count(Phase::Lent) >= capacity
    }

    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    /// The configured `max_size`, and the connections that the pool may have beyond it now.
    pub fn max_size(&self) -> usize {
        self.lasting_max_size() + self.overlaps.min(1)
    }

    fn lasting_max_size(&self) -> usize {
        self.limits.max_size + usize::from(self.slots.shared() > 0 && self.limits.max_size < MIN_SIZE_TO_SHARE)
    }

    /// Whether the pool has no connection for its listeners yet, and that one would be extra.
    pub fn shares_outside_max_size(&self) -> bool {
        self.slots.shared() == 0 && self.limits.max_size < MIN_SIZE_TO_SHARE
    }

    /// The smaller of [`max_size`](Self::max_size) and the pool's share of its budget.
    pub fn size(&self) -> usize {
        self.within_budget(self.max_size())
    }

    /// How many connections clients can have, once any overlap has ended.
    pub(super) fn size_for_clients(&self) -> usize {
        self.within_budget(self.lasting_max_size()).saturating_sub(self.slots.shared())
    }

    fn within_budget(&self, size: usize) -> usize {
        self.allowance.map_or(size, |allowance| allowance.size.min(size))
    }

    pub fn max_pinned(&self) -> usize {
        self.limits.max_pinned.unwrap_or(self.size_for_clients().saturating_sub(1).max(1))
    }

    pub fn is_limited_by_budget(&self) -> bool {
        let limit = |allowance: Allowance| if allowance.may_open { allowance.size } else { self.slots().len() };
        self.allowance.is_some_and(|allowance| limit(allowance) < self.limits.max_size)
    }

    pub fn is_within_capacity(&self) -> bool {
        self.slots().len() <= self.capacity()
    }

    pub fn slots(&self) -> &slotmap::SlotMap<SlotId, Slot> {
        self.slots.all()
    }

    pub fn idle(&self) -> &[SlotId] {
        self.slots.idle()
    }

    pub fn count(&self, phase: Phase) -> usize {
        self.slots.count(phase)
    }

    pub fn open_count(&self) -> usize {
        self.slots.open_count()
    }

    pub fn waiting(&self) -> usize {
        self.queue.len()
    }

    /// The number of waiters for whom no connection can be opened or checked, because the rest are lent.
    pub fn queued(&self) -> usize {
        let size = if self.is_at_cap() { self.slots().len() } else { self.size() };
        self.waiting().saturating_sub(size.saturating_sub(self.count(Phase::Lent)))
    }

    pub fn times_queued(&self) -> u64 {
        self.times_queued
    }

    pub fn waiting_since(&self) -> Option<Instant> {
        self.queue.start_times().min()
    }

    pub fn longest_wait(&self, now: Instant) -> Duration {
        self.waiting_since().map_or(Duration::ZERO, |since| now.saturating_duration_since(since))
    }

    pub fn paused_at(&self) -> Option<Instant> {
        if let Pause::PausedAt(at) = self.pause { Some(at) } else { None }
    }

    pub fn is_paused(&self) -> bool {
        self.paused_at().is_some()
    }

    pub fn is_in_service(&self) -> bool {
        !self.is_stopping && !self.is_paused()
    }

    /// Whether the pool is empty, may stay so, and has had no recent client. It then stops retrying in an outage.
    pub fn is_dormant(&self, now: Instant) -> bool {
        let is_unused = self.used_at.is_none_or(|at| at + DORMANT_AFTER <= now);
        let is_vacant = self.vacant_until.is_some_and(|until| now < until);
        self.open_count() + self.waiting() == 0 && (is_vacant || self.limits.min_size == 0 && is_unused)
    }

    pub fn is_server_full(&self) -> bool {
        self.breaker.ceiling().is_some()
    }

    pub fn is_failing(&self) -> bool {
        self.breaker.is_failing() || self.is_server_full()
    }

    pub fn is_finished(&self) -> bool {
        self.is_stopping && self.slots().is_empty()
    }
}
