//! Holds back the all-clear after trouble, until a client has been served or none is waiting.
//!
//! One cause can hide another, as when a pool is resumed on a server that has frozen meanwhile. The second takes a few
//! seconds to see, and the pool must not be called healthy in between.

use super::{Condition, SECOND, Sample, recent::Recent};

/// Any other cause has been found by then.
const LONGEST: u32 = 10 * SECOND;
/// A client that was refused may wait this long before it tries again.
const RETRY: u32 = 2 * SECOND;

#[derive(Debug, Default)]
pub struct Aftermath {
    /// The last condition that kept clients from being served, and how many samples ago it held.
    last: Option<(Condition, u32)>,
    failing: Recent,
}

impl Aftermath {
    /// `hindrance` is the worst condition that keeps clients from being served now.
    pub fn handle_sample(&mut self, sample: &Sample, hindrance: Option<Condition>) {
        self.failing.push(sample.denied > 0 || sample.failures.is_some());
        let is_waiting = !sample.longest_wait.is_zero() || sample.holders.running > 0;
        let is_unserved = sample.queries == 0 && (is_waiting || self.failing.within(RETRY).any());
        let aged = self.last.map(|(condition, age)| (condition, age + 1));
        let last = hindrance.map(|condition| (condition, 0)).or(aged.filter(|(_, age)| *age < LONGEST));
        self.last = last.filter(|_| is_unserved);
    }

    pub fn condition(&self) -> Option<Condition> {
        self.last.map(|(condition, _)| condition)
    }
}
