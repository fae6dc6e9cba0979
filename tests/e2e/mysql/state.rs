//! State follows its client or pins its backend, and a stranger never finds it.

use crate::support::{
    mysql::{Mysql, is_mariadb},
    mysql_wire::{Command::*, *},
    pooler::{PASSWORD, Pooler},
    wait_for,
};

fn wait_until_released(pooler: &Pooler) {
    pooler.wait_for_metric("pool_connections", &["in_use"], 0);
}

#[test]
fn settings_databases_and_insert_ids_follow_their_clients() {
    const SHOW: &str = "SELECT DATABASE(), @@autocommit, @@collation_connection, @@character_set_results, @@sql_mode, \
        @@time_zone, @@innodb_lock_wait_timeout, @@sql_select_limit, LAST_INSERT_ID() LIMIT 1";
    let server = Mysql::start();
    server
        .sql("CREATE DATABASE `é`; GRANT ALL ON `é`.* TO app; CREATE TABLE shop.t (id INT AUTO_INCREMENT PRIMARY KEY)");
    let pooler = server.pooler("max_size = 1\nsettings = { innodb_lock_wait_timeout = 7, time_zone = '+01:00' }");
    let scripts: [(Login, &[&str]); 6] = [
        (Login::APP, &[]),
        (Login { database: "", collation: 255, ..Login::APP }, &["SET NAMES utf8mb4", "USE missing"]),
        (
            Login { collation: 8, ..Login::APP },
            &["SET autocommit = 0, sql_select_limit = 0", "USE other", "SELECT LAST_INSERT_ID(5) LIMIT 1"],
        ),
        (Login::APP, &["USE `é`", "SET NAMES latin1 COLLATE latin1_bin; SET character_set_results = NULL"]),
        (Login::APP, &["/*!40101 SET sql_mode = 'ANSI,NO_BACKSLASH_ESCAPES' */", "DO LAST_INSERT_ID(77)"]),
        (Login::APP, &["INSERT INTO t VALUES (NULL), (NULL)", "INSERT INTO t VALUES (50)", "SET time_zone = 'bad'"]),
    ];
    let play = |connect: &dyn Fn(Login) -> Client| {
        server.sql("TRUNCATE shop.t");
        let mut clients = scripts.map(|(login, _)| connect(login));
        let mut seen = Vec::new();
        for step in 0..3 {
            for (client, (_, script)) in clients.iter_mut().zip(scripts) {
                seen.extend(script.get(step).map(|sql| client.try_sql(sql).map_err(|error| error.0)));
            }
            seen.extend(clients.iter_mut().map(|client| Ok(client.sql(SHOW))));
        }
        seen
    };
    let direct = |login: Login| {
        let mut client = server.direct(login);
        client.sql("SET innodb_lock_wait_timeout = 7, time_zone = '+01:00'");
        client
    };
    assert_eq!(play(&|login| pooler.try_mysql(login).unwrap()), play(&direct));
    assert_eq!(pooler.metric("connections_closed_total", &[]), 0.0);
}

#[test]
fn a_statement_keeps_the_database_and_the_mode_of_its_prepare() {
    let server = Mysql::start_with(&["--max-prepared-stmt-count=3"]);
    server.sql("CREATE TABLE shop.w AS SELECT 'shop' v; CREATE TABLE other.w AS SELECT 'other' v");
    let pooler = server.pooler("max_size = 1\nstatements_per_backend = 2\nstatement_bytes_per_client = 2048");
    let (mut client, text) = (pooler.mysql(), "SELECT \"v\" FROM w");
    let mut ids = Vec::new();
    for change in ["DO 1", "SET sql_mode = 'ANSI_QUOTES'", "USE other"] {
        client.sql(change);
        ids.push(client.prepare(text).unwrap());
    }
    let run = |client: &mut Client, id| client.run(COM_STMT_EXECUTE, execute(id, false, &[]));
    client.sql("BEGIN");
    for (id, expected) in ids.iter().zip(["v", "shop", "other"]).cycle().take(6) {
        assert_eq!(&run(&mut client, *id).rows[0][3..], expected.as_bytes());
    }
    assert_eq!(client.sql("SELECT DATABASE(), @@sql_mode; "), "other|ANSI_QUOTES");
    client.sql("DROP TABLE shop.w");
    assert_eq!(run(&mut client, ids[0]).error.unwrap().0, 1146);

    let too_long = client.prepare(&format!("SELECT '{}'", "x".repeat(3000))).unwrap();
    pooler.wait_for_metric("pinned_connections", &["prepared"], 1);
    assert_eq!(run(&mut client, too_long).rows.len(), 1);
    client.send(COM_STMT_CLOSE, too_long.to_le_bytes());
    wait_until_released(&pooler);
}

