//! Framing, pipelines and COPY give the same replies as a direct connection.

use std::{io::Write, thread};

use crate::support::{comparison::compare, pooler::Pooler, postgres::Postgres, wait_for, wire::*};

#[test]
fn pipelines_flushes_and_errors() {
    compare(|harness| {
        harness.direct_sql("CREATE TABLE items (n int UNIQUE DEFERRABLE INITIALLY DEFERRED)");
        let mut client = harness.connect();
        client.send(&[SYNC, &query(""), &extended("SELECT 1", &[]), SYNC, &query("SELECT 2; SELECT 3"), SYNC, FLUSH]);
        (0..5).for_each(|_| drop(client.until(b'Z')));
        harness.take_last_backend("SELECT 'mine'");

        // An error comes without a Sync, and everything up to one is skipped, a Query too.
        client.send(&[&extended("INSERT INTO items VALUES (1)", &[]), &extended("SELECT 1/0", &[]), FLUSH]);
        client.until(b'E');
        client.batch(&[&query("INSERT INTO items VALUES (2)"), &extended("INSERT INTO items VALUES (3)", &[])]);
        client.batch(&[&parse("", "no such"), &query("INSERT INTO items VALUES (4)")]);
        // An error at commit belongs to the Sync.
        client.batch(&[&extended("INSERT INTO items VALUES (5), (5)", &[])]);
        // A Query ends a batch that had no Sync.
        client.send(&[&extended("INSERT INTO items VALUES (6)", &[])]);
        client.sql("SELECT 7; SELECT 8");
        harness.take_last_backend("SELECT * FROM items");

        client.send(&[&parse("", "SELECT generate_series(1, 5)"), &bind("rows", "", &[]), &execute("rows", 2), FLUSH]);
        client.until(b's');
        client.batch(&[&describe('P', "rows"), &execute("rows", 2), &close('P', "rows"), &execute("rows", 2)]);
        client.sql("BEGIN; DO $$ BEGIN RAISE NOTICE 'hello'; END $$; SELECT 1/0");
        client.sql("SELECT 1");
        client.sql("ROLLBACK");
        harness.take_last_backend("SELECT 1");
        [client]
    });
}

#[test]
fn a_transaction_that_the_server_forgets_to_end_reaches_nobody_else() {
    let postgres = Postgres::start();
    let pooler = Pooler::for_shop(&postgres, "max_size = 1");
    let mut client = pooler.connect("shop");
    client.batch(&[&extended("SELECT pg_advisory_xact_lock(1)", &[]), &query("SELECT 1")]);
    client.until(b'Z');
    assert_eq!(pooler.connect("shop").value("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'"), "0");
}

#[test]
fn bytes_may_trickle_and_be_in_any_encoding() {
    compare(|harness| {
        let mut client = harness.try_connect(&[("client_encoding", "SJIS")]).unwrap();
        // 0x95 0x5C is one character, whose second byte is a backslash.
        let tricky = query(b"SELECT E'\x95\x5C', length(E'\x95\x5C'); SET work_mem = '7MB'");
        for byte in [parse("one", b"SELECT '\x95\x5C', $1::text"), call("one", &["x"]), SYNC.to_vec(), tricky].concat()
        {
            client.send(&[&[byte]]);
        }
        client.until(b'Z');
        client.until(b'Z');
        harness.take_last_backend("SHOW work_mem");
        client.batch(&[&call("one", &["y"]), &extended("SHOW work_mem", &[])]);
        [client]
    });
}

#[test]
fn function_calls() {
    compare(|harness| {
        let mut client = harness.connect();
        let mut call_function = |name: &str, argument: &str| {
            let oid: u32 = harness.direct_sql(&format!("SELECT '{name}'::regprocedure::oid")).parse().unwrap();
            let length = (argument.len() as u32).to_be_bytes();
            client.send(&[&message(b'F', &[&oid.to_be_bytes(), &[0, 0, 0, 1], &length, argument.as_bytes(), &[0, 0]])]);
            client.until(b'Z');
        };
        call_function("upper(text)", "quiet");
        call_function("sqrt(float8)", "-1");
        harness.take_last_backend("SELECT 1");
        call_function("pg_advisory_lock(bigint)", "9");
        harness.take_last_backend_with_pins(&["advisory_lock"], "SELECT pg_try_advisory_xact_lock(9)");
        call_function("pg_advisory_unlock(bigint)", "9");
        harness.take_last_backend("SELECT pg_try_advisory_xact_lock(9)");
        [client]
    });
}

