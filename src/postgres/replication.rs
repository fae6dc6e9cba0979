//! Serves a replication client. It gets a backend of its own, and its bytes pass without being looked at.

use std::future::poll_fn;

use super::{
    backend::{BackendKind, Replication},
    login::Admitted,
    pool::{PgPool, REPLICATION},
    state::Settings,
    wire::{PgError, sqlstate},
};
use crate::{
    frontend::{Mode, pump},
    net::Link,
    pool::{CloseReason, Ending, LoanStatus, Signal},
};

pub async fn serve(pool: &PgPool, admitted: &Admitted, kind: Replication, client: &mut Link) -> Result<(), PgError> {
    let (borrower, asked) = (&admitted.registration.borrower, &Settings::new(admitted.startup.settings.clone()));
    // An ordinary backend checks the settings first, so that a bad one costs the pool nothing.
    pool.greeting_for(&admitted.startup.settings, borrower).await?;
    let mut loan = pool.borrow(borrower).await?;
    if pool.rules().mode != Mode::Session
        && let Err(limit) = loan.pin(REPLICATION)
    {
        loan.release();
        return Err(pool.too_many_pins(REPLICATION, limit));
    }
    let backend_kind = BackendKind::Replication(kind, asked);
    let reopened =
        loan.reopen(|conninfo| async move { pool.backends.connector.open(&conninfo, backend_kind).await }).await;
    // Its messages are not followed, so there is no safe point at which to add one.
    loan.server.is_broken = true;
    reopened.map_err(|cause| PgError::new(sqlstate::CONNECTION_FAILURE, cause))?;
    if kind == Replication::Logical {
        loan.apply_to_walsender(asked).await.map_err(|error| error.to_pg_error())?;
    }
    admitted.announce(&loan.server.parameters.announcement(), client);
    loan.link.outbox.append(&mut client.inbox);
    let mut is_warned = false;
    loop {
        let signals = tokio::select! {
            biased;
            signals = borrower.signals.wait(Signal::all()) => signals,
            () = poll_fn(|cx| pump::splice(client, &mut loan.link, cx)) => break,
        };
        if signals.contains(Signal::CANCEL) {
            loan.cancel().await;
        }
        let ending = match loan.status() {
            _ if signals.intersects(Signal::DRAIN | Signal::DISMISS | Signal::KILL) => Ending::of_signals(signals),
            LoanStatus::Evicted(reason) => Ending::of_eviction(reason),
            LoanStatus::Recalled(_) | LoanStatus::Good => {
                is_warned = is_warned || loan.warn_of_lease_end("its replication stream").is_some();
                continue;
            }
        };
        pool.backends.note_ended(borrower, ending, "closed a replication connection");
        break;
    }
    loan.discard(CloseReason::Tainted);
    Ok(())
}
