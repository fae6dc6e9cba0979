//! Helpers that start real servers on loopback, one set for each test.
//!
//! A test starts a `Postgres`, a `Vault` if it needs one, and a `Pooler`. It then talks to the pooler with a
//! `wire::Client`, or starts a `Mysql` and uses a `mysql_wire::Client`.
//! `TcpProxy` and `Gateway` inject faults, and `compare` checks replies against a direct connection.

pub mod audit;
pub mod certificates;
pub mod comparison;
pub mod database;
pub mod diagnosis;
pub mod gateway;
pub mod http;
pub mod load;
pub mod mysql;
pub mod mysql_wire;
pub mod pooler;
pub mod postgres;
pub mod replicas;
pub mod slow_link;
pub mod tcp_proxy;
pub mod tokens;
pub mod transfers;
pub mod vault;
pub mod wire;

use std::{
    fs,
    net::TcpListener,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::{Child, Command},
    sync::{
        LazyLock,
        atomic::{AtomicU32, Ordering},
    },
    thread::sleep,
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

/// Only a test that is failing ever waits this long.
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(40);

pub fn project_file(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// Returns a command for one of PostgreSQL's programs, Vault or Python. They are fetched on first use.
pub fn tool(name: &str) -> Command {
    static FOLDER: LazyLock<PathBuf> =
        LazyLock::new(|| run(&mut Command::new(project_file("scripts/tools.sh"))).trim().into());
    let mut command = Command::new(FOLDER.join(name));
    command.env_clear().env("PATH", "/usr/bin:/bin").env("LANG", "C.UTF-8");
    command
}

/// Runs the command and returns its output. The test fails if the command does.
pub fn run(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "{command:?}: {}\n{stdout}{stderr}", output.status);
    stdout.into_owned()
}

#[track_caller]
pub fn wait_for(what: &str, condition: impl FnMut() -> bool) {
    wait_within(WAIT_TIMEOUT, what, condition);
}

/// Waits with a limit of its own, for a deadline that the product promises.
#[track_caller]
pub fn wait_within(limit: Duration, what: &str, mut condition: impl FnMut() -> bool) {
    let began = Instant::now();
    loop {
        let is_last_attempt = began.elapsed() > limit;
        if condition() {
            return;
        }
        assert!(!is_last_attempt, "waited {limit:?} in vain for {what}");
        sleep(Duration::from_millis(25));
    }
}

/// Returns a port below the ephemeral range, so that no outgoing connection takes it first.
///
/// The port after it is never given out, since Vault takes that too, for its cluster listener.
pub fn free_port() -> u16 {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    loop {
        let port = 20_000 + ((std::process::id() % 12 * 1000 + TAKEN.fetch_add(2, Ordering::Relaxed)) % 12_000) as u16;
        if TcpListener::bind(("127.0.0.1", port)).is_ok() {
            return port;
        }
    }
}

/// Creates a temporary folder that anyone may write to, because PostgreSQL may run as another user.
pub fn folder() -> TempDir {
    let folder = tempfile::Builder::new().prefix("leasepool-").tempdir_in("/tmp").unwrap();
    fs::set_permissions(folder.path(), fs::Permissions::from_mode(0o777)).unwrap();
    folder
}

/// Replaces a file atomically.
pub fn replace_file(path: &Path, text: &str) {
    let temporary = path.with_extension("draft");
    fs::write(&temporary, text).unwrap();
    fs::rename(temporary, path).unwrap();
}

/// A child process that is stopped when this is dropped.
pub struct Process {
    pub child: Child,
    stop_signal: Signal,
}

impl Process {
    pub fn spawn(command: &mut Command, stop_signal: Signal) -> Self {
        Self { child: command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}")), stop_signal }
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.child.try_wait().unwrap().is_none() {
            self.signal(self.stop_signal);
            self.child.wait().unwrap();
        }
    }
}

pub fn print_log_tail(what: &str, log: &str) {
    let lines: Vec<_> = log.lines().collect();
    eprintln!("{what} ends:\n{}", lines[lines.len().saturating_sub(8)..].join("\n"));
}

/// Runs its function when it is dropped, so that a failing test still ends the threads of its scope.
pub struct OnDrop<F: FnMut()>(pub F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}

/// Returns the JSON object `base`, with the fields of `changes`.
pub fn merged(mut base: Value, changes: Value) -> Value {
    base.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    base
}
