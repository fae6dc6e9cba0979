//! The client's side of a session, and the messages that are answered while it holds no backend.

use std::sync::Arc;

use super::{
    SessionRules,
    framing::{RequestFramer, peek_request},
    outcome::{Fault, Stop},
    refusal::RefusedRequest,
    sequences::SequenceUse,
    transaction::{FAILED, IDLE},
    unnamed::UnnamedStatement,
};
use crate::{
    frontend::pump::MAX_BYTES_WITHOUT_BACKEND,
    net::Pipe,
    pool::Ending,
    postgres::{
        sql::{self, Flags, Suspects},
        state::{NamedStatement, Parameters, Settings, Statement, StatementTextStore, Statements, TextId},
        wire::{Fields, Message, PgError, Violation, sqlstate, write},
    },
};

/// The session as the client sees it: all the state that it would have on a connection of its own.
#[derive(Default)]
pub struct ClientSession {
    /// The id is never zero.
    pub(super) id: u64,
    /// Clients of one configured user have the same number here.
    pub(super) user: u64,
    /// The process id that the client was given at login.
    pub pid: i32,
    /// The settings from the startup packet, to which RESET returns.
    pub startup: Arc<Settings>,
    pub settings: Arc<Settings>,
    /// The ParameterStatus values that the client has been sent.
    pub(super) parameters: Arc<Parameters>,
    pub(super) statements: Statements,
    pub(super) store: Arc<StatementTextStore>,
    pub(super) unnamed: UnnamedStatement,
    /// The text of the last unnamed Parse, if it is large and no Bind has used it yet.
    pub(super) unused_text: Option<TextId>,
    /// A BEGIN was cancelled before it got a backend, so the client is in a failed transaction that no backend has.
    pub(super) is_failed: bool,
    pub(super) framer: RequestFramer,
    refusal: Option<Box<RefusedRequest>>,
    /// The id of the backend that the client used last, or zero.
    pub(super) last_server: u64,
    pub(super) sequences: SequenceUse,
    /// The stored code that its SQL is scanned for. This is `None` for a database that has no suspects.
    pub(super) suspects: Option<Arc<Suspects>>,
    pub(super) discoveries: u32,
    /// How many requests the server has answered.
    pub queries: u64,
    /// How many of the answered requests left the server outside a transaction.
    pub transactions: u64,
}

impl ClientSession {
    pub fn new(
        id: u64,
        user: u64,
        startup: Arc<Settings>,
        parameters: Arc<Parameters>,
        store: Arc<StatementTextStore>,
    ) -> Self {
        Self { id, user, settings: startup.clone(), startup, parameters, store, ..Self::default() }
    }

    /// Replaces `shown` with the name that the server reports, unless that is only its spelling of the same name.
    pub fn update_application_name(&self, shown: &mut Box<str>) {
        let reported = String::from_utf8_lossy(self.parameters.get(b"application_name").unwrap_or_default());
        // PostgreSQL 16 writes a byte that is not ASCII in hex, and older versions write a question mark.
        let is_spelling = |in_hex| {
            let spell = |byte: u8| match byte {
                b' '..=b'~' => char::from(byte).to_string(),
                _ if in_hex => format!("\\x{byte:02x}"),
                _ => "?".to_owned(),
            };
            shown.bytes().map(spell).collect::<String>() == reported
        };
        if shown.is_ascii() || !(is_spelling(true) || is_spelling(false)) {
            *shown = reported.into();
        }
    }

    pub(super) fn statement(&self, name: &[u8]) -> Option<&Statement> {
        match &self.unnamed {
            UnnamedStatement::Remembered(statement) if name.is_empty() => Some(statement),
            _ => self.statements.get(name).map(|named| &named.statement),
        }
    }

