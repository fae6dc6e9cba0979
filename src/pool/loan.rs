//! A borrower's side of the pool: the place in the queue, and then the connection.

use std::{
    ops::{Deref, DerefMut},
    sync::Arc,
    task::Poll,
    time::{Duration, Instant},
};

use tracing::warn;

use super::{
    BorrowError, Borrower, CloseReason, Connector, Maintenance, Pool, PoolHandle, PooledConnection,
    audit::BackendRecord,
    ledger::{SlotId, WaiterId},
    state::Returned,
    tasks,
    waiters::Answer,
};
use crate::{credentials::Conninfo, hosts::ConnectError};

/// A place in the queue. The borrower's task is woken when there is an answer. Dropping it leaves the queue.
pub struct QueueTicket<'p, C: Connector> {
    pool: &'p Arc<Pool<C>>,
    waiter: Option<WaiterId>,
}

/// A borrowed connection. If it is dropped without [`release`](Self::release), the connection is closed.
pub struct Loan<'p, C: Connector> {
    pool: &'p Arc<Pool<C>>,
    slot: SlotId,
    connection: Option<Box<C::Connection>>,
}

/// What [`Pool::borrow`] returns.
pub enum Borrow<'p, C: Connector> {
    Ready(BorrowResult<'p, C>),
    Queued(QueueTicket<'p, C>),
}

pub type BorrowResult<'p, C> = Result<Loan<'p, C>, Box<BorrowError>>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LoanStatus {
    Good,
    /// Give the connection back between transactions.
    Recalled(CloseReason),
    /// Give the connection back now, even within a transaction.
    Evicted(CloseReason),
}

impl<'p, C: Connector> QueueTicket<'p, C> {
    pub(super) fn new(pool: &'p Arc<Pool<C>>, waiter: WaiterId) -> Self {
        Self { pool, waiter: Some(waiter) }
    }

    pub fn poll(&mut self) -> Poll<BorrowResult<'p, C>> {
        let Some(waiter) = self.waiter else { return Poll::Pending };
        let Some(answer) = self.pool.state.lock().waiters.take_answer(waiter) else { return Poll::Pending };
        self.waiter = None;
        Poll::Ready(Loan::from_answer(self.pool, answer))
    }

    /// Waits for the answer, for a borrower that has nothing else to poll.
    pub(super) async fn wait(mut self, borrower: &Borrower) -> BorrowResult<'p, C> {
        std::future::poll_fn(|cx| {
            borrower.signals.register(cx.waker());
            self.poll()
        })
        .await
    }
}

impl<C: Connector> Drop for QueueTicket<'_, C> {
    fn drop(&mut self) {
        let Some(waiter) = self.waiter else { return };
        self.pool.update(|state, now| match state.waiters.take_answer(waiter) {
            // A connection was lent just before the client left, so it goes on to the next in line.
            Some(Ok((slot, connection))) => state.take_back(slot, connection, Returned::Clean, now),
            Some(Err(_)) => {}
            None => {
                state.ledger.handle_gave_up(waiter);
                state.waiters.remove(waiter);
            }
        });
    }
}

impl<'p, C: Connector> Loan<'p, C> {
    pub(super) fn from_answer(pool: &'p Arc<Pool<C>>, answer: Answer<C::Connection>) -> BorrowResult<'p, C> {
        answer.map(|(slot, connection)| Self { pool, slot, connection: Some(connection) })
    }

    /// Gives back a connection on which nothing is going on.
    pub fn release(mut self) {
        self.end(Returned::Clean);
    }

    /// Like [`release`](Self::release), for a caller that has just read the clock.
    #[inline]
    pub fn release_at(mut self, now: Instant) {
        let Some(connection) = self.connection.take() else { return };
        let mut state = self.pool.state.lock();
        state.take_back(self.slot, connection, Returned::Clean, now);
        self.pool.carry_out(&mut state, None, now);
    }

    /// Like [`release`](Self::release), for a loan that must not count as a client's in the metrics.
    pub fn release_unmeasured(mut self) {
        if let Some(connection) = self.connection.take() {
            self.pool.update(|state, now| state.take_back_unmeasured(self.slot, connection, Returned::Clean, now));
        }
    }

    /// Returns the pool that has lent the connection.
    pub fn pool(&self) -> &'p Arc<Pool<C>> {
        self.pool
    }

    pub fn release_for_reset(mut self) {
        self.end(Returned::NeedsReset);
    }

    pub fn discard(mut self, reason: CloseReason) {
        self.end(Returned::Unusable(reason));
    }

    /// Closes a connection that the pool has recalled, or that has failed.
    pub fn retire(self) {
        let reason = self.due_for_retirement().unwrap_or(CloseReason::Broken);
        self.discard(reason);
    }

    fn due_for_retirement(&self) -> Option<CloseReason> {
        self.pool.state.lock().ledger.slots()[self.slot].due_for_retirement(Instant::now())
    }

    /// Retires the connection, and goes on with `next`. That is pinned or shared if this one was.
    pub fn replace_with(&mut self, next: Self) {
        self.pool.state.lock().ledger.handle_succession(self.slot, next.slot);
        std::mem::replace(self, next).retire();
    }

