//! Works out what is wrong with a pool from its recent history. It does no I/O and reads no clock.
//!
//! The pool gives its [`Diagnoser`] a [`Sample`] every [`SAMPLE_INTERVAL`]. Five small parts each follow one question:
//!
//! - `Baseline`: how long does a query usually take?
//! - `ServerWatch`: does the server answer, and can a connection be opened?
//! - `LoadWatch`: do clients wait, and is that due to the server, to idle holders or to the pool's size?
//! - `FailureWatch`: do clients keep failing for any other reason?
//! - `Aftermath`: has a client been served since the trouble ended?
//!
//! The diagnoser lists every [`Condition`] that holds, and `explain` adds the evidence and the advice that make each a
//! [`Finding`]. A pool is healthy only if there is none.

mod aftermath;
mod baseline;
mod explain;
mod failures;
mod load;
mod recent;
mod sample;
mod server;
#[cfg(test)]
mod simulation;
#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

use aftermath::Aftermath;
use baseline::Baseline;
pub use explain::CHECK;
use failures::FailureWatch;
use load::LoadWatch;
pub use sample::{ClientFailures, Holders, LockWait, NamedClient, Outage, OutageCause, Sample};
use server::ServerWatch;

pub const SAMPLE_INTERVAL: Duration = Duration::from_millis(250);
/// The number of samples in a second.
pub const SECOND: u32 = 1000 / SAMPLE_INTERVAL.subsec_millis();
/// This is longer than an application normally takes between two statements of a transaction.
pub const IDLE_HOLD: Duration = Duration::from_secs(1);
/// Once a client has waited on the server for this long, the pool asks the server why.
pub const LONG_WAIT: Duration = Duration::from_secs(3);

/// The conditions, worst first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Condition {
    Unreachable,
    Paused,
    Disabled,
    CredentialsFailing,
    SlowBackend,
    ClientsFailing,
    Leak,
    Undersized,
    Burst,
    Healthy,
}

impl Condition {
    pub const ALL: [Self; 10] = [
        Self::Unreachable,
        Self::Paused,
        Self::Disabled,
        Self::CredentialsFailing,
        Self::SlowBackend,
        Self::ClientsFailing,
        Self::Leak,
        Self::Undersized,
        Self::Burst,
        Self::Healthy,
    ];

    pub fn label(self) -> &'static str {
        match self {
            Self::Unreachable => "unreachable",
            Self::Paused => "paused",
            Self::Disabled => "disabled",
            Self::CredentialsFailing => "credentials_failing",
            Self::SlowBackend => "slow_backend",
            Self::ClientsFailing => "clients_failing",
            Self::Leak => "leak",
            Self::Undersized => "undersized",
            Self::Burst => "burst",
            Self::Healthy => "healthy",
        }
    }

    /// Whether an operator has something to do about it.
    pub fn is_trouble(self) -> bool {
        !matches!(self, Self::Burst | Self::Healthy)
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Finding {
    pub condition: Condition,
    pub evidence: String,
    pub advice: String,
    pub remedy: Option<Remedy>,
}

/// A console command that a finding's advice names.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Remedy {
    pub command: String,
    /// What stands for [`phrase`](Self::phrase) if nobody may give the console commands.
    pub without_console: Option<String>,
}

