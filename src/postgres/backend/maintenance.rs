//! Runs leasepool's own SQL on a backend that has no client request in flight.

use std::{io, sync::Arc, time::Duration};

use tokio::time::{error::Elapsed, timeout};

use super::Backend;
use crate::{
    pool::CHECK_TIMEOUT,
    postgres::{
        sql::Name,
        state::{InternalName, Settings},
        wire::{self, Fields, MAX_INSPECTED_BYTES, PgError, Script, Violation, error_field, sqlstate, write},
    },
};

const MAINTENANCE_TIMEOUT: Duration = Duration::from_secs(10);
/// A cancelled script is tried up to this many times. A client's short `statement_timeout` or late cancel request can
/// hit a script, though rarely twice.
const ATTEMPTS: usize = 20;
const CATALOG_LOCK_TIMEOUT: Duration = Duration::from_millis(200);
/// The server sends all the notifications that it has before it answers, and they must be kept.
const MAX_NOTIFICATION_BYTES: usize = 256 << 20;
const MAX_ROWS: usize = 16 * 1024;
pub(super) const BEGIN: &str = "BEGIN ISOLATION LEVEL READ COMMITTED";

/// The first column of each row.
pub type Rows = Vec<Option<Vec<u8>>>;

#[derive(Debug, thiserror::Error)]
#[error("{}", self.to_pg_error())]
pub enum ScriptError {
    /// The server returned an error. This holds its body, and how many rows came before it. The
    /// backend is still usable.
    Sql(Vec<u8>, usize),
    /// The backend is still usable, but `temp_buffers` cannot change, because it has used a temporary table.
    TempBuffersFixed,
    Broken(io::Error),
}

impl ScriptError {
    pub(super) fn is_forbidden(&self) -> bool {
        self.to_pg_error().code == sqlstate::INSUFFICIENT_PRIVILEGE
    }

    pub fn to_pg_error(&self) -> PgError {
        match self {
            Self::Sql(body, _) => PgError::from_server(body),
            Self::TempBuffersFixed => {
                PgError::new(sqlstate::INVALID_PARAMETER_VALUE, "temp_buffers cannot be changed on this backend")
            }
            Self::Broken(error) => PgError::new(sqlstate::CONNECTION_FAILURE, format!("the backend was lost: {error}")),
        }
    }
}

impl From<Elapsed> for ScriptError {
    fn from(late: Elapsed) -> Self {
        Self::Broken(late.into())
    }
}

impl From<Violation> for ScriptError {
    fn from(violation: Violation) -> Self {
        Self::Broken(io::Error::other(violation))
    }
}

fn request_for(names_to_close: &[Name], build: &impl Fn(&mut Script)) -> Vec<u8> {
    let mut request = Vec::new();
    let mut script = Script::new(&mut request);
    names_to_close.iter().for_each(|name| script.close(name));
    build(&mut script);
    script.end();
    request.extend_from_slice(write::SYNC);
    request
}

impl Backend {
    /// Runs a script and leaves the backend outside any transaction.
    pub(super) async fn run(&mut self, build: impl Fn(&mut Script)) -> Result<Rows, ScriptError> {
        self.run_for_columns(1, build).await
    }

    /// Like [`run`](Self::run), but returns up to this many columns of each row, one after the other.
    pub(super) async fn run_for_columns(
        &mut self,
        columns: usize,
        build: impl Fn(&mut Script),
    ) -> Result<Rows, ScriptError> {
        let attempts = async {
            let mut attempts_left = ATTEMPTS;
            loop {
                let outcome = self.exchange(columns, &build).await;
                attempts_left -= 1;
                match &outcome {
                    Err(error @ ScriptError::Sql(..)) => {
                        self.roll_back().await?;
                        if attempts_left == 0 || error.to_pg_error().code != sqlstate::QUERY_CANCELED {
                            return outcome;
                        }
                    }
                    _ => return outcome,
                }
            }
        };
        timeout(MAINTENANCE_TIMEOUT, attempts).await?
    }

    async fn roll_back(&mut self) -> Result<(), ScriptError> {
        while self.server.is_in_transaction() {
            self.link.outbox.extend(request_for(&[], &|script| script.run("ROLLBACK")));
            if let Err(broken @ ScriptError::Broken(_)) = self.read_replies(0).await {
                return Err(broken);
            }
        }
        Ok(())
    }

    async fn exchange(&mut self, columns: usize, build: &impl Fn(&mut Script)) -> Result<Rows, ScriptError> {
        let request = request_for(&self.server.take_names_to_close(), build);
        if self.server.probe_ahead.take_if(|ahead| *ahead == request).is_none() {
            self.skip_probe_ahead().await?;
            self.link.outbox.extend(request);
        }
        self.read_replies(columns).await
    }

