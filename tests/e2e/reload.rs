//! SIGHUP and RELOAD.

use serde_json::json;

use crate::support::{
    certificates::Authority,
    folder,
    load::Load,
    pooler::{PASSWORD, Pooler, users},
    postgres::Postgres,
    run, tool,
    vault::{Vault, dynamic_pool},
    wait_for,
    wire::{first_column, query},
};

fn pool(postgres: &Postgres, name: &str, keys: &str) -> String {
    format!("[pools.{name}]\n{}\n{keys}\n", postgres.pool_url())
}

#[test]
fn a_pool_that_is_unchanged_or_resized_keeps_its_connections_and_its_lease() {
    let postgres = Postgres::start();
    let vault = Vault::start(&postgres, 600, 600);
    let table = vault.table(json!({}));
    let sized =
        |size| format!("{table}{}", dynamic_pool(&postgres, "", &format!("min_size = {size}\nmax_size = {size}")));
    let pooler = Pooler::start(&sized(2));
    let (load, leases) = (Load::light(&postgres, &pooler), vault.leases());
    pooler.reload(&(sized(2) + &pool(&postgres, "shop", "")));
    assert_eq!(pooler.connect("shop").value("SELECT current_database()"), "shop");
    pooler.reload(&sized(5));
    wait_for("growth", || postgres.backends("orders") == 5 && postgres.backends("shop") == 0);
    assert_eq!(pooler.metric("connections_closed_total", &["orders"]), 0.0);
    pooler.reload(&sized(1));
    wait_for("shrinking", || postgres.backends("orders") == 1);
    load.wait_for_more_rows();
    load.finish().assert_no_errors(5);
    assert_eq!(vault.leases(), leases);
}

#[test]
fn a_new_source_takes_over_between_transactions_and_the_old_lease_is_revoked() {
    let postgres = Postgres::start();
    let vault = Vault::start(&postgres, 600, 600);
    let table = vault.table(json!({}));
    let fixed = pool(&postgres, "orders", "role = 'orders_owner'\nmax_size = 3").replace("/shop", "/orders");
    let pooler = Pooler::start(&fixed);
    let load = Load::light(&postgres, &pooler);
    pooler.reload(&(table + &dynamic_pool(&postgres, "", "max_size = 3")));
    load.wait_for_users(2);
    pooler.reload(&format!("{fixed}settings = {{ work_mem = '9MB' }}"));
    wait_for("the revocation", || postgres.dynamic_users().is_empty());
    assert_eq!(pooler.connect("orders").value("SELECT session_user || current_setting('work_mem')"), "app9MB");
    load.finish().assert_no_errors(3);
}

#[test]
fn clients_of_a_removed_pool_or_user_finish_their_transaction_and_are_disconnected() {
    let postgres = Postgres::start();
    let kept = format!("[listen]\ndrain_timeout = '3s'\n{}", pool(&postgres, "shop", ""));
    let guest = "[users.guest]\npassword = 'pw'\npools = ['shop']\n";
    let pooler = Pooler::start(&format!("{kept}{}{}{guest}", pool(&postgres, "old", ""), users(&["shop", "old"])));
    let [mut staying, mut idle, mut finishing, mut lingering] =
        ["shop", "old", "old", "old"].map(|name| pooler.connect(name));
    let mut guest = pooler.log_in("guest", "pw", "shop").unwrap();
    finishing.value("BEGIN; CREATE TABLE finished ()");
    lingering.value("BEGIN; CREATE TABLE unfinished ()");

    let newcomer = "[users.new]\npassword = 'pw'\npools = ['shop']\n";
    pooler.reload(&format!("{kept}{}{newcomer}", users(&["shop"]).replace(PASSWORD, "changed")));
    finishing.value("COMMIT");
    for client in [&mut idle, &mut guest, &mut finishing, &mut lingering] {
        client.receive().assert_error("FATAL", "57P01", "no longer lets it in");
    }
    assert_eq!(staying.value("SELECT string_agg(tablename, ' ') FROM pg_tables WHERE tableowner = 'app'"), "finished");
    pooler.log_in("app", "changed", "old").unwrap_err().assert_error("FATAL", "3D000", "old");
    pooler.log_in("app", PASSWORD, "shop").unwrap_err().assert_error("FATAL", "28P01", "");
    pooler.log_in("new", "pw", "shop").unwrap();
    wait_for("the old pool's backends to close", || postgres.backends("shop") == 1);
    assert!(!pooler.get("/metrics").1.contains("pool=\"old\""));
}

