//! Dynamic credentials are renewed, replaced and revoked under load, and their end really ends access.

use std::time::Duration;

use serde_json::json;

use crate::support::{
    load::Load,
    pooler::Pooler,
    postgres::{DEFAULT_HBA, Postgres},
    vault::{Vault, dynamic_pool},
    wait_for, wait_within,
    wire::*,
};

const NOTICED_WITHIN: Duration = Duration::from_secs(5);
const USER: &str = "SELECT session_user";

fn start(postgres: &Postgres, vault: &Vault, credentials: &str, keys: &str) -> Pooler {
    Pooler::start(&(vault.table(json!({})) + &dynamic_pool(postgres, credentials, keys)))
}

#[track_caller]
fn assert_stop_leaves_nothing(mut pooler: Pooler, postgres: &Postgres, vault: &Vault) {
    assert!(pooler.stop().success());
    assert_eq!((postgres.dynamic_users(), vault.leases(), vault.token_count()), (vec![], vec![], 0));
}

#[test]
fn thirty_two_clients_write_through_rotations_on_a_pool_of_eight() {
    let postgres = Postgres::start();
    let vault = Vault::start(&postgres, 6, 12);
    let pooler = start(&postgres, &vault, "", "max_size = 8");
    let outcome = Load::start(&postgres, &pooler, &["-c", "32", "-T", "30"]).wait();
    outcome.assert_no_errors(8);
    assert!(outcome.users >= 3 && outcome.peak_backends == 8, "{outcome:?}");
    assert!(pooler.metric("credential_rotations_total", &["orders", "lease"]) >= 2.0);
    assert!(pooler.metric("vault_requests_total", &["renew", "ok"]) >= 3.0);
    assert!((0.1..=6.0).contains(&pooler.metric("credential_ttl_seconds", &["orders"])));
    assert_eq!(pooler.metric("connections_closed_total", &["expired"]), 0.0);
    assert_stop_leaves_nothing(pooler, &postgres, &vault);
}

#[test]
fn each_connection_may_have_a_lease_of_its_own() {
    let postgres = Postgres::start();
    let vault = Vault::start(&postgres, 6, 9);
    let pooler = start(&postgres, &vault, "lease = 'per-connection'", "max_size = 3\nidle_timeout = '1s'");
    let mut clients = [(); 3].map(|()| pooler.connect("orders"));
    let mut users = clients.each_mut().map(|client| client.value(&format!("BEGIN; {USER}"))).to_vec();
    users.sort();
    users.dedup();
    assert_eq!(users.len(), 3);
    drop(clients);
    wait_for("the leases of closed connections to go", || postgres.dynamic_users().len() == 1);

    let load = Load::light(&postgres, &pooler);
    load.wait_for_users(7);
    load.finish().assert_no_errors(3);
    assert_stop_leaves_nothing(pooler, &postgres, &vault);
}

#[test]
fn a_token_that_ends_before_its_lease_causes_no_error() {
    let tokens = [json!({ "token_ttl": 6, "token_max_ttl": 9 }), json!({ "token_ttl": 6, "token_type": "batch" })];
    for options in tokens {
        let postgres = Postgres::start();
        let vault = Vault::start(&postgres, 3600, 3600);
        let pooler = Pooler::start(&(vault.table(options) + &dynamic_pool(&postgres, "", "max_size = 4")));
        let load = Load::light(&postgres, &pooler);
        load.wait_for_users(3);
        load.finish().assert_no_errors(4);
        assert!(
            pooler.metric("credential_ttl_seconds", &[]) <= 6.0 && pooler.metric("vault_token_ttl_seconds", &[]) <= 6.0
        );
        assert_stop_leaves_nothing(pooler, &postgres, &vault);
    }
}

