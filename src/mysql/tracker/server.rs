//! What the tracker knows of one backend.

use std::sync::Arc;

use super::{
    ClientSession, Findings, Kind, Request, Unread,
    framing::Outgoing,
    leftovers::{Leftovers, Linger, ServerLeftovers},
    replies::Reply,
};
use crate::{
    frontend::Isolation,
    mysql::{
        sql::{self, Effects, PIN_REASONS, Scanner},
        state::{Defaults, Settings, StatementCache, Variables, is_on},
        wire::{MyError, Status},
    },
};

/// This much of the last statement is kept, for the log line of a suspected leak.
const STATEMENT_BYTES_KEPT: usize = 200;

pub struct ServerSession {
    pub(super) id: u64,
    pub settings: Arc<Settings>,
    pub has_multi_statements: bool,
    /// Its `LAST_INSERT_ID()` is its client's. Otherwise it is zero, or one that the client has just made.
    pub has_clients_insert_id: bool,
    pub is_broken: bool,
    /// The pool wants it back, so even a client in session mode should leave it.
    pub is_recalled: bool,
    /// The ids of the last client and of its user, unless the backend has been reset since.
    last_borrower: Option<(u64, u64)>,
    pub(super) is_started: bool,
    pub(super) status: Status,
    /// An error has no status, and may have begun or ended a transaction.
    pub(super) is_status_stale: bool,
    /// It has a savepoint or a SET TRANSACTION, which the status does not show.
    pub(super) awaits_transaction: bool,
    pub(super) has_long_data: bool,
    /// Its client has inserted during this loan, which may have drawn from a sequence.
    pub(super) has_inserted: bool,
    pub(super) pins: Effects,
    pub linger: Option<Linger>,
    pub unread: Unread,
    pub(super) statements: StatementCache,
    pub(super) leftovers: ServerLeftovers,
    pub(super) request: Option<Request>,
    pub(super) outgoing: Outgoing,
    pub(super) reply: Reply,
    /// These two follow a large request as it streams past. The text is that of a prepare.
    pub(super) scanner: Option<Box<Scanner>>,
    pub(super) text: Option<Vec<u8>>,
    last_statement: Vec<u8>,
    pub(super) failure: Option<Box<MyError>>,
}

impl ServerSession {
    /// Returns the state of a backend that is new, or has just been reset.
    pub fn new(id: u64, settings: Settings, status: Status) -> Self {
        Self {
            id,
            settings: Arc::new(settings),
            has_multi_statements: false,
            has_clients_insert_id: false,
            is_broken: false,
            is_recalled: false,
            last_borrower: None,
            is_started: false,
            status,
            is_status_stale: false,
            awaits_transaction: false,
            has_long_data: false,
            has_inserted: false,
            pins: Effects::empty(),
            linger: None,
            unread: Unread::default(),
            statements: StatementCache::default(),
            leftovers: ServerLeftovers::default(),
            request: None,
            outgoing: Outgoing::default(),
            reply: Reply::default(),
            scanner: None,
            text: None,
            last_statement: Vec::new(),
            failure: None,
        }
    }

    /// Takes the state after a reset, which keeps the option for several statements.
    pub fn handle_reset(&mut self, settings: Settings, status: Status) {
        let Self { id, has_multi_statements, is_recalled, .. } = *self;
        *self = Self { has_multi_statements, is_recalled, ..Self::new(id, settings, status) };
    }

    /// Whether its client has sent it anything during this loan.
    #[inline]
    pub fn is_started(&self) -> bool {
        self.is_started
    }

    #[inline]
    pub(super) fn start(&mut self, client: &ClientSession) {
        (self.is_started, self.last_borrower) = (true, Some((client.id, client.user)));
        self.leftovers.handle_request_of(client.id);
    }

    /// Ends a loan, once the backend [`is_free`](Self::is_free) and nothing is unread.
    #[inline]
    pub fn finish(&mut self) {
        (self.is_started, self.has_inserted, self.linger) = (false, false, None);
    }

    #[inline]
    pub(super) fn needs_reset_for(&self, client: &ClientSession) -> bool {
        let is_strict = client.rules.isolation == Isolation::Strict;
        self.last_borrower.is_some_and(|(id, user)| user != client.user || is_strict && id != client.id)
    }

    /// Whether a request is being sent or answered.
    #[inline]
    pub fn is_busy(&self) -> bool {
        self.request.is_some()
    }

    /// Whether the server may be running SQL, which a KILL QUERY would stop.
    pub fn is_running(&self) -> bool {
        self.request.as_ref().is_some_and(|request| request.kind != Kind::LongData)
    }

