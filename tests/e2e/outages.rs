//! PostgreSQL restarts, is full, falls silent, or has its connections reset.

use crate::support::{
    pooler::{Pooler, users},
    postgres::{Postgres, shop_url},
    tcp_proxy::TcpProxy,
    wait_for,
    wire::*,
};

fn behind_tcp_proxy(postgres: &Postgres, options: &str, keys: &str) -> (TcpProxy, Pooler) {
    let tcp_proxy = TcpProxy::to(postgres.port);
    let pooler = Pooler::start(&format!("[pools.shop]\n{}\n{keys}", shop_url(&[tcp_proxy.port], options)));
    (tcp_proxy, pooler)
}

#[test]
fn clients_between_transactions_outlive_a_crash_and_the_breaker_names_the_cause() {
    let mut postgres = Postgres::start();
    let pool =
        |name, mode| format!("[pools.{name}]\n{}\nmode = '{mode}'\nacquire_timeout = '1h'\n", postgres.pool_url());
    let pooler = Pooler::start(&(pool("shop", "transaction") + &pool("whole", "session")));
    let mut survivors = ["shop", "whole"].map(|name| pooler.connect(name));
    for client in &mut survivors {
        client.value("SET work_mem = '7MB'");
        client.batch(&[&parse("kept", "SHOW work_mem")]);
    }
    let mut victim = pooler.connect("shop");
    victim.value("BEGIN; CREATE TABLE unfinished ()");
    postgres.crash();
    let final_replies = victim.until(0);
    assert!(final_replies.iter().any(|reply| reply.tag == b'E' && reply.field('V') == "FATAL"), "{final_replies:?}");
    wait_for("unreadiness", || pooler.get("/readyz").0 == 503);
    assert_eq!(pooler.get("/healthz").0, 200);

    // With an hour to wait, only the breaker can answer these.
    let failures = pooler.metric("connect_failures_total", &["shop"]);
    (0..200).for_each(|_| survivors[0].error("SELECT 1").assert_error("ERROR", "08006", "Connection refused"));
    assert!(pooler.metric("connect_failures_total", &["shop"]) < failures + 100.0);
    postgres.resume();
    for client in &mut survivors {
        wait_for("service", || first_column(client.batch(&[&call("kept", &[])])).is_ok_and(|value| value == "7MB"));
        assert_eq!(client.value("SELECT to_regclass('unfinished') IS NULL"), "t");
    }
    pooler.wait_until_ready();
}

#[test]
fn a_request_whose_connection_is_reset_is_never_sent_again() {
    let postgres = Postgres::start();
    let (tcp_proxy, pooler) = behind_tcp_proxy(&postgres, "", "");
    let [mut victim, mut bystander] = [(); 2].map(|()| pooler.connect("shop"));
    bystander.value("CREATE SEQUENCE runs");
    victim.send(&[&query("SELECT nextval('runs'), pg_sleep(60)")]);
    wait_for("it to run", || bystander.value("SELECT is_called FROM runs") == "t");
    tcp_proxy.reset_connections();
    victim.receive().assert_error("FATAL", "08006", "reset");
    pooler.wait_for_metric("connections_closed_total", &["broken"], 2);
    assert_eq!(bystander.value("SELECT nextval('runs')"), "2");
}

#[test]
fn a_full_server_makes_the_pool_use_what_it_has() {
    let postgres = Postgres::start();
    postgres.sql("ALTER ROLE app CONNECTION LIMIT 1");
    let pooler = Pooler::for_shop(&postgres, "max_size = 8\nacquire_timeout = '30s'");
    let mut clients = [(); 8].map(|()| pooler.connect("shop"));
    let mut round = || {
        clients.iter_mut().for_each(|client| client.send(&[&query("SELECT 'done', pg_sleep(0.05)")]));
        clients.iter_mut().for_each(|client| assert_eq!(first_column(client.until(b'Z')).unwrap(), "done"));
    };
    (0..8).for_each(|_| round());
    assert!((1.0..=8.0).contains(&pooler.metric("connect_failures_total", &[])));
    assert_eq!(pooler.get("/readyz").0, 200);
    postgres.sql("ALTER ROLE app CONNECTION LIMIT -1");
    wait_for("the pool to grow", || {
        round();
        postgres.backends("shop") > 1
    });
}

#[test]
fn a_silent_server_holds_neither_a_client_nor_a_slot_for_ever() {
    let postgres = Postgres::start();
    let (tcp_proxy, pooler) =
        behind_tcp_proxy(&postgres, "connect_timeout=2", "max_size = 1\nquery_timeout = '1s'\nacquire_timeout = '1h'");
    let [mut running, mut waiting] = [(); 2].map(|()| pooler.connect("shop"));
    running.hold_backend();
    tcp_proxy.set_stalled(true);
    running.error("SELECT 1").assert_error("FATAL", "57014", "query_timeout");
    waiting.error("SELECT 1").assert_error("ERROR", "08006", "no answer within 2 s");
    assert!(pooler.wait_for_diagnosis("unreachable").contains("PostgreSQL"));
    tcp_proxy.set_stalled(false);
    wait_for("service", || waiting.try_value("SELECT 1").is_ok());
}

#[test]
fn tcp_user_timeout_ends_a_connection_whose_bytes_are_not_acknowledged() {
    let postgres = Postgres::start();
    let (tcp_proxy, pooler) = behind_tcp_proxy(&postgres, "tcp_user_timeout=1000", "");
    let mut client = pooler.connect("shop");
    client.hold_backend();
    tcp_proxy.set_stalled(true);
    client.send(&[&query(format!("SELECT '{}'", "x".repeat(32 << 20)))]);
    wait_for("the end", || {
        pooler.logged("ended a client").iter().any(|line| line["error"].as_str().unwrap().contains("timed out"))
    });
}

#[test]
fn backends_have_a_keepalive_timer_running() {
    let postgres = Postgres::start();
    for (options, longest_wait) in [("", Some(10)), ("keepalives_idle=3", Some(3)), ("keepalives=0", None)] {
        let pooler = Pooler::start(&format!("[pools.shop]\n{}", shop_url(&[postgres.port], options)));
        let port: u16 = pooler.connect("shop").value("SELECT inet_client_port()").parse().unwrap();
        let ends = format!("0100007F:{port:04X} 0100007F:{:04X}", postgres.port);
        wait_for(options, || {
            let sockets = std::fs::read_to_string("/proc/net/tcp").unwrap();
            let timer =
                sockets.lines().find_map(|line| line.split_once(&ends)?.1.split_whitespace().nth(2)?.split_once(':'));
            match (timer, longest_wait) {
                (Some(("02", ticks)), Some(seconds)) => u32::from_str_radix(ticks, 16).unwrap() <= seconds * 100,
                (timer, wanted) => wanted.is_none() && timer.is_some_and(|(kind, _)| kind == "00"),
            }
        });
    }
}

#[test]
fn a_pool_with_no_minimum_is_ready_again_after_a_repair_under_pause() {
    let mut postgres = Postgres::start();
    let pooler =
        Pooler::launch(&format!("{}[pools.shop]\n{}\nmin_size = 0", users(&["shop"]), postgres.pool_url()), |_| {});
    let mut client = pooler.connect("shop");
    postgres.crash();
    client.error("SELECT 1");
    assert_eq!(pooler.get("/readyz").0, 503);
    pooler.console().value("PAUSE");
    postgres.resume();
    pooler.console().value("RESUME");
    pooler.wait_until_ready();
}
