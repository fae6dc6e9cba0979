//! How the clients of a pool share its backends.

#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    Transaction,
    Session,
    /// As in transaction mode, but a client that leaves a transaction open is disconnected.
    Statement,
}

impl Mode {
    pub fn label(self) -> &'static str {
        ["transaction", "session", "statement"][self as usize]
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Isolation {
    /// Reset a backend when it passes to another configured user.
    User,
    /// Reset it whenever it passes to another client.
    Strict,
}
