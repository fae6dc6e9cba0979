//! The real leasepool binary, watched through its logs and metrics.

use std::{
    fs::{self, File},
    process::{Command, ExitStatus, Output},
    sync::OnceLock,
};

use rustix::process::Signal;
use serde_json::Value;
use tempfile::TempDir;

use super::{Process, folder, http, postgres::Postgres, replace_file, wait_for, wire::Client};

/// The password of `app` and `ops` in [`users`].
pub const PASSWORD: &str = "fr0nt-door-pw";

/// Returns the config of two users: `app`, who may use these pools, and `ops`, who is an admin.
pub fn users(pools: &[&str]) -> String {
    format!(
        "[users.app]\npassword = '{PASSWORD}'\npools = {pools:?}\n[users.ops]\npassword = '{PASSWORD}'\nadmin = true\n"
    )
}

pub struct Pooler {
    pub process: Process,
    pub port: u16,
    mysql_port: OnceLock<u16>,
    pub http: String,
    pub folder: TempDir,
}

pub fn binary() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_leasepool"));
    command.env_clear().envs(std::env::vars().filter(|(name, _)| name == "LEASEPOOL_WORKERS"));
    command
}

/// Returns overrides that pick free ports, for a pooler within the test's own process.
pub fn any_ports() -> leasepool::Overrides {
    let mut overrides = leasepool::Overrides::default();
    (overrides.listen, overrides.http) = (vec!["127.0.0.1:0".into()], Some("127.0.0.1:0".into()));
    overrides.mysql_listen = overrides.listen.clone();
    overrides
}

/// Runs `leasepool check` on a config.
pub fn check(config: &str, arguments: &[&str]) -> Output {
    let folder = folder();
    fs::write(folder.path().join("leasepool.toml"), config).unwrap();
    binary().current_dir(folder.path()).args(["check", "--config", "leasepool.toml"]).args(arguments).output().unwrap()
}

impl Pooler {
    /// Starts a pooler with one pool, `shop`, that has fixed credentials and these further keys.
    pub fn for_shop(postgres: &Postgres, keys: &str) -> Self {
        Self::start(&format!("[pools.shop]\n{}\n{keys}", postgres.pool_url()))
    }

    /// Like [`for_shop`](Self::for_shop), and adds [`users`].
    pub fn with_admin(postgres: &Postgres, keys: &str) -> Self {
        Self::start(&format!("{}[pools.shop]\n{}\n{keys}", users(&["shop"]), postgres.pool_url()))
    }

    /// Starts a pooler, and returns once it is ready.
    pub fn start(config: &str) -> Self {
        let pooler = Self::launch(config, |_| {});
        pooler.wait_until_ready();
        pooler
    }

    /// Starts a pooler on free ports, and returns once it listens.
    pub fn launch(config: &str, adjust: impl FnOnce(&mut Command)) -> Self {
        Self::launch_as_configured(config, |command| {
            adjust(command.args(["--listen", "127.0.0.1:0", "--mysql-listen", "127.0.0.1:0", "--http", "127.0.0.1:0"]))
        })
    }

    /// Like [`launch`](Self::launch), but on the addresses that the config gives.
    pub fn launch_as_configured(config: &str, adjust: impl FnOnce(&mut Command)) -> Self {
        let folder = folder();
        fs::write(folder.path().join("leasepool.toml"), config).unwrap();
        let mut command = binary();
        command.arg("run").env("LEASEPOOL_CONFIG", folder.path().join("leasepool.toml"));
        command.args(["--log-format", "json"]);
        adjust(&mut command);
        let process = Process::spawn(command.stderr(File::create(folder.path().join("log")).unwrap()), Signal::KILL);
        let mut pooler = Self { process, port: 0, mysql_port: OnceLock::new(), http: String::new(), folder };
        wait_for("leasepool to listen", || {
            assert!(pooler.process.child.try_wait().unwrap().is_none(), "leasepool has exited");
            !pooler.logged("serving metrics").is_empty()
        });
        let address = |message| pooler.logged(message)[0]["address"].as_str().unwrap().to_owned();
        (pooler.port, pooler.http) =
            (address("listening").rsplit(':').next().unwrap().parse().unwrap(), address("serving metrics"));
        pooler
    }

    /// Waits until the pooler takes MySQL's clients, and returns its port for them.
    pub fn mysql_port(&self) -> u16 {
        *self.mysql_port.get_or_init(|| {
            wait_for("the MySQL listener", || !self.logged("accepting MySQL clients").is_empty());
            let line = &self.logged("accepting MySQL clients")[0];
            line["address"].as_str().unwrap().rsplit(':').next().unwrap().parse().unwrap()
        })
    }

    pub fn wait_until_ready(&self) {
        wait_for("leasepool to be ready", || self.get("/readyz").0 == 200);
    }

    /// Returns the whole log. It first waits for the log thread to sleep, which means that its queue is empty.
    pub fn log(&self) -> String {
        wait_for("the log to be written", || {
            let threads =
                fs::read_dir(format!("/proc/{}/task", self.process.child.id())).into_iter().flatten().flatten();
            let mut states = threads.filter_map(|thread| fs::read_to_string(thread.path().join("stat")).ok());
            !states.any(|stat| stat.contains("(logs) R") || stat.contains("(logs) D"))
        });
        fs::read_to_string(self.folder.path().join("log")).unwrap()
    }

