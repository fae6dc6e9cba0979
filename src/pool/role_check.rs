//! Asks the server whether the pool's leased users still exist, since it keeps serving a user that was dropped.

use std::{collections::HashSet, sync::Arc, time::Duration};

use tokio::time::{sleep, timeout};

use super::{
    ConnectionInfo, Connector, Maintenance, Pool, PoolHandle, PooledConnection,
    backends::{Backends, Entry},
    open_error::report_login,
};
use crate::{credentials::Credential, hosts::ConnectErrorKind, net::Endpoint};

/// This is shorter than the time between two checks, so that at most one connection is open outside the pool.
const OUTSIDE_CHECK_TIMEOUT: Duration = Duration::from_millis(2500);
const NEW_CREDENTIAL_POLL: Duration = Duration::from_millis(100);

/// Reports each dropped user to the broker. `connection` need not be one of the pool's.
pub async fn run<C: Connector>(pool: &Arc<Pool<C>>, connection: &mut C::Connection) -> Result<(), String> {
    let ConnectionInfo { server, login, .. } = connection.info();
    if !C::SEES_OTHER_LOGINS {
        pool.spawn(try_logins(pool.clone(), Some(login)));
    }
    let mut logins: Vec<_> =
        leased_at(&pool.state.lock().backends, &server).map(|entry| entry.info.login.clone()).collect();
    logins.sort_unstable();
    logins.dedup();
    for dropped in pool.connector.maintain(connection, Maintenance::Check, &logins).await? {
        report_dropped(pool, &server, &dropped);
    }
    Ok(())
}

/// Runs the check on a connection of its own, for a pool whose connections are all busy. After a failure, the next
/// check tries again.
pub async fn outside_pool<C: Connector>(pool: Arc<Pool<C>>) {
    if !C::SEES_OTHER_LOGINS {
        return try_logins(pool, None).await;
    }
    let check = async {
        let (mut connection, _credential) = connect(&pool).await?;
        run(&pool, &mut connection).await.ok();
        connection.close().await;
        Some(())
    };
    timeout(OUTSIDE_CHECK_TIMEOUT, check).await.ok();
}

/// Logs in as each leased user but `except`, one at a time, and reports those that their server refuses.
async fn try_logins<C: Connector>(pool: Arc<Pool<C>>, except: Option<String>) {
    let mut logins = Vec::new();
    let mut seen = HashSet::<_>::from_iter(except);
    for entry in pool.state.lock().backends.values().filter(|entry| is_leased(entry)) {
        if seen.insert(entry.info.login.clone()) {
            logins.push((entry.info.clone(), entry.credential.conninfo().clone()));
        }
    }
    // If time runs out, the next check must not leave out the same ones.
    fastrand::shuffle(&mut logins);
    let check = async {
        for (info, conninfo) in logins {
            if pool.connector.is_login_gone(&conninfo, &info.server).await {
                report_dropped(&pool, &info.server, &info.login);
            }
        }
    };
    timeout(OUTSIDE_CHECK_TIMEOUT, check).await.ok();
}

fn report_dropped<C: Connector>(pool: &Pool<C>, server: &Endpoint, login: &str) {
    let state = pool.state.lock();
    if let Some(entry) = leased_at(&state.backends, server).find(|entry| entry.info.login == login) {
        entry.credential.report_role_dropped();
    }
}

/// Uses the newest connection's credentials, which costs Vault nothing, unless the server refuses them.
async fn connect<C: Connector>(pool: &Pool<C>) -> Option<(C::Connection, Option<Credential>)> {
    let (id, conninfo) = {
        let state = pool.state.lock();
        let newest = state.backends.values().max_by_key(|entry| entry.id)?;
        (newest.id, newest.credential.conninfo().clone())
    };
    let refusal = match pool.connector.connect(&conninfo).await {
        Ok(connection) => return Some((connection, None)),
        Err(error) if error.kind == ConnectErrorKind::Auth => error,
        Err(_) => return None,
    };
    // A refusal does not prove that the user was dropped. Only a login as a newer user can find that out.
    pool.state.lock().backends.values().find(|entry| entry.id == id)?.credential.report_refused(&refusal.text);
    loop {
        let credential = pool.credentials().issue().await.ok()?;
        if credential.conninfo().user() != conninfo.user() {
            let connection = report_login(pool.connector.connect(credential.conninfo()).await, &credential).ok()?;
            return Some((connection, Some(credential)));
        }
        sleep(NEW_CREDENTIAL_POLL).await;
    }
}

/// Only the connections to one server count, since a replica may not have heard of another server's new user yet.
fn leased_at<'b, K>(backends: &'b Backends<K>, server: &Endpoint) -> impl Iterator<Item = &'b Entry<K>> {
    let at_server = backends.values().filter(move |entry| entry.info.server == *server);
    at_server.filter(|entry| is_leased(entry))
}

fn is_leased<K>(entry: &Entry<K>) -> bool {
    entry.credential.validity().role_check_interval.is_some()
}
