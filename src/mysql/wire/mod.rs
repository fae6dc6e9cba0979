//! Frames, reads and writes the packets of the MySQL protocol.
//!
//! A packet is a [`Header`] and a payload. A message of [`MAX_PAYLOAD`] bytes or more is split into full packets and
//! one shorter packet, which may be empty. Both sides number their packets in one sequence, which starts anew with
//! each command.

mod error;
pub mod handshake;
mod ok;

use std::io;

pub use error::{MyError, code};
pub use mysql_common::constants::{CapabilityFlags as Capabilities, StatusFlags as Status};
pub use ok::{OkPacket, write_eof, write_ok, write_ok_with_transaction_state};

use crate::net::Link;

pub const HEADER_BYTES: usize = 4;
pub const MAX_PAYLOAD: usize = 0xFF_FFFF;

/// The first byte of a request.
pub mod command {
    pub const QUIT: u8 = 0x01;
    pub const INIT_DB: u8 = 0x02;
    pub const QUERY: u8 = 0x03;
    pub const FIELD_LIST: u8 = 0x04;
    pub const REFRESH: u8 = 0x07;
    pub const STATISTICS: u8 = 0x09;
    pub const PROCESS_INFO: u8 = 0x0A;
    pub const PROCESS_KILL: u8 = 0x0C;
    pub const PING: u8 = 0x0E;
    pub const CHANGE_USER: u8 = 0x11;
    pub const STMT_PREPARE: u8 = 0x16;
    pub const STMT_EXECUTE: u8 = 0x17;
    pub const STMT_SEND_LONG_DATA: u8 = 0x18;
    pub const STMT_CLOSE: u8 = 0x19;
    pub const STMT_RESET: u8 = 0x1A;
    pub const SET_OPTION: u8 = 0x1B;
    pub const STMT_FETCH: u8 = 0x1C;
    pub const RESET_CONNECTION: u8 = 0x1F;
}

/// The first byte of a reply.
pub mod marker {
    pub const OK: u8 = 0x00;
    pub const AUTH_MORE_DATA: u8 = 0x01;
    pub const LOCAL_INFILE: u8 = 0xFB;
    /// This stands in a row, in place of a value.
    pub const NULL: u8 = 0xFB;
    /// During a login, this byte asks for another authentication plugin.
    pub const EOF: u8 = 0xFE;
    pub const ERR: u8 = 0xFF;
}

