//! `leasepool check --connect`.

use serde_json::json;

use crate::support::{
    pooler::check,
    postgres::Postgres,
    vault::{CREDS, Vault, dynamic_pool},
};

#[track_caller]
fn assert_report(config: &str, status: i32, expected: &[&str]) -> String {
    let output = check(config, &["--connect"]);
    let report = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.code() == Some(status) && expected.iter().all(|words| report.contains(words)), "{report}");
    report
}

#[test]
fn each_step_gets_a_line_and_each_failure_a_fix() {
    let postgres = Postgres::start();
    let vault = Vault::start(&postgres, 600, 3600);
    let (table, pool) = (vault.table(json!({ "token_ttl": 900 })), dynamic_pool(&postgres, "", ""));
    let good = format!("{table}{pool}");
    let steps = [
        "Vault login",
        "may read",
        "may update sys/leases/revoke/",
        "credential",
        "backend login",
        "act as orders_owner",
        "revoked",
    ];
    assert!(assert_report(&good, 0, &steps).lines().all(|line| line.starts_with("ok")));
    assert_eq!((postgres.dynamic_users().len(), vault.token_count()), (0, 0));

    postgres.sql("ALTER ROLE orders_owner SET work_mem = '8MB'; ALTER ROLE orders_owner IN DATABASE orders SET \"TimeZone\" = 'UTC'");
    assert_report(
        &(table.clone() + &dynamic_pool(&postgres, "", "settings.work_mem = '8MB'")),
        0,
        &["logins get: TimeZone\n"],
    );
    assert_report(
        &good.replace("role = 'orders_owner'", ""),
        0,
        &["warn  pool orders: role: a dynamic user would own"],
    );
    assert_report(&good.replace("'orders_owner'", "'visitor'"), 1, &["FAIL  pool orders: role", "IN ROLE \"visitor\""]);
    assert_report(&good.replace("/orders'\nrole", "/absent'\nrole"), 1, &["FAIL  pool orders: backend login", "3D000"]);
    assert_report(&good.replace("secret_id = '", "secret_id = 'x"), 1, &["FAIL  Vault login", "fix: check"]);
    let limited = vault.table_with(&format!("token = '{}'", vault.token(json!({ "num_uses": 50 }))));
    assert_report(&(limited + &pool), 1, &["FAIL  Vault login", "num_uses"]);
    assert_report(
        &(vault.table(json!({ "token_ttl": 60 })) + &pool),
        0,
        &["warn  pool orders: lease", "token_max_ttl"],
    );

    vault.write(
        "sys/policies/acl/orders",
        json!({ "policy": format!("path \"{CREDS}\" {{ capabilities = [\"read\"] }}") }),
    );
    assert_report(&good, 1, &["add to the policy: path \"sys/leases/revoke/database/creds/orders/*\""]);
    assert_report(
        &good.replace(CREDS, "database/creds/other"),
        1,
        &["may not read database/creds/other", "FAIL  pool orders: credential"],
    );
}

#[test]
fn a_failed_revocation_comes_with_its_cause() {
    let postgres = Postgres::start();
    let vault = Vault::start(&postgres, 600, 3600);
    vault.set_role(json!({ "revocation_statements": ["SELECT no_such_function()"] }));
    let report = assert_report(&(vault.table(json!({})) + &dynamic_pool(&postgres, "", "")), 1, &[]);
    let line = report.lines().find(|line| line.starts_with("FAIL  pool orders: revocation"));
    assert!(line.is_some_and(|line| line.contains("no_such_function")), "{report}");
}

#[test]
fn a_kv_2_path_without_data_gets_a_hint() {
    let postgres = Postgres::start();
    let vault = Vault::start(&postgres, 600, 3600);
    let config = vault.table(json!({})) + &dynamic_pool(&postgres, "", "");
    for (allowed, cause) in [("secret/*", "no secret at"), ("secret/data/*", "403")] {
        vault.allow(&[allowed]);
        assert_report(&config.replace(CREDS, "secret/team/orders"), 1, &[cause, "as in secret/data/team/orders"]);
    }
    for path in ["secret/data/absent", "database/creds/other"] {
        assert!(!assert_report(&config.replace(CREDS, path), 1, &[]).contains("KV version 2"));
    }
}

#[test]
fn the_deployed_policy_and_statements_allow_just_enough() {
    let postgres = Postgres::start();
    let vault = Vault::start(&postgres, 600, 3600);
    let token = vault.token(json!({}));
    let call = |method, path: &str, body| vault.call(method, path, &token, &[], body);
    let leases: Vec<_> = std::thread::scope(|scope| {
        let readers: Vec<_> = (0..20).map(|_| scope.spawn(|| call("GET", CREDS, json!({})))).collect();
        readers.into_iter().map(|reader| reader.join().unwrap().1["lease_id"].as_str().unwrap().to_owned()).collect()
    });
    let by_body = json!({ "lease_id": leases[0] });
    assert_eq!(call("POST", "sys/leases/renew", by_body.clone()).0, 200);
    assert_eq!(call("POST", "sys/leases/revoke", by_body.clone()).0, 403);
    assert_eq!(call("POST", &format!("sys/leases/revoke/{CREDS}/any"), by_body.clone()).0, 403);
    for _ in 0..2 {
        assert_eq!(call("POST", &format!("sys/leases/revoke/{}", leases[0]), json!({})).0, 204);
    }
    // leasepool tells a lease that is gone from other failures by these words.
    for (path, words) in [("sys/leases/renew", "lease not found"), ("sys/leases/lookup", "invalid lease")] {
        let (status, reply) = call("POST", path, by_body.clone());
        assert!(status == 400 && reply.to_string().contains(words), "{status} {reply}");
    }
    call("POST", "auth/token/revoke-self", json!({}));
    assert_eq!(call("GET", "auth/token/lookup-self", json!({})).0, 403);
    crate::support::wait_for("the token's leases to die with it", || postgres.dynamic_users().is_empty());
}
