//! Checks a PostgreSQL pool's login and role.

use std::collections::BTreeSet;

use super::report::Report;
use crate::{
    config::PoolConfig,
    credentials::Conninfo,
    frontend::BackendProfile,
    hosts::ConnectErrorKind,
    pool::{Connector, PooledConnection},
    postgres::PgConnector,
};

/// Returns whether it could log in.
pub async fn check_backend(
    pool: &PoolConfig,
    conninfo: &Conninfo,
    step: &impl Fn(&str) -> String,
    report: &mut Report,
) -> bool {
    let connector = PgConnector::new(BackendProfile { role: None, ..pool.profile.clone() });
    match connector.connect(conninfo).await {
        Ok(mut backend) => {
            let version = String::from_utf8_lossy(backend.defaults.get(b"server_version").unwrap_or_default());
            report.ok(&step("backend login"), format!("PostgreSQL {version}"));
            backend.close().await;
        }
        Err(error) => {
            let fix = match error.kind {
                ConnectErrorKind::Auth => {
                    "check pg_hba.conf, the password, `settings`, and that the user has LOGIN and CONNECT"
                }
                _ if pool.profile.connect_query.is_some() => {
                    "check `connect_query`, `settings`, and the host, port, database and sslmode in `url`"
                }
                _ => "check the host, port, database and sslmode in `url`, and `settings`",
            };
            report.fail(&step("backend login"), error, fix);
            return false;
        }
    }
    let Some(role) = &pool.profile.role else { return true };
    let connector = PgConnector::new(pool.profile.clone());
    let mut backend = match connector.connect(conninfo).await {
        Ok(backend) => backend,
        Err(error) => {
            let fix = format!("create the role, and make the user a member: CREATE ROLE ... IN ROLE \"{role}\"");
            report.fail(&step("role"), error, fix);
            return false;
        }
    };
    report.ok(&step("role"), format!("backends act as {role}"));
    match backend.role_defaults().await {
        Ok(mut names) => {
            names.retain(|name| !pool.profile.settings.iter().any(|(given, _)| given.eq_ignore_ascii_case(name)));
            if !names.is_empty() {
                let found = format!(
                    "ALTER ROLE ... SET gives {role} defaults that only its own logins get: {}",
                    names.join(", ")
                );
                report.warn(&step("role"), found, "add them to the pool's `settings`");
            }
        }
        Err(error) => report.warn(&step("role"), error, "let the role read pg_db_role_setting"),
    }
    backend.close().await;
    true
}

/// Asks each query about the pool's own user.
pub async fn check_auth_queries(
    pool: &PoolConfig,
    conninfo: &Conninfo,
    queries: &BTreeSet<&str>,
    step: &str,
    report: &mut Report,
) {
    let fix = "check `sql`, and that the pool's user may read pg_authid or call the function";
    for query in queries {
        let mut backend = match PgConnector::new(pool.profile.clone()).connect(conninfo).await {
            Ok(backend) => backend,
            Err(error) => return report.fail(step, error, fix),
        };
        match backend.look_up(query, conninfo.user().unwrap_or_default()).await {
            Ok(_) => report.ok(step, "it runs"),
            Err(error) => report.fail(step, error, fix),
        }
        backend.close().await;
    }
}
