//! The `[users.NAME]` tables.

use std::{
    collections::{HashMap, HashSet},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use toml::Value;

use super::{
    Environment, KeyError, PoolConfig, Protocol,
    access::NEEDS_CLIENT_CA,
    jwt::{JwtTable, claim_pattern},
    ldap::LdapTable,
    pools,
    values::{Keyword, Strings, Tables, TimeSpan, identifier, in_range, sql, vault_path},
};
use crate::{
    frontend::{ANY_USER, AuthMethod, AuthQuery, Condition, ConsoleAccess, Password, Pattern, USER_CAPTURE, UserRules},
    text,
};

/// Every name has its schema, since a database's owner chooses its `search_path`.
const DEFAULT_AUTH_QUERY: &str = "SELECT rolname, \
    CASE WHEN rolvaliduntil OPERATOR(pg_catalog.<) pg_catalog.now() THEN NULL ELSE rolpassword END \
    FROM pg_catalog.pg_authid WHERE rolname OPERATOR(pg_catalog.=) $1 AND rolcanlogin";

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
        vault: Option<String>,
    },
}

impl PasswordSource {
    /// Returns the name of the login to Vault that it needs, if it needs one.
    pub fn vault(&self) -> Option<&Option<String>> {
        if let Self::Vault { vault, .. } = self { Some(vault) } else { None }
    }
}

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields, default, expecting = "a table, such as [users.web]")]
pub struct UserTable {
    password: Option<SecretString>,
    password_file: Option<PathBuf>,
    password_env: Option<String>,
    password_vault: Option<VaultPassword>,
    password_overlap: Option<TimeSpan>,
    auth_query: Option<Tables<AuthQueryTable>>,
    ldap: Option<LdapTable>,
    jwt: Option<JwtTable>,
    auth: Option<Keyword<AuthMethod>>,
    system_user: Option<Strings>,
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
    vault: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table, such as { pool = \"lookup\" }")]
struct AuthQueryTable {
    pool: String,
    sql: Option<String>,
    databases: Option<Strings>,
    cache: Option<TimeSpan>,
}

impl UserTable {
    /// Returns how the user logs in where no access rule says otherwise.
    fn method(&self, has_password: bool, has_client_ca: bool) -> Result<AuthMethod, KeyError> {
        let is_known = has_password || self.auth_query.is_some();
        let implied = [
            (self.jwt.is_some(), AuthMethod::Jwt),
            (self.ldap.is_some(), AuthMethod::Ldap),
            (is_known, AuthMethod::Password),
            (self.system_user.is_some(), AuthMethod::Peer),
            // The certificate is checked whatever the method.
            (self.certificate.is_some(), AuthMethod::Trust),
        ];
        let given = self.auth.map(|word| word.0);
        let method = given.or(implied.into_iter().find_map(|(is_so, method)| is_so.then_some(method)));
        let no_password =
            "give password, password_file, password_env, password_vault, auth_query, ldap, jwt, certificate or auth";
        let (key, problem) = match method {
            _ if self.certificate.is_some() && !has_client_ca => ("certificate", NEEDS_CLIENT_CA),
            _ if has_password && self.auth_query.is_some() => ("auth_query", "the user has a password too; keep one"),
            _ if self.jwt.is_some() && (is_known || self.ldap.is_some()) => {
                ("jwt", "the user has a password, an auth_query or ldap too; give tokens a user of their own")
            }
            None => ("password", no_password),
            Some(AuthMethod::Jwt | AuthMethod::Oauth) if self.jwt.is_none() => ("auth", "needs a `jwt` table"),
            Some(AuthMethod::Password | AuthMethod::Scram | AuthMethod::Md5) if !is_known => {
                ("auth", "needs a password or an auth_query")
            }
            Some(AuthMethod::Ldap) if self.ldap.is_none() => ("auth", "needs an `ldap` table"),
            Some(AuthMethod::Cert) if !has_client_ca => ("auth", NEEDS_CLIENT_CA),
            Some(AuthMethod::Trust) if given.is_some() && self.networks.is_none() => {
                ("auth", "trust needs `networks`, to say who is trusted, as in [\"127.0.0.1\"]")
            }
            Some(method) => return Ok(method),
        };
        Err(KeyError::at(key, problem))
    }

