//! Moves bytes between a client and its backend: read into the thread's scratch buffer, let the protocol look, and
//! write in the same poll. Nothing here allocates while both sides keep up.

use std::{
    io,
    task::{Context, Poll},
    time::Instant,
};

use crate::net::{Link, Pipe, Scratch, consume, with_scratch};

/// After this many turns of a relay, other clients run. It is more than a query needs, and under a megabyte of a bulk
/// transfer.
pub const MAX_TURNS: usize = 6;
/// A client that has no backend gets this much buffered, in each direction.
pub const MAX_BYTES_WITHOUT_BACKEND: usize = 32 * 1024;
/// How far the pump reads past a request that has to wait, to notice a client that vanishes meanwhile.
const READ_AHEAD: usize = 64 * 1024;
/// Once a client has this much unread, its requests wait, since the pooler may answer some of them itself.
const MAX_UNSENT: usize = 1 << 20;

/// Why a protocol stopped taking a client's bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stop {
    NeedsBytes,
    /// Offer the rest again once the backend has replied.
    NeedsReplies,
    NeedsBackend,
    Terminated,
}

/// A client's socket, and how far its requests have got.
pub struct ClientLink {
    pub link: Link,
    pub stop: Stop,
    /// Set this when something has happened that may let waiting bytes go on.
    pub may_resume: bool,
    /// The client has closed its end after a goodbye, and its last requests are still being served.
    has_hung_up: bool,
}

/// What [`requests`] needs from a protocol's relay.
pub trait RequestSink {
    /// Anything that makes the relay leave the path of a query.
    type Event;

    /// Returns the client's link, and the backend's if it holds one.
    fn links(&mut self) -> (&mut ClientLink, Option<&mut Link>);

    /// Whether the protocol has something of its own to send to the backend.
    fn has_own_requests(&mut self) -> bool;

    /// Passes on what it can of `pipe`, borrows a backend if it needs one, and sets [`ClientLink::stop`].
    fn handle_requests(&mut self, pipe: &mut Pipe, now: Instant) -> Result<(), Self::Event>;

    /// The client has closed its end. Returns `Ok` if the bytes that wait end in a goodbye.
    fn handle_eof(&mut self) -> Result<(), Self::Event>;
}

impl ClientLink {
    pub fn new(mut link: Link) -> Self {
        link.inbox.shrink_to_fit();
        Self { link, stop: Stop::NeedsBytes, may_resume: true, has_hung_up: false }
    }
}

/// Moves one chunk from the client to the backend. Returns whether anything moved.
#[inline]
pub fn requests<S: RequestSink>(
    sink: &mut S,
    cx: &mut Context<'_>,
    scratch: &mut Scratch,
    now: Instant,
) -> Result<bool, S::Event> {
    let (client, backend) = sink.links();
    let (is_blocked, read_size) = match backend {
        Some(backend) => {
            (backend.poll_flush(cx).is_pending() || client.link.outbox.len() > MAX_UNSENT, scratch.read.len())
        }
        None => (client.link.outbox.len() > MAX_BYTES_WITHOUT_BACKEND, MAX_BYTES_WITHOUT_BACKEND),
    };
    if !is_blocked
        && std::mem::take(&mut client.may_resume)
        && (!client.link.inbox.is_empty() || sink.has_own_requests())
    {
        let mut inbox = std::mem::take(&mut sink.links().0.link.inbox);
        let (consumed, outcome) = forward(sink, cx, &inbox, &mut scratch.edited, now);
        if consumed == inbox.len() {
            scratch.spares.recycle(inbox);
        } else {
            consume(&mut inbox, consumed);
            sink.links().0.link.inbox = inbox;
        }
        return outcome.map(|()| true);
    }
    let client = sink.links().0;
    let wants_bytes = client.stop == Stop::NeedsBytes && !is_blocked;
    if client.has_hung_up || !wants_bytes && client.link.inbox.len() >= READ_AHEAD {
        return Ok(false);
    }
    match client.link.poll_read(cx, &mut scratch.read[..read_size]) {
        Poll::Pending => return Ok(false),
        Poll::Ready(Ok(read)) if wants_bytes && client.link.inbox.is_empty() => {
            let (consumed, outcome) = forward(sink, cx, read, &mut scratch.edited, now);
            scratch.spares.append(&mut sink.links().0.link.inbox, &read[consumed..]);
            outcome?;
        }
        Poll::Ready(Ok(read)) => {
            scratch.spares.append(&mut client.link.inbox, read);
            client.may_resume = true;
        }
        Poll::Ready(Err(_)) => {
            client.has_hung_up = true;
            sink.handle_eof()?;
        }
    }
    Ok(true)
}

/// Returns how much of `input` is used up, even if an event ends the turn.
fn forward<S: RequestSink>(
    sink: &mut S,
    cx: &mut Context<'_>,
    input: &[u8],
    edited: &mut Vec<u8>,
    now: Instant,
) -> (usize, Result<(), S::Event>) {
    let mut pipe = Pipe::new(input, edited);
    let outcome = sink.handle_requests(&mut pipe, now);
    if let (_, Some(backend)) = sink.links() {
        pipe.drain(|output| backend.send(cx, output));
    }
    (pipe.consumed(), outcome)
}

/// Moves one chunk from the backend to the client, through `handle`. Returns whether anything moved. The outer error
/// means that the backend is lost.
///
/// Call it only once the client's outbox is flushed. That way a client that does not read slows the server down.
#[inline]
pub fn replies<E>(
    backend: &mut Link,
    client: &mut ClientLink,
    cx: &mut Context<'_>,
    scratch: &mut Scratch,
    handle: impl FnOnce(&mut Pipe) -> Result<(), E>,
) -> io::Result<Result<bool, E>> {
    let read = match backend.poll_read(cx, &mut scratch.read)? {
        Poll::Ready(read) => read,
        Poll::Pending if client.may_resume && !backend.inbox.is_empty() => &[],
        Poll::Pending => return Ok(Ok(false)),
    };
    let inbox = &mut backend.inbox;
    let is_direct = inbox.is_empty();
    if !is_direct {
        inbox.extend_from_slice(read);
    }
    let mut pipe = Pipe::new(if is_direct { read } else { inbox }, &mut scratch.edited);
    let outcome = handle(&mut pipe);
    pipe.drain(|output| client.link.send(cx, output));
    let consumed = pipe.consumed();
    if is_direct {
        inbox.extend_from_slice(&read[consumed..])
    } else {
        consume(inbox, consumed)
    }
    client.may_resume |= consumed > 0;
    Ok(outcome.map(|()| consumed + read.len() > 0))
}

/// Copies both ways without looking at the bytes. It is ready when either side has closed.
pub fn splice(client: &mut Link, backend: &mut Link, cx: &mut Context<'_>) -> Poll<()> {
    let mut copy = |from: &mut Link, to: &mut Link| {
        std::task::ready!(to.poll_flush(cx));
        with_scratch(|scratch| from.poll_read(cx, &mut scratch.read).map_ok(|read| to.send(cx, read)))
    };
    loop {
        match (copy(client, backend), copy(backend, client)) {
            (Poll::Ready(Err(_)), _) | (_, Poll::Ready(Err(_))) => return Poll::Ready(()),
            (Poll::Pending, Poll::Pending) => return Poll::Pending,
            _ => {}
        }
    }
}