    pub fn logged(&self, message: &str) -> Vec<Value> {
        let log = self.log();
        log.lines()
            .filter_map(|line| serde_json::from_str::<Value>(line).ok())
            .filter(|line| line["message"] == message)
            .collect()
    }

    pub fn get(&self, path: &str) -> (u16, String) {
        let mut reply = http::agent().get(format!("http://{}{path}", self.http)).call().unwrap();
        (reply.status().as_u16(), reply.body_mut().read_to_string().unwrap())
    }

    /// Returns the status, or `None` if the connection fails.
    pub fn try_get(&self, path: &str) -> Option<u16> {
        Some(http::agent().get(format!("http://{}{path}", self.http)).call().ok()?.status().as_u16())
    }

    /// The sum of the series with this name whose labels hold each of `labels` as a value.
    #[track_caller]
    pub fn metric(&self, name: &str, labels: &[&str]) -> f64 {
        let text = self.get("/metrics").1;
        let series =
            text.lines().filter_map(|line| line.strip_prefix("leasepool_")?.strip_prefix(name)?.rsplit_once(' '));
        let wanted = series.filter(|(rest, _)| {
            (rest.is_empty() || rest.starts_with('{'))
                && labels.iter().all(|label| rest.contains(&format!("=\"{label}\"")))
        });
        let values = wanted.map(|(_, value)| value.parse::<f64>().unwrap());
        values.reduce(|sum, value| sum + value).unwrap_or_else(|| panic!("no series {name} {labels:?}"))
    }

    #[track_caller]
    pub fn wait_for_metric(&self, name: &str, labels: &[&str], value: usize) {
        wait_for(&format!("{name} {labels:?} to be {value}"), || self.metric(name, labels) == value as f64);
    }

    pub fn connect(&self, database: &str) -> Client {
        self.connect_with(database, &[])
    }

    pub fn connect_with(&self, database: &str, parameters: &[(&str, &str)]) -> Client {
        self.try_connect(database, parameters).unwrap()
    }

    pub fn try_connect(&self, database: &str, parameters: &[(&str, &str)]) -> Result<Client, super::wire::Reply> {
        Client::try_connect(self.port, &[&[("user", "app"), ("database", database)], parameters].concat(), PASSWORD)
    }

    pub fn log_in(&self, user: &str, password: &str, database: &str) -> Result<Client, super::wire::Reply> {
        Client::try_connect(self.port, &[("user", user), ("database", database)], password)
    }

    /// Logs in as a load balancer would pass a client on, behind this PROXY header.
    pub fn log_in_behind(
        &self,
        header: &[u8],
        user: &str,
        password: &str,
        database: &str,
    ) -> Result<Client, super::wire::Reply> {
        let mut client = Client::open(self.port).unwrap();
        client.send(&[header, &super::wire::startup(0, &[("user", user), ("database", database)])]);
        client.log_in(password).map(|()| client)
    }

    pub fn console(&self) -> Client {
        self.log_in("ops", PASSWORD, "pgbouncer").unwrap()
    }

    pub fn rewrite(&self, config: &str) {
        replace_file(&self.folder.path().join("leasepool.toml"), config);
    }

    /// Rewrites the config, and returns once the pooler has applied or refused it.
    pub fn reload(&self, config: &str) {
        let count = || self.logged("reloaded").len() + self.logged("reload failed").len();
        let before = count();
        self.rewrite(config);
        self.process.signal(Signal::HUP);
        wait_for("the reload", || count() > before);
    }

    pub fn status(&self) -> Value {
        self.get_json("/status")
    }

    pub fn get_json(&self, path: &str) -> Value {
        serde_json::from_str(&self.get(path).1).unwrap()
    }

    /// Waits until the first pool has this diagnosis, and returns the evidence.
    #[track_caller]
    pub fn wait_for_diagnosis(&self, state: &str) -> String {
        let mut diagnosis = Value::Null;
        wait_for(state, || {
            diagnosis = self.status()["pools"][0]["diagnosis"].take();
            diagnosis["state"] == state
        });
        diagnosis["evidence"].as_str().unwrap().to_owned()
    }

    pub fn url(&self, database: &str) -> String {
        format!("postgres://app@127.0.0.1:{}/{database}", self.port)
    }

    /// The pooler's peak resident memory, in MiB.
    pub fn peak_memory(&self) -> usize {
        self.kilobytes("VmHWM:") / 1024
    }

    /// Reads one value from `/proc/PID/status`.
    pub fn kilobytes(&self, key: &str) -> usize {
        let status = fs::read_to_string(format!("/proc/{}/status", self.process.child.id())).unwrap();
        status.lines().find_map(|line| line.strip_prefix(key)).unwrap().trim_end_matches("kB").trim().parse().unwrap()
    }

    pub fn stop(&mut self) -> ExitStatus {
        self.process.signal(Signal::TERM);
        self.exit_status()
    }

    pub fn exit_status(&mut self) -> ExitStatus {
        wait_for("leasepool to exit", || self.process.child.try_wait().unwrap().is_some());
        self.process.child.wait().unwrap()
    }
}

impl Drop for Pooler {
    fn drop(&mut self) {
        let log = self.log();
        if std::thread::panicking() {
            super::print_log_tail("leasepool's log", &log);
        } else {
            assert!(!log.contains("panicked"), "{log}");
        }
    }
}
