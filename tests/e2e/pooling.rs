//! The pool's limits, maintenance, metrics and shutdown.

use rustix::process::Signal;

use crate::support::{pooler::Pooler, postgres::Postgres, wait_for, wire::*};

const PID: &str = "SELECT pg_backend_pid()";

#[test]
fn waiters_are_served_in_order_and_the_queue_is_bounded() {
    let postgres = Postgres::start();
    let pooler = Pooler::for_shop(&postgres, "max_size = 1\nmax_waiters = 3\nacquire_timeout = '60s'");
    let mut holder = pooler.connect("shop");
    holder.value("CREATE SEQUENCE turn");
    holder.hold_backend();
    let waiters = [1, 2, 3].map(|position| {
        let mut waiter = pooler.connect("shop");
        waiter.send(&[&query("SELECT nextval('turn')")]);
        pooler.wait_for_metric("pool_waiting_clients", &["shop"], position);
        waiter
    });
    let mut late = pooler.connect("shop");
    late.error("SELECT 1").assert_error(
        "ERROR",
        "53300",
        "pool exhausted: pool \"shop\" (max_size 1) has a full queue",
    );
    assert_eq!(pooler.metric("acquire_rejections_total", &["queue_full"]), 1.0);
    assert_eq!(pooler.metric("pool_utilization_ratio", &[]), 1.0);
    holder.value("COMMIT");
    assert_eq!(waiters.map(|mut waiter| first_column(waiter.until(b'Z')).unwrap()), ["1", "2", "3"]);
    assert_eq!(late.value("SELECT 1"), "1");
    assert_eq!(pooler.metric("acquire_timeouts_total", &[]), 0.0);
    assert_eq!(pooler.metric("acquire_wait_seconds_count", &[]), 6.0);
    assert_eq!(pooler.metric("connection_hold_seconds_count", &[]), 6.0);
    assert_eq!(pooler.metric("connection_age_seconds_count", &[]), 1.0);
}

#[test]
fn a_refused_request_never_runs_and_is_fatal_if_it_has_a_begin_that_is_not_deferred() {
    let postgres = Postgres::start();
    let pooler = Pooler::for_shop(&postgres, "max_size = 1\nacquire_timeout = '100ms'\ndefer_begin = false");
    let (mut holder, mut client) = (pooler.connect("shop"), pooler.connect("shop"));
    let insert = "INSERT INTO items VALUES (1)";
    holder.value("CREATE TABLE items (n int)");
    client.batch(&[&parse("", insert)]);
    holder.hold_backend();

    let tags = |replies: Vec<Reply>| replies.iter().map(|reply| char::from(reply.tag)).collect::<String>();
    client.error(&format!("{insert} -- {}", "long".repeat(200_000))).assert_error("ERROR", "53300", "pool exhausted");
    assert_eq!(tags(client.batch(&[&parse("named", insert), &call("named", &[]), &extended(insert, &[])])), "EZ");
    client.send(&[&extended(insert, &[]), &query(insert)]);
    client.receive().assert_error("ERROR", "53300", "pool exhausted");
    assert_eq!(tags(client.batch(&[])), "Z");
    client.send(&[&extended(insert, &[]), FLUSH]);
    client.receive().assert_error("ERROR", "53300", "(max_size 1) came free; waited");
    assert_eq!(tags(client.batch(&[&call("", &[])])), "Z");
    assert_eq!(pooler.metric("acquire_timeouts_total", &["shop"]), 4.0);

    let openings = [
        query("/* why not */ start transaction"),
        query(format!("SELECT '{}'; BEGIN", "long".repeat(200_000))),
        [&extended("SELECT 1", &[]), &extended("begin", &[]), SYNC].concat(),
        [&parse("begin", "BEGIN"), SYNC, &call("begin", &[]), SYNC].concat(),
    ];
    for opening in openings {
        let mut rejected = pooler.connect("shop");
        rejected.send(&[&opening, &query(insert)]);
        rejected.until(b'E').pop().unwrap().assert_error("FATAL", "53300", "pool exhausted");
        assert_eq!(rejected.receive().tag, 0);
    }
    holder.value("COMMIT");
    for name in ["", "named"] {
        client.batch(&[&call(name, &[])])[0].assert_error("ERROR", "26000", "does not exist");
    }
    assert_eq!(client.value("SELECT count(*) FROM items"), "0");
}

#[test]
fn min_size_is_kept_warm_and_the_rest_idles_out() {
    let postgres = Postgres::start();
    let pooler = Pooler::for_shop(
        &postgres,
        "min_size = 2\nmax_size = 5\nidle_timeout = '500ms'\nvalidation_interval = '100ms'",
    );
    wait_for("warm backends", || postgres.backends("shop") == 2);
    let mut clients = [(); 5].map(|()| pooler.connect("shop"));
    clients.iter_mut().for_each(Client::hold_backend);
    assert_eq!(postgres.backends("shop"), 5);
    clients.iter_mut().for_each(|client| drop(client.value("COMMIT")));
    pooler.wait_for_metric("connections_closed_total", &["idle"], 3);
    wait_for("only the warm ones", || postgres.backends("shop") == 2);
}

#[test]
fn max_lifetime_waits_for_the_transaction() {
    let postgres = Postgres::start();
    let pooler = Pooler::for_shop(&postgres, "max_size = 1\nmax_lifetime = '300ms'");
    let mut client = pooler.connect("shop");
    let old = client.value(&format!("BEGIN; {PID}"));
    client.value("SELECT pg_sleep(0.6)");
    assert_eq!(client.value(&format!("{PID}; COMMIT")), old);
    assert_ne!(client.value(PID), old);
    assert!(pooler.metric("connections_closed_total", &["lifetime"]) >= 1.0);
}

