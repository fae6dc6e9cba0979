//! Several real processes that share one budget, judged by PostgreSQL's own count.

use std::{
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    thread,
    time::Duration,
};

use rustix::process::Signal;
use serde_json::json;

use crate::support::{
    load::Load,
    pooler::{Pooler, check, users},
    postgres::{Postgres, backend_count, shop_url},
    tcp_proxy::TcpProxy,
    vault::{Vault, dynamic_pool},
    wait_for,
    wire::query,
};

const CONTROLS: &str = "FROM pg_stat_activity WHERE application_name = 'leasepool budget'";

fn keys(connections: usize, max_size: usize) -> String {
    format!("max_size = {max_size}\nbudget = {{ name = 'shop', connections = {connections} }}\n")
}

fn launch(postgres: &Postgres, keys: &str) -> Pooler {
    Pooler::launch(&format!("{}[pools.shop]\n{}\n{keys}", users(&["shop"]), postgres.pool_url()), |_| {})
}

/// Starts `N` poolers, and returns once each has seen all the others.
fn fleet<const N: usize>(postgres: &Postgres, keys: &str) -> [Pooler; N] {
    let fleet = [(); N].map(|()| launch(postgres, &format!("{keys}acquire_timeout = '30s'")));
    fleet.iter().for_each(|pooler| pooler.wait_for_metric("budget_members", &["shop"], N));
    fleet.iter().for_each(Pooler::wait_until_ready);
    fleet
}

struct Stop<'a>(&'a AtomicBool);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

/// Keeps each pooler saturated during `scenario`, which can ask how many queries each has answered.
fn under_load(poolers: &[Pooler], scenario: impl FnOnce(&dyn Fn() -> Vec<usize>)) {
    let (is_over, counts) = (AtomicBool::new(false), poolers.iter().map(|_| AtomicUsize::new(0)).collect::<Vec<_>>());
    thread::scope(|scope| {
        let _stop = Stop(&is_over);
        for (pooler, count) in poolers.iter().zip(&counts).flat_map(|pair| [pair; 12]) {
            let (mut client, is_over) = (pooler.connect("shop"), &is_over);
            scope.spawn(move || {
                while !is_over.load(Relaxed) {
                    client.value("SELECT pg_sleep(0.1)");
                    count.fetch_add(1, Relaxed);
                }
            });
        }
        scenario(&|| counts.iter().map(|count| count.load(Relaxed)).collect());
    });
}

/// Returns the peak number of backends that PostgreSQL shows during `scenario`.
fn peak_backends(postgres: &Postgres, scenario: impl FnOnce()) -> usize {
    let (is_over, mut observer) = (AtomicBool::new(false), postgres.superuser("postgres"));
    thread::scope(|scope| {
        let stop = Stop(&is_over);
        let watcher = scope.spawn(|| {
            let mut peak = 0;
            while !is_over.load(Relaxed) {
                peak = peak.max(observer.value(&backend_count("shop")).parse().unwrap());
                thread::sleep(Duration::from_millis(10));
            }
            peak
        });
        scenario();
        drop(stop);
        watcher.join().unwrap()
    })
}

fn wait_for_share(poolers: &[Pooler], share: usize) {
    poolers.iter().for_each(|pooler| pooler.wait_for_metric("budget_share", &[], share));
}

#[test]
fn six_busy_processes_share_evenly_and_a_lone_busy_one_grows_to_its_size() {
    let postgres = Postgres::start();
    let fleet = fleet::<6>(&postgres, &keys(24, 10));
    let peak = peak_backends(&postgres, || {
        under_load(&fleet[..1], |_| fleet[0].wait_for_metric("pool_connections", &["in_use"], 10));
        under_load(&fleet, |counts| {
            wait_for_share(&fleet, 3);
            let before = counts();
            let done = || counts().iter().zip(&before).map(|(now, before)| now - before).collect::<Vec<_>>();
            wait_for("some work", || done().iter().sum::<usize>() > 600);
            let done = done();
            assert!(done.iter().min().unwrap() * 14 >= done.iter().max().unwrap() * 10, "{done:?}");
            let evidence = fleet[0].wait_for_diagnosis("undersized");
            assert!(evidence.contains("budget \"shop\" of 24 connections has 6 members"), "{evidence}");
        });
    });
    assert_eq!(peak, 24);
    assert!(fleet[0].metric("connections_closed_total", &["budget"]) >= 7.0);
}

