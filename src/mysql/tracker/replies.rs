//! Takes a backend's bytes, and gives the client its reply.
//!
//! A backend always has `CLIENT_DEPRECATE_EOF` and `CLIENT_SESSION_TRACK`. For a client that lacks the first, EOF
//! packets are added, and all packets after them are renumbered.

use super::{ClientSession, Interrupt, Kind, Request, ServerSession, begin, client::Phase, leftovers::Shown, outcome};
use crate::{
    mysql::{
        sql::Effects,
        wire::{
            Capabilities, Fields, HEADER_BYTES, Header, MAX_PAYLOAD, MyError, OkPacket, Status, Violation, code,
            command, marker, write_command, write_eof, write_packet,
        },
    },
    net::Pipe,
};

/// A row of OUT parameters up to this size is held back until the packet after it has come.
const MAX_LOOK_AHEAD: usize = 1 << 20;

/// How far the reply to the current request has got.
#[derive(Debug, Default)]
pub struct Reply {
    next: Expected,
    /// The bytes that remain of a row's current packet.
    left: usize,
    /// The last packet was full, so the next goes on with the same row.
    is_continued: bool,
    /// The client gets none of it, because the request is leasepool's own, or its file was withheld.
    pub is_muted: bool,
    pub has_timed_out: bool,
    /// The client gets these in place of the server's rows.
    pub own_rows: Option<Vec<Vec<u8>>>,
    pub shown: Shown,
    pub results: u32,
    /// How many rows of the current result have passed.
    pub rows: u64,
    /// How many of its results say that the session has changed.
    pub marks: u16,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
enum Expected {
    /// An OK, an error, a request for a file, or the number of columns.
    #[default]
    Result,
    Columns(u64),
    FirstRow,
    Rows,
    Prepared,
    /// The definitions that remain of a prepared statement's parameters or columns, and how many follow after those.
    Definitions(u16, u16),
    Text,
}

impl Reply {
    #[inline]
    pub(super) fn to(kind: Kind) -> Self {
        let next = match kind {
            Kind::Prepare => Expected::Prepared,
            Kind::Fetch | Kind::FieldList => Expected::Rows,
            Kind::Statistics => Expected::Text,
            _ => Expected::Result,
        };
        Self { next, ..Self::default() }
    }

    pub(super) fn to_own_prepare() -> Self {
        Self { is_muted: true, ..Self::to(Kind::Prepare) }
    }

    pub(super) fn is_between_packets(&self) -> bool {
        self.left == 0 && !self.is_continued
    }
}

/// Passes on what it can of `pipe`. If the server must be answered, that goes to `to_server`.
pub fn handle_server(
    client: &mut ClientSession,
    server: &mut ServerSession,
    pipe: &mut Pipe,
    to_server: &mut Vec<u8>,
) -> Result<(), Interrupt> {
    if server.read_back.is_some() {
        pipe.skip(server.take_read_back(client, pipe.rest())?);
        if server.read_back.is_some() {
            return Ok(());
        }
    }
    if server.own_replies > 0 && !begin::take_replies(server, pipe)? {
        return Ok(());
    }
    let mut turn = Turn { client, server, pipe };
    while turn.step(to_server)? {}
    Ok(())
}

struct Turn<'t, 'p> {
    client: &'t mut ClientSession,
    server: &'t mut ServerSession,
    pipe: &'t mut Pipe<'p>,
}

#[inline]
fn ends_rows(header: Header, first: u8) -> bool {
    first >= marker::EOF && header.length < MAX_PAYLOAD
}

impl Turn<'_, '_> {
    /// Returns false when it needs more bytes. Rows are streamed, and any other packet is taken whole.
    #[inline]
    fn step(&mut self, to_server: &mut Vec<u8>) -> Result<bool, Interrupt> {
        let reply = &mut self.server.reply;
        let count = reply.left.min(self.pipe.rest().len());
        self.pipe.pass(count);
        reply.left -= count;
        let Some(header) = Header::read(self.pipe.rest()) else { return Ok(false) };
        let arrived = &self.pipe.rest()[HEADER_BYTES..];
        let is_row = match (reply.next, arrived.first()) {
            _ if reply.is_continued => true,
            (_, None) => return Ok(false),
            (Expected::FirstRow | Expected::Rows, Some(first)) => !ends_rows(header, *first),
            _ => false,
        };
        if is_row {
            return Ok(self.begin_row(header, arrived));
        }
        if header.length == 0 || header.length == MAX_PAYLOAD {
            return Err(Violation("a packet that is not a row is empty or too long").into());
        }
        let Some(payload) = arrived.get(..header.length) else { return Ok(false) };
        self.handle_packet(header, payload, to_server).map(|()| true)
    }

