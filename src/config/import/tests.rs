use std::fs;

use toml::Table;

use super::from_pgbouncer;

const USERS: &str = "\"ann\" \"it's \\ \"\"x\"\"\" ignored\n; a comment\n\"bob\" \"md545f2603610af569b6155c45067268c6b\"\n\"cy\" \"pw\"\n";

fn import_as(ini: &str, save: impl Fn(&str) -> String) -> Result<String, String> {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in [("main.ini", ini), ("users.txt", USERS), ("more.ini", "default_pool_size = 7\n")] {
        fs::write(folder.path().join(name), save(text)).unwrap();
    }
    let outcome = from_pgbouncer(&folder.path().join("main.ini"));
    outcome.map(|import| import.to_string()).map_err(|error| error.to_string())
}

fn import(databases: &str, settings: &str) -> (Table, String) {
    let ini = format!("[databases]\n{databases}\n[pgbouncer]\nauth_file = users.txt\n{settings}");
    let text = import_as(&ini, str::to_owned).unwrap();
    (text.parse().unwrap(), text)
}

fn at(table: &Table, path: &str) -> String {
    let mut parts = path.split('.');
    let first = table.get(parts.next().unwrap());
    parts.fold(first, |value, part| value?.get(part)).map_or("none".into(), ToString::to_string)
}

