//! Why a login to a server failed.

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{text}")]
pub struct ConnectError {
    pub kind: ConnectErrorKind,
    pub text: String,
}

/// When several servers were tried, the error takes the kind that comes last in this list.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum ConnectErrorKind {
    Other,
    /// The server answered with an error of none of the kinds below.
    Declined,
    /// The server has no such database.
    NoDatabase,
    /// The server does not fit the pool's [`Target`](super::Target).
    WrongRole,
    /// The server has reached its limit on connections.
    Full,
    /// The server refused these credentials, so others might work.
    Auth,
}

impl From<std::io::Error> for ConnectError {
    fn from(error: std::io::Error) -> Self {
        Self { kind: ConnectErrorKind::Other, text: error.to_string() }
    }
}