#[test]
fn the_types_of_one_clients_parameters_do_not_change_anothers_rows() {
    let server = Mysql::start();
    server.sql("CREATE TABLE shop.t AS SELECT 'a' v UNION SELECT 'b'");
    let pooler = server.pooler("max_size = 1");
    let mut clients = [(); 2].map(|()| pooler.mysql());
    let ids = clients.each_mut().map(|client| client.prepare("SELECT v FROM t WHERE v = ?").unwrap());
    for _ in 0..2 {
        for (index, parameters, count) in [(0, vec![0, 1, 0xFE, 0, 1, b'b'], 1), (1, numbers(&[0], true), 2)] {
            assert_eq!(clients[index].run(COM_STMT_EXECUTE, execute(ids[index], false, &parameters)).rows.len(), count);
        }
    }
}

#[test]
fn other_state_pins_its_backend_and_is_cleared_afterwards() {
    let server = Mysql::start();
    server.sql(
        "USE shop; CREATE TABLE t (n INT); CREATE ROLE extra; GRANT extra TO app; \
         CREATE DEFINER = app PROCEDURE quiet() SELECT 1 INTO @a; CREATE DEFINER = root@localhost PROCEDURE hidden() DO 1; \
         CREATE DEFINER = root@localhost PROCEDURE trusted() DO 1; CREATE DEFINER = app PROCEDURE plain() SELECT 1; \
         CREATE DEFINER = app FUNCTION loud() RETURNS INT NO SQL BEGIN SET @a = 1; RETURN 1; END",
    );
    let pooler = server.pooler("max_size = 1\nharmless_routines = ['trusted']");
    let leftovers = "SELECT @a, @@wait_timeout, IS_FREE_LOCK('k'), CURRENT_ROLE(), (SELECT COUNT(*) FROM t)";
    let clean = pooler.mysql().sql(leftovers);
    for (sql, reason) in [
        ("SELECT @a := 1", "user_variable"),
        ("SET wait_timeout = 99", "setting"),
        ("SET sql_auto_is_null = 1", "setting"),
        ("SET ROLE extra", "setting"),
        ("CREATE TEMPORARY TABLE t SELECT 1 n", "temp"),
        ("DO GET_LOCK('k', 0)", "lock"),
        ("LOCK TABLES t WRITE", "lock"),
        ("PREPARE q FROM 'DO 1'", "prepared"),
        ("HANDLER t OPEN", "handler"),
        ("CALL quiet()", "routine"),
        ("CALL hidden()", "routine"),
        ("DO loud()", "other"),
        (&format!("DO '{}', @a := 1", "x".repeat(100_000)), "user_variable"),
    ] {
        let mut client = pooler.mysql();
        client.sql(sql);
        pooler.wait_for_metric("pinned_connections", &[reason], 1);
        if sql.len() % 2 == 0 {
            assert_eq!(client.run(COM_RESET_CONNECTION, "").error, None);
        } else {
            client = pooler.mysql();
        }
        assert_eq!(pooler.mysql().sql(leftovers), clean, "{reason}");
        assert_eq!(client.sql(leftovers), clean, "{reason}");
    }
    let mut client = pooler.mysql();
    for sql in ["CALL plain()", "CALL shop.trusted", "SELECT 'a@b', @@version", "SET SESSION TRANSACTION READ ONLY"] {
        client.sql(sql);
        wait_until_released(&pooler);
    }
    assert_eq!(client.error("INSERT INTO t VALUES (1)").0, 1792);
    pooler.mysql().sql("INSERT INTO t VALUES (1)");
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
    client.sql("BEGIN");
    for sql in ["START TRANSACTION", "SET autocommit = 0"] {
        let mut refused = pooler.mysql();
        assert_eq!([refused.error(sql).0, refused.error("DO 1").0], [1040, 0]);
    }
    pooler.wait_for_metric("clients_ended_total", &["no_backend"], 2);
}

