//! What the MySQL targets in `fuzz/` run. Each panics only on a bug.

use std::sync::Arc;

use super::{
    sql::{self, Dialect, Effects, Encoding, Kill, Origin, Scan, Scanner, Suspects},
    state::{Database, Defaults, LOGIN_COLLATION, Product, Settings, variables::SQL_MODE},
    tracker::{self, ClientSession, Interrupt, NextTransaction, ServerSession, SetUp, Topics},
    url::MYSQL,
    wire::{
        Capabilities, HEADER_BYTES, Header, Status,
        handshake::{Greeting, Response},
        write_packet,
    },
};
use crate::{
    credentials::Conninfo,
    frontend::{Isolation, Mode, SessionRules, pump::Stop},
    net::Pipe,
};

/// Reads the input as each packet of a login, and as a URL.
pub fn handshake(input: &[u8]) {
    if let Ok(greeting) = Greeting::parse(input) {
        Product::of_version(&greeting.version);
        let mut written = Vec::new();
        greeting.write(&mut written);
        assert_eq!(Greeting::parse(&written), Ok(greeting));
    }
    let responses =
        [Response::parse(input, Capabilities::all()), Response::parse_change_user(input, Capabilities::all(), 8)];
    for response in responses.into_iter().flatten() {
        assert!(!response.user.contains(&0) && !response.database.contains(&0));
        let settings = Settings::new(Database::None, response.collation, true);
        settings.sql_to_reach(&Settings::new(Database::None, LOGIN_COLLATION, false), &defaults());
    }
    Conninfo::parse(MYSQL, &format!("mysql://{}", String::from_utf8_lossy(input))).ok();
}

/// The first byte picks the dialect, and the size of the pieces in which the rest is scanned.
pub fn sql(input: &[u8]) {
    let Some((&choice, text)) = input.split_first() else { return };
    let encoding = [Encoding::Utf8, Encoding::Other, Encoding::ShiftJis, Encoding::Chinese][usize::from(choice & 3)];
    let (no_backslash_escapes, ansi_quotes, is_mariadb) = (choice & 4 != 0, choice & 8 != 0, choice & 16 != 0);
    let (dialect, none) =
        (Dialect { no_backslash_escapes, ansi_quotes, encoding, is_mariadb, version: 80_400 }, Suspects::default());
    let mut scanner = Scanner::new(dialect, Origin::Prepare);
    text.chunks(usize::from(choice >> 5) + 1).for_each(|piece| scanner.feed(piece, &none));
    assert_eq!(scanner.finish(&none), Scan { question: None, ..sql::scan(text, dialect, Origin::Prepare, &none) });
    sql::scan_body(text, dialect).0.into_code();
    Kill::parse(text, dialect);
    assert!(!sql::without_literals(text).contains(['\'', '"']));
}

/// The first byte picks the client's flags. Then come payloads, each after a byte that has its length and its sender.
/// The outcome must not depend on how the bytes are cut up.
pub fn conversation(input: &[u8]) {
    let Some((&choice, script)) = input.split_first() else { return };
    let flags =
        [Capabilities::CLIENT_DEPRECATE_EOF, Capabilities::CLIENT_SESSION_TRACK, Capabilities::CLIENT_LOCAL_FILES];
    let flags = flags.into_iter().enumerate().filter(|(bit, _)| choice >> bit & 1 == 1).map(|(_, flag)| flag).collect();
    let play = |piece_size: usize| {
        let (mut pair, mut rest) = (Pair::new(flags), script);
        while let Some(&lead) = rest.split_off_first() {
            let payload = rest.split_off(..rest.len().min(usize::from(lead & 0x3F))).unwrap_or_default();
            let (mut packet, mut sequence) = (Vec::new(), if lead & 0x40 == 0 { 0 } else { pair.client.sequence() });
            write_packet(&mut packet, &mut sequence, |out| out.extend_from_slice(payload));
            if packet.chunks(piece_size).any(|piece| pair.feed(lead & 0x80 != 0, piece).is_err()) {
                return None;
            }
        }
        Some((pair.to_client, pair.to_server, pair.server.is_free()))
    };
    let whole = play(usize::MAX);
    assert_eq!(whole, play(usize::from(choice >> 5) + 1));
    let mut rest = whole.as_ref().map_or(&[][..], |(to_client, ..)| to_client);
    while let Some(header) = Header::read(rest) {
        assert!(rest.split_off(..HEADER_BYTES + header.length).is_some(), "the client got half a packet");
    }
}

fn defaults() -> Defaults {
    Defaults { collations: vec![8, LOGIN_COLLATION], ..Defaults::new("8.4.0", 8, Status::SERVER_STATUS_AUTOCOMMIT) }
}

