//! Asks a backend which settings its client has really changed, and which session objects it holds.
//!
//! Every name and operator in this SQL is qualified, because the client's `search_path` could redefine even `=`.

use std::sync::Arc;

use super::{
    Backend, ScriptError,
    maintenance::{BEGIN, Rows},
};
use crate::postgres::{
    sql::{Effects, Flags, IDENTITIES, MAX_SETTINGS, Name},
    state::{SET_CONFIG, Settings},
    wire::Script,
};

/// A setting with a longer value pins the backend. So does having more than `MAX_SETTINGS` settings.
const LONGEST_VALUE: usize = 64 * 1024;

static SESSION_OBJECTS: [(Flags, &str); 5] = [
    (Flags::LISTEN, "pg_listening_channels()"),
    (
        Flags::LOCK,
        "pg_locks WHERE locktype OPERATOR(pg_catalog.=) 'advisory' AND pid OPERATOR(pg_catalog.=) pg_catalog.pg_backend_pid()",
    ),
    // This reads pg_depend, because pg_class would miss temporary types and functions. 2615 is pg_namespace's OID.
    (
        Flags::TEMP,
        "pg_depend WHERE refclassid OPERATOR(pg_catalog.=) '2615' AND refobjid OPERATOR(pg_catalog.=) pg_catalog.pg_my_temp_schema()",
    ),
    (Flags::CURSOR, "pg_cursors WHERE is_holdable"),
    (Flags::PREPARED, "pg_prepared_statements WHERE from_sql OR NOT pg_catalog.starts_with(name, 'leasepool_')"),
];
const VALUE: &str = "SELECT pg_catalog.substr(pg_catalog.convert_to(pg_catalog.current_setting(\
    pg_catalog.convert_from($1, pg_catalog.getdatabaseencoding()), true), pg_catalog.getdatabaseencoding()), 1, 65537)";
/// Lists the settings that the session has set. It costs ten times as much as reading one, and misses custom settings.
const SET_IN_SESSION: &str = "SELECT pg_catalog.convert_to(name, pg_catalog.getdatabaseencoding()) \
    FROM pg_catalog.pg_settings WHERE source OPERATOR(pg_catalog.=) 'session'";

#[derive(Clone, Copy)]
pub struct ProbeRequest<'a> {
    pub suspected: &'a Effects,
    /// A statement has failed, so a suspected SET may never have happened.
    pub has_seen_error: bool,
    pub startup: &'a Settings,
    pub recorded: &'a Arc<Settings>,
}

struct Reading {
    name: Name,
    value: Option<Vec<u8>>,
    default: Option<Vec<u8>>,
}

impl Backend {
    /// Writes the probe behind the client's request, so that its answer comes with the client's. If the request has
    /// the effects that were suspected, [`probe`](Self::probe) then asks the same and finds the answer waiting.
    pub fn probe_ahead(&mut self, request: ProbeRequest<'_>, out: &mut Vec<u8>) {
        let mut wanted = self.wanted(&request);
        let (objects, has_identity) = (objects_in(&wanted), has_identity(request.recorded));
        // On old releases, a probe of the role changes it, so that must not run twice.
        let touches_role = has_identity || wanted.settings.iter().any(|name| IDENTITIES.contains(&&**name));
        if wanted.flags.contains(Flags::SETS_ANY) {
            self.send_ahead(out, write_set_in_session);
        } else if !(objects.is_empty() && wanted.settings.is_empty() || self.server.mishandles_role && touches_role) {
            sort_identities_first(&mut wanted.settings);
            self.send_ahead(out, |script| write_probe(script, &objects, &wanted.settings, has_identity));
        }
    }

    /// Returns what the probe must ask about.
    fn wanted(&self, request: &ProbeRequest<'_>) -> Effects {
        let mut wanted = request.suspected.clone();
        if wanted.flags.intersects(Flags::RESETS_ALL | Flags::SETS_ANY) {
            let known = [&**request.recorded, request.startup, &*self.server.repairs];
            known.iter().flat_map(|settings| settings.values().keys()).for_each(|name| wanted.add_setting(name, false));
        }
        wanted
    }

