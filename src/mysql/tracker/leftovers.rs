//! Guards what a statement leaves for the next to read: its warnings, `ROW_COUNT()` and `FOUND_ROWS()`.
//!
//! These cannot be set on another backend. So a client gets its own if its backend still has them, and otherwise an
//! error. It never gets a stranger's.

use crate::mysql::sql::Effects;

/// The owner of leftovers that no client may read.
const NOBODY: u64 = u64::MAX;

/// The ids of the backends on which the client's last statement ran, and its last that gave rows. Zero is none.
#[derive(Debug, Default)]
pub struct ClientLeftovers {
    statement_on: u64,
    rows_on: u64,
    has_warnings: bool,
    /// It has asked for its warnings before, so it will again.
    reads_warnings: bool,
}

/// The ids of the clients whose leftovers the backend has. Zero stands for leasepool's own SQL.
#[derive(Debug, Default)]
pub struct ServerLeftovers {
    statement_of: u64,
    rows_of: u64,
    /// MariaDB keeps warnings through statements that use no table.
    warnings_of: u64,
}

/// Why a client keeps an idle backend for a moment.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Linger {
    /// It may ask for its warnings.
    InCase,
    /// It is sure to ask for its warnings or for its count of rows.
    Surely,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Reading {
    Allowed,
    /// The client has nothing to read, and must not find a stranger's.
    AfterClearing,
    /// This names what is lost.
    Lost(&'static str),
}

/// One client on one backend.
pub struct Leftovers<'a> {
    pub client: (u64, &'a mut ClientLeftovers),
    pub server: (u64, &'a mut ServerLeftovers),
}

impl Leftovers<'_> {
    #[inline]
    pub fn record(self, effects: Effects, has_rows: bool, has_warnings: bool) -> Option<Linger> {
        let Self { client: (client_id, client), server: (server_id, server) } = self;
        (client.statement_on, server.statement_of) = (server_id, client_id);
        // SHOW WARNINGS keeps the count of rows, and some statements that give no rows change it.
        let is_reading = effects.contains(Effects::READS_WARNINGS);
        if has_rows && !is_reading {
            (client.rows_on, server.rows_of) = (server_id, client_id);
        } else if server.rows_of == 0 {
            // The count is no stranger's, but nor is it one that the client had before.
            (client.rows_on, server.rows_of) = (if client.rows_on == 0 { server_id } else { NOBODY }, client_id);
        } else if server.rows_of != client_id {
            server.rows_of = NOBODY;
        }
        if has_warnings {
            server.warnings_of = client_id;
        }
        client.has_warnings = has_warnings || client.has_warnings && is_reading;
        let is_sure = effects.contains(Effects::COUNTS_ROWS) || has_warnings && client.reads_warnings;
        (is_sure || has_warnings)
            .then_some(if is_sure { Linger::Surely } else { Linger::InCase })
            .filter(|_| !is_reading)
    }

    pub fn judge(self, effects: Effects) -> Reading {
        let Self { client: (client_id, client), server: (server_id, server) } = self;
        client.reads_warnings |= effects.contains(Effects::READS_WARNINGS);
        let has_strangers = [server.warnings_of, server.rows_of].iter().any(|owner| ![0, client_id].contains(owner));
        let unless_read = if effects.contains(Effects::READS_LATER) && has_strangers {
            Reading::AfterClearing
        } else {
            Reading::Allowed
        };
        let has_statement = (client.statement_on, server.statement_of) == (server_id, client_id);
        let has_rows = (client.rows_on, server.rows_of) == (server_id, client_id);
        let has_warnings = !client.has_warnings && [0, client_id].contains(&server.warnings_of)
            || client.has_warnings && has_statement;
        [
            (Effects::READS_WARNINGS, "warnings", has_warnings, client.has_warnings, true),
            (
                Effects::READS_ROW_COUNT,
                "ROW_COUNT()",
                has_statement,
                client.statement_on != 0,
                server.statement_of != 0,
            ),
            (Effects::READS_FOUND_ROWS, "FOUND_ROWS()", has_rows, client.rows_on != 0, server.rows_of != 0),
        ]
        .into_iter()
        .filter(|(read, _, is_own, ..)| effects.contains(*read) && !is_own)
        .fold(unless_read, |so_far, (_, what, _, had_any, is_strangers)| match so_far {
            _ if had_any => Reading::Lost(what),
            Reading::Allowed if is_strangers => Reading::AfterClearing,
            _ => so_far,
        })
    }
}

impl ServerLeftovers {
    /// Even a prepare or a ping replaces some of what the last statement has left.
    #[inline]
    pub fn handle_request_of(&mut self, client_id: u64) {
        if ![0, client_id].contains(&self.statement_of) {
            self.statement_of = NOBODY;
        }
    }

    /// leasepool's own SQL has replaced all but the warnings.
    pub fn overwrite(&mut self) {
        (self.statement_of, self.rows_of) = (0, 0);
    }
}
