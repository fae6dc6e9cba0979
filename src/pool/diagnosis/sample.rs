//! What the diagnosis is told about a pool.

use std::time::{Duration, Instant};

use super::IDLE_HOLD;
use crate::{
    credentials::CredentialTrouble,
    pool::{Activity, Cap, ClientState, Phase, ledger::Ledger},
};

/// The pool at one moment, and what has happened since the sample before.
#[derive(Debug, Clone, Default)]
pub struct Sample {
    /// The size of the pool, or what the server allows of it. If a budget lowers it, `budget` describes that budget.
    pub max_size: usize,
    pub budget: Option<String>,
    /// The cap that keeps the pool from growing while clients wait.
    pub cap: Option<Cap>,
    /// The budget or the cap has no room for the pool at all.
    pub has_no_share: bool,
    /// The server's refusal, while it has no room for more connections than the pool has.
    pub server_limit: Option<String>,
    pub is_paused: bool,
    pub is_disabled: bool,
    /// The pool has no connection, and opens none until a client comes.
    pub is_unused: bool,
    /// Its clients can go to another server.
    pub is_replica: bool,
    pub in_use: usize,
    pub holders: Holders,

    /// The clients that wait because every connection is lent, and not just for one to open.
    pub queued: usize,
    pub newly_queued: u64,
    /// How long the first in the queue has waited, for whatever reason.
    pub longest_wait: Duration,
    /// The total of the waits that have ended.
    pub wait_time: Duration,
    /// The requests that a full pool has refused.
    pub refused: u64,
    /// The requests that got no connection, for whatever reason.
    pub denied: u64,
    pub failures: Option<ClientFailures>,

    pub queries: u64,
    pub transactions: u64,
    pub query_time: Duration,

    /// The pool is waiting for the answer to a check of its own.
    pub is_checking: bool,
    /// The server has answered such a check, or has accepted a login.
    pub has_passed_check: bool,
    /// The pool has no connection, or has room for one that a client waits for.
    pub needs_connection: bool,
    /// Why connections cannot be opened, if attempts are failing.
    pub outage: Option<Outage>,
    pub credentials: Option<CredentialTrouble>,
}

/// What the clients that hold a connection are doing.
#[derive(Debug, Clone, Default)]
pub struct Holders {
    /// The clients that wait on the server, and the longest of their waits.
    pub running: usize,
    pub longest_wait: Duration,
    /// Those of them that have waited for longer than [`Diagnoser::slow`](super::Diagnoser::slow).
    pub slow: usize,
    /// Those of the slow ones that have waited for [`Holders::STUCK`].
    pub stuck: usize,
    pub lock_wait: Option<LockWait>,
    /// The clients that have done nothing in a transaction for [`IDLE_HOLD`].
    pub idlers: usize,
    pub leaks: usize,
    /// A few of the leaks, or of the idlers if there is no leak, longest first.
    pub suspects: Vec<NamedClient>,
    /// The clients that keep a connection between transactions, in session mode or through a pin.
    pub sessions: usize,
    /// The clients that have been warned that their lease will end them.
    pub warned: usize,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct NamedClient {
    pub id: u64,
    pub backend_pid: i32,
    pub description: String,
}

/// The clients that the server has said are waiting for a lock.
#[derive(Debug, Clone, Default)]
pub struct LockWait {
    pub clients: usize,
    pub longest: Duration,
    /// The session at the head of the chain that the longest waiter is in.
    pub blocker_pid: Option<i32>,
    /// That session's client, if it is one of this pool's.
    pub blocker: Option<NamedClient>,
}

/// Logins that leasepool has refused, and clients or queries that it has had to end.
#[derive(Debug, Clone, Default)]
pub struct ClientFailures {
    pub count: u64,
    pub last_error: String,
    pub has_refused_login: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Outage {
    pub cause: OutageCause,
    pub error: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OutageCause {
    Vault,
    File,
    Command,
    Server,
}

impl Sample {
    /// Returns a sample with all that the ledger knows.
    pub fn of_ledger(ledger: &Ledger, now: Instant) -> Self {
        let open = ledger.open_count();
        Self {
            max_size: ledger.size().max(1),
            is_paused: ledger.is_paused(),
            is_unused: ledger.is_dormant(now),
            is_replica: ledger.limits().is_replica,
            in_use: ledger.count(Phase::Lent),
            queued: ledger.queued(),
            longest_wait: ledger.longest_wait(now),
            is_checking: ledger.count(Phase::Maintenance) > 0,
            needs_connection: open == 0 || ledger.waiting() > 0 && open < ledger.size(),
            ..Self::default()
        }
    }

    /// Whether nothing has happened since the last sample, and nothing is under way.
    pub fn is_quiet(&self) -> bool {
        let is_idle = self.queries == 0 && self.in_use == 0 && self.longest_wait.is_zero() && self.newly_queued == 0;
        is_idle && self.denied == 0 && self.failures.is_none() && self.outage.is_none()
    }

    pub(super) fn mean_query_time(&self) -> Option<Duration> {
        (self.queries > 0).then(|| self.query_time.div_f64(self.queries as f64))
    }
}

impl Holders {
    /// A wait on the server that is this long is more than a hiccup.
    pub const STUCK: Duration = Duration::from_secs(5);

    /// Counts one client. Returns whether it is idle in a transaction, or a leak.
    pub fn add(&mut self, activity: &Activity, is_leak: bool, slow: Duration) -> bool {
        let is_idle = activity.lasted >= IDLE_HOLD;
        match (activity.server_wait(), activity.state) {
            (Some(wait), _) => {
                self.running += 1;
                self.longest_wait = self.longest_wait.max(wait);
                self.slow += usize::from(wait > slow);
                self.stuck += usize::from(wait > slow && wait >= Self::STUCK);
            }
            (None, ClientState::Holding) => {
                self.leaks += usize::from(is_leak);
                self.idlers += usize::from(is_idle);
                return is_leak || is_idle;
            }
            (None, ClientState::Idle) => self.sessions += usize::from(is_idle),
            _ => {}
        }
        false
    }
}
