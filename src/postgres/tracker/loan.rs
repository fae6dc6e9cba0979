//! The state that lasts from when a client borrows a backend until it gives it back.

use super::{
    aliases::Aliases, batch::Batch, sequences::SequenceCheck, suspicions::Suspicions, transaction::Transaction,
    unnamed::UnnamedChanges,
};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum LoanPhase {
    /// Nothing has been sent for this client yet.
    #[default]
    Unstarted,
    /// The reset, the replay of the client's settings or its deferred BEGIN has not been answered yet.
    Replaying,
    Serving,
}

/// What the tracker knows of the script that `staging` sent ahead of the client's current message.
#[derive(Default)]
pub struct Staged {
    /// The message is a Query or FunctionCall, so the client will send no Sync if the script fails.
    pub is_for_query: bool,
    /// The row shape of the message's statement, if the script has prepared that statement again.
    pub columns: Option<u64>,
    pub sequences: SequenceCheck,
}

/// The state of one loan. Every field goes back to its default when the loan ends.
#[derive(Default)]
pub struct LoanState {
    pub phase: LoanPhase,
    pub batch: Batch,
    pub transaction: Transaction,
    pub suspicions: Suspicions,
    pub unnamed: UnnamedChanges,
    pub aliases: Aliases,
    pub staged: Staged,
    /// A check has shown that `lastval` gives a value of this client's.
    pub has_own_last_value: bool,
    /// The pool wants the backend back.
    pub is_recalled: bool,
    /// The relay has cancelled the request under way, for taking too long.
    pub is_timed_out: bool,
    /// The relay has sent a cancel for the request under way, for that reason or for the client.
    pub is_cancelled: bool,
    /// An error that the diagnosis counts, until the relay has taken it.
    pub failure: Option<&'static str>,
    /// The databases that a statement needs to itself, until the relay has taken them.
    pub databases: Vec<crate::postgres::sql::Name>,
    pub has_forwarded_fatal: bool,
    /// A message of leasepool's own, which waits for the end of the reply that is passing.
    pub notice: Vec<u8>,
}
