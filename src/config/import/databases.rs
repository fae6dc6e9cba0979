//! Translates PgBouncer's `[databases]` into `[pools]`.

use toml::{Table, Value};

use super::{
    Import, Result, connect_query,
    defaults::{self, PoolDefaults, UrlKeys},
    free_name,
    ini::{IniEntry, IniKeys},
    lookups::{AuthKeys, ImportedLookups},
    put, reasons,
    users::ImportedUsers,
};

/// PgBouncer's name for every database that is not listed.
pub const ANY_DATABASE: &str = "*";

/// One line of `[databases]`.
pub struct ImportedDatabase {
    pub name: String,
    /// Where its server is, without any login.
    pub conninfo: UrlKeys,
    pub auth: AuthKeys,
    /// This is `None` if no client can use the database.
    pub pool: Option<Table>,
}

/// Adds `[pools]` to the config.
pub fn translate(
    entries: IniKeys,
    settings: &mut IniKeys,
    defaults: &PoolDefaults,
    users: &ImportedUsers,
    import: &mut Import,
) -> Result<ImportedLookups> {
    let (auth, mut databases) = (AuthKeys::read(settings), Vec::new());
    for entry in entries.0.values() {
        if entry.key != ANY_DATABASE && entry.key.contains('*') {
            import.note(format!(
                "database \"{}\": left out, since leasepool would take its name for a pattern",
                entry.key
            ));
        } else {
            databases.push(ImportedDatabase::read(entry, &auth, defaults, users, import)?);
        }
    }
    let mut pools: Table =
        databases.iter().filter_map(|own| Some((own.name.clone(), own.pool.clone()?.into()))).collect();
    // `*` must not come to serve a name that PgBouncer refuses.
    if databases.iter().any(|database| database.pool.is_none()) && pools.remove(ANY_DATABASE).is_some() {
        import.note("database *: left out, since it would also serve the databases that are left out; remove those");
    }
    let mut lookups = ImportedLookups::add_pools(&databases, &auth, &mut pools, users, import);
    // A grant of `*` would lead the users of `auth_query` to the databases that have no auth_user too.
    let is_covered = |database: &&ImportedDatabase| database.auth.user.is_some() && pools.contains_key(&database.name);
    lookups.grants = databases.iter().filter(is_covered).map(|database| database.name.clone()).collect();
    if lookups.grants.len() == databases.len() {
        lookups.grants = vec![ANY_DATABASE.to_owned()];
    } else if let Some(grant) = lookups.grants.iter_mut().find(|name| *name == ANY_DATABASE)
        && let Some(Value::Table(mut pool)) = pools.remove(ANY_DATABASE)
    {
        *grant = free_name(&pools, "others");
        put(&mut pool, "database", ANY_DATABASE);
        put(&mut pools, grant, pool);
    }
    put(&mut import.config, "pools", pools);
    Ok(lookups)
}

impl ImportedDatabase {
    fn read(
        entry: &IniEntry,
        auth: &AuthKeys,
        defaults: &PoolDefaults,
        users: &ImportedUsers,
        import: &mut Import,
    ) -> Result<Self> {
        let (mut keys, prefix) = (entry.pairs()?, format!("database \"{}\": ", entry.key));
        let mut conninfo = defaults.conninfo.clone();
        for key in ["host", "port", "dbname", "application_name"] {
            conninfo.extend(keys.text(key).map(|value| (key, value)));
        }
        let is_round_robin = keys.choice("load_balance_hosts", &["round-robin", "disable"])? != Some("disable");
        if is_round_robin && conninfo["host"].contains(',') {
            conninfo.insert("load_balance_hosts", "random".into());
        }
        if conninfo["host"].contains('@') {
            import
                .note(format!("{prefix}its host is an abstract socket, which is not supported; put another in `url`"));
        }
        let mut pool = defaults::read_limits(&mut keys, "pool_size")?;
        put_session(&mut keys, &mut pool);
        let (forced_user, has_password) = (keys.text("user"), keys.0.contains_key("password"));
        let is_usable = forced_user.is_some() || !users.allows_anyone;
        if let Some(user) = &forced_user {
            let password = keys.text("password").or_else(|| users.password_for_server(user, &prefix, import));
            put(&mut pool, "url", url(&conninfo, Some(user), password.as_deref()));
            pool.extend(users.own_settings.get(user).cloned().unwrap_or_default());
        } else if is_usable {
            put(&mut pool, "url", url(&conninfo, None, None));
            put(&mut pool, "credentials", Table::from_iter([("source".to_owned(), "client".into())]));
            let own: Table =
                users.own_settings.iter().map(|(name, keys)| (name.clone(), keys.clone().into())).collect();
            pool.extend((!own.is_empty()).then(|| ("users".to_owned(), own.into())));
        } else {
            import.note(format!("{prefix}left out, since auth_type = any needs user="));
        }
        defaults::fit_min_size(&mut pool, &defaults.table);
        let auth = AuthKeys::read(&mut keys).or(auth);
        // The rest of an unquoted password that has a space looks like more keys, so unknown keys are not named.
        let count = keys.0.len();
        keys.0.retain(|key, _| !has_password || reasons::is_known(key));
        let unknown = count - keys.0.len();
        if unknown > 0 {
            import.note(format!("{prefix}{unknown} unknown keys, not shown as they may be part of the password; one with spaces needs quotes"));
        }
        import.note_unused(&prefix, keys);
        Ok(Self { name: entry.key.clone(), conninfo, auth, pool: is_usable.then_some(pool) })
    }
}

/// Translates what each new backend is given: the settings and `connect_query`.
fn put_session(keys: &mut IniKeys, pool: &mut Table) {
    let given = ["client_encoding", "datestyle", "timezone"].map(|key| Some((key.to_owned(), keys.text(key)?.into())));
    let mut settings: Table = given.into_iter().flatten().collect();
    if let Some(sql) = keys.text("connect_query") {
        match connect_query::as_settings(&sql) {
            Some(set) => settings.extend(set),
            None => put(pool, "connect_query", sql),
        }
    }
    settings.remove("role").into_iter().for_each(|role| put(pool, "role", role));
    if !settings.is_empty() {
        put(pool, "settings", settings);
    }
}

pub fn url(conninfo: &UrlKeys, user: Option<&str>, password: Option<&str>) -> String {
    let login = [("user", user), ("password", password)].into_iter().filter_map(|(key, value)| Some((key, value?)));
    let pairs = conninfo.iter().map(|(key, value)| (*key, value.as_str())).chain(login);
    pairs.map(|(key, value)| format!("{key}={}", quoted(value))).collect::<Vec<_>>().join(" ")
}

/// Quotes a value for a libpq connection string, if it needs that.
fn quoted(value: &str) -> String {
    match value.contains(|each: char| each.is_whitespace() || "'\\".contains(each)) {
        true => format!("'{}'", value.replace('\\', "\\\\").replace('\'', "\\'")),
        false => value.to_owned(),
    }
}
