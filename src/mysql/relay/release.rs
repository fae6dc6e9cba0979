//! Decides what becomes of a backend that is idle: it goes back, or its client lingers on it, or it is pinned.

use std::{
    fmt::Display,
    pin::Pin,
    task::Context,
    time::{Duration, Instant},
};

use tokio::time::{Sleep, sleep};

use super::{Disconnect, Event, Relay};
use crate::{
    frontend::{Mode, pump::Stop},
    mysql::{
        MyConnector,
        tracker::{Linger, Topics},
        wire::code,
    },
    pool::{CloseReason, Ending, Loan, LoanStatus, PooledConnection},
};

/// A client that lingers looks this often whether others have begun to wait.
const LINGER_TICK: Duration = Duration::from_millis(50);
const BRIEF_LINGER: Duration = Duration::from_millis(10);
const LONGEST_LINGER: Duration = Duration::from_secs(1);
/// A transaction is left this long, or a quarter of the lease's rest, before the operator is warned of it.
const PATIENCE: Duration = Duration::from_secs(10);

pub struct Ticker(Pin<Box<Sleep>>, Instant);

impl Ticker {
    /// It is boxed, since an idle client has none and should not pay for its size.
    pub fn start() -> Box<Self> {
        Self::with_first_tick(LINGER_TICK)
    }

    fn with_first_tick(delay: Duration) -> Box<Self> {
        Box::new(Self(Box::pin(sleep(delay)), Instant::now()))
    }

    /// Sets the next tick, and returns when the ticker was started.
    fn tick_in(&mut self, delay: Duration) -> Instant {
        self.0.as_mut().reset((Instant::now() + delay).into());
        self.1
    }
}

impl<'r> Relay<'r> {
    #[inline]
    pub(super) fn poll_tickers(&mut self, cx: &mut Context<'_>) -> Option<Event> {
        let mut is_due = |ticker: &mut Option<Box<Ticker>>| {
            ticker.as_mut().is_some_and(|ticker| ticker.0.as_mut().poll(cx).is_ready())
        };
        is_due(&mut self.linger)
            .then_some(Event::LingerTick)
            .or(is_due(&mut self.retirement).then_some(Event::RetirementTick))
    }

    pub(super) fn may_move(&self) -> bool {
        self.session.rules.mode == Mode::Transaction || self.session.rules.move_sessions
    }

    /// Whether the client would leave its backend now, if that had no news for it.
    #[inline]
    pub(super) fn wants_to_leave(&self) -> bool {
        let Some(loan) = &self.loan else { return false };
        let is_unwanted = || self.may_move() && (loan.server.is_recalled || loan.is_on_wrong_server());
        !(loan.server.is_in_transaction() || loan.server.is_pinned())
            && (self.session.rules.mode == Mode::Transaction || loan.server.is_replica || is_unwanted())
    }

    #[inline]
    pub(super) fn release_if_idle(&mut self, now: Instant) -> Result<(), Event> {
        let Some(loan) = &self.loan else { return Ok(()) };
        let (server, is_about_to_send) =
            (&loan.server, self.client.stop == Stop::NeedsBackend || self.session.has_planned());
        if server.is_busy() || !loan.link.is_empty() {
            return Ok(());
        }
        if server.is_broken {
            return self.lose_backend(&"it could not be stopped");
        }
        if is_about_to_send {
            return Ok(());
        }
        if self.pin.is_some() && !server.is_pinned() {
            self.pin = None;
            loan.unpin();
        }
        let needs_news = server.needs_status() || !server.shown.is_empty() || !self.pressing_topics().is_empty();
        match needs_news || self.wants_to_leave() {
            true if server.linger.is_some() && self.may_linger() => {
                let delay = if server.linger == Some(Linger::Briefly) { BRIEF_LINGER } else { LINGER_TICK };
                self.linger.get_or_insert_with(|| Ticker::with_first_tick(delay));
            }
            true if needs_news || self.session.has_unsaved_warnings() => return Err(self.stop_lingering()),
            true if server.unread.topics == Topics::INSERT_ID => self.read_back(),
            true if !server.unread.is_empty() || self.session.has_unsaved_leftovers() => {
                return Err(self.stop_lingering());
            }
            true => self.leave(now),
            false if server.is_in_transaction() => {}
            false => self.stay()?,
        }
        Ok(())
    }

    /// A backend that has a short `wait_timeout` must get its own back at once.
    fn may_linger(&self) -> bool {
        self.loan.as_ref().is_some_and(|loan| {
            let is_worth_it = match loan.server.linger {
                // The next request may be one for a replica, and what the probe finds may decide that.
                Some(Linger::Briefly) => !loan.is_wanted() && self.routing.is_none(),
                Some(Linger::Surely) => true,
                _ => self.linger.is_some() || !self.pool.backends.has_waiters(),
            };
            is_worth_it && !loan.server.unread.has(Topics::GUARDS)
        })
    }