    #[inline]
    fn begin_row(&mut self, header: Header, arrived: &[u8]) -> bool {
        if self.server.reply.own_rows.is_some() {
            return (arrived.len() >= header.length).then(|| self.skip(header)).is_some();
        }
        if self.server.reply.next == Expected::FirstRow {
            let Some(status) = self.status_before_rows(header, arrived) else { return false };
            self.end_definitions(status);
        }
        self.renumber(header);
        let reply = &mut self.server.reply;
        reply.rows += u64::from(!reply.is_continued);
        (reply.next, reply.left, reply.is_continued) = (Expected::Rows, header.length, header.length == MAX_PAYLOAD);
        true
    }

    /// Clients learn from the EOF before a row that it holds OUT parameters. The server says so only after that row.
    #[inline]
    fn status_before_rows(&self, row: Header, arrived: &[u8]) -> Option<Status> {
        let request = self.server.request.as_ref();
        let is_call = request.is_some_and(|it| it.kind == Kind::Execute && it.scan.effects.contains(Effects::CALLS));
        if !is_call || self.client.has(Capabilities::CLIENT_DEPRECATE_EOF) || row.length > MAX_LOOK_AHEAD {
            return Some(self.client.status);
        }
        let after = arrived.get(row.length..)?;
        let (header, next) = (Header::read(after)?, &after[HEADER_BYTES..]);
        if !ends_rows(header, *next.first()?) {
            return Some(self.client.status);
        }
        Some(
            OkPacket::parse(next.get(..header.length)?)
                .ok()
                .filter(|_| next[0] == marker::EOF)
                .map_or(self.client.status, |ok| ok.status),
        )
    }

    #[inline]
    fn end_definitions(&mut self, status: Status) {
        if !(self.client.has(Capabilities::CLIENT_DEPRECATE_EOF) || self.server.reply.is_muted) {
            write_eof(self.pipe.inject(), &mut self.client.sequence, status, 0);
        }
    }

    /// Passes a header on, under the number that the client expects.
    #[inline]
    fn renumber(&mut self, header: Header) {
        let own = Header::next(header.length, &mut self.client.sequence);
        if own == header {
            return self.pipe.pass(HEADER_BYTES);
        }
        self.pipe.skip(HEADER_BYTES);
        self.pipe.inject().extend_from_slice(&own.to_bytes());
    }

    #[inline]
    fn forward(&mut self, header: Header) {
        if self.server.reply.is_muted {
            return self.skip(header);
        }
        self.renumber(header);
        self.pipe.pass(header.length);
    }

    #[inline]
    fn skip(&mut self, header: Header) {
        self.pipe.skip(HEADER_BYTES + header.length);
    }

