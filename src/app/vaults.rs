//! The logins to Vault: that of `[vault]`, and one for each `[vaults.NAME]` that is in use.

use std::{
    collections::BTreeMap,
    io,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio_util::task::TaskTracker;

use super::pools::PoolVaults;
use crate::{
    config::{Config, PoolConfig},
    credentials::vault::Vault,
    supervisor::Supervisor,
    telemetry::{Audit, Scrape},
};

type ByName = BTreeMap<Option<String>, Arc<Vault>>;

#[derive(Default)]
pub struct Vaults {
    configured: Mutex<ByName>,
    /// A login that a reload has removed or changed goes on until the last pool has left it.
    started: Mutex<Vec<Weak<Vault>>>,
    pub sessions: TaskTracker,
}

/// The logins of a config that is not in force yet.
pub struct PreparedVaults(ByName);

impl Vaults {
    /// Keeps each login whose settings have not changed.
    pub fn prepare(&self, config: &Config, audit: &Audit) -> io::Result<PreparedVaults> {
        let vaults = config.vault.iter().chain(&config.vaults).map(|settings| {
            let kept = self.get(&settings.name).filter(|vault| vault.settings() == settings);
            Ok((settings.name.clone(), kept.map_or_else(|| Vault::new(settings.clone(), audit.clone()), Ok)?))
        });
        vaults.collect::<io::Result<_>>().map(PreparedVaults)
    }

    pub fn switch_to(&self, PreparedVaults(vaults): PreparedVaults, runtime: &Handle, supervisor: &Supervisor) {
        let (mut configured, mut started) = (self.configured.lock(), self.started.lock());
        started.retain(|vault| vault.strong_count() > 0);
        for (_, vault) in vaults.iter().filter(|(name, vault)| configured.get(name) != Some(vault)) {
            self.sessions.spawn_on(supervisor.watch(vault.run()), runtime);
            started.push(Arc::downgrade(vault));
        }
        *configured = vaults;
    }

    /// `None` is the name of `[vault]`.
    pub fn get(&self, name: &Option<String>) -> Option<Arc<Vault>> {
        self.configured.lock().get(name).cloned()
    }

    pub fn of_pool(&self, pool: &PoolConfig) -> PoolVaults {
        let of = |pool: &PoolConfig| self.get(pool.credentials.vault()?);
        PoolVaults { own: of(pool), of_replicas: pool.replicas.as_ref().and_then(|replicas| of(&replicas.pool)) }
    }

    pub fn running(&self) -> Vec<Arc<Vault>> {
        self.started.lock().iter().filter_map(Weak::upgrade).collect()
    }

    pub fn report(&self, scrape: &mut Scrape) {
        self.configured.lock().values().for_each(|vault| vault.report(scrape));
    }
}
