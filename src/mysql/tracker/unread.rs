//! What a probe must ask a backend.

use crate::mysql::{
    sql::{Expression, Traces},
    state::variables,
};

/// A client that never pauses gets its probe after this many requests.
const MAX_PUT_OFF: u8 = 32;

bitflags::bitflags! {
    #[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
    pub struct Topics: u16 {
        const VARIABLES = 1;
        const DATABASE = 1 << 1;
        const ROLE = 1 << 2;
        /// The names of locks and the texts of dynamic SQL, which the next request could change.
        const EXPRESSIONS = 1 << 3;
        /// The backend may have the client's own `wait_timeout` or tracker.
        const GUARDS = 1 << 4;
        /// A statement may have used up a SET TRANSACTION.
        const NEXT_TRANSACTION = 1 << 5;
        /// The server has refused a write, so it may have been demoted.
        const READ_ONLY = 1 << 6;
        const USER_VARIABLES = 1 << 7;
        /// A temporary table or a named lock may have come or gone.
        const HOLDS = 1 << 8;
        /// A procedure that was called is not in the catalog as it was last read.
        const CALLS = 1 << 10;
        /// Reading the insert id clears it, so that waits until the client leaves.
        const INSERT_ID = 1 << 9;

        /// These are read before the client's next request, unless they [`can_wait`](Unread::can_wait).
        const URGENT = (1 << 6) - 1;
    }
}

/// What a client may have changed on its backend, which must be read before the client leaves that.
#[derive(Debug, Default, PartialEq)]
pub struct Unread {
    pub topics: Topics,
    /// The names that go with the topics.
    pub traces: Traces,
    /// Stored code has run, perhaps with more rights than the client has.
    pub has_run_code: bool,
    /// Dynamic SQL may have been prepared in another database than the current one.
    pub was_elsewhere: bool,
    /// How many requests have ended since the last probe, with something unread.
    pub put_off: u8,
}

impl Unread {
    #[inline]
    pub fn has(&self, topics: Topics) -> bool {
        self.topics.intersects(topics)
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.topics.is_empty()
    }

    /// Whether a probe would find the same after the client's next request, and leasepool can handle that request
    /// without the answer. `is_unambiguous` says that its SQL reads the same in every character set and `sql_mode`.
    pub fn can_wait(&self, is_unambiguous: bool) -> bool {
        let patient =
            Topics::VARIABLES | Topics::USER_VARIABLES | Topics::EXPRESSIONS | Topics::HOLDS | Topics::INSERT_ID;
        let is_needed = |name: &str| {
            variables::URGENT.contains(&name) || !is_unambiguous && variables::OF_STATEMENTS.contains(&name)
        };
        let traces = &self.traces;
        patient.contains(self.topics)
            && usize::from(self.put_off).max(traces.locks.len()) < MAX_PUT_OFF.into()
            && traces.sources.is_empty()
            && traces.deallocated.is_empty()
            && traces.locks.iter().all(Expression::is_constant)
            && !traces.variables.iter().any(|name| is_needed(name))
    }

    /// Whether the server may split SQL into tokens in a way that is not known yet.
    #[inline]
    pub fn has_dialect(&self) -> bool {
        let names = [variables::SQL_MODE, variables::CHARACTER_SET_CLIENT];
        self.has(Topics::VARIABLES) && names.iter().any(|name| self.traces.variables.contains(*name))
    }

    /// Returns whether the topic is unread and among `wanted`, and counts it as read.
    pub fn take(&mut self, topic: Topics, wanted: Topics) -> bool {
        let is_due = self.has(topic & wanted);
        self.topics -= topic & wanted;
        is_due
    }
}
