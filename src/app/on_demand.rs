//! Starts the pools that clients ask for, and keeps them in step with the config.

use std::sync::Arc;

use super::state::App;
use crate::{
    config::Config,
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
        let config = self.config().pool(&key.entry).and_then(|template| template.instance(key, name));
        let config = config.ok_or_else(|| Rejection::unknown_database(&key.database))?;
        Ok(self.pools.start(&config, self.vault.get(), Some(login.clone())))
    }

    fn forget(&self, name: &str) {
        self.pools.forget(name);
    }
}

impl App {
    /// Applies the config to the pools that were made on demand, and returns those that it has removed.
    pub(super) fn reconfigure_on_demand(&self, config: &Config) -> Vec<Arc<Route>> {
        self.frontend.directory().on_demand.retain(|key, route, is_in_use| {
            let name = route.pool.name();
            let new = config.pool(&key.entry).and_then(|template| template.instance(key, name));
            let new =
                new.filter(|new| self.pools.protocol_of(name) == Some(new.protocol) && !runs_from_start(config, name));
            // An empty pool is not worth a trial login, which fails for good if its database has been dropped.
            let new = new.filter(|new| is_in_use || !route.pool.is_empty() || !self.pools.has_other_login(new));
            new.inspect(|new| self.pools.reconfigure(route, new, self.vault.get())).is_some()
        })
    }
}
