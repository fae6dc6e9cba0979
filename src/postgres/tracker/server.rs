//! The server's side of a session: the state that one backend has, and the replies that it owes.

use std::sync::Arc;

use super::{
    SessionRules,
    client::ClientSession,
    expected::Expected,
    last_statement::LastStatement,
    loan::{LoanPhase, LoanState},
    local::LocalTransaction,
    reply_queue::ReplyQueue,
    transaction::{IDLE, IN_TRANSACTION},
    unnamed::UnnamedStatement,
};
use crate::{
    frontend::Mode,
    net::Pipe,
    postgres::{
        sql::{self, Dialect, Effects, Flags, Name},
        state::{InternalName, Parameters, Settings, Statement, StatementCache},
        wire::{PgError, write},
    },
};

/// The session as it exists on one backend. It lives as long as the connection, and serves many clients.
#[derive(Default)]
pub struct ServerSession {
    /// The id is never zero.
    id: u64,
    pub pid: i32,
    pub settings: Arc<Settings>,
    /// The pool's settings that a reset would lose, and that must be set again after one. Most servers need none.
    pub repairs: Arc<Settings>,
    /// On this server, a reset of the session's user must be followed by a reset of the role.
    pub mishandles_role: bool,
    pub parameters: Arc<Parameters>,
    pub(super) cache: StatementCache,
    pub(super) replies: ReplyQueue,
    /// The status in the last ReadyForQuery.
    pub(super) status: u8,
    /// The id of the last client, or zero if there has been none since the backend was opened or reset.
    pub(super) last_client: u64,
    pub(super) last_user: u64,
    /// The client's count of [discoveries](crate::postgres::sql::Suspects::discoveries) when the last loan began.
    pub(super) discoveries: u32,
    pub has_served: bool,
    /// It is a backend of one of the pool's `replicas`, and serves only the transaction that was sent there.
    pub is_replica: bool,
    /// The backend's unnamed statement matches the current client's. That includes the case where neither has one.
    pub(super) has_clients_unnamed: bool,
    /// `currval` cannot reveal a value that another client drew.
    pub(super) has_private_sequences: bool,
    /// Code that could not be read has run, and may have set a custom setting that no probe can list.
    pub has_unknown_settings: bool,
    /// The backend has sent a FATAL error, or cannot be trusted to take another request.
    pub is_broken: bool,
    /// A replaced unnamed statement. The next one reuses its buffers, so that a Parse does not allocate.
    pub(super) spare_statement: Option<Box<Statement>>,
    /// The bytes of a probe that was sent behind the client's request. Its replies are not the tracker's to read.
    pub probe_ahead: Option<Vec<u8>>,
    pub last_statement: LastStatement,
    pub(super) loan: LoanState,
}

impl ServerSession {
    pub fn new(id: u64, parameters: Arc<Parameters>) -> Self {
        Self { id, parameters, status: IDLE, has_private_sequences: true, ..Self::default() }
    }

