//! Renews, looks up and revokes one lease. vaultrs has no types for the `sys/leases` endpoints.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use serde_json::json;
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::{
    STANDBY_LAG,
    api::{JsonEndpoint, VaultOperation},
    limiter::RequestPermit,
    response::{VaultError, VaultResponse, VaultResult},
    session::HeldToken,
    throttle::Lane,
};
use crate::{
    credentials::{LeaseRequest, LeaseTerms, Lifetime, TtlStatus},
    telemetry::{AuditEvent, AuditLine},
};

/// A lease has one request at a time, so a lookup that stayed in the queue would hold up the renewal.
const MAX_LOOKUP_WAIT: Duration = Duration::from_secs(2);

/// A lease in Vault. It holds the token that fetched it, because it ends when that token does.
pub struct HeldLease {
    pub id: Arc<str>,
    token: HeldToken,
    lifetime: Lifetime,
    /// The pool that it was fetched for, and its user on the database. Only the audit trail needs them.
    pool: Option<String>,
    user: Option<String>,
    has_ended: AtomicBool,
}

/// How a request about a lease went.
pub(in crate::credentials) struct LeaseAnswer {
    pub status: TtlStatus,
    /// This is set if the request failed in a way that would also keep the lease from being renewed.
    pub failure: Option<VaultError>,
}

impl From<TtlStatus> for LeaseAnswer {
    fn from(status: TtlStatus) -> Self {
        Self { status, failure: None }
    }
}

impl HeldLease {
    /// Returns the lease that came with a secret, if any. KV version 1 states a duration too, as a mere hint, so only
    /// an id makes a lease.
    pub(super) fn granted_by(
        response: &VaultResponse,
        token: HeldToken,
        began: Instant,
        pool: Option<&str>,
    ) -> Option<Self> {
        let ttl = Duration::from_secs(response.lease_duration.max(1).into());
        let lifetime = Lifetime::new(ttl, began + ttl, response.renewable);
        let id = Some(&*response.lease_id).filter(|id| !id.is_empty())?.into();
        let (pool, user) = (pool.map(str::to_owned), response.field("username").as_str().map(str::to_owned));
        let lease = Self { id, token, lifetime, pool, user, has_ended: AtomicBool::new(false) };
        lease.record(AuditEvent::LeaseIssued, |line| line.add("ttl_seconds", ttl.as_secs()));
        Some(lease)
    }

    fn record(&self, event: AuditEvent, describe: impl FnOnce(&mut AuditLine) -> &mut AuditLine) {
        let session = &self.token.session;
        session.audit.record(event, |line| {
            line.add("pool", &self.pool).add("database_user", &self.user).add("lease_id", &*self.id);
            describe(line.add("vault", &session.api.settings.name));
        });
    }

    /// Vault does not say whether a lease that is gone was revoked or has expired.
    fn record_end(&self, by: &'static str) {
        if !self.has_ended.swap(true, Ordering::Relaxed) {
            self.record(AuditEvent::LeaseRevoked, |line| line.add("by", by));
        }
    }

    /// Records that nothing more will be done about the lease, unless it has ended.
    pub(in crate::credentials) fn abandon(&self) {
        if !self.has_ended.swap(true, Ordering::Relaxed) {
            self.record(AuditEvent::LeaseAbandoned, |line| line);
        }
    }

    pub fn ttl(&self) -> Duration {
        self.lifetime.ttl
    }

    pub(in crate::credentials) fn terms(&self) -> LeaseTerms {
        (self.lifetime.clone(), self.token.current_status())
    }

    pub(in crate::credentials) async fn send(&self, request: LeaseRequest) -> LeaseAnswer {
        let answer = match request {
            LeaseRequest::Renew(ttl) => self.renew(ttl).await,
            LeaseRequest::LookUp => self.look_up().await,
            LeaseRequest::Revoke => {
                let Err(error) = self.request_revocation().await else { return TtlStatus::Gone.into() };
                warn!(%error, "cannot revoke a lease");
                self.declined_or_unavailable(&error).into()
            }
        };
        if answer.status == TtlStatus::Gone {
            self.record_end("vault");
        }
        answer
    }

