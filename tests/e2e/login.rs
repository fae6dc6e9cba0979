//! A client's login.

use std::io::Read;

use crate::support::{
    self,
    comparison::compare,
    pooler::Pooler,
    postgres::{APP_PASSWORD, Postgres},
    tool,
    wire::*,
};

#[test]
fn login_gives_what_the_server_would() {
    compare(|harness| {
        let asked = [
            ("TimeZone", "asia/kolkata"),
            ("DateStyle", "sql"),
            ("application_name", "till"),
            ("options", r"-c search_path=a,\ b"),
        ];
        for parameters in [&[][..], &asked, &asked] {
            harness.note(harness.try_connect(parameters).unwrap().parameters);
        }
        for refused in
            [("database", "nowhere"), ("work_mem", "lots"), ("options", "-c no_such=1"), ("options", "--role=postgres")]
        {
            harness.note(harness.try_connect(&[refused]).unwrap_err());
        }
        // Older servers stop at protocol 3.0.
        let newest = if harness.postgres.sql("SHOW server_version_num").as_str() < "18" { 0 } else { u16::MAX };
        let offers = [(0, "_pq_.new"), (2, "geqo"), (2, "_pq_.new"), (7, "geqo")];
        for (minor, extension) in offers.into_iter().filter(|(minor, _)| *minor <= newest) {
            let mut client = Client::open(harness.port()).unwrap();
            client.send(&[&startup(minor, &[("user", "app"), ("database", "shop"), (extension, "on")])]);
            client.log_in(APP_PASSWORD).unwrap();
            harness.note((client.transcript.iter().find(|line| line.starts_with('v')), client.key.len()));
        }
        let mut client = harness.try_connect(&asked).unwrap();
        harness.take_last_backend("SELECT current_setting('TimeZone'), current_setting('search_path')");
        client.sql("SELECT timestamptz '2031-03-04 05:06+00', current_setting('search_path')");
        [client]
    });
}

#[test]
fn a_known_set_of_parameters_needs_no_backend() {
    let postgres = Postgres::start();
    let pooler = Pooler::for_shop(&postgres, "max_size = 1\nacquire_timeout = '200ms'");
    let mut holder = pooler.connect_with("shop", &[("application_name", "known")]);
    holder.hold_backend();
    assert_eq!(pooler.connect_with("shop", &[("application_name", "known")]).parameters, holder.parameters);
    assert_eq!(pooler.connect("shop").parameters["application_name"], "");
    pooler.try_connect("shop", &[("application_name", "new")]).unwrap_err().assert_error(
        "FATAL",
        "53300",
        "pool exhausted",
    );
}

#[test]
fn encryption_is_declined_and_the_login_goes_on() {
    let postgres = Postgres::start();
    let pooler = Pooler::for_shop(&postgres, "");
    let mut client = Client::open(pooler.port).unwrap();
    for code in [80_877_104u32, 80_877_103] {
        client.send(&[&packet(&[&code.to_be_bytes()])]);
        assert_eq!(client.socket.by_ref().bytes().next().unwrap().unwrap(), b'N');
    }
    client.send(&[&startup(0, &[("user", "anyone"), ("database", "shop")])]);
    client.log_in("").unwrap();
    assert_eq!(client.value("SELECT current_user"), "app");
}

#[test]
fn psql_connects_over_a_unix_socket() {
    let postgres = Postgres::start();
    let sockets = support::folder();
    let listen = |command: &mut std::process::Command| _ = command.arg("--listen").arg(sockets.path());
    let mut pooler = Pooler::launch(&format!("[pools.shop]\n{}", postgres.pool_url()), listen);
    let socket = std::fs::read_dir(sockets.path()).unwrap().next().unwrap().unwrap().path();
    let port = socket.extension().unwrap().to_str().unwrap();
    let answer = support::run(
        tool("psql").args(["-XAt", "-U", "app", "-p", port, "-c", "SELECT 6 * 7", "shop", "-h"]).arg(sockets.path()),
    );
    assert_eq!(answer, "42\n");
    assert!(pooler.stop().success());
    assert!(!socket.exists());
}

#[test]
fn limits_are_refused_with_their_names() {
    let postgres = Postgres::start();
    let pooler = Pooler::start(&format!(
        "[listen]\nmax_clients = 1\nlogin_timeout = '2s'\n[pools.shop]\n{}",
        postgres.pool_url()
    ));
    let first = pooler.connect("shop");
    pooler.try_connect("shop", &[]).unwrap_err().assert_error("FATAL", "53300", "max_clients = 1");
    first.quit();
    pooler.wait_for_metric("clients", &[], 0);
    pooler.connect("shop");

    Client::open(pooler.port).unwrap().receive().assert_error("FATAL", "57014", "login_timeout");
    for length in [0u32, 7, 10_001, u32::MAX] {
        let mut client = Client::open(pooler.port).unwrap();
        client.send(&[&length.to_be_bytes()]);
        client.receive().assert_error("FATAL", "08P01", "length of startup packet");
    }
}
