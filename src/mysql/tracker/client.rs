//! What the tracker knows of one client.

use std::sync::Arc;

use super::{
    Interrupt, Kind, Request,
    begin::Begin,
    copies::{Copies, Saved},
    framing::Incoming,
    leftovers::ClientLeftovers,
};
use crate::{
    frontend::{SessionRules, StatementTextStore},
    mysql::{
        sql::{Dialect, Effects, Suspects},
        state::{Defaults, Product, Settings, Statements},
        wire::{
            Capabilities, HEADER_BYTES, Header, MyError, Status, command, marker, write_eof, write_ok,
            write_ok_with_transaction_state,
        },
    },
    pool::Ending,
};

/// The flags of a status that describe the session, and not one result. 0x8000 is MariaDB's for `ANSI_QUOTES`.
const LASTING: Status = Status::SERVER_STATUS_IN_TRANS
    .union(Status::SERVER_STATUS_IN_TRANS_READONLY)
    .union(Status::SERVER_STATUS_AUTOCOMMIT)
    .union(Status::SERVER_STATUS_NO_BACKSLASH_ESCAPES)
    .union(Status::from_bits_retain(0x8000));
const QUIT: [u8; 5] = [1, 0, 0, 0, command::QUIT];

pub struct ClientSession {
    pub(super) id: u64,
    pub user: u64,
    pub rules: SessionRules,
    /// COM_SET_OPTION changes `CLIENT_MULTI_STATEMENTS` here.
    pub capabilities: Capabilities,
    pub settings: Arc<Settings>,
    // These three follow from the settings.
    pub dialect: Dialect,
    pub(super) hidden: Effects,
    /// In seconds. It is zero unless the client has set it.
    pub wait_timeout: u32,
    pub suspects: Arc<Suspects>,
    /// The relay sets this while a poll of the catalog is due.
    pub needs_poll: bool,
    /// It may have changed the catalog since the relay last looked.
    pub has_run_ddl: bool,
    pub(super) has_drawn: bool,
    /// A server has been chosen for the request that is waiting. Only a pool with replicas chooses.
    pub is_routed: bool,
    /// It has needed the primary in a transaction that was on a replica, so it is sent to none again.
    pub(super) avoids_replicas: bool,
    /// What a plain BEGIN amounts to under its settings. It is `None` if only a server can answer one.
    pub(super) usual_begin: Option<Begin>,
    /// The BEGIN that it has had its OK for, and that no backend has had yet.
    pub(super) deferred: Option<Begin>,
    /// The client's `LAST_INSERT_ID()`, as it was last read back.
    pub insert_id: u64,
    pub queries: u64,
    pub transactions: u64,
    pub(super) status: Status,
    pub(super) statements: Statements,
    pub(super) texts: Arc<StatementTextStore>,
    pub(super) leftovers: ClientLeftovers,
    pub(super) phase: Phase,
    pub(super) incoming: Incoming,
    /// The number of the next packet, whichever side sends it.
    pub(super) sequence: u8,
}

#[derive(Debug, PartialEq)]
pub(super) enum Phase {
    Between,
    /// None of the request has been used up yet.
    Planned(Request),
    Sending,
    AwaitingReply,
    /// The client is sending a file for LOAD DATA LOCAL. An empty message ends it.
    Uploading,
    /// The command is being read to its end, and then leasepool answers it.
    Dropping(Answer),
}

#[derive(Debug, PartialEq)]
pub(super) enum Answer {
    Nothing,
    Ok,
    /// An OK for a statement that has begun or ended a transaction.
    TransactionState,
    Eof,
    Error(Box<MyError>),
    Interrupt(Interrupt),
}

impl From<MyError> for Answer {
    fn from(error: MyError) -> Self {
        Self::Error(Box::new(error))
    }
}

impl ClientSession {
    /// `ids` are those of the client and of its user.
    pub fn new(
        ids: (u64, u64),
        rules: SessionRules,
        capabilities: Capabilities,
        settings: Settings,
        defaults: &Defaults,
        texts: Arc<StatementTextStore>,
    ) -> Self {
        Self {
            id: ids.0,
            user: ids.1,
            rules,
            capabilities,
            dialect: settings.dialect(defaults),
            hidden: settings.hidden(defaults),
            wait_timeout: 0,
            usual_begin: Begin::under(&settings, defaults),
            deferred: None,
            settings: Arc::new(settings),
            suspects: Arc::default(),
            needs_poll: false,
            has_run_ddl: false,
            has_drawn: false,
            is_routed: false,
            avoids_replicas: false,
            insert_id: 0,
            queries: 0,
            transactions: 0,
            status: defaults.status & LASTING,
            statements: Statements::default(),
            texts,
            leftovers: ClientLeftovers::default(),
            phase: Phase::Between,
            incoming: Incoming::default(),
            sequence: 0,
        }
    }

    #[inline]
    pub(super) fn has(&self, capability: Capabilities) -> bool {
        self.capabilities.contains(capability)
    }

