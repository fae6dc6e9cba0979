//! PAUSE, and the signals and config keys that operators know from PgBouncer.

use std::{thread::sleep, time::Duration};

use rustix::process::Signal;

use crate::support::{pooler::Pooler, postgres::Postgres, wait_for, wire::*};

#[test]
fn a_pause_holds_requests_past_acquire_timeout_and_until_pause_timeout() {
    let postgres = Postgres::start();
    let pooler = Pooler::with_admin(&postgres, "acquire_timeout = '2s'\npause_timeout = '6s'");
    let (mut early, mut late, mut console) = (pooler.connect("shop"), pooler.connect("shop"), pooler.console());
    console.value("PAUSE");
    early.send(&[&query("SELECT 1")]);
    sleep(Duration::from_secs(3));
    assert_eq!(pooler.metric("pool_waiting_clients", &[]), 1.0);
    late.send(&[&query("BEGIN; SELECT 2")]);
    first_column(early.until(b'Z')).unwrap_err().assert_error("ERROR", "53300", "paused");
    console.value("RESUME");
    assert_eq!(first_column(late.until(b'Z')).unwrap(), "2");
}

#[test]
fn signals_pause_and_resume_and_the_log_names_who_blocks_a_pause() {
    let postgres = Postgres::start();
    let pooler = Pooler::for_shop(&postgres, "");
    let (mut blocker, mut other) =
        (pooler.connect_with("shop", &[("application_name", "worker")]), pooler.connect("shop"));
    blocker.value("SELECT pg_advisory_lock(1)");
    pooler.process.signal(Signal::USR1);
    let blocked = || pooler.logged("a pause is waiting for clients; KILL_CLIENT ends one");
    wait_for("the log to name the client", || !blocked().is_empty());
    let named = blocked()[0]["clients"].to_string();
    assert!(named.contains("worker") && named.contains("pinned by advisory_lock"), "{named}");
    other.send(&[&query("SELECT 1")]);
    pooler.wait_for_metric("pool_waiting_clients", &[], 1);
    pooler.process.signal(Signal::USR2);
    assert_eq!(first_column(other.until(b'Z')).unwrap(), "1");
}

#[test]
fn the_console_refuses_to_set_a_config_key_and_says_how_to_change_it() {
    let postgres = Postgres::start();
    let pooler = Pooler::with_admin(&postgres, "");
    let mut console = pooler.console();
    for (command, advice) in [
        ("SET max_client_conn = 1", "change `max_clients` in [listen] in the config file, and send RELOAD"),
        ("set DEFAULT_POOL_SIZE=5", "`max_size`"),
        ("SET query_timeout TO 5", "config file"),
        ("RESET listen.max_clients", "config file"),
        ("SET verbose = 1", "--log-level"),
    ] {
        console.error(command).assert_error("ERROR", "55P02", advice);
    }
    let driver_statements = "SET extra_float_digits = 3; SET application_name='a'; SET TIME ZONE 'UTC'; SET ROLE a; RESET ALL; \
        SET SESSION CHARACTERISTICS AS TRANSACTION READ WRITE; SET idle_in_transaction_session_timeout = 0";
    assert_eq!(console.sql(driver_statements).iter().filter(|reply| reply.tag == b'C').count(), 7);
}

#[test]
fn a_pause_that_someone_else_resumes_does_not_report_success() {
    let postgres = Postgres::start();
    let pooler = Pooler::with_admin(&postgres, "");
    let (mut blocker, mut pausing) = (pooler.connect("shop"), pooler.console());
    blocker.hold_backend();
    pausing.send(&[&query("PAUSE")]);
    pooler.wait_for_metric("pool_paused", &[], 1);
    pooler.console().value("RESUME");
    blocker.value("COMMIT");
    pausing.receive().assert_error("ERROR", "55000", "was resumed");
}
