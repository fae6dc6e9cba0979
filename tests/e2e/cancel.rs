//! A cancel reaches its own client's request, running or queued, and nothing else.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use crate::support::{free_port, pooler::Pooler, postgres::Postgres, wire::*};

const SLEEP: &str = "SELECT pg_sleep(600)";

/// Asserts that a query which runs from before `attempt` until well after it is not cancelled.
fn assert_is_not_cancelled(postgres: &Postgres, client: &mut Client, attempt: impl FnOnce(&mut Client)) {
    const BLOCKED: &str = "SELECT pg_advisory_xact_lock(1)";
    let mut blocker = postgres.superuser("shop");
    blocker.value("SELECT pg_advisory_lock(1)");
    client.send(&[&query(BLOCKED)]);
    postgres.wait_until_running(BLOCKED);
    attempt(client);
    blocker.value("SELECT pg_sleep(0.3), pg_advisory_unlock(1)");
    first_column(client.until(b'Z')).unwrap();
}

#[test]
fn a_running_query_is_cancelled_with_either_length_of_key() {
    let postgres = Postgres::start();
    let pooler = Pooler::for_shop(&postgres, "max_size = 1");
    for (minor, key_length) in [(0, 8), (2, 36)] {
        let mut client = Client::open(pooler.port).unwrap();
        client.send(&[&startup(minor, &[("user", "app"), ("database", "shop"), ("application_name", "replayed")])]);
        client.log_in("").unwrap();
        assert_eq!(client.key.len(), key_length);
        assert!(i32::from_be_bytes(client.key[..4].try_into().unwrap()) > 1 << 22);
        pooler.connect("shop").value("SELECT 1");

        for index in [4, key_length - 1] {
            assert_is_not_cancelled(&postgres, &mut client, |client| {
                client.key[index] ^= 1;
                client.cancel();
                client.key[index] ^= 1;
            });
        }

        client.send(&[&query(SLEEP)]);
        postgres.wait_until_running(SLEEP);
        client.cancel();
        first_column(client.until(b'Z')).unwrap_err().assert_error("ERROR", "57014", "user request");
        assert_eq!(client.value("SELECT 1"), "1");
    }
}

#[test]
fn a_queued_request_is_cancelled_and_never_runs() {
    let postgres = Postgres::start();
    let pooler = Pooler::for_shop(&postgres, "max_size = 1\nacquire_timeout = '60s'");
    let (mut holder, mut waiter) = (pooler.connect("shop"), pooler.connect("shop"));
    holder.value("CREATE TABLE items (n int)");
    holder.send(&[&query(SLEEP)]);
    postgres.wait_until_running(SLEEP);
    waiter.send(&[&query("INSERT INTO items VALUES (1)")]);
    pooler.wait_for_metric("pool_waiting_clients", &[], 1);
    waiter.cancel();
    waiter.until(b'Z')[0].assert_error("ERROR", "57014", "user request");
    postgres.wait_until_running(SLEEP);
    holder.cancel();
    holder.until(b'Z');
    assert_eq!(waiter.value("SELECT count(*) FROM items"), "0");
}

