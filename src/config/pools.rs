//! The `[pools.NAME]` tables. A [`PoolTable`] is what the file says, and `resolve` checks it and fills in the defaults.

use std::{
    collections::{BTreeMap, HashMap},
    path::Path,
    sync::Arc,
    time::Duration,
};

use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use toml::Value;

use super::{
    CredentialsConfig, Environment, Includes, KeyError, Protocol,
    budget::BudgetTable,
    credentials::CredentialsTable,
    on_demand::{CapLimits, DATABASE, PoolUserTable},
    replicas::{ReplicasConfig, ReplicasTable},
    values::{Keyword, TimeSpan, identifier, in_range, sql},
};
use crate::{
    credentials::{self, Conninfo, MAX_POOL_SIZE},
    frontend::{BackendProfile, EntryRules, Isolation, Mode, SessionRules},
    mysql,
    pool::{ClientTimeouts, Limits, PoolSettings},
    postgres,
};

const DEFAULT_SIZE: usize = 20;

/// How long a backend may still be used after its login is revoked, if the pool has a `role`. Such a backend keeps
/// working after the revocation, so short transactions can finish.
const REVOCATION_GRACE: Duration = Duration::from_secs(2);

#[derive(Debug, Clone)]
pub struct PoolConfig {
    pub name: String,
    pub protocol: Protocol,
    pub url: Conninfo,
    pub credentials: CredentialsConfig,
    pub credential_rules: credentials::LeaseRules,
    pub profile: BackendProfile,
    pub settings: PoolSettings,
    pub rules: SessionRules,
    pub harmless_routines: Vec<String>,
    pub entry: EntryRules,
    pub replicas: Option<Box<ReplicasConfig>>,
    pub(super) caps: CapLimits,
    /// The same pool, as it is for each user that has settings of its own.
    pub(super) users: Arc<BTreeMap<String, PoolConfig>>,
}

/// Defines [`PoolTable`], so that each of its keys is sure to take its value from `[defaults]`.
macro_rules! pool_table {
    ($($key:ident: $type:ty,)*) => {
        #[derive(Deserialize, Default, Clone)]
        #[serde(deny_unknown_fields, default, expecting = "a table, such as [pools.orders]")]
        pub struct PoolTable {
            $(pub(super) $key: Option<$type>,)*
        }

        impl PoolTable {
            /// Returns the keys that it has taken.
            fn inherit(&mut self, defaults: &Self) -> Vec<&'static str> {
                let mut taken = Vec::new();
                $(if self.$key.is_none() && defaults.$key.is_some() {
                    self.$key.clone_from(&defaults.$key);
                    taken.push(stringify!($key));
                })*
                taken
            }
        }
    };
}

pool_table! {
    url: SecretString,
    database: String,
    credentials: CredentialsTable,
    role: String,
    settings: BTreeMap<String, Value>,
    connect_query: String,
    mode: Keyword<Mode>,
    min_size: usize,
    max_size: usize,
    max_waiters: usize,
    max_pinned: usize,
    acquire_timeout: TimeSpan,
    pause_timeout: TimeSpan,
    idle_timeout: TimeSpan,
    max_lifetime: TimeSpan,
    check_after: TimeSpan,
    validation_interval: TimeSpan,
    leak_threshold: TimeSpan,
    idle_in_transaction_timeout: TimeSpan,
    query_timeout: TimeSpan,
    client_idle_timeout: TimeSpan,
    isolation: Keyword<Isolation>,
    move_sessions: bool,
    defer_begin: bool,
    statements_per_backend: usize,
    statement_bytes_per_client: usize,
    harmless_routines: Vec<String>,
    budget: BudgetTable,
    replicas: ReplicasTable,
    max_pools: usize,
    remove_after: TimeSpan,
    max_total_connections: usize,
    max_db_connections: usize,
    max_user_connections: usize,
    max_db_clients: usize,
    users: BTreeMap<String, PoolUserTable>,
}

/// The folders at which the relative paths in `url`, `credentials` and `replicas` start.
#[derive(Clone, Copy)]
pub(super) struct Folders<'a> {
    url: &'a Path,
    credentials: &'a Path,
    replicas: &'a Path,
}

