//! Keeps the process logged in to Vault. It carries out what [`Tokens`] decides, and lends the newest token.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use rustify::Endpoint;
use secrecy::SecretString;
use serde_json::json;
use slotmap::SecondaryMap;
use tokio::{
    sync::{Notify, watch},
    task::{JoinError, JoinSet},
};
use tracing::{info, warn};
use vaultrs::api::token::requests::{LookupTokenSelfRequest, RevokeTokenSelfRequest};

use super::{
    STANDBY_LAG, VaultAuth,
    api::{JsonEndpoint, VaultApi, VaultOperation},
    limiter::RequestPermit,
    login::{Authenticator, VaultLoginError, VaultToken},
    response::{VaultError, VaultResponse, VaultResult},
    throttle::Lane,
};
use crate::{
    clock,
    credentials::{CredentialError, FailureRun, Lifetime, TokenAction, TokenId, TokenStatus, Tokens, TtlStatus},
    telemetry::{Audit, Scrape},
};

/// After this many rejected logins in a row, secrets count as withdrawn. A Kubernetes login can fail for a moment.
const MAX_LOGIN_REJECTIONS: u32 = 3;
/// The same limit for a token that the operator supplies, which a standby node may not know yet.
const MAX_TOKEN_REJECTIONS: u32 = 2;

/// One login to Vault, with all the tokens that it has been given. It works only while [`run`](Self::run) does.
pub struct VaultSession {
    pub api: VaultApi,
    pub audit: Audit,
    /// Every broker watches this, so it changes only when a token's status does.
    pub statuses: watch::Sender<Vec<TokenStatus>>,
    authenticator: tokio::sync::Mutex<Authenticator>,
    state: Mutex<TokenState>,
    /// Wakes [`run`](Self::run) after a change of state.
    wake: Notify,
    /// Fires after each step of `run`, for the few requests that wait for a login or a verification.
    steps: watch::Sender<()>,
}

struct TokenState {
    tokens: Tokens,
    secrets: SecondaryMap<TokenId, VaultToken>,
    login_error: Option<VaultLoginError>,
    /// How many logins in a row Vault has rejected.
    rejections: u32,
    logins: FailureRun,
}

/// A token in use. The session keeps renewing it, and does not revoke it, until this is dropped.
pub struct HeldToken {
    pub session: Arc<VaultSession>,
    /// The token's status when it was taken.
    pub status: TokenStatus,
    token: VaultToken,
}

impl VaultSession {
    pub fn new(api: VaultApi, audit: Audit) -> Arc<Self> {
        let tokens = Tokens::new(matches!(api.settings.auth, VaultAuth::Token(_)), fastrand::Rng::new());
        let (secrets, logins) = (SecondaryMap::new(), FailureRun::default());
        Arc::new(Self {
            api,
            audit,
            statuses: watch::Sender::default(),
            authenticator: tokio::sync::Mutex::default(),
            state: Mutex::new(TokenState { tokens, secrets, login_error: None, rejections: 0, logins }),
            wake: Notify::new(),
            steps: watch::Sender::default(),
        })
    }

    pub fn stop(&self) {
        self.update(|state, _| state.tokens.handle_stop());
    }

    pub async fn run(self: Arc<Self>) {
        let mut requests = JoinSet::new();
        while let Some(wake_at) = self.step(&mut requests) {
            tokio::select! {
                () = self.wake.notified() => {}
                () = clock::sleep_until(wake_at) => {}
                // A task that panicked would never report back, so the session must not outlive it.
                Some(ended) = requests.join_next() => {
                    if let Err(Ok(panic)) = ended.map_err(JoinError::try_into_panic) {
                        std::panic::resume_unwind(panic);
                    }
                }
            }
        }
        requests.join_all().await;
    }

    /// Starts everything that is due. Returns when to wake next, or `None` once the session has finished.
    fn step(self: &Arc<Self>, requests: &mut JoinSet<()>) -> Option<Option<Instant>> {
        let now = Instant::now();
        let mut state = self.state.lock();
        while let Some(action) = state.tokens.poll_action(now) {
            match action {
                TokenAction::Login => drop(requests.spawn(self.clone().log_in())),
                TokenAction::Renew(id, _) | TokenAction::Verify(id) => {
                    requests.spawn(self.clone().check_token(state.secrets.get(id).cloned(), action));
                }
                TokenAction::Retire(id) if !self.is_supplied() => {
                    if let Some(token) = state.secrets.remove(id) {
                        requests.spawn(self.clone().revoke(token.secret));
                    }
                }
                TokenAction::Retire(id) | TokenAction::Forget(id) => drop(state.secrets.remove(id)),
            }
        }
        let statuses = state.tokens.statuses(now);
        if *self.statuses.borrow() != statuses {
            self.statuses.send_replace(statuses);
        }
        self.steps.send_replace(());
        (!state.tokens.is_finished()).then(|| state.tokens.next_wake(now))
    }

