//! Checks a pool's policy, credentials and lease.

use std::{sync::Arc, time::Duration};

use humantime::format_duration;
use tokio::sync::Semaphore;

use super::report::Report;
use crate::{
    app::pools,
    config::{CredentialsConfig, PoolConfig, Protocol},
    credentials::{
        Conninfo,
        vault::{HeldLease, Vault},
    },
};

/// A login to Vault that has worked, with its token's TTL.
pub type VaultLogin<'v> = (&'v Arc<Vault>, Option<Duration>);

/// Returns the pool's URL with its credentials. Give the lease to [`revoke`].
pub async fn fetch(
    pool: &PoolConfig,
    login: Option<VaultLogin<'_>>,
    step: &impl Fn(&str) -> String,
    report: &mut Report,
) -> Option<(Conninfo, Option<HeldLease>)> {
    let (vault, token_ttl) = login.unzip();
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
            report.fail(&step("credential"), error, fix);
            return None;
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
        if let Some(token_ttl) = token_ttl.flatten().filter(|ttl| *ttl < lease.ttl()) {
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
    Some((conninfo, lease))
}

pub async fn revoke(lease: Option<HeldLease>, step: &impl Fn(&str) -> String, report: &mut Report) {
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