impl Folders<'_> {
    pub(super) fn of_replicas(self) -> Self {
        Self { url: self.replicas, credentials: self.replicas, ..self }
    }
}

/// Resolves every pool. With no users, a client's database name chooses its pool, so no two pools may share one.
pub(super) fn resolve_all(
    tables: BTreeMap<String, PoolTable>,
    defaults: &PoolTable,
    has_users: bool,
    main: &Environment,
    includes: &Includes,
) -> Result<Vec<PoolConfig>, KeyError> {
    let (mut pools, mut by_database) = (Vec::new(), HashMap::new());
    for (name, mut table) in tables {
        let (inherited, own) = (table.inherit(defaults), includes.environment_of("pools", &name, main));
        let folder_of = |key| if inherited.contains(&key) { main.folder } else { own.folder };
        let place = |error: KeyError| match error.key.first().is_some_and(|key| inherited.contains(&&**key)) {
            true => KeyError::within("defaults")(KeyError {
                problem: format!("for pool `{name}`: {}", error.problem),
                ..error
            }),
            false => KeyError::within("pools")(KeyError::within(&name)(error)),
        };
        let folders =
            Folders { url: folder_of("url"), credentials: folder_of("credentials"), replicas: folder_of("replicas") };
        let pool = table.resolve_with_users(&name, folders).map_err(place)?;
        if !has_users && (pool.entry.is_per_user || !pool.users.is_empty()) {
            let key = if pool.entry.is_per_user { "credentials" } else { "users" };
            return Err(place(KeyError::at(key, "needs to know who a client is; add [users.NAME] or [users.\"*\"]")));
        }
        let other = by_database.insert((pool.protocol, pool.profile.database.clone()), name.clone());
        if let Some(other) = other.filter(|_| !has_users) {
            let fix = "give each its own, or add [users.NAME] whose `pools` choose";
            return Err(place(KeyError::at("database", format!("pool `{other}` has the same database; {fix}"))));
        }
        pools.push(pool);
    }
    Ok(pools)
}

/// `pools` must be in the order of their names.
pub(super) fn named<'p>(pools: &'p [PoolConfig], name: &str) -> Option<&'p PoolConfig> {
    pools.get(pools.binary_search_by(|pool| pool.name.as_str().cmp(name)).ok()?)
}

impl PoolTable {
    pub fn for_url(url: &str) -> Self {
        Self { url: Some(url.into()), ..Self::default() }
    }

    pub(super) fn parse_url(&self, folders: Folders) -> Result<(Protocol, Conninfo), KeyError> {
        let url =
            self.url.as_ref().ok_or_else(|| KeyError::at("url", "is required: url = \"postgres://HOST/DATABASE\""))?;
        let protocol = Protocol::of_url(url.expose_secret());
        let mut url =
            Conninfo::parse(protocol.syntax(), url.expose_secret()).map_err(|error| KeyError::at("url", error))?;
        url.anchor_paths(folders.url);
        Ok((protocol, url))
    }

    fn url(&self, folders: Folders) -> Result<(Protocol, Conninfo), KeyError> {
        let (protocol, mut url) = self.parse_url(folders)?;
        // A secret may add TLS options that the URL lacks, but cannot fix a bad file that the URL
        // names, so that is checked now.
        let has_placeholder = url.values_mut().any(|(key, value)| key.starts_with("ssl") && value.contains(DATABASE));
        if !has_placeholder && (self.credentials.is_none() || url.get("sslrootcert").or(url.get("ssl-ca")).is_some()) {
            let loaded = match protocol {
                Protocol::Postgres => postgres::tls_config(&url, &Default::default()).map(drop),
                Protocol::Mysql => mysql::TlsSettings::load(&url, &Default::default()).map(drop),
            };
            loaded.map_err(|error| KeyError::at("url", error))?;
        }
        Ok((protocol, url))
    }