    /// Call it after a change of `settings`.
    pub fn adopt_settings(&mut self, defaults: &Defaults) {
        (self.dialect, self.hidden) = (self.settings.dialect(defaults), self.settings.hidden(defaults));
        self.wait_timeout = self.settings.wait_timeout().unwrap_or(0);
        self.usual_begin = Begin::under(&self.settings, defaults);
    }

    #[inline]
    pub fn has_deferred_begin(&self) -> bool {
        self.deferred.is_some()
    }

    #[inline]
    pub fn copies(&mut self) -> &mut Copies {
        &mut self.leftovers.copies
    }

    #[inline]
    pub fn has_unsaved_warnings(&self) -> bool {
        matches!(self.leftovers.copies.warnings, Saved::OnBackend(_))
    }

    #[inline]
    pub fn has_unsaved_leftovers(&self) -> bool {
        self.leftovers.copies.are_on_backend()
    }

    #[inline]
    pub fn set_status(&mut self, status: Status) {
        self.status = status & LASTING;
    }

    #[inline]
    pub fn is_between_requests(&self) -> bool {
        matches!(self.phase, Phase::Between)
    }

    /// Whether it has a request of which nothing has been sent.
    #[inline]
    pub fn has_planned(&self) -> bool {
        matches!(self.phase, Phase::Planned(_))
    }

    /// Whether a command has been read only in part.
    #[inline]
    pub fn is_sending(&self) -> bool {
        matches!(self.phase, Phase::Sending | Phase::Uploading | Phase::Dropping(_))
    }

    /// Whether the bytes that wait are whole packets, up to a COM_QUIT.
    pub fn has_sent_quit(&self, waiting: &[u8]) -> bool {
        let mut packets =
            std::iter::successors(Some(waiting), |rest| rest.get(HEADER_BYTES + Header::read(rest)?.length..));
        !self.is_sending() && packets.any(|rest| rest.starts_with(&QUIT))
    }

    /// Has the waiting request read again, since the set-up may have found another `sql_mode`.
    pub fn plan_again(&mut self) {
        if self.has_planned() {
            self.phase = Phase::Between;
        }
    }

    /// Gives the waiting request an error in place of a backend.
    pub fn refuse(&mut self, error: MyError) {
        let Phase::Planned(request) = &self.phase else { return };
        let answer = match (request.kind, self.statements.get_mut(request.statement)) {
            (Kind::LongData, Some(statement)) => {
                statement.failure = Some(Box::new(error));
                Answer::Nothing
            }
            // Otherwise the client's next request would run outside the transaction that it expects.
            _ if request.scan.effects.contains(Effects::BEGINS) => {
                Answer::Interrupt(Interrupt::Fatal(Ending::NoBackend, Box::new(error)))
            }
            _ => error.into(),
        };
        self.drop_command(answer);
    }

    pub(super) fn drop_command(&mut self, answer: Answer) {
        (self.phase, self.incoming, self.sequence) = (Phase::Dropping(answer), Incoming::default(), 0);
        self.is_routed = false;
    }

    /// Answers a command that leasepool has carried out.
    pub fn answer(&mut self, outcome: Result<(), &MyError>, out: &mut Vec<u8>) {
        match outcome {
            Ok(()) => write_ok(out, &mut self.sequence, marker::OK, self.status),
            Err(error) => error.write(out, &mut self.sequence),
        }
    }

    /// MySQL reports these two changes to a client that tracks its session, even if that has not asked for them.
    pub(super) fn answer_with_transaction_state(&mut self, out: &mut Vec<u8>) {
        if self.dialect.is_mariadb || !self.has(Capabilities::CLIENT_SESSION_TRACK) {
            return self.answer(Ok(()), out);
        }
        write_ok_with_transaction_state(out, &mut self.sequence, self.status);
    }

    pub(super) fn answer_with_eof(&mut self, out: &mut Vec<u8>) {
        match self.has(Capabilities::CLIENT_DEPRECATE_EOF) {
            true => write_ok(out, &mut self.sequence, marker::EOF, self.status),
            false => write_eof(out, &mut self.sequence, self.status, 0),
        }
    }

    /// Writes the error that ends the client. An idle client reads it as the reply to its next command.
    pub fn write_fatal(&mut self, error: &MyError, out: &mut Vec<u8>) {
        if matches!(self.phase, Phase::Between | Phase::Planned(_)) {
            self.sequence = 1;
        }
        error.write(out, &mut self.sequence);
    }

    /// Returns the number of the packet that answers COM_CHANGE_USER.
    pub fn sequence(&self) -> u8 {
        self.sequence
    }

    /// Forgets what COM_RESET_CONNECTION clears, which is all but the database and the role. MariaDB goes back to the
    /// login's character set, and MySQL to its own.
    pub fn reset(&mut self, defaults: &Defaults) {
        let collation = if defaults.product == Product::MySql { 0 } else { self.settings.collation };
        let settings = Settings::new(self.settings.database.clone(), collation, false);
        self.settings = Arc::new(Settings { role: self.settings.role.clone(), ..settings });
        self.adopt_settings(defaults);
        (self.insert_id, self.has_drawn, self.leftovers) = (0, false, ClientLeftovers::default());
        self.statements.clear();
        self.deferred = None;
        self.set_status(defaults.status);
    }
}
