//! Relays for one client that is logged in, and borrows a backend whenever the client needs one.
//!
//! This file is the path of every query. Each turn pumps replies to the client, releases the backend if it is free, and
//! pumps requests to the backend. A turn neither allocates nor awaits.
//!
//! Anything rarer ends the turn with an [`Event`], which `events` handles in a boxed future. So an idle client's task
//! stays small. `probes` has the round trips of leasepool's own, `release` decides what becomes of an idle backend,
//! `routing` which server a transaction goes to, and `disconnect` ends the client.

mod disconnect;
mod events;
mod idle;
mod probes;
mod release;
mod routing;

use std::{
    future::poll_fn,
    sync::Arc,
    task::{Context, Poll},
    time::Instant,
};

pub use disconnect::Disconnect;
use idle::IdleTimer;
use release::Ticker;
use routing::Routing;

use super::{
    MyConnector, MyPool,
    backend::variant_of,
    sql::Kill,
    tracker::{self, ClientSession, Interrupt, ServerSession},
    wire::{MyError, code},
};
use crate::{
    frontend::{
        Frontend, LeakWatch, RegisteredClient, StallTimer,
        pump::{self, ClientLink, MAX_TURNS, RequestSink, Stop},
    },
    net::{Link, Pipe, Scratch, with_scratch},
    pool::{
        Borrow, BorrowResult, Borrower, ClientProgress, ClientState, CloseReason, Ending, Loan, LoanStatus,
        QueueTicket, Signal,
    },
};

pub struct Relay<'r> {
    frontend: &'r Frontend,
    pool: &'r MyPool,
    borrower: &'r Arc<Borrower>,
    client: ClientLink,
    session: ClientSession,
    loan: Option<Loan<'r, MyConnector>>,
    ticket: Option<QueueTicket<'r, MyConnector>>,
    /// The signals that could not be acted on yet.
    signals: Signal,
    /// The pin that the pool has been told of.
    pin: Option<&'static str>,
    /// When the client logged in, on the clock of the pool's routines.
    logged_in_at: u64,
    /// The number of the query before which it has last polled the catalog.
    polled_before: u64,
    idle: Option<Box<IdleTimer>>,
    /// These run while the client lingers on its backend, and while it stays on one that has been recalled.
    linger: Option<Box<Ticker>>,
    retirement: Option<Box<Ticker>>,
    routing: Option<Box<Routing>>,
    leak: LeakWatch,
    stall: StallTimer,
}

/// Work that needs a round trip of its own, or ends the client.
#[derive(Debug)]
pub enum Event {
    /// Replace the backend by one of the client's variant.
    Reopen,
    /// Prepare the backend for the client's waiting request.
    SetUp,
    /// Ask the backend what the client has left on it, and release it if that is nothing.
    Settle,
    /// The backend must close at once.
    Evicted(CloseReason),
    Reset,
    Kill(Kill),
    /// Give a replica a moment to catch up with the client.
    CatchUp,
    Cancel,
    Overdue,
    LingerTick,
    RetirementTick,
    Disconnect(Box<Disconnect>),
}

impl<'r> Relay<'r> {
    pub fn new(
        frontend: &'r Frontend,
        pool: &'r MyPool,
        client: &'r RegisteredClient,
        (link, mut session): (Link, ClientSession),
    ) -> Self {
        session.suspects = pool.routines.suspects();
        Self {
            frontend,
            pool,
            borrower: &client.borrower,
            client: ClientLink::new(link),
            session,
            loan: None,
            ticket: None,
            signals: Signal::empty(),
            pin: None,
            logged_in_at: pool.routines.now(),
            polled_before: 0,
            idle: None,
            linger: None,
            retirement: None,
            routing: None,
            leak: LeakWatch::default(),
            stall: StallTimer::new(frontend.directory().rules.stall_timeout),
        }
    }

    pub fn into_parts(self) -> (Link, ClientSession) {
        (self.client.link, self.session)
    }

    pub async fn run(&mut self) -> Disconnect {
        loop {
            match poll_fn(|cx| self.poll(cx)).await {
                None => tokio::task::yield_now().await,
                Some(event) => match Box::pin(self.handle(event)).await {
                    Ok(()) => self.client.may_resume = true,
                    Err(end) => return Box::pin(self.disconnect(end)).await,
                },
            }
        }
    }

