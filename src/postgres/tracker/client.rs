//! The client's side of a session, and what becomes of its messages while it holds no backend.

use std::sync::Arc;

use super::{
    SessionRules,
    framing::{RequestFramer, peek_request},
    local::{Local, LocalTransaction, Shortcuts},
    outcome::{Fault, Stop},
    refusal::RefusedRequest,
    sequences::SequenceUse,
    unnamed::UnnamedStatement,
};
use crate::{
    frontend::pump::MAX_BYTES_WITHOUT_BACKEND,
    net::Pipe,
    pool::Ending,
    postgres::{
        sql::{self, Begin, Flags, Suspects},
        state::{Parameters, Settings, Statement, StatementTextStore, Statements, TextId},
        wire::{Fields, Message, PgError, write},
    },
};

/// The session as the client sees it: all the state that it would have on a connection of its own.
pub struct ClientSession {
    /// The id is never zero.
    pub(super) id: u64,
    /// Clients of one configured user have the same number here.
    pub user: u64,
    /// The process id that the client was given at login.
    pub pid: i32,
    /// The settings from the startup packet, to which RESET returns.
    pub startup: Arc<Settings>,
    pub settings: Arc<Settings>,
    /// The ParameterStatus values that the client has been sent.
    pub parameters: Arc<Parameters>,
    pub(super) statements: Statements,
    pub(super) store: Arc<StatementTextStore>,
    pub(super) unnamed: UnnamedStatement,
    /// The text of the last unnamed Parse, if it is large and no Bind has used it yet.
    pub(super) unused_text: Option<TextId>,
    pub(super) local: LocalTransaction,
    /// The client has prepared a BEGIN under a name, and has not had a backend since.
    pub(super) has_new_begin: bool,
    /// The client has needed the primary in a transaction that was on a replica, so it is sent to none again.
    pub(super) avoids_replicas: bool,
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
        Self {
            id,
            user,
            pid: 0,
            settings: startup.clone(),
            startup,
            parameters,
            statements: Statements::default(),
            store,
            unnamed: UnnamedStatement::None,
            unused_text: None,
            local: LocalTransaction::None,
            has_new_begin: false,
            avoids_replicas: false,
            framer: RequestFramer::default(),
            refusal: None,
            last_server: 0,
            sequences: SequenceUse::default(),
            suspects: None,
            discoveries: 0,
            queries: 0,
            transactions: 0,
        }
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
        shortcuts: Shortcuts,
    ) -> Result<Stop, Fault> {
        loop {
            if let Some((effects, _)) = self.framer.advance_tail(pipe) {
                self.note_refused(effects.flags);
            }
            if self.framer.has_tail() {
                return Ok(Stop::NeedsBytes);
            }
            if self.refusal.as_ref().is_some_and(|refusal| refusal.is_simple()) {
                self.report_refusal(true, to_client, rules)?;
            }
            let Some(message) = peek_request(pipe.rest(), 0, 0, MAX_BYTES_WITHOUT_BACKEND)? else {
                return Ok(Stop::NeedsBytes);
            };
            match message.tag {
                b'X' => return Ok(Stop::Terminated),
                _ if self.refusal.is_some() => self.refuse(&message, pipe, to_client, rules)?,
                _ if Local { client: self, to_client, rules, shortcuts }.answer(&message, pipe)? => {}
                _ => return Ok(Stop::NeedsBackend),
            }
        }
    }

    /// Whether the client's next backend must first be put into a failed transaction.
    pub fn is_in_failed_transaction(&self) -> bool {
        self.local == LocalTransaction::Failed
    }

    /// Whether the client is in a transaction that no backend has.
    #[inline]
    pub fn is_in_local_transaction(&self) -> bool {
        self.local != LocalTransaction::None
    }

    /// Returns the BEGIN that the client has had its answer to, and that no backend has had yet.
    #[inline]
    pub fn deferred_begin(&self) -> Option<Begin> {
        if let LocalTransaction::Deferred(begin) = self.local { Some(begin) } else { None }
    }

    pub(super) fn set_unnamed(&mut self, new: UnnamedStatement) {
        // The last backend may still have the old statement. Forgetting that backend stops the tracker from using it.
        if !matches!((&self.unnamed, &new), (UnnamedStatement::None, UnnamedStatement::None)) {
            (self.unnamed, self.last_server) = (new, 0);
        }
    }

    /// Drops one message of a refused request.
    fn refuse(
        &mut self,
        message: &Message,
        pipe: &mut Pipe,
        to_client: &mut Vec<u8>,
        rules: &SessionRules,
    ) -> Result<(), Fault> {
        self.framer.discard(message, pipe);
        self.refusal.iter_mut().for_each(|refusal| refusal.note_message(message.tag));
        let mut fields = Fields(message.body);
        match message.tag {
            b'S' | b'H' => return self.report_refusal(message.tag == b'S', to_client, rules),
            b'Q' | b'P' => {
                // A later Bind must not run an older unnamed statement in place of the refused one.
                if message.tag == b'Q' || fields.name()?.is_empty() {
                    self.set_unnamed(UnnamedStatement::None);
                }
                self.framer.scan_tail(fields.0, self.parameters.dialect, None, false);
                self.note_refused(sql::scan(fields.0, self.parameters.dialect).flags);
            }
            b'B' => {
                let statement = self.statement(fields.name().and_then(|_| fields.name())?);
                statement
                    .map(|statement| statement.effects.flags)
                    .into_iter()
                    .for_each(|flags| self.note_refused(flags));
            }
            _ => {}
        }
        // A Query within a failed batch is skipped, but its client may be waiting for the error.
        if matches!(message.tag, b'Q' | b'F') && self.refusal.as_ref().is_some_and(|refusal| !refusal.is_simple()) {
            self.report_refusal(false, to_client, rules)?;
        }
        Ok(())
    }

    fn note_refused(&mut self, flags: Flags) {
        self.refusal.iter_mut().for_each(|refusal| refusal.note_sql(flags));
    }

    fn report_refusal(&mut self, is_end: bool, to_client: &mut Vec<u8>, rules: &SessionRules) -> Result<(), Fault> {
        let Some(refusal) = &mut self.refusal else { return Ok(()) };
        let has_begin =
            refusal.report(to_client, rules.defers_begin()).map_err(|error| Fault::Client(Ending::NoBackend, error))?;
        if is_end {
            if has_begin || self.is_in_local_transaction() {
                self.local = LocalTransaction::Failed;
            }
            write::ready(to_client, self.local.status());
            self.refusal = None;
        }
        Ok(())
    }
}
