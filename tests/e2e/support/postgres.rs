//! A PostgreSQL cluster. It has the roles of `deploy/vault/setup.sql`, and `app`, who owns the database `shop`.

use std::{
    fs::{self, File},
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::{Path, PathBuf},
    process::Command,
    sync::LazyLock,
};

use rustix::process::{Pid, Signal, geteuid, kill_process};
use tempfile::TempDir;

use super::{Process, certificates::Authority, folder, free_port, project_file, run, tool, wait_for, wire::Client};

pub const NOBODY: u32 = 65_534;
pub const APP_PASSWORD: &str = "app-s3cret-pw";
pub const DEFAULT_HBA: &str = "host all all 127.0.0.1/32 scram-sha-256";

pub struct Postgres {
    process: Option<Process>,
    pub port: u16,
    pub folder: TempDir,
}

/// Returns a program that must match the server's version. `POSTGRES_BIN` selects another version's folder.
pub fn server_tool(name: &str) -> Command {
    match std::env::var_os("POSTGRES_BIN") {
        Some(folder) => tool(Path::new(&folder).join(name).to_str().unwrap()),
        None => tool(name),
    }
}

fn unprivileged(name: &str) -> Command {
    let mut command = server_tool(name);
    if geteuid().is_root() {
        command.uid(NOBODY).gid(NOBODY);
    }
    command.current_dir("/tmp");
    command
}

