//! How many round trips to the server a client waits for, and what must hold although some are saved.

use crate::support::{
    mysql::Mysql,
    mysql_wire::{Command::*, *},
    pooler::Pooler,
    slow_link::SlowLink,
    wait_for,
};

const COUNTS: [(&[&str], usize); 9] = [
    (&["SELECT 1"], 1),
    (&["BEGIN", "SELECT 1", "COMMIT"], 2),
    (&["START TRANSACTION", "UPDATE t SET n = n + 1", "COMMIT"], 2),
    (&["BEGIN", "ROLLBACK"], 0),
    (&["SET time_zone = '+01:00'", "SELECT 1"], 2),
    (&["SET NAMES utf8mb4", "SET @a = 1", "SELECT 1"], 3),
    (&["BEGIN", "SET sort_buffer_size = 65536", "SELECT 1", "COMMIT"], 3),
    (&["SELECT GET_LOCK('job', 0)", "SELECT RELEASE_LOCK('job')"], 2),
    (&["SET @a = 2", "BEGIN", "SELECT @a", "COMMIT"], 3),
];
const PLAIN: Login = Login { flags: Flags::empty(), ..Login::APP };

#[test]
fn a_client_waits_for_no_more_round_trips_than_it_would_directly() {
    let server = Mysql::start();
    server.sql("CREATE TABLE shop.t (n INT); INSERT INTO shop.t VALUES (1)");
    let link = SlowLink::to(server.port);
    let pool = server.pool().replace(&format!(":{}/", server.port), &format!(":{}/", link.port));
    let pooler = Pooler::start(&(pool + "max_size = 1"));
    let mut client = pooler.try_mysql(PLAIN).unwrap();
    for (steps, expected) in COUNTS {
        link.assert_count(&format!("{steps:?}"), expected, || steps.iter().for_each(|sql| drop(client.sql(sql))));
    }
    link.assert_count("a ping", 0, || assert_eq!(client.run(COM_PING, []).error, None));
    link.assert_count("a SET and a ping", 1, || {
        client.sql("SET @a = 3");
        assert_eq!(client.run(COM_PING, []).error, None);
    });
    // Nothing would keep a prepared write from running after a BEGIN that has failed, so it waits for the OK.
    for (sql, expected) in [("SELECT n FROM t", 2), ("UPDATE t SET n = 1", 3)] {
        let id = client.prepare(sql).unwrap();
        link.assert_count(sql, expected, || {
            client.sql("BEGIN");
            assert_eq!(client.run(COM_STMT_EXECUTE, execute(id, false, &[])).error, None);
            client.sql("COMMIT");
        });
    }
}

#[test]
fn a_deferred_begin_gives_the_packets_of_a_direct_connection() {
    let server = Mysql::start();
    server.sql("CREATE TABLE shop.t (n INT)");
    let pooler = server.pooler("max_size = 1");
    let play = |mut client: Client| {
        let mut replies = Vec::new();
        for setting in [
            "DO 1",
            "SET SESSION TRANSACTION READ ONLY",
            "SET SESSION TRANSACTION READ WRITE",
            "SET completion_type = 1",
        ] {
            client.sql(setting);
            for first in [
                "INSERT INTO t VALUES (1);",
                "INSERT INTO t VALUES (LENGTH(';'))",
                "INSERT INTO t VALUES (2); DELETE FROM t",
                "SELECT ROW_COUNT() + 1",
                "not sql",
                "",
                "/* nothing */",
                "BEGIN",
                "COMMIT",
            ] {
                for begin in ["BEGIN", "start transaction read only"] {
                    let steps = [begin, first, "SELECT COUNT(*) FROM t", "ROLLBACK AND NO CHAIN"];
                    for sql in steps {
                        let mut reply = client.run(COM_QUERY, sql);
                        // leasepool writes the EOF before the rows, and cannot know all of its flags.
                        reply.early_eofs.iter().for_each(|at| reply.packets[*at].clear());
                        replies.push((setting, first, sql, reply.packets));
                    }
                }
            }
        }
        replies
    };
    for login in [PLAIN, Login { flags: Login::APP.flags | Flags::CLIENT_SESSION_TRACK, ..PLAIN }] {
        let direct = play(server.direct_by_tcp(login));
        play(pooler.try_mysql(login).unwrap())
            .iter()
            .zip(&direct)
            .for_each(|(pooled, direct)| assert_eq!(pooled, direct));
    }
}

#[test]
fn a_first_statement_never_runs_without_its_begin() {
    let mut server = Mysql::start();
    server.sql("CREATE TABLE shop.t (n INT)");
    let pooler = server.pooler("max_size = 1\nacquire_timeout = '200ms'");
    let (mut holder, mut client) = (pooler.mysql(), pooler.mysql());
    holder.hold_backend();
    client.sql("BEGIN");
    assert_eq!(client.error("INSERT INTO t VALUES (1)").0, 1040);
    holder.sql("COMMIT");
    // As after any error, the transaction is still open.
    wait_for("the backend", || client.try_sql("INSERT INTO t VALUES (2)").is_ok());
    client.sql("ROLLBACK");
    assert_eq!(server.sql("SELECT COUNT(*) FROM shop.t"), "0");

    // The server trims this byte as white space in latin1, and the scan does not.
    let mut odd = pooler.try_mysql(Login { collation: 8, ..Login::APP }).unwrap();
    odd.sql("BEGIN");
    assert!(odd.run(COM_QUERY, b"\xA0").error.is_some());

    server.crash();
    wait_for("a ping to fail", || client.run(COM_PING, []).error.is_some());
}

#[test]
fn a_probe_is_not_put_off_if_the_next_query_depends_on_it() {
    let server = Mysql::start();
    let pooler = server.pooler("");
    for first in ["SELECT 1", "SELECT ROW_COUNT()"] {
        let mut client = pooler.mysql();
        client.sql("SET sql_mode = 'NO_BACKSLASH_ESCAPES'");
        assert!(client.error(&format!(r"{first}, '\'; KILL 4242; -- '")).1.contains("leasepool takes KILL only"));
    }
}
