//! Counts what the relay thread allocates. It has a binary of its own because it replaces the allocator.

#[allow(dead_code, reason = "shared with the end-to-end tests")]
#[path = "e2e/support/mod.rs"]
mod support;

use std::{
    alloc::System,
    fs,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use leasepool::{Config, Endpoint, Pooler};
use support::{
    folder,
    mysql::Mysql,
    mysql_wire::{self, Command, Flags, Login, execute, numbers},
    pooler::any_ports,
    postgres::Postgres,
    wire::{Client, SYNC, call, extended, parse, query},
};
use tracking_allocator::{AllocationGroupId, AllocationRegistry, AllocationTracker, Allocator};

#[global_allocator]
static ALLOCATOR: Allocator<System> = Allocator::system();

struct RelayAllocations(Arc<AtomicUsize>);

impl AllocationTracker for RelayAllocations {
    fn allocated(&self, _: usize, _: usize, _: usize, _: AllocationGroupId) {
        if std::thread::current().name() == Some("relay") {
            self.0.fetch_add(1, Relaxed);
        }
    }

    fn deallocated(&self, _: usize, _: usize, _: usize, _: AllocationGroupId, _: AllocationGroupId) {}
}

/// Every client's request is sent while the first holds the only backend, so that the others queue.
fn run_round(clients: &mut [Client], request: &[u8]) {
    clients[0].sql("BEGIN");
    clients[0].sql("SELECT 1");
    clients.iter_mut().for_each(|client| client.send(&[request]));
    for (index, client) in clients.iter_mut().enumerate() {
        assert!(client.until(b'Z').iter().any(|reply| reply.tag == b'D'));
        if index == 0 {
            client.sql("COMMIT");
        }
    }
}

/// Buffers allocate when they are first used, and timing decides when that is.
fn is_steady(count: &AtomicUsize, mut round: impl FnMut()) -> bool {
    (0..5).any(|_| {
        let before = count.load(Relaxed);
        (0..200).for_each(|_| round());
        count.load(Relaxed) == before
    })
}

fn check_postgres(port: u16, count: &AtomicUsize) {
    let mut clients = [(); 4].map(|()| Client::try_connect(port, &[("user", "shop")], "").unwrap());
    clients.iter_mut().for_each(|client| drop(client.batch(&[&parse("named", "SELECT $1::int")])));
    assert!(count.load(Relaxed) > 0, "logins allocate, so the counter is not counting");

    let long = format!("SELECT $1::int, {} 'and a string'", "pg_catalog.abs(-1) AS \"a column\", ".repeat(20));
    for (kind, request) in [
        ("simple", query("SELECT 1")),
        ("long", query(long.replace("$1", "1"))),
        ("rows", query("SELECT repeat('x', 100) FROM generate_series(1, 50)")),
        ("extended", [&extended(&long, &["1"]), SYNC].concat()),
        ("prepared", [&call("named", &["1"]), SYNC].concat()),
    ] {
        assert!(is_steady(count, || run_round(&mut clients, &request)), "{kind} queries allocate");
    }
    let mut run = |sql| drop(clients[1].batch(&[&extended(sql, &[])]));
    let round = || ["BEGIN READ ONLY", "SELECT 1", "COMMIT", "", "BEGIN", "ROLLBACK"].into_iter().for_each(&mut run);
    assert!(is_steady(count, round), "what leasepool answers itself allocates");
}

fn check_mysql(port: u16, count: &AtomicUsize) {
    let logins = [Flags::empty(), Flags::CLIENT_DEPRECATE_EOF].map(|flags| Login {
        flags,
        database: "mysql_shop",
        ..Login::APP
    });
    let mut clients = logins.map(|login| mysql_wire::Client::at_port(port, login).unwrap());
    for client in &mut clients {
        let id = client.prepare("SELECT ?").unwrap();
        client.run(Command::COM_STMT_EXECUTE, execute(id, false, &numbers(&[1], true)));
    }
    for (command, argument) in [
        (Command::COM_QUERY, b"SELECT 'a string', `n` FROM (SELECT 1 n UNION SELECT 2) t".to_vec()),
        (Command::COM_STMT_EXECUTE, execute(1, false, &numbers(&[1], false))),
    ] {
        let round = || {
            clients[0].sql("BEGIN");
            clients[0].sql("SELECT 1");
            clients.iter_mut().for_each(|client| client.send(command, &argument));
            assert!(!clients[0].next_reply().rows.is_empty());
            clients[0].sql("COMMIT");
            assert!(!clients[1].next_reply().rows.is_empty());
        };
        assert!(is_steady(count, round), "{command:?} allocates");
    }
}

#[test]
fn the_steady_relay_path_allocates_nothing() {
    let (postgres, mysql, folder) = (Postgres::start(), Mysql::start(), folder());
    let path = folder.path().join("leasepool.toml");
    // No deadline may fall within the test: the pool's timer does allocate.
    let keys = "max_size = 1\nacquire_timeout = '1h'\nvalidation_interval = '1h'\ncheck_after = '1h'\n";
    // TLS allocates for each record.
    let mysql_pool =
        mysql.pool().replace("pools.shop", "pools.mysql_shop").replace("/shop'", "/shop?ssl-mode=DISABLED'");
    fs::write(&path, format!("[pools.shop]\n{}\n{keys}{mysql_pool}{keys}", postgres.pool_url())).unwrap();

    let pooler = Pooler::bind(Config::load(&path, &any_ports()).unwrap(), 1.try_into().unwrap()).unwrap();
    let endpoints = [pooler.endpoints().unwrap(), pooler.mysql_endpoints()].concat();
    let [Endpoint::Tcp(address), Endpoint::Tcp(mysql_address)] = endpoints[..] else { panic!("not two TCP addresses") };
    let (stop, stops) = tokio::sync::mpsc::channel(1);
    let running = std::thread::spawn(|| pooler.run(stops));

    let count = Arc::new(AtomicUsize::new(0));
    AllocationRegistry::set_global_tracker(RelayAllocations(count.clone())).unwrap();
    AllocationRegistry::enable_tracking();
    check_postgres(address.port(), &count);
    check_mysql(mysql_address.port(), &count);
    AllocationRegistry::disable_tracking();
    stop.blocking_send(()).unwrap();
    running.join().unwrap().unwrap();
}
