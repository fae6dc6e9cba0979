//! Supplies the credentials that pools log in with, and renews, replaces and revokes them. It knows no wire protocol.
//!
//! - [`Conninfo`] says where and how to log in. A protocol describes its connection strings with a [`Syntax`].
//! - [`CredentialSource`] is where credentials are read from: the pool's URL, a file, a command, a client's login,
//!   or [`vault`].
//! - [`Broker`] reads one source and keeps its leases alive. Each pool that uses the broker holds a [`Subscription`].
//! - [`Credential`] lets one connection stay open, and its [`Validity`] says for how long.
//! - [`CredentialTrouble`] tells the diagnosis what keeps failing, before any client notices.
//! - `Generations` and `Tokens` make all the decisions about leases and about Vault tokens. They do no I/O, so
//!   `simulation` can test them on a virtual clock.
//!
//! To open a connection, a pool calls [`Subscription::issue`]. The broker reads the source if it has no usable
//! credential, overrides the URL's fields with the secret's, and answers with a `Credential`. The pool logs in and
//! reports whether that worked. Only a successful login makes a new credential replace the old one. The pool closes
//! each connection when its `Validity` says so, and the broker revokes a replaced lease once its last `Credential` is
//! dropped.

mod broker;
mod client;
mod command;
mod conninfo;
mod generations;
mod lifetime;
#[cfg(test)]
mod simulation;
mod source;
mod subscription;
mod tokens;
mod trouble;
pub mod vault;

use std::time::{Duration, Instant};

pub use broker::{Broker, Credential};
pub use client::{ClientLogin, ClientSecret, ScramKeys};
pub use command::Command;
pub use conninfo::{Conninfo, MAX_POOL_SIZE, OptionKind, Syntax};
pub use generations::{GenerationRecord, LeaseRules, LeaseSchedule};
use lifetime::{LeaseRequest, Lifetime, MAX_DRAIN_TIME, Rotation, TtlStatus, VAULT_RETRY};
pub use source::CredentialSource;
pub use subscription::Subscription;
use tokens::{TokenAction, TokenId, TokenStatus, Tokens};
use trouble::{BrokerFailures, FailureRun};
pub use trouble::{CredentialTrouble, FailingStep};

/// The lifetime that a lease was first given, and the present status of the token that fetched it.
type LeaseTerms = (Lifetime, TokenStatus);

/// Why no credential can be had. The text is safe to show to clients.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum CredentialError {
    /// The source is slow, down or garbled. What it said before still stands.
    #[error("{0}")]
    Unavailable(String),
    /// The source answered that the secret is gone or forbidden.
    #[error("{0}")]
    Withdrawn(String),
}

impl CredentialError {
    fn stopping() -> Self {
        Self::Unavailable("leasepool is stopping".into())
    }
}

/// Why connections opened with a credential must close.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum EndReason {
    Rotated,
    Expired,
    Revoked,
    Withdrawn,
}

impl EndReason {
    /// Returns the reason in words, for the error that a client gets.
    pub fn explanation(self) -> &'static str {
        match self {
            Self::Rotated => "the Vault lease of its backend has reached its end",
            Self::Expired => "the Vault lease of its backend expired and Vault did not renew or replace it",
            Self::Revoked => "the Vault lease of its backend was revoked, or its role was dropped",
            Self::Withdrawn => "the secret that its backend logged in with was deleted or forbidden",
        }
    }
}

/// What a credential still allows the connections that were opened with it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Validity {
    /// A successor awaits its first login, and this connection may make room for that.
    pub replaceable: bool,
    /// The connection must start no transaction after this.
    pub retire_by: Option<Instant>,
    /// The connection must be closed by this, whatever is running on it.
    pub ends_at: Option<Instant>,
    /// Its lease has been replaced, and renewals can keep it until this.
    pub drains_until: Option<Instant>,
    /// Why it must be closed at `ends_at`.
    pub ending: EndReason,
    /// How often to ask the server whether the login role still exists.
    pub role_check_interval: Option<Duration>,
}

impl Validity {
    /// The validity of a credential that has no lease and no successor.
    pub const OPEN_ENDED: Self = Self {
        replaceable: false,
        retire_by: None,
        ends_at: None,
        drains_until: None,
        ending: EndReason::Rotated,
        role_check_interval: None,
    };
}
