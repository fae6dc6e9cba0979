//! A socket, with whatever could not be written or used at once. Both are empty almost always.

use std::{
    future::poll_fn,
    io,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};

use super::{
    scratch::with_scratch,
    wire::{HEADER, Violation, header},
};
use crate::net::Stream;

/// How long a departing client gets to read its last bytes.
pub const LINGER: Duration = Duration::from_secs(2);

/// An emptied buffer keeps this much room, so that small leftovers do not allocate.
const ROOM_KEPT: usize = 256;

#[derive(Debug)]
pub struct Link {
    pub stream: Stream,
    pub inbox: Vec<u8>,
    /// Whatever is appended here goes out with the next flush.
    pub outbox: Vec<u8>,
    /// How much of the outbox is out.
    flushed: usize,
    pub bytes_read: u64,
    pub bytes_written: u64,
    /// A write has failed. The read side tells why, so from then on output is just dropped.
    is_deaf: bool,
}

impl Link {
    pub fn new(stream: Stream) -> Self {
        Self {
            stream,
            inbox: Vec::new(),
            outbox: Vec::new(),
            flushed: 0,
            bytes_read: 0,
            bytes_written: 0,
            is_deaf: false,
        }
    }

    /// Writes now, and copies only what the socket does not take.
    pub fn send(&mut self, cx: &mut Context<'_>, mut bytes: &[u8]) {
        if self.outbox.is_empty()
            && !bytes.is_empty()
            && let Poll::Ready(written) = self.poll_write(cx, bytes)
        {
            bytes = &bytes[written..];
        }
        self.outbox.extend_from_slice(bytes);
    }

    fn poll_write(&mut self, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<usize> {
        if !self.is_deaf {
            match ready!(Pin::new(&mut self.stream).poll_write(cx, bytes)) {
                Ok(written @ 1..) => {
                    self.bytes_written += written as u64;
                    return Poll::Ready(written);
                }
                _ => self.is_deaf = true,
            }
        }
        Poll::Ready(bytes.len())
    }

    #[inline]
    pub fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        while !self.outbox.is_empty() {
            let outbox = std::mem::take(&mut self.outbox);
            let written = self.poll_write(cx, &outbox[self.flushed..]);
            self.outbox = outbox;
            self.flushed += ready!(written);
            if self.flushed == self.outbox.len() {
                self.flushed = 0;
                consume(&mut self.outbox, usize::MAX);
            }
        }
        match &mut self.stream {
            Stream::Tls(tls) if !self.is_deaf => {
                Pin::new(tls).poll_flush(cx).map(|flushed| self.is_deaf = flushed.is_err())
            }
            _ => Poll::Ready(()),
        }
    }

    pub fn abandon_output(&mut self) {
        (self.outbox, self.flushed, self.is_deaf) = (Vec::new(), 0, true);
    }

    pub async fn flush(&mut self) {
        poll_fn(|cx| self.poll_flush(cx)).await;
    }

    /// The end of the stream is an error, as no caller expects it.
    #[inline]
    pub fn poll_read<'b>(&mut self, cx: &mut Context<'_>, buffer: &'b mut [u8]) -> Poll<io::Result<&'b [u8]>> {
        let mut filled = ReadBuf::new(buffer);
        ready!(Pin::new(&mut self.stream).poll_read(cx, &mut filled))?;
        match filled.filled().len() {
            0 => Poll::Ready(Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the connection was closed"))),
            count => {
                self.bytes_read += count as u64;
                Poll::Ready(Ok(&buffer[..count]))
            }
        }
    }

    /// Reads more into the inbox, and meanwhile writes the outbox.
    pub async fn fill(&mut self) -> io::Result<()> {
        poll_fn(|cx| {
            let _ = self.poll_flush(cx);
            with_scratch(|scratch| {
                self.poll_read(cx, &mut scratch.read).map_ok(|read| self.inbox.extend_from_slice(read))
            })
        })
        .await
    }

    pub async fn take(&mut self, count: usize) -> io::Result<Vec<u8>> {
        while self.inbox.len() < count {
            self.fill().await?;
        }
        let taken = self.inbox[..count].to_vec();
        consume(&mut self.inbox, count);
        Ok(taken)
    }

    /// One whole message. For logins and chores, which are not on the path of queries.
    pub async fn receive(&mut self, largest: usize) -> io::Result<(u8, Vec<u8>)> {
        let invalid = |violation| io::Error::new(io::ErrorKind::InvalidData, violation);
        match header(&self.take(HEADER).await?).map_err(invalid)? {
            Some((tag, length)) if length <= largest => Ok((tag, self.take(length).await?)),
            _ => Err(invalid(Violation("invalid message length"))),
        }
    }

    /// Reads and drops everything until the peer closes.
    pub async fn drain(&mut self) {
        while self.fill().await.is_ok() {
            consume(&mut self.inbox, usize::MAX);
        }
    }

    /// Closing with input unread would reset the connection, and could destroy an error on its way.
    pub async fn hang_up(&mut self) {
        let orderly = async {
            self.flush().await;
            self.stream.shutdown().await.ok();
            self.drain().await;
        };
        tokio::time::timeout(LINGER, orderly).await.ok();
    }

    /// The peer is not taking what we have for it.
    pub fn is_congested(&self) -> bool {
        !self.outbox.is_empty() || matches!(&self.stream, Stream::Tls(tls) if tls.get_ref().1.wants_write())
    }

    pub fn is_empty(&self) -> bool {
        self.inbox.is_empty() && self.outbox.is_empty()
    }
}

/// Drops the first `count` bytes, and the buffer itself if that leaves a large one empty.
pub fn consume(buffer: &mut Vec<u8>, count: usize) {
    buffer.drain(..count.min(buffer.len()));
    if buffer.capacity() > ROOM_KEPT && buffer.len() < buffer.capacity() / 8 {
        buffer.shrink_to_fit();
    }
}
