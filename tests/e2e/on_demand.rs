//! Pools that are made when a client asks for them, and the limits that they share.

use std::{fs, thread};

use serde_json::json;

use crate::support::{
    folder,
    pooler::{PASSWORD, Pooler, check, users},
    postgres::{APP_PASSWORD, Postgres},
    project_file,
    vault::Vault,
    wait_for,
    wire::query,
};

fn with_teams() -> Postgres {
    let postgres = Postgres::start();
    ["team_a", "team_b", "team_c"].iter().for_each(|name| drop(postgres.sql(&format!("CREATE DATABASE {name}"))));
    postgres
}

fn pattern(postgres: &Postgres, name: &str, keys: &str) -> String {
    format!(
        "[pools.'{name}']\nurl = 'postgres://app:{APP_PASSWORD}@127.0.0.1:{}/{{database}}'\n{keys}\n",
        postgres.port
    )
}

fn listed(pooler: &Pooler) -> Vec<String> {
    pooler.status()["pools"].as_array().unwrap().iter().map(|pool| pool["name"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn an_exact_name_wins_and_then_the_longest_pattern() {
    let postgres = with_teams();
    let marked = |name| pattern(&postgres, name, &format!("settings = {{ app.by = '{name}' }}"));
    let config = ["*", "team_*", "team_a"].map(marked).concat() + &users(&["*"]);
    let pooler = Pooler::start(&format!("{config}[users.b]\npassword = 'b'\npools = ['team_b']"));
    for (database, by) in [("team_a", "team_a"), ("team_b", "team_*"), ("shop", "*")] {
        assert_eq!(
            pooler.connect(database).value("SELECT current_database() || ' ' || current_setting('app.by')"),
            format!("{database} {by}")
        );
    }
    assert_eq!(pooler.log_in("b", "b", "team_b").unwrap().value("SELECT current_database()"), "team_b");
    for database in ["team_a", "team_c", "shop"] {
        pooler.log_in("b", "b", database).err().unwrap().assert_error("FATAL", "3D000", "does not exist");
    }
    pooler.log_in("app", "wrong", "team_c").err().unwrap().assert_error("FATAL", "28P01", "password");
    assert_eq!(listed(&pooler), ["shop", "team_a", "team_b"]);
    assert_eq!(postgres.backends("team_c"), 0);
}

#[test]
fn a_name_is_only_a_value_and_a_wrong_one_leaves_nothing() {
    let postgres = Postgres::start();
    let odd = "a/b?host=x user=postgres '\"é";
    postgres.sql(&format!("CREATE DATABASE \"{}\"", odd.replace('"', "\"\"")));
    let pooler = Pooler::start(&pattern(&postgres, "*", "max_pools = 2"));
    let mut client = pooler.connect(odd);
    assert_eq!(client.value("SELECT current_database() || session_user"), format!("{odd}app"));
    for number in 0..50 {
        let refusal = pooler.try_connect(&format!("shop?absent={number}"), &[]).err().unwrap();
        refusal.assert_error("FATAL", "3D000", &format!("database \"shop?absent={number}\" does not exist"));
    }
    assert_eq!(listed(&pooler), [odd]);
    assert!(!pooler.get("/metrics").1.contains("absent"));

    let shop = pooler.connect("shop");
    pooler.try_connect("postgres", &[]).err().unwrap().assert_error("FATAL", "53300", "max_pools = 2");
    shop.quit();
    wait_for("the unused pool to give way", || pooler.try_connect("postgres", &[]).is_ok());
    assert_eq!(listed(&pooler), [odd, "postgres"]);
    assert_eq!(client.value("SELECT 1"), "1");
}

#[test]
fn the_central_proxy_example_takes_a_lease_for_each_database_and_gives_it_back() {
    let postgres = Postgres::start();
    let vault = Vault::start(&postgres, 600, 600);
    let example = fs::read_to_string(project_file("config/central-proxy.toml")).unwrap();
    assert!(example.lines().count() < 30);
    let mut config: toml::Table = example.parse().unwrap();
    config.retain(|key, _| ["defaults", "pools"].contains(&key));
    let config = config.to_string().replace("db.example", &format!("127.0.0.1:{}", postgres.port));
    let config = config
        .replace("?sslmode=verify-full&sslrootcert=system", "")
        .replace("[defaults]", "[defaults]\nremove_after = '1s'");
    let pooler = Pooler::start(&(vault.table(json!({})) + &config + &users(&["*"])));
    assert_eq!((listed(&pooler).len(), vault.leases().len()), (0, 0));

    let mut client = pooler.connect("orders");
    assert_eq!(client.value("SELECT current_user"), "orders_owner");
    for wrong in ["absent", "../creds/orders", "orders/", "orders?x", "orders%2F", "."] {
        pooler.try_connect(wrong, &[]).err().unwrap().assert_error("FATAL", "3D000", "");
    }
    assert_eq!((listed(&pooler), vault.leases().len()), (vec!["orders".into()], 1));
    client.quit();
    wait_for("the pool and its lease to go", || listed(&pooler).is_empty() && vault.leases().is_empty());
    assert!(!pooler.get("/metrics").1.contains("orders"));
    assert_eq!(pooler.connect("orders").value("SELECT 1"), "1");
}

#[test]
fn a_shared_cap_is_never_exceeded_and_goes_where_the_demand_is() {
    let postgres = with_teams();
    // The server itself refuses a fourth connection.
    postgres.sql("ALTER ROLE app CONNECTION LIMIT 3");
    let pooler = Pooler::start(&pattern(&postgres, "team_*", "max_total_connections = 3\nacquire_timeout = '30s'"));
    let mut holders: Vec<_> = (0..3).map(|_| pooler.connect("team_a")).collect();
    holders.iter_mut().for_each(|client| client.hold_backend());
    thread::scope(|scope| {
        let waiter = scope.spawn(|| pooler.connect("team_b").value("SELECT current_database()"));
        wait_for("the second client", || pooler.metric("clients", &[]) == 4.0);
        holders[0].value("COMMIT");
        assert_eq!(waiter.join().unwrap(), "team_b");
    });
    holders.into_iter().for_each(|client| drop(client.quit()));
    thread::scope(|scope| {
        for database in ["team_a", "team_b", "team_c"].repeat(3) {
            let pooler = &pooler;
            scope.spawn(move || {
                let mut client = pooler.connect(database);
                (0..40)
                    .for_each(|_| assert_eq!(client.value("SELECT current_database() FROM pg_sleep(0.002)"), database));
            });
        }
    });
    assert_eq!(pooler.metric("connect_failures_total", &[]), 0.0);
}

#[test]
fn a_pool_at_its_cap_says_so() {
    let postgres = with_teams();
    let pooler = Pooler::start(&pattern(&postgres, "team_*", "max_user_connections = 1\nacquire_timeout = '3s'"));
    let [mut starved, mut holder] = ["team_a", "team_b"].map(|database| pooler.connect(database));
    holder.hold_backend();
    starved.send(&[&query("SELECT 1")]);
    assert!(pooler.wait_for_diagnosis("undersized").contains("max_user_connections = 1"));
    starved.until(b'Z')[0].assert_error("ERROR", "53300", "share max_user_connections = 1");
    holder.value("COMMIT");
    assert_eq!(starved.value("SELECT 1"), "1");
}

#[test]
fn a_reload_and_the_console_reach_pools_that_are_made_later_too() {
    let postgres = with_teams();
    let config = |keys: &str, grant| pattern(&postgres, "team_*", keys) + &users(&[grant]);
    let pooler = Pooler::start(&config("", "team_*"));
    let ([mut a, mut b], mut console) =
        (["team_a", "team_b"].map(|database| pooler.connect(database)), pooler.console());
    console.value("DISABLE team_c");
    pooler.try_connect("team_c", &[]).err().unwrap().assert_error("FATAL", "57P03", "is disabled");
    console.value("ENABLE team_c; PAUSE");
    thread::scope(|scope| {
        let late = scope.spawn(|| pooler.connect("team_c").value("SELECT 1"));
        wait_for("the third client", || pooler.metric("clients", &[]) == 3.0);
        assert_eq!(postgres.backends("team_c"), 0);
        console.value("RESUME");
        assert_eq!(late.join().unwrap(), "1");
    });
    console.error("PAUSE shop").assert_error("ERROR", "3D000", "no such database");

    pooler.reload(&config("role = 'visitor'\nmax_size = 7", "team_a"));
    assert_eq!(a.value("SELECT current_user"), "visitor");
    assert_eq!(pooler.metric("pool_max_connections", &["team_a"]), 7.0);
    b.receive().assert_error("FATAL", "57P01", "no longer lets it in");
    pooler.reload(&(pattern(&postgres, "shop", "") + &users(&["shop"])));
    a.receive().assert_error("FATAL", "57P01", "no longer lets it in");
    wait_for("the old pools to close", || postgres.backends("team_a") == 0);
    assert_eq!(listed(&pooler), ["shop"]);
}

#[test]
fn a_reload_keeps_the_old_login_of_an_idle_pool_if_the_new_one_fails() {
    let postgres = with_teams();
    let config = pattern(&postgres, "team_*", "");
    let pooler = Pooler::start(&config);
    pooler.connect("team_a").value("SELECT 1");
    wait_for("the client to leave", || pooler.metric("clients", &[]) == 0.0);
    pooler.reload(&config.replace(APP_PASSWORD, "typo"));
    assert!(pooler.status()["reload_error"].as_str().unwrap().contains("keeps its old login"));
    assert_eq!(pooler.connect("team_a").value("SELECT 1"), "1");
}

#[test]
fn a_closer_pool_takes_a_name_from_a_patterns_clients_only_if_they_may_not_use_it() {
    let postgres = with_teams();
    let config = pattern(&postgres, "*", "") + &users(&["team_*"]);
    let pooler = Pooler::start(&config);
    let [mut a, mut b] = ["team_a", "team_b"].map(|database| pooler.connect(database));
    let closer =
        pattern(&postgres, "team_first", "database = 'team_a'") + &pattern(&postgres, "locked", "database = 'team_b'");
    pooler.reload(&(closer + &config));
    b.receive().assert_error("FATAL", "57P01", "no longer lets it in");
    assert_eq!(a.value("SELECT 1"), "1");
}

#[test]
fn a_user_with_settings_of_its_own_gets_a_pool_of_its_own() {
    let postgres = Postgres::start();
    let own = "max_db_clients = 3\nusers.reports = { max_size = 1, mode = 'statement', query_timeout = '200ms' }";
    let user = format!("[users.reports]\npassword = '{PASSWORD}'\npools = ['shop']\n");
    let pooler = Pooler::start(&(pattern(&postgres, "shop", own) + &users(&["shop"]) + &user));
    let (mut reports, mut app) = (pooler.log_in("reports", PASSWORD, "shop").unwrap(), pooler.connect("shop"));
    reports.error("SELECT pg_sleep(30)").assert_error("ERROR", "57014", "query_timeout");
    assert_eq!(app.value("BEGIN; SELECT 1 FROM pg_sleep(0.4)"), "1");
    let rows = pooler.console().rows("SHOW POOLS");
    let shown: Vec<_> = rows.iter().map(|row| [&*row["database"], &*row["user"], &*row["pool_mode"]]).collect();
    assert_eq!(shown, [["shop", "app", "transaction"], ["shop", "reports", "statement"]]);
    let _third = pooler.connect("shop");
    pooler.try_connect("shop", &[]).err().unwrap().assert_error("FATAL", "53300", "max_db_clients = 3");

    assert_eq!(reports.value("BEGIN; CREATE TABLE t (n int); COMMIT; SELECT 2"), "2");
    reports.send(&[&query("BEGIN; INSERT INTO t VALUES (1)")]);
    reports.until(b'E').last().unwrap().assert_error("FATAL", "08P01", "not allowed in statement pooling mode");
    assert_eq!(app.value("SELECT count(*) FROM t"), "0");
}

#[test]
fn what_connect_query_sets_holds_through_every_reset() {
    let postgres = Postgres::start();
    let function =
        "CREATE FUNCTION prepare() RETURNS void LANGUAGE sql AS $$ SET work_mem = '7MB'; SET ROLE visitor $$";
    postgres.superuser("shop").value(&format!("{function}; CREATE SEQUENCE runs; GRANT ALL ON runs TO app"));
    let keys = "max_size = 1\nconnect_query = \"SELECT nextval('runs'); SET app.tenant = 'a'; SELECT prepare()\"";
    let pooler = Pooler::start(
        &(pattern(&postgres, "shop", keys) + &users(&["shop"]) + "[users.b]\npassword = 'b'\npools = ['shop']"),
    );
    let state = "SELECT concat_ws(' ', current_user, current_setting('work_mem'), current_setting('app.tenant'))";
    let (mut first, mut second) = (pooler.connect("shop"), pooler.log_in("b", "b", "shop").unwrap());
    first.value("SET work_mem = '9MB'");
    assert_eq!([second.value(state), first.value(state)], ["visitor 7MB a", "visitor 9MB a"]);
    for reset in ["RESET ALL", "DISCARD ALL"] {
        first.value(reset);
        assert_eq!(first.value(state), "visitor 7MB a", "{reset}");
    }
    assert_eq!(postgres.superuser("shop").value("SELECT last_value FROM runs"), "1");

    let failing = check(&pattern(&postgres, "*", "connect_query = 'SELECT 1/0'"), &["--connect", "--database", "shop"]);
    assert!(String::from_utf8(failing.stdout).unwrap().contains("division by zero") && !failing.status.success());
}

#[test]
fn included_files_and_defaults_make_one_config() {
    let (postgres, teams) = (with_teams(), folder());
    let team = |name: &str| format!("[pools.{name}]\n[users.{name}]\npassword_file = 'password'\npools = ['{name}']");
    let write = |name: &str, text: &str| fs::write(teams.path().join(name), text).unwrap();
    write("password", "pw\n");
    write("a.toml", &format!("\u{feff}{}", team("team_a").replace('\n', "\r\n")));
    write(".a.toml", "an editor's copy");
    let defaults = pattern(&postgres, "x", "max_size = 4").replace("pools.'x'", "defaults");
    let config = format!("include = '{}/*.toml'\n{defaults}[pools.shop]\nmax_size = 2", teams.path().display());
    let pooler = Pooler::start(&config);
    assert_eq!(["shop", "team_a"].map(|pool| pooler.metric("pool_max_connections", &[pool])), [2.0, 4.0]);
    write("b.toml", &team("team_b"));
    pooler.reload(&config);
    assert_eq!(pooler.log_in("team_b", "pw", "team_b").unwrap().value("SELECT current_database()"), "team_b");

    for (text, main, words) in [
        ("\n[pools.team_a]", "", "c.toml:2: pools.team_a: is defined in"),
        ("[pools.shop]", "", "c.toml:1: pools.shop: is defined in the main file"),
        ("[pools.c]\nmin_size = 9", "", "c.toml:2: pools.c.min_size: is above max_size (4)"),
        ("[listen]", "", "c.toml:1: listen: unknown key"),
        ("", "min_size = 3\n", "leasepool.toml:5: defaults.min_size: for pool `shop`"),
    ] {
        write("c.toml", text);
        let error =
            String::from_utf8(check(&config.replace("[pools.shop]", &format!("{main}[pools.shop]")), &[]).stderr)
                .unwrap();
        assert!(error.contains(words), "{error}");
    }
}

#[test]
#[ignore = "takes a minute and 1,000 backends; run `make test-scale`"]
fn a_thousand_pools_in_use_take_under_100_mib() {
    let mut postgres = Postgres::start();
    postgres.sql("ALTER SYSTEM SET max_connections = 1100");
    postgres.crash();
    postgres.resume();
    let pooler = Pooler::start(&format!("[pools.'*']\n{}\nmax_total_connections = 1050", postgres.pool_url()));
    let mut clients: Vec<_> = (0..1000).map(|number| pooler.connect(&format!("db_{number}"))).collect();
    for _ in 0..3 {
        clients.iter_mut().for_each(|client| drop(client.value("SELECT 1")));
        assert_eq!(pooler.get_json("/status?view=summary")["matches"], 1000);
        let metrics = crate::support::http::agent().get(format!("http://{}/metrics", pooler.http)).call().unwrap();
        let metrics = std::io::read_to_string(metrics.into_body().into_reader()).unwrap();
        assert_eq!(metrics.matches("\nleasepool_pool_max_connections{").count(), 1000);
        assert_eq!(metrics.matches("# TYPE leasepool_pool_max_connections ").count(), 1);
    }
    println!("{} MiB at the peak", pooler.peak_memory());
    assert!(pooler.peak_memory() < 100);
}
