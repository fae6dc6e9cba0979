//! Which of PostgreSQL's requests go to a replica, and what a client sees there.

use std::{thread::sleep, time::Duration};

use crate::support::{
    pooler::Pooler,
    postgres::Postgres,
    replicas::{Cluster, Server, Session},
    wait_for,
    wire::{Client, FLUSH, SYNC, call, describe, extended, first_column, parse, query},
};

const WHERE: &str = "SELECT pg_is_in_recovery()";
const STANDBY: &str = "t";
const PRIMARY: &str = "f";

/// Runs each statement on a new client, and returns what the last one gives.
fn last_of(pooler: &Pooler, statements: &[&str]) -> String {
    let mut client = pooler.connect("shop");
    statements.iter().map(|sql| client.value(sql)).last().unwrap()
}

fn value_of(client: &mut Client, messages: &[&[u8]]) -> String {
    first_column(client.batch(messages)).unwrap()
}

#[test]
fn only_transactions_that_are_declared_read_only_go_to_a_replica() {
    let cluster = Cluster::<Postgres>::start(1);
    for keys in ["", "defer_begin = false"] {
        let (pooler, read_only) = (cluster.pooler(keys, ""), "SET default_transaction_read_only = on");
        for (statements, expected) in [
            (&[WHERE][..], PRIMARY),
            (&["BEGIN", WHERE], PRIMARY),
            (&["BEGIN READ ONLY", WHERE], STANDBY),
            (&["start transaction isolation level repeatable read, read only", WHERE], STANDBY),
            (&["BEGIN READ ONLY; SELECT pg_is_in_recovery(); COMMIT"], STANDBY),
            (&["BEGIN READ ONLY; COMMIT; SELECT pg_is_in_recovery()"], PRIMARY),
            (&["SELECT 1", "SET work_mem = '9MB'", "SELECT version()", "ROLLBACK", "BEGIN READ ONLY", WHERE], STANDBY),
            (&["BEGIN ISOLATION LEVEL SERIALIZABLE READ ONLY", WHERE], PRIMARY),
            (&["SET default_transaction_isolation = serializable", "BEGIN READ ONLY", WHERE], PRIMARY),
            (&[read_only, WHERE], STANDBY),
            (&[read_only, "BEGIN", WHERE], STANDBY),
            (&[read_only, "BEGIN READ WRITE", WHERE], PRIMARY),
            (&[read_only, "RESET default_transaction_read_only", WHERE], PRIMARY),
            (&[read_only, "SELECT pg_is_in_recovery() FROM pg_advisory_xact_lock(1)"], PRIMARY),
            (&["LISTEN news", "BEGIN READ ONLY", WHERE], PRIMARY),
            (&["CREATE TEMP TABLE mine ()", "BEGIN READ ONLY", WHERE], PRIMARY),
        ] {
            assert_eq!(last_of(&pooler, statements), expected, "{statements:?} with {keys:?}");
        }
        // This is how pgjdbc begins.
        assert_eq!(
            value_of(&mut pooler.connect("shop"), &[&extended("BEGIN READ ONLY", &[]), &extended(WHERE, &[])]),
            STANDBY
        );
        assert_eq!(
            pooler.connect_with("shop", &[("options", "-c default_transaction_read_only=true")]).value(WHERE),
            STANDBY
        );
        assert_eq!(pooler.fallbacks("serializable") + pooler.fallbacks("session"), if keys.is_empty() { 3 } else { 2 });
    }
    let pooler = cluster.pooler("", "");
    assert_eq!(last_of(&pooler, &["BEGIN READ ONLY", "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE", WHERE]), PRIMARY);
    cluster.primary.run("ALTER DATABASE shop SET default_transaction_isolation = serializable");
    let pooler = cluster.pooler("", "");
    assert_eq!(last_of(&pooler, &["BEGIN READ ONLY", WHERE]), PRIMARY);
    assert_eq!(last_of(&pooler, &["BEGIN ISOLATION LEVEL READ COMMITTED READ ONLY", WHERE]), STANDBY);
}

