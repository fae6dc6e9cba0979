//! State follows its client, and a stranger never finds it.

use crate::support::{
    mysql::{Mysql, is_mariadb},
    mysql_wire::{Command::*, *},
    pooler::PASSWORD,
    wait_for,
};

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
    client.hold_backend();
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
    pooler.wait_until_released();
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
fn a_backend_is_reset_between_users_and_a_session_keeps_everything() {
    let server = Mysql::start_with(&["--init-connect=SET @from_server = 1"]);
    server.sql("CREATE DEFINER = app FUNCTION shop.silent() RETURNS INT NO SQL RETURN GET_LOCK('k', 0)");
    let users =
        ["app", "second"].map(|user| format!("[users.{user}]\npassword = '{PASSWORD}'\npools = ['shop']\n")).concat();
    let pooler = server.pooler(&format!("max_size = 1\nharmless_routines = ['silent']\n{users}"));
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

#[test]
fn every_variable_that_a_session_can_set_follows_it_or_pins() {
    // These differ for each session or statement, except the last two, which MariaDB shares among all sessions.
    const TICKING: [&str; 8] = [
        "timestamp",
        "pseudo_thread_id",
        "rand_seed1",
        "rand_seed2",
        "statement_id",
        "original_commit_timestamp",
        "max_relay_log_size",
        "sql_slave_skip_counter",
    ];
    let server = Mysql::start_with(&["--init-connect=SET lc_time_names = 'sv_SE'"]);
    let pooler = server.pooler("max_size = 1");
    let list = |client: &mut Client| {
        let shown = client.sql("SHOW SESSION VARIABLES");
        let pairs = shown.lines().filter_map(|line| line.split_once('|')).filter(|(name, _)| !TICKING.contains(name));
        pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect::<Vec<_>>()
    };
    let (mut stranger, mut followed) = (pooler.mysql(), 0);
    let defaults = list(&mut stranger);
    for (name, value) in &defaults {
        let other = match (value.as_str(), value.parse::<u64>()) {
            ("ON" | "OFF", _) => format!("{}", value == "OFF"),
            (_, Ok(number)) if !name.contains("max_statement_time") => format!("{}", number / 2 + 4096),
            ("sv_SE", _) => "'de_DE'".to_owned(),
            _ => continue,
        };
        let (mut direct, show) = (server.direct(Login::APP), format!("SELECT @@SESSION.{name}"));
        let set = format!("SET SESSION {name} = {other}");
        if direct.try_sql(&set).is_err()
            || name == "profiling"
            || name == "sql_auto_is_null"
            || name.starts_with("pseudo")
            || name.ends_with("insert_id")
        {
            continue;
        }
        let (mut client, before) = (pooler.mysql(), stranger.sql(&show));
        client.sql(&set);
        assert_eq!((stranger.try_sql(&show), client.sql(&show)), (Ok(before), direct.sql(&show)), "{set}");
        followed += 1;
    }
    assert!(followed > 70, "{followed}");
    assert_eq!(list(&mut stranger).into_iter().find(|pair| !defaults.contains(pair)), None);
}

#[test]
fn a_client_gets_the_timeout_and_the_trackers_that_it_asks_for() {
    let server = Mysql::start();
    server.sql("CREATE TABLE shop.t (n INT)");
    let pooler = server.pooler("max_size = 1");
    let tracking = Login { flags: Login::APP.flags | Flags::CLIENT_SESSION_TRACK, ..Login::APP };
    let play = |mut client: Client| {
        [
            "SET @a = 1",
            "SET session_track_state_change = ON",
            "SET @a = 2",
            "SET session_track_state_change = 0",
            "SET @a = 3",
        ]
        .into_iter()
        .chain(["SET session_track_system_variables = 'sql_notes'", "SET sql_notes = 0", "SET time_zone = '+01:00'"])
        .map(|sql| (pooler.mysql().sql("SELECT @a"), client.run(COM_QUERY, sql).packets))
        .collect::<Vec<_>>()
    };
    assert_eq!(play(pooler.try_mysql(tracking).unwrap()), play(server.direct(tracking)));

    let backend = pooler.mysql().sql("SELECT CONNECTION_ID()");
    for (count, then) in [(1, "SELECT 1"), (2, "BEGIN")] {
        let mut client = pooler.mysql();
        assert_eq!(client.sql("SET wait_timeout = 2; SELECT @@wait_timeout"), "2");
        client.sql(then);
        pooler.wait_for_metric("clients_ended_total", &["client_idle_timeout"], count);
        let mut last = Vec::new();
        client.socket.read_to_end(&mut last).unwrap();
        assert_eq!(last.get(3..7), (!is_mariadb()).then_some(&[0, 0xFF, 0xBF, 0x0F][..]), "packet 0 has error 4031");
    }
    assert_eq!(pooler.mysql().sql("SELECT CONNECTION_ID(), @@wait_timeout"), backend + "|28800");
}

#[test]
fn the_servers_limit_of_statements_is_reached_only_by_those_in_use() {
    let server = Mysql::start_with(&["--max-prepared-stmt-count=8"]);
    let pooler = server.pooler("max_size = 2");
    let (mut client, mut other, mut outsider) = (pooler.mysql(), pooler.mysql(), server.direct(Login::APP));
    other.hold_backend();
    for number in 0..40 {
        if number == 20 {
            while outsider.prepare("DO 1").is_ok() {}
            server.sql("SET GLOBAL max_prepared_stmt_count = 7");
        }
        for client in [&mut client, &mut other] {
            let id = client.prepare(&format!("SELECT '{number}'")).unwrap();
            assert_eq!(client.run(COM_STMT_EXECUTE, execute(id, false, &[])).rows.len(), 1);
        }
    }
}

#[test]
fn a_client_may_go_on_or_leave_while_its_insert_id_is_read() {
    let server = Mysql::start();
    server.sql("CREATE TABLE shop.t (id INT AUTO_INCREMENT PRIMARY KEY)");
    let pooler = server.pooler("max_size = 1");
    let (mut client, mut stranger) = (pooler.mysql(), pooler.mysql());
    for round in 1..=30 {
        for _ in 0..10 {
            client.sql("INSERT INTO t VALUES (NULL)");
        }
        let mut leaver = pooler.mysql();
        leaver.sql(&format!("INSERT INTO t VALUES (-{round})"));
        leaver.send(COM_QUIT, "");
        assert_eq!(
            [&mut stranger, &mut client].map(|one| one.sql("SELECT LAST_INSERT_ID() + 0")),
            [0, 10 * round].map(|id| id.to_string())
        );
    }
    assert_eq!(pooler.metric("connections_closed_total", &[]), 0.0);
}

#[test]
fn a_clients_role_does_not_make_its_backend_look_outdated() {
    let server = Mysql::start();
    server.sql("CREATE ROLE extra; GRANT extra TO app; SET GLOBAL log_output = 'TABLE', GLOBAL general_log = ON");
    let pooler = server.pooler("max_size = 1");
    let mut client = pooler.mysql();
    let backend = client.sql("SET ROLE extra; SELECT CONNECTION_ID()");
    pooler.wait_until_released();
    server.sql("TRUNCATE mysql.general_log");
    wait_for("a login to have the defaults read again", || {
        pooler.mysql();
        server.sql("SELECT COUNT(*) FROM mysql.general_log WHERE argument LIKE 'SELECT CAST(CURRENT_ROLE%'") != "0"
    });
    assert_eq!(client.sql("SELECT CONNECTION_ID(), CURRENT_ROLE() LIKE '%extra%'"), backend + "|1");
}
