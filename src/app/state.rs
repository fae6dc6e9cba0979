//! Everything that a running pooler consists of, and what operators may see of it.

use std::{
    collections::HashMap,
    io,
    path::PathBuf,
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::{runtime::Handle, time::timeout};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    descriptors,
    mysql_listeners::MysqlListeners,
    passwords::PasswordWatcher,
    pools::{Pools, Runtimes},
    read_limiter::ReadLimiter,
    vaults::Vaults,
};
use crate::{
    admin::{ConfigEntry, Console, ConsoleLogin, PoolerHandle, StopMode},
    config::{Config, Protocol},
    frontend::{Directory, Frontend, PoolEntry, PoolFactory, Users},
    mysql::{self, MyServer},
    net::{Endpoint, Peer, Siblings, tls::Acceptor},
    postgres::{self, PgServer},
    supervisor::Supervisor,
    telemetry::{Scrape, logs::DroppedLines},
};

/// A relay under any load takes its turns far more often than this.
const LIVENESS_TIMEOUT: Duration = Duration::from_secs(2);

pub struct App {
    pub frontend: Arc<Frontend>,
    pub postgres: Arc<PgServer>,
    pub mysql: Arc<MyServer>,
    pub mysql_listeners: MysqlListeners,
    pub pools: Pools,
    pub vaults: Vaults,
    pub runtimes: Runtimes,
    pub config: Mutex<Arc<Config>>,
    pub password_watchers: Mutex<HashMap<String, PasswordWatcher>>,
    pub password_reads: Arc<ReadLimiter>,
    /// Why the last reload refused the file.
    pub file_error: Mutex<Option<String>>,
    pub supervisor: Supervisor,
    pub console_sessions: TaskTracker,
    /// Cancelled when a stop begins.
    pub stopping: CancellationToken,
    /// The most urgent kind of stop that has been asked for.
    pub stop_mode: Mutex<Option<StopMode>>,
    /// Cancelled when the listeners must close. Those of TCP may close sooner.
    pub listening: CancellationToken,
    pub listening_on_tcp: CancellationToken,
    pub serving_http: CancellationToken,
    /// Cancelled when the clients have gone during a stop.
    pub drained: CancellationToken,
    pub owns_process: AtomicBool,
    /// Absent where the program that embeds the pooler does the logging.
    pub dropped_lines: OnceLock<DroppedLines>,
    /// Where clients connect. It is set once the listeners are open.
    pub endpoints: OnceLock<Vec<Endpoint>>,
    started_at: Instant,
    has_read_passwords: AtomicBool,
}

impl App {
    /// Nothing happens until the runtimes are driven. TLS handshakes run on `handshakes`.
    pub fn new(
        config: Config,
        runtimes: Runtimes,
        handshakes: Option<&Handle>,
        siblings: Arc<Siblings>,
    ) -> io::Result<Arc<Self>> {
        let tls =
            config.listen.tls.clone().zip(handshakes).map(|(files, runtime)| Acceptor::new(files, runtime.clone()));
        let empty = Directory::new(Users::none()?, config.listen.rules.clone());
        let frontend =
            Frontend::new(empty, tls.transpose()?, runtimes.timers.clone(), runtimes.control.clone(), siblings);
        let listening = CancellationToken::new();
        let (postgres, mut at_console) = PgServer::new(frontend.clone());
        let (mysql, mut at_mysql_console) = MyServer::new(frontend.clone());
        let (config, supervisor, stopping) = (Arc::new(config), Supervisor::default(), CancellationToken::new());
        let app = Arc::new(Self {
            postgres,
            mysql,
            mysql_listeners: MysqlListeners::default(),
            listening_on_tcp: listening.child_token(),
            listening,
            serving_http: CancellationToken::new(),
            stop_mode: Mutex::default(),
            pools: Pools::new(runtimes.clone(), supervisor.clone(), stopping.clone(), &frontend),
            frontend,
            vaults: Vaults::default(),
            runtimes,
            config: Mutex::new(config.clone()),
            password_watchers: Mutex::default(),
            password_reads: Arc::default(),
            file_error: Mutex::default(),
            supervisor,
            console_sessions: TaskTracker::new(),
            stopping,
            drained: CancellationToken::new(),
            owns_process: AtomicBool::new(false),
            dropped_lines: OnceLock::new(),
            endpoints: OnceLock::new(),
            started_at: Instant::now(),
            has_read_passwords: AtomicBool::new(false),
        });
        app.frontend.directory().on_demand.factory.get_or_init(|| Arc::downgrade(&app) as Weak<dyn PoolFactory>);
        app.apply(config)?;
        let for_console = app.clone();
        app.runtimes.control.spawn(async move {
            loop {
                let (console, sessions) = (Console(for_console.clone()), &for_console.console_sessions);
                tokio::select! {
                    Some(session) = at_console.recv() => sessions.spawn(async move { session.serve(&console).await }),
                    Some(session) = at_mysql_console.recv() => sessions.spawn(async move { session.serve(&console).await }),
                    else => break,
                };
            }
        });
        Ok(app)
    }