impl Remedy {
    /// Returns the words in which the advice names the command.
    pub fn phrase(&self) -> String {
        format!("run `{}` on leasepool's console", self.command)
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Diagnosis {
    pub worst: Finding,
    /// The other findings that hold, worst first.
    pub others: Vec<Finding>,
    /// This is false while the pool has no connection and tries to open none, so that a fault would go unseen.
    pub is_checked: bool,
}

impl Diagnosis {
    pub fn findings(&self) -> impl Iterator<Item = &Finding> {
        std::iter::once(&self.worst).chain(&self.others)
    }

    pub fn has(&self, condition: Condition) -> bool {
        self.findings().any(|finding| finding.condition == condition)
    }
}

/// The words that messages use for the kind of database that a pool connects to.
#[derive(Debug, Clone, Copy)]
pub struct Product {
    pub name: &'static str,
    /// Where an operator sees the queries that are running.
    pub activity_view: &'static str,
    /// Returns the statement that ends the server's session with this id.
    pub end_session: fn(i32) -> String,
}

/// Keeps the diagnosis of one pool.
///
/// Call [`handle_sample`](Self::handle_sample) every [`SAMPLE_INTERVAL`], and then
/// [`poll_wait_check`](Self::poll_wait_check). [`diagnose`](Self::diagnose) may be called at any time.
#[derive(Debug)]
pub struct Diagnoser {
    pool: Arc<str>,
    product: Product,
    latest: Sample,
    baseline: Baseline,
    server: ServerWatch,
    load: LoadWatch,
    failures: FailureWatch,
    aftermath: Aftermath,
}

impl Diagnoser {
    pub fn new(pool: Arc<str>, product: Product) -> Self {
        let (baseline, server, load, failures, aftermath) = Default::default();
        Self {
            pool,
            product,
            latest: Sample { is_unused: true, ..Sample::default() },
            baseline,
            server,
            load,
            failures,
            aftermath,
        }
    }

    pub fn usual(&self) -> Option<Duration> {
        self.baseline.usual()
    }

    /// A query that takes longer than this is slow.
    pub fn slow(&self) -> Duration {
        self.baseline.slow()
    }

    pub fn handle_sample(&mut self, sample: Sample) {
        self.server.handle_sample(&sample);
        self.load.handle_sample(&sample, &self.baseline, &self.server);
        self.baseline.learn(&sample, self.load.has_queued() || self.server.is_down());
        self.failures
            .handle_sample(&sample, sample.is_paused || self.server.is_down() || self.load.has_lasting_queue());
        self.latest = sample;
        let hindrance = self.troubles().find(|trouble| match trouble {
            Condition::Disabled | Condition::CredentialsFailing => false,
            Condition::Leak => self.load.is_starved_by_idlers(),
            _ => true,
        });
        self.aftermath.handle_sample(&self.latest, hindrance);
    }

    /// Takes an operator's command at once, without waiting for the next sample.
    pub fn handle_command(&mut self, is_paused: bool, is_disabled: bool) {
        (self.latest.is_paused, self.latest.is_disabled) = (is_paused, is_disabled);
    }

    /// Returns whether the pool should now ask the server for a sign of life, and what its long queries wait for.
    pub fn poll_wait_check(&mut self) -> bool {
        self.server.poll_check(self.latest.holders.longest_wait >= LONG_WAIT)
    }

    /// Whether nothing is under way, so that empty samples may stand in for the next few.
    pub fn is_at_rest(&self) -> bool {
        self.latest.is_quiet() && !self.server.is_in_doubt() && self.conditions().next().is_none()
    }

    /// Lists the conditions that hold, worst first. A healthy pool has none.
    pub fn conditions(&self) -> impl Iterator<Item = Condition> {
        let otherwise = self.aftermath.condition().or(self.load.burst().map(|_| Condition::Burst));
        self.troubles().chain(otherwise.filter(|_| self.troubles().next().is_none()))
    }

    pub fn diagnose(&self) -> Diagnosis {
        let mut findings = self.conditions().map(|condition| explain::finding(self, condition));
        let worst = findings.next().unwrap_or_else(|| explain::finding(self, Condition::Healthy));
        Diagnosis { worst, others: findings.collect(), is_checked: !self.latest.is_unused }
    }

    fn troubles(&self) -> impl Iterator<Item = Condition> {
        Condition::ALL.into_iter().filter(|condition| self.has_trouble(*condition))
    }

    fn has_trouble(&self, condition: Condition) -> bool {
        let Self { latest, server, load, failures, .. } = self;
        // A queue says nothing about the pool's size while no connection can be had anyway.
        let can_lend = !latest.is_paused && !server.is_down() && !server.is_in_doubt();
        match condition {
            Condition::Unreachable => {
                !latest.is_paused && (server.is_down() || server.takes_no_logins() && latest.credentials.is_none())
            }
            Condition::Paused => latest.is_paused,
            Condition::Disabled => latest.is_disabled,
            Condition::CredentialsFailing => latest.credentials.is_some(),
            Condition::SlowBackend => load.is_slow() && !server.is_silent(),
            Condition::ClientsFailing => failures.is_lasting(),
            Condition::Leak => latest.holders.leaks > 0 || load.is_starved_by_idlers(),
            Condition::Undersized => can_lend && (load.is_undersized() || latest.has_no_share),
            Condition::Burst | Condition::Healthy => false,
        }
    }
}
