//! Clients that keep moving money between accounts of the pool `orders` through any failure, and a final check.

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
    database::{Database, Teller},
    pooler::Pooler,
    wait_for,
};

const CLIENTS: u64 = 8;
const ACCOUNTS: u32 = 20;
const MISMATCHES: &str = "SELECT count(*) FROM accounts a WHERE balance <> \
    (SELECT coalesce(sum(amount * CASE a.id WHEN payee THEN 1 WHEN payer THEN -1 ELSE 0 END), 0) FROM transfers)";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Outcome {
    Committed,
    NeverCommitted,
    /// The COMMIT went out, and no answer came.
    Unknown,
}

#[derive(Default)]
struct Shared {
    is_over: AtomicBool,
    commits: AtomicU64,
    outcomes: Mutex<BTreeMap<u64, Outcome>>,
}

pub struct Transfers {
    shared: Arc<Shared>,
    clients: Vec<JoinHandle<()>>,
}

impl Transfers {
    pub fn start<D: Database>(database: &D, pooler: &Pooler, seed: u64) -> Self {
        database.value(D::TABLES);
        let (shared, port) = (Arc::new(Shared::default()), D::port_of(pooler));
        let spawn = |number| {
            let shared = shared.clone();
            thread::spawn(move || {
                run_client::<D::Teller>(port, number, &shared, Rng::with_seed(seed * CLIENTS + number))
            })
        };
        Self { clients: (0..CLIENTS).map(spawn).collect(), shared }
    }

    #[track_caller]
    pub fn wait_for_commits(&self, more: u64) {
        let wanted = self.shared.commits.load(Ordering::Relaxed) + more;
        wait_for("more commits", || self.shared.commits.load(Ordering::Relaxed) >= wanted);
    }

    /// Checks the recorded outcomes against the server, and returns how many commits were acknowledged.
    pub fn finish(mut self, database: &impl Database) -> u64 {
        self.shared.is_over.store(true, Ordering::Relaxed);
        self.clients.drain(..).for_each(|client| client.join().unwrap());
        let mut outcomes = self.shared.outcomes.lock().unwrap();
        for id in database.value("SELECT id FROM transfers").lines() {
            let outcome = outcomes.remove(&id.parse().unwrap());
            assert!(
                matches!(outcome, Some(Outcome::Committed | Outcome::Unknown)),
                "transfer {id} is there twice, or had failed"
            );
        }
        assert_eq!(
            outcomes.iter().find(|(_, outcome)| **outcome == Outcome::Committed),
            None,
            "an acknowledged commit is lost"
        );
        assert_eq!(database.value(MISMATCHES), "0");
        assert_eq!(database.value(&format!("SELECT count(*) FROM transfers WHERE client <> id % {CLIENTS}")), "0");
        self.shared.commits.load(Ordering::Relaxed)
    }
}

impl Drop for Transfers {
    fn drop(&mut self) {
        self.shared.is_over.store(true, Ordering::Relaxed);
    }
}

fn run_client<T: Teller>(port: u16, number: u64, shared: &Shared, mut rng: Rng) {
    let (mut connection, mut id) = (None, number);
    while !shared.is_over.load(Ordering::Relaxed) {
        thread::sleep(Duration::from_millis(rng.u64(..40)));
        let Some(mut client) = connection.take().or_else(|| T::connect(port, number)) else { continue };
        id += CLIENTS;
        let outcome = transfer(&mut client, id, &mut rng);
        shared.outcomes.lock().unwrap().insert(id, outcome);
        if outcome == Outcome::Committed {
            shared.commits.fetch_add(1, Ordering::Relaxed);
            connection = Some(client);
        }
    }
}

fn transfer(client: &mut impl Teller, id: u64, rng: &mut Rng) -> Outcome {
    // Accounts are updated in the order of their ids, so that no two transfers deadlock.
    let payer = rng.u32(1..ACCOUNTS);
    let (payee, amount) = (rng.u32(payer + 1..=ACCOUNTS), rng.i32(-50..50));
    let record = format!("INSERT INTO transfers (id, payer, payee, amount) VALUES ({id}, {payer}, {payee}, {amount})");
    for (step, sql) in ["BEGIN", "", "", &record, "COMMIT"].into_iter().enumerate() {
        let outcome = match step {
            // Now and then a client vanishes with a request under way.
            _ if rng.u16(..500) == 0 => {
                client.send(sql);
                None
            }
            1 => client.pay(payer, -amount),
            2 => client.pay(payee, amount),
            _ => client.run(sql),
        };
        if outcome.is_none() {
            return if step == 4 { Outcome::Unknown } else { Outcome::NeverCommitted };
        }
    }
    Outcome::Committed
}