#[test]
fn sizes_timeouts_and_pgbouncers_defaults_are_carried_over() {
    let (config, text) = import(
        "shop = host=a,b port=5433 user=cy pool_mode=Transaction timezone='Europe/Oslo' connect_query='SET ROLE Reader; SET search_path = a, b'\n\
         \"my db\" = dbname=other max_db_connections=9\n[users]\nann = pool_mode=transaction max_user_connections=3",
        "%include more.ini\nlisten_addr = 127.0.0.1, ::1\nlisten_port = 7000\nquery_timeout = 1.5\nquery_wait_timeout = 0\nadmin_users = ann\nstats_users = cy",
    );
    for (path, value) in [
        ("listen.address", r#"["127.0.0.1:7000", "[::1]:7000", "/tmp"]"#),
        ("listen.max_clients", "100"),
        (
            "pools.shop.url",
            r#""connect_timeout=15 dbname=shop host=a,b load_balance_hosts=random port=5433 user=cy password=pw""#,
        ),
        ("pools.shop.mode", r#""transaction""#),
        ("pools.shop.max_size", "7"),
        ("pools.shop.role", r#""reader""#),
        ("pools.shop.settings", r#"{ search_path = "a, b", timezone = "Europe/Oslo" }"#),
        ("pools.shop.query_timeout", r#""1500ms""#),
        ("pools.shop.acquire_timeout", r#""31536000s""#),
        ("pools.shop.max_lifetime", r#""3600s""#),
        ("pools.my db_ann.max_size", "3"),
        ("pools.my db_ann.mode", r#""transaction""#),
        ("pools.my db_cy.max_size", "4"),
        ("pools.my db_cy.mode", r#""session""#),
        ("users.ann.pools", r#"["my db_ann", "shop"]"#),
        ("users.ann.admin", "true"),
        ("users.cy.admin", r#""read-only""#),
        ("users.bob", "none"),
    ] {
        assert_eq!(at(&config, path), value, "{path}");
    }
    assert_eq!(config["users"]["ann"]["password"].as_str(), Some("it's \\ \"x\""));
    assert!(!text.contains("does not pass"), "{text}");
}

#[test]
fn whatever_is_left_out_is_named() {
    let (_, text) = import(
        "* = host=a\nshop = host=a reserve_pool=3 auth_user=x\n[peers]\n1 = host=b",
        "auth_query = SELECT 1\nlogfile = x\nmade_up = 1\npool_mode = statement\nadmin_users = bob",
    );
    for words in [
        "database *: ",
        "\"shop\": reserve_pool: ",
        "\"shop\": auth_user: ",
        "[peers]",
        "auth_query: ",
        "logfile: ",
        "made_up: ",
        "statement: ",
        "\"bob\": an MD5 hash",
        "admin_users: \"bob\"",
    ] {
        assert!(text.lines().any(|line| line.starts_with("# - ") && line.contains(words)), "{words}\n{text}");
    }
}

#[test]
fn the_result_is_never_more_open() {
    const SHOP: &str = "shop = host=a user=app";
    for (databases, settings, path, value) in [
        (SHOP, "auth_type = trust", "users.cy.password", "\"pw\""),
        (SHOP, "auth_type = hba\nadmin_users = cy", "users.cy", r#"{ password = "pw", pools = [] }"#),
        (SHOP, "auth_type = pam", "users.locked.networks", "[]"),
        (SHOP, "auth_file = absent.txt", "users.locked.networks", "[]"),
        (SHOP, "auth_type = any\nlisten_addr = localhost", "listen.insecure_allow_anyone", "none"),
        (
            SHOP,
            "auth_type = any\nclient_tls_sslmode = verify-ca\nclient_tls_ca_file = ca",
            "users.cy.certificate",
            "\"cy\"",
        ),
        (SHOP, "client_tls_sslmode = verify-full", "users.cy", "none"),
        (SHOP, "client_tls_sslmode = require", "listen.tls.require", "true"),
        (SHOP, "unix_socket_mode = 0770", "listen.address", "[]"),
        ("shop = user=app connect_query='SELECT restrict_me()'", "", "pools.shop", "none"),
        ("shop = user=app connect_query='SET SESSION AUTHORIZATION x'", "", "users.cy.pools", "[]"),
        ("shop = user=app connect_query='SET session_authorization = x'", "", "pools.shop", "none"),
        ("shop = user=app connect_query='SET a = 1 -- b; SET ROLE admin'", "", "pools.shop", "none"),
        ("shop = user=app\n[users]\ncy = max_user_client_connections=2", "", "users.cy.max_clients", "2"),
        (SHOP, "query_timeout = 0.0001", "pools.shop.query_timeout", "\"1ms\""),
        ("shop = host=a", "", "users.cy.pools", r#"["shop_cy"]"#),
        ("shop = host=a\nshop_cy = user=app", "", "users.ann.pools", r#"["shop_ann", "shop_cy_"]"#),
    ] {
        let (config, text) = import(databases, settings);
        assert_eq!(at(&config, path), value, "{text}");
    }
    assert!(import(SHOP, "server_tls_sslmode = verify-ca").1.contains("sslmode=verify-full sslrootcert=system"));
}

#[test]
fn files_from_any_editor_give_the_same_result() {
    let ini = "[databases]\nshop = host=a\n[pgbouncer]\nauth_file = users.txt\n%include more.ini\n";
    let clean = import_as(ini, str::to_owned).unwrap();
    assert!(clean.contains("max_size = 7") && clean.contains("[users.ann]"));
    assert_eq!(import_as(ini, |text| format!("\u{feff}{}\r\n", text.replace('\n', " \r\n"))).unwrap(), clean);
}

#[test]
fn an_error_gives_the_line_and_no_value() {
    for (ini, words) in [
        ("a = hunter2", "main.ini:1: expected a section"),
        ("[databases]", "has no [pgbouncer] section"),
        ("[pgbouncer]\nhunter2", "main.ini:2: expected key = value"),
        ("[pgbouncer]\n%include main.ini", "does one include itself?"),
        ("[pgbouncer]\n%include absent.ini", "cannot read"),
        ("[pgbouncer]\nquery_timeout = 5s", "main.ini:2: query_timeout: expected seconds"),
        ("[pgbouncer]\npool_mode = session ; hunter2", "a comment needs a line of its own"),
        ("[pgbouncer]\nauth_file = more.ini", "more.ini:1: expected \"name\" \"password\""),
        ("[pgbouncer]\n[databases]\na = password='hunter2", "main.ini:3: a: expected a closing quote"),
        ("[pgbouncer]\n[databases]\na = postgres://u:hunter2@h/d?a=b", "main.ini:3: a: expected key=value pairs"),
    ] {
        let error = import_as(ini, str::to_owned).unwrap_err();
        assert!(error.contains(words) && !error.contains("hunter2"), "{ini}: {error}");
    }
}

#[test]
fn usual_spellings_are_understood() {
    let (config, text) = import(
        "shop = user=app password=hun ter2=x connect_query='SET search_path = \'\'app\'\'; SET TIME ZONE \'\'UTC\'\''\n[users]\ncy = pool_mode=session",
        "listen_addr = 0.0.0.0, ::, 127.0.0.1\nunix_socket_dir =",
    );
    assert_eq!(at(&config, "pools.shop.settings"), r#"{ search_path = "app", timezone = "UTC" }"#);
    assert_eq!(at(&config, "listen.address"), r#"["[::]:6432"]"#);
    assert!(
        !text.contains("ter2") && text.contains("1 unknown keys") && text.contains("\"cy\": its pool_mode"),
        "{text}"
    );
}
