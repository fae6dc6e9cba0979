//! Logins with a token or a certificate whose name chooses the pools.

use std::{
    fs,
    sync::Arc,
    time::{Duration, Instant},
};

use jsonwebtoken::get_current_timestamp;
use parking_lot::Mutex;
use serde_json::json;

use crate::support::{
    audit::{AUDIT, fields},
    certificates::Authority,
    http,
    pooler::{Pooler, check, users},
    postgres::Postgres,
    project_file, run,
    tokens::{ISSUER, Issuer, TEAM_CLAIMS},
    tool, wait_for,
    wire::{Client, call, parse},
};

pub const GRANTS: &[&str] = &["team_{team}", "team_{team}_*"];

/// Every team's pool leads to `shop`.
pub fn team_pools(postgres: &Postgres) -> String {
    format!("[pools.'team_*']\n{}\nmax_size = 1\n", postgres.pool_url())
}

fn outcome(pooler: &Pooler, token: &str, database: &str) -> String {
    pooler
        .log_in("pod", token, database)
        .map_or_else(|error| error.field('C'), |mut client| client.value("SELECT 'in'"))
}

#[test]
fn a_token_reaches_its_own_teams_pools_and_every_bad_one_is_refused_alike() {
    let (postgres, issuer) = (Postgres::start(), Issuer::with_key_id("one"));
    let config = team_pools(&postgres) + &users(&[]) + AUDIT + &issuer.user(GRANTS, TEAM_CLAIMS);
    let pooler = Pooler::launch(&config, |command| _ = command.args(["--log-level", "trace"]));
    let (shop, databases) = (issuer.token("shop:web"), ["team_shop", "team_shop_eu", "team_bank", "team_shopping"]);
    assert_eq!(databases.map(|name| outcome(&pooler, &shop, name)), ["in", "in", "3D000", "3D000"]);
    for account in ["*:web", "s*:web", "{team}:web"] {
        assert_eq!(databases.map(|name| outcome(&pooler, &issuer.token(account), name)), ["3D000"; 4], "{account}");
    }
    assert_eq!(outcome(&pooler, &shop, "pgbouncer"), "3D000");
    let large = issuer.token_with("shop:web", json!({ "pad": "x".repeat(16 * 1024) }));
    assert_eq!(outcome(&pooler, &large, "team_shop"), "in");
    pooler.log_in("pod", &"x".repeat(40_000), "team_shop").unwrap_err().assert_error(
        "FATAL",
        "08P01",
        "at most 32768 bytes",
    );

    let as_probe = [("user", "pod"), ("database", "team_bank"), ("application_name", "pg_isready")];
    Client::try_connect(pooler.port, &as_probe, &shop).unwrap_err();

    let (bad, before) = (issuer.bad_tokens("shop:web"), pooler.audited("refusal", 17).len());
    for (token, _) in &bad {
        let error = pooler.log_in("pod", token, "team_shop").unwrap_err();
        assert_eq!(error.summary(), "E FATAL 28P01 password authentication failed for user \"pod\"");
    }
    let refusals = pooler.audited("refusal", before + bad.len()).split_off(before);
    for (refusal, (_, cause)) in refusals.iter().zip(&bad) {
        assert!(refusal["reason"] == "token" && refusal["cause"].as_str().unwrap().contains(cause), "{refusal}");
        // A subject that nobody has signed must not get into the trail.
        assert_eq!(refusal["subject"].is_null(), cause.contains("sign") || cause.contains("keys"), "{refusal}");
    }
    assert_eq!(pooler.metric("login_failures_total", &["token"]), bad.len() as f64);
    let written = pooler.log() + &fs::read_to_string(pooler.audit_file()).unwrap();
    assert!(!written.contains("eyJ") && !written.contains("a password"), "{written}");
}

