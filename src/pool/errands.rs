//! The pool's own tasks: its one timer, and opening, tending and closing connections.

use std::{future::poll_fn, pin::pin, sync::Arc, task::Poll, time::Instant};

use tracing::{debug, info, warn};

use super::{
    Chore, CloseReason, Connector, Entry, Pool,
    ledger::{Phase, SlotId},
};
use crate::{clock, credentials::Grant};

impl<C: Connector> Pool<C> {
    pub async fn run(self: Arc<Self>) {
        let mut news = self.broker.news();
        let maintainer = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
        self.state.lock().maintainer = maintainer;
        while let Some(next_tick) = self.tick() {
            // Any wake-up leads to a tick, since the ledger and idle sockets wake this task directly.
            let (mut timer, mut news) = (pin!(clock::sleep_until(next_tick)), pin!(news.changed()));
            let mut is_woken = false;
            poll_fn(|cx| {
                let is_due = is_woken || timer.as_mut().poll(cx).is_ready() || news.as_mut().poll(cx).is_ready();
                is_woken = true;
                if is_due { Poll::Ready(()) } else { Poll::Pending }
            })
            .await;
        }
    }

    /// Returns when to tick next, or `None` once the pool has stopped.
    fn tick(self: &Arc<Self>) -> Option<Option<Instant>> {
        self.update(|state, now| {
            for slot in state.ledger.idle().to_vec() {
                match state.entries.get(slot).and_then(|entry| entry.connection.as_ref()) {
                    // Discarding one may have set the next to work.
                    _ if state.ledger.slots()[slot].phase != Phase::Idle => {}
                    Some(connection) if !C::is_broken(connection) => C::watch(connection, &state.maintainer),
                    _ => state.ledger.handle_discard(slot, CloseReason::Broken, now),
                }
            }
            for (slot, entry) in &state.entries {
                state.ledger.handle_term(slot, entry.grant.term(), now);
            }
            let next_tick = state.ledger.handle_tick(self.broker.proofs_wanted(), now);
            (!state.ledger.is_finished()).then_some(next_tick)
        })
    }

    pub(super) async fn open(self: Arc<Self>, slot: SlotId) {
        let outcome = self.connect().await;
        self.update(|state, now| match outcome {
            Ok(Some((grant, connection))) => {
                if state.failure.take().is_some() {
                    info!(pool = &*self.name, "backends can be opened again");
                }
                state.has_connected = true;
                let (term, login) = (grant.term(), C::login(&connection));
                debug!(pool = &*self.name, user = login, "opened a backend");
                state
                    .entries
                    .insert(slot, Entry { connection: Some(Box::new(connection)), grant, login, borrower: None });
                state.ledger.handle_opened(slot, term, now);
            }
            Ok(None) => state.ledger.handle_closed(slot, now),
            Err(cause) => {
                if state.failure.as_deref() != Some(&cause) {
                    warn!(pool = &*self.name, error = cause, "cannot open a backend");
                }
                state.failure = Some(cause.into());
                state.counts.connect_failures += 1;
                state.ledger.handle_open_failed(slot, now);
            }
        });
    }

    /// `None` if the secret has made the pool too small for this connection.
    async fn connect(self: &Arc<Self>) -> Result<Option<(Grant, C::Connection)>, String> {
        let mut may_retry = true;
        loop {
            let grant = self.broker.issue().await.map_err(|error| error.to_string())?;
            if !self.fits_size_of(&grant) {
                return Ok(None);
            }
            match self.connector.connect(grant.conninfo()).await {
                Ok(connection) => {
                    grant.report_accepted();
                    return Ok(Some((grant, connection)));
                }
                Err(error) if error.is_refusal => {
                    grant.report_refused();
                    // The password may have changed since it was read, and asking again reads it anew.
                    if !std::mem::take(&mut may_retry) || !self.broker.may_change() {
                        return Err(error.text);
                    }
                }
                Err(error) => return Err(error.text),
            }
        }
    }

    fn fits_size_of(self: &Arc<Self>, grant: &Grant) -> bool {
        let Some(default_size) = self.default_size else { return true };
        let size = grant.conninfo().pool_size().unwrap_or(default_size);
        self.update(|state, _| {
            state.ledger.handle_resize(size);
            state.ledger.slots().len() <= size
        })
    }

    pub(super) async fn tend_slot(self: Arc<Self>, slot: SlotId, mut connection: Box<C::Connection>, chore: Chore) {
        let outcome = self.tend(&mut connection, chore).await;
        self.update(|state, now| {
            if let Some(entry) = state.entries.get_mut(slot) {
                entry.connection = Some(connection);
                state.ledger.handle_term(slot, entry.grant.term(), now);
            }
            match outcome {
                Ok(()) => state.ledger.handle_tended(slot, now),
                Err(error) => {
                    warn!(pool = &*self.name, ?chore, error, "a backend failed");
                    state.ledger.handle_discard(slot, CloseReason::Broken, now);
                }
            }
        });
    }

    pub(super) async fn tend(&self, connection: &mut C::Connection, chore: Chore) -> Result<(), String> {
        let mut logins: Vec<_> = {
            let state = self.state.lock();
            let audited =
                state.entries.iter().filter(|(slot, _)| state.ledger.slots()[*slot].term.audit_every.is_some());
            audited.map(|(_, entry)| entry.login.clone()).collect()
        };
        logins.sort_unstable();
        logins.dedup();
        for dropped in self.connector.tend(connection, chore, &logins).await? {
            let state = self.state.lock();
            if let Some(entry) = state.entries.values().find(|entry| entry.login == dropped) {
                entry.grant.report_role_dropped();
            }
        }
        Ok(())
    }

    pub(super) async fn close(self: Arc<Self>, slot: SlotId, connection: Option<Box<C::Connection>>) {
        if let Some(mut connection) = connection {
            self.connector.close(&mut connection).await;
        }
        self.update(|state, now| {
            state.entries.remove(slot);
            state.ledger.handle_closed(slot, now);
        });
    }
}
