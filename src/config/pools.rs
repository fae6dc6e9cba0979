//! The `[pools.NAME]` tables. A [`PoolTable`] is what the file says, and `resolve` checks it and fills in the defaults.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use toml::Value;

use super::{
    Environment, KeyError, Protocol,
    budget::BudgetTable,
    values::{Keyword, TimeSpan, identifier, in_range, vault_path},
};
use crate::{
    credentials::{self, Conninfo, MAX_POOL_SIZE},
    frontend::{BackendProfile, Isolation, Mode, SessionRules},
    mysql,
    pool::{ClientTimeouts, Limits, PoolSettings},
    postgres, text,
};

const DEFAULT_SIZE: usize = 20;

/// How long a backend may still be used after its login is revoked, if the pool has a `role`. Such a backend keeps
/// working after the revocation, so short transactions can finish.
const REVOCATION_GRACE: Duration = Duration::from_secs(2);

#[derive(Debug)]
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
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum CredentialsConfig {
    InUrl,
    File(PathBuf),
    Vault { path: String },
}

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields, default, expecting = "a table, such as [pools.orders]")]
pub struct PoolTable {
    url: Option<SecretString>,
    database: Option<String>,
    credentials: Option<CredentialsTable>,
    role: Option<String>,
    settings: BTreeMap<String, Value>,
    mode: Option<Keyword<Mode>>,
    min_size: Option<usize>,
    max_size: Option<usize>,
    max_waiters: Option<usize>,
    max_pinned: Option<usize>,
    acquire_timeout: Option<TimeSpan>,
    pause_timeout: Option<TimeSpan>,
    idle_timeout: Option<TimeSpan>,
    max_lifetime: Option<TimeSpan>,
    check_after: Option<TimeSpan>,
    validation_interval: Option<TimeSpan>,
    leak_threshold: Option<TimeSpan>,
    idle_in_transaction_timeout: Option<TimeSpan>,
    query_timeout: Option<TimeSpan>,
    client_idle_timeout: Option<TimeSpan>,
    isolation: Option<Keyword<Isolation>>,
    move_sessions: Option<bool>,
    statements_per_backend: Option<usize>,
    statement_bytes_per_client: Option<usize>,
    harmless_routines: Vec<String>,
    budget: Option<BudgetTable>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table, such as { source = \"vault\", path = \"database/creds/orders\" }")]
struct CredentialsTable {
    source: Keyword<SourceKind>,
    path: String,
    lease: Option<Keyword<LeaseMode>>,
    login_only: Option<bool>,
    rotate_before: Option<TimeSpan>,
    expired_grace: Option<TimeSpan>,
    check_interval: Option<TimeSpan>,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum SourceKind {
    Vault,
    File,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "kebab-case")]
enum LeaseMode {
    Shared,
    PerConnection,
}

/// Resolves every pool. With no users, a client's database name chooses its pool, so no two pools may share one.
pub(super) fn resolve_all(
    tables: BTreeMap<String, PoolTable>,
    has_users: bool,
    environment: &Environment,
) -> Result<Vec<PoolConfig>, KeyError> {
    let mut pools: Vec<PoolConfig> = Vec::new();
    for (name, table) in tables {
        let pool = table.resolve(&name, environment).map_err(KeyError::within(&name))?;
        if !has_users && let Some(other) = pools.iter().find(|other| other.has_database_of(&pool)) {
            let fix = "give each its own, or add [users.NAME] whose `pools` choose";
            let problem = format!("pool `{}` has the same database; {fix}", other.name);
            return Err(KeyError::within(&name)(KeyError::at("database", problem)));
        }
        pools.push(pool);
    }
    Ok(pools)
}

impl PoolConfig {
    /// Whether a client could not tell the two apart. Each protocol has an address of its own.
    pub(super) fn has_database_of(&self, other: &Self) -> bool {
        (self.protocol, &self.profile.database) == (other.protocol, &other.profile.database)
    }
}

impl PoolTable {
    pub fn for_url(url: &str) -> Self {
        Self { url: Some(url.into()), ..Self::default() }
    }

    fn url(&self, environment: &Environment) -> Result<(Protocol, Conninfo), KeyError> {
        let url =
            self.url.as_ref().ok_or_else(|| KeyError::at("url", "is required: url = \"postgres://HOST/DATABASE\""))?;
        let protocol = Protocol::of_url(url.expose_secret());
        let mut url =
            Conninfo::parse(protocol.syntax(), url.expose_secret()).map_err(|error| KeyError::at("url", error))?;
        url.anchor_paths(environment.folder);
        // A secret may add TLS options that the URL lacks, but cannot fix a bad file that the URL
        // names, so that is checked now.
        if self.credentials.is_none() || url.get("sslrootcert").or(url.get("ssl-ca")).is_some() {
            let loaded = match protocol {
                Protocol::Postgres => postgres::tls_config(&url).map(drop),
                Protocol::Mysql => mysql::TlsSettings::load(&url).map(drop),
            };
            loaded.map_err(|error| KeyError::at("url", error))?;
        }
        Ok((protocol, url))
    }