    async fn renew(&self, ttl: Duration) -> LeaseAnswer {
        let Some(permit) = self.permit(Lane::Renewal).await else { return TtlStatus::Unavailable.into() };
        let body = json!({ "lease_id": &*self.id, "increment": ttl.as_secs() });
        let reply = self.token.send(&permit, VaultOperation::RENEW, JsonEndpoint("sys/leases/renew", Some(body))).await;
        let status = match &reply {
            Ok(response) => TtlStatus::Remaining(Duration::from_secs(response.lease_duration.into())),
            Err(error) if error.says("lease not found") || error.says("lease expired") => TtlStatus::Gone,
            // Any other 400 may be temporary: Vault also answers so when it cannot reach the database.
            Err(error) if error.vault_status() == Some(400) && !error.says("not renewable") => TtlStatus::Unavailable,
            Err(error) => self.declined_or_unavailable(error),
        };
        LeaseAnswer { status, failure: reply.err().filter(|_| status == TtlStatus::Unavailable) }
    }

    /// Reports an end only once that is confirmed, since a standby node that lags may have served the lookup.
    async fn look_up(&self) -> LeaseAnswer {
        let began = Instant::now();
        let answer = match timeout(MAX_LOOKUP_WAIT.min(self.ttl() / 10), self.permit(Lane::Background)).await {
            Ok(Some(permit)) => self.look_up_once(permit, began).await,
            // This lookup is skipped, since a retry would only meet the same pause.
            _ if self.token.session.api.limiter.is_paused(Lane::Background) => TtlStatus::Declined.into(),
            _ => TtlStatus::Unavailable.into(),
        };
        // Vault revokes in the background by moving the expiry to the present.
        if !matches!(answer.status, TtlStatus::Gone | TtlStatus::Remaining(Duration::ZERO)) {
            return answer;
        }
        // A renewal confirms the end, because only the active node serves it.
        match self.renew(self.ttl()).await {
            LeaseAnswer { status: TtlStatus::Declined, .. } => sleep(STANDBY_LAG).await,
            answer => return answer,
        }
        let Some(permit) = self.permit(Lane::Renewal).await else { return TtlStatus::Unavailable.into() };
        self.look_up_once(permit, began).await
    }

    /// Counts the time that remains from `began`, as the caller does.
    async fn look_up_once(&self, permit: RequestPermit<'_>, began: Instant) -> LeaseAnswer {
        let waited = began.elapsed();
        let endpoint = JsonEndpoint("sys/leases/lookup", Some(json!({ "lease_id": &*self.id })));
        let reply = self.token.send(&permit, VaultOperation::LOOKUP, endpoint).await;
        let status = match &reply {
            Ok(response) => match response.field("ttl").as_i64().map(u32::try_from) {
                Some(Ok(0)) => TtlStatus::Remaining(Duration::ZERO),
                Some(Ok(seconds)) => TtlStatus::Remaining(waited + Duration::from_secs(seconds.into())),
                // A negative TTL means that the lease has expired, but its role could not be dropped.
                Some(Err(_)) => TtlStatus::Gone,
                None => TtlStatus::Unavailable,
            },
            Err(error) if error.vault_status() == Some(400) && error.says("invalid lease") => TtlStatus::Gone,
            Err(error) => self.declined_or_unavailable(error),
        };
        // A quota on lookups holds up no renewal.
        let is_outage =
            |error: &VaultError| !matches!(error, VaultError::Refused { status: ..500, .. } | VaultError::Foreign(429));
        LeaseAnswer { status, failure: reply.err().filter(is_outage) }
    }

    /// Revokes the lease, or says why Vault did not.
    pub async fn revoke(self) -> Result<(), String> {
        self.request_revocation().await.map(drop).map_err(|error| error.to_string())
    }

    /// Puts the lease's id in the path, because a policy can confine that form to one role's leases.
    async fn request_revocation(&self) -> VaultResult {
        let permit = self.token.session.api.limiter.acquire(Lane::Revocation).await;
        let path = format!("sys/leases/revoke/{}", self.id);
        let endpoint = JsonEndpoint(&path, Some(json!({ "sync": true })));
        self.token.send(&permit, VaultOperation::REVOKE, endpoint).await.inspect(|_| self.record_end("leasepool"))
    }

    fn declined_or_unavailable(&self, error: &VaultError) -> TtlStatus {
        self.token.verify_after(error);
        let is_declined = matches!(error.vault_status(), Some(400 | 403 | 404)) && !error.is_invalid_token();
        if is_declined { TtlStatus::Declined } else { TtlStatus::Unavailable }
    }

    async fn permit(&self, lane: Lane) -> Option<RequestPermit<'_>> {
        self.token.session.api.limiter.acquire_unless_closing(lane).await
    }
}

impl Drop for HeldLease {
    fn drop(&mut self) {
        self.abandon();
    }
}
