//! The [`Ledger`], which passes each event to its parts and decides between them.

mod measures;
mod replica;
mod sharing;
#[cfg(test)]
mod tests;

use std::time::{Duration, Instant};

use super::{
    Action, Actions, Allowance, BorrowErrorKind, CloseReason, Limits, Maintenance, Phase, Slot, SlotId, Variant,
    WaiterId, breaker::Breaker, pause::Pause, queue::WaitQueue, refresh::Refresh, role_check::RoleCheck, room::Room,
    slots::Slots, trial_logins::TrialLogins,
};
use crate::{clock, credentials::Validity};

const MAX_CONNECTING: usize = 4;
/// Lifetimes are cut by up to this share, so that connections opened together do not close together.
const LIFETIME_JITTER: f64 = 0.2;
const DORMANT_AFTER: Duration = Duration::from_secs(10);

/// The slots and the wait queue of one pool. Slots in every phase count toward `max_size`.
///
/// After each `handle_*`, drain [`poll_action`](Self::poll_action). Call [`handle_tick`](Self::handle_tick) at the
/// time it last returned, and whenever [`wants_tick`](Self::wants_tick) says so. Report the outcome of every
/// `Connect`, `Maintain` and `Close`, and release or discard every slot that is lent.
#[derive(Debug, Default)]
pub struct Ledger {
    limits: Limits,
    allowance: Option<Allowance>,
    room: Room,
    /// Until then the pool opens nothing, unless a client comes.
    vacant_until: Option<Instant>,
    /// The number of slots kept free for connections outside the pool.
    reserved: usize,
    /// How many borrowers need a second connection for a moment. They take turns with one beyond `max_size`.
    overlaps: usize,
    slots: Slots,
    queue: WaitQueue,
    pause: Pause,
    is_stopping: bool,
    breaker: Breaker,
    refresh: Refresh,
    role_check: RoleCheck,
    trial_logins: TrialLogins,
    /// A wait check is to run on the next connection that is free.
    wants_wait_check: bool,
    /// When a client last logged in, borrowed or released.
    used_at: Option<Instant>,
    peak_demand: usize,
    times_queued: u64,
    actions: Actions,
    planned_tick: Option<Instant>,
    wants_tick: bool,
    rng: fastrand::Rng,
}

