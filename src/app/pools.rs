//! Starts, changes and ends pools, each with its broker.

use std::sync::Arc;

use tokio::runtime::Handle;
use tokio_util::task::TaskTracker;

use crate::{
    clock::Timers,
    config::{self, Credentials},
    credentials::{Broker, Source, vault::Vault},
    pool::Pool,
    postgres::{Connector, Route},
};

pub struct Pools {
    relay: Handle,
    control: Handle,
    timers: Timers,
    pub running: TaskTracker,
    pub brokers: TaskTracker,
}

impl Pools {
    pub fn new(relay: Handle, control: Handle, timers: Timers) -> Self {
        Self { relay, control, timers, running: TaskTracker::new(), brokers: TaskTracker::new() }
    }

    /// Its broker ends once it has.
    pub fn start(&self, config: &config::Pool, vault: Option<&Arc<Vault>>) -> Arc<Route> {
        let broker =
            Broker::new(&config.name, config.url.clone(), source(config, vault), config.credential_rules.clone());
        self.brokers.spawn_on(broker.clone().run(), &self.control);
        let pool = Pool::new(&config.name, Connector::new(config.profile.clone()), broker, config.settings.clone());
        let route = Arc::new(Route::new(&config.profile.database, pool.clone(), config.rules));
        self.running.spawn_on(pool.clone().keep_budget(), &self.control);
        let timers = self.timers.clone();
        let life = async move {
            pool.clone().run(timers).await;
            pool.broker().stop();
        };
        self.running.spawn_on(life, &self.relay);
        route
    }

    /// Keeps the lease unless its source has changed, and the connections unless they would be opened otherwise.
    pub fn change(&self, route: &Route, old: &config::Pool, new: &config::Pool, vault: Option<&Arc<Vault>>) {
        route.set_rules(new.rules);
        route.pool.reconfigure(new.settings.clone());
        if old.profile != new.profile {
            route.set_profile(new.profile.clone());
            route.pool.reconnect();
        }
        if (&old.url, &old.credentials, &old.credential_rules) != (&new.url, &new.credentials, &new.credential_rules) {
            let broker =
                route.pool.broker().successor(new.url.clone(), source(new, vault), new.credential_rules.clone());
            self.brokers.spawn_on(broker.clone().run(), &self.control);
            route.pool.switch_to(broker).stop();
        }
    }
}

pub fn source(config: &config::Pool, vault: Option<&Arc<Vault>>) -> Source {
    match (&config.credentials, vault) {
        (Credentials::Vault { path }, Some(vault)) => Source::Vault { vault: vault.clone(), path: path.clone() },
        (Credentials::File(path), _) => Source::File(path.clone()),
        _ => Source::Fixed,
    }
}
