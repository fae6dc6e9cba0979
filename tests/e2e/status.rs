//! What `/status` says of credentials and of many pools.

use serde_json::{Value, json};

use crate::support::{
    pooler::{Pooler, users},
    postgres::Postgres,
    vault::{Vault, dynamic_pool},
    wait_for,
};

fn names(reply: &Value) -> Vec<&str> {
    reply["pools"].as_array().unwrap().iter().map(|pool| pool["name"].as_str().unwrap()).collect()
}

#[test]
fn the_next_rotation_and_the_hard_end_hold_still_across_renewals_and_come_true() {
    let postgres = Postgres::start();
    let vault = Vault::start(&postgres, 6, 24);
    let pooler = Pooler::start(&(users(&["orders"]) + &vault.table(json!({})) + &dynamic_pool(&postgres, "", "")));
    let times = || {
        let pool = pooler.status()["pools"][0].take();
        ["next_rotation_at", "hard_end_at"].map(|key| pool[key].as_f64().unwrap_or(f64::NAN))
    };
    let first = || pooler.status()["pools"][0]["credentials"][0].take();
    wait_for("the hard end to be known", || !times()[1].is_nan());
    let [rotation, end] = times();
    // Vault gives times in whole seconds.
    let assert_near = |found: f64, wanted: f64| assert!((found - wanted).abs() < 2.5, "{found} is not near {wanted}");
    assert_near(end, first()["fetched_at"].as_f64().unwrap() + 24.0);

    let expiry = first()["expires_at"].as_f64().unwrap();
    wait_for("a renewal", || first()["expires_at"].as_f64().unwrap() > expiry + 1.0);
    let now = pooler.status()["now"].as_f64().unwrap();
    assert_near(now + pooler.metric("credential_next_rotation_seconds", &[]), rotation);
    assert_near(now + pooler.metric("credential_hard_end_seconds", &[]), end);
    times().into_iter().zip([rotation, end]).for_each(|(found, wanted)| assert_near(found, wanted));
    let row = pooler.console().rows("SHOW CREDENTIALS").remove(0);
    for (column, wanted) in [("next_rotation_at", rotation), ("hard_end_at", end)] {
        let shown = postgres.sql(&format!("SELECT extract(epoch FROM timestamptz '{}')", row[column]));
        assert_near(shown.parse().unwrap(), wanted);
    }

    wait_for("the rotation", || pooler.metric("credential_rotations_total", &[]) == 1.0);
    assert_near(pooler.status()["pools"][0]["credentials"][1]["fetched_at"].as_f64().unwrap(), rotation);
}

#[test]
fn a_pool_with_a_fixed_password_has_no_rotation_and_an_unused_one_is_not_checked() {
    let postgres = Postgres::start();
    let pooler = Pooler::for_shop(&postgres, "min_size = 0");
    let pool = pooler.status()["pools"][0].take();
    assert_eq!(
        [&pool["has_lease"], &pool["next_rotation_at"], &pool["hard_end_at"]],
        [&json!(false), &json!(null), &json!(null)]
    );
    assert_eq!(pooler.metric("credential_next_rotation_seconds", &[]), f64::INFINITY);
    let counts = || pooler.get_json("/status?view=summary")["counts"].take();
    wait_for("the pool to be unused", || counts() == json!({ "unchecked": 1 }));
    assert!(pooler.wait_for_diagnosis("healthy").contains("not checked"));
    pooler.connect("shop").value("SELECT 1");
    wait_for("the pool to be checked", || counts() == json!({ "healthy": 1 }));
}

#[test]
fn a_poll_of_a_thousand_pools_is_small_and_leads_with_the_troubled_ones() {
    let postgres = Postgres::start();
    let url = postgres.pool_url();
    let pools: String = (0..1000).map(|number| format!("[pools.tenant_{number:03}]\n{url}\nmin_size = 0\n")).collect();
    let pooler = Pooler::start(&(users(&["tenant_500"]) + &pools));
    let mut console = pooler.console();
    console.value("DISABLE tenant_123");
    console.value("PAUSE tenant_987");
    pooler.connect("tenant_500").value("SELECT 1");
    let summary = |query: &str| pooler.get_json(&format!("/status?view=summary{query}"));
    wait_for("the counts", || {
        summary("")["counts"] == json!({ "paused": 1, "disabled": 1, "healthy": 1, "unchecked": 997 })
    });
    assert_eq!(names(&summary(""))[..4], ["tenant_987", "tenant_123", "tenant_500", "tenant_000"]);
    assert_eq!((names(&summary("")).len(), &summary("")["matches"]), (50, &json!(1000)));
    assert_eq!(names(&summary("&filter=TENANT_12+disabled")), ["tenant_123"]);
    assert_eq!(summary("&filter=Not+checked")["matches"], 997);
    assert_eq!(names(&summary("&filter=_99&limit=2")), ["tenant_990", "tenant_991"]);
    assert_eq!(names(&pooler.get_json("/status?pool=tenant_500")), ["tenant_500"]);
    assert_eq!(names(&pooler.status()).len(), 1000);

    // Findings make the longest rows. The rest of the 200 KB is for the three pools that the page may have open.
    console.value("PAUSE");
    assert_eq!(summary("")["counts"], json!({ "paused": 1000 }));
    let size = pooler.get("/status?view=summary").1.len();
    assert!(size < 60_000, "{size}");
}

#[test]
fn a_limit_keeps_the_leaks_and_a_bad_parameter_is_named() {
    let postgres = Postgres::start();
    let pooler = Pooler::for_shop(&postgres, "min_size = 5\nleak_threshold = '200ms'");
    pooler.wait_for_metric("pool_connections", &["idle"], 5);
    let mut leaker = pooler.connect("shop");
    let pid = leaker.value("BEGIN; SELECT pg_backend_pid()");
    pooler.wait_for_diagnosis("leak");
    let pool = pooler.get_json("/status?pool=shop&limit=1&nonce=7")["pools"][0].take();
    let listed: Vec<_> = pool["connections"].as_array().unwrap().iter().map(|open| open["pid"].to_string()).collect();
    assert_eq!(listed, [pid]);
    assert_eq!(pool["connections_by_age"].as_array().unwrap().iter().filter_map(Value::as_u64).sum::<u64>(), 5);

    let long_filter = format!("view=summary&filter={}", "x".repeat(257));
    for (query, code, words) in [
        ("pool=shops", 404, "no pool is named \"shops\""),
        ("view=summary&limit=-1", 400, "limit must be a whole number"),
        ("view=all", 400, "view=summary"),
        ("filter=shop", 400, "view=summary"),
        (&long_filter, 400, "at most 256 bytes"),
    ] {
        let reply = pooler.get(&format!("/status?{query}"));
        assert!(reply.0 == code && reply.1.contains(words), "{query}: {reply:?}");
    }
}
