//! Settings follow their client, and reach no other.

use crate::support::{comparison::compare, pooler::Pooler, postgres::Postgres, wire::*};

const SHOW: &str = "SELECT current_user, coalesce(current_setting('app.tenant', true), ''), \
    (SELECT string_agg(current_setting(name), '|') FROM unnest('{work_mem,timezone,search_path,client_encoding,xmloption,\
    lock_timeout,default_transaction_isolation,application_name,standard_conforming_strings}'::text[]) name)";

#[test]
fn every_spelling_follows_its_client() {
    compare(|harness| {
        let mut client = harness.connect();
        for sql in [
            "set Work_Mem to '5MB'",
            "/* a /* nested */ comment */ SET SESSION \"work_mem\"=6000",
            "SELECT 1; -- now\nSET app . \"Tenant\" = 'it''s; \\ é'",
            "SET TIME ZONE INTERVAL '+05:30' HOUR TO MINUTE",
            "SET SCHEMA 'a, b'",
            "SET search_path = \"$user\", 'x y', public",
            "SET XML OPTION DOCUMENT",
            "SET SESSION CHARACTERISTICS AS TRANSACTION ISOLATION LEVEL REPEATABLE READ",
            "SELECT pg_catalog.set_config('app.tenant'::text, (SELECT 'sub' || 1), false)",
            "SELECT set_config($$lock_timeout$$, set_config('work_mem', '7000', false)::char(4), 1 = 2)",
            "UPDATE pg_settings SET setting = '8000' WHERE name = 'work_mem'",
            "DO $x$ BEGIN IF true THEN SET app.tenant = 'do'; END IF; EXECUTE 'SET lock_timeout = ''9s'''; END $x$",
            "DO 'BEGIN PERFORM set_config(''app.tenant'', ''quoted'', false); END'",
            "SET ROLE visitor",
            "SET NAMES 'LATIN1'",
            "SET standard_conforming_strings = off; SET escape_string_warning = off",
            "SELECT 'a\\'b'; SET work_mem = 9000",
            "SET work_mem TO DEFAULT",
            "RESET TIME ZONE",
            "RESET ALL",
            "SET ROLE NONE",
        ] {
            client.sql(sql);
            harness.take_last_backend(SHOW);
            client.sql(SHOW);
        }
        client
            .batch(&[&parse("set", "SELECT set_config($2, $1, $3)"), &call("set", &["bound", "App.Tenant", "false"])]);
        harness.take_last_backend(SHOW);
        client.batch(&[&call("set", &["10MB", "work_mem", "f"]), &call("set", &["local", "app.tenant", "t"])]);
        harness.take_last_backend(SHOW);
        client.sql(SHOW);
        harness.note(&client.parameters);
        [client]
    });
}

#[test]
fn only_what_is_committed_lasts() {
    compare(|harness| {
        let mut client = harness.connect();
        for script in [
            &[
                "BEGIN",
                "SET work_mem = '5MB'",
                "SAVEPOINT s",
                "SET work_mem = '6MB'; SET app.tenant = 'x'",
                "ROLLBACK TO s",
                "COMMIT",
            ][..],
            &["BEGIN", "SET work_mem = '7MB'; SET ROLE visitor", "SELECT 1/0", "COMMIT"],
            &["SET lock_timeout = '1s'; SELECT 1/0"],
            &["SET lock_timeout = 'never'", "SET log_statement = 'all'", "SET data_directory = '/'", "SET no_such = 1"],
            &["BEGIN; SET work_mem = '8MB'; SET LOCAL work_mem = '9MB'; COMMIT AND CHAIN", "ROLLBACK"],
        ] {
            script.iter().for_each(|sql| drop(client.sql(sql)));
            harness.take_last_backend(SHOW);
            client.sql(SHOW);
        }
        [client]
    });
}