/// Returns a folder named `data` that initdb has filled. A copy of it costs a tenth of another initdb.
fn empty_cluster() -> PathBuf {
    let version = run(server_tool("initdb").arg("--version"));
    let name =
        format!("cluster-{}-{}", version.trim().replace(|next: char| !next.is_alphanumeric(), "_"), geteuid().as_raw());
    let kept = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    if !kept.exists() {
        let (scratch, draft) = (folder(), tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
        let data = scratch.path().join("data");
        run(unprivileged("initdb").args(["--no-sync", "--no-locale", "-E", "UTF8", "-U", "postgres"]).arg(&data));
        run(Command::new("cp").arg("-a").arg(data).arg(draft.path()));
        // Another run of the tests may have been quicker.
        fs::rename(draft.path(), &kept).ok();
    }
    kept.join("data")
}

impl Postgres {
    pub fn start() -> Self {
        let mut server = Self::create();
        server.resume();
        server.set_up();
        server
    }

    /// Starts a server that has a certificate for `localhost`, and trusts `authority` for client certificates.
    pub fn start_with_tls(authority: &Authority) -> Self {
        let mut server = Self::create();
        let data = server.folder.path().join("data");
        let (_, key) = authority.issue(&data, "server", "localhost");
        fs::set_permissions(&key, fs::Permissions::from_mode(0o600)).unwrap();
        if geteuid().is_root() {
            std::os::unix::fs::chown(&key, Some(NOBODY), Some(NOBODY)).unwrap();
        }
        fs::write(data.join("postgresql.auto.conf"), format!("ssl = on\nssl_ca_file = '{}'", authority.file.display()))
            .unwrap();
        server.resume();
        server.set_up();
        server
    }

    /// Starts a streaming replica of this server.
    pub fn replica(&self) -> Self {
        let mut replica = Self { process: None, port: free_port(), folder: folder() };
        run(unprivileged("pg_basebackup")
            .args(["-R", "--no-sync", "-c", "fast", "-U", "postgres", "-p", &self.port.to_string(), "-h"])
            .arg(self.folder.path())
            .arg("-D")
            .arg(replica.folder.path().join("data")));
        replica.resume();
        replica
    }

    /// Changes a setting with `ALTER SYSTEM`, and returns once new sessions have it.
    pub fn set(&self, name: &str, value: &str) {
        self.sql(&format!("ALTER SYSTEM SET {name} = '{value}'"));
        self.sql("SELECT pg_reload_conf()");
        wait_for(name, || self.sql(&format!("SHOW {name}")) == value);
    }

    fn create() -> Self {
        let folder = folder();
        static EMPTY_CLUSTER: LazyLock<PathBuf> = LazyLock::new(empty_cluster);
        run(Command::new("cp").arg("-a").arg(&*EMPTY_CLUSTER).arg(folder.path()));
        let server = Self { process: None, port: free_port(), folder };
        server.write_hba(DEFAULT_HBA);
        server
    }

    fn set_up(&self) {
        run(self
            .psql("postgres")
            .args(["-v", "vault_password=vault-pw", "-f"])
            .arg(project_file("deploy/vault/setup.sql")));
        self.sql(&format!(
            "CREATE ROLE visitor; CREATE ROLE app LOGIN PASSWORD '{APP_PASSWORD}' IN ROLE visitor, orders_owner"
        ));
        self.sql("CREATE DATABASE shop OWNER app");
    }

    pub fn resume(&mut self) {
        let log = File::options().create(true).append(true).open(self.folder.path().join("log")).unwrap();
        let mut command = unprivileged("postgres");
        command.arg("-D").arg(self.folder.path().join("data")).arg("-k").arg(self.folder.path());
        command.args([
            "-h",
            "127.0.0.1",
            "-p",
            &self.port.to_string(),
            "-F",
            "--shared_buffers=32MB",
            "--autovacuum=off",
        ]);
        self.process =
            Some(Process::spawn(command.args(["--wal_level=logical", "--timezone=UTC"]).stderr(log), Signal::QUIT));
        wait_for("PostgreSQL to start", || Client::try_connect(self.port, &[("user", "postgres")], "").is_ok());
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.folder.path().join("log")).unwrap()).into_owned()
    }

    pub fn crash(&mut self) {
        self.process = None;
    }

    pub fn signal(&self, signal: Signal) {
        self.process.as_ref().unwrap().signal(signal);
    }

    /// Stops the server and its backends with SIGSTOP while `observe` runs.
    pub fn while_frozen<T>(&self, observe: impl FnOnce() -> T) -> T {
        struct Frozen(Vec<Pid>);
        impl Drop for Frozen {
            fn drop(&mut self) {
                for pid in &self.0 {
                    kill_process(*pid, Signal::CONT).ok();
                }
            }
        }
        let backends = self.sql("SELECT pid FROM pg_stat_activity WHERE usename <> 'postgres'");
        let backends = backends.lines().filter_map(|pid| Pid::from_raw(pid.parse().unwrap()));
        let frozen = Frozen(backends.chain([Pid::from_child(&self.process.as_ref().unwrap().child)]).collect());
        frozen.0.iter().for_each(|pid| kill_process(*pid, Signal::STOP).unwrap());
        observe()
    }

    fn write_hba(&self, rules: &str) {
        let always = "local all all trust\nlocal replication all trust\nhost all postgres 127.0.0.1/32 trust\nhost all vault 127.0.0.1/32 scram-sha-256";
        fs::write(self.folder.path().join("data/pg_hba.conf"), format!("{always}\n{rules}\n")).unwrap();
    }

    pub fn set_hba(&self, rules: &str) {
        self.write_hba(rules);
        let loaded = self.sql("SELECT pg_conf_load_time()");
        self.sql("SELECT pg_reload_conf()");
        wait_for("the reload", || self.sql("SELECT pg_conf_load_time()") != loaded);
    }

    pub fn socket_directory(&self) -> &Path {
        self.folder.path()
    }

    fn psql(&self, database: &str) -> Command {
        let mut command = tool("psql");
        command.args([
            "-X",
            "-v",
            "ON_ERROR_STOP=1",
            &format!("postgres://postgres@127.0.0.1:{}/{database}", self.port),
        ]);
        command
    }

    pub fn superuser(&self, database: &str) -> Client {
        Client::try_connect(self.port, &[("user", "postgres"), ("database", database)], "").unwrap()
    }

    /// Runs SQL as the superuser, and returns the first column with a line for each row.
    pub fn sql(&self, sql: &str) -> String {
        self.superuser("postgres").value(sql)
    }

    /// The `url` line of a pool that logs in to `shop` as `app`.
    pub fn pool_url(&self) -> String {
        shop_url(&[self.port], "")
    }

    /// Counts the connections to a database, other than the superuser's and Vault's own.
    pub fn backends(&self, database: &str) -> usize {
        self.sql(&backend_count(database)).parse().unwrap()
    }

    pub fn dynamic_users(&self) -> Vec<String> {
        self.sql("SELECT rolname FROM pg_roles WHERE rolname LIKE 'v-%' ORDER BY oid")
            .lines()
            .map(str::to_owned)
            .collect()
    }

    pub fn wait_until_running(&self, sql: &str) {
        let running = format!("SELECT count(*) FROM pg_stat_activity WHERE state = 'active' AND query = $q${sql}$q$");
        wait_for(sql, || self.sql(&running) == "1");
    }

    pub fn end_backends(&self) {
        self.sql("SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE usename <> 'postgres'");
    }
}

/// The `url` line of a pool that logs in to `shop` as `app` at any of these ports.
pub fn shop_url(ports: &[u16], options: &str) -> String {
    format!("url = 'postgres://app:{APP_PASSWORD}@{}/shop?{options}'", hosts(ports))
}

pub fn hosts(ports: &[u16]) -> String {
    ports.iter().map(|port| format!("127.0.0.1:{port}")).collect::<Vec<_>>().join(",")
}

pub fn backend_count(database: &str) -> String {
    format!(
        "SELECT count(*) FROM pg_stat_activity WHERE datname = '{database}' AND backend_type = 'client backend' \
         AND coalesce(usename, '') NOT IN ('postgres', 'vault')"
    )
}

impl Drop for Postgres {
    fn drop(&mut self) {
        if std::thread::panicking() {
            super::print_log_tail("PostgreSQL's log", &self.log());
        }
    }
}
