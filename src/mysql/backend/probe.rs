//! Reads what a client may have changed on its backend.

use super::{
    Backend, QueryError,
    query::{number, select},
};
use crate::mysql::{
    sql,
    state::{Variables, is_on, literal},
    tracker::{Findings, Unread},
};

impl Backend {
    /// `harmless` names the procedures that need not be looked into.
    pub async fn probe(&mut self, unread: &Unread, harmless: &[String]) -> Result<Findings, QueryError> {
        let product = self.defaults.product;
        let (variables, wants_database, wants_insert_id) =
            (unread.variables & Variables::of(product), unread.database, unread.insert_id);
        let is_harmless = |name: &[u8]| harmless.iter().any(|known| known.as_bytes().eq_ignore_ascii_case(name));
        let calls: Vec<_> = unread.calls.iter().filter(|name| !is_harmless(name)).cloned().collect();
        // The insert id is set back to zero, so that the next client's own can be told from this one.
        let insert_id = if wants_insert_id { ["LAST_INSERT_ID()", "LAST_INSERT_ID(0)"] } else { ["0", "0"] };
        let fixed = ["@@GLOBAL.read_only", "DATABASE()"].into_iter().chain(insert_id).map(str::to_owned);
        let sql = select(fixed.chain(variables.each().map(|variable| format!("@@SESSION.{}", variable.name(product)))));
        let mut row = self.query(&sql).await?.into_row().into_iter();
        let [read_only, database, insert_id, _] = [(); 4].map(|()| row.next().flatten());
        self.is_read_only = is_on(&read_only);
        let mut findings = Findings {
            values: variables.each().zip(row).collect(),
            database: wants_database.then(|| self.database_named(database)),
            insert_id: number(&insert_id).filter(|_| wants_insert_id),
            has_suspect_call: false,
        };
        for name in calls {
            findings.has_suspect_call = findings.has_suspect_call || self.is_suspect(&name).await?;
        }
        Ok(findings)
    }

    /// Looks at every procedure of this name, whatever its database. One that may not be read is suspect.
    async fn is_suspect(&mut self, procedure: &[u8]) -> Result<bool, QueryError> {
        if !procedure.is_ascii() {
            return Ok(true);
        }
        let sql = format!(
            "SELECT CAST(IF(routine_body = 'SQL', routine_definition, NULL) AS BINARY) FROM information_schema.routines \
             WHERE routine_type = 'PROCEDURE' AND routine_name = {} LIMIT 1000000",
            literal(Some(procedure))
        );
        let bodies: Vec<_> = self.query(&sql).await?.rows.into_iter().flatten().collect();
        Ok(bodies.is_empty()
            || bodies
                .iter()
                .any(|body| body.as_deref().is_none_or(|body| body.is_empty() || sql::is_suspect_body(body))))
    }
}
