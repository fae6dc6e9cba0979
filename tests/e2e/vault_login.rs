//! Every way of logging in to Vault.

use std::{
    fs,
    process::Stdio,
    sync::{Arc, Mutex},
    time::{SystemTime, UNIX_EPOCH},
};

use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::{
    Process,
    certificates::Authority,
    free_port,
    gateway::Gateway,
    http,
    load::Load,
    pooler::Pooler,
    postgres::Postgres,
    replace_file,
    tcp_proxy::TcpProxy,
    tool,
    vault::{ROOT_TOKEN, Vault, dynamic_pool},
    wait_for,
};

fn servers() -> (Postgres, Vault, String) {
    let postgres = Postgres::start();
    let vault = Vault::start(&postgres, 3600, 3600);
    let pool = dynamic_pool(&postgres, "", "max_size = 4\nacquire_timeout = '2s'");
    (postgres, vault, pool)
}

fn logins(pooler: &Pooler) -> usize {
    pooler.logged("logged in to Vault").len()
}

#[test]
fn a_supplied_token_is_renewed_and_never_revoked() {
    let (postgres, vault, pool) = servers();
    let token = vault.token(json!({ "period": 5 }));
    let mut pooler = Pooler::launch(&pool, |command| {
        command.envs([("VAULT_ADDR", &vault.address), ("VAULT_TOKEN", &format!("{token}\n"))]);
    });
    let load = Load::light(&postgres, &pooler);
    wait_for("renewals past its period", || {
        vault.token_count() == 1 && pooler.get("/metrics").1.contains("token_renew\",outcome=\"ok\"} 4")
    });
    let outcome = load.finish();
    outcome.assert_no_errors(4);
    assert!(outcome.users == 1 && pooler.stop().success() && postgres.dynamic_users().is_empty());
    assert_eq!(vault.call("GET", "auth/token/lookup-self", &token, &[], json!({})).0, 200);
}

#[test]
fn a_token_file_is_read_again_when_it_changes() {
    let (postgres, vault, pool) = servers();
    let (file, old) = (vault.file("token"), vault.token(json!({})));
    fs::write(&file, format!("\u{feff}{old}\r\n")).unwrap();
    let pooler = Pooler::start(&(vault.table_with(&format!("token_file = '{}'", file.display())) + &pool));
    let (load, first) = (Load::light(&postgres, &pooler), postgres.dynamic_users().remove(0));
    replace_file(&file, &vault.token(json!({})));
    wait_for("the old token's lease to drain", || !postgres.dynamic_users().contains(&first));
    assert_eq!(vault.token_count(), 2);
    vault.write("auth/token/revoke", json!({ "token": old }));
    load.wait_for_more_rows();
    load.finish().assert_no_errors(4);
}

#[test]
fn a_wrapped_secret_id_is_unwrapped_once_and_serves_every_login() {
    let (_postgres, vault, pool) = servers();
    vault.write("sys/auth/apps", json!({ "type": "approle" }));
    vault.write(
        "auth/apps/role/orders",
        json!({ "role_id": "the-role", "token_policies": "orders", "token_max_ttl": 5, "token_ttl": 5 }),
    );
    let (_, wrapped) =
        vault.call("POST", "auth/apps/role/orders/secret-id", ROOT_TOKEN, &[("X-Vault-Wrap-TTL", "60")], json!({}));
    fs::write(vault.file("secret-id"), wrapped["wrap_info"]["token"].as_str().unwrap()).unwrap();
    let auth = format!(
        "method = 'approle', mount = 'apps', role_id = 'the-role', secret_id_file = '{}', wrapped = true",
        vault.file("secret-id").display()
    );
    let pooler = Pooler::start(&(vault.table_with(&auth) + &pool));
    wait_for("a second login", || logins(&pooler) >= 2);
    assert_eq!(pooler.metric("vault_requests_total", &["unwrap"]), 1.0);
}

#[test]
fn a_rejected_secret_id_is_not_retried_into_a_lockout() {
    let (_postgres, vault, pool) = servers();
    let (role_id, secret_id) = vault.app_role(json!({}));
    let file = vault.file("secret-id");
    fs::write(&file, "stale").unwrap();
    let auth = format!("method = 'approle', role_id = '{role_id}', secret_id_file = '{}'", file.display());
    let pooler = Pooler::launch(&(vault.table_with(&auth) + &pool), |_| {});
    wait_for("many tries at a backend", || pooler.metric("connect_failures_total", &[]) >= 14.0);
    pooler.try_connect("orders", &[]).unwrap_err().assert_error("FATAL", "08006", "invalid role or secret ID");
    assert!(pooler.metric("vault_requests_total", &["login"]) <= 2.0);
    replace_file(&file, &secret_id);
    pooler.wait_until_ready();
}

struct Signer(rcgen::KeyPair);

impl Signer {
    fn sign(&self, mut claims: Value) -> String {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs();
        (claims["nbf"], claims["exp"]) = (json!(now), json!(now + 600));
        let text =
            [json!({ "alg": "ES256" }), claims].map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
        let key = EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, &self.0.serialize_der()).unwrap();
        let signature = key.sign(&aws_lc_rs::rand::SystemRandom::new(), text.as_bytes()).unwrap();
        format!("{text}.{}", BASE64_URL_SAFE_NO_PAD.encode(signature))
    }
}

