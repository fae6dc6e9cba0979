//! The task that keeps a pool within its budget. It holds the control connection, publishes the pool's claim each
//! round, and limits the pool to what its [`Member`] allows.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::time::{sleep, timeout};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tracing::warn;

use super::{
    CloseReason, Connector, Maintenance, Pool, PoolHandle, PoolState, PooledConnection,
    audit::BackendRecord,
    diagnosis::{Outage, OutageCause},
    ledger::{Allowance, Ledger},
    open_error::{OpenError, report_login},
    role_check,
};
use crate::{
    budget::{Budget, BudgetStatus, Claim, ClaimLocks, GRACE, Member, Need, Next, TICK},
    clock,
    credentials::{Credential, CredentialError},
};

const RETRY: Duration = Duration::from_millis(250);
const MAX_BACKOFF_STEPS: u32 = 20;
const STABLE_AFTER: Duration = Duration::from_secs(5);
/// Each attempt to join a full budget exceeds it by one connection for a moment, so the attempts are rare.
const STANDING_BACK_MILLIS: std::ops::Range<u64> = 2000..4000;
/// Closing a control connection must be quick, since the other members wait only a second for the next one.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(400);
/// Demand is the peak over this many rounds, so that a lull does not cost a pool its backends.
const DEMAND_ROUNDS: usize = 3;
const MAX_CLAIMS_A_ROUND: usize = 4;

struct ControlConnection<C: Connector> {
    connection: C::Connection,
    credential: Credential,
    record: Arc<BackendRecord>,
    began: Instant,
    role_checked_at: Instant,
    published: Option<Claim>,
    has_worked: bool,
    /// Cancelled when this connection must be opened anew.
    outdated: CancellationToken,
    _guard: Arc<()>,
}

impl<C: Connector> Drop for ControlConnection<C> {
    fn drop(&mut self) {
        self.record.close(CloseReason::Budget.label());
    }
}

enum ControlEnd {
    Left,
    /// Holds the credentials for the next control connection, if they have been fetched.
    Replaced(Option<Credential>),
    Lost(String),
}

struct Keeper<C: Connector> {
    pool: Arc<Pool<C>>,
    budget: Budget,
    /// Cancelled when the pool has another budget or none. From then on this keeper must not limit it.
    changed: CancellationToken,
    member: Member,
    peaks: VecDeque<usize>,
    claim_lost_at: Option<Instant>,
}

/// Returns once the pool has stopped and left its budget. It may run on any thread.
pub async fn run<C: Connector>(pool: Arc<Pool<C>>) {
    while !pool.finished.is_cancelled() {
        let (budget, changed) = {
            let state = pool.state.lock();
            (state.budget.config.clone(), state.budget.changed.clone())
        };
        if let Some(budget) = budget {
            let (member, peaks) = (Member::new(fastrand::u32(..)), VecDeque::new());
            let keeper =
                Keeper { pool: pool.clone(), budget, changed: changed.clone(), member, peaks, claim_lost_at: None };
            // The future is large, and boxing it spares the pools that have no budget.
            changed.run_until_cancelled(Box::pin(keeper.run())).await;
        }
        pool.finished.run_until_cancelled(changed.cancelled()).await;
    }
}

impl<C: Connector> Keeper<C> {
    async fn run(mut self) {
        let (finished, mut prefetched, mut losses) = (self.pool.finished.clone(), None, 0);
        while !finished.is_cancelled() {
            let pause = match finished.run_until_cancelled(self.connect(prefetched.take())).await.flatten() {
                None => RETRY,
                Some(mut control) => {
                    let end = self.maintain_claim(&mut control).await;
                    self.disconnect(&mut control).await;
                    match end {
                        ControlEnd::Replaced(credential) => {
                            prefetched = credential;
                            continue;
                        }
                        ControlEnd::Lost(error) => {
                            if control.has_worked {
                                warn!(pool = self.pool.name(), error, "lost the budget's control connection");
                            } else {
                                let error = format!("cannot publish a claim to the budget: {error}");
                                self.fail(Outage { cause: OutageCause::Server, error }, control.began);
                            }
                            // Each attempt may cost Vault a role, so only the first after a stable period is immediate.
                            if control.began.elapsed() > STABLE_AFTER {
                                losses = 0;
                            }
                            losses += 1;
                            RETRY * (losses - 1).min(MAX_BACKOFF_STEPS)
                        }
                        ControlEnd::Left if self.member.view().is_standing_back => {
                            Duration::from_millis(fastrand::u64(STANDING_BACK_MILLIS))
                        }
                        ControlEnd::Left => continue,
                    }
                }
            };
            self.limit_pool(false);
            finished.run_until_cancelled(sleep(pause)).await;
        }
    }

