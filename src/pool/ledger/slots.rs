//! All the slots of a pool, and their moves from one [`Phase`] to the next.

use std::{
    cmp::Reverse,
    time::{Duration, Instant},
};

use slotmap::SlotMap;

use super::{Action, CloseReason, Limits, Maintenance, Phase, Slot, SlotId, Variant};
use crate::{clock, credentials::Validity};

/// For this long after its last use, a connection is checked often enough that no client waits for a check.
const WARM_FOR: Duration = Duration::from_secs(60);

/// The slots, with counts that spare a borrow from scanning them.
///
/// A method that returns an [`Action`] has already changed the slot, so the caller must queue that action.
#[derive(Debug, Default)]
pub struct Slots {
    all: SlotMap<SlotId, Slot>,
    /// The number of slots in each [`Phase`].
    counts: [usize; 5],
    /// The idle slots, with the most recently used last.
    idle: Vec<SlotId>,
    pinned: usize,
    shared: usize,
}

impl Slots {
    pub fn all(&self) -> &SlotMap<SlotId, Slot> {
        &self.all
    }

    pub fn idle(&self) -> &[SlotId] {
        &self.idle
    }

    pub fn count(&self, phase: Phase) -> usize {
        self.counts[phase as usize]
    }

    pub fn open_count(&self) -> usize {
        self.count(Phase::Idle) + self.count(Phase::Maintenance) + self.count(Phase::Lent)
    }

    pub fn connect(&mut self, now: Instant) -> Action {
        self.counts[Phase::Connecting as usize] += 1;
        Action::Connect(self.all.insert(Slot::new(now)))
    }

    /// Starts the slot's clocks again, now that its connection is open.
    pub fn set_opened(&mut self, id: SlotId, lifetime_ends_at: Option<Instant>, used_at: Instant, now: Instant) {
        let Slot { close_reason, refreshed_at, variant, .. } = self.all[id];
        self.all[id] = Slot { lifetime_ends_at, close_reason, refreshed_at, used_at, variant, ..Slot::new(now) };
    }

    pub fn set_validity(&mut self, id: SlotId, validity: Validity, now: Instant, rng: &mut fastrand::Rng) {
        let slot = &mut self.all[id];
        if validity.retire_by != slot.validity.retire_by {
            let drawn = validity.retire_by.map(|by| now + by.saturating_duration_since(now).mul_f64(rng.f64()));
            slot.retires_at = clock::earlier(slot.retires_at, drawn);
        }
        slot.validity = validity;
    }

    pub fn set_variant(&mut self, id: SlotId, variant: Variant) {
        self.all[id].variant = variant;
    }

    pub fn set_verified(&mut self, id: SlotId, now: Instant) -> &Slot {
        self.all[id].verified_at = now;
        &self.all[id]
    }

    /// Returns whether the connection was warm already. If not, its next check has to be planned anew.
    pub fn lend(&mut self, id: SlotId, now: Instant) -> bool {
        self.set_phase(id, Phase::Lent);
        let slot = &mut self.all[id];
        slot.used_at = now;
        std::mem::replace(&mut slot.is_warm, true)
    }

    /// Records that the borrower has given the connection back. The caller chooses the next phase.
    pub fn take_back(&mut self, id: SlotId, now: Instant) -> &Slot {
        self.end_loan(id);
        self.all[id].used_at = now;
        self.set_verified(id, now)
    }

    pub fn push_idle(&mut self, id: SlotId) {
        self.set_phase(id, Phase::Idle);
        self.idle.push(id);
    }

    /// Inserts the slot by its last use, so that a health check does not keep a spare connection alive.
    pub fn insert_idle(&mut self, id: SlotId) {
        self.set_phase(id, Phase::Idle);
        let index = self.idle.partition_point(|other| self.all[*other].used_at <= self.all[id].used_at);
        self.idle.insert(index, id);
    }

    pub fn maintain(&mut self, id: SlotId, maintenance: Maintenance, now: Instant) -> Action {
        if maintenance == Maintenance::Refresh {
            self.all[id].refreshed_at = now;
        }
        self.set_phase(id, Phase::Maintenance);
        Action::Maintain(id, maintenance)
    }

    pub fn close(&mut self, id: SlotId, reason: CloseReason) -> Action {
        self.set_phase(id, Phase::Closing);
        Action::Close(id, reason)
    }

    /// Closes a connection that cannot be used again. One that was evicted keeps the reason for its eviction.
    pub fn discard(&mut self, id: SlotId, reason: CloseReason, now: Instant) -> Action {
        self.end_loan(id);
        let slot = &self.all[id];
        self.close(id, slot.must_close(now).filter(|_| slot.is_evicted).unwrap_or(reason))
    }

    pub fn remove(&mut self, id: SlotId) {
        let Some(slot) = self.all.remove(id) else { return };
        self.counts[slot.phase as usize] -= 1;
    }

    fn set_phase(&mut self, id: SlotId, phase: Phase) {
        let previous = std::mem::replace(&mut self.all[id].phase, phase);
        self.counts[previous as usize] -= 1;
        self.counts[phase as usize] += 1;
        if previous == Phase::Idle
            && let Some(index) = self.idle.iter().rposition(|idle| *idle == id)
        {
            self.idle.remove(index);
        }
    }

