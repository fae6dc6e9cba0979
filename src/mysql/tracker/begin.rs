//! Answers a BEGIN at once, and sends it with the transaction's first request.
//!
//! A server runs each command whether or not the one before has failed. So the request may follow its BEGIN at once
//! only if it cannot write without that: see [`Opening`]. Any other request waits for the BEGIN's OK.

use super::{ClientSession, Interrupt, Kind, Request, ServerSession, leftovers::Shown};
use crate::{
    frontend::Words,
    mysql::{
        sql::Effects,
        state::{
            Defaults, Settings, is_on,
            variables::{COMPLETION_TYPE, READ_ONLY, SQL_MODE, TRANSACTION_TRACKER},
        },
        wire::{Capabilities, HEADER_BYTES, Header, MyError, OkPacket, Status, command, marker, write_command},
    },
    net::Pipe,
};

/// What the scan finds in a BEGIN.
pub const OF_BEGIN: Effects = Effects::BEGINS.union(Effects::UNLOCKS).union(Effects::NEEDS_DATABASE);
/// A SELECT with no other effects than these writes nothing.
pub(super) const OF_READING: Effects =
    Effects::SELECTS.union(Effects::USES_TABLES).union(Effects::RUNS).union(Effects::NEEDS_DATABASE);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Begin {
    Plain,
    ReadOnly,
}

/// How a deferred BEGIN is sent.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Opening {
    /// It is the first statement of the request's own query. A server runs no statement of a query after an error.
    Joined,
    /// It is a command of its own, and the request follows at once, because that writes nothing.
    Ahead,
    /// It is a command of its own, and the request waits.
    Alone,
}

impl Begin {
    /// Returns what a plain BEGIN amounts to under these settings, or `None` if it or a COMMIT does more than usual.
    pub fn under(settings: &Settings, defaults: &Defaults) -> Option<Self> {
        let value = |name| settings.value(name, defaults).as_deref();
        // In MariaDB's mode for Oracle, BEGIN starts a block.
        let is_oracle =
            value(SQL_MODE).is_some_and(|modes| modes.split(|byte| *byte == b',').any(|it| it == b"ORACLE"));
        let is_usual = value(COMPLETION_TYPE).is_none_or(|it| it == b"NO_CHAIN")
            && value(TRANSACTION_TRACKER).is_none_or(|it| it == b"OFF")
            && !is_oracle;
        is_usual.then(|| if is_on(settings.value(READ_ONLY, defaults)) { Self::ReadOnly } else { Self::Plain })
    }

    pub(super) fn of(mut words: Words) -> Option<Self> {
        let begin = if words.take("START TRANSACTION") {
            if words.take("READ ONLY") { Self::ReadOnly } else { Self::Plain }
        } else {
            (words.take("BEGIN WORK") || words.take("BEGIN")).then_some(Self::Plain)?
        };
        words.is_at_end().then_some(begin)
    }

    pub fn sql(self) -> &'static [u8] {
        match self {
            Self::Plain => b"START TRANSACTION;",
            Self::ReadOnly => b"START TRANSACTION READ ONLY;",
        }
    }
}

/// Returns whether the query needs no more than an OK. That holds for a plain BEGIN, and for the end of a transaction
/// in which nothing has run.
#[inline]
pub fn answer(client: &mut ClientSession, server: Option<&ServerSession>, text: &[u8], effects: Effects) -> bool {
    if client.deferred.is_some() {
        let mut words = Words(text);
        let is_end = ["COMMIT WORK", "COMMIT", "ROLLBACK WORK", "ROLLBACK"].iter().any(|verb| words.take(verb));
        if !(is_end && words.is_at_end()) {
            return false;
        }
        client.deferred = None;
        client.status -= Status::SERVER_STATUS_IN_TRANS | Status::SERVER_STATUS_IN_TRANS_READONLY;
    } else {
        if !(effects.contains(Effects::BEGINS) && client.rules.defers_begin() && server.is_none_or(is_idle)) {
            return false;
        }
        let (Some(usual), Some(begin)) = (client.usual_begin, Begin::of(Words(text))) else { return false };
        client.deferred = Some(begin);
        client.status |= Status::SERVER_STATUS_IN_TRANS;
        client.status.set(Status::SERVER_STATUS_IN_TRANS_READONLY, [usual, begin].contains(&Begin::ReadOnly));
    }
    client.leftovers.handle_own_statement(client.dialect.is_mariadb);
    true
}

