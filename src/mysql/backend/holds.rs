//! Asks whether a client still has the state that cannot move, and reads its dynamic SQL.

use std::mem::take;

use super::{Backend, QueryError, query::rows_if_allowed, variables::Typed};
use crate::mysql::{
    sql::{self, Dialect, Effects, Encoding, Expression, Hold, Origin, Scan, Table},
    state::{is_on, number, quote, variables},
    tracker::{ClientSession, NextTransaction, Topics},
};

/// Dynamic SQL that is longer than this, or that leads on to more for this many rounds, is not read.
const MAX_SOURCE_BYTES: usize = 1 << 20;
const MAX_ROUNDS: usize = 4;
/// These say that there is no table of this name, or that it is a real one that may not be shown.
const NO_TEMPORARY_TABLE: [u16; 8] = [1044, 1049, 1059, 1100, 1102, 1103, 1142, 1146];

impl Backend {
    pub(super) async fn evaluate_expressions(&mut self, client: &mut ClientSession) -> Result<(), QueryError> {
        for _ in 0..MAX_ROUNDS {
            for source in take(&mut self.server.unread.traces.sources) {
                let code = self.read_source(client, &source).await?.unwrap_or(Effects::ROUTINE.into());
                client.has_run_ddl |= code.effects.contains(Effects::DEFINES);
                self.server.record_dynamic(code);
            }
        }
        if !take(&mut self.server.unread.traces.sources).is_empty() {
            self.server.pins |= Effects::ROUTINE;
        }
        for lock in take(&mut self.server.unread.traces.locks) {
            let hold = match lock.sql() {
                Some(sql) => self.read_typed(&[sql.to_owned()]).await,
                None => Ok(Vec::new()),
            };
            match hold.map(|mut values| values.pop()) {
                Ok(Some(Typed::Value(name))) => self.server.set_hold(Hold::Lock(name.sql), true),
                Ok(Some(Typed::Unset)) => {}
                Ok(_) | Err(QueryError::Sql(_)) => self.server.set_hold(Hold::UnnamedLock, true),
                Err(lost) => return Err(lost),
            }
            self.server.unread.topics |= Topics::HOLDS;
        }
        self.server.unread.topics -= Topics::EXPRESSIONS;
        Ok(())
    }

    async fn read_source(&mut self, client: &ClientSession, source: &Expression) -> Result<Option<Scan>, QueryError> {
        let Some(sql) = source.sql() else { return Ok(None) };
        let text = match self.value(&format!("LEFT(CONVERT({sql} USING utf8mb4), {MAX_SOURCE_BYTES})")).await {
            Err(QueryError::Sql(_)) => return Ok(None),
            outcome => outcome?.unwrap_or_default(),
        };
        let dialect = Dialect { encoding: Encoding::Utf8, ..client.dialect };
        let code = sql::scan(&text, dialect, Origin::Query, &client.suspects).into_code().out_of_order();
        let names = code.traces.iter().flat_map(|traces| &traces.variables);
        if names.clone().any(|name| [variables::WAIT_TIMEOUT, variables::TRACKER].contains(&&**name)) {
            self.server.unread.topics |= Topics::GUARDS;
        }

        Ok((text.len() < MAX_SOURCE_BYTES).then_some(code))
    }

    /// Stops at the first that exists, since one is enough to keep the client. A long list is checked whole.
    pub(super) async fn check_holds(&mut self) -> Result<(), QueryError> {
        // A routine that fails leaves the statement that it meant to deallocate.
        for name in take(&mut self.server.unread.traces.deallocated) {
            rows_if_allowed(self.query_in_utf8(&format!("DEALLOCATE PREPARE {}", quote(&name))).await)?;
            self.server.set_hold(Hold::Prepared(name), false);
        }
        let is_long = self.server.has_many_holds();
        for hold in self.server.holds.clone() {
            let exists = match &hold {
                Hold::Table(table) => self.has_temporary_table(table).await?,
                Hold::Lock(name) => match self.value(&format!("IS_USED_LOCK({name}) = CONNECTION_ID()")).await {
                    // GET_LOCK has refused the name too.
                    Err(QueryError::Sql(error)) if [1059, 3057, 4079, 4163].contains(&error.code.0) => false,
                    outcome => is_on(&outcome?),
                },
                _ => continue,
            };
            self.server.set_hold(hold, exists);
            if exists && !is_long {
                break;
            }
        }
        let count = self.server.holds.len();
        self.server.checked_holds = if is_long { count } else { count.min(self.server.checked_holds) };
        Ok(())
    }

    async fn has_temporary_table(&mut self, (database, name): &Table) -> Result<bool, QueryError> {
        let Some(database) = database.as_ref().and_then(|database| self.name_of(database)) else { return Ok(false) };
        let sql = format!("SHOW CREATE TABLE {}.{}", quote(&String::from_utf8_lossy(database)), quote(name));
        match self.query_in_utf8(&sql).await {
            Err(QueryError::Sql(error)) if NO_TEMPORARY_TABLE.contains(&error.code.0) => Ok(false),
            // The client may have asked for its results in UTF-16.
            outcome => {
                let shown = outcome?.into_row().into_iter().nth(1).flatten().unwrap_or_default();
                Ok(shown.iter().filter(|byte| **byte != 0).take(16).eq(b"CREATE TEMPORARY"))
            }
        }
    }

    /// With autocommit on, only these counters show that a statement was a transaction.
    pub async fn count_transactions(&mut self) -> Result<u64, QueryError> {
        self.lift_limits().await?;
        let sql = "SHOW SESSION STATUS WHERE variable_name IN ('Handler_commit', 'Handler_rollback')";
        Ok(self.query(sql).await?.rows.iter().filter_map(|row| number::<u64>(row.get(1)?)).sum())
    }

    pub(super) async fn check_next_transaction(&mut self) -> Result<(), QueryError> {
        let NextTransaction::Counted(before) = self.server.next_transaction else { return Ok(()) };
        self.server.next_transaction = NextTransaction::Waiting;
        if self.count_transactions().await? != before {
            // MySQL also counts reads of its dictionary. In that case, this keeps the setting from the next client.
            self.commit().await?;
            self.server.next_transaction = NextTransaction::None;
        }
        Ok(())
    }
}
