//! All that is running, and what operators may see of it.

use std::{
    collections::HashMap,
    io,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::{runtime::Handle, time::timeout};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{descriptors, pace::Pace, pools::Pools, refresh::Follower};
use crate::{
    admin::{self, Operated, Setting},
    clock::Timers,
    config::Config,
    credentials::vault::Vault,
    net::{Peer, tls::Acceptor},
    postgres::{Directory, Door, Users},
    supervisor::Supervisor,
    telemetry::{Scrape, logs::DroppedLines},
};

/// A relay under any load takes its turns far more often than this.
const RELAY_PATIENCE: Duration = Duration::from_secs(2);

pub struct Parts {
    pub door: Arc<Door>,
    pub pools: Pools,
    pub vault: OnceLock<Arc<Vault>>,
    pub control: Handle,
    pub config: Mutex<Arc<Config>>,
    pub followers: Mutex<HashMap<String, Follower>>,
    pub password_pace: Arc<Pace>,
    /// Why the last reload refused the file.
    pub file_error: Mutex<Option<String>>,
    pub supervisor: Supervisor,
    pub vault_session: TaskTracker,
    pub console_sessions: TaskTracker,
    /// Cancelled when a stop begins, and when its clients are gone.
    pub stopping: CancellationToken,
    pub drained: CancellationToken,
    pub owns_process: AtomicBool,
    /// Absent where the program that embeds the pooler does the logging.
    pub dropped_lines: OnceLock<DroppedLines>,
    started_at: Instant,
    has_read_passwords: AtomicBool,
}

impl Parts {
    /// Nothing happens until the runtimes are driven. TLS handshakes run on `handshakes`.
    pub fn new(
        config: Config,
        relay: &Handle,
        control: &Handle,
        timers: Timers,
        handshakes: Option<&Handle>,
    ) -> io::Result<Arc<Self>> {
        let tls =
            config.listen.tls.clone().zip(handshakes).map(|(files, runtime)| Acceptor::new(files, runtime.clone()));
        let empty = Directory { routes: Vec::new(), users: Users::none()?, rules: config.listen.rules.clone() };
        let (door, at_console) = Door::new(empty, tls.transpose()?, timers.clone());
        let (config, supervisor, stopping) = (Arc::new(config), Supervisor::default(), CancellationToken::new());
        let parts = Arc::new(Self {
            door,
            pools: Pools::new(relay.clone(), control.clone(), timers, supervisor.clone(), stopping.clone()),
            vault: OnceLock::new(),
            control: control.clone(),
            config: Mutex::new(config.clone()),
            followers: Mutex::default(),
            password_pace: Arc::default(),
            file_error: Mutex::default(),
            supervisor,
            vault_session: TaskTracker::new(),
            console_sessions: TaskTracker::new(),
            stopping,
            drained: CancellationToken::new(),
            owns_process: AtomicBool::new(false),
            dropped_lines: OnceLock::new(),
            started_at: Instant::now(),
            has_read_passwords: AtomicBool::new(false),
        });
        parts.apply(config)?;
        control.spawn(admin::serve_console(at_console, parts.clone(), parts.console_sessions.clone()));
        Ok(parts)
    }

    /// Does what concerns the whole process, unless the pooler is a guest in another program.
    pub fn for_process(&self, act: impl FnOnce()) {
        if self.owns_process.load(Ordering::Relaxed) {
            act();
        }
    }

    pub fn share_out_descriptors(&self) {
        self.for_process(|| descriptors::share_out(&self.door, self.vault.get().is_some()));
    }

    pub fn config(&self) -> Arc<Config> {
        self.config.lock().clone()
    }
}

impl Operated for Parts {
    fn door(&self) -> &Door {
        &self.door
    }

    fn report(&self, scrape: &mut Scrape) {
        let is_current = self.reload_error().is_none();
        scrape.gauge("build_info", "Always 1.", &[("version", env!("CARGO_PKG_VERSION"))], 1.0);
        scrape.gauge(
            "config_last_reload_successful",
            "0 while the config file is not wholly in force.",
            &[],
            is_current.into(),
        );
        let dropped = self.dropped_lines.get().map_or(0, DroppedLines::count);
        scrape.counter(
            "log_lines_dropped_total",
            "Log lines that came too fast, or found the queue full.",
            &[],
            dropped,
        );
        self.door.report(scrape);
        self.vault.get().iter().for_each(|vault| vault.report(scrape));
    }

    async fn liveness(&self) -> Result<(), &'static str> {
        if self.supervisor.has_failed() {
            return Err("a task has died");
        }
        let turn = timeout(RELAY_PATIENCE, self.pools.relay.spawn(async {})).await;
        turn.map(drop).map_err(|_| "the relay is stuck")
    }

    fn readiness(&self) -> Result<(), &'static str> {
        let directory = self.door.directory();
        if self.stopping.is_cancelled() {
            return Err("stopping");
        }
        // A user that a reload adds must not take every replica out of service.
        if !self.has_read_passwords.load(Ordering::Relaxed) && !directory.users.are_all_read() {
            return Err("some users' passwords have not been read yet");
        }
        self.has_read_passwords.store(true, Ordering::Relaxed);
        directory.routes.iter().any(|route| route.pool.can_serve()).then_some(()).ok_or("no pool can open a backend")
    }

    fn started_at(&self) -> Instant {
        self.started_at
    }

    fn settings(&self) -> Vec<Setting> {
        self.config().describe()
    }

    fn how_to_change(&self, key: &str) -> Option<String> {
        self.config().how_to_change(key)
    }

    fn shows_status_to(&self, peer: Peer) -> bool {
        peer.is_within(&self.config().http.networks)
    }

    fn reload_error(&self) -> Option<String> {
        self.file_error.lock().clone().or_else(|| self.pools.changeover_error())
    }

    fn reload(self: &Arc<Self>) -> impl Future<Output = Result<Vec<&'static str>, String>> + Send {
        self.reload_file()
    }

    fn shut_down(&self) {
        self.stopping.cancel();
    }
}