#[test]
fn a_jwt_is_read_anew_for_each_login() {
    let (_postgres, vault, pool) = servers();
    let signer = Signer(rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap());
    vault.write("sys/auth/jwt", json!({ "type": "jwt" }));
    vault.write("auth/jwt/config", json!({ "jwt_validation_pubkeys": [signer.0.public_key_pem()] }));
    let accept_only = |subject: &str| {
        let role = json!({ "role_type": "jwt", "user_claim": "sub", "bound_subject": subject, "token_policies": "orders",
            "token_ttl": 5, "token_max_ttl": 5 });
        vault.write("auth/jwt/role/orders", role);
        replace_file(&vault.file("jwt"), &signer.sign(json!({ "sub": subject })));
    };
    accept_only("first");
    let auth = format!("method = 'jwt', role = 'orders', jwt_file = '{}'", vault.file("jwt").display());
    let pooler = Pooler::start(&(vault.table_with(&auth) + &pool));
    accept_only("second");
    let before = logins(&pooler);
    wait_for("logins with the new JWT", || logins(&pooler) >= before + 2);
}

#[test]
fn a_kubernetes_login_survives_a_temporary_refusal() {
    let (_postgres, vault, pool) = servers();
    let accepted = Arc::new(Mutex::new(None::<String>));
    let reviewer = accepted.clone();
    let kubernetes = http::serve(move |_, body| {
        let is_accepted = reviewer.lock().unwrap().as_ref().is_some_and(|token| body.contains(token));
        let user = json!({ "username": "system:serviceaccount:shop:orders", "uid": "1" });
        (
            200,
            String::new(),
            json!({ "status": { "authenticated": is_accepted, "user": user, "audiences": ["vault"] } }).to_string(),
        )
    });
    vault.write("sys/auth/kubernetes", json!({ "type": "kubernetes" }));
    vault.write(
        "auth/kubernetes/config",
        json!({ "kubernetes_host": format!("http://127.0.0.1:{kubernetes}"), "disable_local_ca_jwt": true,
            "kubernetes_ca_cert": fs::read_to_string(&Authority::new().file).unwrap() }),
    );
    let role = json!({ "bound_service_account_names": "orders", "bound_service_account_namespaces": "shop", "audience": "vault",
        "token_policies": "orders" });
    vault.write("auth/kubernetes/role/orders", role);
    let account = json!({ "namespace": "shop", "serviceaccount": { "name": "orders", "uid": "1" } });
    let token = Signer(rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap())
        .sign(json!({ "aud": ["vault"], "kubernetes.io": account }));
    fs::write(vault.file("projected"), &token).unwrap();

    let auth = format!("method = 'kubernetes', role = 'orders', jwt_file = '{}'", vault.file("projected").display());
    let pooler = Pooler::launch(&(vault.table_with(&auth) + &pool), |_| {});
    pooler.try_connect("orders", &[]).unwrap_err().assert_error("FATAL", "08006", "403");
    *accepted.lock().unwrap() = Some(token);
    pooler.wait_until_ready();
}

/// Starts Vault with the `cert` method. Also returns the port of its TLS listener, certified for `vault.test`.
fn vault_with_tls(postgres: &Postgres, authority: &Authority) -> (Vault, u16) {
    let port = free_port();
    let (certificate, key) = authority.issue(authority.folder.path(), "vault", "vault.test");
    let listener = format!(
        "listener \"tcp\" {{\naddress = \"127.0.0.1:{port}\"\ntls_cert_file = {certificate:?}\ntls_key_file = {key:?}\n}}"
    );
    let vault = Vault::start_with(postgres, 3600, 3600, &listener);
    vault.write("sys/auth/cert", json!({ "type": "cert" }));
    let role = json!({ "certificate": fs::read_to_string(&authority.file).unwrap(), "token_policies": "orders",
        "allowed_common_names": "orders.test" });
    vault.write("auth/cert/certs/orders", role);
    (vault, port)
}

#[test]
fn connections_and_system_roots_are_kept_until_a_certificate_file_changes() {
    let (postgres, authority) = (Postgres::start(), Authority::new());
    let (vault, port) = vault_with_tls(&postgres, &authority);
    let (tcp_proxy, roots) = (TcpProxy::to(port), vault.file("roots"));
    fs::copy(&authority.file, &roots).unwrap();
    let (certificate, key) = authority.issue(authority.folder.path(), "client", "stranger.test");
    let config = "[vault]\nauth = { method = 'cert' }\n".to_owned() + &dynamic_pool(&postgres, "", "");
    let pooler = Pooler::launch(&config, |command| {
        command
            .env("VAULT_ADDR", format!("https://127.0.0.1:{}", tcp_proxy.port))
            .env("VAULT_TLS_SERVER_NAME", "vault.test");
        command.envs([("VAULT_CLIENT_CERT", &certificate), ("VAULT_CLIENT_KEY", &key), ("SSL_CERT_FILE", &roots)]);
    });
    wait_for("a refusal", || !pooler.logged("Vault login failed").is_empty());
    wait_for("more of them", || pooler.metric("vault_requests_total", &["login"]) >= 4.0);
    assert_eq!(tcp_proxy.accepted(), 1);

    fs::remove_file(&roots).unwrap();
    authority.issue(authority.folder.path(), "client", "orders.test");
    pooler.wait_until_ready();
}

