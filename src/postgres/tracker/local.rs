//! Answers the messages that need no backend: a BEGIN, the end of a transaction that no backend has, and a ping.
//!
//! A BEGIN that is answered here is *deferred*. [`Tracker::start`](super::Tracker::start) sends it ahead of the first
//! statement, with no Sync in between, so the server skips that statement if the BEGIN fails.

use super::{
    ClientSession, SessionRules,
    transaction::{FAILED, IDLE, IN_TRANSACTION},
    unnamed::UnnamedStatement,
};
use crate::{
    net::Pipe,
    postgres::{
        sql::{self, Begin, Plain},
        state::{NamedStatement, Statement, StatementText, Statements},
        wire::{Fields, HEADER, Message, PgError, Violation, header, sqlstate, write},
    },
};

/// A transaction that the client is in, and that no backend has.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum LocalTransaction {
    #[default]
    None,
    Deferred(Begin),
    /// Its first statement was refused or cancelled before it got a backend.
    Failed,
}

impl LocalTransaction {
    pub fn status(self) -> u8 {
        match self {
            Self::None => IDLE,
            Self::Deferred(_) => IN_TRANSACTION,
            Self::Failed => FAILED,
        }
    }
}

/// Whether a BEGIN and a ping may skip the server.
#[derive(Clone, Copy)]
pub enum Shortcuts<'a> {
    /// A listener gets none, because its notifications must keep their place among its replies.
    None,
    /// The function says whether the pool is healthy.
    Allowed(&'a dyn Fn() -> bool),
}

pub struct Local<'a> {
    pub client: &'a mut ClientSession,
    pub to_client: &'a mut Vec<u8>,
    pub rules: &'a SessionRules,
    pub shortcuts: Shortcuts<'a>,
}

