//! What a pool costs Vault and the server while nobody uses it.

use std::time::Duration;

use serde_json::json;

use crate::support::{
    pooler::Pooler,
    postgres::Postgres,
    run, tool,
    vault::{Vault, dynamic_pool},
    wait_for, wait_within,
};

fn requests(pooler: &Pooler) -> f64 {
    pooler.metric("vault_requests_total", &[])
}

#[test]
fn idle_pools_do_not_poll_vault_and_still_notice_a_revocation_through_the_database() {
    let postgres = Postgres::start();
    let vault = Vault::start(&postgres, 3600, 3600);
    vault.set_role(json!({ "revocation_statements": [r#"ALTER ROLE "{{name}}" NOLOGIN"#] }));
    let table = vault.table(json!({}));
    let poolers = ["shared", "per-connection"].map(|lease| {
        let pooler =
            Pooler::start(&(table.clone() + &dynamic_pool(&postgres, &format!("lease = '{lease}'"), "min_size = 3")));
        pooler.wait_for_metric("pool_connections", &["idle"], 3);
        pooler
    });
    let before = poolers.each_ref().map(requests);
    std::thread::sleep(Duration::from_secs(7));
    for (pooler, before) in poolers.iter().zip(before) {
        assert!(requests(pooler) <= before + 1.0, "{before} became {}", requests(pooler));
    }
    vault.revoke_leases();
    for pooler in &poolers {
        wait_within(Duration::from_secs(5), "the audit", || {
            pooler.metric("connections_closed_total", &["revoked"]) >= 3.0
        });
    }
}

#[test]
fn unused_pools_take_no_lease_and_no_connection_and_give_both_back() {
    let postgres = Postgres::start();
    // Leases are replaced more often than backends idle out.
    let vault = Vault::start(&postgres, 3, 3);
    let pool = |number| {
        let budget = if number == 1 { "budget = { name = 'all', connections = 9 }" } else { "" };
        let keys = format!("min_size = 0\nidle_timeout = '4s'\n{budget}");
        dynamic_pool(&postgres, "", &keys).replace("pools.orders", &format!("pools.p{number}"))
    };
    let pooler = Pooler::start(&(vault.table(json!({})) + &(0..200).map(pool).collect::<String>()));
    let is_idle = || postgres.dynamic_users().is_empty() && postgres.backends("orders") == 0;
    wait_for("the login to Vault", || !pooler.logged("logged in to Vault").is_empty());
    run(tool("pg_isready").args(["-d", &pooler.url("p0")]));
    // After the login, one renewal of the token shows its hard end.
    wait_for("the renewal", || requests(&pooler) >= 2.0);
    assert!(is_idle() && requests(&pooler) == 2.0);

    let mut clients = ["p0", "p1"].map(|name| pooler.connect(name));
    clients.iter_mut().for_each(|client| assert_eq!(client.value("SELECT current_user"), "orders_owner"));
    wait_for("the pools to empty", || is_idle() && pooler.metric("vault_leases", &[]) == 0.0);
    assert_eq!(pooler.get("/readyz").0, 200);
    assert_eq!(pooler.metric("credential_ttl_seconds", &["p0"]), f64::INFINITY);
    assert_eq!(pooler.metric("pool_diagnosis", &["p1", "healthy"]), 1.0);
    clients.iter_mut().for_each(|client| assert_eq!(client.value("SELECT 1"), "1"));
}
