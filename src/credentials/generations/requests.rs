//! A new connection that waits for a credential, and how long it waits.

use std::time::{Duration, Instant};

use super::fetches::FetchSchedule;
use crate::{clock::next_after, credentials::CredentialError};

/// How long a request waits for a fresh read before it takes the last good credential.
const REREAD_TIMEOUT: Duration = Duration::from_millis(500);
/// How long a request waits when there is no credential to fall back on. The fetch goes on without it.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub struct CredentialRequest {
    made_at: Instant,
    /// How many fetches had ended when the request was made.
    fetches_before: u64,
    /// How much longer than usual it waits.
    extension: Duration,
}

impl CredentialRequest {
    pub fn new(fetches: &FetchSchedule, read_timeout: Option<Duration>, now: Instant) -> Self {
        Self { made_at: now, fetches_before: fetches.ended(), extension: read_timeout.unwrap_or_default() }
    }

    /// Whether a fetch has ended, well or badly, since the request was made.
    pub fn has_seen_fetch(&self, fetches: &FetchSchedule) -> bool {
        self.fetches_before < fetches.ended()
    }

    pub fn next_wake(&self, now: Instant) -> Option<Instant> {
        next_after(
            now,
            [
                Some(self.made_at + self.extension + REREAD_TIMEOUT),
                Some(self.made_at + self.extension + REQUEST_TIMEOUT),
            ],
        )
    }

    /// A secret without a lease is read anew for each connection, unless the source is known to be down.
    pub fn awaits_fetch(&self, fetches: &FetchSchedule, now: Instant) -> bool {
        let is_rereading = !fetches.gives_leases() && fetches.error().is_none();
        is_rereading && !self.has_seen_fetch(fetches) && now < self.made_at + self.extension + REREAD_TIMEOUT
    }

    /// Returns the error for a request that no generation can serve, or `None` if it should go on waiting.
    pub fn error(&self, fetches: &FetchSchedule, now: Instant) -> Option<CredentialError> {
        let is_overdue = self.made_at + self.extension + REQUEST_TIMEOUT <= now;
        let has_had_its_fetch = self.has_seen_fetch(fetches) || !fetches.may_start(now);
        match fetches.error() {
            Some(error) => (is_overdue || has_had_its_fetch).then(|| error.clone()),
            None => is_overdue.then(|| CredentialError::Unavailable("Vault has not answered yet".into())),
        }
    }
}
