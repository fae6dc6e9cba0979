//! Checks a MariaDB or MySQL pool's login and role, and whether the objects that it creates outlive its user.

use super::{capacity::Capacity, report::Report};
use crate::{
    config::PoolConfig,
    credentials::Conninfo,
    hosts::ConnectErrorKind,
    mysql::MyConnector,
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
                ConnectErrorKind::Auth => {
                    "check the password, the user's host, and its or its `role`'s grants on the database"
                }
                ConnectErrorKind::Declined => {
                    "check the database in `url`, `settings`, and that the user has been granted `role`"
                }
                _ => "check the host, port and ssl-mode in `url`",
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
        let (step, cure) =
            (step("definers"), "create them again with DEFINER = the pool's role, or with SQL SECURITY INVOKER");
        match backend.objects_defined_by(DYNAMIC_PREFIX).await {
            Ok(objects) if objects.is_empty() => {
                report.ok(&step, "nothing that this user can see runs as a dynamic user")
            }
            Ok(objects) => report.fail(
                &step,
                format!("these stop working when their dynamic user is dropped: {}", objects.join(", ")),
                cure,
            ),
            Err(error) => report.warn(&step, error, "let the user read information_schema"),
        }
        let found = "a view, routine, trigger or event that the app creates would stop working at the next rotation";
        match role {
            None => report.warn(&step, found, "set `role`, and create such objects with DEFINER = that role"),
            Some(role) => match backend.may_define_as(role).await {
                Ok(()) => report.ok(&step, format!("a view works with DEFINER = {role}")),
                Err(error) => report.warn(
                    &step,
                    format!("cannot create and use a view with DEFINER = {role}: {error}"),
                    "if the app creates views, routines, triggers or events, let the role do that; on MySQL, see definer-mysql.sql",
                ),
            },
        }
    }
    backend.close().await;
}
