//! Asks the server what the pool and its operator want to know: whether it lives, who waits, and what is set up badly.

use super::{
    Backend, QueryError,
    query::{rows_if_allowed, select},
};
use crate::{
    hosts::Target,
    mysql::state::{Product, Value, is_on, literal, number, quote},
    pool::LockWaits,
};

/// SHOW GRANTS gives this once the session's user has been dropped. Nothing else shows that.
const NO_SUCH_GRANT: u16 = 1141;
/// A deadlock is a chain with no head, and the server ends it by itself.
const LONGEST_CHAIN: usize = 16;
const MAX_OBJECTS_SHOWN: usize = 5;

impl Backend {
    /// Returns the connection's own user if that is among `logins` and has been dropped.
    pub(super) async fn check(&mut self, logins: &[String]) -> Result<Vec<String>, QueryError> {
        let is_leased = logins.iter().any(|login| login == self.way.user());
        if self.target != Target::Any {
            self.is_read_only = self.query(&select(["@@GLOBAL.read_only"])).await?.into_row().iter().any(is_on);
        } else if !is_leased {
            self.ping().await?;
        }
        if !is_leased {
            return Ok(Vec::new());
        }
        match self.query("SHOW GRANTS").await {
            Err(QueryError::Sql(error)) if error.code.0 == NO_SUCH_GRANT => Ok(vec![self.way.user().to_owned()]),
            outcome => rows_if_allowed(outcome).map(|_| Vec::new()),
        }
    }

    /// Any user sees its own sessions wait for a table. Waits for rows show only with a grant.
    pub(super) async fn lock_waits(&mut self, pids: &[i32]) -> Result<LockWaits, QueryError> {
        if pids.is_empty() {
            return self.ping().await.map(|_| LockWaits::default());
        }
        let for_tables = "SELECT CAST(id AS BINARY), NULL FROM information_schema.processlist WHERE state LIKE 'Waiting for%lock' LIMIT 100000";
        let for_rows = match self.defaults.product {
            Product::MySql => {
                "SELECT CAST(r.processlist_id AS BINARY), CAST(b.processlist_id AS BINARY) FROM performance_schema.data_lock_waits w \
                 JOIN performance_schema.threads r ON r.thread_id = w.requesting_thread_id \
                 JOIN performance_schema.threads b ON b.thread_id = w.blocking_thread_id LIMIT 100000"
            }
            _ => {
                "SELECT CAST(r.trx_mysql_thread_id AS BINARY), CAST(b.trx_mysql_thread_id AS BINARY) FROM information_schema.innodb_lock_waits w \
                 JOIN information_schema.innodb_trx r ON r.trx_id = w.requesting_trx_id \
                 JOIN information_schema.innodb_trx b ON b.trx_id = w.blocking_trx_id LIMIT 100000"
            }
        };
        let mut rows = rows_if_allowed(self.query(for_rows).await)?;
        rows.extend(rows_if_allowed(self.query(for_tables).await)?);
        let pid = |value: Option<&Value>| number::<u32>(value?).map(u32::cast_signed);
        let waits: std::collections::HashMap<_, _> =
            rows.iter().filter_map(|row| Some((pid(row.first())?, pid(row.get(1))))).collect();
        let waiting: Vec<_> = pids.iter().copied().filter(|pid| waits.contains_key(pid)).collect();
        let chain = std::iter::successors(waiting.first().copied(), |pid| *waits.get(pid)?);
        Ok(LockWaits { blocker: chain.skip(1).take(LONGEST_CHAIN).last(), waiting })
    }

    pub async fn max_connections(&mut self) -> Result<usize, QueryError> {
        let row = self.query(&select(["@@GLOBAL.max_connections"])).await?.into_row();
        Ok(row.first().and_then(number).unwrap_or_default())
    }

    /// Whether only a user with SUPER may create triggers and functions.
    pub async fn distrusts_creators(&mut self) -> Result<bool, QueryError> {
        let sql = select(["@@GLOBAL.log_bin AND NOT @@GLOBAL.log_bin_trust_function_creators"]);
        Ok(self.query(&sql).await?.into_row().iter().any(is_on))
    }

    /// Names some of the database's views, routines, triggers and events whose definer's name starts with `prefix`.
    /// `security` is DEFINER for those that run as that user, or else INVOKER.
    pub async fn objects_defined_by(&mut self, prefix: &str, security: &str) -> Result<Vec<String>, QueryError> {
        let prefix = literal(Some(prefix.as_bytes()));
        let mut found = Vec::new();
        for (kind, table, field, own_security) in [
            ("view", "views", "table", "security_type"),
            ("routine", "routines", "routine", "security_type"),
            ("trigger", "triggers", "trigger", "'DEFINER'"),
            ("event", "events", "event", "'DEFINER'"),
        ] {
            let sql = format!(
                "SELECT CAST({field}_name AS BINARY) FROM information_schema.{table} WHERE {field}_schema = DATABASE() \
                 AND {own_security} = '{security}' AND LOCATE(CAST({prefix} AS BINARY), CAST(definer AS BINARY)) = 1 LIMIT {MAX_OBJECTS_SHOWN}"
            );
            let names = self.query(&sql).await?.rows.into_iter().flatten().flatten();
            found.extend(names.map(|name| format!("{kind} {}", String::from_utf8_lossy(&name))));
        }
        Ok(found)
    }

    /// Whether the session may make `role` the definer of a view. The view is dropped again.
    pub async fn may_define_as(&mut self, role: &str) -> Result<(), QueryError> {
        let (view, role) = (format!("leasepool_check_{:08x}", fastrand::u32(..)), quote(role));
        self.query(&format!("CREATE DEFINER = {role} VIEW {view} AS SELECT 1")).await?;
        let outcome = self.query(&format!("SELECT * FROM {view}")).await;
        self.query(&format!("DROP VIEW {view}")).await?;
        outcome.map(drop)
    }
}
