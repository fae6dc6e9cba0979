//! The prepared statements that exist on one backend, by the ids that the server has given them.
//!
//! Clients share a statement, except while it has long data or an open cursor. It is then held for one client's
//! statement, and so is one whose text could not be remembered.

use foldhash::{HashMap, fast::RandomState};
use lru::LruCache;

use crate::mysql::wire::{command, write_command};

#[derive(Debug)]
pub struct StatementCache {
    /// The key is a [`Statement`](super::Statement)'s.
    shared: LruCache<u128, u32, RandomState>,
    /// The key is the id by which the client knows the statement.
    held: HashMap<u32, u32>,
    /// These are closed before the next prepare, so that they never cost a write of their own.
    unwanted: Vec<u32>,
}

impl Default for StatementCache {
    fn default() -> Self {
        Self {
            shared: LruCache::unbounded_with_hasher(RandomState::default()),
            held: HashMap::default(),
            unwanted: Vec::new(),
        }
    }
}

impl StatementCache {
    #[inline]
    pub fn holds_any(&self) -> bool {
        !self.held.is_empty()
    }

    #[inline]
    pub fn held_for(&self, client_id: u32) -> Option<u32> {
        if self.held.is_empty() { None } else { self.held.get(&client_id).copied() }
    }

    #[inline]
    pub fn find(&mut self, client_id: u32, key: u128) -> Option<u32> {
        self.held_for(client_id).or_else(|| self.shared.get(&key).copied())
    }

    pub fn share(&mut self, key: u128, server_id: u32) {
        self.unwanted.extend(self.shared.put(key, server_id));
    }

    pub fn hold_new(&mut self, client_id: u32, server_id: u32) {
        self.held.insert(client_id, server_id);
    }

    pub fn hold(&mut self, client_id: u32, key: u128) {
        if self.held_for(client_id).is_none() {
            self.held.extend(self.shared.pop(&key).map(|server_id| (client_id, server_id)));
        }
    }

    /// Shares a held statement again under `key`. With no key, it may have state left, and will be closed.
    pub fn let_go(&mut self, client_id: u32, key: Option<u128>) {
        match (self.held.remove(&client_id), key) {
            (Some(server_id), Some(key)) => self.share(key, server_id),
            (server_id, _) => self.unwanted.extend(server_id),
        }
    }

    /// Writes the closes that leave at most `kept` shared statements.
    pub fn write_closes(&mut self, kept: usize, out: &mut Vec<u8>) {
        while self.shared.len() > kept {
            self.unwanted.extend(self.shared.pop_lru().map(|(_, server_id)| server_id));
        }
        self.unwanted.drain(..).for_each(|server_id| write_command(out, command::STMT_CLOSE, &server_id.to_le_bytes()));
    }

    /// Makes room on a server that has reached `max_prepared_stmt_count`.
    pub fn evict_all(&mut self) {
        self.unwanted.extend(self.shared.iter().map(|(_, server_id)| *server_id));
        self.shared.clear();
    }

    pub fn has_shared(&self) -> bool {
        !self.shared.is_empty()
    }
}
