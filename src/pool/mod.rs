//! A bounded set of connections and the queue for them. Knows no wire protocol.

mod connector;
mod doorbell;
mod errands;
mod ledger;
mod loan;
mod metrics;
mod refusal;

use std::{sync::Arc, task::Waker, time::Instant};

pub use connector::{ConnectError, Connector};
pub use doorbell::{Doorbell, Ring};
use ledger::{Action, Ledger, SlotId, WaiterId};
pub use ledger::{Chore, CloseReason, Denial, Limits};
pub use loan::{Loan, Outcome, Standing, Ticket};
use parking_lot::Mutex;
pub use refusal::Refusal;
use slotmap::{SecondaryMap, SlotMap};
use tracing::debug;

use crate::credentials::{Broker, Grant};

/// Carries out what its [`Ledger`] decides. It works only while [`run`](Self::run) does.
///
/// It holds the broker, never a credential: each connection that it opens starts by asking.
pub struct Pool<C: Connector> {
    name: Arc<str>,
    connector: C,
    broker: Arc<Broker>,
    /// The size to fall back on where the config sets none, and so a secret's `pool_size` decides.
    default_size: Option<usize>,
    state: Mutex<State<C>>,
}

struct State<C: Connector> {
    ledger: Ledger,
    entries: SecondaryMap<SlotId, Entry<C>>,
    waiters: SlotMap<WaiterId, Waiter<C>>,
    /// Why the last connect failed, until one works.
    failure: Option<Arc<str>>,
    has_connected: bool,
    /// Wakes [`Pool::run`].
    maintainer: Waker,
    counts: metrics::Counts,
}

struct Entry<C: Connector> {
    /// Absent while a borrower or an errand has it.
    connection: Option<Box<C::Connection>>,
    grant: Grant,
    login: String,
    borrower: Option<Arc<Doorbell>>,
}

type Answer<C> = Result<(SlotId, Box<<C as Connector>::Connection>), Box<Refusal>>;

struct Waiter<C: Connector> {
    /// Moves to the slot's entry with the answer.
    doorbell: Option<Arc<Doorbell>>,
    answer: Option<Answer<C>>,
}

impl<C: Connector> Pool<C> {
    /// With `size_from_secret`, `limits.max_size` holds only while the secret gives no `pool_size`.
    pub fn new(name: &str, connector: C, broker: Arc<Broker>, limits: Limits, size_from_secret: bool) -> Arc<Self> {
        let default_size = size_from_secret.then_some(limits.max_size);
        let state = State {
            ledger: Ledger::new(limits, fastrand::Rng::new()),
            entries: SecondaryMap::new(),
            waiters: SlotMap::with_key(),
            failure: None,
            has_connected: false,
            maintainer: Waker::noop().clone(),
            counts: metrics::Counts::default(),
        };
        Arc::new(Self { name: name.into(), connector, broker, default_size, state: Mutex::new(state) })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn connector(&self) -> &C {
        &self.connector
    }

    pub fn broker(&self) -> &Arc<Broker> {
        &self.broker
    }

    /// Gives the outcome at once, or else a place in the queue. Never waits for the broker.
    pub fn borrow<'p>(self: &'p Arc<Self>, doorbell: &Arc<Doorbell>) -> Result<Outcome<'p, C>, Ticket<'p, C>> {
        let now = Instant::now();
        let mut state = self.state.lock();
        let waiter = state.enrol(doorbell);
        state.ledger.handle_borrow(waiter, now);
        self.carry_out(&mut state, Some(waiter), now);
        match state.take_answer(waiter) {
            Some(answer) => {
                Ok(answer.map(|(slot, connection)| Loan { pool: self, slot, connection: Some(connection) }))
            }
            None => Err(Ticket { pool: self, waiter: Some(waiter) }),
        }
    }

    /// Whether a borrower could expect a connection, in its turn.
    pub fn can_serve(&self) -> bool {
        let state = self.state.lock();
        state.ledger.open() > 0 || state.has_connected && state.failure.is_none()
    }

    /// Denies waiters and evicts borrowers. [`run`](Self::run) returns when the last connection has closed.
    pub fn stop(&self) {
        let mut state = self.state.lock();
        state.ledger.handle_stop();
        state.maintainer.wake_by_ref();
    }

    fn update<T>(self: &Arc<Self>, change: impl FnOnce(&mut State<C>, Instant) -> T) -> T {
        let mut state = self.state.lock();
        let now = Instant::now();
        let result = change(&mut state, now);
        self.carry_out(&mut state, None, now);
        result
    }

