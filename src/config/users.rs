//! The `[users.NAME]` tables.

use std::{path::PathBuf, time::Duration};

use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use toml::Value;

use super::{
    Environment, KeyError, PoolConfig,
    values::{Strings, TimeSpan, identifier, in_range, vault_path},
};
use crate::{
    frontend::{ConsoleAccess, Password, UserRules},
    text,
};

#[derive(Debug)]
pub struct UserConfig {
    pub rules: UserRules,
    pub password: Option<PasswordSource>,
    /// How long the old password still works after a change.
    pub overlap: Duration,
}

#[derive(Debug, Clone, PartialEq)]
pub enum PasswordSource {
    Given(Password),
    File(PathBuf),
    /// The password is read from Vault. With no `refresh`, the interval between reads depends on the number of users.
    Vault {
        path: String,
        field: String,
        refresh: Option<Duration>,
    },
}

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields, default, expecting = "a table, such as [users.web]")]
pub struct UserTable {
    password: Option<SecretString>,
    password_file: Option<PathBuf>,
    password_env: Option<String>,
    password_vault: Option<VaultPassword>,
    password_overlap: Option<TimeSpan>,
    certificate: Option<String>,
    pools: Option<Strings>,
    networks: Option<Strings>,
    max_clients: Option<usize>,
    admin: Option<Value>,
    replication: Option<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table, such as { path = \"secret/data/web\" }")]
struct VaultPassword {
    path: String,
    field: Option<String>,
    refresh: Option<TimeSpan>,
}

impl UserTable {
    pub(super) fn resolve(
        self,
        name: &str,
        pools: &[PoolConfig],
        has_client_ca: bool,
        environment: &Environment,
    ) -> Result<UserConfig, KeyError> {
        let password = self.password_source(environment)?;
        if password.is_none() && self.certificate.is_none() {
            let problem = "give password, password_file, password_env, password_vault or certificate";
            return Err(KeyError::at("password", problem));
        }
        if self.certificate.is_some() && !has_client_ca {
            let problem = "needs `client_ca` in [listen.tls], to say who signs clients' certificates";
            return Err(KeyError::at("certificate", problem));
        }
        let admin = match &self.admin {
            None | Some(Value::Boolean(false)) => None,
            Some(Value::Boolean(true)) => Some(ConsoleAccess::Full),
            Some(Value::String(text)) if text.eq_ignore_ascii_case("read-only") => Some(ConsoleAccess::ReadOnly),
            Some(_) => return Err(KeyError::at("admin", "expected true, false or \"read-only\"")),
        };
        let default_overlap = if self.password_vault.is_some() { 300 } else { 0 };
        let rules = UserRules {
            name: identifier("password", name).map_err(|_| KeyError::here("a user's name must be 1 to 63 bytes"))?,
            has_password: password.is_some(),
            admin,
            may_replicate: self.replication.unwrap_or(true),
            certificate: self.certificate,
            pools: granted(self.pools.map(|names| names.0).unwrap_or_default(), pools)?,
            networks: self.networks.map(|given| given.as_networks()).transpose()?,
            max_clients: self.max_clients.map(|most| in_range("max_clients", most, 0..=1_000_000)).transpose()?,
        };
        Ok(UserConfig {
            rules,
            password,
            overlap: self.password_overlap.unwrap_or(TimeSpan::seconds(default_overlap)).0,
        })
    }

    fn password_source(&self, environment: &Environment) -> Result<Option<PasswordSource>, KeyError> {
        let parse = |key, text: &str| Password::parse(text).map_err(|problem| KeyError::at(key, problem));
        Ok(Some(match (&self.password, &self.password_file, &self.password_env, &self.password_vault) {
            (None, None, None, None) => return Ok(None),
            (Some(text), None, None, None) => PasswordSource::Given(parse("password", text.expose_secret())?),
            (None, Some(path), None, None) => {
                let path = environment.folder.join(path);
                // The path is not quoted, since it may be the password in the wrong key.
                let unreadable = |error: std::io::Error| {
                    KeyError::at("password_file", format!("cannot read that file: {}", error.kind()))
                };
                parse("password_file", &text::read(&path).map_err(unreadable)?)?;
                PasswordSource::File(path)
            }
            (None, None, Some(name), None) => {
                let text = (environment.variable)(name)
                    .ok_or_else(|| KeyError::at("password_env", "that variable is not set, or is empty"))?;
                PasswordSource::Given(parse("password_env", text.trim_end_matches(['\r', '\n']))?)
            }
            (None, None, None, Some(table)) => table.resolve().map_err(KeyError::within("password_vault"))?,
            _ => {
                return Err(KeyError::here(
                    "give only one of password, password_file, password_env and password_vault",
                ));
            }
        }))
    }
}

impl VaultPassword {
    fn resolve(&self) -> Result<PasswordSource, KeyError> {
        Ok(PasswordSource::Vault {
            path: vault_path("path", &self.path)?,
            field: self.field.clone().unwrap_or("password".into()),
            refresh: self.refresh.map(|given| given.not_zero("refresh")).transpose()?,
        })
    }
}

fn granted(names: Vec<String>, pools: &[PoolConfig]) -> Result<Vec<String>, KeyError> {
    let mut found: Vec<&PoolConfig> = Vec::new();
    for name in &names {
        let Some(pool) = pools.iter().find(|pool| pool.name == *name) else {
            let meant = text::closest(name, pools.iter().map(|pool| pool.name.as_str()));
            let fix = meant
                .map_or("list the names of [pools.NAME] tables".to_owned(), |meant| format!("did you mean `{meant}`?"));
            return Err(KeyError::at("pools", format!("one of these is not a pool; {fix}")));
        };
        if let Some(other) = found.iter().find(|other| other.has_database_of(pool) && other.name != pool.name) {
            let problem = format!("`{}` and `{name}` have the same database; list only one", other.name);
            return Err(KeyError::at("pools", problem));
        }
        found.push(pool);
    }
    Ok(names)
}
