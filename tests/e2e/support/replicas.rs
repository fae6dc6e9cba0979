//! A primary with real replicas, of either kind of database, and a pool in front of them.

use super::{
    mysql::{Mysql, is_mariadb},
    mysql_wire::{self, Login},
    pooler::{PASSWORD, Pooler},
    postgres::{APP_PASSWORD, Postgres, hosts},
    wait_for, wire,
};

/// `counters` has the rows 1 to 20, each with `n` at zero.
const TABLE: &str = "CREATE TABLE counters (id int PRIMARY KEY, n int); INSERT INTO counters \
    WITH RECURSIVE s (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM s WHERE i < 20) SELECT i, 0 FROM s";

pub trait Server: Sized + Sync {
    type Client: Session;
    const SCHEME: &str;
    /// An expression for the port of the server that runs it.
    const PORT: &str;

    fn primary() -> Self;
    fn add_replica(&self, number: usize) -> Self;
    fn port(&self) -> u16;
    /// Runs SQL in `shop` as its owner, past the pooler.
    fn run(&self, sql: &str) -> String;
    fn set_replaying(&self, is_on: bool);
    fn promote(&self);
    fn kill(&mut self);
    fn restart(&mut self);
    fn connect(pooler: &Pooler, user: &str) -> Self::Client;
}

pub trait Session: Send {
    /// Returns the first column, or the error's text.
    fn ask(&mut self, sql: &str) -> Result<String, String>;

    #[track_caller]
    fn run(&mut self, sql: &str) -> String {
        self.ask(sql).unwrap()
    }

    /// Runs SQL in a read-only transaction.
    fn try_read(&mut self, sql: &str) -> Result<String, String> {
        self.ask("START TRANSACTION READ ONLY")?;
        let value = self.ask(sql)?;
        self.ask("COMMIT").map(|_| value)
    }

    #[track_caller]
    fn read(&mut self, sql: &str) -> String {
        self.try_read(sql).unwrap()
    }
}

pub struct Cluster<S> {
    pub primary: S,
    pub replicas: Vec<S>,
}

impl<S: Server> Cluster<S> {
    pub fn start(replicas: usize) -> Self {
        let primary = S::primary();
        primary.run(TABLE);
        let cluster = Self { replicas: (0..replicas).map(|number| primary.add_replica(number)).collect(), primary };
        cluster.wait_until_replayed();
        cluster
    }

    pub fn wait_until_replayed(&self) {
        let mark = format!("mark_{}", fastrand::u32(..));
        self.primary.run(&format!("CREATE TABLE {mark} (n int)"));
        let sql = format!("SELECT count(*) FROM information_schema.tables WHERE table_name = '{mark}'");
        self.replicas.iter().for_each(|replica| wait_for("a replica to catch up", || replica.run(&sql) == "1"));
    }

    /// The pool `shop` alone. `keys` go into its table.
    pub fn pool(&self, keys: &str) -> String {
        format!(
            "[pools.shop]\nurl = '{}://app:{APP_PASSWORD}@127.0.0.1:{}/shop'\n{keys}\n",
            S::SCHEME,
            self.primary.port()
        )
    }

    /// The pool `shop` with all the replicas. `keys` go into its table, and `replica_keys` into that of the replicas.
    pub fn config(&self, keys: &str, replica_keys: &str) -> String {
        let ports: Vec<_> = self.replicas.iter().map(S::port).collect();
        format!("{}[pools.shop.replicas]\nurl = '{}://{}'\n{replica_keys}\n", self.pool(keys), S::SCHEME, hosts(&ports))
    }

    /// Returns once every replica serves reads.
    pub fn pooler(&self, keys: &str, replica_keys: &str) -> Pooler {
        let pooler = Pooler::start(&self.config(keys, replica_keys));
        pooler.wait_for_metric("replica_serving", &[], self.replicas.len());
        pooler
    }

    /// Returns the port of the server that a read-only transaction goes to.
    pub fn port_of_read(client: &mut S::Client) -> u16 {
        client.read(&format!("SELECT {} FROM counters WHERE id = 1", S::PORT)).parse().unwrap()
    }

    #[track_caller]
    pub fn wait_until_on_replica(&self, client: &mut S::Client) {
        wait_for("a read on a replica", || Self::port_of_read(client) != self.primary.port());
    }
}

