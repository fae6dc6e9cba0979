//! Reads and writes PostgreSQL's messages as bytes. Relayed text is never decoded, so any client encoding works.
//!
//! The relay inspects each [`Message`] in place, reads its body with [`Fields`], and makes any message of its own with
//! [`mod@write`]. Logins and leasepool's own SQL, which is built as a [`Script`], wait for whole messages with
//! [`receive`]. A [`PgError`] is an ErrorResponse, and a [`Violation`] means that the peer broke the protocol.

mod error;
mod script;
pub mod write;

use std::io;

pub use error::{PgError, error_field, rewrite_error, sqlstate};
pub use script::Script;

use crate::net::Link;

pub const HEADER: usize = 5;
/// This is PostgreSQL's own limit.
const MAX_MESSAGE_BYTES: usize = 1 << 30;
/// A message up to this size is inspected whole. Of a longer one, only this many bytes are inspected. The largest
/// RowDescription and ParameterDescription both fit.
pub const MAX_INSPECTED_BYTES: usize = 320 * 1024;
/// The server ignores the bytes of a name beyond this length.
pub const MAX_NAME_BYTES: usize = 63;

/// The peer broke the protocol, so nothing more that it sends can be understood.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Violation(pub &'static str);

#[derive(Debug, Clone, Copy)]
pub struct Message<'a> {
    pub tag: u8,
    /// The inspected part of the body. For a short message, this is the whole body.
    pub body: &'a [u8],
    /// How many more bytes of the body follow the inspected part.
    pub uninspected: usize,
}

/// Returns the tag and the body's length, once the header is there.
#[inline]
pub fn header(bytes: &[u8]) -> Result<Option<(u8, usize)>, Violation> {
    let Some(&[tag, a, b, c, d]) = bytes.first_chunk() else { return Ok(None) };
    match u32::from_be_bytes([a, b, c, d]) as usize {
        length @ 4..=MAX_MESSAGE_BYTES => Ok(Some((tag, length - 4))),
        _ => Err(Violation("invalid message length")),
    }
}

/// Waits for one whole message, and returns its tag and body. This allocates, so it is not for the path of a query.
pub async fn receive(link: &mut Link, max_bytes: usize) -> io::Result<(u8, Vec<u8>)> {
    let invalid = |violation| io::Error::new(io::ErrorKind::InvalidData, violation);
    match header(&link.take(HEADER).await?).map_err(invalid)? {
        Some((tag, length)) if length <= max_bytes => Ok((tag, link.take(length).await?)),
        _ => Err(invalid(Violation("invalid message length"))),
    }
}

impl<'a> Message<'a> {
    /// Returns the first message in `bytes`, once enough of it has arrived. `inspected` is given the tag and the body's
    /// length, and returns how many bytes of the body are enough.
    #[inline]
    pub fn peek(
        bytes: &'a [u8],
        inspected: impl FnOnce(u8, usize) -> Result<usize, Violation>,
    ) -> Result<Option<Self>, Violation> {
        let Some((tag, length)) = header(bytes)? else { return Ok(None) };
        let seen = length.min(inspected(tag, length)?);
        Ok(bytes.get(HEADER..HEADER + seen).map(|body| Self { tag, body, uninspected: length - seen }))
    }

    /// Returns the length of the header and the inspected part.
    pub fn seen(&self) -> usize {
        HEADER + self.body.len()
    }
}

/// Reads the fields of a message's body.
#[derive(Debug, Clone, Copy)]
pub struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    const TOO_SHORT: Violation = Violation("a message is shorter than its fields");

    #[inline]
    pub fn text(&mut self) -> Result<&'a [u8], Violation> {
        // Most names of statements and portals are empty.
        let end = if self.0.first() == Some(&0) { Some(0) } else { memchr::memchr(0, self.0) };
        let end = end.ok_or(Violation("a string in a message has no end"))?;
        let text = &self.0[..end];
        self.0 = &self.0[end + 1..];
        Ok(text)
    }

    /// Reads a statement's or portal's name, truncated as the server would truncate it.
    pub fn name(&mut self) -> Result<&'a [u8], Violation> {
        self.text().map(|name| &name[..name.len().min(MAX_NAME_BYTES)])
    }

    pub fn bytes(&mut self, count: usize) -> Result<&'a [u8], Violation> {
        self.0.split_off(..count).ok_or(Self::TOO_SHORT)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], Violation> {
        let (array, rest) = self.0.split_first_chunk().ok_or(Self::TOO_SHORT)?;
        self.0 = rest;
        Ok(*array)
    }

    pub fn byte(&mut self) -> Result<u8, Violation> {
        self.array().map(u8::from_be_bytes)
    }

    pub fn count(&mut self) -> Result<usize, Violation> {
        self.array().map(|bytes| u16::from_be_bytes(bytes).into())
    }

    pub fn int(&mut self) -> Result<i32, Violation> {
        self.array().map(i32::from_be_bytes)
    }

    /// Reads a parameter or a column, which may be NULL.
    pub fn value(&mut self) -> Result<Option<&'a [u8]>, Violation> {
        usize::try_from(self.int()?).ok().map(|length| self.bytes(length)).transpose()
    }
}
