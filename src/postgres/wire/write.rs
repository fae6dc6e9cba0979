//! The few messages that the relay writes itself. They take bytes, where the protocol crates demand UTF-8.

pub const SYNC: &[u8] = b"S\0\0\0\x04";
pub const FLUSH: &[u8] = b"H\0\0\0\x04";
pub const TERMINATE: &[u8] = b"X\0\0\0\x04";
pub const PARSE_COMPLETE: &[u8] = b"1\0\0\0\x04";
pub const CLOSE_COMPLETE: &[u8] = b"3\0\0\0\x04";
pub const NO_DATA: &[u8] = b"n\0\0\0\x04";
/// The parameter list of a Parse that declares no types.
pub const NO_TYPES: &[u8] = &[0, 0];

#[inline]
pub fn message(out: &mut Vec<u8>, tag: u8, parts: &[&[u8]]) {
    start_of(out, tag, parts, 0);
}

/// The start of a message, which `more` bytes will follow.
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

pub fn authentication(out: &mut Vec<u8>, code: i32, data: &[u8]) {
    message(out, b'R', &[&code.to_be_bytes(), data]);
}
