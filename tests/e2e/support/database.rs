//! What the soak test needs of a database, so that it is the same test for each.

use super::{
    mysql::Mysql,
    mysql_wire::{self, Command, Login, execute, numbers},
    pooler::{PASSWORD, Pooler},
    postgres::Postgres,
    vault::{self, Vault},
    wire::{self, SYNC, call, first_column, parse, query},
};

/// A server that has the database `orders`, and Vault's role for it.
pub trait Database: Sized {
    type Teller: Teller;
    /// The tables have no primary key for transfers, so that one which ran twice would show.
    const TABLES: &str;

    fn start_with_vault(ttl: u32, max_ttl: u32) -> (Self, Vault);
    fn dynamic_pool(&self, credentials: &str, rest: &str) -> String;
    fn port_of(pooler: &Pooler) -> u16;
    /// Runs SQL in `orders`, past the pooler.
    fn value(&self, sql: &str) -> String;
    fn end_a_backend(&self);
    fn restart_after(&mut self, pause: impl FnOnce());
    fn backends(&self) -> usize;
    fn dynamic_users(&self) -> usize;
}

/// A client that makes transfers. Each method returns `None` after an outage, and fails the test on any other error.
pub trait Teller: Sized {
    /// It has a setting and a prepared statement, which must both follow it.
    fn connect(port: u16, number: u64) -> Option<Self>;
    fn run(&mut self, sql: &str) -> Option<()>;
    fn send(&mut self, sql: &str);
    fn pay(&mut self, account: u32, amount: i32) -> Option<()>;
}

impl Database for Postgres {
    type Teller = wire::Client;
    const TABLES: &str = "CREATE TABLE accounts AS SELECT n AS id, 0 AS balance FROM generate_series(1, 20) n; \
        CREATE TABLE transfers (id bigint, payer int, payee int, amount int, client int DEFAULT current_setting('app.client')::int)";

    fn start_with_vault(ttl: u32, max_ttl: u32) -> (Self, Vault) {
        let postgres = Self::start();
        let vault = Vault::start(&postgres, ttl, max_ttl);
        (postgres, vault)
    }

    fn dynamic_pool(&self, credentials: &str, rest: &str) -> String {
        vault::dynamic_pool(self, credentials, rest)
    }

    fn port_of(pooler: &Pooler) -> u16 {
        pooler.port
    }

    fn value(&self, sql: &str) -> String {
        self.superuser("orders").value(&format!("SET ROLE orders_owner; {sql}"))
    }

    fn end_a_backend(&self) {
        self.sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename LIKE 'v-%' ORDER BY xact_start LIMIT 1");
    }

    fn restart_after(&mut self, pause: impl FnOnce()) {
        self.crash();
        pause();
        self.resume();
    }

    fn backends(&self) -> usize {
        self.backends("orders")
    }

    fn dynamic_users(&self) -> usize {
        self.dynamic_users().len()
    }
}

impl wire::Client {
    fn outlast(&mut self, request: &[u8]) -> Option<()> {
        self.send(&[request]);
        let outcome = first_column(self.until(b'Z'));
        self.transcript.clear();
        let is_outage =
            |error: &wire::Reply| error.tag == 0 || ["08006", "53300", "57P01"].contains(&&*error.field('C'));
        outcome.inspect_err(|error| assert!(is_outage(error), "{error:?}")).ok().map(drop)
    }
}

impl Teller for wire::Client {
    fn connect(port: u16, number: u64) -> Option<Self> {
        let mut client = Self::try_connect(port, &[("user", "app"), ("database", "orders")], PASSWORD).ok()?;
        client.try_value(&format!("SET app.client = {number}")).ok()?;
        let pay = parse("pay", "UPDATE accounts SET balance = balance + $2 WHERE id = $1");
        first_column(client.batch(&[&pay])).ok().map(|_| client)
    }

    fn run(&mut self, sql: &str) -> Option<()> {
        self.outlast(&query(sql))
    }

    fn send(&mut self, sql: &str) {
        self.send(&[&query(sql)]);
    }

    fn pay(&mut self, account: u32, amount: i32) -> Option<()> {
        self.outlast(&[&call("pay", &[&account.to_string(), &amount.to_string()]), SYNC].concat())
    }
}

impl Database for Mysql {
    type Teller = mysql_wire::Client;
    const TABLES: &str = "CREATE TABLE accounts (id INT PRIMARY KEY, balance INT); INSERT INTO accounts \
        WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 20) SELECT i, 0 FROM n; \
        CREATE TABLE transfers (id BIGINT, payer INT, payee INT, amount INT, client INT); \
        CREATE TRIGGER mark BEFORE INSERT ON transfers FOR EACH ROW SET NEW.client = @@lock_wait_timeout - 1000";

    fn start_with_vault(ttl: u32, max_ttl: u32) -> (Self, Vault) {
        let server = Self::start();
        let vault = Vault::for_mysql(&server, ttl, max_ttl);
        (server, vault)
    }

    fn dynamic_pool(&self, credentials: &str, rest: &str) -> String {
        self.dynamic_pool(credentials, rest)
    }

    fn port_of(pooler: &Pooler) -> u16 {
        pooler.mysql_port()
    }

    fn value(&self, sql: &str) -> String {
        self.sql(&format!("USE orders; {sql}"))
    }

    fn end_a_backend(&self) {
        let id = self.sql("SELECT MAX(id) FROM information_schema.processlist WHERE user LIKE 'v-%'");
        // It may be gone by now.
        self.root().unwrap().try_sql(&format!("KILL {id}")).ok();
    }

    fn restart_after(&mut self, pause: impl FnOnce()) {
        self.crash();
        pause();
        self.resume();
    }

    fn backends(&self) -> usize {
        self.backends("v-%")
    }

    fn dynamic_users(&self) -> usize {
        self.dynamic_users()
    }
}

/// A user that is dropped keeps its connections for a moment, and on those it may have lost its role's rights.
fn outlast(reply: mysql_wire::Reply) -> Option<()> {
    const OF_OUTAGES: [u16; 9] = [0, 1040, 1044, 1053, 1142, 1143, 1158, 1317, 1927];
    reply.text().inspect_err(|error| assert!(OF_OUTAGES.contains(&error.0), "{error:?}")).ok().map(drop)
}

impl Teller for mysql_wire::Client {
    fn connect(port: u16, number: u64) -> Option<Self> {
        let mut client = Self::at_port(port, Login::ORDERS).ok()?;
        client.try_sql(&format!("SET lock_wait_timeout = {}", 1000 + number)).ok()?;
        client.prepare("UPDATE accounts SET balance = balance + ? WHERE id = ?").ok().map(|_| client)
    }

    fn run(&mut self, sql: &str) -> Option<()> {
        outlast(self.run(Command::COM_QUERY, sql))
    }

    fn send(&mut self, sql: &str) {
        self.send(Command::COM_QUERY, sql);
    }

    fn pay(&mut self, account: u32, amount: i32) -> Option<()> {
        outlast(
            self.run(Command::COM_STMT_EXECUTE, execute(1, false, &numbers(&[amount.into(), account.into()], true))),
        )
    }
}