#[test]
fn a_frozen_member_keeps_its_share_and_a_killed_one_frees_it_while_its_query_runs() {
    let postgres = Postgres::start();
    let fleet = fleet::<2>(&postgres, &keys(8, 10));
    let mut killed_client = fleet[0].connect("shop");
    killed_client.send(&[&query("SELECT pg_sleep(600)")]);
    postgres.wait_until_running("SELECT pg_sleep(600)");
    wait_for_share(&fleet, 3);
    fleet[0].process.signal(Signal::STOP);
    let peak = peak_backends(&postgres, || {
        under_load(&fleet[1..], |counts| {
            wait_for("several rounds", || counts()[0] > 100);
            assert_eq!(fleet[1].metric("budget_share", &[]), 3.0);
            fleet[0].process.signal(Signal::KILL);
            fleet[1].wait_for_metric("pool_connections", &["in_use"], 7);
        });
    });
    assert!(peak <= 8, "{peak}");
    assert_eq!(postgres.sql("SELECT count(*) FROM pg_stat_activity WHERE query = 'SELECT pg_sleep(600)'"), "0");
}

#[test]
fn a_member_that_loses_its_control_connection_does_not_grow_and_rejoins() {
    let postgres = Postgres::start();
    postgres.sql("CREATE DATABASE board");
    let pooler = launch(
        &postgres,
        "min_size = 3\nacquire_timeout = '3s'\nbudget = { name = 'shop', connections = 9, database = 'board' }",
    );
    pooler.wait_until_ready();
    let [mut first, mut second] = [(); 2].map(|()| pooler.connect("shop"));
    assert_eq!(postgres.sql(&format!("SELECT datname {CONTROLS}")), "board");
    wait_for("its minimum", || postgres.backends("shop") == 3);
    postgres.sql("ALTER DATABASE board ALLOW_CONNECTIONS false");
    postgres.sql(&format!("SELECT pg_terminate_backend(pid) {CONTROLS}"));
    pooler.wait_for_metric("budget_joined", &[], 0);
    wait_for("all but one to close", || postgres.backends("shop") == 1);
    first.hold_backend();
    second.error("SELECT 1").assert_error("ERROR", "53300", "cannot be consulted");
    assert_eq!(postgres.backends("shop"), 1);
    postgres.sql("ALTER DATABASE board ALLOW_CONNECTIONS true");
    pooler.wait_for_metric("budget_joined", &[], 1);
    assert_eq!(second.value("SELECT 1"), "1");
    first.value("COMMIT");
}

#[test]
fn client_locks_and_resets_do_not_disturb_the_budget_and_a_refusal_names_it() {
    let postgres = Postgres::start();
    let pooler = launch(&postgres, &(keys(3, 10) + "acquire_timeout = '3s'"));
    pooler.wait_until_ready();
    let [mut first, mut second, mut third] = [(); 3].map(|()| pooler.connect("shop"));
    let control = postgres.sql(&format!("SELECT pid {CONTROLS}"));
    first.value("SELECT pg_advisory_unlock_all()");
    first.value("DISCARD ALL");
    first.value("SELECT pg_advisory_lock(n), pg_advisory_lock_shared(n, n), pg_advisory_lock_shared(n::int8 << 32) FROM generate_series(1, 300) n");
    second.hold_backend();
    let words = "budget \"shop\" of 3 connections has 1 members, and leaves this one 2";
    let refusal = third.error("SELECT 1");
    refusal.assert_error("ERROR", "53300", words);
    assert!(refusal.field('M').starts_with("pool exhausted"));
    assert_eq!(postgres.sql(&format!("SELECT pid {CONTROLS}")), control);
    let row = pooler.console().rows("SHOW BUDGETS").remove(0);
    assert_eq!(["state", "members", "share"].map(|column| &row[column]), ["joined", "1", "2"]);
    assert!(["2", "3"].contains(&&*row["demand"]));
    assert_eq!(pooler.status()["pools"][0]["budget"]["share"], 2);
}

