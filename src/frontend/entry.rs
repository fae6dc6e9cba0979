//! One `[pools.NAME]` table as the directory knows it: which clients it is for, and whether it makes pools on demand.

use std::{any::TypeId, collections::BTreeSet, sync::Arc, time::Duration};

use super::{Route, auth::Grants};

pub struct PoolEntry {
    pub name: String,
    /// The name that clients ask for, or a pattern of such names.
    pub database: String,
    /// The type of its [`ProtocolPool`](super::ProtocolPool).
    pub protocol: TypeId,
    /// The pool that runs from the start. It is `None` if all are made on demand.
    pub route: Option<Arc<Route>>,
    pub rules: EntryRules,
}

#[derive(Debug, Clone, Default)]
pub struct EntryRules {
    /// An `auth_query` uses it, so only a grant of its very name leads to it.
    pub is_for_lookups: bool,
    /// Its backends log in as the client did, so every user has a pool of its own.
    pub is_per_user: bool,
    /// The users that have one anyway, for the sake of their own settings.
    pub own_pools: BTreeSet<String>,
    pub max_pools: usize,
    /// How long a pool that was made on demand is kept without a client.
    pub remove_after: Duration,
    /// The most clients that all pools of one database may have.
    pub max_db_clients: Option<usize>,
}

impl PoolEntry {
    pub fn is_pattern(&self) -> bool {
        self.database.contains('*')
    }

    /// Of the entries that fit a name, only those that are highest in this count.
    pub(super) fn rank(&self) -> usize {
        if self.is_pattern() { self.database.bytes().filter(|byte| *byte != b'*').count() } else { usize::MAX }
    }

    pub(super) fn is_visible_to(&self, user: Option<&Grants>) -> bool {
        !self.rules.is_for_lookups || user.is_some_and(|user| user.names(&self.name))
    }

    /// Where the entry's own name is the pattern, a grant is matched against the database. `user` is `None` for a
    /// client that did not authenticate.
    pub(super) fn is_granted(&self, database: &str, user: Option<&Grants>) -> bool {
        let name = if self.name.contains('*') { database } else { &self.name };
        self.is_visible_to(user) && user.is_none_or(|user| user.may_use(name))
    }

    /// Returns the name that the console shows for the pools of this database.
    pub(super) fn shown_name(&self, database: &str) -> String {
        match (self.is_pattern(), self.name.contains('*')) {
            (false, _) => self.name.clone(),
            (true, true) => database.to_owned(),
            (true, false) => format!("{}/{database}", self.name),
        }
    }
}