#[test]
fn auto_sends_a_select_that_only_reads() {
    let cluster = Cluster::<Postgres>::start(1);
    cluster.primary.run(
        "CREATE SEQUENCE numbers; CREATE FUNCTION steady() RETURNS int STABLE RETURN 1; \
         CREATE FUNCTION restless() RETURNS int RETURN 1; CREATE VIEW indirect AS SELECT restless(); \
         CREATE FUNCTION outer_one() RETURNS int STABLE LANGUAGE plpgsql AS 'BEGIN RETURN restless(); END'; \
         CREATE FUNCTION sets() RETURNS text STABLE RETURN set_config('app.who', 'me', false); \
         CREATE DOMAIN odd AS int DEFAULT restless()",
    );
    let pooler = cluster.pooler("", "reads = 'auto'");
    for (rest, expected) in [
        ("", STANDBY),
        ("FROM counters WHERE id = 1 AND 'for update' <> '' -- into", STANDBY),
        ("FROM steady(), random()", STANDBY),
        ("FROM counters WHERE id = 1 FOR UPDATE", PRIMARY),
        ("FROM counters WHERE id = 1 FOR KEY SHARE", PRIMARY),
        ("FROM nextval('numbers')", PRIMARY),
        ("FROM pg_try_advisory_xact_lock(1)", PRIMARY),
        ("FROM pg_notify('news', '')", PRIMARY),
        ("FROM pg_stat_activity LIMIT 1", PRIMARY),
        ("FROM numbers WHERE last_value > 0", PRIMARY),
        ("FROM restless()", PRIMARY),
        ("FROM indirect", PRIMARY),
        ("FROM outer_one()", PRIMARY),
        ("FROM sets()", PRIMARY),
        ("; SELECT WHERE false", PRIMARY),
    ] {
        let sql = format!("{WHERE} {rest}");
        assert_eq!(last_of(&pooler, &[&sql]), expected, "{rest}");
        if !rest.contains(';') {
            assert_eq!(value_of(&mut pooler.connect("shop"), &[&extended(&sql, &[])]), expected, "{rest}");
            let mut client = pooler.connect("shop");
            client.batch(&[&parse("s", &sql), &describe('S', "s")]);
            assert_eq!(value_of(&mut client, &[&call("s", &[])]), expected, "{rest}");
        }
    }
    assert_eq!(last_of(&pooler, &[&format!("WITH w AS (DELETE FROM counters WHERE false) {WHERE}")]), PRIMARY);
    assert_eq!(last_of(&pooler, &["BEGIN", WHERE]), PRIMARY);
    assert_eq!(pooler.metric("replica_fallbacks_total", &[]), 0.0);

    // A routine that leaves no state may still write.
    pooler.reload(&cluster.config("harmless_routines = ['restless', 'sets']", "reads = 'auto'"));
    wait_for("the routine to count as harmless", || last_of(&pooler, &[&format!("{WHERE} FROM sets()")]) == STANDBY);
    assert_eq!(last_of(&pooler, &[&format!("{WHERE} FROM indirect")]), PRIMARY);
}

#[test]
fn a_read_that_the_standby_refuses_goes_to_the_primary_unseen() {
    let cluster = Cluster::<Postgres>::start(1);
    cluster.primary.run(
        "CREATE SEQUENCE numbers; CREATE VIEW draws AS SELECT nextval('numbers'); CREATE UNLOGGED TABLE fleeting AS SELECT 5 n; \
         CREATE VIEW late AS SELECT CASE n WHEN 2 THEN nextval('numbers') END FROM generate_series(1, 2) n",
    );
    let (pooler, sql) = (cluster.pooler("", "reads = 'auto'"), "SELECT * FROM draws");
    let scripts: [&[&[u8]]; 4] = [
        &[&query(sql), &query("SELECT 1")],
        &[&extended(sql, &[]), SYNC, &call("", &[]), SYNC],
        &[&parse("s", sql), &describe('S', "s"), FLUSH, &call("s", &[]), SYNC, &call("s", &[]), SYNC],
        &[&query("TABLE fleeting"), &query("SELECT 1")],
    ];
    for (count, script) in (1..).zip(scripts) {
        let transcript = |mut client: Client| {
            cluster.primary.run("SELECT setval('numbers', 1)");
            client.transcript.clear();
            client.send(script);
            (0..2).for_each(|_| drop(client.until(b'Z')));
            client.transcript
        };
        assert_eq!(transcript(pooler.connect("shop")), transcript(cluster.primary.superuser("shop")));
        assert_eq!(pooler.fallbacks("refused"), count);
    }
    // Once a row has been sent, the error is the client's.
    pooler.connect("shop").error("SELECT * FROM late").assert_error("ERROR", "25006", "nextval");
}

