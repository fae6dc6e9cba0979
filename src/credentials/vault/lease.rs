//! Renewing, watching and revoking one lease.

use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::{
    STANDBY_LAG,
    api::{Operation, Request},
    gate::Slot,
    pauses::Lane,
    reply::{Failure, Reply},
    session::HeldToken,
};
use crate::credentials::{
    lifetime::{Answer, Lifetime},
    tokens::TokenStanding,
};

/// A lease has one request at a time, so a lookup that stayed in the queue would hold up the renewal.
const LONGEST_LOOKUP_WAIT: Duration = Duration::from_secs(2);

/// A lease, with the token that it would die with.
pub struct HeldLease {
    id: String,
    token: HeldToken,
    pub(in crate::credentials) life: Lifetime,
}

impl HeldLease {
    pub(super) fn new(id: String, token: HeldToken, life: Lifetime) -> Self {
        Self { id, token, life }
    }

    pub fn ttl(&self) -> Duration {
        self.life.ttl
    }

    pub(in crate::credentials) fn token_standing(&self) -> TokenStanding {
        self.token.current_standing()
    }

    pub(in crate::credentials) async fn renew(&self, ttl: Duration) -> Answer {
        let Some(slot) = self.token.vault.enter_unless_closing(Lane::Renewal).await else { return Answer::Unavailable };
        let body = json!({ "lease_id": self.id, "increment": ttl.as_secs() });
        match self.send(&slot, Operation::Renew, "sys/leases/renew", body).await {
            Ok(reply) => Answer::Remaining(Duration::from_secs(reply.lease_duration.into())),
            Err(failure) if failure.says("lease not found") || failure.says("lease expired") => Answer::Gone,
            // Any other 400 may be passing: Vault also answers so when it cannot reach the database.
            Err(failure) if failure.verdict() == Some(400) && !failure.says("not renewable") => Answer::Unavailable,
            Err(failure) => self.declined_or_unavailable(&failure),
        }
    }

    /// Reports an end only once that is confirmed, since a standby that is behind may have served the lookup.
    pub(in crate::credentials) async fn look_up(&self) -> Answer {
        let (vault, began) = (&self.token.vault, Instant::now());
        let patience = LONGEST_LOOKUP_WAIT.min(self.ttl() / 10);
        let answer = match timeout(patience, vault.enter_unless_closing(Lane::Background)).await {
            Ok(Some(slot)) => self.look_up_once(slot, began).await,
            // This look is skipped, since a retry would only meet the same pause.
            _ if vault.api.gate.is_paused(Lane::Background) => Answer::Declined,
            _ => Answer::Unavailable,
        };
        // Vault revokes in the background by moving the expiry to the present.
        if !matches!(answer, Answer::Gone | Answer::Remaining(Duration::ZERO)) {
            return answer;
        }
        // Only the active node serves a renewal.
        match self.renew(self.ttl()).await {
            Answer::Declined => sleep(STANDBY_LAG).await,
            answer => return answer,
        }
        let Some(slot) = vault.enter_unless_closing(Lane::Renewal).await else { return Answer::Unavailable };
        self.look_up_once(slot, began).await
    }

    /// The time that remains counts from `began`, as the caller counts it.
    async fn look_up_once(&self, slot: Slot<'_>, began: Instant) -> Answer {
        let waited = began.elapsed();
        match self.send(&slot, Operation::Lookup, "sys/leases/lookup", json!({ "lease_id": self.id })).await {
            Ok(reply) => match reply.field("ttl").as_i64().map(u32::try_from) {
                Some(Ok(0)) => Answer::Remaining(Duration::ZERO),
                Some(Ok(seconds)) => Answer::Remaining(waited + Duration::from_secs(seconds.into())),
                // Negative: it has expired, but its role could not be dropped.
                Some(Err(_)) => Answer::Gone,
                None => Answer::Unavailable,
            },
            Err(failure) if failure.verdict() == Some(400) && failure.says("invalid lease") => Answer::Gone,
            Err(failure) => self.declined_or_unavailable(&failure),
        }
    }

    pub(in crate::credentials) async fn revoke(&self) -> Answer {
        match self.request_revocation().await {
            Ok(()) => Answer::Gone,
            Err(failure) => {
                warn!(error = %failure, "cannot revoke a lease");
                self.declined_or_unavailable(&failure)
            }
        }
    }

    /// Revokes the lease, or says why Vault did not.
    pub async fn give_back(self) -> Result<(), String> {
        self.request_revocation().await.map_err(|failure| failure.to_string())
    }

    /// The path form, because a policy can confine that to one role's leases.
    async fn request_revocation(&self) -> Result<(), Failure> {
        let slot = self.token.vault.api.gate.enter(Lane::Revocation).await;
        let path = format!("sys/leases/revoke/{}", self.id);
        self.send(&slot, Operation::Revoke, &path, json!({ "sync": true })).await.map(drop)
    }

    fn declined_or_unavailable(&self, failure: &Failure) -> Answer {
        self.token.verify_after(failure);
        match failure.verdict() {
            _ if failure.names_invalid_token() => Answer::Unavailable,
            Some(400 | 403 | 404) => Answer::Declined,
            _ => Answer::Unavailable,
        }
    }

    async fn send(&self, slot: &Slot<'_>, operation: Operation, path: &str, body: Value) -> Result<Reply, Failure> {
        let request = Request { operation, path, body: Some(body) };
        self.token.vault.api.send(slot, Some(self.token.secret()), request).await
    }
}
