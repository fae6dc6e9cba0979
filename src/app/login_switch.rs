//! Moves a pool to the login that a reload gives it, but only once that login has worked.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};
use tokio_util::sync::{CancellationToken, DropGuard};
use tracing::info;

use super::protocols::AnyPool;
use crate::{
    clock::{self, Backoff},
    config::{CredentialsConfig, PoolConfig},
    credentials::{Conninfo, Subscription, vault::Vault},
    frontend::BackendProfile,
};

const RETRY: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(5));

/// All of a pool's config that decides how its backends log in.
#[derive(Clone, PartialEq)]
pub struct BackendLogin {
    url: Conninfo,
    credentials: CredentialsConfig,
    vault: Option<Arc<Vault>>,
    pub per_connection: bool,
    profile: BackendProfile,
}

impl BackendLogin {
    pub fn of(pool: &PoolConfig, vault: Option<&Arc<Vault>>) -> Self {
        Self {
            url: pool.url.clone(),
            credentials: pool.credentials.clone(),
            vault: vault.cloned(),
            per_connection: pool.credential_rules.per_connection,
            profile: pool.profile.clone(),
        }
    }

    pub fn has_source_of(&self, other: &Self) -> bool {
        (&self.url, &self.credentials, &self.vault, self.per_connection)
            == (&other.url, &other.credentials, &other.vault, other.per_connection)
    }
}

pub struct LoginSwitch {
    pub pool: AnyPool,
    pub in_force: Arc<Mutex<BackendLogin>>,
    pub wanted: BackendLogin,
    /// The new broker, or `None` if the pool keeps its own.
    pub successor: Option<Arc<Subscription>>,
}

/// A switch that is still being tried. Dropping it cancels the switch.
pub struct PendingSwitch {
    /// `None` until the first trial has ended.
    outcome: watch::Receiver<Option<Result<(), String>>>,
    _cancel_on_drop: DropGuard,
}

impl PendingSwitch {
    /// Waits for the first trial login. The future gives false if the switch was cancelled before that.
    pub fn tried(&self) -> impl Future<Output = bool> + use<> {
        let mut outcome = self.outcome.clone();
        async move { outcome.wait_for(Option::is_some).await.is_ok() }
    }

    pub fn error(&self) -> Option<String> {
        self.outcome.borrow().clone()?.err()
    }
}

impl LoginSwitch {
    /// The future tries the new login until it works, and then switches.
    pub fn start(self, trials: Arc<Semaphore>) -> (PendingSwitch, impl Future<Output = ()>) {
        let ((sender, outcome), cancelled) = (watch::channel(None), CancellationToken::new());
        let pending = PendingSwitch { outcome, _cancel_on_drop: cancelled.clone().drop_guard() };
        let cancellation = cancelled.clone();
        let task = async move {
            let (mut retry, mut rng, mut reserves_slot) = (RETRY, fastrand::Rng::new(), true);
            while let Err(cause) = self.try_login(&trials, &mut reserves_slot).await {
                let pool = self.pool.get().handle().name().to_owned();
                let error = format!("pool \"{pool}\" keeps its old login, and keeps trying the new one: {cause}");
                sender.send_replace(Some(Err(error)));
                retry.fail(Instant::now(), &mut rng);
                clock::sleep_until(retry.retry_at()).await;
            }
            // A reload may have come in the very turn in which the trial ended.
            if !cancellation.is_cancelled() {
                self.switch();
                sender.send_replace(Some(Ok(())));
            }
        };
        (pending, async move { cancelled.run_until_cancelled(task).await.unwrap_or_default() })
    }

    async fn try_login(&self, trials: &Semaphore, reserves_slot: &mut bool) -> Result<(), String> {
        let (_turn, pool) = (trials.acquire().await, self.pool.get().handle());
        let broker = self.successor.clone().unwrap_or_else(|| pool.credentials());
        self.pool.try_login(self.wanted.profile.clone(), &broker, reserves_slot).await
    }

    pub fn switch(mut self) {
        let old = std::mem::replace(&mut *self.in_force.lock(), self.wanted.clone());
        let pool = self.pool.get().handle();
        if old.profile != self.wanted.profile {
            self.pool.get().set_profile(self.wanted.profile.clone());
        }
        match self.successor.take() {
            Some(broker) => pool.switch_credentials(broker).close(),
            None => pool.reconnect(),
        }
        self.pool.get().replicas().inspect(|replicas| replicas.follow_credentials());
        info!(pool = pool.name(), "moving to the new login");
    }
}
