//! A MySQL or MariaDB server. It has what `deploy/vault/mysql` sets up, and `app`, who owns `shop` and `other`.
//!
//! It is MySQL from conda-forge, or the one in the folder `MYSQL_BIN`. If `MARIADB_PLUGINS` names the folder of
//! MariaDB's plugins, it is the installed MariaDB.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::Command,
    sync::LazyLock,
};

use rustix::process::{Signal, geteuid};
use tempfile::TempDir;

use super::{
    Process, folder, free_port,
    mysql_wire::{Client, Login},
    pooler::Pooler,
    postgres::APP_PASSWORD,
    project_file, run, tool,
    vault::{CREDS, deployed},
    wait_for,
};

/// These make the data small enough to copy for each test, and the start quick.
const SMALL: [&str; 4] = [
    "--innodb-buffer-pool-size=32M",
    "--innodb-flush-log-at-trx-commit=2",
    "--skip-log-bin",
    "--performance-schema=OFF",
];

pub struct Mysql {
    process: Option<Process>,
    options: Vec<String>,
    pub port: u16,
    pub folder: TempDir,
}

pub fn is_mariadb() -> bool {
    std::env::var_os("MARIADB_PLUGINS").is_some()
}

/// Returns one of MySQL's programs, whichever server is under test.
pub fn mysql_tool(name: &str) -> Command {
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
        let fetch = || run(Command::new(project_file("scripts/tools.sh")).arg(project_file("scripts/mysql-8.4.txt")));
        std::env::var("MYSQL_BIN").unwrap_or_else(|_| fetch()).trim().into()
    });
    let mut command = tool(FOLDER.join(name).to_str().unwrap());
    command.arg("--no-defaults");
    command
}

/// Returns a program of the server under test, given MySQL's name for it.
pub fn own_tool(name: &str) -> Command {
    if !is_mariadb() {
        return mysql_tool(name);
    }
    let mut command = Command::new(name.replace("mysqldump", "mysql-dump").replace("mysql", "mariadb"));
    command.env_clear().env("PATH", "/usr/sbin:/usr/bin:/bin").env("LANG", "C.UTF-8").arg("--no-defaults");
    command
}

fn server_command(name: &str, data: &Path) -> Command {
    let mut command = own_tool(name);
    command.args(geteuid().is_root().then_some("--user=root")).args(SMALL).arg(format!("--datadir={}", data.display()));
    command.args(match is_mariadb() {
        true => &["--innodb-log-file-size=16M"][..],
        false => &["--innodb-redo-log-capacity=16M", "--innodb-doublewrite=OFF", "--mysqlx=OFF"],
    });
    command
}

/// Returns a data folder that is set up. A copy of it costs far less than another.
fn prepared_data() -> PathBuf {
    let setup = deployed(if is_mariadb() { "mysql/setup-mariadb.sql" } else { "mysql/setup-mysql.sql" });
    let mut hasher = std::hash::DefaultHasher::new();
    std::hash::Hash::hash(&(run(own_tool("mysqld").arg("--version")), &setup, geteuid().as_raw()), &mut hasher);
    let kept = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("mysql-{:x}", std::hash::Hasher::finish(&hasher)));
    if !kept.exists() {
        let mut server = Mysql { process: None, options: Vec::new(), port: free_port(), folder: folder() };
        let (data, draft) = (server.file("data"), tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
        match is_mariadb() {
            true => run(server_command("mysql-install-db", &data)
                .args(["--auth-root-authentication-method=normal", "--skip-test-db"])),
            false => run(server_command("mysqld", &data).arg("--initialize-insecure")),
        };
        server.resume();
        server.sql(&format!(
            "SET @vault_password = 'vault-pw'; {setup} CREATE DATABASE shop; CREATE DATABASE other; \
             CREATE USER app IDENTIFIED BY '{APP_PASSWORD}'; GRANT ALL ON shop.* TO app; GRANT ALL ON other.* TO app; SHUTDOWN"
        ));
        server.process.take().unwrap().child.wait().unwrap();
        run(Command::new("cp").arg("-a").arg(data).arg(draft.path()));
        // Another run of the tests may have been quicker.
        fs::rename(draft.path(), &kept).ok();
    }
    kept.join("data")
}

impl Mysql {
    pub fn start() -> Self {
        Self::start_with(&[])
    }