    /// Whether the operator supplies the token, which is then not ours to revoke.
    fn is_supplied(&self) -> bool {
        matches!(self.api.settings.auth, VaultAuth::Token(_))
    }

    async fn log_in(self: Arc<Self>) {
        let current = self.hold_newest().map(|held| held.token.secret.clone());
        let outcome = self.authenticator.lock().await.attempt(&self.api, current).await;
        self.update(|state, now| match outcome {
            Ok(Some(issued)) => {
                let ttl_seconds = issued.lifetime.as_ref().map(|lifetime| lifetime.ttl.as_secs());
                info!(vault = self.api.settings.name, ttl_seconds, "logged in to Vault");
                let id = state.tokens.handle_login(issued.lifetime, now);
                state.secrets.insert(id, issued.token);
                (state.login_error, state.rejections) = (None, 0);
                state.logins.succeed();
            }
            Ok(None) => {
                state.logins.succeed();
                state.tokens.handle_login_failed(now);
            }
            Err(error) => {
                state.rejections = if error.is_rejection { state.rejections.saturating_add(1) } else { 0 };
                if state.login_error.as_ref() != Some(&error) {
                    warn!(vault = self.api.settings.name, error = error.text, "Vault login failed");
                }
                state.logins.fail(error.text.clone(), now);
                state.login_error = Some(error);
                state.tokens.handle_login_failed(now);
            }
        });
    }

    async fn check_token(self: Arc<Self>, token: Option<VaultToken>, action: TokenAction) {
        let status = match &token {
            Some(token) => self.query_status(token, action).await,
            None => TtlStatus::Gone,
        };
        if status == TtlStatus::Gone {
            warn!(vault = self.api.settings.name, "a Vault token in use was revoked");
        }
        self.update(|state, _| state.tokens.handle_status(action, status));
    }

    /// A token's end ends its leases, so the token counts as gone only after two denials in a row.
    async fn query_status(&self, token: &VaultToken, action: TokenAction) -> TtlStatus {
        let mut outcome = self.renew_or_look_up(token, action).await;
        if outcome.as_ref().is_err_and(|error| token.may_be_gone_after(error)) {
            tokio::time::sleep(STANDBY_LAG).await;
            outcome = self.renew_or_look_up(token, action).await;
        }
        match (outcome, action) {
            (Ok(VaultResponse { auth: None, .. }), TokenAction::Renew(..)) => TtlStatus::Unavailable,
            (Ok(response), _) => {
                TtlStatus::Remaining(Duration::from_secs(response.auth.map_or(0, |auth| auth.lease_duration).into()))
            }
            (Err(error), _) if error.is_invalid_token() => TtlStatus::Gone,
            // A policy may forbid a renewal. That is declined below, which leads to a verification.
            (Err(error), TokenAction::Verify(_)) if token.may_be_gone_after(&error) => TtlStatus::Gone,
            (Err(error), _) if matches!(error.vault_status(), Some(400 | 403 | 404)) => TtlStatus::Declined,
            (Err(_), _) => TtlStatus::Unavailable,
        }
    }

    async fn renew_or_look_up(&self, token: &VaultToken, action: TokenAction) -> VaultResult {
        let (api, secret) = (&self.api, Some(&token.secret));
        let TokenAction::Renew(_, ttl) = action else {
            let permit = api.limiter.acquire(Lane::Login).await;
            return api.send(&permit, secret, VaultOperation::TOKEN_LOOKUP, LookupTokenSelfRequest {}).await;
        };
        // vaultrs's renewal would send the increment as a string, which Vault's audit log shows only as a hash.
        let endpoint = JsonEndpoint("auth/token/renew-self", Some(json!({ "increment": ttl.as_secs() })));
        api.send(&api.limiter.acquire(Lane::Renewal).await, secret, VaultOperation::TOKEN_RENEW, endpoint).await
    }

