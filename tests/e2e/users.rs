//! Clients' passwords, and what each user may reach.

use std::{fs, io::Write, process::Stdio};

use rustix::process::Signal;
use serde_json::json;

use crate::support::{
    folder,
    pooler::{Pooler, binary},
    postgres::Postgres,
    replace_file,
    vault::Vault,
    wait_for,
    wire::*,
};

fn shop(postgres: &Postgres, users: &str) -> String {
    format!("[pools.shop]\n{}\nmax_size = 1\n[users]\n{users}", postgres.pool_url())
}

#[test]
fn a_password_may_be_given_in_each_way() {
    let (postgres, files) = (Postgres::start(), folder());
    let mut hasher = binary().arg("hash-password").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    hasher.stdin.take().unwrap().write_all("pä ss\r\n".as_bytes()).unwrap();
    let hashed = String::from_utf8(hasher.wait_with_output().unwrap().stdout).unwrap();
    let copied = postgres
        .sql("ALTER ROLE visitor PASSWORD 'pä ss'; SELECT rolpassword FROM pg_authid WHERE rolname = 'visitor'");
    let file = files.path().join("password");
    fs::write(&file, "\u{feff}pä ss\r\n").unwrap();
    let sources = [
        "password = 'pä ss'".to_owned(),
        format!("password = '{}'", hashed.trim()),
        format!("password = '{copied}'"),
        format!("password_file = {file:?}"),
        "password_env = 'THE_PASSWORD'".to_owned(),
    ];
    let users: String =
        sources.iter().enumerate().map(|(n, source)| format!("u{n} = {{ {source}, pools = ['shop'] }}\n")).collect();
    let pooler = Pooler::launch(&shop(&postgres, &users), |command| {
        _ = command.env("THE_PASSWORD", "pä ss").env("LEASEPOOL_LOG", "trace")
    });
    for user in (0..sources.len()).map(|n| format!("u{n}")) {
        assert_eq!(pooler.log_in(&user, "pä ss", "shop").unwrap().value("SELECT current_user"), "app");
        for wrong in ["pa ss", "", hashed.trim()] {
            pooler.log_in(&user, wrong, "shop").unwrap_err().assert_error("FATAL", "28P01", &user);
        }
    }
    replace_file(&file, "changed");
    wait_for("the new password", || pooler.log_in("u3", "changed", "shop").is_ok());
    assert!(pooler.log_in("u3", "pä ss", "shop").is_err());
    assert!(!pooler.log().contains("pä ss") && !pooler.log().contains("SCRAM-SHA-256$"));
}

#[test]
fn every_failure_before_login_looks_the_same() {
    let postgres = Postgres::start();
    let users = "known = { password = 'right', pools = ['shop'], networks = ['10.0.0.0/8', '127.0.0.1'] }\n\
                 remot = { password = 'right', pools = ['shop'], networks = ['10.0.0.0/8'] }";
    let pooler = Pooler::start(&shop(&postgres, users));
    let attempt = |user: &str, password, database| {
        let mut client = Client::open(pooler.port).unwrap();
        client.send(&[&startup(0, &[("user", user), ("database", database)])]);
        let error = client.log_in(password).unwrap_err();
        let challenge = client.transcript[1].clone();
        let salt = challenge.split_once(",s=").unwrap().1.to_owned();
        (
            (client.transcript.len(), client.transcript[0].clone(), salt.len(), error.summary().replace(user, "USER")),
            salt,
        )
    };
    let (wrong_password, _) = attempt("known", "wrong", "shop");
    assert_eq!(wrong_password.3, "E FATAL 28P01 password authentication failed for user \"USER\"");
    for (user, password, database) in
        [("known", "wrong", "absent"), ("ghost", "right", "shop"), ("remot", "right", "shop")]
    {
        let (first, second) = (attempt(user, password, database), attempt(user, password, database));
        assert_eq!((&first.0, &first.1), (&wrong_password, &second.1));
    }
    assert_ne!(attempt("ghost", "", "shop").1, attempt("other", "", "shop").1);
    assert_eq!(
        ["password", "user", "network"].map(|reason| pooler.metric("login_failures_total", &[reason])),
        [3.0, 4.0, 2.0]
    );
    pooler.log_in("known", "right", "shop").unwrap();
}

