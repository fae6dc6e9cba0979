//! KILL, timeouts, the console, reloads, stops, and what a client costs.

use rustix::process::{Resource, Signal, getrlimit, setrlimit};

use crate::support::{
    mysql::Mysql,
    mysql_wire::{Command::*, *},
    pooler::{PASSWORD, Pooler, check, users},
    wait_for,
};

/// It reads a table, since an interrupted SLEEP gives no error on its own.
const ENDLESS: &str = "SELECT 1 FROM t WHERE SLEEP(100)";
const TABLE: &str = "CREATE TABLE shop.t AS SELECT 1 n UNION SELECT 2";

#[test]
fn kill_reaches_only_a_client_of_the_same_user() {
    let server = Mysql::start();
    server.sql(TABLE);
    let pooler = server.pooler(&format!(
        "max_size = 1\nacquire_timeout = '1m'\n{}[users.second]\npassword = '{PASSWORD}'\npools = ['shop']",
        users(&["shop"])
    ));
    let (mut victim, mut killer, mut waiter) = (pooler.mysql(), pooler.mysql(), pooler.mysql());
    let backend = victim.sql("BEGIN; INSERT INTO t VALUES (3); SELECT CONNECTION_ID()");
    victim.send(COM_QUERY, ENDLESS);
    server.wait_until_running(ENDLESS, 1);
    let (kill_query, mut stranger) =
        (format!("KILL QUERY {}", victim.id), pooler.try_mysql(Login { user: "second", ..Login::APP }).unwrap());
    assert_eq!(stranger.error(&kill_query).0, 1095);
    assert_eq!(stranger.error(&format!("KILL {backend}")).0, 1094);
    assert_eq!(stranger.error(&format!("DO 1; KILL {backend}")).0, 1235);
    assert_eq!(stranger.prepare("KILL ?").unwrap_err().0, 1235);

    waiter.send(COM_QUERY, "SELECT 1");
    pooler.wait_for_metric("pool_waiting_clients", &[], 1);
    killer.sql(&format!("KILL QUERY {}", waiter.id));
    assert_eq!(waiter.next_reply().error.unwrap().0, 1317);
    killer.sql(&kill_query);
    assert_eq!(victim.next_reply().error.unwrap().0, 1317);
    assert_eq!(victim.sql("SELECT COUNT(*) FROM t"), "3");

    victim.send(COM_QUERY, ENDLESS);
    server.wait_until_running(ENDLESS, 1);
    assert_eq!(killer.run(COM_PROCESS_KILL, victim.id.to_le_bytes()).error, None);
    assert!(victim.next_reply().error.unwrap().1.contains("terminating connection"));
    assert_eq!(killer.sql("SELECT COUNT(*) FROM t"), "2");
    assert_eq!(stranger.error(&format!("DO '{}'; KILL 1", "x".repeat(100_000))).0, 1235);
}

#[test]
fn a_vanished_clients_query_is_killed_and_timeouts_hold() {
    let server = Mysql::start();
    server.sql(TABLE);
    let pooler = server.pooler("max_size = 1");
    let mut client = pooler.mysql();
    client.sql("BEGIN; INSERT INTO t VALUES (3)");
    let busy = "SELECT BENCHMARK(10000000000, SHA2(n, 256)) FROM t";
    client.send(COM_QUERY, busy);
    server.wait_until_running(busy, 1);
    drop(client);
    server.wait_until_running(busy, 0);
    assert_eq!(pooler.mysql().sql("SELECT COUNT(*) FROM t FOR UPDATE"), "2");

    let pooler = server.pooler("query_timeout = '1s'\nidle_in_transaction_timeout = '2s'\nleak_threshold = '500ms'");
    let (mut slow, mut forgetful) = (pooler.mysql(), pooler.mysql());
    forgetful.sql("BEGIN; UPDATE t SET n = 5 WHERE n = LENGTH('secret')");
    assert!(slow.error(ENDLESS).1.ends_with("by leasepool's query_timeout"));
    assert_eq!(slow.sql("SELECT 1"), "1");
    assert!(forgetful.next_reply().error.unwrap().1.contains("idle_in_transaction_timeout"));
    assert_eq!(pooler.logged("suspected leak")[0]["statement"], "BEGIN; UPDATE t SET n = ? WHERE n = LENGTH(...");
}