    fn with_pool<T: Default>(&self, change: impl FnOnce(&mut PoolState<C::Connection>) -> T) -> T {
        let mut state = self.pool.state.lock();
        let result = if self.changed.is_cancelled() { T::default() } else { change(&mut state) };
        if state.ledger.wants_tick() {
            state.housekeeper.wake_by_ref();
        }
        result
    }

    async fn connect(&self, prefetched: Option<Credential>) -> Option<ControlConnection<C>> {
        let (pool, began) = (&self.pool, Instant::now());
        let (outdated, guard) = self.with_pool(|state| {
            let is_needed = takes_part(&state.ledger) || !state.ledger.slots().is_empty();
            if !is_needed {
                state.budget.status = state.budget.config.as_ref().map(BudgetStatus::new);
            }
            is_needed.then(|| (state.budget.control_outdated.clone(), state.budget.control_guard.clone()))
        })?;
        let credentials = pool.credentials();
        let opening = async {
            let credential = match prefetched {
                Some(credential) => credential,
                None => credentials.issue().await.map_err(OpenError::Credentials)?,
            };
            let connection = pool.connector.connect_control(credential.conninfo(), &self.budget).await;
            report_login(connection, &credential).map(|connection| (connection, credential))
        };
        match outdated.run_until_cancelled(opening).await? {
            Ok((connection, credential)) => Some(ControlConnection {
                record: BackendRecord::open(pool, &connection, &credential, "budget"),
                connection,
                credential,
                began,
                role_checked_at: began,
                published: None,
                has_worked: false,
                outdated,
                _guard: guard,
            }),
            Err(error) => {
                self.fail(error.into_outage::<C>(&credentials).await, began);
                None
            }
        }
    }

    /// Reports the failure as the pool's own, since the pool opens nothing without a control connection.
    fn fail(&self, outage: Outage, began: Instant) {
        self.with_pool(|state| {
            state.note_outage(self.pool.name(), outage);
            state.ledger.handle_control_failed(began, Instant::now());
        });
    }

    async fn disconnect(&mut self, control: &mut ControlConnection<C>) {
        self.member.handle_control_lost(control.published);
        self.claim_lost_at.get_or_insert_with(Instant::now);
        self.limit_pool(false);
        timeout(CLOSE_TIMEOUT, control.connection.close()).await.ok();
        self.with_pool(|state| state.budget.status.iter_mut().for_each(|own| own.has_control = false));
    }

    async fn maintain_claim(&mut self, control: &mut ControlConnection<C>) -> ControlEnd {
        let (outdated, mut next_credential) = (control.outdated.clone(), None);
        loop {
            match outdated.run_until_cancelled(self.run_round(control)).await {
                None => return ControlEnd::Replaced(None),
                Some(Err(error)) => return ControlEnd::Lost(error),
                Some(Ok(Next::Leave(after))) => {
                    sleep(after).await;
                    return ControlEnd::Left;
                }
                Some(Ok(_)) => {}
            }
            if let Err(error) = self.check_roles(control).await {
                return ControlEnd::Lost(error);
            }
            let (validity, credentials, now) = (control.credential.validity(), self.pool.credentials(), Instant::now());
            if control.connection.is_on_wrong_server() || validity.ends_at.is_some_and(|at| at <= now) {
                return ControlEnd::Replaced(None);
            }
            // The next credentials are fetched first, so that the pool keeps its claim while it waits for Vault.
            if next_credential.is_none()
                && (validity.retire_by.is_some()
                    || validity.replaceable && credentials.broker.trial_logins_wanted() > 0)
            {
                next_credential = Some(AbortOnDropHandle::new(tokio::spawn(async move { credentials.issue().await })));
            }
            tokio::select! {
                credential = wait_for_credential(&mut next_credential) => return ControlEnd::Replaced(Some(credential)),
                () = control.connection.until_closed() => return ControlEnd::Lost("the server closed it".to_owned()),
                () = outdated.cancelled() => return ControlEnd::Replaced(None),
                () = clock::sleep_until(clock::earlier(Some(now + TICK), validity.ends_at)) => {}
            }
        }
    }

