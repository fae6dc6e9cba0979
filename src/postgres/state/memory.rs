//! The statement text that all of a pooler's clients make it remember, within one limit.
//!
//! A named statement's text stays until it is closed, and clients with the same text share one copy. A large
//! unnamed statement's text takes what room is left and may be forgotten, since few are ever used twice.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
    ops::Deref,
    sync::Arc,
};

use parking_lot::Mutex;

use super::fingerprint;

pub const DEFAULT_LIMIT: usize = 64 << 20;
/// A client that has remembered less than this is served from room that greedier ones cannot take.
const MODEST: usize = 128 * 1024;

#[derive(Debug)]
pub struct StatementMemory(Mutex<State>);

#[derive(Debug, Default)]
struct State {
    limit: usize,
    /// Each with how many statements have it.
    named: HashMap<u128, (Arc<[u8]>, usize)>,
    named_bytes: usize,
    unnamed: BTreeMap<Rank, Arc<[u8]>>,
    unnamed_bytes: usize,
    last_number: u64,
}

/// The least is forgotten first: one that has run before one that has not, then the longest, then the oldest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    is_unused: bool,
    length: Reverse<usize>,
    number: u64,
}

/// A named statement's text.
#[derive(Debug)]
pub struct Shared {
    text: Arc<[u8]>,
    fingerprint: u128,
    memory: Arc<StatementMemory>,
}

/// A large unnamed statement's text, for as long as there is room for it.
#[derive(Debug)]
pub struct Forgettable {
    ticket: Ticket,
    memory: Arc<StatementMemory>,
}

/// Names a [`Forgettable`] without keeping it.
#[derive(Debug, Clone, Copy)]
pub struct Ticket {
    length: usize,
    number: u64,
}

impl Ticket {
    fn rank(self, is_unused: bool) -> Rank {
        Rank { is_unused, length: Reverse(self.length), number: self.number }
    }
}

impl Default for StatementMemory {
    fn default() -> Self {
        Self(Mutex::new(State { limit: DEFAULT_LIMIT, ..State::default() }))
    }
}

impl StatementMemory {
    pub fn set_limit(&self, limit: usize) {
        let mut state = self.0.lock();
        state.limit = limit;
        state.forget_surplus();
    }

    pub fn bytes(&self) -> usize {
        let state = self.0.lock();
        state.named_bytes + state.unnamed_bytes
    }

    /// `None` if there is no room for a client whose named statements already cost `spent`.
    pub fn share(self: &Arc<Self>, text: &[u8], spent: usize) -> Option<Shared> {
        let fingerprint = fingerprint([text]);
        let mut state = self.0.lock();
        if !state.named.contains_key(&fingerprint) {
            // Named text never takes it all, so that unnamed statements keep working.
            let sixteenths = if spent + text.len() <= MODEST { 15 } else { 12 };
            if state.named_bytes + text.len() > state.limit / 16 * sixteenths {
                return None;
            }
            state.named_bytes += text.len();
            state.forget_surplus();
        }
        let (text, users) = state.named.entry(fingerprint).or_insert_with(|| (text.into(), 0));
        *users += 1;
        Some(Shared { text: text.clone(), fingerprint, memory: self.clone() })
    }

    pub fn keep_for_now(self: &Arc<Self>, text: &[u8]) -> Forgettable {
        let text: Arc<[u8]> = text.into();
        let mut state = self.0.lock();
        state.last_number += 1;
        let ticket = Ticket { length: text.len(), number: state.last_number };
        state.unnamed_bytes += text.len();
        state.unnamed.insert(ticket.rank(true), text);
        state.forget_surplus();
        Forgettable { ticket, memory: self.clone() }
    }

    pub fn mark_used(&self, ticket: Ticket) {
        let mut state = self.0.lock();
        if let Some(text) = state.unnamed.remove(&ticket.rank(true)) {
            state.unnamed.insert(ticket.rank(false), text);
        }
    }
}