    /// Scans for other suspects from now on, and scans the client's prepared statements again.
    pub fn set_suspects(&mut self, suspects: Arc<Suspects>) {
        self.discoveries = suspects.discoveries;
        self.suspects = Some(suspects).filter(|suspects| !suspects.is_empty());
        let unnamed =
            if let UnnamedStatement::Remembered(unnamed) = &mut self.unnamed { Some(&mut **unnamed) } else { None };
        self.statements.iter_mut().chain(unnamed).for_each(|statement| statement.scan_again(self.suspects.as_ref()));
    }

    /// If the current message has a tail, scans the SQL that begins with `start` and continues there.
    #[inline]
    pub(super) fn scan_tail(&mut self, start: &[u8], is_query: bool) {
        self.framer.scan_tail(start, self.parameters.dialect, self.suspects.as_ref(), is_query);
    }

    /// Refuses the client's next request. The request will not run, and gets `error` as its reply.
    pub fn handle_refusal(&mut self, error: PgError) {
        self.refusal = Some(Box::new(RefusedRequest::new(error)));
    }

    /// Whether `unread`, the last bytes that the client sent, contain a Terminate.
    pub fn has_sent_terminate(&self, unread: &[u8]) -> bool {
        self.framer.finds_terminate(unread)
    }

    pub fn is_between_requests(&self) -> bool {
        self.refusal.is_none() && !self.framer.has_tail()
    }

    /// Takes the bytes of a client that holds no backend, up to the first message that needs one.
    pub fn handle_without_backend(
        &mut self,
        pipe: &mut Pipe,
        to_client: &mut Vec<u8>,
        rules: &SessionRules,
    ) -> Result<Stop, Fault> {
        loop {
            if let Some((effects, _)) = self.framer.advance_tail(pipe) {
                self.note_refused(effects.flags);
            }
            if self.framer.has_tail() {
                return Ok(Stop::NeedsBytes);
            }
            if self.refusal.as_ref().is_some_and(|refusal| refusal.is_simple()) {
                self.report_refusal(true, to_client)?;
            }
            let Some(message) = peek_request(pipe.rest(), 0, 0, MAX_BYTES_WITHOUT_BACKEND)? else {
                return Ok(Stop::NeedsBytes);
            };
            match message.tag {
                b'X' => return Ok(Stop::Terminated),
                _ if self.refusal.is_some() => self.refuse(&message, pipe, to_client)?,
                _ if self.answer_locally(&message, to_client, rules)? => self.framer.discard(&message, pipe),
                _ => return Ok(Stop::NeedsBackend),
            }
        }
    }

