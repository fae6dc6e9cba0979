//! Credentials from Vault's mysql plugin and from files: rotation, revocation, and objects that outlive a user.

use std::time::Duration;

use serde_json::json;

use crate::support::{
    mysql::{Mysql, is_mariadb},
    mysql_wire::{Command::*, *},
    pooler::{Pooler, check},
    postgres::APP_PASSWORD,
    replace_file,
    vault::{Vault, deployed},
    wait_for, wait_within,
};

#[test]
fn clients_of_both_modes_go_through_rotations_and_no_user_is_left() {
    let server = Mysql::start();
    let vault = Vault::for_mysql(&server, 6, 6);
    let sessions = server.dynamic_pool("", "mode = 'session'").replace("pools.orders", "pools.sessions");
    let mut pooler = Pooler::start(&(vault.table(json!({})) + &server.dynamic_pool("", "") + &sessions));
    let mut clients =
        ["orders", "sessions"].map(|database| pooler.try_mysql(Login { database, ..Login::APP }).unwrap());
    clients[0].sql("CREATE TABLE t (id INT AUTO_INCREMENT PRIMARY KEY, n INT, login TEXT)");
    let ids = clients.each_mut().map(|client| {
        client.sql("SET autocommit = 0, time_zone = '+05:00', @kept = 1.50");
        client.prepare("INSERT INTO t (n, login) VALUES (?, CURRENT_USER())").unwrap()
    });
    let mut pinned = pooler.try_mysql(Login::ORDERS).unwrap();
    pinned.sql("CREATE TEMPORARY TABLE scratch (n INT)");
    wait_for("three users in each pool", || {
        for (n, (client, id)) in clients.iter_mut().zip(ids).enumerate() {
            assert_eq!(client.run(COM_STMT_EXECUTE, execute(id, false, &numbers(&[n as i64], true))).error, None);
            client.sql("COMMIT");
            let own = client.sql(
                "SELECT n, @kept, @@time_zone, CURRENT_ROLE() LIKE '%orders_owner%' FROM t WHERE id = LAST_INSERT_ID()",
            );
            assert_eq!((own, client.sql("COMMIT")), (format!("{n}|1.50|+05:00|1"), String::new()));
        }
        server.sql("SELECT COUNT(DISTINCT login) >= 3 FROM orders.t GROUP BY n") == "1\n1"
    });
    assert!(pinned.next_reply().error.unwrap().1.ends_with("its state (temp) cannot move to another"));
    let warnings = pooler.logged("a client cannot leave a lease that is draining");
    assert_eq!(warnings.iter().filter(|line| line["holding"].to_string().contains("session state")).count(), 1);
    assert!(pooler.metric("sessions_moved_total", &["sessions"]) >= 2.0);
    assert!(pooler.stop().success());
    wait_for("the last user to go", || server.dynamic_users() == 0);
}

#[test]
fn a_revoked_users_connections_are_closed_within_five_seconds() {
    let server = Mysql::start();
    let vault = Vault::for_mysql(&server, 600, 600);
    // The first pool has an idle backend to ask on, and the second has none.
    for size in [2, 1] {
        let pool = server.dynamic_pool("", &format!("min_size = {size}\nmax_size = {size}"));
        let pooler = Pooler::start(&(vault.table(json!({})) + &pool));
        let mut client = pooler.try_mysql(Login::ORDERS).unwrap();
        let user = client.sql("BEGIN; SELECT SUBSTRING_INDEX(CURRENT_USER(), '@', 1)");
        vault.revoke_leases();
        wait_for("the user to be dropped", || {
            server.sql(&format!("SELECT 1 FROM mysql.user WHERE user = '{user}'")).is_empty()
        });
        wait_within(Duration::from_secs(5), "its connections to close", || server.backends(&user) == 0);
        assert!(client.error("COMMIT").1.contains("revoked"));
        wait_for("a new user", || {
            pooler.try_mysql(Login::ORDERS).and_then(|mut client| client.try_sql("DO 1")).is_ok()
        });
    }
}

