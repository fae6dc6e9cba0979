//! No outage is called healthy, and the advice for it works. Unit tests cover the timing on a virtual clock.

use rustix::process::Signal;
use serde_json::json;

use crate::support::{
    diagnosis::{assert_was_only, findings, states_logged, under_load, under_retries, wait_for_findings},
    folder,
    load::Load,
    pooler::{Pooler, users},
    postgres::{Postgres, shop_url},
    tcp_proxy::TcpProxy,
    vault::{Vault, dynamic_pool},
    wait_for,
};

const QUERY: &str = "SELECT pg_sleep(0.02)";

#[test]
fn unreachable_blames_postgresql_when_that_is_down() {
    let mut postgres = Postgres::start();
    let pooler = Pooler::for_shop(&postgres, "");
    postgres.crash();
    assert!(pooler.wait_for_diagnosis("unreachable").contains("the cause is PostgreSQL"));
    postgres.resume();
    assert_was_only(&pooler, "unreachable");
}

#[test]
fn unreachable_blames_postgresql_when_vault_fails_because_of_it() {
    let mut postgres = Postgres::start();
    let vault = Vault::start(&postgres, 60, 60);
    let config = vault.table(json!({})) + &dynamic_pool(&postgres, "", "");
    postgres.crash();
    assert!(Pooler::launch(&config, |_| {}).wait_for_diagnosis("unreachable").contains("the cause is PostgreSQL"));
}

#[test]
fn unreachable_blames_vault_when_that_is_sealed() {
    let postgres = Postgres::start();
    let vault = Vault::start(&postgres, 60, 60);
    let config = vault.table(json!({})) + &dynamic_pool(&postgres, "", "");
    vault.seal();
    let pooler = Pooler::launch(&config, |_| {});
    assert!(pooler.wait_for_diagnosis("unreachable").contains("the cause is Vault"));
    wait_for_findings(&pooler, ["unreachable", "credentials_failing"]);
    vault.unseal();
    pooler.wait_for_diagnosis("healthy");
}

#[test]
fn a_sealed_or_dead_vault_is_reported_while_clients_are_still_served() {
    let postgres = Postgres::start();
    let vault = Vault::start(&postgres, 40, 600);
    let pooler =
        Pooler::start(&(vault.table(json!({})) + &dynamic_pool(&postgres, "check_interval = '1s'", "max_size = 12")));
    let load = Load::light(&postgres, &pooler);

    vault.seal();
    let [found] = wait_for_findings(&pooler, ["credentials_failing"]);
    assert!(found.evidence.contains("sealed") && found.evidence.contains(" s left"), "{found:?}");
    assert!(found.advice.contains("Do not restart leasepool"), "{found:?}");
    load.wait_for_more_rows();
    vault.unseal();
    wait_for("the finding to clear", || pooler.metric("pool_finding", &["credentials_failing"]) == 0.0);

    vault.process.signal(Signal::KILL);
    let [found] = wait_for_findings(&pooler, ["credentials_failing"]);
    assert!(found.evidence.contains("refused") && found.evidence.contains(" s left"), "{found:?}");
    load.finish().assert_no_errors(12);
}

#[test]
fn failed_renewals_are_reported_before_the_lease_ends_and_until_vault_is_back() {
    let postgres = Postgres::start();
    let vault = Vault::start(&postgres, 12, 600);
    let pooler = Pooler::start(&(vault.table(json!({})) + &dynamic_pool(&postgres, "", "")));
    vault.seal();
    let [_, found] = wait_for_findings(&pooler, ["unreachable", "credentials_failing"]);
    assert!(found.evidence.contains("sealed"), "{found:?}");
    let first = pooler.logged("diagnosis changed").remove(0);
    assert!(first["evidence"].as_str().unwrap().contains(" s left, and then clients will fail"), "{first}");
    assert!(!states_logged(&pooler).contains(&"healthy".to_owned()));
    vault.unseal();
    pooler.wait_for_diagnosis("healthy");
}

#[test]
fn a_lease_that_cannot_be_replaced_but_can_be_renewed_has_until_its_hard_end() {
    let postgres = Postgres::start();
    let vault = Vault::start(&postgres, 60, 3058);
    let pooler = Pooler::start(&(users(&["orders"]) + &vault.table(json!({})) + &dynamic_pool(&postgres, "", "")));
    wait_for("the hard end", || pooler.metric("credential_hard_end_seconds", &[]).is_finite());
    vault.set_role(json!({ "creation_statements": ["SELECT 1 / 0"] }));
    pooler.console().error("ROTATE orders");
    let [found] = wait_for_findings(&pooler, ["credentials_failing"]);
    assert!(found.evidence.contains("division by zero"), "{found:?}");
    assert!(found.evidence.contains(" s left, or 50 min if renewals still work."), "{found:?}");
}

#[test]
fn a_paused_or_disabled_pool_gives_the_command_that_ends_it() {
    let postgres = Postgres::start();
    let pooler = Pooler::with_admin(&postgres, "pause_timeout = '1s'");
    let mut console = pooler.console();
    under_retries(&pooler, 10, QUERY, || {
        console.value("PAUSE shop");
        assert_eq!(console.rows("SHOW DIAGNOSIS")[0]["state"], "paused");
        wait_for("requests to fail", || pooler.metric("acquire_timeouts_total", &[]) >= 10.0);
        console.value("DISABLE shop");
        let [paused, disabled] = wait_for_findings(&pooler, ["paused", "disabled"]);
        let row = console.rows("SHOW DIAGNOSIS").remove(0);
        assert!(row["advice"].ends_with(paused.command()) && row["also"].ends_with(disabled.command()), "{row:?}");
        assert!(row["also"].starts_with(&format!("disabled: {}", disabled.evidence)), "{row:?}");
        paused.run_command();
        wait_for_findings(&pooler, ["disabled"]);
        disabled.run_command();
        pooler.wait_for_diagnosis("healthy");
    });
}