#[test]
fn workloads_of_one_user_are_kept_apart_and_a_reload_judges_their_claims_again() {
    let (postgres, issuer) = (Postgres::start(), Issuer::with_key_id("one"));
    let config = |claims: &str| {
        let user = issuer.user(GRANTS, claims).replace("[users.pod]", "[users.pod]\nmax_clients = 1");
        team_pools(&postgres) + &users(&[]) + &user
    };
    let pooler = Pooler::start(&config(TEAM_CLAIMS));
    let log_in = |account| pooler.log_in("pod", &issuer.token(account), "team_shop");
    let (mut web, mut cron) = (log_in("shop:web").unwrap(), log_in("shop:cron").unwrap());
    log_in("shop:web").unwrap_err().assert_error("FATAL", "53300", "max_clients = 1");
    assert_eq!(pooler.console().rows("SHOW USERS")[2]["pools"], GRANTS.join(", "));
    let rows = pooler.console().rows("SHOW CLIENTS");
    assert_eq!(
        [&rows[0]["subject"], &rows[1]["subject"]],
        ["system:serviceaccount:shop:web", "system:serviceaccount:shop:cron"]
    );

    // Only a reset of the one backend drops the statements that it keeps.
    let kept = "SELECT count(*) FROM pg_prepared_statements";
    web.batch(&[&parse("own", "SELECT 1"), &call("own", &[])]);
    assert_eq!([web.value(kept), cron.value(kept)], ["1", "0"]);

    pooler.reload(&config("claims.sub = ['system:serviceaccount:{team}:web', 'system:serviceaccount:{team}:api']"));
    cron.receive().assert_error("FATAL", "57P01", "no longer lets it in");
    assert_eq!(web.value("SELECT 1"), "1");
    pooler.reload(&config(TEAM_CLAIMS).replace("audience = 'leasepool'", "audience = 'new'"));
    web.receive().assert_error("FATAL", "57P01", "no longer lets it in");
}

#[test]
fn each_group_grants_and_captures_of_one_value_stay_together() {
    let (postgres, issuer) = (Postgres::start(), Issuer::with_key_id("one"));
    let claims = "claims = { groups = 'db:{team}:{stage}', 'k8s.io' = { pod = { name = '{user}' } }, verified = true }";
    let user = issuer.user(&["team_{team}_{stage}"], claims).replace("users.pod", "users.'*'");
    let pooler = Pooler::start(&(team_pools(&postgres) + &user));
    let token = |name: &str, verified: bool| {
        let groups: Vec<_> =
            (0..1000).map(|number| format!("db:t{number}:x")).chain(["db:a:live".into(), "db:b:test".into()]).collect();
        issuer.token_with("", json!({ "groups": groups, "k8s.io": { "pod": { "name": name } }, "verified": verified }))
    };
    let databases = ["team_a_live", "team_b_test", "team_a_test", "team_b_live"];
    assert_eq!(databases.map(|name| outcome(&pooler, &token("pod", true), name)), ["in", "in", "3D000", "3D000"]);
    assert_eq!(
        [token("other", true), token("pod", false)].map(|token| outcome(&pooler, &token, "team_a_live")),
        ["28P01"; 2]
    );
}

#[test]
fn a_connection_outlives_its_token_unless_the_user_says_otherwise() {
    let (postgres, issuer) = (Postgres::start(), Issuer::with_key_id("one"));
    let strict = issuer.user(&["team_*"], "disconnect_on_expiry = true").replace("users.pod", "users.strict");
    let pooler = Pooler::start(&(team_pools(&postgres) + AUDIT + &issuer.user(&["team_*"], "") + &strict));
    let token = issuer.token_with("shop:web", json!({ "exp": get_current_timestamp() + 5 }));
    let mut eager = pooler.log_in("strict", &token, "team_a").unwrap();
    eager.send(&[b"Q"]);
    let [mut lasting, mut idle, mut busy] = [("pod", "team_a"), ("strict", "team_a"), ("strict", "team_b")]
        .map(|(user, pool)| pooler.log_in(user, &token, pool).unwrap());
    busy.value("BEGIN");

    idle.receive().assert_error("FATAL", "57P01", "token that it logged in with has expired");
    eager.receive().assert_error("FATAL", "57P01", "has expired");
    assert_eq!(busy.value("SELECT 'still here'"), "still here");
    busy.value("COMMIT");
    busy.receive().assert_error("FATAL", "57P01", "has expired");
    assert_eq!(lasting.value("SELECT 1"), "1");
    drop((idle, busy, eager));
    assert_eq!(fields(&pooler.audited("logout", 3), "user reason"), ["strict token_expired"; 3]);
}

