//! Writes messages.
//!
//! Logins, errors and the console use pgwire's message types, through [`encode`]. The other functions are for the path
//! of a query. They do not allocate, and they take a client's text as bytes, where pgwire would demand UTF-8.

use bytes::BytesMut;

pub const SYNC: &[u8] = b"S\0\0\0\x04";
pub const FLUSH: &[u8] = b"H\0\0\0\x04";
pub const TERMINATE: &[u8] = b"X\0\0\0\x04";
pub const AUTHENTICATION_OK: &[u8] = b"R\0\0\0\x08\0\0\0\0";
pub const PARSE_COMPLETE: &[u8] = b"1\0\0\0\x04";
pub const BIND_COMPLETE: &[u8] = b"2\0\0\0\x04";
pub const CLOSE_COMPLETE: &[u8] = b"3\0\0\0\x04";
pub const NO_DATA: &[u8] = b"n\0\0\0\x04";
/// The parameter list of a Parse that declares no types.
pub const NO_TYPES: &[u8] = &[0, 0];

pub fn encode(out: &mut Vec<u8>, message: impl pgwire::messages::Message) {
    let mut encoded = BytesMut::with_capacity(1 + message.message_length());
    // This fails only for a message beyond the protocol's size limits.
    if message.encode(&mut encoded).is_ok() {
        out.extend_from_slice(&encoded);
    }
}

#[inline]
pub fn message(out: &mut Vec<u8>, tag: u8, parts: &[&[u8]]) {
    start_of(out, tag, parts, 0);
}

/// Writes the start of a message. Its length includes `more` bytes, which the caller must send next.
#[inline(always)]
pub fn start_of(out: &mut Vec<u8>, tag: u8, parts: &[&[u8]], more: usize) {
    let length = 4 + parts.iter().map(|part| part.len()).sum::<usize>() + more;
    out.push(tag);
    out.extend_from_slice(&(length as u32).to_be_bytes());
    parts.iter().for_each(|part| out.extend_from_slice(part));
}

/// `types` is a count and that many OIDs, as in a ParameterDescription.
pub fn parse(out: &mut Vec<u8>, name: &[u8], sql: &[u8], types: &[u8]) {
    message(out, b'P', &[name, b"\0", sql, b"\0", types]);
}

pub fn describe_statement(out: &mut Vec<u8>, name: &[u8]) {
    message(out, b'D', &[b"S", name, b"\0"]);
}

pub fn close_statement(out: &mut Vec<u8>, name: &[u8]) {
    message(out, b'C', &[b"S", name, b"\0"]);
}

pub fn ready(out: &mut Vec<u8>, status: u8) {
    message(out, b'Z', &[&[status]]);
}

pub fn parameter_status(out: &mut Vec<u8>, name: &[u8], value: &[u8]) {
    message(out, b'S', &[name, b"\0", value, b"\0"]);
}
