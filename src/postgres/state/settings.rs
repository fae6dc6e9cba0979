//! The settings in which a session differs from a fresh backend, and how to put them in force.

use std::{borrow::Cow, collections::BTreeMap};

use super::fingerprint;
use crate::postgres::{
    sql::{LITERAL_SETTINGS, Name},
    wire::Script,
};

macro_rules! set_config {
    ($is_local:literal) => {
        concat!(
            "SELECT pg_catalog.convert_to(pg_catalog.set_config(",
            "pg_catalog.convert_from($1, pg_catalog.getdatabaseencoding()), ",
            "pg_catalog.convert_from($2, pg_catalog.getdatabaseencoding()), ",
            $is_local,
            "), pg_catalog.getdatabaseencoding())"
        )
    };
}
pub const SET_CONFIG: &str = set_config!("false");
pub const SET_LOCALLY: &str = set_config!("true");

/// These settings are set last, in this order, because a timeout could cancel a later SET and a role could forbid it.
const LAST: [&[u8]; 4] = [b"transaction_timeout", b"statement_timeout", b"session_authorization", b"role"];

pub type Values = BTreeMap<Name, Box<[u8]>>;

/// A session's settings. Names are in lower case, and values are in the server's encoding.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Settings {
    values: Values,
    pub fingerprint: u128,
    /// The fingerprint of the settings that fix a statement's meaning when it is parsed.
    pub literals: u128,
    /// The fingerprint of the settings whose change makes the server analyse a statement again.
    pub name_lookup: u128,
    /// A replay of these settings may fail and need another try. A short `statement_timeout` can cancel it, and
    /// `temp_buffers` cannot be set on a backend that has used a temporary table.
    pub needs_round_trip: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self::new(BTreeMap::new())
    }
}

impl Settings {
    pub fn new(values: Values) -> Self {
        let of = |wanted: &dyn Fn(&[u8]) -> bool| {
            fingerprint(values.iter().filter(|(name, _)| wanted(name)).flat_map(|(name, value)| [&**name, &**value]))
        };
        Self {
            fingerprint: of(&|_| true),
            literals: of(&|name| LITERAL_SETTINGS.contains(&name)),
            name_lookup: of(&|name| matches!(name, b"search_path" | b"role" | b"session_authorization")),
            needs_round_trip: values.contains_key(&b"temp_buffers"[..])
                || values.get(&b"statement_timeout"[..]).is_some_and(|value| may_be_under_a_second(value)),
            values,
        }
    }

    pub fn values(&self) -> &Values {
        &self.values
    }

    pub fn get(&self, name: &[u8]) -> Option<&[u8]> {
        self.values.get(name).map(|value| &**value)
    }

    /// Merges these settings with `base`. Where both have a name, these win.
    pub fn over(&self, base: &Self) -> Cow<'_, Self> {
        if base.values.is_empty() {
            return Cow::Borrowed(self);
        }
        Cow::Owned(Self::new(base.values.clone().into_iter().chain(self.values.clone()).collect()))
    }

    /// Writes the SQL that changes a backend's settings from `before` to these. The SQL commits, so that the next
    /// request starts a transaction of its own under the new settings.
    pub fn replay(&self, before: &Self, script: &mut Script) {
        script.run("BEGIN ISOLATION LEVEL READ COMMITTED");
        // RESET ALL does not reset `session_authorization` or `role`.
        if before.get(b"session_authorization").is_some() {
            script.run("RESET SESSION AUTHORIZATION");
        }
        if before.get(b"session_authorization").or(before.get(b"role")).is_some() {
            script.run("RESET ROLE");
        }
        script.run("RESET ALL");
        if !self.values.is_empty() {
            script.prepare(SET_CONFIG, 2);
        }
        self.in_order().for_each(|(name, value)| script.execute(&[name, value]));
        script.run("COMMIT");
    }

    /// Lists the settings in the order in which they must be set.
    pub fn in_order(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        let first = self.values.keys().map(|name| &**name).filter(|name| !LAST.contains(name));
        first.chain(LAST).filter_map(|name| Some((name, self.get(name)?)))
    }
}

fn may_be_under_a_second(value: &[u8]) -> bool {
    let value = String::from_utf8_lossy(value);
    let timeout = value.parse().map(std::time::Duration::from_millis).or_else(|_| humantime::parse_duration(&value));
    !timeout.is_ok_and(|timeout| timeout.is_zero() || timeout.as_secs() > 0)
}
