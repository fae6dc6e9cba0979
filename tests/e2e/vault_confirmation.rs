//! Credentials are given up only when Vault itself says that they are gone, and only once that is confirmed.

use serde_json::json;

use crate::support::{
    gateway::{Gateway, Response},
    pooler::{PASSWORD, Pooler},
    postgres::{APP_PASSWORD, Postgres},
    vault::{Vault, dynamic_pool},
    wait_for,
};

const LOOKUP: &str = "sys/leases/lookup";
const RENEW: &str = "sys/leases/renew";
const OFTEN: &str = "check_interval = '200ms'";

fn servers(ttl: u32) -> (Postgres, Vault, Gateway) {
    let postgres = Postgres::start();
    let vault = Vault::start(&postgres, ttl, 3600);
    let gateway = Gateway::to(&vault);
    (postgres, vault, gateway)
}

/// Starts a pooler with a pool and a user whose secrets are in KV.
fn on_kv(postgres: &Postgres, vault: &Vault, gateway: &Gateway) -> Pooler {
    vault.allow(&["secret/data/*"]);
    vault.write("secret/data/pool", json!({ "data": { "username": "app", "password": APP_PASSWORD } }));
    vault.write("secret/data/user", json!({ "data": { "password": PASSWORD } }));
    Pooler::start(&format!(
        "{}[pools.shop]\nurl = 'postgres://127.0.0.1:{}/shop'\n\
         credentials = {{ source = 'vault', path = 'secret/data/pool', {OFTEN} }}\n\
         [users.app]\npassword_vault = {{ path = 'secret/data/user', refresh = '200ms' }}\npools = ['shop']\n",
        gateway.route(&vault.table(json!({}))),
        postgres.port
    ))
}

