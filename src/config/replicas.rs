//! A pool's `replicas` table.

use std::{collections::HashSet, time::Duration};

use secrecy::SecretString;
use serde::Deserialize;

use super::{
    CredentialsConfig, KeyError, PoolConfig, Protocol,
    credentials::CredentialsTable,
    pools::{Folders, PoolTable},
    values::{Keyword, TimeSpan},
};
use crate::{
    credentials::Conninfo,
    frontend::{Mode, replica_name},
    replicas::{Consistency, MAX_REPLICAS, Reads, ReplicaRules},
};

/// Positions could not be read often enough for a lower `max_lag`.
const MIN_LAG: Duration = Duration::from_millis(100);

#[derive(Deserialize, Clone)]
#[serde(deny_unknown_fields, expecting = "a table, such as { url = \"postgres://db2,db3/orders\" }")]
pub struct ReplicasTable {
    url: Option<SecretString>,
    max_lag: Option<TimeSpan>,
    reads: Option<Keyword<Reads>>,
    consistency: Option<Keyword<Consistency>>,
    credentials: Option<CredentialsTable>,
    role: Option<String>,
    max_size: Option<usize>,
}

#[derive(Debug, Clone)]
pub struct ReplicasConfig {
    pub rules: ReplicaRules,
    /// The replicas log in as the primary's backends do, so the credentials in `pool` are not theirs.
    pub shares_credentials: bool,
    /// What the pool of each replica is like. Its URL lists them all.
    pub pool: PoolConfig,
}

impl ReplicasConfig {
    /// Returns the pool of the replica at this place in the list. `primary` is the name of the pool that has it.
    pub fn pool_at(&self, primary: &str, index: usize) -> PoolConfig {
        let mut pool = self.pool.clone();
        pool.name = replica_name(primary, index);
        pool
    }
}

impl ReplicasTable {
    /// `table` is that of the pool, and `primary` is what has been made of it.
    pub(super) fn resolve(
        &self,
        table: &PoolTable,
        primary: &PoolConfig,
        folders: Folders,
    ) -> Result<ReplicasConfig, KeyError> {
        if primary.rules.mode == Mode::Session {
            return Err(KeyError::here(
                "a client in session mode keeps one backend, so it cannot use replicas; use mode = \"transaction\"",
            ));
        }
        let mut url = self.url(primary, folders)?;
        let shares_credentials = self.credentials.is_none() && url.user().is_none();
        // Any source will do for shared credentials, as long as it spares the URL a user.
        let credentials =
            if shares_credentials { Some(CredentialsTable::of_client()) } else { self.credentials.clone() };
        let own = PoolTable {
            url: self.url.clone(),
            credentials,
            role: self.role.clone().or_else(|| table.role.clone().filter(|_| shares_credentials)),
            min_size: Some(0),
            max_size: self.max_size.or(url.pool_size()).or(Some(primary.settings.limits.max_size)),
            budget: None,
            replicas: None,
            max_total_connections: None,
            max_db_connections: None,
            max_user_connections: None,
            ..table.clone()
        };
        let mut pool = own.resolve(&primary.name, folders.of_replicas(), false)?;
        if pool.credentials == CredentialsConfig::Client && !shares_credentials {
            return Err(KeyError::at(
                "credentials",
                "to log in as each client does, remove this key; replicas then log in as the pool does",
            ));
        }
        url.take_only_login();
        (pool.url, pool.settings.is_on_demand, pool.settings.limits.is_replica) = (url, false, true);
        pool.entry.is_per_user = shares_credentials && primary.entry.is_per_user;
        let rules = ReplicaRules {
            reads: self.reads.map_or(Reads::Declared, |word| word.0),
            consistency: self.consistency.map_or(Consistency::Client, |word| word.0),
            max_lag: self.max_lag.unwrap_or(TimeSpan::seconds(10)).0,
            has_own_login: !shares_credentials || pool.profile.role != primary.profile.role,
        };
        if rules.max_lag < MIN_LAG {
            return Err(KeyError::at("max_lag", "must be at least 100ms"));
        }
        let trusts_all_code = primary.harmless_routines.iter().any(|name| name == "*");
        if trusts_all_code && (rules.reads, rules.consistency) == (Reads::Auto, Consistency::User) {
            return Err(KeyError::at(
                "consistency",
                "with reads = \"auto\", leasepool must know which functions write; name the `harmless_routines` in place of \"*\"",
            ));
        }
        Ok(ReplicasConfig { rules, shares_credentials, pool })
    }

    fn url(&self, primary: &PoolConfig, folders: Folders) -> Result<Conninfo, KeyError> {
        let table = PoolTable { url: self.url.clone(), ..PoolTable::default() };
        let (protocol, mut url) = table.parse_url(folders.of_replicas())?;
        let servers = url.servers();
        let problem = if protocol != primary.protocol {
            let scheme = if primary.protocol == Protocol::Mysql { "mysql" } else { "postgres" };
            format!("is for another kind of database than the pool; start it with {scheme}://")
        } else if url.get("host").is_none() && url.get("socket").is_none() {
            "names no host; list each replica, as in //db2,db3/orders".to_owned()
        } else if servers.len() > MAX_REPLICAS {
            format!("lists {} hosts, and a pool can have {MAX_REPLICAS} replicas at most", servers.len())
        } else if servers.iter().collect::<HashSet<_>>().len() < servers.len() {
            "lists a host twice".to_owned()
        } else if url.wants_primary() {
            "asks for a primary; remove `target_session_attrs`".to_owned()
        } else {
            url.inherit_from(&primary.url);
            return Ok(url);
        };
        Err(KeyError::at("url", problem))
    }
}
