//! Translates a PgBouncer config into a leasepool config, for `leasepool import`.
//!
//! Where the two differ, the result never lets in more users than PgBouncer did, and a note says what changed.
//!
//! [`from_pgbouncer`] fills one [`Import`], which holds the new TOML and the notes, in these steps:
//!
//! 1. `ini` parses the files into `IniKeys`. Reading a key removes it from there.
//! 2. `listen` translates the addresses and client TLS, and `users` reads `auth_type` and `auth_file`.
//! 3. `defaults` translates the settings that apply to every pool, and `databases` makes the pools. `lookups` adds
//!    those in which `auth_query` runs.
//! 4. `hba` translates the HBA file, and `ldap` the options of a login by LDAP. `users` then writes the users.
//! 5. Each key that is left unread gets a note, whose text comes from `reasons`.

mod connect_query;
mod databases;
mod defaults;
mod hba;
mod ini;
mod ldap;
mod listen;
mod lookups;
pub(super) mod reasons;
#[cfg(test)]
mod tests;
mod users;

use std::{
    fmt,
    path::{Path, PathBuf},
    time::Duration,
};

use ini::IniKeys;
use toml::{Table, Value};

use super::{Config, ConfigError, DEFAULT_HTTP, Environment, Overrides};

type Result<T, E = ConfigError> = std::result::Result<T, E>;

/// PgBouncer turns a timeout off with 0. A timeout that leasepool cannot turn off is set to this instead.
const FOREVER: Duration = Duration::from_secs(365 * 24 * 3600);

/// The result of an import. Its `Display` is the new config file, with the notes as comments at the top.
#[derive(Default)]
pub struct Import {
    /// What could not be carried over as it was.
    pub notes: Vec<String>,
    config: Table,
    auth_file: Option<PathBuf>,
    /// Why a file of users or rules could not be read.
    unreadable: Option<String>,
}

/// Whether a file that is not a leasepool config is meant as PgBouncer's.
pub(super) fn is_pgbouncers(path: &Path, text: &str) -> bool {
    let is_section =
        |line: &str| ["[pgbouncer]", "[databases]"].iter().any(|name| line.trim().eq_ignore_ascii_case(name));
    path.extension().is_some_and(|ending| ending == "ini") || text.lines().any(is_section)
}

/// Returns the config that `leasepool import` would print.
pub(super) fn load(path: &Path, overrides: &Overrides) -> Result<Config> {
    let mut import = translate(path)?;
    // To go on without such a file would, at a reload, disconnect every client.
    if let Some(error) = &import.unreadable {
        return Err(ConfigError::new(format!("{}: {error}", path.display())));
    }
    listen::drop_unknown_hosts(&mut import);
    let config = import.parse(overrides).map_err(|error| {
        let notes: String = import.notes.iter().map(|note| format!("\nnote: {note}")).collect();
        ConfigError::new(format!("{}: in what `leasepool import` makes of it, {error}{notes}", path.display()))
    })?;
    Ok(Config { notes: import.notes, auth_file: import.auth_file, ..config })
}

pub fn from_pgbouncer(path: &Path) -> Result<Import> {
    let mut import = translate(path)?;
    if let Err(error) = import.parse(&Overrides::default()) {
        import.note(format!("`leasepool check` does not pass yet: {error}"));
    }
    Ok(import)
}

fn translate(path: &Path) -> Result<Import> {
    let mut sections = ini::read_ini(path)?;
    let missing = || ConfigError::new(format!("{} has no [pgbouncer] section", path.display()));
    let (mut settings, mut import) = (sections.remove("pgbouncer").ok_or_else(missing)?, Import::default());
    for key in settings.with_trailing_comments() {
        import
            .note(format!("{key}: what looks like a comment is part of its value; a comment needs a line of its own"));
    }
    let mut listen = listen::translate(&mut settings, &mut import)?;
    let [databases, user_entries] = ["databases", "users"].map(|name| sections.remove(name).unwrap_or_default());
    let users = users::ImportedUsers::read(&mut settings, user_entries, &mut listen, &mut import)?;
    let defaults = defaults::PoolDefaults::read(&mut settings, &listen, &mut import)?;
    let lookups = databases::translate(databases, &mut settings, &defaults, &users, &mut import)?;
    users.write(&mut settings, &lookups, &mut import)?;
    put(&mut import.config, "listen", listen.table);
    put(&mut import.config, "defaults", defaults.table);
    translate_connection_log(&mut settings, &mut import)?;
    import.note_unused("", settings);
    for (name, keys) in sections {
        import.note(format!("[{name}], with {} keys: {}", keys.0.len(), reasons::for_section(&name)));
    }
    Ok(import)
}

/// PgBouncer logs connections by default, but the trail is turned on only for a file that asks for that.
fn translate_connection_log(settings: &mut IniKeys, import: &mut Import) -> Result<()> {
    let flags = [settings.number("log_connections")?, settings.number("log_disconnections")?];
    if flags.into_iter().flatten().any(|flag| flag != 0) {
        put(&mut import.config, "audit", Table::from_iter([("file".into(), "-".into())]));
        import.note("log_connections, log_disconnections: became [audit], which writes JSON lines to standard output");
    }
    Ok(())
}

impl Import {
    fn parse(&self, overrides: &Overrides) -> Result<Config, String> {
        let environment = Environment { folder: Path::new(""), variable: &|_| None };
        let parsed = Config::parse(&self.config.to_string(), overrides, &environment);
        parsed.map_err(|error| format!("{}: {}", error.key.join("."), error.problem))
    }

    fn note(&mut self, text: impl Into<String>) {
        self.notes.push(text.into().replace(char::is_control, "?"));
    }

    fn note_unreadable(&mut self, error: String, consequence: &str) {
        self.note(format!("{error}; {consequence}"));
        self.unreadable.get_or_insert(error);
    }

    /// Adds a note for each key that was not read. `prefix` names the database or user that the keys belong to.
    fn note_unused(&mut self, prefix: &str, keys: IniKeys) {
        for key in keys.0.keys() {
            let meant = keys.closest_known(key).filter(|_| !reasons::is_known(key));
            let hint = meant.map(|known| format!("; did you mean {known}?")).unwrap_or_default();
            self.note(format!("{prefix}{key}: {}{hint}", reasons::for_key(key)));
        }
    }
}

fn put(table: &mut Table, key: &str, value: impl Into<Value>) {
    table.insert(key.to_owned(), value.into());
}

/// Returns `wanted`, or a longer form of it if `table` has that key.
fn free_name(table: &Table, wanted: &str) -> String {
    let mut name = wanted.to_owned();
    while table.contains_key(&name) {
        name.push('_');
    }
    name
}

fn format_duration(duration: Duration) -> String {
    format!("{}ms", duration.min(FOREVER).as_nanos().div_ceil(1_000_000)).replace("000ms", "s")
}

/// Formats a timeout for which 0 means "never" to PgBouncer.
fn format_timeout(limit: Duration) -> String {
    format_duration(if limit.is_zero() { FOREVER } else { limit })
}

impl fmt::Display for Import {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "# Imported from PgBouncer. It may hold passwords, so let only leasepool read it.")?;
        write!(f, "# leasepool also serves metrics and a status page, ")?;
        writeln!(f, "at {DEFAULT_HTTP} unless [http] says otherwise.")?;
        if !self.notes.is_empty() {
            writeln!(f, "#\n# Not carried over as it was:")?;
        }
        self.notes.iter().try_for_each(|note| writeln!(f, "# - {note}"))?;
        write!(f, "\n{}", self.config)
    }
}
