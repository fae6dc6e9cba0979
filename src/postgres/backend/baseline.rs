//! Sets up what a backend has before any client uses it: the pool's `role` and `settings`, and the server's defaults.
//!
//! The role and the settings are sent in the startup packet, so that every reset returns to them. But the first minor
//! releases of November 2024 ignore the role there, and a proxy may drop any setting. Values that did not take effect
//! become the backend's *repairs*, which are set again after each reset. So does whatever `connect_query` sets.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    Backend, BackendProfile, ScriptError,
    maintenance::{BEGIN, Rows},
};
use crate::postgres::{
    state::{Parameters, Settings},
    wire::Script,
};

/// Hashes the defaults that `ALTER ROLE` and `ALTER DATABASE` have stored for this login. Unlike a reload of the
/// server's config, a change in them reaches only new logins.
const STORED_DEFAULTS: &str = "SELECT pg_catalog.sha256(pg_catalog.convert_to(pg_catalog.concat(s.setdatabase, s.setconfig), 'UTF8')) \
    FROM pg_catalog.pg_db_role_setting s \
    WHERE (s.setrole OPERATOR(pg_catalog.=) '0' OR s.setrole OPERATOR(pg_catalog.=) \
        pg_catalog.to_regrole(pg_catalog.quote_ident(SESSION_USER))::pg_catalog.oid) \
    AND (s.setdatabase OPERATOR(pg_catalog.=) '0' OR s.setdatabase OPERATOR(pg_catalog.=) \
        (SELECT oid FROM pg_catalog.pg_database WHERE datname OPERATOR(pg_catalog.=) pg_catalog.current_database())) \
    ORDER BY 1";
const CURRENT_USER: &str = "SELECT pg_catalog.convert_to(CURRENT_USER, pg_catalog.getdatabaseencoding())";
/// Returns `$1` if the startup packet did not set that setting. `pg_settings` does not list custom settings, so their
/// value is compared with `$2`.
const IF_MISSING: &str = "SELECT $1 FROM pg_catalog.convert_from($1, pg_catalog.getdatabaseencoding()) wanted WHERE NOT COALESCE(\
    (SELECT source OPERATOR(pg_catalog.=) 'client' FROM pg_catalog.pg_settings \
        WHERE pg_catalog.lower(name) OPERATOR(pg_catalog.=) wanted), \
    pg_catalog.convert_to(pg_catalog.current_setting(wanted, true), pg_catalog.getdatabaseencoding()) \
        OPERATOR(pg_catalog.=) $2, false)";

impl Backend {
    /// Finds and applies the backend's repairs, and records its defaults. Call it once, on a new backend.
    pub(super) async fn establish(&mut self, profile: &BackendProfile) -> Result<(), ScriptError> {
        let mut repairs = self.find_missing(&profile.settings).await?;
        if let Some(role) = &profile.role
            && !self.keeps_role(role).await?
        {
            repairs.insert(b"role"[..].into(), role.as_bytes().into());
        }
        self.server.repairs = Arc::new(Settings::new(repairs));
        self.repair(&Settings::default()).await?;
        if let Some(query) = &profile.connect_query {
            let mut repairs = self.server.repairs.values().clone();
            repairs.append(&mut self.run_connect_query(query).await?);
            self.server.repairs = Arc::new(Settings::new(repairs));
        }
        self.stored_defaults = self.read_stored_defaults().await?;
        self.defaults = self.server.parameters.clone();
        Ok(())
    }

    /// Whether the backend acts as `role` now, and still does after a reset.
    async fn keeps_role(&mut self, role: &str) -> Result<bool, ScriptError> {
        let then = if self.server.mishandles_role { "RESET ROLE" } else { CURRENT_USER };
        let steps = [CURRENT_USER, "RESET SESSION AUTHORIZATION", then, CURRENT_USER];
        let users = self.run(|script| steps.iter().for_each(|sql| script.run(sql))).await?;
        Ok(users.iter().all(|user| user.as_deref() == Some(role.as_bytes())))
    }

    async fn find_missing(
        &mut self,
        settings: &[(String, String)],
    ) -> Result<BTreeMap<Box<[u8]>, Box<[u8]>>, ScriptError> {
        let pairs = settings
            .iter()
            .map(|(name, value)| (name.to_ascii_lowercase().into_bytes().into(), value.as_bytes().into()));
        let mut wanted: BTreeMap<Box<[u8]>, Box<[u8]>> = pairs.collect();
        if wanted.is_empty() {
            return Ok(wanted);
        }
        let ask = |script: &mut Script| {
            script.prepare(IF_MISSING, 2);
            wanted.iter().for_each(|(name, value)| script.execute(&[name, value]));
        };
        let missing = none_if_refused(self.run(ask).await)?;
        wanted.retain(|name, _| missing.iter().flatten().any(|missing| **missing == **name));
        Ok(wanted)
    }

    /// Puts the repairs back in force. Where the client's `own` settings give another value, that one wins.
    pub(super) async fn repair(&mut self, own: &Settings) -> Result<(), ScriptError> {
        let repairs = self.server.repairs.clone();
        let values = repairs.values().iter().map(|(name, value)| (name.clone(), own.get(name).unwrap_or(value).into()));
        self.restore(&Settings::new(values.collect())).await
    }

    /// Brings `defaults` up to date. Returns whether the stored defaults have changed, which only a new login picks up.
    pub(super) async fn refresh(&mut self) -> Result<bool, ScriptError> {
        // The reset runs even if no settings are recorded, because a SET to the value that was then
        // the default is not recorded.
        self.apply(&Arc::default()).await?;
        let stored = self.read_stored_defaults().await?;
        self.defaults = self.server.parameters.clone();
        Ok(stored != self.stored_defaults)
    }

    async fn read_stored_defaults(&mut self) -> Result<Rows, ScriptError> {
        none_if_refused(
            self.run(|script| [BEGIN, STORED_DEFAULTS, "COMMIT"].iter().for_each(|sql| script.run(sql))).await,
        )
    }
}

/// Turns an SQL error into an empty result. A server is still usable if it hides a catalog from the role, or if every
/// query of that catalog times out.
fn none_if_refused(outcome: Result<Rows, ScriptError>) -> Result<Rows, ScriptError> {
    outcome.or_else(|error| if matches!(error, ScriptError::Sql(..)) { Ok(Rows::new()) } else { Err(error) })
}

/// Whether the server predates the fix for CVE-2024-10978. On such a server, a change of the session's user drops the
/// role without updating the `role` setting, and a rollback can bring the role back.
pub(super) fn mishandles_role(announced: &Parameters) -> bool {
    let version = String::from_utf8_lossy(announced.get(b"server_version").unwrap_or_default());
    let mut numbers = version.split(|each: char| !each.is_ascii_digit()).map(|number| number.parse().unwrap_or(0u32));
    matches!(
        (numbers.next(), numbers.next()),
        (Some(..=13), _) | (Some(14), Some(..14)) | (Some(15), Some(..9)) | (Some(16), Some(..5)) | (Some(17), Some(0))
    )
}
