//! What a backend has before any client touches it: the pool's `role` and `settings`, and the server's defaults.
//!
//! The startup packet should make the first two what every reset returns to. But the first minor releases of November
//! 2024 ignore the role, and a proxy in between may drop any setting. What does not hold by itself becomes the
//! backend's repairs, which are put back after each reset.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    Backend, Failure, Profile,
    chores::{BEGIN, Rows},
};
use crate::postgres::{
    state::{Parameters, Settings},
    wire::Script,
};

/// `ALTER ROLE` and `ALTER DATABASE` reach new logins only, unlike a reload of the server's config.
const STORED_DEFAULTS: &str = "SELECT pg_catalog.sha256(pg_catalog.convert_to(pg_catalog.concat(s.setdatabase, s.setconfig), 'UTF8')) \
    FROM pg_catalog.pg_db_role_setting s \
    WHERE (s.setrole OPERATOR(pg_catalog.=) '0' OR s.setrole OPERATOR(pg_catalog.=) \
        pg_catalog.to_regrole(pg_catalog.quote_ident(SESSION_USER))::pg_catalog.oid) \
    AND (s.setdatabase OPERATOR(pg_catalog.=) '0' OR s.setdatabase OPERATOR(pg_catalog.=) \
        (SELECT oid FROM pg_catalog.pg_database WHERE datname OPERATOR(pg_catalog.=) pg_catalog.current_database())) \
    ORDER BY 1";
const CURRENT_USER: &str = "SELECT pg_catalog.convert_to(CURRENT_USER, pg_catalog.getdatabaseencoding())";
/// Gives the name of a setting that the startup packet did not set. `pg_settings` does not list custom ones.
const IF_MISSING: &str = "SELECT $1 FROM pg_catalog.convert_from($1, pg_catalog.getdatabaseencoding()) wanted WHERE NOT COALESCE(\
    (SELECT source OPERATOR(pg_catalog.=) 'client' FROM pg_catalog.pg_settings \
        WHERE pg_catalog.lower(name) OPERATOR(pg_catalog.=) wanted), \
    pg_catalog.convert_to(pg_catalog.current_setting(wanted, true), pg_catalog.getdatabaseencoding()) \
        OPERATOR(pg_catalog.=) $2, false)";

impl Backend {
    /// Run it once, on a new backend.
    pub(super) async fn establish(&mut self, profile: &Profile) -> Result<(), Failure> {
        let mut repairs = self.find_missing(&profile.settings).await?;
        if let Some(role) = &profile.role
            && !self.keeps_role(role).await?
        {
            repairs.insert(b"role"[..].into(), role.as_bytes().into());
        }
        self.server.repairs = Arc::new(Settings::new(repairs));
        self.repair(&Settings::default()).await?;
        self.stored_defaults = self.read_stored_defaults().await?;
        self.defaults = self.server.parameters.clone();
        Ok(())
    }

    /// Whether it acts as `role` now, and still does after a reset.
    async fn keeps_role(&mut self, role: &str) -> Result<bool, Failure> {
        let then = if self.server.mishandles_role { "RESET ROLE" } else { CURRENT_USER };
        let steps = [CURRENT_USER, "RESET SESSION AUTHORIZATION", then, CURRENT_USER];
        let users = self.run(|script| steps.iter().for_each(|sql| script.run(sql))).await?;
        Ok(users.iter().all(|user| user.as_deref() == Some(role.as_bytes())))
    }

    async fn find_missing(&mut self, settings: &[(String, String)]) -> Result<BTreeMap<Box<[u8]>, Box<[u8]>>, Failure> {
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

    /// Puts back the repairs, but for those to which the client's `own` settings give other values.
    pub(super) async fn repair(&mut self, own: &Settings) -> Result<(), Failure> {
        let repairs = self.server.repairs.clone();
        let values = repairs.values().iter().map(|(name, value)| (name.clone(), own.get(name).unwrap_or(value).into()));
        self.restore(&Settings::new(values.collect())).await
    }

    /// Brings `defaults` up to date. Returns whether a new login would start with others all the same.
    pub(super) async fn refresh(&mut self) -> Result<bool, Failure> {
        // Even with no settings on record, since a SET to the default of that time leaves none.
        self.apply(&Arc::default()).await?;
        let stored = self.read_stored_defaults().await?;
        self.defaults = self.server.parameters.clone();
        Ok(stored != self.stored_defaults)
    }

    async fn read_stored_defaults(&mut self) -> Result<Rows, Failure> {
        none_if_refused(
            self.run(|script| [BEGIN, STORED_DEFAULTS, "COMMIT"].iter().for_each(|sql| script.run(sql))).await,
        )
    }
}

/// A server is still of use if it hides a catalog from the role, or times every look at it out.
fn none_if_refused(outcome: Result<Rows, Failure>) -> Result<Rows, Failure> {
    outcome.or_else(|failure| if matches!(failure, Failure::Sql(..)) { Ok(Rows::new()) } else { Err(failure) })
}

/// Whether it predates the fix of CVE-2024-10978. Until then, a change of the session's user drops the role behind the
/// back of the setting, and a rollback can bring it back.
pub(super) fn mishandles_role(announced: &Parameters) -> bool {
    let version = String::from_utf8_lossy(announced.get(b"server_version").unwrap_or_default());
    let mut numbers = version.split(|each: char| !each.is_ascii_digit()).map(|number| number.parse().unwrap_or(0u32));
    matches!(
        (numbers.next(), numbers.next()),
        (Some(..=13), _) | (Some(14), Some(..14)) | (Some(15), Some(..9)) | (Some(16), Some(..5)) | (Some(17), Some(0))
    )
}
