//! Finds out whether SQL could run on a replica. It is a part of the scan only in a pool that has replicas.

use super::{
    Flags,
    token::SqlToken::{self, End, Quoted, Symbol, Word},
};

/// Built-in functions whose names start with one of these write, or act on the server that runs them.
const OF_PRIMARY: [&[u8]; 25] = [
    b"lo_",
    b"lowrite",
    b"nextval",
    b"setval",
    b"txid_current",
    b"pg_current_xact_id",
    b"pg_notif",
    b"pg_export_snapshot",
    b"pg_current_wal_",
    b"pg_walfile_",
    b"pg_switch_wal",
    b"pg_wal_replay_",
    b"pg_promote",
    b"pg_backup_",
    b"pg_create_",
    b"pg_copy_",
    b"pg_drop_",
    b"pg_log",
    b"pg_replication_",
    b"pg_reload_conf",
    b"pg_rotate_logfile",
    b"pg_cancel_backend",
    b"pg_terminate_backend",
    b"pg_stat_reset",
    b"pg_sequence_last_value",
];
/// Each server has its own rows in the views and functions whose names start with one of these.
const OF_ONE_SERVER: [&[u8]; 6] =
    [b"pg_stat_", b"pg_statio_", b"pg_locks", b"pg_blocking_pids", b"pg_replication_slots", b"pg_sequences"];
/// Drivers and their pools call these around each use of a connection. None of them reads a table.
const OF_SESSION: [&[u8]; 12] = [
    b"current_database",
    b"current_schema",
    b"current_schemas",
    b"current_setting",
    b"inet_server_addr",
    b"inet_server_port",
    b"now",
    b"pg_advisory_unlock_all",
    b"pg_backend_pid",
    b"pg_is_in_recovery",
    b"set_config",
    b"version",
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Statement {
    Query,
    Begin,
    Ending,
    Set,
    /// It resets or shows only the session.
    Session,
    Other,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct ReadWatch {
    flags: Flags,
    current: Option<Statement>,
    first: Option<Statement>,
    has_several: bool,
    has_ended: bool,
    /// A query has a part that writes or locks rows.
    writes: bool,
    touches_data: bool,
    /// What the last token raises if a parenthesis follows, and whether that call may read a table.
    callee: (Flags, bool),
    /// The last word was FOR or KEY.
    may_lock: bool,
    /// The SQL is code within a string, which says nothing about the kind of the statement around it.
    is_string: bool,
}

impl ReadWatch {
    pub fn for_string() -> Self {
        Self { is_string: true, ..Self::default() }
    }

    #[inline(never)]
    pub fn feed(&mut self, token: SqlToken) {
        let ((if_called, may_read), may_lock) = (std::mem::take(&mut self.callee), std::mem::take(&mut self.may_lock));
        match (self.current, token) {
            (_, End) => self.has_ended |= self.current.take() == Some(Statement::Ending),
            (None, _) => self.start(token),
            (_, Symbol(b'(')) => {
                (self.flags, self.touches_data) = (self.flags | if_called, self.touches_data || may_read)
            }
            (Some(statement), Word(word)) => self.note_word(statement, word, may_lock),
            _ => {}
        }
        if let Word(name) | Quoted(name) = token {
            self.callee = (flags_of_call(name), !OF_SESSION.contains(&name));
            // A standby's sequences are up to 32 values ahead.
            let is_of_sequence = name == b"last_value";
            if is_of_sequence || name.starts_with(b"pg_") && OF_ONE_SERVER.iter().any(|start| name.starts_with(start)) {
                self.flags |= Flags::VOLATILE;
            }
        }
    }

    fn start(&mut self, token: SqlToken) {
        let (statement, flags) = match token {
            Word(b"select" | b"with" | b"values" | b"table") | Symbol(b'(') => (Statement::Query, Flags::empty()),
            Word(b"begin" | b"start") => (Statement::Begin, Flags::empty()),
            Word(b"commit" | b"end" | b"rollback" | b"abort") => (Statement::Ending, Flags::empty()),
            Word(b"set") => (Statement::Set, Flags::empty()),
            Word(b"reset" | b"show" | b"deallocate" | b"discard" | b"close" | b"unlisten") => {
                (Statement::Session, Flags::empty())
            }
            Word(b"listen" | b"notify") => (Statement::Other, Flags::NEEDS_PRIMARY),
            Word(b"lock" | b"do") => (Statement::Other, Flags::PREFERS_PRIMARY),
            _ => (Statement::Other, Flags::empty()),
        };
        // What follows the end of a read-only transaction may write.
        self.flags |= flags | if self.has_ended { Flags::PREFERS_PRIMARY } else { Flags::empty() };
        self.touches_data |=
            token == Word(b"table") || !matches!(statement, Statement::Query | Statement::Set | Statement::Session);
        self.has_several = self.first.is_some();
        (self.current, self.first) = (Some(statement), self.first.or(Some(statement)));
    }

    fn note_word(&mut self, statement: Statement, word: &[u8], may_lock: bool) {
        match (statement, word) {
            (Statement::Query, b"insert" | b"update" | b"delete" | b"merge" | b"into") => self.writes = true,
            (Statement::Query, b"share") => self.writes |= may_lock,
            (Statement::Query, b"for" | b"key") => self.may_lock = true,
            (Statement::Query, b"from" | b"table") => self.touches_data = true,
            (Statement::Begin, b"only") if !self.has_several => self.flags |= Flags::BEGINS_READ_ONLY,
            (
                Statement::Begin | Statement::Set,
                b"serializable" | b"write" | b"snapshot" | b"transaction_isolation" | b"transaction_read_only",
            ) => {
                self.flags |= Flags::PREFERS_PRIMARY;
                self.flags |= if statement == Statement::Set { Flags::NEEDS_PRIMARY } else { Flags::empty() };
            }
            _ => {}
        }
    }

    pub fn finish(self) -> Flags {
        let mut flags = self.flags;
        flags.set(Flags::ONLY_SELECTS, self.first == Some(Statement::Query) && !(self.has_several || self.writes));
        flags.set(Flags::TOUCHES_NO_DATA, self.first.is_some() && !(self.touches_data || self.writes));
        if self.is_string { flags & Flags::NEEDS_PRIMARY } else { flags }
    }
}

fn flags_of_call(name: &[u8]) -> Flags {
    // A standby grants these locks, but they do not exclude those on the primary.
    let is_lock = name.starts_with(b"pg_try_advisory_")
        || name.starts_with(b"pg_advisory_") && !name.starts_with(b"pg_advisory_un");
    if is_lock || name == b"pg_notify" {
        Flags::NEEDS_PRIMARY
    } else if OF_PRIMARY.iter().any(|start| name.starts_with(start)) {
        Flags::PREFERS_PRIMARY
    } else {
        Flags::empty()
    }
}
