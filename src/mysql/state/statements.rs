//! One client's prepared statements, under the ids that leasepool has given them.

use std::{collections::BTreeSet, sync::Arc};

use foldhash::HashMap;

use super::{Name, Settings};
use crate::{
    frontend::SharedText,
    mysql::{
        sql::{Dialect, Scan},
        wire::MyError,
    },
};

/// What remembering a statement costs, besides its text and the types of its parameters.
const OVERHEAD_BYTES: usize = 192;
/// MariaDB takes this id for the statement that was prepared last.
const LAST_PREPARED: u32 = u32::MAX;

#[derive(Debug)]
pub struct Statement {
    /// `None` if there was no room for it. The statement then exists on one backend only.
    pub text: Option<SharedText>,
    /// Its key in a [`StatementCache`](super::StatementCache).
    pub key: u128,
    /// The key is this statement's alone.
    pub is_private: bool,
    /// The client's settings when it was prepared.
    pub settings: Arc<Settings>,
    pub dialect: Dialect,
    pub scan: Scan,
    /// The version of the suspects that `scan` is for.
    pub scanned_for: u32,
    pub parameters: usize,
    /// The types that the client last sent. It may leave them out when it runs the statement again.
    pub types: Vec<u8>,
    /// Long data gets no reply, so its error waits here for the execute.
    pub failure: Option<Box<MyError>>,
}

#[derive(Debug, Default)]
pub struct Statements {
    by_id: HashMap<u32, Statement>,
    last_id: u32,
    /// Zero if the last prepare has failed.
    last_prepared: u32,
    bytes: usize,
}

impl Statement {
    pub fn cost_of(text_bytes: usize, parameters: usize) -> usize {
        OVERHEAD_BYTES + text_bytes + 2 * parameters
    }

    /// Returns the user variables whose types it has kept from its prepare. Only MySQL does that.
    pub fn mentioned(&self) -> Option<&BTreeSet<Name>> {
        self.scan.traces.as_ref().filter(|_| !self.dialect.is_mariadb).map(|traces| &traces.mentioned)
    }

    fn cost(&self) -> usize {
        self.text.as_ref().map_or(0, |text| Self::cost_of(text.len(), self.parameters))
    }
}

impl Statements {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn begin_prepare(&mut self) {
        self.last_prepared = 0;
    }

    /// Returns the statement's id.
    pub fn insert(&mut self, statement: Statement) -> u32 {
        // Some drivers read an id as a signed number.
        let next = |id: &u32| Some(id % i32::MAX as u32 + 1);
        let mut ids = std::iter::successors(next(&self.last_id), next);
        let id = ids.find(|id| !self.by_id.contains_key(id)).unwrap_or_default();
        (self.last_id, self.last_prepared, self.bytes) = (id, id, self.bytes + statement.cost());
        self.by_id.insert(id, statement);
        id
    }

    #[inline]
    pub fn resolve(&self, id: u32) -> u32 {
        if id == LAST_PREPARED { self.last_prepared } else { id }
    }

    #[inline]
    pub fn get(&self, id: u32) -> Option<&Statement> {
        self.by_id.get(&id)
    }

    #[inline]
    pub fn get_mut(&mut self, id: u32) -> Option<&mut Statement> {
        self.by_id.get_mut(&id)
    }

    pub fn remove(&mut self, id: u32) {
        self.bytes -= self.by_id.remove(&id).map_or(0, |statement| statement.cost());
        if self.by_id.len() < self.by_id.capacity() / 8 {
            self.by_id.shrink_to_fit();
        }
    }

    /// Ids are not used again, so that a client that keeps an old one gets an error.
    pub fn clear(&mut self) {
        *self = Self { last_id: self.last_id, ..Self::default() };
    }
}
