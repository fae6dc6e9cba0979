//! Translates the settings in `[pgbouncer]` that apply to every pool.

use std::collections::BTreeMap;

use toml::{Table, Value};

use super::{Import, Result, format_duration, format_timeout, ini::IniKeys, listen::ImportedListener, put};
use crate::{credentials::MAX_POOL_SIZE, postgres::SSL_MODES};

/// The keys of a pool's `url`, by libpq's names.
pub type UrlKeys = BTreeMap<&'static str, String>;

/// What each pool starts from, before the keys of its database and its user apply.
pub struct PoolDefaults {
    /// This becomes `[defaults]`.
    pub table: Table,
    pub conninfo: UrlKeys,
}

/// Translates the keys that `[pgbouncer]` and a database both have. `size` names the key for the pool's size.
pub fn read_limits(keys: &mut IniKeys, size: &str) -> Result<Table> {
    let mut table = read_sizing(keys, size)?;
    for (ours, theirs) in [
        ("min_size", "min_pool_size"),
        ("max_db_connections", "max_db_connections"),
        ("max_db_clients", "max_db_client_connections"),
    ] {
        keys.number(theirs)?.into_iter().for_each(|number| put(&mut table, ours, number));
    }
    Ok(table)
}

/// Translates the keys that `[pgbouncer]` and a user both have, other than those of [`read_sizing`].
pub fn read_user_limits(keys: &mut IniKeys) -> Result<Table> {
    let mut table = Table::new();
    keys.number("max_user_connections")?.into_iter().for_each(|most| put(&mut table, "max_user_connections", most));
    for (ours, theirs) in [
        ("query_timeout", "query_timeout"),
        ("client_idle_timeout", "client_idle_timeout"),
        ("idle_in_transaction_timeout", "idle_transaction_timeout"),
    ] {
        if keys.0.contains_key(theirs) {
            put(&mut table, ours, format_duration(keys.seconds(theirs, 0)?));
        }
    }
    Ok(table)
}

pub fn read_sizing(keys: &mut IniKeys, size: &str) -> Result<Table> {
    let mut table = Table::new();
    keys.choice("pool_mode", &["session", "transaction", "statement"])?
        .into_iter()
        .for_each(|mode| put(&mut table, "mode", mode));
    // To PgBouncer, a size of 0 means no limit.
    let bounded = |size: u32| if size == 0 { MAX_POOL_SIZE as u32 } else { size.min(MAX_POOL_SIZE as u32) };
    keys.number(size)?.into_iter().for_each(|size| put(&mut table, "max_size", bounded(size)));
    Ok(table)
}

/// PgBouncer lets a pool's minimum exceed its size.
pub fn fit_min_size(pool: &mut Table, defaults: &Table) {
    let [min, max] =
        ["min_size", "max_size"].map(|key| pool.get(key).or(defaults.get(key)).and_then(Value::as_integer));
    max.filter(|max| min > Some(*max)).into_iter().for_each(|max| put(pool, "min_size", max));
}

impl PoolDefaults {
    /// Writes PgBouncer's own defaults out too, because leasepool's defaults differ.
    pub fn read(settings: &mut IniKeys, listen: &ImportedListener, import: &mut Import) -> Result<Self> {
        let mut pool = Table::new();
        put(&mut pool, "max_waiters", listen.max_clients);
        put(&mut pool, "acquire_timeout", format_timeout(settings.seconds("query_wait_timeout", 120)?));
        put(&mut pool, "idle_timeout", format_duration(settings.seconds("server_idle_timeout", 600)?));
        put(&mut pool, "check_after", format_duration(settings.seconds("server_check_delay", 30)?));
        // To PgBouncer a lifetime of 0 means that a backend is used once. To leasepool it would mean no limit.
        let lifetime = settings.seconds("server_lifetime", 3600)?;
        if lifetime.is_zero() {
            import.note("server_lifetime = 0: became isolation = \"strict\", which resets a backend for each client instead of closing it");
            put(&mut pool, "isolation", "strict");
        } else {
            put(&mut pool, "max_lifetime", format_duration(lifetime));
        }
        if settings.number("server_reset_query_always")?.is_some_and(|flag| flag != 0) {
            put(&mut pool, "isolation", "strict");
        }
        put(&mut pool, "remove_after", format_timeout(settings.seconds("autodb_idle_timeout", 3600)?));
        put(&mut pool, "mode", "session");
        put(&mut pool, "min_size", 0);
        put(&mut pool, "max_size", 20);
        pool.extend(read_limits(settings, "default_pool_size")?.into_iter().chain(read_user_limits(settings)?));
        Ok(Self { table: pool, conninfo: url_keys(settings, listen, import)? })
    }
}

fn url_keys(settings: &mut IniKeys, listen: &ImportedListener, import: &mut Import) -> Result<UrlKeys> {
    let mut pairs = BTreeMap::from([("host", listen.socket_directory.clone().unwrap_or("/tmp".into()))]);
    pairs.insert("connect_timeout", settings.seconds("server_connect_timeout", 15)?.as_secs_f64().ceil().to_string());
    for (ours, theirs) in [
        ("keepalives", "tcp_keepalive"),
        ("keepalives_idle", "tcp_keepidle"),
        ("keepalives_interval", "tcp_keepintvl"),
        ("keepalives_count", "tcp_keepcnt"),
        ("tcp_user_timeout", "tcp_user_timeout"),
    ] {
        pairs.extend(settings.number(theirs)?.map(|number| (ours, number.to_string())));
    }
    for (ours, theirs) in [("sslcert", "server_tls_cert_file"), ("sslkey", "server_tls_key_file")] {
        pairs.extend(settings.path(theirs).map(|path| (ours, path)));
    }
    let mut mode = settings.choice("server_tls_sslmode", SSL_MODES)?;
    if mode.is_some_and(|mode| mode.starts_with("verify")) {
        let roots = settings.path("server_tls_ca_file");
        if roots.is_none() && mode.replace("verify-full") == Some("verify-ca") {
            import.note("server_tls_sslmode = verify-ca: with the system's roots it became verify-full");
        }
        pairs.insert("sslrootcert", roots.unwrap_or("system".into()));
    }
    pairs.extend(mode.map(|mode| ("sslmode", mode.to_owned())));
    Ok(pairs)
}
