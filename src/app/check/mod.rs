//! `leasepool check --connect`: tries each step that a pool depends on, and says how to mend those that fail.
//!
//! [`check_connections`] logs in to Vault, and then goes through the pools. `credentials` checks a pool's policy and
//! lease, `postgres` and `mysql` its login and role, and `replicas` its replicas. `capacity` adds up what the pools
//! ask of each server. Each step adds a line to the [`Report`].

mod capacity;
mod credentials;
mod mysql;
mod postgres;
mod replicas;
mod report;

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    io,
    sync::Arc,
    time::Duration,
};

use capacity::Capacity;
use credentials::VaultLogin;
use humantime::format_duration;
use report::Report;
use tokio::{task::JoinSet, time::timeout};

use super::passwords::read_password;
use crate::{
    config::{Config, PoolConfig, Protocol},
    credentials::{
        Conninfo,
        vault::{HeldLease, Vault},
    },
    frontend::PoolKey,
    telemetry::Audit,
};

const REVOKE_TIMEOUT: Duration = Duration::from_secs(10);

/// Each login to Vault by its name, with its token's TTL. It is `None` if the login has failed.
type Logins<'v> = HashMap<&'v Option<String>, Option<VaultLogin<'v>>>;

/// Writes a line for each step, and returns whether all passed. Revokes whatever it made. A pattern is tried
/// with `database`.
pub fn check_connections(config: &Config, database: Option<&str>, out: &mut impl io::Write) -> io::Result<bool> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let settings = config.vault.iter().chain(&config.vaults).cloned();
    let vaults: Vec<_> = settings.map(|settings| Vault::new(settings, Audit::default())).collect::<io::Result<_>>()?;
    let mut report = Report::default();
    runtime.block_on(async {
        let sessions: JoinSet<_> = vaults.iter().map(|vault| vault.run()).collect();
        let mut logins = Logins::new();
        for vault in &vaults {
            logins.insert(&vault.settings().name, check_login(vault, &mut report).await.map(|ttl| (vault, ttl)));
        }
        check_pools(config, database, &logins, &mut report).await;
        for user in &config.users {
            let Some(source) = &user.password else { continue };
            let Some((vault, _)) = source.vault().and_then(|name| *logins.get(name)?) else { continue };
            let step = format!("user {}: password", user.rules.name);
            match read_password(source, Some(vault)).await {
                Ok(_) => report.ok(&step, "read from Vault"),
                Err(error) => {
                    report.fail(&step, error, "check `password_vault`, and that the policy may read its path")
                }
            }
        }
        check_keys(config, &mut report).await;
        vaults.iter().for_each(|vault| vault.stop());
        timeout(REVOKE_TIMEOUT, sessions.join_all()).await.ok();
    });
    report.lines.iter().try_for_each(|line| writeln!(out, "{line}"))?;
    Ok(!report.has_failed)
}

async fn check_pools(config: &Config, database: Option<&str>, logins: &Logins<'_>, report: &mut Report) {
    let mut capacity = Capacity::default();
    for pool in &config.pools {
        let made = database.and_then(|name| {
            pool.instance(&PoolKey { entry: pool.name.clone(), database: name.to_owned(), user: None }, &pool.name)
        });
        let step = format!("pool {}", pool.name);
        if pool.entry.is_per_user {
            report.ok(&step, "not tried, since it logs in as each client does");
            continue;
        } else if pool.settings.is_on_demand && made.is_none() {
            report.ok(&step, "not tried, since it is a pattern; give a name that fits it with --database");
            continue;
        }
        let pool = made.as_ref().unwrap_or(pool);
        let queries = config.users.iter().flat_map(|user| &user.rules.auth_queries);
        let queries = queries.filter(|query| query.pool == pool.name).map(|query| &*query.sql).collect();
        check_pool(pool, &queries, logins, &mut capacity, report).await;
    }
    capacity.report(report);
}

/// Reads each source of keys for tokens once.
async fn check_keys(config: &Config, report: &mut Report) {
    let mut seen = HashSet::new();
    for rules in config.users.iter().map(|user| &user.rules) {
        let Some(source) = rules.jwt.as_ref().map(|jwt| &jwt.keys).filter(|source| seen.insert(*source)) else {
            continue;
        };
        let (step, fix) =
            (format!("user {}: keys", rules.name), "check `issuer`, `jwks_url`, `ca_file` and `bearer_file` in `jwt`");
        match source.fetch().await.map(|keys| keys.len()) {
            Ok(0) => report.fail(&step, format!("{source} has no public key for signatures"), fix),
            Ok(count) => report.ok(&step, format!("read {count} from {source}")),
            Err(error) => report.fail(&step, error, fix),
        }
    }
}

/// Returns the token's TTL if the login worked.
async fn check_login(vault: &Arc<Vault>, report: &mut Report) -> Option<Option<Duration>> {
    let outcome = vault.token_ttl().await;
    let (step, table) = match &vault.settings().name {
        None => ("Vault login".to_owned(), "vault".to_owned()),
        Some(name) => (format!("Vault login {name}"), format!("vaults.{name}")),
    };
    let fix = format!("check `address`, the CA and `auth` in [{table}], and that Vault is unsealed");
    match &outcome {
        Ok(Some(ttl)) => report.ok(&step, format!("the token's TTL is {}", format_duration(*ttl))),
        Ok(None) => report.ok(&step, "the token does not expire"),
        Err(error) => report.fail(&step, error, fix),
    }
    outcome.ok()
}

async fn check_pool(
    pool: &PoolConfig,
    auth_queries: &BTreeSet<&str>,
    logins: &Logins<'_>,
    capacity: &mut Capacity,
    report: &mut Report,
) {
    let step = |what: &str| format!("pool {}: {what}", pool.name);
    let Some((conninfo, lease)) = fetch(pool, &format!("pool {}", pool.name), logins, report).await else { return };
    if pool.protocol == Protocol::Mysql {
        mysql::check_backend(pool, &conninfo, lease.is_some(), capacity, report).await;
    } else if postgres::check_backend(pool, &conninfo, &step, report).await {
        postgres::check_auth_queries(pool, &conninfo, auth_queries, &step("auth_query"), report).await;
        capacity.measure(pool, &conninfo, report).await;
    }
    match pool.replicas.as_deref() {
        None => {}
        Some(wanted) if wanted.shares_credentials => {
            replicas::check(pool, &conninfo, wanted, &conninfo, capacity, report).await
        }
        Some(wanted) => {
            let owner = format!("pool {}: replicas", pool.name);
            if let Some((own, lease)) = fetch(&wanted.pool, &owner, logins, report).await {
                replicas::check(pool, &conninfo, wanted, &own, capacity, report).await;
                credentials::revoke(lease, &|what| format!("{owner}: {what}"), report).await;
            }
        }
    }
    credentials::revoke(lease, &step, report).await;
}

/// Finds the login to Vault that `pool` needs, and reads its credentials. `owner` starts each line of the report.
async fn fetch(
    pool: &PoolConfig,
    owner: &str,
    logins: &Logins<'_>,
    report: &mut Report,
) -> Option<(Conninfo, Option<HeldLease>)> {
    let login = match pool.credentials.vault().map(|name| (name, logins.get(name))) {
        Some((Some(name), None)) => {
            report.fail(owner, "its `vault` names no table for this database", format!("add a table [vaults.{name}]"));
            return None;
        }
        // If the login has failed, that has been reported.
        Some((_, Some(login))) => Some((*login)?),
        _ => None,
    };
    credentials::fetch(pool, login, &|what| format!("{owner}: {what}"), report).await
}
