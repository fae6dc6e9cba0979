//! What clients cost while they do nothing, and what a bulk transfer costs the others.

use std::{
    io::Read,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    thread,
};

use rustix::process::{Resource, getrlimit, setrlimit};

use crate::support::{pooler::Pooler, postgres::Postgres, wait_for, wire::query};

#[test]
fn an_idle_client_takes_under_two_kibibytes() {
    const CLIENTS: usize = 2000;
    let mut descriptors = getrlimit(Resource::Nofile);
    descriptors.current = descriptors.maximum;
    setrlimit(Resource::Nofile, descriptors).unwrap();
    let postgres = Postgres::start();
    let pooler = Pooler::for_shop(&postgres, "");
    let connect = |count| {
        let mut clients: Vec<_> = (0..count).map(|_| pooler.connect("shop")).collect();
        clients.iter_mut().for_each(|client| assert_eq!(client.value("SELECT 1"), "1"));
        clients
    };
    let _first = connect(500);
    let before = pooler.kilobytes("RssAnon:");
    let _more = connect(CLIENTS);
    let grown = pooler.kilobytes("RssAnon:") - before;
    assert!(grown < 2 * CLIENTS, "{grown} KiB for {CLIENTS} clients");
}

#[test]
fn small_queries_go_on_beside_an_endless_copy() {
    let postgres = Postgres::start();
    let pooler = Pooler::for_shop(&postgres, "");
    let (mut bulk, mut small) = (pooler.connect("shop"), pooler.connect("shop"));
    bulk.send(&[&query("COPY (SELECT repeat('x', 100000), generate_series(1, 1000000000)) TO STDOUT")]);
    bulk.until(b'd');
    let (is_done, copied) = (AtomicBool::new(false), AtomicUsize::new(0));
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut sink = vec![0; 1 << 20];
            while !is_done.load(Relaxed) {
                copied.fetch_add(bulk.socket.read(&mut sink).unwrap(), Relaxed);
            }
        });
        let ask = |number| {
            let before = copied.load(Relaxed);
            wait_for("the COPY to go on", || copied.load(Relaxed) > before + (1 << 20));
            small.try_value(&format!("SELECT {number}")).ok()
        };
        // The reader must be told to stop even if a wait fails.
        let answers = catch_unwind(AssertUnwindSafe(|| (0..100).map(ask).collect::<Vec<_>>()));
        is_done.store(true, Relaxed);
        assert_eq!(answers.unwrap(), (0..100).map(|number| Some(number.to_string())).collect::<Vec<_>>());
    });
    assert!(pooler.peak_memory() < 64, "the COPY was buffered");
}
