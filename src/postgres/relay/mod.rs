//! Relays for one client that is logged in, and borrows a backend whenever the client needs one.
//!
//! This file is the path of every query. Each turn of [`Relay::poll`] pumps replies to the client, releases the backend
//! if the [`Tracker`] says that it is idle, and pumps requests to the backend. A turn neither allocates nor awaits.
//!
//! Anything rarer ends the turn with an [`Event`], which `events` handles in a boxed future. So an idle client's task
//! stays small. The events of a listener are in `listening`, those of a backend that must close in `retiring`, and the
//! polls for stored code in `routines`. `release` decides what becomes of an idle backend, and `routing` which server
//! a transaction goes to.

mod disconnect;
mod events;
mod listening;
mod release;
mod retiring;
mod routines;
mod routing;
#[cfg(test)]
mod tests;

use std::{
    future::poll_fn,
    sync::Arc,
    task::{Context, Poll},
    time::{Duration, Instant},
};

pub use disconnect::Disconnect;
use listening::Listener;
use retiring::Retirement;
pub use retiring::eviction;
use routines::RoutinesSeen;
use routing::Routing;

use super::{
    PgConnector, PgPool,
    tracker::{ClientSession, SessionRules, Shortcuts, Tracker},
    wire::{PgError, sqlstate},
};
use crate::{
    frontend::{
        LeakWatch, StallTimer,
        pump::{self, ClientLink, MAX_TURNS, RequestSink, Stop},
    },
    net::{Link, Pipe, Scratch, with_scratch},
    pool::{
        Borrow, BorrowResult, Borrower, ClientProgress, ClientState, CloseReason, Ending, Loan, LoanStatus,
        QueueTicket, Signal,
    },
};

pub struct Relay<'r> {
    pool: &'r PgPool,
    /// The pool's rules when this client logged in. A reload does not change them.
    rules: SessionRules,
    borrower: &'r Arc<Borrower>,
    client: ClientLink,
    session: ClientSession,
    backend: BackendState<'r>,
    /// The signals that could not be acted on yet.
    signals: Signal,
    routines: RoutinesSeen,
    listener: Option<Box<Listener>>,
    retirement: Option<Box<Retirement>>,
    routing: Option<Box<Routing>>,
    leak: LeakWatch,
    stall: StallTimer,
}

/// What a login hands to the relay.
pub struct RelayStart {
    pub link: Link,
    pub session: ClientSession,
    pub stall_timeout: Duration,
}