    pub(super) fn send_ahead(&mut self, out: &mut Vec<u8>, build: impl Fn(&mut Script)) {
        out.extend_from_slice(self.server.probe_ahead.insert(request_for(&[], &build)));
    }

    /// Drops the replies to a probe that was sent ahead, and has turned out to be the wrong one.
    pub async fn skip_probe_ahead(&mut self) -> Result<(), ScriptError> {
        if self.server.probe_ahead.take().is_none() {
            return Ok(());
        }
        // In the client's failed transaction the probe fails too, and must leave that transaction alone.
        let is_clients_transaction = self.server.is_in_transaction();
        match timeout(MAINTENANCE_TIMEOUT, self.read_replies(0)).await? {
            Err(broken @ ScriptError::Broken(_)) => Err(broken),
            _ if is_clients_transaction => Ok(()),
            _ => timeout(MAINTENANCE_TIMEOUT, self.roll_back()).await?,
        }
    }

    async fn read_replies(&mut self, columns: usize) -> Result<Rows, ScriptError> {
        // If this future is dropped half-way, the backend stays marked as broken.
        let was_broken = std::mem::replace(&mut self.server.is_broken, true);
        let (mut rows, mut error) = (Rows::new(), None);
        loop {
            let (tag, body) = wire::receive(&mut self.link, MAX_INSPECTED_BYTES).await.map_err(|cause| {
                let said = error.as_deref().map(PgError::from_server);
                ScriptError::Broken(said.map_or(cause, |said| io::Error::other(said.to_string())))
            })?;
            let mut fields = Fields(&body);
            match tag {
                b'D' if rows.len() >= MAX_ROWS => return Err(Violation("the server sent too many rows").into()),
                b'D' => {
                    for _ in 0..fields.count()?.min(columns) {
                        rows.push(fields.value()?.map(<[u8]>::to_vec));
                    }
                }
                b'S' => Arc::make_mut(&mut self.server.parameters).set(fields.text()?, fields.text()?)?,
                b'A' if self.notifications.len() > MAX_NOTIFICATION_BYTES => {
                    return Err(Violation("notifications come faster than they can be passed on").into());
                }
                b'A' => write::message(&mut self.notifications, tag, &[&body]),
                b'E' => error = Some(body),
                b'Z' => {
                    self.server.handle_status(fields.byte()?);
                    self.server.is_broken = was_broken;
                    return error.map_or(Ok(()), |body| Err(ScriptError::Sql(body, rows.len()))).map(|()| rows);
                }
                _ => {}
            }
        }
    }

    pub async fn reset(&mut self) -> Result<(), ScriptError> {
        let (is_in_transaction, steps) = (self.server.is_in_transaction(), self.server.reset_steps());
        self.run(|script| {
            if is_in_transaction {
                script.run("ROLLBACK");
            }
            steps.iter().for_each(|sql| script.run(sql));
        })
        .await?;
        self.server.handle_reset();
        self.notifications = Vec::new();
        self.repair(&Settings::default()).await
    }

    /// Leaves the backend in a transaction that has failed.
    pub async fn fail_transaction(&mut self) -> Result<(), ScriptError> {
        let failing = |script: &mut Script| {
            script.run("BEGIN");
            script.describe(InternalName::new(0).as_bytes());
        };
        match timeout(MAINTENANCE_TIMEOUT, self.exchange(1, &failing)).await? {
            Err(ScriptError::Sql(..)) if self.server.is_in_transaction() => Ok(()),
            Err(broken @ ScriptError::Broken(_)) => Err(broken),
            _ => Err(Violation("the server did not fail the transaction").into()),
        }
    }

    /// Puts `settings` in force, and returns them as the server spells them.
    pub async fn apply(&mut self, settings: &Arc<Settings>) -> Result<Settings, ScriptError> {
        let (before, wanted) = (self.server.settings.clone(), settings.over(&self.server.repairs));
        let spelled = match self.run(|script| wanted.replay(&before, script)).await {
            // Only the error about temporary tables has a detail field. The error for an invalid value has none.
            Err(ScriptError::Sql(error, row))
                if wanted.in_order().nth(row).is_some_and(|(name, _)| name == b"temp_buffers")
                    && error_field(&error, b'D').is_some() =>
            {
                return Err(ScriptError::TempBuffersFixed);
            }
            outcome => outcome?,
        };
        (self.server.settings, self.server.has_unknown_settings) = (settings.clone(), false);
        let pairs = wanted.in_order().zip(spelled).filter(|((name, _), _)| settings.get(name).is_some());
        Ok(Settings::new(
            pairs.map(|((name, given), spelled)| (name.into(), spelled.as_deref().unwrap_or(given).into())).collect(),
        ))
    }

