//! Clients and servers that misbehave cost bounded memory, and leave everyone else served.

use std::{
    io::{Read, Write},
    net::{Shutdown, TcpListener},
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use fastrand::Rng;
use rustix::process::{Pid, Resource, Rlimit, prlimit};

use crate::support::{pooler::Pooler, postgres::Postgres, tool, wait_for, wire::*};

const MAX_MEMORY: usize = 64;

fn damage(rng: &mut Rng, mut bytes: Vec<u8>) -> Vec<u8> {
    for _ in 0..rng.usize(1..4) {
        let index = rng.usize(..bytes.len());
        match rng.u8(..4) {
            0 => bytes[index] = [0, 1, 0x3F, 0x7F, 0xFF][rng.usize(..5)],
            1 => bytes.insert(index, rng.u8(..)),
            2 => bytes.truncate(index + 1),
            _ => bytes[index] = rng.u8(..),
        }
    }
    bytes
}

fn send_and_read_to_end(mut client: Client, bytes: &[u8]) {
    client.send(&[bytes]);
    client.socket.get_ref().shutdown(Shutdown::Write).ok();
    client.socket.read_to_end(&mut Vec::new()).ok();
}

#[test]
fn thousands_of_damaged_packets_before_and_after_login() {
    let postgres = Postgres::start();
    let pool = format!("[pools.shop]\n{}\nmin_size = 4\nmax_size = 4\nacquire_timeout = '30s'\n", postgres.pool_url());
    let (open, guarded) =
        (Pooler::start(&pool), Pooler::start(&format!("{pool}[users.web]\npassword = 'p'\npools = ['shop']")));
    let mut rng = Rng::with_seed(1);
    let first = b"n,,n=,r=nonce";
    let login = [
        startup(0, &[("user", "web"), ("database", "shop"), ("options", "-c a.b=1")]),
        message(b'p', &[b"SCRAM-SHA-256\0", &(first.len() as u32).to_be_bytes(), first]),
        message(b'p', &[b"c=biws,r=nonce,p=", &[b'A'; 43], b"="]),
    ];
    for _ in 0..3000 {
        send_and_read_to_end(Client::open(guarded.port).unwrap(), &damage(&mut rng, login.concat()));
    }
    let requests = [
        query("SET a.b = 1"),
        parse("s", "SELECT $1"),
        call("s", &["1"]),
        describe('S', "s"),
        close('S', "s"),
        copy_data("1"),
    ];
    for _ in 0..2000 {
        let request = requests[rng.usize(..requests.len())].clone();
        send_and_read_to_end(open.connect("shop"), &[&damage(&mut rng, request), SYNC, TERMINATE].concat());
    }
    assert_eq!(open.connect("shop").value("SELECT coalesce(current_setting('a.b', true), '')"), "");
    assert_eq!(guarded.log_in("web", "p", "shop").unwrap().value("SELECT 1"), "1");
    assert!(open.peak_memory() < MAX_MEMORY && guarded.peak_memory() < MAX_MEMORY);
    open.wait_for_metric("pool_connections", &["in_use"], 0);
}

#[test]
fn a_client_that_stops_reading_or_writing_loses_its_backend() {
    let postgres = Postgres::start();
    let pooler = Pooler::start(&format!(
        "[listen]\nstall_timeout = '2s'\n[pools.shop]\n{}\nmax_size = 1\nacquire_timeout = '30s'",
        postgres.pool_url()
    ));
    let mut other = pooler.connect("shop");
    let two_gigabytes = query("SELECT repeat('x', 1000000) FROM generate_series(1, 2000)");
    let long = query(" ".repeat(1 << 20));
    for (words, cause) in [
        (two_gigabytes, "reading"),
        (parse("", "SELECT 1"), "in the middle"),
        (query("CREATE TABLE t (); COPY t FROM STDIN"), "in the middle"),
        (long[..500_000].to_vec(), "in the middle"),
        ([&query("BEGIN; SELECT 1")[..], b"Q\0"].concat(), "in the middle"),
    ] {
        let mut stalled = pooler.connect("shop");
        stalled.send(&[&words]);
        pooler.wait_for_metric("pool_connections", &["in_use"], 1);
        let ended = pooler.logged("ended a client").len();
        assert_eq!(other.value("SELECT 1"), "1");
        wait_for("the reason", || {
            pooler.logged("ended a client").get(ended).is_some_and(|line| line["error"].to_string().contains(cause))
        });
    }
    // A client that is only slow, or idle in a transaction, is left alone.
    other.value("BEGIN; SELECT pg_sleep(2.5)");
    other.value("COMMIT");

    other.send(&[&parse("", "SELECT 1"), &COPY_DONE.repeat(1_000_000)]);
    assert_eq!(first_column(other.batch(&[&call("", &[])])).unwrap(), "1");

    // Replies that need no backend do not pile up either.
    let mut flooder = pooler.connect("shop").socket.into_inner();
    flooder.set_write_timeout(Some(std::time::Duration::from_secs(2))).unwrap();
    assert!((0..200).any(|_| flooder.write_all(&SYNC.repeat(200_000)).is_err()));
    assert!(pooler.peak_memory() < MAX_MEMORY);
}

#[test]
fn a_flood_of_failing_logins_does_not_hold_up_those_already_in() {
    let postgres = Postgres::start();
    let pooler = Pooler::start(&format!(
        "[listen]\nmax_pending_logins = 50\nlogin_timeout = '1h'\n[pools.shop]\n{}\n[users.web]\npassword = 'p'\npools = ['shop']",
        postgres.pool_url()
    ));
    let mut inside = pooler.log_in("web", "p", "shop").unwrap();
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                while !is_over.load(Ordering::Relaxed) {
                    pooler.log_in("web", "wrong", "shop").unwrap_err();
                }
            });
        }
        wait_for("the flood", || pooler.metric("login_failures_total", &[]) > 20.0);
        let served = (0..2000).all(|_| inside.try_value("SELECT 1").is_ok());
        is_over.store(true, Ordering::Relaxed);
        assert!(served);
    });

    pooler.wait_for_metric("pending_logins", &[], 0);
    let silent: Vec<_> = (0..50).map(|_| Client::open(pooler.port).unwrap()).collect();
    pooler.wait_for_metric("pending_logins", &[], 50);
    let refused = tool("psql").args(["-Xw", &pooler.url("shop")]).output().unwrap();
    assert!(String::from_utf8(refused.stderr).unwrap().contains("max_pending_logins = 50"));
    assert_eq!(inside.value("SELECT 1"), "1");
    drop(silent);
    wait_for("room", || pooler.log_in("web", "p", "shop").is_ok());
}

