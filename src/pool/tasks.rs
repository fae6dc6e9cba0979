//! The short tasks that open, maintain and close one connection. Each reports its result to the ledger.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;
use tracing::{debug, warn};

use super::{
    CloseReason, Connector, Maintenance, Pool, PoolHandle, PooledConnection,
    audit::BackendRecord,
    backends::Entry,
    ledger::SlotId,
    open_error::{OpenError, report_login},
    role_check, wait_check,
};
use crate::{
    credentials::{Credential, Subscription},
    hosts::ConnectErrorKind,
};

pub async fn open<C: Connector>(pool: Arc<Pool<C>>, slot: SlotId) {
    let credentials = pool.credentials();
    let result = connect(&pool, &credentials).await;
    let is_login_refused = result.as_ref().is_err_and(|error| error.is(ConnectErrorKind::Auth));
    pool.state.lock().connects.is_login_refused = is_login_refused;
    let result = match result {
        Ok(opened) => Ok(opened),
        Err(error) => {
            let (is_server_full, refusal) = (error.is(ConnectErrorKind::Full), error.as_refusal(&credentials));
            Err((is_server_full, refusal, error.into_outage::<C>(&credentials).await))
        }
    };
    pool.update(|state, now| match result {
        Ok(Some((credential, connection))) => {
            state.note_opened(&pool.name);
            let record = BackendRecord::open(&pool, &connection, &credential, "clients");
            let entry = Entry::new(state.connects.opened, connection, credential, record, now);
            debug!(pool = &*pool.name, user = entry.info.login, server = %entry.info.server, "opened a backend");
            state.ledger.handle_variant(slot, entry.info.variant);
            state.ledger.handle_opened(slot, entry.validity(), now);
            state.backends.insert(slot, entry);
        }
        Ok(None) => state.ledger.handle_closed(slot, now),
        Err((is_server_full, refusal, outage)) => {
            state.note_outage(&pool.name, outage);
            state.connects.is_refused = refusal.is_some();
            match refusal.filter(|_| state.is_on_demand) {
                Some(kind) => state.ledger.handle_open_refused(slot, kind, now),
                None => state.ledger.handle_open_failed(slot, is_server_full, now),
            }
        }
    });
    pool.refreshed.notify_waiters();
}

/// Returns `None` if the secret's `pool_size` has made the pool too small for this connection.
async fn connect<C: Connector>(
    pool: &Arc<Pool<C>>,
    credentials: &Subscription,
) -> Result<Option<(Credential, C::Connection)>, OpenError> {
    let mut may_retry = true;
    loop {
        let credential = credentials.issue().await.map_err(OpenError::Credentials)?;
        if !pool.update(|state, _| state.resize_for_secret(credential.conninfo().pool_size())) {
            return Ok(None);
        }
        match report_login(pool.connector.connect(credential.conninfo()).await, &credential) {
            // The password may have changed since it was read, and asking again reads it anew.
            Err(error) if error.is(ConnectErrorKind::Auth) && credentials.broker.may_change() && may_retry => {
                may_retry = false
            }
            result => return result.map(|connection| Some((credential, connection))),
        }
    }
}

/// Maintains a connection that no borrower holds, and puts it back.
pub async fn maintain_idle<C: Connector>(
    pool: Arc<Pool<C>>,
    slot: SlotId,
    mut connection: Box<C::Connection>,
    task: Maintenance,
) {
    let is_warm = task == Maintenance::Check && pool.state.lock().ledger.slots()[slot].is_warm;
    let work = async {
        maintain(&pool, slot, &mut connection, task).await?;
        if is_warm { pool.warm_up(&mut connection).await } else { Ok(()) }
    };
    let result = abandonment(&pool, slot).run_until_cancelled_owned(work).await;
    let result = result.unwrap_or_else(|| Err("its server is gone".to_owned()));
    let is_outdated = connection.is_outdated();
    pool.update(|state, now| {
        if let Some(entry) = state.backends.get_mut(slot) {
            entry.put_back(connection);
            state.ledger.handle_validity(slot, entry.validity(), now);
        }
        state.counts.checks_passed += u64::from(result.is_ok());
        match result {
            Ok(()) if is_outdated => state.ledger.handle_discard(slot, CloseReason::Reconnect, now),
            Ok(()) => state.ledger.handle_maintained(slot, now),
            Err(error) => {
                warn!(pool = &*pool.name, chore = ?task, error, "a backend failed");
                state.ledger.handle_discard(slot, CloseReason::Broken, now);
            }
        }
    });
    pool.refreshed.notify_waiters();
}

pub async fn maintain<C: Connector>(
    pool: &Arc<Pool<C>>,
    slot: SlotId,
    connection: &mut C::Connection,
    task: Maintenance,
) -> Result<(), String> {
    match task {
        Maintenance::Check => role_check::run(pool, connection).await?,
        Maintenance::WaitCheck => wait_check::run(pool, connection).await?,
        Maintenance::Reset | Maintenance::Refresh => drop(pool.connector.maintain(connection, task, &[]).await?),
    }
    if connection.is_on_wrong_server() {
        pool.update(|state, _| state.leave_server_of(slot));
    }
    Ok(())
}

pub async fn close<C: Connector>(
    pool: Arc<Pool<C>>,
    slot: SlotId,
    connection: Option<Box<C::Connection>>,
    reason: CloseReason,
) {
    if let Some(mut connection) = connection {
        abandonment(&pool, slot).run_until_cancelled_owned(connection.close()).await;
    }
    pool.update(|state, now| {
        state.backends.remove(slot).inspect(|entry| entry.record.close(reason.label()));
        state.ledger.handle_closed(slot, now);
    });
}

/// Returns the token that is cancelled when the server of `slot` is gone.
fn abandonment<C: Connector>(pool: &Pool<C>, slot: SlotId) -> CancellationToken {
    pool.state.lock().backends.get(slot).map(|entry| entry.abandoned.clone()).unwrap_or_default()
}