#[test]
fn the_advised_command_works_on_a_socket_whatever_the_pool_is_called() {
    let (postgres, sockets) = (Postgres::start(), folder());
    let (url, directory) = (postgres.pool_url(), sockets.path().to_str().unwrap());
    let pooler = Pooler::launch(&format!("[pools.Shop-2]\n{url}"), |command| {
        command.args(["--listen", directory]);
    });
    pooler.process.signal(Signal::USR1);
    let [found] = wait_for_findings(&pooler, ["paused"]);
    assert!(found.advice.contains("as its system user") && found.command().contains(directory), "{found:?}");
    found.run_command();
    pooler.wait_for_diagnosis("healthy");
}

#[test]
fn a_config_with_no_admin_gets_advice_that_needs_no_console() {
    let postgres = Postgres::start();
    let pooler = Pooler::for_shop(&postgres, "leak_threshold = '200ms'");
    let mut leaker = pooler.connect_with("shop", &[("application_name", "café")]);
    let pid = leaker.value("BEGIN; SELECT pg_backend_pid()");
    let [found] = wait_for_findings(&pooler, ["leak"]);
    assert!(found.evidence.contains("\"café\""), "{found:?}");
    assert!(!found.advice.contains("console") && found.command().contains(&pid), "{found:?}");
    postgres.sql(found.command());
    pooler.wait_for_diagnosis("healthy");

    pooler.process.signal(Signal::USR1);
    let [found] = wait_for_findings(&pooler, ["paused"]);
    found.run_command();
    pooler.wait_for_diagnosis("healthy");
}

#[test]
fn a_frozen_server_is_unreachable_although_the_pool_has_room() {
    let postgres = Postgres::start();
    let pooler = Pooler::for_shop(&postgres, "min_size = 6\nmax_size = 6");
    pooler.wait_for_metric("pool_connections", &["idle"], 6);
    under_retries(&pooler, 4, QUERY, || {
        let [found] = postgres.while_frozen(|| wait_for_findings(&pooler, ["unreachable"]));
        assert!(found.evidence.contains("PostgreSQL"), "{found:?}");
        assert_no_false_all_clear(&pooler);
        pooler.wait_for_diagnosis("healthy");
    });
}

#[test]
fn a_link_that_drops_every_packet_is_unreachable_although_the_pool_is_full() {
    let postgres = Postgres::start();
    let link = TcpProxy::to(postgres.port);
    let pooler = Pooler::start(&format!("[pools.shop]\n{}\nmax_size = 3", shop_url(&[link.port], "")));
    under_retries(&pooler, 6, QUERY, || {
        link.set_stalled(true);
        wait_for("the outage to be reported", || {
            let found = findings(&pooler).remove(0);
            ["unreachable", "slow_backend"].contains(&&*found.state) && !found.advice.contains("Raise")
        });
        assert_no_false_all_clear(&pooler);
        link.set_stalled(false);
    });
    pooler.wait_for_diagnosis("healthy");
}

/// Asserts that the pool has not been called healthy again since its first finding.
#[track_caller]
fn assert_no_false_all_clear(pooler: &Pooler) {
    let states = states_logged(pooler);
    assert!(!states.is_empty() && !states.contains(&"healthy".to_owned()), "{states:?}");
}

#[test]
fn a_leak_does_not_hide_a_database_that_shuts_down() {
    let postgres = Postgres::start();
    let pooler = Pooler::with_admin(&postgres, "leak_threshold = '200ms'");
    let mut leaker = pooler.connect("shop");
    leaker.hold_backend();
    under_load(&pooler, 1, QUERY, || wait_for_findings(&pooler, ["leak"]));
    // A smart shutdown refuses logins, and waits for the sessions that are open.
    let mut admin = postgres.superuser("postgres");
    postgres.signal(Signal::TERM);
    admin.value("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'app' AND state = 'idle'");
    under_retries(&pooler, 2, QUERY, || {
        let [outage, leak] = wait_for_findings(&pooler, ["unreachable", "leak"]);
        assert!(outage.evidence.contains("shutting down"), "{outage:?}");
        assert!(pooler.console().rows("SHOW DIAGNOSIS")[0]["also"].starts_with("leak: "));
        leak.run_command();
        wait_for_findings(&pooler, ["unreachable"]);
    });
}

#[test]
fn logins_that_a_limit_keeps_refusing_are_failing_clients() {
    let postgres = Postgres::start();
    let config = format!("[listen]\nmax_clients = 2\n{}[pools.shop]\n{}", users(&["shop"]), postgres.pool_url());
    let pooler = Pooler::start(&config);
    let [found] = under_retries(&pooler, 3, QUERY, || wait_for_findings(&pooler, ["clients_failing"]));
    assert!(found.evidence.contains("max_clients"), "{found:?}");
    assert_was_only(&pooler, "clients_failing");
}
