//! A client as pools see it: who it is and what it is doing. Only its own task writes that, so no write needs a lock.

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::{
    ClientIdentity, Ending, Signals,
    audit::{BackendRecord, ClientTrail},
};
use crate::{net::Peer, telemetry::AuditLine, text};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ClientState {
    /// Between transactions.
    Idle,
    /// Queued for a connection.
    Waiting,
    /// Waiting for the server.
    Running,
    /// In a transaction, with the server waiting for the client.
    Holding,
    /// In a transaction that has no connection, because nothing has run in it.
    Begun,
}

impl ClientState {
    const ALL: [Self; 5] = [Self::Idle, Self::Waiting, Self::Running, Self::Holding, Self::Begun];

    pub fn label(self) -> &'static str {
        ["idle", "waiting", "running", "idle in transaction", "idle in transaction"][self as usize]
    }
}

/// What a client's task reports after each turn. The numbers count from the client's login.
#[derive(Debug, Clone, Copy)]
pub struct ClientProgress {
    pub state: ClientState,
    pub has_request: bool,
    pub queries: u64,
    pub transactions: u64,
    pub received: u64,
    pub sent: u64,
}

/// A client's state, and how long that state, its request and its transaction have lasted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Activity {
    pub state: ClientState,
    pub lasted: Duration,
    pub request: Option<Duration>,
    pub transaction: Option<Duration>,
    /// How long leasepool has been running SQL of its own for the client, such as to restore its settings.
    pub own_request: Option<Duration>,
}

impl Activity {
    /// Returns how long the client has been waiting for the server, if it is.
    pub fn server_wait(&self) -> Option<Duration> {
        self.own_request.max(self.request.filter(|_| self.state == ClientState::Running))
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Usage<N = u64> {
    pub queries: N,
    pub transactions: N,
    pub received: N,
    pub sent: N,
    pub query_micros: N,
    pub transaction_micros: N,
}

pub struct Borrower {
    /// A client's id is never zero, and is never used twice.
    pub id: u64,
    pub identity: ClientIdentity,
    pub signals: Signals,
    pub connected_at: Instant,
    pub application_name: Mutex<Box<str>>,
    /// The client's last statement, while the client is a suspected leak.
    pub leak: Mutex<Option<Box<str>>>,
    /// It is made at its first use, so that an idle client pays for it only with an audit trail.
    trail: OnceLock<Box<ClientTrail>>,
    /// The lowest three bits are a [`ClientState`]. The others are the [`tick`](Self::tick) at which it began.
    state: AtomicU64,
    /// These three are ticks, or zero while there is no such request or transaction.
    own_request_began: AtomicU64,
    request_began: AtomicU64,
    transaction_began: AtomicU64,
    used: Usage<AtomicU64>,
    /// How much of `used` the pools have added to their totals.
    collected: Mutex<Usage>,
}

impl Borrower {
    pub fn new(id: u64, identity: ClientIdentity, application_name: &str) -> Self {
        Self {
            id,
            identity,
            signals: Signals::default(),
            connected_at: Instant::now(),
            application_name: Mutex::new(application_name.into()),
            leak: Mutex::default(),
            trail: OnceLock::new(),
            state: AtomicU64::default(),
            own_request_began: AtomicU64::default(),
            request_began: AtomicU64::default(),
            transaction_began: AtomicU64::default(),
            used: Usage::default(),
            collected: Mutex::default(),
        }
    }

    /// Returns the borrower for one of leasepool's own tasks. Its id is zero, which no client has.
    pub fn of_leasepool(task: &str) -> Self {
        let peer = Peer::Unix { is_own_user: true };
        Self::new(
            0,
            ClientIdentity {
                peer,
                local: None,
                user: "leasepool".into(),
                tls: None,
                is_replication: false,
                evidence: None,
            },
            task,
        )
    }

    pub fn is_leasepool(&self) -> bool {
        self.id == 0
    }

    /// Returns one more than the microseconds since the client connected, so that a tick is never zero.
    fn tick(&self, now: Instant) -> u64 {
        let age = now.saturating_duration_since(self.connected_at);
        age.as_secs() * 1_000_000 + u64::from(age.subsec_micros()) + 1
    }

    /// Returns whether the client has done anything that restarts its timeouts.
    #[inline]
    pub fn note(&self, progress: ClientProgress, now: Instant) -> bool {
        let replace = |count: &AtomicU64, new| {
            let has_changed = count.load(Relaxed) != new;
            count.store(new, Relaxed);
            has_changed
        };
        let ClientProgress { state, has_request, .. } = progress;
        let (client_wrote, client_read) =
            (replace(&self.used.received, progress.received), replace(&self.used.sent, progress.sent));
        let is_answered = replace(&self.used.queries, progress.queries);
        let committed = progress.transactions.wrapping_sub(self.used.transactions.load(Relaxed));
        let has_committed = replace(&self.used.transactions, progress.transactions);
        let has_moved = is_answered
            || self.state.load(Relaxed) & 7 != state as u64
            || (self.request_began.load(Relaxed) != 0) != has_request
            || matches!(state, ClientState::Idle | ClientState::Begun) && client_wrote
            || state == ClientState::Holding && (client_wrote || client_read);
        if has_moved {
            let now = self.tick(now);
            let is_in_transaction = match state {
                ClientState::Idle => false,
                // It may be waiting with the first statement after a deferred BEGIN.
                ClientState::Waiting => self.transaction_began.load(Relaxed) != 0 && !has_committed,
                _ => true,
            };
            if has_committed && let Some(trail) = self.trail_of_transactions() {
                trail.note_transactions(self, committed, self.transaction_age(now).unwrap_or_default(), true);
            }
            self.state.store(now << 3 | state as u64, Relaxed);
            time(&self.request_began, &self.used.query_micros, is_answered, has_request, now);
            time(&self.transaction_began, &self.used.transaction_micros, has_committed, is_in_transaction, now);
        }
        has_moved
    }

    pub(super) fn trail(&self) -> &ClientTrail {
        self.trail.get_or_init(Box::default)
    }

    #[inline]
    fn trail_of_transactions(&self) -> Option<&ClientTrail> {
        self.trail.get().map(Box::as_ref).filter(|trail| trail.records_transactions())
    }

    /// Records why leasepool has ended the client, for its last line in the audit trail.
    pub fn note_ending(&self, ending: Ending) {
        self.trail().ending.set(ending).ok();
    }

    pub fn ending(&self) -> Option<Ending> {
        self.trail.get()?.ending.get().copied()
    }

    fn transaction_age(&self, now: u64) -> Option<Duration> {
        let began = Some(self.transaction_began.load(Relaxed)).filter(|tick| *tick != 0)?;
        Some(Duration::from_micros(now.saturating_sub(began)))
    }

    /// Tells the audit trail that the backend has gone back, and of a transaction that this has `cut_short`.
    #[inline]
    pub(super) fn note_return(&self, backend: &Arc<BackendRecord>, cut_short: bool, now: Instant) {
        if let Some(trail) = self.trail_of_transactions() {
            if let Some(lasted) = self.transaction_age(self.tick(now)).filter(|_| cut_short) {
                trail.note_transactions(self, 1, lasted, false);
            }
            trail.note_return(backend);
        }
    }

    /// Adds who the client is to a line of the audit trail.
    pub fn describe<'l>(&self, line: &'l mut AuditLine) -> &'l mut AuditLine {
        let identity = &self.identity;
        line.add("client_id", self.id).add("user", &identity.user);
        line.add("subject", identity.subject()).add("certificate", identity.certificate());
        line.text("address", identity.peer).add("application_name", &*self.application_name.lock())
    }

