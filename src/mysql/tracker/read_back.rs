//! Reads `LAST_INSERT_ID()` back after an insert, without making the client wait for that.
//!
//! The id in an OK will not do, since that may be one that the client has given itself. So a query follows the insert.
//! If the client's next request comes before the answer, it is sent right behind that query.

use super::{ClientSession, Saved, ServerSession, Topics};
use crate::mysql::{
    sql::Effects,
    wire::{Fields, HEADER_BYTES, Header, Violation, command, marker, write_command},
};

/// The id is set back to zero, so that the next client's own can be told from this one.
pub const READ_INSERT_ID: &str =
    "SELECT CAST(LAST_INSERT_ID() AS BINARY) c, CAST(LAST_INSERT_ID(0) AS BINARY) c LIMIT 1";
/// This also saves a count that would be lost. MySQL warns at each use of it.
const WITH_FOUND_ROWS: &str = "SELECT CAST(LAST_INSERT_ID() AS BINARY) c, CAST(LAST_INSERT_ID(0) AS BINARY) c, \
    CAST(FOUND_ROWS() AS BINARY) c LIMIT 1";

#[derive(Debug)]
pub struct ReadBack {
    packets: u8,
    has_found_rows: bool,
    /// Nobody else is waiting for the backend.
    pub(super) may_be_followed: bool,
}

impl ServerSession {
    pub fn begin_read_back(&mut self, client: &mut ClientSession, may_be_followed: bool, out: &mut Vec<u8>) {
        let mut has_found_rows = false;
        if let Saved::OnBackend(_) = client.copies().found_rows {
            has_found_rows = self.own_leftovers(client).contains(Effects::READS_FOUND_ROWS);
            client.copies().found_rows = Saved::Lost;
        }
        write_command(out, command::QUERY, if has_found_rows { WITH_FOUND_ROWS } else { READ_INSERT_ID }.as_bytes());
        self.overwrite_leftovers(has_found_rows);
        self.unread.topics -= Topics::INSERT_ID;
        self.read_back = Some(ReadBack { packets: 0, has_found_rows, may_be_followed });
    }

    /// Whether the answer is all that it is waiting for.
    #[inline]
    pub fn is_only_reading_back(&self) -> bool {
        self.read_back.is_some() && self.request.is_none() && self.own_replies == 0
    }

    /// Takes the whole packets of the answer from the front of `bytes`, and returns their size.
    pub fn take_read_back(&mut self, client: &mut ClientSession, bytes: &[u8]) -> Result<usize, Violation> {
        let mut taken = 0;
        while let Some(read_back) = &mut self.read_back
            && let Some(header) = Header::read(&bytes[taken..])
            && let Some(payload) = bytes[taken + HEADER_BYTES..].get(..header.length)
        {
            (taken, read_back.packets) = (taken + HEADER_BYTES + header.length, read_back.packets + 1);
            // The number of columns and their definitions come before the row.
            let (packets, row) = (read_back.packets, 4 + u8::from(read_back.has_found_rows));
            if payload.first() == Some(&marker::ERR) {
                self.overwrite_leftovers(true);
                (self.read_back, self.pins) = (None, self.pins | Effects::OTHER);
            } else if packets == row {
                let mut fields = Fields(payload);
                let mut next = || str::from_utf8(fields.counted().ok()?).ok()?.parse().ok();
                self.handle_insert_id(client, next().ok_or(Violation("an insert id is not a number"))?);
                if let Some(count) = next().and(next()) {
                    client.copies().found_rows = Saved::Copied(count);
                }
            } else if packets > row {
                self.read_back = None;
            }
        }
        // A request that had to wait must not keep the backend from others.
        if !self.is_busy() {
            client.plan_again();
        }
        Ok(taken)
    }

    pub fn handle_insert_id(&mut self, client: &mut ClientSession, id: u64) {
        if std::mem::take(&mut self.has_clients_insert_id) || id != 0 {
            client.insert_id = id;
        }
    }
}
