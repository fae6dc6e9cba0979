//! Stops in order, so that nothing ends while something else depends on it: clients, backends, leases, and then tokens.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::time::{sleep, timeout};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tracing::{info, warn};

use super::{state::App, systemd};
use crate::{
    admin::StopMode,
    frontend::{Mode, Route},
    net::Listener,
    pool::{ClientState, Signal},
};

/// How long each step waits for a database or Vault while nothing gets done.
const STEP_TIMEOUT: Duration = Duration::from_secs(5);
/// This is enough for a client that has just been accepted to log in, or for the console to send its last error.
const SHORT_WAIT: Duration = Duration::from_millis(500);
const WAIT_POLL: Duration = Duration::from_millis(50);
/// How long open transactions have once a stop has waited for all of `drain_timeout`.
const LAST_GRACE: Duration = Duration::from_secs(2);

impl App {
    /// Returns the token that closes this listener.
    pub(super) fn closing_of(&self, listener: &Listener) -> CancellationToken {
        if let Listener::Tcp(_) = listener { self.listening_on_tcp.clone() } else { self.listening.clone() }
    }

    /// Lets other processes on the same address have this one's listeners, and pass it cancels.
    pub(super) fn join_siblings(&self) {
        let (_context, frontend) = (self.runtimes.control.enter(), self.frontend.clone());
        match frontend.siblings.join() {
            Ok(None) => {}
            Ok(Some(listener)) => drop(self.supervisor.spawn(async move {
                frontend.siblings.serve(listener, |request| frontend.clients.answer_sibling(request)).await;
            })),
            Err(error) => warn!(%error, "other processes cannot pass cancels to this one"),
        }
    }

    fn mode(&self) -> StopMode {
        self.stop_mode.lock().unwrap_or(StopMode::Drain)
    }

    async fn leave_port(&self) {
        let (siblings, http) = (self.frontend.siblings.clone(), self.config().http.address);
        self.join_siblings();
        siblings.withdraw(|address| address != http);
        self.listening_on_tcp.cancel();
        // A probe of a shared address must not be told that this process is stopping.
        if tokio::task::spawn_blocking(move || siblings.take_listener(http)).await.is_ok_and(|shared| shared.is_some())
        {
            self.frontend.siblings.withdraw(|_| true);
            self.serving_http.cancel();
        }
    }

    /// Serves until the clients have left or have given up their backends, or a plain stop is asked for. Returns false
    /// if the time has run out first.
    async fn wait_for_departures(&self) -> bool {
        let (began, limit, frontend) = (Instant::now(), self.config().listen.wait_timeout, &self.frontend);
        let keeps_port = !self.listening_on_tcp.is_cancelled();
        while began.elapsed() < limit {
            let (mode, routes) = (self.mode(), frontend.directory().all_routes());
            // Whoever had connected when the port was closed is still let in.
            let has_all_logins = began.elapsed() >= SHORT_WAIT && (keeps_port || frontend.logins.pending() == 0);
            if has_all_logins || mode != StopMode::WaitForClients {
                frontend.clients.close();
            }
            if mode == StopMode::Drain || frontend.clients.is_closed() && frontend.clients.count_of_pools() == 0 {
                return true;
            }
            for route in &routes {
                route.pool.wind_down(frontend.clients.count_of_route(route.of_clients()));
                if mode == StopMode::WaitForServers {
                    self.dismiss_those_without_backend(route);
                }
            }
            sleep(WAIT_POLL).await;
        }
        false
    }

    /// A client that keeps its backend between transactions, in session mode or through a pin, may stay.
    fn dismiss_those_without_backend(&self, route: &Arc<Route>) {
        let (snapshot, is_session) = (route.pool.snapshot(), route.protocol.mode() == Mode::Session);
        let holders = snapshot.connections.iter().filter_map(|open| Some((open.borrower.as_ref()?.id, open.pin)));
        let pins: HashMap<_, _> = holders.collect();
        for client in self.frontend.clients.of_route(route) {
            let activity = client.activity(snapshot.taken_at);
            match pins.get(&client.id) {
                Some(pin) if is_session || pin.is_some() => {}
                // A transaction may end, even if its BEGIN was deferred and it has no backend yet.
                None if activity.state == ClientState::Waiting && activity.transaction.is_none() => {
                    client.signals.send(Signal::DRAIN | Signal::KILL);
                }
                _ => client.signals.send(Signal::DRAIN),
            }
        }
    }

    pub async fn stop(&self) {
        info!(mode = self.mode().label(), "stopping");
        self.for_process(systemd::tell_stopping);
        let (config, directory) = (self.config(), self.frontend.directory());
        sleep(config.listen.drain_delay).await;
        // The port stays open for cancels, unless a successor may want it. Replicas pass cancels on through it.
        let (mode, has_peers) = (self.mode(), !config.listen.rules.peers.is_empty());
        if config.listen.reuse_port || mode != StopMode::Drain && !has_peers {
            self.leave_port().await;
        }
        if config.listen.reuse_port && mode == StopMode::Drain {
            self.listening.cancel();
            sleep(SHORT_WAIT).await;
        }
        let is_in_time = mode == StopMode::Drain || self.wait_for_departures().await;
        let limit = if is_in_time { config.listen.drain_timeout } else { LAST_GRACE };
        if timeout(limit, self.frontend.clients.drain()).await.is_err() {
            warn!("ending the transactions that are still open at drain_timeout");
        }
        self.listening.cancel();
        self.drained.cancel();
        directory.on_demand.close();
        let routes = directory.all_routes();
        routes.iter().for_each(|route| route.pool.stop());
        self.password_watchers.lock().clear();
        self.vaults.running().iter().for_each(|vault| vault.begin_closing());
        for client in self.frontend.clients.all() {
            client.borrower.signals.send(Signal::DRAIN | Signal::KILL);
        }
        self.wait_for(&self.pools.running, "the database did not close every backend").await;
        routes.iter().for_each(|route| route.pool.credentials().close());
        self.wait_for(&self.pools.brokers, "Vault did not revoke every lease; the rest will run out by themselves")
            .await;
        self.vaults.running().iter().for_each(|vault| vault.stop());
        self.wait_for(&self.vaults.sessions, "Vault did not revoke every token; the rest will run out by themselves")
            .await;
        self.console_sessions.close();
        timeout(SHORT_WAIT, self.console_sessions.wait()).await.ok();
        info!("stopped");
    }

    /// A thousand leases take longer than one step to revoke. Tasks and leases are finite, so this ends.
    async fn wait_for(&self, tasks: &TaskTracker, otherwise: &str) {
        let progress = || (tasks.len(), self.vaults.running().iter().map(|vault| vault.leases_revoked()).sum::<u64>());
        tasks.close();
        let (mut seen, mut seen_at) = (progress(), Instant::now());
        while timeout(SHORT_WAIT, tasks.wait()).await.is_err() {
            let latest = progress();
            if latest != seen {
                (seen, seen_at) = (latest, Instant::now());
            } else if seen_at.elapsed() >= STEP_TIMEOUT {
                return warn!("{otherwise}");
            }
        }
    }
}
