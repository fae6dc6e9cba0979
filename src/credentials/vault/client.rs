//! The client that the rest of leasepool uses. It reads a secret, and the lease that may come with it.

use std::{
    collections::HashMap,
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use serde_json::{Map, Value, json};
use tokio::{sync::watch, time::sleep};

use super::{
    HeldLease, STANDBY_LAG, VaultSettings,
    api::{JsonEndpoint, VaultApi, VaultOperation},
    response::{VaultError, VaultResponse},
    session::{HeldToken, VaultSession},
    throttle::Lane,
};
use crate::{
    credentials::{CredentialError, TokenStatus},
    telemetry::{Audit, Scrape},
};

/// What one read returned.
pub struct VaultSecret {
    pub fields: Map<String, Value>,
    pub lease: Option<HeldLease>,
}

/// A client with one login to Vault, which many pools may share. It works only while [`run`](Self::run) does.
pub struct Vault {
    session: Arc<VaultSession>,
    /// For each path, whether its last read gave a secret and no lease.
    is_unleased: Mutex<HashMap<String, bool>>,
}

impl Vault {
    pub fn new(settings: VaultSettings, audit: Audit) -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            session: VaultSession::new(VaultApi::new(settings)?, audit),
            is_unleased: Mutex::default(),
        }))
    }

    /// Logs in, and keeps a token valid until [`stop`](Self::stop), or until the client is dropped.
    pub fn run(&self) -> impl Future<Output = ()> + use<> {
        self.session.clone().run()
    }

    pub fn settings(&self) -> &VaultSettings {
        &self.session.api.settings
    }

    /// Fails the reads, lease lookups and lease renewals that are not yet sent, and all later ones.
    ///
    /// Those in flight go on, because the answer to a read may hold a lease that has to be revoked.
    pub fn begin_closing(&self) {
        self.session.api.limiter.begin_closing();
    }

    /// Makes [`run`](Self::run) revoke our tokens once no lease needs them, and then return.
    pub fn stop(&self) {
        self.session.stop();
    }

    pub(in crate::credentials) fn watch_tokens(&self) -> watch::Receiver<Vec<TokenStatus>> {
        self.session.statuses.subscribe()
    }

    pub(in crate::credentials) fn login_trouble(&self) -> Option<String> {
        self.session.login_trouble()
    }

    pub fn leases_revoked(&self) -> u64 {
        self.session.api.successes(VaultOperation::REVOKE)
    }

    pub fn report(&self, scrape: &mut Scrape) {
        self.session.report(scrape);
    }

    /// Reads a dynamic role, a static role or a KV secret. The response tells which it is.
    pub async fn read(&self, path: &str, pool: &str) -> Result<VaultSecret, CredentialError> {
        self.read_in(Lane::Read, path, Some(pool)).await
    }

    /// Reads a secret that may wait behind pools' credentials, such as a user's password.
    pub async fn read_in_background(&self, path: &str) -> Result<VaultSecret, CredentialError> {
        self.read_in(Lane::Background, path, None).await
    }

    async fn read_in(&self, lane: Lane, path: &str, pool: Option<&str>) -> Result<VaultSecret, CredentialError> {
        // The permit is taken first, so that the token and the lease do not age in the queue.
        let permit =
            self.session.api.limiter.acquire_unless_closing(lane).await.ok_or_else(CredentialError::stopping)?;
        let was_unleased = self.is_unleased.lock().get(path) == Some(&true);
        let operation = if was_unleased { VaultOperation::READ_UNLEASED } else { VaultOperation::READ };
        let mut is_retry = false;
        loop {
            let token = self.session.token().await?;
            let began = Instant::now();
            let error = match token.send(&permit, operation, JsonEndpoint(path, None)).await {
                Ok(response) => {
                    self.is_unleased.lock().insert(path.to_owned(), response.lease_id.is_empty());
                    return Ok(VaultSecret::new(response, token, began, pool));
                }
                Err(error) => error,
            };
            let text = describe_read_error(path, &error);
            match error.vault_status() {
                Some(403) if !is_retry => {
                    self.session.investigate_denial(&token).await.ok_or(CredentialError::Unavailable(text))?;
                }
                // A secret that is in use counts as deleted only if it is missing twice.
                Some(404) if !is_retry && was_unleased => sleep(STANDBY_LAG).await,
                Some(403 | 404) => {
                    self.is_unleased.lock().remove(path);
                    return Err(CredentialError::Withdrawn(text));
                }
                Some(400 | 500) if error.says("unknown role") => return Err(CredentialError::Withdrawn(text)),
                _ => return Err(CredentialError::Unavailable(text)),
            }
            is_retry = true;
        }
    }

    /// Returns what the token's policies allow on `path`.
    pub async fn capabilities(&self, path: &str) -> Result<Vec<String>, CredentialError> {
        let token = self.session.token().await?;
        let endpoint = JsonEndpoint("sys/capabilities-self", Some(json!({ "paths": [path] })));
        let permit = self.session.api.limiter.acquire(Lane::Read).await;
        let response = token.send(&permit, VaultOperation::CAPABILITIES, endpoint).await;
        let response = response.map_err(|error| CredentialError::Unavailable(error.to_string()))?;
        Ok(serde_json::from_value(response.field(path).clone()).unwrap_or_default())
    }

    /// Logs in if need be, and returns the token's TTL, or `None` if the token never expires.
    pub async fn token_ttl(&self) -> Result<Option<Duration>, CredentialError> {
        Ok(self.session.token().await?.status.lifetime.as_ref().map(|lifetime| lifetime.ttl))
    }
}

/// Each client is a login of its own, whatever its settings.
impl PartialEq for Vault {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.session, &other.session)
    }
}

impl Drop for Vault {
    fn drop(&mut self) {
        self.stop();
    }
}

/// Words the error of a read, with a hint if the path may lack `data/`.
///
/// `vault kv get` adds `data/` silently, so people leave it out. A policy for the right path then causes a 403.
fn describe_read_error(path: &str, error: &VaultError) -> String {
    let is_full_path = path.split('/').skip(1).any(|part| matches!(part, "data" | "creds" | "static-creds"));
    let (text, may_lack_data) = match error.vault_status() {
        Some(404) => (format!("Vault has no secret at {path}"), error.says("versioned K/V")),
        status => (format!("cannot read {path}: {error}"), status == Some(403) && !is_full_path),
    };
    match path.split_once('/').filter(|_| may_lack_data) {
        Some((mount, name)) => format!("{text}; KV version 2 needs data/ after the mount, as in {mount}/data/{name}"),
        None => text,
    }
}

impl VaultSecret {
    fn new(response: VaultResponse, token: HeldToken, began: Instant, pool: Option<&str>) -> Self {
        let lease = HeldLease::granted_by(&response, token, began, pool);
        let is_kv_2 = response.field("metadata").get("version").is_some();
        let inner = response.field("data").as_object().filter(|_| is_kv_2).cloned();
        Self { fields: inner.or(response.data).unwrap_or_default(), lease }
    }
}
