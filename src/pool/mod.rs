//! A bounded set of connections, and the queue for them. Nothing here knows a wire protocol.
//!
//! The [`Ledger`](ledger::Ledger) makes every decision: whom to lend to, and when to open, check or close a
//! connection. It does no I/O. A [`Pool`] keeps the ledger under one lock, tells it what happens, and carries out the
//! actions that it answers with, through a protocol's [`Connector`].
//!
//! A client, known here as a [`Borrower`], calls [`Pool::borrow`]. It gets a [`Loan`] at once, or else a
//! [`QueueTicket`] and a wake-up later. [`Loan::release`] gives the connection back, and the ledger lends it to the
//! next in line. A borrower belongs to no pool, so it may hold loans from several.
//!
//! Everything slow runs in a task of its own: the [`housekeeper`], and what is in `tasks`, `role_check`, `wait_check`,
//! `failover`, `caps` and `budget_keeper`. Operators and reloads steer a pool of any protocol through [`PoolHandle`].

mod audit;
mod backends;
mod borrower;
pub mod budget_keeper;
mod caps;
mod connector;
mod diagnosis;
mod ending;
mod error;
mod failover;
mod handle;
mod history;
pub mod housekeeper;
mod identity;
mod ledger;
mod loan;
mod metrics;
mod monitor;
mod open_error;
mod role_check;
mod signals;
mod snapshot;
mod state;
mod successor;
mod survey;
mod tasks;
#[cfg(test)]
pub mod tests;
mod timeouts;
mod trial;
mod wait_check;
mod waiters;
mod watching;

use std::{
    sync::{Arc, OnceLock, Weak},
    time::{Duration, Instant},
};

pub use borrower::{Activity, Borrower, ClientProgress, ClientState, Usage};
pub use caps::{Cap, CapKeeper};
pub use connector::{
    BUSY_CLOSE, CHECK_TIMEOUT, ConnectionInfo, Connector, LockWaits, PooledConnection, QUIET_CLOSE, WarmUp,
};
pub use diagnosis::{CHECK, Condition, Diagnosis, Finding, Product, SAMPLE_INTERVAL};
pub use ending::Ending;
pub use error::BorrowError;
pub use handle::PoolHandle;
pub use history::{HistoryPoint, Totals};
pub use identity::{ClientIdentity, Evidence};
use ledger::{Action, SlotId, WaiterId};
pub use ledger::{BorrowErrorKind, CloseReason, Limits, Maintenance, Phase, Variant};
pub use loan::{Borrow, BorrowResult, Loan, LoanStatus, QueueTicket};
use monitor::Monitor;
use parking_lot::Mutex;
pub use signals::{Signal, Signals};
pub use snapshot::{ConnectionSnapshot, Snapshot};
pub use state::PoolSettings;
use state::PoolState;
pub use successor::Successor;
pub use timeouts::{ClientTimeouts, Overdue};
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;
use tracing::{debug, warn};
pub use trial::try_login;

use crate::{credentials::Subscription, supervisor::Supervisor, telemetry::Audit};

/// A pool of connections to one database. It works only while [`housekeeper::run`] does.
///
/// It caches no credentials, and asks the broker for each connection that it opens.
pub struct Pool<C: Connector> {
    name: Arc<str>,
    pub connector: C,
    state: Mutex<PoolState<C::Connection>>,
    /// No query takes this lock. Take it before `state` where both are needed.
    monitor: Mutex<Monitor>,
    /// Cancelled when the pool has stopped, and its last connection has closed.
    finished: CancellationToken,
    /// Notified when a connection may have read the server's defaults.
    refreshed: Notify,
    credentials_changed: Arc<Notify>,
    supervisor: Supervisor,
    audit: Audit,
    warm_up: OnceLock<Weak<dyn WarmUp<C::Connection>>>,
}

impl<C: Connector> Pool<C> {
    pub fn new(
        name: &str,
        connector: C,
        credentials: Arc<Subscription>,
        settings: PoolSettings,
        supervisor: Supervisor,
        audit: Audit,
    ) -> Arc<Self> {
        let credentials_changed = Arc::default();
        credentials.broker.notify_on_change(&credentials_changed);
        let name = Arc::<str>::from(name);
        Arc::new(Self {
            name: name.clone(),
            connector,
            state: Mutex::new(PoolState::new(credentials, settings)),
            monitor: Mutex::new(Monitor::new(name, C::PRODUCT, Instant::now())),
            finished: CancellationToken::new(),
            refreshed: Notify::new(),
            credentials_changed,
            supervisor,
            audit,
            warm_up: OnceLock::new(),
        })
    }