#[test]
fn copy_in_every_order_of_messages() {
    compare(|harness| {
        harness.direct_sql(
            "CREATE TABLE items (n int); CREATE TABLE guarded (n int);
             CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE EXCEPTION ''no''; END';
             CREATE TRIGGER refuse BEFORE INSERT ON guarded EXECUTE FUNCTION refuse()",
        );
        let mut client = harness.connect();
        let (good, bad, fail) = (copy_data("1\n"), copy_data("one\n"), message(b'f', &[b"changed my mind\0"]));
        let marker = query("SELECT 'marker'");
        // `guarded` fails before the server has read the Sync that follows the Execute, and `items` after.
        for table in ["items", "guarded"] {
            let sql = format!("COPY {table} FROM STDIN");
            for opening in [query(&sql), [&extended(&sql, &[]), SYNC].concat(), [&extended(&sql, &[]), FLUSH].concat()]
            {
                for rest in [
                    &[&good, COPY_DONE][..],
                    &[&bad, &good, COPY_DONE],
                    &[&good, &fail],
                    &[&good, SYNC, &bad, SYNC, COPY_DONE],
                ] {
                    for waits in [true, false] {
                        client.send(&[&opening]);
                        if waits {
                            client.until(b'G');
                        }
                        client.send(&[rest, &[SYNC, &marker]].concat());
                        client.until(b'D');
                        client.until(b'Z');
                    }
                }
            }
            harness.take_last_backend("SELECT count(*) FROM items");
        }
        client.send(&[
            &query("COPY items FROM STDIN; COPY items FROM STDIN; COPY items TO STDOUT"),
            &good,
            COPY_DONE,
            &good,
            COPY_DONE,
        ]);
        client.until(b'Z');
        client.batch(&[&extended("COPY (SELECT 1 / n FROM generate_series(2, 0, -1) n) TO STDOUT", &[])]);
        harness.take_last_backend("SELECT count(*) FROM items");
        [client]
    });
}

#[test]
fn both_directions_may_be_full_at_once() {
    compare(|harness| {
        let mut client = harness.connect();
        let burst =
            [parse("echo", "SELECT $1::text"), call("echo", &[&"z".repeat(30_000)]).repeat(1000), SYNC.to_vec()]
                .concat();
        let mut socket = client.socket.get_ref().try_clone().unwrap();
        let writer = thread::spawn(move || socket.write_all(&burst).unwrap());
        client.until(b'Z');
        writer.join().unwrap();
        harness.take_last_backend("SELECT 1");
        [client]
    });
}

#[test]
fn huge_messages_pass_in_constant_memory() {
    let postgres = Postgres::start();
    let pooler = Pooler::for_shop(&postgres, "max_size = 1");
    let mut client = pooler.connect("shop");
    let before = pooler.peak_memory();
    let text = "x".repeat(100 << 20);
    // The SQL scanner must still be running at the end of 100 MB.
    assert_eq!(client.value(&format!("SELECT length('{text}'); SET work_mem = '9MB'")), text.len().to_string());
    let echoed = client.batch(&[&parse("echo", "SELECT $1::text"), &call("echo", &[&text[..40 << 20]])]);
    assert_eq!(first_column(echoed).unwrap().len(), 40 << 20);
    assert_eq!(pooler.connect("shop").value("SHOW work_mem"), "4MB");
    assert_eq!(client.value("SHOW work_mem"), "9MB");
    assert!(pooler.peak_memory() <= before + 8, "{before} MiB grew to {}", pooler.peak_memory());
}