enum BackendState<'r> {
    None,
    Queued(QueueTicket<'r, PgConnector>),
    Held(Loan<'r, PgConnector>),
}

/// Work that needs a round trip of its own, or ends the client.
#[derive(Debug)]
pub enum Event {
    /// Ask the backend what state the client has left on it.
    Probe,
    /// Ask the backend whether any stored code has changed.
    Poll,
    /// Prepare the backend for this client before its request is sent.
    SetUp,
    Cancel,
    RoleCheck,
    Overdue,
    /// The client must leave its backend: at once if there is a reason, or else as soon as its session can move.
    Move(Option<CloseReason>),
    /// Hand the client's LISTEN to the pool's shared connection.
    Park,
    /// Try to take the client's locks and channels to another backend.
    Relocate,
    RetirementTick,
    /// Give a replica a moment to catch up with the client.
    CatchUp,
    /// Send the primary the request that a replica has refused.
    SecondTry,
    Disconnect(Box<Disconnect>),
}

impl<'r> Relay<'r> {
    pub fn new(pool: &'r PgPool, borrower: &'r Arc<Borrower>, start: RelayStart) -> Self {
        Self {
            pool,
            rules: pool.rules(),
            borrower,
            client: ClientLink::new(start.link),
            session: start.session,
            backend: BackendState::None,
            signals: Signal::empty(),
            routines: RoutinesSeen::default(),
            listener: None,
            retirement: None,
            routing: None,
            leak: LeakWatch::default(),
            stall: StallTimer::new(start.stall_timeout),
        }
    }

    pub async fn run(&mut self) -> Disconnect {
        loop {
            let Some(event) = poll_fn(|cx| self.poll(cx)).await else {
                tokio::task::yield_now().await;
                continue;
            };
            if let Err(disconnect) = Box::pin(self.handle(event)).await {
                Box::pin(self.disconnect(&disconnect)).await;
                return disconnect;
            }
            self.client.may_resume = true;
        }
    }

    /// Returns `None` when other clients should have a turn first.
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Option<Event>> {
        self.borrower.signals.register(cx.waker());
        // A poll is short, so one reading of the clock serves all of it.
        let now = Instant::now();
        with_scratch(|scratch| {
            for _ in 0..MAX_TURNS {
                match self.turn(cx, scratch, now) {
                    Ok(true) => {}
                    Ok(false) => {
                        self.note_activity(now);
                        if self.is_retirement_due(cx) {
                            return Poll::Ready(Some(Event::RetirementTick));
                        }
                        let stalled = self.stall.poll(cx, &self.client.link, self.stalled_at());
                        let error = stalled.map(|text| PgError::new(sqlstate::CONNECTION_FAILURE, text));
                        return error.map(|error| Some(Disconnect::Fatal(Ending::Stalled, error).into()));
                    }
                    Err(event) => return Poll::Ready(Some(event)),
                }
            }
            Poll::Ready(self.is_retirement_due(cx).then_some(Event::RetirementTick))
        })
    }

    #[inline]
    fn is_retirement_due(&mut self, cx: &mut Context<'_>) -> bool {
        self.retirement.as_mut().is_some_and(|retirement| retirement.is_due(cx))
    }

    /// Returns whether another turn may move more.
    fn turn(&mut self, cx: &mut Context<'_>, scratch: &mut Scratch, now: Instant) -> Result<bool, Event> {
        self.signals |= self.borrower.signals.take(Signal::all());
        if !self.signals.is_empty() {
            self.handle_signals()?;
        }
        self.follow_suspects();
        let has_replies = self.pump_replies(cx, scratch)?;
        if has_replies {
            self.note_activity(now);
        }
        let has_notifications = self.signals.contains(Signal::NOTIFICATION) && self.deliver_notifications()?;
        self.release_if_idle(now)?;
        if let BackendState::Queued(ticket) = &mut self.backend
            && let Poll::Ready(outcome) = ticket.poll()
        {
            self.take_answer(outcome);
        }
        let has_requests = pump::requests(self, cx, scratch, now)?;
        // Once the backend has gone back and the replies are out, another turn would find nothing.
        let is_done =
            matches!(self.backend, BackendState::None) && self.signals.is_empty() && !self.client.link.is_congested();
        Ok(has_replies && !is_done || has_notifications || has_requests)
    }

    fn handle_signals(&mut self) -> Result<(), Event> {
        if self.signals.contains(Signal::KILL) {
            return Err(Disconnect::for_signals(self.signals).into());
        }
        if self.signals.contains(Signal::OVERDUE) {
            self.signals -= Signal::OVERDUE;
            return Err(Event::Overdue);
        }
        if self.signals.contains(Signal::LOAN) {
            self.signals -= Signal::LOAN;
            if let BackendState::Held(loan) = &mut self.backend {
                match loan.status() {
                    LoanStatus::Good => {}
                    LoanStatus::Recalled(_) => {
                        loan.server.handle_recall();
                        self.retirement.get_or_insert_with(Retirement::new);
                    }
                    LoanStatus::Evicted(reason) => return Err(Event::Move(Some(reason))),
                }
            } else if let BackendState::Queued(_) = self.backend {
                // The signal may be about a connection that has been handed over and not yet picked up.
                self.signals |= Signal::LOAN;
            }
        }
        if self.signals.contains(Signal::CANCEL) {
            match &self.backend {
                BackendState::Held(loan) if loan.server.is_replaying() => return Ok(()),
                BackendState::Held(loan) if loan.server.owes_replies() => return Err(Event::Cancel),
                _ if self.client.stop == Stop::NeedsBackend => self.cancel_queued(),
                _ => {}
            }
            self.signals -= Signal::CANCEL;
        }
        let is_idle = self.tracker().is_none_or(|tracker| tracker.is_idle() && !tracker.needs_probe());
        if self.signals.intersects(Signal::DRAIN | Signal::DISMISS)
            && is_idle
            && self.client.link.inbox.is_empty()
            && self.session.is_between_requests()
            && self.session.deferred_begin().is_none()
        {
            return Err(Disconnect::for_signals(self.signals).into());
        }
        Ok(())
    }

    fn cancel_queued(&mut self) {
        // A backend that has begun to listen for the client stays, until the client has been parked again.
        if self.tracker().is_none_or(|tracker| tracker.pins().is_empty()) {
            self.take_loan().into_iter().for_each(|loan| loan.release());
        }
        self.session.handle_refusal(PgError::new(sqlstate::QUERY_CANCELED, "canceling statement due to user request"));
        self.client.may_resume = true;
    }

    fn pump_replies(&mut self, cx: &mut Context<'_>, scratch: &mut Scratch) -> Result<bool, Event> {
        let (Poll::Ready(()), BackendState::Held(loan)) = (self.client.link.poll_flush(cx), &mut self.backend) else {
            return Ok(false);
        };
        let backend = &mut **loan;
        let mut tracker = Tracker { client: &mut self.session, server: &mut backend.server, rules: &self.rules };
        let pumped = pump::replies(&mut backend.link, &mut self.client, cx, scratch, |pipe| {
            let outcome = tracker.handle_server(pipe);
            if let Some(replicas) = self.pool.replicas.get() {
                Routing::follow_reply(&mut self.routing, replicas, &tracker, &mut backend.second_try, pipe);
            }
            outcome
        });
        if let Some(error) = backend.server.take_failure() {
            loan.pool().note_failed_request(error);
        }
        match pumped {
            Ok(outcome) => outcome.inspect_err(|_| loan.server.is_broken = true).map_err(Event::from),
            Err(error) => self.lose_backend(&error).map(|()| true),
        }
    }

    fn take_answer(&mut self, outcome: BorrowResult<'r, PgConnector>) {
        self.client.may_resume = true;
        self.backend = match self.admit(outcome) {
            None => BackendState::None,
            Some(Ok(loan)) => BackendState::Held(loan),
            Some(Err(error)) => {
                // A session that was only swapping its backend has no request to refuse.
                if self.client.stop == Stop::NeedsBackend {
                    self.session.handle_refusal(PgError::from(&*error));
                }
                BackendState::None
            }
        };
    }

    #[inline]
    fn note_activity(&mut self, now: Instant) {
        let (state, has_request) = match &self.backend {
            BackendState::None if self.session.is_in_local_transaction() => (ClientState::Begun, false),
            BackendState::None => (ClientState::Idle, false),
            BackendState::Queued(_) => (ClientState::Waiting, false),
            BackendState::Held(loan) if loan.server.awaits_bytes() => {
                let awaits_client =
                    self.client.link.is_congested() || loan.server.awaits_client() && !loan.link.is_congested();
                (if awaits_client { ClientState::Holding } else { ClientState::Running }, true)
            }
            BackendState::Held(loan) if loan.server.is_in_transaction() || loan.server.is_in_batch() => {
                (ClientState::Holding, false)
            }
            BackendState::Held(_) => (ClientState::Idle, false),
        };
        let (queries, transactions) = (self.session.queries, self.session.transactions);
        let (received, sent) = (self.client.link.bytes_read, self.client.link.bytes_written);
        if self.borrower.note(ClientProgress { state, has_request, queries, transactions, received, sent }, now) {
            self.leak.clear(self.pool.name(), self.borrower);
        }
    }

    /// Says what the client has stopped doing, if its backend is waiting for it.
    fn stalled_at(&self) -> Option<&'static str> {
        let BackendState::Held(loan) = &self.backend else { return None };
        if self.client.link.is_congested() {
            return Some("reading");
        }
        // A client may well leave its next request half-written while it waits for the last.
        let is_awaited = loan.server.awaits_client()
            || !self.session.is_between_requests()
            || !self.client.link.inbox.is_empty() && !loan.server.has_whole_request();
        (is_awaited && self.client.stop == Stop::NeedsBytes && !loan.link.is_congested())
            .then_some("in the middle of a request")
    }

    fn tracker(&mut self) -> Option<Tracker<'_>> {
        let BackendState::Held(loan) = &mut self.backend else { return None };
        Some(Tracker { client: &mut self.session, server: &mut loan.server, rules: &self.rules })
    }

    fn take_loan(&mut self) -> Option<Loan<'r, PgConnector>> {
        self.retirement = None;
        match std::mem::replace(&mut self.backend, BackendState::None) {
            BackendState::Held(loan) => Some(loan),
            _ => None,
        }
    }
}

