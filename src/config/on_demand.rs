//! The keys of a `[pools.NAME]` table that stands for many pools, and the config of each pool that is made from it.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc, time::Duration};

use serde::Deserialize;

use super::{
    CredentialsConfig, KeyError, PoolConfig,
    pools::{Folders, PoolTable},
    values::{Keyword, TimeSpan, in_range},
};
use crate::{
    frontend::{EntryRules, Mode, PoolKey},
    pool::Cap,
    postgres::MAX_NAME_BYTES,
    text,
};

/// Stands for the name that the client asked for.
pub const DATABASE: &str = "{database}";
const DEFAULT_MAX_POOLS: usize = 2000;
/// This is for a pool that has no `idle_timeout`.
const DEFAULT_REMOVE_AFTER: Duration = Duration::from_secs(3600);

/// `[pools.NAME.users.USER]`: what differs in one user's own pool.
#[derive(Deserialize, Default, Clone)]
#[serde(deny_unknown_fields, default, expecting = "a table, such as { max_size = 5 }")]
pub struct PoolUserTable {
    mode: Option<Keyword<Mode>>,
    min_size: Option<usize>,
    max_size: Option<usize>,
    max_user_connections: Option<usize>,
    acquire_timeout: Option<TimeSpan>,
    idle_in_transaction_timeout: Option<TimeSpan>,
    query_timeout: Option<TimeSpan>,
    client_idle_timeout: Option<TimeSpan>,
}

#[derive(Debug, Clone, Copy)]
pub struct CapLimits {
    pub total: Option<usize>,
    pub database: Option<usize>,
    pub user: Option<usize>,
}

impl PoolTable {
    pub(super) fn resolve_with_users(mut self, name: &str, folders: Folders) -> Result<PoolConfig, KeyError> {
        let (tables, mut users) = (self.users.take().unwrap_or_default(), BTreeMap::new());
        let mut pool = self.resolve(name, folders, false)?;
        for (user, own) in tables {
            let table = Self {
                mode: own.mode.or(self.mode),
                min_size: own.min_size.or(self.min_size.map(|size| size.min(own.max_size.unwrap_or(size)))),
                max_size: own.max_size.or(self.max_size),
                max_user_connections: own.max_user_connections.or(self.max_user_connections),
                acquire_timeout: own.acquire_timeout.or(self.acquire_timeout),
                idle_in_transaction_timeout: own.idle_in_transaction_timeout.or(self.idle_in_transaction_timeout),
                query_timeout: own.query_timeout.or(self.query_timeout),
                client_idle_timeout: own.client_idle_timeout.or(self.client_idle_timeout),
                ..self.clone()
            };
            let resolved = table.resolve(name, folders, true).map_err(KeyError::within(&user));
            users.insert(user, resolved.map_err(KeyError::within("users"))?);
        }
        (pool.entry.own_pools, pool.users) = (users.keys().cloned().collect(), Arc::new(users));
        if pool.profile.database.contains('*') {
            return Ok(pool);
        }
        let database = pool.profile.database.clone();
        let unfit = |key| {
            KeyError::at(key, format!("this pool's database cannot stand for {DATABASE} here; write the value out"))
        };
        pool.bind(&database, None).map_err(unfit)
    }

    pub(super) fn entry_rules(
        &self,
        is_per_user: bool,
        idle_timeout: Option<Duration>,
    ) -> Result<EntryRules, KeyError> {
        let remove_after = self.remove_after.map(|span| span.not_zero("remove_after")).transpose()?;
        Ok(EntryRules {
            is_per_user,
            max_pools: in_range("max_pools", self.max_pools.unwrap_or(DEFAULT_MAX_POOLS), 1..=100_000)?,
            remove_after: remove_after.or(idle_timeout).unwrap_or(DEFAULT_REMOVE_AFTER),
            max_db_clients: limit("max_db_clients", self.max_db_clients)?,
            ..EntryRules::default()
        })
    }

    pub(super) fn cap_limits(&self) -> Result<CapLimits, KeyError> {
        Ok(CapLimits {
            total: limit("max_total_connections", self.max_total_connections)?,
            database: limit("max_db_connections", self.max_db_connections)?,
            user: limit("max_user_connections", self.max_user_connections)?,
        })
    }
}

/// Zero means no limit, so that one pool or user can be let off a limit that the others have.
fn limit(key: &str, given: Option<usize>) -> Result<Option<usize>, KeyError> {
    given.filter(|most| *most > 0).map(|most| in_range(key, most, 0..=1_000_000)).transpose()
}

impl PoolConfig {
    /// Returns the config of a pool that is made on demand, or `None` if this table makes no such pool.
    pub(crate) fn instance(&self, key: &PoolKey, name: &str) -> Option<Self> {
        let is_fit = key.database.len() <= MAX_NAME_BYTES && !key.database.contains(char::is_control);
        let has_right_user = key.user.is_some() || !self.entry.is_per_user && self.settings.is_on_demand;
        let own = key.user.as_ref().and_then(|user| self.users.get(user)).unwrap_or(self);
        let template =
            (is_fit && has_right_user && text::matches(&self.profile.database, &key.database)).then_some(own)?;
        let mut pool = template.clone().bind(&key.database, key.user.as_deref()).ok()?;
        (pool.name, pool.settings.is_on_demand) = (name.to_owned(), true);
        Some(pool)
    }