#[test]
fn running_out_of_descriptors_neither_spins_nor_crashes() {
    let postgres = Postgres::start();
    let pooler = Pooler::start(&format!(
        "[listen]\nmax_clients = 1000000\nmax_pending_logins = 1000000\n[pools.shop]\n{}",
        postgres.pool_url()
    ));
    let pid = Pid::from_child(&pooler.process.child);
    let mut inside = pooler.connect("shop");
    let raised = prlimit(Some(pid), Resource::Nofile, Rlimit { current: Some(40), maximum: Some(40) }).unwrap();
    assert_eq!(raised.current, raised.maximum);
    assert_eq!(pooler.log().contains("too few file descriptors"), raised.current < Some(2_000_168));

    let connections: Vec<_> = (0..60).map(|_| Client::open(pooler.port).unwrap()).collect();
    wait_for("the shortage", || !pooler.logged("cannot accept a client").is_empty());
    let cpu_ticks = || {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", pid.as_raw_nonzero())).unwrap();
        stat.split(' ').skip(13).take(2).map(|ticks| ticks.parse::<u64>().unwrap()).sum::<u64>()
    };
    let before = cpu_ticks();
    inside.value("SELECT pg_sleep(2)");
    assert!(cpu_ticks() - before < 20, "it spins");
    drop(connections);
    wait_for("room", || pooler.try_connect("shop", &[]).is_ok_and(|mut client| client.value("SELECT 1") == "1"));
}

#[test]
fn silent_http_connections_are_bounded_and_keep_nobody_out() {
    let postgres = Postgres::start();
    let pooler = Pooler::for_shop(&postgres, "");
    let _silent: Vec<_> = (0..200).map(|_| std::net::TcpStream::connect(&pooler.http).unwrap()).collect();
    assert_eq!(pooler.get("/healthz").0, 200);
    assert!(std::fs::read_dir(format!("/proc/{}/fd", pooler.process.child.id())).unwrap().count() < 64);
}

