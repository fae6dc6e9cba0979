//! A client's prepared statements, remembered so that they can be prepared again on any backend.

use std::{
    collections::{HashMap, HashSet},
    hash::{BuildHasher, Hash, Hasher},
    ops::Deref,
    sync::Arc,
};

use foldhash::quality::FixedState;

use super::{Parameters, StatementTextStore, fingerprint};
use crate::frontend::{EvictableText, SharedText};
use crate::postgres::{
    sql::{self, Effects, Flags, Name, NameUse, Suspects},
    wire::{Fields, Violation},
};

/// The bytes that each remembered statement is charged in addition to its text.
const OVERHEAD: usize = 256;
const MAX_EXPANSIONS: usize = 4096;
/// The SQL of one prepared statement names at most two statements: itself and one other.
const MAX_INNER: usize = 2;

#[derive(Debug)]
pub enum StatementText {
    /// The text of an unnamed statement, or the start of that text.
    Inline(Vec<u8>),
    Shared(SharedText),
}

impl Default for StatementText {
    fn default() -> Self {
        Self::Inline(Vec::new())
    }
}

impl Deref for StatementText {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Inline(text) => text,
            Self::Shared(text) => text,
        }
    }
}

#[derive(Debug, Default)]
pub struct Statement {
    pub sql: StatementText,
    /// The full text and declared types of a large unnamed Parse, of which `sql` and `types` may hold only a part.
    pub whole: Option<EvictableText>,
    /// The parameter types. They are the declared ones until the server says how it resolved them.
    pub types: Vec<u8>,
    pub has_resolved_types: bool,
    /// The [`row_shape`] of the statement's result, once the server has described it. Zero means that it has no rows.
    pub columns: Option<u64>,
    pub effects: Effects,
    /// The ParameterStatus values that the client had been sent when it parsed this statement.
    pub parsed_under: Option<Arc<Parameters>>,
}

#[derive(Debug)]
pub struct NamedStatement {
    pub statement: Statement,
    key: u128,
    /// The fingerprint of the literal settings at the time of the Parse, or `None` if they were not known.
    literals: Option<u128>,
    /// This is mixed into the cache key when the statement must not be shared.
    salt: u128,
    /// While the Parse is unanswered, this holds the number of its internal name and the number of its batch.
    pub pending: Option<(u64, u64)>,
    /// The client has sent a Close for this statement, and the server has not answered yet.
    pub is_closing: bool,

    cost: usize,
}

impl NamedStatement {
    pub fn new(statement: Statement, literals: Option<u128>) -> Self {
        let text = match &statement.sql {
            StatementText::Inline(text) => fingerprint([&text[..]]),
            StatementText::Shared(text) => text.fingerprint(),
        };
        let key = fingerprint([&text.to_le_bytes()[..], &statement.types, &literals.unwrap_or(0).to_le_bytes()]);
        let cost = statement.sql.len() + statement.types.len() + OVERHEAD;
        Self { statement, key, literals, salt: fastrand::u128(..), pending: None, is_closing: false, cost }
    }

    /// Returns the statement's key in a backend's cache, given the fingerprints of the client's current settings.
    ///
    /// The server may analyse a statement again at any use, under the settings of that moment. So a
    /// client whose settings have changed since the Parse must have a copy of its own.
    pub fn key(&self, literals: Option<u128>, name_lookup: u128) -> u128 {
        self.shared_key(name_lookup).filter(|_| self.literals == literals).unwrap_or(self.key ^ self.salt)
    }

    pub fn shared_key(&self, name_lookup: u128) -> Option<u128> {
        self.literals.map(|_| self.key ^ name_lookup)
    }
}

impl Statement {
    /// Returns the parameter types that the server would report for this statement, if they are known.
    pub fn known_types(&self) -> Option<&[u8]> {
        (self.has_resolved_types || self.whole.is_none() && !self.sql.contains(&b'$')).then_some(&self.types)
    }

    /// Finds the statement's effects anew, because the suspects have changed.
    pub fn scan_again(&mut self, suspects: Option<&Arc<Suspects>>) {
        let dialect = self.parsed_under.as_ref().map(|parameters| parameters.dialect).unwrap_or_default();
        match self.whole.as_ref().map(EvictableText::get) {
            None => self.effects = sql::scan_with(&self.sql, dialect, suspects),
            Some(Some(whole)) => {
                self.effects = sql::scan_with(Fields(&whole).text().unwrap_or_default(), dialect, suspects)
            }
            Some(None) => suspects.iter().for_each(|suspects| _ = self.effects.include(&suspects.anything)),
        }
    }