    /// Runs the pool's role check if that is overdue, and checks the control connection's own user.
    async fn check_roles(&self, control: &mut ControlConnection<C>) -> Result<(), String> {
        if self.with_pool(|state| state.ledger.claim_overdue_role_check(Instant::now())) {
            role_check::run(&self.pool, &mut control.connection).await?;
        }
        let interval = control.credential.validity().role_check_interval;
        if interval.is_some_and(|every| control.role_checked_at.elapsed() >= every) {
            control.role_checked_at = Instant::now();
            let login = [control.connection.info().login];
            let is_checked_anyway =
                self.with_pool(|state| state.backends.values().any(|entry| entry.info.login == login[0]));
            if !is_checked_anyway
                && !self.pool.connector.maintain(&mut control.connection, Maintenance::Check, &login).await?.is_empty()
            {
                control.credential.report_role_dropped();
            }
        }
        Ok(())
    }

    async fn run_round(&mut self, control: &mut ControlConnection<C>) -> Result<Next, String> {
        let need = self.measure_need();
        let mut next = Next::Wait;
        for attempt in 0..MAX_CLAIMS_A_ROUND {
            let used = self.limit_pool(control.has_worked);
            let claim = self.member.claim(need, used);
            // Publish again only if the pool has just given up connections, which the others can use at once.
            if attempt > 0 && next == Next::Wait && control.published.is_some_and(|last| last.held <= claim.held) {
                break;
            }
            let before = control.published.replace(claim);
            let others = control.connection.publish(&self.budget, before, claim).await?;
            next = self.member.handle_claims(need, claim, others, Instant::now());
            if !std::mem::replace(&mut control.has_worked, true) {
                self.claim_lost_at = None;
                self.with_pool(|state| {
                    state.note_opened(self.pool.name());
                    state.ledger.handle_control_opened();
                });
            }
            self.report_status();
            if let Next::Leave(_) = next {
                break;
            }
        }
        self.limit_pool(true);
        Ok(next)
    }

    fn measure_need(&mut self) -> Need {
        let (connections, most, peak) = self.with_pool(|state| {
            let peak = takes_part(&state.ledger).then(|| state.ledger.take_peak_demand());
            (state.budget.config.as_ref().map(|budget| budget.connections), state.ledger.max_size(), peak)
        });
        self.peaks.truncate(DEMAND_ROUNDS - 1);
        self.peaks.push_front(peak.unwrap_or(0));
        Need {
            budget: connections.unwrap_or(self.budget.connections),
            most,
            demand: peak.and(self.peaks.iter().copied().max()),
        }
    }

    /// Limits the pool to its share, and returns how many connections it has.
    fn limit_pool(&self, may_open: bool) -> usize {
        // After the grace period the others have taken this share. One backend may stand in for the control connection.
        let is_forgotten = self.claim_lost_at.is_some_and(|at| at.elapsed() > GRACE);
        let size = self.member.allowed().min(if is_forgotten { 1 } else { usize::MAX });
        self.with_pool(|state| {
            state.ledger.handle_allowance(Some(Allowance { size, may_open }));
            state.ledger.slots().len()
        })
    }

    fn report_status(&self) {
        let now = BudgetStatus { name: self.budget.name.clone(), has_control: true, view: self.member.view() };
        let Some(before) = self.with_pool(|state| state.budget.status.replace(now.clone())) else { return };
        now.log_change_from(&before, self.pool.name());
    }
}

/// Never returns if no fetch is under way or the fetch fails. The next round then asks again.
async fn wait_for_credential(fetch: &mut Option<AbortOnDropHandle<Result<Credential, CredentialError>>>) -> Credential {
    if let Some(task) = fetch
        && let Ok(Ok(credential)) = task.await
    {
        return credential;
    }
    *fetch = None;
    std::future::pending().await
}

/// A pool that is stopping, paused or unused leaves its budget.
fn takes_part(ledger: &Ledger) -> bool {
    ledger.is_in_service() && !ledger.is_dormant(Instant::now())
}
