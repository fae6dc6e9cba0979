//! Starts the pools that clients ask for, and keeps them in step with the config.

use std::sync::Arc;

use super::{pools::PoolVaults, state::App};
use crate::{
    config::{Config, PoolConfig},
    credentials::ClientLogin,
    frontend::{PoolFactory, PoolKey, ProtocolPool, Rejection, Route},
};

fn runs_from_start(config: &Config, name: &str) -> bool {
    config.pool(name).is_some_and(|pool| !pool.settings.is_on_demand)
}

impl PoolFactory for App {
    fn is_name_taken(&self, name: &str) -> bool {
        self.pools.protocol_of(name).is_some() || runs_from_start(&self.config(), name)
    }

    fn start(&self, key: &PoolKey, name: &str, login: &Arc<ClientLogin>) -> Result<Arc<dyn ProtocolPool>, Rejection> {
        let made = self.instance(&self.config(), key, name);
        let (config, vaults) = made.ok_or_else(|| Rejection::unknown_database(&key.database))?;
        Ok(self.pools.start(&config, &vaults, Some(login.clone())))
    }

    fn forget(&self, name: &str) {
        self.pools.forget(name);
    }
}

impl App {
    /// Returns `None` if the config makes no such pool. A name that leads to no `[vaults.NAME]` has none.
    fn instance(&self, config: &Config, key: &PoolKey, name: &str) -> Option<(PoolConfig, PoolVaults)> {
        let pool = config.pool(&key.entry)?.instance(key, name)?;
        let vaults = self.vaults.of_pool(&pool);
        let replicas_need_one = pool.replicas.as_ref().is_some_and(|it| it.pool.credentials.vault().is_some());
        let needed = (pool.credentials.vault().is_some(), replicas_need_one);
        ((vaults.own.is_some(), vaults.of_replicas.is_some()) == needed).then_some((pool, vaults))
    }

    /// Applies the config to the pools that were made on demand, and returns those that it has removed.
    pub(super) fn reconfigure_on_demand(&self, config: &Config) -> Vec<Arc<Route>> {
        self.frontend.directory().on_demand.retain(|key, route, is_in_use| {
            let name = route.pool.name();
            let Some((new, vaults)) = self.instance(config, key, name) else { return false };
            let is_kept = self.pools.protocol_of(name) == Some(new.protocol)
                && !runs_from_start(config, name)
                // An empty pool is not worth a trial login, which fails for good if its database has been dropped.
                && (is_in_use || !route.pool.is_empty() || !self.pools.has_other_login(&new, vaults.own.as_ref()));
            if is_kept {
                self.pools.reconfigure(route, &new, &vaults);
            }
            is_kept
        })
    }
}
