//! Stops that wait for clients or for servers, and a new process that takes over from an old one.

use std::{
    process::{Command, Stdio},
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use rustix::process::Signal;

use crate::support::{
    certificates::Authority,
    free_port,
    pooler::{PASSWORD, Pooler, users},
    postgres::Postgres,
    run, tool, wait_for,
    wire::{Client, query},
};

/// Starts a process on `port`, whose backends show its `name`.
fn start(postgres: &Postgres, port: u16, name: &str, listen: &str, pool: &str) -> Pooler {
    let config = format!(
        "[listen]\naddress = '127.0.0.1:{port}'\n{listen}\n[http]\naddress = '127.0.0.1:0'\n{}\
         [pools.shop]\n{}\nsettings = {{ app.by = '{name}' }}\n{pool}",
        users(&["shop"]),
        postgres.pool_url()
    );
    let pooler = Pooler::launch_as_configured(&config, |_| {});
    pooler.wait_until_ready();
    pooler
}

fn pgbench(port: u16, sslmode: &str) -> Command {
    let mut command = tool("pgbench");
    command.env("PGPASSWORD", PASSWORD).arg(format!("postgres://app@127.0.0.1:{port}/shop?sslmode={sslmode}"));
    command
}

#[test]
fn pgbench_sees_no_error_through_an_upgrade() {
    let (postgres, port, authority) = (Postgres::start(), free_port(), Authority::new());
    let (cert, key) = authority.issue(authority.folder.path(), "server", "localhost");
    let listen =
        format!("reuse_port = true\non_sigterm = 'wait_for_clients'\ntls = {{ cert = {cert:?}, key = {key:?} }}");
    let mut old = start(&postgres, port, "old", &listen, "acquire_timeout = '30s'");
    run(pgbench(port, "disable").args(["-i", "-q"]));
    let before = old.metric("logins_total", &[]);
    let loads = ["disable", "require"].into_iter().flat_map(|sslmode| {
        [&["-Mprepared", "-R100"][..], &["-C", "-S"]].map(|kind| {
            pgbench(port, sslmode)
                .args(["-n", "-c4", "-T8"])
                .args(kind)
                .stdout(Stdio::piped())
                .stderr(Stdio::piped())
                .spawn()
                .unwrap()
        })
    });
    let loads: Vec<_> = loads.collect();
    wait_for("the load", || old.metric("logins_total", &[]) > before + 60.0 && old.metric("clients", &[]) >= 8.0);
    let new = start(&postgres, port, "new", &listen, "acquire_timeout = '30s'");
    old.process.signal(Signal::TERM);
    for load in loads {
        let output = load.wait_with_output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    }
    assert!(old.exit_status().success());
    assert!(new.metric("logins_total", &[]) > 0.0 && !old.log().contains("login failed"));
}

#[test]
fn no_connection_is_lost_as_the_port_changes_hands() {
    let (postgres, port, is_over) = (Postgres::start(), free_port(), AtomicBool::new(false));
    let config = format!(
        "[listen]\naddress = '127.0.0.1:{port}'\nreuse_port = true\non_sigterm = 'wait_for_clients'\n\
         [http]\naddress = '127.0.0.1:{}'\n[pools.shop]\n{}",
        free_port(),
        postgres.pool_url()
    );
    let launch = || Pooler::launch_as_configured(&config, |_| {});
    let mut old = launch();
    let sockets = || {
        let listening = format!("0100007F:{port:04X} 00000000:0000 0A");
        std::fs::read_to_string("/proc/net/tcp").unwrap().matches(&listening).count()
    };
    let connect = || Client::try_connect(port, &[("user", "app"), ("database", "shop")], "").unwrap();
    thread::scope(|scope| {
        let _end = crate::support::OnDrop(|| is_over.store(true, Ordering::Relaxed));
        scope.spawn(|| {
            while !is_over.load(Ordering::Relaxed) {
                assert_eq!(connect().value("SELECT 1"), "1");
            }
        });
        for _ in 0..3 {
            let (last_client, new) = (connect(), launch());
            assert!(sockets() <= 1, "each process has a queue of its own");
            old.process.signal(Signal::TERM);
            wait_for("only the new process to answer probes", || (0..20).all(|_| new.try_get("/readyz") == Some(200)));
            drop(last_client);
            assert!(std::mem::replace(&mut old, new).exit_status().success());
        }
    });
}

#[test]
fn the_old_process_serves_its_clients_shrinks_and_gets_their_cancels() {
    let (postgres, port) = (Postgres::start(), free_port());
    let mut old = start(&postgres, port, "old", "reuse_port = true", "min_size = 4");
    let (mut console, mut clients) = (old.console(), [0; 2].map(|_| old.connect("shop")));
    old.wait_for_metric("pool_connections", &["idle"], 4);
    let new = start(&postgres, port, "new", "reuse_port = true", "");
    console.value("SHUTDOWN WAIT_FOR_CLIENTS");
    wait_for("the old pool to shrink", || old.metric("pool_connections", &[]) <= 2.0);
    assert!((0..20).all(|_| new.connect("shop").value("SHOW app.by") == "new"));
    assert_eq!(old.get("/readyz").0, 503);

    clients[0].send(&[&query("SELECT pg_sleep(60)")]);
    postgres.wait_until_running("SELECT pg_sleep(60)");
    clients[0].cancel();
    clients[0].until(b'Z').iter().find(|reply| reply.tag == b'E').unwrap().assert_error(
        "ERROR",
        "57014",
        "user request",
    );
    for mut client in clients {
        assert_eq!(client.value("SHOW app.by"), "old");
        client.quit();
    }
    assert!(old.exit_status().success());
}

#[test]
fn the_wait_ends_at_its_deadline_or_at_a_plain_stop() {
    let postgres = Postgres::start();
    for (listen, second) in [("drain_timeout = '1s'", None), ("", Some(Signal::INT))] {
        let mut pooler = start(&postgres, free_port(), "only", listen, "");
        let mut client = pooler.connect("shop");
        pooler.console().value("SHUTDOWN WAIT_FOR_CLIENTS");
        wait_for("the port to close", || Client::open(pooler.port).is_err());
        second.into_iter().for_each(|signal| pooler.process.signal(signal));
        client.receive().assert_error("FATAL", "57P01", "shutting down");
        assert!(pooler.exit_status().success());
    }
}

#[test]
fn wait_for_servers_keeps_only_the_clients_that_hold_a_backend() {
    let postgres = Postgres::start();
    let mut pooler =
        start(&postgres, free_port(), "only", "", "max_size = 2\nacquire_timeout = '1h'\nmode = 'session'");
    let [mut session, mut open, mut idle, mut waiting] = [0; 4].map(|_| pooler.connect("shop"));
    session.value("SELECT 1");
    open.value("BEGIN");
    waiting.send(&[&query("SELECT 1")]);
    pooler.wait_for_metric("pool_waiting_clients", &[], 1);
    pooler.console().value("SHUTDOWN WAIT_FOR_SERVERS");
    for client in [&mut idle, &mut waiting] {
        client.receive().assert_error("FATAL", "57P01", "shutting down");
    }
    assert!(Client::open(pooler.port).is_err());
    assert_eq!([open.value("COMMIT; SELECT 2"), open.value("SELECT 2"), session.value("SELECT 2")], ["2"; 3]);
    drop((session, open));
    assert!(pooler.exit_status().success());
}