impl Pooler {
    /// Waits until the replica at this place in the first pool's list has this state, and returns the detail.
    #[track_caller]
    pub fn wait_for_replica(&self, index: usize, state: &str) -> String {
        let mut replica = serde_json::Value::Null;
        wait_for(&format!("replica {index} to be {state}"), || {
            replica = self.status()["pools"][0]["replicas"]["servers"][index].take();
            replica["state"] == state
        });
        replica["detail"].as_str().unwrap_or_default().to_owned()
    }

    pub fn fallbacks(&self, reason: &str) -> usize {
        self.metric("replica_fallbacks_total", &[reason]) as usize
    }
}

impl Server for Postgres {
    type Client = wire::Client;
    const SCHEME: &str = "postgres";
    const PORT: &str = "inet_server_port()";

    fn primary() -> Self {
        Self::start()
    }

    fn add_replica(&self, _: usize) -> Self {
        self.replica()
    }

    fn port(&self) -> u16 {
        self.port
    }

    fn run(&self, sql: &str) -> String {
        self.superuser("shop").value(&format!("SET ROLE app; {sql}"))
    }

    fn set_replaying(&self, is_on: bool) {
        self.sql(if is_on { "SELECT pg_wal_replay_resume()" } else { "SELECT pg_wal_replay_pause()" });
        wait_for("the pause", || is_on || self.sql("SELECT pg_get_wal_replay_pause_state()") == "paused");
    }

    fn promote(&self) {
        assert_eq!(self.sql("SELECT pg_promote()"), "t");
    }

    fn kill(&mut self) {
        self.crash();
    }

    fn restart(&mut self) {
        self.resume();
    }

    fn connect(pooler: &Pooler, user: &str) -> wire::Client {
        pooler.log_in(user, PASSWORD, "shop").unwrap()
    }
}

impl Session for wire::Client {
    fn ask(&mut self, sql: &str) -> Result<String, String> {
        self.transcript.clear();
        self.try_value(sql).map_err(|error| error.summary())
    }
}

fn logging(id: usize, more: &[&str]) -> Mysql {
    let id = format!("--server-id={id}");
    let gtids = if is_mariadb() { &[][..] } else { &["--gtid-mode=ON", "--enforce-gtid-consistency=ON"] };
    Mysql::start_with(&[&["--log-bin=binlog", "--sync-binlog=0", "--relay-log=relay", &id], gtids, more].concat())
}

impl Server for Mysql {
    type Client = mysql_wire::Client;
    const SCHEME: &str = "mysql";
    const PORT: &str = "@@port";

    fn primary() -> Self {
        let server = logging(1, &["--log-bin-trust-function-creators=1"]);
        server.sql("CREATE USER copier IDENTIFIED BY 'copier-pw'; GRANT REPLICATION SLAVE ON *.* TO copier");
        server
    }

    fn add_replica(&self, number: usize) -> Self {
        let replica = logging(number + 2, &["--read-only", "--log-bin-trust-function-creators=1"]);
        let source = format!(
            "SOURCE_HOST = '127.0.0.1', SOURCE_PORT = {}, SOURCE_USER = 'copier', SOURCE_PASSWORD = 'copier-pw'",
            self.port
        );
        replica.sql(&match is_mariadb() {
            true => format!("CHANGE MASTER TO {}, MASTER_USE_GTID = slave_pos", source.replace("SOURCE", "MASTER")),
            false => {
                format!("CHANGE REPLICATION SOURCE TO {source}, SOURCE_AUTO_POSITION = 1, GET_SOURCE_PUBLIC_KEY = 1")
            }
        });
        replica.sql("START REPLICA");
        replica
    }

    fn port(&self) -> u16 {
        self.port
    }

    fn run(&self, sql: &str) -> String {
        self.sql(&format!("USE shop; {sql}"))
    }

    fn set_replaying(&self, is_on: bool) {
        self.sql(if is_on { "START REPLICA SQL_THREAD" } else { "STOP REPLICA SQL_THREAD" });
    }

    fn promote(&self) {
        self.sql("STOP REPLICA; SET GLOBAL read_only = OFF");
    }

    fn kill(&mut self) {
        self.crash();
    }

    fn restart(&mut self) {
        self.resume();
    }

    fn connect(pooler: &Pooler, user: &str) -> mysql_wire::Client {
        pooler.try_mysql(Login { user, ..Login::APP }).unwrap()
    }
}

impl Session for mysql_wire::Client {
    fn ask(&mut self, sql: &str) -> Result<String, String> {
        self.try_sql(sql).map_err(|error| format!("{error:?}"))
    }
}
