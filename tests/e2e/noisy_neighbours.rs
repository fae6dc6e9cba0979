//! What one client does, or many at once, does not hurt the others.

use std::{io::Write, thread};

use rustix::process::{Pid, Resource, Rlimit, prlimit};
use serde_json::json;

use crate::support::{
    pooler::{Pooler, users},
    postgres::{APP_PASSWORD, Postgres},
    vault::{Vault, dynamic_pool},
    wait_for,
    wire::*,
};

const MEBIBYTE: usize = 1 << 20;

fn padded(number: usize, length: usize) -> String {
    format!("SELECT {number} -- {}", "x".repeat(length))
}

fn resident_mebibytes(pooler: &Pooler) -> usize {
    pooler.kilobytes("RssAnon:") / 1024
}

#[test]
fn a_login_that_is_refused_closes_no_backend_and_a_good_one_at_most_one() {
    let postgres = Postgres::start();
    let pooler = Pooler::for_shop(&postgres, "max_size = 4");
    let mut clients = [(); 4].map(|()| pooler.connect("shop"));
    clients.iter_mut().for_each(|client| _ = client.value("BEGIN; CREATE TEMP TABLE t ON COMMIT DROP AS SELECT 1"));
    clients.iter_mut().for_each(|client| _ = client.value("COMMIT"));
    let pids = || postgres.sql("SELECT pid FROM pg_stat_activity WHERE usename = 'app'");
    let before = pids();
    let kept = || pids().lines().filter(|pid| before.lines().any(|old| old == *pid)).count();
    for (options, words) in
        [("-c temp_buffers=16MB -c work_mem=nonsense", "work_mem"), ("-c temp_buffers=x", "temp_buffers")]
    {
        pooler.try_connect("shop", &[("options", options)]).unwrap_err().assert_error("FATAL", "22023", words);
    }
    assert_eq!(kept(), 4);
    assert_eq!(pooler.connect_with("shop", &[("temp_buffers", "16MB")]).value("SHOW temp_buffers"), "16MB");
    assert_eq!(kept(), 3);
}

#[test]
fn every_setting_at_a_first_and_a_second_login_does_what_it_does_directly() {
    let postgres = Postgres::start();
    let pooler = Pooler::for_shop(&postgres, "");
    // Some releases refuse any `transaction_deferrable` at a login, and others ignore it.
    let listed = postgres.sql("SELECT name || '=' || current_setting(name) FROM pg_settings WHERE context = 'user' AND name <> 'transaction_deferrable'");
    let others = "seed=0.5,seed=2,seed=x,transaction_read_only=on,transaction_read_only=x,role=visitor,role=none";
    for (name, value) in listed.lines().chain(others.split(',')).map(|pair| pair.split_once('=').unwrap()) {
        let [direct, first, second] = [postgres.port, pooler.port, pooler.port].map(|port| {
            // This forces the pooler to apply the setting to the backend again.
            pooler.connect("shop").value("SELECT 1");
            let client =
                Client::try_connect(port, &[("user", "app"), ("database", "shop"), (name, value)], APP_PASSWORD);
            let mut client = client.map_err(|error| error.field('C'))?;
            client.try_value(&format!("SHOW {name}")).map_err(|error| error.field('C'))
        });
        assert_eq!([&first, &second], [&direct; 2], "{name} = {value}");
    }
}

#[test]
fn large_unnamed_statements_stay_within_the_limit_and_their_memory_comes_back() {
    let postgres = Postgres::start();
    let pooler = Pooler::for_shop(&postgres, "max_size = 1");
    let (mut idle_client, idle_memory) = (pooler.connect("shop"), resident_mebibytes(&pooler));
    first_column(idle_client.batch(&[&parse("", padded(7, 2 * MEBIBYTE))])).unwrap();
    let mut clients: Vec<_> = (0..120).map(|_| pooler.connect("shop")).collect();
    for (number, client) in clients.iter_mut().enumerate() {
        assert_eq!(
            first_column(client.batch(&[&extended(&padded(number, MEBIBYTE), &[])])).unwrap(),
            number.to_string()
        );
    }
    assert!(resident_mebibytes(&pooler) < idle_memory + 100, "{} MiB", resident_mebibytes(&pooler));
    assert!((60..=64).contains(&(pooler.metric("statement_bytes", &[]) as usize / MEBIBYTE)));

    assert_eq!(first_column(idle_client.batch(&[&call("", &[])])).unwrap(), "7", "one that had not run was forgotten");
    let outcomes: Vec<_> = clients.iter_mut().map(|client| first_column(client.batch(&[&call("", &[])]))).collect();
    for (number, outcome) in outcomes.iter().enumerate() {
        match outcome {
            Ok(value) => assert_eq!(*value, number.to_string()),
            Err(error) => error.assert_error("ERROR", "26000", "listen.max_statement_bytes"),
        }
    }
    assert!((55..=62).contains(&outcomes.iter().flatten().count()));
    clients
        .iter_mut()
        .for_each(|client| assert_eq!(first_column(client.batch(&[&extended("SELECT 1", &[])])).unwrap(), "1"));
    drop((clients, idle_client));
    pooler.wait_for_metric("statement_bytes", &[], 0);
    wait_for("the memory to come back", || resident_mebibytes(&pooler) < idle_memory + 10);
}

