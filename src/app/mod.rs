//! The only wiring: runtimes, start and stop.

mod check;
mod descriptors;
mod parts;
mod refresh;

use std::{
    io,
    net::SocketAddr,
    num::NonZeroUsize,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

pub use check::check_connections;
use parts::Parts;
use tokio::{
    net::TcpListener,
    runtime::{Builder, Runtime},
    signal::unix::{SignalKind, signal},
    sync::{mpsc, oneshot},
    task::JoinSet,
    time::{sleep, timeout},
};
use tracing::{info, warn};

use crate::{
    admin,
    config::Config,
    net::{Endpoint, Listener},
};

/// How long each step of a stop may wait for PostgreSQL or Vault.
const STOP_STEP: Duration = Duration::from_secs(5);

/// A pooler whose sockets are bound. Several can live in one process.
pub struct Pooler {
    config: Config,
    parts: Arc<Parts>,
    listeners: Vec<Listener>,
    http: TcpListener,
    /// Runs clients and pools.
    relay: Runtime,
    /// Runs Vault, brokers and HTTP, so that they can never hold up a query.
    control: Runtime,
    /// Runs clients' TLS handshakes, if there are any.
    handshakes: Option<Runtime>,
}

impl Pooler {
    pub fn bind(config: Config, workers: NonZeroUsize) -> io::Result<Self> {
        descriptors::raise_limit(&config);
        let mut relay = if workers.get() == 1 { Builder::new_current_thread() } else { Builder::new_multi_thread() };
        let relay = relay.worker_threads(workers.get()).thread_name("relay").enable_all().build()?;
        let control = Builder::new_current_thread().enable_all().build()?;
        let listeners = relay.block_on(async { Listener::bind_all(&config.listen.addresses) })?;
        let http = control.block_on(TcpListener::bind(config.http));
        let http = http.map_err(|error| io::Error::other(format!("cannot serve HTTP on {}: {error}", config.http)))?;
        let handshakes = config
            .listen
            .tls
            .as_ref()
            .map(|_| Builder::new_multi_thread().worker_threads(workers.get()).thread_name("tls").build());
        let handshakes = handshakes.transpose()?;
        let parts = Arc::new(Parts::new(&config, handshakes.as_ref().map(Runtime::handle))?);
        Ok(Self { config, parts, listeners, http, relay, control, handshakes })
    }

    pub fn endpoints(&self) -> io::Result<Vec<Endpoint>> {
        self.listeners.iter().map(Listener::endpoint).collect()
    }

    pub fn http_address(&self) -> io::Result<SocketAddr> {
        self.http.local_addr()
    }

    /// Serves until SIGTERM or SIGINT.
    pub fn run_until_signal(self) -> io::Result<()> {
        let (stop, stops) = mpsc::channel(2);
        for kind in [SignalKind::terminate(), SignalKind::interrupt()] {
            let (mut signals, stop) = (self.control.block_on(async { signal(kind) })?, stop.clone());
            self.control.spawn(async move { while signals.recv().await.is_some() && stop.send(()).await.is_ok() {} });
        }
        let mut hangups = self.control.block_on(async { signal(SignalKind::hangup()) })?;
        self.control.spawn(async move {
            while hangups.recv().await.is_some() {
                warn!("SIGHUP is ignored; a change of config needs a restart");
            }
        });
        self.run(stops)
    }

    /// Serves until the first message, and then stops in good order. A second message stops it at once.
    pub fn run(self, mut stops: mpsc::Receiver<()>) -> io::Result<()> {
        self.endpoints()?.iter().for_each(|endpoint| info!(address = %endpoint, "listening"));
        info!(address = %self.http_address()?, "serving metrics");
        let Self { config, parts, listeners, http, relay, control, handshakes: _handshakes } = self;

        let mut tasks = Tasks::default();
        for listener in listeners {
            tasks.accepting.spawn_on(parts.door.clone().accept_from(listener), relay.handle());
        }
        for route in &parts.door.routes {
            tasks.pools.spawn_on(route.pool.clone().run(), relay.handle());
            tasks.brokers.spawn_on(route.pool.broker().clone().run(), control.handle());
        }
        parts.vault.iter().for_each(|vault| drop(tasks.vault.spawn_on(vault.clone().run(), control.handle())));
        for user in &config.users {
            if let Some((known, source)) = parts.door.users.get(user.rules.name.as_bytes()).zip(user.password.clone()) {
                control.spawn(refresh::follow_password(known.clone(), source, user.overlap, parts.vault.clone()));
            }
        }
        control.spawn(refresh::follow_certificates(parts.door.clone()));
        control.spawn(admin::serve(http, parts.clone()));

        let (finished, is_finished) = oneshot::channel::<()>();
        let relay_thread = std::thread::Builder::new().name("relay".into()).spawn(move || {
            relay.block_on(is_finished).ok();
            relay.shutdown_background();
        })?;
        let outcome = control.block_on(async {
            stops.recv().await;
            tokio::select! {
                () = tasks.stop(&config, &parts) => Ok(()),
                Some(()) = stops.recv() => Err(io::Error::other("stopped at once; leases that are left will run out by themselves")),
            }
        });
        drop(finished);
        relay_thread.join().map_err(|_| io::Error::other("the relay thread panicked"))?;
        control.shutdown_background();
        outcome
    }
}

#[derive(Default)]
struct Tasks {
    accepting: JoinSet<()>,
    pools: JoinSet<()>,
    brokers: JoinSet<()>,
    vault: JoinSet<()>,
}

impl Tasks {
    /// Each layer goes only once the one that depends on it has: clients, backends, leases, tokens.
    async fn stop(mut self, config: &Config, parts: &Parts) {
        info!("stopping");
        parts.is_stopping.store(true, Ordering::Relaxed);
        sleep(config.listen.drain_delay).await;
        // The listeners stay, because a transaction that is draining may still be cancelled.
        if timeout(config.listen.drain_timeout, parts.door.drain()).await.is_err() {
            warn!("ending the transactions that are still open at drain_timeout");
        }
        self.accepting.shutdown().await;
        parts.door.routes.iter().for_each(|route| route.pool.stop());
        wait_for(self.pools, "PostgreSQL did not close every backend").await;
        parts.door.routes.iter().for_each(|route| route.pool.broker().stop());
        wait_for(self.brokers, "Vault did not revoke every lease; the rest will run out by themselves").await;
        parts.vault.iter().for_each(|vault| vault.stop());
        wait_for(self.vault, "Vault did not revoke every token; the rest will run out by themselves").await;
        info!("stopped");
    }
}

async fn wait_for(tasks: JoinSet<()>, otherwise: &str) {
    if timeout(STOP_STEP, tasks.join_all()).await.is_err() {
        warn!("{otherwise}");
    }
}