    fn stop_lingering(&mut self) -> Event {
        self.loan.iter_mut().for_each(|loan| loan.server.linger = None);
        self.linger = None;
        Event::Settle
    }

    fn read_back(&mut self) {
        let Some(loan) = &mut self.loan else { return };
        let (may_be_followed, backend) = (self.signals.is_empty() && !loan.is_wanted(), &mut **loan);
        backend.server.linger = None;
        backend.server.begin_read_back(&mut self.session, may_be_followed, &mut backend.link.outbox);
    }

    /// Gives up a backend that is free and has nothing unread. A session keeps its place in the pool.
    #[inline]
    pub(super) fn leave(&mut self, now: Instant) {
        let Some(mut loan) = self.take_loan() else { return };
        loan.server.finish();
        loan.has_served = true;
        if self.session.rules.mode == Mode::Session {
            self.pool.moves.count(self.pool.name(), "its backend is being retired");
            if loan.status() != LoanStatus::Good {
                return self.ticket = Some(loan.exchange(self.borrower));
            }
        }
        loan.release_at(now);
    }

    /// Keeps a backend between transactions.
    fn stay(&mut self) -> Result<(), Event> {
        let Some(loan) = &self.loan else { return Ok(()) };
        // After a failover, the client's state on the old server is useless.
        if loan.is_on_wrong_server()
            || loan.server.is_recalled && loan.status() == LoanStatus::Recalled(CloseReason::WrongServer)
        {
            return Err(Event::Evicted(CloseReason::WrongServer));
        }
        let reason = loan.server.pin_reason().filter(|_| self.session.rules.mode == Mode::Transaction);
        let Some(reason) = reason.filter(|reason| self.pin.replace(reason) != Some(reason)) else { return Ok(()) };
        let too_many = |limit| code::CON_COUNT.with(self.pool.backends.explain_max_pinned(reason, limit));
        loan.pin(reason).map_err(|limit| Disconnect::Fatal(Ending::MaxPinned, too_many(limit)).into())
    }

    /// The client notices nothing if it had nothing on the backend.
    pub(super) fn lose_backend(&mut self, cause: &dyn Display) -> Result<(), Event> {
        let may_move = self.may_move();
        let Some(server) = self.loan.as_mut().map(|loan| &mut loan.server) else { return Ok(()) };
        server.is_broken = true;
        if !(server.is_free() && server.unread.is_empty() && (may_move || !server.is_started())) {
            let cause = if server.is_replica { &format!("{cause} (it was a replica)") } else { cause };
            return Err(Disconnect::lost(cause).into());
        }
        if self.session.rules.mode == Mode::Session {
            self.pool.moves.count(self.pool.name(), "its backend was lost");
        }
        self.discard(CloseReason::Broken);
        self.client.may_resume = true;
        Ok(())
    }

    #[inline]
    pub(super) fn take_loan(&mut self) -> Option<Loan<'r, MyConnector>> {
        (self.pin, self.linger, self.retirement) = (None, None, None);
        self.loan.take()
    }

    pub(super) fn discard(&mut self, reason: CloseReason) {
        self.take_loan().into_iter().for_each(|loan| loan.discard(reason));
    }

    pub(super) fn handle_linger_tick(&mut self) {
        let (Some(ticker), Some(loan)) = (&mut self.linger, &mut self.loan) else { return };
        let is_wanted = loan.server.is_recalled || self.pool.backends.has_waiters();
        if ticker.tick_in(LINGER_TICK).elapsed() >= LONGEST_LINGER
            || loan.server.linger == Some(Linger::Briefly)
            || is_wanted && loan.server.linger == Some(Linger::InCase)
        {
            (loan.server.linger, self.linger) = (None, None);
        }
    }

    /// Tells the operator, once, that the client will be ended with its backend's lease.
    pub(super) fn handle_retirement_tick(&mut self) {
        let may_move = self.may_move();
        let (Some(ticker), Some(loan)) = (&mut self.retirement, &self.loan) else { return };
        let since = ticker.tick_in(LONGEST_LINGER / 4);
        let patience = loan.drains_until().map(|end| PATIENCE.min(end.saturating_duration_since(since) / 4));
        let holding = match patience {
            Some(_) if !may_move => "its session, which move_sessions = false keeps in place",
            Some(_) if loan.server.is_pinned() => "session state that cannot move, such as a temporary table or a lock",
            Some(patience) if since.elapsed() >= patience => "a long transaction or query",
            _ => return,
        };
        loan.warn_of_lease_end(holding);
        self.retirement = None;
    }
}
