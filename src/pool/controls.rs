//! What an operator, or a reload, can do to a pool. Each only marks the ledger, so any thread may call it.

use std::{
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::time::{sleep, timeout};

use super::{CloseReason, Connector, Phase, Pool, Settings, State, errands::Failure};
use crate::credentials::Broker;

/// How long a trial login waits for a full pool to make room, and then how long it keeps that room.
const ROOM_PATIENCE: Duration = Duration::from_secs(2);
const ROOM_POLL: Duration = Duration::from_millis(10);

struct Reservation<'p, C: Connector>(&'p Pool<C>);

impl<C: Connector> Drop for Reservation<'_, C> {
    fn drop(&mut self) {
        self.0.control(|state| state.ledger.handle_unreserve());
    }
}

impl<C: Connector> Pool<C> {
    fn control<T>(&self, change: impl FnOnce(&mut State<C>) -> T) -> T {
        let mut state = self.state.lock();
        let result = change(&mut state);
        state.maintainer.wake_by_ref();
        result
    }

    /// Denies waiters and evicts borrowers. [`run`](Self::run) returns when the last connection has closed.
    pub fn stop(&self) {
        self.control(|state| state.ledger.handle_stop());
    }

    /// Lends nothing more, and closes each connection as it comes back.
    pub fn pause(&self) {
        self.control(|state| state.ledger.handle_pause(Instant::now()));
    }

    pub fn resume(&self) {
        self.control(|state| state.ledger.handle_resume(Instant::now()));
    }

    pub fn is_paused(&self) -> bool {
        self.state.lock().ledger.is_paused()
    }

    /// Logs in once as a changed config would, and leaves the pool's own credentials alone.
    ///
    /// Making room costs a full pool a backend, so only the first trial that connects does, and clears `makes_room`.
    pub async fn try_login(&self, connector: &C, broker: &Broker, makes_room: &mut bool) -> Result<(), String> {
        let grant = broker.issue().await.map_err(|error| error.to_string())?;
        let mut reservation = std::mem::take(makes_room).then(|| {
            self.control(|state| state.ledger.handle_reserve());
            Reservation(self)
        });
        let room = async {
            while reservation.is_some() && !self.state.lock().ledger.is_within_capacity() {
                sleep(ROOM_POLL).await;
            }
        };
        timeout(ROOM_PATIENCE, room).await.ok();
        let mut connecting = pin!(connector.connect(grant.conninfo()));
        let outcome = match timeout(ROOM_PATIENCE, &mut connecting).await {
            Ok(outcome) => outcome,
            Err(_) => {
                reservation.take();
                connecting.await
            }
        };
        // What a new `role` or new `settings` get wrong says nothing against credentials that are in use.
        let is_in_use = std::ptr::eq(broker, &*self.broker());
        let cause = outcome.as_ref().err().map(ToString::to_string).unwrap_or_default();
        let connection = if is_in_use { outcome.ok() } else { Failure::judge(outcome, &grant).ok() };
        connector.close(&mut connection.ok_or(cause)?).await;
        Ok(())
    }

    /// Replaces each connection as it comes back.
    pub fn reconnect(&self) {
        self.control(|state| {
            state.outdate_control();
            state.ledger.handle_doom(CloseReason::Reconnect, |_| true);
        });
    }

    /// Whether a connection that has been told to go is still there.
    pub fn has_connections_to_close(&self) -> bool {
        let state = self.state.lock();
        state.ledger.slots().values().any(|slot| slot.doom.is_some() || slot.phase == Phase::Closing)
            || state.ledger.is_paused() && state.membership.as_ref().is_some_and(|own| own.has_control)
    }

    pub fn reconfigure(&self, mut settings: Settings) {
        self.control(|state| {
            state.default_size = settings.size_from_secret.then_some(settings.limits.max_size);
            if let Some(size) = state.size_in_secret.filter(|_| settings.size_from_secret) {
                settings.limits.max_size = size;
            }
            state.patience = settings.patience;
            state.set_budget(settings.budget);
            state.ledger.handle_limits(settings.limits);
        });
    }

    /// Replaces each connection, as it comes back, by one from `broker`. Returns the broker before it.
    pub fn switch_to(&self, broker: Arc<Broker>) -> Arc<Broker> {
        self.control(|state| {
            state.ledger.handle_doom(CloseReason::Reconnect, |_| true);
            state.ledger.handle_fresh_start();
            state.outdate_control();
            std::mem::replace(&mut state.broker, broker)
        })
    }
}