#[test]
fn a_revocation_that_leaves_backends_open_is_noticed_busy_or_idle() {
    let postgres = Postgres::start();
    let vault = Vault::start(&postgres, 3600, 3600);
    vault.revoke_without_ending_backends();
    let pooler = start(&postgres, &vault, "", "max_size = 4");
    let drop_by_hand = || drop(postgres.sql(&format!("DROP ROLE \"{}\"", postgres.dynamic_users().pop().unwrap())));
    let revoke_token = || drop(vault.write("sys/leases/revoke-prefix/auth/approle/login", json!({})));
    let orphans = "SELECT count(*) FROM pg_stat_activity WHERE datname = 'orders' AND backend_type = 'client backend' AND usename IS NULL";
    let revocations: [&dyn Fn(); 3] = [&|| vault.revoke_leases(), &drop_by_hand, &revoke_token];
    for is_busy in [false, true] {
        let load = is_busy.then(|| Load::light(&postgres, &pooler));
        for revoke in revocations {
            let mut leader = pooler.connect("orders");
            let old = leader.value(&format!("{USER} FROM pg_advisory_lock(1)"));
            revoke();
            wait_within(NOTICED_WITHIN, "fresh credentials", || {
                postgres.dynamic_users().iter().any(|user| *user != old)
            });
            leader.receive().assert_error(
                "FATAL",
                "57P01",
                "was revoked, or its role was dropped, and its state (advisory_lock)",
            );
            wait_for("the old backends to close", || postgres.sql(orphans) == "0");
            assert_ne!(pooler.connect("orders").value(USER), old);
        }
        load.into_iter().for_each(|load| load.finish().assert_no_errors(4));
    }
    assert_eq!(
        pooler.metric("credential_rotations_total", &["revoked"])
            + pooler.metric("credential_rotations_total", &["refused"]),
        6.0
    );
    assert_eq!(pooler.metric("clients_ended_total", &["lease_revoked"]), 6.0);
}

#[test]
fn a_dropped_role_is_noticed_while_its_only_backend_is_in_a_transaction() {
    let postgres = Postgres::start();
    let vault = Vault::start(&postgres, 3600, 3600);
    let pooler = start(&postgres, &vault, "", "");
    let mut client = pooler.connect("orders");
    let user = client.value(&format!("BEGIN; {USER}"));
    postgres.sql(&format!("DROP ROLE \"{user}\""));
    wait_within(NOTICED_WITHIN, "the audit", || !pooler.logged("the login role was dropped").is_empty());
    client.receive().assert_error("FATAL", "57P01", "its role was dropped");
}

#[test]
fn a_revocation_that_ends_backends_fails_only_transactions_in_flight() {
    let postgres = Postgres::start();
    let vault = Vault::start(&postgres, 3600, 3600);
    let pooler = start(&postgres, &vault, "", "max_size = 4");
    let (mut idle, mut busy) = (pooler.connect("orders"), pooler.connect("orders"));
    let old = idle.value(USER);
    // Something that the dynamic user owns would block a plain DROP ROLE.
    idle.value("BEGIN; GRANT CREATE ON SCHEMA public TO public; SET LOCAL ROLE NONE; CREATE TABLE stray (); COMMIT");
    busy.hold_backend();
    vault.revoke_leases();
    busy.receive().assert_error("FATAL", "57P01", "");
    assert_ne!(idle.value(USER), old);
    assert_eq!(idle.value("SELECT relowner::regrole FROM pg_class WHERE relname = 'stray'"), "orders_owner");
}

#[test]
fn a_transaction_of_a_fifth_of_the_ttl_finishes_and_an_endless_one_is_told_why_not() {
    let postgres = Postgres::start();
    let vault = Vault::start(&postgres, 10, 12);
    vault.revoke_without_ending_backends();
    let pooler = start(&postgres, &vault, "", "max_size = 3");
    let (mut steady, mut endless) = (pooler.connect("orders"), pooler.connect("orders"));
    let first = endless.value(&format!("BEGIN; {USER}"));
    endless.send(&[&query("SELECT pg_sleep(600)")]);
    while postgres.dynamic_users().contains(&first) {
        steady.value("SELECT pg_sleep(2)");
    }
    endless.until(b'E').pop().unwrap().assert_error(
        "FATAL",
        "57P01",
        "the Vault lease of its backend has reached its end",
    );
    wait_for("its query to stop", || {
        postgres.sql("SELECT count(*) FROM pg_stat_activity WHERE query = 'SELECT pg_sleep(600)'") == "0"
    });
}

