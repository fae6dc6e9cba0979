//! What the targets in `fuzz/` run. Each panics only on a bug.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    LIBPQ,
    backend::{self, BackendKind, Replication},
    login::{
        oauth,
        scram::ServerExchange,
        startup::{FirstPacket, Startup},
    },
    sql::{Dialect, Flags, Scanner, scan},
    state::Settings,
    tracker::{ClientSession, ServerSession, Shortcuts, Stop, Tracker},
    wire::{Fields, PgError, write},
};
use crate::{
    credentials::Conninfo,
    frontend::{BackendProfile, Isolation, Mode, SessionRules, scram::Verifier},
    net::Pipe,
};

/// A startup packet, the two SASL messages and a stored verifier, split at 0xFF.
pub fn login(input: &[u8]) {
    let mut parts = input.split(|byte| *byte == 0xFF);
    let [packet, first, last, stored] = [(); 4].map(|()| parts.next().unwrap_or_default());
    if let Ok(FirstPacket::Startup(startup)) = FirstPacket::parse(packet) {
        startup.negotiate(&mut Vec::new());
        assert_stays_in_its_pool(&startup);
    }
    oauth::token_in(first).ok();
    Verifier::parse(&String::from_utf8_lossy(stored)).ok();
    let verifier = Verifier::unmatchable(b"salt".to_vec());
    for binding in [None, Some(&b"hash"[..])] {
        if let Ok(exchange) = ServerExchange::begin(first, binding, &verifier, b"") {
            assert!(!matches!(exchange.finish(last, [&verifier; 2]), Ok(Some(_))), "a login with no password passed");
        }
    }
}

/// Reads the backend's startup packet as the server would, where the last value of a name holds.
fn assert_stays_in_its_pool(startup: &Startup) {
    let Ok(conninfo) = Conninfo::parse(LIBPQ, "user=own dbname=own") else { return };
    let profile = BackendProfile { database: "own".into(), role: None, settings: Vec::new(), connect_query: None };
    let settings = Settings::new(startup.settings.clone());
    let purpose = startup.replication.map_or(BackendKind::Queries, |kind| BackendKind::Replication(kind, &settings));
    let packet = backend::startup::packet(&conninfo, &profile, purpose);
    let (mut fields, mut values) = (Fields(&packet[8..]), BTreeMap::new());
    while let Ok(name @ [_, ..]) = fields.text() {
        values.insert(name, fields.text().ok());
    }
    assert!(fields.0.is_empty(), "the packet ends early");
    let kind = startup.replication.map(|kind| if kind == Replication::Logical { &b"database"[..] } else { b"true" });
    let mut take = |name: &str| values.remove(name.as_bytes()).flatten();
    assert_eq!(["user", "database", "replication"].map(&mut take), [Some(&b"own"[..]), Some(b"own"), kind]);
    ["application_name", "client_encoding", "wal_sender_timeout"].into_iter().for_each(|name| _ = take(name));
    assert!(values.is_empty(), "a client has named a parameter");
}

/// Scans SQL whole and in chunks, which must find the same.
pub fn sql(input: &[u8]) {
    let Some((&[choice, size], sql)) = input.split_first_chunk() else { return };
    let [backslash_escapes, has_trail_bytes, has_single_kana, is_transcoded] =
        [1, 2, 4, 8].map(|bit| choice & bit != 0);
    let dialect = Dialect { backslash_escapes, has_trail_bytes, has_single_kana, is_transcoded };
    let [in_chunks, whole] = [usize::from(size) + 1, usize::MAX].map(|size| {
        let mut scanner = Scanner::new(dialect, None);
        sql.chunks(size).for_each(|chunk| scanner.feed(chunk));
        scanner.finish()
    });
    assert_eq!(in_chunks, whole);
    let guessed = Flags::ANYTHING | Flags::READS_SEQUENCE | Flags::ONLY_ENDS;
    assert_eq!(scan(sql, dialect).flags - whole.flags - guessed, Flags::empty());
    // The lexer gives up on a very long dollar quote, which the quick pass need not follow.
    if sql.len() < 1024 && super::sql::is_ordinary_query(sql, None) {
        assert_eq!(whole, Flags::PLANNABLE.into());
    }
    super::sql::Plain::of(sql);
}

/// Parses a connection string, whose password must not show in an error.
pub fn conninfo(input: &[u8]) {
    match Conninfo::parse(LIBPQ, &String::from_utf8_lossy(input).replace('~', "s3cr3t")) {
        Ok(info) => {
            drop((info.overlaid_with(&info).require_complete(), info.servers(), info.pool_size(), info.redacted()))
        }
        Err(error) => assert!(!error.to_string().contains("s3cr3t"), "an error quotes its input"),
    }
}

