//! Random scripts of several clients must get the same replies directly and through the pooler.
//!
//! Set `DIFFERENTIAL_STEPS` for a longer run, and `DIFFERENTIAL_SEED` for a different one.

use fastrand::Rng;

use crate::support::{
    pooler::Pooler,
    postgres::{APP_PASSWORD, Postgres},
    wire::*,
};

const CLIENTS: usize = 4;
const NAMES: [&str; 4] = ["", "a", "b", "c"];
const PORTALS: [&str; 3] = ["", "", "p"];
/// Statements with their number of parameters. None of them can block another client.
const STATEMENTS: &[(&str, usize)] = &[
    ("SELECT 1", 0),
    ("SELECT $1::int + 1", 1),
    ("SELECT 10 / ($1::int - 1)", 1),
    ("SELECT generate_series(1, 3)", 0),
    ("SELECT count(*) FROM items", 0),
    ("SELECT * FROM shifting", 0),
    ("INSERT INTO items VALUES ($1)", 1),
    ("COPY (SELECT 1) TO STDOUT", 0),
    ("SELECT 1 / (random() * 0)::int", 0),
    ("not sql", 0),
    ("TABLE absent", 0),
    ("", 0),
    ("BEGIN", 0),
    ("BEGIN", 0),
    ("START TRANSACTION READ ONLY", 0),
    ("COMMIT", 0),
    ("COMMIT", 0),
    ("ROLLBACK", 0),
    ("ROLLBACK", 0),
    ("SAVEPOINT s", 0),
    ("ROLLBACK TO s", 0),
    ("RELEASE s", 0),
    ("SET work_mem = '5MB'", 0),
    ("SET work_mem = '6MB'", 0),
    ("SET work_mem = 'much'", 0),
    ("SET LOCAL work_mem = '7MB'", 0),
    ("SET timezone = 'Asia/Tokyo'", 0),
    ("SET LOCAL timezone = 'Europe/Oslo'", 0),
    ("SET ROLE visitor", 0),
    ("RESET ROLE", 0),
    ("RESET work_mem", 0),
    ("RESET ALL", 0),
    ("DISCARD ALL", 0),
    ("SELECT set_config('app.tenant', $1, false)", 1),
    ("SELECT set_config('app.tenant', $1, true)", 1),
    ("DEALLOCATE a", 0),
    ("DEALLOCATE ALL", 0),
    ("PREPARE b AS SELECT 'by sql'", 0),
    ("CREATE TEMP TABLE scratch AS SELECT 1", 0),
    ("DROP TABLE scratch", 0),
    ("SELECT to_regclass('scratch') IS NULL", 0),
    ("LISTEN news", 0),
    ("LISTEN other", 0),
    ("UNLISTEN news", 0),
    ("UNLISTEN *", 0),
    ("CALL follow()", 0),
    ("SELECT enter($1)", 1),
    ("SELECT run('SET work_mem = 8000')", 0),
    ("SELECT run('CREATE TEMP TABLE scratch ()')", 0),
    ("INSERT INTO audited VALUES ($1)", 1),
    (SHOW, 0),
    (SHOW, 0),
    (SHOW, 0),
];
const SHOW: &str = "SELECT current_user, current_setting('work_mem'), current_setting('timezone'), \
    coalesce(current_setting('app.tenant', true), ''), (SELECT count(*) FROM pg_listening_channels())";
const ROUTINES: &str = "CREATE FUNCTION enter(t text) RETURNS text RETURN set_config('app.tenant', t, false); \
    CREATE FUNCTION run(sql text) RETURNS void LANGUAGE plpgsql AS 'BEGIN EXECUTE sql; END'; \
    CREATE PROCEDURE follow() LANGUAGE plpgsql AS 'BEGIN LISTEN news; END'; \
    CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM enter(NEW.t); RETURN NULL; END'; \
    CREATE TABLE audited (t text); GRANT ALL ON audited TO public; \
    CREATE TRIGGER audit BEFORE INSERT ON audited FOR EACH ROW EXECUTE FUNCTION audit()";

/// A direct client and a pooled one, which are sent the same messages.
struct ClientPair {
    both: [Client; 2],
    /// Whether an error has made the server skip to the next Sync.
    is_skipping: bool,
    /// The transaction status of the last ReadyForQuery, or `None` if more has been sent since.
    status: Option<u8>,
    has_unsynced_use: bool,
    has_replica: bool,
    /// The notifications that each has had. They may come at different times, so they are compared apart.
    notifications: [Vec<String>; 2],
    history: Vec<String>,
}

impl ClientPair {
    fn connect(postgres: &Postgres, pooler: &Pooler, has_replica: bool) -> Self {
        let direct =
            Client::try_connect(postgres.port, &[("user", "app"), ("database", "twin")], APP_PASSWORD).unwrap();
        Self {
            both: [direct, pooler.connect("shop")],
            is_skipping: false,
            status: Some(b'I'),
            has_unsynced_use: false,
            has_replica,
            notifications: Default::default(),
            history: Vec::new(),
        }
    }

