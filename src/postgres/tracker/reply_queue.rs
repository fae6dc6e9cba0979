//! The queue of replies that a backend owes, and how COPY FROM STDIN changes it.
//!
//! The server ignores Sync during a COPY, and libpq sends a Sync before it knows that a statement is a COPY.
//! If the COPY succeeds, that Sync was ignored. If it fails, nothing tells whether the server had read the Sync
//! by then, so the tracker resynchronises: it sends a Sync and a Close of its own, and counts the replies.

use std::collections::VecDeque;

use super::{
    expected::{Expected, ScriptKind},
    framing::pass_or_skip,
    outcome::NotSent,
};
use crate::{
    net::Pipe,
    postgres::{
        state::{InternalName, Statement},
        wire::{HEADER, Message, Violation, header, write},
    },
};

/// The queue is limited, because each entry takes memory and a client may send a batch of any length.
const MAX_OWED: usize = 2048;
const MAX_IGNORED_SYNCS: usize = 1024;
/// The queue keeps capacity for this many replies between clients.
const KEPT_CAPACITY: usize = 64;

#[derive(Default)]
pub struct ReplyQueue {
    expected: VecDeque<Expected>,
    /// How many bytes of a partly received reply are still to come.
    tail_bytes: usize,
    is_tail_forwarded: bool,
    /// The request at the front is a COPY FROM STDIN, and the server has asked for its data.
    pub is_copying_in: bool,
}

impl ReplyQueue {
    pub fn push(&mut self, reply: Expected) {
        self.expected.push_back(reply);
    }

    pub fn pop(&mut self) -> Option<Expected> {
        self.expected.pop_front()
    }

    pub fn front(&self) -> Option<&Expected> {
        self.expected.front()
    }

    pub fn front_mut(&mut self) -> Option<&mut Expected> {
        self.expected.front_mut()
    }

    pub fn back(&self) -> Option<&Expected> {
        self.expected.back()
    }

    /// Lists the unnamed statements whose Parse has not been answered yet.
    pub fn unnamed_statements(&mut self) -> impl Iterator<Item = &mut Statement> {
        self.expected.iter_mut().filter_map(|reply| match reply {
            Expected::ParseUnnamed(statement) => statement.as_deref_mut(),
            _ => None,
        })
    }

    /// Whether the server is sure to answer the last message with a ReadyForQuery. It would skip a Query if an earlier
    /// message of the same batch failed, but a failed replay ends the client.
    pub fn ends_in_sure_ready(&self) -> bool {
        let mut last_first = self.expected.iter().rev();
        match last_first.next() {
            Some(Expected::Sync) => true,
            Some(Expected::Query) => matches!(
                last_first.next(),
                None | Some(Expected::Sync | Expected::Script { kind: ScriptKind::Replay, .. })
            ),
            _ => false,
        }
    }

    /// Whether only one reply is owed.
    pub fn is_last(&self) -> bool {
        self.expected.len() == 1
    }

    pub fn is_full(&self) -> bool {
        self.expected.len() >= MAX_OWED && !self.is_settled()
    }

    /// Whether a reply is owed, or has only partly arrived.
    pub fn awaits_bytes(&self) -> bool {
        !self.expected.is_empty() || self.tail_bytes > 0
    }

    pub fn is_forwarding_tail(&self) -> bool {
        self.tail_bytes > 0 && self.is_tail_forwarded
    }

    /// Whether every message has been answered, or the server can answer no more until the client sends COPY data.
    pub fn is_settled(&self) -> bool {
        !self.awaits_bytes() || self.awaits_copy_data()
    }

    /// Holds back the client's message until the earlier ones are settled.
    pub fn require_settled(&self) -> Result<(), NotSent> {
        if self.is_settled() { Ok(()) } else { Err(NotSent::Wait) }
    }

