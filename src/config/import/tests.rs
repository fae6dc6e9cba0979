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
         \"my db\" = dbname=other max_db_connections=9 pool_size=1\n[users]\nann = pool_mode=statement max_user_connections=3",
        "%include more.ini\nlisten_addr = 127.0.0.1, ::1\nlisten_port = 7000\nquery_timeout = 1.5\nquery_wait_timeout = 0\nadmin_users = ann\nstats_users = cy\nmin_pool_size = 2",
    );
    for (path, value) in [
        ("listen.address", r#"["127.0.0.1:7000", "[::1]:7000", "/tmp"]"#),
        ("listen.max_clients", "100"),
        ("pools.shop.url", r#""connect_timeout=15 host=a,b load_balance_hosts=random port=5433 user=cy password=pw""#),
        ("pools.shop.mode", r#""transaction""#),
        ("pools.shop.role", r#""reader""#),
        ("pools.shop.settings", r#"{ search_path = "a, b", timezone = "Europe/Oslo" }"#),
        ("defaults.max_size", "7"),
        ("defaults.mode", r#""session""#),
        ("defaults.query_timeout", r#""1500ms""#),
        ("defaults.acquire_timeout", r#""31536000s""#),
        ("defaults.max_lifetime", r#""3600s""#),
        ("pools.my db.credentials.source", r#""client""#),
        ("pools.my db.max_db_connections", "9"),
        ("pools.my db.min_size", "1"),
        ("pools.my db.users.ann", r#"{ max_user_connections = 3, mode = "statement" }"#),
        ("users.ann.admin", "true"),
        ("users.cy.admin", r#""read-only""#),
        ("users.bob.password", r#""md545f2603610af569b6155c45067268c6b""#),
    ] {
        assert_eq!(at(&config, path), value, "{path}");
    }
    assert_eq!(config["users"]["ann"]["password"].as_str(), Some("it's \\ \"x\""));
    assert!(!text.contains("Not carried over"), "{text}");
}

#[test]
fn whatever_is_left_out_is_named() {
    let (_, text) = import(
        "shop = host=a reserve_pool=3 auth_user=x auth_dbname=absent\n\"a*\" = host=a\n[peers]\n1 = host=b",
        "logfile = x\nmade_up = 1\nadmin_users = dee",
    );
    for words in [
        "\"a*\": left out",
        "\"shop\": reserve_pool: ",
        "auth_dbname: ",
        "[peers]",
        "logfile: ",
        "made_up: ",
        "admin_users: \"dee\"",
    ] {
        assert!(text.lines().any(|line| line.starts_with("# - ") && line.contains(words)), "{words}\n{text}");
    }
}

#[test]
fn the_result_is_never_more_open() {
    const SHOP: &str = "shop = host=a user=app";
    for (databases, settings, path, value) in [
        (SHOP, "auth_type = trust", "users.*", "none"),
        (SHOP, "auth_type = hba\nadmin_users = cy", "access", r#"[{ auth = "reject" }]"#),
        (SHOP, "auth_type = pam", "users", r#"{ locked = { auth = "reject" } }"#),
        (SHOP, "auth_type = ldap\nauth_ldap_options = ldapserver=a made_up=1", "users.*", "none"),
        (SHOP, "auth_file = absent.txt", "users.locked.auth", "\"reject\""),
        (SHOP, "auth_type = scram-sha-256", "users.bob.auth", "\"scram-sha-256\""),
        (SHOP, "auth_type = any\nlisten_addr = localhost", "listen.insecure_allow_anyone", "none"),
        ("a = host=a\n* = host=a user=app", "auth_type = any", "pools", "{}"),
        (SHOP, "client_tls_sslmode = verify-ca\nclient_tls_ca_file = ca", "listen.tls.require_certificate", "true"),
        (SHOP, "client_tls_sslmode = verify-full", "users.cy", "none"),
        (SHOP, "client_tls_sslmode = require", "listen.tls.require", "true"),
        (SHOP, "unix_socket_mode = 0770", "listen.address", "[]"),
        ("shop = connect_query='SELECT restrict_me()'", "", "pools.shop.connect_query", "\"SELECT restrict_me()\""),
        ("shop = connect_query='SET session_authorization = x'", "", "pools.shop.settings", "none"),
        ("shop = connect_query='SET a = 1 -- b; SET ROLE admin'", "", "pools.shop.role", "none"),
        ("shop = user=app\n[users]\ncy = max_user_client_connections=2", "", "users.cy.max_clients", "2"),
        (SHOP, "query_timeout = 0.0001", "defaults.query_timeout", "\"1ms\""),
        ("a = auth_user=cy\nb = host=b", "", "users.*.pools", r#"["a"]"#),
        ("* = auth_user=cy\nb = host=b", "", "users.*.pools", r#"["others"]"#),
        ("* = host=a\nauth = host=b", "auth_user = cy", "pools.auth_.database", "\"*\""),
    ] {
        let (config, text) = import(databases, settings);
        assert_eq!(at(&config, path), value, "{text}");
    }
    assert!(import(SHOP, "server_tls_sslmode = verify-ca").1.contains("sslmode=verify-full sslrootcert=system"));
}

fn rules_of(hba: &str) -> Vec<String> {
    let folder = tempfile::tempdir().unwrap();
    let ini = "[databases]\na = host=a\n[pgbouncer]\nauth_type = hba\nauth_file = users\nauth_hba_file = hba\nauth_ident_file = ident";
    for (name, text) in
        [("ini", ini), ("users", USERS), ("hba", hba), ("ident", "m root ann\nm ops all"), ("names", "ann,\nbob cy")]
    {
        fs::write(folder.path().join(name), text).unwrap();
    }
    let text = from_pgbouncer(&folder.path().join("ini")).unwrap().to_string();
    assert!(!text.contains("does not pass"), "{text}");
    let rules = text.parse::<Table>().unwrap()["access"].as_array().unwrap().clone();
    rules.iter().map(|rule| rule.to_string().replace(['"', ' ', '{', '}'], "")).collect()
}

#[test]
fn an_hba_line_becomes_rules_that_let_in_no_more() {
    for (hba, rules) in [
        (
            "hostssl sameuser, \"all\" @names 10.0.0.0 255.0.0.0 md5 # x",
            &["auth=md5,databases=[user,all],from=[10.0.0.0/8],tls=true,users=[ann,bob]"][..],
        ),
        ("host replication all ::1/128 trust\nlocal all all peer", &["auth=peer,from=unix"]),
        (
            "local all all peer map=m",
            &["auth=peer,from=unix,identities=[root,ops],users=[ann]", "auth=peer,from=unix,identities=[ops]"],
        ),
        ("local all all pam\nlocal all all trust", &["auth=reject,from=unix", "auth=trust,from=unix"]),
        ("hostssl all all ::/0 md5 clientcert=verify-full", &["auth=reject,from=[::/0],tls=true"]),
        ("host all all 127.0.0.5/8 trust\nhost all all 127.0.0.5 255.0.0.0 trust", &["auth=reject"]),
        ("local all ann,+ops trust\nlocal a,samerole all trust\nlocal all all \"trust\"", &["auth=reject"]),
        ("local all \\\nall reject\nlocal all all trust", &["auth=reject"]),
        ("local all all md5 # x \\\nlocal all all reject", &["auth=md5,from=unix", "auth=reject,from=unix"]),
        ("include more\nlocal all all trust", &["auth=reject"]),
        ("local all @absent reject\nlocal all all trust", &["auth=reject"]),
        ("local all \"a reject\nlocal all all trust", &["auth=reject"]),
        (
            "local all all trust\nhost all all ::/0 ldap ldapurl=\"ldaps://h/dc=a,dc=b?cn?sub\"",
            &[
                "auth=trust,from=unix,users=[ann,bob,cy]",
                "auth=reject,from=unix",
                "auth=ldap,from=[::/0],ldap=base=dc=a,dc=b,filter=(cn=user),scope=sub,url=[ldaps://h]",
            ],
        ),
    ] {
        assert_eq!(rules_of(hba), rules, "{hba}");
    }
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
        ("[pgbouncer]\nlisten_addr = 'hunter2'", "main.ini:2: listen_addr: expected addresses or host names, without"),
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
    assert_eq!(at(&config, "listen.address"), r#"["*:6432"]"#);
    assert!(!text.contains("ter2") && text.contains("1 unknown keys"), "{text}");
}

#[test]
fn slips_of_the_hand_are_named() {
    let (_, text) = import("shop = host=a", "pool_mod = transaction\nauth_user = cy ; lookups");
    assert!(
        text.contains("did you mean pool_mode?") && text.contains("auth_user: what looks like a comment"),
        "{text}"
    );
}

#[test]
fn a_shared_port_is_set_up_for_upgrades() {
    assert_eq!(at(&import("shop = host=a", "so_reuseport = 1").0, "listen.on_sigterm"), "\"wait_for_clients\"");
}

#[test]
fn only_a_file_that_asks_for_connections_to_be_logged_gets_an_audit_trail() {
    let settings = ["", "log_connections = 0", "log_connections = 1", "log_connections = 0\nlog_disconnections = 1"];
    let files = settings.map(|settings| at(&import("shop = user=cy", settings).0, "audit.file"));
    assert_eq!(files, ["none", "none", "\"-\"", "\"-\""]);
}
