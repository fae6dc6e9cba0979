//! Checks a MariaDB or MySQL pool's login and role, and whether the objects that it creates outlive its user.

use super::{capacity::Capacity, report::Report};
use crate::{
    config::PoolConfig,
    credentials::Conninfo,
    hosts::ConnectErrorKind,
    mysql::{Backend, MyConnector},
    pool::{Connector, PooledConnection},
};

/// Vault's mysql plugin starts the names of its users with this, unless `username_template` says otherwise.
const DYNAMIC_PREFIX: &str = "v-";

pub async fn check_backend(
    pool: &PoolConfig,
    conninfo: &Conninfo,
    is_leased: bool,
    capacity: &mut Capacity,
    report: &mut Report,
) {
    let (step, role) = (|what: &str| format!("pool {}: {what}", pool.name), pool.profile.role.as_deref());
    let mut backend = match MyConnector::new(pool.profile.clone()).connect(conninfo).await {
        Ok(backend) => backend,
        Err(error) => {
            let fix = match error.kind {
                ConnectErrorKind::Auth if role.is_none() => {
                    "check the password and the database's name; if the user has its rights from a role, set `role`"
                }
                ConnectErrorKind::Auth => "check the password, the database's name, and the role's grants on it",
                ConnectErrorKind::Declined | ConnectErrorKind::NoDatabase => {
                    "check the database in `url`, `settings`, and that the user has been granted `role`"
                }
                ConnectErrorKind::WrongRole => "check target_session_attrs in `url`, and the server's read_only",
                _ => "check the host, port, ssl-mode and ssl-ca in `url`",
            };
            return report.fail(&step("backend login"), error, fix);
        }
    };
    report.ok(&step("backend login"), format!("version {}", backend.defaults.version.trim_start_matches("5.5.5-")));
    role.inspect(|role| report.ok(&step("role"), format!("backends act as {role}")));
    match backend.max_connections().await {
        Ok(most) => capacity.add(pool, conninfo, backend.info().server, (most, most)),
        Err(error) => report.warn(&step("size"), error, "let the user read max_connections"),
    }
    if is_leased {
        check_definers(&mut backend, role, &step("definers"), report).await;
    }
    backend.close().await;
}

async fn check_definers(backend: &mut Backend, role: Option<&str>, step: &str, report: &mut Report) {
    let cure = "create them again with DEFINER = the pool's role";
    match backend.objects_defined_by(DYNAMIC_PREFIX, "DEFINER").await {
        Ok(objects) if objects.is_empty() => report.ok(step, "nothing that this user can see runs as a dynamic user"),
        Ok(objects) => report.fail(
            step,
            format!("these stop working when their dynamic user is dropped: {}", objects.join(", ")),
            cure,
        ),
        Err(error) => report.warn(step, error, "let the user read information_schema"),
    }
    if let Some(objects) =
        backend.objects_defined_by(DYNAMIC_PREFIX, "INVOKER").await.ok().filter(|found| !found.is_empty())
    {
        report.warn(
            step,
            format!("a dump of these names a dynamic user, and cannot be restored: {}", objects.join(", ")),
            cure,
        );
    }
    if backend.distrusts_creators().await.unwrap_or_default() {
        let fix = "if the app creates any, set log_bin_trust_function_creators on the server";
        report.warn(step, "the binary log is on, so the pool's user may create no trigger or function", fix);
    }
    let Some(role) = role else {
        let found = "a view, routine, trigger or event that the app creates would stop working at the next rotation";
        return report.warn(step, found, "set `role`, and create such objects with DEFINER = that role");
    };
    match backend.may_define_as(role).await {
        Ok(()) => report.ok(step, format!("a view works with DEFINER = {role}")),
        Err(error) => report.warn(
            step,
            format!("cannot create and use a view with DEFINER = {role}: {error}"),
            "if the app creates views, routines, triggers or events, let the role do that; on MySQL, see definer-mysql.sql",
        ),
    }
}