#[test]
fn a_static_role_a_kv_secret_and_a_file_are_followed() {
    let server = Mysql::start();
    let vault = Vault::for_mysql(&server, 60, 60);
    server.sql("CREATE USER fixed, next IDENTIFIED BY 'next-pw'; GRANT ALL ON shop.* TO fixed, next");
    let rotation = "ALTER USER '{{name}}'@'%' IDENTIFIED BY '{{password}}'";
    vault.write(
        "database/static-roles/fixed",
        json!({ "db_name": "orders", "username": "fixed", "rotation_period": 3600, "rotation_statements": [rotation] }),
    );
    vault.allow(&["database/static-creds/fixed", "secret/data/shop"]);
    let publish = |user: &str, password: &str| {
        vault.write("secret/data/shop", json!({ "data": { "username": user, "password": password } }));
        replace_file(&vault.file("login"), &format!("mysql://{user}:{password}@127.0.0.1:{}/shop", server.port));
    };
    publish("app", APP_PASSWORD);
    let file = vault.file("login").display().to_string();
    let sources = [
        ("static", "vault", "database/static-creds/fixed"),
        ("kv", "vault", "secret/data/shop"),
        ("file", "file", &file),
    ];
    let pools = sources.map(|(name, source, path)| {
        let credentials = format!("{{ source = '{source}', path = '{path}', check_interval = '200ms' }}");
        format!("[pools.{name}]\nurl = 'mysql://127.0.0.1:{}/shop'\ncredentials = {credentials}\n", server.port)
    });
    let pooler = Pooler::start(&(vault.table(json!({})) + &pools.concat()));
    let mut clients = sources.map(|(database, ..)| pooler.try_mysql(Login { database, ..Login::APP }).unwrap());
    let mut logins = || clients.each_mut().map(|client| client.sql("SELECT CURRENT_USER()"));
    assert_eq!(logins(), ["fixed@%", "app@%", "app@%"]);
    publish("next", "next-pw");
    vault.write("database/rotate-role/fixed", json!({}));
    server.sql(
        &server.sql("SELECT CONCAT('KILL ', id) FROM information_schema.processlist WHERE user = 'fixed' LIMIT 1"),
    );
    wait_for("the loss to be noticed", || pooler.metric("connections_closed_total", &["static", "broken"]) == 1.0);
    wait_for("the new logins", || logins() == ["fixed@%", "next@%", "next@%"]);
}

#[test]
fn check_finds_objects_that_die_with_their_user_and_the_cure_works() {
    // The binary log is on by default on MySQL, and off on MariaDB.
    let server = Mysql::start_with(if is_mariadb() { &[] } else { &["--log-bin=binlog"] });
    let vault = Vault::for_mysql(&server, 600, 600);
    let config = vault.table(json!({})) + &server.dynamic_pool("", "");
    let report = || String::from_utf8(check(&config, &["--connect"]).stdout).unwrap();
    if !is_mariadb() {
        let before = report();
        assert!(
            before.contains("cannot create and use a view") && before.contains("may create no trigger"),
            "{before}"
        );
        server.sql(&deployed("mysql/definer-mysql.sql"));
    }
    let clean = report();
    assert!(
        clean.contains("a view works with DEFINER = orders_owner")
            && !clean.contains("FAIL")
            && !clean.contains("warn"),
        "{clean}"
    );

    let mut pooler = Pooler::start(&config);
    pooler.try_mysql(Login::ORDERS).unwrap().sql(
        "CREATE TABLE t (n INT); CREATE VIEW doomed AS SELECT n FROM t; CREATE SQL SECURITY INVOKER VIEW own AS SELECT n FROM t; \
         CREATE DEFINER = orders_owner VIEW cured AS SELECT n FROM t; \
         CREATE DEFINER = orders_owner TRIGGER twice BEFORE INSERT ON t FOR EACH ROW SET NEW.n = NEW.n * 2",
    );
    assert!(pooler.stop().success());
    wait_for("the definer to be dropped", || server.dynamic_users() == 0);
    assert!(
        report().contains(
            "FAIL  pool orders: definers: these stop working when their dynamic user is dropped: view doomed\n"
        )
    );
    assert!(report().contains("cannot be restored: view own\n"));
    let pooler = Pooler::start(&config);
    let mut client = pooler.try_mysql(Login::ORDERS).unwrap();
    assert_eq!(client.sql("INSERT INTO t VALUES (2); SELECT * FROM cured, own"), "4|4");
    assert!(client.try_sql("SELECT * FROM doomed").is_err());
    pooler.wait_for_metric("pool_connections", &["in_use"], 0);
}