    /// Returns what pins the backend, and the client's settings. If the client has RESET a setting from its startup
    /// packet, this sets the startup value again, as RESET would on a direct connection.
    pub async fn probe(&mut self, request: ProbeRequest<'_>) -> Result<(Flags, Arc<Settings>), ScriptError> {
        let ProbeRequest { suspected, startup, recorded, has_seen_error } = request;
        let mut wanted = self.wanted(&request);
        if wanted.flags.contains(Flags::SETS_ANY) {
            wanted.add_setting(b"session_authorization", false);
            self.set_in_session().await?.iter().for_each(|name| wanted.add_setting(name, false));
        }
        let has_identity =
            IDENTITIES.iter().any(|name| recorded.get(name).is_some() || wanted.settings.contains(&(*name).into()));
        let (mut pins, mut readings) = self.read(&mut wanted, &request).await?;
        pins |= wanted.flags & (Flags::TAINT | Flags::UNREADABLE);
        if readings.is_empty() {
            return Ok((pins, recorded.clone()));
        }

        // On old releases, RESET SESSION AUTHORIZATION sets the role to `none`, where it should restore the default.
        if let Some(role) = readings.iter_mut().find(|reading| self.server.mishandles_role && *reading.name == *b"role")
            && role.value.as_deref() == Some(b"none")
            && may_have_reset(suspected, &role.name)
        {
            role.value.clone_from(&role.default);
        }

        // A startup setting that now has the server's default value was either RESET, or SET to that same value.
        let may_be_reset = |reading: &Reading| {
            let differs = |given| Some(given) != reading.value.as_deref();
            may_have_reset(suspected, &reading.name)
                && reading.value == reading.default
                && startup.get(&reading.name).is_some_and(differs)
        };
        let may_be_set = |name: &Name| suspected.settings.contains(name) || recorded.get(name) != startup.get(name);
        let is_unclear = readings.iter().any(|reading| may_be_reset(reading) && may_be_set(&reading.name));
        let explicit = if is_unclear { self.set_in_session().await? } else { Vec::new() };

        let (mut values, mut restored) = (recorded.values().clone(), std::collections::BTreeMap::new());
        for reading in readings {
            let is_reset = may_be_reset(&reading) && !explicit.contains(&reading.name);
            let Reading { name, value, default } = reading;
            let repair = self.server.repairs.get(&name);
            let is_pools = repair.is_some()
                && (repair == value.as_deref() || value == default && may_have_reset(suspected, &name));
            // Once set, a custom setting reads as empty even after a reset. Reading one that was never set is an error,
            // so the empty value must move with the client.
            let is_defined = name.contains(&b'.') && value.as_deref() == Some(b"") && !has_seen_error;
            let follows_user = *name == *b"role" && values.contains_key(&b"session_authorization"[..]);
            match (startup.get(&name), value) {
                (Some(given), _) if is_reset => {
                    restored.insert(name.clone(), given.into());
                    values.insert(name, given.into())
                }
                (None, _) if is_pools && !follows_user => values.remove(&name),
                (_, Some(value)) if value.len() > LONGEST_VALUE => {
                    pins |= Flags::UNREADABLE;
                    None
                }
                (given, Some(value))
                    if given.is_some() || is_defined || follows_user || default.as_ref() != Some(&value) =>
                {
                    values.insert(name, value.into())
                }
                _ => values.remove(&name),
            };
        }
        // On old releases, rolling back the probe's resets may bring back a role that the client had left, or lose its
        // current one. The role is therefore set again.
        if self.server.mishandles_role && has_identity {
            self.run(|script| script.run("RESET ROLE")).await?;
            restored.extend(values.get_key_value(&b"role"[..]).map(|(name, role)| (name.clone(), role.clone())));
        }
        self.restore(&Settings::new(restored)).await?;
        if !self.server.repairs.values().is_empty() {
            self.repair(&Settings::new(values.clone())).await?;
        }
        if values.len() > MAX_SETTINGS {
            return Ok((pins | Flags::UNREADABLE, recorded.clone()));
        }
        Ok((pins, if values == *recorded.values() { recorded.clone() } else { Arc::new(Settings::new(values)) }))
    }

    pub(super) async fn restore(&mut self, settings: &Settings) -> Result<(), ScriptError> {
        if !settings.values().is_empty() {
            self.run(|script| {
                script.run(BEGIN);
                script.prepare(SET_CONFIG, 2);
                settings.in_order().for_each(|(name, value)| script.execute(&[name, value]));
                script.run("COMMIT");
            })
            .await?;
        }
        Ok(())
    }

