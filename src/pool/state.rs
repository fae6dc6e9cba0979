//! Everything that a pool keeps under its one lock.

use std::{sync::Arc, task::Waker, time::Instant};

use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use super::{
    Borrower, ClientTimeouts, CloseReason, Limits, PooledConnection,
    backends::{Backends, Entry},
    caps::{Cap, CapLink},
    diagnosis::{ClientFailures, Outage},
    ledger::{Allowance, Ledger, SlotId},
    metrics::Counts,
    wait_check::LockReport,
    waiters::Waiters,
};
use crate::{
    budget::{Budget, BudgetStatus},
    credentials::Subscription,
};

const MAX_ERROR_CHARS: usize = 400;

/// The part of a pool's config that a reload can change at once.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PoolSettings {
    pub limits: Limits,
    /// Whether a `pool_size` in the secret takes the place of `limits.max_size`.
    pub size_from_secret: bool,
    pub timeouts: ClientTimeouts,
    pub budget: Option<Budget>,
    /// The narrowest comes first.
    pub caps: Vec<Cap>,
    /// The pool was made for a client, which must be told at once if the server refuses its name.
    pub is_on_demand: bool,
}

pub struct PoolState<K> {
    pub ledger: Ledger,
    pub backends: Backends<K>,
    pub waiters: Waiters<K>,
    pub connects: ConnectHistory,
    pub budget: BudgetLink,
    pub caps: CapLink,
    pub is_on_demand: bool,
    pub counts: Counts,
    pub locks: Option<LockReport>,
    /// The clients that have failed since the last sample, other than for want of a connection.
    pub failures: Option<ClientFailures>,
    /// A disabled pool takes no new clients, and keeps those that it has.
    pub is_disabled: bool,
    pub credentials: Arc<Subscription>,
    pub timeouts: ClientTimeouts,
    /// Wakes the housekeeper's task.
    pub housekeeper: Waker,
    size: SecretSize,
}

/// How the pool's attempts to connect have gone.
#[derive(Default)]
pub struct ConnectHistory {
    /// Why the last attempt failed. It is cleared when one succeeds.
    pub failure: Option<Outage>,
    /// The same, and when it was. This is kept even after the pool has stopped trying.
    pub last_failure: Option<(Outage, Instant)>,
    pub opened: u64,
    /// The last attempt has shown that the database or the login does not exist.
    pub is_refused: bool,
    /// The server has refused the credentials of the last attempt.
    pub is_login_refused: bool,
}

/// What the pool shares with the task that keeps its budget.
#[derive(Default)]
pub struct BudgetLink {
    pub config: Option<Budget>,
    pub status: Option<BudgetStatus>,
    /// Cancelled, and replaced, when the pool moves to another budget.
    pub changed: CancellationToken,
    /// Cancelled, and replaced, when the control connection must be opened anew.
    pub control_outdated: CancellationToken,
    /// A control connection holds a clone of this from before it is opened until it has been closed.
    pub control_guard: Arc<()>,
}

/// Lets a secret's `pool_size` decide the size, if the config sets none.
#[derive(Default)]
struct SecretSize {
    /// The size for a secret that gives none. It is `None` if the config sets the size.
    fallback: Option<usize>,
    in_secret: Option<usize>,
}

/// The condition in which a borrower gives a connection back.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Returned {
    Clean,
    NeedsReset,
    Unusable(CloseReason),
}

impl SecretSize {
    fn size(&self) -> Option<usize> {
        self.fallback.map(|fallback| self.in_secret.unwrap_or(fallback))
    }
}

impl BudgetLink {
    /// Whether a control connection is opening, open or closing.
    pub fn has_control_connection(&self) -> bool {
        Arc::strong_count(&self.control_guard) > 1
    }

    pub fn reconnect_control(&mut self) {
        std::mem::take(&mut self.control_outdated).cancel();
    }
}

impl<K: PooledConnection> PoolState<K> {
    pub fn new(credentials: Arc<Subscription>, settings: PoolSettings) -> Self {
        let fallback = settings.size_from_secret.then_some(settings.limits.max_size);
        let mut state = Self {
            ledger: Ledger::new(settings.limits, fastrand::Rng::new()),
            backends: Backends::new(),
            waiters: Waiters::new(),
            connects: ConnectHistory::default(),
            budget: BudgetLink::default(),
            caps: CapLink::default(),
            is_on_demand: settings.is_on_demand,
            counts: Counts::default(),
            locks: None,
            failures: None,
            is_disabled: false,
            credentials,
            timeouts: settings.timeouts,
            housekeeper: Waker::noop().clone(),
            size: SecretSize { fallback, in_secret: None },
        };
        state.set_budget(settings.budget);
        state.set_caps(settings.caps);
        state
    }