/// The command tag of a statement that was not sent, and the transaction that it leaves.
type Outcome = (&'static [u8], LocalTransaction);

impl Local<'_> {
    /// Answers the message if that needs no backend, and takes it from the pipe. Returns whether it did.
    #[inline]
    pub fn answer(&mut self, message: &Message, pipe: &mut Pipe) -> Result<bool, Violation> {
        let mut fields = Fields(message.body);
        let is_answered = match message.tag {
            b'H' | b'd' | b'c' | b'f' => true,
            _ if message.uninspected > 0 => false,
            b'S' => {
                write::ready(self.to_client, self.client.local.status());
                true
            }
            b'Q' => message.body.strip_suffix(b"\0").is_some_and(|sql| self.query(sql, &pipe.rest()[message.seen()..])),
            b'C' => self.close(fields.byte()?, fields.name()?),
            b'P' if message.body.first() != Some(&0) => {
                self.parse_named(fields.name()?, fields.text()?, fields.0, message.body.len())
            }
            b'P' | b'B' => return Ok(self.batch(pipe).is_some()),
            _ => false,
        };
        if is_answered {
            self.client.framer.discard(message, pipe);
        }
        Ok(is_answered)
    }

    #[inline]
    fn query(&mut self, sql: &[u8], following: &[u8]) -> bool {
        match Plain::of(sql) {
            Some(plain) if !sql.contains(&0) => match self.outcome_of(plain, following) {
                Some(outcome) => self.complete(plain, outcome),
                None => return false,
            },
            // Clients often send these after an error, and they must not wait, because the pool was just full.
            None if self.client.is_in_failed_transaction() && sql::starts_with_query(sql) => {
                let text = "current transaction is aborted, commands ignored until end of transaction block";
                PgError::new(sqlstate::IN_FAILED_TRANSACTION, text).write_error(self.to_client);
                write::ready(self.to_client, FAILED);
            }
            _ => return false,
        }
        self.client.set_unnamed(UnnamedStatement::None);
        true
    }

    /// Answers a whole batch that only runs a plain statement: perhaps a Parse, a Bind, perhaps a Describe, an Execute
    /// and a Sync. A batch that has not arrived whole goes to a server, which gives the same replies.
    #[inline]
    fn batch(&mut self, pipe: &mut Pipe) -> Option<()> {
        let mut rest = pipe.rest();
        let parsed = match take_message(&mut rest, b'P') {
            Some(body) => Some(body.strip_prefix(b"\0")?.strip_suffix(b"\0\0\0")?),
            None => None,
        };
        let parsed_plain =
            if let Some(sql) = parsed { Some(Plain::of(sql).filter(|_| !sql.contains(&0))?) } else { None };
        let name = statement_of_bare_bind(take_message(&mut rest, b'B')?)?;
        let plain = match parsed_plain {
            Some(plain) => name.is_empty().then_some(plain)?,
            None => self
                .client
                .statement(name)
                .filter(|it| it.types == write::NO_TYPES)
                .and_then(|it| Plain::of(&it.sql))?,
        };
        let describes = take_message(&mut rest, b'D').map_or(Some(false), |body| (body == b"P\0").then_some(true))?;
        take_message(&mut rest, b'E').filter(|body| matches!(body, [0, _, _, _, _]))?;
        take_message(&mut rest, b'S').filter(|body| body.is_empty())?;
        let outcome = self.outcome_of(plain, rest)?;

        if let Some(sql) = parsed {
            self.remember_unnamed(sql);
            self.to_client.extend_from_slice(write::PARSE_COMPLETE);
        }
        self.to_client.extend_from_slice(write::BIND_COMPLETE);
        if describes {
            self.to_client.extend_from_slice(write::NO_DATA);
        }
        self.complete(plain, outcome);
        pipe.skip(pipe.rest().len() - rest.len());
        Some(())
    }

    /// Returns `None` if a server must answer. `following` is what the client has sent behind the statement.
    fn outcome_of(&self, plain: Plain, following: &[u8]) -> Option<Outcome> {
        use LocalTransaction::{Deferred, Failed};
        let local = self.client.local;
        match (plain, local, self.shortcuts) {
            (Plain::Commit, Deferred(_), _) => Some((b"COMMIT\0", LocalTransaction::None)),
            (Plain::Commit | Plain::Rollback, Deferred(_) | Failed, _) => Some((b"ROLLBACK\0", LocalTransaction::None)),
            (_, Failed, _) => None,
            // psycopg sends this after each rollback, and a rollback must not wait when the pool is full.
            (Plain::DeallocateAll, ..) => Some((b"DEALLOCATE ALL\0", local)),
            (Plain::Empty, _, Shortcuts::Allowed(is_healthy)) if is_healthy() => Some((b"", local)),
            (Plain::Begin(begin), LocalTransaction::None, Shortcuts::Allowed(_))
                if self.may_defer(begin, following) =>
            {
                Some((if begin.is_start { b"START TRANSACTION\0" } else { b"BEGIN\0" }, Deferred(begin)))
            }
            _ => None,
        }
    }

    fn may_defer(&self, begin: Begin, following: &[u8]) -> bool {
        let client = &*self.client;
        // A short `statement_timeout` could cancel even a BEGIN.
        let may_fail =
            client.settings.needs_round_trip || client.parameters.is_standby && begin.error_on_standby().is_some();
        // A second request would have to wait until the server has confirmed the BEGIN.
        self.rules.defers_begin() && !may_fail && !client.has_new_begin && !has_two_requests(following)
    }

    fn complete(&mut self, plain: Plain, (tag, local): Outcome) {
        if plain == Plain::DeallocateAll {
            self.client.statements = Statements::default();
        }
        write::message(self.to_client, if plain == Plain::Empty { b'I' } else { b'C' }, &[tag]);
        write::ready(self.to_client, local.status());
        self.client.local = local;
    }

    fn close(&mut self, kind: u8, name: &[u8]) -> bool {
        match (kind, name) {
            (b'S', b"") => self.client.set_unnamed(UnnamedStatement::None),
            (b'S', name) => self.client.statements.remove(name),
            (b'P', _) => {}
            _ => return false,
        }
        self.to_client.extend_from_slice(write::CLOSE_COMPLETE);
        true
    }

    /// pgbench prepares each statement with a blocking call, on the thread that its other clients need to finish their
    /// transactions. Waiting for a backend there could deadlock. So a BEGIN is prepared without one, and its first run
    /// is not deferred, so that the client has a backend when it prepares the rest of that transaction.
    fn parse_named(&mut self, name: &[u8], text: &[u8], types: &[u8], length: usize) -> bool {
        let client = &mut *self.client;
        let is_begin = match Plain::of(text) {
            Some(Plain::Begin(_)) if !client.is_in_failed_transaction() => true,
            Some(Plain::Commit | Plain::Rollback) => false,
            _ => return false,
        };
        let is_free = client.statements.get(name).is_none()
            && client.statements.can_remember(name, length, self.rules.statement_bytes_per_client);
        if !(is_free && types == write::NO_TYPES) {
            return false;
        }
        let Some(sql) = client.statements.share_text(text, &client.store) else { return false };
        let effects = sql::scan_with(text, client.parameters.dialect, client.suspects.as_ref());
        let statement = Statement { sql, types: types.to_vec(), columns: Some(0), effects, ..Statement::default() };
        client.statements.insert(name, NamedStatement::new(statement, Some(client.settings.literals)));
        client.has_new_begin |= is_begin;
        self.to_client.extend_from_slice(write::PARSE_COMPLETE);
        true
    }

    /// Reuses the buffers of the last unnamed statement, so that this does not allocate.
    fn remember_unnamed(&mut self, text: &[u8]) {
        let client = &mut *self.client;
        let mut statement = match std::mem::take(&mut client.unnamed) {
            UnnamedStatement::Remembered(old) => old,
            _ => Box::default(),
        };
        if let StatementText::Inline(sql) = &mut statement.sql {
            text.clone_into(sql);
        }
        write::NO_TYPES.clone_into(&mut statement.types);
        (statement.whole, statement.has_resolved_types, statement.columns) = (None, false, Some(0));
        statement.effects = sql::scan_with(text, client.parameters.dialect, client.suspects.as_ref());
        statement.parsed_under = None;
        client.set_unnamed(UnnamedStatement::Remembered(statement));
    }
}

/// Takes the first message and returns its body, if it is whole and has this tag.
#[inline]
fn take_message<'b>(bytes: &mut &'b [u8], tag: u8) -> Option<&'b [u8]> {
    let (_, length) = header(bytes).ok()?.filter(|(found, _)| *found == tag)?;
    bytes.split_off(..HEADER + length).map(|message| &message[HEADER..])
}

/// Returns the statement's name, if the Bind is for the unnamed portal and has no parameters.
#[inline]
fn statement_of_bare_bind(body: &[u8]) -> Option<&[u8]> {
    let mut fields = Fields(body.strip_prefix(b"\0")?);
    let name = fields.name().ok()?;
    // The number of parameters stands between two lists of formats.
    let result_formats = match fields.0 {
        [0, 0, 0, 0, rest @ ..] | [0, 1, 0, 0 | 1, 0, 0, rest @ ..] => rest,
        _ => return None,
    };
    matches!(result_formats, [0, 0] | [0, 1, 0, 0 | 1]).then_some(name)
}

fn has_two_requests(mut bytes: &[u8]) -> bool {
    while let Ok(Some((tag, length))) = header(bytes) {
        bytes = bytes.get(HEADER + length..).unwrap_or_default();
        if matches!(tag, b'S' | b'Q' | b'F') {
            return !bytes.is_empty();
        }
    }
    false
}