    /// Records that leasepool waits for the server on the client's behalf, until the result is dropped.
    pub fn begin_own_request(&self) -> OwnRequest<'_> {
        self.own_request_began.store(self.tick(Instant::now()), Relaxed);
        OwnRequest(self)
    }

    pub fn activity(&self, now: Instant) -> Activity {
        let (state, now) = (self.state.load(Relaxed), self.tick(now));
        let since = |tick| Duration::from_micros(now.saturating_sub(tick));
        let age = |began: &AtomicU64| Some(began.load(Relaxed)).filter(|tick| *tick != 0).map(since);
        Activity {
            state: ClientState::ALL[state as usize & 7],
            lasted: since(state >> 3),
            request: age(&self.request_began),
            transaction: age(&self.transaction_began),
            own_request: age(&self.own_request_began),
        }
    }

    pub(super) fn bytes_sent(&self) -> u64 {
        self.used.sent.load(Relaxed)
    }

    /// Adds to `total` what the client has used since the last call, whichever pool made that call.
    pub(super) fn collect(&self, total: &mut Usage) {
        let take = |used: &AtomicU64, collected: &mut u64| {
            let used = used.load(Relaxed);
            used - std::mem::replace(collected, used)
        };
        let (used, mut collected) = (&self.used, self.collected.lock());
        total.queries += take(&used.queries, &mut collected.queries);
        total.transactions += take(&used.transactions, &mut collected.transactions);
        total.received += take(&used.received, &mut collected.received);
        total.sent += take(&used.sent, &mut collected.sent);
        total.query_micros += take(&used.query_micros, &mut collected.query_micros);
        total.transaction_micros += take(&used.transaction_micros, &mut collected.transaction_micros);
    }
}

pub struct OwnRequest<'b>(&'b Borrower);

impl Drop for OwnRequest<'_> {
    fn drop(&mut self) {
        self.0.own_request_began.store(0, Relaxed);
    }
}

/// Adds a span that has ended to `total`, and starts the next if one `is_open`.
fn time(began: &AtomicU64, total: &AtomicU64, has_ended: bool, is_open: bool, now: u64) {
    let start = began.load(Relaxed);
    if start == 0 || has_ended || !is_open {
        let span = if start == 0 { 0 } else { now.saturating_sub(start) };
        total.store(total.load(Relaxed) + span, Relaxed);
        began.store(if is_open { now } else { 0 }, Relaxed);
    }
}

impl std::fmt::Display for Borrower {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let ClientIdentity { peer, user, .. } = &self.identity;
        let application = text::escape_for_reading(&self.application_name.lock());
        let subject = self.identity.subject().map(|subject| format!(", subject {subject:?}")).unwrap_or_default();
        write!(f, "client {} at {peer} (user {user:?}{subject}, application_name \"{application}\")", self.id)
    }
}
