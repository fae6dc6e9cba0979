//! Finds the routines and relations that SQL names, so that their effects count as the statement's own.
//!
//! Only the last part of a name is compared. Overloads and namesakes in other schemas therefore share their effects.

use std::{
    collections::{HashMap, HashSet},
    hash::BuildHasher,
    sync::Arc,
};

use foldhash::fast::FixedState;

use super::{
    Effects, Flags,
    token::SqlToken::{self, Quoted, Symbol, Word},
};

pub type KeyMap<V> = HashMap<Key, V, FixedState>;

/// How SQL uses a name.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Use {
    Call,
    Read,
    /// A write reaches all that a read does, and also triggers, defaults and constraints.
    Write,
    /// `t.f` is almost always a column, but it calls `f(t)` if there is none.
    Attribute,
}

/// The hash of a name or an OID, with a [`Use`] in its lowest two bits.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(u64);

impl Key {
    /// All names that are not ASCII share one key, because their bytes depend on the client's encoding.
    pub fn of_name(name: &[u8], usage: Use) -> Self {
        Self(FixedState::default().hash_one(if name.is_ascii() { name } else { b"" })).used_as(usage)
    }

    pub fn of_oid(oid: u32, usage: Use) -> Self {
        Self(u64::from(oid) << 2).used_as(usage)
    }

    pub fn used_as(self, usage: Use) -> Self {
        Self(self.0 & !3 | usage as u64)
    }

    fn is_call(self) -> bool {
        self == self.used_as(Use::Call) || self == self.used_as(Use::Attribute)
    }
}

/// The routines and relations of one database whose code may leave state behind.
#[derive(Debug, Default)]
pub struct Suspects {
    /// A relation that has effects when it is read also has an entry for a write.
    pub by_key: KeyMap<Effects>,
    /// What any statement may do, through code that it need not name.
    pub always: Effects,
    /// What code that cannot be read may do. It includes every custom setting that some routine sets.
    pub anything: Effects,
    /// How often a poll has found suspects that clients may have run unseen. Each time, every backend must be reset.
    pub discoveries: u32,
    /// The last change was such a discovery, and all that clients had sent by then lay within the stated window.
    pub is_in_window: bool,
    /// The pool has replicas. So the scan says whether they could run SQL, and volatile routines are listed too.
    pub judges_reads: bool,
}

impl Suspects {
    pub fn is_empty(&self) -> bool {
        self.by_key.is_empty() && self.always == Effects::default() && !self.judges_reads
    }

    pub fn add_effects_of(&self, key: Key, effects: &mut Effects) {
        if let Some(found) = self.by_key.get(&key) {
            effects.include(found);
        }
    }
}

/// Collects the names in one piece of SQL: the suspect ones, or all of them if it has no [`Suspects`].
#[derive(Default)]
pub struct NameWatch {
    suspects: Option<Arc<Suspects>>,
    keys: HashSet<Key, FixedState>,
    /// The last token, if it would count as a call once a parenthesis follows.
    callee: Option<Key>,
    follows_dot: bool,
    /// The next name is that of a table or a routine's definition, so a parenthesis after it makes no call.
    names_next: bool,
    /// The last word was a part of such a name.
    is_in_definition: bool,
    writes: bool,
    has_index: bool,
}

impl NameWatch {
    pub fn for_suspects(suspects: Arc<Suspects>) -> Self {
        Self { suspects: Some(suspects), ..Self::default() }
    }

    /// Returns an empty watch of the same kind, for code within a string.
    pub fn nested(&self) -> Self {
        Self { suspects: self.suspects.clone(), ..Self::default() }
    }

    pub fn needs_next_symbol(&self) -> bool {
        self.callee.is_some() || self.follows_dot || self.names_next
    }

    pub fn feed(&mut self, token: SqlToken) {
        let (callee, follows_dot) = (self.callee.take(), std::mem::take(&mut self.follows_dot));
        let names_next = std::mem::take(&mut self.names_next);
        match token {
            Symbol(b'(') => self.keys.extend(callee),
            Symbol(b'.') => self.follows_dot = true,
            Word(name) | Quoted(name) => {
                self.writes |= token == Word(name) && is_write(name);
                self.has_index |= token == Word(b"index");
                let call = Key::of_name(name, Use::Call);
                let is_defined = if follows_dot { self.is_in_definition } else { names_next };
                self.callee = (!is_defined && self.is_wanted(call)).then_some(call);
                self.keys.extend(self.callee.filter(|_| follows_dot).map(|key| key.used_as(Use::Attribute)));
                (self.is_in_definition, self.names_next) = (is_defined, token == Word(name) && precedes_name(name));
                if self.is_wanted(call.used_as(Use::Write)) {
                    self.keys.insert(call.used_as(Use::Read));
                }
            }
            _ => {}
        }
    }

    fn is_wanted(&self, key: Key) -> bool {
        self.suspects.as_ref().is_none_or(|suspects| suspects.by_key.contains_key(&key))
    }

    pub fn merge(&mut self, other: Self) {
        self.keys.extend(other.keys);
        self.writes |= other.writes;
        self.has_index |= other.has_index;
    }

    pub fn keys(&self) -> impl Iterator<Item = Key> {
        self.keys.iter().map(|key| if self.writes && !key.is_call() { key.used_as(Use::Write) } else { *key })
    }

    /// Adds the effects of the suspects that were named.
    pub fn add_effects(&self, effects: &mut Effects) {
        let Some(suspects) = &self.suspects else { return };
        self.keys().for_each(|key| suspects.add_effects_of(key, effects));
        effects.include(&suspects.always);
        if self.has_index && self.keys.iter().any(|key| key.is_call()) {
            effects.flags |= Flags::DDL;
        }
        if effects.runs_unknown_code() {
            effects.include(&suspects.anything);
        }
    }
}

fn precedes_name(word: &[u8]) -> bool {
    matches!(word, b"into" | b"table" | b"copy" | b"references" | b"exists" | b"function" | b"procedure" | b"routine")
}

fn is_write(word: &[u8]) -> bool {
    matches!(word, b"insert" | b"update" | b"delete" | b"merge" | b"copy" | b"truncate")
        || matches!(word, b"alter" | b"refresh" | b"reindex" | b"cluster" | b"vacuum" | b"analyze" | b"analyse")
}
