//! Reading a secret, and the lease that may come with it.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use serde_json::{Map, Value, json};
use tokio::time::sleep;

use super::{
    HeldLease, STANDBY_LAG, Vault,
    api::{Operation, Request},
    pauses::Lane,
    reply::{Failure, Reply},
    session::HeldToken,
};
use crate::credentials::{CredentialError, lifetime::Lifetime};

pub struct Secret {
    pub fields: Map<String, Value>,
    pub lease: Option<HeldLease>,
}

impl Vault {
    /// Reads a dynamic role, a static role or a KV secret. The reply tells which it is.
    pub async fn read(self: &Arc<Self>, path: &str) -> Result<Secret, CredentialError> {
        self.read_in(Lane::Read, path).await
    }

    /// The same, for what may wait behind pools' credentials.
    pub async fn read_in_background(self: &Arc<Self>, path: &str) -> Result<Secret, CredentialError> {
        self.read_in(Lane::Background, path).await
    }

    async fn read_in(self: &Arc<Self>, lane: Lane, path: &str) -> Result<Secret, CredentialError> {
        // The slot comes first, so that the token and the lease do not age in the queue.
        let Some(slot) = self.enter_unless_closing(lane).await else {
            return Err(CredentialError::Unavailable("leasepool is stopping".into()));
        };
        let was_unleased = self.unleased_paths.lock().contains(path);
        let operation = if was_unleased { Operation::ReadUnleased } else { Operation::Read };
        let mut is_retry = false;
        loop {
            let token = self.token().await?;
            let began = Instant::now();
            let failure =
                match self.api.send(&slot, Some(token.secret()), Request { operation, path, body: None }).await {
                    Ok(reply) => {
                        self.remember(path, reply.lease_id.is_empty());
                        return Ok(Secret::new(reply, token, began));
                    }
                    Err(failure) => failure,
                };
            let text = describe(path, &failure);
            match failure.verdict() {
                Some(403) if !is_retry => {
                    self.look_into_denial(&token).await.ok_or(CredentialError::Unavailable(text))?;
                }
                // A secret in use must be missing twice.
                Some(404) if !is_retry && was_unleased => sleep(STANDBY_LAG).await,
                Some(403 | 404) => {
                    self.remember(path, false);
                    return Err(CredentialError::Withdrawn(text));
                }
                Some(400 | 500) if failure.says("unknown role") => return Err(CredentialError::Withdrawn(text)),
                _ => return Err(CredentialError::Unavailable(text)),
            }
            is_retry = true;
        }
    }

    fn remember(&self, path: &str, is_unleased: bool) {
        let mut paths = self.unleased_paths.lock();
        if is_unleased {
            paths.insert(path.to_owned());
        } else {
            paths.remove(path);
        }
    }

    /// What the token's policies allow on `path`.
    pub async fn capabilities(self: &Arc<Self>, path: &str) -> Result<Vec<String>, CredentialError> {
        let token = self.token().await?;
        let body = Some(json!({ "paths": [path] }));
        let request = Request { operation: Operation::Capabilities, path: "sys/capabilities-self", body };
        let reply = self.api.call(Lane::Read, Some(token.secret()), request).await;
        let reply = reply.map_err(|failure| CredentialError::Unavailable(failure.to_string()))?;
        Ok(serde_json::from_value(reply.field(path).clone()).unwrap_or_default())
    }

    /// Logs in if need be, and gives the token's TTL: `None` if it never ends.
    pub async fn token_ttl(self: &Arc<Self>) -> Result<Option<Duration>, CredentialError> {
        Ok(self.token().await?.standing.life.as_ref().map(|life| life.ttl))
    }
}

/// `vault kv get` adds `data/` unseen, so people leave it out. A policy for the right path then answers 403.
fn describe(path: &str, failure: &Failure) -> String {
    let text = match failure.verdict() {
        Some(404) => format!("Vault has no secret at {path}"),
        _ => format!("cannot read {path}: {failure}"),
    };
    let may_lack_data = match failure.verdict() {
        Some(404) => failure.says("versioned K/V"),
        Some(403) => !path.split('/').skip(1).any(|part| matches!(part, "data" | "creds" | "static-creds")),
        _ => false,
    };
    match path.split_once('/').filter(|_| may_lack_data) {
        Some((mount, name)) => format!("{text}; KV version 2 needs data/ after the mount, as in {mount}/data/{name}"),
        None => text,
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
            HeldLease::new(reply.lease_id, token, Lifetime::new(ttl, began + ttl, reply.renewable))
        });
        Self { fields, lease }
    }
}
