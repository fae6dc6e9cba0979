//! Clients' logins: plugins, TLS, users, databases and COM_CHANGE_USER.

use std::process::Command;

use crate::support::{
    certificates::Authority,
    mysql::{Mysql, mysql_tool, own_tool},
    mysql_wire::{Client, Login, NATIVE, SHA2},
    pooler::{PASSWORD, Pooler, users},
    postgres::Postgres,
    wait_for,
};

#[test]
fn users_log_in_with_either_plugin_and_reach_only_their_pools() {
    let (server, postgres) = (Mysql::start(), Postgres::start());
    let more = format!(
        "{}[pools.pg]\ndatabase = 'shop'\n{}\n{}\
         [users.both]\npassword = '{PASSWORD}'\npools = ['shop', 'other']\nmax_clients = 1\n\
         [users.far]\npassword = '{PASSWORD}'\npools = ['shop']\nnetworks = ['192.0.2.0/24']\n",
        server.pool().replace("shop", "other"),
        postgres.pool_url(),
        users(&["shop", "pg"]),
    );
    let pooler = server.pooler(&more);
    let refusal = |login: Login| pooler.try_mysql(login).err().unwrap();
    for plugin in [SHA2, NATIVE, "sha256_password"] {
        let login = Login { plugin, ..Login::APP };
        assert_eq!(pooler.try_mysql(login).unwrap().sql("SELECT DATABASE()"), "shop");
        for wrong in [Login { password: "wrong", ..login }, Login { password: "", ..login }] {
            assert_eq!(refusal(wrong).1, "password authentication failed for user \"app\"");
        }
        assert_eq!(["nobody", "far"].map(|user| refusal(Login { user, ..login }).0), [1045; 2]);
    }
    assert_eq!(pooler.connect("shop").value("SELECT current_database()"), "shop");
    assert_eq!(refusal(Login { database: "other", ..Login::APP }).0, 1049);
    assert!(refusal(Login { user: "both", database: "", ..Login::APP }).1.contains("several pools"));

    let mut client = pooler.try_mysql(Login { database: "", ..Login::APP }).unwrap();
    assert_eq!(client.version, server.direct(Login::APP).version);
    assert_eq!(client.sql("SET @a = 1; SELECT DATABASE()"), "NULL");
    client.change_user(Login { user: "both", database: "other", collation: 8, ..Login::APP }).unwrap();
    assert_eq!(client.sql("SELECT DATABASE(), @@character_set_client, @a"), "other|latin1|NULL");
    assert_eq!(refusal(Login { user: "both", ..Login::APP }).0, 1040);
    assert_eq!(client.change_user(Login { password: "wrong", ..Login::APP }).unwrap_err().0, 1045);
    assert_eq!(client.error("SELECT 1").0, 0);
}

fn answer(mut client: Command, pooler: &Pooler, arguments: &[&str]) -> String {
    client.args(["-h127.0.0.1", &format!("-P{}", pooler.mysql_port()), "-Ne", "SELECT 'welcome'", "shop"]);
    let output = client.args(arguments).output().unwrap();
    String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
}

#[test]
fn a_verifier_or_a_certificate_is_checked_over_tls() {
    let (server, authority) = (Mysql::start(), Authority::new());
    let files = authority.folder.path();
    let [(cert, key), (own_cert, own_key)] = ["localhost", "billing"].map(|name| authority.issue(files, name, name));
    let (verifier, socket) = (postgres_protocol::password::scram_sha_256(b"hashed-pw"), files.join("mysql.sock"));
    let config = format!(
        "{}[listen]\naddress = '127.0.0.1:0'\nmysql_address = ['127.0.0.1:0', {socket:?}]\n\
         tls = {{ cert = {cert:?}, key = {key:?}, client_ca = {:?}, require = true }}\n[http]\naddress = '127.0.0.1:0'\n{}\
         [users.hashed]\npassword = '{verifier}'\npools = ['shop']\n[users.billing]\ncertificate = 'billing'\npools = ['shop']\n",
        server.pool(),
        authority.file,
        users(&["shop"]),
    );
    let pooler = Pooler::launch_as_configured(&config, |_| {});
    wait_for("passwords and a backend", || pooler.get("/readyz").0 == 200);
    let identity = [format!("--ssl-cert={}", own_cert.display()), format!("--ssl-key={}", own_key.display())];
    for client in [own_tool, mysql_tool] {
        for (arguments, expected) in [
            (&["-uapp", &format!("-p{PASSWORD}")][..], "welcome"),
            (&["-uhashed", "-phashed-pw"], "welcome"),
            (&["-uhashed", "-pwrong"], "1045"),
            (&["-uhashed", &format!("-p{verifier}")], "1045"),
            (&["-ubilling", &identity[0], &identity[1]], "welcome"),
            (&["-ubilling"], "1045"),
        ] {
            let answer = answer(client("mysql"), &pooler, arguments);
            assert!(answer.contains(expected), "{arguments:?}: {answer}");
        }
    }
    assert_eq!(pooler.try_mysql(Login::APP).err().unwrap().0, 3159);
    let hashed = Login { user: "hashed", password: "hashed-pw", plugin: NATIVE, ..Login::APP };
    assert_eq!(Client::at_socket(&socket, hashed).unwrap().sql("SELECT 1"), "1");
}
