//! Parks a listener when it gives its backend back, delivers its notifications, and unparks it for its next request.

use std::time::{Duration, Instant};

use tokio::time::timeout;

use super::{BackendState, Disconnect, Event, Relay};
use crate::{
    frontend::{Mode, pump::MAX_BYTES_WITHOUT_BACKEND},
    pool::{PoolHandle, Signal},
    postgres::{
        listen::{self, Delivery, Subscription},
        sql::Flags,
    },
};

/// Parking and unparking cost more than most queries. So a listener that has come back within `BUSY` keeps its backend
/// for `LINGER` after a transaction, unless other clients are waiting.
const BUSY: Duration = Duration::from_millis(50);
const LINGER: Duration = Duration::from_millis(5);
/// A listener that could not be parked tries again with its first transaction after this.
const RETRY: Duration = Duration::from_secs(10);

pub struct Listener {
    subscription: Subscription,
    state: ListenerState,
}

#[derive(Clone, Copy)]
enum ListenerState {
    /// It listens on its backend, and is to be parked when that is idle.
    Holding,
    /// The same for a busy listener. The number is that of the queries it had run when it last lingered.
    Busy(Option<u64>),
    Parked(Instant),
    /// It keeps its backend, because it could not be parked at this time.
    Pinned(Instant),
}

impl Relay<'_> {
    /// Follows what a probe has found. Returns whether the client need not be pinned, because it will be parked.
    pub(super) fn follow_listening(&mut self, pins: Flags) -> bool {
        if !pins.contains(Flags::LISTEN) {
            self.listener = None;
            return false;
        }
        let subscribe =
            || Listener { subscription: self.pool.listeners.subscribe(self.borrower), state: ListenerState::Holding };
        let listener = self.listener.get_or_insert_with(|| Box::new(subscribe()));
        if pins != Flags::LISTEN {
            listener.subscription.withdraw();
        }
        pins == Flags::LISTEN && !matches!(listener.state, ListenerState::Pinned(_))
    }

    #[inline]
    pub(super) fn is_parked(&self) -> bool {
        self.listener.as_ref().is_some_and(|listener| matches!(listener.state, ListenerState::Parked(_)))
    }

    /// Whether only its LISTEN keeps the client on its backend, which must be idle.
    pub(super) fn should_park(&mut self) -> bool {
        let is_due = match self.listener.as_ref().map(|listener| listener.state) {
            None | Some(ListenerState::Parked(_)) => false,
            Some(ListenerState::Busy(Some(queries))) => {
                queries != self.session.queries || self.client.link.inbox.is_empty()
            }
            Some(ListenerState::Holding | ListenerState::Busy(None)) => true,
            Some(ListenerState::Pinned(since)) => since.elapsed() > RETRY,
        };
        is_due
            && self.rules.mode != Mode::Session
            && self.tracker().is_some_and(|tracker| tracker.pins() == Flags::LISTEN)
    }

    /// Waits briefly for a busy listener's next request. Returns whether that has come.
    async fn linger(&mut self) -> bool {
        let (Some(listener), BackendState::Held(loan)) = (&mut self.listener, &self.backend) else { return false };
        let ListenerState::Busy(lingered_at) = &mut listener.state else { return false };
        if loan.server.is_recalled() || self.pool.backends.has_waiters() {
            return false;
        }
        *lingered_at = Some(self.session.queries);
        !self.client.link.inbox.is_empty() || matches!(timeout(LINGER, self.client.link.fill()).await, Ok(Ok(())))
    }

    /// Hands the client's LISTEN to the shared connection and gives its backend back, or else pins that.
    pub(super) async fn park(&mut self) -> Result<(), Disconnect> {
        if self.linger().await {
            return Ok(());
        }
        let (Some(listener), BackendState::Held(loan)) = (&mut self.listener, &mut self.backend) else { return Ok(()) };
        if self.pool.backends.is_paused() {
            return Err(listen::paused().into());
        }
        let channels = loan.channels().await.map_err(listen::gap)?;
        let parameters = &loan.server.parameters;
        let encoding = parameters.get(b"client_encoding").filter(|_| parameters.dialect.is_transcoded).map(Into::into);
        if channels.is_empty() {
            self.listener = None;
        } else if listener.subscription.park(loan, channels, encoding).await.map_err(listen::gap)? {
            listener.state = ListenerState::Parked(Instant::now());
        } else {
            listener.state = ListenerState::Pinned(Instant::now());
            listener.subscription.withdraw();
            self.pass_notifications();
            return self.pin();
        }
        self.pass_notifications();
        self.tracker().iter_mut().for_each(|tracker| tracker.set_pins(Flags::empty()));
        self.give_back();
        Ok(())
    }

    /// Makes the client's new backend listen for it. If that backend fails, the client is left without one.
    pub(super) async fn unpark(&mut self) -> Result<(), Disconnect> {
        let (Some(listener), BackendState::Held(loan)) = (&mut self.listener, &mut self.backend) else { return Ok(()) };
        let ListenerState::Parked(since) = listener.state else { return Ok(()) };
        listener.state = if since.elapsed() < BUSY { ListenerState::Busy(None) } else { ListenerState::Holding };
        let outcome = listener.subscription.unpark(loan).await;
        let outcome = match listener.subscription.deliver(&mut self.client.link.outbox, usize::MAX) {
            Delivery::Ended(error) => Err(*error),
            Delivery::Done | Delivery::More => outcome,
        };
        if outcome == Ok(true) {
            self.pass_notifications();
            self.tracker().iter_mut().for_each(|tracker| tracker.set_pins(Flags::LISTEN));
        } else {
            listener.state = ListenerState::Parked(since);
            self.discard_broken_backend();
        }
        Ok(outcome.map(drop)?)
    }

    /// Sends a parked listener some of its notifications. Returns whether there were any.
    #[cold]
    pub(super) fn deliver_notifications(&mut self) -> Result<bool, Event> {
        let (link, is_between_transactions) = (&mut self.client.link, !self.session.is_in_failed_transaction());
        let (before, has_room) = (link.outbox.len(), is_between_transactions && !link.is_congested());
        let limit = if has_room { MAX_BYTES_WITHOUT_BACKEND } else { 0 };
        match self.listener.as_ref().map(|listener| listener.subscription.deliver(&mut link.outbox, limit)) {
            Some(Delivery::Ended(error)) => return Err(Disconnect::from(*error).into()),
            Some(Delivery::More) => {}
            Some(Delivery::Done) | None => self.signals -= Signal::NOTIFICATION,
        }
        Ok(link.outbox.len() > before)
    }

    /// Passes on the notifications that arrived during leasepool's own SQL.
    pub(super) fn pass_notifications(&mut self) {
        if let BackendState::Held(loan) = &mut self.backend {
            self.client.link.outbox.extend(std::mem::take(&mut loan.notifications));
        }
    }
}
