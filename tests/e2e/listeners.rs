//! Listeners share one backend, and get each notification once, in order, between their transactions.

use std::{
    collections::BTreeSet,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::Duration,
};

use serde_json::json;

use crate::support::{
    comparison::compare,
    pooler::Pooler,
    postgres::Postgres,
    vault::{Vault, dynamic_pool},
    wait_for,
    wire::*,
};

const SHARED: &str = "FROM pg_stat_activity WHERE application_name = 'leasepool listen'";

fn payloads(replies: &[Reply]) -> impl Iterator<Item = String> {
    let payload = |reply: &Reply| reply.body[4..].split(|byte| *byte == 0).nth(1).unwrap().escape_ascii().to_string();
    replies.iter().filter(|reply| reply.tag == b'A').map(payload)
}

/// Sends numbered notifications for as long as `events` runs, while some of the listeners run transactions. Then checks
/// that each of them has had every one.
fn assert_none_is_missed(notifier: &mut Client, listeners: &mut [Client], events: impl FnOnce() + Send) {
    let (is_over, mut received, mut sent) = (AtomicBool::new(false), vec![Vec::new(); listeners.len()], 0);
    thread::scope(|scope| {
        let events = scope.spawn(events);
        scope.spawn(|| {
            while !is_over.load(Relaxed) {
                notifier.value(&format!("NOTIFY a, '{sent}'; NOTIFY b, '{}'", sent + 1));
                sent += 2;
                thread::sleep(Duration::from_millis(3));
            }
            notifier.value("NOTIFY a, 'last'");
        });
        for turn in (0..).take_while(|_| !events.is_finished()) {
            let sql = ["SELECT 1", "BEGIN; SELECT pg_sleep(0.005); COMMIT", "LISTEN other", "UNLISTEN other"][turn % 4];
            let replies = listeners[turn % 3].sql(sql);
            is_over.store(replies.last().is_some_and(|last| last.tag != b'Z'), Relaxed);
            assert!(!is_over.load(Relaxed), "{:?}", replies.iter().rfind(|reply| reply.tag == b'E'));
            received[turn % 3].extend(payloads(&replies));
            thread::sleep(Duration::from_millis(turn as u64 % 30));
        }
        is_over.store(true, Relaxed);
    });
    let expected: Vec<_> = (0..sent).map(|number| number.to_string()).chain(["last".to_owned()]).collect();
    for (listener, mut received) in listeners.iter_mut().zip(received) {
        while received.last() != expected.last() {
            let reply = listener.receive();
            assert_eq!(reply.tag, b'A', "{reply:?}");
            received.extend(payloads(&[reply]));
        }
        let wrong = received.iter().zip(&expected).position(|(got, wanted)| got != wanted);
        assert_eq!(wrong.map(|index| (index, &received[index])), None);
    }
}

fn listen(pooler: &Pooler, database: &str, count: usize) -> Vec<Client> {
    let listener = |_| {
        let mut client = pooler.connect(database);
        client.value("LISTEN a; LISTEN b");
        client
    };
    (0..count).map(listener).collect()
}

#[test]
fn fifty_listeners_miss_nothing_through_ten_rotations() {
    let postgres = Postgres::start();
    let vault = Vault::start(&postgres, 6, 6);
    let pooler = Pooler::start(&(vault.table(json!({})) + &dynamic_pool(&postgres, "", "max_size = 5")));
    let mut listeners = listen(&pooler, "orders", 50);
    listeners[49].value("SELECT pg_advisory_lock(1)");
    assert_eq!([pooler.metric("listening_clients", &[]), pooler.metric("pinned_connections", &[])], [50.0, 1.0]);
    let mut watcher = postgres.superuser("orders");
    assert_none_is_missed(&mut postgres.superuser("orders"), &mut listeners, || {
        let mut users = BTreeSet::new();
        for count in 1..=11 {
            wait_for("a rotation", || {
                users.extend(watcher.value(&format!("SELECT usename {SHARED}")).lines().map(str::to_owned));
                users.len() >= count
            });
        }
    });
    assert_eq!(pooler.metric("clients_ended_total", &[]), 0.0);
}

