//! What the diagnosis makes of a server that answers, but with errors.

use crate::support::{
    diagnosis::{findings, states_logged, under_load, under_retries, wait_for_findings, wait_for_seconds},
    pooler::Pooler,
    postgres::Postgres,
    wait_for,
    wire::{Client, query},
};

/// Creates the table `locked`, and returns the session that holds its lock.
fn lock_a_table(postgres: &Postgres) -> Client {
    let mut locker = postgres.superuser("shop");
    locker.value("CREATE TABLE locked (); GRANT ALL ON locked TO app");
    locker.value("BEGIN; LOCK locked");
    locker
}

#[track_caller]
fn wait_for_failure(pooler: &Pooler, words: &str) {
    wait_for(words, || {
        findings(pooler).iter().any(|found| found.state == "clients_failing" && found.evidence.contains(words))
    });
}

#[test]
fn timeouts_on_the_server_and_refused_writes_are_failures_while_other_clients_are_served() {
    let postgres = Postgres::start();
    let pooler = Pooler::for_shop(&postgres, "");
    let _locker = lock_a_table(&postgres);
    under_load(&pooler, 1, "SELECT pg_sleep(0.01)", || {
        for (sql, words) in [
            ("SET lock_timeout = 100; TABLE locked", "until lock_timeout"),
            ("SET statement_timeout = 100; TABLE locked", "statement_timeout"),
            ("BEGIN READ ONLY; CREATE TABLE other ()", "read-only"),
        ] {
            under_retries(&pooler, 1, sql, || wait_for_failure(&pooler, words));
        }
        pooler.wait_for_diagnosis("healthy");
    });
}

#[test]
fn errors_that_a_client_has_caused_or_asked_for_are_no_failures() {
    let postgres = Postgres::start();
    let pooler = Pooler::for_shop(&postgres, "");
    let (mut client, _locker) = (pooler.connect("shop"), lock_a_table(&postgres));
    for _ in 0..6 {
        client.error("SELECT 1 / 0").assert_error("ERROR", "22012", "");
        client.error("DO $$ BEGIN LOCK locked NOWAIT; END $$").assert_error("ERROR", "55P03", "");
        client.send(&[&query("TABLE locked")]);
        wait_for("the query to wait", || postgres.sql("SELECT count(*) FROM pg_locks WHERE NOT granted") == "1");
        client.cancel();
        client.until(b'Z')[0].assert_error("ERROR", "57014", "");
        wait_for_seconds(&pooler, 1);
        assert!(!findings(&pooler)[0].evidence.contains("fail"), "{:?}", findings(&pooler));
    }
}

#[test]
fn a_server_with_no_room_for_more_connections_is_not_unreachable() {
    let postgres = Postgres::start();
    postgres.sql("ALTER DATABASE shop CONNECTION LIMIT 3");
    let pooler = Pooler::for_shop(&postgres, "max_size = 20");
    under_load(&pooler, 12, "SELECT pg_sleep(0.02)", || {
        let [found] = wait_for_findings(&pooler, ["undersized"]);
        assert!(found.evidence.contains("53300") && found.advice.contains("the server's limit"), "{found:?}");
        wait_for_seconds(&pooler, 3);
    });
    assert!(!states_logged(&pooler).contains(&"unreachable".to_owned()), "{:?}", states_logged(&pooler));
}

#[test]
fn the_advised_check_runs_as_it_is_written() {
    let postgres = Postgres::start();
    let pooler = Pooler::for_shop(&postgres, "");
    postgres.sql("ALTER DATABASE shop ALLOW_CONNECTIONS false");
    postgres.sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = 'shop'");
    let [found] = wait_for_findings(&pooler, ["unreachable"]);
    postgres.sql("ALTER DATABASE shop ALLOW_CONNECTIONS true");
    assert!(found.command().starts_with("leasepool check --connect --config /"), "{found:?}");
    found.run_command();
}
