//! Splits the client's bytes into messages. Only the start of a long message is buffered. The rest,
//! its tail, is streamed.

use std::sync::Arc;

use crate::{
    net::Pipe,
    postgres::{
        sql::{Dialect, Effects, Scanner, Suspects},
        wire::{HEADER, Message, Violation, header},
    },
};

/// This is PostgreSQL's limit on the length of messages that carry no SQL or data, such as Describe and Close.
const MAX_SMALL: usize = 10_000;

/// Returns the next message once it has arrived whole, or once its first `inspected` bytes have.
/// A Parse of up to `max_parse` bytes and a Query of up to `max_query` are always awaited whole.
#[inline]
pub fn peek_request(
    bytes: &[u8],
    max_parse: usize,
    max_query: usize,
    inspected: usize,
) -> Result<Option<Message<'_>>, Violation> {
    Message::peek(bytes, |tag, length| match tag {
        b'd' => Ok(0),
        b'P' if length <= max_parse => Ok(length),
        b'Q' if length <= max_query => Ok(length),
        b'Q' | b'P' | b'B' | b'F' => Ok(inspected),
        b'S' | b'H' if length == 0 => Ok(0),
        b'D' | b'E' | b'C' | b'c' | b'f' | b'X' if length <= MAX_SMALL => Ok(length),
        b'S' | b'H' | b'D' | b'E' | b'C' | b'c' | b'f' | b'X' => Err(Violation("invalid message length")),
        _ => Err(Violation("invalid frontend message type")),
    })
}

#[inline]
pub fn pass_or_skip(pipe: &mut Pipe, count: usize, is_forwarded: bool) {
    if is_forwarded { pipe.pass(count) } else { pipe.skip(count) }
}

/// Follows the client's message boundaries.
#[derive(Default)]
pub struct RequestFramer(Option<Tail>);

/// The part of a long message that is still to come.
struct Tail {
    left: usize,
    is_forwarded: bool,
    /// The scanner of the message's SQL, and whether the message is a Query, whose SQL runs at once.
    scan: Option<(Box<Scanner>, bool)>,
}

impl RequestFramer {
    pub fn has_tail(&self) -> bool {
        self.0.is_some()
    }

    pub fn is_forwarding_tail(&self) -> bool {
        self.0.as_ref().is_some_and(|tail| tail.is_forwarded)
    }

    pub fn finds_terminate(&self, unread: &[u8]) -> bool {
        let mut rest = unread.get(self.0.as_ref().map_or(0, |tail| tail.left)..);
        while let Some(bytes) = rest
            && let Ok(Some((tag, length))) = header(bytes)
        {
            if tag == b'X' {
                return true;
            }
            rest = bytes.get(HEADER + length..);
        }
        false
    }

    pub fn forward(&mut self, message: &Message, pipe: &mut Pipe) {
        pipe.pass(message.seen());
        self.expect_tail(message, true);
    }

    pub fn discard(&mut self, message: &Message, pipe: &mut Pipe) {
        pipe.skip(message.seen());
        self.expect_tail(message, false);
    }

    pub fn expect_tail(&mut self, message: &Message, is_forwarded: bool) {
        if message.uninspected > 0 {
            self.0 = Some(Tail { left: message.uninspected, is_forwarded, scan: None });
        }
    }

    /// If there is a tail, scans the SQL that begins with `start` and continues in the tail.
    #[inline]
    pub fn scan_tail(&mut self, start: &[u8], dialect: Dialect, suspects: Option<&Arc<Suspects>>, is_query: bool) {
        if let Some(tail) = &mut self.0 {
            let mut scanner = Box::new(Scanner::new(dialect, suspects));
            scanner.feed(start);
            tail.scan = Some((scanner, is_query));
        }
    }

    /// Forwards or drops the part of the tail that has arrived. When a scanned tail ends, returns the effects of its
    /// SQL and whether the message was a Query.
    #[inline]
    pub fn advance_tail(&mut self, pipe: &mut Pipe) -> Option<(Effects, bool)> {
        if self.has_tail() { self.take_from_tail(pipe) } else { None }
    }

    #[inline(never)]
    fn take_from_tail(&mut self, pipe: &mut Pipe) -> Option<(Effects, bool)> {
        let tail = self.0.as_mut()?;
        let chunk = &pipe.rest()[..tail.left.min(pipe.rest().len())];
        if let Some((scanner, _)) = &mut tail.scan {
            scanner.feed(chunk);
        }
        pass_or_skip(pipe, chunk.len(), tail.is_forwarded);
        tail.left -= chunk.len();
        let (scanner, is_query) = self.0.take_if(|tail| tail.left == 0)?.scan?;
        Some((scanner.finish(), is_query))
    }
}
