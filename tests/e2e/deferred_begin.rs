//! A BEGIN is answered at once, and reaches a server with the transaction's first statement.

use rustix::process::Signal;

use crate::support::{
    comparison::compare,
    folder,
    pooler::Pooler,
    postgres::{Postgres, shop_url},
    run, tool,
    wire::*,
};

#[test]
fn a_transaction_looks_as_it_does_directly() {
    const MODES: &str = "SELECT current_setting('transaction_isolation'), current_setting('transaction_read_only'), \
        current_setting('transaction_deferrable'), current_setting('work_mem')";
    compare(|harness| {
        let mut client = harness.try_connect(&[("work_mem", "7MB")]).unwrap();
        client.value("CREATE TABLE items (n int)");
        for begin in
            ["begin", "START TRANSACTION READ ONLY", "BEGIN ISOLATION LEVEL SERIALIZABLE, READ ONLY DEFERRABLE"]
        {
            for first in [
                "INSERT INTO items VALUES (1)",
                "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ",
                "not sql",
                "VACUUM",
                "BEGIN",
                "",
                "DEALLOCATE ALL",
                "COMMIT",
                "COMMIT AND CHAIN",
            ] {
                [begin, first, MODES, "ROLLBACK"].iter().for_each(|sql| drop(client.sql(sql)));
                [begin, first, MODES, "ROLLBACK"].iter().for_each(|sql| drop(client.batch(&[&extended(sql, &[])])));
            }
            harness.take_last_backend("SELECT 1");
        }
        // The unnamed statement is the BEGIN now, and not the INSERT that the backend still has.
        client.batch(&[&parse("", "INSERT INTO items VALUES (2)")]);
        client.batch(&[&extended("BEGIN", &[])]);
        client.batch(&[&describe('S', ""), &call("", &[])]);
        client.sql("COMMIT; SELECT count(*) FROM items");
        [client]
    });
}

#[test]
fn a_first_statement_that_gets_no_backend_fails_the_transaction() {
    let postgres = Postgres::start();
    let pooler = Pooler::for_shop(&postgres, "max_size = 1\nacquire_timeout = '100ms'");
    let (mut holder, mut client) = (pooler.connect("shop"), pooler.connect("shop"));
    let insert = "INSERT INTO items VALUES (1)";
    holder.value("CREATE TABLE items (n int)");
    let summary = |replies: Vec<Reply>| format!("{replies:?}");
    let assert_refused = |replies: Vec<Reply>| {
        replies[0].assert_error("ERROR", "53300", "pool exhausted");
        assert_eq!(replies[1].summary(), "Z E");
    };
    holder.hold_backend();
    assert_eq!(summary(client.sql("BEGIN")), r"[C BEGIN\x00, Z T]");
    assert_refused(client.sql(insert));
    client.error(insert).assert_error("ERROR", "25P02", "aborted");
    assert_eq!(summary(client.sql("COMMIT")), r"[C ROLLBACK\x00, Z I]");

    // JDBC sends its BEGIN with the statement, and prepares its ROLLBACK under a name.
    assert_refused(client.batch(&[&extended("BEGIN", &[]), &extended(insert, &[])]));
    let replies = client.batch(&[&parse("end", "ROLLBACK"), &call("end", &[])]);
    assert_eq!(summary(replies), r"[1 , 2 , C ROLLBACK\x00, Z I]");

    // A client would not roll back after a lone BEGIN that has failed.
    for begin in [query("BEGIN /* not plain */"), [&extended("BEGIN /* not plain */", &[]), SYNC].concat()] {
        let mut ended = pooler.connect("shop");
        ended.send(&[&begin]);
        ended.receive().assert_error("FATAL", "53300", "pool exhausted");
    }

    client.value("BEGIN");
    assert_refused(client.batch(&[&extended(insert, &[])]));
    holder.value("COMMIT");
    client.batch(&[&extended(insert, &[])])[0].assert_error("ERROR", "25P02", "aborted");
    assert_eq!(client.value("COMMIT; SELECT count(*) FROM items"), "0");
    assert_eq!(pooler.metric("clients_ended_total", &[]), 2.0);
}

