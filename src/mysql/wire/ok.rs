//! OK and EOF packets, which end a result and carry the session's status.

use super::{Capabilities, Fields, Status, Violation, marker, write_counted, write_length, write_packet};

/// The tracker's entry that only says that some state has changed.
const STATE_CHANGE: u8 = 2;
const TRANSACTION_STATE: u8 = 5;

/// An OK packet from a server that tracks the session. One that ends rows starts with [`marker::EOF`].
pub struct OkPacket<'a> {
    pub affected_rows: u64,
    pub insert_id: u64,
    pub status: Status,
    pub warnings: u16,
    /// The marker, the affected rows and the insert id.
    head: &'a [u8],
    info: &'a [u8],
    /// The entries of the session's trackers.
    changes: &'a [u8],
}

impl<'a> OkPacket<'a> {
    #[inline]
    pub fn parse(payload: &'a [u8]) -> Result<Self, Violation> {
        let mut fields = Fields(payload);
        let (_, affected_rows, insert_id) = (fields.u8()?, fields.length()?, fields.length()?);
        let head = &payload[..payload.len() - fields.0.len()];
        let (status, warnings) = (Status::from_bits_retain(fields.u16()?), fields.u16()?);
        let has_changes = status.contains(Status::SERVER_SESSION_STATE_CHANGED) && !fields.0.is_empty();
        let mut next = || if has_changes && !fields.0.is_empty() { fields.counted() } else { Ok(&[][..]) };
        Ok(Self { affected_rows, insert_id, status, warnings, head, info: next()?, changes: next()? })
    }

    /// Lists each entry whole, with its type first.
    fn entries(&self) -> impl Iterator<Item = &'a [u8]> {
        let mut fields = Fields(self.changes);
        std::iter::from_fn(move || {
            let rest = fields.0;
            fields.u8().and_then(|_| fields.counted()).ok()?;
            Some(&rest[..rest.len() - fields.0.len()])
        })
    }

    /// Whether the server says that the session has new state, which it does not name.
    #[inline]
    pub fn marks_change(&self) -> bool {
        !self.changes.is_empty() && self.entries().any(|entry| entry[0] == STATE_CHANGE)
    }

    /// Writes the packet again without the mark of a change, which leasepool has asked for and the client has not.
    /// A client that does not track its session gets no entries at all.
    pub fn write_without_mark(&self, out: &mut Vec<u8>, sequence: &mut u8, client: Capabilities) {
        let is_tracking = client.contains(Capabilities::CLIENT_SESSION_TRACK);
        let kept = || self.entries().filter(move |entry| is_tracking && entry[0] != STATE_CHANGE);
        let (kept_bytes, mut status) = (kept().map(<[u8]>::len).sum(), self.status);
        status.set(Status::SERVER_SESSION_STATE_CHANGED, kept_bytes > 0);
        write_packet(out, sequence, |out| {
            out.extend_from_slice(self.head);
            out.extend([status.bits(), self.warnings].into_iter().flat_map(u16::to_le_bytes));
            if !self.info.is_empty() || kept_bytes > 0 {
                write_counted(out, self.info);
            }
            if kept_bytes > 0 {
                write_length(out, kept_bytes);
                kept().for_each(|entry| out.extend_from_slice(entry));
            }
        });
    }
}

/// Writes an OK for which no row has changed. `first` is [`marker::OK`], or [`marker::EOF`] after rows.
pub fn write_ok(out: &mut Vec<u8>, sequence: &mut u8, first: u8, status: Status) {
    let [low, high] = status.bits().to_le_bytes();
    write_packet(out, sequence, |out| out.extend_from_slice(&[first, 0, 0, low, high, 0, 0]));
}

/// Writes an OK with the tracker's entry for a transaction that has just begun, or for none.
pub fn write_ok_with_transaction_state(out: &mut Vec<u8>, sequence: &mut u8, status: Status) {
    let [low, high] = (status | Status::SERVER_SESSION_STATE_CHANGED).bits().to_le_bytes();
    let state = if status.contains(Status::SERVER_STATUS_IN_TRANS) { b"T_______" } else { b"________" };
    write_packet(out, sequence, |out| {
        // An empty info follows the warnings. The list, its entry and the entry's text each start with their length.
        out.extend_from_slice(&[marker::OK, 0, 0, low, high, 0, 0, 0, 11, TRANSACTION_STATE, 9, 8]);
        out.extend_from_slice(state);
    });
}

/// Writes the EOF packet that clients without `CLIENT_DEPRECATE_EOF` expect.
#[inline]
pub fn write_eof(out: &mut Vec<u8>, sequence: &mut u8, status: Status, warnings: u16) {
    let [low, high] = (status - Status::SERVER_SESSION_STATE_CHANGED).bits().to_le_bytes();
    let [few, many] = warnings.to_le_bytes();
    write_packet(out, sequence, |out| out.extend_from_slice(&[marker::EOF, few, many, low, high]));
}