    pub fn reconfigure(&mut self, settings: PoolSettings) {
        let PoolSettings { mut limits, size_from_secret, timeouts, budget, caps, is_on_demand: _ } = settings;
        self.set_caps(caps);
        self.size.fallback = size_from_secret.then_some(limits.max_size);
        limits.max_size = self.size.size().unwrap_or(limits.max_size);
        self.timeouts = timeouts;
        self.set_budget(budget);
        self.ledger.handle_limits(limits);
    }

    fn set_caps(&mut self, caps: Vec<Cap>) {
        self.ledger.handle_capped(!caps.is_empty());
        (self.caps.caps, self.caps.reached) = (caps.into(), None);
    }

    fn set_budget(&mut self, budget: Option<Budget>) {
        let place = |budget: &Option<Budget>| budget.clone().map(|budget| (budget.name, budget.database));
        if place(&self.budget.config) != place(&budget) {
            self.budget.status = budget.as_ref().map(BudgetStatus::new);
            self.ledger.handle_allowance(budget.as_ref().map(|_| Allowance::default()));
            std::mem::take(&mut self.budget.changed).cancel();
        }
        self.budget.config = budget;
    }

    /// Applies a secret's `pool_size`. Returns whether all slots, the one being opened included, still fit.
    pub fn resize_for_secret(&mut self, pool_size: Option<usize>) -> bool {
        self.size.in_secret = pool_size;
        let Some(size) = self.size.size() else { return true };
        self.ledger.handle_resize(size);
        self.ledger.slots().len() <= self.ledger.max_size()
    }

    /// Returns the budget's status if the budget, and not `max_size`, is what limits the pool.
    pub fn limiting_budget(&self) -> Option<&BudgetStatus> {
        self.budget.status.as_ref().filter(|_| self.ledger.is_limited_by_budget())
    }

    pub fn note_opened(&mut self, pool: &str) {
        // A full server has room for a replacement, and is no less full for that.
        if self.connects.failure.take_if(|_| !self.ledger.is_server_full()).is_some() {
            info!(pool, "backends can be opened again");
        }
        (self.connects.last_failure, self.connects.is_refused) = (None, false);
        self.connects.opened += 1;
        self.counts.checks_passed += 1;
    }

    pub fn note_outage(&mut self, pool: &str, outage: Outage) {
        if self.connects.failure.as_ref().is_none_or(|known| known.error != outage.error) {
            warn!(pool, error = outage.error, "cannot open a backend");
        }
        self.connects.last_failure = Some((outage.clone(), Instant::now()));
        self.connects.failure = Some(outage);
        self.counts.connect_failures += 1;
    }

    pub fn note_refused_login(&mut self, error: &str) {
        self.failures.get_or_insert_default().has_refused_login = true;
        self.note_client_failure(error);
    }

    pub fn note_client_failure(&mut self, error: &str) {
        let failures = self.failures.get_or_insert_default();
        failures.count += 1;
        failures.last_error = error.chars().take(MAX_ERROR_CHARS).collect();
    }

    #[inline]
    pub fn wake_housekeeper_if_wanted(&mut self) {
        if self.ledger.wants_tick() {
            self.housekeeper.wake_by_ref();
        }
    }

    pub fn take_back(&mut self, slot: SlotId, connection: Box<K>, returned: Returned, now: Instant) {
        self.counts.holds.observe(now.saturating_duration_since(self.ledger.slots()[slot].used_at));
        self.take_back_unmeasured(slot, connection, returned, now);
    }

    #[inline]
    pub fn take_back_unmeasured(&mut self, slot: SlotId, connection: Box<K>, returned: Returned, now: Instant) {
        if returned == Returned::Clean && connection.is_on_wrong_server() {
            self.leave_server_of(slot);
        }
        match returned {
            Returned::Unusable(reason) => self.ledger.handle_discard(slot, reason, now),
            _ if self.caps.must_yield() => self.ledger.handle_discard(slot, CloseReason::Budget, now),
            _ => self.ledger.handle_release(slot, returned == Returned::NeedsReset, now),
        }
        if self.ledger.idle().last() == Some(&slot) {
            connection.watch(&self.housekeeper);
        }
        if let Some(entry) = self.backends.get_mut(slot)
            && let Some(borrower) = entry.put_back(connection)
        {
            borrower.collect(&mut self.counts.usage);
            borrower.note_return(&entry.record, returned != Returned::Clean, now);
        }
    }

    /// Retires every connection to the server of `slot`, since one of them has found that it is the wrong kind of
    /// server.
    pub fn leave_server_of(&mut self, slot: SlotId) {
        let server_of = |slot| self.backends.get(slot).map(|entry| &entry.info.server);
        if self.ledger.slots()[slot].close_reason != Some(CloseReason::WrongServer) {
            self.ledger.handle_retire(CloseReason::WrongServer, |other| server_of(other) == server_of(slot));
        }
    }

    /// The borrowers that hold a connection now.
    pub fn holders(&self) -> impl Iterator<Item = &Arc<Borrower>> {
        self.backends.values().filter_map(Entry::borrower)
    }
}