    /// Whether the client has had only whole packets, so that one of leasepool's own may follow.
    pub fn may_interrupt(&self) -> bool {
        self.reply.is_between_packets()
    }

    #[inline]
    pub fn is_in_transaction(&self) -> bool {
        self.status.contains(Status::SERVER_STATUS_IN_TRANS) || self.awaits_transaction || self.has_long_data
    }

    #[inline]
    pub fn needs_status(&self) -> bool {
        self.is_status_stale
    }

    #[inline]
    pub fn is_pinned(&self) -> bool {
        !self.pins.is_empty() || self.statements.holds_any()
    }

    /// Whether nothing is known to tie its client to it.
    #[inline]
    pub fn is_free(&self) -> bool {
        !(self.is_busy() || self.is_status_stale || self.is_in_transaction() || self.is_pinned())
    }

    /// Whether it has state that a reset may not clear.
    pub fn is_tainted(&self) -> bool {
        self.pins.contains(Effects::TAINT)
    }

    pub fn pin_reason(&self) -> Option<&'static str> {
        let found = PIN_REASONS.iter().find(|(effects, _)| self.pins.intersects(*effects));
        found.map(|(_, reason)| *reason).or(self.statements.holds_any().then_some("prepared"))
    }

    /// Takes the answer to the ping that follows an error. MySQL sends the failed statement's mark with it.
    pub fn handle_status(&mut self, client: &mut ClientSession, status: Status, marks_change: bool) {
        self.set_status(status);
        client.set_status(status);
        self.pins
            .set(Effects::OTHER, self.pins.contains(Effects::OTHER) || marks_change && !self.unread.has_settings());
    }

    #[inline]
    pub(super) fn set_status(&mut self, status: Status) {
        (self.status, self.is_status_stale) = (status, false);
        self.awaits_transaction &= !status.contains(Status::SERVER_STATUS_IN_TRANS);
    }

    /// Call it before leasepool runs SQL of its own.
    pub fn overwrite_leftovers(&mut self) {
        self.leftovers.overwrite();
    }

    pub fn handle_cleared_leftovers(&mut self) {
        self.leftovers = ServerLeftovers::default();
    }

    #[inline]
    pub(super) fn leftovers_of<'a>(&'a mut self, client: &'a mut ClientSession) -> Leftovers<'a> {
        Leftovers { client: (client.id, &mut client.leftovers), server: (self.id, &mut self.leftovers) }
    }

    /// Takes what a probe has read. `None` says that it failed, so the client must stay.
    pub fn handle_findings(&mut self, client: &mut ClientSession, findings: Option<Findings>, defaults: &Defaults) {
        let Some(findings) = findings else { return self.pins |= Effects::OTHER };
        // With this on, any query may read the insert id.
        if findings
            .values
            .iter()
            .any(|(variable, value)| *variable == Variables::named(b"sql_auto_is_null") && is_on(value))
        {
            self.pins |= Effects::SETTING;
        }
        if findings.database.is_some() || !findings.values.is_empty() {
            for settings in [&mut client.settings, &mut self.settings].map(Arc::make_mut) {
                findings.values.iter().for_each(|(variable, value)| settings.set(*variable, value.clone()));
                findings.database.iter().for_each(|database| settings.database = database.clone());
            }
            client.dialect = client.settings.dialect(defaults);
        }
        if let Some(id) = findings.insert_id {
            let is_clients = std::mem::take(&mut self.has_clients_insert_id);
            client.insert_id = if id != 0 || is_clients { id } else { client.insert_id };
        }
        self.pins.set(Effects::ROUTINE, self.pins.contains(Effects::ROUTINE) || findings.has_suspect_call);
    }

    /// Has the running query's error say that `query_timeout` caused it. Returns false if that was done before.
    pub fn handle_query_timeout(&mut self) -> bool {
        !std::mem::replace(&mut self.reply.has_timed_out, true)
    }

    /// Returns an error that was the server's fault, and not that of the client's SQL.
    #[inline]
    pub fn take_failure(&mut self) -> Option<Box<MyError>> {
        self.failure.take()
    }

    #[inline]
    pub(super) fn note_statement(&mut self, text: &[u8]) {
        self.last_statement.clear();
        self.last_statement.extend_from_slice(&text[..text.len().min(STATEMENT_BYTES_KEPT)]);
    }

    pub fn last_statement(&self) -> String {
        sql::without_literals(&self.last_statement)
    }
}