#[test]
fn a_dead_idle_backend_is_replaced_unnoticed() {
    let postgres = Postgres::start();
    let pooler = Pooler::for_shop(&postgres, "max_size = 1");
    let mut client = pooler.connect("shop");
    for round in 1..=3 {
        let old = client.value(PID);
        postgres.end_backends();
        pooler.wait_for_metric("connections_closed_total", &["broken"], round);
        assert_ne!(client.value(PID), old);
    }
}

#[test]
fn a_backend_that_hangs_fails_its_check() {
    for (keys, is_in_background) in [("check_after = '0s'", false), ("validation_interval = '200ms'", true)] {
        let postgres = Postgres::start();
        let pooler = Pooler::for_shop(&postgres, &format!("max_size = 2\nacquire_timeout = '30s'\n{keys}"));
        let mut client = pooler.connect("shop");
        let old = client.value(PID);
        let frozen = rustix::process::Pid::from_raw(old.parse().unwrap()).unwrap();
        rustix::process::kill_process(frozen, Signal::STOP).unwrap();
        if is_in_background {
            pooler.wait_for_metric("connections_closed_total", &["broken"], 1);
        }
        let new = client.try_value(PID);
        rustix::process::kill_process(frozen, Signal::CONT).unwrap();
        assert_ne!(new.unwrap(), old);
    }
}

#[test]
fn postgres_being_down_is_not_fatal() {
    let mut postgres = Postgres::start();
    postgres.crash();
    let pooler = Pooler::launch(&format!("[pools.shop]\n{}\nacquire_timeout = '1s'", postgres.pool_url()), |_| {});
    pooler.try_connect("shop", &[]).unwrap_err().assert_error("FATAL", "08006", "Connection refused");
    assert_eq!((pooler.get("/readyz").0, pooler.get("/healthz").0), (503, 200));
    postgres.resume();
    pooler.wait_until_ready();

    let (mut idle, mut busy) = (pooler.connect("shop"), pooler.connect("shop"));
    busy.hold_backend();
    postgres.crash();
    busy.until(b'E').pop().unwrap().assert_error("FATAL", "08006", "lost");
    idle.error("SELECT 1").assert_error("ERROR", "08006", "cannot open a connection");
    postgres.resume();
    pooler.wait_until_ready();
    assert_eq!(idle.value("SELECT 1"), "1");
}

#[test]
fn sigterm_lets_transactions_finish() {
    let postgres = Postgres::start();
    let mut pooler = Pooler::for_shop(&postgres, "");
    let (mut idle, mut busy) = (pooler.connect("shop"), pooler.connect("shop"));
    busy.value("BEGIN; CREATE TABLE items AS SELECT 1");
    pooler.process.signal(Signal::HUP);
    pooler.process.signal(Signal::TERM);
    idle.receive().assert_error("FATAL", "57P01", "shutting down");
    assert_eq!(pooler.get("/readyz").0, 503);
    pooler.try_connect("shop", &[]).unwrap_err().assert_error("FATAL", "57P03", "shutting down");
    busy.send(&[&query("SAVEPOINT s; SELECT pg_sleep(600)")]);
    postgres.wait_until_running("SAVEPOINT s; SELECT pg_sleep(600)");
    busy.cancel();
    busy.until(b'Z');
    busy.value("ROLLBACK TO s; COMMIT");
    busy.receive().assert_error("FATAL", "57P01", "shutting down");
    drop((idle, busy));
    assert!(pooler.exit_status().success());
    assert_eq!(postgres.superuser("shop").value("TABLE items"), "1");
    assert_eq!(postgres.backends("shop"), 0);
}

#[test]
fn drain_timeout_ends_the_remaining_transactions() {
    let postgres = Postgres::start();
    let mut pooler =
        Pooler::start(&format!("[listen]\ndrain_timeout = '200ms'\n[pools.shop]\n{}", postgres.pool_url()));
    let mut client = pooler.connect("shop");
    client.send(&[&query("SELECT pg_sleep(600)")]);
    postgres.wait_until_running("SELECT pg_sleep(600)");
    assert!(pooler.stop().success());
    client.until(b'E').pop().unwrap().assert_error("FATAL", "57P01", "shutting down");
    assert_eq!(postgres.backends("shop"), 0);
}

#[test]
fn two_poolers_share_a_process() {
    let postgres = Postgres::start();
    let url = format!("postgres://postgres@127.0.0.1:{}/shop?pool_size=1", postgres.port);
    let overrides = crate::support::pooler::any_ports();
    let running = [1, 2].map(|workers| {
        let config = leasepool::Config::for_url(&url, &overrides).unwrap();
        let pooler = leasepool::Pooler::bind(config, workers.try_into().unwrap()).unwrap();
        let [leasepool::Endpoint::Tcp(address)] = pooler.endpoints().unwrap()[..] else {
            panic!("not one TCP address")
        };
        let (stop, stops) = tokio::sync::mpsc::channel(1);
        (address.port(), stop, std::thread::spawn(|| pooler.run(stops)))
    });
    let pids =
        running.each_ref().map(|(port, ..)| Client::try_connect(*port, &[("user", "shop")], "").unwrap().value(PID));
    assert_ne!(pids[0], pids[1]);
    for (_, stop, thread) in running {
        stop.blocking_send(()).unwrap();
        thread.join().unwrap().unwrap();
    }
}