#[test]
fn backends_act_as_the_role_and_start_with_the_settings() {
    let postgres = Postgres::start();
    let vault = Vault::start(&postgres, 3600, 3600);
    let pooler =
        start(&postgres, &vault, "", "settings = { search_path = 'a, public', app.region = 'eu', lock_timeout = 500 }");
    let mut client = pooler.connect("orders");
    for reset in ["SELECT 1", "SET ROLE NONE; RESET ROLE", "RESET ALL", "DISCARD ALL"] {
        client.value(reset);
        let seen = "SELECT concat_ws('|', current_user, current_setting('search_path'), current_setting('app.region'), current_setting('lock_timeout'))";
        assert_eq!(client.value(seen), "orders_owner|a, public|eu|500ms");
    }
}

#[test]
fn refused_logins_do_not_mint_leases_without_end() {
    let postgres = Postgres::start();
    let vault = Vault::start(&postgres, 3600, 3600);
    postgres.set_hba("host all all 127.0.0.1/32 reject");
    let pooler =
        Pooler::launch(&(vault.table(json!({})) + &dynamic_pool(&postgres, "", "acquire_timeout = '500ms'")), |_| {});
    wait_for("many refusals", || {
        pooler.try_connect("orders", &[]).unwrap_err().assert_error("FATAL", "08006", "");
        pooler.metric("connect_failures_total", &[]) >= 14.0
    });
    pooler.try_connect("orders", &[]).unwrap_err().assert_error("FATAL", "08006", "pg_hba.conf rejects");
    assert!(pooler.metric("vault_requests_total", &["read", "ok"]) <= 3.0 && postgres.dynamic_users().len() <= 2);
    postgres.set_hba(DEFAULT_HBA);
    pooler.wait_until_ready();
}

