//! Several hosts, with real streaming replicas.

use serde_json::json;

use crate::support::{
    pooler::Pooler,
    postgres::{Postgres, hosts, shop_url},
    tcp_proxy::TcpProxy,
    transfers::Transfers,
    vault::{Vault, dynamic_pool},
    wait_for,
    wire::query,
};

const PORT: &str = "SELECT inet_server_port()";

fn pool(ports: &[u16], options: &str, keys: &str) -> Pooler {
    Pooler::start(&format!("[pools.shop]\n{}\n{keys}", shop_url(ports, options)))
}

#[track_caller]
fn wait_for_spread(servers: &[&Postgres], counts: &[usize]) {
    wait_for(&format!("backends to be spread as {counts:?}"), || {
        servers.iter().map(|server| server.backends("shop")).eq(counts.iter().copied())
    });
}

#[test]
fn each_target_finds_its_kind_of_server_or_says_why_not() {
    let primary = Postgres::start();
    let replica = primary.replica();
    let (first, second) = (primary.port, replica.port);
    for (target, ports, found) in [
        ("any", [second, first], second),
        ("read-write", [second, first], first),
        ("primary", [second, first], first),
        ("read-only", [first, second], second),
        ("standby", [first, second], second),
        ("prefer-standby", [first, second], second),
        ("prefer-standby", [first, first], first),
    ] {
        let pooler = pool(&ports, &format!("target_session_attrs={target}"), "");
        assert_eq!(pooler.connect("shop").value(PORT), found.to_string(), "{target}");
    }
    let pooler =
        Pooler::launch(&format!("[pools.shop]\n{}", shop_url(&[second], "target_session_attrs=read-write")), |_| {});
    pooler.try_connect("shop", &[]).unwrap_err().assert_error("FATAL", "08006", "it is a standby");
}

#[test]
fn a_promotion_under_load_loses_no_commit_and_keeps_dynamic_credentials() {
    let mut primary = Postgres::start();
    let replica = primary.replica();
    primary.set("synchronous_standby_names", "*");
    let ports = [primary.port, replica.port];
    let vault = Vault::start(&primary, 600, 600);
    vault.manage(&ports);
    let both = format!("{}/orders?target_session_attrs=read-write", hosts(&ports));
    let pool = dynamic_pool(&primary, "", "max_size = 4").replace(&format!("{}/orders", hosts(&ports[..1])), &both);
    let pooler = Pooler::start(&(vault.table(json!({})) + &crate::support::pooler::users(&["orders"]) + &pool));
    let mut idle_client = pooler.connect("orders");
    let user = idle_client.value("SELECT session_user");
    let transfers = Transfers::start(&primary, &pooler, 1);
    transfers.wait_for_commits(50);

    primary.crash();
    replica.sql("SELECT pg_promote()");
    transfers.wait_for_commits(50);
    assert_eq!(
        idle_client.value("SELECT session_user || ' ' || inet_server_port()"),
        format!("{user} {}", replica.port)
    );
    pooler.console().value("ROTATE");
    wait_for("the old user to go", || !replica.dynamic_users().contains(&user));
    transfers.wait_for_commits(50);
    transfers.finish(&replica);
}

#[test]
fn connections_leave_a_primary_that_is_made_read_only() {
    let primary = Postgres::start();
    let replica = primary.replica();
    let pooler = pool(&[primary.port, replica.port], "target_session_attrs=read-write", "min_size = 3\nmax_size = 3");
    let mut client = pooler.connect("shop");
    // A client that makes itself read-only must not make the pool think that the server is.
    let mut reader = pooler.connect("shop");
    reader.value("SET default_transaction_read_only = on");
    reader.value("SELECT pg_sleep(1.5)");
    client.value("SELECT pg_sleep(1.5)");
    assert_eq!(pooler.metric("connections_closed_total", &[]), 0.0);

    let [mut listener, mut leader] = [(); 2].map(|()| pooler.connect("shop"));
    listener.value("LISTEN news");
    leader.value("SELECT pg_advisory_lock(1)");
    // The listening connection is one beyond `max_size`, and two transactions at once make the pool open all four.
    for sql in ["BEGIN; SELECT 1", "COMMIT"] {
        client.value(sql);
        reader.value(sql);
    }

    replica.sql("SELECT pg_promote()");
    primary.set("default_transaction_read_only", "on");
    wait_for("the move", || client.value(PORT) == replica.port.to_string());
    wait_for_spread(&[&primary, &replica], &[0, 3]);
    assert_eq!(pooler.metric("connections_closed_total", &["misplaced"]), 4.0);
    listener.until(b'E').pop().unwrap().assert_error("FATAL", "08006", "may miss notifications");
    leader.until(b'E').pop().unwrap().assert_error("FATAL", "08006", "cannot move");
    client.value("CREATE TABLE written ()");
    reader.error("CREATE TABLE refused ()").assert_error("ERROR", "25006", "read-only");
}

