//! The keys under which SQL reaches stored code, and what that code does.
//!
//! Only the last part of a name is compared, so namesakes in other databases share their effects.

use std::{collections::HashMap, hash::BuildHasher};

use foldhash::fast::FixedState;

use super::Scan;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Use {
    Read,
    /// A write reaches all that a read does, and triggers too.
    Write,
    Function,
    Procedure,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(u64, pub Use);

impl Key {
    /// `name` is in lower case. All names that are not ASCII share one key, since their bytes depend on the encoding.
    #[inline]
    pub fn new(name: &[u8], usage: Use) -> Self {
        Self(FixedState::default().hash_one(if name.is_ascii() { name } else { b"" }), usage)
    }

    #[inline]
    pub fn used_as(self, usage: Use) -> Self {
        Self(self.0, usage)
    }

    pub fn bit(self) -> u64 {
        1 << (self.0 % 64)
    }
}

#[derive(Debug, Default)]
pub struct Suspects {
    /// Every routine has an entry. A table or a view has one only if it leads to code.
    pub by_key: HashMap<Key, Scan, FixedState>,
    /// The operator has declared all code harmless.
    pub is_all_harmless: bool,
    /// It grows with each change.
    pub version: u32,
    /// It grows when code turns out to have left state that nobody has looked for.
    pub discoveries: u32,
}