#[test]
fn a_users_limit_counts_the_clients_from_before_a_reload() {
    let postgres = Postgres::start();
    let limited = |most| {
        format!(
            "{}[users.app]\npassword = '{PASSWORD}'\npools = ['shop']\nmax_clients = {most}",
            pool(&postgres, "shop", "")
        )
    };
    let pooler = Pooler::start(&limited(1));
    let _first = pooler.connect("shop");
    pooler.reload(&limited(2));
    let _second = pooler.connect("shop");
    pooler.try_connect("shop", &[]).unwrap_err().assert_error("FATAL", "53300", "max_clients = 2");
}

#[test]
fn a_bad_file_changes_nothing_and_a_key_that_needs_a_restart_is_named() {
    let postgres = Postgres::start();
    let with = |keys| users(&["shop"]) + &pool(&postgres, "shop", keys);
    let pooler = Pooler::start(&with("max_size = 3"));
    let (mut client, mut console) = (pooler.connect("shop"), pooler.console());
    assert_eq!(pooler.metric("config_last_reload_successful", &[]), 1.0);
    pooler.reload(&with("max_size = 4\nmin_sise = 2"));
    assert!(pooler.logged("reload failed")[0]["error"].as_str().unwrap().contains("min_size"));
    console.error("RELOAD").assert_error("ERROR", "F0000", "min_size");
    assert_eq!(
        ["config_last_reload_successful", "pool_max_connections"].map(|name| pooler.metric(name, &[])),
        [0.0, 3.0]
    );
    assert!(pooler.status()["reload_error"].is_string());

    pooler.rewrite(&with("max_size = 4\n[listen]\nmax_pending_logins = 5"));
    let replies = console.sql("RELOAD");
    assert_eq!(
        (replies[0].tag, &*replies[0].field('M')),
        (b'N', "listen.max_pending_logins has changed, and needs a restart")
    );
    assert_eq!(pooler.logged("a changed key needs a restart")[0]["key"], "listen.max_pending_logins");
    assert_eq!(
        ["config_last_reload_successful", "pool_max_connections"].map(|name| pooler.metric(name, &[])),
        [1.0, 4.0]
    );
    assert_eq!(client.value("SELECT 1"), "1");
}

#[test]
fn a_reload_can_point_at_another_certificate() {
    let (postgres, files) = (Postgres::start(), folder());
    let authorities = [(); 2].map(|()| Authority::new());
    let [first, second] = [0, 1].map(|index| {
        let (cert, key) = authorities[index].issue(files.path(), &format!("server{index}"), "localhost");
        format!("[listen]\ntls = {{ cert = {cert:?}, key = {key:?} }}\n{}", pool(&postgres, "shop", ""))
    });
    let pooler = Pooler::start(&first);
    pooler.reload(&second);
    let url = format!("{}?sslmode=verify-ca&sslrootcert={}", pooler.url("shop"), authorities[1].file.display());
    assert_eq!(run(tool("psql").args(["-XAt", &url, "-c", "SELECT 1"])), "1\n");
}

#[test]
fn a_password_does_not_outlast_its_source_while_the_new_one_is_down() {
    let postgres = Postgres::start();
    let config = |password| format!("[users.web]\n{password}\npools = ['shop']\n{}", pool(&postgres, "shop", ""));
    let pooler = Pooler::start(&config("password = 'leaked'"));
    pooler.log_in("web", "leaked", "shop").unwrap();
    let vault = "[vault]\naddress = 'http://127.0.0.1:1'\nauth = { method = 'token', token = 'any' }\n";
    pooler.reload(&(config("password_vault = { path = 'secret/data/web' }\npassword_overlap = '0s'") + vault));
    assert_eq!(pooler.metric("config_last_reload_successful", &[]), 1.0);
    pooler.log_in("web", "leaked", "shop").unwrap_err().assert_error("FATAL", "28P01", "web");
}

