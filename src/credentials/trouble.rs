//! Remembers what has failed lately, and decides whether a pool's credentials are in danger. It reads no clock.

use std::time::{Duration, Instant};

use super::generations::{Generations, MAX_ROUNDING};

/// One failure may be a restart or a lost packet, and the retry comes within a second.
const FAILURES_THAT_COUNT: u32 = 2;
/// A fetch that failed counts for this long, even if nothing needs one at the moment.
const FETCH_MEMORY: Duration = Duration::from_secs(5);
/// A replica may take this long to learn of a new user.
const REFUSAL_GRACE: Duration = Duration::from_secs(5);

/// Why the credentials cannot be kept up, and how long those in use will still work.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct CredentialTrouble {
    pub step: FailingStep,
    pub error: String,
    /// This is `None` if no lease is in use.
    pub left: Option<Duration>,
    /// The time until the hard end, if that is later and renewals have not been failing.
    pub left_if_renewed: Option<Duration>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FailingStep {
    VaultLogin,
    /// A renewal or a lookup of the lease.
    Renewal,
    VaultRead,
    FileRead,
    Command,
    /// The database refuses the successor.
    DatabaseLogin,
    /// Nothing has failed, and yet the lease is near its end with no successor.
    Expiry,
}

/// An unbroken run of failures of one kind.
#[derive(Debug, Default)]
pub struct FailureRun(Option<Run>);

#[derive(Debug)]
struct Run {
    count: u32,
    first_at: Instant,
    last_at: Instant,
    error: String,
}

impl FailureRun {
    pub fn fail(&mut self, error: String, now: Instant) {
        let (count, first_at) = self.0.as_ref().map_or((1, now), |run| (run.count.saturating_add(1), run.first_at));
        self.0 = Some(Run { count, first_at, last_at: now, error });
    }

    pub fn succeed(&mut self) {
        self.0 = None;
    }

    /// Returns the last error, once there have been enough failures.
    pub fn error(&self) -> Option<&str> {
        self.error_if(|_| true)
    }

    fn error_if(&self, still_matters: impl FnOnce(&Run) -> bool) -> Option<&str> {
        self.0.as_ref().filter(|run| run.count >= FAILURES_THAT_COUNT && still_matters(run)).map(|run| &*run.error)
    }
}

/// The failures of one broker.
#[derive(Debug, Default)]
pub struct BrokerFailures {
    pub fetches: FailureRun,
    pub renewals: FailureRun,
    /// Logins with a credential that has not worked yet.
    pub first_logins: FailureRun,
}

impl BrokerFailures {
    /// `read` is the step that a fetch is for this source. `vault_login` is the error of the Vault session, if any.
    pub fn trouble(
        &self,
        generations: &Generations,
        read: FailingStep,
        vault_login: Option<&str>,
        now: Instant,
    ) -> Option<CredentialTrouble> {
        let ends_at = generations.works_until();
        let fetch = self.fetches.error_if(|run| now < run.last_at + FETCH_MEMORY || generations.awaits_fetch(now));
        let refusal =
            self.first_logins.error_if(|run| run.first_at + REFUSAL_GRACE <= now && generations.awaits_login());
        let causes = [
            (FailingStep::VaultLogin, vault_login),
            (FailingStep::Renewal, self.renewals.error().filter(|_| ends_at.is_some())),
            (read, fetch),
            (FailingStep::DatabaseLogin, refusal),
            (FailingStep::Expiry, generations.is_running_out(now).then_some("")),
        ];
        let (step, error) = causes.into_iter().find_map(|(step, error)| Some((step, error?.to_owned())))?;
        let is_renewing = self.renewals.error().is_none() && !generations.is_running_out(now);
        let hard_end = generations.schedule(now).and_then(|schedule| schedule.hard_end_at);
        let renewable_until = hard_end.filter(|end| is_renewing && ends_at.is_some_and(|at| at + MAX_ROUNDING < *end));
        let [left, left_if_renewed] = [ends_at, renewable_until].map(|end| Some(end?.saturating_duration_since(now)));
        Some(CredentialTrouble { step, error, left, left_if_renewed })
    }
}
