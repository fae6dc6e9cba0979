//! What a client is told when it is refused or disconnected, in no protocol's terms.

use std::fmt::Display;

use crate::{
    net::proxy::HeaderError,
    pool::{CloseReason, Ending, Signal},
};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ClientError {
    pub kind: ClientErrorKind,
    pub text: String,
}

/// Each protocol maps these to its own error codes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ClientErrorKind {
    TooManyClients,
    /// The same login may work later.
    Unavailable,
    TlsRequired,
    WrongPassword,
    UnknownDatabase,
    Forbidden,
    Timeout,
    /// An operator, a reload or a shutdown has ended the client.
    Terminated,
    // The rest come from the console.
    Syntax,
    UnknownClient,
    BadConfig,
    ReadOnlySetting,
    Incomplete,
}

impl ClientErrorKind {
    pub fn with(self, text: impl Display) -> ClientError {
        ClientError { kind: self, text: text.to_string() }
    }
}

impl ClientError {
    /// Returns the error for a client that must leave because of `signals`.
    pub fn terminated(signals: Signal) -> Self {
        let why = match Ending::of_signals(signals) {
            Ending::Dismissed => "because leasepool's config no longer lets it in",
            Ending::TokenExpired => "because the token that it logged in with has expired",
            Ending::Shutdown => "because leasepool is shutting down",
            _ => "due to administrator command",
        };
        ClientErrorKind::Terminated.with(format!("terminating connection {why}"))
    }

    /// Returns the error for a client whose backend must close at once.
    pub fn evicted(reason: CloseReason) -> Self {
        let why = match reason {
            CloseReason::Credentials(ending) => ending.explanation(),
            CloseReason::WrongServer => "its server no longer fits target_session_attrs",
            _ => "leasepool is shutting down",
        };
        ClientErrorKind::Terminated.with(format!("terminating connection because {why}"))
    }
}

/// A failed login. The client is told the `error`, and only logs and metrics get the `reason`.
#[derive(Debug)]
pub struct Rejection {
    pub reason: &'static str,
    pub error: ClientError,
}

impl Rejection {
    pub const REASONS: &[&str] = &[
        "protocol",
        "proxy",
        "timeout",
        "tls",
        "user",
        "network",
        "access",
        "certificate",
        "peer",
        "lookup",
        "password",
        "token",
        "database",
        "replication",
        "limit",
        "audit",
        "backend",
        "unavailable",
    ];

    pub fn new(reason: &'static str, kind: ClientErrorKind, text: impl Display) -> Self {
        Self { reason, error: kind.with(text) }
    }

    pub fn timed_out() -> Self {
        Self::new("timeout", ClientErrorKind::Timeout, "the login took longer than login_timeout")
    }

    pub fn bad_proxy_header(error: HeaderError) -> Self {
        let text = match error {
            HeaderError::Missing => "this address is in listen.proxy_protocol, so it must send a PROXY header first",
            HeaderError::Malformed | HeaderError::Closed => "the PROXY header is malformed",
        };
        Self::new("proxy", ClientErrorKind::Forbidden, text)
    }

    pub fn unexpected_proxy_header() -> Self {
        let text = "a PROXY header is taken only from the addresses in listen.proxy_protocol, and only once";
        Self::new("proxy", ClientErrorKind::Forbidden, text)
    }

    pub fn unknown_database(name: &str) -> Self {
        Self::new("database", ClientErrorKind::UnknownDatabase, format!("database \"{name}\" does not exist"))
    }

    pub(super) fn too_many(text: impl Display) -> Self {
        Self::new("limit", ClientErrorKind::TooManyClients, text)
    }

    pub(super) fn unavailable(text: impl Display) -> Self {
        Self::new("unavailable", ClientErrorKind::Unavailable, text)
    }
}
