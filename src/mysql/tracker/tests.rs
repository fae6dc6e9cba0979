use fastrand::Rng;

use crate::mysql::{
    fuzzing::{self, Pair},
    wire::{Capabilities, HEADER_BYTES, Header, MAX_PAYLOAD, command::*},
};

const OK: &[u8] = &[0, 0, 0, 2, 0, 0, 0];
const OK_IN_TRANSACTION: &[u8] = &[0, 0, 0, 3, 0, 0, 0];
const OK_WITH_MARK: &[u8] = &[0, 0, 0, 2, 0x40, 0, 0, 0, 3, 2, 1, b'1'];
const END: &[u8] = &[0xFE, 0, 0, 2, 0, 0, 0];
const END_WITH_CURSOR: &[u8] = &[0xFE, 0, 0, 0x42, 0, 0, 0];
const ERR: &[u8] = b"\xFF\x26\x04#23000no";
/// Statement 9 on the server, with no column and one parameter.
const PREPARED: &[u8] = &[0, 9, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0];

/// Splits a message into packets that are numbered from `sequence`.
fn frame(payload: &[u8], sequence: &mut u8) -> Vec<u8> {
    let last = payload.len().is_multiple_of(MAX_PAYLOAD).then_some(&[][..]);
    let packets = payload.chunks(MAX_PAYLOAD).chain(last);
    packets
        .map(|packet| [&Header::next(packet.len(), sequence).to_bytes(), packet].concat())
        .collect::<Vec<_>>()
        .concat()
}

fn frame_all(payloads: &[&[u8]], mut sequence: u8) -> Vec<u8> {
    payloads.iter().flat_map(|payload| frame(payload, &mut sequence)).collect()
}

/// Returns what the client got.
fn exchange(pair: &mut Pair, request: &[u8], reply: &[&[u8]]) -> Vec<u8> {
    pair.feed(false, &frame(request, &mut 0)).unwrap();
    pair.feed(true, &frame_all(reply, 1)).unwrap();
    pair.to_server.clear();
    std::mem::take(&mut pair.to_client)
}

#[test]
fn a_backend_is_free_only_with_a_known_status_and_no_transaction() {
    let mut pair = Pair::new(Capabilities::empty());
    for (request, reply, is_free) in [
        (&b"\x03start transaction read write"[..], OK_IN_TRANSACTION, false),
        (b"\x03commit", OK, true),
        (b"\x03insert", ERR, false),
        (b"\x03do 1", OK, true),
        (b"\x03set transaction read only", OK_WITH_MARK, false),
        (b"\x03rollback to a", OK, false),
        (b"\x03rollback", OK, true),
        (b"\x03set names latin1", OK_WITH_MARK, true),
        (b"\x03do f()", OK_WITH_MARK, false),
    ] {
        exchange(&mut pair, request, &[reply]);
        assert_eq!(pair.server.is_free(), is_free, "{}", request.escape_ascii());
    }
}

#[test]
fn an_old_client_gets_eof_packets_and_no_mark() {
    let (mut pair, eof) = (Pair::new(Capabilities::empty()), &[0xFE, 0, 0, 2, 0][..]);
    let got = exchange(&mut pair, b"\x03select 1", &[&[1], b"column", b"\x011", END]);
    assert_eq!(got, frame_all(&[&[1], b"column", eof, b"\x011", eof], 1));
    assert_eq!(exchange(&mut pair, b"\x03set autocommit = 1", &[OK_WITH_MARK]), frame_all(&[OK], 1));
}

#[test]
fn types_are_put_into_an_execute_of_any_size() {
    let mut rng = Rng::with_seed(1);
    for size in [12, MAX_PAYLOAD - 3, MAX_PAYLOAD - 2, MAX_PAYLOAD - 1, MAX_PAYLOAD, 2 * MAX_PAYLOAD - 1] {
        let mut pair = Pair::new(Capabilities::CLIENT_DEPRECATE_EOF);
        exchange(&mut pair, b"\x16do ?", &[PREPARED, b"parameter"]);
        let start = |id, types: &[u8]| [&[STMT_EXECUTE, id, 0, 0, 0, 0, 1, 0, 0, 0, 0], types].concat();
        exchange(&mut pair, &start(1, &[1, 0xFC, 0]), &[OK]);
        let value = &b"0123456".repeat(size / 7)[..size - 12];
        let (mut clients_next, mut servers_next) = (0, 0);
        let mut rest = &frame(&[&start(1, &[0]), value].concat(), &mut clients_next)[..];
        while !rest.is_empty() {
            let count = rest.len().min(if rest.len() % MAX_PAYLOAD < 40 { 1 } else { rng.usize(1..1 << 20) });
            pair.feed(false, rest.split_off(..count).unwrap()).unwrap();
        }
        assert!(pair.to_server == frame(&[&start(9, &[1, 0xFC, 0]), value].concat(), &mut servers_next), "{size}");
        pair.feed(true, &frame(OK, &mut servers_next)).unwrap();
        assert_eq!(pair.to_client[..HEADER_BYTES], [7, 0, 0, clients_next]);
    }
}