    /// Does what concerns the whole process, unless another program embeds the pooler.
    pub fn for_process(&self, act: impl FnOnce()) {
        if self.owns_process.load(Ordering::Relaxed) {
            act();
        }
    }

    pub fn apportion_descriptors(&self) {
        self.for_process(|| descriptors::apportion(&self.frontend, self.vaults.sessions.len()));
    }

    pub fn config(&self) -> Arc<Config> {
        self.config.lock().clone()
    }
}

impl PoolerHandle for App {
    fn frontend(&self) -> &Frontend {
        &self.frontend
    }

    fn report(&self, scrape: &mut Scrape) {
        let is_current = self.reload_error().is_none();
        scrape.gauge("build_info", "Always 1.", &[("version", env!("CARGO_PKG_VERSION"))], 1.0);
        let help = "0 while the config file is not wholly in force.";
        scrape.gauge("config_last_reload_successful", help, &[], is_current.into());
        let dropped = self.dropped_lines.get().map_or(0, DroppedLines::count);
        let help = "Log lines that came too fast, or found the queue full.";
        scrape.counter("log_lines_dropped_total", help, &[], dropped);
        self.frontend.report(scrape);
        self.frontend.audit.report(scrape);
        self.vaults.report(scrape);
    }

    async fn liveness(&self) -> Result<(), &'static str> {
        if self.supervisor.has_failed() {
            return Err("a task has died");
        }
        let turn = timeout(LIVENESS_TIMEOUT, self.runtimes.relay.spawn(async {})).await;
        turn.map(drop).map_err(|_| "the relay is stuck")
    }

    fn readiness(&self) -> Result<(), &'static str> {
        let directory = self.frontend.directory();
        if self.stopping.is_cancelled() {
            return Err("stopping");
        }
        if self.frontend.audit.refuses_logins() {
            return Err("the audit trail's queue is full");
        }
        // A user that a reload adds must not take every replica out of service.
        if !self.has_read_passwords.load(Ordering::Relaxed) && !directory.users.are_all_read() {
            return Err("some users' passwords have not been read yet");
        }
        if !self.has_read_passwords.load(Ordering::Relaxed) && directory.users.age_of_keys().is_none() {
            return Err("the keys for some users' tokens have not been read yet");
        }
        self.has_read_passwords.store(true, Ordering::Relaxed);
        // A pool that is made on demand says nothing about the next one, which may be for another database or user.
        let can_serve = |entry: &PoolEntry| entry.route.as_ref().is_none_or(|route| route.pool.can_serve());
        directory.entries().any(can_serve).then_some(()).ok_or("no pool can open a backend")
    }

    fn started_at(&self) -> Instant {
        self.started_at
    }

    /// Someone who has only MySQL pools may have no psql. A socket needs no login, so that is still preferred.
    fn endpoints(&self) -> &[Endpoint] {
        let postgres = self.endpoints.get().map_or(&[][..], Vec::as_slice);
        let has_socket = postgres.iter().any(|endpoint| matches!(endpoint, Endpoint::Unix(_)));
        let has_postgres = self.config().pools.iter().any(|pool| pool.protocol == Protocol::Postgres);
        self.mysql_listeners.endpoints.get().filter(|_| !has_socket && !has_postgres).map_or(postgres, Vec::as_slice)
    }

    fn console_client(&self, login: &ConsoleLogin, command: &str) -> Vec<String> {
        let is_mysql = self.mysql_listeners.endpoints.get().is_some_and(|all| all.contains(&login.endpoint));
        let words = if is_mysql { mysql::client_command } else { postgres::psql_command };
        words(&login.endpoint, login.user.as_deref(), login.database, command)
    }

    fn config_file(&self) -> Option<PathBuf> {
        std::path::absolute(self.config().file()?).ok()
    }

    fn settings(&self) -> Vec<ConfigEntry> {
        self.config().describe()
    }

    fn how_to_change(&self, key: &str) -> Option<String> {
        self.config().how_to_change(key)
    }

    fn shows_status_to(&self, peer: Peer) -> bool {
        peer.is_within(&self.config().http.networks)
    }

    fn reload_error(&self) -> Option<String> {
        self.file_error.lock().clone().or_else(|| self.pools.login_switch_error())
    }

    fn reload(self: &Arc<Self>) -> impl Future<Output = Result<Vec<&'static str>, String>> + Send {
        self.reload_file()
    }

    fn shut_down(&self, mode: StopMode) {
        let mut asked = self.stop_mode.lock();
        *asked = Some(mode).max(*asked);
        self.stopping.cancel();
    }
}