#[test]
fn the_users_list_picks_the_pool_and_its_limit_holds() {
    let postgres = Postgres::start();
    let users = "web = { password = 'p', pools = ['shop'], max_clients = 1 }\nreport = { password = 'p', pools = ['reading'] }\n\
                 none = { password = 'p', pools = [] }\nabsent = { password = 'p', admin = 'read-only' }\n";
    let reading = format!("[pools.reading]\n{}\ndatabase = 'shop'\nrole = 'visitor'", postgres.pool_url());
    let pooler = Pooler::start(&(shop(&postgres, users) + &reading));
    let mut web = pooler.log_in("web", "p", "shop").unwrap();
    assert_eq!(web.value("SELECT current_user"), "app");
    assert_eq!(pooler.log_in("report", "p", "shop").unwrap().value("SELECT current_user"), "visitor");
    for (user, database) in [("none", "shop"), ("absent", "shop"), ("report", "reading")] {
        pooler.log_in(user, "p", database).unwrap_err().assert_error("FATAL", "3D000", "does not exist");
    }
    pooler.log_in("web", "p", "shop").unwrap_err().assert_error("FATAL", "53300", "user \"web\" has max_clients = 1");
    web.quit();
    wait_for("its seat", || pooler.log_in("web", "p", "shop").is_ok());
}

#[test]
fn a_backend_is_reset_between_users() {
    let postgres = Postgres::start();
    let pooler = Pooler::start(&shop(
        &postgres,
        "a = { password = 'p', pools = ['shop'] }\nb = { password = 'p', pools = ['shop'] }",
    ));
    let [mut a, mut b] = ["a", "b"].map(|user| pooler.log_in(user, "p", "shop").unwrap());
    // No scan can see through a second name for a built-in function that claims to change nothing.
    postgres.superuser("shop").value(
        "CREATE FUNCTION put(text, text, bool) RETURNS text STABLE LANGUAGE internal AS 'set_config_by_name'; \
         CREATE FUNCTION take(int8) RETURNS bool STABLE LANGUAGE internal AS 'pg_try_advisory_lock_int8'; \
         CREATE FUNCTION hide() RETURNS text RETURN put('app.tenant', 'a', false) || take(1)",
    );
    a.value("SET work_mem = '9MB'");
    a.batch(&[&parse("q", "SHOW work_mem"), &extended("SELECT hide()", &[])]);
    assert_eq!(
        b.value("SELECT current_setting('app.tenant') || count(*) FROM pg_locks WHERE locktype = 'advisory'"),
        "0"
    );
    assert_eq!(first_column(a.batch(&[&call("q", &[])])).unwrap(), "9MB");
}

#[test]
fn a_password_in_vault_is_refreshed_and_the_old_one_overlaps() {
    let postgres = Postgres::start();
    let vault = Vault::start(&postgres, 60, 60);
    vault.allow(&["secret/data/web"]);
    let store = |password: &str| vault.write("secret/data/web", json!({ "data": { "key": password } }));
    store("first");
    let user = |name: &str, overlap: &str| {
        format!(
            "{name} = {{ password_vault = {{ path = 'secret/data/web', field = 'key', refresh = '200ms' }}, password_overlap = '{overlap}', pools = ['shop'] }}\n"
        )
    };
    let config =
        vault.table(json!({})) + "timeout = '1s'\n" + &shop(&postgres, &(user("long", "1h") + &user("short", "1s")));
    vault.seal();
    let pooler = Pooler::launch(&config, |_| {});
    for name in ["long", "ghost"] {
        pooler.log_in(name, "first", "shop").unwrap_err().assert_error("FATAL", "57P03", "Vault");
    }
    assert_eq!(pooler.get("/readyz").0, 503);
    vault.unseal();
    pooler.wait_until_ready();
    let passes = |user, password| pooler.log_in(user, password, "shop").is_ok();
    assert!(passes("long", "first") && passes("short", "first"));
    store("second");
    wait_for("the change", || passes("long", "second") && passes("short", "second") && !passes("short", "first"));
    assert!(passes("long", "first"));

    vault.process.signal(Signal::STOP);
    wait_for("a failed read", || pooler.metric("vault_requests_total", &["unreachable"]) > 0.0);
    assert!(passes("short", "second"));
    vault.process.signal(Signal::CONT);
    vault.as_root("DELETE", "secret/data/web", json!({}));
    wait_for("the withdrawal", || !passes("long", "second") && !passes("long", "first"));
}