#[test]
fn a_request_follows_the_read_back_only_if_nobody_else_waits() {
    for may_be_followed in [true, false] {
        let (mut pair, request) = (Pair::new(Capabilities::empty()), frame(b"\x03do 1", &mut 0));
        exchange(&mut pair, b"\x03insert", &[&[0, 1, 9, 2, 0, 0, 0]]);
        pair.server.begin_read_back(&mut pair.client, may_be_followed, &mut Vec::new());
        pair.feed(false, &request).unwrap();
        assert_eq!(pair.to_server == request, may_be_followed);
        let answer = frame_all(&[&[2], b"column", b"column", b"\x0242\x010", END], 1);
        answer.chunks(3).for_each(|piece| pair.feed(true, piece).unwrap());
        pair.feed(true, &frame_all(&[OK], 1)).unwrap();
        assert_eq!((pair.client.insert_id, &pair.to_server, pair.to_client), (42, &request, frame_all(&[OK], 1)));
    }
}

#[test]
fn only_a_whole_packet_is_a_goodbye() {
    let (client, quit) = (Pair::new(Capabilities::empty()).client, frame(&[QUIT], &mut 0));
    let ends_like_quit = frame(&[&[QUERY], &quit[..]].concat(), &mut 0);
    assert!(!client.has_sent_quit(&ends_like_quit) && !client.has_sent_quit(&[&[9, 0, 0, 0], &quit[..]].concat()));
    assert!(client.has_sent_quit(&[ends_like_quit, quit].concat()));
}

/// Returns a script for [`fuzzing::conversation`] that is mostly well-formed.
fn script(rng: &mut Rng) -> Vec<u8> {
    let about = |command, rest: &[u8], rng: &mut Rng| [&[command, rng.u8(1..3), 0, 0, 0], rest].concat();
    let queries = [
        "use a",
        "set sql_mode = 1",
        "show warnings",
        "select found_rows()",
        "call p()",
        "kill 1",
        "select row_count(), last_insert_id()",
        "set wait_timeout = 1, @a = get_lock(?, 0)",
        "set transaction read only",
        "select @@session_track_state_change from t",
        "do last_insert_id(); do 1",
    ];
    let mut script = vec![rng.u8(..)];
    for _ in 0..rng.usize(1..20) {
        let rows: &[&[u8]] = &[&[1], b"column", b"row", if rng.bool() { END } else { END_WITH_CURSOR }];
        let plain: &[&[u8]] = &[rng.choice([OK, OK_IN_TRANSACTION, OK_WITH_MARK, ERR]).unwrap()];
        let (request, reply) = match rng.u8(..10) {
            0..3 => {
                ([&[QUERY], rng.choice(queries).unwrap().as_bytes()].concat(), if rng.bool() { rows } else { plain })
            }
            3 | 4 => (vec![STMT_PREPARE, rng.u8(b'a'..b'e')], &[PREPARED, b"parameter"][..]),
            5 | 6 => (
                about(STMT_EXECUTE, &[0, 1, 0, 0, 0, 0, rng.u8(..2), 8, 0], rng),
                if rng.bool() { rows } else { plain },
            ),
            7 => (about(rng.choice([STMT_CLOSE, STMT_SEND_LONG_DATA]).unwrap(), b"\0\0data", rng), &[][..]),
            8 => (about(rng.u8(..32), b"", rng), &[END][..rng.usize(..2)]),
            _ => (b"\x03load".to_vec(), &[&b"\xFBfile"[..]][..]),
        };
        script.extend([&[request.len() as u8], &request[..]].concat());
        script.extend(reply.iter().flat_map(|payload| [&[payload.len() as u8 | 0x80], *payload].concat()));
        script.extend(if request == b"\x03load" { [&[0x41, b'x', 0x40, 0x87], OK].concat() } else { Vec::new() });
    }
    if rng.u8(..4) == 0 {
        let at = rng.usize(..script.len());
        script[at] = rng.u8(..);
    }
    script
}

#[test]
fn random_input_neither_panics_nor_depends_on_its_pieces() {
    for seed in 0..3000 {
        let script = script(&mut Rng::with_seed(seed));
        fuzzing::conversation(&script);
        fuzzing::sql(&script);
        fuzzing::handshake(&[&[10, 2], &script[..]].concat());
    }
}