/// Both sides of a relay. Each step is a choice, a tag, a length and that many bytes.
pub fn conversation(mut input: &[u8]) {
    let rules = SessionRules {
        mode: Mode::Transaction,
        isolation: Isolation::User,
        move_sessions: true,
        defer_begin: true,
        statements_per_backend: 2,
        statement_bytes_per_client: 700,
    };
    let mut client = ClientSession::new(1, 1, Arc::default(), Arc::default(), Arc::default());
    let mut servers = [1, 2].map(|id| ServerSession::new(id, Arc::default()));
    let (mut requests, mut replies, mut edited) = (Vec::new(), Vec::new(), Vec::new());
    while let Some((&[choice, tag, length], rest)) = input.split_first_chunk() {
        let body;
        (body, input) = rest.split_at(rest.len().min(usize::from(length % 64)));
        match choice % 8 {
            0..3 => write::message(&mut requests, b"QPBDECSHFdcfX"[usize::from(tag) % 13], &[body]),
            3..6 => write::message(&mut replies, b"123tTnCIsDEZGHdcVNAS"[usize::from(tag) % 20], &[body]),
            6 => [&mut requests, &mut replies][usize::from(tag % 2)].extend(body),
            _ if servers[0].is_started() => servers[0].handle_recall(),
            _ => client.handle_refusal(PgError::new("53300", "refused")),
        }
        let mut tracker = Tracker { client: &mut client, server: &mut servers[0], rules: &rules };
        let (Some(requests_used), Some(replies_used)) = (
            take_requests(&mut tracker, Pipe::new(&requests, &mut edited)),
            take_replies(&mut tracker, Pipe::new(&replies, &mut edited)),
        ) else {
            return;
        };
        requests.drain(..requests_used);
        replies.drain(..replies_used);
        if tracker.is_idle() && tracker.needs_probe() {
            tracker.handle_findings(Some((Flags::from_bits_truncate(tag.into()), Arc::default())), &mut Vec::new());
        }
        if tracker.can_move() && tracker.server.is_started() {
            tracker.finish();
            servers.swap(0, 1);
        }
    }
}

fn take_requests(tracker: &mut Tracker, mut pipe: Pipe) -> Option<usize> {
    if !tracker.server.is_started() {
        if tracker
            .client
            .handle_without_backend(&mut pipe, &mut Vec::new(), tracker.rules, Shortcuts::Allowed(&|| true))
            .ok()?
            != Stop::NeedsBackend
        {
            return Some(pipe.consumed());
        }
        tracker.start(pipe.inject());
    }
    let stop = tracker.handle_client(&mut pipe, &mut Vec::new()).ok()?;
    assert!(stop != Stop::NeedsReplies || tracker.server.awaits_bytes(), "it waits for a reply that is not owed");
    Some(pipe.consumed())
}

fn take_replies(tracker: &mut Tracker, mut pipe: Pipe) -> Option<usize> {
    if tracker.server.is_started() {
        tracker.handle_server(&mut pipe).ok()?;
    }
    Some(pipe.consumed())
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_second_ready_for_query_does_not_leave_the_client_waiting() {
        super::conversation(b";c\x83\x83\0\0\x83\x83\xc5I\xc5\xc5\xc5\xc5\xc5\x83\x83\0\0\0\0\0\0\0\0\0");
    }

    #[test]
    fn no_mix_of_startup_parameters_leaves_the_pool() {
        let names = ["user", "database", "replication", "options", "USER", "application_name", "_pq_.a"];
        let values =
            ["of", "on", "database", "", "x", "-c database=x", "--user=x -c =x", "-c replication=0 --options=x"];
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let mut pair = |_| format!("{}\0{}\0", names[rng.usize(..names.len())], values[rng.usize(..values.len())]);
            let pairs: String = (0..4).map(&mut pair).collect();
            super::login(format!("\0\x03\0\0user\0app\0{pairs}\0").as_bytes());
        }
    }

    #[test]
    fn random_bytes_break_no_target() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let input: Vec<_> =
                (0..rng.usize(..200)).map(|_| if rng.bool() { rng.u8(..6) } else { rng.u8(..) }).collect();
            [super::login, super::sql, super::conninfo, super::conversation].iter().for_each(|target| target(&input));
        }
    }
}