#[test]
fn what_a_statement_leaves_goes_to_its_own_client_or_to_nobody() {
    let server = Mysql::start();
    server.sql("CREATE TABLE shop.t AS SELECT 1 n UNION SELECT 2 UNION SELECT 3");
    let pooler = server.pooler("max_size = 1");
    let (mut client, mut stranger) = (pooler.mysql(), pooler.mysql());
    client.sql("SELECT CAST('private' AS SIGNED)");
    assert!(client.sql("SHOW WARNINGS").contains("private"));
    client.sql("SELECT SQL_CALC_FOUND_ROWS n FROM t LIMIT 1");
    assert_eq!(client.sql("SELECT FOUND_ROWS()"), "3");
    client.sql("SELECT CAST('private' AS SIGNED) FROM t");
    assert_eq!(stranger.sql("SELECT FOUND_ROWS()"), "1");
    stranger.sql("SELECT 1");
    assert_eq!(stranger.sql("SHOW WARNINGS"), "");
    for question in ["SHOW WARNINGS", "SELECT ROW_COUNT()", "SELECT FOUND_ROWS()"] {
        assert!(client.error(question).1.contains("no longer has"));
    }
    let padding = " ".repeat(20_000);
    for (script, expected) in [
        (&["SHOW WARNINGS"][..], ""),
        (&["DO 1; SHOW WARNINGS"], ""),
        (&[&format!("{padding} SHOW WARNINGS")], ""),
        (&["DO 1; SELECT FOUND_ROWS()"], "1"),
        (&["SHOW WARNINGS", "SELECT FOUND_ROWS()"], "1"),
    ] {
        client.sql("SELECT CAST('private' AS SIGNED) FROM t; SELECT 1 UNION SELECT 2");
        let mut newcomer = pooler.mysql();
        assert_eq!(
            script.iter().map(|sql| newcomer.sql(sql)).collect::<Vec<_>>().pop().unwrap(),
            expected,
            "{}",
            script[0].trim()
        );
    }
    client.sql("SELECT CAST('private' AS SIGNED)");
    stranger.prepare("SELECT * FROM t").unwrap();
    assert!(client.error("SHOW WARNINGS").1.contains("no longer has"));
    if is_mariadb() {
        server.sql("USE shop; CREATE SEQUENCE s; CREATE TABLE u (id INT DEFAULT NEXT VALUE FOR s)");
        assert_eq!(client.sql("BEGIN; INSERT INTO u VALUES ()"), "");
        assert_eq!(client.sql("SELECT PREVIOUS VALUE FOR s; COMMIT"), "1");
        assert!(stranger.error("SELECT LASTVAL(s)").1.contains("no longer has"));
    }
}

#[test]
fn a_backend_is_reset_between_users_and_a_session_keeps_everything() {
    let server = Mysql::start_with(&["--init-connect=SET @from_server = 1"]);
    server.sql("CREATE DEFINER = app FUNCTION shop.silent() RETURNS INT NO SQL RETURN GET_LOCK('k', 0)");
    let users =
        ["app", "second"].map(|user| format!("[users.{user}]\npassword = '{PASSWORD}'\npools = ['shop']\n")).concat();
    let pooler = server.pooler(&format!("max_size = 1\n{users}"));
    pooler.mysql().sql("DO silent()");
    let mut second = pooler.try_mysql(Login { user: "second", ..Login::APP }).unwrap();
    assert_eq!(second.sql("SELECT IS_FREE_LOCK('k'), @from_server"), "1|1");
    second.change_user(Login { database: "", ..Login::APP }).unwrap();
    assert_eq!(second.sql("SELECT DATABASE(), @from_server"), "NULL|1");

    let sessions = server.pooler("max_size = 1\nmode = 'session'");
    let mut client = sessions.mysql();
    client.sql(
        "SET @a = 5; CREATE TEMPORARY TABLE t (id INT AUTO_INCREMENT PRIMARY KEY); INSERT INTO t VALUES (NULL), (NULL)",
    );
    assert_eq!(client.sql("SELECT ROW_COUNT(), LAST_INSERT_ID(), @a"), "2|1|5");
    client.sql("CREATE FUNCTION own_id() RETURNS INT NO SQL RETURN LAST_INSERT_ID(); SET foreign_key_checks = 0");
    assert_eq!(client.sql("SELECT own_id()"), "1");
    if is_mariadb() {
        assert_eq!(client.sql("CREATE SEQUENCE s; DO NEXTVAL(s); SELECT LASTVAL(s)"), "1");
    }
    drop(client);
    assert_eq!(sessions.mysql().sql("SELECT @a, LAST_INSERT_ID(), @from_server"), "NULL|0|1");
}

#[test]
fn clients_with_other_flags_get_backends_of_their_own() {
    let server = Mysql::start();
    server.sql("CREATE TABLE shop.t AS SELECT 1 n");
    let pooler = server.pooler("");
    let counting_matches = Login { flags: Login::APP.flags | Flags::CLIENT_FOUND_ROWS, ..Login::APP };
    let mut clients = [Login::APP, counting_matches].map(|login| pooler.try_mysql(login).unwrap());
    let logins = || server.sql("SELECT CONNECTION_ID()").parse::<u32>().unwrap();
    let before = logins();
    for _ in 0..50 {
        assert_eq!(clients.each_mut().map(|client| client.run(COM_QUERY, "UPDATE t SET n = 1").affected_rows), [0, 1]);
    }
    assert!(logins() - before < 10, "backends were opened again and again");
    server.sql("CREATE PROCEDURE shop.p() SELECT 1");
    assert_eq!(pooler.try_mysql(Login { flags: Flags::empty(), ..Login::APP }).unwrap().error("CALL p()").0, 1312);
}