#[test]
fn a_user_that_cannot_log_in_yet_is_retried_and_not_replaced() {
    let postgres = Postgres::start();
    let vault = Vault::start(&postgres, 3600, 3600);
    // This imitates a replica that has not seen the role yet.
    vault.set_role(
        json!({ "creation_statements": [r#"CREATE ROLE "{{name}}" PASSWORD '{{password}}' IN ROLE orders_owner"#] }),
    );
    let pooler = Pooler::launch(&(vault.table(json!({})) + &dynamic_pool(&postgres, "", "")), |_| {});
    wait_for("a refusal", || pooler.metric("connect_failures_total", &[]) >= 1.0);
    let user = postgres.dynamic_users().remove(0);
    postgres.sql(&format!("ALTER ROLE \"{user}\" LOGIN"));
    assert_eq!(pooler.connect("orders").value(USER), user);
}

#[test]
fn an_expired_lease_whose_role_cannot_be_dropped_still_ends() {
    let postgres = Postgres::start();
    let vault = Vault::start(&postgres, 3600, 3600);
    vault.revoke_without_ending_backends();
    let pooler = start(&postgres, &vault, "check_interval = '2s'", "");
    let mut client = pooler.connect("orders");
    let old = client.value(&format!("SET ROLE NONE; CREATE TEMP TABLE blocker (); {USER}"));
    vault.write(
        "sys/leases/revoke",
        json!({ "lease_id": format!("database/creds/orders/{}", vault.leases()[0]), "sync": false }),
    );
    client.receive().assert_error("FATAL", "57P01", "revoked");
    assert_ne!(pooler.connect("orders").value(USER), old);
}

#[test]
fn pools_on_different_roles_are_independent() {
    let postgres = Postgres::start();
    let vault = Vault::start(&postgres, 3600, 3600);
    let creation = r#"CREATE ROLE "{{name}}" LOGIN PASSWORD '{{password}}'"#;
    vault.write("database/roles/reports", json!({ "db_name": "orders", "creation_statements": [creation] }));
    vault.allow(&["database/creds/reports"]);
    let reports = format!(
        "[pools.reports]\nurl = 'postgres://127.0.0.1:{}/orders'\ncredentials = {{ source = 'vault', path = 'database/creds/reports' }}",
        postgres.port
    );
    let pooler = Pooler::start(&(vault.table(json!({})) + &dynamic_pool(&postgres, "", "") + &reports));
    let mut reader = pooler.connect("reports");
    let user = reader.value(&format!("BEGIN; {USER}"));
    assert!(user.contains("reports"));
    pooler.connect("orders").value("CREATE TABLE items ()");
    vault.revoke_leases();
    pooler.connect("orders").value("TABLE items");
    assert_eq!(reader.value(USER), user);
    reader.error("TABLE items").assert_error("ERROR", "42501", "");
}

#[test]
fn a_lease_is_renewed_by_half_way_for_the_ttl_first_granted_whatever_its_users_name() {
    let postgres = Postgres::start();
    let vault = Vault::start(&postgres, 12, 3600);
    // PostgreSQL cuts this name to 63 bytes, and the role check must not mistake that for a dropped role.
    vault.write("database/config/orders", json!({ "username_template": "v-{{random 80}}" }));
    let pooler = start(&postgres, &vault, "", "");
    vault.set_role(json!({ "default_ttl": 600 }));
    let lease = json!({ "lease_id": format!("database/creds/orders/{}", vault.leases()[0]) });
    wait_for("four renewals", || {
        let metrics = pooler.get("/metrics").1;
        let renewals = metrics.lines().find_map(|line| line.split_once("\"renew\",outcome=\"ok\"} ")?.1.parse().ok());
        let left = vault.write("sys/leases/lookup", lease.clone())["data"]["ttl"].as_u64().unwrap();
        // The first renewal asks for the maximum, and the second takes that back.
        let is_asking = renewals < Some(2) && left > 3500;
        assert!(is_asking || (5..=12).contains(&left), "{left} s are left after {renewals:?} renewals");
        renewals >= Some(4)
    });
    assert_eq!(pooler.connect("orders").value(USER).len(), 63);
    assert_eq!(pooler.metric("credential_rotations_total", &[]), 0.0);
}

#[test]
fn without_a_role_only_the_connection_whose_lease_is_revoked_ends() {
    let postgres = Postgres::start();
    let vault = Vault::start(&postgres, 3600, 3600);
    vault.revoke_without_ending_backends();
    let pool = dynamic_pool(&postgres, "lease = 'per-connection'", "min_size = 0").replace("role = 'orders_owner'", "");
    let pooler = Pooler::start(&(vault.table(json!({})) + &pool));
    let (mut first, mut second) = (pooler.connect("orders"), pooler.connect("orders"));
    first.hold_backend();
    let [lease] = &vault.leases()[..] else { panic!("not one lease") };
    second.hold_backend();
    vault.write(&format!("sys/leases/revoke/database/creds/orders/{lease}"), json!({}));
    wait_within(NOTICED_WITHIN, "its backend to close", || {
        pooler.metric("connections_closed_total", &["revoked"]) > 0.0
    });
    first.receive().assert_error("FATAL", "57P01", "revoked");
    second.value("COMMIT");
}

#[test]
fn a_dropped_role_is_noticed_while_a_full_pool_stays_in_transactions() {
    let postgres = Postgres::start();
    let vault = Vault::start(&postgres, 3600, 3600);
    let budget = "budget = { name = 'all', connections = 9 }";
    for (credentials, keys) in [("", ""), ("lease = 'per-connection'", ""), ("", budget)] {
        let pooler = start(&postgres, &vault, credentials, &format!("max_size = 2\n{keys}"));
        let mut clients = [(); 2].map(|()| pooler.connect("orders"));
        let [user, _] = clients.each_mut().map(|client| client.value(&format!("BEGIN; {USER}")));
        postgres.sql(&format!("DROP ROLE \"{user}\""));
        wait_within(NOTICED_WITHIN, "the audit", || !pooler.logged("the login role was dropped").is_empty());
        clients[0].receive().assert_error("FATAL", "57P01", "its role was dropped");
    }
}