#[test]
fn named_statements_share_their_text_and_pin_only_clients_past_the_limit() {
    let postgres = Postgres::start();
    let pooler =
        Pooler::start(&format!("[listen]\nmax_statement_bytes = {MEBIBYTE}\n[pools.shop]\n{}", postgres.pool_url()));
    let prepare = |number, length| {
        let mut client = pooler.connect("shop");
        first_column(client.batch(&[&parse("a", padded(number, length))])).unwrap();
        assert_eq!(first_column(client.batch(&[&call("a", &[])])).unwrap(), number.to_string());
        client
    };
    let _alike = [0; 20].map(|number| prepare(number, 700_000));
    let _modest = prepare(1, 100_000);
    assert_eq!(pooler.metric("pinned_connections", &[]), 0.0);
    let _greedy = prepare(2, 150_000);
    assert_eq!(pooler.metric("pinned_connections", &["prepared"]), 1.0);
}

#[test]
fn large_requests_that_wait_and_a_deep_pipeline_take_little_memory() {
    const STATEMENTS: usize = 100_000;
    let postgres = Postgres::start();
    let pooler = Pooler::for_shop(&postgres, "max_size = 1\nacquire_timeout = '60s'");
    let (mut deep, idle_memory) = (pooler.connect("shop"), pooler.peak_memory());
    let mut writer = deep.socket.get_ref().try_clone().unwrap();
    // While the server sleeps, every request that was sent is still waiting for its reply.
    let pipeline = [extended("SELECT pg_sleep(1)", &[]), extended("", &[]).repeat(STATEMENTS), SYNC.to_vec()].concat();
    thread::scope(|scope| {
        scope.spawn(move || writer.write_all(&pipeline).unwrap());
        assert_eq!(deep.until(b'Z').iter().filter(|reply| reply.tag == b'I').count(), STATEMENTS);
    });
    assert!(pooler.peak_memory() < idle_memory + 6, "{idle_memory} MiB became {}", pooler.peak_memory());

    deep.hold_backend();
    thread::scope(|scope| {
        for number in 0..30 {
            let mut client = pooler.connect("shop");
            scope.spawn(move || {
                let replies = client.batch(&[&extended(&padded(number, 3 * MEBIBYTE), &[])]);
                assert_eq!(first_column(replies).unwrap(), number.to_string());
            });
        }
        pooler.wait_for_metric("pool_waiting_clients", &[], 30);
        let while_waiting = pooler.peak_memory();
        deep.value("COMMIT");
        assert!(while_waiting < idle_memory + 15, "{idle_memory} MiB became {while_waiting}");
    });
}

#[test]
fn many_clients_leave_descriptors_for_backends_vault_http_and_the_console() {
    let postgres = Postgres::start();
    let vault = Vault::start(&postgres, 600, 600);
    let pooler = Pooler::start(&(vault.table(json!({})) + &users(&["orders"]) + &dynamic_pool(&postgres, "", "")));
    let limit = Rlimit { current: Some(256), maximum: Some(256) };
    prlimit(Some(Pid::from_child(&pooler.process.child)), Resource::Nofile, limit).unwrap();
    let mut inside = [(); 10].map(|()| pooler.connect("orders"));
    let old = inside[0].value("SELECT session_user FROM pg_sleep(2)");

    let mut accepted_clients = Vec::new();
    let refusal = loop {
        match pooler.try_connect("orders", &[]) {
            Ok(client) => accepted_clients.push(client),
            Err(refusal) => break refusal,
        }
        assert!(accepted_clients.len() < 200, "clients are taking every descriptor");
    };
    refusal.assert_error("FATAL", "53300", "file descriptor");
    assert!(accepted_clients.len() > 50);
    pooler.console().value("ROTATE; RECONNECT; WAIT_CLOSE");
    let _silent: Vec<_> = (0..300).map(|_| Client::open(pooler.port).unwrap()).collect();
    inside.iter_mut().for_each(|client| assert_ne!(client.value("BEGIN; SELECT session_user"), old));
    assert_eq!(pooler.get("/healthz").0, 200);
    assert!(!pooler.log().contains("Too many open files"));
}

#[test]
fn the_types_of_an_unnamed_statement_count_and_follow_it() {
    let postgres = Postgres::start();
    let pooler = Pooler::for_shop(&postgres, "max_size = 1");
    let mut client = pooler.connect("shop");
    first_column(client.batch(&[&parse_typed("", "SELECT pg_typeof($5000)", &[20; 5000]), &describe('S', "")]))
        .unwrap();
    assert!(pooler.metric("statement_bytes", &[]) > 20_000.0);
    pooler.connect("shop").value("SELECT 1");
    assert_eq!(first_column(client.batch(&[&call("", &["1"; 5000])])).unwrap(), "bigint");
}
