//! The settings that govern a pool's credentials.

use std::time::Duration;

/// Each request to Vault is a line in its audit log, so checks are rare. The database's role check finds the
/// revocations in between.
const VAULT_CHECK_INTERVAL: Duration = Duration::from_secs(30);
/// Reading a file or asking the database costs next to nothing, so those checks are frequent.
const LOCAL_CHECK_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct LeaseRules {
    /// Each connection has a lease of its own.
    pub per_connection: bool,
    /// The pool keeps no connection warm, so it needs credentials only while it has one.
    pub on_demand: bool,
    pub is_from_vault: bool,
    /// How often to look for an early revocation or a changed secret.
    pub check_interval: Option<Duration>,
    /// How much of a lease must be left for new work to start on it. The default is half of its whole life.
    pub rotate_before: Option<Duration>,
    /// How long connections may go on after their lease has expired without a successor.
    pub expired_grace: Duration,
    /// How long open transactions may go on after a revocation.
    pub revocation_grace: Duration,
    /// How long a read of the source may take, if a new connection must wait for all of that.
    pub read_timeout: Option<Duration>,
}

impl LeaseRules {
    /// Returns how often a secret, or each of this many leases, is checked. By default the leases take turns.
    pub(super) fn lookup_interval(&self, leases: usize) -> Duration {
        let default = if self.is_from_vault { VAULT_CHECK_INTERVAL } else { LOCAL_CHECK_INTERVAL };
        self.check_interval.unwrap_or(default * leases.max(1) as u32)
    }

    /// Returns how often the database is asked whether the logins still exist.
    pub(super) fn role_check_interval(&self) -> Duration {
        self.check_interval.unwrap_or(LOCAL_CHECK_INTERVAL).min(LOCAL_CHECK_INTERVAL)
    }
}