    #[inline]
    fn handle_packet(&mut self, header: Header, payload: &[u8], to_server: &mut Vec<u8>) -> Result<(), Interrupt> {
        let is_due =
            self.server.is_busy() && (self.server.reply.is_muted || matches!(self.client.phase, Phase::AwaitingReply));
        match (self.server.reply.next, payload[0]) {
            (_, marker::ERR) => {
                let error = MyError::parse(payload)?;
                if error.code.0 == outcome::TOO_MANY_STATEMENTS && is_due && self.prepare_with_more_room(to_server) {
                    self.skip(header);
                } else {
                    self.handle_error(header, error, is_due)?;
                }
            }
            _ if !is_due => return Err(Violation("the server sent a reply that was not due").into()),
            (Expected::Result, marker::OK | marker::EOF) | (Expected::FirstRow | Expected::Rows, _) => {
                return Ok(self.handle_ok(header, payload)?);
            }
            (Expected::Result, marker::LOCAL_INFILE) => self.handle_file_request(header, to_server),
            (Expected::Result, _) if self.server.reply.is_muted => return Err(Violation("a file gave rows").into()),
            (Expected::Result, _) => {
                self.server.reply.next = Expected::Columns(Fields(payload).length()?);
                (self.server.reply.shown.has_rows, self.server.reply.rows) = (true, 0);
                self.forward(header);
            }
            (Expected::Columns(left), _) => {
                self.server.reply.next = if left > 1 { Expected::Columns(left - 1) } else { Expected::FirstRow };
                self.forward(header);
            }
            (Expected::Prepared, _) => self.handle_prepared(header, payload)?,
            (Expected::Definitions(left, more), _) => {
                self.forward(header);
                if left == 1 {
                    self.end_definitions(self.client.status);
                }
                self.expect_definitions(left - 1, more);
            }
            (Expected::Text, _) => {
                self.forward(header);
                self.finish(None);
            }
        }
        Ok(())
    }

    fn expect_definitions(&mut self, first: u16, second: u16) {
        match (first, second) {
            (0, 0) => self.finish(None),
            (0, _) => self.server.reply.next = Expected::Definitions(second, 0),
            _ => self.server.reply.next = Expected::Definitions(first, second),
        }
    }

    fn handle_prepared(&mut self, header: Header, payload: &[u8]) -> Result<(), Violation> {
        let mut fields = Fields(payload);
        let (_, server_id, columns, parameters) = (fields.u8()?, fields.u32()?, fields.u16()?, fields.u16()?);
        self.server.reply.shown.has_warnings = fields.u8().and_then(|_| fields.u16()).is_ok_and(|count| count > 0);
        match outcome::record_prepare(self.client, self.server, server_id, parameters.into()) {
            Some(id) => {
                self.renumber(header);
                self.pipe.pass(1);
                self.pipe.skip(4);
                self.pipe.inject().extend_from_slice(&id.to_le_bytes());
                self.pipe.pass(header.length - 5);
            }
            None => self.skip(header),
        }
        self.expect_definitions(parameters, columns);
        Ok(())
    }

    /// Closes the backend's other statements, and sends the client's prepare again. Returns false if that cannot help.
    fn prepare_with_more_room(&mut self, to_server: &mut Vec<u8>) -> bool {
        let ServerSession { text: Some(text), statements, .. } = self.server else { return false };
        let has_made_room = statements.evict_down_to(0);
        if has_made_room {
            statements.write_closes(0, to_server);
            write_command(to_server, command::STMT_PREPARE, text);
        }
        has_made_room
    }

    /// A client that has not offered its files is never asked for one. The server gets an empty file instead.
    fn handle_file_request(&mut self, header: Header, to_server: &mut Vec<u8>) {
        self.server.outgoing.sequence = header.sequence.wrapping_add(1);
        self.server.reply.is_muted |= !self.client.has(Capabilities::CLIENT_LOCAL_FILES);
        self.forward(header);
        if self.server.reply.is_muted {
            to_server.extend_from_slice(&Header::next(0, &mut self.server.outgoing.sequence).to_bytes());
        } else {
            self.client.phase = Phase::Uploading;
        }
    }