#[test]
fn a_pool_that_may_not_read_the_claims_says_so_and_opens_nothing() {
    let postgres = Postgres::start();
    postgres.superuser("shop").value("REVOKE SELECT ON pg_locks FROM public");
    let pooler = launch(&postgres, &keys(5, 10));
    assert!(pooler.wait_for_diagnosis("unreachable").contains("permission denied for view pg_locks"));
    pooler.try_connect("shop", &[]).unwrap_err().assert_error("FATAL", "08006", "cannot publish a claim");
    postgres.superuser("shop").value("GRANT SELECT ON pg_locks TO public");
    pooler.wait_until_ready();
}

#[test]
fn members_that_do_not_fit_stand_back_until_one_leaves() {
    let postgres = Postgres::start();
    let mut fleet = fleet::<2>(&postgres, &keys(5, 10));
    let surplus = launch(&postgres, &(keys(5, 10) + "acquire_timeout = '300ms'"));
    surplus.wait_for_metric("budget_standing_back", &[], 1);
    assert_eq!(surplus.logged("standing back: the budget needs two connections for each member").len(), 1);
    surplus.try_connect("shop", &[]).unwrap_err().assert_error("FATAL", "53300", "stands back");
    assert_eq!(surplus.get("/readyz").0, 503);
    fleet.iter().for_each(|pooler| assert_eq!(pooler.connect("shop").value("SELECT 1"), "1"));
    assert!(fleet[0].stop().success());
    surplus.wait_until_ready();
    assert_eq!(surplus.connect("shop").value("SELECT 1"), "1");
}

#[test]
fn the_smallest_budget_applies_and_a_reload_can_change_or_drop_it() {
    let postgres = Postgres::start();
    let config = |keys: &str| format!("[pools.shop]\n{}\nmin_size = 10\n{keys}", postgres.pool_url());
    let [large, small] = [20, 8].map(|connections| Pooler::start(&config(&keys(connections, 10))));
    large.wait_for_metric("budget_disputed", &[], 1);
    assert_eq!(large.logged("members disagree on the budget, so the smallest number holds")[0]["smallest"], 8);
    wait_for("the smaller budget", || postgres.backends("shop") == 8);
    small.reload(&config(&keys(20, 10)));
    wait_for("the larger budget", || postgres.backends("shop") == 20);
    large.wait_for_metric("budget_disputed", &[], 0);
    small.reload(&config("max_size = 10"));
    wait_for("both to have their full size", || postgres.backends("shop") == 21);
    small.reload(&config(&keys(20, 10)));
    wait_for("the budget to hold again", || {
        postgres.backends("shop") == 20 && large.metric("budget_share", &[]) == 9.0
    });
}

#[test]
fn pause_leaves_the_budget_and_resume_joins_it() {
    let postgres = Postgres::start();
    let [pooler] = fleet(&postgres, &keys(5, 10));
    let mut holder = pooler.connect("shop");
    holder.hold_backend();
    let mut console = pooler.console();
    console.send(&[&query("PAUSE")]);
    pooler.wait_for_metric("pool_paused", &[], 1);
    // A member keeps its claim for as long as it has a backend.
    let lost = postgres.sql(&format!("SELECT pid, pg_terminate_backend(pid) {CONTROLS}"));
    wait_for("another control connection", || {
        !postgres.sql(&format!("SELECT pid {CONTROLS} AND pid <> {lost}")).is_empty()
    });
    holder.value("COMMIT");
    console.until(b'Z');
    assert_eq!(postgres.backends("shop"), 0);
    pooler.console().value("RESUME");
    assert_eq!(pooler.connect("shop").value("SELECT 1"), "1");
}