#[test]
fn reset_returns_to_the_startup_value() {
    compare(|harness| {
        let startup =
            [("application_name", "till"), ("options", "-c lock_timeout=3s -c app.tenant=first -c role=visitor")];
        let mut client = harness.try_connect(&startup).unwrap();
        // That release loses a startup role at DISCARD ALL, which leasepool does not imitate.
        let loses_role = client.parameters["server_version"] == "16.4";
        let change = "SET lock_timeout = 0; SET app.tenant = ''; SET application_name = 'other'; SET ROLE NONE";
        for sql in [
            "SELECT 1",
            "RESET lock_timeout; RESET app.tenant; RESET ROLE",
            "SET lock_timeout = DEFAULT; SELECT set_config('application_name', NULL, false) IS NULL",
            "RESET ALL",
            if loses_role { "RESET ALL" } else { "DISCARD ALL" },
            "BEGIN; RESET lock_timeout; ROLLBACK",
            "RESET ALL; SET lock_timeout = 0; SET app.tenant = ''",
        ] {
            client.sql(change);
            harness.take_last_backend(SHOW);
            // Even a request that is already on its way sees the startup value.
            client.send(&[&query(sql), &query(SHOW)]);
            client.until(b'Z');
            client.until(b'Z');
            harness.take_last_backend(SHOW);
            client.sql(SHOW);
            harness.note(&client.parameters);
        }
        [client]
    });
}

#[test]
fn session_authorization_follows_its_client() {
    let postgres = Postgres::start();
    let pooler = Pooler::start(&format!(
        "[pools.shop]\nurl = 'postgres://postgres@127.0.0.1:{}/shop'\nmax_size = 1",
        postgres.port
    ));
    let (mut client, mut other) = (pooler.connect("shop"), pooler.connect("shop"));
    let who = "SELECT concat_ws(' ', session_user, current_user, current_setting('log_statement'))";
    client.value("SET log_statement = 'ddl'; SET SESSION AUTHORIZATION app; SET ROLE visitor");
    for _ in 0..2 {
        assert_eq!(other.value(who), "postgres postgres none");
        assert_eq!(client.value(who), "app visitor ddl");
    }
    client.value("RESET SESSION AUTHORIZATION");
    other.value(who);
    assert_eq!(client.value(who), "postgres postgres ddl");
}

#[test]
fn a_failed_replay_keeps_the_request_from_running() {
    let postgres = Postgres::start();
    let pooler = Pooler::for_shop(&postgres, "max_size = 1");
    let (mut client, mut other) = (pooler.connect("shop"), pooler.connect("shop"));
    client.value("SET ROLE visitor");
    other.value("CREATE TABLE items (n int)");
    postgres.sql("REVOKE visitor FROM app");
    let insert = "INSERT INTO items VALUES (1)";
    client.send(&[&extended(insert, &[]), SYNC, &query(insert), &extended(insert, &[]), SYNC]);
    client.receive().assert_error("FATAL", "42501", "cannot restore this session's settings");
    assert_eq!(other.value("SELECT count(*) FROM items"), "0");
}

#[test]
fn one_clients_settings_cannot_break_the_poolers_sql_for_another() {
    let postgres = Postgres::start();
    let pooler = Pooler::for_shop(&postgres, "max_size = 1");
    let (mut client, mut other) = (pooler.connect("shop"), pooler.connect_with("shop", &[("work_mem", "5MB")]));
    client.value(
        "CREATE FUNCTION never(text, text) RETURNS bool RETURN false; CREATE OPERATOR = (LEFTARG = text, RIGHTARG = text, FUNCTION = never);
         CREATE FUNCTION current_setting(text, bool) RETURNS text RETURN 'captured'; SET search_path = public, pg_catalog",
    );
    client.value("SELECT pg_advisory_lock(1)");
    assert_eq!(pooler.metric("pinned_connections", &["advisory_lock"]), 1.0);
    client.value("SELECT pg_advisory_unlock(1)");
    client.sql("SET statement_timeout = 1");
    for _ in 0..50 {
        assert_eq!(other.value("SELECT pg_sleep(0.003); SHOW work_mem").trim(), "5MB");
        assert_ne!(client.sql("SHOW search_path").pop().unwrap().tag, 0);
    }
}

