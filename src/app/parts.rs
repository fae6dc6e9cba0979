//! The pools, brokers and Vault login that a config describes.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use tokio::runtime::Handle;

use crate::{
    admin::Observed,
    config::{self, Config, Credentials},
    credentials::{Broker, Source, vault::Vault},
    net::tls::Acceptor,
    pool::Pool,
    postgres::{Connector, Door, Route, Users},
    telemetry::Scrape,
};

pub struct Parts {
    pub door: Arc<Door>,
    pub vault: Option<Arc<Vault>>,
    pub is_stopping: AtomicBool,
}

impl Parts {
    /// TLS handshakes run on `handshakes`.
    pub fn new(config: &Config, handshakes: Option<&Handle>) -> io::Result<Self> {
        let vault = config.vault.clone().map(Vault::new).transpose()?;
        let routes = config.pools.iter().map(|pool| Arc::new(route(pool, vault.as_ref()))).collect();
        let users = Users::new(config.users.iter().map(|user| user.rules.clone()))?;
        let tls = config
            .listen
            .tls
            .clone()
            .zip(handshakes)
            .map(|(files, runtime)| Acceptor::new(files, runtime.clone()))
            .transpose()?;
        Ok(Self {
            door: Door::new(routes, users, tls, config.listen.rules.clone()),
            vault,
            is_stopping: AtomicBool::new(false),
        })
    }
}

fn route(config: &config::Pool, vault: Option<&Arc<Vault>>) -> Route {
    let broker = Broker::new(&config.name, config.url.clone(), source(config, vault), config.credential_rules.clone());
    let connector = Connector::new(&config.database, config.role.as_deref(), config.settings.clone());
    let pool = Pool::new(&config.name, connector, broker, config.limits.clone(), config.size_from_secret);
    Route::new(&config.database, pool, config.rules.clone())
}

pub fn source(config: &config::Pool, vault: Option<&Arc<Vault>>) -> Source {
    match (&config.credentials, vault) {
        (Credentials::Vault { path }, Some(vault)) => Source::Vault { vault: vault.clone(), path: path.clone() },
        (Credentials::File(path), _) => Source::File(path.clone()),
        _ => Source::Fixed,
    }
}

impl Observed for Parts {
    fn report(&self, scrape: &mut Scrape) {
        self.door.report(scrape);
        self.vault.iter().for_each(|vault| vault.report(scrape));
    }

    fn readiness(&self) -> Result<(), &'static str> {
        if self.is_stopping.load(Ordering::Relaxed) {
            return Err("stopping");
        }
        if !self.door.users.are_all_read() {
            return Err("some users' passwords have not been read yet");
        }
        self.door.routes.iter().any(|route| route.pool.can_serve()).then_some(()).ok_or("no pool can open a backend")
    }
}
