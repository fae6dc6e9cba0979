//! What routines, triggers and views leave is treated as the client's own.

use crate::support::{
    mysql::{Mysql, is_mariadb},
    mysql_wire::{Command::*, *},
    pooler::{Pooler, users},
    wait_for,
};

fn start(server: &Mysql, keys: &str) -> Pooler {
    server.pooler(&format!("max_size = 1\n{keys}\n{}", users(&["shop"])))
}

fn suspects(pooler: &Pooler) -> String {
    pooler.try_mysql(Login { user: "ops", database: "leasepool", ..Login::APP }).unwrap().sql("SHOW ROUTINES")
}

#[test]
fn state_from_stored_code_follows_or_pins() {
    let server = Mysql::start();
    server.sql(
        "USE shop; CREATE TABLE t (id INT AUTO_INCREMENT PRIMARY KEY); CREATE TABLE log (n INT); \
         CREATE PROCEDURE hidden() DO 1; CREATE PROCEDURE trusted() DO 1; CREATE FUNCTION unread() RETURNS INT NO SQL RETURN 1",
    );
    server.direct(Login::APP).sql(
        "CREATE FUNCTION other.quoted() RETURNS INT NO SQL BEGIN DO 'it''s', @a := 1, 'it''s'; RETURN 1; END; \
         CREATE FUNCTION takes() RETURNS INT NO SQL RETURN GET_LOCK('k', 0); \
         CREATE PROCEDURE locks_any(name TEXT) DO GET_LOCK(name, 0); \
         CREATE PROCEDURE other.scratch() CREATE TEMPORARY TABLE s SELECT 1 n; \
         CREATE PROCEDURE outer_one() CALL other.scratch(); \
         CREATE VIEW v AS SELECT * FROM log; \
         CREATE TRIGGER g BEFORE INSERT ON log FOR EACH ROW SELECT NEW.n + @a + LAST_INSERT_ID() INTO @b",
    );
    let pooler = start(&server, "harmless_routines = ['trusted']");
    let (mut client, mut stranger) = (pooler.mysql(), pooler.mysql());
    for sql in ["DO other.quoted()", "CALL trusted", "INSERT INTO t VALUES (), ()", "INSERT INTO v VALUES (10)"] {
        client.sql(sql);
        assert_eq!(stranger.sql("SELECT @a, @b"), "NULL|NULL");
    }
    assert_eq!(client.sql("SELECT @a, @b"), "1|12");
    for (sql, reason, end) in [
        ("DO takes()", "lock", "DO RELEASE_LOCK('k')"),
        ("CALL locks_any('k')", "lock", "DO RELEASE_ALL_LOCKS()"),
        ("CALL outer_one", "temp", "DROP TABLE other.s"),
        ("CALL hidden()", "routine", ""),
        ("SELECT unread()", "routine", ""),
    ] {
        client.sql(sql);
        pooler.wait_for_metric("pinned_connections", &[reason], 1);
        assert_eq!(client.run(if end.is_empty() { COM_RESET_CONNECTION } else { COM_QUERY }, end).error, None);
        assert_eq!(stranger.sql("SELECT IS_FREE_LOCK('k')"), "1");
    }
    let report = suspects(&pooler);
    for line in [
        "procedure|outer_one|reaches procedure scratch",
        "trigger|g on log|sets @b",
        "procedure|hidden|may not be read",
    ] {
        assert!(report.contains(line), "{report}");
    }
    assert!(pooler.log().contains("may not read some stored code"));
}

#[test]
fn new_code_is_known_in_time() {
    let server = Mysql::start();
    let (pooler, mut elsewhere) = (start(&server, ""), server.direct(Login::APP));
    let (mut client, mut stranger) = (pooler.mysql(), pooler.mysql());
    let define =
        |name: &str| format!("DROP FUNCTION IF EXISTS f; CREATE FUNCTION f() RETURNS INT NO SQL RETURN @{name} := 1");
    let mut follows = |client: &mut Client, name: &str| {
        assert_eq!(stranger.sql(&format!("SELECT @{name}")), "NULL");
        client.sql(&format!("SELECT @{name}")) == "1"
    };
    client.sql("SET sql_select_limit = 0, autocommit = 0, max_join_size = 1; SET NAMES latin1");
    client.sql(&define("first"));
    let prepared = client.prepare("DO f()").unwrap();
    client.sql("SET @r = f(); COMMIT; SET sql_select_limit = DEFAULT, autocommit = 1, max_join_size = DEFAULT");
    assert!(follows(&mut client, "first"));

    client.sql(&define("second"));
    client.run(COM_STMT_EXECUTE, execute(prepared, false, &[]));
    assert!(follows(&mut client, "second"));

    elsewhere.sql("CREATE PROCEDURE p() SELECT 1 INTO @third");
    client.sql("CALL p()");
    assert!(follows(&mut client, "third"));

    elsewhere.sql(&define("fourth"));
    wait_for("a poll", || {
        client.sql("DO f()");
        suspects(&pooler).contains("@fourth")
    });
    client.sql("DO f()");
    assert!(follows(&mut client, "fourth"));
}

#[test]
fn a_change_that_only_the_server_reports_pins() {
    let server = Mysql::start();
    server.sql(
        "USE shop; CREATE TABLE t (n INT); CREATE TRIGGER g BEFORE INSERT ON t FOR EACH ROW SET @a = 1; \
         REVOKE TRIGGER ON shop.* FROM app",
    );
    let pooler = server.pooler("max_size = 1");
    let mut client = pooler.mysql();
    client.sql("SET session_track_state_change = OFF");
    client.sql("INSERT INTO t VALUES (1)");
    // MariaDB lists such a trigger without its body.
    pooler.wait_for_metric("pinned_connections", &[if is_mariadb() { "routine" } else { "other" }], 1);
}
