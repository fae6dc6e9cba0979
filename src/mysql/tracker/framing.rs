//! Streams a client's message through, one packet after another.

use crate::{
    mysql::wire::{HEADER_BYTES, Header, MAX_PAYLOAD},
    net::Pipe,
};

/// How far the client's current message has been read.
#[derive(Debug, Clone, Copy, Default)]
pub struct Incoming {
    /// The bytes that remain of the current packet.
    pub left: usize,
    pub is_last_packet: bool,
}

impl Incoming {
    #[inline]
    pub fn of(header: Header) -> Self {
        Self { left: header.length, is_last_packet: header.length < MAX_PAYLOAD }
    }

    #[inline]
    pub fn is_at_end(self) -> bool {
        self.left == 0 && self.is_last_packet
    }
}

/// Frames a message for the server, which may be a little longer than the client's.
///
/// If bytes were inserted into a full packet, as many must wait for the next header. They are the carry.
#[derive(Debug, Default)]
pub struct Outgoing {
    /// The number of the next packet, which differs from the client's once packets have been added on either side.
    pub sequence: u8,
    /// The bytes that still fit into the current packet.
    room: usize,
    is_full_packet: bool,
    carry: Vec<u8>,
}

impl Outgoing {
    /// Takes the header at the front of `pipe`, for a packet that will have `inserted` bytes more.
    #[inline]
    pub fn begin_packet(&mut self, pipe: &mut Pipe, header: Header, inserted: usize) {
        let own = Header::next(MAX_PAYLOAD.min(self.carry.len() + header.length + inserted), &mut self.sequence);
        (self.room, self.is_full_packet) = (own.length - self.carry.len(), own.length == MAX_PAYLOAD);
        if own == header && self.carry.is_empty() {
            return pipe.pass(HEADER_BYTES);
        }
        pipe.skip(HEADER_BYTES);
        pipe.inject().extend_from_slice(&own.to_bytes());
        pipe.inject().append(&mut self.carry);
    }

    /// Writes bytes of leasepool's own, which must fit into the packet.
    #[inline]
    pub fn inject(&mut self, pipe: &mut Pipe, bytes: &[u8]) {
        pipe.inject().extend_from_slice(bytes);
        self.room -= bytes.len();
    }

    #[inline]
    pub fn pass(&mut self, pipe: &mut Pipe, count: usize) {
        let passed = count.min(self.room);
        pipe.pass(passed);
        self.room -= passed;
        if passed < count {
            self.carry.extend_from_slice(&pipe.rest()[..count - passed]);
            pipe.skip(count - passed);
        }
    }

    #[inline]
    pub fn end_message(&mut self, pipe: &mut Pipe) {
        if std::mem::take(&mut self.is_full_packet) {
            pipe.inject().extend_from_slice(&Header::next(self.carry.len(), &mut self.sequence).to_bytes());
            pipe.inject().extend(std::mem::take(&mut self.carry));
        }
    }
}