    #[inline]
    fn handle_ok(&mut self, header: Header, payload: &[u8]) -> Result<(), Violation> {
        let ok = OkPacket::parse(payload)?;
        if self.server.reply.is_muted {
            return self.end_withheld_file(header, &ok);
        }
        let is_cursor = ok.status.contains(Status::SERVER_STATUS_CURSOR_EXISTS);
        if self.server.reply.next == Expected::FirstRow && !is_cursor {
            self.end_definitions(ok.status);
        }
        for row in self.server.reply.own_rows.take().into_iter().flatten() {
            write_packet(self.pipe.inject(), &mut self.client.sequence, |out| out.extend(row));
            self.server.reply.rows += 1;
        }
        let (client, is_marked) = (self.client.capabilities, ok.status.contains(Status::SERVER_SESSION_STATE_CHANGED));
        if payload[0] == marker::EOF && !client.contains(Capabilities::CLIENT_DEPRECATE_EOF) {
            self.skip(header);
            write_eof(self.pipe.inject(), &mut self.client.sequence, ok.status, ok.warnings);
        } else if is_marked
            && !self.wants_marks()
            && (ok.marks_change() || !client.contains(Capabilities::CLIENT_SESSION_TRACK))
        {
            self.skip(header);
            ok.write_without_mark(self.pipe.inject(), &mut self.client.sequence, client);
        } else {
            self.forward(header);
        }
        outcome::record_result(self.client, self.server, &ok, payload[0] == marker::EOF);
        self.server.reply.next = Expected::Result;
        if !ok.status.contains(Status::SERVER_MORE_RESULTS_EXISTS) {
            self.finish(None);
        }
        Ok(())
    }

    /// A request that names the tracker runs with the client's own value of it.
    fn wants_marks(&self) -> bool {
        let is_own = |request: &Request| request.scan.effects.contains(Effects::TRACKER);
        self.client.has(Capabilities::CLIENT_SESSION_TRACK)
            && (!self.client.hidden.contains(Effects::TRACKER) || self.server.request.as_ref().is_some_and(is_own))
    }

    /// The client gets the error that a server gives it. If later statements of its request are running, that error
    /// would hide them, so the connection ends.
    fn end_withheld_file(&mut self, header: Header, ok: &OkPacket) -> Result<(), Violation> {
        if ok.status.contains(Status::SERVER_MORE_RESULTS_EXISTS) {
            return Err(Violation("LOAD DATA LOCAL needs a client that allows local files"));
        }
        self.skip(header);
        let error =
            code::NOT_ALLOWED_COMMAND.with("LOAD DATA LOCAL is not allowed, since this client has not enabled it");
        error.write(self.pipe.inject(), &mut self.client.sequence);
        self.finish(Some(error));
        Ok(())
    }

    fn handle_error(&mut self, header: Header, mut error: MyError, is_due: bool) -> Result<(), Interrupt> {
        if !self.server.is_busy() {
            return Err(Interrupt::ServerFault(error.to_string()));
        }
        // The server gives up on a request that is larger than its max_allowed_packet, and then hangs up.
        if !is_due {
            self.server.is_broken = true;
            return Err(Interrupt::Fatal(crate::pool::Ending::BackendLost, Box::new(error)));
        }
        let is_rewritten = self.server.note_error_for_routing(&mut error, self.client.dialect.is_mariadb)
            || self.server.reply.has_timed_out;
        let is_own = self.client.has_planned();
        if self.server.reply.has_timed_out && error.code == code::QUERY_INTERRUPTED {
            error.text += " by leasepool's query_timeout";
        }
        if self.server.reply.next == Expected::FirstRow {
            self.end_definitions(self.client.status);
        }
        if is_own || is_rewritten {
            self.skip(header);
        } else {
            self.server.reply.is_muted = false;
            self.forward(header);
        }
        if !is_own && is_rewritten {
            error.write(self.pipe.inject(), &mut self.client.sequence);
        }
        self.finish(Some(error));
        Ok(())
    }

    #[inline]
    fn finish(&mut self, error: Option<MyError>) {
        outcome::finish(self.client, self.server, error);
        self.server.reply = Reply::default();
    }
}
