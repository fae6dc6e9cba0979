//! What a task needs of a pool in order to watch its server, with the pool's own connections.

use std::{
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use super::{BorrowError, Borrower, CloseReason, Connector, Phase, Pool, Successor};

impl<C: Connector> Pool<C> {
    /// Borrows ahead of the queue. If no connection comes free within `patience`, the pool may open one more.
    pub async fn acquire_for_check<'p>(
        self: &'p Arc<Self>,
        borrower: &Arc<Borrower>,
        patience: Duration,
    ) -> Result<Successor<'p, C>, Box<BorrowError>> {
        let patience = {
            let ledger = &mut self.state.lock().ledger;
            ledger.handle_check_wanted(Instant::now());
            patience.min(ledger.limits().acquire_timeout / 2)
        };
        self.acquire_ahead(borrower, patience).await
    }

    /// Takes a connection back from a check. One that is beyond `max_size` closes, so that no client gets it.
    pub fn end_check((loan, overlap): Successor<'_, C>) {
        let had_overlap = overlap.is_some();
        drop(overlap);
        if had_overlap && !loan.pool().state.lock().ledger.is_within_capacity() {
            loan.discard(CloseReason::Resized);
        } else {
            loan.release_unmeasured();
        }
    }

    /// Does what the protocol would otherwise do before a client's request.
    pub async fn warm_up(&self, connection: &mut C::Connection) -> Result<(), String> {
        match self.warm_up.get().and_then(Weak::upgrade) {
            Some(protocol) => protocol.warm_up(connection).await,
            None => Ok(()),
        }
    }

    pub fn turn_away_waiters(self: &Arc<Self>) {
        self.update(|state, now| state.ledger.turn_away_waiters(now));
    }

    /// Returns how many borrowers hold or await a connection, or `None` while the pool lends none.
    pub fn load(&self) -> Option<usize> {
        let ledger = &self.state.lock().ledger;
        ledger.is_in_service().then(|| ledger.count(Phase::Lent) + ledger.waiting())
    }

    /// Whether the last attempt to connect failed because the server refused the credentials.
    pub fn is_login_refused(&self) -> bool {
        self.state.lock().connects.is_login_refused
    }

    /// Whether the pool may close all its connections while it has no clients.
    pub fn may_empty(&self) -> bool {
        self.state.lock().ledger.limits().min_size == 0
    }

    /// Whether the pool has no connection, and is to open none until a client comes.
    pub fn is_vacant(&self) -> bool {
        self.state.lock().ledger.is_dormant(Instant::now())
    }

    /// Returns when the pool has stopped, and its last connection has closed.
    pub async fn finished(&self) {
        self.finished.cancelled().await;
    }
}