    /// Applies settings to a logical walsender, which accepts only simple queries. Names and values are sent as hex, so
    /// that a client cannot inject SQL.
    pub async fn apply_to_walsender(&mut self, settings: &Settings) -> Result<(), ScriptError> {
        let text = |bytes: &[u8]| {
            let hex: String = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
            format!("pg_catalog.convert_from(pg_catalog.decode('{hex}', 'hex'), pg_catalog.getdatabaseencoding())")
        };
        let set =
            |(name, value)| format!("SELECT NULL FROM pg_catalog.set_config({}, {}, false);", text(name), text(value));
        let sql: String = settings.in_order().map(set).collect();
        self.run_simple_query(&sql).await
    }

    /// Runs any number of statements, and drops their rows.
    pub(super) async fn run_simple_query(&mut self, sql: &str) -> Result<(), ScriptError> {
        write::message(&mut self.link.outbox, b'Q', &[sql.as_bytes(), b"\0"]);
        timeout(MAINTENANCE_TIMEOUT, self.read_replies(0)).await?.map(drop)
    }

    /// Runs one query of the system catalogs, and returns the values that are not NULL.
    pub async fn read_catalog(&mut self, sql: &str) -> Result<Vec<Vec<u8>>, ScriptError> {
        self.run_unhindered(sql, CATALOG_LOCK_TIMEOUT).await
    }

    /// Runs one query, whatever the client has set, and returns the values that are not NULL.
    pub(super) async fn run_unhindered(
        &mut self,
        sql: &str,
        lock_timeout: Duration,
    ) -> Result<Vec<Vec<u8>>, ScriptError> {
        let settings = format!(
            "SELECT NULL, pg_catalog.set_config('search_path', 'pg_catalog, pg_temp', true), \
             pg_catalog.set_config('statement_timeout', '0', true), pg_catalog.set_config('lock_timeout', '{}', true), \
             pg_catalog.set_config('jit', 'off', true), \
             pg_catalog.set_config('max_parallel_workers_per_gather', '0', true)",
            lock_timeout.as_millis()
        );
        let rows =
            self.run(|script| [BEGIN, &settings, sql, "ROLLBACK"].iter().for_each(|sql| script.run(sql))).await?;
        Ok(rows.into_iter().flatten().collect())
    }

    /// Returns the names of the settings that `ALTER ROLE ... SET` gives the backend's current role in this database.
    pub async fn role_defaults(&mut self) -> Result<Vec<String>, ScriptError> {
        const DEFAULTS: &str = "SELECT pg_catalog.convert_to(pg_catalog.split_part(pg_catalog.unnest(s.setconfig), '=', 1), 'UTF8') \
            FROM pg_catalog.pg_db_role_setting s \
            JOIN pg_catalog.pg_roles r ON r.oid OPERATOR(pg_catalog.=) s.setrole \
            LEFT JOIN pg_catalog.pg_database d ON d.oid OPERATOR(pg_catalog.=) s.setdatabase \
            WHERE r.rolname OPERATOR(pg_catalog.=) CURRENT_USER \
            AND (d.datname IS NULL OR d.datname OPERATOR(pg_catalog.=) pg_catalog.current_database())";
        let names = self.run(|script| script.run(DEFAULTS)).await?;
        Ok(names.into_iter().flatten().map(|name| String::from_utf8_lossy(&name).into_owned()).collect())
    }

    /// Makes a round trip, and returns those of `logins` that are no longer roles, or may no longer log in.
    pub(super) async fn check_logins(&mut self, logins: &[String]) -> Result<Vec<String>, ScriptError> {
        const IF_BARRED: &str = "SELECT $1 WHERE NOT EXISTS (SELECT FROM pg_catalog.pg_roles WHERE rolcanlogin \
            AND rolname OPERATOR(pg_catalog.=) pg_catalog.convert_from($1, pg_catalog.getdatabaseencoding())::pg_catalog.name)";
        const IF_DROPPED: &str = "SELECT $1 WHERE pg_catalog.to_regrole(pg_catalog.quote_ident(\
            pg_catalog.convert_from($1, pg_catalog.getdatabaseencoding()))) IS NULL";
        let dropped = loop {
            let sql = if self.may_read_roles { IF_BARRED } else { IF_DROPPED };
            let check = self.run(|script| {
                if !logins.is_empty() {
                    script.run(BEGIN);
                    script.prepare(sql, 1);
                    logins.iter().for_each(|login| script.execute(&[login.as_bytes()]));
                    script.run("COMMIT");
                }
            });
            match timeout(CHECK_TIMEOUT, check).await? {
                Err(error) if error.is_forbidden() && self.may_read_roles => self.may_read_roles = false,
                outcome => break outcome?,
            }
        };
        Ok(dropped.into_iter().flatten().map(|login| String::from_utf8_lossy(&login).into_owned()).collect())
    }
}