#[test]
fn the_console_a_reload_a_restart_and_a_stop_work() {
    let mut server = Mysql::start();
    server.sql(TABLE);
    let idle_pool = "[pools.pg]\nurl = 'postgres://app@127.0.0.1:1/pg'\nmin_size = 0\n";
    let mut pooler = Pooler::launch(&(users(&["pg"]) + idle_pool), |_| {});
    assert!(pooler.logged("accepting MySQL clients").is_empty());
    pooler.reload(&(users(&["shop"]) + &server.pool()));
    let mut client = pooler.mysql();
    client.sql("SET time_zone = '+03:00'");

    for flags in [Flags::empty(), Flags::CLIENT_DEPRECATE_EOF] {
        let mut console = pooler.try_mysql(Login { user: "ops", database: "leasepool", flags, ..Login::APP }).unwrap();
        assert!(console.sql("SHOW POOLS").starts_with("shop|app|"), "{}", console.sql("SHOW POOLS"));
        assert_eq!(console.error("SHOW NONSENSE").0, 1064);
        console.sql("PAUSE shop");
        wait_for("the backends to close", || server.backends("app") == 0);
        console.sql("RESUME shop");
    }
    assert_eq!(pooler.try_mysql(Login { database: "leasepool", ..Login::APP }).err().unwrap().0, 1049);
    pooler.reload(&(users(&["shop"]) + &server.pool() + "settings = { sql_select_limit = 1 }"));
    assert_eq!(client.sql("SELECT n, @@time_zone FROM t"), "1|+03:00");

    server.crash();
    pooler.wait_for_diagnosis("unreachable");
    assert!(client.error("SELECT 1").1.contains("cannot open a connection"));
    server.resume();
    wait_for("the pool to recover", || client.try_sql("SELECT @@time_zone") == Ok("+03:00".into()));

    let mut idle = pooler.mysql();
    client.sql("BEGIN; INSERT INTO t VALUES (3)");
    pooler.process.signal(Signal::TERM);
    assert_eq!(idle.next_reply().error.unwrap().0, 1053);
    client.sql("COMMIT");
    assert!(pooler.exit_status().success());
    assert_eq!(server.sql("SELECT COUNT(*) FROM shop.t"), "3");
}

#[test]
fn the_diagnosis_finds_a_wait_for_a_table() {
    let server = Mysql::start();
    server.sql(TABLE);
    let (pooler, mut holder) = (server.pooler(""), server.direct(Login::APP));
    holder.sql("LOCK TABLES t WRITE");
    let mut waiter = pooler.mysql();
    waiter.send(COM_QUERY, "SELECT * FROM t");
    wait_for("the lock to be named", || pooler.wait_for_diagnosis("slow_backend").contains("has waited for a lock"));
}

#[test]
fn the_advice_for_a_leak_is_a_command_of_the_mysql_client() {
    let server = Mysql::start();
    let pooler = server.pooler(&format!("leak_threshold = '100ms'\n{}", users(&["shop"])));
    let mut client = pooler.mysql();
    client.hold_backend();
    pooler.wait_for_diagnosis("leak");
    let command = format!("mysql -h127.0.0.1 -P{} -u ops -p leasepool -e 'KILL_CLIENT 1'", pooler.mysql_port());
    let status = pooler.status().to_string();
    assert!(status.contains(&command), "{status}");
}

#[test]
fn a_budget_and_an_open_address_are_refused() {
    let pool = "[pools.shop]\nurl = 'mysql://app@db/shop'\n";
    for (more, expected) in [
        ("budget = { name = 'all', connections = 9 }", "budgets are not supported for MariaDB and MySQL"),
        ("[listen]\nmysql_address = '0.0.0.0:6033'", "listen.mysql_address: anyone who can reach"),
        ("[pools.b]\nurl = 'mysql://app@db/b?useSSL=true'", "use `ssl-mode`"),
    ] {
        let error = String::from_utf8(check(&format!("{pool}{more}"), &[]).stderr).unwrap();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn an_idle_client_takes_under_two_kibibytes() {
    const CLIENTS: usize = 2000;
    setrlimit(
        Resource::Nofile,
        rustix::process::Rlimit { current: getrlimit(Resource::Nofile).maximum, ..getrlimit(Resource::Nofile) },
    )
    .unwrap();
    let server = Mysql::start();
    let pooler = server.pooler("");
    let connect = |_| {
        let mut client = pooler.mysql();
        assert_eq!(client.sql("SET NAMES utf8mb4; SET autocommit = 0; SELECT 1"), "1");
        client
    };
    let _first: Vec<_> = (0..500).map(connect).collect();
    let before = pooler.kilobytes("RssAnon:");
    let _more: Vec<_> = (0..CLIENTS).map(connect).collect();
    let grown = pooler.kilobytes("RssAnon:") - before;
    assert!(grown < 2 * CLIENTS, "{grown} KiB for {CLIENTS} clients");
}