#[test]
fn a_silent_old_primary_does_not_hide_a_promotion() {
    let primary = Postgres::start();
    let replica = primary.replica();
    let (old, new) = (TcpProxy::to(primary.port), TcpProxy::to(replica.port));
    let pooler = pool(&[old.port, new.port], "target_session_attrs=read-write&connect_timeout=600", "");
    old.set_stalled(true);
    wait_for("the standby to be asked twice", || new.accepted() >= 2);
    replica.sql("SELECT pg_promote()");
    let mut client = pooler.connect("shop");
    wait_for("the new primary", || client.try_value(PORT).is_ok_and(|port| port == replica.port.to_string()));
}

#[test]
fn a_pool_that_is_full_of_queries_to_a_silent_primary_moves_to_its_successor() {
    let primary = Postgres::start();
    let replica = primary.replica();
    let old = TcpProxy::to(primary.port);
    let options = "target_session_attrs=read-write&connect_timeout=600&tcp_user_timeout=600000";
    let pooler = pool(&[old.port, replica.port], options, "max_size = 2");
    let mut stuck = [(); 2].map(|()| pooler.connect("shop"));
    stuck.iter_mut().for_each(|client| client.hold_backend());
    old.set_stalled(true);
    stuck.iter_mut().for_each(|client| client.send(&[&query("SELECT 1")]));
    replica.sql("SELECT pg_promote()");
    for client in &mut stuck {
        client.receive().assert_error("FATAL", "08006", "target_session_attrs");
    }
    assert_eq!(pooler.connect("shop").value(PORT), replica.port.to_string());
}

#[test]
fn long_queries_are_left_alone_where_a_second_address_is_primary_too() {
    let primary = Postgres::start();
    let alias = TcpProxy::to(primary.port);
    let pooler = pool(&[primary.port, alias.port], "target_session_attrs=read-write", "max_size = 1");
    let mut client = pooler.connect("shop");
    client.hold_backend();
    let before = alias.accepted();
    client.value("SELECT pg_sleep(4)");
    assert!(alias.accepted() > before, "the other address was not asked");
    client.value("COMMIT");
}

#[test]
fn a_host_that_was_silent_before_does_not_hold_up_a_plain_list_again() {
    let postgres = Postgres::start();
    let first = TcpProxy::to(postgres.port);
    first.set_stalled(true);
    let pooler = pool(
        &[first.port, postgres.port],
        "connect_timeout=4",
        "max_lifetime = '1s'\nmax_size = 1\nacquire_timeout = '3500ms'",
    );
    let mut client = pooler.connect("shop");
    wait_for("the first host to be tried again", || {
        client.value(PORT);
        first.accepted() > 1
    });
    client.value(PORT);
}

#[test]
fn a_read_only_pool_spreads_over_replicas_as_they_stop_and_start() {
    let primary = Postgres::start();
    let [mut first, second] = [(); 2].map(|()| primary.replica());
    let ports = [primary.port, first.port, second.port];
    let pooler = pool(&ports, "target_session_attrs=standby&load_balance_hosts=random", "min_size = 6\nmax_size = 6");
    let mut client = pooler.connect("shop");
    wait_for_spread(&[&primary, &first, &second], &[0, 3, 3]);
    first.crash();
    wait_for_spread(&[&second], &[6]);
    assert_eq!(client.value(PORT), second.port.to_string());
    first.resume();
    wait_for_spread(&[&primary, &first, &second], &[0, 3, 3]);
    second.sql("SELECT pg_promote()");
    wait_for_spread(&[&primary, &first, &second], &[0, 6, 0]);
    assert_eq!(client.value(PORT), first.port.to_string());
}

#[test]
fn prefer_standby_falls_back_to_the_primary_and_returns() {
    let primary = Postgres::start();
    let mut replica = primary.replica();
    let _pooler =
        pool(&[primary.port, replica.port], "target_session_attrs=prefer-standby", "min_size = 2\nmax_size = 2");
    wait_for_spread(&[&primary, &replica], &[0, 2]);
    replica.crash();
    wait_for_spread(&[&primary], &[2]);
    replica.resume();
    wait_for_spread(&[&primary, &replica], &[0, 2]);
}

#[test]
fn a_server_that_is_streaming_rows_is_not_treated_as_unresponsive() {
    let postgres = Postgres::start();
    let other = TcpProxy::to(postgres.port);
    let pooler = pool(&[postgres.port, other.port], "target_session_attrs=read-write", "max_size = 1");
    let (mut client, before) = (pooler.connect("shop"), other.accepted());
    client.value("SELECT repeat('x', 10000), pg_sleep(0.05) FROM generate_series(1, 80)");
    assert_eq!(other.accepted(), before, "it looked for another primary");
}
