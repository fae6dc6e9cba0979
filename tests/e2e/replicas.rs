//! What replicas promise on every database. `mysql/replicas.rs` runs the same on MariaDB and MySQL.

use std::{
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    thread::{scope, sleep},
    time::Duration,
};

use crate::support::{
    OnDrop,
    pooler::{PASSWORD, Pooler},
    postgres::Postgres,
    replicas::{Cluster, Server, Session},
    wait_for,
};

/// Runs `background` again and again on a thread of its own, while `work` runs.
fn beside<T>(mut background: impl FnMut() + Send, work: impl FnOnce() -> T) -> T {
    let is_done = AtomicBool::new(false);
    scope(|threads| {
        let _stop = OnDrop(|| is_done.store(true, Relaxed));
        threads.spawn(|| {
            while !is_done.load(Relaxed) {
                background();
            }
        });
        work()
    })
}

/// Each of four clients counts up a row of its own, and reads that and the sum of all rows after each write.
pub fn never_stale<S: Server>() {
    let (cluster, mut rng) = (Cluster::<S>::start(2), fastrand::Rng::with_seed(1));
    let pooler = cluster.pooler("", "reads = 'auto'");
    let pause_at_random = || {
        cluster.replicas[rng.usize(..2)].set_replaying(rng.u8(..3) > 0);
        sleep(Duration::from_millis(rng.u64(..150)));
    };
    let client = |id: u64| {
        let (mut client, mut rng, mut last_sum) = (S::connect(&pooler, "app"), fastrand::Rng::with_seed(id), 0);
        let sql = format!("SELECT concat(n, ' ', (SELECT sum(n) FROM counters)) FROM counters WHERE id = {id}");
        for count in 1..=2500 {
            client.run(&format!("UPDATE counters SET n = {count} WHERE id = {id}"));
            // Without a pause, no replica could ever be known to have the write.
            let (pause, reads) = if rng.u8(..25) == 0 { (rng.u64(..60), 20) } else { (0, 1) };
            for _ in 0..reads {
                sleep(Duration::from_millis(rng.u64(..=pause) / 8));
                let row = if rng.bool() { client.read(&sql) } else { client.run(&sql) };
                let (own, sum) = row.split_once(' ').unwrap();
                assert_eq!(own, count.to_string(), "a read has missed its client's write");
                let sum: u64 = sum.parse().unwrap();
                assert!(std::mem::replace(&mut last_sum, sum) <= sum, "a read has gone back in time");
            }
        }
    };
    beside(pause_at_random, || scope(|threads| (1..=4).for_each(|id| drop(threads.spawn(move || client(id))))));
    for replica in &cluster.replicas {
        assert!(pooler.metric("replica_reads_total", &[&format!("127.0.0.1:{}", replica.port())]) > 50.0);
    }
    assert!(pooler.fallbacks("own_write") > 5000);
}

/// The readers never pause, and each starts on the primary.
pub fn share_of_reads<S: Server>() {
    let cluster = Cluster::<S>::start(2);
    let (pooler, on_primary) = (cluster.pooler("", "max_size = 2"), AtomicUsize::new(0));
    let mut writer = S::connect(&pooler, "app");
    let reader = || {
        let mut client = S::connect(&pooler, "app");
        client.run("SELECT count(*) FROM counters");
        cluster.wait_until_on_replica(&mut client);
        let ports = (0..500).map(|_| Cluster::<S>::port_of_read(&mut client));
        on_primary.fetch_add(ports.filter(|port| *port == cluster.primary.port()).count(), Relaxed);
    };
    let write = || {
        writer.run("UPDATE counters SET n = n + 1 WHERE id = 2");
        sleep(Duration::from_millis(1));
    };
    beside(write, || scope(|threads| (0..6).for_each(|_| drop(threads.spawn(reader)))));
    assert!(on_primary.load(Relaxed) <= 150, "{on_primary:?} of 3000 reads were on the primary");
}

