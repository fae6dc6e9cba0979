//! Each way of loading a pool gets its own diagnosis, and no other. Unit tests cover the timing on a virtual clock.

use crate::support::{
    diagnosis::{assert_was_only, findings, states_logged, under_load, wait_for_findings, wait_for_seconds},
    pooler::Pooler,
    postgres::Postgres,
    wait_for,
    wire::query,
};

/// This query is long compared with the delays of a busy test machine.
const USUAL_QUERY: &str = "SELECT pg_sleep(0.1)";

/// Starts a pool of twenty open connections that has learned its usual query time.
fn trained_pool(postgres: &Postgres) -> Pooler {
    let pooler = Pooler::for_shop(postgres, "min_size = 20\nmax_size = 20\nacquire_timeout = '30s'");
    pooler.wait_for_metric("pool_connections", &["idle"], 20);
    under_load(&pooler, 10, USUAL_QUERY, || {
        wait_for("the usual time", || pooler.metric("usual_query_seconds", &[]) > 0.0)
    });
    pooler
}

#[test]
fn a_brief_queue_is_a_burst() {
    let postgres = Postgres::start();
    let pooler = trained_pool(&postgres);
    let mut clients: Vec<_> = (0..60).map(|_| pooler.connect("shop")).collect();
    clients.iter_mut().for_each(|client| client.send(&[&query(USUAL_QUERY)]));
    clients.iter_mut().for_each(|client| assert_eq!(client.until(b'Z')[0].tag, b'T'));
    assert!(pooler.wait_for_diagnosis("burst").contains("none was refused"));
    assert_was_only(&pooler, "burst");
}

#[test]
fn a_lasting_queue_at_the_usual_query_time_is_undersized() {
    let postgres = Postgres::start();
    let pooler = trained_pool(&postgres);
    let evidence = under_load(&pooler, 30, USUAL_QUERY, || pooler.wait_for_diagnosis("undersized"));
    assert!(evidence.contains("20 connections") && evidence.contains("usually"), "{evidence}");
    assert_was_only(&pooler, "undersized");
}

#[test]
fn the_same_clients_with_slow_queries_are_a_slow_backend() {
    let postgres = Postgres::start();
    let pooler = trained_pool(&postgres);
    let evidence = under_load(&pooler, 30, "SELECT pg_sleep(1.5)", || pooler.wait_for_diagnosis("slow_backend"));
    assert!(evidence.contains("usually takes"), "{evidence}");
    assert_was_only(&pooler, "slow_backend");
    assert!(pooler.metric("usual_query_seconds", &[]) < 0.5);
}

#[test]
fn a_leak_outranks_the_queue_that_it_causes() {
    let postgres = Postgres::start();
    let pooler = Pooler::for_shop(&postgres, "max_size = 2\nleak_threshold = '1s'\nacquire_timeout = '30s'");
    let mut leaker = pooler.connect_with("shop", &[("application_name", "forgetful")]);
    leaker.hold_backend();
    under_load(&pooler, 4, USUAL_QUERY, || {
        assert!(pooler.wait_for_diagnosis("leak").contains("forgetful"));
        wait_for("the queue to last", || pooler.metric("acquire_wait_seconds_sum", &[]) > 15.0);
    });
    wait_for("the queue to be past", || {
        pooler.status()["pools"][0]["history"]
            .as_array()
            .unwrap()
            .iter()
            .rev()
            .take(5)
            .all(|second| second["waiting"] == 0)
    });
    leaker.value("COMMIT");
    assert_was_only(&pooler, "leak");
}

#[test]
fn a_slow_spell_with_room_in_the_pool_is_not_learned_as_usual() {
    let postgres = Postgres::start();
    let pooler = trained_pool(&postgres);
    let slow = "SELECT pg_sleep(1.5)";
    under_load(&pooler, 15, slow, || {
        pooler.wait_for_diagnosis("slow_backend");
        // That is two blocks of queries for the baseline to judge.
        wait_for_seconds(&pooler, 10);
        under_load(&pooler, 15, slow, || {
            wait_for("a queue", || pooler.metric("acquire_wait_seconds_sum", &[]) > 40.0);
            assert!(findings(&pooler)[0].advice.contains("A bigger pool will not help"));
        });
    });
    assert_was_only(&pooler, "slow_backend");
    assert!(pooler.metric("usual_query_seconds", &[]) < 0.2);
}

#[test]
fn with_no_usual_time_a_queue_brings_no_advice_to_grow() {
    let postgres = Postgres::start();
    let pooler = Pooler::for_shop(&postgres, "max_size = 2\nacquire_timeout = '30s'");
    let [found] = under_load(&pooler, 6, "SELECT pg_sleep(0.3)", || wait_for_findings(&pooler, ["undersized"]));
    assert!(found.evidence.contains("No usual query time is known yet"), "{found:?}");
    assert!(found.advice.contains("pg_stat_activity") && !found.advice.contains("Raise"), "{found:?}");
}

#[test]
fn one_client_that_queues_for_a_moment_and_one_long_report_are_healthy() {
    let postgres = Postgres::start();
    let pooler = Pooler::for_shop(&postgres, "min_size = 2\nmax_size = 2");
    let [mut report, mut first, mut second] = [(); 3].map(|()| pooler.connect("shop"));
    report.send(&[&query("SELECT pg_sleep(600)")]);
    postgres.wait_until_running("SELECT pg_sleep(600)");
    first.hold_backend();
    second.send(&[&query("SELECT 1")]);
    pooler.wait_for_metric("pool_waiting_clients", &[], 1);
    first.value("COMMIT");
    second.until(b'Z');
    under_load(&pooler, 1, USUAL_QUERY, || wait_for_seconds(&pooler, 6));
    // The report goes on alone, so that only the pool's own checks show that the server is alive.
    wait_for_seconds(&pooler, 10);
    assert!(pooler.wait_for_diagnosis("healthy").contains("The longest query has been running for"));
    assert_eq!(states_logged(&pooler), [""; 0]);
}

#[test]
fn a_wait_for_a_lock_names_the_head_of_the_chain() {
    let postgres = Postgres::start();
    let pooler = Pooler::with_admin(&postgres, "");
    let mut outsider = postgres.superuser("shop");
    let mut holder = pooler.connect_with("shop", &[("application_name", "holder")]);
    holder.value("CREATE TABLE stock AS SELECT 1 AS count");
    let wait_behind = |name: &str| {
        let mut waiters = [(); 3].map(|()| pooler.connect("shop"));
        waiters.iter_mut().for_each(|waiter| waiter.send(&[&query("UPDATE stock SET count = count + 1")]));
        wait_for(name, || findings(&pooler)[0].evidence.contains("3 clients have waited for a lock"));
        let [found] = wait_for_findings(&pooler, ["slow_backend"]);
        assert!(found.evidence.contains(name), "{found:?}");
        (waiters, found)
    };

    let pid = outsider.value("BEGIN; UPDATE stock SET count = 0 RETURNING pg_backend_pid()");
    let (waiters, found) = wait_behind(&format!("the server's session {pid},"));
    postgres.sql(found.command());
    waiters.into_iter().for_each(|mut waiter| assert_eq!(waiter.until(b'Z')[0].tag, b'C'));

    pooler.wait_for_diagnosis("healthy");
    holder.value("BEGIN; UPDATE stock SET count = 0");
    let (waiters, found) = wait_behind("holder");
    found.run_command();
    waiters.into_iter().for_each(|mut waiter| assert_eq!(waiter.until(b'Z')[0].tag, b'C'));
    assert_eq!(pooler.connect("shop").value("SELECT count FROM stock"), "7");
}
