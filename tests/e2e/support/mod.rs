//! Real servers on loopback, one set for each test.

pub mod certificates;
pub mod gateway;
pub mod http;
pub mod load;
pub mod pooler;
pub mod postgres;
pub mod shim;
pub mod stage;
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
use tempfile::TempDir;

/// Only a test that is failing ever waits this long.
pub const PATIENCE: Duration = Duration::from_secs(40);

pub fn project_file(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// PostgreSQL's programs, Vault or Python, fetched on first use.
pub fn tool(name: &str) -> Command {
    static FOLDER: LazyLock<PathBuf> =
        LazyLock::new(|| run(&mut Command::new(project_file("scripts/tools.sh"))).trim().into());
    let mut command = Command::new(FOLDER.join(name));
    command.env_clear().env("PATH", "/usr/bin:/bin").env("LANG", "C.UTF-8");
    command
}

/// Returns what it printed, and fails the test if it failed.
pub fn run(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "{command:?}: {}\n{stdout}{stderr}", output.status);
    stdout.into_owned()
}

#[track_caller]
pub fn wait_for(what: &str, condition: impl FnMut() -> bool) {
    wait_within(PATIENCE, what, condition);
}

/// For the deadlines that the product promises.
#[track_caller]
pub fn wait_within(limit: Duration, what: &str, mut condition: impl FnMut() -> bool) {
    let began = Instant::now();
    loop {
        let is_last_chance = began.elapsed() > limit;
        if condition() {
            return;
        }
        assert!(!is_last_chance, "waited {limit:?} in vain for {what}");
        sleep(Duration::from_millis(25));
    }
}

/// Below the range that the kernel hands out, so that no outgoing connection takes it first.
pub fn free_port() -> u16 {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    loop {
        let port = 20_000 + ((std::process::id() % 12 * 1000 + TAKEN.fetch_add(1, Ordering::Relaxed)) % 12_000) as u16;
        if TcpListener::bind(("127.0.0.1", port)).is_ok() {
            return port;
        }
    }
}

/// Open to all, since PostgreSQL may run as another user.
pub fn folder() -> TempDir {
    let folder = tempfile::Builder::new().prefix("leasepool-").tempdir_in("/tmp").unwrap();
    fs::set_permissions(folder.path(), fs::Permissions::from_mode(0o777)).unwrap();
    folder
}

/// Replaces a file in one step, as a careful writer would.
pub fn replace_file(path: &Path, text: &str) {
    let draft = path.with_extension("draft");
    fs::write(&draft, text).unwrap();
    fs::rename(draft, path).unwrap();
}

/// A child that does not outlive its test.
pub struct Process {
    pub child: Child,
    last_signal: Signal,
}

impl Process {
    pub fn spawn(command: &mut Command, last_signal: Signal) -> Self {
        Self { child: command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}")), last_signal }
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.child.try_wait().unwrap().is_none() {
            self.signal(self.last_signal);
            self.child.wait().unwrap();
        }
    }
}

pub fn show_end_of(what: &str, log: &str) {
    let lines: Vec<_> = log.lines().collect();
    eprintln!("{what} ends:\n{}", lines[lines.len().saturating_sub(8)..].join("\n"));
}
