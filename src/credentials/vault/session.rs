//! The process's Vault login: drives [`Tokens`], and lends the newest token to requests.

use std::{
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use secrecy::SecretString;
use serde_json::json;
use slotmap::SecondaryMap;
use tokio::sync::{Notify, watch};
use tokio_util::task::TaskTracker;
use tracing::{info, warn};

use super::{
    Auth, Settings,
    api::{Api, Request},
    login::{Login, LoginError},
};
use crate::{
    clock,
    credentials::{
        CredentialError,
        lifetime::Answer,
        tokens::{Action, TokenId, TokenStanding, Tokens},
    },
    telemetry::Scrape,
};

/// A Kubernetes login can be refused for a moment, so one rejection does not withdraw every secret.
const REJECTIONS_BELIEVED: u32 = 3;

/// Shared by every pool. It works only while [`run`](Self::run) does.
pub struct Vault {
    pub(super) api: Api,
    login: tokio::sync::Mutex<Login>,
    state: Mutex<State>,
    attention: Notify,
    standings: watch::Sender<Vec<TokenStanding>>,
}

struct State {
    tokens: Tokens,
    secrets: SecondaryMap<TokenId, SecretString>,
    failure: Option<LoginError>,
    rejections: u32,
}

/// Keeps a token renewed and unrevoked.
pub(super) struct HeldToken {
    pub vault: Arc<Vault>,
    pub secret: SecretString,
    pub standing: TokenStanding,
}

impl Vault {
    pub fn new(settings: Settings) -> io::Result<Arc<Self>> {
        let tokens = Tokens::new(matches!(settings.auth, Auth::Token(_)), fastrand::Rng::new());
        Ok(Arc::new(Self {
            api: Api::new(settings)?,
            login: tokio::sync::Mutex::default(),
            state: Mutex::new(State { tokens, secrets: SecondaryMap::new(), failure: None, rejections: 0 }),
            attention: Notify::new(),
            standings: watch::Sender::new(Vec::new()),
        }))
    }

    pub(in crate::credentials) fn standings(&self) -> watch::Receiver<Vec<TokenStanding>> {
        self.standings.subscribe()
    }

    /// Makes [`run`](Self::run) revoke our tokens once no lease needs them, and then return.
    pub fn stop(&self) {
        self.update(|state, _| state.tokens.handle_stop());
    }

    pub async fn run(self: Arc<Self>) {
        let requests = TaskTracker::new();
        while let Some(wake) = self.turn(&requests) {
            tokio::select! {
                () = self.attention.notified() => {}
                () = clock::sleep_until(wake) => {}
            }
        }
        requests.close();
        requests.wait().await;
    }

    fn turn(self: &Arc<Self>, requests: &TaskTracker) -> Option<Option<Instant>> {
        let now = Instant::now();
        let mut state = self.state.lock();
        while let Some(action) = state.tokens.poll_action(now) {
            match action {
                Action::Login => drop(requests.spawn(self.clone().log_in())),
                Action::Renew(id, _) | Action::Verify(id) => {
                    requests.spawn(self.clone().tend(state.secrets.get(id).cloned(), action));
                }
                Action::Discard { id, alive } => {
                    if let Some(secret) = state.secrets.remove(id).filter(|_| alive && !self.is_supplied()) {
                        requests.spawn(self.clone().revoke(secret));
                    }
                }
            }
        }
        self.standings.send_replace(state.tokens.standings());
        (!state.tokens.is_finished()).then(|| state.tokens.next_wake(now))
    }

    fn is_supplied(&self) -> bool {
        matches!(self.api.settings().auth, Auth::Token(_))
    }

    async fn log_in(self: Arc<Self>) {
        let current = self.hold_newest().map(|held| held.secret.clone());
        let outcome = self.login.lock().await.attempt(&self.api, current).await;
        self.update(|state, now| match outcome {
            Ok(Some(issued)) => {
                info!(ttl_seconds = issued.life.as_ref().map(|life| life.ttl.as_secs()), "logged in to Vault");
                let id = state.tokens.handle_login(issued.life, now);
                state.secrets.insert(id, issued.token);
                (state.failure, state.rejections) = (None, 0);
            }
            Ok(None) => state.tokens.handle_login_failed(now),
            Err(error) => {
                state.rejections = if error.is_rejection { state.rejections.saturating_add(1) } else { 0 };
                if state.failure.as_ref() != Some(&error) {
                    warn!(error = error.text, "Vault login failed");
                }
                state.failure = Some(error);
                state.tokens.handle_login_failed(now);
            }
        });
    }

    async fn tend(self: Arc<Self>, secret: Option<SecretString>, action: Action) {
        let request = match action {
            Action::Renew(_, ttl) => {
                let body = Some(json!({ "increment": ttl.as_secs() }));
                Request { operation: "token_renew", path: "auth/token/renew-self", body }
            }
            _ => Request { operation: "token_lookup", path: "auth/token/lookup-self", body: None },
        };
        let answer = match self.api.call(secret.as_ref(), request).await {
            Ok(reply) => {
                Answer::Remaining(Duration::from_secs(reply.auth.map_or(0, |auth| auth.lease_duration).into()))
            }
            // A token without the `default` policy is denied too, but not as invalid.
            Err(failure) if failure.status == Some(403) && failure.reason.contains("invalid token") => Answer::Gone,
            Err(failure)
                if failure.status == Some(403) && matches!(action, Action::Verify(_)) && self.is_supplied() =>
            {
                Answer::Gone
            }
            Err(failure) if matches!(failure.status, Some(400 | 403 | 404)) => Answer::Declined,
            Err(_) => Answer::Unavailable,
        };
        if answer == Answer::Gone {
            warn!("a Vault token in use was revoked");
        }
        self.update(|state, _| state.tokens.handle_answer(action, answer));
    }

    /// Best effort: a token that is left runs out by itself, and a batch token cannot be revoked.
    async fn revoke(self: Arc<Self>, secret: SecretString) {
        let request = Request { operation: "token_revoke", path: "auth/token/revoke-self", body: Some(json!({})) };
        self.api.call(Some(&secret), request).await.ok();
    }

    fn update(&self, change: impl FnOnce(&mut State, Instant)) {
        change(&mut self.state.lock(), Instant::now());
        self.attention.notify_one();
    }

    fn hold_newest(self: &Arc<Self>) -> Option<HeldToken> {
        let mut state = self.state.lock();
        let id = state.tokens.hold_newest(Instant::now())?;
        let standing = state.tokens.standing(id)?;
        Some(HeldToken { vault: self.clone(), secret: state.secrets.get(id)?.clone(), standing })
    }

    /// The newest token. Waits for a login that is under way, but not for one that has failed.
    pub(super) async fn token(self: &Arc<Self>) -> Result<HeldToken, CredentialError> {
        self.wait_for(|| self.hold_newest().map(Ok).or_else(|| self.login_failure().map(Err)))
            .await
            .unwrap_or_else(|| Err(CredentialError::Unavailable("Vault has not answered the login".into())))
    }

    fn login_failure(&self) -> Option<CredentialError> {
        let state = self.state.lock();
        let text = state.failure.as_ref()?.text.clone();
        let believed = if self.is_supplied() { 1 } else { REJECTIONS_BELIEVED };
        Some(if state.rejections >= believed {
            CredentialError::Withdrawn(text)
        } else {
            CredentialError::Unavailable(text)
        })
    }

    /// Returns once the token has been checked, and replaced if that might help.
    pub(super) async fn look_into_denial(&self, token: &HeldToken) -> Option<()> {
        token.report_denied();
        self.wait_for(|| (!self.state.lock().tokens.is_investigating(Instant::now())).then_some(())).await
    }

    async fn wait_for<T>(&self, mut condition: impl FnMut() -> Option<T>) -> Option<T> {
        let mut changes = self.standings.subscribe();
        let met = async {
            loop {
                match condition() {
                    Some(outcome) => return Some(outcome),
                    None => changes.changed().await.ok()?,
                }
            }
        };
        tokio::time::timeout(self.api.settings().timeout * 2, met).await.ok()?
    }

    pub fn report(&self, scrape: &mut Scrape) {
        let left = match self.standings.borrow().iter().find(|token| token.newest && !token.revoked) {
            Some(TokenStanding { life: Some(life), .. }) => {
                life.ends_at.saturating_duration_since(Instant::now()).as_secs_f64()
            }
            Some(_) => f64::INFINITY,
            None => 0.0,
        };
        scrape.gauge("vault_token_ttl_seconds", "Time until the newest Vault token ends unless renewed.", &[], left);
        self.api.report(scrape);
    }
}

impl HeldToken {
    pub fn report_denied(&self) {
        self.vault.update(|state, now| state.tokens.handle_denied(self.standing.id, now));
    }

    pub fn current_standing(&self) -> TokenStanding {
        self.vault.state.lock().tokens.standing(self.standing.id).unwrap_or_else(|| self.standing.clone())
    }
}

impl Drop for HeldToken {
    fn drop(&mut self) {
        self.vault.update(|state, _| state.tokens.handle_release(self.standing.id));
    }
}
