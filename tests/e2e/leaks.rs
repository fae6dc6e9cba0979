//! Clients that hold a backend and do nothing, and the timeouts that take it back.

use crate::support::{pooler::Pooler, postgres::Postgres, wait_for, wire::*};

#[test]
fn a_forgotten_commit_is_logged_once_without_literals_and_again_when_it_ends() {
    let postgres = Postgres::start();
    let pooler = Pooler::with_admin(&postgres, "leak_threshold = '300ms'");
    let mut client = pooler.connect_with("shop", &[("application_name", "checkout")]);
    client.batch(&[&parse("pay", "SELECT 'hunter2', 4111, $1::text /* tok3n */")]);
    client.hold_backend();
    let pid = client.value("SELECT pg_backend_pid()");
    client.batch(&[&call("pay", &["b0und"])]);
    let statement = "SELECT ?, ?, $1::text";
    wait_for("the leak", || pooler.logged("suspected leak").iter().any(|line| line["statement"] == statement));
    let evidence = pooler.wait_for_diagnosis("leak");
    assert!(evidence.contains("checkout"), "{evidence}");
    assert_eq!(pooler.metric("suspected_leaks", &[]), 1.0);

    let (logged, address) = (pooler.logged("suspected leak"), client.socket.get_ref().local_addr().unwrap());
    let line = logged.last().unwrap();
    assert_eq!([&line["address"], &line["user"], &line["application_name"]], [&address.to_string(), "app", "checkout"]);
    assert!(line["held_seconds"].as_f64().unwrap() >= 0.3);
    let mut console = pooler.console();
    let leak = console.rows("SHOW LEAKS").remove(0);
    assert_eq!([&leak["backend_pid"], &leak["last_statement"]], [&pid, statement]);
    wait_for("it to last", || console.rows("SHOW LEAKS")[0]["idle_seconds"].parse::<u32>().unwrap() >= 2);
    assert_eq!(pooler.logged("suspected leak").len(), logged.len());

    client.value("SELECT 'awake'");
    wait_for("it to come back", || pooler.logged("suspected leak").len() == logged.len() + 1);
    client.value("COMMIT");
    pooler.wait_for_metric("suspected_leaks", &[], 0);
    pooler.wait_for_diagnosis("healthy");
    assert_eq!(pooler.logged("suspected leak ended").len(), logged.len() + 1);
    assert!(!["hunter2", "4111,", "tok3n", "b0und", "awake"].iter().any(|secret| pooler.log().contains(secret)));
}

#[test]
fn a_slow_query_an_idle_session_and_a_listener_are_not_leaks_but_an_open_batch_is() {
    let postgres = Postgres::start();
    let pool =
        |name, mode| format!("[pools.{name}]\n{}\nmode = '{mode}'\nleak_threshold = '500ms'\n", postgres.pool_url());
    let pooler = Pooler::start(&(pool("shop", "transaction") + &pool("whole", "session")));
    let [mut slow, mut listener, mut session, mut batch] =
        ["shop", "shop", "whole", "shop"].map(|name| pooler.connect(name));
    listener.value("LISTEN news");
    session.value("SELECT 1");
    batch.send(&[&extended("SELECT 'never synced' AS batch", &[]), FLUSH]);
    batch.until(b'C');
    slow.value("BEGIN; SELECT pg_sleep(2); COMMIT");
    wait_for("the leak", || !pooler.logged("suspected leak").is_empty());
    let statements: Vec<_> = pooler.logged("suspected leak").iter().map(|line| line["statement"].clone()).collect();
    assert_eq!(statements, ["SELECT ? AS batch"]);
    drop(batch);
    pooler.wait_for_metric("suspected_leaks", &[], 0);
}

#[test]
fn idle_in_transaction_timeout_rolls_back_and_frees_the_backend() {
    let postgres = Postgres::start();
    let pooler =
        Pooler::for_shop(&postgres, "max_size = 1\nidle_in_transaction_timeout = '500ms'\nacquire_timeout = '30s'");
    let [mut idler, mut other] = [(); 2].map(|()| pooler.connect("shop"));
    idler.value("BEGIN; CREATE TABLE unfinished (); SELECT pg_sleep(1)");
    assert_eq!(other.value("SELECT to_regclass('unfinished') IS NULL"), "t");
    idler.receive().assert_error("FATAL", "25P03", "idle_in_transaction_timeout");
    assert_eq!(pooler.metric("client_timeouts_total", &["idle_in_transaction"]), 1.0);
}

#[test]
fn query_timeout_cancels_and_ends_a_query_that_ignores_that() {
    let postgres = Postgres::start();
    let pooler = Pooler::for_shop(&postgres, "max_size = 1\nquery_timeout = '1s'");
    let mut client = pooler.connect("shop");
    client.error("SELECT pg_sleep(60)").assert_error("ERROR", "57014", "query_timeout");
    // The timeout applies to each request, not to the whole transaction.
    client.hold_backend();
    (0..15).for_each(|_| drop(client.value("SELECT pg_sleep(0.1)")));
    client.value("COMMIT");
    let stubborn = "DO $$ BEGIN PERFORM pg_sleep(60); EXCEPTION WHEN query_canceled THEN PERFORM pg_sleep(60); END $$";
    client.error(stubborn).assert_error("FATAL", "57014", "did not stop");
    assert_eq!(pooler.connect("shop").value("SELECT 1"), "1");
    assert_eq!(pooler.metric("client_timeouts_total", &["query"]), 2.0);
}

#[test]
fn client_idle_timeout_ends_only_clients_between_transactions() {
    let postgres = Postgres::start();
    let pooler = Pooler::for_shop(&postgres, "client_idle_timeout = '1s'");
    let mut busy = pooler.connect("shop");
    busy.hold_backend();
    let mut pinned = pooler.connect("shop");
    pinned.value("SELECT pg_advisory_lock(1)");
    for mut idle in [pinned, pooler.connect("shop")] {
        idle.receive().assert_error("FATAL", "57P05", "client_idle_timeout");
    }
    busy.value("COMMIT");
    pooler.wait_for_metric("pool_connections", &["in_use"], 0);
    assert!(pooler.metric("clients_ended_total", &["client_idle_timeout"]) >= 2.0);
}