    /// Sends the messages to both and compares the replies. The last message must make the server flush.
    fn exchange(&mut self, messages: &[Vec<u8>], rng: &mut Rng) {
        // PostgreSQL 18 itself goes wrong on a Query that follows an Execute with no Sync, and
        // a Bind or Describe may bring an Execute of the pooler's with it.
        let mut synced = Vec::new();
        for message in messages {
            let mut message = message.clone();
            // In that release a later rollback brings back a role that DISCARD ALL has dropped.
            if let Some(index) = memchr::memmem::find(&message, b"DISCARD ALL")
                && self.both[0].parameters["server_version"] == "16.4"
            {
                message[index..index + 7].copy_from_slice(b"RESET  ");
            }
            // Later statements of a transaction on a replica are refused if they need the primary.
            while let Some(index) = memchr::memmem::find(&message, b"READ ONLY").filter(|_| self.has_replica) {
                message[index..index + 9].fill(b' ');
            }
            if message[0] == b'Q' && self.has_unsynced_use {
                synced.push(SYNC.to_vec());
            }
            self.has_unsynced_use =
                b"BDE".contains(&message[0]) || self.has_unsynced_use && !b"SQ".contains(&message[0]);
            synced.push(message);
        }
        let (bytes, messages) = (synced.concat(), synced);
        self.history.push(bytes.escape_ascii().to_string().replace("\\x00", "."));
        let (first, second) = bytes.split_at(if rng.bool() { 0 } else { rng.usize(..=bytes.len()) });
        self.both[0].send(&[&bytes]);
        self.both[1].send(&[first]);
        self.both[1].send(&[second]);
        for message in messages {
            let last_replies: &[u8] = match message[0] {
                b'S' => b"Z",
                _ if self.is_skipping => continue,
                b'Q' => b"Z",
                b'P' | b'B' | b'C' => b"123E",
                b'D' => b"TnE",
                b'E' => b"CIsE",
                _ => continue,
            };
            let last =
                std::iter::repeat_with(|| self.receive()).find(|reply| last_replies.contains(&reply.tag)).unwrap();
            self.is_skipping = last.tag == b'E';
            self.status = (last.tag == b'Z').then(|| last.body[0]);
        }
        if self.status == Some(b'I') {
            assert_eq!(self.both[0].parameters, self.both[1].parameters, "{:#?}", self.history);
        }
    }

    /// Ends any transaction, after which both must have had the same notifications.
    fn settle(&mut self, rng: &mut Rng) {
        self.exchange(&[SYNC.to_vec(), query("ROLLBACK")], rng);
        let [direct, pooled] = std::mem::take(&mut self.notifications);
        assert_eq!(direct, pooled, "{:#?}", &self.history[self.history.len().saturating_sub(60)..]);
    }

    /// Gives a replica time to catch up, so that this read and those after it can go there.
    fn read_after_a_pause(&mut self, rng: &mut Rng) {
        self.settle(rng);
        self.exchange(&[query("UNLISTEN *")], rng);
        std::thread::sleep(std::time::Duration::from_millis(25));
        let sql = pick(rng, &["SELECT * FROM shifting", "SELECT count(*) FROM items", SHOW]);
        self.exchange(&[parse("", sql), bind("", "", &[]), describe('P', ""), execute("", 0), SYNC.to_vec()], rng);
    }

    fn receive(&mut self) -> Reply {
        let [direct, pooled] = [0, 1].map(|side| {
            loop {
                match self.both[side].receive() {
                    reply if reply.tag == b'A' => self.notifications[side].push(reply.summary()),
                    reply => break reply,
                }
            }
        });
        let recent = &self.history[self.history.len().saturating_sub(30)..];
        assert!(
            direct.tag != 0 && direct.summary() == pooled.summary(),
            "{}\ndirect: {direct:?}\npooled: {pooled:?}",
            recent.join("\n")
        );
        self.history.push(format!("    {direct:?}"));
        direct
    }
}

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

fn simple_query(rng: &mut Rng) -> Vec<u8> {
    let statements = (0..rng.usize(1..=2)).map(|_| pick(rng, STATEMENTS).0);
    query(statements.collect::<Vec<_>>().join("; ").replace("$1", "'2'"))
}

fn extended_messages(rng: &mut Rng) -> Vec<Vec<u8>> {
    let (name, portal, (sql, parameters)) = (pick(rng, &NAMES), pick(rng, &PORTALS), pick(rng, STATEMENTS));
    let value = [pick(rng, &["1", "2", "3"])];
    match rng.u8(..12) {
        0..3 => vec![parse("", sql), bind("", "", &value[..parameters]), describe('P', ""), execute("", 0)],
        3 => vec![close('S', name), parse(name, sql), bind(portal, name, &value[..parameters]), execute(portal, 0)],
        4 | 5 => vec![parse(name, sql), describe('S', name)],
        6..9 => vec![bind(portal, name, &value[..usize::from(rng.u8(..5) == 0)]), execute(portal, rng.u32(..3))],
        9 => vec![describe('S', name)],
        10 => vec![bind(portal, name, &[]), execute(portal, 1), execute(portal, 1)],
        _ => vec![if rng.bool() { close('S', name) } else { close('P', portal) }],
    }
}