impl RequestSink for Relay<'_> {
    type Event = Event;

    #[inline]
    fn links(&mut self) -> (&mut ClientLink, Option<&mut Link>) {
        (&mut self.client, if let BackendState::Held(loan) = &mut self.backend { Some(&mut loan.link) } else { None })
    }

    fn has_own_requests(&mut self) -> bool {
        self.tracker().is_some_and(|tracker| tracker.has_something_to_send())
    }

    fn handle_requests(&mut self, pipe: &mut Pipe, now: Instant) -> Result<(), Event> {
        loop {
            let is_started = matches!(&self.backend, BackendState::Held(loan) if loan.server.is_started());
            if !is_started {
                let is_healthy = || self.pool.backends.is_healthy();
                let shortcuts = if self.listener.is_some() { Shortcuts::None } else { Shortcuts::Allowed(&is_healthy) };
                let to_client = &mut self.client.link.outbox;
                self.client.stop = self.session.handle_without_backend(pipe, to_client, &self.rules, shortcuts)?;
            }
            let is_starting = !is_started && self.client.stop == Stop::NeedsBackend;
            if is_starting
                && matches!(self.backend, BackendState::Held(_))
                && (self.needs_poll_first(now) || self.is_parked())
            {
                return Err(Event::SetUp);
            }
            if is_starting && self.routing.is_some() {
                self.keep_for_second_try(pipe.rest());
            }
            match (&mut self.backend, self.client.stop) {
                (BackendState::Held(loan), stop) if is_started || stop == Stop::NeedsBackend => {
                    let mut tracker =
                        Tracker { client: &mut self.session, server: &mut loan.server, rules: &self.rules };
                    if !is_started {
                        if tracker.needs_set_up() {
                            return Err(Event::SetUp);
                        }
                        if let Some(error) = tracker.error_of_begin() {
                            self.session.handle_refusal(error);
                            continue;
                        }
                        tracker.start(pipe.inject());
                    }
                    self.client.stop = tracker.handle_client(pipe, &mut self.client.link.outbox)?;
                    let may_probe = tracker.may_probe_ahead() && pipe.rest().is_empty();
                    if let Some(databases) = loan.server.take_databases() {
                        loan.vacating = self.pool.vacate(&databases, self.borrower);
                    }
                    if may_probe {
                        self.probe_ahead(pipe.inject());
                    }
                }
                (BackendState::None, Stop::NeedsBackend) => {
                    let pool = match self.pool.replicas.get() {
                        Some(replicas) => self.route(replicas, pipe.rest(), now)?,
                        None => &self.pool.backends,
                    };
                    match pool.borrow(self.borrower, None, now) {
                        Borrow::Ready(outcome) => self.take_answer(outcome),
                        Borrow::Queued(ticket) => self.backend = BackendState::Queued(ticket),
                    }
                    if !matches!(self.backend, BackendState::Queued(_)) {
                        continue;
                    }
                }
                _ => {}
            }
            return if self.client.stop == Stop::Terminated { Err(Disconnect::Goodbye.into()) } else { Ok(()) };
        }
    }

    fn handle_eof(&mut self) -> Result<(), Event> {
        if self.session.has_sent_terminate(&self.client.link.inbox) { Ok(()) } else { Err(Disconnect::Vanished.into()) }
    }
}
