//! Which kind of server a pool wants. This file does no I/O.

use std::time::Duration;

/// What a server says about itself.
#[derive(Debug, Clone, Copy)]
pub struct ServerRole {
    pub is_standby: bool,
    /// Whether a new session is read-only by default.
    pub is_read_only: bool,
}

/// The values of libpq's `target_session_attrs`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Target {
    Any,
    ReadWrite,
    ReadOnly,
    Primary,
    Standby,
    PreferStandby,
}

impl Target {
    /// Returns how often a pool that wants one kind of server makes sure that it still has it.
    pub fn check_interval(self) -> Option<Duration> {
        (self != Self::Any).then_some(Duration::from_secs(1))
    }

    /// Says why a server with this role will not do, if it will not.
    #[inline]
    pub fn mismatch(self, ServerRole { is_standby, is_read_only }: ServerRole) -> Option<&'static str> {
        match self {
            Self::ReadWrite | Self::Primary if is_standby => Some("it is a standby"),
            Self::ReadWrite if is_read_only => Some("its sessions are read-only"),
            Self::ReadOnly if !is_standby && !is_read_only => Some("its sessions are not read-only"),
            Self::Standby if !is_standby => Some("it is not a standby"),
            _ => None,
        }
    }
}