#[test]
fn a_transaction_with_no_backend_is_still_a_transaction() {
    let postgres = Postgres::start();
    let mut pooler = Pooler::with_admin(&postgres, "idle_in_transaction_timeout = '300ms'\nleak_threshold = '100ms'");
    let mut forgetful = pooler.connect("shop");
    forgetful.value("BEGIN");
    forgetful.receive().assert_error("FATAL", "25P03", "idle_in_transaction_timeout");
    assert!(!pooler.log().contains("leak"));
    pooler.stop();

    let mut pooler = Pooler::with_admin(&postgres, "");
    let (mut begun, mut idle) = (pooler.connect("shop"), pooler.connect("shop"));
    begun.value("BEGIN");
    assert!(
        pooler.console().rows("SHOW CLIENTS").iter().any(|row| row.values().any(|cell| cell == "idle in transaction"))
    );
    pooler.wait_for_metric("pool_connections", &["in_use"], 0);
    pooler.process.signal(Signal::TERM);
    idle.receive().assert_error("FATAL", "57P01", "");
    assert_eq!(begun.value("SELECT 1"), "1");
    begun.value("COMMIT");
    assert!(pooler.exit_status().success());
}

#[test]
fn a_begin_that_a_standby_refuses_never_lets_its_statement_run() {
    let mut primary = Postgres::start();
    let standby = primary.replica();
    let pooler = Pooler::start(&format!("[pools.shop]\n{}", shop_url(&[primary.port, standby.port], "")));
    let mut client = pooler.connect("shop");
    client.value("BEGIN READ WRITE");
    primary.crash();
    pooler.wait_for_metric("connections_closed_total", &["broken"], 1);
    let replies = client.sql("SELECT 1");
    replies[0].assert_error("ERROR", "0A000", "during recovery");
    assert_eq!(replies[1].summary(), "Z E");
    client.value("ROLLBACK");
    // Once the client knows of the standby, the BEGIN itself fails.
    client.value("SELECT 1");
    assert_eq!(client.sql("BEGIN READ WRITE")[1].summary(), "Z I");
}

#[test]
fn pgbench_prepares_its_statements_with_more_clients_than_backends() {
    let (postgres, folder) = (Postgres::start(), folder());
    let (pooler, script) = (Pooler::for_shop(&postgres, "max_size = 2"), folder.path().join("script.sql"));
    std::fs::write(&script, "BEGIN;\nSELECT 1;\nSELECT 2;\nEND;\n").unwrap();
    let report = run(tool("pgbench").args(["-n", "-Mprepared", "-c16", "-t20", &pooler.url("shop"), "-f"]).arg(script));
    assert!(report.contains("processed: 320/320"), "{report}");
}

#[test]
fn a_stop_that_waits_for_servers_lets_a_begun_transaction_queue_and_end() {
    let postgres = Postgres::start();
    let mut pooler = Pooler::with_admin(&postgres, "max_size = 1\nacquire_timeout = '60s'");
    let [mut holder, mut begun, mut queued] = [(); 3].map(|()| pooler.connect("shop"));
    holder.hold_backend();
    begun.value("BEGIN");
    [&mut begun, &mut queued].into_iter().for_each(|client| client.send(&[&query("SELECT 1")]));
    pooler.wait_for_metric("pool_waiting_clients", &[], 2);
    pooler.console().sql("SHUTDOWN WAIT_FOR_SERVERS");
    queued.receive().assert_error("FATAL", "57P01", "");
    holder.value("COMMIT");
    assert_eq!(first_column(begun.until(b'Z')).unwrap(), "1");
    begun.value("COMMIT");
    assert!(pooler.exit_status().success());
}