#[test]
fn a_client_keeps_its_session_on_a_replica_and_sees_no_standby() {
    let cluster = Cluster::<Postgres>::start(1);
    cluster.replicas[0].set("default_transaction_read_only", "on");
    cluster.replicas[0].set("DateStyle", "German, DMY");
    let pooler = cluster.pooler("", "");
    let mut client = pooler.connect_with("shop", &[("application_name", "till")]);
    client.value("SET app.tenant = 'seven'");
    let sql = "SELECT concat(pg_is_in_recovery(), current_setting('app.tenant'), current_setting('application_name'), $1::date)";
    client.batch(&[&parse("s", sql)]);
    let announced = client.parameters.clone();
    client.value("BEGIN READ ONLY");
    assert_eq!(value_of(&mut client, &[&call("s", &["2020-01-31"])]), "tseventill2020-01-31");
    client.value("SET app.tenant = 'eight'");
    client.value("COMMIT");
    assert_eq!(value_of(&mut client, &[&call("s", &["2020-01-31"])]), "feighttill2020-01-31");
    assert_eq!(client.parameters, announced);
    assert!(!client.transcript.iter().any(|line| line.contains("in_hot_standby") && line.ends_with("on")));

    // A write that is sent right behind the read must not follow it to the replica.
    cluster.wait_until_on_replica(&mut client);
    let write = "UPDATE counters SET n = 1 WHERE id = 1 RETURNING pg_is_in_recovery()";
    let script = ["BEGIN READ ONLY", WHERE, "COMMIT", write].map(query);
    client.send(&script.each_ref().map(Vec::as_slice));
    assert_eq!([(); 4].map(|()| first_column(client.until(b'Z')).unwrap()), ["", STANDBY, "", PRIMARY]);
}

#[test]
fn a_lock_is_never_taken_on_a_replica() {
    let cluster = Cluster::<Postgres>::start(1);
    cluster.primary.run("CREATE FUNCTION run(sql text) RETURNS void LANGUAGE plpgsql AS 'BEGIN EXECUTE sql; END'");
    let pooler = cluster.pooler("statement_bytes_per_client = 2000", "");
    let too_long = parse("long", format!("SELECT pg_is_in_recovery() -- {}", "x".repeat(2000)));
    let mut client = pooler.connect("shop");
    client.value("BEGIN READ ONLY");
    assert_eq!(value_of(&mut client, &[&too_long, &call("long", &[])]), PRIMARY);
    for request in [
        [&too_long, SYNC].concat(),
        query("DO $$BEGIN PERFORM pg_advisory_xact_lock(3); END$$"),
        query("SELECT pg_notify('news', '')"),
        query("SET TRANSACTION ISOLATION LEVEL READ COMMITTED; SET default_transaction_isolation = serializable"),
        query("SELECT pg_advisory_lock(1)"),
        [&extended("SELECT pg_advisory_xact_lock($1::int)", &["1"]), SYNC].concat(),
        query("DECLARE kept CURSOR WITH HOLD FOR SELECT 1"),
        query("LISTEN news"),
        query("COMMIT; UPDATE counters SET n = 1"),
        query("LOCK counters"),
    ] {
        let mut client = pooler.connect("shop");
        for expected in [STANDBY, PRIMARY] {
            client.value("BEGIN READ ONLY");
            assert_eq!(client.value(WHERE), expected);
            client.send(&[&request]);
            match first_column(client.until(b'Z')) {
                Err(error) if expected == STANDBY => error.assert_error("ERROR", "40001", "needs the primary"),
                outcome => assert!(outcome.is_ok() && expected == PRIMARY, "{outcome:?}"),
            }
            client.value("ROLLBACK");
        }
    }
    let error = pooler.connect("shop").try_read("SELECT run('SELECT pg_adv' || 'isory_lock(2)')").unwrap_err();
    assert!(error.contains("has left state (advisory_lock) on a replica"), "{error}");
}

