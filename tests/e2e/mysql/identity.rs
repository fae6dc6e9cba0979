//! Tokens, PROXY headers and the audit trail, for MariaDB's and MySQL's clients.

use std::{io::Write, net::TcpStream};

use serde_json::json;

use crate::{
    proxy_protocol::header_of,
    support::{
        WAIT_TIMEOUT,
        audit::{AUDIT, fields},
        certificates::Authority,
        mysql::{Mysql, mysql_tool, own_tool},
        mysql_wire::{Client, Login, NATIVE, SHA2},
        pooler::{PASSWORD, Pooler},
        tokens::{Issuer, TEAM_CLAIMS},
    },
    tokens::GRANTS,
};

#[test]
fn a_token_logs_in_with_any_plugin_and_one_team_cannot_kill_another() {
    let (server, authority, issuer) = (Mysql::start(), Authority::new(), Issuer::with_key_id("one"));
    let (cert, key) = authority.issue(authority.folder.path(), "server", "localhost");
    let pooler = Pooler::start(&format!(
        "[listen]\ntls = {{ cert = {cert:?}, key = {key:?} }}\n{}{AUDIT}{}",
        server.pool().replace("pools.shop", "pools.'team_*'"),
        issuer.user(GRANTS, TEAM_CLAIMS)
    ));
    let (large, bank) =
        (issuer.token_with("shop:web", json!({ "pad": "x".repeat(16 * 1024) })), issuer.token("bank:web"));
    let login = Login { user: "pod", password: &large, database: "team_shop", ..Login::APP };
    let refusal = |login: Login| pooler.try_mysql(login).err().unwrap();
    let [mut first, mut second] = [SHA2, NATIVE].map(|plugin| pooler.try_mysql(Login { plugin, ..login }).unwrap());
    assert_eq!(refusal(Login { database: "team_bank", ..login }).0, 1049);
    for (token, cause) in issuer.bad_tokens("shop:web") {
        assert_eq!(
            refusal(Login { password: &token, ..login }).1,
            "password authentication failed for user \"pod\"",
            "{cause}"
        );
    }
    second.sql(&format!("KILL QUERY {}", first.id));
    second.change_user(Login { password: &bank, database: "team_bank", ..login }).unwrap();
    assert_eq!(second.error(&format!("KILL {}", first.id)).0, 1095);
    assert_eq!(first.sql("SELECT 1"), "1");
    let subjects = fields(&pooler.audited("login", 3), "subject pool");
    assert_eq!(subjects[1..], ["system:serviceaccount:shop:web team_shop", "system:serviceaccount:bank:web team_bank"]);

    let clear = ["--enable-cleartext-plugin", "--default-auth=mysql_clear_password"];
    for (client, options) in [
        (own_tool as fn(&str) -> _, &["--ssl-ca", authority.file.to_str().unwrap()][..]),
        (mysql_tool, &["--default-auth=mysql_native_password"]),
        (mysql_tool, &clear),
        (mysql_tool, &[clear[0], "--ssl-mode=DISABLED"]),
    ] {
        let mut client = client("mysql");
        client.args([
            "-h127.0.0.1",
            &format!("-P{}", pooler.mysql_port()),
            "-upod",
            "-Ne",
            "SELECT 'welcome'",
            "team_shop",
        ]);
        let output = client.args(options).env("MYSQL_PWD", &large).output().unwrap();
        assert_eq!(output.stdout, b"welcome\n", "{options:?}: {}", output.stderr.escape_ascii());
    }
}

#[test]
fn a_proxied_client_is_judged_and_audited_by_its_own_address() {
    let server = Mysql::start();
    let config = |balancer: &str| {
        format!(
            "[listen]\nproxy_protocol = '{balancer}'\n{}{AUDIT}transactions = true\n\
             [users.app]\npassword = '{PASSWORD}'\npools = ['shop']\nnetworks = '192.0.2.0/24'\n",
            server.pool()
        )
    };
    let pooler = Pooler::start(&config("127.0.0.1"));
    let log_in = |address| {
        let mut socket = TcpStream::connect(("127.0.0.1", pooler.mysql_port())).unwrap();
        socket.set_read_timeout(Some(WAIT_TIMEOUT)).and(socket.write_all(&header_of(address))).unwrap();
        Client::log_in(Box::new(socket), Login::APP)
    };
    let mut client = log_in("192.0.2.7").unwrap();
    ["BEGIN", "SELECT 1", "COMMIT"].into_iter().for_each(|sql| drop(client.sql(sql)));
    let backend = server.sql("SELECT id FROM information_schema.processlist WHERE user = 'app'");
    let lines = [pooler.audited("lease_used", 1), pooler.audited("transaction", 1)].concat();
    assert_eq!(fields(&lines, "address database_user backend_pid"), vec![format!("192.0.2.7:4711 app {backend}"); 2]);
    assert_eq!(log_in("198.51.100.1").err().unwrap().0, 1045);
    assert!(log_in("nonsense").err().unwrap().1.contains("PROXY header is malformed"));

    pooler.reload(&config("10.0.0.0/8"));
    assert!(log_in("192.0.2.7").err().unwrap().1.contains("listen.proxy_protocol"));
    assert_eq!(fields(&pooler.audited("refusal", 3), "user reason"), ["app network", "null proxy", "null proxy"]);
}