#[test]
fn local_settings_and_matching_clients_cost_no_extra_statement() {
    assert_no_extra_statement("harmless_routines = ['*']", "leasepool_own");
    // With the defaults, polls of the catalog come at any time. Each probe and each replay has a RESET ALL.
    assert_no_extra_statement("", "leasepool_own: RESET ALL");
}

fn assert_no_extra_statement(keys: &str, logged: &str) {
    let postgres = Postgres::start();
    let pooler = Pooler::for_shop(&postgres, &format!("max_size = 1\n{keys}"));
    postgres.sql("ALTER ROLE app SET log_statement = 'all'");
    postgres.end_backends();
    pooler.wait_for_metric("connections_closed_total", &["broken"], 1);
    let [mut one, mut two] = [(); 2].map(|()| pooler.connect_with("shop", &[("application_name", "same")]));
    let own_statements = || postgres.log().matches(logged).count();
    let before = own_statements();
    assert!(before > 0, "the login's own statements were not logged");
    one.value("BEGIN; SET LOCAL timezone = 'Asia/Tokyo'; SET LOCAL ROLE visitor; SET TRANSACTION READ ONLY");
    one.value("SELECT set_config(lower('A.B'), 'x', true); COMMIT");
    two.batch(&[&extended("SELECT set_config($1, $2, true), 'set work_mem = 1'", &["app.tenant", "b"])]);
    one.value("SELECT pg_advisory_xact_lock(1)");
    assert_eq!(own_statements(), before);
}

#[test]
fn a_function_declared_harmless_can_leak_a_setting_unless_isolation_is_strict() {
    let postgres = Postgres::start();
    postgres.superuser("shop").value("CREATE FUNCTION tune(text, text) RETURNS text RETURN set_config($1, $2, false)");
    for (isolation, seen) in [("user", "9MB"), ("strict", "4MB")] {
        let pooler = Pooler::for_shop(
            &postgres,
            &format!("max_size = 1\nisolation = '{isolation}'\nharmless_routines = ['tune']"),
        );
        let (mut client, mut other) = (pooler.connect("shop"), pooler.connect("shop"));
        client.batch(&[&parse("zone", "SHOW timezone"), &extended("SELECT tune('work_mem', '9MB')", &[])]);
        assert_eq!(other.value("SHOW work_mem"), seen);
        // The server announces this one, so it follows its client either way.
        client.value("SELECT tune('timezone', 'Asia/Tokyo')");
        assert_eq!(other.value("SHOW timezone"), "UTC");
        assert_eq!(first_column(client.batch(&[&call("zone", &[])])).unwrap(), "Asia/Tokyo");
    }
}

#[test]
fn a_change_of_dialect_in_a_pipeline_hides_nothing() {
    compare(|harness| {
        let mut client = harness.connect();
        let change = "SET escape_string_warning = off; SET standard_conforming_strings = off";
        client.send(&[&query(change), &query(r"SELECT 'it\'s'; SET ROLE visitor")]);
        client.until(b'Z');
        client.until(b'Z');
        harness.take_last_backend(SHOW);
        client.sql(SHOW);
        client.batch(&[&extended("PREPARE p(text) AS SELECT set_config($1, 'a', false)", &[])]);
        client.sql("EXECUTE p('app.tenant'); DEALLOCATE p");
        harness.take_last_backend_with_pins(&["setting"], SHOW);
        [client]
    });
}

#[test]
fn temp_buffers_at_startup_finds_a_backend_that_can_take_it() {
    let postgres = Postgres::start();
    let pooler = Pooler::for_shop(&postgres, "max_size = 1");
    let use_temp_table = || drop(pooler.connect("shop").value("CREATE TEMP TABLE t ON COMMIT DROP AS SELECT 1"));
    use_temp_table();
    let mut client = pooler.connect_with("shop", &[("temp_buffers", "32MB")]);
    use_temp_table();
    assert_eq!(client.value("SHOW temp_buffers"), "32MB");
}
