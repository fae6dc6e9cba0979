//! What an operator or a reload can see of a pool and do to it, whatever its protocol.

use std::{sync::Arc, time::Instant};

use super::{
    Borrower, ClientTimeouts, CloseReason, Connector, Diagnosis, HistoryPoint, Phase, Pool, PoolSettings, PoolState,
    Snapshot,
};
use crate::credentials::Subscription;

/// No method blocks or spawns a task, so any thread may call them.
pub trait PoolHandle: Send + Sync {
    fn name(&self) -> &str;
    fn credentials(&self) -> Arc<Subscription>;
    fn timeouts(&self) -> ClientTimeouts;
    fn max_size(&self) -> usize;
    fn is_paused(&self) -> bool;
    fn is_disabled(&self) -> bool;
    /// Whether a borrower could expect a connection, once it is its turn.
    fn can_serve(&self) -> bool;
    /// Whether a connection that is due to be closed is still open.
    fn has_connections_to_close(&self) -> bool;
    /// Whether any connection has ever been opened.
    fn has_connected(&self) -> bool;
    /// Whether it has no connection, because its database or its login does not exist.
    fn is_refused(&self) -> bool;
    fn is_empty(&self) -> bool;
    /// The database on the server, if the URL or the secret names one.
    fn database(&self) -> Option<String>;
    /// Returns the borrowers that hold a connection now.
    fn holders(&self) -> Vec<Arc<Borrower>>;
    fn snapshot(&self) -> Snapshot;
    /// Returns the same diagnosis as a snapshot has, at far less cost.
    fn diagnosis(&self) -> Diagnosis;
    /// Returns the last five minutes, oldest first.
    fn history(&self) -> Vec<HistoryPoint>;

    /// Feeds the diagnosis. Call it every [`SAMPLE_INTERVAL`](super::SAMPLE_INTERVAL). It returns whether the pool is
    /// at rest, in which case a few calls may be left out and counted in `skipped`.
    fn sample(&self, skipped: u32) -> bool;
    /// Adds to the pool's totals what a departing client has used since it last gave a connection back.
    fn collect_usage(&self, borrower: &Borrower);
    /// Tells the diagnosis that a login to the pool was refused through no fault of the client's.
    fn note_refused_login(&self, error: &str);

    /// Lends nothing more, and closes each connection as it comes back.
    fn pause(&self);
    fn resume(&self);
    /// A disabled pool takes no new clients, and keeps those that it has.
    fn set_disabled(&self, is_disabled: bool);
    /// Replaces each connection as it comes back.
    fn reconnect(&self);
    fn reconfigure(&self, settings: PoolSettings);
    /// Replaces each connection, as it comes back, by one that uses `credentials`. Returns the old subscription.
    fn switch_credentials(&self, credentials: Arc<Subscription>) -> Arc<Subscription>;
    /// Closes the connections that are not lent, and opens none before `until` unless a client comes.
    fn vacate(&self, until: Instant);
    /// Shrinks a pool that will get no new clients, and has this many left.
    fn wind_down(&self, clients: usize);
    /// Denies waiters and evicts borrowers. The housekeeper returns when the last connection has closed.
    fn stop(&self);
}

impl<C: Connector> PoolHandle for Pool<C> {
    fn name(&self) -> &str {
        &self.name
    }

    fn credentials(&self) -> Arc<Subscription> {
        self.state.lock().credentials.clone()
    }

    fn timeouts(&self) -> ClientTimeouts {
        self.state.lock().timeouts
    }

    fn max_size(&self) -> usize {
        self.state.lock().ledger.limits().max_size
    }

    fn is_paused(&self) -> bool {
        self.state.lock().ledger.is_paused()
    }

    fn is_disabled(&self) -> bool {
        self.state.lock().is_disabled
    }

    fn can_serve(&self) -> bool {
        let state = self.state.lock();
        let may_open = state.connects.opened > 0 && state.ledger.size() > 0 || state.ledger.limits().min_size == 0;
        state.ledger.open_count() > 0 || may_open && state.connects.failure.is_none()
    }

    fn has_connections_to_close(&self) -> bool {
        let state = self.state.lock();
        state.ledger.slots().values().any(|slot| slot.close_reason.is_some() || slot.phase == Phase::Closing)
            || state.ledger.is_paused() && state.budget.has_control_connection()
    }

    fn has_connected(&self) -> bool {
        self.state.lock().connects.opened > 0
    }

    fn is_refused(&self) -> bool {
        let state = self.state.lock();
        state.connects.is_refused && state.ledger.open_count() == 0
    }

    fn is_empty(&self) -> bool {
        self.state.lock().ledger.open_count() == 0
    }

    fn database(&self) -> Option<String> {
        let state = self.state.lock();
        let in_use = state.backends.values().next().map(|entry| entry.credential.conninfo());
        in_use.unwrap_or(&state.credentials.url).database().map(str::to_owned)
    }

    fn holders(&self) -> Vec<Arc<Borrower>> {
        self.state.lock().holders().cloned().collect()
    }

    fn snapshot(&self) -> Snapshot {
        let monitor = self.monitor.lock();
        Snapshot::new(&monitor, &mut self.state.lock())
    }

    fn diagnosis(&self) -> Diagnosis {
        self.monitor.lock().diagnoser.diagnose()
    }

    fn history(&self) -> Vec<HistoryPoint> {
        self.monitor.lock().history.points.iter().copied().collect()
    }

    fn sample(&self, skipped: u32) -> bool {
        self.monitor.lock().sample(&self.state, skipped)
    }

    fn collect_usage(&self, borrower: &Borrower) {
        borrower.collect(&mut self.state.lock().counts.usage);
    }

    fn note_refused_login(&self, error: &str) {
        self.state.lock().note_refused_login(error);
    }

    fn pause(&self) {
        self.command(|state| {
            state.ledger.handle_pause(Instant::now());
            state.connects.last_failure = None;
        });
    }

    fn resume(&self) {
        self.command(|state| state.ledger.handle_resume(Instant::now()));
    }

    fn set_disabled(&self, is_disabled: bool) {
        self.command(|state| state.is_disabled = is_disabled);
    }

    fn reconnect(&self) {
        self.update_later(|state| {
            state.budget.reconnect_control();
            state.ledger.handle_retire(CloseReason::Reconnect, |_| true);
        });
    }

    fn reconfigure(&self, settings: PoolSettings) {
        self.update_later(|state| state.reconfigure(settings));
    }

    fn switch_credentials(&self, credentials: Arc<Subscription>) -> Arc<Subscription> {
        credentials.broker.notify_on_change(&self.credentials_changed);
        self.update_later(|state| {
            state.ledger.handle_retire(CloseReason::Reconnect, |_| true);
            state.ledger.reset_breaker();
            state.connects.last_failure = None;
            state.budget.reconnect_control();
            std::mem::replace(&mut state.credentials, credentials)
        })
    }

    fn vacate(&self, until: Instant) {
        self.update_later(|state| state.ledger.handle_vacate(until));
    }

    fn wind_down(&self, clients: usize) {
        self.update_later(|state| state.ledger.handle_wind_down(clients, Instant::now()));
    }

    fn stop(&self) {
        self.update_later(|state| state.ledger.handle_stop());
    }
}

impl<C: Connector> Pool<C> {
    /// Makes a change that the diagnosis must show as soon as the operator's command has returned.
    fn command(&self, change: impl FnOnce(&mut PoolState<C::Connection>)) {
        let mut monitor = self.monitor.lock();
        self.update_later(|state| {
            change(state);
            monitor.handle_command(state);
        });
    }
}
