//! The reasons for which leasepool ends a client that has logged in.

use super::{CloseReason, Signal};
use crate::credentials::EndReason;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    LeaseEnded,
    /// Its backend's lease was revoked, or its secret was deleted.
    LeaseRevoked,
    Killed,
    Dismissed,
    Shutdown,
    BackendLost,
    WrongServer,
    MaxPinned,
    IdleInTransaction,
    ClientIdle,
    QueryTimeout,
    Stalled,
    Protocol,
    /// Its settings or its locks could not be restored on another backend.
    RestoreFailed,
    /// Its BEGIN got no backend.
    NoBackend,
    NotificationGap,
    NotificationBacklog,
    TokenExpired,
}

impl Ending {
    pub const LABELS: &[&str] = &[
        "lease_ended",
        "lease_revoked",
        "killed",
        "dismissed",
        "shutdown",
        "backend_lost",
        "wrong_server",
        "max_pinned",
        "idle_in_transaction_timeout",
        "client_idle_timeout",
        "query_timeout",
        "stalled",
        "protocol",
        "restore_failed",
        "no_backend",
        "notification_gap",
        "notification_backlog",
        "token_expired",
    ];

    pub fn label(self) -> &'static str {
        Self::LABELS[self as usize]
    }

    /// Whether an operator has asked for it, so that it needs no warning.
    pub fn is_intended(self) -> bool {
        matches!(self, Self::Killed | Self::Dismissed | Self::Shutdown | Self::TokenExpired)
    }

    /// Whether the client was using the pool as it should, and has failed all the same.
    pub fn is_failure(self) -> bool {
        use Ending::*;
        matches!(
            self,
            LeaseEnded | LeaseRevoked | BackendLost | WrongServer | MaxPinned | RestoreFailed | NotificationGap
        )
    }

    pub fn of_signals(signals: Signal) -> Self {
        match signals {
            _ if signals.contains(Signal::EXPIRED) => Self::TokenExpired,
            _ if signals.contains(Signal::DISMISS) => Self::Dismissed,
            _ if signals.contains(Signal::DRAIN) => Self::Shutdown,
            _ => Self::Killed,
        }
    }

    pub fn of_eviction(reason: CloseReason) -> Self {
        match reason {
            CloseReason::Credentials(EndReason::Rotated | EndReason::Expired) => Self::LeaseEnded,
            CloseReason::Credentials(EndReason::Revoked | EndReason::Withdrawn) => Self::LeaseRevoked,
            CloseReason::WrongServer => Self::WrongServer,
            _ => Self::Shutdown,
        }
    }
}