fn copy_in(rng: &mut Rng) -> Vec<Vec<u8>> {
    let sql = "COPY items FROM STDIN";
    let data = [copy_data(pick(rng, &["1\n", "2\n", "bad\n"])), COPY_DONE.to_vec()];
    match rng.bool() {
        true => [&[query(sql)][..], &data, &[SYNC.to_vec()]].concat(),
        false => [
            &[parse("", sql), bind("", "", &[]), execute("", 0)][..],
            &data,
            &[SYNC.to_vec(), parse("", ""), SYNC.to_vec()],
        ]
        .concat(),
    }
}

#[test]
fn random_scripts_get_equal_replies() {
    play(&Postgres::start(), None);
}

#[test]
fn random_scripts_get_equal_replies_with_a_replica() {
    let primary = Postgres::start();
    let replica = primary.replica();
    // The clients read each other's rows.
    primary.set("synchronous_commit", "remote_apply");
    primary.set("synchronous_standby_names", "*");
    let reads = play(&primary, Some(&replica)).metric("replica_reads_total", &[]);
    assert!(reads > 10.0, "only {reads} reads were on the replica");
}

fn play(postgres: &Postgres, replica: Option<&Postgres>) -> Pooler {
    let number = |name, default| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let mut rng = Rng::with_seed(number("DIFFERENTIAL_SEED", 1));
    postgres.sql("CREATE DATABASE twin OWNER app");
    let mut admins = ["twin", "shop"].map(|database| postgres.superuser(database));
    let mut on_both = |sql: &str| admins.iter_mut().for_each(|admin| drop(admin.value(sql)));
    on_both(
        "CREATE TABLE items (n int); CREATE TABLE shifting AS SELECT 1 AS n; GRANT ALL ON items, shifting TO public",
    );
    on_both(ROUTINES);
    // One more backend listens for the clients.
    let mut keys = format!("max_size = {}\nmax_pinned = {CLIENTS}\nstatements_per_backend = 3\n", CLIENTS + 1);
    keys.extend(replica.map(|it| format!("replicas = {{ url = 'postgres://127.0.0.1:{}', reads = 'auto' }}", it.port)));
    let pooler = Pooler::for_shop(postgres, &keys);
    let mut clients = [(); CLIENTS].map(|()| ClientPair::connect(postgres, &pooler, replica.is_some()));

    for step in 0..number("DIFFERENTIAL_STEPS", 6000) {
        let client = &mut clients[rng.usize(..CLIENTS)];
        if replica.is_some() && step % 20 == 0 {
            client.read_after_a_pause(&mut rng);
        }
        match rng.u16(..500) {
            0..6 => {
                let gone = std::mem::replace(client, ClientPair::connect(postgres, &pooler, replica.is_some()));
                if rng.bool() {
                    gone.both.into_iter().for_each(|client| drop(client.quit()));
                }
            }
            6 => {
                clients.iter_mut().for_each(|client| client.settle(&mut rng));
                on_both(&format!(
                    "TRUNCATE items; ALTER TABLE shifting RENAME n TO was; ALTER TABLE shifting DROP was, ADD n varchar({})",
                    step + 1
                ));
            }
            7..25 => client.exchange(&copy_in(&mut rng), &mut rng),
            // PostgreSQL 18 can crash on an Execute of an old portal in a failed transaction.
            90..110 if client.status == Some(b'T') => client.exchange(&[execute("p", 1), SYNC.to_vec()], &mut rng),
            110..115 => client.exchange(&[parse("d", "SELECT $1::int * 2"), SYNC.to_vec()], &mut rng),
            115..125 => client.exchange(&[query("EXECUTE d(21)"), FLUSH.to_vec()], &mut rng),
            // These are the requests that the pooler may answer itself, or send a probe behind.
            150..210 => {
                let sql = pick(&mut rng, &["BEGIN", "BEGIN", "COMMIT", "ROLLBACK", "", "SET work_mem = '9MB'"]);
                let batch = vec![parse("", sql), bind("", "", &[]), describe('P', ""), execute("", 0), SYNC.to_vec()];
                client.exchange(&if rng.bool() { vec![query(sql)] } else { batch }, &mut rng);
            }
            25..90 => client.settle(&mut rng),
            125..150 => on_both(&format!("NOTIFY {}, '{step}'", pick(&mut rng, &["news", "other"]))),
            _ => {
                let mut messages = Vec::new();
                for _ in 0..rng.usize(1..=3) {
                    match rng.u8(..10) {
                        0..3 => messages.push(simple_query(&mut rng)),
                        3..6 => messages.extend(extended_messages(&mut rng)),
                        _ => messages.extend(extended_messages(&mut rng).into_iter().chain([SYNC.to_vec()])),
                    }
                }
                messages.push(if rng.u8(..5) == 0 { FLUSH } else { SYNC }.to_vec());
                client.exchange(&messages, &mut rng);
            }
        }
    }
    pooler
}
