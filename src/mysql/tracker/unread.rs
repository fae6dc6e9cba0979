//! What a probe must ask a backend.

use crate::mysql::sql::Traces;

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

        /// These are read before the client's next request.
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

    /// Returns whether the topic is unread and among `wanted`, and counts it as read.
    pub fn take(&mut self, topic: Topics, wanted: Topics) -> bool {
        let is_due = self.has(topic & wanted);
        self.topics -= topic & wanted;
        is_due
    }
}