    pub fn set_warm_up(&self, warm_up: Weak<dyn WarmUp<C::Connection>>) {
        self.warm_up.set(warm_up).ok();
    }

    /// Returns the result at once if there is one, or else a place in the queue. It never waits for the broker.
    ///
    /// A pool that is full may lend another `variant` than the one that is preferred.
    #[inline]
    pub fn borrow<'p>(
        self: &'p Arc<Self>,
        borrower: &Arc<Borrower>,
        variant: Option<Variant>,
        now: Instant,
    ) -> Borrow<'p, C> {
        let mut state = self.state.lock();
        let Some(slot) = state.ledger.lend_if_ready(variant, now) else {
            return self.enqueue(&mut state, borrower, variant, now);
        };
        let entry = state.backends.get_mut(slot).filter(|entry| entry.connection().is_some_and(|it| !it.is_broken()));
        let Some(connection) = entry.and_then(|entry| entry.take(Some(borrower.clone()))) else {
            state.ledger.handle_discard(slot, CloseReason::Broken, now);
            return self.enqueue(&mut state, borrower, variant, now);
        };
        state.counts.waits.observe(Duration::ZERO);
        self.audit_loan(&state, slot, now);
        state.wake_housekeeper_if_wanted();
        Borrow::Ready(Loan::from_answer(self, Ok((slot, connection))))
    }

    #[inline(never)]
    fn enqueue<'p>(
        self: &'p Arc<Self>,
        state: &mut PoolState<C::Connection>,
        borrower: &Arc<Borrower>,
        variant: Option<Variant>,
        now: Instant,
    ) -> Borrow<'p, C> {
        let waiter = state.waiters.add(borrower);
        state.ledger.handle_borrow(waiter, variant, now);
        self.carry_out(state, Some(waiter), now);
        match state.waiters.take_answer(waiter) {
            Some(answer) => Borrow::Ready(Loan::from_answer(self, answer)),
            None => Borrow::Queued(QueueTicket::new(self, waiter)),
        }
    }

    /// Borrows, and waits in the queue if it must.
    pub async fn acquire<'p>(self: &'p Arc<Self>, borrower: &Arc<Borrower>) -> BorrowResult<'p, C> {
        match self.borrow(borrower, None, Instant::now()) {
            Borrow::Ready(result) => result,
            Borrow::Queued(ticket) => ticket.wait(borrower).await,
        }
    }

    /// Returns when the connector knows the server's defaults well enough for a login, or will not know them soon.
    pub async fn await_defaults(self: &Arc<Self>) {
        loop {
            let refreshed = self.refreshed.notified();
            let Some(until) = self.update(|state, now| state.ledger.handle_login(now)) else { return };
            if tokio::time::timeout_at(until.into(), refreshed).await.is_err() {
                return;
            }
        }
    }

    /// Has a pool that was made on demand, and has no connection, open one. A login then fails as a direct one would.
    pub async fn prove_login(self: &Arc<Self>, borrower: &Arc<Borrower>) -> Result<(), Box<BorrowError>> {
        let is_unproved = {
            let state = self.state.lock();
            state.is_on_demand
                && state.ledger.open_count() == 0
                && !(state.ledger.is_paused() && state.connects.opened > 0)
        };
        if is_unproved { self.acquire(borrower).await.map(Loan::release) } else { Ok(()) }
    }

    /// Runs a task of the pool's protocol, under the pool's supervisor.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.supervisor.spawn(task);
    }

    /// Whether the pool has a connection to its server, and no reason to think that a request would fail.
    pub fn is_healthy(&self) -> bool {
        let ledger = &self.state.lock().ledger;
        ledger.is_in_service() && ledger.open_count() > 0 && !ledger.is_failing()
    }

    pub fn has_waiters(&self) -> bool {
        self.state.lock().ledger.waiting() > 0
    }

    /// Whether clients wait while a budget allows no more than one connection.
    pub fn is_starved(&self) -> bool {
        let ledger = &self.state.lock().ledger;
        ledger.size() <= 1 && ledger.waiting() > 0
    }

    /// Counts and logs that leasepool has ended one of the pool's clients.
    pub fn note_ended(&self, client: &Borrower, ending: Ending, error: &str) {
        let (pool, peer, reason) = (&*self.name, client.identity.peer, ending.label());
        client.note_ending(ending);
        let mut state = self.state.lock();
        state.counts.clients_ended.count(reason);
        if ending.is_failure() {
            state.note_client_failure(error);
        }
        drop(state);
        if ending.is_intended() {
            debug!(pool, %peer, %client, reason, error, "ended a client");
        } else {
            warn!(pool, %peer, %client, reason, error, "ended a client");
        }
    }

    /// Returns the error's text for a client that [`Loan::pin`] has refused.
    pub fn explain_max_pinned(&self, reason: &str, limit: usize) -> String {
        format!(
            "too many pinned connections: this session needs a backend of its own ({reason}), and pool \"{}\" already has \
             max_pinned = {limit}. Its last transaction had ended before this error",
            self.name
        )
    }

    /// Tells the diagnosis that the server has failed a request through no fault of the client's SQL.
    #[cold]
    pub fn note_failed_request(&self, error: &str) {
        self.state.lock().note_client_failure(error);
    }

    pub fn count_timeout(&self, overdue: Overdue) {
        let mut state = self.state.lock();
        overdue.timeout_label().inspect(|label| state.counts.client_timeouts.count(label));
        if overdue == Overdue::Query {
            state.note_client_failure("a query was cancelled at query_timeout");
        }
    }

    /// Changes the state, and carries out what the ledger decides. Call it on a relay thread, since it spawns tasks.
    fn update<T>(self: &Arc<Self>, change: impl FnOnce(&mut PoolState<C::Connection>, Instant) -> T) -> T {
        let mut state = self.state.lock();
        let now = Instant::now();
        let result = change(&mut state, now);
        self.carry_out(&mut state, None, now);
        result
    }

    /// Changes the state, and leaves the ledger's decisions to the housekeeper. Any thread may call it.
    fn update_later<T>(&self, change: impl FnOnce(&mut PoolState<C::Connection>) -> T) -> T {
        let mut state = self.state.lock();
        let result = change(&mut state);
        state.housekeeper.wake_by_ref();
        result
    }

    #[inline]
    fn audit_loan(&self, state: &PoolState<C::Connection>, slot: SlotId, now: Instant) {
        if self.audit.is_on() {
            audit::note_loan(&state.backends, slot, now);
        }
    }

    /// `caller` is a waiter that is about to look for its answer, and so needs no wake-up.
    #[inline]
    fn carry_out(self: &Arc<Self>, state: &mut PoolState<C::Connection>, caller: Option<WaiterId>, now: Instant) {
        while let Some(action) = state.ledger.poll_action() {
            self.act(action, state, caller, now);
        }
        state.wake_housekeeper_if_wanted();
    }

    #[inline(never)]
    fn act(
        self: &Arc<Self>,
        action: Action,
        state: &mut PoolState<C::Connection>,
        caller: Option<WaiterId>,
        now: Instant,
    ) {
        match action {
            Action::Connect(slot) => drop(self.supervisor.spawn(tasks::open(self.clone(), slot))),
            Action::Lend { slot, waiter, waited } => {
                if let Some(entry) = state.backends.get_mut(slot)
                    && state.waiters.lend(waiter, slot, entry)
                {
                    entry.borrower().filter(|_| caller != Some(waiter)).inspect(|queued| queued.signals.wake());
                    if !entry.borrower().is_some_and(|borrower| borrower.is_leasepool()) {
                        state.counts.waits.observe(waited);
                    }
                    self.audit_loan(state, slot, now);
                } else {
                    state.ledger.handle_discard(slot, CloseReason::Broken, now);
                    state.ledger.handle_borrow_again(waiter, waited, now);
                }
            }
            Action::Deny { waiter, kind, waited } => {
                state.counts.count_borrow_error(kind, waited);
                let error = BorrowError::new(&self.name, state, kind, waited);
                state.waiters.deny(waiter, error);
            }
            Action::Maintain(slot, task) => {
                if let Some(connection) = state.backends.get_mut(slot).and_then(|entry| entry.take(None)) {
                    self.supervisor.spawn(tasks::maintain_idle(self.clone(), slot, connection, task));
                }
            }
            Action::Close(slot, reason) => {
                debug!(pool = &*self.name, reason = reason.label(), "closing a backend");
                state.counts.closed.count(reason.label());
                if let Some(entry) = state.backends.get(slot).filter(|_| reason == CloseReason::Broken) {
                    entry.credential.report_broken();
                }
                let connection = state.backends.get_mut(slot).and_then(|entry| entry.take(None));
                self.supervisor.spawn(tasks::close(self.clone(), slot, connection, reason));
            }
            Action::Recall(slot) | Action::Evict(slot, _) => {
                state.backends.get(slot).inspect(|entry| entry.signal_borrower(Signal::LOAN));
            }
            Action::AskForRoleCheck(slot) => {
                state.backends.get(slot).inspect(|entry| entry.signal_borrower(Signal::ROLE_CHECK));
            }
            Action::RoleCheckOutsidePool => drop(self.supervisor.spawn(role_check::outside_pool(self.clone()))),
        }
    }
}
