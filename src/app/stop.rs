//! A stop in good order. Each layer goes only once the one that depends on it has: clients, backends, leases, tokens.

use std::time::Duration;

use tokio::time::{sleep, timeout};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tracing::{info, warn};

use super::{parts::Parts, systemd};
use crate::pool::Ring;

/// How long each step may wait for PostgreSQL or Vault.
const STEP: Duration = Duration::from_secs(5);
/// For a client that has just been accepted to log in and begin, or for one at the console to hear the goodbye.
const MOMENT: Duration = Duration::from_millis(500);

impl Parts {
    /// Cancelling `listening` closes the listeners.
    pub async fn stop(&self, listening: CancellationToken) {
        info!("stopping");

        self.for_process(systemd::tell_stopping);
        let (config, routes) = (self.config(), self.door.directory().routes.clone());
        sleep(config.listen.drain_delay).await;
        // Unless a successor may be taking the port, the listeners stay, so that what is draining can be cancelled.
        if config.listen.reuse_port {
            listening.cancel();
            sleep(MOMENT).await;
        }
        if timeout(config.listen.drain_timeout, self.door.drain()).await.is_err() {
            warn!("ending the transactions that are still open at drain_timeout");
        }
        listening.cancel();
        self.drained.cancel();
        routes.iter().for_each(|route| route.pool.stop());
        self.door.clients().iter().for_each(|(_, client)| client.doorbell.ring(Ring::DRAIN | Ring::KILL));
        wait_for(&self.pools.running, "PostgreSQL did not close every backend").await;
        routes.iter().for_each(|route| route.pool.broker().stop());
        wait_for(&self.pools.brokers, "Vault did not revoke every lease; the rest will run out by themselves").await;
        self.vault.get().iter().for_each(|vault| vault.stop());
        wait_for(&self.vault_session, "Vault did not revoke every token; the rest will run out by themselves").await;
        self.console_sessions.close();
        timeout(MOMENT, self.console_sessions.wait()).await.ok();
        info!("stopped");
    }
}

async fn wait_for(tasks: &TaskTracker, otherwise: &str) {
    tasks.close();
    if timeout(STEP, tasks.wait()).await.is_err() {
        warn!("{otherwise}");
    }
}
