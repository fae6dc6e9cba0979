//! Stops in order, so that nothing ends while something else depends on it: clients, backends, leases, and then tokens.

use std::time::{Duration, Instant};

use tokio::time::{sleep, timeout};
use tokio_util::task::TaskTracker;
use tracing::{info, warn};

use super::{state::App, systemd};
use crate::pool::Signal;

/// How long each step waits for a database or Vault while nothing gets done.
const STEP_TIMEOUT: Duration = Duration::from_secs(5);
/// This is enough for a client that has just been accepted to log in, or for the console to send its last error.
const SHORT_WAIT: Duration = Duration::from_millis(500);

impl App {
    pub async fn stop(&self) {
        info!("stopping");
        self.for_process(systemd::tell_stopping);
        let (config, directory) = (self.config(), self.frontend.directory());
        sleep(config.listen.drain_delay).await;
        // Unless a successor may be taking the port, the listeners stay, so that what is draining can be cancelled.
        if config.listen.reuse_port {
            self.listening.cancel();
            sleep(SHORT_WAIT).await;
        }
        if timeout(config.listen.drain_timeout, self.frontend.clients.drain()).await.is_err() {
            warn!("ending the transactions that are still open at drain_timeout");
        }
        self.listening.cancel();
        self.drained.cancel();
        directory.routes().for_each(|route| route.pool.stop());
        self.password_watchers.lock().clear();
        self.vault.get().iter().for_each(|vault| vault.begin_closing());
        for client in self.frontend.clients.all() {
            client.borrower.signals.send(Signal::DRAIN | Signal::KILL);
        }
        self.wait_for(&self.pools.running, "the database did not close every backend").await;
        directory.routes().for_each(|route| route.pool.credentials().close());
        self.wait_for(&self.pools.brokers, "Vault did not revoke every lease; the rest will run out by themselves")
            .await;
        self.vault.get().iter().for_each(|vault| vault.stop());
        self.wait_for(&self.vault_session, "Vault did not revoke every token; the rest will run out by themselves")
            .await;
        self.console_sessions.close();
        timeout(SHORT_WAIT, self.console_sessions.wait()).await.ok();
        info!("stopped");
    }

    /// A thousand leases take longer than one step to revoke. Tasks and leases are finite, so this ends.
    async fn wait_for(&self, tasks: &TaskTracker, otherwise: &str) {
        let progress = || (tasks.len(), self.vault.get().map(|vault| vault.leases_revoked()));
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