#[test]
fn a_write_or_a_notification_counts_however_it_comes() {
    let cluster = Cluster::<Postgres>::start(1);
    let write = "UPDATE counters SET n = n + 1 WHERE id = 1";
    cluster.primary.run(&format!("CREATE FUNCTION bump() RETURNS void LANGUAGE sql AS '{write}'"));
    let begin = query("BEGIN ISOLATION LEVEL SERIALIZABLE READ ONLY");
    let scripts: [&[&[u8]]; 3] = [
        &[&query("SELECT bump()")],
        &[&begin, &query("SELECT 1"), &query(format!("COMMIT; {write}"))],
        &[&begin, &query("SELECT 1"), &[&extended("COMMIT", &[]), &extended(write, &[]), SYNC].concat()],
    ];
    let count = |pooler: &Pooler| pooler.connect("shop").read("SELECT n FROM counters WHERE id = 1");
    for (expected, script) in (1..).zip(scripts) {
        let pooler = cluster.pooler("harmless_routines = ['*']", "consistency = 'user'");
        cluster.replicas[0].set_replaying(false);
        let mut client = pooler.connect("shop");
        for request in script {
            client.send(&[request]);
            first_column(client.until(b'Z')).unwrap();
        }
        assert_eq!(count(&pooler), expected.to_string());
        cluster.replicas[0].set_replaying(true);
    }

    let pooler = cluster.pooler("", "");
    let mut listener = pooler.connect("shop");
    listener.value("LISTEN news");
    sleep(Duration::from_millis(300));
    cluster.replicas[0].set_replaying(false);
    cluster.primary.run(&format!("{write}; NOTIFY news"));
    listener.until(b'A');
    listener.value("UNLISTEN *");
    assert_eq!(listener.read("SELECT n FROM counters WHERE id = 1"), "4");
}

#[test]
fn asynchronous_commits_are_read_and_wal_that_is_no_commit_is_no_lag() {
    let cluster = Cluster::<Postgres>::start(1);
    let pooler = cluster.pooler("", "max_lag = '2s'");
    let mut client = pooler.connect_with("shop", &[("synchronous_commit", "off")]);
    for count in 1..=5 {
        client.value(&format!("UPDATE counters SET n = {count} WHERE id = 1"));
        let sql = "SELECT concat(n, pg_is_in_recovery()) FROM counters WHERE id = 1";
        wait_for("a read on the replica", || {
            let row = client.read(sql);
            assert!(row.starts_with(&count.to_string()), "{row} after write {count}");
            row.ends_with(STANDBY)
        });
    }
    // The server flushes only the whole pages of this record, which no commit follows.
    let mut holder = cluster.primary.superuser("shop");
    holder.value(
        "BEGIN; UPDATE counters SET n = 1 WHERE id = 2; COMMIT; \
         BEGIN; SELECT pg_logical_emit_message(false, 'long', repeat('x', 30000))",
    );
    wait_for("a flush", || {
        cluster.primary.sql("SELECT pg_current_wal_insert_lsn() - pg_current_wal_flush_lsn() < 8192") == "t"
    });
    client.value("SELECT count(*) FROM counters");
    cluster.wait_until_on_replica(&mut client);
    assert_eq!(pooler.fallbacks("lag"), 0);
    holder.value("ROLLBACK");
    // The insert position is then behind a header, where no replica will ever be.
    cluster.primary.sql("SELECT pg_switch_wal(), txid_current() WHERE pg_switch_wal() IS NOT NULL");
    cluster.primary.sql("SELECT pg_switch_wal()");
    client.value("SELECT count(*) FROM counters");
    cluster.wait_until_on_replica(&mut client);
}