#[test]
fn keys_are_discovered_follow_a_rotation_at_a_bounded_rate_and_outlast_an_outage() {
    let (postgres, [old, new]) = (Postgres::start(), ["old", "new"].map(Issuer::with_key_id));
    // The issuer's URL, its keys or `None` while it is down, and how often it was asked for those.
    let site = Arc::new(Mutex::new((String::new(), None::<String>, 0)));
    let served = site.clone();
    let port = http::serve(move |head, _| match &mut *served.lock() {
        _ if !head.contains("Bearer own-token") => (401, String::new(), String::new()),
        (_, None, _) => (503, String::new(), String::new()),
        (_, Some(keys), reads) if head.starts_with("GET /keys ") => {
            *reads += 1;
            (200, String::new(), keys.clone())
        }
        (url, ..) => (200, String::new(), json!({ "issuer": url, "jwks_uri": format!("{url}/keys") }).to_string()),
    });
    let (url, bearer) = (format!("http://127.0.0.1:{port}"), old.file.with_file_name("bearer"));
    fs::write(&bearer, "own-token\n").unwrap();
    site.lock().0.clone_from(&url);
    let user = |name| {
        format!(
            "[users.{name}]\npools = ['*']\njwt = {{ issuer = '{url}', audience = 'leasepool', bearer_file = {bearer:?} }}\n"
        )
    };
    let config = team_pools(&postgres) + &user("pod") + &user("twin");
    let pooler = Pooler::launch(&config, |_| {});
    let signed_by = |issuer: &Issuer| outcome(&pooler, &issuer.token_with("a:b", json!({ "iss": url })), "team_a");
    assert_eq!((&*signed_by(&old), pooler.get("/readyz").0), ("57P03", 503));
    let report = String::from_utf8(check(&config, &["--connect"]).stdout).unwrap();
    assert!(report.contains("user pod: keys") && report.contains("503"), "{report}");

    site.lock().1 = Some(old.keys());
    pooler.wait_until_ready();
    assert_eq!((&*signed_by(&old), site.lock().2), ("in", 1));
    let (began, stranger) = (Instant::now(), Issuer::with_key_id("unknown"));
    (0..50).for_each(|_| assert_eq!(signed_by(&stranger), "28P01"));
    site.lock().1 = Some(new.keys());
    wait_for("the new key", || signed_by(&new) == "in");
    assert_eq!(signed_by(&old), "28P01");
    let most = 2 + began.elapsed().div_duration_f64(Duration::from_secs(5)) as usize;
    assert!(site.lock().2 <= most, "{} reads", site.lock().2);

    site.lock().1 = None;
    pooler.reload(&config);
    wait_for("a failed read", || pooler.logged("cannot read the keys for tokens").len() == 2);
    assert_eq!((&*signed_by(&new), pooler.get("/readyz").0), ("in", 200));
}

#[test]
fn libpq_finds_the_issuer_and_logs_in_by_oauthbearer() {
    let (postgres, issuer) = (Postgres::start(), Issuer::with_key_id("one"));
    let user = issuer.user(GRANTS, &format!("scope = 'openid db'\n{TEAM_CLAIMS}"));
    let pooler =
        Pooler::start(&(team_pools(&postgres) + AUDIT + &user.replace("[users.pod]", "[users.pod]\nauth = 'oauth'")));
    let conninfo = format!(
        "host=127.0.0.1 port={} user=pod dbname=team_shop oauth_issuer={ISSUER} oauth_client_id=app require_auth=oauth",
        pooler.port
    );
    let attempt =
        |token: &str| run(tool("python").arg(project_file("tests/drivers/with_oauth.py")).args([&conninfo, token]));

    let large = issuer.token_with("shop:web", json!({ "pad": "x".repeat(16 * 1024) }));
    assert_eq!(attempt(&large), format!("{ISSUER}/.well-known/openid-configuration openid db\nshop\n"));
    let refused = attempt(&issuer.token_with("shop:web", json!({ "aud": "vault" })));
    assert!(refused.contains("password authentication failed for user \"pod\""), "{refused}");
    // Asking where to get a token is no refusal.
    assert_eq!(fields(&pooler.audited("refusal", 1), "reason subject"), ["token system:serviceaccount:shop:web"]);
    assert_eq!(fields(&pooler.trail("login"), "method pool"), ["oauth team_shop"]);
}