#[test]
fn a_queued_begin_that_is_cancelled_leaves_a_failed_transaction() {
    let postgres = Postgres::start();
    let pooler = Pooler::for_shop(&postgres, "max_size = 1\nacquire_timeout = '60s'");
    let (mut holder, mut waiter) = (pooler.connect("shop"), pooler.connect_with("shop", &[("work_mem", "7MB")]));
    let mut direct = postgres.superuser("shop");
    let batch = |parts: &[&str]| [parts.iter().flat_map(|sql| extended(sql, &[])).collect(), SYNC.to_vec()].concat();
    let cancelled = [query("begin; select 1"), batch(&["BEGIN", "SELECT 1"])];
    // The cancelled request is answered while the pool is still full.
    let follow_ups = [
        (vec![query("select 1"), SYNC.to_vec(), query("COMMIT"), query("DEALLOCATE ALL")], vec![]),
        (vec![], vec![batch(&["CREATE TABLE never ()"]), query("ROLLBACK TO a"), batch(&["ROLLBACK"])]),
        (vec![], vec![query("ROLLBACK; SELECT 2")]),
    ];
    for (request, (while_full, afterwards)) in
        cancelled.iter().flat_map(|one| follow_ups.iter().map(move |other| (one, other)))
    {
        holder.hold_backend();
        waiter.send(&[request]);
        pooler.wait_for_metric("pool_waiting_clients", &[], 1);
        waiter.cancel();
        let replies = waiter.until(b'Z');
        replies[0].assert_error("ERROR", "57014", "user request");
        assert_eq!(replies[1].summary(), "Z E");
        direct.error("BEGIN; SELECT 1 / 0");
        let mut compare = |request: &Vec<u8>| {
            let [pooled, direct] = [&mut waiter, &mut direct].map(|client| {
                client.send(&[request]);
                format!("{:?}", client.until(b'Z'))
            });
            assert_eq!(pooled, direct);
        };
        while_full.iter().for_each(&mut compare);
        holder.value("COMMIT");
        afterwards.iter().for_each(compare);
        assert_eq!(waiter.value("SHOW work_mem"), "7MB");
    }
}

#[test]
fn a_storm_of_cancels_never_hits_the_other_client_of_a_backend() {
    let postgres = Postgres::start();
    let pooler = Pooler::for_shop(&postgres, "max_size = 1\nacquire_timeout = '30s'");
    let mut target = pooler.connect_with("shop", &[("application_name", "target")]);
    let mut canceller = Client::open(pooler.port).unwrap();
    canceller.key = target.key.clone();
    let mut bystander = pooler.connect("shop");
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Ordering::Relaxed) {
                canceller.cancel();
                thread::sleep(std::time::Duration::from_millis(2));
            }
        });
        let bystander = scope.spawn(|| {
            while !is_over.load(Ordering::Relaxed) {
                bystander.value("SELECT pg_sleep(0.002)");
            }
        });
        let errors: Vec<_> =
            (0..2000).filter_map(|_| target.try_value("SELECT pg_sleep(0.002)").err()).take(200).collect();
        is_over.store(true, Ordering::Relaxed);
        bystander.join().unwrap();
        assert!(!errors.is_empty());
        errors.iter().for_each(|error| error.assert_error("ERROR", "57014", "user request"));
    });
}

#[test]
fn a_cancel_that_reaches_another_replica_is_forwarded_once() {
    let (postgres, ports) = (Postgres::start(), [(); 3].map(|()| free_port()));
    let replica = |own: u16, peers: &[u16]| {
        let peers: Vec<_> = peers.iter().map(|port| format!("localhost:{port}")).collect();
        let listen =
            format!("[listen]\naddress = '127.0.0.1:{own}'\npeers = {peers:?}\n[http]\naddress = '127.0.0.1:0'");
        Pooler::launch_as_configured(&format!("{listen}\n[pools.shop]\n{}", postgres.pool_url()), |_| {})
    };
    let [owner, other] = [0, 1].map(|index| replica(ports[index], &ports));
    let mut client = owner.connect("shop");
    let cancel_at = |port, code: u32, key: &[u8]| {
        let mut cancel_connection = Client::open(port).unwrap();
        cancel_connection.send(&[&packet(&[&code.to_be_bytes(), key])]);
        assert_eq!(cancel_connection.receive().tag, 0);
    };
    let (plain, forwarded) = (80_877_102, 1234 << 16 | 0x4C50);
    assert_is_not_cancelled(&postgres, &mut client, |client| cancel_at(other.port, forwarded, &client.key));

    client.send(&[&query(SLEEP)]);
    postgres.wait_until_running(SLEEP);
    cancel_at(other.port, plain, &client.key);
    first_column(client.until(b'Z')).unwrap_err().assert_error("ERROR", "57014", "user request");
}
