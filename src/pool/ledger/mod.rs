//! The pool's decisions: who gets which connection, who waits, and what to open or close.
//!
//! [`Ledger`] is a state machine without I/O or a clock. The pool reports each event to a `handle_*` method, and then
//! carries out the [`Action`]s that it polls. The ledger is built from these parts:
//!
//! | Part | What it keeps |
//! |---|---|
//! | `Slots` | one [`Slot`] for each connection, in one [`Phase`] at a time |
//! | `WaitQueue`, `Pause` | the clients that wait, and when they time out |
//! | `Breaker` | failed connects, and the backoff after them |
//! | `Refresh` | when the server's default settings must be read again |
//! | `RoleCheck` | when to check that the users still exist, and that the server is still primary or standby |
//! | `Room` | whether the pool waits for room within a cap that it shares |
//! | `TrialLogins` | when a slot was last freed to try new credentials |
//!
//! Most borrows end at `lend_if_ready`. The others enter at `handle_borrow`, which queues the client and calls `serve`.
//! That lends the most recently used idle connection, or asks for a check or a new connection and lends it at
//! `handle_maintained` or `handle_opened`.
//! `handle_release` takes the connection back and serves the next waiter. Timeouts, idle connections and expiring
//! credentials are dealt with in `handle_tick`.
//!
//! Every transaction borrows and releases, so that path must not allocate or ask for a tick.

mod breaker;
mod pause;
mod queue;
mod refresh;
mod role_check;
mod room;
mod slot;
mod slots;
mod state;
mod trial_logins;

use std::{collections::VecDeque, time::Duration};

pub use slot::{CloseReason, Phase, Slot, Variant};
pub use state::Ledger;

slotmap::new_key_type! {
    pub struct SlotId;
    pub struct WaiterId;
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Limits {
    pub min_size: usize,
    pub max_size: usize,
    pub max_waiters: usize,
    /// `None` allows all but one of the pool's connections to be pinned, and at least one.
    pub max_pinned: Option<usize>,
    pub acquire_timeout: Duration,
    /// This replaces `acquire_timeout` while the pool is paused.
    pub pause_timeout: Duration,
    pub idle_timeout: Option<Duration>,
    pub max_lifetime: Option<Duration>,
    /// A connection that has been idle for longer is checked before it is lent.
    pub check_after: Duration,
    /// How often idle connections are checked in the background.
    pub validation_interval: Duration,
    /// The pool is a replica's. Its borrowers can go to the primary, so they do not wait through an outage or a pause.
    pub is_replica: bool,
}

impl Limits {
    /// Returns how often an idle connection is checked. A warm one is checked before `check_after` has passed, so that
    /// no client has to wait for that.
    fn check_interval(&self, is_warm: bool) -> Duration {
        const SHORTEST: Duration = Duration::from_millis(100);
        let ahead = (is_warm && self.check_after >= SHORTEST).then(|| self.check_after / 5 * 4);
        ahead.map_or(self.validation_interval, |ahead| ahead.min(self.validation_interval))
    }
}

/// What a budget allows the pool.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Allowance {
    pub size: usize,
    /// This is false while the budget cannot be consulted.
    pub may_open: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BorrowErrorKind {
    QueueFull,
    TimedOut,
    /// Nothing is open, and nothing can be opened.
    Unreachable,
    /// These two are for a pool that a client has named, which does not try again by itself.
    NoDatabase,
    LoginRefused,
    Stopping,
}

/// Work that the pool itself does on a connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Maintenance {
    Check,
    Reset,
    /// Read the server's defaults again.
    Refresh,
    /// Ask the server what the clients with long queries are waiting for.
    WaitCheck,
}

/// What the ledger tells the pool to do.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    /// Open a connection for the slot.
    Connect(SlotId),
    /// Give the connection to the waiter.
    Lend { slot: SlotId, waiter: WaiterId, waited: Duration },
    /// Tell the waiter that it gets no connection.
    Deny { waiter: WaiterId, kind: BorrowErrorKind, waited: Duration },
    /// Check, reset or refresh the connection.
    Maintain(SlotId, Maintenance),
    /// Close the connection, and wait for the server to close its end.
    Close(SlotId, CloseReason),
    /// Ask the borrower to give the connection back between transactions.
    Recall(SlotId),
    /// Make the borrower give the connection up now.
    Evict(SlotId, CloseReason),
    /// Ask the borrower to run the role check, because no connection is idle.
    AskForRoleCheck(SlotId),
    /// Run the role check on a temporary connection, because all of the pool's own stay in transactions.
    RoleCheckOutsidePool,
}

type Actions = VecDeque<Action>;
