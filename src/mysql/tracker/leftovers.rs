//! Guards what a statement leaves for the next to read: its warnings, `ROW_COUNT()` and `FOUND_ROWS()`.
//!
//! These cannot be set on another backend. So a client gets its own from its backend if that still has them, or else
//! from a copy if it asks a plain question, or else an error. It never gets a stranger's.

use super::copies::{Copies, Saved};
use crate::mysql::sql::{Count, Effects, Question, Scan};

/// The owner of leftovers that no client may read.
const NOBODY: u64 = u64::MAX;

#[derive(Debug, Default)]
pub struct ClientLeftovers {
    // The backends that have its last count of changed rows, its last of found rows, and its warnings. Zero is none.
    statement_on: u64,
    rows_on: u64,
    warnings_on: u64,
    pub copies: Copies,
    /// It has read these in a way that needs the backend, so it will again.
    reads_in_place: Effects,
}

/// The ids of the clients whose leftovers the backend has. Zero stands for leasepool's own SQL.
#[derive(Debug, Default)]
pub struct ServerLeftovers {
    statement_of: u64,
    rows_of: u64,
    /// Zero says that there are none. MariaDB keeps warnings through statements that use no table.
    warnings_of: u64,
}

/// Why a client keeps an idle backend for a moment.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Linger {
    /// It may ask for something that only this backend has.
    InCase,
    /// A probe is due, and the client's next request need not wait for that.
    Briefly,
    Surely,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Reading {
    Allowed,
    /// The client has nothing to read, and must not find a stranger's.
    AfterClearing,
    FromCopy(Question),
    /// This names what is lost.
    Lost(&'static str),
}

/// What a reply has shown of its request.
#[derive(Debug, Default, Clone, Copy)]
pub struct Shown {
    pub has_rows: bool,
    pub has_warnings: bool,
    // These three are of its last result. `rows` is `None` unless they have all passed.
    pub rows: Option<u64>,
    pub row_count: i64,
    pub warnings: u16,
}

/// One client on one backend.
pub struct Leftovers<'a> {
    pub client: (u64, &'a mut ClientLeftovers),
    pub server: (u64, &'a mut ServerLeftovers),
}

#[inline]
fn clears_warnings(effects: Effects, is_mariadb: bool) -> bool {
    match is_mariadb {
        true => effects.intersects(Effects::USES_TABLES | Effects::CODE),
        false => effects & (Effects::DIAGNOSES | Effects::SEVERAL) != Effects::DIAGNOSES,
    }
}

#[inline]
fn counts_rows(effects: Effects) -> bool {
    effects.intersects(Effects::SELECTS | Effects::HIDES_COUNT | Effects::USES_TABLES | Effects::CODE)
}

impl ClientLeftovers {
    /// Spares the copy of what a statement is about to replace.
    #[inline]
    pub fn expect(&mut self, effects: Effects, is_mariadb: bool) {
        if self.copies.are_on_backend() && !effects.intersects(Effects::READS_LEFTOVERS | Effects::READS_LATER) {
            if clears_warnings(effects, is_mariadb) {
                self.copies.warnings = Saved::default();
            }
            if counts_rows(effects) {
                self.copies.found_rows = Saved::Lost;
            }
        }
    }

    /// Whether it has read a row count in a way that leasepool's own SQL would spoil.
    #[inline]
    pub fn reads_counts_in_place(&self) -> bool {
        self.reads_in_place.intersects(Effects::READS_ROW_COUNT | Effects::READS_FOUND_ROWS)
    }

    /// Any command that gets an OK sets `ROW_COUNT()` to zero.
    pub fn handle_own_ok(&mut self) {
        (self.statement_on, self.copies.row_count) = (NOBODY, 0);
    }

    /// Records that leasepool has answered a statement which uses no table.
    pub fn handle_own_statement(&mut self, is_mariadb: bool) {
        self.handle_own_ok();
        if clears_warnings(Effects::empty(), is_mariadb) {
            (self.warnings_on, self.copies.warnings) = (0, Saved::default());
        }
    }
}

impl Leftovers<'_> {
    #[inline]
    pub fn record(mut self, effects: Effects, shown: Shown, is_mariadb: bool) -> Option<Linger> {
        self.record_warnings(effects, shown, is_mariadb);
        let Self { client: (client_id, client), server: (server_id, server) } = self;
        (client.statement_on, server.statement_of, client.copies.row_count) = (server_id, client_id, shown.row_count);
        // Only a SELECT is sure to replace the count of rows. Some other statements change it, and others keep it.
        let has_called_select = shown.has_rows && effects.intersects(Effects::CALLS | Effects::EXECUTES);
        let has_counted = effects.contains(Effects::COUNTS_ROWS) && shown.row_count >= 0;
        if shown.rows.is_some() && effects.contains(Effects::SELECTS) || has_called_select || has_counted {
            (client.rows_on, server.rows_of) = (server_id, client_id);
        } else if server.rows_of == 0 {
            // The count is no stranger's, but nor is it one that the client had before.
            (client.rows_on, server.rows_of) = (if client.rows_on == 0 { 0 } else { NOBODY }, client_id);
        } else if server.rows_of != client_id {
            server.rows_of = NOBODY;
        }
        if counts_rows(effects) {
            let is_plain = effects & (Effects::SELECTS | Effects::HIDES_COUNT | Effects::SEVERAL) == Effects::SELECTS;
            client.copies.found_rows = match shown.rows {
                _ if effects.contains(Effects::COUNTS_ROWS) || has_called_select => Saved::OnBackend(0),
                Some(rows) if is_plain => Saved::Copied(rows),
                _ => Saved::Lost,
            };
        }
        let is_wanted = |read, is_left: bool| is_left && client.reads_in_place.contains(read);
        match effects.contains(Effects::DIAGNOSES) {
            true => None,
            _ if is_wanted(Effects::READS_WARNINGS, shown.has_warnings) => Some(Linger::Surely),
            _ if is_wanted(Effects::READS_FOUND_ROWS, effects.contains(Effects::COUNTS_ROWS)) => Some(Linger::Surely),
            _ if is_wanted(Effects::READS_ROW_COUNT, shown.row_count > 0) => Some(Linger::Surely),
            _ => (shown.has_warnings || effects.contains(Effects::COUNTS_ROWS)).then_some(Linger::InCase),
        }
    }

    #[inline]
    pub fn record_warnings(&mut self, effects: Effects, shown: Shown, is_mariadb: bool) {
        let Self { client: (client_id, client), server: (server_id, server) } = self;
        if shown.has_warnings {
            (client.warnings_on, server.warnings_of) = (*server_id, *client_id);
            client.copies.warnings = Saved::OnBackend(shown.warnings);
        } else if clears_warnings(effects, is_mariadb) {
            (client.warnings_on, client.copies.warnings) = (*server_id, Saved::default());
        }
    }

    /// Returns the kinds of leftovers that the backend has for the client.
    pub fn own(&self) -> Effects {
        let Self { client: (client_id, client), server: (server_id, server) } = self;
        let both = (*server_id, *client_id);
        let have_no_warnings = client.copies.warnings == Saved::default() && server.warnings_of == 0;
        let mut own = Effects::empty();
        own.set(Effects::READS_WARNINGS, have_no_warnings || (client.warnings_on, server.warnings_of) == both);
        own.set(Effects::READS_ROW_COUNT, (client.statement_on, server.statement_of) == both);
        own.set(Effects::READS_FOUND_ROWS, (client.rows_on, server.rows_of) == both);
        own
    }

    pub fn judge(self, scan: &Scan, knows_insert_id: bool) -> Reading {
        let missing = (scan.effects & Effects::READS_LEFTOVERS) - self.own();
        let Self { client: (client_id, client), server: (_, server) } = self;
        let asks_for_id = scan.question.is_some_and(|question| question.asks_for(Count::InsertId));
        match scan.question.filter(|question| client.copies.can_answer(*question) && (knows_insert_id || !asks_for_id))
        {
            Some(question) if asks_for_id || !missing.is_empty() => return Reading::FromCopy(question),
            None if scan.question.is_none() => client.reads_in_place |= scan.effects & Effects::READS_LEFTOVERS,
            _ => {}
        }
        let had = [
            (Effects::READS_WARNINGS, "warnings", client.copies.warnings != Saved::default()),
            (Effects::READS_ROW_COUNT, "ROW_COUNT()", client.statement_on != 0),
            (Effects::READS_FOUND_ROWS, "FOUND_ROWS()", client.rows_on != 0),
        ];
        if let Some((_, what, _)) = had.into_iter().find(|(read, _, had_any)| missing.contains(*read) && *had_any) {
            return Reading::Lost(what);
        }
        let is_foreign = |owner| ![0, client_id].contains(&owner);
        let must_clear = missing.contains(Effects::READS_WARNINGS)
            || missing.contains(Effects::READS_ROW_COUNT) && server.statement_of != 0
            || missing.contains(Effects::READS_FOUND_ROWS) && server.rows_of != 0
            || scan.effects.contains(Effects::READS_LATER)
                && (is_foreign(server.warnings_of) || is_foreign(server.rows_of));
        if must_clear { Reading::AfterClearing } else { Reading::Allowed }
    }
}

impl ServerLeftovers {
    /// Even a prepare or a ping replaces some of what the last statement has left.
    #[inline]
    pub fn handle_request_of(&mut self, client_id: u64) {
        for owner in [&mut self.statement_of, &mut self.warnings_of] {
            if ![0, client_id].contains(owner) {
                *owner = NOBODY;
            }
        }
    }

    /// leasepool's own SQL has replaced the counts, and may or may not have cleared the warnings.
    pub fn overwrite(&mut self, has_warnings: bool) {
        (self.statement_of, self.rows_of) = (0, 0);
        if has_warnings || self.warnings_of != 0 {
            self.warnings_of = NOBODY;
        }
    }

    /// A ping or a SHOW WARNINGS has replaced only `ROW_COUNT()`.
    pub fn overwrite_row_count(&mut self) {
        self.statement_of = NOBODY;
    }
}
