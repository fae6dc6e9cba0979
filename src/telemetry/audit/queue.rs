//! The lines that wait to be written, and what happens when there are too many. This file does no I/O.

use super::{AuditEvent, WhenFull};

/// While logins are refused, the clients that are already in may fill the queue to this many times its limit.
const HEADROOM: usize = 4;

#[derive(Default)]
pub struct Queue {
    /// Whole lines.
    bytes: Vec<u8>,
    /// How many bytes the writer has taken and not finished with.
    in_flight: usize,
    limit: usize,
    when_full: WhenFull,
    pub lines_queued: u64,
    pub lines_dropped: u64,
    /// How many of the dropped lines the trail itself has been told of.
    reported_drops: u64,
}

impl Queue {
    pub fn set_limit(&mut self, limit: usize, when_full: WhenFull) {
        (self.limit, self.when_full) = (limit, when_full);
    }

    pub fn set_in_flight(&mut self, bytes: usize) {
        self.in_flight = bytes;
    }

    /// Returns false if the line is dropped. A stranger can cause a refusal, so that gets none of the headroom.
    pub fn push(&mut self, event: AuditEvent, line: &[u8]) -> bool {
        let has_headroom = self.when_full == WhenFull::Refuse && event != AuditEvent::Refusal;
        let has_room = self.unwritten_bytes() < if has_headroom { self.limit * HEADROOM } else { self.limit };
        if has_room {
            self.bytes.extend_from_slice(line);
            self.lines_queued += 1;
        } else {
            self.lines_dropped += 1;
        }
        has_room
    }

    /// Takes every line, and the number of those that were dropped since the last call.
    pub fn take(&mut self) -> (Vec<u8>, u64) {
        self.in_flight = self.bytes.len();
        let reported = std::mem::replace(&mut self.reported_drops, self.lines_dropped);
        (std::mem::take(&mut self.bytes), self.lines_dropped - reported)
    }

    /// Puts lines that could not be written back in front of the others.
    pub fn put_back(&mut self, lines: &[u8]) {
        self.bytes.splice(..0, lines.iter().copied());
    }

    /// Whether [`take`](Self::take) would return nothing.
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty() && self.reported_drops == self.lines_dropped
    }

    /// Whether the writer should not wait for a larger batch.
    pub fn is_urgent(&self) -> bool {
        self.bytes.len() >= self.limit / 4
    }

    pub fn unwritten_bytes(&self) -> usize {
        self.bytes.len() + self.in_flight
    }

    pub fn refuses_logins(&self) -> bool {
        self.when_full == WhenFull::Refuse && self.unwritten_bytes() >= self.limit
    }
}
