//! Reads the config, checks it, and turns it into the types that the other modules take.
//!
//! serde reads a file, or the `LEASEPOOL__*` variables, into a `File` of tables such as `PoolTable`. Each table's
//! `resolve` checks its values and fills in the defaults. The result is a [`Config`], or a [`ConfigError`] that names
//! the line and the key.
//!
//! To add a key, give its table a field, and use it in that table's `resolve`. Then list it in `describe`, for
//! SHOW CONFIG, and in `reload` if a change needs a restart.

mod advice;
mod budget;
mod describe;
mod environment;
mod error;
pub mod import;
mod listen;
mod pools;
mod protocol;
mod reload;
#[cfg(test)]
mod tests;
mod users;
mod values;
mod vault;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

pub use environment::Variable;
pub use error::ConfigError;
use error::KeyError;
pub use listen::{DEFAULT_HTTP, HttpConfig, ListenConfig};
pub use pools::{CredentialsConfig, PoolConfig};
pub use protocol::Protocol;
use serde::Deserialize;
pub use users::{PasswordSource, UserConfig};

use crate::{
    credentials::{self, Conninfo},
    text,
};

/// A config that has been checked.
#[derive(Debug)]
pub struct Config {
    pub(crate) listen: ListenConfig,
    pub(crate) http: HttpConfig,
    /// This is `None` if no pool or user needs Vault.
    pub(crate) vault: Option<credentials::vault::VaultSettings>,
    pub(crate) pools: Vec<PoolConfig>,
    pub(crate) users: Vec<UserConfig>,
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
    listen: listen::ListenTable,
    http: listen::HttpTable,
    vault: vault::VaultTable,
    users: BTreeMap<String, users::UserTable>,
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
    /// Reads a TOML file. Relative paths in it start at its folder.
    pub fn load(path: &Path, overrides: &Overrides) -> Result<Self, ConfigError> {
        let text = text::read(path).map_err(ConfigError::new)?;
        let environment = Environment::of_process(path.parent().unwrap_or(Path::new(".")));
        let config = Self::parse(&text, overrides, &environment).map_err(|error| error.locate(path, &text))?;
        Ok(Self { origin: Some((path.to_owned(), overrides.clone())), ..config })
    }

    pub(crate) fn file(&self) -> Option<&Path> {
        self.origin.as_ref().map(|(path, _)| path.as_path())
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
        let document = toml::Deserializer::parse(text).map_err(|error| KeyError::of_syntax(&error, text))?;
        let file: File = serde_path_to_error::deserialize(document).map_err(|error| KeyError::of_shape(&error))?;
        file.resolve(overrides, environment)
    }
}

impl File {
    fn resolve(self, overrides: &Overrides, environment: &Environment) -> Result<Config, KeyError> {
        if self.pools.is_empty() {
            return Err(KeyError::at("pools", "there is no pool; add [pools.NAME] with url = \"postgres://...\""));
        }
        let has_users = !self.users.is_empty();
        let pools = pools::resolve_all(self.pools, has_users, environment).map_err(KeyError::within("pools"))?;
        let has_mysql = pools.iter().any(|pool| pool.protocol == Protocol::Mysql);
        let listen =
            self.listen.resolve(overrides, has_users, has_mysql, environment).map_err(KeyError::within("listen"))?;
        let has_client_ca = listen.tls.as_ref().is_some_and(|files| files.client_ca.is_some());
        let users = self.users.into_iter().map(|(name, table)| {
            table.resolve(&name, &pools, has_client_ca, environment).map_err(KeyError::within(&name))
        });
        let users = users.collect::<Result<Vec<_>, _>>().map_err(KeyError::within("users"))?;
        let needs_vault = pools.iter().any(|pool| matches!(pool.credentials, CredentialsConfig::Vault { .. }))
            || users.iter().any(|user| matches!(user.password, Some(PasswordSource::Vault { .. })));
        let vault =
            needs_vault.then(|| self.vault.resolve(environment)).transpose().map_err(KeyError::within("vault"))?;
        let http = self.http.resolve(overrides.http.as_deref()).map_err(KeyError::within("http"))?;
        Ok(Config { listen, http, vault, pools, users, origin: None })
    }
}