    /// Refuses the keys that work only for PostgreSQL.
    fn check_for_mysql(&self) -> Result<(), KeyError> {
        if self.budget.is_some() {
            Err(KeyError::at("budget", mysql::NO_BUDGETS))
        } else if self.connect_query.is_some() {
            Err(KeyError::at("connect_query", "works only for PostgreSQL; use `settings` and `role`"))
        } else if self.mode == Some(Keyword(Mode::Statement)) {
            Err(KeyError::at("mode", "statement mode works only for PostgreSQL; use \"transaction\""))
        } else {
            Ok(())
        }
    }

    fn database(&self, name: &str) -> Result<String, KeyError> {
        if name.contains('*') && self.database.is_some() {
            return Err(KeyError::at("database", "this pool's name is the pattern of its databases; remove this key"));
        }
        identifier("database", self.database.as_deref().unwrap_or(name))
    }

    fn profile(&self, name: &str) -> Result<BackendProfile, KeyError> {
        let of_members = self.budget.iter().flat_map(|_| postgres::MEMBER_SETTINGS);
        let mut settings = of_members.map(|(name, value)| (name.to_owned(), value.to_owned())).collect();
        flatten("", self.settings.iter().flatten(), &mut settings).map_err(KeyError::within("settings"))?;
        Ok(BackendProfile {
            database: self.database(name)?,
            role: self.role.as_deref().map(|role| identifier("role", role)).transpose()?,
            settings,
            connect_query: self.connect_query.as_deref().map(|query| sql("connect_query", query)).transpose()?,
        })
    }

    /// `is_for_user` says that the result is one user's own pool, which is always made on demand.
    pub(super) fn resolve(&self, name: &str, folders: Folders, is_for_user: bool) -> Result<PoolConfig, KeyError> {
        let (protocol, mut url) = self.url(folders)?;
        if protocol == Protocol::Mysql {
            self.check_for_mysql()?;
        }
        let (credentials, mut credential_rules) = match &self.credentials {
            Some(table) => table.resolve(&url, folders.credentials).map_err(KeyError::within("credentials"))?,
            None => {
                url.require_complete()
                    .map_err(|error| KeyError::at("url", format!("{error}, and there are no `credentials`")))?;
                (CredentialsConfig::InUrl, credentials::LeaseRules::default())
            }
        };
        if self.credentials.as_ref().is_some_and(|table| table.login_only == Some(true)) {
            url.take_only_login();
        }
        let (profile, is_per_user) = (self.profile(name)?, credentials == CredentialsConfig::Client);
        let is_on_demand = is_for_user || is_per_user || profile.database.contains('*');
        let limits = self.limits(&url, is_on_demand)?;
        credential_rules.on_demand = limits.min_size == 0;
        credential_rules.revocation_grace = match protocol {
            Protocol::Postgres if self.role.is_none() => Duration::ZERO,
            Protocol::Postgres => REVOCATION_GRACE,
            // Every backend keeps working there, and the revocation may take longer to be found.
            Protocol::Mysql => REVOCATION_GRACE / 2,
        };
        let budget = self.budget.as_ref().map(|table| table.resolve(&url));
        let budget = budget.transpose().map_err(KeyError::within("budget"))?;
        let mut pool = PoolConfig {
            name: name.to_owned(),
            protocol,
            profile,
            entry: self.entry_rules(is_per_user, limits.idle_timeout)?,
            caps: self.cap_limits()?,
            replicas: None,
            users: Arc::default(),
            settings: PoolSettings {
                limits,
                size_from_secret: self.max_size.is_none(),
                timeouts: self.timeouts(),
                budget,
                caps: Vec::new(),
                is_on_demand,
            },
            rules: self.session_rules()?,
            harmless_routines: self.harmless_routines()?,
            url,
            credentials,
            credential_rules,
        };
        let replicas = self.replicas.as_ref().filter(|_| !(is_for_user && pool.rules.mode == Mode::Session));
        let replicas = replicas.map(|replicas| replicas.resolve(self, &pool, folders).map(Box::new));
        pool.replicas = replicas.transpose().map_err(KeyError::within("replicas"))?;
        Ok(pool)
    }

