//! Runs the SQL that the config gives: `connect_query` and `auth_query`.

use std::collections::BTreeMap;

use super::{Backend, ScriptError};
use crate::{
    frontend::{LookupError, LookupResult},
    postgres::{
        sql::{self, IDENTITIES},
        wire::{Script, Violation, write},
    },
};

const SET_IN_SESSION: &str = "SELECT pg_catalog.convert_to(pg_catalog.lower(name), pg_catalog.getdatabaseencoding()) \
    FROM pg_catalog.pg_settings WHERE source OPERATOR(pg_catalog.=) 'session' AND name OPERATOR(pg_catalog.!~) '^transaction_'";
const VALUE: &str = "SELECT pg_catalog.convert_to(pg_catalog.current_setting(\
    pg_catalog.convert_from($1, pg_catalog.getdatabaseencoding()), true), pg_catalog.getdatabaseencoding())";

type Values = BTreeMap<Box<[u8]>, Box<[u8]>>;

impl Backend {
    /// Returns the settings that the query has changed, so that they can be put back after each reset.
    pub(super) async fn run_connect_query(&mut self, query: &str) -> Result<Values, ScriptError> {
        // `pg_settings` lists neither who the session acts as, nor custom settings.
        let mut effects = sql::scan(query.as_bytes(), self.server.parameters.dialect);
        effects.guess_from(query.as_bytes());
        let mut names: Vec<Box<[u8]>> = effects.settings.into_iter().chain(IDENTITIES.map(Box::from)).collect();
        let before = self.values_of(&names).await?;
        self.run_simple_query(query).await?;
        if self.server.is_in_transaction() {
            return Err(Violation("connect_query has left a transaction open").into());
        }
        names.extend(self.run(|script| script.run(SET_IN_SESSION)).await?.into_iter().flatten().map(Box::from));
        let mut changed = self.values_of(&names).await?;
        changed.retain(|name, value| before.get(name) != Some(value));
        Ok(changed)
    }

    async fn values_of(&mut self, names: &[Box<[u8]>]) -> Result<Values, ScriptError> {
        let ask = |script: &mut Script| {
            script.prepare(VALUE, 1);
            names.iter().for_each(|name| script.execute(&[name]));
        };
        let values = names.iter().zip(self.run(ask).await?);
        Ok(values.filter_map(|(name, value)| Some((name.clone(), value?.into()))).collect())
    }

    /// The query gets the user's name as `$1`, and returns no row or one with a name and a password.
    pub async fn look_up(&mut self, query: &str, user: &str) -> LookupResult {
        let failed = |error: ScriptError| LookupError::Failed(error.to_string());
        // What a client has set must not decide what the query reads.
        if self.server.has_served {
            self.reset().await.map_err(failed)?;
        }
        let ask = |script: &mut Script| {
            script.prepare_own(query, write::NO_TYPES);
            script.execute(&[user.as_bytes()]);
        };
        match self.run_for_columns(2, ask).await.as_deref() {
            Ok([] | [None, _]) => Ok(None),
            Ok([Some(_), password]) => Ok(Some(password.clone().and_then(|text| String::from_utf8(text).ok()))),
            Ok(_) => Err(LookupError::Failed("it must return at most one row, with a name and a password".into())),
            // A function may raise an error of its own for a name that it does not know.
            Err(error) if error.to_pg_error().code.starts_with("P0") => Ok(None),
            Err(error) => Err(LookupError::Failed(error.to_string())),
        }
    }
}
