//! The prepared statements that exist on one backend.
//!
//! Clients share a statement, except while it has long data or an open cursor. It is then held for one client's
//! statement, and so is one whose text could not be remembered.

use foldhash::{HashMap, fast::RandomState};
use lru::LruCache;

use super::Statement;
use crate::mysql::wire::{command, write_command};

#[derive(Debug)]
pub struct StatementCache {
    /// The key is a [`Statement`]'s.
    shared: LruCache<u128, Entry, RandomState>,
    /// The key is the id by which the client knows the statement.
    held: HashMap<u32, Entry>,
    /// These are closed before the next prepare, so that they never cost a write of their own.
    unwanted: Vec<u32>,
}

#[derive(Debug)]
struct Entry {
    server_id: u32,
    /// The kind of value that each parameter has had, or none before the first execute. Once MySQL has had a number
    /// for a parameter, it casts later strings to numbers, so a statement is shared only for the same kinds.
    kinds: Vec<Option<Kind>>,
}

/// A type, but for its width, and whether it is unsigned.
type Kind = (u8, bool);
const NULL: u8 = 6;

/// Takes the two bytes of each parameter's type in an execute. NULL goes with any kind.
#[inline]
fn kinds_of(types: &[u8]) -> impl Iterator<Item = Option<Kind>> {
    const TINY: u8 = 1;
    const INTEGERS: [u8; 5] = [TINY, 2, 3, 8, 9];
    let kind = |&[own, flags]: &[u8; 2]| {
        (own != NULL).then_some((if INTEGERS.contains(&own) { TINY } else { own }, flags != 0))
    };
    types.as_chunks().0.iter().map(kind)
}

impl Entry {
    fn new(server_id: u32) -> Self {
        Self { server_id, kinds: Vec::new() }
    }

    #[inline]
    fn takes(&self, types: &[u8]) -> bool {
        let agrees = |(had, new): (&Option<Kind>, Option<Kind>)| had.zip(new).is_none_or(|(had, new)| had == new);
        self.kinds.is_empty() || !types.is_empty() && self.kinds.iter().zip(kinds_of(types)).all(agrees)
    }
}

impl Default for StatementCache {
    fn default() -> Self {
        let shared = LruCache::unbounded_with_hasher(RandomState::default());
        Self { shared, held: HashMap::default(), unwanted: Vec::new() }
    }
}

impl StatementCache {
    #[inline]
    pub fn holds_any(&self) -> bool {
        !self.held.is_empty()
    }

    #[inline]
    pub fn is_held_for(&self, client_id: u32) -> bool {
        self.held.contains_key(&client_id)
    }

    /// Returns the server's id of a statement that can stand for the client's.
    #[inline]
    pub fn find(&mut self, client_id: u32, statement: &Statement) -> Option<u32> {
        let shared = self.shared.get(&statement.key).filter(|entry| entry.takes(&statement.types));
        self.held.get(&client_id).or(shared).map(|entry| entry.server_id)
    }

    #[inline]
    pub fn note_execute(&mut self, client_id: u32, statement: &Statement) {
        let Some(entry) = self.held.get_mut(&client_id).or_else(|| self.shared.peek_mut(&statement.key)) else {
            return;
        };
        entry.kinds.resize(statement.parameters, None);
        // A held statement may have had two kinds. No other client's type is then like it.
        let merge = |had: Option<Kind>, new: Kind| if had.is_none_or(|had| had == new) { new } else { (NULL, false) };
        for (had, new) in entry.kinds.iter_mut().zip(kinds_of(&statement.types)) {
            *had = new.map(|new| merge(*had, new)).or(*had);
        }
    }

    pub fn share_new(&mut self, key: u128, server_id: u32) {
        self.share(key, Entry::new(server_id));
    }

    fn share(&mut self, key: u128, entry: Entry) {
        self.unwanted.extend(self.shared.put(key, entry).map(|old| old.server_id));
    }

    pub fn hold_new(&mut self, client_id: u32, server_id: u32) {
        self.held.insert(client_id, Entry::new(server_id));
    }

    pub fn hold(&mut self, client_id: u32, key: u128) {
        if !self.is_held_for(client_id) {
            self.held.extend(self.shared.pop(&key).map(|entry| (client_id, entry)));
        }
    }

    /// Shares a held statement again under `key`. With no key, it may have state left, and will be closed.
    pub fn let_go(&mut self, client_id: u32, key: Option<u128>) {
        match (self.held.remove(&client_id), key) {
            (Some(entry), Some(key)) => self.share(key, entry),
            (entry, _) => self.unwanted.extend(entry.map(|entry| entry.server_id)),
        }
    }

    /// Writes the closes that leave at most `kept` shared statements.
    pub fn write_closes(&mut self, kept: usize, out: &mut Vec<u8>) {
        self.evict_down_to(kept);
        self.unwanted.drain(..).for_each(|server_id| write_command(out, command::STMT_CLOSE, &server_id.to_le_bytes()));
    }

    /// Returns whether it has evicted any.
    pub fn evict_down_to(&mut self, kept: usize) -> bool {
        let count = self.shared.len().saturating_sub(kept);
        self.unwanted.extend((0..count).filter_map(|_| Some(self.shared.pop_lru()?.1.server_id)));
        count > 0
    }
}
