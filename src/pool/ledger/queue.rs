//! The clients that are waiting for a connection.

use std::{collections::VecDeque, time::Instant};

use super::{Action, Actions, BorrowErrorKind, SlotId, Variant, WaiterId};

/// The waiters in the order in which they are served, each with the time at which it began to wait, and the variant
/// of connection that it prefers.
#[derive(Debug, Default)]
pub struct WaitQueue(VecDeque<(WaiterId, Instant, Option<Variant>)>);

impl WaitQueue {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// The times at which the waiters began to wait, in the order of the queue.
    pub fn start_times(&self) -> impl Iterator<Item = Instant> {
        self.0.iter().map(|(_, since, _)| *since)
    }

    pub fn first_variant(&self) -> Option<Variant> {
        self.0.front()?.2
    }

    pub fn push_back(&mut self, waiter: WaiterId, variant: Option<Variant>, since: Instant) {
        self.0.push_back((waiter, since, variant));
    }

    pub fn push_front(&mut self, waiter: WaiterId, since: Instant) {
        self.0.push_front((waiter, since, None));
    }

    pub fn remove(&mut self, waiter: WaiterId) {
        let Some(index) = self.0.iter().position(|(queued, ..)| *queued == waiter) else { return };
        self.0.remove(index);
    }

    /// Removes the first waiter, and returns the action that lends `slot` to it.
    pub fn serve_first(&mut self, slot: SlotId, now: Instant) -> Option<Action> {
        let (waiter, since, _) = self.0.pop_front()?;
        Some(Action::Lend { slot, waiter, waited: now.saturating_duration_since(since) })
    }

    /// Removes and denies each waiter whose start time `is_due` accepts.
    pub fn deny(&mut self, error: BorrowErrorKind, now: Instant, out: &mut Actions, is_due: impl Fn(Instant) -> bool) {
        self.0.retain(|&(waiter, since, _)| {
            let is_denied = is_due(since);
            out.extend(is_denied.then(|| Action::Deny { waiter, kind: error, waited: now - since }));
            !is_denied
        });
    }
}