#[test]
fn client_text_stays_text_in_our_sql_and_in_the_log() {
    let postgres = Postgres::start();
    let pooler = Pooler::for_shop(&postgres, "max_size = 1");
    let injection = "'; DROP TABLE items; -- \\ $$ \"";
    let mut other = pooler.connect("shop");
    other.value("CREATE TABLE items ()");
    let mut client = pooler.connect_with("shop", &[("application_name", injection), ("app.note", injection)]);
    other.value("TABLE items");
    assert_eq!(client.value("SHOW application_name; SHOW app.note; TABLE items"), format!("{injection}\n{injection}"));
    pooler.try_connect("shop", &[(injection, "1")]).unwrap_err().assert_error(
        "FATAL",
        "42704",
        &injection.to_lowercase(),
    );

    let config = pooler.folder.path().join("leasepool.toml");
    let mut command = crate::support::pooler::binary();
    let port = crate::support::free_port();
    command.args(["run", "--http", "127.0.0.1:0", "--listen", &format!("127.0.0.1:{port}"), "--config"]).arg(config);
    let log = pooler.folder.path().join("text log");
    let _as_text = crate::support::Process::spawn(
        command.stderr(std::fs::File::create(&log).unwrap()),
        rustix::process::Signal::KILL,
    );
    wait_for("a logged login", || {
        Client::try_connect(port, &[("user", "a"), ("database", "x\nFORGED \u{1b}[0m")], "").unwrap_err();
        std::fs::read_to_string(&log).unwrap().contains("FORGED")
    });
    assert!(
        !std::fs::read_to_string(&log)
            .unwrap()
            .lines()
            .any(|line| line.starts_with("FORGED") || line.contains('\u{1b}'))
    );
}

#[test]
fn a_servers_bytes_are_not_trusted_either() {
    let fake_server = TcpListener::bind("127.0.0.1:0").unwrap();
    let config = format!(
        "[pools.shop]\nurl = 'postgres://app:pw@{}/shop?sslmode=disable'\nmax_size = 1\ncheck_after = '1h'\n\
         harmless_routines = ['*']",
        fake_server.local_addr().unwrap()
    );
    let pooler = Pooler::launch(&config, |_| {});
    let (ok, ready) = (message(b'R', &[&[0; 4]]), message(b'Z', &[b"I"]));
    let accept = |words: &[&[u8]]| loop {
        let (mut socket, mut start) = (fake_server.accept().unwrap().0, [0; 8]);
        // A cancel for the last connection may come first.
        if socket.read_exact(&mut start).is_ok() && start[4..] == [0, 3, 0, 0] {
            socket.write_all(&words.concat()).unwrap();
            return socket;
        }
    };
    let skips_scram_proof: [&[u8]; 3] = [&message(b'R', &[&[0, 0, 0, 10], b"SCRAM-SHA-256\0\0"]), &ok, &ready];
    let logins: [&[&[u8]]; 4] =
        [&[b"R\x3f\xff\xff\xff"], &[b"HTTP/1.1 400"], &[&message(b'E', &[b"M"])], &skips_scram_proof];
    for (count, words) in (1..).zip(logins) {
        let _socket = accept(words);
        wait_for("the failure", || pooler.metric("connect_failures_total", &[]) >= f64::from(count));
    }
    for reply in [&b"Z\0\0\0\x04"[..], b"2\0\0\0\x04", b"D\xff\xff\xff\xff", b"S\0\0\0\x05x"] {
        let mut socket = accept(&[&ok, &ready]);
        // The pool's own requests end with a Sync, and the client's query does not.
        let (mut responder, ready, mut received) = (socket.try_clone().unwrap(), ready.clone(), [0; 4096]);
        std::thread::spawn(move || {
            while let Ok(count @ 1..) = responder.read(&mut received) {
                if received[..count].ends_with(SYNC) {
                    responder.write_all(&ready).ok();
                }
            }
            responder.shutdown(Shutdown::Both).ok();
        });
        pooler.wait_for_metric("pool_connections", &["idle"], 1);
        let mut client = pooler.connect("shop");
        client.send(&[&query("SELECT 1")]);
        pooler.wait_for_metric("pool_connections", &["in_use"], 1);
        socket.write_all(reply).unwrap();
        client.receive().assert_error("FATAL", "08006", "");
    }
    assert!(pooler.peak_memory() < MAX_MEMORY);
}
