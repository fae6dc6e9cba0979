//! Reads the config, checks it, and turns it into the types that the other modules take.
//!
//! serde reads a file, or the `LEASEPOOL__*` variables, into a `File` of tables such as `PoolTable`. Each table's
//! `resolve` checks its values and fills in the defaults. The result is a [`Config`], or a [`ConfigError`] that names
//! the line and the key.
//!
//! To add a key, give its table a field, and use it in that table's `resolve`. Then list it in `describe`, for
//! SHOW CONFIG, and in `reload` if a change needs a restart.

mod access;
mod advice;
mod audit;
mod budget;
mod credentials;
mod describe;
mod environment;
mod error;
pub mod import;
mod include;
mod jwt;
mod ldap;
mod listen;
mod on_demand;
mod pools;
mod protocol;
mod reload;
mod replicas;
#[cfg(test)]
mod tests;
mod users;
mod values;
mod vault;
mod vaults;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

pub use credentials::CredentialsConfig;
pub use environment::Variable;
pub use error::ConfigError;
use error::KeyError;
use include::Includes;
pub use listen::{DEFAULT_HTTP, HttpConfig, ListenConfig};
pub use pools::PoolConfig;
pub use protocol::Protocol;
pub use replicas::ReplicasConfig;
use serde::{Deserialize, de::DeserializeOwned};
pub use users::{PasswordSource, UserConfig};
use values::Strings;

use crate::{
    credentials::{Conninfo, vault::VaultSettings},
    frontend::AccessRule,
    telemetry::AuditSettings,
    text,
};

/// A config that has been checked.
#[derive(Debug)]
pub struct Config {
    pub(crate) listen: ListenConfig,
    pub(crate) http: HttpConfig,
    pub(crate) audit: Option<AuditSettings>,
    /// This is `None` if no pool or user needs the login of `[vault]`.
    pub(crate) vault: Option<VaultSettings>,
    /// The further logins that are in use.
    pub(crate) vaults: Vec<VaultSettings>,
    /// They are in the order of their names.
    pub(crate) pools: Vec<PoolConfig>,
    pub(crate) users: Vec<UserConfig>,
    pub(crate) access: Vec<AccessRule>,
    /// For a pgbouncer.ini, what was not carried over as it was.
    pub(crate) notes: Vec<String>,
    /// For a pgbouncer.ini, its `auth_file`, which PgBouncer reads again whenever it changes.
    pub(crate) auth_file: Option<PathBuf>,
    /// The file that a reload reads, and the command line that overrides it.
    origin: Option<(PathBuf, Overrides)>,
}

/// What the command line says, which wins over the file.
#[derive(Debug, Default, Clone)]
#[non_exhaustive]
pub struct Overrides {
    /// Replaces `listen.address`, unless it is empty.
    pub listen: Vec<String>,
    /// Replaces `listen.mysql_address`, unless it is empty.
    pub mysql_listen: Vec<String>,
    /// Replaces `http.address`.
    pub http: Option<String>,
}

/// The folder that relative paths start from, and a function that reads environment variables.
struct Environment<'a> {
    folder: &'a Path,
    variable: &'a dyn Fn(&str) -> Option<String>,
}

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields, default, expecting = "a table")]
struct File {
    include: Option<Strings>,
    listen: listen::ListenTable,
    http: listen::HttpTable,
    audit: Option<audit::AuditTable>,
    vault: vault::VaultTable,
    vaults: BTreeMap<String, vault::VaultTable>,
    users: BTreeMap<String, users::UserTable>,
    access: Vec<access::AccessTable>,
    defaults: pools::PoolTable,
    pools: BTreeMap<String, pools::PoolTable>,
}

impl<'a> Environment<'a> {
    fn of_process(folder: &'a Path) -> Self {
        Self { folder, variable: &from_environment }
    }
}