#[test]
fn listeners_miss_nothing_through_reconnects_and_lifetimes_in_either_mode() {
    let postgres = Postgres::start();
    for keys in ["max_size = 1\nmax_lifetime = '500ms'", "max_size = 3\nmode = 'session'"] {
        let pooler = Pooler::with_admin(&postgres, keys);
        let (mut listeners, mut console) = (listen(&pooler, "shop", 3), pooler.console());
        let mut watcher = postgres.superuser("shop");
        assert_none_is_missed(&mut postgres.superuser("shop"), &mut listeners, || {
            for _ in 0..3 {
                console.value("RECONNECT");
                console.value("WAIT_CLOSE");
            }
            let mut shared = || watcher.value(&format!("SELECT max(pid) {SHARED}"));
            let first = shared();
            wait_for("max_lifetime", || keys.contains("session") || shared() != first);
        });
    }
}

#[test]
fn a_listener_sees_what_it_would_on_a_connection_of_its_own() {
    compare(|harness| {
        let (mut client, mut other) = (harness.connect(), harness.connect());
        let mut latin = harness.try_connect(&[("client_encoding", "LATIN1")]).unwrap();
        let channels = "SELECT array_agg(name) FROM pg_listening_channels() name";
        client.sql("LISTEN \"a \"\"b\"; LISTEN größe; NOTIFY größe, 'own'");
        latin.sql(b"LISTEN gr\xf6\xdfe");
        other.value("CREATE PROCEDURE follow() LANGUAGE plpgsql AS 'BEGIN LISTEN inner_one; END'");
        client.sql("CALL follow()");
        harness.take_last_backend(channels);
        other.value("NOTIFY größe, 'café'; NOTIFY elsewhere; NOTIFY inner_one");
        [client.receive(), client.receive(), latin.receive()].iter().for_each(|reply| harness.note(reply));

        client.sql("BEGIN; UNLISTEN *");
        other.value("NOTIFY \"a \"\"b\", 'held back'");
        client.sql(channels);
        client.sql("ROLLBACK");
        let own = client.sql("SELECT pg_notify('a \"b', 'own')").into_iter().find(|reply| reply.tag == b'A').unwrap();
        assert_eq!(own.body[..4], client.key[..4]);
        client.sql("UNLISTEN größe");
        other.value("NOTIFY größe, 'too late'; NOTIFY inner_one, 'still'");
        [client.receive(), latin.receive()].iter().for_each(|reply| harness.note(reply));
        client.sql("DISCARD ALL");
        other.value("NOTIFY inner_one, 'too late'");
        client.sql(channels);
        [client, latin]
    });
}

#[test]
fn a_busy_listener_gets_its_own_encoding_on_a_backend_that_had_another() {
    let postgres = Postgres::start();
    let pooler = Pooler::for_shop(&postgres, "max_size = 1");
    let (mut latin, mut other) =
        (pooler.connect_with("shop", &[("client_encoding", "LATIN1")]), pooler.connect("shop"));
    let (mut notifier, mut received) = (postgres.superuser("shop"), Vec::new());
    latin.value("LISTEN a");
    for _ in 0..30 {
        other.value("SELECT 1");
        let stream = "DO $$ BEGIN FOR n IN 1..100 LOOP NOTIFY a, 'é'; COMMIT; END LOOP; END $$";
        notifier.send(&[&query(stream)]);
        received.extend(payloads(&latin.sql("SELECT 1")));
        notifier.until(b'Z');
    }
    received.extend(payloads(&latin.sql("SELECT 1")));
    assert_eq!(received, [r"\xe9"; 3000]);
}

