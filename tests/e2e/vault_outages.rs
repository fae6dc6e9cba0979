//! In each kind of Vault outage, valid credentials keep serving, expired ones stop, and service returns afterwards.

use std::time::Duration;

use rustix::process::Signal;
use serde_json::json;

use crate::support::{
    http,
    load::Load,
    pooler::Pooler,
    postgres::Postgres,
    vault::{CREDS, Vault, dynamic_pool},
    wait_for, wait_within,
};

const BACK_WITHIN: Duration = Duration::from_secs(5);

#[derive(Debug, Clone, Copy)]
enum Outage {
    Hung,
    Sealed,
    RateLimited,
}

impl Outage {
    fn begin(self, vault: &Vault) {
        match self {
            Self::Hung => vault.process.signal(Signal::STOP),
            Self::Sealed => vault.seal(),
            Self::RateLimited => {
                vault.write("sys/quotas/config", json!({ "rate_limit_exempt_paths": ["sys/quotas/rate-limit/all"] }));
                vault.write("sys/quotas/rate-limit/all", json!({ "rate": 1, "interval": "1h" }));
                wait_for("a 429", || vault.call("GET", CREDS, "none", &[], json!({})).0 == 429);
            }
        }
    }

    fn end(self, vault: &Vault) {
        match self {
            Self::Hung => vault.process.signal(Signal::CONT),
            Self::Sealed => vault.unseal(),
            Self::RateLimited => drop(vault.as_root("DELETE", "sys/quotas/rate-limit/all", json!({}))),
        }
    }

    fn label(self) -> &'static str {
        match self {
            Self::Hung => "unreachable",
            Self::Sealed => "unavailable",
            Self::RateLimited => "rate_limited",
        }
    }
}

#[test]
fn valid_credentials_keep_serving_and_opening_connections() {
    let postgres = Postgres::start();
    let vault = Vault::start(&postgres, 3600, 3600);
    let pool = dynamic_pool(&postgres, "check_interval = '2s'", "max_size = 4\nmax_lifetime = '500ms'");
    let pooler = Pooler::start(&(vault.table(json!({})) + &pool));
    let load = Load::light(&postgres, &pooler);
    for outage in [Outage::Hung, Outage::Sealed, Outage::RateLimited] {
        outage.begin(&vault);
        wait_for("a failed request", || pooler.metric("vault_requests_total", &[outage.label()]) > 0.0);
        let replaced = pooler.metric("connections_closed_total", &["lifetime"]);
        wait_for("new connections", || pooler.metric("connections_closed_total", &["lifetime"]) > replaced + 5.0);
        outage.end(&vault);
    }
    let outcome = load.finish();
    outcome.assert_no_errors(4);
    assert_eq!(outcome.users, 1);
    assert!(pooler.metric("vault_requests_total", &[]) < 60.0, "it did not back off");
}

fn expiry_stops_service_until_vault_returns(outage: Outage) {
    let postgres = Postgres::start();
    let vault = Vault::start(&postgres, 6, 3600);
    let pooler = Pooler::start(
        &(vault.table(json!({ "token_ttl": 8 })) + &dynamic_pool(&postgres, "", "acquire_timeout = '1s'")),
    );
    let load = Load::light(&postgres, &pooler);
    let (mut idle, mut busy) = (pooler.connect("orders"), pooler.connect("orders"));
    busy.hold_backend();
    outage.begin(&vault);
    busy.receive().assert_error("FATAL", "57P01", "Vault");
    wait_for("every backend to close", || postgres.backends("orders") == 0);
    let errors = load.wait().errors;
    assert!(errors.iter().any(|error| error.contains("Vault")), "{errors:#?}");
    wait_for("the token to end too", || pooler.metric("vault_token_ttl_seconds", &[]) == 0.0);
    idle.error("SELECT 1").assert_error("ERROR", "08006", "Vault");
    assert_eq!((pooler.get("/readyz").0, pooler.metric("credential_ttl_seconds", &[])), (503, 0.0));
    outage.end(&vault);
    wait_within(BACK_WITHIN, "service", || idle.try_value("SELECT 1").is_ok());
}

#[test]
fn expiry_while_vault_hangs() {
    expiry_stops_service_until_vault_returns(Outage::Hung);
}

#[test]
fn expiry_while_vault_is_sealed() {
    expiry_stops_service_until_vault_returns(Outage::Sealed);
}

#[test]
fn expiry_while_vault_limits_its_rate() {
    let postgres = Postgres::start();
    let vault = Vault::start(&postgres, 6, 3600);
    vault.revoke_without_ending_backends();
    let pooler = Pooler::start(&(vault.table(json!({})) + &dynamic_pool(&postgres, "", "acquire_timeout = '1s'")));
    let mut client = pooler.connect("orders");
    Outage::RateLimited.begin(&vault);
    wait_for("expiry", || {
        client.try_value("SELECT 1").is_err_and(|error| error.field('M').contains("Vault answered 429")) || {
            client = pooler.connect("orders");
            false
        }
    });
    Outage::RateLimited.end(&vault);
    wait_within(BACK_WITHIN, "service", || client.try_value("SELECT 1").is_ok());
}

#[test]
fn expired_grace_keeps_open_backends_for_its_time() {
    let postgres = Postgres::start();
    let vault = Vault::start(&postgres, 4, 3600);
    let pool = dynamic_pool(&postgres, "expired_grace = '6s'", "min_size = 2\nmax_size = 2");
    let pooler = Pooler::start(&(vault.table(json!({})) + &pool));
    let load = Load::light(&postgres, &pooler);
    vault.seal();
    wait_for("expiry", || pooler.metric("credential_ttl_seconds", &[]) == 0.0);
    load.wait_for_more_rows();
    load.finish().assert_no_errors(2);
    pooler.wait_for_metric("connections_closed_total", &["expired"], 2);
}

#[test]
fn vault_being_down_at_start_is_not_fatal() {
    let postgres = Postgres::start();
    let vault = Vault::start(&postgres, 3600, 3600);
    let config = vault.table(json!({})) + &dynamic_pool(&postgres, "", "acquire_timeout = '1s'");
    vault.seal();
    let pooler = Pooler::launch(&config, |_| {});
    pooler.try_connect("orders", &[]).unwrap_err().assert_error("FATAL", "08006", "Vault is sealed");
    assert_eq!(pooler.get("/readyz").0, 503);
    vault.unseal();
    wait_within(BACK_WITHIN, "readiness", || pooler.get("/readyz").0 == 200);
}

#[test]
fn a_standbys_redirect_is_followed_with_the_namespace() {
    let postgres = Postgres::start();
    let vault = Vault::start(&postgres, 6, 6);
    let active = vault.address.clone();
    let standby =
        http::serve(move |head, _| match head.split(' ').nth(1).and_then(|path| path.strip_prefix("/behind/proxy")) {
            Some(path) if head.contains("x-vault-namespace: team/a") => {
                (307, format!("Location: {active}{path}\r\n"), String::new())
            }
            _ => (400, String::new(), String::new()),
        });
    let table = vault.table(json!({})).replace(&vault.address, &format!("http://127.0.0.1:{standby}/behind/proxy/"));
    let mut pooler = Pooler::start(&(table + "namespace = 'team/a'\n" + &dynamic_pool(&postgres, "", "max_size = 4")));
    let load = Load::light(&postgres, &pooler);
    load.wait_for_users(2);
    load.finish().assert_no_errors(4);
    assert!(pooler.stop().success() && postgres.dynamic_users().is_empty());
}
