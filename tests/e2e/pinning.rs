//! State that cannot move pins a backend for as long as it exists, and no longer.

use crate::support::{comparison::compare, pooler::Pooler, postgres::Postgres, wait_for, wire::*};

const LEFTOVERS: &str = "SELECT (SELECT count(*) FROM pg_listening_channels()), (SELECT count(*) FROM pg_cursors), \
    to_regclass('scratch'), to_regtype('mood'), pg_try_advisory_xact_lock(7), coalesce(current_setting('app.hidden', true), '')";

#[test]
fn each_kind_of_session_state_pins_until_it_is_gone() {
    compare(|harness| {
        let mut client = harness.connect();
        for (reason, take, use_state, release) in [
            (
                "advisory_lock",
                "SELECT pg_catalog.\"pg_try_advisory_lock\" (7)",
                "SELECT 1",
                "SELECT pg_advisory_unlock_all()",
            ),
            ("advisory_lock", "BEGIN; SELECT pg_advisory_lock_shared(7); ROLLBACK", "SELECT 1", "DISCARD ALL"),
            ("temp", "SELECT 1 AS n INTO TEMPORARY scratch", "TABLE scratch", "DISCARD TEMP"),
            ("temp", "CREATE TYPE pg_temp.mood AS ENUM ('ok')", "SELECT 'ok'::mood::text", "DROP TYPE mood"),
            (
                "temp",
                "DO $$ BEGIN EXECUTE 'CREATE ' || 'TEMP TABLE scratch ()'; END $$",
                "TABLE scratch",
                "DROP TABLE scratch",
            ),
            ("cursor", "DECLARE c SCROLL CURSOR WITH HOLD FOR VALUES (1), (2)", "FETCH c", "CLOSE ALL"),
            ("setting", "SELECT set_config('app.' || 'hidden', 'x', false)", "SHOW app.hidden", "DISCARD ALL"),
            (
                "setting",
                "DO $$ BEGIN EXECUTE format('SET app.%I = 1', 'hidden'); END $$",
                "SHOW app.hidden",
                "DISCARD ALL",
            ),
        ] {
            client.sql(take);
            harness.take_last_backend_with_pins(&[reason], LEFTOVERS);
            client.sql(use_state);
            client.batch(&[&extended(release, &[])]);
            harness.take_last_backend(LEFTOVERS);
        }
        [client]
    });
}

#[test]
fn look_alikes_pin_nothing() {
    compare(|harness| {
        let mut outsider = harness.postgres.superuser("shop");
        outsider.value("SELECT pg_advisory_lock(8)");
        let mut client = harness.connect();
        for sql in [
            "SELECT pg_try_advisory_lock(8)",
            "BEGIN; CREATE TEMP TABLE scratch () ON COMMIT DROP; DECLARE c CURSOR FOR SELECT 1; COMMIT",
            "BEGIN; LISTEN a; CREATE TEMP TABLE scratch (); ROLLBACK",
            "SELECT $a$ $b$; LISTEN x $a$, E'\\'; LOAD ''x''', 1 AS \"; listen y\" /* ; SET ROLE visitor */",
            "CLOSE ALL; UNLISTEN *; SELECT pg_advisory_unlock_all(); RESET ALL; DISCARD PLANS",
            "LOAD 'not_allowed'",
            "CREATE TABLE lasting (load int, listen int); UPDATE lasting SET load = 1",
        ] {
            client.sql(sql);
            harness.take_last_backend(LEFTOVERS);
        }
        [client]
    });
}

#[test]
fn a_notification_reaches_an_idle_listener_and_a_disconnect_resets_its_backend_at_once() {
    let postgres = Postgres::start();
    let pooler = Pooler::for_shop(&postgres, "max_size = 1");
    for sends_terminate in [true, false] {
        let mut client = pooler.connect("shop");
        client.value("LISTEN jobs; SELECT pg_advisory_lock(7); CREATE TEMP TABLE scratch ()");
        postgres.superuser("shop").value("NOTIFY jobs, 'wake up'");
        assert_eq!(client.receive().summary(), r"A jobs\x00wake up\x00");
        let own = client.sql("NOTIFY jobs").into_iter().find(|reply| reply.tag == b'A').unwrap();
        assert_eq!(own.body[..4], client.key[..4]);
        if sends_terminate {
            client.send(&[TERMINATE]);
        }
        drop(client);
        wait_for("the lock to go", || postgres.sql("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'") == "0");
        assert_eq!(pooler.connect("shop").value("SELECT count(*) FROM pg_listening_channels()"), "0");
    }
    assert_eq!(pooler.metric("connections_closed_total", &[]), 0.0);
}

#[test]
fn state_that_no_reset_removes_closes_the_backend() {
    let postgres = Postgres::start();
    postgres.sql("ALTER ROLE app SUPERUSER");
    let pooler = Pooler::for_shop(&postgres, "max_size = 1");
    for (index, sql) in
        ["LOAD 'auto_explain'", "SELECT setseed(0.5)", "SET temp_buffers = '16MB'"].into_iter().enumerate()
    {
        let mut client = pooler.connect("shop");
        client.value(sql);
        client.value("DISCARD ALL");
        assert_eq!(pooler.metric("pinned_connections", &["load"]), 1.0);
        client.quit();
        pooler.wait_for_metric("connections_closed_total", &["tainted"], index + 1);
    }
}

#[test]
fn max_pinned_keeps_a_backend_for_everyone_else() {
    let postgres = Postgres::start();
    let pooler = Pooler::for_shop(&postgres, "max_size = 2");
    let (mut first, mut second) = (pooler.connect("shop"), pooler.connect("shop"));
    first.value("SELECT pg_advisory_lock(1)");
    let error = second.error("CREATE TABLE items AS SELECT 1; SELECT pg_advisory_lock(7)");
    error.assert_error(
        "FATAL",
        "53300",
        "(advisory_lock), and pool \"shop\" already has max_pinned = 1. Its last transaction had ended",
    );
    assert_eq!(pooler.connect("shop").value("SELECT pg_try_advisory_xact_lock(7) FROM items"), "t");
}

#[test]
fn notifications_during_state_probes_lose_no_reply() {
    let postgres = Postgres::start();
    let pooler = Pooler::for_shop(&postgres, "");
    let (mut listener, mut notifier) = (pooler.connect("shop"), postgres.superuser("shop"));
    listener.value("LISTEN news");
    for _ in 0..300 {
        notifier
            .send(&[&query("SELECT count(pg_notify('news', repeat('x', 5000) || n)) FROM generate_series(1, 8) n")]);
        listener.send(&[&query("RESET work_mem"), &query("SELECT 1")]);
        assert_eq!(
            [listener.until(b'Z'), listener.until(b'Z')].map(|replies| first_column(replies).unwrap()),
            ["", "1"]
        );
        notifier.until(b'Z');
    }
}
