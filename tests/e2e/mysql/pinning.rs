//! State that cannot move pins its backend for as long as it exists, and is cleared when its client leaves.

use crate::support::{
    mysql::{Mysql, is_mariadb},
    mysql_wire::{Command::*, *},
    wait_for,
};

const SHOW: &str = "SELECT @a, IS_FREE_LOCK('k'), CURRENT_ROLE(), @@profiling, (SELECT COUNT(*) FROM t)";

#[test]
fn a_pin_ends_with_its_state_or_with_its_client() {
    let server = Mysql::start();
    server.sql("CREATE TABLE shop.t (n INT); CREATE TABLE shop.names SELECT 'k' name; GRANT RELOAD ON *.* TO app");
    server.sql("CREATE VIEW shop.locking AS SELECT GET_LOCK('k', 0) l");
    let pooler = server.pooler("max_size = 1");
    let clean = pooler.mysql().sql(SHOW);
    let many = (0..1100).map(|number| format!("@v{number} = 1")).collect::<Vec<_>>().join(", ");
    for (begin, reason, end) in [
        ("CREATE TEMPORARY TABLE t SELECT 1 n", "temp", "DROP TABLE t"),
        ("USE other; CREATE TEMPORARY TABLE `É` (n INT); USE shop", "temp", "DROP TEMPORARY TABLE other.`É`"),
        ("CREATE TEMPORARY TABLE u (n INT); ALTER TABLE u RENAME t", "temp", "DROP TABLE t"),
        ("DO GET_LOCK('k', 0), GET_LOCK('k', 0), RELEASE_LOCK('k')", "lock", "DO RELEASE_LOCK(CONCAT('k'))"),
        ("SET @n = 'K'; DO GET_LOCK(LOWER(@n), 0)", "lock", "SET @n = 1; DO RELEASE_LOCK('k')"),
        ("SELECT GET_LOCK(name, 0) FROM names", "lock", "SELECT RELEASE_ALL_LOCKS()"),
        ("SELECT GET_LOCK(name, 0), (SELECT name UNION SELECT 2) FROM names", "lock", "DO RELEASE_ALL_LOCKS()"),
        ("LOCK TABLES t WRITE; /*!999999 UNLOCK TABLES */ DO 1", "lock", "BEGIN; COMMIT"),
        ("FLUSH TABLES WITH READ LOCK", "lock", "UNLOCK TABLES"),
        ("PREPARE q FROM 'DO 1'; PREPARE r FROM 'DO 1'; DEALLOCATE PREPARE r", "prepared", "DROP PREPARE Q"),
        ("PREPARE q FROM 'CREATE TEMPORARY TABLE t SELECT 1 n'; EXECUTE q; DROP PREPARE q", "temp", "DROP TABLE t"),
        ("HANDLER t OPEN AS h", "handler", "HANDLER h CLOSE"),
        ("SET sql_auto_is_null = 1", "setting", "SET sql_auto_is_null = 0"),
        ("SET @a = REPEAT('x', 70000)", "user_variable", "SET @a = NULL"),
        ("SET profiling = 1", "setting", ""),
        ("SELECT * FROM locking", "lock", "DO RELEASE_LOCK('k')"),
        (&format!("SET @a = 1, {many}"), "user_variable", ""),
        ("SET @s = 'SELECT 1 INTO @a'; PREPARE q FROM @s; SET @s = ''; EXECUTE q; DROP PREPARE q", "routine", ""),
    ] {
        for way in 0..3 {
            let mut client = pooler.mysql();
            client.try_sql(begin).ok();
            pooler.wait_for_metric("pinned_connections", &[reason], 1);
            match way {
                0 if !end.is_empty() => drop(client.sql(end)),
                1 => assert_eq!(client.run(COM_RESET_CONNECTION, "").error, None),
                _ => client = pooler.mysql(),
            }
            assert_eq!([pooler.mysql().sql(SHOW), client.sql(SHOW)], [&*clean; 2], "{reason}, {end}");
        }
    }
}

#[test]
fn a_variable_that_no_literal_can_give_stays_where_it_is() {
    let server = Mysql::start();
    let pooler = server.pooler("max_size = 1");
    let mut client = pooler.mysql();
    assert_eq!(client.run(COM_QUERY, b"SET @a = '\xFF\xFE'").error, None);
    pooler.wait_for_metric("pinned_connections", &["user_variable"], 1);
    assert_eq!(client.sql("SELECT HEX(@a); SET @a = _latin1 x'e9'"), "FFFE");
    assert_eq!([pooler.mysql().sql("SELECT @a"), client.sql("SELECT @a")], ["NULL", "é"]);
}

