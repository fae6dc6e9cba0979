//! The reasons for which a read goes to the primary.

/// When each replica has another reason, the one that comes first in this list is counted.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fallback {
    /// The replica is not known to have replayed a write of the client's, or of its user's.
    OwnWrite,
    /// The replica is not known to have all that the client has read elsewhere.
    EarlierRead,
    /// No connection to the replica came free.
    Full,
    Lag,
    /// The replica refuses the login.
    Login,
    Unreachable,
    /// The replica follows another primary, or its address leads to several servers.
    Mismatch,
    Promoted,
    Paused,
    /// The replica has not been compared with the primary lately.
    Unchecked,
    Serializable,
    /// The client listens, has set a role, or has needed the primary within a read-only transaction.
    Session,
    /// The request has a statement that only the primary can serve.
    Statement,
    /// The replica has refused the statement, and the primary has run it.
    Refused,
}

impl Fallback {
    pub const LABELS: &[&str] = &[
        "own_write",
        "earlier_read",
        "full",
        "lag",
        "login",
        "unreachable",
        "mismatch",
        "promoted",
        "paused",
        "unchecked",
        "serializable",
        "session",
        "statement",
        "refused",
    ];

    pub fn label(self) -> &'static str {
        Self::LABELS[self as usize]
    }
}
