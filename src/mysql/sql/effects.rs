//! What a scan has found in a request.

use crate::mysql::state::Variables;

bitflags::bitflags! {
    #[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
    pub struct Effects: u32 {
        // These may leave state that does not follow its client.
        const USER_VARIABLE = 1;
        const SETTING = 1 << 1;
        const TEMP = 1 << 2;
        const LOCK = 1 << 3;
        const PREPARED = 1 << 4;
        const HANDLER = 1 << 5;
        const XA = 1 << 6;
        const SEQUENCE = 1 << 7;
        const ROUTINE = 1 << 8;
        const OTHER = 1 << 9;
        /// A reset may not clear it, so the backend must close when its client leaves.
        const TAINT = 1 << 10;
        /// The client asks for the server's mark of a change too.
        const TRACKS_CHANGES = 1 << 11;
        const PINS = (1 << 12) - 1;

        /// It starts a transaction, or may turn autocommit off.
        const BEGINS = 1 << 12;
        const ENDS = 1 << 13;
        /// It leaves something for the next transaction, which the server's status does not show.
        const AWAITS_TRANSACTION = 1 << 14;
        const KILL = 1 << 15;
        /// It has more than one statement.
        const SEVERAL = 1 << 16;
        const NEEDS_DATABASE = 1 << 17;
        const CHANGES_DATABASE = 1 << 18;
        const INSERTS = 1 << 19;
        /// It may read or set `LAST_INSERT_ID()`.
        const INSERT_ID = 1 << 20;
        const CALLS = 1 << 21;
        const COUNTS_ROWS = 1 << 22;

        /// It reads the last value of one of MariaDB's sequences.
        const READS_SEQUENCE = 1 << 26;
        /// A statement after its first may read what an earlier one has left.
        const READS_LATER = 1 << 27;

        // These read what the statement before the request has left.
        const READS_WARNINGS = 1 << 23;
        const READS_ROW_COUNT = 1 << 24;
        const READS_FOUND_ROWS = 1 << 25;
        const READS_LEFTOVERS = Self::READS_WARNINGS.bits() | Self::READS_ROW_COUNT.bits() | Self::READS_FOUND_ROWS.bits();
    }
}

/// The `reason` of a pin in metrics and errors. The first that applies is given.
pub const PIN_REASONS: [(Effects, &str); 10] = [
    (Effects::TEMP, "temp"),
    (Effects::LOCK, "lock"),
    (Effects::XA, "xa"),
    (Effects::HANDLER, "handler"),
    (Effects::PREPARED, "prepared"),
    (Effects::USER_VARIABLE, "user_variable"),
    (Effects::SETTING, "setting"),
    (Effects::SEQUENCE, "sequence"),
    (Effects::ROUTINE, "routine"),
    (Effects::PINS, "other"),
];

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Scan {
    pub effects: Effects,
    /// The variables that it may set, among those that follow their client.
    pub variables: Variables,
    /// How many of its statements make the server mark a change that leasepool follows.
    pub followed: u16,
    /// The procedures that it calls, in lower case and without their databases.
    pub calls: Vec<Box<[u8]>>,
}

impl From<Effects> for Scan {
    fn from(effects: Effects) -> Self {
        Self { effects, ..Self::default() }
    }
}