pub fn killed_replica<S: Server>() {
    let mut cluster = Cluster::<S>::start(2);
    let (pooler, doomed) = (cluster.pooler("", "max_size = 3"), cluster.replicas[0].port());
    let (reads, errors, is_done) = (AtomicUsize::new(0), std::sync::Mutex::new(Vec::new()), AtomicBool::new(false));
    let reader = || {
        let mut client = S::connect(&pooler, "app");
        while !is_done.load(Relaxed) {
            if let Err(error) = client.try_read("SELECT count(*) FROM counters") {
                errors.lock().unwrap().push(error);
                client = S::connect(&pooler, "app");
            }
            reads.fetch_add(1, Relaxed);
        }
    };
    let begin_on = |port: u16| loop {
        let mut client = S::connect(&pooler, "app");
        client.run("START TRANSACTION READ ONLY");
        if client.run(&format!("SELECT {}", S::PORT)) == port.to_string() {
            return client;
        }
    };
    let (mut victim, mut bystander) = (begin_on(doomed), begin_on(cluster.replicas[1].port()));
    let wait_for_more = || {
        let before = reads.load(Relaxed);
        wait_for("more reads", || reads.load(Relaxed) > before + 500);
    };
    scope(|threads| {
        let _stop = OnDrop(|| is_done.store(true, Relaxed));
        (0..12).for_each(|_| drop(threads.spawn(reader)));
        wait_for_more();
        cluster.replicas[0].kill();
        pooler.wait_for_replica(0, "unreachable");
        wait_for_more();
    });
    // One of the replica's three backends was the victim's.
    assert!(errors.lock().unwrap().len() <= 2, "{errors:?}");
    assert!(victim.ask("SELECT 1").is_err());
    assert_eq!(bystander.run("SELECT 1"), "1");
    cluster.replicas[0].restart();
    pooler.wait_for_replica(0, "serving");
    begin_on(doomed);
}

pub fn lag_and_promotion<S: Server>() {
    let cluster = Cluster::<S>::start(1);
    let (pooler, replica) = (cluster.pooler("", "max_lag = '2s'"), &cluster.replicas[0]);
    let (mut client, port_of_read) = (S::connect(&pooler, "app"), Cluster::<S>::port_of_read);
    // A write that has not been committed is nothing that a replica lacks.
    let mut writer = S::connect(&pooler, "app");
    writer.run("BEGIN");
    writer.run("UPDATE counters SET n = 7 WHERE id = 1");
    sleep(Duration::from_secs(3));
    assert_eq!((port_of_read(&mut client), pooler.metric("replica_lag_seconds", &[])), (replica.port(), 0.0));

    replica.set_replaying(false);
    writer.run("COMMIT");
    assert!(pooler.wait_for_replica(0, "lag").contains("max_lag"));
    wait_for("the lag to show", || pooler.metric("replica_lag_seconds", &[]) > 2.0);
    assert_eq!((client.read("SELECT n FROM counters WHERE id = 1"), pooler.fallbacks("lag")), ("7".into(), 1));
    replica.set_replaying(true);
    cluster.wait_until_on_replica(&mut client);

    replica.promote();
    pooler.wait_for_replica(0, "promoted");
    assert_eq!((port_of_read(&mut client), pooler.fallbacks("promoted")), (cluster.primary.port(), 1));
    let reasons: Vec<_> = pooler.logged("a replica is left out").iter().map(|line| line["reason"].clone()).collect();
    assert_eq!(reasons.last().unwrap(), "promoted");
}

pub fn writes_of_a_user<S: Server>() {
    let cluster = Cluster::<S>::start(1);
    let users =
        ["app", "other"].map(|name| format!("[users.{name}]\npassword = '{PASSWORD}'\npools = ['shop']\n")).concat();
    for (consistency, expected) in [("client", ["1", "0", "0"]), ("user", ["2", "2", "1"])] {
        let pooler =
            Pooler::start(&(cluster.config("", &format!("max_lag = '1h'\nconsistency = '{consistency}'")) + &users));
        pooler.wait_for_replica(0, "serving");
        let mut clients = ["app", "app", "other"].map(|user| S::connect(&pooler, user));
        cluster.replicas[0].set_replaying(false);
        clients[0].run("UPDATE counters SET n = n + 1 WHERE id = 1");
        assert_eq!(clients.each_mut().map(|client| client.read("SELECT n FROM counters WHERE id = 1")), expected);
        cluster.replicas[0].set_replaying(true);
        clients.iter_mut().for_each(|client| cluster.wait_until_on_replica(client));
    }
}

#[test]
fn no_read_is_stale_while_replay_pauses_at_random() {
    never_stale::<Postgres>();
}

#[test]
fn replicas_serve_clients_that_do_not_write() {
    share_of_reads::<Postgres>();
}

#[test]
fn a_killed_replica_fails_only_its_own_transactions() {
    killed_replica::<Postgres>();
}

#[test]
fn a_replica_that_lags_or_is_promoted_is_left_out() {
    lag_and_promotion::<Postgres>();
}

#[test]
fn all_clients_of_a_user_can_read_its_writes() {
    writes_of_a_user::<Postgres>();
}
