//! Translates `auth_user`, `auth_query` and `auth_dbname` into `auth_query` tables, and the pools that they run in.

use std::collections::BTreeMap;

use toml::{Table, Value};

use super::{
    Import,
    databases::{ANY_DATABASE, ImportedDatabase, url},
    free_name,
    ini::IniKeys,
    put,
    users::ImportedUsers,
};

const LOOKUP_POOL_SIZE: u32 = 2;

/// These stand in `[pgbouncer]`, and a database may override each.
#[derive(Clone)]
pub struct AuthKeys {
    pub user: Option<String>,
    query: Option<String>,
    database: Option<String>,
}

impl AuthKeys {
    pub fn read(keys: &mut IniKeys) -> Self {
        Self { user: keys.text("auth_user"), query: keys.text("auth_query"), database: keys.text("auth_dbname") }
    }

    pub fn or(self, other: &Self) -> Self {
        let Self { user, query, database } = other.clone();
        Self { user: self.user.or(user), query: self.query.or(query), database: self.database.or(database) }
    }
}

#[derive(Default)]
pub struct ImportedLookups {
    /// Each is an `auth_query` table. The one for `*` comes last.
    queries: Vec<Table>,
    /// The one for the console, which only `auth_dbname` gives.
    console: Option<Table>,
    /// The pools of the users that are looked up.
    pub grants: Vec<String>,
}

impl ImportedLookups {
    pub fn add_pools(
        databases: &[ImportedDatabase],
        global: &AuthKeys,
        pools: &mut Table,
        users: &ImportedUsers,
        import: &mut Import,
    ) -> Self {
        let mut lookups = Self::default();
        if !users.uses_auth_file() {
            return lookups;
        }
        let by_name: BTreeMap<_, _> = databases.iter().map(|database| (database.name.as_str(), database)).collect();
        let mut pool_names = BTreeMap::new();
        let mut query_for = |own: Option<&str>, auth: &AuthKeys| {
            let (user, place) = (auth.user.clone()?, auth.database.as_deref().or(own)?.to_owned());
            let Some(server) = by_name.get(&*place).or(by_name.get(ANY_DATABASE)) else {
                import.note(format!("auth_dbname: \"{place}\" is not in [databases], so nobody is looked up there"));
                return None;
            };
            let pool = pool_names.entry((place.clone(), user.clone())).or_insert_with(|| {
                let name =
                    free_name(pools, &if place == ANY_DATABASE { "auth".into() } else { format!("auth_{place}") });
                put(
                    pools,
                    &name,
                    lookup_pool(server, &place, &user, users.password_for_server(&user, "auth_user: ", import)),
                );
                name
            });
            let sql = auth.query.clone().map(|sql| ("sql".to_owned(), sql.into()));
            Some(Table::from_iter([("pool".to_owned(), Value::from(pool.clone()))].into_iter().chain(sql)))
        };
        let (any, listed): (Vec<_>, Vec<_>) = databases.iter().partition(|database| database.name == ANY_DATABASE);
        for database in listed.into_iter().chain(any) {
            let Some(mut query) = query_for(Some(&database.name), &database.auth) else { continue };
            put(&mut query, "databases", database.name.as_str());
            lookups.queries.push(query);
        }
        lookups.console = query_for(None, global);
        lookups
    }

    /// Returns a user's `auth_query`, or `None` if nobody is looked up.
    pub fn auth_query(&self, for_console: bool) -> Option<Value> {
        let mut console = self.console.clone().filter(|_| for_console);
        console.iter_mut().for_each(|query| put(query, "databases", "pgbouncer"));
        match &console.into_iter().chain(self.queries.clone()).collect::<Vec<_>>()[..] {
            [] => None,
            [only] => Some(only.clone().into()),
            several => Some(several.to_vec().into()),
        }
    }

    pub fn serves_console(&self) -> bool {
        self.console.is_some()
    }
}

fn lookup_pool(server: &ImportedDatabase, database: &str, user: &str, password: Option<String>) -> Table {
    let mut pool = Table::new();
    put(&mut pool, "database", database);
    put(&mut pool, "url", url(&server.conninfo, Some(user), password.as_deref()));
    put(&mut pool, "min_size", 0);
    put(&mut pool, "max_size", LOOKUP_POOL_SIZE);
    let cap = server.pool.as_ref().and_then(|own| own.get_key_value("max_db_connections"));
    pool.extend(cap.map(|(key, value)| (key.clone(), value.clone())));
    pool
}
