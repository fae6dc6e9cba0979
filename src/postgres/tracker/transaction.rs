//! What the tracker knows of the transaction under way, beyond the status in the last ReadyForQuery.

use std::sync::Arc;

use crate::postgres::{
    sql::{Effects, Flags, Name},
    state::Parameters,
};

/// The status bytes of ReadyForQuery.
pub const IDLE: u8 = b'I';
pub const IN_TRANSACTION: u8 = b'T';
pub const FAILED: u8 = b'E';

const MAX_PORTALS: usize = 64;

/// What the client has sent that could open a transaction.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum OpenedBy {
    #[default]
    Nothing,
    /// A Query followed an Execute with no Sync between them, and there has been no BEGIN.
    QueryAfterExecute,
    Begin,
}

/// What the messages sent so far say about the status that the server will have after them.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Outlook {
    /// None of them can open a transaction or start a COPY.
    #[default]
    Unchanged,
    Unknown,
    /// The last of them binds a COMMIT or a ROLLBACK to the unnamed portal.
    EndBound,
    /// The last statement is a COMMIT or a ROLLBACK. Unless an error leaves the transaction failed, it ends.
    Ending,
}

#[derive(Default)]
pub struct Transaction {
    opened_by: OpenedBy,
    outlook: Outlook,
    /// The status that command tags imply, if any has changed it since the last ReadyForQuery.
    pub implied_status: Option<u8>,
    /// The parameters that the client knew when the transaction began, if they have changed since.
    parameters_at_start: Option<Arc<Parameters>>,
    /// The portals whose SQL names or drops prepared statements, newest first.
    portals: Vec<(Name, Effects)>,
    /// The loan has had SQL that may write although its transaction began read-only, as after a COMMIT.
    pub may_have_left_read_only: bool,
}

impl Transaction {
    /// Records that SQL with these flags is about to run.
    pub fn note_sql(&mut self, flags: Flags) {
        self.may_have_left_read_only |= flags.contains(Flags::PREFERS_PRIMARY) || self.outlook == Outlook::Ending;
        if flags.contains(Flags::BEGINS) {
            self.opened_by = OpenedBy::Begin;
        }
        if flags.intersects(Flags::BEGINS | Flags::COPIES) || self.outlook != Outlook::Unchanged {
            self.outlook = Outlook::Unknown;
        }
    }

    /// Records a Bind. Its `flags` are `None` if the tracker does not know the statement.
    pub fn note_bind(&mut self, portal: &[u8], flags: Option<Flags>) {
        self.note_sql(flags.unwrap_or(Flags::COPIES));
        if flags == Some(Flags::ONLY_ENDS) && portal.is_empty() {
            self.outlook = Outlook::EndBound;
        }
        self.forget_portal(portal);
    }

    pub fn note_execute(&mut self, portal: &[u8]) {
        match self.outlook {
            Outlook::EndBound if portal.is_empty() => self.outlook = Outlook::Ending,
            _ => self.note_sql(Flags::empty()),
        }
    }

    /// Records that a Sync has been sent. An error may have made the server skip the Bind before it.
    pub fn note_sync(&mut self) {
        if self.outlook == Outlook::EndBound {
            self.outlook = Outlook::Unknown;
        }
    }

    /// Whether the server cannot be in a transaction that is still good, once it has answered all that was sent.
    /// `announced` comes from the last ReadyForQuery.
    pub fn will_be_over(&self, announced: u8) -> bool {
        self.outlook == Outlook::Ending || self.outlook == Outlook::Unchanged && announced == IDLE
    }

    /// Records that a Query has been sent. `follows_execute` says whether its batch already had an Execute.
    pub fn note_query(&mut self, flags: Flags, follows_execute: bool) {
        if follows_execute && self.opened_by == OpenedBy::Nothing {
            self.opened_by = OpenedBy::QueryAfterExecute;
        }
        if follows_execute {
            self.outlook = Outlook::Unknown;
        } else if flags == Flags::ONLY_ENDS {
            self.outlook = Outlook::Ending;
        }
    }

    /// Returns the status now. `announced` comes from the last ReadyForQuery.
    pub fn status(&self, announced: u8) -> u8 {
        self.implied_status.unwrap_or(announced)
    }

    /// Handles a ReadyForQuery. Returns whether the backend has become unsafe to give to another client.
    ///
    /// A Query after an Execute with no Sync leaves PostgreSQL 18 in an implicit transaction. After a Sync it
    /// then claims to be idle with that transaction still open.
    pub fn handle_ready(&mut self, status: u8) -> bool {
        self.implied_status = None;
        self.opened_by == OpenedBy::QueryAfterExecute && status == IN_TRANSACTION
    }

    /// Records that the client was sent new parameters within the transaction. `before` has the ones that it knew.
    pub fn note_parameter_change(&mut self, before: Arc<Parameters>) {
        self.parameters_at_start.get_or_insert(before);
    }

    pub fn portal_effects(&self, portal: &[u8]) -> Option<&Effects> {
        self.portals.iter().find(|(name, _)| **name == *portal).map(|(_, effects)| effects)
    }

    fn forget_portal(&mut self, portal: &[u8]) {
        self.portals.retain(|(name, _)| **name != *portal);
    }

    /// Remembers the portal if its Execute will name or drop prepared statements.
    pub fn note_portal(&mut self, portal: &[u8], effects: Effects) {
        if effects.flags.contains(Flags::DEALLOCATES) || !effects.statements.is_empty() {
            self.portals.insert(0, (portal.into(), effects));
            self.portals.truncate(MAX_PORTALS);
        }
    }

    /// Ends the transaction. Returns the parameters that the client knew at its start, if it has
    /// been sent others since.
    pub fn end(&mut self) -> Option<Arc<Parameters>> {
        (self.opened_by, self.outlook) = Default::default();
        self.portals.clear();
        self.parameters_at_start.take()
    }
}
