//! A pool's `budget`.

use serde::Deserialize;

use super::{
    Mistake,
    values::{identifier, in_range},
};
use crate::{
    credentials::{Conninfo, LARGEST_POOL},
    pool::Budget,
};

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table, such as { name = \"orders\", connections = 200 }")]
pub struct BudgetTable {
    name: String,
    connections: usize,
    database: Option<String>,
}

impl BudgetTable {
    pub(super) fn resolve(&self, url: &Conninfo) -> Result<Budget, Mistake> {
        if url.get("load_balance_hosts") == Some("random") || url.get("target_session_attrs") == Some("prefer-standby")
        {
            return Err(Mistake::here(
                "a budget is kept on one server, and load_balance_hosts or prefer-standby spreads this pool over several; remove either",
            ));
        }
        Ok(Budget {
            name: identifier("name", &self.name)?,
            connections: in_range("connections", self.connections, 2..=LARGEST_POOL)?,
            database: self.database.as_deref().map(|name| identifier("database", name)).transpose()?,
        })
    }
}
