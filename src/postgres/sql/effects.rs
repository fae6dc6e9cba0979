//! What a piece of SQL may do to its session.

use super::SequenceName;

pub type Name = Box<[u8]>;

/// The scan records at most this many names. A name past the limit pins the backend, unless it is in an EXECUTE.
pub const MAX_SETTINGS: usize = 256;
const MAX_STATEMENTS: usize = 4096;
const MAX_DATABASES: usize = 8;
const MAX_GUESSES: usize = 16;

/// These settings decide what a statement's text means. The server applies them once, when it parses the statement.
pub const LITERAL_SETTINGS: [&[u8]; 11] = [
    b"array_nulls",
    b"backslash_quote",
    b"client_encoding",
    b"datestyle",
    b"intervalstyle",
    b"lc_monetary",
    b"standard_conforming_strings",
    b"timezone",
    b"timezone_abbreviations",
    b"transform_null_equals",
    b"xmloption",
];

/// These settings say who the session acts as. RESET ALL leaves them alone, and `pg_settings` does not list them.
pub const IDENTITIES: [&[u8]; 2] = [b"role", b"session_authorization"];

bitflags::bitflags! {
    #[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
    pub struct Flags: u32 {
        const LISTEN = 1;
        const LOCK = 1 << 1;
        const TEMP = 1 << 2;
        const CURSOR = 1 << 3;
        /// The SQL may leave a prepared statement on the backend under the client's own name.
        const PREPARED = 1 << 4;
        /// The SQL may leave state that no reset removes, so the backend must be closed after this client.
        const TAINT = 1 << 5;
        /// The SQL may change a setting whose name cannot be read. It cannot be replayed, so it pins the backend.
        const UNREADABLE = 1 << 6;
        /// The SQL may release something that pins the backend, as UNLISTEN and DROP do.
        const RELEASES = 1 << 7;
        const RESETS = 1 << 8;
        const RESETS_ALL = 1 << 9;
        /// The SQL may change built-in settings that it does not name, as a DO block can.
        const SETS_ANY = 1 << 10;
        /// The SQL may change one of [`LITERAL_SETTINGS`], even if only for the current transaction.
        const LITERALS = 1 << 11;
        const READS_SEQUENCE = 1 << 12;
        /// The SQL may drop prepared statements, and its command tag will show that it did.
        const DEALLOCATES = 1 << 13;
        /// The SQL may drop prepared statements inside a DO block, where no command tag shows it.
        const DEALLOCATES_UNSEEN = 1 << 14;
        const BEGINS = 1 << 15;
        /// The SQL is a query or a write, so the server takes a snapshot when it parses it.
        const PLANNABLE = 1 << 16;
        /// The SQL may run code that the scan cannot read. That code may set a custom setting of any name, which no
        /// probe can list, so the backend's settings are reset before another client has it.
        const UNKNOWN_CODE = 1 << 17;
        /// The SQL may create or change code that other statements reach.
        const DDL = 1 << 18;
        /// The SQL may lock a sequence without drawing a value from it.
        const LOCKS_SEQUENCE = 1 << 19;
        /// The SQL has a LOCK or SET TRANSACTION, which must run before the transaction takes its snapshot.
        const PRECEDES_SNAPSHOT = 1 << 20;
        /// The SQL has a COPY, which may make the server wait for the client's data.
        const COPIES = 1 << 21;
        /// The SQL is nothing but a COMMIT or a ROLLBACK of the whole transaction.
        const ONLY_ENDS = 1 << 22;

        // The scan raises these only in a pool that has replicas.
        /// The SQL is one query that neither writes nor locks rows, whatever the routines that it reaches do.
        const ONLY_SELECTS = 1 << 23;
        /// The SQL reads no table, as with a SET or `SELECT 1`.
        const TOUCHES_NO_DATA = 1 << 24;
        const BEGINS_READ_ONLY = 1 << 25;
        /// The SQL reaches a volatile routine of the user's, or something that differs from server to server.
        const VOLATILE = 1 << 26;
        /// A standby would refuse the SQL, or it would act on the wrong server there.
        const PREFERS_PRIMARY = 1 << 27;
        /// The SQL must not run on a replica at all, as with an advisory lock.
        const NEEDS_PRIMARY = 1 << 28;

        /// These only say what kind of statement the SQL has. They leave nothing in the session.
        const STATEMENT_KINDS = Self::BEGINS.bits() | Self::PLANNABLE.bits() | Self::PRECEDES_SNAPSHOT.bits()
            | Self::COPIES.bits() | Self::ONLY_ENDS.bits() | Self::ONLY_SELECTS.bits() | Self::TOUCHES_NO_DATA.bits()
            | Self::BEGINS_READ_ONLY.bits() | Self::VOLATILE.bits() | Self::PREFERS_PRIMARY.bits();
        /// These are the kinds of object that a probe can look for on the server.
        const SESSION_OBJECTS = Self::LISTEN.bits() | Self::LOCK.bits() | Self::TEMP.bits() | Self::CURSOR.bits()
            | Self::PREPARED.bits();
        /// These are the flags of code that cannot be read.
        const ANYTHING = Self::SESSION_OBJECTS.bits() | Self::SETS_ANY.bits() | Self::RELEASES.bits()
            | Self::UNKNOWN_CODE.bits();
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NameUse {
    Prepare,
    Execute,
    Deallocate,
}

/// What a scan found in a piece of SQL. Ordinary SQL leaves the lists empty, so they allocate nothing.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Effects {
    pub flags: Flags,
    /// The lower-case names of the settings that the SQL may set or reset for the session.
    pub settings: Vec<Name>,
    /// The names in `settings` whose last change was a SET to a value, and not a reset.
    pub assigned: Vec<Name>,
    /// The calls of `set_config` that take the setting's name from a parameter. Each entry has the parameter's number,
    /// and whether the call is certain to be local to the transaction.
    pub bound_settings: Vec<(u16, bool)>,
    /// The prepared statements that the SQL names in PREPARE, EXECUTE or DEALLOCATE, in order.
    pub statements: Vec<(NameUse, Name)>,
    /// The sequences that the SQL names in calls of `currval`.
    pub sequences: Vec<SequenceName>,
    /// The databases that the SQL may make, drop, rename, move or copy.
    pub databases: Vec<Name>,
}

impl From<Flags> for Effects {
    fn from(flags: Flags) -> Self {
        Self { flags, ..Self::default() }
    }
}

impl Effects {
    pub fn add_setting(&mut self, name: &[u8], is_local: bool) {
        let name = name.to_ascii_lowercase();
        if LITERAL_SETTINGS.contains(&&name[..]) {
            self.flags |= Flags::LITERALS;
        }
        match &name[..] {
            b"seed" | b"temp_buffers" => self.flags |= Flags::TAINT,
            b"transaction_isolation" | b"transaction_read_only" | b"transaction_deferrable" => {
                self.flags |= Flags::PRECEDES_SNAPSHOT;
            }
            b"" => {}
            _ if is_local => {}
            _ => {
                if name == b"session_authorization" {
                    self.add_setting(b"role", false);
                }
                for names in [&mut self.settings, &mut self.assigned] {
                    match names.iter().any(|known| **known == name) {
                        true => {}
                        false if names.len() >= MAX_SETTINGS => self.flags |= Flags::UNREADABLE,
                        false => names.push(name[..].into()),
                    }
                }
            }
        }
    }

    /// Records that the SQL resets `name` and does not give it a value. Call it after `add_setting`.
    pub fn mark_reset(&mut self, name: &[u8]) {
        let takes_role_along = name.eq_ignore_ascii_case(b"session_authorization");
        self.flags |= Flags::RESETS;
        self.assigned.retain(|known| !(known.eq_ignore_ascii_case(name) || takes_role_along && **known == *b"role"));
    }

    pub fn mark_all_reset(&mut self) {
        self.flags |= Flags::RESETS | Flags::RESETS_ALL | Flags::LITERALS;
        self.assigned.retain(|known| IDENTITIES.contains(&&**known));
    }

    pub fn add_unreadable_setting(&mut self, is_local: bool) {
        self.flags |= if is_local { Flags::LITERALS } else { Flags::LITERALS | Flags::UNREADABLE };
    }

    pub fn add_bound_setting(&mut self, parameter: u16, is_local: bool) {
        if self.bound_settings.len() >= MAX_SETTINGS {
            return self.add_unreadable_setting(is_local);
        }
        self.bound_settings.push((parameter, is_local));
    }

    pub fn add_statement(&mut self, usage: NameUse, name: &[u8]) {
        if self.statements.len() < MAX_STATEMENTS {
            self.statements.push((usage, name.into()));
        } else if usage != NameUse::Execute {
            self.flags |= Flags::TAINT;
        }
    }

    pub fn add_database(&mut self, name: &[u8]) {
        if self.databases.len() < MAX_DATABASES {
            self.databases.push(name.into());
        }
    }

    /// Adds the flags and the named settings of `other`, as if its SQL ran after this SQL.
    pub fn absorb(&mut self, other: &Self) {
        self.flags |= other.flags;
        if other.flags.contains(Flags::RESETS_ALL) {
            self.mark_all_reset();
        }
        other.settings.iter().for_each(|name| self.add_setting(name, false));
        self.assigned.retain(|name| other.assigned.contains(name) || !other.settings.contains(name));
        other.sequences.iter().for_each(|name| name.clone().add_to(&mut self.sequences));
    }

    /// Adds the flags and the named settings of code that may run at any point of this SQL. Returns whether that added
    /// anything.
    pub fn include(&mut self, code: &Self) -> bool {
        let before = (self.flags, self.settings.len());
        self.flags |= code.flags;
        for name in &code.settings {
            if self.settings.len() >= MAX_SETTINGS {
                self.flags |= Flags::ANYTHING;
            } else if !self.settings.contains(name) {
                self.settings.push(name.clone());
            }
        }
        if code.flags.contains(Flags::RESETS) {
            self.assigned.clear();
        }
        before != (self.flags, self.settings.len())
    }

    /// Whether the SQL takes a lock or leaves state that belongs on the primary. Unknown code seldom does.
    pub fn needs_primary(&self) -> bool {
        let pins = (Flags::SESSION_OBJECTS - Flags::TEMP) | Flags::TAINT | Flags::UNREADABLE;
        self.flags.contains(Flags::NEEDS_PRIMARY)
            || self.flags.intersects(pins) && !self.flags.contains(Flags::SESSION_OBJECTS)
    }

    pub fn runs_unknown_code(&self) -> bool {
        self.flags.contains(Flags::UNKNOWN_CODE)
    }

    /// Adds what `text` may do if it is run as SQL, by unknown code or as the body of a routine that is being created.
    pub fn guess_from(&mut self, text: &[u8]) {
        let has =
            |word: &[u8]| text.split(|byte| !byte.is_ascii_alphabetic()).any(|each| each.eq_ignore_ascii_case(word));
        if !self.flags.contains(Flags::READS_SEQUENCE) && (has(b"lastval") || has(b"currval")) {
            self.flags |= Flags::READS_SEQUENCE;
            self.sequences.extend((self.runs_unknown_code() && has(b"currval")).then_some(SequenceName::Unknown));
        }
        self.guess_settings(text);
    }

    /// Adds what looks like a custom setting's name: a dotted word that starts a string or follows SET.
    fn guess_settings(&mut self, text: &[u8]) {
        let is_of_name = |byte: &u8| byte.is_ascii_alphanumeric() || b"_.".contains(byte);
        let runs = text.chunk_by(|a, b| is_of_name(a) && is_of_name(b)).filter(|run| !run.trim_ascii().is_empty());
        let mut previous: &[u8] = b"'";
        let guesses = runs.filter(|run| {
            let before = std::mem::replace(&mut previous, run);
            let starts_name = [&b"'"[..], b"set", b"session"].iter().any(|word| before.eq_ignore_ascii_case(word));
            starts_name && run.contains(&b'.') && run.first().is_some_and(u8::is_ascii_alphabetic)
        });
        let settings = guesses.take(MAX_GUESSES).map(|name| name.to_ascii_lowercase().into()).collect();
        self.include(&Self { settings, ..Self::default() });
    }

    /// Like [`absorb`](Self::absorb), for SQL whose parameter values the tracker will not see. A setting that is named
    /// by a parameter then counts as unreadable.
    pub fn absorb_unbound(&mut self, other: &Self) {
        self.absorb(other);
        other.bound_settings.iter().for_each(|(_, is_local)| self.add_unreadable_setting(*is_local));
    }

    pub fn is_ordinary(&self) -> bool {
        (self.flags - Flags::STATEMENT_KINDS).is_empty()
            && self.settings.is_empty()
            && self.bound_settings.is_empty()
            && self.statements.is_empty()
    }
}