#[test]
fn a_certificates_name_fills_in_the_grants_and_a_remote_token_needs_tls() {
    let (postgres, authority, issuer) = (Postgres::start(), Authority::new(), Issuer::with_key_id("one"));
    let folder = authority.folder.path();
    let (cert, key) = authority.issue(folder, "server", "localhost");
    let config = format!(
        "[listen]\ntls = {{ cert = {cert:?}, key = {key:?}, client_ca = {:?}, require = false }}\n{}{AUDIT}{}\
         [users.job]\ncertificate = '*.{{team}}.svc'\npools = {GRANTS:?}\n\
         [users.wildcard]\ncertificate = '*.shop.svc'\npools = ['team_*']\n",
        authority.file,
        team_pools(&postgres),
        issuer.user(GRANTS, TEAM_CLAIMS),
    );
    let pooler = Pooler::start(&config);
    let gets_in = |user: &str, name: &str, database: &str| {
        let (cert, key) = authority.issue(folder, "client", name);
        let conninfo = format!(
            "host=127.0.0.1 port={} user={user} dbname={database} sslmode=require sslcert={} sslkey={}",
            pooler.port,
            cert.display(),
            key.display()
        );
        let mut psql = tool("psql");
        psql.args(["-XAtw", "-c", "SELECT 1", &conninfo])
            .env("PGPASSWORD", issuer.token("shop:web"))
            .output()
            .unwrap()
            .status
            .success()
    };
    assert!(gets_in("job", "web.shop.svc", "team_shop") && gets_in("wildcard", "*.shop.svc", "team_shop"));
    assert!(gets_in("pod", "any", "team_shop"));
    for (user, name) in
        [("job", "web.bank.svc"), ("job", "web.*.svc"), ("job", "shop.svc"), ("wildcard", "web.shop.svc")]
    {
        assert!(!gets_in(user, name, "team_shop"), "{user} {name}");
    }
    // psql gives up when it is asked for a password that it does not have.
    let conninfo = format!("host=127.0.0.1 port={} user=job dbname=team_shop sslmode=require", pooler.port);
    assert!(!tool("psql").args(["-Xw", &conninfo]).output().unwrap().status.success());
    assert_eq!(fields(&pooler.audited("refusal", 5), "user reason")[4], "job certificate");
    let logins = fields(&pooler.audited("login", 3), "user certificate subject");
    assert_eq!(logins, ["job web.shop.svc null", "wildcard *.shop.svc null", "pod any system:serviceaccount:shop:web"]);

    pooler.reload(&config.replace("[listen]", "[listen]\nproxy_protocol = '127.0.0.1'"));
    let error = pooler.log_in_behind(b"PROXY TCP4 127.0.0.1 127.0.0.1 1 2\r\n", "pod", "", "team_shop").unwrap_err();
    error.assert_error("FATAL", "28000", "TLS is required for a login by token");
}

#[test]
fn a_mistake_in_a_jwt_table_is_named() {
    let issuer = Issuer::with_key_id("one");
    let good = "[pools.'team_*']\nurl = 'postgres://app@db'\n".to_owned() + &issuer.user(GRANTS, TEAM_CLAIMS);
    let (file, secrets) = (format!("jwks_file = {:?}", issuer.file), issuer.file.with_file_name("shared.json"));
    fs::write(&secrets, r#"{"keys": [{"kty": "oct", "k": "SFVTSA"}]}"#).unwrap();
    let warns =
        |config: &str| String::from_utf8(check(config, &[]).stdout).unwrap().contains("every token of its issuer");
    assert!(check(&good, &[]).status.success() && !warns(&good));
    assert!(warns(&good.replace(TEAM_CLAIMS, "").replace("{team}", "a")));
    for (old, new, words) in [
        ("team_{team}_*", "team_{tem}", "pools: no pattern in `claims` or `certificate` captures {tem}"),
        ("team_{team}_*", "team_{user}", "captures {user}"),
        ("{team}:*", "{team}*", "claims.sub: nothing says where a capture ends"),
        ("audience = 'leasepool'", "", "audience"),
        ("audience = 'leasepool'", "audience = []", "jwt.audience: must be exactly"),
        ("keys.json", "none.json", "jwks_file: cannot read"),
        ("keys.json", "shared.json", "jwks_file: has no public key for signatures"),
        (&file, "jwks_url = 'http://cluster.example/keys'", "jwks_url: expected an https:// URL"),
        (&file, "jwks_url = 'https://me:HUSH@cluster.example/keys'", "jwks_url: expected"),
        ("[users.pod]", "[users.pod]\npassword = 'HUSH'", "give tokens a user of their own"),
    ] {
        let error = String::from_utf8(check(&good.replace(old, new), &[]).stderr).unwrap();
        assert!(error.contains(words) && !error.contains("HUSH"), "{new}: {error}");
    }
}