#[test]
fn a_listener_that_may_have_missed_one_is_ended_and_blocks_no_pause() {
    let postgres = Postgres::start();
    let pooler = Pooler::with_admin(&postgres, "max_size = 4");
    let (mut console, mut notifier) = (pooler.console(), postgres.superuser("shop"));
    let mut listeners = listen(&pooler, "shop", 200);
    assert!(postgres.backends("shop") <= 3);
    listeners[0].hold_backend();
    notifier.value(&format!("SELECT pg_terminate_backend(pid) {SHARED}"));
    listeners[1..].iter_mut().for_each(|lost| lost.receive().assert_error("FATAL", "08006", "may miss notifications"));
    notifier.value("NOTIFY a, 'kept'");
    assert!(payloads(&listeners[0].sql("COMMIT")).eq(["kept"]), "a listener in a transaction has its own backend");

    let (mut deaf, mut alert) = (listen(&pooler, "shop", 1).remove(0), listeners.swap_remove(0));
    while pooler.metric("clients_ended_total", &["notification_backlog"]) == 0.0 {
        notifier.value("SELECT count(pg_notify('a', n || repeat('x', 7000))) FROM generate_series(1, 200) n");
        (0..200).for_each(|_| assert_eq!(alert.receive().tag, b'A'));
    }
    assert!(deaf.until(0).len() > 1);

    console.value("PAUSE");
    alert.receive().assert_error("FATAL", "08006", "the pool is paused");
    pooler.wait_for_metric("clients_ended_total", &["notification_gap"], 200);
    pooler.wait_for_metric("listening_clients", &[], 0);
}

#[test]
fn the_listening_connection_is_extra_only_in_a_small_pool_and_never_in_a_budget() {
    let postgres = Postgres::start();
    for (keys, for_queries) in
        [("max_size = 3", 3), ("max_size = 4", 3), ("max_size = 3\nbudget = { name = 'b', connections = 4 }", 2)]
    {
        let pooler = Pooler::for_shop(&postgres, &format!("{keys}\nacquire_timeout = '30s'"));
        let mut clients = [(); 4].map(|()| pooler.connect("shop"));
        let listener = listen(&pooler, "shop", 1);
        clients[..for_queries].iter_mut().for_each(Client::hold_backend);
        clients[for_queries].send(&[&query("SELECT 1")]);
        pooler.wait_for_metric("pool_waiting_clients", &[], 1);
        assert_eq!(pooler.metric("pool_connections", &[]), for_queries as f64 + 1.0, "{keys}");
        assert_eq!(pooler.metric("pinned_connections", &[]), 0.0, "{keys}");
        drop((listener, clients));
        pooler.wait_for_metric("pool_connections", &["in_use"], 0);
    }
}

#[test]
fn a_listener_pins_when_the_listening_connection_would_leave_only_pinned_backends() {
    let postgres = Postgres::start();
    let pooler = Pooler::for_shop(&postgres, "max_size = 4\nmax_pinned = 4");
    let mut holders = [(); 3].map(|()| pooler.connect("shop"));
    for (key, holder) in holders.iter_mut().enumerate() {
        holder.value(&format!("SELECT pg_advisory_lock({key})"));
    }
    let mut listener = pooler.connect("shop");
    listener.value("LISTEN \"a b\"");
    pooler.wait_for_metric("pinned_connections", &["listen"], 1);
    assert_eq!(payloads(&listener.sql("NOTIFY \"a b\", 'self'")).collect::<Vec<_>>(), ["self"]);
    listener.value("UNLISTEN \"a b\"");
    pooler.wait_for_metric("pinned_connections", &["listen"], 0);
}

#[test]
#[ignore = "needs over 5,000 file descriptors"]
fn five_thousand_listeners_share_one_backend() {
    let postgres = Postgres::start();
    let pooler = Pooler::start(&format!("[listen]\nmax_clients = 6000\n[pools.shop]\n{}", postgres.pool_url()));
    let mut listeners = listen(&pooler, "shop", 5000);
    assert!(postgres.backends("shop") <= 3);
    assert_none_is_missed(&mut postgres.superuser("shop"), &mut listeners, || thread::sleep(Duration::from_secs(1)));
}
