//! How backends log in: plugins, TLS, sockets, failover, and never getting the host blocked.

use std::{
    io,
    net::{SocketAddr, TcpListener, TcpStream},
    thread,
};

use socket2::{Domain, Socket, Type};

use crate::support::{
    certificates::Authority,
    mysql::{Mysql, is_mariadb},
    mysql_wire::{Client, Login},
    pooler::{Pooler, check},
    postgres::APP_PASSWORD,
    wait_for,
};

/// Returns what `check --connect` says of a pool with this URL.
fn verdict(url: &str) -> String {
    let output = check(&format!("[pools.shop]\nurl = 'mysql://{url}'"), &["--connect"]);
    String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
}

fn tls_options(authority: &Authority) -> Vec<String> {
    let (cert, key) = authority.issue(authority.folder.path(), "server", "localhost");
    [("cert", cert), ("key", key), ("ca", authority.file.clone())]
        .map(|(name, file)| format!("--ssl-{name}={}", file.display()))
        .into()
}

#[test]
fn each_plugin_and_each_ssl_mode_works() {
    let (authority, stranger) = (Authority::new(), Authority::new());
    let server = Mysql::start_with(&tls_options(&authority).iter().map(String::as_str).collect::<Vec<_>>());
    let (cert, key) = authority.issue(authority.folder.path(), "client", "client");
    let plugin = if is_mariadb() { "VIA ed25519 USING PASSWORD('p w')" } else { "WITH caching_sha2_password BY 'p w'" };
    for (user, requirement) in
        [("rsa", ""), ("keyed", ""), ("tls", "REQUIRE SSL"), ("local", ""), ("cert", "REQUIRE X509")]
    {
        server.sql(&format!("CREATE USER `{user}` IDENTIFIED {plugin} {requirement}; GRANT ALL ON shop.* TO `{user}`"));
    }
    let (ca, other_ca, welcome) = (authority.file.display(), stranger.file.display(), "ok    pool shop: backend login");
    let known_key = format!("&server-public-key-path={}", server.file("data/public_key.pem").display());
    for (user, host, options, expected) in [
        ("rsa", "127.0.0.1", "ssl-mode=disabled".to_owned(), welcome),
        ("rsa", "127.0.0.1", "ssl-mode=DISABLED".into(), welcome),
        ("keyed", "127.0.0.1", format!("ssl-mode=DISABLED{}", if is_mariadb() { "" } else { &known_key }), welcome),
        ("tls", "127.0.0.1", "ssl-mode=DISABLED".into(), "Access denied"),
        ("tls", "127.0.0.1", String::new(), welcome),
        ("tls", "127.0.0.1", format!("ssl-ca={ca}"), welcome),
        ("tls", "127.0.0.1", format!("ssl-ca={other_ca}"), "invalid peer certificate"),
        ("tls", "localhost", format!("ssl-mode=VERIFY_IDENTITY&ssl-ca={ca}"), welcome),
        ("tls", "127.0.0.1", format!("ssl-mode=VERIFY_IDENTITY&ssl-ca={ca}"), "not valid for name"),
        ("tls", "127.0.0.1", "ssl-mode=VERIFY_CA".into(), "needs ssl-ca"),
        ("cert", "127.0.0.1", String::new(), "Access denied"),
        ("cert", "127.0.0.1", format!("ssl-cert={}&ssl-key={}", cert.display(), key.display()), welcome),
        ("local", "localhost", format!("socket={}", server.file("socket").display()), welcome),
    ] {
        let verdict = verdict(&format!("{user}:p%20w@{host}:{}/shop?{options}", server.port));
        assert!(verdict.contains(expected), "{user} with {options}: {verdict}");
    }
    let pooler = Pooler::start(&format!(
        "[pools.shop]\nurl = 'mysql://rsa:p%20w@127.0.0.1:{}/shop?ssl-mode=DISABLED'",
        server.port
    ));
    assert_eq!(pooler.try_mysql(Login { database: "", ..Login::APP }).unwrap().sql("SELECT DATABASE()"), "NULL");
}

