use std::time::Duration;

use super::*;
use crate::{
    credentials::vault::{SecretText, VaultAuth},
    net::tls::{Roots, Verify},
};

const POOL: &str = "[pools.shop]\nurl = 'postgres://app:hunter2@db/shop'\n";
const VAULT_POOL: &str =
    "[pools.shop]\nurl = 'postgres://db'\ncredentials = { source = 'vault', path = '/v1/database/creds/shop/' }\n";

fn parse(text: &str, variables: &[(&str, &str)]) -> Result<Config, String> {
    let variable =
        |name: &str| variables.iter().find(|(known, _)| *known == name).map(|(_, value)| (*value).to_owned());
    let environment = Environment { folder: Path::new("/etc/leasepool"), variable: &variable };
    Config::parse(text, &Overrides::default(), &environment)
        .map_err(|error| error.locate(Path::new("f"), text).to_string())
}

#[test]
fn only_a_url_is_required() {
    let config = parse(POOL, &[]).unwrap();
    let limits = &config.pools[0].settings.limits;
    assert_eq!((limits.min_size, limits.max_size, limits.max_waiters), (1, 20, 1000));
    assert_eq!(
        (limits.acquire_timeout, limits.max_lifetime),
        (Duration::from_secs(5), Some(Duration::from_secs(1800)))
    );
    assert_eq!(
        (config.pools[0].profile.database.as_str(), config.http.address.to_string().as_str()),
        ("shop", "127.0.0.1:9432")
    );
    assert!(config.vault.is_none() && !format!("{config:?}").contains("hunter2"));
}

#[test]
fn debug_output_has_no_value_of_a_setting() {
    let shown = format!("{:?}", parse(&format!("{POOL}settings.app.key = 'hunter2'"), &[]).unwrap());
    assert!(shown.contains("app.key") && !shown.contains("hunter2"), "{shown}");
}

#[test]
fn a_file_from_any_editor_gives_the_same_config() {
    let folder = tempfile::tempdir().unwrap();
    let load = |bytes: &[u8]| {
        std::fs::write(folder.path().join("f"), bytes).unwrap();
        Config::load(&folder.path().join("f"), &Overrides::default()).map(|config| format!("{config:?}"))
    };
    assert_eq!(
        load(format!("\u{feff}{}", POOL.replace('\n', "\r\n")).as_bytes()).unwrap(),
        load(POOL.as_bytes()).unwrap()
    );
    assert!(load(b"\xff\xfe[\0p\0").unwrap_err().to_string().contains("UTF-8"));
}