#[test]
fn tls_is_verified_and_a_certificate_logs_in() {
    let (postgres, authority) = (Postgres::start(), Authority::new());
    let (_vault, port) = vault_with_tls(&postgres, &authority);
    let (certificate, key) = authority.issue(authority.folder.path(), "client", "orders.test");
    let config =
        "[vault]\nauth = { method = 'cert' }\n".to_owned() + &dynamic_pool(&postgres, "", "acquire_timeout = '2s'");
    let other_authority = Authority::new();
    let (right, wrong) = (authority.file.to_str().unwrap(), other_authority.file.to_str().unwrap());
    let name = ("VAULT_TLS_SERVER_NAME", "vault.test");
    for (variables, refusal) in [
        (&[("VAULT_CACERT", right), name][..], None),
        (&[("VAULT_CAPATH", authority.folder.path().to_str().unwrap()), name], None),
        (&[("VAULT_SKIP_VERIFY", "true")], None),
        (&[("VAULT_CACERT", right)], Some("not valid for name")),
        (&[("VAULT_CACERT", wrong), name, ("VAULT_SKIP_VERIFY", "")], Some("invalid peer certificate")),
    ] {
        let pooler = Pooler::launch(&config, |command| {
            command.env("VAULT_ADDR", format!("https://127.0.0.1:{port}")).envs(variables.iter().copied());
            command.envs([("VAULT_CLIENT_CERT", &certificate), ("VAULT_CLIENT_KEY", &key)]);
        });
        match refusal {
            None => pooler.wait_until_ready(),
            Some(cause) => pooler.try_connect("orders", &[]).unwrap_err().assert_error("FATAL", "08006", cause),
        }
    }
}

#[test]
fn a_supplied_token_whose_period_is_cut_is_still_renewed() {
    let (_postgres, vault, pool) = servers();
    let set_period = |seconds: u32| {
        vault.write("auth/token/roles/orders", json!({ "allowed_policies": "orders", "token_period": seconds }))
    };
    set_period(12);
    let token = vault.write("auth/token/create/orders", json!({}))["auth"]["client_token"].take();
    // The token keeps its first period until it is renewed, so leasepool sees the cut however slowly it starts.
    set_period(6);
    let gateway = Gateway::to(&vault);
    let pooler = Pooler::start(&(gateway.route(&vault.table_with(&format!("token = {token}"))) + &pool));
    let mut client = pooler.connect("orders");
    let user = client.value("BEGIN; SELECT session_user");
    // The first renewal is short, as at a maximum TTL. The fifth comes after what that one granted has run out.
    wait_for("five renewals", || gateway.count("auth/token/renew-self") >= 5);
    let left = vault.write("auth/token/lookup", json!({ "token": token }))["data"]["ttl"].as_u64().unwrap();
    assert!(left <= 6, "the period was not cut: {left} s are left");
    assert_eq!(gateway.requests("auth/token/renew-self")[4].body, json!({ "increment": 6 }).to_string());
    assert_eq!(client.value("COMMIT; SELECT session_user"), user);
    assert_eq!([logins(&pooler), pooler.logged("lease obtained").len()], [1, 1]);
}

#[test]
fn a_caching_vault_proxy_on_a_socket_does_not_replay_a_lease() {
    let postgres = Postgres::start();
    let vault = Vault::start(&postgres, 6, 6);
    let (socket, config) = (vault.file("proxy.sock"), vault.file("proxy.hcl"));
    let listener = format!("listener \"unix\" {{\naddress = {socket:?}\ntls_disable = true\n}}");
    fs::write(&config, format!("vault {{ address = {:?} }}\ncache {{}}\n{listener}", vault.address)).unwrap();
    let _proxy = Process::spawn(
        tool("vault").args(["proxy", "-config"]).arg(config).stdout(Stdio::null()).stderr(Stdio::null()),
        Signal::KILL,
    );
    let table = vault.table(json!({})).replace(&vault.address, &format!("unix://{}", socket.display()));
    let pooler = Pooler::start(&(table + &dynamic_pool(&postgres, "", "max_size = 4")));
    let load = Load::light(&postgres, &pooler);
    load.wait_for_users(3);
    load.finish().assert_no_errors(4);
    assert_eq!(pooler.metric("connections_closed_total", &["broken"]), 0.0);
}

#[test]
fn http_proxy_is_not_used_for_a_vault_on_loopback() {
    let (_postgres, vault, pool) = servers();
    let proxy = http::serve(|_, _| (502, String::new(), String::new()));
    let config = vault.table(json!({})) + &pool;
    Pooler::launch(&config, |command| _ = command.env("HTTP_PROXY", format!("http://127.0.0.1:{proxy}")))
        .wait_until_ready();
}