    /// Forwards or drops a reply that has been handled. Any bytes of it that are still to come are treated alike.
    #[inline]
    pub fn consume(&mut self, message: &Message, is_forwarded: bool, pipe: &mut Pipe) {
        pass_or_skip(pipe, message.seen(), is_forwarded);
        (self.tail_bytes, self.is_tail_forwarded) = (message.uninspected, is_forwarded);
        // The server ignores a CopyDone that comes outside a COPY.
        while let Some(Expected::CopyEnd { .. }) = self.front() {
            self.pop();
        }
    }

    /// Moves past rows, a Query's description of them, and COPY data by their headers alone. Returns whether another kind of message is next.
    #[inline]
    pub fn stream_rows(&mut self, pipe: &mut Pipe) -> Result<bool, Violation> {
        let is_query = matches!(self.front(), Some(Expected::Query));
        let forwards_rows = is_query || matches!(self.front(), Some(Expected::Execute));
        loop {
            self.finish_tail(pipe);
            match header(pipe.rest())? {
                Some((b'D' | b'd', size)) => (self.tail_bytes, self.is_tail_forwarded) = (HEADER + size, forwards_rows),
                Some((b'T', size)) if is_query => (self.tail_bytes, self.is_tail_forwarded) = (HEADER + size, true),
                next => return Ok(next.is_some()),
            }
        }
    }

    /// Moves past what has arrived of a partly received reply. Returns whether that is complete.
    #[inline]
    pub fn finish_tail(&mut self, pipe: &mut Pipe) -> bool {
        if self.tail_bytes > 0 {
            let count = self.tail_bytes.min(pipe.rest().len());
            pass_or_skip(pipe, count, self.is_tail_forwarded);
            self.tail_bytes -= count;
        }
        self.tail_bytes == 0
    }

    pub fn end_loan(&mut self) {
        self.is_copying_in = false;
        self.expected.shrink_to(KEPT_CAPACITY);
    }

    pub fn awaits_copy_data(&self) -> bool {
        self.is_copying_in && !self.expected.iter().any(|reply| matches!(reply, Expected::CopyEnd { .. }))
    }

    /// Whether it is unknown which Syncs the server has ignored. Nothing more may be sent until it is known.
    pub fn is_copy_in_doubt(&self) -> bool {
        matches!(self.back(), Some(Expected::CopyEnd { follows_sync: true } | Expected::Resync { .. }))
    }

    pub fn has_too_many_ignored_syncs(&self) -> bool {
        self.expected.len() > MAX_IGNORED_SYNCS && self.awaits_copy_data()
    }

    /// Ends the COPY, if there is one, and removes the messages that it consumed. Returns whether any was a Sync.
    #[inline]
    pub fn end_copy(&mut self) -> bool {
        if !std::mem::take(&mut self.is_copying_in) {
            return false;
        }
        let expected = &mut self.expected;
        let syncs = expected.iter().skip(1).take_while(|reply| matches!(reply, Expected::Sync)).count();
        let end = usize::from(matches!(expected.get(1 + syncs), Some(Expected::CopyEnd { .. })));
        expected.drain(expected.len().min(1)..expected.len().min(1 + syncs + end));
        syncs > 0
    }

    /// Starts to resynchronise after a COPY that had Syncs queued behind it has failed. Pop the COPY's entry first.
    pub fn start_resync(&mut self) -> Result<(), Violation> {
        if !self.expected.is_empty() {
            return Err(Violation("a request was sent in the middle of COPY"));
        }
        self.push(Expected::Resync { is_sent: false, withheld: None, has_forwarded: false });
        Ok(())
    }

    /// Sends the messages that resynchronise after a failed COPY, if they are due.
    #[inline]
    pub fn send_resync(&mut self, pipe: &mut Pipe) {
        if let Some(Expected::Resync { is_sent: is_sent @ false, .. }) = self.front_mut() {
            *is_sent = true;
            let out = pipe.inject();
            out.extend_from_slice(write::SYNC);
            write::close_statement(out, InternalName::new(0).as_bytes());
            out.extend_from_slice(write::FLUSH);
        }
    }
}