    fn resolve(self, name: &str, environment: &Environment) -> Result<PoolConfig, KeyError> {
        let (protocol, mut url) = self.url(environment)?;
        if protocol == Protocol::Mysql && self.budget.is_some() {
            return Err(KeyError::at("budget", mysql::NO_BUDGETS));
        }
        let (credentials, mut credential_rules) = match &self.credentials {
            Some(table) => table.resolve(environment).map_err(KeyError::within("credentials"))?,
            None => {
                url.require_complete()
                    .map_err(|error| KeyError::at("url", format!("{error}, and there are no `credentials`")))?;
                (CredentialsConfig::InUrl, credentials::LeaseRules::default())
            }
        };
        if self.credentials.as_ref().is_some_and(|table| table.login_only == Some(true)) {
            url.take_only_login();
        }
        credential_rules.on_demand = self.min_size == Some(0);
        credential_rules.revocation_grace = match protocol {
            Protocol::Postgres if self.role.is_none() => Duration::ZERO,
            Protocol::Postgres => REVOCATION_GRACE,
            // Every backend keeps working there, and the revocation may take longer to be found.
            Protocol::Mysql => REVOCATION_GRACE / 2,
        };
        let budget = self.budget.as_ref().map(|table| table.resolve(&url));
        let budget = budget.transpose().map_err(KeyError::within("budget"))?;
        let of_members = budget.iter().flat_map(|_| postgres::MEMBER_SETTINGS);
        let mut settings = of_members.map(|(name, value)| (name.to_owned(), value.to_owned())).collect();
        flatten("", &self.settings, &mut settings).map_err(KeyError::within("settings"))?;
        Ok(PoolConfig {
            name: name.to_owned(),
            protocol,
            profile: BackendProfile {
                database: identifier("database", self.database.as_deref().unwrap_or(name))?,
                role: self.role.as_deref().map(|role| identifier("role", role)).transpose()?,
                settings,
            },
            settings: PoolSettings {
                limits: self.limits(&url)?,
                size_from_secret: self.max_size.is_none(),
                timeouts: self.timeouts(),
                budget,
            },
            rules: self.session_rules()?,
            harmless_routines: self.harmless_routines()?,
            url,
            credentials,
            credential_rules,
        })
    }

    fn session_rules(&self) -> Result<SessionRules, KeyError> {
        let (count, bytes) =
            (self.statements_per_backend.unwrap_or(512), self.statement_bytes_per_client.unwrap_or(4 << 20));
        Ok(SessionRules {
            mode: self.mode.map_or(Mode::Transaction, |word| word.0),
            isolation: self.isolation.map_or(Isolation::User, |word| word.0),
            move_sessions: self.move_sessions.unwrap_or(true),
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
        self.harmless_routines.iter().map(check).collect()
    }

    fn timeouts(&self) -> ClientTimeouts {
        ClientTimeouts {
            leak_threshold: self.leak_threshold.unwrap_or(TimeSpan::seconds(60)).unless_zero(),
            idle_in_transaction_timeout: self.idle_in_transaction_timeout.and_then(TimeSpan::unless_zero),
            query_timeout: self.query_timeout.and_then(TimeSpan::unless_zero),
            client_idle_timeout: self.client_idle_timeout.and_then(TimeSpan::unless_zero),
        }
    }

    fn limits(&self, url: &Conninfo) -> Result<Limits, KeyError> {
        let max_size =
            in_range("max_size", self.max_size.or(url.pool_size()).unwrap_or(DEFAULT_SIZE), 1..=MAX_POOL_SIZE)?;
        let min_size = self.min_size.unwrap_or(1);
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
        })
    }
}

impl CredentialsTable {
    fn resolve(&self, environment: &Environment) -> Result<(CredentialsConfig, credentials::LeaseRules), KeyError> {
        let credentials = match self.source.0 {
            SourceKind::Vault => CredentialsConfig::Vault { path: vault_path("path", &self.path)? },
            SourceKind::File if self.lease.is_some() => {
                return Err(KeyError::at("lease", "a file has no lease; remove this key"));
            }
            SourceKind::File if self.rotate_before.is_some() => {
                return Err(KeyError::at("rotate_before", "a file has no lease; remove this key"));
            }
            SourceKind::File if text::looks_like_secret(&self.path) => {
                return Err(KeyError::at("path", "expected the path of a file, not its content"));
            }
            SourceKind::File => CredentialsConfig::File(environment.folder.join(&self.path)),
        };
        let rules = credentials::LeaseRules {
            per_connection: self.lease == Some(Keyword(LeaseMode::PerConnection)),
            is_from_vault: self.source.0 == SourceKind::Vault,
            check_interval: self.check_interval.map(|span| span.not_zero("check_interval")).transpose()?,
            rotate_before: self.rotate_before.map(|span| span.not_zero("rotate_before")).transpose()?,
            expired_grace: self.expired_grace.map_or(Duration::ZERO, |grace| grace.0),
            ..credentials::LeaseRules::default()
        };
        Ok((credentials, rules))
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
