//! Wires the other modules together, and starts, reloads and stops them. Only it and `config` name a protocol.
//!
//! [`Pooler::bind`] builds the runtimes, opens the listeners and makes the [`App`], which holds all running state.
//! `reload` then makes that state match the config, at the start as at each reload: `pools` starts and changes pools,
//! and `passwords` watches users' passwords. [`Pooler::run`] gives each listener to its protocol, and `stop` ends
//! everything in order.

mod check;
mod descriptors;
mod login_switch;
mod mysql_listeners;
mod on_demand;
mod passwords;
mod pools;
mod protocols;
mod read_limiter;
mod reload;
mod replicas;
mod sampler;
mod state;
mod stop;
mod systemd;
#[cfg(test)]
mod tests;
mod vaults;

use std::{
    io,
    net::SocketAddr,
    num::NonZeroUsize,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

pub use check::check_connections;
use pools::Runtimes;
use state::App;
use tokio::{
    net::TcpListener,
    runtime::{Builder, Runtime},
    signal::unix::{SignalKind, signal},
    sync::{mpsc, oneshot},
};
use tracing::info;

use crate::{
    admin::{self, PoolerHandle, StopMode},
    clock::Timers,
    config::Config,
    frontend::{self, Restriction},
    net::{self, Endpoint, Listener, Siblings},
    postgres::{self, DEFAULT_LISTEN_PORT},
    telemetry::logs::DroppedLines,
};

/// How long a stop waits for a stuck audit file.
const AUDIT_FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

/// A pooler whose sockets are bound. Several can live in one process.
///
/// It has runtimes of its own and blocks on them, so using it from within an async task panics.
pub struct Pooler {
    app: Arc<App>,
    listeners: Vec<Listener>,
    http: TcpListener,
    /// Runs clients and pools.
    relay: Runtime,
    /// Runs Vault, brokers, reloads, the console and HTTP, so that they can never hold up a query.
    control: Runtime,
    /// Keeps the relay's timers.
    timers: Runtime,
    /// Runs clients' TLS handshakes, if there are any.
    handshakes: Option<Runtime>,
}

impl Pooler {
    /// Opens the listeners. Nothing is served until it is run.
    pub fn bind(config: Config, workers: NonZeroUsize) -> io::Result<Self> {
        let mut relay = if workers.get() == 1 { Builder::new_current_thread() } else { Builder::new_multi_thread() };
        let relay = relay.worker_threads(workers.get()).thread_name("relay").enable_all().build()?;
        let control = Builder::new_current_thread().enable_all().build()?;
        let (listen, address) = (&config.listen, config.http.address);
        let siblings = Arc::new(Siblings::new(&listen.addresses));
        let sharing = listen.reuse_port.then_some(&*siblings);
        let listeners = relay.block_on(async {
            Listener::bind_all(&listen.addresses, sharing, postgres::socket_path, DEFAULT_LISTEN_PORT)
        })?;
        let http = control.block_on(async { net::listen_tcp(address, sharing) });
        let http = http.map_err(|error| io::Error::other(format!("cannot serve HTTP on {address}: {error}")))?;
        let for_tls = || Builder::new_multi_thread().worker_threads(workers.get()).thread_name("tls").build();
        let handshakes = listen.tls.is_some().then(for_tls).transpose()?;
        let timers = Builder::new_multi_thread().worker_threads(1).thread_name("timers").enable_time().build()?;
        let [relay_handle, control_handle, timers_handle] = [&relay, &control, &timers].map(|own| own.handle().clone());
        let runtimes = Runtimes { relay: relay_handle, control: control_handle, timers: Timers(timers_handle) };
        let app = App::new(config, runtimes, handshakes.as_ref().map(Runtime::handle), siblings)?;
        Ok(Self { app, listeners, http, relay, control, timers, handshakes })
    }

    pub(crate) fn reporting(self, dropped_lines: DroppedLines) -> Self {
        self.app.dropped_lines.set(dropped_lines).ok();
        self
    }

    /// Where PostgreSQL's clients connect.
    pub fn endpoints(&self) -> io::Result<Vec<Endpoint>> {
        self.listeners.iter().map(Listener::endpoint).collect()
    }

    /// Where MariaDB's and MySQL's clients connect. It is empty if there is no pool for them.
    pub fn mysql_endpoints(&self) -> Vec<Endpoint> {
        self.app.mysql_listeners.endpoints.get().cloned().unwrap_or_default()
    }

    /// Where metrics, health and the page are served.
    pub fn http_address(&self) -> io::Result<SocketAddr> {
        self.http.local_addr()
    }

    /// Serves until SIGTERM or SIGINT, and reloads on SIGHUP. SIGUSR1 pauses every pool, and SIGUSR2 resumes.
    ///
    /// It changes process-wide state: it also raises the limit on open files, and reports to systemd.
    pub fn run_until_signal(self) -> io::Result<()> {
        self.app.owns_process.store(true, Ordering::Relaxed);
        descriptors::raise_limit(&self.app.config());
        self.app.apportion_descriptors();
        self.relay.spawn(systemd::feed_watchdog());
        let (stop, stops) = mpsc::channel(2);
        let listen_for = |kind| {
            let _context = self.control.enter();
            signal(kind)
        };
        for kind in [SignalKind::terminate(), SignalKind::interrupt()] {
            let (mut signals, stop, app) = (listen_for(kind)?, stop.clone(), self.app.clone());
            self.control.spawn(async move {
                let mut is_first_term = kind == SignalKind::terminate();
                while signals.recv().await.is_some() {
                    match app.config().listen.on_sigterm {
                        mode if mode != StopMode::Drain && std::mem::take(&mut is_first_term) => app.shut_down(mode),
                        _ => stop.send(()).await.unwrap_or_default(),
                    }
                }
            });
        }
        let (mut hangups, app) = (listen_for(SignalKind::hangup())?, self.app.clone());
        self.control.spawn(async move {
            while hangups.recv().await.is_some() {
                drop(app.reload_file());
            }
        });
        for (kind, pauses) in [(SignalKind::user_defined1(), true), (SignalKind::user_defined2(), false)] {
            let (mut signals, frontend) = (listen_for(kind)?, self.app.frontend.clone());
            self.control.spawn(async move {
                while signals.recv().await.is_some() {
                    info!("{} every pool on a signal", if pauses { "pausing" } else { "resuming" });
                    let directory = frontend.directory();
                    directory.on_demand.restrict(Restriction::Paused, None, pauses);
                    for route in directory.all_routes() {
                        if pauses { route.pool.pause() } else { route.pool.resume() }
                    }
                }
            });
        }
        self.run(stops)
    }

    /// Serves until the first message or SHUTDOWN, and then stops in good order. A second message stops it at once.
    ///
    /// It also stops, with an error, if a task dies that it cannot work without.
    pub fn run(self, mut stops: mpsc::Receiver<()>) -> io::Result<()> {
        let endpoints = self.endpoints()?;
        self.app
            .endpoints
            .get_or_init(|| endpoints)
            .iter()
            .for_each(|endpoint| info!(address = %endpoint, "listening"));
        info!(workers = self.relay.metrics().num_workers(), "relaying");
        info!(address = %self.http_address()?, "serving metrics");
        let Self { app, listeners, http, relay, control, timers: _timers, handshakes: _handshakes } = self;

        let supervisor = &app.supervisor;
        app.serve_mysql();
        for listener in listeners {
            let server = app.postgres.clone();
            let spawn_client = move |stream, peer| server.spawn_client(stream, peer);
            let closing = app.closing_of(&listener);
            relay.spawn(supervisor.watch(frontend::accept(listener, closing, spawn_client)));
        }
        if app.config().listen.reuse_port {
            app.join_siblings();
        }
        control.spawn(supervisor.watch(app.clone().watch_auth_file()));
        control.spawn(supervisor.watch(passwords::watch_certificates(app.frontend.clone())));
        control.spawn(supervisor.watch(sampler::sample_pools(app.clone())));
        control.spawn(
            app.serving_http.clone().run_until_cancelled_owned(supervisor.watch(admin::serve_http(http, app.clone()))),
        );

        let (finished, is_finished) = oneshot::channel::<()>();
        let relay_thread = std::thread::Builder::new().name("relay".into()).spawn(move || {
            relay.block_on(is_finished).ok();
            relay.shutdown_background();
        })?;
        app.for_process(systemd::tell_ready);
        let outcome = control.block_on(async {
            let second_message = async {
                stops.recv().await;
                app.shut_down(StopMode::Drain);
                stops.recv().await
            };
            let orderly = async {
                if app.stopping.run_until_cancelled(supervisor.failure()).await.is_some() {
                    app.shut_down(StopMode::Drain);
                }
                app.stop().await;
            };
            tokio::select! {
                () = orderly => match supervisor.has_failed() {
                    true => Err(io::Error::other("stopped because a task died")),
                    false => Ok(()),
                },
                Some(()) = second_message => Err(io::Error::other("stopped at once; leases that are left will run out by themselves")),
            }
        });
        drop(finished);
        relay_thread.join().map_err(|_| io::Error::other("the relay thread panicked"))?;
        control.shutdown_background();
        app.frontend.directory().all_routes().iter().for_each(|route| route.pool.credentials().broker.abandon_leases());
        app.frontend.audit.finish(AUDIT_FLUSH_TIMEOUT);
        outcome
    }
}