    /// Answers the message if that needs no backend. Returns whether it did.
    fn answer_locally(
        &mut self,
        message: &Message,
        to_client: &mut Vec<u8>,
        rules: &SessionRules,
    ) -> Result<bool, Violation> {
        let mut fields = Fields(message.body);
        match message.tag {
            b'H' | b'd' | b'c' | b'f' => {}
            b'S' => write::ready(to_client, self.status()),
            b'Q' if self.is_failed && message.uninspected == 0 => {
                return Ok(self.answer_in_failed(fields.text()?, to_client));
            }
            // psycopg sends DEALLOCATE ALL after each rollback, and a rollback must not wait when the pool is full.
            b'Q' if !self.is_failed && sql::is_deallocate_all(message.body) => {
                self.statements = Statements::default();
                self.drop_unnamed();
                write::message(to_client, b'C', &[b"DEALLOCATE ALL\0"]);
                write::ready(to_client, IDLE);
            }
            b'C' => {
                match (fields.byte()?, fields.name()?) {
                    (b'S', b"") => self.drop_unnamed(),
                    (b'S', name) => self.statements.remove(name),
                    (b'P', _) => {}
                    _ => return Ok(false),
                }
                to_client.extend_from_slice(write::CLOSE_COMPLETE);
            }
            // pgbench prepares BEGIN with a blocking call, on the thread that its other clients need to finish their
            // transactions. Waiting for a backend here could therefore deadlock.
            b'P' if !self.is_failed && message.uninspected == 0 && message.body.first() != Some(&0) => {
                let (name, text) = (fields.name()?, fields.text()?);
                let is_free = self.statements.get(name).is_none()
                    && self.statements.can_remember(name, message.body.len(), rules.statement_bytes_per_client);
                if !(is_free && fields.0 == write::NO_TYPES && sql::is_plain_begin(text)) {
                    return Ok(false);
                }
                let Some(sql) = self.statements.share_text(text, &self.store) else { return Ok(false) };
                let effects = sql::scan_with(text, self.parameters.dialect, self.suspects.as_ref());
                let statement =
                    Statement { sql, types: fields.0.to_vec(), columns: Some(0), effects, ..Statement::default() };
                self.statements.insert(name, NamedStatement::new(statement, Some(self.settings.literals)));
                to_client.extend_from_slice(write::PARSE_COMPLETE);
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// Whether the client's next backend must first be put into a failed transaction.
    pub fn is_in_failed_transaction(&self) -> bool {
        self.is_failed
    }

    fn status(&self) -> u8 {
        if self.is_failed { FAILED } else { IDLE }
    }

    /// Answers a COMMIT, ROLLBACK or plain query in the failed transaction, and returns whether it did. Clients usually
    /// send these after an error, and they must not wait for a backend, because the pool was just full.
    fn answer_in_failed(&mut self, sql: &[u8], to_client: &mut Vec<u8>) -> bool {
        if sql::is_plain_end(sql) {
            write::message(to_client, b'C', &[b"ROLLBACK\0"]);
            self.is_failed = false;
        } else if sql::starts_with_query(sql) {
            let text = "current transaction is aborted, commands ignored until end of transaction block";
            PgError::new(sqlstate::IN_FAILED_TRANSACTION, text).write_error(to_client);
        } else {
            return false;
        }
        self.drop_unnamed();
        write::ready(to_client, self.status());
        true
    }

    fn drop_unnamed(&mut self) {
        // The last backend still has the statement. Forgetting that backend stops the tracker from using it.
        (self.unnamed, self.last_server) = (UnnamedStatement::None, 0);
    }

    /// Drops one message of a refused request.
    fn refuse(&mut self, message: &Message, pipe: &mut Pipe, to_client: &mut Vec<u8>) -> Result<(), Fault> {
        self.framer.discard(message, pipe);
        self.refusal.iter_mut().for_each(|refusal| refusal.note_message(message.tag));
        let mut fields = Fields(message.body);
        match message.tag {
            b'S' | b'H' => return self.report_refusal(message.tag == b'S', to_client),
            b'Q' | b'P' => {
                // A later Bind must not run an older unnamed statement in place of the refused one.
                if message.tag == b'Q' || fields.name()?.is_empty() {
                    self.drop_unnamed();
                }
                self.framer.scan_tail(fields.0, self.parameters.dialect, None, false);
                self.note_refused(sql::scan(fields.0, self.parameters.dialect).flags);
            }
            b'B' => {
                let statement = self.statement(fields.name().and_then(|_| fields.name())?);
                self.note_refused(statement.map(|statement| statement.effects.flags).unwrap_or_default());
            }
            _ => {}
        }
        // A Query within a failed batch is skipped, but its client may be waiting for the error.
        if matches!(message.tag, b'Q' | b'F') && self.refusal.as_ref().is_some_and(|refusal| !refusal.is_simple()) {
            self.report_refusal(false, to_client)?;
        }
        Ok(())
    }

    fn note_refused(&mut self, flags: Flags) {
        self.refusal.iter_mut().for_each(|refusal| refusal.note_sql(flags));
    }

    fn report_refusal(&mut self, is_end: bool, to_client: &mut Vec<u8>) -> Result<(), Fault> {
        let Some(refusal) = &mut self.refusal else { return Ok(()) };
        let fails_transaction = refusal.report(to_client).map_err(|error| Fault::Client(Ending::NoBackend, error))?;
        if is_end {
            self.is_failed |= fails_transaction;
            write::ready(to_client, self.status());
            self.refusal = None;
        }
        Ok(())
    }
}