    pub fn resolve_types(&mut self, description: &[u8]) {
        description.clone_into(&mut self.types);
        self.has_resolved_types = true;
    }

    /// Returns a hash that is equal for two statements with the same parameter types and the same result columns.
    pub fn shape(&self) -> u64 {
        Self::shape_of(&self.types, self.columns)
    }

    pub fn shape_of(types: &[u8], columns: Option<u64>) -> u64 {
        FixedState::default().hash_one((types, columns))
    }
}

/// Hashes what PostgreSQL compares before it refuses a cached plan: column names, types and typmods.
pub fn row_shape(description: &[u8]) -> Result<u64, Violation> {
    let (mut fields, mut hasher) = (Fields(description), FixedState::default().build_hasher());
    for _ in 0..fields.count()? {
        let name = fields.text()?;
        let (_table_and_column, type_and_typmod, _format) = (fields.bytes(6)?, fields.bytes(10)?, fields.bytes(2)?);
        // A non-ASCII column name is left out, because its bytes depend on the client's encoding.
        (name.is_ascii().then_some(name), type_and_typmod).hash(&mut hasher);
    }
    Ok(hasher.finish() | 1)
}

#[derive(Debug, Default)]
pub struct Statements {
    named: HashMap<Name, Box<NamedStatement>>,
    /// The statements that exist on the pinned backend under the client's own names. They come from SQL's PREPARE, or
    /// from a Parse that was too large to remember.
    native: HashSet<Name>,
    cost: usize,
}

impl Statements {
    pub fn get(&self, name: &[u8]) -> Option<&NamedStatement> {
        self.named.get(name).map(|named| &**named)
    }

    pub fn get_mut(&mut self, name: &[u8]) -> Option<&mut NamedStatement> {
        self.named.get_mut(name).map(|named| &mut **named)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Statement> {
        self.named.values_mut().map(|named| &mut named.statement)
    }

    /// Adds the effects of each prepared statement that the SQL runs with EXECUTE, in the order in which they run.
    #[inline]
    pub fn expand(&self, mut effects: Effects) -> Effects {
        if effects.statements.is_empty() {
            return effects;
        }
        let mut unread = std::mem::take(&mut effects.statements);
        unread.reverse();
        // The number of expansions is limited, because a statement may execute itself.
        let mut expansions = 0..MAX_EXPANSIONS;
        while let Some((usage, name)) = unread.pop() {
            effects.add_statement(usage, &name);
            // A statement that is not remembered may be of any kind.
            if usage == NameUse::Execute && self.get(&name).is_none() {
                effects.flags |= Flags::COPIES;
            }
            if let Some(named) = self.get(&name).filter(|_| usage == NameUse::Execute && expansions.next().is_some()) {
                let inner = &named.statement.effects;
                effects.absorb_unbound(inner);
                unread.extend(inner.statements.iter().take(MAX_INNER).rev().cloned());
            }
        }
        effects
    }

    /// Puts the text in the store that all clients share. Returns `None` if the store has no room for it.
    pub fn share_text(&self, text: &[u8], store: &Arc<StatementTextStore>) -> Option<StatementText> {
        store.share(text, self.cost).map(StatementText::Shared)
    }

    /// Whether a Parse of this length may be remembered under `name`.
    pub fn can_remember(&self, name: &[u8], length: usize, budget: usize) -> bool {
        self.cost + length + OVERHEAD <= budget && !self.native.contains(name)
    }

    pub fn insert(&mut self, name: &[u8], named: NamedStatement) {
        self.cost += named.cost;
        self.named.insert(name.into(), Box::new(named));
    }

    pub fn remove(&mut self, name: &[u8]) {
        self.cost -= self.named.remove(name).map_or(0, |named| named.cost);
        self.cost -= usize::from(self.native.remove(name)) * OVERHEAD;
    }

    /// Records that the backend has a statement under the client's own name. Once the client is over its budget, no
    /// name needs recording, because every named Parse is then forwarded unchanged.
    pub fn note_native(&mut self, name: &[u8], budget: usize) {
        if self.cost <= budget && self.native.insert(name.into()) {
            self.cost += OVERHEAD;
        }
    }

    pub fn is_native(&self, name: &[u8]) -> bool {
        self.native.contains(name)
    }

    pub fn forget_native(&mut self) {
        self.cost -= std::mem::take(&mut self.native).len() * OVERHEAD;
    }
}