#[test]
fn pause_waits_for_a_control_connection_that_is_still_opening() {
    let postgres = Postgres::start();
    let proxy = TcpProxy::to(postgres.port);
    proxy.set_stalled(true);
    let url = shop_url(&[proxy.port], "connect_timeout=60");
    let pooler = Pooler::launch(&format!("{}[pools.shop]\n{url}\n{}", users(&["shop"]), keys(5, 10)), |_| {});
    wait_for("the control connection", || proxy.accepted() > 0);
    let mut console = pooler.console();
    console.send(&[&query("PAUSE")]);
    pooler.wait_for_metric("pool_paused", &[], 1);
    pooler.console().value("RESUME");
    console.receive().assert_error("ERROR", "55000", "before the pause was complete");
    console.until(b'Z');

    console.send(&[&query("PAUSE")]);
    pooler.wait_for_metric("pool_paused", &[], 1);
    proxy.set_stalled(false);
    assert_eq!(console.until(b'Z')[0].tag, b'C');
    wait_for("the server to have no connection", || postgres.backends("shop") == 0);
}

#[test]
fn rotation_moves_the_control_connection_too_within_the_budget() {
    for lease in ["shared", "per-connection"] {
        let postgres = Postgres::start();
        let vault = Vault::start(&postgres, 6, 8);
        let pool = dynamic_pool(&postgres, &format!("lease = '{lease}'"), &keys(3, 10));
        let mut pooler = Pooler::start(&(vault.table(json!({})) + &pool));
        let load = Load::light(&postgres, &pooler);
        let mut logins = std::collections::HashSet::new();
        wait_for("three control connections", || {
            logins.extend(postgres.sql(&format!("SELECT usename {CONTROLS}")).lines().map(str::to_owned));
            logins.len() >= 3
        });
        load.finish().assert_no_errors(3);
        assert_eq!(pooler.logged("lost the budget's control connection").len(), 0, "{lease}");
        assert!(pooler.stop().success());
        assert_eq!(postgres.dynamic_users(), [""; 0], "{lease}");
    }
}

#[test]
fn the_budget_follows_a_promotion() {
    let mut primary = Postgres::start();
    let replica = primary.replica();
    let url = shop_url(&[primary.port, replica.port], "target_session_attrs=read-write");
    let fleet = [(); 2].map(|()| Pooler::start(&format!("[pools.shop]\n{url}\nmin_size = 10\n{}", keys(8, 10))));
    wait_for_share(&fleet, 3);
    let peak = peak_backends(&replica, || {
        primary.crash();
        fleet[0].wait_for_diagnosis("unreachable");
        replica.sql("SELECT pg_promote()");
        fleet.iter().for_each(|pooler| pooler.wait_for_metric("pool_connections", &["idle"], 3));
    });
    assert!(peak <= 8, "{peak}");
    assert_eq!(replica.backends("shop"), 8);
}

#[test]
fn check_compares_sizes_and_budgets_with_the_server() {
    let postgres = Postgres::start();
    let peak: usize = postgres.sql("SHOW max_connections").parse().unwrap();
    let _member = fleet::<1>(&postgres, &keys(10, 5));
    for (keys, status, words) in [
        (keys(10, 5), 0, "ok    pool shop: budget: 10 connections, and 1 members now"),
        (keys(12, 5), 0, "warn  pool shop: budget: a member gives 10 connections and this file 12"),
        (
            keys(peak, 5),
            0,
            &*format!("warn  server 127.0.0.1:{}: up to {peak} connections (budget shop", postgres.port),
        ),
        (
            format!("max_size = {peak}"),
            0,
            &format!("of the {} that max_connections = {peak} leaves to ordinary roles\n      fix", peak - 3),
        ),
        ("budget = { name = 'shop', connections = 10, database = 'absent' }".into(), 1, "check `budget.database`"),
    ] {
        let output = check(&format!("[pools.shop]\n{}\n{keys}", postgres.pool_url()), &["--connect"]);
        let report = String::from_utf8(output.stdout).unwrap();
        assert!(output.status.code() == Some(status) && report.contains(words), "{words}\n{report}");
    }
}
