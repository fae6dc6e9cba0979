//! `leasepool check --connect`: tries each step that a pool depends on, and says how to mend those that fail.
//!
//! [`check_connections`] logs in to Vault, and then checks each pool's policy, credentials and lease. `postgres`
//! and `mysql` check its login and role, and `capacity` adds up what the pools ask of each server. Each step
//! adds a line to the [`Report`].

mod capacity;
mod mysql;
mod postgres;
mod report;

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    io,
    sync::Arc,
    time::Duration,
};

use capacity::Capacity;
use humantime::format_duration;
use report::Report;
use tokio::{sync::Semaphore, task::JoinSet, time::timeout};

use super::{passwords::read_password, pools};
use crate::{
    config::{Config, CredentialsConfig, PoolConfig, Protocol},
    credentials::vault::Vault,
    frontend::PoolKey,
    telemetry::Audit,
};

const REVOKE_TIMEOUT: Duration = Duration::from_secs(10);

/// Each login to Vault by its name, with its token's TTL. It is `None` if the login has failed.
type Logins<'v> = HashMap<&'v Option<String>, Option<(&'v Arc<Vault>, Option<Duration>)>>;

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
        let login = pool.credentials.vault().and_then(|name| logins.get(name));
        if let (Some(Some(name)), None) = (pool.credentials.vault(), login) {
            report.fail(&step, "its `vault` names no table for this database", format!("add a table [vaults.{name}]"));
            continue;
        } else if login.is_some_and(Option::is_none) {
            // The login's failure has been reported.
            continue;
        }
        let (vault, token_ttl) = login.copied().flatten().unzip();
        let queries = config.users.iter().flat_map(|user| &user.rules.auth_queries);
        let queries = queries.filter(|query| query.pool == pool.name).map(|query| &*query.sql).collect();
        check_pool(pool, &queries, vault, token_ttl.flatten(), &mut capacity, report).await;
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
    vault: Option<&Arc<Vault>>,
    token_ttl: Option<Duration>,
    capacity: &mut Capacity,
    report: &mut Report,
) {
    let step = |what: &str| format!("pool {}: {what}", pool.name);
    let in_vault =
        if let CredentialsConfig::Vault { path, .. } = &pool.credentials { vault.zip(Some(path)) } else { None };
    if let Some((vault, path)) = in_vault {
        check_capability(vault, path, "read", &step("policy"), report).await;
    }
    let source = pools::source(pool, vault, &Arc::new(Semaphore::new(1)), None);
    let (conninfo, lease) = match source.read(&pool.url).await {
        Ok(read) => read,
        Err(error) => {
            let fix = "check the path or the command in `credentials`, and that it gives a user name and a password";
            return report.fail(&step("credential"), error, fix);
        }
    };
    report.ok(&step("credential"), format!("user {} from {source}", conninfo.user().unwrap_or_default()));
    if let keys @ [_, ..] = &pool.url.overridden_in(&conninfo)[..] {
        let found = format!("the secret overrides what `url` gives as {}", keys.join(", "));
        let fix = "to take only its user and password, set login_only = true in `credentials`";
        report.warn(&step("credential"), found, fix);
    }
    if let Some((lease, (vault, path))) = lease.as_ref().zip(in_vault) {
        for needed in ["sys/leases/renew", "sys/leases/lookup", &format!("sys/leases/revoke/{path}/*")] {
            check_capability(vault, needed, "update", &step("policy"), report).await;
        }
        if let Some(token_ttl) = token_ttl.filter(|ttl| *ttl < lease.ttl()) {
            let (token, lease) = (format_duration(token_ttl), format_duration(lease.ttl()));
            let found = format!(
                "the token's TTL ({token}) is shorter than the lease's ({lease}), and a lease dies with its token"
            );
            report.warn(&step("lease"), found, "raise token_ttl and token_max_ttl on the auth role");
        }
        if pool.profile.role.is_none() && pool.protocol == Protocol::Postgres {
            let found =
                "a dynamic user would own what it creates, which blocks its revocation and locks out its successor";
            report.warn(&step("role"), found, "set `role` to a stable role, and create users IN ROLE that role");
        }
    }
    if pool.protocol == Protocol::Mysql {
        mysql::check_backend(pool, &conninfo, lease.is_some(), capacity, report).await;
    } else if postgres::check_backend(pool, &conninfo, &step, report).await {
        postgres::check_auth_queries(pool, &conninfo, auth_queries, &step("auth_query"), report).await;
        capacity.measure(pool, &conninfo, report).await;
    }
    let Some(lease) = lease else { return };
    match lease.revoke().await {
        Ok(()) => report.ok(&step("revocation"), "the lease was revoked"),
        Err(cause) => {
            let fix = "check the policy, and the role's revocation_statements";
            report.fail(&step("revocation"), format!("Vault did not revoke the lease: {cause}"), fix);
        }
    }
}

async fn check_capability(vault: &Arc<Vault>, path: &str, needed: &str, step: &str, report: &mut Report) {
    let confinement = if path.ends_with('*') { ", allowed_parameters = { \"sync\" = [] }" } else { "" };
    let fix = format!("add to the policy: path \"{path}\" {{ capabilities = [\"{needed}\"]{confinement} }}");
    match vault.capabilities(&path.replace('*', "any")).await {
        Ok(given) if given.iter().any(|given| given == needed || given == "root") => {
            report.ok(step, format!("may {needed} {path}"))
        }
        Ok(_) => report.fail(step, format!("may not {needed} {path}"), fix),
        Err(error) => report.warn(
            step,
            format!("cannot tell whether it may {needed} {path}: {error}"),
            "give the token the `default` policy",
        ),
    }
}
