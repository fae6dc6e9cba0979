//! Tests the tracker against a fake server, with the bytes of both sides split into random chunks.

use std::collections::HashMap;

use fastrand::Rng;

use super::*;
use crate::{
    frontend::Mode,
    postgres::wire::{Fields, HEADER, MAX_INSPECTED_BYTES, PgError, header},
};

const RULES: SessionRules = SessionRules {
    mode: Mode::Transaction,
    isolation: Isolation::User,
    move_sessions: true,
    defer_begin: true,
    statements_per_backend: 2,
    statement_bytes_per_client: 1 << 20,
};

/// A fake server. It answers with the text of the statement that ran, and fails one that says `fail`. Like the real
/// server, it sends nothing until it is made to flush.
#[derive(Default)]
struct FakeServer {
    input: Vec<u8>,
    unflushed: Vec<u8>,
    output: Vec<u8>,
    statements: HashMap<Vec<u8>, Vec<u8>>,
    portal: Vec<u8>,
    is_skipping: bool,
}

impl FakeServer {
    fn take(&mut self, bytes: &[u8]) {
        self.input.extend(bytes);
        while let Some((tag, length)) =
            header(&self.input).unwrap().filter(|(_, length)| HEADER + length <= self.input.len())
        {
            let message: Vec<_> = self.input.drain(..HEADER + length).collect();
            if self.is_skipping && tag != b'S' {
                continue;
            }
            let fails = self.answer(tag, Fields(&message[HEADER..])).is_none();
            if fails {
                PgError::new("XX000", "failed").write_error(&mut self.unflushed);
            }
            self.is_skipping = fails && tag != b'Q';
            if matches!(tag, b'S' | b'Q') {
                write::ready(&mut self.unflushed, IDLE);
            }
            if fails || matches!(tag, b'S' | b'Q' | b'H') {
                self.output.append(&mut self.unflushed);
            }
        }
    }

    fn answer(&mut self, tag: u8, mut fields: Fields) -> Option<()> {
        let replies: &[u8] = match tag {
            b'Q' => {
                self.statements.remove(&b""[..]);
                self.portal = fields.0.to_vec();
                b"DC"
            }
            b'P' => {
                let (name, text) = (fields.text().ok()?.to_vec(), fields.text().ok()?);
                if name.is_empty() {
                    self.statements.remove(&name);
                }
                (text != b"bad" && !self.statements.contains_key(&name))
                    .then(|| self.statements.insert(name, text.to_vec()))?;
                b"1"
            }
            b'B' => {
                self.portal = self.statements.get(fields.text().and_then(|_| fields.text()).ok()?)?.clone();
                b"2"
            }
            b'D' => self.statements.get(&fields.0[1..fields.0.len() - 1]).map(|_| b"tT")?,
            b'C' => {
                if fields.byte() == Ok(b'S') {
                    self.statements.remove(fields.text().ok()?);
                }
                b"3"
            }
            b'E' => b"DC",
            _ => b"",
        };
        if replies == b"DC" && self.portal.starts_with(b"fail") {
            return None;
        }
        for &reply in replies {
            let body: &[u8] = match reply {
                b'D' => &self.portal,
                b't' | b'T' => &[0, 0],
                _ => b"",
            };
            write::message(&mut self.unflushed, reply, &[body]);
        }
        Some(())
    }
}

fn script(rng: &mut Rng) -> Vec<u8> {
    let long = "long ".repeat(MAX_INSPECTED_BYTES / 4);
    let mut out = Vec::new();
    for _ in 0..40 {
        let name = ["", "a", "b", "c"][rng.usize(..4)].as_bytes();
        let text =
            if rng.u16(..400) == 0 { &long } else { ["one", "two", "three", "four", "fail", "bad"][rng.usize(..6)] }
                .as_bytes();
        match rng.u8(..12) {
            0 => write::message(&mut out, b'Q', &[text, b"\0"]),
            1..4 => write::parse(&mut out, name, text, write::NO_TYPES),
            4..6 => {
                write::message(&mut out, b'B', &[b"\0", name, &[0; 7], text]);
                write::message(&mut out, b'E', &[&[0; 5]]);
            }
            6 => write::describe_statement(&mut out, name),
            7 => write::close_statement(&mut out, name),
            8 => out.extend(write::FLUSH),
            _ => out.extend(write::SYNC),
        }
    }
    [&out, write::SYNC].concat()
}