    pub fn start_with(options: &[&str]) -> Self {
        static DATA: LazyLock<PathBuf> = LazyLock::new(prepared_data);
        let options = options.iter().map(ToString::to_string).collect();
        let mut server = Self { process: None, options, port: free_port(), folder: folder() };
        run(Command::new("cp").arg("-a").arg(&*DATA).arg(server.folder.path()));
        // MySQL then makes up a UUID, which a replica must not share with its primary.
        fs::remove_file(server.file("data/auto.cnf")).ok();
        server.resume();
        server
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn resume(&mut self) {
        let (mut command, log) =
            (server_command("mysqld", &self.file("data")), File::create(self.file("log")).unwrap());
        command.args(["--bind-address=127.0.0.1", "--max-allowed-packet=64M", "--local-infile=1"]);
        command.arg(format!("--port={}", self.port)).arg(format!("--socket={}", self.file("socket").display()));
        command.arg(format!("--tmpdir={}", self.folder.path().display()));
        if let Ok(plugins) = std::env::var("MARIADB_PLUGINS") {
            command.args([&format!("--plugin-dir={plugins}"), "--plugin-load-add=auth_ed25519"]);
        }
        let mut process = Process::spawn(command.args(&self.options).stderr(log), Signal::KILL);
        wait_for("the server to start", || {
            assert!(process.child.try_wait().unwrap().is_none(), "{}", fs::read_to_string(self.file("log")).unwrap());
            self.root().is_ok()
        });
        self.process = Some(process);
    }

    pub fn crash(&mut self) {
        self.process = None;
    }

    pub fn log_in(&self, login: Login) -> Result<Client, super::mysql_wire::Error> {
        Client::at_socket(&self.file("socket"), login)
    }

    pub fn root(&self) -> Result<Client, super::mysql_wire::Error> {
        self.log_in(Login { user: "root", password: "", database: "", ..Login::APP })
    }

    /// Connects as `app`, past the pooler.
    pub fn direct(&self, login: Login) -> Client {
        self.log_in(Login { password: APP_PASSWORD, ..login }).unwrap()
    }

    /// The server's errors then name the same host as for the pooler's backends.
    pub fn direct_by_tcp(&self, login: Login) -> Client {
        // Only a first login needs a secure connection.
        self.direct(login);
        Client::at_port(self.port, Login { password: APP_PASSWORD, ..login }).unwrap()
    }

    /// Runs statements as root, and returns the last rows.
    #[track_caller]
    pub fn sql(&self, sql: &str) -> String {
        self.root().unwrap().sql(sql)
    }

    /// Counts the connections of the users whose names are LIKE `users`.
    pub fn backends(&self, users: &str) -> usize {
        self.sql(&format!("SELECT COUNT(*) FROM information_schema.processlist WHERE user LIKE '{users}'"))
            .parse()
            .unwrap()
    }

    pub fn wait_until_running(&self, sql: &str, count: usize) {
        let question = format!("SELECT COUNT(*) FROM information_schema.processlist WHERE info = '{sql}'");
        wait_for(&format!("{count} of {sql}"), || self.sql(&question) == count.to_string());
    }

    pub fn dynamic_users(&self) -> usize {
        self.sql("SELECT COUNT(*) FROM mysql.user WHERE user LIKE 'v-%'").parse().unwrap()
    }

    /// The pool `shop`, with fixed credentials.
    pub fn pool(&self) -> String {
        format!("[pools.shop]\nurl = 'mysql://app:{APP_PASSWORD}@127.0.0.1:{}/shop'\n", self.port)
    }

    pub fn pooler(&self, keys: &str) -> Pooler {
        Pooler::start(&(self.pool() + keys))
    }

    /// The pool `orders` on the dynamic role. `credentials` and `rest` add keys.
    pub fn dynamic_pool(&self, credentials: &str, rest: &str) -> String {
        format!(
            "[pools.orders]\nurl = 'mariadb://127.0.0.1:{}/orders'\nrole = 'orders_owner'\n{rest}\n\
             [pools.orders.credentials]\nsource = 'vault'\npath = '{CREDS}'\n{credentials}\n",
            self.port
        )
    }
}

impl Pooler {
    pub fn try_mysql(&self, login: Login) -> Result<Client, super::mysql_wire::Error> {
        Client::at_port(self.mysql_port(), login)
    }

    pub fn wait_until_released(&self) {
        self.wait_for_metric("pool_connections", &["in_use"], 0);
    }

    /// Connects as `app` to `shop`.
    #[track_caller]
    pub fn mysql(&self) -> Client {
        self.try_mysql(Login::APP).unwrap()
    }
}