    /// Returns `None` when other clients should have a turn first.
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Option<Event>> {
        self.borrower.signals.register(cx.waker());
        // A poll is short, so one reading of the clock serves all of it.
        let now = Instant::now();
        let has_more = with_scratch(|scratch| {
            (0..MAX_TURNS)
                .try_fold(true, |has_moved, _| if has_moved { self.turn(cx, scratch, now) } else { Ok(false) })
        });
        match has_more {
            Err(event) => Poll::Ready(Some(event)),
            Ok(true) => Poll::Ready(self.poll_tickers(cx)),
            Ok(false) => {
                self.note_activity(now);
                if let Some(tick) = self.poll_tickers(cx) {
                    return Poll::Ready(Some(tick));
                }
                if self.session.wait_timeout > 0
                    && let Poll::Ready(end) = self.poll_wait_timeout(cx)
                {
                    return Poll::Ready(Some(end.into()));
                }
                let stalled = self.stall.poll(cx, &self.client.link, self.stalled_at());
                stalled
                    .map(|text| Some(Disconnect::Fatal(Ending::Stalled, code::NET_READ_INTERRUPTED.with(text)).into()))
            }
        }
    }

    /// Returns whether another turn may move more.
    fn turn(&mut self, cx: &mut Context<'_>, scratch: &mut Scratch, now: Instant) -> Result<bool, Event> {
        // The relay never runs the pool's checks, which would overwrite the client's warnings and row counts.
        self.signals |= self.borrower.signals.take(Signal::all()) - Signal::ROLE_CHECK;
        if !self.signals.is_empty() {
            self.handle_signals()?;
        }
        let has_replies = self.pump_replies(cx, scratch)?;
        if has_replies {
            self.note_activity(now);
        }
        self.release_if_idle(now)?;
        if let Some(Poll::Ready(outcome)) = self.ticket.as_mut().map(QueueTicket::poll) {
            self.take_answer(outcome);
        }
        let has_requests = pump::requests(self, cx, scratch, now)?;
        // Once the backend has gone back and the replies are out, another turn would find nothing.
        let is_done = self.loan.is_none() && self.signals.is_empty() && !self.client.link.is_congested();
        Ok(has_replies && !is_done || has_requests)
    }

    fn take_signal(&mut self, signal: Signal) -> bool {
        let is_pending = self.signals.contains(signal);
        self.signals -= signal;
        is_pending
    }

    fn handle_signals(&mut self) -> Result<(), Event> {
        if self.signals.contains(Signal::KILL) {
            return Err(Disconnect::for_signals(self.signals).into());
        }
        if self.take_signal(Signal::OVERDUE) {
            return Err(Event::Overdue);
        }
        // With a ticket, the signal may be about a connection that has been handed over and not yet picked up.
        if self.ticket.is_none()
            && self.take_signal(Signal::LOAN)
            && let Some(loan) = &mut self.loan
        {
            match loan.status() {
                LoanStatus::Good => {}
                LoanStatus::Recalled(_) if loan.server.is_recalled => {}
                LoanStatus::Recalled(_) => (loan.server.is_recalled, self.retirement) = (true, Some(Ticker::start())),
                LoanStatus::Evicted(reason) => return Err(Event::Evicted(reason)),
            }
        }
        if !self.server().is_some_and(ServerSession::is_beginning) && self.take_signal(Signal::CANCEL) {
            if self.server().is_some_and(ServerSession::is_running) {
                return Err(Event::Cancel);
            }
            self.ticket.take_if(|_| self.session.has_planned());
            self.session.refuse(code::QUERY_INTERRUPTED.with("Query execution was interrupted"));
            self.client.may_resume = true;
        }
        let is_working = self.session.has_deferred_begin()
            || self
                .server()
                .is_some_and(|server| server.is_busy() || server.is_in_transaction() || server.needs_status());
        let is_quiet = self.session.is_between_requests() && self.client.link.inbox.is_empty();
        if self.signals.intersects(Signal::DRAIN | Signal::DISMISS) && is_quiet && !is_working {
            return Err(Disconnect::for_signals(self.signals).into());
        }
        Ok(())
    }

    fn pump_replies(&mut self, cx: &mut Context<'_>, scratch: &mut Scratch) -> Result<bool, Event> {
        let (Poll::Ready(()), Some(loan)) = (self.client.link.poll_flush(cx), &mut self.loan) else { return Ok(false) };
        let (backend, mut to_server) = (&mut **loan, Vec::new());
        let handle = |pipe: &mut Pipe| {
            let outcome = tracker::handle_server(&mut self.session, &mut backend.server, pipe, &mut to_server);
            if let Some(replicas) = self.pool.replicas.get() {
                let sessions = (&self.session, &backend.server);
                Routing::follow_reply(&mut self.routing, replicas, sessions, &mut backend.second_try, pipe);
            }
            outcome
        };
        let pumped = pump::replies(&mut backend.link, &mut self.client, cx, scratch, handle);
        backend.link.outbox.append(&mut to_server);
        if let Some(error) = backend.server.take_failure() {
            loan.pool().note_failed_request(&error.text);
        }
        if loan.second_try.is_refused() {
            self.try_on_primary();
        }
        self.note_ddl();
        match pumped {
            Ok(Ok(has_moved)) => Ok(has_moved),
            Ok(Err(Interrupt::ServerFault(cause))) => self.lose_backend(&cause).map(|()| true),
            Ok(Err(interrupt)) => Err(interrupt.into()),
            Err(error) => self.lose_backend(&error).map(|()| true),
        }
    }

