//! Locks move to a new lease, long work has half of a lease's life, and what cannot move is warned first.

use std::{collections::BTreeSet, thread};

use serde_json::json;

use crate::support::{
    pooler::Pooler,
    postgres::Postgres,
    vault::{Vault, dynamic_pool},
    wait_for,
    wire::*,
};

const WARNING: &str = "a client cannot leave a lease that is draining";

#[test]
fn a_rival_never_wins_a_lock_while_its_holder_moves_through_five_rotations() {
    let postgres = Postgres::start();
    let vault = Vault::start(&postgres, 6, 6);
    let pooler = Pooler::start(&(vault.table(json!({})) + &dynamic_pool(&postgres, "", "max_size = 1")));
    let (mut leader, mut rival) = (pooler.connect("orders"), postgres.superuser("orders"));
    leader.value(
        "SET work_mem = '9MB'; SELECT pg_advisory_lock(-7), pg_advisory_lock_shared(-7), pg_advisory_lock(-1, 2), \
         pg_advisory_lock_shared(8), pg_advisory_lock_shared(8), count(pg_advisory_lock(9)) \
         FROM generate_series(1, 1500)",
    );
    rival.value("SELECT pg_advisory_lock_shared(8)");
    let tries = "SELECT bool_or(pg_try_advisory_lock_shared(-7) OR pg_try_advisory_lock(-1, 2) \
        OR pg_try_advisory_lock(8) OR pg_try_advisory_lock(9)) FROM generate_series(1, 1000)";
    thread::scope(|scope| {
        let rotations = scope.spawn(|| {
            let mut users = BTreeSet::new();
            for count in 1..=6 {
                wait_for("a rotation", || users.insert(leader.value("SELECT session_user")) || users.len() >= count);
            }
        });
        while !rotations.is_finished() {
            assert_eq!(rival.value(tries), "f");
        }
    });
    leader.value("SET client_min_messages = error");
    for (unlock, count) in [("(-7)", "1"), ("_shared(-7)", "1"), ("(-1, 2)", "1"), ("_shared(8)", "2"), ("(9)", "1500")]
    {
        let unlocks = format!("SELECT count(*) FROM generate_series(1, {count} + 1) WHERE pg_advisory_unlock{unlock}");
        assert_eq!(leader.value(&unlocks), count, "{unlock}");
    }
    assert_eq!(leader.value("SHOW work_mem"), "9MB");
    pooler.wait_for_metric("pinned_connections", &[], 0);
}

#[test]
fn what_cannot_move_is_warned_and_keeps_its_lease_to_the_real_end() {
    let postgres = Postgres::start();
    let vault = Vault::start(&postgres, 6, 20);
    // Otherwise Vault and leasepool would race to end the sessions, each with an error of its own.
    vault.revoke_without_ending_backends();
    let pooler = Pooler::start(&(vault.table(json!({})) + &dynamic_pool(&postgres, "rotate_before = '1h'", "")));
    let [mut temp, mut locker, mut dump] =
        ["temp", "locker", "dump"].map(|name| pooler.connect_with("orders", &[("application_name", name)]));
    let old = temp.value("CREATE TEMP TABLE scratch (); SELECT session_user");
    locker.value("SELECT pg_advisory_lock(1)");
    let mut standby = postgres.superuser("orders");
    standby.send(&[&query("SELECT pg_advisory_lock(1)")]);
    dump.send(&[&query("SELECT repeat('x', 100000), pg_sleep(0.05) FROM generate_series(1, 240)")]);

    let notices = |replies: Vec<Reply>| replies.into_iter().filter(|reply| reply.tag == b'N').collect::<Vec<_>>();
    let dumped = thread::spawn(move || dump.until(b'Z'));
    for (client, holding) in [(&mut temp, "a temporary object"), (&mut locker, "another session is waiting for")] {
        let notice = client.receive();
        assert!(notice.field('V') == "NOTICE" && notice.field('M').ends_with(holding), "{notice:?}");
    }
    assert_ne!(pooler.connect("orders").value("SELECT session_user"), old);
    let connections = pooler.status()["pools"][0]["connections"].as_array().unwrap().clone();
    assert!(connections.iter().any(|open| open["lease_warning"]["holding"] == "a temporary object"));
    wait_for("the warnings", || pooler.logged(WARNING).len() >= 2);
    let warning = pooler.logged(WARNING).into_iter().find(|line| line["client"].to_string().contains("temp")).unwrap();
    assert!((8..=17).contains(&warning["seconds_left"].as_u64().unwrap()), "{warning}");
    let evidence = || pooler.status()["pools"][0]["diagnosis"]["evidence"].to_string();
    wait_for("the diagnosis to name them", || evidence().contains("work or state on a lease that is ending"));

    assert_eq!(pooler.logged("long work has less time than rotate_before asks for").len(), 1);

    let dumped = dumped.join().unwrap();
    assert_eq!(dumped[dumped.len() - 2].summary(), r"C SELECT 240\x00");
    assert!(matches!(&notices(dumped)[..], [notice] if notice.field('M').ends_with("a long transaction or query")));
    temp.receive().assert_error("FATAL", "57P01", "has reached its end, and its state (temp) cannot move");
    pooler.wait_for_metric("clients_ended_total", &["lease_ended"], 2);
    let names_locker =
        |line: &serde_json::Value| line["level"] == "WARN" && line["client"].to_string().contains("locker");
    wait_for("the log to name the client", || pooler.logged("ended a client").iter().any(names_locker));
}
