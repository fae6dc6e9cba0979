//! Carries out what [`Generations`] decides against a real source, and hands credentials to pools.

use std::{
    collections::VecDeque,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use slotmap::SecondaryMap;
use tokio::sync::{Notify, oneshot, watch};
use tracing::{info, warn};

use super::{
    BrokerFailures, Conninfo, CredentialError, CredentialSource, CredentialTrouble, FailingStep, LeaseRequest,
    LeaseSchedule, TokenStatus, TtlStatus, Validity,
    generations::{BrokerAction, GenerationId, GenerationRecord, Generations, LeaseRules},
    vault::HeldLease,
};
use crate::{
    clock,
    supervisor::Supervisor,
    telemetry::{LabeledCounter, Scrape},
};

const ROTATION_REASONS: &[&str] =
    &["lease", "token", "changed", "refused", "revoked", "expired", "withdrawn", "manual"];

/// Supplies the credentials of one source to the pools that subscribe to it. It works only while
/// [`run`](Self::run) does.
pub struct Broker {
    /// The pool that the broker was made for, which its log lines name.
    pool: String,
    /// That pool's URL, over which each secret is laid.
    pub(super) url: Conninfo,
    source: CredentialSource,
    state: Mutex<BrokerState>,
    /// Wakes [`run`](Self::run) after a change of state.
    wake: Notify,
    supervisor: Supervisor,
}

struct BrokerState {
    generations: Generations,
    leases: SecondaryMap<GenerationId, Arc<HeldLease>>,
    /// There is one for each request in `generations`, in the same order.
    waiters: VecDeque<oneshot::Sender<Result<Credential, CredentialError>>>,
    rotations: LabeledCounter,
    /// The error of the last fetch. It is kept so that the same error is logged only once.
    logged_error: Option<CredentialError>,
    failures: BrokerFailures,
    has_logged_shortfall: bool,
    subscribers: usize,
    listeners: Vec<Weak<Notify>>,
}

/// The right to keep one connection open. Dropping it lets the lease be revoked.
pub struct Credential {
    broker: Arc<Broker>,
    generation: GenerationId,
    conninfo: Arc<Conninfo>,
    pub lease_id: Option<Arc<str>>,
    pub(super) is_for_replica: bool,
}

impl BrokerState {
    fn lease_id(&self, generation: GenerationId) -> Option<Arc<str>> {
        self.leases.get(generation).map(|lease| lease.id.clone())
    }
}

impl Broker {
    pub fn new(
        pool: &str,
        url: Conninfo,
        source: CredentialSource,
        rules: LeaseRules,
        supervisor: Supervisor,
    ) -> Arc<Self> {
        let generations = Generations::new(rules, !source.is_watched(), fastrand::Rng::new());
        let state = BrokerState {
            generations,
            leases: SecondaryMap::new(),
            waiters: VecDeque::new(),
            rotations: LabeledCounter::of(ROTATION_REASONS),
            logged_error: None,
            failures: BrokerFailures::default(),
            has_logged_shortfall: false,
            subscribers: 0,
            listeners: Vec::new(),
        };
        let (pool, state) = (pool.to_owned(), Mutex::new(state));
        Arc::new(Self { pool, url, source, state, wake: Notify::new(), supervisor })
    }

    /// Returns the credential for one new connection.
    pub(super) async fn issue(&self) -> Result<Credential, CredentialError> {
        let (waiter, answer) = oneshot::channel();
        self.update(|state, now| {
            // A broker that has finished would never answer. Dropping the sender fails the request instead.
            if !state.generations.is_finished() {
                state.generations.handle_request(now);
                state.waiters.push_back(waiter);
            }
        });
        answer.await.unwrap_or_else(|_| Err(CredentialError::stopping()))
    }

    /// Whether asking again could give other credentials.
    pub fn may_change(&self) -> bool {
        !matches!(self.source, CredentialSource::Fixed | CredentialSource::Client(_))
    }

    pub fn is_vault(&self) -> bool {
        matches!(self.source, CredentialSource::Vault { .. })
    }

    pub fn has_vault_login_trouble(&self) -> bool {
        matches!(&self.source, CredentialSource::Vault { vault, .. } if vault.login_trouble().is_some())
    }

    /// Applies new rules. They must leave `per_connection` as it is.
    pub fn set_rules(&self, rules: LeaseRules) {
        self.update(|state, now| state.generations.handle_rules(rules, now));
    }

    /// Starts to replace each lease. Returns whether the source gives leases.
    pub fn rotate(&self) -> bool {
        self.update(|state, _| state.generations.handle_rotate())
    }

    /// Says what holds up a [`rotate`](Self::rotate), or returns `None` if none is unfinished.
    pub fn rotation_blocker(&self) -> Option<String> {
        let state = self.state.lock();
        let blocker =
            || state.logged_error.as_ref().map_or("no login has proved a successor".into(), ToString::to_string);
        state.generations.is_rotating().then(blocker)
    }

    pub fn history(&self) -> Vec<GenerationRecord> {
        let state = self.state.lock();
        state.generations.history(Instant::now(), |id| state.lease_id(id))
    }

    /// Tells the audit trail of the leases that are left when the process ends.
    pub fn abandon_leases(&self) {
        self.state.lock().leases.values().for_each(|lease| lease.abandon());
    }

    /// Returns `None` if no lease is in service.
    pub fn schedule(&self) -> Option<LeaseSchedule> {
        self.state.lock().generations.schedule(Instant::now())
    }

    /// Says what keeps the credentials from being renewed or replaced, if anything does.
    pub fn trouble(&self, now: Instant) -> Option<CredentialTrouble> {
        let (read, vault_login) = match &self.source {
            CredentialSource::Fixed | CredentialSource::Client(_) => return None,
            CredentialSource::Command(..) => (FailingStep::Command, None),
            CredentialSource::File(_) => (FailingStep::FileRead, None),
            CredentialSource::Vault { vault, .. } => (FailingStep::VaultRead, vault.login_trouble()),
        };
        let state = self.state.lock();
        state.failures.trouble(&state.generations, read, vault_login.as_deref(), now)
    }

    pub fn source(&self) -> &CredentialSource {
        &self.source
    }

    /// Notifies `listener`, while it lives, whenever a [`Validity`] or the number of trial logins wanted may have
    /// changed.
    pub fn notify_on_change(&self, listener: &Arc<Notify>) {
        self.state.lock().listeners.push(Arc::downgrade(listener));
    }

    /// Returns how many fresh credentials wait for the pool to try a login.
    pub fn trial_logins_wanted(&self) -> usize {
        self.state.lock().generations.trial_logins_wanted(Instant::now())
    }

    pub(super) fn add_subscriber(&self) {
        self.state.lock().subscribers += 1;
    }

    /// When the last subscriber has gone, [`run`](Self::run) revokes each lease as its credentials are dropped, and
    /// then returns.
    pub(super) fn remove_subscriber(&self) {
        self.update(|state, _| {
            state.subscribers -= 1;
            if state.subscribers == 0 {
                state.generations.handle_stop();
            }
        });
    }

    pub async fn run(self: Arc<Self>) {
        let (_no_vault, mut tokens) = watch::channel(Vec::new());
        if let CredentialSource::Vault { vault, .. } = &self.source {
            tokens = vault.watch_tokens();
        }
        loop {
            let statuses = tokens.borrow_and_update().clone();
            let Some(wake_at) = self.step(&statuses) else { return };
            self.state.lock().listeners.retain(|weak| weak.upgrade().inspect(|live| live.notify_one()).is_some());
            tokio::select! {
                () = self.wake.notified() => {}
                Ok(()) = tokens.changed() => {}
                () = clock::sleep_until(wake_at) => {}
            }
        }
    }

    /// Starts everything that is due. Returns when to wake next, or `None` once the broker has finished.
    fn step(self: &Arc<Self>, tokens: &[TokenStatus]) -> Option<Option<Instant>> {
        let now = Instant::now();
        let mut answers = Vec::new();
        let mut state = self.state.lock();
        state.generations.handle_tokens(tokens, now);
        while let Some(action) = state.generations.poll_action(now) {
            match action {
                BrokerAction::Fetch => drop(self.supervisor.spawn(self.clone().fetch())),
                BrokerAction::Lease(id, request) => {
                    self.supervisor.spawn(self.clone().send(id, state.leases.get(id).cloned(), request));
                }
                BrokerAction::Forget(id) => drop(state.leases.remove(id)),
                BrokerAction::Answer(answer) => {
                    let lease_id = answer.as_ref().ok().and_then(|(generation, _)| state.lease_id(*generation));
                    answers.push((state.waiters.pop_front(), answer, lease_id));
                }
                // A command may well print another token each time.
                BrokerAction::Rotated(_) if matches!(self.source, CredentialSource::Command(..)) => {}
                BrokerAction::Rotated(reason) => {
                    info!(pool = self.pool, reason, "credentials rotated");
                    state.rotations.count(reason);
                }
            }
        }
        if !state.has_logged_shortfall
            && let Some(left) = state.generations.shortfall()
        {
            state.has_logged_shortfall = true;
            let fix = "raise the role's max_ttl and the token's, or lower rotate_before";
            warn!(
                pool = self.pool,
                seconds = left.as_secs(),
                fix,
                "long work has less time than rotate_before asks for"
            );
        }
        let wake_at = (!state.generations.is_finished()).then(|| state.generations.next_wake(now));
        // A credential that nobody takes is dropped, and its `Drop` takes the lock.
        drop(state);
        for (waiter, answer, lease_id) in answers {
            let answer = answer.map(|(generation, conninfo)| Credential {
                broker: self.clone(),
                generation,
                conninfo,
                lease_id,
                is_for_replica: false,
            });
            if let Some(waiter) = waiter {
                drop(waiter.send(answer));
            }
        }
        wake_at
    }

    async fn fetch(self: Arc<Self>) {
        let began = Instant::now();
        let outcome = self.source.read(&self.url).await;
        self.update(|state, now| match outcome {
            Ok((conninfo, lease)) => {
                if state.logged_error.take().is_some() {
                    info!(pool = self.pool, "credentials can be read again");
                }
                state.failures.fetches.succeed();
                state.failures.renewals.succeed();
                let user = conninfo.user().unwrap_or_default().to_owned();
                let created = state.generations.handle_fetched(conninfo, lease.as_ref().map(HeldLease::terms), now);
                if let Some((id, lease)) = created.zip(lease) {
                    info!(pool = self.pool, user, ttl_seconds = lease.ttl().as_secs(), "lease obtained");
                    state.leases.insert(id, Arc::new(lease));
                }
            }
            Err(error) => {
                if state.logged_error.replace(error.clone()).as_ref() != Some(&error) {
                    warn!(pool = self.pool, %error, "cannot get credentials");
                }
                state.failures.fetches.fail(error.to_string(), now);
                state.generations.handle_fetch_failed(error, began, now);
            }
        });
    }

    async fn send(self: Arc<Self>, id: GenerationId, lease: Option<Arc<HeldLease>>, request: LeaseRequest) {
        let answer = if let Some(lease) = &lease { lease.send(request).await } else { TtlStatus::Gone.into() };
        if answer.status == TtlStatus::Gone && request != LeaseRequest::Revoke {
            warn!(pool = self.pool, "Vault no longer has a lease that is in use");
        }
        self.update(|state, now| {
            match answer.failure {
                _ if !state.generations.is_in_service(id) => {}
                Some(error) => state.failures.renewals.fail(error.to_string(), now),
                None if answer.status != TtlStatus::Unavailable => state.failures.renewals.succeed(),
                None => {}
            }
            state.generations.handle_lease_status(id, answer.status, now);
        });
    }

    /// Changes the state, and wakes [`run`](Self::run) to act on the change.
    fn update<T>(&self, change: impl FnOnce(&mut BrokerState, Instant) -> T) -> T {
        let result = change(&mut self.state.lock(), Instant::now());
        self.wake.notify_one();
        result
    }

    pub fn report(&self, scrape: &mut Scrape, pool: &str) {
        let now = Instant::now();
        let state = self.state.lock();
        let pool = [("pool", pool)];
        let left = state.generations.covered_until(now).map(|end| end.saturating_duration_since(now));
        scrape.gauge(
            "credential_ttl_seconds",
            "Time until the newest credential ends unless renewed; +Inf if it has no lease.",
            &pool,
            left.as_ref().map_or(f64::INFINITY, Duration::as_secs_f64),
        );
        let schedule = state.generations.schedule(now);
        for (name, help, at) in [
            (
                "credential_next_rotation_seconds",
                "Time until the next planned rotation.",
                schedule.and_then(|own| own.rotates_at),
            ),
            (
                "credential_hard_end_seconds",
                "Time beyond which no renewal keeps the lease.",
                schedule.and_then(|own| own.hard_end_at),
            ),
        ] {
            scrape.gauge(
                name,
                help,
                &pool,
                at.map_or(f64::INFINITY, |at| at.saturating_duration_since(now).as_secs_f64()),
            );
        }
        scrape.gauge("vault_leases", "Leases held and not yet revoked.", &pool, state.generations.live_leases() as f64);
        scrape.counters("credential_rotations_total", "Credentials replaced.", &pool, "reason", &state.rotations);
    }
}

impl Credential {
    /// Keeps the user and the password, and takes every other key from `url`.
    pub(super) fn for_url(mut self, mut url: Conninfo) -> Self {
        url.take_only_login();
        self.conninfo = Arc::new(url.overlaid_with(&self.conninfo));
        self
    }

    pub fn conninfo(&self) -> &Conninfo {
        &self.conninfo
    }

    pub fn validity(&self) -> Validity {
        self.broker.state.lock().generations.validity(self.generation, Instant::now())
    }

    /// Reports that the database accepted a login with this credential.
    pub fn report_accepted(&self) {
        self.broker.update(|state, now| {
            if state.generations.is_candidate(self.generation) {
                state.failures.first_logins.succeed();
            }
            state.generations.handle_accepted(self.generation, now);
        });
    }

    /// Reports that the database refused a login with this credential.
    pub fn report_refused(&self, error: &str) {
        if self.is_for_replica {
            return;
        }
        self.broker.update(|state, now| {
            if state.generations.is_candidate(self.generation) {
                state.failures.first_logins.fail(error.to_owned(), now);
            }
            state.generations.handle_refused(self.generation, now);
        });
    }

    /// Reports that the connection broke, which may mean that its lease is being revoked.
    pub fn report_broken(&self) {
        if !self.is_for_replica {
            self.broker.update(|state, now| state.generations.handle_broken(self.generation, now));
        }
    }

    pub fn report_role_dropped(&self) {
        warn!(pool = self.broker.pool, user = self.conninfo.user(), "the login role was dropped");
        self.broker.update(|state, now| state.generations.handle_role_dropped(self.generation, now));
    }
}

impl Drop for Credential {
    fn drop(&mut self) {
        self.broker.update(|state, now| state.generations.handle_release(self.generation, now));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::credentials::{Subscription, Syntax};

    #[tokio::test]
    async fn a_broker_that_has_ended_refuses_at_once() {
        let url = Conninfo::parse(Syntax::PLAIN, "db://app@primary/shop").unwrap();
        let broker =
            Broker::new("shop", url.clone(), CredentialSource::Fixed, LeaseRules::default(), Supervisor::default());
        Subscription::new(broker.clone(), url).close();
        broker.clone().run().await;
        assert!(matches!(tokio::time::timeout(Duration::ZERO, broker.issue()).await, Ok(Err(_))));
    }
}
