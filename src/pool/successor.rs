//! Lends a second connection to a borrower whose state must pass from one connection to the next without a gap.

use std::{pin::pin, sync::Arc, time::Duration};

use tokio::time::timeout;

use super::{BorrowError, Borrower, Connector, Loan, Pool, QueueTicket};

/// How long the borrower waits for one of the pool's own connections, before the pool may open one more.
const PATIENCE: Duration = Duration::from_millis(250);

/// While any of these exists, the pool may have one connection more than `max_size`, though never more than its budget.
pub struct Overlap<'p, C: Connector>(&'p Arc<Pool<C>>);

impl<C: Connector> Drop for Overlap<'_, C> {
    fn drop(&mut self) {
        self.0.update(|state, _| state.ledger.handle_overlap_end());
    }
}

/// A second connection. Keep the overlap until the first one has been given up.
pub type Successor<'p, C> = (Loan<'p, C>, Option<Overlap<'p, C>>);

impl<C: Connector> Pool<C> {
    /// Borrows ahead of the queue, because the borrowers that hold the connections may be waiting for this one.
    pub async fn acquire_successor<'p>(
        self: &'p Arc<Self>,
        borrower: &Arc<Borrower>,
    ) -> Result<Successor<'p, C>, Box<BorrowError>> {
        let is_extra = borrower.is_leasepool() && self.state.lock().ledger.shares_outside_max_size();
        self.acquire_ahead(borrower, if is_extra { Duration::ZERO } else { PATIENCE }).await
    }

    pub(super) async fn acquire_ahead<'p>(
        self: &'p Arc<Self>,
        borrower: &Arc<Borrower>,
        patience: Duration,
    ) -> Result<Successor<'p, C>, Box<BorrowError>> {
        let waiter = self.update(|state, now| {
            let waiter = state.waiters.add(borrower);
            state.ledger.handle_borrow_again(waiter, Duration::ZERO, now);
            waiter
        });
        let mut answer = pin!(QueueTicket::new(self, waiter).wait(borrower));
        if !patience.is_zero()
            && let Ok(answer) = timeout(patience, &mut answer).await
        {
            return Ok((answer?, None));
        }
        self.update(|state, _| state.ledger.handle_overlap());
        let overlap = Overlap(self);
        Ok((answer.await?, Some(overlap)))
    }
}
