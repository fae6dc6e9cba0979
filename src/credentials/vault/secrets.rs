//! Reading a secret, and tending the lease that may come with it.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use serde_json::{Map, Value, json};
use tracing::warn;

use super::{
    Vault,
    api::{Failure, Reply, Request},
    session::HeldToken,
};
use crate::credentials::{
    CredentialError,
    lifetime::{Answer, Lifetime},
    tokens::TokenStanding,
};

pub struct Secret {
    pub fields: Map<String, Value>,
    pub lease: Option<HeldLease>,
}

/// A lease, with the token that it would die with.
pub struct HeldLease {
    id: String,
    token: HeldToken,
    pub(in crate::credentials) life: Lifetime,
}

impl Vault {
    /// Reads a dynamic role, a static role or a KV secret. The reply tells which it is.
    pub async fn read(self: &Arc<Self>, path: &str) -> Result<Secret, CredentialError> {
        let mut is_retry = false;
        loop {
            let token = self.token().await?;
            let began = Instant::now();
            let failure =
                match self.api.call(Some(&token.secret), Request { operation: "read", path, body: None }).await {
                    Ok(reply) => return Ok(Secret::new(reply, token, began)),
                    Err(failure) => failure,
                };
            let text = format!("cannot read {path}: {failure}");
            return Err(match failure.status {
                Some(403) if is_retry => CredentialError::Withdrawn(text),
                Some(403) if self.look_into_denial(&token).await.is_some() => {
                    is_retry = true;
                    continue;
                }
                Some(404) => CredentialError::Withdrawn(format!("Vault has no secret at {path}")),
                Some(400 | 500) if failure.reason.contains("unknown role") => CredentialError::Withdrawn(text),
                _ => CredentialError::Unavailable(text),
            });
        }
    }

    /// What the token's policies allow on `path`.
    pub async fn capabilities(self: &Arc<Self>, path: &str) -> Result<Vec<String>, CredentialError> {
        let token = self.token().await?;
        let body = Some(json!({ "paths": [path] }));
        let request = Request { operation: "capabilities", path: "sys/capabilities-self", body };
        let reply = self.api.call(Some(&token.secret), request).await;
        let reply = reply.map_err(|failure| CredentialError::Unavailable(failure.to_string()))?;
        Ok(serde_json::from_value(reply.field(path).clone()).unwrap_or_default())
    }

    /// Logs in if need be, and gives the token's TTL: `None` if it never ends.
    pub async fn token_ttl(self: &Arc<Self>) -> Result<Option<Duration>, CredentialError> {
        Ok(self.token().await?.standing.life.as_ref().map(|life| life.ttl))
    }
}

impl Secret {
    fn new(reply: Reply, token: HeldToken, began: Instant) -> Self {
        let is_kv_2 = reply.field("metadata").get("version").is_some() && reply.field("data").is_object();
        let fields = match reply.field("data").as_object() {
            Some(inner) if is_kv_2 => inner.clone(),
            _ => reply.data.unwrap_or_default(),
        };
        // KV version 1 states a duration too, as a mere hint. Only an id makes a lease.
        let lease = (!reply.lease_id.is_empty()).then(|| {
            let ttl = Duration::from_secs(reply.lease_duration.max(1).into());
            HeldLease { id: reply.lease_id, token, life: Lifetime::new(ttl, began + ttl, reply.renewable) }
        });
        Self { fields, lease }
    }
}

impl HeldLease {
    pub fn ttl(&self) -> Duration {
        self.life.ttl
    }

    pub(in crate::credentials) fn token_standing(&self) -> TokenStanding {
        self.token.current_standing()
    }

    pub(in crate::credentials) async fn renew(&self, ttl: Duration) -> Answer {
        let body = json!({ "lease_id": self.id, "increment": ttl.as_secs() });
        match self.call("renew", "sys/leases/renew", body).await {
            Ok(reply) => Answer::Remaining(Duration::from_secs(reply.lease_duration.into())),
            Err(failure) if ["lease not found", "lease expired"].iter().any(|gone| failure.reason.contains(gone)) => {
                Answer::Gone
            }
            // Any other 400 may be passing: Vault also answers so when it cannot reach the database.
            Err(failure) if failure.status == Some(400) && !failure.reason.contains("not renewable") => {
                Answer::Unavailable
            }
            Err(failure) => self.declined_or_unavailable(&failure),
        }
    }

    pub(in crate::credentials) async fn look_up(&self) -> Answer {
        match self.call("lookup", "sys/leases/lookup", json!({ "lease_id": self.id })).await {
            Ok(reply) => match reply.field("ttl").as_i64().map(u32::try_from) {
                Some(Ok(seconds)) => Answer::Remaining(Duration::from_secs(seconds.into())),
                // Negative: it has expired, but its role could not be dropped.
                Some(Err(_)) => Answer::Gone,
                None => Answer::Unavailable,
            },
            Err(failure) if failure.status == Some(400) && failure.reason.contains("invalid lease") => Answer::Gone,
            Err(failure) => self.declined_or_unavailable(&failure),
        }
    }

    /// The path form, because a policy can confine that to one role's leases.
    pub(in crate::credentials) async fn revoke(&self) -> Answer {
        match self.call("revoke", &format!("sys/leases/revoke/{}", self.id), json!({ "sync": true })).await {
            Ok(_) => Answer::Gone,
            Err(failure) => {
                warn!(error = %failure, "cannot revoke a lease");
                self.declined_or_unavailable(&failure)
            }
        }
    }

    /// Revokes the lease, and says whether Vault did.
    pub async fn give_back(self) -> bool {
        self.revoke().await == Answer::Gone
    }

    fn declined_or_unavailable(&self, failure: &Failure) -> Answer {
        match failure.status {
            Some(403) if failure.reason.contains("invalid token") => {
                self.token.report_denied();
                Answer::Unavailable
            }
            Some(400 | 403 | 404) => Answer::Declined,
            _ => Answer::Unavailable,
        }
    }

    async fn call(&self, operation: &'static str, path: &str, body: Value) -> Result<Reply, Failure> {
        self.token.vault.api.call(Some(&self.token.secret), Request { operation, path, body: Some(body) }).await
    }
}