#[test]
fn requests_before_a_terminate_run_even_if_they_must_queue() {
    let postgres = Postgres::start();
    let pooler = Pooler::for_shop(&postgres, "max_size = 1\nacquire_timeout = '40s'");
    let (mut holder, mut leaving_client) = (pooler.connect("shop"), pooler.connect("shop"));
    holder.value("CREATE TABLE items (n int)");
    holder.hold_backend();
    let slow = query("INSERT INTO items SELECT 1 FROM pg_sleep(0.2)");
    // The last request has no Sync, so it must never be committed.
    leaving_client.send(&[&slow, &slow, &extended("INSERT INTO items VALUES (100)", &[]), TERMINATE]);
    drop(leaving_client);
    pooler.wait_for_metric("pool_waiting_clients", &[], 1);
    holder.value("COMMIT");
    pooler.wait_for_metric("clients", &[], 1);
    assert_eq!(holder.value("SELECT sum(n) FROM items"), "2");
}

#[test]
fn a_client_that_vanishes_is_cancelled_and_rolled_back() {
    let postgres = Postgres::start();
    let pooler = Pooler::for_shop(&postgres, "max_size = 1\nacquire_timeout = '30s'");
    let mut other = pooler.connect("shop");
    other.value("CREATE TABLE items (n int)");
    let insert = "INSERT INTO items VALUES (1)";
    let final_requests = [
        query(format!("{insert}; SELECT pg_sleep(600)")),
        query(format!("BEGIN; {insert}")),
        [&extended(insert, &[]), FLUSH].concat(),
        [query("COPY items FROM STDIN"), copy_data("1\n"), copy_data("2\n")[..6].to_vec()].concat(),
    ];
    for final_request in final_requests {
        let mut client = pooler.connect("shop");
        client.send(&[&final_request]);
        wait_for("its lock", || postgres.sql("SELECT count(*) FROM pg_locks WHERE mode = 'RowExclusiveLock'") == "1");
        drop(client);
        assert_eq!(other.value("SELECT count(*) FROM items"), "0");
        assert_eq!(postgres.backends("shop"), 1);
    }
}

#[test]
fn a_malformed_message_ends_that_client_alone() {
    let postgres = Postgres::start();
    let pooler = Pooler::for_shop(&postgres, "max_size = 2");
    let mut bystander = pooler.connect("shop");
    bystander.hold_backend();
    let damaged: [&[u8]; 6] =
        [b"Q\0\0\0\x03", b"Q\xff\xff\xff\xff", b"?\0\0\0\x04", b"S\0\0\0\x05x", b"B\0\0\0\x05x", b"E\x10\0\0\0"];
    for (bytes, opening) in damaged.iter().flat_map(|bytes| [(bytes, "SELECT 1"), (bytes, "BEGIN")]) {
        let mut client = pooler.connect("shop");
        client.value(opening);
        client.send(&[bytes]);
        client.receive().assert_error("FATAL", "08P01", "");
        assert_eq!(client.receive().tag, 0);
    }
    assert_eq!(bystander.value("COMMIT; SELECT 1"), "1");
}

#[test]
fn replication_gets_a_backend_of_its_own() {
    let postgres = Postgres::start();
    postgres.sql("ALTER ROLE app REPLICATION");
    let pooler = Pooler::for_shop(&postgres, "max_size = 2");
    let mut replica = pooler.connect_with("shop", &[("replication", "database")]);
    assert_eq!(replica.value("IDENTIFY_SYSTEM"), postgres.sql("SELECT system_identifier FROM pg_control_system()"));
    replica.value("CREATE_REPLICATION_SLOT changes TEMPORARY LOGICAL pgoutput");
    replica.send(&[&query("START_REPLICATION SLOT changes LOGICAL 0/0 (proto_version '1', publication_names 'none')")]);
    assert_eq!(replica.receive().tag, b'W');
    assert_eq!(pooler.metric("pinned_connections", &["replication"]), 1.0);
    drop(replica);
    pooler.wait_for_metric("connections_closed_total", &["tainted"], 1);
    wait_for("the walsender to end", || postgres.sql("SELECT count(*) FROM pg_replication_slots") == "0");
}