#[test]
fn a_gateways_answers_withdraw_no_secret() {
    let (postgres, vault, gateway) = servers(3600);
    let pooler = on_kv(&postgres, &vault, &gateway);
    let backend = pooler.connect("shop").value("SELECT pg_backend_pid()");
    for (status, body) in [(404, "404 page not found"), (403, r#"{"message":"Forbidden"}"#), (200, ""), (200, "{}")] {
        gateway.set_rule(move |_, _| Response::new(status, body));
        gateway.wait_for_more(3, "secret/data/user");
        gateway.wait_for_more(1, "secret/data/pool");
        assert_eq!(pooler.connect("shop").value("SELECT pg_backend_pid()"), backend, "{status} {body}");
    }
    assert!(pooler.log().contains("answered 404, but not with Vault's JSON"));
    assert_eq!(["denied", "rejected"].map(|outcome| pooler.metric("vault_requests_total", &[outcome])), [0.0; 2]);
}

#[test]
fn a_gateways_answers_do_not_pause_logins_end_renewals_or_count_as_a_revocation() {
    let (postgres, vault, gateway) = servers(3600);
    let [missing, forbidden] = [404, 403].map(|status| Response::new(status, "<html>No</html>"));
    let login = "auth/approle/login";
    gateway.answer_once(&[(login, missing.clone()), (login, forbidden.clone()), (login, missing.clone())]);
    let pool = dynamic_pool(&postgres, "", "");
    Pooler::start(&(gateway.route(&vault.table(json!({}))) + &pool)).stop();

    vault.set_role(json!({ "default_ttl": 15 }));
    let (revoke, renew_self) = ("sys/leases/revoke", "auth/token/renew-self");
    let empty = Response::new(200, "");
    gateway.answer_once(&[(RENEW, missing.clone()), (renew_self, empty.clone()), (revoke, missing), (revoke, empty)]);
    let table = vault.table_with(&format!("token = '{}'", vault.token(json!({ "period": 15 }))));
    let mut pooler = Pooler::start(&(gateway.route(&table) + &pool));
    let mut client = pooler.connect("orders");
    client.hold_backend();
    wait_for("both renewals to be tried again", || gateway.count(RENEW) >= 2 && gateway.count(renew_self) >= 2);
    client.value("COMMIT");
    assert_eq!(pooler.logged("lease obtained").len(), 1);
    assert!(pooler.stop().success() && postgres.dynamic_users().is_empty());
}

#[test]
fn a_standby_that_is_behind_ends_no_transaction() {
    let (postgres, vault, gateway) = servers(3600);
    let pooler = Pooler::start(&(gateway.route(&vault.table(json!({}))) + &dynamic_pool(&postgres, OFTEN, "")));
    let mut client = pooler.connect("orders");
    client.hold_backend();
    let unknown = Response::as_vault(400, &["invalid lease"]);
    let with_ttl = |ttl: i32| {
        let envelope = json!({ "lease_id": "", "lease_duration": 0, "renewable": false, "data": { "ttl": ttl } });
        Response::new(200, &envelope.to_string())
    };
    let no_token = Response::as_vault(403, &["permission denied", "invalid token"]);
    for answers in [
        &[(LOOKUP, unknown.clone()), (LOOKUP, unknown.clone())][..],
        &[(LOOKUP, with_ttl(0)), (LOOKUP, with_ttl(-5))],
        &[(LOOKUP, unknown), (RENEW, Response::as_vault(400, &["lease is not renewable"]))],
        &[(LOOKUP, no_token.clone()), ("auth/token/lookup-self", no_token)],
    ] {
        gateway.answer_once(answers);
        gateway.wait_for_more(5, LOOKUP);
        client.value("SELECT 1");
    }
    wait_for("the token to be verified twice", || gateway.count("auth/token/lookup-self") == 2);
    assert_eq!([pooler.logged("lease obtained").len(), pooler.logged("logged in to Vault").len()], [1, 1]);
}

#[test]
fn a_secret_in_use_must_be_missing_twice() {
    let (postgres, vault, gateway) = servers(3600);
    let pooler = on_kv(&postgres, &vault, &gateway);
    let paths = ["secret/data/pool", "secret/data/user"];
    gateway.answer_once(&paths.map(|path| (path, Response::as_vault(404, &[]))));
    paths.iter().for_each(|path| gateway.wait_for_more(3, path));
    assert!(!pooler.log().contains("no secret"));
}

/// The role is not dropped in any of these cases, so only Vault can report the revocation.
#[test]
fn a_revocation_is_detected_without_the_words_invalid_token_and_without_a_renewal() {
    let (postgres, vault, gateway) = servers(3600);
    vault.set_role(json!({ "revocation_statements": ["SELECT 1"] }));
    gateway.set_rule(|request, forward| match forward() {
        Response { status: 403, .. } => Response::as_vault(403, &["permission denied"]),
        _ if request.path == RENEW => Response::as_vault(403, &["permission denied"]),
        response => response,
    });
    let pooler = Pooler::start(&(gateway.route(&vault.table(json!({}))) + &dynamic_pool(&postgres, OFTEN, "")));
    let revoke_token = || drop(vault.write("sys/leases/revoke-prefix/auth/approle/login", json!({})));
    let revocations: [&dyn Fn(); 2] = [&|| vault.revoke_leases(), &revoke_token];
    for revoke in revocations {
        let mut client = pooler.connect("orders");
        let old = client.value("BEGIN; SELECT session_user");
        revoke();
        client.receive().assert_error("FATAL", "57P01", "revoked");
        assert_ne!(pooler.connect("orders").value("SELECT session_user"), old);
    }
}

#[test]
fn a_token_without_the_default_policy_is_not_treated_as_revoked() {
    let (postgres, vault, gateway) = servers(3600);
    let table = gateway.route(&vault.table(json!({ "token_no_default_policy": true })));
    let pooler = Pooler::start(&(table + &dynamic_pool(&postgres, OFTEN, "")));
    // The token may neither renew itself nor look itself up, so each is tried once.
    wait_for("both refusals", || gateway.count("auth/token/") >= 2);
    gateway.wait_for_more(5, LOOKUP);
    let counts = [pooler.logged("lease obtained").len(), gateway.count("auth/approle/"), gateway.count("auth/token/")];
    assert_eq!(counts, [1, 1, 2]);
}