#[test]
fn a_login_that_does_not_work_is_reported_and_the_old_one_keeps_serving() {
    let postgres = Postgres::start();
    let vault = Vault::start(&postgres, 600, 600);
    let good = vault.table(json!({})) + &users(&["orders"]) + &dynamic_pool(&postgres, "", "max_size = 3");
    let pooler = Pooler::start(&good);
    let (mut client, mut console, leases) = (pooler.connect("orders"), pooler.console(), vault.leases());
    let user = client.value("SELECT session_user");
    for (right, typo, cause) in [
        ("creds/orders", "creds/odrers", "odrers"),
        ("role = 'orders_owner'", "role = 'odrers_owner'", "odrers_owner"),
        ("/orders'\nrole", "/odrers'\nrole", "does not exist"),
    ] {
        pooler.rewrite(&good.replace(right, typo));
        console.error("RELOAD").assert_error("ERROR", "F0000", cause);
        assert_eq!(pooler.metric("config_last_reload_successful", &[]), 0.0);
        assert!(pooler.status()["reload_error"].as_str().unwrap().contains("keeps its old login"));
        console.value("RECONNECT; WAIT_CLOSE");
        assert_eq!(client.value("SELECT session_user || current_user"), format!("{user}orders_owner"));
    }
    pooler.reload(&good);
    assert_eq!(pooler.metric("config_last_reload_successful", &[]), 1.0);
    wait_for("the trial's lease to go", || vault.leases() == leases);
}

#[test]
fn a_denied_path_does_not_rotate_the_leases_of_a_token_that_cannot_be_renewed() {
    let postgres = Postgres::start();
    let vault = Vault::start(&postgres, 600, 600);
    let table = vault.table(json!({ "token_type": "batch", "token_ttl": "1h" }));
    let good = table + &users(&["orders"]) + &dynamic_pool(&postgres, "", "");
    let pooler = Pooler::start(&good);
    pooler.reload(&good.replace("creds/orders", "creds/odrers"));
    assert_eq!(pooler.logged("logged in to Vault").len(), 2);
    let pool = pooler.status()["pools"][0].take();
    assert_eq!(pool["credentials"].as_array().unwrap().len(), 1, "{pool}");
    assert!(pooler.metric("credential_next_rotation_seconds", &[]) > 200.0);
}

#[test]
fn a_reload_while_vault_is_sealed_keeps_the_lease_and_is_finished_afterwards() {
    let postgres = Postgres::start();
    let vault = Vault::start(&postgres, 600, 600);
    let table = vault.table(json!({}));
    let config = |credentials| table.clone() + &dynamic_pool(&postgres, credentials, "max_size = 3");
    let pooler = Pooler::start(&config(""));
    let load = Load::light(&postgres, &pooler);
    vault.seal();
    pooler.reload(&config("expired_grace = '1m'\ncheck_interval = '5s'"));
    assert_eq!(pooler.metric("config_last_reload_successful", &[]), 1.0);
    pooler.reload(&config("").replace("/orders'\nrole", "/orders?connect_timeout=3'\nrole"));
    assert!(pooler.logged("reload failed")[0]["error"].as_str().unwrap().contains("sealed"));
    load.wait_for_more_rows();
    vault.unseal();
    pooler.wait_for_metric("config_last_reload_successful", &[], 1);
    load.wait_for_users(2);
    load.finish().assert_no_errors(3);
}

#[test]
fn a_paused_pool_never_goes_back_to_its_old_server() {
    let postgres = Postgres::start();
    let config = users(&["shop"]) + &pool(&postgres, "shop", "");
    let pooler = Pooler::start(&config);
    let (mut client, mut console) = (pooler.connect("shop"), pooler.console());
    pooler.rewrite(&config.replace("/shop?", "/moved?"));
    console.value("PAUSE; RELOAD; RESUME");
    client.send(&[&query("SELECT current_database()")]);
    wait_for("an attempt", || pooler.metric("connect_failures_total", &[]) > 0.0);
    postgres.sql("CREATE DATABASE moved");
    assert_eq!(first_column(client.until(b'Z')).unwrap(), "moved");
}

#[test]
fn a_login_that_keeps_failing_costs_a_full_pool_one_backend_in_all() {
    let postgres = Postgres::start();
    let config = |keys| pool(&postgres, "shop", &format!("min_size = 2\nmax_size = 2\n{keys}"));
    let pooler = Pooler::start(&config(""));
    pooler.wait_for_metric("pool_connections", &["idle"], 2);
    pooler.reload(&config("role = 'absent'"));
    wait_for("three trials", || postgres.log().matches("role \"absent\" does not exist").count() >= 3);
    assert_eq!(pooler.metric("connections_closed_total", &[]), 1.0);
}