    async fn set_in_session(&mut self) -> Result<Vec<Name>, ScriptError> {
        Ok(self
            .run(write_set_in_session)
            .await?
            .into_iter()
            .flatten()
            .map(|name| name.to_ascii_lowercase().into())
            .collect())
    }

    async fn read(
        &mut self,
        wanted: &mut Effects,
        request: &ProbeRequest<'_>,
    ) -> Result<(Flags, Vec<Reading>), ScriptError> {
        let (objects, names) = (objects_in(wanted), &mut wanted.settings);
        sort_identities_first(names);
        let rows = loop {
            if objects.is_empty() && names.is_empty() {
                return Ok((Flags::empty(), Vec::new()));
            }
            match self.run(|script| write_probe(script, &objects, names, has_identity(request.recorded))).await {
                // If the user may not even read a setting, then its SET has failed, so the probe is retried without it.
                Err(error @ ScriptError::Sql(_, before))
                    if request.has_seen_error
                        && error.is_forbidden()
                        && (objects.len()..objects.len() + names.len()).contains(&before) =>
                {
                    names.remove(before - objects.len());
                }
                outcome => break outcome?,
            }
        };
        Ok(interpret(rows, &objects, std::mem::take(names)))
    }
}

fn objects_in(wanted: &Effects) -> Vec<&'static (Flags, &'static str)> {
    SESSION_OBJECTS.iter().filter(|(flag, _)| wanted.flags.contains(*flag)).collect()
}

fn has_identity(settings: &Settings) -> bool {
    IDENTITIES.iter().any(|name| settings.get(name).is_some())
}

/// The session's user and role are read first, because the probe resets them before it reads the other settings.
fn sort_identities_first(names: &mut [Name]) {
    names.sort_by_key(|name| (**name != *IDENTITIES[1], **name != *IDENTITIES[0]));
}

fn write_set_in_session(script: &mut Script) {
    [BEGIN, SET_IN_SESSION, "COMMIT"].into_iter().for_each(|sql| script.run(sql));
}

/// Whether the suspected SQL may have left `name` reset. A later SET rules that out only for the settings that
/// `pg_settings` does not list. For the others, the caller can ask the server.
fn may_have_reset(suspected: &Effects, name: &Name) -> bool {
    let (is_identity, is_custom) = (IDENTITIES.contains(&&**name), name.contains(&b'.'));
    let is_covered = suspected.settings.contains(name) || !is_identity && suspected.flags.contains(Flags::RESETS_ALL);
    let is_assigned_last = (is_identity || is_custom) && suspected.assigned.contains(name);
    suspected.flags.contains(Flags::RESETS) && is_covered && !is_assigned_last
}

/// Writes the probe's SQL. It reads the defaults after a RESET ALL that it then rolls back, which is far cheaper than
/// reading `pg_settings`.
fn write_probe(script: &mut Script, objects: &[&(Flags, &str)], names: &[Name], has_identity: bool) {
    let read = |script: &mut Script, names: &[Name]| {
        script.prepare(VALUE, 1);
        names.iter().for_each(|name| script.execute(&[name]));
    };
    script.run(BEGIN);
    for (_, source) in objects {
        script.run(format!("SELECT EXISTS (SELECT FROM pg_catalog.{source})"));
    }
    let (identities, others) = names.split_at(names.iter().take_while(|name| IDENTITIES.contains(&&***name)).count());
    if !identities.is_empty() || has_identity && !others.is_empty() {
        read(script, identities);
        script.run("RESET SESSION AUTHORIZATION");
        script.run("RESET ROLE");
    }
    if !names.is_empty() {
        read(script, others);
        script.run("RESET ALL");
        read(script, names);
    }
    script.run("ROLLBACK");
}

fn interpret(mut rows: Rows, objects: &[&(Flags, &str)], names: Vec<Name>) -> (Flags, Vec<Reading>) {
    rows.resize(objects.len() + 2 * names.len(), None);
    let defaults = rows.split_off(objects.len() + names.len());
    let values = rows.split_off(objects.len());
    let found = objects.iter().zip(rows).filter(|(_, exists)| exists.as_deref() != Some(&[0]));
    let readings =
        names.into_iter().zip(values).zip(defaults).map(|((name, value), default)| Reading { name, value, default });
    (found.map(|((flag, _), _)| *flag).collect(), readings.collect())
}
