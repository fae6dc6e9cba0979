//! Stores the text of all clients' prepared statements, within one memory limit for the whole pooler.
//!
//! A named statement's text stays until it is closed, and clients with the same text share one copy. A large
//! unnamed statement's text takes what room is left and may be evicted, since few are ever used twice.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
    ops::Deref,
    sync::Arc,
};

use parking_lot::Mutex;

pub const DEFAULT_STATEMENT_BYTES: usize = 64 << 20;
/// A client with at most this many bytes of statements may use a reserve that clients with more cannot fill.
const SMALL_CLIENT_BYTES: usize = 128 * 1024;

#[derive(Debug)]
pub struct StatementTextStore(Mutex<Texts>);

#[derive(Debug, Default)]
struct Texts {
    limit: usize,
    /// Each text is stored with the number of statements that share it.
    named: HashMap<u128, (Arc<[u8]>, usize)>,
    named_bytes: usize,
    unnamed: BTreeMap<EvictionOrder, Arc<[u8]>>,
    unnamed_bytes: usize,
    last_number: u64,
}

/// Texts are evicted in ascending order: those that have run before those that have not, then the
/// longest, then the oldest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct EvictionOrder {
    is_unused: bool,
    length: Reverse<usize>,
    number: u64,
}

/// A named statement's text.
#[derive(Debug)]
pub struct SharedText {
    text: Arc<[u8]>,
    fingerprint: u128,
    store: Arc<StatementTextStore>,
}

/// A handle to a large unnamed statement's text, which the store may evict when it needs the room.
#[derive(Debug)]
pub struct EvictableText {
    id: TextId,
    store: Arc<StatementTextStore>,
}

/// Identifies an [`EvictableText`] without keeping it in the store.
#[derive(Debug, Clone, Copy)]
pub struct TextId {
    length: usize,
    number: u64,
}

impl TextId {
    fn order(self, is_unused: bool) -> EvictionOrder {
        EvictionOrder { is_unused, length: Reverse(self.length), number: self.number }
    }
}

impl Default for StatementTextStore {
    fn default() -> Self {
        Self(Mutex::new(Texts { limit: DEFAULT_STATEMENT_BYTES, ..Texts::default() }))
    }
}

impl StatementTextStore {
    pub fn set_limit(&self, limit: usize) {
        let mut state = self.0.lock();
        state.limit = limit;
        state.evict_over_limit();
    }

    pub fn bytes(&self) -> usize {
        let state = self.0.lock();
        state.named_bytes + state.unnamed_bytes
    }

    /// Stores a named statement's text, or shares the copy that is already there. `spent` is what the client's
    /// statements already cost. Returns `None` if there is no room for this client.
    pub fn share(self: &Arc<Self>, text: &[u8], spent: usize) -> Option<SharedText> {
        let fingerprint = fingerprint([text]);
        let mut state = self.0.lock();
        if !state.named.contains_key(&fingerprint) {
            // Named statements may never fill the whole store, so that large unnamed statements keep working.
            let sixteenths = if spent + text.len() <= SMALL_CLIENT_BYTES { 15 } else { 12 };
            if state.named_bytes + text.len() > state.limit / 16 * sixteenths {
                return None;
            }
            state.named_bytes += text.len();
            state.evict_over_limit();
        }
        let (text, users) = state.named.entry(fingerprint).or_insert_with(|| (text.into(), 0));
        *users += 1;
        Some(SharedText { text: text.clone(), fingerprint, store: self.clone() })
    }

    pub fn insert_evictable(self: &Arc<Self>, text: &[u8]) -> EvictableText {
        let text: Arc<[u8]> = text.into();
        let mut state = self.0.lock();
        state.last_number += 1;
        let id = TextId { length: text.len(), number: state.last_number };
        state.unnamed_bytes += text.len();
        state.unnamed.insert(id.order(true), text);
        state.evict_over_limit();
        EvictableText { id, store: self.clone() }
    }

    pub fn mark_used(&self, id: TextId) {
        let mut state = self.0.lock();
        if let Some(text) = state.unnamed.remove(&id.order(true)) {
            state.unnamed.insert(id.order(false), text);
        }
    }
}