#[test]
fn what_has_failed_or_has_been_undone_pins_nothing() {
    let server = Mysql::start();
    server.sql("CREATE TABLE shop.t (n INT); GRANT SELECT, EXECUTE ON sys.* TO app");
    let (pooler, mut rival) = (server.pooler("max_size = 1\nmax_pinned = 0"), server.root().unwrap());
    rival.sql("DO GET_LOCK('taken', 0)");
    let mut client = pooler.mysql();
    let lock = client.prepare("SELECT GET_LOCK(?, ?)").unwrap();
    let parameters = [&[0, 1, 0xFE, 0, 1, 0, 5][..], b"taken", &[0]].concat();
    assert_eq!(client.run(COM_STMT_EXECUTE, execute(lock, false, &parameters)).error, None);
    for sql in [
        "SELECT GET_LOCK('taken', 0), GET_LOCK(NULL, 0)",
        "SELECT GET_LOCK(REPEAT('x', 3), 0) FROM FROM",
        "CREATE TEMPORARY TABLE u SELECT * FROM absent",
        "CREATE TEMPORARY TABLE u (n INT); DROP TABLE u",
        "LOCK TABLES absent READ",
        "LOCK TABLES t READ; UNLOCK TABLES; DO absent",
        "DO absent; LOCK TABLES t READ",
        "PREPARE q FROM 'not sql'",
        "HANDLER absent OPEN",
        "XA START 'x'; XA END 'x'; XA ROLLBACK 'x'",
        "SET no_such_variable = 1",
        "SET sql_log_bin = 0",
        "SET SESSION max_connections = 1",
        "SET ROLE absent",
        "LOCK TABLES t READ; LOCK TABLES absent READ",
        "SELECT sys.format_bytes(1)",
        "CREATE TRIGGER g BEFORE INSERT ON t FOR EACH ROW IF NEW.n < 0 THEN SET NEW.n = 0; SET profiling = 1; END IF",
        "CREATE PROCEDURE other.p() DO 1; SHOW CREATE PROCEDURE other.p",
        "SELECT GET_LOCK(123, 0), RELEASE_LOCK(123)",
        "CREATE PROCEDURE once() BEGIN IF 1 THEN UPDATE t SET n = 1; END IF; END; CALL once(); DROP PROCEDURE once",
        "SAVEPOINT a",
        "CALL absent()",
        "CREATE PROCEDURE p() BEGIN DECLARE n TEXT; CREATE TEMPORARY TABLE u (n INT); DO GET_LOCK(n, 0); END",
        "SET TRANSACTION READ ONLY; BEGIN; COMMIT",
    ] {
        client.try_sql(sql).ok();
        assert_eq!(
            [pooler.mysql().try_sql("SELECT 1"), client.try_sql("SELECT 1")],
            [Ok("1".into()), Ok("1".into())],
            "{sql}"
        );
    }
    client.hold_backend();
    (0..1100).for_each(|number| drop(client.sql(&format!("DO GET_LOCK('k{number}', 0), RELEASE_LOCK('k{number}')"))));
    client.error(if is_mariadb() { "SET skip_replication = 1" } else { "SET session_track_gtids = OWN_GTID" });
    client.sql("COMMIT");
    assert_eq!([pooler.mysql().sql("SELECT 1"), client.sql("SELECT 1")], ["1", "1"]);
    if is_mariadb() {
        client.sql("EXECUTE IMMEDIATE 'USE other'");
        assert_eq!([pooler.mysql().sql("SELECT DATABASE()"), client.sql("SELECT DATABASE()")], ["shop", "other"]);
        client.sql("BEGIN NOT ATOMIC SELECT 5 INTO @a; SET STATEMENT sql_notes = 0 FOR DO 1; END");
        client.sql("EXECUTE IMMEDIATE CONCAT('SET @b = ', '?') USING 6");
        assert_eq!([pooler.mysql().sql("SELECT @a, @b"), client.sql("SELECT @a, @b")], ["NULL|NULL", "5|6"]);
    }
}

#[test]
fn a_transaction_that_the_status_hides_keeps_its_backend() {
    let server = Mysql::start();
    server.sql("CREATE TABLE shop.t (n INT PRIMARY KEY); INSERT INTO shop.t VALUES (1)");
    let pooler = server.pooler("max_size = 1\nacquire_timeout = '1s'");
    let (mut client, mut stranger) = (pooler.mysql(), pooler.mysql());
    client.sql("SET autocommit = 0");
    for sql in ["INSERT INTO t VALUES (1)", "SAVEPOINT a", "SET TRANSACTION READ ONLY"] {
        client.try_sql(sql).ok();
        let refusal = stranger.error("SELECT 1");
        assert!(
            refusal.0 == 1040 && refusal.1.starts_with("pool exhausted: no connection of pool \"shop\""),
            "{sql}: {refusal:?}"
        );
        client.sql("ROLLBACK");
        wait_for("the backend", || stranger.try_sql("UPDATE t SET n = 1").is_ok());
    }
    client.sql("SAVEPOINT a; SAVEPOINT b; RELEASE SAVEPOINT b");
    assert_eq!(stranger.error("SELECT 1").0, 1040);
    client.sql("RELEASE SAVEPOINT A");
    wait_for("the backend", || stranger.try_sql("SELECT 1").is_ok());
    client.sql("SET autocommit = 1; SET TRANSACTION READ ONLY");
    assert_eq!([client.error("INSERT INTO t VALUES (2)").0, stranger.error("SELECT 1").0], [1792, 1040]);
    client.sql("SELECT * FROM t");
    wait_for("the backend", || stranger.try_sql("UPDATE t SET n = 1").is_ok());
    client.hold_backend();
    for sql in ["START TRANSACTION WITH CONSISTENT SNAPSHOT", "SET autocommit = 0"] {
        let mut refused = pooler.mysql();
        assert_eq!([refused.error(sql).0, refused.error("DO 1").0], [1040, 0]);
    }
    pooler.wait_for_metric("clients_ended_total", &["no_backend"], 2);
}
