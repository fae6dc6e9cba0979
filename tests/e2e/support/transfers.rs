//! Clients that move money between accounts of the pool `orders`, whatever befalls them, and the audit afterwards.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use fastrand::Rng;

use super::{
    pooler::{PASSWORD, Pooler},
    postgres::Postgres,
    wait_for,
    wire::*,
};

const CLIENTS: u64 = 8;
const ACCOUNTS: u32 = 20;
/// No key, so that a transfer which ran twice would show.
const TABLES: &str = "CREATE TABLE accounts AS SELECT n AS id, 0 AS balance FROM generate_series(1, 20) n; \
    CREATE TABLE transfers (id bigint, payer int, payee int, amount int, client text DEFAULT current_setting('app.client'))";
const PAY: &str = "UPDATE accounts SET balance = balance + $2 WHERE id = $1";
const MISMATCHES: &str = "SELECT count(*) FROM accounts a WHERE balance <> \
    (SELECT coalesce(sum(amount * ((payee = a.id)::int - (payer = a.id)::int)), 0) FROM transfers)";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Fate {
    Committed,
    NeverCommitted,
    /// The COMMIT went out, and no answer came.
    Unknown,
}

#[derive(Default)]
struct Books {
    is_over: AtomicBool,
    commits: AtomicU64,
    fates: Mutex<BTreeMap<u64, Fate>>,
}

pub struct Transfers {
    books: Arc<Books>,
    clients: Vec<JoinHandle<()>>,
}

impl Transfers {
    pub fn start(pooler: &Pooler, seed: u64) -> Self {
        pooler.connect("orders").value(TABLES);
        let (books, port) = (Arc::new(Books::default()), pooler.port);
        let spawn = |number| {
            let books = books.clone();
            thread::spawn(move || work(port, number, &books, Rng::with_seed(seed * CLIENTS + number)))
        };
        Self { clients: (0..CLIENTS).map(spawn).collect(), books }
    }

    #[track_caller]
    pub fn wait_for_commits(&self, more: u64) {
        let wanted = self.books.commits.load(Ordering::Relaxed) + more;
        wait_for("more commits", || self.books.commits.load(Ordering::Relaxed) >= wanted);
    }

    /// Checks the books against the server, and returns how many commits were acknowledged.
    pub fn finish(mut self, postgres: &Postgres) -> u64 {
        self.books.is_over.store(true, Ordering::Relaxed);
        self.clients.drain(..).for_each(|client| client.join().unwrap());
        let (mut auditor, mut fates) = (postgres.superuser("orders"), self.books.fates.lock().unwrap());
        for id in auditor.value("SELECT id FROM transfers").lines() {
            let fate = fates.remove(&id.parse().unwrap());
            assert!(
                matches!(fate, Some(Fate::Committed | Fate::Unknown)),
                "transfer {id} is there twice, or had failed"
            );
        }
        assert_eq!(fates.iter().find(|(_, fate)| **fate == Fate::Committed), None, "an acknowledged commit is lost");
        assert_eq!(auditor.value(MISMATCHES), "0");
        assert_eq!(
            auditor.value(&format!("SELECT count(*) FROM transfers WHERE client <> (id % {CLIENTS})::text")),
            "0"
        );
        self.books.commits.load(Ordering::Relaxed)
    }
}

impl Drop for Transfers {
    fn drop(&mut self) {
        self.books.is_over.store(true, Ordering::Relaxed);
    }
}

fn work(port: u16, number: u64, books: &Books, mut rng: Rng) {
    let (mut connection, mut id) = (None, number);
    while !books.is_over.load(Ordering::Relaxed) {
        thread::sleep(Duration::from_millis(rng.u64(..40)));
        let Some(mut client) = connection.take().or_else(|| connect(port, number)) else { continue };
        id += CLIENTS;
        let fate = transfer(&mut client, id, &mut rng);
        books.fates.lock().unwrap().insert(id, fate);
        client.transcript.clear();
        if fate == Fate::Committed {
            books.commits.fetch_add(1, Ordering::Relaxed);
            connection = Some(client);
        }
    }
}

fn connect(port: u16, number: u64) -> Option<Client> {
    let mut client = Client::try_connect(port, &[("user", "app"), ("database", "orders")], PASSWORD).ok()?;
    client.try_value(&format!("SET app.client = {number}")).ok()?;
    first_column(client.batch(&[&parse("pay", PAY)])).ok().map(|_| client)
}

fn transfer(client: &mut Client, id: u64, rng: &mut Rng) -> Fate {
    // In the order of their ids, so that no two transfers deadlock.
    let payer = rng.u32(1..ACCOUNTS);
    let (payee, amount) = (rng.u32(payer + 1..=ACCOUNTS), rng.i32(-50..50));
    let pay =
        |account: u32, amount: i32| [call("pay", &[&account.to_string(), &amount.to_string()]), SYNC.to_vec()].concat();
    let record = query(format!("INSERT INTO transfers VALUES ({id}, {payer}, {payee}, {amount})"));
    for (step, request) in
        [query("BEGIN"), pay(payer, -amount), pay(payee, amount), record, query("COMMIT")].iter().enumerate()
    {
        client.send(&[request]);
        let vanishes = rng.u16(..500) == 0;
        if vanishes || first_column(client.until(b'Z')).inspect_err(assert_is_outage).is_err() {
            return if step == 4 { Fate::Unknown } else { Fate::NeverCommitted };
        }
    }
    Fate::Committed
}

/// A lost statement or setting would be the pooler's fault.
fn assert_is_outage(error: &Reply) {
    assert!(error.tag == 0 || ["08006", "53300", "57P01"].contains(&&*error.field('C')), "{error:?}");
}