/// Whether a backend that the client still holds has nothing on it that a BEGIN would end or depend on.
fn is_idle(server: &ServerSession) -> bool {
    server.request.is_none()
        && server.own_replies == 0
        && !(server.needs_status() || server.is_in_transaction() || server.is_pinned())
        && server.unread.can_wait(false)
}

impl Opening {
    pub(super) fn of(request: &Request, client: &ClientSession) -> Self {
        let effects = request.scan.effects;
        let knows_code = !client.suspects.is_all_harmless;
        let only_reads =
            effects.contains(Effects::SELECTS) && OF_READING.contains(effects - Effects::PREFERS_PRIMARY) && knows_code;
        // The server must not find more statements than it would have allowed, nor a second one that is empty.
        let may_join = !request.is_large
            && (!request.has_semicolon || client.has(Capabilities::CLIENT_MULTI_STATEMENTS))
            && (!effects.is_empty() || request.scan.followed > 0 || request.scan.traces.is_some());
        match request.kind {
            Kind::Prepare => Self::Ahead,
            // What such a request may read depends on what the BEGIN leaves.
            _ if effects.intersects(Effects::READS_LEFTOVERS) || request.scan.question.is_some() => Self::Alone,
            Kind::Query if may_join => Self::Joined,
            Kind::Query | Kind::Execute if only_reads => Self::Ahead,
            _ => Self::Alone,
        }
    }

    /// Writes what goes before the request's first packet. Returns the SQL that goes into that packet.
    pub(super) fn send(self, client: &mut ClientSession, server: &mut ServerSession, pipe: &mut Pipe) -> &'static [u8] {
        let Some(begin) = client.deferred.take() else { return b"" };
        let is_mariadb = client.dialect.is_mariadb;
        server.leftovers_of(client).record(OF_BEGIN, Shown::default(), is_mariadb);
        (server.own_replies, server.has_joined_begin) = (1, self == Self::Joined);
        if self != Self::Joined {
            write_command(pipe.inject(), command::QUERY, begin.sql());
            return b"";
        }
        // If this fails, the query is a syntax error.
        if !std::mem::replace(&mut server.has_multi_statements, true) {
            write_command(pipe.inject(), command::SET_OPTION, &0u16.to_le_bytes());
            server.own_replies += 1;
        }
        begin.sql()
    }
}

/// Drops the replies to what [`Opening::send`] has sent. Returns false if it needs more bytes.
pub fn take_replies(server: &mut ServerSession, pipe: &mut Pipe) -> Result<bool, Interrupt> {
    while server.own_replies > 0 {
        let payload = Header::read(pipe.rest()).and_then(|header| pipe.rest()[HEADER_BYTES..].get(..header.length));
        let Some(payload) = payload else { return Ok(false) };
        if payload.first() == Some(&marker::ERR) {
            return Err(Interrupt::ServerFault(format!(
                "it refused to begin the transaction: {}",
                MyError::parse(payload)?
            )));
        }
        if server.own_replies == 1 {
            let status = OkPacket::parse(payload)?.status;
            if std::mem::take(&mut server.has_joined_begin) && !status.contains(Status::SERVER_MORE_RESULTS_EXISTS) {
                return Err(Interrupt::ServerFault("it found the transaction's first query empty".into()));
            }
            server.set_status(status);
        }
        pipe.skip(HEADER_BYTES + payload.len());
        server.own_replies -= 1;
    }
    Ok(true)
}