    /// Closes the connection and queues for another, ahead of everyone else.
    pub fn exchange(mut self, borrower: &Arc<Borrower>) -> QueueTicket<'p, C> {
        let waiter = self.pool.update(|state, now| {
            if let Some(connection) = self.connection.take() {
                let reason = state.ledger.slots()[self.slot].must_close(now).unwrap_or(CloseReason::Broken);
                state.take_back(self.slot, connection, Returned::Unusable(reason), now);
            }
            let waiter = state.waiters.add(borrower);
            state.ledger.handle_borrow_again(waiter, Duration::ZERO, now);
            waiter
        });
        QueueTicket::new(self.pool, waiter)
    }

    fn end(&mut self, returned: Returned) {
        if let Some(connection) = self.connection.take() {
            self.pool.update(|state, now| state.take_back(self.slot, connection, returned, now));
        }
    }

    pub fn status(&self) -> LoanStatus {
        let state = self.pool.state.lock();
        let slot = &state.ledger.slots()[self.slot];
        match slot.must_close(Instant::now()) {
            Some(reason) if slot.is_evicted => LoanStatus::Evicted(reason),
            Some(reason) => LoanStatus::Recalled(reason),
            None => LoanStatus::Good,
        }
    }

    /// Whether the connection would be closed if it were given back. Unlike a recall, this counts `max_lifetime` too.
    pub fn is_due(&self) -> bool {
        self.due_for_retirement().is_some()
    }

    /// Whether the pool has a use for the connection, or would close it.
    pub fn is_wanted(&self) -> bool {
        let ledger = &self.pool.state.lock().ledger;
        ledger.waiting() > 0
            || ledger.is_paused()
            || ledger.slots()[self.slot].due_for_retirement(Instant::now()).is_some()
    }

    /// Returns when the connection's lease will end, if that has been replaced.
    pub fn drains_until(&self) -> Option<Instant> {
        self.pool.state.lock().ledger.slots()[self.slot].validity.drains_until
    }

    /// Returns the reason if the connection's credentials have ended or are about to. Vault may then be the first to
    /// end the session.
    pub fn lease_end(&self) -> Option<CloseReason> {
        let validity = self.pool.state.lock().ledger.slots()[self.slot].validity;
        let is_ending = validity.ends_at.is_some_and(|at| at <= Instant::now() + Duration::from_secs(1));
        is_ending.then_some(CloseReason::Credentials(validity.ending))
    }

    /// Tells the operator that the borrower will be ended with the connection's lease, if that is draining and the
    /// borrower goes on `holding` something. Returns the whole seconds that are left.
    pub fn warn_of_lease_end(&self, holding: &'static str) -> Option<Duration> {
        let seconds_left = self.drains_until()?.saturating_duration_since(Instant::now()).as_secs();
        let client = self.pool.state.lock().backends.get_mut(self.slot).and_then(|entry| {
            entry.lease_warning = Some(holding);
            entry.borrower().cloned()
        })?;
        let pool = self.pool.name();
        warn!(pool, %client, holding, seconds_left, "a client cannot leave a lease that is draining");
        Some(Duration::from_secs(seconds_left))
    }

    /// Marks the connection as the one that the pool's listeners share. Returns false if the pool would then have none
    /// left for queries.
    pub fn share(&self) -> bool {
        self.pool.update(|state, _| state.ledger.handle_share(self.slot))
    }

    /// Marks the connection as kept for the client's state. Fails with the limit if too many connections are pinned
    /// already.
    pub fn pin(&self, reason: &'static str) -> Result<(), usize> {
        let ledger = &mut self.pool.state.lock().ledger;
        if ledger.handle_pin(self.slot, reason) { Ok(()) } else { Err(ledger.max_pinned()) }
    }

    pub fn unpin(&self) {
        self.pool.state.lock().ledger.handle_unpin(self.slot);
    }

    /// Runs the pool's role check on this connection, unless another borrower already has.
    pub async fn check_roles(&mut self) -> Result<(), String> {
        let pool = self.pool;
        if !pool.state.lock().ledger.claim_role_check(Instant::now()) {
            return Ok(());
        }
        let slot = self.slot;
        tasks::maintain(pool, slot, self, Maintenance::Check).await
    }

    /// Replaces the connection, within its slot, by one that `open` makes from fresh credentials.
    pub async fn reopen<F>(&mut self, open: impl FnOnce(Conninfo) -> F) -> Result<(), String>
    where
        F: Future<Output = Result<C::Connection, ConnectError>>,
    {
        let pool = self.pool;
        self.close().await;
        let credential = pool.credentials().issue().await.map_err(|error| error.to_string())?;
        **self = open(credential.conninfo().clone()).await.map_err(|error| error.text)?;
        credential.report_accepted();
        pool.update(|state, now| {
            let Some(entry) = state.backends.get_mut(self.slot) else { return };
            entry.record.close("reopened");
            entry.borrower().inspect(|borrower| borrower.note_return(&entry.record, false, now));
            entry.record = BackendRecord::open(pool, self, &credential, "clients");
            (entry.credential, entry.info) = (credential, entry.record.info.clone());
            state.ledger.handle_variant(self.slot, entry.info.variant);
            pool.audit_loan(state, self.slot, now);
        });
        Ok(())
    }
}

#[expect(clippy::expect_used, reason = "only the methods that consume the loan take the connection")]
impl<C: Connector> Deref for Loan<'_, C> {
    type Target = C::Connection;

    fn deref(&self) -> &Self::Target {
        self.connection.as_ref().expect("a loan has its connection")
    }
}

#[expect(clippy::expect_used, reason = "only the methods that consume the loan take the connection")]
impl<C: Connector> DerefMut for Loan<'_, C> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        self.connection.as_mut().expect("a loan has its connection")
    }
}

impl<C: Connector> Drop for Loan<'_, C> {
    #[inline]
    fn drop(&mut self) {
        if self.connection.is_some() {
            self.end(Returned::Unusable(CloseReason::Abandoned));
        }
    }
}