    fn take_answer(&mut self, outcome: BorrowResult<'r, MyConnector>) {
        (self.ticket, self.client.may_resume) = (None, true);
        match self.admit(outcome) {
            None => {}
            Some(Ok(loan)) => self.loan = Some(loan),
            Some(Err(error)) => self.session.refuse(MyError::from(&*error)),
        }
    }

    #[inline]
    fn server(&self) -> Option<&ServerSession> {
        self.loan.as_ref().map(|loan| &loan.server)
    }

    #[inline]
    fn note_activity(&mut self, now: Instant) {
        let (link, has_request) = (&self.client.link, self.server().is_some_and(ServerSession::is_busy));
        let state = match self.server() {
            None if self.ticket.is_some() => ClientState::Waiting,
            Some(_) if has_request && self.stalled_at().is_none() => ClientState::Running,
            Some(server) if has_request || server.is_in_transaction() => ClientState::Holding,
            _ if self.session.has_deferred_begin() => ClientState::Begun,
            _ => ClientState::Idle,
        };
        let ClientSession { queries, transactions, .. } = self.session;
        let progress = ClientProgress {
            state,
            has_request,
            queries,
            transactions,
            received: link.bytes_read,
            sent: link.bytes_written,
        };
        if self.borrower.note(progress, now) {
            self.leak.clear(self.pool.name(), self.borrower);
        }
    }

    /// Says what the client has stopped doing, if its backend is waiting for it.
    #[inline]
    fn stalled_at(&self) -> Option<&'static str> {
        let loan = self.loan.as_ref()?;
        if self.client.link.is_congested() {
            return Some("reading");
        }
        let is_half_way = self.session.is_sending() || !self.client.link.inbox.is_empty();
        (is_half_way && self.client.stop == Stop::NeedsBytes && !loan.link.is_congested())
            .then_some("in the middle of a request")
    }
}

impl RequestSink for Relay<'_> {
    type Event = Event;

    #[inline]
    fn links(&mut self) -> (&mut ClientLink, Option<&mut Link>) {
        (&mut self.client, self.loan.as_mut().map(|loan| &mut loan.link))
    }

    fn has_own_requests(&mut self) -> bool {
        false
    }

    fn handle_requests(&mut self, pipe: &mut Pipe, now: Instant) -> Result<(), Event> {
        let variant = variant_of(self.session.capabilities);
        self.keep_up_with_routines(now);
        loop {
            if self.loan.as_ref().is_some_and(|loan| loan.variant() != variant) {
                return Err(Event::Reopen);
            }
            if self.session.is_routed {
                self.keep_for_second_try(pipe.rest());
            }
            let server = self.loan.as_mut().map(|loan| &mut loan.server);
            let (to_client, is_healthy) = (&mut self.client.link.outbox, || self.pool.backends.is_healthy());
            let outcome = tracker::handle_client(&mut self.session, server, pipe, to_client, &is_healthy);
            if self.server().is_none_or(|server| server.linger.is_none()) {
                self.linger = None;
            }
            // A backend that is being set up for a request must not be released.
            self.client.stop = match outcome {
                Ok(stop) => stop,
                Err(Interrupt::SetUp | Interrupt::Settle) => Stop::NeedsBackend,
                Err(_) => Stop::NeedsBytes,
            };
            outcome?;
            match self.client.stop {
                Stop::Terminated => return Err(Disconnect::Goodbye.into()),
                Stop::NeedsBackend if self.ticket.is_none() => {}
                _ => return Ok(()),
            }
            let pool = match self.pool.replicas.get() {
                Some(replicas) => self.route(replicas, pipe.rest(), now)?,
                None => &self.pool.backends,
            };
            match pool.borrow(self.borrower, Some(variant), now) {
                Borrow::Ready(outcome) => self.take_answer(outcome),
                Borrow::Queued(ticket) => {
                    pool.connector.prefer(variant);
                    self.ticket = Some(ticket);
                    return Ok(());
                }
            }
        }
    }

    fn handle_eof(&mut self) -> Result<(), Event> {
        if self.session.has_sent_quit(&self.client.link.inbox) { Ok(()) } else { Err(Disconnect::Vanished.into()) }
    }
}