#[test]
fn errors_give_the_line_the_key_and_the_fix_and_never_a_value() {
    let pool = |line: &str| format!("{POOL}{line}");
    let auth = |keys: &str| format!("{VAULT_POOL}[vault]\nauth = {{ {keys} }}");
    for (text, expected) in [
        (String::new(), "f:1: pools: there is no pool; add [pools.NAME]"),
        ("\n[pools.shop]".into(), "f:2: pools.shop.url: is required"),
        ("[pool.shop]".into(), "f:1: pool: unknown key; did you mean `pools`?"),
        (
            "[pools]\nurl = 'postgres://app:hunter2@db'".into(),
            "f:2: pools.url: expected a table, such as [pools.orders]",
        ),
        ("[pools.shop]\nurl = postgres://app:hunter2@db".into(), "f:2: url: not valid TOML"),
        ("[pools.shop]\nurl = 'postgres://db/shop'".into(), "f:2: pools.shop.url: no user name is given"),
        (pool("zzz = 'hunter2'"), "f:3: pools.shop.zzz: unknown key; expected one of `url`"),
        (pool("max_size = 'hunter2, expected hunter2'"), "f:3: pools.shop.max_size: expected a whole number"),
        (pool("budget = { name = 'a', connections = 1 }"), "f:3: pools.shop.budget.connections: "),
        (
            pool("budget = { name = 'a', connections = 9 }").replace("@db", "@db1,db2"),
            "f:3: pools.shop.budget: a budget is kept on one server",
        ),
        (pool("[listen]\npeers = 'replicas'"), "f:4: listen.peers: expected a name with a port"),
        (pool("url = 'again'"), "f:3: url: not valid TOML: duplicate key"),
        (POOL.replace("/shop'", "/shop?sslrootcert=ca.crt'"), "f:2: pools.shop.url: cannot read /etc/leasepool/ca.crt"),
        (
            pool("credentials = { source = 'file', path = 'postgres://a:hunter2@b' }"),
            "credentials.path: expected the path of a file",
        ),
        (
            pool("[listen]\ntls = { cert = '-----BEGIN hunter2', key = 'b' }"),
            "f:4: listen.tls: expected the path of a file",
        ),
        (pool("[users.web]\npassword_file = 'hunter2'"), "f:4: users.web.password_file: cannot read that file"),
        (POOL.replace("/shop'", "/shop?sslmode=require&sslrootcert=system'"), "needs sslmode=verify-full"),
        (pool("max_size = -1"), "f:3: pools.shop.max_size: expected a whole number"),
        (pool("max_size = 0"), "f:3: pools.shop.max_size: must be from 1 to 10000"),
        (pool("min_size = 21"), "f:3: pools.shop.min_size: is above max_size (20)"),
        (pool("mode = 'hunter2'"), "f:3: pools.shop.mode: expected one of `transaction`, `session`, `statement`"),
        (pool("idle_timeout = 600"), "f:3: pools.shop.idle_timeout: expected a duration"),
        (pool("acquire_timeout = '9999999years'"), "f:3: pools.shop.acquire_timeout: expected a duration"),
        (pool("settings.app.list = ['hunter2']"), "f:3: pools.shop.settings.app.list: expected a string"),
        (pool("credentials = { source = 'vault' }"), "f:3: pools.shop.credentials: add the key `path`"),
        (
            pool("credentials = { source = 'vault', path = 'a/../b' }"),
            "f:3: pools.shop.credentials.path: expected a path",
        ),
        (
            pool("[pools.other]\nurl = 'user=a'\ndatabase = 'shop'"),
            "pools.shop.database: pool `other` has the same database",
        ),
        (pool("[listen]\naddress = ['[::1]:1', '0.0.0.0:1']"), "f:4: listen.address: anyone who can reach"),
        (pool("[listen]\naddress = 6432"), "f:4: listen.address: expected a string"),
        (pool("[users.web]\npools = ['shop']"), "f:3: users.web.password: give password"),
        (pool("[users.web]\npassword = 1234"), "f:4: users.web.password: expected a string"),
        (
            pool("[users.web]\npassword = 'SCRAM-SHA-256$4096:hunter2'"),
            "f:4: users.web.password: it starts like a SCRAM verifier",
        ),
        (pool("[users.web]\npassword = 'hunter2'\npassword_env = 'A'"), "f:3: users.web: give only one of"),
        (pool("[users.web]\npassword_env = 'hunter2'"), "f:4: users.web.password_env: that variable is not set"),
        (
            pool("[users.web]\npassword = 'hunter2'\npools = ['shp']"),
            "f:5: users.web.pools: one of these is not a pool; did you mean `shop`?",
        ),
        (pool("[users.web]\npassword = 'hunter2'\nnetworks = ['10/8']"), "f:5: users.web.networks: expected addresses"),
        (pool("[users.web]\ncertificate = 'web'"), "f:4: users.web.certificate: needs `client_ca`"),
        (pool("[listen]\ntls = { cert = 'a', key = 'b' }"), "f:4: listen.tls: cannot read /etc/leasepool/a"),
        (
            pool(
                "[pools.b]\nurl = 'user=a'\ndatabase = 'shop'\n[users.web]\npassword = 'hunter2'\npools = ['shop', 'b']",
            ),
            "f:8: users.web.pools: `shop` and `b` have the same database",
        ),
        (VAULT_POOL.into(), "vault.auth.token: there is no Vault login"),
        (auth("secret_id = 'hunter2'"), "f:5: vault.auth.secret_id: does not go with this `method`"),
        (auth("method = 'approle', secret_id = 'hunter2'"), "f:5: vault.auth.role_id: is required"),
        (auth("token = \"hunter2\\nhunter2\""), "f:5: vault.auth.token: a Vault credential is empty, or not one line"),
    ] {
        let error = parse(&text, &[]).unwrap_err();
        assert!(error.contains(expected) && !error.contains("hunter2"), "{text}\n{error}");
    }
}

#[test]
fn vault_variables_fill_in_what_the_file_leaves_out() {
    let variables = [
        ("VAULT_ADDR", "http://ignored"),
        ("VAULT_AGENT_ADDR", "http://agent:8100"),
        ("VAULT_TOKEN", "t"),
        ("VAULT_NAMESPACE", "team"),
        ("VAULT_CLIENT_TIMEOUT", "7"),
        ("VAULT_SKIP_VERIFY", "False"),
    ];
    let config = parse(VAULT_POOL, &variables).unwrap();
    assert_eq!(
        config.pools[0].credentials,
        CredentialsConfig::Vault { path: "database/creds/shop".into(), vault: None }
    );
    let vault = config.vault.unwrap();
    assert_eq!(
        (vault.address.as_str(), vault.namespace.as_deref(), vault.timeout.as_secs()),
        ("http://agent:8100/", Some("team"), 7)
    );
    assert_eq!(vault.verify, Verify::ChainAndName(Roots::System, None));

    let vault = parse(&format!("{VAULT_POOL}[vault]\naddress = 'https://own'\nauth.token_file = 'token'"), &variables)
        .unwrap()
        .vault
        .unwrap();
    assert_eq!(vault.address.as_str(), "https://own/");
    assert!(
        matches!(vault.auth, VaultAuth::Token(SecretText::File(path)) if path == Path::new("/etc/leasepool/token"))
    );
    assert!(
        parse(VAULT_POOL, &[("VAULT_SKIP_VERIFY", "no")])
            .unwrap_err()
            .contains("VAULT_SKIP_VERIFY must be true or false")
    );
}

#[test]
fn a_remote_address_needs_users_or_the_override() {
    for allowance in ["insecure_allow_anyone = true", "[users.web]\npassword = 'p'"] {
        assert!(
            !parse(&format!("{POOL}[listen]\naddress = '0.0.0.0:1'\n{allowance}"), &[]).unwrap().listen.addresses[0]
                .is_local()
        );
    }
}

#[test]
fn words_may_be_in_any_case() {
    let text = format!(
        "{VAULT_POOL}mode = 'Session'\nisolation = 'STRICT'\n[vault]\nauth = {{ method = 'AppRole', role_id = 'a' }}"
    );
    let [mixed, plain] = [text.replace("'vault'", "'Vault'"), text.to_lowercase()]
        .map(|text| format!("{:?}", parse(&text, &[]).unwrap()));
    assert!(mixed == plain && plain.contains("mode: Session"), "{mixed}");
}