    fn session_rules(&self) -> Result<SessionRules, KeyError> {
        let (count, bytes) =
            (self.statements_per_backend.unwrap_or(512), self.statement_bytes_per_client.unwrap_or(4 << 20));
        Ok(SessionRules {
            mode: self.mode.map_or(Mode::Transaction, |word| word.0),
            isolation: self.isolation.map_or(Isolation::User, |word| word.0),
            move_sessions: self.move_sessions.unwrap_or(true),
            defer_begin: self.defer_begin.unwrap_or(true),
            statements_per_backend: in_range("statements_per_backend", count, 1..=100_000)?,
            statement_bytes_per_client: in_range("statement_bytes_per_client", bytes, 1024..=1 << 30)?,
        })
    }

    fn harmless_routines(&self) -> Result<Vec<String>, KeyError> {
        let check = |name: &String| match name.contains(['.', '(']) {
            true => {
                Err(KeyError::at("harmless_routines", "takes names without a schema or arguments, such as \"audit\""))
            }
            false => identifier("harmless_routines", name),
        };
        self.harmless_routines.iter().flatten().map(check).collect()
    }

    fn timeouts(&self) -> ClientTimeouts {
        ClientTimeouts {
            leak_threshold: self.leak_threshold.unwrap_or(TimeSpan::seconds(60)).unless_zero(),
            idle_in_transaction_timeout: self.idle_in_transaction_timeout.and_then(TimeSpan::unless_zero),
            query_timeout: self.query_timeout.and_then(TimeSpan::unless_zero),
            client_idle_timeout: self.client_idle_timeout.and_then(TimeSpan::unless_zero),
        }
    }

    fn limits(&self, url: &Conninfo, is_on_demand: bool) -> Result<Limits, KeyError> {
        let max_size =
            in_range("max_size", self.max_size.or(url.pool_size()).unwrap_or(DEFAULT_SIZE), 1..=MAX_POOL_SIZE)?;
        let min_size = self.min_size.unwrap_or(usize::from(!is_on_demand));
        if min_size > max_size {
            let problem = format!("is above max_size ({max_size}); lower it, or raise max_size");
            return Err(KeyError::at("min_size", problem));
        }
        let span = |given: Option<TimeSpan>, seconds| given.unwrap_or(TimeSpan::seconds(seconds));
        Ok(Limits {
            min_size,
            max_size,
            max_waiters: in_range("max_waiters", self.max_waiters.unwrap_or(1000), 0..=1_000_000)?,
            max_pinned: self.max_pinned,
            acquire_timeout: span(self.acquire_timeout, 5).not_zero("acquire_timeout")?,
            pause_timeout: span(self.pause_timeout, 120).not_zero("pause_timeout")?,
            idle_timeout: span(self.idle_timeout, 600).unless_zero(),
            max_lifetime: span(self.max_lifetime, 1800).unless_zero(),
            check_after: span(self.check_after, 5).0,
            validation_interval: span(self.validation_interval, 30).not_zero("validation_interval")?,
            is_replica: false,
        })
    }
}

/// TOML reads `app.tenant = "a"` as a table, so the dots are put back.
fn flatten<'a>(
    prefix: &str,
    table: impl IntoIterator<Item = (&'a String, &'a Value)>,
    settings: &mut Vec<(String, String)>,
) -> Result<(), KeyError> {
    for (key, value) in table {
        let name = format!("{prefix}{key}");
        let value = match value {
            Value::Table(inner) => {
                flatten(&format!("{name}."), inner, settings).map_err(KeyError::within(key))?;
                continue;
            }
            Value::String(text) => text.clone(),
            Value::Integer(_) | Value::Float(_) | Value::Boolean(_) => value.to_string(),
            _ => return Err(KeyError::at(key, "expected a string, a number or a boolean; write a list as \"a, b\"")),
        };
        if ["", "user", "database", "options", "replication", "role", "session_authorization"]
            .contains(&&*name.to_lowercase())
        {
            return Err(KeyError::at(key, "does not belong here; use the pool's `url` or `role`"));
        }
        if name.contains('\0') || value.contains('\0') {
            return Err(KeyError::at(key, "contains a NUL character; remove it"));
        }
        settings.push((name, value));
    }
    Ok(())
}