    /// Ignores a failure: a token that is left expires by itself, and a batch token cannot be revoked.
    async fn revoke(self: Arc<Self>, secret: SecretString) {
        let permit = self.api.limiter.acquire(Lane::Revocation).await;
        self.api.send(&permit, Some(&secret), VaultOperation::TOKEN_REVOKE, RevokeTokenSelfRequest {}).await.ok();
    }

    fn update(&self, change: impl FnOnce(&mut TokenState, Instant)) {
        change(&mut self.state.lock(), Instant::now());
        self.wake.notify_one();
    }

    fn hold_newest(self: &Arc<Self>) -> Option<HeldToken> {
        let mut state = self.state.lock();
        let now = Instant::now();
        let id = state.tokens.hold_newest(now)?;
        let status = state.tokens.status(id, now)?;
        Some(HeldToken { session: self.clone(), token: state.secrets.get(id)?.clone(), status })
    }

    /// Returns the newest token. It waits for a login that is under way, but not for one that has failed.
    pub async fn token(self: &Arc<Self>) -> Result<HeldToken, CredentialError> {
        self.wait_for(|| self.hold_newest().map(Ok).or_else(|| self.login_error().map(Err)))
            .await
            .unwrap_or_else(|| Err(CredentialError::Unavailable("Vault has not answered the login".into())))
    }

    /// Returns the error of the last login, if logins keep failing.
    pub fn login_trouble(&self) -> Option<String> {
        self.state.lock().logins.error().map(str::to_owned)
    }

    fn login_error(&self) -> Option<CredentialError> {
        let state = self.state.lock();
        let text = state.login_error.as_ref()?.text.clone();
        let limit = if self.is_supplied() { MAX_TOKEN_REJECTIONS } else { MAX_LOGIN_REJECTIONS };
        let kind = if state.rejections >= limit { CredentialError::Withdrawn } else { CredentialError::Unavailable };
        Some(kind(text))
    }

    /// Handles a 403. It returns once the token has been verified, and replaced if that might help, or with `None`
    /// after a timeout.
    pub async fn investigate_denial(&self, token: &HeldToken) -> Option<()> {
        self.update(|state, now| state.tokens.handle_denied(token.status.id, now));
        self.wait_for(|| (!self.state.lock().tokens.is_investigating(Instant::now())).then_some(())).await
    }

    /// Checks `condition` after each step of `run`, for up to twice the request timeout.
    async fn wait_for<T>(&self, mut condition: impl FnMut() -> Option<T>) -> Option<T> {
        let (mut steps, deadline) = (self.steps.subscribe(), Instant::now() + self.api.settings.timeout * 2);
        loop {
            if let Some(outcome) = condition() {
                return Some(outcome);
            }
            tokio::time::timeout_at(deadline.into(), steps.changed()).await.ok()?.ok()?;
        }
    }

    pub fn report(&self, scrape: &mut Scrape) {
        let newest = self.statuses.borrow().iter().find(|token| token.is_newest && !token.is_revoked).cloned();
        let left = |lifetime: Lifetime| lifetime.ends_at.saturating_duration_since(Instant::now()).as_secs_f64();
        let left = newest.map_or(0.0, |token| token.lifetime.map_or(f64::INFINITY, left));
        let labels = Vec::from_iter(self.api.settings.name.as_deref().map(|name| ("vault", name)));
        scrape.gauge(
            "vault_token_ttl_seconds",
            "Time until the newest Vault token ends unless renewed.",
            &labels,
            left,
        );
        self.api.report(scrape, &labels);
    }
}

impl HeldToken {
    /// Sends one request with this token.
    pub async fn send(&self, permit: &RequestPermit<'_>, kind: VaultOperation, endpoint: impl Endpoint) -> VaultResult {
        self.session.api.send(permit, Some(&self.token.secret), kind, endpoint).await
    }

    /// Has the token verified if `error` could mean that it is gone.
    pub fn verify_after(&self, error: &VaultError) {
        if self.token.may_be_gone_after(error) {
            self.session.update(|state, _| state.tokens.request_verification(self.status.id));
        }
    }

    pub fn current_status(&self) -> TokenStatus {
        self.session.state.lock().tokens.status(self.status.id, Instant::now()).unwrap_or_else(|| self.status.clone())
    }
}

impl Drop for HeldToken {
    fn drop(&mut self) {
        self.session.update(|state, _| state.tokens.handle_release(self.status.id));
    }
}
