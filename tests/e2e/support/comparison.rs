//! Runs a scenario against PostgreSQL directly and then through leasepool, and asserts that the replies are equal.

use std::cell::RefCell;

use super::{
    pooler::Pooler,
    postgres::{APP_PASSWORD, Postgres},
    wire::{Client, Reply},
};

pub struct Harness<'a> {
    pub postgres: &'a Postgres,
    pooler: Option<&'a Pooler>,
    /// The client that `take_last_backend` left in a transaction, so that it keeps its backend.
    blocker: RefCell<Option<Client>>,
    notes: RefCell<Vec<String>>,
}

/// Runs the scenario both ways. It returns the clients whose transcripts are compared.
pub fn compare<const N: usize>(scenario: impl Fn(&Harness) -> [Client; N]) {
    let postgres = Postgres::start();
    let run_scenario = |pooler| {
        let harness = Harness { postgres: &postgres, pooler, blocker: RefCell::default(), notes: RefCell::default() };
        let mut lines = scenario(&harness).map(Client::quit).concat();
        lines.append(&mut harness.notes.borrow_mut());
        lines
    };
    let direct = run_scenario(None);
    assert!(direct.len() > 1, "the scene recorded nothing");
    postgres.sql("DROP DATABASE shop WITH (FORCE)");
    postgres.sql("CREATE DATABASE shop OWNER app");
    let pooler = Pooler::for_shop(&postgres, "max_size = 5");
    let pooled = run_scenario(Some(&pooler));
    if let Some(index) = (0..direct.len().max(pooled.len())).find(|index| direct.get(*index) != pooled.get(*index)) {
        let around =
            |lines: &[String]| lines.iter().skip(index.saturating_sub(6)).take(10).cloned().collect::<Vec<_>>();
        panic!("reply {index} differs\ndirect: {:#?}\npooled: {:#?}", around(&direct), around(&pooled));
    }
}

impl Harness<'_> {
    pub fn port(&self) -> u16 {
        self.pooler.map_or(self.postgres.port, |pooler| pooler.port)
    }

    pub fn try_connect(&self, parameters: &[(&str, &str)]) -> Result<Client, Reply> {
        Client::try_connect(self.port(), &[&[("user", "app"), ("database", "shop")], parameters].concat(), APP_PASSWORD)
    }

    pub fn connect(&self) -> Client {
        self.try_connect(&[]).unwrap()
    }

    /// Runs SQL as `app` on a direct connection.
    pub fn direct_sql(&self, sql: &str) -> String {
        self.postgres.superuser("shop").value(&format!("SET ROLE app; {sql}"))
    }

    pub fn note(&self, fact: impl std::fmt::Debug) {
        self.notes.borrow_mut().push(format!("{fact:?}"));
    }

    /// Checks that no client holds a backend, though listeners share one. Another client then takes the last used
    /// backend, records what `sql` sees there, and keeps it. The next request therefore gets a different backend.
    #[track_caller]
    pub fn take_last_backend(&self, sql: &str) {
        self.take_last_backend_with_pins(&[], sql);
    }

    /// Like [`take_last_backend`](Self::take_last_backend), while backends are pinned for these reasons.
    #[track_caller]
    pub fn take_last_backend_with_pins(&self, pins: &[&str], sql: &str) {
        if let Some(pooler) = self.pooler {
            pooler.wait_for_metric("pinned_connections", &[], pins.len());
            pins.iter().for_each(|reason| {
                assert!(pooler.metric("pinned_connections", &[reason]) > 0.0, "no pin for {reason}")
            });
            pooler.wait_for_metric(
                "pool_connections",
                &["in_use"],
                pins.len()
                    + usize::from(self.blocker.borrow().is_some())
                    + usize::from(pooler.metric("listening_clients", &[]) > 0.0),
            );
            pooler.wait_for_metric("pool_connections", &["checking"], 0);
        }
        let mut other = self.connect();
        other.value("BEGIN");
        // Rolling back to the savepoint releases table locks.
        other.value("SAVEPOINT look");
        self.note(other.sql(sql));
        other.value("ROLLBACK TO look");
        if let Some(mut previous) = self.blocker.replace(Some(other)) {
            previous.value("COMMIT");
            previous.quit();
        }
    }
}