    /// Puts `database` in, and names the caps. The error is the key whose value cannot take that name.
    ///
    /// The name goes only into values that have been parsed already, so it can never add a key. Where a value has a
    /// syntax of its own, as a host, a path or an argument has, only a plain name may go.
    fn bind(mut self, database: &str, client: Option<&str>) -> Result<Self, &'static str> {
        let is_plain =
            !database.starts_with('-') && database.chars().all(|each| each.is_alphanumeric() || "_-".contains(each));
        let fill = |key, value: &mut String, is_name: bool| {
            if value.contains(DATABASE) {
                *value = value.replace(DATABASE, database);
                // The server would cut a longer name short, and it might then be another's.
                return if is_name && value.len() <= MAX_NAME_BYTES || !is_name && is_plain {
                    Ok(())
                } else {
                    Err(key)
                };
            }
            Ok(())
        };
        let fill_path = |path: &mut PathBuf| match path.to_str().map(str::to_owned) {
            Some(mut text) => fill("credentials", &mut text, false).map(|()| *path = text.into()),
            None => Ok(()),
        };
        for (key, value) in self.url.values_mut() {
            // DNS ignores case, so another spelling would lead around the rules for a name.
            let has_other_spellings = !database.is_ascii() || database.contains(|each: char| each.is_uppercase());
            if key == "host" && has_other_spellings && value.contains(DATABASE) {
                return Err("url");
            }
            fill("url", value, matches!(key, "dbname" | "user" | "application_name"))?;
        }
        self.profile.role.iter_mut().try_for_each(|role| fill("role", role, true))?;
        match &mut self.credentials {
            CredentialsConfig::Vault { path, vault } => {
                vault.iter_mut().chain([path]).try_for_each(|value| fill("credentials", value, false))?
            }
            CredentialsConfig::File(path) => fill_path(path)?,
            CredentialsConfig::Command(command) => {
                fill_path(&mut command.program)?;
                command.arguments.iter_mut().try_for_each(|argument| fill("credentials", argument, false))?;
            }
            CredentialsConfig::InUrl | CredentialsConfig::Client => {}
        }
        if let Some(replicas) = &mut self.replicas {
            replicas.pool = replicas.pool.clone().bind(database, client).map_err(|_| "replicas")?;
        }
        database.clone_into(&mut self.profile.database);
        self.settings.caps = self.caps_for(client.filter(|_| self.entry.is_per_user));
        Ok(self)
    }

    /// A user from Vault changes with each lease, so its role or its table stands for it.
    fn caps_for(&self, client: Option<&str>) -> Vec<Cap> {
        let user = client.or(self.url.user()).or(self.profile.role.as_deref()).unwrap_or(&self.name);
        let all = [
            (Cap::OF_DATABASE, &*self.profile.database, self.caps.database),
            ("max_user_connections", user, self.caps.user),
            ("max_total_connections", &self.name, self.caps.total),
        ];
        let given = all
            .into_iter()
            .filter_map(|(key, scope, most)| Some(Cap { key, scope: scope.to_owned(), connections: most? }));
        let mut caps: Vec<_> = given.collect();
        caps.sort_by_key(|cap| cap.connections);
        caps
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{Config, Environment, Overrides};

    fn instance(keys: &str, database: &str) -> Option<PoolConfig> {
        let environment =
            Environment { folder: "/etc".as_ref(), variable: &|name| (name == "VAULT_TOKEN").then(|| "any".into()) };
        let text = format!("[vault]\naddress = 'http://127.0.0.1:1'\n[pools.'*']\n{keys}");
        let config = Config::parse(&text, &Overrides::default(), &environment).unwrap();
        config.pools[0].instance(&PoolKey { entry: "*".into(), database: database.into(), user: None }, "made")
    }

    const ODD: [&str; 10] =
        ["a b", "a?host=x", "a host=x", "a/b", "..", "a%2Fb", "a,b", "x.y", "a'\";--", "{database}"];

    #[test]
    fn a_clients_name_stays_one_value() {
        for url in ["postgres://app@db/{database}", "host=db user=app dbname={database}", "mysql://app@db/{database}"] {
            for name in ODD {
                let pool = instance(&format!("url = '{url}'\nrole = '{{database}}_owner'"), name).unwrap();
                assert_eq!(pool.url.redacted(), format!("dbname={name} host=db user=app"));
                assert_eq!(pool.profile.role, Some(format!("{name}_owner")));
            }
        }
    }

    #[test]
    fn only_a_plain_name_goes_into_a_host_a_path_or_a_command() {
        for keys in [
            "url = 'postgres://app@{database}.internal'",
            "url = 'postgres://app@db?options=-csearch_path%3D{database}'",
            "url = 'postgres://db'\ncredentials = { source = 'vault', path = 'database/creds/{database}' }",
            "url = 'postgres://db'\ncredentials = { source = 'file', path = '{database}.txt' }",
            "url = 'postgres://db'\ncredentials = { source = 'command', command = ['token', '{database}'] }",
        ] {
            assert!(instance(keys, "team-a_1").is_some(), "{keys}");
            for name in ["Team", "é"] {
                assert_eq!(instance(keys, name).is_some(), !keys.contains(".internal"), "{keys}");
            }
            assert!(ODD.iter().chain(&["-x"]).all(|name| instance(keys, name).is_none()), "{keys}");
        }
    }

    #[test]
    fn a_name_that_the_server_would_cut_short_is_refused() {
        let keys = "url = 'postgres://app@db'\nrole = '{database}_owner'";
        assert_eq!([57, 58].map(|length| instance(keys, &"x".repeat(length)).is_some()), [true, false]);
        assert!(instance(keys, "a\nb").is_none());
    }
}