    pub(super) fn resolve(
        self,
        name: &str,
        pools: &[PoolConfig],
        has_client_ca: bool,
        environment: &Environment,
    ) -> Result<UserConfig, KeyError> {
        let password = self.password_source(environment)?;
        let method = self.method(password.is_some(), has_client_ca)?;
        if name == ANY_USER && self.admin.as_ref().is_some_and(|admin| admin.as_bool() == Some(true)) {
            return Err(KeyError::at("admin", "would make everyone an admin; give it to users by name"));
        }
        let admin = match &self.admin {
            None | Some(Value::Boolean(false)) => None,
            Some(Value::Boolean(true)) => Some(ConsoleAccess::Full),
            Some(Value::String(text)) if text.eq_ignore_ascii_case("read-only") => Some(ConsoleAccess::ReadOnly),
            Some(_) => return Err(KeyError::at("admin", "expected true, false or \"read-only\"")),
        };
        let queries = self.auth_query.into_iter().flat_map(|tables| tables.0).map(|table| table.resolve(pools));
        let default_overlap = if self.password_vault.is_some() { 300 } else { 0 };
        let jwt =
            self.jwt.map(|table| table.resolve(environment.folder)).transpose().map_err(KeyError::within("jwt"))?;
        let certificate = self.certificate.as_deref().map(certificate_condition).transpose()?;
        let conditions = certificate.iter().chain(jwt.iter().flat_map(|jwt| &jwt.conditions));
        let (captured_pools, named_pools) =
            split_grants(self.pools.map(|names| names.0).unwrap_or_default(), conditions, pools)?;
        let rules = UserRules {
            name: identifier("password", name).map_err(|_| KeyError::here("a user's name must be 1 to 63 bytes"))?,
            method,
            has_password: password.is_some(),
            auth_queries: queries.collect::<Result<_, _>>().map_err(KeyError::within("auth_query"))?,
            ldap: self
                .ldap
                .map(|table| table.resolve(environment.folder))
                .transpose()
                .map_err(KeyError::within("ldap"))?,
            system_users: self.system_user.map(|names| names.0),
            admin,
            may_replicate: self.replication.unwrap_or(true),
            certificate,
            jwt: jwt.map(Arc::new),
            pools: granted(named_pools, pools)?,
            captured_pools,
            networks: self.networks.map(|given| given.as_networks("networks")).transpose()?,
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
            vault: self.vault.clone(),
        })
    }
}

impl AuthQueryTable {
    fn resolve(self, pools: &[PoolConfig]) -> Result<AuthQuery, KeyError> {
        let pool = pools::named(pools, &self.pool).ok_or_else(|| no_such_pool("pool", "this", &self.pool, pools))?;
        if pool.protocol != Protocol::Postgres || pool.entry.is_per_user {
            return Err(KeyError::at("pool", "must be a PostgreSQL pool with a login of its own"));
        }
        let sql = sql("sql", self.sql.as_deref().unwrap_or(DEFAULT_AUTH_QUERY))?;
        if !sql.contains("$1") {
            return Err(KeyError::at("sql", "must take the user's name as $1"));
        }
        let cache = self.cache.unwrap_or(TimeSpan::seconds(1)).0;
        Ok(AuthQuery { pool: self.pool, sql, databases: self.databases.map(|names| names.0), cache })
    }
}

fn no_such_pool(key: &str, subject: &str, name: &str, pools: &[PoolConfig]) -> KeyError {
    let meant = text::closest(name, pools.iter().map(|pool| pool.name.as_str()));
    let fix =
        meant.map_or("list the names of [pools.NAME] tables".to_owned(), |meant| format!("did you mean `{meant}`?"));
    KeyError::at(key, format!("{subject} is not a pool; {fix}"))
}

/// Without a capture, a `*` is part of the name, as it is in a wildcard certificate.
fn certificate_condition(name: &str) -> Result<Condition, KeyError> {
    let pattern = Pattern::parse(name);
    Ok(Condition::on_certificate(match pattern.names().any(|capture| capture != USER_CAPTURE) {
        true => claim_pattern(name).map_err(|problem| KeyError::at("certificate", problem))?,
        false => pattern.with_literal_stars(),
    }))
}

/// Returns the grants that have a capture, and the others.
fn split_grants<'c>(
    grants: Vec<String>,
    conditions: impl Iterator<Item = &'c Condition>,
    pools: &[PoolConfig],
) -> Result<(Vec<Pattern>, Vec<String>), KeyError> {
    let known: HashSet<_> = conditions.flat_map(|condition| &condition.any_of).flat_map(Pattern::names).collect();
    let (mut captured, mut plain) = (Vec::new(), Vec::new());
    for grant in grants {
        let pattern = Pattern::parse(&grant);
        if pattern.names().next().is_none() || pools::named(pools, &grant).is_some() {
            plain.push(grant);
        } else if let Some(name) = pattern.names().find(|name| !known.contains(name)) {
            return Err(KeyError::at("pools", format!("no pattern in `claims` or `certificate` captures {{{name}}}")));
        } else {
            captured.push(pattern.clone());
        }
    }
    Ok((captured, plain))
}

/// A pattern need not fit any pool yet.
fn granted(names: Vec<String>, pools: &[PoolConfig]) -> Result<Vec<String>, KeyError> {
    let mut by_database = HashMap::new();
    for name in names.iter().filter(|name| !name.contains('*')) {
        let Some(pool) = pools::named(pools, name) else {
            if pools.iter().any(|pool| text::matches(&pool.name, name)) {
                continue;
            }
            return Err(no_such_pool("pools", "one of these", name, pools));
        };
        // Each protocol has an address of its own.
        if let Some(other) =
            by_database.insert((pool.protocol, &pool.profile.database), name).filter(|other| *other != name)
        {
            return Err(KeyError::at("pools", format!("`{other}` and `{name}` have the same database; list only one")));
        }
    }
    Ok(names)
}