/// A client that always has its backend. Each round trip of leasepool's own succeeds at once.
pub(super) struct Pair {
    pub client: ClientSession,
    pub server: ServerSession,
    pub to_client: Vec<u8>,
    pub to_server: Vec<u8>,
    from_client: Vec<u8>,
    from_server: Vec<u8>,
}

impl Pair {
    pub fn new(flags: Capabilities) -> Self {
        let (mode, isolation) = (Mode::Transaction, Isolation::User);
        let rules = SessionRules {
            mode,
            isolation,
            move_sessions: true,
            defer_begin: true,
            statements_per_backend: 2,
            statement_bytes_per_client: 1024,
        };
        let (settings, defaults) = (Settings::new(Database::OfPool, LOGIN_COLLATION, false), defaults());
        let client = ClientSession::new((1, 1), rules, flags, settings.clone(), &defaults, Arc::default());
        let server = ServerSession::new(1, settings, defaults.status);
        let [to_client, to_server, from_client, from_server] = Default::default();
        Self { client, server, to_client, to_server, from_client, from_server }
    }

    pub fn feed(&mut self, is_from_server: bool, bytes: &[u8]) -> Result<(), Interrupt> {
        if is_from_server {
            self.from_server.extend_from_slice(bytes);
            let mut edited = Vec::new();
            let mut pipe = Pipe::new(&self.from_server, &mut edited);
            let outcome = tracker::handle_server(&mut self.client, &mut self.server, &mut pipe, &mut self.to_server);
            pipe.drain(|output| self.to_client.extend_from_slice(output));
            let consumed = pipe.consumed();
            self.from_server.drain(..consumed);
            outcome?;
        } else {
            self.from_client.extend_from_slice(bytes);
        }
        // A request that never gets through would keep a relay thread busy for ever.
        let outcome = (0..10_000).find_map(|_| self.step().transpose());
        assert!(outcome.is_some(), "the tracker goes round in circles");
        outcome.transpose().map(drop)
    }

    /// Returns `None` if there is more to do.
    fn step(&mut self) -> Result<Option<Stop>, Interrupt> {
        let mut edited = Vec::new();
        let mut pipe = Pipe::new(&self.from_client, &mut edited);
        let outcome =
            tracker::handle_client(&mut self.client, Some(&mut self.server), &mut pipe, &mut self.to_client, &|| true);
        pipe.drain(|output| self.to_server.extend_from_slice(output));
        let consumed = pipe.consumed();
        self.from_client.drain(..consumed);
        match outcome {
            Ok(stop) => return Ok(Some(stop)),
            Err(Interrupt::SetUp) => self.set_up(),
            Err(Interrupt::Settle) => {}
            Err(Interrupt::Kill(_)) => self.client.answer(Ok(()), &mut self.to_client),
            Err(Interrupt::Reset) => {
                self.client.reset(&defaults());
                self.server.handle_reset(Settings::clone(&self.client.settings), defaults().status);
            }
            Err(end) => return Err(end),
        }
        Ok(None)
    }

    fn set_up(&mut self) {
        let (client, server) = (&mut self.client, &mut self.server);
        match SetUp::of(client, server) {
            Some(SetUp::Probe(topics)) => {
                let database = Database::Other(client.queries.to_le_bytes().into());
                if server.unread.take(Topics::DATABASE, topics) {
                    server.learn(client, &defaults(), |settings| settings.database = database.clone());
                }
                if server.unread.take(Topics::VARIABLES, topics) {
                    let modes = Some(b"ANSI_QUOTES"[..].into());
                    server.learn(client, &defaults(), |settings| {
                        drop(settings.values.insert(SQL_MODE.into(), modes.clone()))
                    });
                }
                if server.unread.take(Topics::INSERT_ID, topics) {
                    server.handle_insert_id(client, 7);
                }
                (server.unread.topics, server.shown) = (server.unread.topics - topics, Effects::empty());
                *client.copies() = Default::default();
                client.plan_again();
            }
            Some(SetUp::Settings(settings)) => server.settings = settings,
            Some(SetUp::MultiStatements(is_wanted)) => server.has_multi_statements = is_wanted,
            Some(SetUp::InsertId(_)) => server.has_clients_insert_id = true,
            Some(SetUp::Show(shown)) => server.shown = shown,
            Some(SetUp::CountTransactions) => server.next_transaction = NextTransaction::Counted(0),
            Some(SetUp::ClearLeftovers) => server.handle_cleared_leftovers(),
            Some(SetUp::Reset | SetUp::Poll) | None => {}
        }
    }
}
