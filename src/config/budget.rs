//! A pool's `budget` table.

use serde::Deserialize;

use super::{
    KeyError,
    values::{identifier, in_range},
};
use crate::{
    budget::Budget,
    credentials::{Conninfo, MAX_POOL_SIZE},
};

#[derive(Deserialize, Clone)]
#[serde(deny_unknown_fields, expecting = "a table, such as { name = \"orders\", connections = 200 }")]
pub struct BudgetTable {
    name: String,
    connections: usize,
    database: Option<String>,
}

impl BudgetTable {
    pub(super) fn resolve(&self, url: &Conninfo) -> Result<Budget, KeyError> {
        let follows_primary = url.wants_primary();
        if url.get("load_balance_hosts") == Some("random") || url.servers().len() > 1 && !follows_primary {
            return Err(KeyError::here(
                "a budget is kept on one server, and this pool may use several at once; give one host, or target_session_attrs=read-write, and no load_balance_hosts",
            ));
        }
        Ok(Budget {
            name: identifier("name", &self.name)?,
            connections: in_range("connections", self.connections, 2..=MAX_POOL_SIZE)?,
            database: self.database.as_deref().map(|name| identifier("database", name)).transpose()?,
        })
    }
}