impl Texts {
    fn evict_over_limit(&mut self) {
        while self.named_bytes + self.unnamed_bytes > self.limit
            && let Some((_, text)) = self.unnamed.pop_first()
        {
            self.unnamed_bytes -= text.len();
        }
    }
}

impl SharedText {
    pub fn fingerprint(&self) -> u128 {
        self.fingerprint
    }
}

impl Deref for SharedText {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.text
    }
}

impl Drop for SharedText {
    fn drop(&mut self) {
        let mut state = self.store.0.lock();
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

impl EvictableText {
    pub fn id(&self) -> TextId {
        self.id
    }

    pub fn get(&self) -> Option<Arc<[u8]>> {
        let state = self.store.0.lock();
        [false, true].iter().find_map(|is_unused| state.unnamed.get(&self.id.order(*is_unused))).cloned()
    }
}

impl Drop for EvictableText {
    fn drop(&mut self) {
        let mut state = self.store.0.lock();
        let text = [false, true].iter().find_map(|is_unused| state.unnamed.remove(&self.id.order(*is_unused)));
        state.unnamed_bytes -= text.map_or(0, |text| text.len());
    }
}

/// Hashes the parts, or returns zero if there are none. Clients with equal hashes share statements and settings, so the
/// hash is cryptographic: no client must be able to craft a collision.
pub fn fingerprint<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> u128 {
    let mut parts = parts.into_iter().peekable();
    if parts.peek().is_none() {
        return 0;
    }
    let mut digest = aws_lc_rs::digest::Context::new(&aws_lc_rs::digest::SHA256);
    for part in parts {
        digest.update(&part.len().to_le_bytes());
        digest.update(part);
    }
    digest.finish().as_ref().first_chunk().map_or(0, |half| u128::from_le_bytes(*half))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn store(limit: usize) -> Arc<StatementTextStore> {
        let store = Arc::new(StatementTextStore::default());
        store.set_limit(limit);
        store
    }

    #[test]
    fn text_that_has_run_is_forgotten_first_and_then_the_longest() {
        let store = store(100);
        let [used, long, short] = [10, 50, 30].map(|length| store.insert_evictable(&vec![b'x'; length]));
        store.mark_used(used.id());
        let kept = || [&used, &long, &short].map(|text| text.get().is_some());
        let _first = store.insert_evictable(&[b'y'; 15]);
        assert_eq!(kept(), [false, true, true]);
        let _second = store.share(&[b'z'; 15], 0).unwrap();
        assert_eq!(kept(), [false, false, true]);
    }

    #[test]
    fn greedy_clients_leave_room_for_modest_ones_and_for_text_that_is_there() {
        let store = store(1600);
        let _all = store.share(&[b'a'; 1200], SMALL_CLIENT_BYTES).unwrap();
        assert!(store.share(b"b", SMALL_CLIENT_BYTES).is_none());
        assert!(store.share(&[b'a'; 1200], SMALL_CLIENT_BYTES).is_some() && store.share(&[b'b'; 300], 0).is_some());
        assert!(store.share(&[b'b'; 301], 0).is_none());
    }

    #[test]
    fn the_limit_holds_and_every_byte_comes_back() {
        for seed in 0..100 {
            let (mut rng, store) = (fastrand::Rng::with_seed(seed), store(1000));
            let (mut named, mut unnamed) = (Vec::new(), Vec::<EvictableText>::new());
            for _ in 0..200 {
                let text = vec![b'x'; 50 * rng.usize(..12)];
                match rng.u8(..5) {
                    0 => named.extend(store.share(&text, rng.usize(..2 * SMALL_CLIENT_BYTES))),
                    1 => unnamed.push(store.insert_evictable(&text)),
                    2 => unnamed.last().iter().for_each(|text| store.mark_used(text.id())),
                    3 => named.retain(|_| rng.bool()),
                    _ => unnamed.retain(|_| rng.bool()),
                }
                let distinct: std::collections::BTreeSet<_> = named.iter().map(|text| text.len()).collect();
                let recalled = unnamed.iter().filter_map(EvictableText::get).map(|text| text.len());
                assert_eq!(store.bytes(), recalled.chain(distinct).sum::<usize>(), "seed {seed}");
                assert!(store.bytes() <= 1000, "seed {seed}");
            }
            drop((named, unnamed));
            assert_eq!(store.bytes(), 0, "seed {seed}");
        }
    }
}
