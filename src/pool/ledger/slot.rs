//! The ledger's record of one connection, and the reasons for closing it.

use std::time::Instant;

use crate::{
    clock::earlier,
    credentials::{EndReason, Validity},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CloseReason {
    Idle,
    Lifetime,
    Credentials(EndReason),
    /// The connection failed a check, or its socket showed an error or EOF.
    Broken,
    /// The borrower left before its request or transaction had ended.
    Abandoned,
    /// The connection holds session state that no reset removes.
    Tainted,
    Resized,
    /// The pool's share of its budget has shrunk.
    Budget,
    Paused,
    /// The operator asked, or a reload changed how connections are opened.
    Reconnect,
    /// The server is no longer of the configured kind, as after a failover.
    WrongServer,
    Rebalanced,
    Shutdown,
}

impl CloseReason {
    /// Lists the label of every reason, so that each series of the metric exists from the start.
    pub fn labels() -> Vec<&'static str> {
        use CloseReason::*;
        use EndReason::*;
        let credentials = [Rotated, Expired, Revoked, Withdrawn].map(Credentials);
        let rest = [Broken, Abandoned, Tainted, Resized, Budget, Paused, Reconnect, WrongServer, Rebalanced, Shutdown];
        [Idle, Lifetime].into_iter().chain(credentials).chain(rest).map(Self::label).collect()
    }

    pub fn label(self) -> &'static str {
        match self {
            Self::Idle => "idle",
            Self::Lifetime => "lifetime",
            Self::Credentials(EndReason::Rotated) => "rotated",
            Self::Credentials(EndReason::Expired) => "expired",
            Self::Credentials(EndReason::Revoked) => "revoked",
            Self::Credentials(EndReason::Withdrawn) => "withdrawn",
            Self::Broken => "broken",
            Self::Abandoned => "abandoned",
            Self::Tainted => "tainted",
            Self::Resized => "resized",
            Self::Budget => "budget",
            Self::Paused => "paused",
            Self::Reconnect => "reconnect",
            Self::WrongServer => "misplaced",
            Self::Rebalanced => "rebalanced",
            Self::Shutdown => "shutdown",
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Connecting,
    Idle,
    /// The pool itself is checking or resetting the connection.
    Maintenance,
    Lent,
    Closing,
}

impl Phase {
    pub const ALL: [Self; 5] = [Self::Connecting, Self::Idle, Self::Maintenance, Self::Lent, Self::Closing];

    pub fn label(self) -> &'static str {
        ["connecting", "idle", "checking", "in_use", "closing"][self as usize]
    }
}

/// Tells apart connections that differ in a way that only a new login can change. Its meaning is the protocol's.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Variant(pub u32);

#[derive(Debug)]
pub struct Slot {
    pub phase: Phase,
    pub variant: Variant,
    pub opened_at: Instant,
    /// When the connection was last lent or given back.
    pub used_at: Instant,
    /// A client has used the connection so recently that another is likely to come.
    pub is_warm: bool,
    pub verified_at: Instant,
    /// When the connection last began to read the server's defaults.
    pub refreshed_at: Instant,
    pub lifetime_ends_at: Option<Instant>,
    pub validity: Validity,
    /// A random time up to `validity.retire_by`, so that a rotation replaces connections one by one.
    pub retires_at: Option<Instant>,
    /// Once this is set, the connection is never lent again.
    pub close_reason: Option<CloseReason>,
    /// The reason why the borrower keeps the connection between transactions.
    pub pin: Option<&'static str>,
    /// The pool's listeners share the connection.
    pub is_shared: bool,
    /// Whether the borrower has been asked to give the connection back.
    pub is_recalled: bool,
    /// Whether the borrower has been told to give the connection up at once.
    pub is_evicted: bool,
    /// Whether the pool has given up on the server, so that running transactions are ended too.
    pub is_server_gone: bool,
}

impl Slot {
    pub fn new(now: Instant) -> Self {
        Self {
            phase: Phase::Connecting,
            variant: Variant::default(),
            opened_at: now,
            used_at: now,
            is_warm: false,
            verified_at: now,
            refreshed_at: now,
            lifetime_ends_at: None,
            validity: Validity::OPEN_ENDED,
            retires_at: None,
            close_reason: None,
            pin: None,
            is_shared: false,
            is_recalled: false,
            is_evicted: false,
            is_server_gone: false,
        }
    }

    pub fn is_open(&self) -> bool {
        matches!(self.phase, Phase::Idle | Phase::Maintenance | Phase::Lent)
    }

    /// Whether the connection is open and not marked to be closed.
    pub fn is_staying(&self) -> bool {
        self.is_open() && self.close_reason.is_none()
    }

    /// The reason to close the connection even if a session holds it. Reaching `max_lifetime` is not such a reason.
    pub fn must_close(&self, now: Instant) -> Option<CloseReason> {
        let is_over = earlier(self.retires_at, self.validity.ends_at).is_some_and(|at| at <= now);
        is_over.then_some(CloseReason::Credentials(self.validity.ending)).or(self.close_reason)
    }

    /// The reason to close the connection instead of lending it again.
    pub fn due_for_retirement(&self, now: Instant) -> Option<CloseReason> {
        self.must_close(now).or(self.lifetime_ends_at.filter(|at| *at <= now).map(|_| CloseReason::Lifetime))
    }
}