    pub fn pin(&mut self, id: SlotId, reason: &'static str, max_pinned: usize) -> bool {
        let is_allowed = self.all[id].pin.is_some() || self.pinned < max_pinned;
        if is_allowed && self.all[id].pin.replace(reason).is_none() {
            self.pinned += 1;
        }
        is_allowed
    }

    pub fn unpin(&mut self, id: SlotId) {
        self.pinned -= usize::from(self.all[id].pin.take().is_some());
    }

    pub fn pinned(&self) -> usize {
        self.pinned
    }

    pub fn shared(&self) -> usize {
        self.shared
    }

    pub fn set_shared(&mut self, id: SlotId, is_shared: bool) {
        self.shared += usize::from(is_shared);
        self.shared -= usize::from(std::mem::replace(&mut self.all[id].is_shared, is_shared));
    }

    /// Makes `next` pinned or shared in place of `old`.
    pub fn pass_on(&mut self, old: SlotId, next: SlotId) {
        let Slot { pin, is_shared, .. } = self.all[old];
        self.end_loan(old);
        self.set_shared(next, is_shared);
        pin.into_iter().for_each(|reason| _ = self.pin(next, reason, usize::MAX));
    }

    #[inline]
    fn end_loan(&mut self, id: SlotId) {
        self.unpin(id);
        self.set_shared(id, false);
    }

    /// Marks every slot that `filter` accepts to be closed.
    pub fn retire(&mut self, reason: CloseReason, filter: impl Fn(SlotId) -> bool) {
        for (_, slot) in self.all.iter_mut().filter(|(id, slot)| slot.phase != Phase::Closing && filter(*id)) {
            // Only this reason also applies to pinned connections, so their borrowers must be recalled again.
            if reason == CloseReason::WrongServer && slot.close_reason != Some(reason) {
                (slot.close_reason, slot.is_recalled) = (None, false);
            }
            slot.close_reason.get_or_insert(reason);
        }
    }

    /// Marks one slot that `filter` accepts to be closed, choosing the one that is likely to be free first.
    pub fn retire_one(&mut self, reason: CloseReason, filter: impl Fn(SlotId, &Slot) -> bool) {
        let candidates = self.all.iter_mut().filter(|(id, slot)| slot.is_staying() && filter(*id, slot));
        let rank =
            |slot: &&mut Slot| (slot.phase != Phase::Idle, slot.is_shared, slot.pin.is_some(), Reverse(slot.used_at));
        if let Some(slot) = candidates.map(|(_, slot)| slot).min_by_key(rank) {
            slot.close_reason = Some(reason);
        }
    }

    /// Marks slots to be closed until no more than `size` stay open.
    pub fn shrink_to(&mut self, size: usize, reason: CloseReason) {
        for _ in size..self.all.values().filter(|slot| slot.is_staying()).count() {
            self.retire_one(reason, |_, _| true);
        }
    }

    pub fn set_server_gone(&mut self, id: SlotId) {
        (self.all[id].close_reason, self.all[id].is_server_gone) = (Some(CloseReason::WrongServer), true);
    }

    /// Returns what is due for one slot: closing or checking it if it is idle, recalling or evicting it if it is lent.
    pub fn handle_tick(&mut self, id: SlotId, limits: &Limits, is_stopping: bool, now: Instant) -> Option<Action> {
        let is_spare = self.open_count() > limits.min_size;
        let slot = &mut self.all[id];
        if is_stopping {
            slot.close_reason = Some(CloseReason::Shutdown);
        }
        slot.is_warm &= slot.phase == Phase::Lent || now < slot.used_at + WARM_FOR;
        let has_idled_out = limits.idle_timeout.is_some_and(|timeout| slot.used_at + timeout <= now);
        let must_evict = is_stopping || slot.is_server_gone || slot.validity.ends_at.is_some_and(|at| at <= now);
        match (slot.phase, slot.must_close(now)) {
            (Phase::Idle, _) => match slot.due_for_retirement(now) {
                Some(reason) => Some(self.close(id, reason)),
                None if is_spare && has_idled_out => Some(self.close(id, CloseReason::Idle)),
                None if now < slot.verified_at + limits.check_interval(slot.is_warm) => None,
                None => Some(self.maintain(id, Maintenance::Check, now)),
            },
            (Phase::Lent, Some(reason)) if must_evict && !slot.is_evicted => {
                slot.is_evicted = true;
                Some(Action::Evict(id, reason))
            }
            (Phase::Lent, Some(_)) if !slot.is_recalled => {
                slot.is_recalled = true;
                Some(Action::Recall(id))
            }
            _ => None,
        }
    }

    /// The next time at which an open connection expires, idles out or needs a check.
    pub fn next_deadline(&self, limits: &Limits, now: Instant) -> Option<Instant> {
        let deadlines = self.all.values().filter(|slot| slot.is_open()).flat_map(|slot| {
            // A busy connection may become idle at any moment. Planning for that now spares a tick on every release.
            let (used_at, verified_at) =
                if slot.phase == Phase::Idle { (slot.used_at, slot.verified_at) } else { (now, now) };
            let idles_out_at = limits.idle_timeout.map(|timeout| used_at + timeout);
            let check_at = Some(verified_at + limits.check_interval(slot.is_warm));
            [slot.retires_at, slot.validity.ends_at, slot.lifetime_ends_at, idles_out_at, check_at]
        });
        clock::next_after(now, deadlines)
    }
}