/// Moves up to `most` bytes.
fn deliver(from: &mut Vec<u8>, to: &mut Vec<u8>, most: usize) {
    to.extend(from.drain(..most.min(from.len())));
}

/// Sends `unsent` and returns what the client receives. The client switches between two backends whenever it is idle.
fn play(mut unsent: Vec<u8>, mut chunk: impl FnMut(usize) -> usize) -> Vec<u8> {
    let mut client = ClientSession::new(1, 1, Arc::default(), Arc::default(), Arc::default());
    let mut backends = [1, 2].map(|id| (ServerSession::new(id, Arc::default()), FakeServer::default()));
    let (mut requests, mut replies, mut received, mut edited) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for _ in 0..100_000 {
        let (server, fake) = &mut backends[0];
        let mut tracker = Tracker { client: &mut client, server, rules: &RULES };
        let most = chunk(unsent.len());
        deliver(&mut unsent, &mut requests, most);
        let mut pipe = Pipe::new(&requests, &mut edited);
        if !tracker.server.is_started() {
            tracker.start(pipe.inject());
        }
        tracker.handle_client(&mut pipe, &mut received).unwrap();
        pipe.drain(|bytes| fake.take(bytes));
        let consumed = pipe.consumed();
        requests.drain(..consumed);

        let most = chunk(fake.output.len());
        deliver(&mut fake.output, &mut replies, most);
        let mut pipe = Pipe::new(&replies, &mut edited);
        tracker.handle_server(&mut pipe).unwrap();
        pipe.drain(|bytes| received.extend(bytes));
        let consumed = pipe.consumed();
        replies.drain(..consumed);

        if tracker.can_move() {
            assert!(fake.input.is_empty() && fake.unflushed.is_empty() && fake.output.is_empty() && !fake.is_skipping);
            tracker.finish();
            backends.swap(0, 1);
            if unsent.is_empty() && requests.is_empty() {
                return received;
            }
        }
    }
    panic!("the conversation is stuck");
}

#[test]
fn the_client_gets_the_servers_own_replies_however_the_bytes_are_cut() {
    for seed in 0..600 {
        let mut rng = Rng::with_seed(seed);
        let script = script(&mut rng);
        let mut direct = FakeServer::default();
        direct.take(&script);
        assert!(play(script.clone(), |all| all) == direct.output, "seed {seed}, uncut");
        for longest in [2, 9, 80] {
            let cut = |left: usize| rng.usize(..longest + if left > 2000 { left / 2 } else { 0 });
            assert!(play(script.clone(), cut) == direct.output, "seed {seed}, in pieces below {longest}");
        }
    }
}

#[test]
fn an_ordinary_exchange_is_neither_copied_nor_changed() {
    let (mut client, mut server) = (
        ClientSession::new(1, 1, Arc::default(), Arc::default(), Arc::default()),
        ServerSession::new(1, Arc::default()),
    );
    let mut tracker = Tracker { client: &mut client, server: &mut server, rules: &RULES };
    let (mut request, mut fake, mut edited) = (Vec::new(), FakeServer::default(), Vec::new());
    write::message(&mut request, b'Q', &[b"select 1\0"]);
    fake.take(&request);

    let mut pipe = Pipe::new(&request, &mut edited);
    tracker.start(pipe.inject());
    assert_eq!(tracker.handle_client(&mut pipe, &mut Vec::new()), Ok(Stop::NeedsBytes));
    pipe.drain(|sent| assert!(std::ptr::eq(sent, &request[..])));
    assert!(!tracker.is_idle());
    let mut pipe = Pipe::new(&fake.output, &mut edited);
    tracker.handle_server(&mut pipe).unwrap();
    pipe.drain(|sent| assert!(std::ptr::eq(sent, &fake.output[..])));
    assert!(tracker.can_move() && edited.capacity() == 0);
}
