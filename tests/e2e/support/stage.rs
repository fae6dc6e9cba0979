//! Plays one scene against PostgreSQL itself and then through leasepool, and demands the same replies.

use std::cell::RefCell;

use super::{
    pooler::Pooler,
    postgres::{APP_PASSWORD, Postgres},
    wire::{Client, Reply},
};

pub struct Stage<'a> {
    pub postgres: &'a Postgres,
    pooler: Option<&'a Pooler>,
    /// Sits in a transaction on the backend that it took last.
    squatter: RefCell<Option<Client>>,
    notes: RefCell<Vec<String>>,
}

/// The scene returns the clients whose transcripts count.
pub fn compare<const N: usize>(scene: impl Fn(&Stage) -> [Client; N]) {
    let postgres = Postgres::start();
    let play = |pooler| {
        let stage = Stage { postgres: &postgres, pooler, squatter: RefCell::default(), notes: RefCell::default() };
        let mut lines = scene(&stage).map(Client::quit).concat();
        lines.append(&mut stage.notes.borrow_mut());
        lines
    };
    let direct = play(None);
    assert!(direct.len() > 1, "the scene recorded nothing");
    postgres.sql("DROP DATABASE shop WITH (FORCE)");
    postgres.sql("CREATE DATABASE shop OWNER app");
    let pooler = Pooler::for_shop(&postgres, "max_size = 5");
    let pooled = play(Some(&pooler));
    if let Some(place) = (0..direct.len().max(pooled.len())).find(|place| direct.get(*place) != pooled.get(*place)) {
        let around =
            |lines: &[String]| lines.iter().skip(place.saturating_sub(6)).take(10).cloned().collect::<Vec<_>>();
        panic!("reply {place} differs\ndirect: {:#?}\npooled: {:#?}", around(&direct), around(&pooled));
    }
}

impl Stage<'_> {
    pub fn port(&self) -> u16 {
        self.pooler.map_or(self.postgres.port, |pooler| pooler.port)
    }

    pub fn try_connect(&self, parameters: &[(&str, &str)]) -> Result<Client, Reply> {
        Client::try_connect(self.port(), &[&[("user", "app"), ("database", "shop")], parameters].concat(), APP_PASSWORD)
    }

    pub fn connect(&self) -> Client {
        self.try_connect(&[]).unwrap()
    }

    /// Runs SQL past the pooler, as `app`.
    pub fn aside(&self, sql: &str) -> String {
        self.postgres.superuser("shop").value(&format!("SET ROLE app; {sql}"))
    }

    pub fn note(&self, fact: impl std::fmt::Debug) {
        self.notes.borrow_mut().push(format!("{fact:?}"));
    }

    /// Checks that no client holds a backend. Then a stranger takes the one last used, and shows what
    /// `sql` sees there. Whoever comes next gets another backend.
    #[track_caller]
    pub fn displace(&self, sql: &str) {
        self.displace_but(&[], sql);
    }

    /// The same, where backends are pinned for these reasons.
    #[track_caller]
    pub fn displace_but(&self, pins: &[&str], sql: &str) {
        if let Some(pooler) = self.pooler {
            pooler.wait_for_metric("pinned_connections", &[], pins.len());
            pins.iter().for_each(|reason| {
                assert!(pooler.metric("pinned_connections", &[reason]) > 0.0, "no pin for {reason}")
            });
            pooler.wait_for_metric(
                "pool_connections",
                &["in_use"],
                pins.len() + usize::from(self.squatter.borrow().is_some()),
            );
            pooler.wait_for_metric("pool_connections", &["checking"], 0);
        }
        let mut stranger = self.connect();
        stranger.value("BEGIN");
        // The savepoint's rollback lets go of table locks.
        stranger.value("SAVEPOINT look");
        self.note(stranger.sql(sql));
        stranger.value("ROLLBACK TO look");
        if let Some(mut former) = self.squatter.replace(Some(stranger)) {
            former.value("COMMIT");
            former.quit();
        }
    }
}