    /// `present` is a waiter that will look for its answer by itself, and needs no knock.
    fn carry_out(self: &Arc<Self>, state: &mut State<C>, present: Option<WaiterId>, now: Instant) {
        while let Some(action) = state.ledger.poll_action() {
            match action {
                Action::Connect(slot) => drop(tokio::spawn(self.clone().open(slot))),
                Action::Lend { slot, waiter, waited } => {
                    if state.hand_over(slot, waiter, present != Some(waiter)) {
                        state.counts.waits.observe(waited);
                    } else {
                        state.ledger.handle_discard(slot, CloseReason::Broken, now);
                        state.ledger.handle_borrow_again(waiter, waited, now);
                    }
                }
                Action::Deny { waiter, denial, waited } => {
                    state.counts.count_denial(denial, waited);
                    let (max_size, waiting) = (state.ledger.limits().max_size, state.ledger.waiting());
                    let (pool, cause) = (self.name.clone(), state.failure.clone());
                    if let Some(waiter) = state.waiters.get_mut(waiter) {
                        waiter.answer = Some(Err(Box::new(Refusal { denial, pool, max_size, waiting, waited, cause })));
                        waiter.doorbell.iter().for_each(|doorbell| doorbell.knock());
                    }
                }
                Action::Tend(slot, chore) => {
                    if let Some(connection) = state.take_connection(slot) {
                        tokio::spawn(self.clone().tend_slot(slot, connection, chore));
                    }
                }
                Action::Close(slot, reason) => {
                    debug!(pool = &*self.name, reason = reason.label(), "closing a backend");
                    state.counts.closed.count(reason.label());
                    if let Some(entry) = state.entries.get(slot).filter(|_| reason == CloseReason::Broken) {
                        entry.grant.report_broken();
                    }
                    tokio::spawn(self.clone().close(slot, state.take_connection(slot)));
                }
                Action::Recall(slot) | Action::Evict(slot, _) => state.ring_borrower(slot, Ring::LOAN),
                Action::AskForAudit(slot) => state.ring_borrower(slot, Ring::AUDIT),
            }
        }
        if state.ledger.wants_tick() {
            state.maintainer.wake_by_ref();
        }
    }
}

impl<C: Connector> State<C> {
    fn enrol(&mut self, doorbell: &Arc<Doorbell>) -> WaiterId {
        self.waiters.insert(Waiter { doorbell: Some(doorbell.clone()), answer: None })
    }

    fn take_answer(&mut self, waiter: WaiterId) -> Option<Answer<C>> {
        let answer = self.waiters.get_mut(waiter)?.answer.take()?;
        self.waiters.remove(waiter);
        Some(answer)
    }

    fn take_connection(&mut self, slot: SlotId) -> Option<Box<C::Connection>> {
        self.entries.get_mut(slot)?.connection.take()
    }

    /// Returns false, and keeps the connection, if it turns out to be broken.
    fn hand_over(&mut self, slot: SlotId, waiter: WaiterId, knock: bool) -> bool {
        let (Some(entry), Some(waiter)) = (self.entries.get_mut(slot), self.waiters.get_mut(waiter)) else {
            return false;
        };
        let Some(connection) = entry.connection.take_if(|connection| !C::is_broken(connection)) else { return false };
        waiter.answer = Some(Ok((slot, connection)));
        entry.borrower = waiter.doorbell.take();
        entry.borrower.iter().filter(|_| knock).for_each(|doorbell| doorbell.knock());
        true
    }

    /// `verdict` says whether it needs a reset, or else why it is to be closed.
    fn take_back(
        &mut self,
        slot: SlotId,
        connection: Box<C::Connection>,
        verdict: Result<bool, CloseReason>,
        now: Instant,
    ) {
        self.counts.holds.observe(now.saturating_duration_since(self.ledger.slots()[slot].used_at));
        match verdict {
            Ok(needs_reset) => self.ledger.handle_release(slot, needs_reset, now),
            Err(reason) => self.ledger.handle_discard(slot, reason, now),
        }
        if self.ledger.idle().last() == Some(&slot) {
            C::watch(&connection, &self.maintainer);
        }
        if let Some(entry) = self.entries.get_mut(slot) {
            (entry.connection, entry.borrower) = (Some(connection), None);
        }
    }

    fn ring_borrower(&self, slot: SlotId, ring: Ring) {
        if let Some(doorbell) = self.entries.get(slot).and_then(|entry| entry.borrower.as_ref()) {
            doorbell.ring(ring);
        }
    }
}