fn from_environment(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

impl Config {
    /// Reads a TOML file, or a pgbouncer.ini. Relative paths in it start at its folder.
    pub fn load(path: &Path, overrides: &Overrides) -> Result<Self, ConfigError> {
        let text = text::read(path).map_err(ConfigError::new)?;
        let environment = Environment::of_process(path.parent().unwrap_or(Path::new(".")));
        let config = match Self::parse(&text, overrides, &environment) {
            Ok(config) => config,
            Err(_) if import::is_pgbouncers(path, &text) => import::load(path, overrides)?,
            Err(error) => return Err(error.locate(path, &text)),
        };
        Ok(Self { origin: Some((path.to_owned(), overrides.clone())), ..config })
    }

    pub(crate) fn pool(&self, name: &str) -> Option<&PoolConfig> {
        pools::named(&self.pools, name)
    }

    pub(crate) fn file(&self) -> Option<&Path> {
        self.origin.as_ref().map(|(path, _)| path.as_path())
    }

    /// Lists what is allowed, and seldom meant.
    pub(crate) fn warnings(&self) -> impl Iterator<Item = String> {
        let open = self.users.iter().filter(|user| user.rules.jwt.as_ref().is_some_and(|jwt| !jwt.has_claims()));
        open.map(|user| {
            format!(
                "user {}: `jwt` has no `claims`, so every token of its issuer and audience gets in",
                user.rules.name
            )
        })
    }

    pub(crate) fn has_mysql_pool(&self) -> bool {
        self.pools.iter().any(|pool| pool.protocol == Protocol::Mysql)
    }

    /// Makes a config of one pool with every default, named after the URL's database.
    pub fn for_url(url: &str, overrides: &Overrides) -> Result<Self, ConfigError> {
        let conninfo = Conninfo::parse(Protocol::of_url(url).syntax(), url)
            .map_err(|error| ConfigError::new(format!("the URL is invalid: {error}")))?;
        let Some(name) =
            conninfo.database().or(conninfo.user().filter(|_| Protocol::of_url(url) == Protocol::Postgres))
        else {
            let scheme = conninfo.syntax().schemes[0];
            return Err(ConfigError::new(format!(
                "the URL names no database; write {scheme}USER:PASSWORD@HOST/DATABASE"
            )));
        };
        let file = File { pools: [(name.to_owned(), pools::PoolTable::for_url(url))].into(), ..File::default() };
        file.resolve(overrides, &Environment::of_process(Path::new("")))
            .map_err(|error| ConfigError::new(error.problem))
    }

    fn parse(text: &str, overrides: &Overrides, environment: &Environment) -> Result<Self, KeyError> {
        parse_toml::<File>(text)?.resolve(overrides, environment)
    }
}

fn parse_toml<T: DeserializeOwned>(text: &str) -> Result<T, KeyError> {
    let document = toml::Deserializer::parse(text).map_err(|error| KeyError::of_syntax(&error, text))?;
    serde_path_to_error::deserialize(document).map_err(|error| KeyError::of_shape(&error))
}

impl File {
    fn resolve(mut self, overrides: &Overrides, environment: &Environment) -> Result<Config, KeyError> {
        let includes = Includes::read(&mut self, environment.folder)?;
        self.resolve_tables(overrides, environment, &includes).map_err(|error| includes.attribute(error))
    }

    fn resolve_tables(
        self,
        overrides: &Overrides,
        environment: &Environment,
        includes: &Includes,
    ) -> Result<Config, KeyError> {
        if self.pools.is_empty() {
            return Err(KeyError::at("pools", "there is no pool; add [pools.NAME] with url = \"postgres://...\""));
        }
        let has_users = !self.users.is_empty();
        let mut pools = pools::resolve_all(self.pools, &self.defaults, has_users, environment, includes)?;
        let has_mysql = pools.iter().any(|pool| pool.protocol == Protocol::Mysql);
        let listen =
            self.listen.resolve(overrides, has_users, has_mysql, environment).map_err(KeyError::within("listen"))?;
        let has_client_ca = listen.tls.as_ref().is_some_and(|files| files.client_ca.is_some());
        let users = self.users.into_iter().map(|(name, table)| {
            let environment = includes.environment_of("users", &name, environment);
            table.resolve(&name, &pools, has_client_ca, &environment).map_err(KeyError::within(&name))
        });
        let users = users.collect::<Result<Vec<_>, _>>().map_err(KeyError::within("users"))?;
        let access =
            access::resolve_all(self.access, &users, has_client_ca, environment).map_err(KeyError::within("access"))?;
        let queries = users.iter().flat_map(|user| &user.rules.auth_queries);
        let for_lookups: BTreeSet<_> = queries.map(|query| &query.pool).collect();
        pools.iter_mut().for_each(|pool| pool.entry.is_for_lookups = for_lookups.contains(&pool.name));
        let (vault, vaults) = vaults::resolve_all((self.vault, self.vaults), (&pools, &users), environment, includes)?;
        let http = self.http.resolve(overrides.http.as_deref()).map_err(KeyError::within("http"))?;
        let audit =
            self.audit.map(|table| table.resolve(environment.folder)).transpose().map_err(KeyError::within("audit"))?;
        Ok(Config {
            listen,
            http,
            audit,
            vault,
            vaults,
            pools,
            users,
            access,
            notes: Vec::new(),
            auth_file: None,
            origin: None,
        })
    }
}