impl Ledger {
    pub fn new(limits: Limits, rng: fastrand::Rng) -> Self {
        Self { limits, rng, ..Self::default() }
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// Whether something is due before the planned tick. Under steady load this stays false.
    pub fn wants_tick(&mut self) -> bool {
        std::mem::take(&mut self.wants_tick)
    }

    /// Records a client's login, and returns until when it should wait for the server's defaults to be read.
    pub fn handle_login(&mut self, now: Instant) -> Option<Instant> {
        (self.used_at, self.vacant_until) = (Some(now), None);
        let can_read = self.is_in_service() && !(self.breaker.is_failing() && self.open_count() == 0);
        if self.refresh.start_if_stale(&self.slots, self.capacity(), can_read, now) {
            self.serve(now);
        }
        self.refresh.deadline(now)
    }

    /// Lends a connection with no queue and no action, if nobody waits and one is ready. Otherwise it changes nothing.
    #[inline]
    pub fn lend_if_ready(&mut self, variant: Option<Variant>, now: Instant) -> Option<SlotId> {
        let id =
            *self.idle().last().filter(|_| self.waiting() == 0 && !self.is_stopping && !self.breaker.is_failing())?;
        let slot = &self.slots()[id];
        let is_ready = slot.due_for_retirement(now).is_none() && self.maintenance_before_loan(slot, now).is_none();
        if !is_ready || variant.is_some_and(|wanted| wanted != slot.variant) {
            return None;
        }
        self.wants_tick |= !self.slots.lend(id, now);
        (self.used_at, self.peak_demand) = (Some(now), self.peak_demand.max(self.count(Phase::Lent)));
        Some(id)
    }

    /// Asks for a connection. Exactly one `Lend` or `Deny` answers, at once if a recently verified one is idle.
    pub fn handle_borrow(&mut self, waiter: WaiterId, variant: Option<Variant>, now: Instant) {
        self.used_at = Some(now);
        let unlent = self.max_size().saturating_sub(self.count(Phase::Lent));
        let kind = if self.is_stopping {
            BorrowErrorKind::Stopping
        } else if self.turns_away(now) || self.breaker.is_tripped() && !self.breaker.expedite_probe(now) {
            BorrowErrorKind::Unreachable
        } else if self.waiting() >= self.limits.max_waiters + unlent {
            BorrowErrorKind::QueueFull
        } else {
            self.queue.push_back(waiter, variant, now);
            self.peak_demand = self.peak_demand.max(self.count(Phase::Lent) + self.waiting());
            self.serve(now);
            return self.times_queued += u64::from(self.queued() > 0);
        };
        self.actions.push_back(Action::Deny { waiter, kind, waited: Duration::ZERO });
    }

    /// Puts a waiter at the front of the queue, because it is only swapping the connection that it had.
    pub fn handle_borrow_again(&mut self, waiter: WaiterId, waited: Duration, now: Instant) {
        self.queue.push_front(waiter, clock::before(now, waited));
        self.wants_tick = true;
        self.serve(now);
    }

    pub fn handle_gave_up(&mut self, waiter: WaiterId) {
        self.queue.remove(waiter);
    }

    /// Takes back a connection. One that is past its lifetime is closed even if clients are waiting, because
    /// lending it again could carry a transaction beyond the end of its lease.
    pub fn handle_release(&mut self, id: SlotId, needs_reset: bool, now: Instant) {
        self.used_at = Some(now);
        match self.slots.take_back(id, now).due_for_retirement(now) {
            Some(reason) => self.actions.push_back(self.slots.close(id, reason)),
            None if needs_reset => self.maintain(id, Maintenance::Reset, now),
            None if self.claim_role_check(now) => self.maintain(id, Maintenance::Check, now),
            None if self.wants_wait_check => self.check_waits(id, now),
            None => self.slots.push_idle(id),
        }
        self.serve(now);
    }

    /// Closes a connection that is idle, lent or under maintenance.
    pub fn handle_discard(&mut self, id: SlotId, reason: CloseReason, now: Instant) {
        self.actions.push_back(self.slots.discard(id, reason, now));
        self.serve(now);
    }

    /// Returns false if too many connections are pinned already.
    pub fn handle_pin(&mut self, id: SlotId, reason: &'static str) -> bool {
        self.slots.pin(id, reason, self.max_pinned())
    }

    pub fn handle_unpin(&mut self, id: SlotId) {
        self.slots.unpin(id);
    }

    /// Marks a lent connection as the listeners'. Returns false if that would leave clients only pinned ones.
    pub fn handle_share(&mut self, id: SlotId) -> bool {
        self.slots.set_shared(id, true);
        let is_allowed = self.slots.pinned() < self.size_for_clients();
        self.slots.set_shared(id, is_allowed);
        self.wants_tick = true;
        is_allowed
    }

    /// Records that a borrower goes on with `next` in place of `old`. Both are lent.
    pub fn handle_succession(&mut self, old: SlotId, next: SlotId) {
        self.slots.pass_on(old, next);
    }

    /// Allows one connection beyond `max_size`, until [`handle_overlap_end`](Self::handle_overlap_end).
    pub fn handle_overlap(&mut self) {
        (self.overlaps, self.wants_tick) = (self.overlaps + 1, true);
    }

    pub fn handle_overlap_end(&mut self) {
        (self.overlaps, self.wants_tick) = (self.overlaps - 1, true);
    }

    pub fn handle_opened(&mut self, id: SlotId, validity: Validity, now: Instant) {
        self.breaker.handle_success();
        self.vacant_until = None;
        let jitter = 1.0 - LIFETIME_JITTER * self.rng.f64();
        let lifetime_ends_at = self.limits.max_lifetime.map(|lifetime| now + lifetime.mul_f64(jitter));
        // A rotation opens connections too, and that must not keep an unused pool from emptying.
        let used_at = self.used_at.filter(|_| self.limits.min_size + self.count(Phase::Lent) == 0).unwrap_or(now);
        self.slots.set_opened(id, lifetime_ends_at, used_at, now);
        self.handle_validity(id, validity, now);
        self.handle_maintained(id, now);
    }

    pub fn handle_open_failed(&mut self, id: SlotId, is_server_full: bool, now: Instant) {
        let (slot, open) = (&self.slots.all()[id], self.open_count());
        // A retired slot was connecting with old settings, so its failure says nothing about the current ones.
        if slot.close_reason.is_none() {
            self.breaker.handle_failure(slot.opened_at, open, now, &mut self.rng);
        }
        self.refresh.stop_waiting();
        self.wants_wait_check = false;
        if is_server_full {
            self.breaker.handle_server_full(open, now);
        }
        self.fail_fast_if_tripped(now);
        self.handle_closed(id, now);
    }

    /// Passes a refusal on to the waiters at once, as a direct connection would. The next client causes the next attempt.
    pub fn handle_open_refused(&mut self, id: SlotId, kind: BorrowErrorKind, now: Instant) {
        if self.open_count() > 0 || self.slots()[id].close_reason.is_some() {
            return self.handle_open_failed(id, false, now);
        }
        self.queue.deny(kind, now, &mut self.actions, |_| true);
        self.refresh.stop_waiting();
        (self.wants_wait_check, self.vacant_until) = (false, Some(now + DORMANT_AFTER));
        self.reset_breaker();
        self.handle_closed(id, now);
    }

    pub fn handle_maintained(&mut self, id: SlotId, now: Instant) {
        let slot = self.slots.set_verified(id, now);
        let is_fresh = !self.refresh.is_due_for(slot);
        if is_fresh {
            self.refresh.stop_waiting();
        }
        match slot.due_for_retirement(now) {
            Some(reason) => self.actions.push_back(self.slots.close(id, reason)),
            None if is_fresh && self.waiting() > 0 => self.lend(id, now),
            None => self.slots.insert_idle(id),
        }
        self.wants_tick = true;
        self.serve(now);
    }

    /// Frees a slot once the server has closed its end, or if the connection was never opened.
    pub fn handle_closed(&mut self, id: SlotId, now: Instant) {
        self.slots.remove(id);
        self.wants_tick = true;
        self.serve(now);
    }

    pub fn handle_validity(&mut self, id: SlotId, validity: Validity, now: Instant) {
        self.slots.set_validity(id, validity, now, &mut self.rng);
    }

    pub fn handle_variant(&mut self, id: SlotId, variant: Variant) {
        self.slots.set_variant(id, variant);
    }

    pub fn handle_resize(&mut self, max_size: usize) {
        self.wants_tick |= std::mem::replace(&mut self.limits.max_size, max_size) != max_size;
    }

    pub fn handle_limits(&mut self, limits: Limits) {
        (self.limits, self.wants_tick) = (limits, true);
    }

    pub fn handle_allowance(&mut self, allowance: Option<Allowance>) {
        self.wants_tick |= std::mem::replace(&mut self.allowance, allowance) != allowance;
    }

    pub fn handle_control_opened(&mut self) {
        self.breaker.handle_success();
    }

    /// Counts a failure to open the budget's control connection as a failed connect of the pool.
    pub fn handle_control_failed(&mut self, began: Instant, now: Instant) {
        self.breaker.handle_failure(began, self.open_count(), now, &mut self.rng);
        self.fail_fast_if_tripped(now);
        self.wants_tick = true;
    }

    /// Has a wait check run. If no connection is idle, one is opened for it, but never beyond the pool's size.
    pub fn handle_wait_check_due(&mut self) {
        (self.wants_wait_check, self.wants_tick) = (self.is_in_service(), true);
    }

    pub fn handle_stop(&mut self) {
        (self.is_stopping, self.wants_tick) = (true, true);
    }

    pub fn handle_pause(&mut self, now: Instant) {
        self.pause = Pause::PausedAt(self.paused_at().unwrap_or(now));
        self.reset_breaker();
        self.handle_retire(CloseReason::Paused, |_| true);
    }

    pub fn handle_resume(&mut self, now: Instant) {
        if self.is_paused() {
            self.pause = Pause::ResumedAt(now);
        }
        self.wants_tick = true;
    }

    /// Keeps a slot free for one connection outside the pool, until [`handle_unreserve`](Self::handle_unreserve).
    pub fn handle_reserve(&mut self) {
        self.reserved += 1;
        let kept = self.slots().values().filter(|slot| slot.close_reason.is_none() && slot.phase != Phase::Closing);
        if kept.count() > self.capacity() {
            self.handle_retire_one(CloseReason::Reconnect, |_| true);
        }
    }

    pub fn handle_unreserve(&mut self) {
        self.reserved -= 1;
        self.wants_tick = true;
    }

    /// Forgets failed connects. Call it when they no longer predict the next attempt.
    pub fn reset_breaker(&mut self) {
        self.breaker = Breaker::default();
    }

    /// Ensures that the connections which `filter` accepts are never lent again, even those still connecting.
    pub fn handle_retire(&mut self, reason: CloseReason, filter: impl Fn(SlotId) -> bool) {
        self.slots.retire(reason, filter);
        self.wants_tick = true;
    }

    /// Retires one connection that `filter` accepts. It skips pinned ones, which their borrowers would keep.
    pub fn handle_retire_one(&mut self, reason: CloseReason, filter: impl Fn(SlotId) -> bool) {
        self.slots.retire_one(reason, |id, slot| slot.pin.is_none() && !slot.is_shared && filter(id));
        self.wants_tick = true;
    }

    /// Retires a connection, and evicts its borrower at the next tick.
    pub fn handle_server_gone(&mut self, id: SlotId) {
        self.slots.set_server_gone(id);
        self.wants_tick = true;
    }

    /// Does what is due, and returns when to tick next. `trial_logins` credentials are waiting for a first login.
    pub fn handle_tick(&mut self, trial_logins: usize, now: Instant) -> Option<Instant> {
        self.breaker.handle_tick(now);
        if self.is_dormant(now) {
            self.reset_breaker();
        }
        self.expire_waiters(now);
        let reason = if self.size() < self.max_size() { CloseReason::Budget } else { CloseReason::Resized };
        self.slots.shrink_to(self.size(), reason);
        let capacity = self.capacity();
        self.trial_logins.free_slot(&mut self.slots, trial_logins, capacity, now);
        for id in self.slots().keys().collect::<Vec<_>>() {
            self.actions.extend(self.slots.handle_tick(id, &self.limits, self.is_stopping, now));
        }
        if let Some(&id) = self.idle().last().filter(|_| self.wants_wait_check) {
            self.check_waits(id, now);
        }
        // Under a budget an extra connection would break the cap, so the control connection runs the check.
        let may_go_outside = self.allowance.is_none() && self.is_fully_lent();
        self.role_check.handle_tick(&mut self.slots, may_go_outside, now, &mut self.actions);
        self.serve_with_trials(trial_logins, now);

        let waiter = self.waiting_since().map(|since| self.deadline_of(since));
        let trial = self.trial_logins.next_attempt().filter(|_| trial_logins > 0);
        let dormancy = self.used_at.filter(|_| self.is_failing()).map(|at| at + DORMANT_AFTER);
        let (role_check, retry) = (self.role_check.next_deadline(now), self.breaker.next_deadline(now));
        let deadlines = [
            self.slots.next_deadline(&self.limits, now),
            waiter,
            trial,
            dormancy,
            role_check,
            retry,
            self.vacant_until,
        ];
        (self.planned_tick, self.wants_tick) = (clock::next_after(now, deadlines), false);
        self.planned_tick
    }

    /// Returns whether a role check is due. If so, the caller must run it.
    pub fn claim_role_check(&mut self, now: Instant) -> bool {
        self.role_check.claim(&self.slots, now)
    }

    /// Returns whether a role check is overdue and the pool has no slot for it. If so, the caller must run it.
    pub fn claim_overdue_role_check(&mut self, now: Instant) -> bool {
        self.is_fully_lent() && self.role_check.claim_overdue(&self.slots, now)
    }

    /// Returns the most clients that held or awaited a connection at once since the last call, or `min_size`.
    pub fn take_peak_demand(&mut self) -> usize {
        std::mem::take(&mut self.peak_demand).max(self.count(Phase::Lent) + self.waiting()).max(self.limits.min_size)
    }

    fn serve(&mut self, now: Instant) {
        self.serve_with_trials(0, now);
    }

    /// Lends idle connections to waiters, most recently used first, and opens more if that is not enough.
    fn serve_with_trials(&mut self, trial_logins: usize, now: Instant) {
        while self.waiting() > 0
            && let Some(id) = self.idle_for_first_waiter(now)
        {
            let slot = &self.slots()[id];
            match (slot.due_for_retirement(now), self.maintenance_before_loan(slot, now)) {
                (Some(reason), _) => self.actions.push_back(self.slots.close(id, reason)),
                (None, None) => self.lend(id, now),
                (None, Some(work)) if self.count(Phase::Maintenance) < self.waiting() => self.maintain(id, work, now),
                _ => break,
            }
        }
        if self.refresh.needs_connection(&self.slots, now)
            && let Some(&id) = self.idle().last()
        {
            self.maintain(id, Maintenance::Refresh, now);
        }
        while self.wants_connection(trial_logins, now) && self.may_connect(now) {
            if self.room != Room::Uncapped {
                self.wants_tick |= self.room.ask();
                break;
            }
            self.actions.push_back(self.slots.connect(now));
        }
        if let Some(since) = self.queue.start_times().next() {
            self.wants_tick |= self.planned_tick.is_none_or(|at| self.deadline_of(since) < at);
        }
    }

    #[inline]
    fn maintenance_before_loan(&self, slot: &Slot, now: Instant) -> Option<Maintenance> {
        let check = (slot.verified_at + self.limits.check_after < now).then_some(Maintenance::Check);
        self.refresh.is_due_for(slot).then_some(Maintenance::Refresh).or(check)
    }

    /// A waiter gets another variant than it prefers only if the pool cannot grow, since it must then log in again.
    #[inline]
    fn idle_for_first_waiter(&self, now: Instant) -> Option<SlotId> {
        let Some(wanted) = self.queue.first_variant() else { return self.idle().last().copied() };
        let may_open = || self.may_connect(now) && !self.is_at_cap();
        let can_grow = || !self.breaker.is_failing() && (self.count(Phase::Connecting) > 0 || may_open());
        let fitting = self.idle().iter().rfind(|id| self.slots()[**id].variant == wanted);
        fitting.or_else(|| self.idle().first().filter(|_| !can_grow())).copied()
    }

    fn wants_connection(&self, trial_logins: usize, now: Instant) -> bool {
        let connecting = self.count(Phase::Connecting);
        connecting + self.count(Phase::Maintenance) < self.waiting()
            || connecting + self.open_count() < self.limits.min_size
            || connecting < trial_logins
            || self.refresh.needs_connection(&self.slots, now)
            || connecting == 0 && self.role_check.is_overdue(&self.slots, now)
            || connecting == 0 && self.wants_wait_check && self.idle().is_empty()
            || connecting == 0 && self.breaker.is_failing() && self.open_count() == 0
    }

    fn may_connect(&self, now: Instant) -> bool {
        self.is_in_service()
            && !self.is_dormant(now)
            && self.allowance.is_none_or(|allowance| allowance.may_open)
            && self.slots().len() < self.capacity()
            && self.count(Phase::Connecting) < if self.breaker.is_failing() { 1 } else { MAX_CONNECTING }
            && self.breaker.allows_connect(now)
    }

    fn lend(&mut self, id: SlotId, now: Instant) {
        let Some(action) = self.queue.serve_first(id, now) else { return };
        self.wants_tick |= !self.slots.lend(id, now);
        self.actions.push_back(action);
    }

    fn maintain(&mut self, id: SlotId, maintenance: Maintenance, now: Instant) {
        self.actions.push_back(self.slots.maintain(id, maintenance, now));
    }

    fn check_waits(&mut self, id: SlotId, now: Instant) {
        self.wants_wait_check = false;
        self.maintain(id, Maintenance::WaitCheck, now);
    }

    fn fail_fast_if_tripped(&mut self, now: Instant) {
        if self.breaker.is_tripped() || self.limits.is_replica {
            self.turn_away_waiters(now);
        }
    }

    fn expire_waiters(&mut self, now: Instant) {
        if self.is_stopping {
            return self.queue.deny(BorrowErrorKind::Stopping, now, &mut self.actions, |_| true);
        }
        if self.limits.is_replica && self.is_paused() {
            return self.turn_away_waiters(now);
        }
        let has_no_share = (self.size() == 0 || self.is_at_cap()) && !self.breaker.is_failing();
        let is_unreachable = self.open_count() == 0 && !self.is_paused() && !has_no_share;
        let error = if is_unreachable { BorrowErrorKind::Unreachable } else { BorrowErrorKind::TimedOut };
        let is_due = |since| self.pause.deadline(since, &self.limits, self.breaker.is_tripped()) <= now;
        self.queue.deny(error, now, &mut self.actions, is_due);
    }

    fn deadline_of(&self, since: Instant) -> Instant {
        self.pause.deadline(since, &self.limits, self.breaker.is_tripped())
    }
}
