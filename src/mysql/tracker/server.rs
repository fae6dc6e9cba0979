//! What the tracker knows of one backend.

use std::{collections::BTreeSet, sync::Arc};

use super::{
    ClientSession, Kind, Request, Topics, Unread,
    access::RoutedLoan,
    framing::Outgoing,
    leftovers::{Leftovers, Linger, Reading, ServerLeftovers},
    read_back::ReadBack,
    replies::Reply,
};
use crate::{
    frontend::Isolation,
    mysql::{
        sql::{self, Effects, Hold, Key, PIN_REASONS, Scan, Scanner},
        state::{Database, Defaults, Settings, StatementCache},
        wire::{MyError, Status},
    },
};

/// This much of the last statement is kept, for the log line of a suspected leak.
const STATEMENT_BYTES_KEPT: usize = 200;

/// A SET TRANSACTION that no transaction has used yet.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NextTransaction {
    None,
    Waiting,
    /// The session had ended this many transactions before a statement that may have used it up.
    Counted(u64),
}

pub struct ServerSession {
    pub(super) id: u64,
    pub settings: Arc<Settings>,
    pub has_multi_statements: bool,
    /// Its `LAST_INSERT_ID()` is its client's. Otherwise it is zero, or one that the client has just made.
    pub has_clients_insert_id: bool,
    pub is_broken: bool,
    /// The pool wants it back, so even a client in session mode should leave it.
    pub is_recalled: bool,
    /// It is a backend of one of the pool's `replicas`, and serves only the transaction that was sent there.
    pub is_replica: bool,
    pub routed: RoutedLoan,
    /// The ids of the last client and of its user, unless the backend has been reset since.
    last_borrower: Option<(u64, u64)>,
    pub(super) is_started: bool,
    pub(super) status: Status,
    /// An error has no status, and may have begun or ended a transaction.
    pub(super) is_status_stale: bool,
    /// MySQL marks a failed statement's change in the next OK.
    pub(super) expects_mark: bool,
    pub next_transaction: NextTransaction,
    /// The open transaction has an isolation level or an access mode of its own.
    pub(super) has_characteristics: bool,
    /// With autocommit off, a savepoint does not make the status show a transaction.
    pub(super) has_savepoint: bool,
    /// Releasing this one releases all.
    pub(super) first_savepoint: Option<Key>,
    pub(super) has_long_data: bool,
    /// Its client has inserted during this loan, which may have drawn from a sequence.
    pub(super) has_inserted: bool,
    /// The bits of the sequences that its client has drawn from during this loan.
    pub(super) drawn: u64,
    /// The kinds of the state whose end cannot be seen.
    pub pins: Effects,
    pub holds: BTreeSet<Hold>,
    /// How many of them were left when all were last checked.
    pub checked_holds: usize,
    /// What the statements do that its client has prepared with SQL.
    pub(super) dynamic: Scan,
    /// Which of `wait_timeout` and the tracker have the client's value for now.
    pub shown: Effects,
    /// How many user variables have been set to NULL, since nothing but a reset removes one.
    pub cleared_variables: usize,
    /// How many discoveries of stored code had been made when it was last clean.
    discoveries: u32,
    pub(super) read_back: Option<ReadBack>,
    /// How many replies come before the request's, for a deferred BEGIN and what it needs.
    pub(super) own_replies: u8,
    pub(super) has_joined_begin: bool,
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
    /// The version of the suspects when the scanner began.
    pub(super) scanned_for: u32,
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
            is_replica: false,
            routed: RoutedLoan::default(),
            last_borrower: None,
            is_started: false,
            status,
            is_status_stale: false,
            expects_mark: false,
            next_transaction: NextTransaction::None,
            has_characteristics: false,
            has_savepoint: false,
            first_savepoint: None,
            has_long_data: false,
            has_inserted: false,
            drawn: 0,
            pins: Effects::empty(),
            holds: BTreeSet::new(),
            checked_holds: 0,
            dynamic: Scan::default(),
            shown: Effects::empty(),
            cleared_variables: 0,
            discoveries: 0,
            read_back: None,
            own_replies: 0,
            has_joined_begin: false,
            linger: None,
            unread: Unread::default(),
            statements: StatementCache::default(),
            leftovers: ServerLeftovers::default(),
            request: None,
            outgoing: Outgoing::default(),
            reply: Reply::default(),
            scanner: None,
            text: None,
            scanned_for: 0,
            last_statement: Vec::new(),
            failure: None,
        }
    }

    /// Takes the state after a reset, which keeps the option for several statements.
    pub fn handle_reset(&mut self, settings: Settings, status: Status) {
        let Self { id, has_multi_statements, is_recalled, is_replica, .. } = *self;
        *self = Self { has_multi_statements, is_recalled, is_replica, ..Self::new(id, settings, status) };
    }

    /// Whether its client has sent it anything during this loan.
    #[inline]
    pub fn is_started(&self) -> bool {
        self.is_started
    }

    /// Whether it may have settings from another loan.
    pub fn is_used(&self) -> bool {
        self.last_borrower.is_some()
    }

    #[inline]
    pub(super) fn start(&mut self, client: &ClientSession) {
        if self.last_borrower.is_none() {
            self.discoveries = client.suspects.discoveries;
        }
        (self.is_started, self.last_borrower) = (true, Some((client.id, client.user)));
        self.leftovers.handle_request_of(client.id);
    }

    /// Ends a loan, once the backend [`is_free`](Self::is_free) and nothing is unread.
    #[inline]
    pub fn finish(&mut self) {
        (self.is_started, self.has_inserted, self.drawn, self.linger) = (false, false, 0, None);
        (self.dynamic, self.unread.has_run_code, self.routed) = (Scan::default(), false, RoutedLoan::default());
    }

    #[inline]
    pub(super) fn needs_reset_for(&self, client: &ClientSession) -> bool {
        let is_strict = client.rules.isolation == Isolation::Strict;
        // Code that was not known may have left state.
        let is_in_doubt = self.discoveries < client.suspects.discoveries && !self.is_started;
        self.last_borrower.is_some_and(|(id, user)| user != client.user || is_strict && id != client.id || is_in_doubt)
    }

    /// Whether a request is being sent or answered.
    #[inline]
    pub fn is_busy(&self) -> bool {
        self.request.is_some() || self.read_back.is_some() || self.own_replies > 0
    }

    /// Whether the client's request is waiting for the OK of its deferred BEGIN.
    pub fn is_beginning(&self) -> bool {
        self.own_replies > 0 && self.request.is_none()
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
        self.status.contains(Status::SERVER_STATUS_IN_TRANS)
            || self.next_transaction != NextTransaction::None
            || self.has_savepoint
            || self.has_long_data
    }

    #[inline]
    pub fn needs_status(&self) -> bool {
        self.is_status_stale
    }

    #[inline]
    pub fn is_pinned(&self) -> bool {
        !(self.pins.is_empty() && self.holds.is_empty()) || self.statements.holds_any()
    }

    /// Whether nothing is known to tie its client to it.
    #[inline]
    pub fn is_free(&self) -> bool {
        !(self.is_busy() || self.is_status_stale || self.is_in_transaction() || self.is_pinned())
    }

    /// Whether it has state that a reset may not clear.
    pub fn is_tainted(&self) -> bool {
        self.kinds_held().contains(Effects::TAINT)
    }

    pub fn pin_reason(&self) -> Option<&'static str> {
        let held = self.kinds_held();
        let found = PIN_REASONS.iter().find(|(kinds, _)| held.intersects(*kinds));
        found.map(|(_, reason)| *reason).or(self.statements.holds_any().then_some("prepared"))
    }

    /// Takes the status that leasepool has asked for after an error.
    pub fn handle_status(&mut self, client: &mut ClientSession, status: Status, marks_change: bool) {
        self.set_status(status);
        client.set_status(status);
        if !std::mem::take(&mut self.expects_mark) && marks_change {
            self.pins |= Effects::OTHER;
        }
    }

    #[inline]
    pub(super) fn set_status(&mut self, status: Status) {
        (self.status, self.is_status_stale) = (status, false);
        if status.contains(Status::SERVER_STATUS_IN_TRANS) {
            self.has_characteristics |= self.next_transaction != NextTransaction::None
                || status.contains(Status::SERVER_STATUS_IN_TRANS_READONLY);
            self.next_transaction = NextTransaction::None;
        }
        self.has_savepoint &= !status.intersects(Status::SERVER_STATUS_IN_TRANS | Status::SERVER_STATUS_AUTOCOMMIT);
    }

    /// Call it when leasepool runs SQL of its own.
    pub fn overwrite_leftovers(&mut self, has_warnings: bool) {
        self.leftovers.overwrite(has_warnings);
    }

    pub fn overwrite_row_count(&mut self) {
        self.leftovers.overwrite_row_count();
    }

    pub fn handle_cleared_leftovers(&mut self) {
        self.leftovers = ServerLeftovers::default();
    }

    #[inline]
    pub(super) fn leftovers_of<'a>(&'a mut self, client: &'a mut ClientSession) -> Leftovers<'a> {
        Leftovers { client: (client.id, &mut client.leftovers), server: (self.id, &mut self.leftovers) }
    }

    /// Decides how a request gets what it reads of an earlier statement.
    #[inline]
    pub(super) fn judge(&mut self, client: &mut ClientSession, scan: &Scan) -> Reading {
        if scan.question.is_none() && !scan.effects.intersects(Effects::READS_LEFTOVERS | Effects::READS_LATER) {
            return Reading::Allowed;
        }
        let knows_insert_id = !self.unread.has(Topics::INSERT_ID) && self.read_back.is_none();
        self.leftovers_of(client).judge(scan, knows_insert_id)
    }

    /// Returns the kinds of leftovers that it still has for the client.
    pub fn own_leftovers(&mut self, client: &mut ClientSession) -> Effects {
        self.leftovers_of(client).own()
    }

    /// Takes a change that a probe has found. The two sides may differ in other settings.
    pub fn learn(&mut self, client: &mut ClientSession, defaults: &Defaults, change: impl Fn(&mut Settings)) {
        if self.settings == client.settings {
            // Without the backend's reference, the client's settings are often changed in place.
            self.settings = Arc::new(Settings::new(Database::None, 0, false));
            change(Arc::make_mut(&mut client.settings));
            self.settings = client.settings.clone();
        } else {
            [&mut client.settings, &mut self.settings].map(Arc::make_mut).into_iter().for_each(change);
        }
        client.adopt_settings(defaults);
    }

    pub fn set_hold(&mut self, hold: Hold, is_held: bool) {
        if is_held {
            self.holds.insert(hold);
        } else {
            self.holds.remove(&hold);
        }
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