    pub fn reset_steps(&self) -> &'static [&'static str] {
        if self.mishandles_role { &["DISCARD ALL", "BEGIN", "RESET ROLE", "COMMIT"] } else { &["DISCARD ALL"] }
    }

    /// Call this when DISCARD ALL has run, or is certain to.
    pub fn handle_reset(&mut self) {
        (self.settings, self.has_unknown_settings) = (Arc::default(), false);
        self.cache.clear();
        (self.status, self.last_client) = (IDLE, 0);
        self.end_loan();
    }

    /// Records the status of a ReadyForQuery that did not pass through the tracker.
    pub fn handle_status(&mut self, status: u8) {
        self.status = status;
    }

    /// Takes the names of the statements that are queued to be closed. Close them before asking the server which
    /// statements exist.
    pub fn take_names_to_close(&mut self) -> Vec<Name> {
        std::mem::take(&mut self.cache.to_close)
    }

    pub fn is_started(&self) -> bool {
        self.loan.phase != LoanPhase::Unstarted
    }

    /// Whether a statement may be running.
    pub fn owes_replies(&self) -> bool {
        self.replies.front().is_some()
    }

    /// Whether a reply is owed, or has only partly arrived.
    pub fn awaits_bytes(&self) -> bool {
        self.replies.awaits_bytes()
    }

    /// Whether the server is waiting for the client, which has sent part of a COPY, or part of a batch and no Flush.
    pub fn awaits_client(&self) -> bool {
        self.replies.awaits_copy_data() || self.loan.batch.is_unflushed && self.is_in_batch()
    }

    /// Whether the client has had all its replies, and those of a probe that was sent ahead come next.
    #[inline]
    pub fn is_at_probe(&self) -> bool {
        self.probe_ahead.is_some() && !self.awaits_bytes()
    }

    pub fn has_whole_request(&self) -> bool {
        self.owes_replies() && !self.is_in_batch()
    }

    pub fn is_in_batch(&self) -> bool {
        self.loan.batch.is_open()
    }

    pub fn is_in_transaction(&self) -> bool {
        self.status != IDLE
    }

    /// Whether the SQL that starts the loan is unanswered. A cancel now could hit that SQL and not the client's.
    pub fn is_replaying(&self) -> bool {
        self.loan.phase == LoanPhase::Replaying
    }

    /// Whether a fatal error may be written to the client: it is between messages, and has not had one already.
    pub fn may_interrupt(&self) -> bool {
        !(self.replies.is_forwarding_tail() || self.loan.has_forwarded_fatal)
    }

    /// Sends the client a notice, at once if it is between messages.
    pub fn send_notice(&mut self, notice: &PgError, to_client: &mut Vec<u8>) {
        notice.write_notice(if self.replies.is_forwarding_tail() { &mut self.loan.notice } else { to_client });
    }

    /// Records that the request has timed out. Returns false if it had timed out before.
    pub fn handle_query_timeout(&mut self) -> bool {
        self.handle_cancel();
        !std::mem::replace(&mut self.loan.is_timed_out, true)
    }

    pub fn handle_cancel(&mut self) {
        self.loan.is_cancelled = true;
    }

    /// Returns the databases that the request which has just been sent needs to itself.
    #[inline]
    pub fn take_databases(&mut self) -> Option<Vec<crate::postgres::sql::Name>> {
        (!self.loan.databases.is_empty()).then(|| std::mem::take(&mut self.loan.databases))
    }

    /// Returns why a request has just failed, if that was due to the server's state.
    pub fn take_failure(&mut self) -> Option<&'static str> {
        self.loan.failure.take()
    }

    pub fn handle_recall(&mut self) {
        self.loan.is_recalled = true;
    }

    pub fn is_recalled(&self) -> bool {
        self.loan.is_recalled
    }

    pub(super) fn start_loan(&mut self, client: &mut ClientSession) {
        if self.last_client != client.id || client.last_server != self.id {
            self.has_clients_unnamed = false;
            self.has_private_sequences = self.last_client == 0;
        }
        (self.last_client, self.last_user, client.last_server) = (client.id, client.user, self.id);
        (self.loan.phase, self.has_served) = (LoanPhase::Serving, true);
        (client.local, client.has_new_begin) = (LocalTransaction::None, false);
        self.discoveries = client.discoveries;
        self.last_statement.clear();
    }

    /// Records what the scan would have found in the BEGIN, which is more than usual if stored code reads sequences.
    pub(super) fn note_deferred_begin(&mut self, client: &mut ClientSession) {
        let effects = if client.suspects.is_some() { self.scan(b"BEGIN", client) } else { Flags::BEGINS.into() };
        client.sequences.note(&effects);
        self.suspect(&effects);
        self.loan.transaction.implied_status = Some(IN_TRANSACTION);
    }

    pub(super) fn end_loan(&mut self) {
        self.loan = LoanState::default();
        self.replies.end_loan();
    }

    pub(super) fn is_quiet(&self, client: &ClientSession) -> bool {
        !(self.awaits_bytes() || self.is_in_batch() || client.framer.is_forwarding_tail())
    }

    pub(super) fn is_idle(&self, client: &ClientSession) -> bool {
        self.status == IDLE && self.is_quiet(client)
    }

    /// Whether the client's next request may be outside the transaction for which a replica was chosen.
    #[inline]
    pub(super) fn may_leave_replica(&self) -> bool {
        self.is_replica
            && self.loan.batch.number > 0
            && !self.is_in_batch()
            && (self.owes_replies() || self.status == IDLE)
    }

    pub(super) fn can_move(&self, client: &ClientSession) -> bool {
        self.loan.suspicions.pins().is_empty() && !self.loan.suspicions.needs_probe() && self.is_idle(client)
    }

    pub(super) fn may_close_unnoticed(&self, client: &ClientSession, rules: &SessionRules) -> bool {
        self.can_move(client) && (rules.mode != Mode::Session || rules.move_sessions)
    }

    /// Records that an extended-protocol message has been sent.
    pub(super) fn expect(&mut self, reply: Expected) {
        self.replies.push(reply);
        self.loan.batch.open();
        self.loan.batch.is_unflushed = true;
    }

    /// Records that a Sync, Query or FunctionCall has been sent.
    pub(super) fn end_request(&mut self, reply: Expected) {
        self.replies.push(reply);
        self.loan.batch.end();
        self.loan.unnamed.in_batch = None;
        self.loan.aliases.close_if(|_| true, &mut self.cache.to_close);
    }

    /// Scans the client's SQL. If the dialect may have changed, a backslash is read in every way that it could be.
    pub(super) fn scan(&self, sql: &[u8], client: &ClientSession) -> Effects {
        let (announced, suspects) = (client.parameters.dialect, client.suspects.as_ref());
        let mut effects = sql::scan_with(sql, announced, suspects);
        if self.loan.suspicions.has_unannounced_literals && sql.contains(&b'\\') {
            for (backslash_escapes, has_trail_bytes) in [(false, false), (false, true), (true, false), (true, true)] {
                let mut other =
                    sql::scan_with(sql, Dialect { backslash_escapes, has_trail_bytes, ..announced }, suspects);
                other.bound_settings.retain(|bound| !effects.bound_settings.contains(bound));
                effects.absorb_unbound(&other);
            }
        }
        effects
    }

    /// Records that SQL with these effects is about to run.
    pub(super) fn suspect(&mut self, effects: &Effects) {
        self.loan.transaction.note_sql(effects.flags);
        if !effects.is_ordinary() {
            self.loan.suspicions.add(effects);
            self.has_unknown_settings |= effects.runs_unknown_code();
            if effects.flags.contains(Flags::DEALLOCATES_UNSEEN) {
                self.cache.invalidate();
            }
        }
    }

    /// Like [`suspect`](Self::suspect), for SQL whose parameters the tracker will not see.
    pub(super) fn suspect_unbound(&mut self, effects: &Effects) {
        let mut unbound = Effects::default();
        unbound.absorb_unbound(effects);
        self.suspect(&unbound);
    }

    #[inline]
    pub(super) fn note_statement(&mut self, sql: &[u8], dialect: Dialect) {
        self.last_statement.set(sql, dialect, self.loan.suspicions.has_unannounced_literals);
    }

    /// Returns the fingerprint of the client's literal settings, or `None` if its SQL may have changed them.
    pub(super) fn literals(&self, client: &ClientSession) -> Option<u128> {
        (!self.loan.suspicions.suspects(Flags::LITERALS)).then_some(client.settings.literals)
    }

    /// Records that a message which replaces or drops the unnamed statement has run.
    pub(super) fn change_unnamed(&mut self, client: &mut ClientSession, new: UnnamedStatement) {
        self.loan.unnamed.note_answer();
        // A message that failed on its encoding has left the old statement, which may be another client's.
        self.has_clients_unnamed = !matches!(new, UnnamedStatement::None);
        if matches!(new, UnnamedStatement::Native) || matches!(client.unnamed, UnnamedStatement::Native) {
            self.loan.suspicions.require_probe(Flags::empty());
        }
        if let UnnamedStatement::Remembered(old) = std::mem::replace(&mut client.unnamed, new)
            && old.whole.is_none()
        {
            self.spare_statement = Some(old);
        }
    }

    /// Closes every cached statement if `name` is an internal one, so that no client can run or drop another's.
    pub(super) fn hide_internal_statements(&mut self, name: &[u8], pipe: &mut Pipe) {
        if InternalName::is_internal(name) {
            self.cache.invalidate();
            self.send_closes(pipe);
        }
    }

    /// Closes the statements that were evicted from the cache, and the aliases of earlier requests.
    pub(super) fn send_closes(&mut self, pipe: &mut Pipe) {
        while let Some(name) = self.cache.to_close.pop() {
            write::close_statement(pipe.inject(), &name);
            self.expect(Expected::InternalClose(name));
        }
    }

    /// Sends the client a ParameterStatus for each value that differs from what it knows.
    pub(super) fn announce_parameters(&mut self, client: &mut ClientSession, out: &mut Vec<u8>) {
        self.parameters.announce(&client.parameters, out);
        let before = std::mem::replace(&mut client.parameters, self.parameters.clone());
        if !self.is_idle(client) {
            self.loan.transaction.note_parameter_change(before);
        }
    }
}
