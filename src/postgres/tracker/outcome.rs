//! The ways in which the tracker stops taking bytes.

pub use crate::frontend::pump::Stop;
use crate::{
    pool::Ending,
    postgres::wire::{PgError, Violation},
};

/// An error that ends the session.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Fault {
    /// Send the client this error, and close its connection.
    Client(Ending, PgError),
    /// The backend broke the protocol.
    Server(Violation),
}

impl From<Violation> for Fault {
    fn from(violation: Violation) -> Self {
        Self::Client(Ending::Protocol, violation.into())
    }
}

/// The reason why a client's message was not sent, and is still in its pipe.
pub enum NotSent {
    /// Offer the message again once the backend has replied.
    Wait,
    Invalid(Violation),
}

impl From<Violation> for NotSent {
    fn from(violation: Violation) -> Self {
        Self::Invalid(violation)
    }
}