impl State {
    fn forget_surplus(&mut self) {
        while self.named_bytes + self.unnamed_bytes > self.limit
            && let Some((_, text)) = self.unnamed.pop_first()
        {
            self.unnamed_bytes -= text.len();
        }
    }
}

impl Shared {
    pub fn fingerprint(&self) -> u128 {
        self.fingerprint
    }
}

impl Deref for Shared {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.text
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let mut state = self.memory.0.lock();
        let Some((_, users)) = state.named.get_mut(&self.fingerprint) else { return };
        *users -= 1;
        if *users == 0 {
            state.named.remove(&self.fingerprint);
            state.named_bytes -= self.text.len();
            if state.named.len() < state.named.capacity() / 8 {
                state.named.shrink_to_fit();
            }
        }
    }
}

impl Forgettable {
    pub fn ticket(&self) -> Ticket {
        self.ticket
    }

    pub fn recall(&self) -> Option<Arc<[u8]>> {
        let state = self.memory.0.lock();
        [false, true].iter().find_map(|is_unused| state.unnamed.get(&self.ticket.rank(*is_unused))).cloned()
    }
}

impl Drop for Forgettable {
    fn drop(&mut self) {
        let mut state = self.memory.0.lock();
        let text = [false, true].iter().find_map(|is_unused| state.unnamed.remove(&self.ticket.rank(*is_unused)));
        state.unnamed_bytes -= text.map_or(0, |text| text.len());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn memory(limit: usize) -> Arc<StatementMemory> {
        let memory = Arc::new(StatementMemory::default());
        memory.set_limit(limit);
        memory
    }

    #[test]
    fn text_that_has_run_is_forgotten_first_and_then_the_longest() {
        let memory = memory(100);
        let [used, long, short] = [10, 50, 30].map(|length| memory.keep_for_now(&vec![b'x'; length]));
        memory.mark_used(used.ticket());
        let kept = || [&used, &long, &short].map(|text| text.recall().is_some());
        let _first = memory.keep_for_now(&[b'y'; 15]);
        assert_eq!(kept(), [false, true, true]);
        let _second = memory.share(&[b'z'; 15], 0).unwrap();
        assert_eq!(kept(), [false, false, true]);
    }

    #[test]
    fn greedy_clients_leave_room_for_modest_ones_and_for_text_that_is_there() {
        let memory = memory(1600);
        let _all = memory.share(&[b'a'; 1200], MODEST).unwrap();
        assert!(memory.share(b"b", MODEST).is_none());
        assert!(memory.share(&[b'a'; 1200], MODEST).is_some() && memory.share(&[b'b'; 300], 0).is_some());
        assert!(memory.share(&[b'b'; 301], 0).is_none());
    }

    #[test]
    fn the_limit_holds_and_every_byte_comes_back() {
        for seed in 0..100 {
            let (mut rng, memory) = (fastrand::Rng::with_seed(seed), memory(1000));
            let (mut named, mut unnamed) = (Vec::new(), Vec::<Forgettable>::new());
            for _ in 0..200 {
                let text = vec![b'x'; 50 * rng.usize(..12)];
                match rng.u8(..5) {
                    0 => named.extend(memory.share(&text, rng.usize(..2 * MODEST))),
                    1 => unnamed.push(memory.keep_for_now(&text)),
                    2 => unnamed.last().iter().for_each(|text| memory.mark_used(text.ticket())),
                    3 => named.retain(|_| rng.bool()),
                    _ => unnamed.retain(|_| rng.bool()),
                }
                let distinct: std::collections::BTreeSet<_> = named.iter().map(|text| text.len()).collect();
                let recalled = unnamed.iter().filter_map(Forgettable::recall).map(|text| text.len());
                assert_eq!(memory.bytes(), recalled.chain(distinct).sum::<usize>(), "seed {seed}");
                assert!(memory.bytes() <= 1000, "seed {seed}");
            }
            drop((named, unnamed));
            assert_eq!(memory.bytes(), 0, "seed {seed}");
        }
    }
}