/// Forwards connections so that the server sees them come from 127.0.0.2, since it never blocks 127.0.0.1.
fn from_another_host(target: u16) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
            socket.bind(&SocketAddr::from(([127, 0, 0, 2], 0)).into()).unwrap();
            socket.connect(&SocketAddr::from(([127, 0, 0, 1], target)).into()).ok();
            let server = TcpStream::from(socket);
            for (mut from, mut to) in [(client.try_clone().unwrap(), server.try_clone().unwrap()), (server, client)] {
                thread::spawn(move || (io::copy(&mut from, &mut to), to.shutdown(std::net::Shutdown::Write)));
            }
        }
    });
    port
}

#[test]
fn no_failure_and_no_check_gets_the_host_blocked() {
    let (authority, stranger) = (Authority::new(), Authority::new());
    let options = [tls_options(&authority), vec!["--max-connect-errors=2".into()]].concat();
    let server = Mysql::start_with(&options.iter().map(String::as_str).collect::<Vec<_>>());
    let port = from_another_host(server.port);
    let is_blocked =
        || Client::at_port(port, Login { password: "wrong", ..Login::APP }).is_err_and(|error| error.0 == 1129);

    let place = format!("127.0.0.1:{port}/shop");
    for _ in 0..4 {
        assert!(
            verdict(&format!("app:{APP_PASSWORD}@{place}?ssl-ca={}", stranger.file.display())).contains("certificate")
        );
        assert!(verdict(&format!("app:wrong@{place}")).contains("Access denied"));
    }
    // A pool that gets no credentials, and one whose server has the wrong role, both keep trying.
    let pooler = Pooler::launch(
        &format!(
            "[pools.shop]\nurl = 'mysql://app:{APP_PASSWORD}@{place}?target_session_attrs=read-only'\n\
             [pools.orders]\nurl = 'mysql://{place}'\ncredentials = {{ source = 'vault', path = 'any' }}\n\
             [vault]\naddress = 'http://127.0.0.1:{}'\nauth = {{ method = 'token', token = 'any' }}",
            crate::support::free_port()
        ),
        |_| {},
    );
    for pool in ["shop", "orders"] {
        wait_for("failed connects", || pooler.metric("connect_failures_total", &[pool]) >= 3.0);
    }
    drop(pooler);
    assert!(!is_blocked());

    wait_for("bare connections to block the host", || TcpStream::connect(("127.0.0.1", port)).is_ok() && is_blocked());
}

#[test]
fn the_pool_follows_the_server_that_is_not_read_only() {
    let [first, second] = [(); 2].map(|()| Mysql::start());
    first.sql("CREATE TABLE shop.t (n INT); SET GLOBAL read_only = ON");
    second.sql("CREATE TABLE shop.t (n INT)");
    let url = format!("mysql://app:{APP_PASSWORD}@127.0.0.1:{},127.0.0.1:{}/shop", first.port, second.port);
    let pooler = Pooler::start(&format!(
        "[pools.shop]\nurl = '{url}'\n[pools.session]\nurl = '{url}'\nmode = 'session'\nmax_size = 1"
    ));
    let mut clients = ["shop", "session"].map(|database| pooler.try_mysql(Login { database, ..Login::APP }).unwrap());
    for client in &mut clients {
        assert_eq!(
            client.sql("SET time_zone = '+04:00'; INSERT INTO t VALUES (1); SELECT @@port"),
            second.port.to_string()
        );
    }
    second.sql("SET GLOBAL read_only = ON");
    first.sql("SET GLOBAL read_only = OFF");
    wait_for("the pool to move", || clients[0].sql("SELECT @@port") == first.port.to_string());
    // Nothing is asked on a session's backend, so its first write finds the change.
    assert_eq!(clients[1].error("INSERT INTO t VALUES (2)").0, 1290);
    for client in &mut clients {
        assert_eq!(
            client.sql("INSERT INTO t VALUES (2); SELECT @@port, @@time_zone"),
            format!("{}|+04:00", first.port)
        );
    }
}