/// The peer has broken the protocol.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("protocol violation: {0}")]
pub struct Violation(pub &'static str);

impl From<Violation> for io::Error {
    fn from(violation: Violation) -> Self {
        Self::new(io::ErrorKind::InvalidData, violation)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Header {
    pub length: usize,
    pub sequence: u8,
}

impl Header {
    #[inline]
    pub fn read(bytes: &[u8]) -> Option<Self> {
        let word = u32::from_le_bytes(*bytes.first_chunk()?);
        Some(Self { length: word as usize & MAX_PAYLOAD, sequence: (word >> 24) as u8 })
    }

    /// Returns the header of the next packet in `sequence`, and advances that.
    #[inline]
    pub fn next(length: usize, sequence: &mut u8) -> Self {
        Self { length, sequence: std::mem::replace(sequence, sequence.wrapping_add(1)) }
    }

    #[inline]
    pub fn to_bytes(self) -> [u8; HEADER_BYTES] {
        (self.length as u32 | u32::from(self.sequence) << 24).to_le_bytes()
    }
}

/// Appends one packet, whose payload must be shorter than [`MAX_PAYLOAD`].
pub fn write_packet(out: &mut Vec<u8>, sequence: &mut u8, write_payload: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    out.extend_from_slice(&[0; HEADER_BYTES]);
    write_payload(out);
    let header = Header::next(out.len() - start - HEADER_BYTES, sequence);
    out[start..start + HEADER_BYTES].copy_from_slice(&header.to_bytes());
}

pub fn write_command(out: &mut Vec<u8>, command: u8, argument: &[u8]) {
    write_packet(out, &mut 0, |out| {
        out.push(command);
        out.extend_from_slice(argument);
    });
}

/// Appends a length-encoded integer.
pub fn write_length(out: &mut Vec<u8>, number: usize) {
    let (prefix, width): (&[u8], _) = match number {
        ..0xFB => (&[], 1),
        0xFB..=0xFFFF => (&[0xFC], 2),
        0x1_0000..=MAX_PAYLOAD => (&[0xFD], 3),
        _ => (&[0xFE], 8),
    };
    out.extend_from_slice(prefix);
    out.extend_from_slice(&(number as u64).to_le_bytes()[..width]);
}

/// Appends a length-encoded string.
pub fn write_counted(out: &mut Vec<u8>, bytes: &[u8]) {
    write_length(out, bytes.len());
    out.extend_from_slice(bytes);
}

/// Flushes the link, and reads one packet of at most `limit` bytes. `sequence` becomes the number of the next.
pub async fn receive(link: &mut Link, sequence: &mut u8, limit: usize) -> io::Result<Vec<u8>> {
    let header = Header::read(&link.take(HEADER_BYTES).await?).ok_or(Violation("a header is cut short"))?;
    *sequence = header.sequence.wrapping_add(1);
    if header.length > limit {
        return Err(Violation("a packet is too long").into());
    }
    link.take(header.length).await
}

/// Reads the fields of a payload in order.
#[derive(Clone, Copy)]
pub struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    const CUT_SHORT: Violation = Violation("a packet is cut short");

    #[inline]
    pub fn bytes(&mut self, count: usize) -> Result<&'a [u8], Violation> {
        self.0.split_off(..count).ok_or(Self::CUT_SHORT)
    }

    #[inline]
    fn array<const N: usize>(&mut self) -> Result<[u8; N], Violation> {
        self.bytes(N)?.try_into().map_err(|_| Self::CUT_SHORT)
    }

    #[inline]
    pub fn u8(&mut self) -> Result<u8, Violation> {
        self.array().map(u8::from_le_bytes)
    }

    #[inline]
    pub fn u16(&mut self) -> Result<u16, Violation> {
        self.array().map(u16::from_le_bytes)
    }

    #[inline]
    pub fn u32(&mut self) -> Result<u32, Violation> {
        self.array().map(u32::from_le_bytes)
    }

    /// Reads a length-encoded integer.
    #[inline]
    pub fn length(&mut self) -> Result<u64, Violation> {
        match self.u8()? {
            small @ ..=0xFA => Ok(small.into()),
            0xFC => self.u16().map(u64::from),
            0xFD => self.array().map(|[low, middle, high]| u32::from_le_bytes([low, middle, high, 0]).into()),
            0xFE => self.array().map(u64::from_le_bytes),
            _ => Err(Violation("a length is invalid")),
        }
    }

    /// Reads a length-encoded string.
    pub fn counted(&mut self) -> Result<&'a [u8], Violation> {
        let count = self.length()?.try_into().map_err(|_| Self::CUT_SHORT)?;
        self.bytes(count)
    }

    /// Reads up to a NUL, or to the end if there is none, as servers do.
    pub fn terminated(&mut self) -> &'a [u8] {
        let (text, rest) = self.0.split_at(memchr::memchr(0, self.0).unwrap_or(self.0.len()));
        self.0 = rest.get(1..).unwrap_or_default();
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lengths_are_read_as_they_were_written_at_each_change_of_width() {
        for (number, width) in [(250, 1), (251, 3), (0xFFFF, 3), (0x1_0000, 4), (MAX_PAYLOAD, 4), (1 << 24, 9)] {
            let mut out = Vec::new();
            write_length(&mut out, number);
            assert_eq!((Fields(&out).length(), out.len()), (Ok(number as u64), width));
            assert!(Fields(&out[..width - 1]).length().is_err());
        }
    }
}
