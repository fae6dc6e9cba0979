//! Getting a token, by each method.

use std::time::{Duration, Instant};

use secrecy::{ExposeSecret, SecretString};
use serde_json::{Value, json};

use super::{
    Auth, SecretText,
    api::{Api, Operation, Request},
    pauses::Lane,
    reply::Failure,
};
use crate::credentials::lifetime::Lifetime;

/// Vault locks an AppRole after five failures within 15 minutes, and that locks out every instance.
const SECRET_ID_RETRIES: [Duration; 2] = [Duration::from_secs(10), Duration::from_secs(16 * 60)];
/// Vault rounds a token's remaining time to the nearest second.
const TTL_ROUNDING: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub struct Token {
    pub secret: SecretString,
    /// Its policies let it look itself up, so a 403 on that means that it is gone.
    pub may_look_itself_up: bool,
}

pub struct Issued {
    pub token: Token,
    /// `None` for a token that never ends.
    pub life: Option<Lifetime>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct LoginError {
    /// Vault answered, and said no.
    pub is_rejection: bool,
    pub text: String,
}

impl Token {
    /// Whether this answer to a request with the token could mean that the token is gone.
    pub fn is_put_in_doubt_by(&self, failure: &Failure) -> bool {
        failure.names_invalid_token() || failure.verdict() == Some(403) && self.may_look_itself_up
    }
}

impl From<Failure> for LoginError {
    fn from(failure: Failure) -> Self {
        let is_rejection = matches!(failure.verdict(), Some(400 | 401 | 403 | 404));
        Self { is_rejection, text: format!("cannot log in to Vault: {failure}") }
    }
}

impl From<std::io::Error> for LoginError {
    fn from(error: std::io::Error) -> Self {
        Self { is_rejection: false, text: format!("cannot log in to Vault: {error}") }
    }
}

/// What one login must remember for the next.
#[derive(Default)]
pub struct Login {
    /// A wrapping token, and the secret-id that it gave: it unwraps only once.
    unwrapped: Option<(SecretString, SecretString)>,
    rejected: Option<Rejected>,
}

struct Rejected {
    secret_id: SecretString,
    times: usize,
    retry_at: Instant,
    error: LoginError,
}

fn same(a: &SecretString, b: &SecretString) -> bool {
    a.expose_secret() == b.expose_secret()
}

impl Login {
    /// `None` if the operator's token is still `current`.
    pub async fn attempt(&mut self, api: &Api, current: Option<SecretString>) -> Result<Option<Issued>, LoginError> {
        let auth = &api.settings().auth;
        if let Auth::Token(text) = auth
            && let Some(current) = current
            && same(&current, &text.read()?)
        {
            return Ok(None);
        }
        api.reload_certificates()?;
        let issued = match auth {
            Auth::Token(text) => look_up(api, text.read()?).await,
            Auth::AppRole { mount, role_id, secret_id: None, .. } => {
                log_in(api, mount, json!({ "role_id": role_id.read()?.expose_secret() })).await
            }
            Auth::AppRole { mount, role_id, secret_id: Some(secret_id), wrapped } => {
                self.with_secret_id(api, mount, role_id, secret_id.read()?, *wrapped).await
            }
            Auth::Jwt { mount, role, jwt } => {
                let body = json!({ "role": role.as_deref().unwrap_or_default(), "jwt": jwt.read()?.expose_secret() });
                log_in(api, mount, body).await
            }
            Auth::Certificate { mount, name } => {
                log_in(api, mount, json!({ "name": name.as_deref().unwrap_or_default() })).await
            }
        };
        issued.map(Some)
    }

    async fn with_secret_id(
        &mut self,
        api: &Api,
        mount: &str,
        role_id: &SecretText,
        given: SecretString,
        wrapped: bool,
    ) -> Result<Issued, LoginError> {
        self.rejected.take_if(|rejected| !same(&rejected.secret_id, &given));
        if let Some(rejected) = self.rejected.as_ref().filter(|rejected| Instant::now() < rejected.retry_at) {
            return Err(rejected.error.clone());
        }
        let outcome = async {
            let secret_id = if wrapped { self.unwrap(api, &given).await? } else { given.clone() };
            let body = json!({ "role_id": role_id.read()?.expose_secret(), "secret_id": secret_id.expose_secret() });
            log_in(api, mount, body).await
        };
        let outcome = outcome.await;
        match &outcome {
            Ok(_) => self.rejected = None,
            Err(error) if error.is_rejection => {
                let times = self.rejected.as_ref().map_or(0, |rejected| rejected.times + 1);
                let retry_at = Instant::now() + SECRET_ID_RETRIES[times.min(SECRET_ID_RETRIES.len() - 1)];
                self.rejected = Some(Rejected { secret_id: given, times, retry_at, error: error.clone() });
            }
            Err(_) => {}
        }
        outcome
    }

    async fn unwrap(&mut self, api: &Api, wrapping: &SecretString) -> Result<SecretString, LoginError> {
        if let Some((_, secret_id)) = self.unwrapped.as_ref().filter(|(known, _)| same(known, wrapping)) {
            return Ok(secret_id.clone());
        }
        let request = Request { operation: Operation::Unwrap, path: "sys/wrapping/unwrap", body: Some(json!({})) };
        let reply = api.call(Lane::Login, Some(wrapping), request).await?;
        let Some(secret_id) = reply.field("secret_id").as_str().map(SecretString::from) else {
            return Err(LoginError { is_rejection: true, text: "the Vault wrapping token held no secret-id".into() });
        };
        self.unwrapped = Some((wrapping.clone(), secret_id.clone()));
        Ok(secret_id)
    }
}

async fn log_in(api: &Api, mount: &str, body: Value) -> Result<Issued, LoginError> {
    let slot = api.gate.enter(Lane::Login).await;
    let began = Instant::now();
    let request = Request { operation: Operation::Login, path: &format!("auth/{mount}/login"), body: Some(body) };
    let Some(auth) = api.send(&slot, None, request).await?.auth else {
        return Err(LoginError { is_rejection: true, text: "the Vault login gave no token".into() });
    };
    refuse_limited_uses(auth.num_uses)?;
    let ttl = Duration::from_secs(auth.lease_duration.into());
    let life = (!ttl.is_zero()).then(|| Lifetime::new(ttl, began + ttl, auth.renewable));
    let may_look_itself_up = auth.policies.iter().flatten().any(|policy| policy == "default");
    Ok(Issued { token: Token { secret: SecretText::Given(auth.client_token).read()?, may_look_itself_up }, life })
}

async fn look_up(api: &Api, secret: SecretString) -> Result<Issued, LoginError> {
    let slot = api.gate.enter(Lane::Login).await;
    let began = Instant::now();
    let request = Request { operation: Operation::TokenLookup, path: "auth/token/lookup-self", body: None };
    let reply = api.send(&slot, Some(&secret), request).await?;
    refuse_limited_uses(reply.field("num_uses").as_u64().unwrap_or(0))?;
    let seconds = |name| {
        let seconds = reply.field(name).as_u64().and_then(|seconds| u32::try_from(seconds).ok());
        Duration::from_secs(seconds.unwrap_or(0).into())
    };
    let life = (!reply.field("expire_time").is_null()).then(|| {
        let left = seconds("ttl").saturating_sub(TTL_ROUNDING);
        let ttl = seconds("creation_ttl").max(Duration::from_secs(1));
        Lifetime::new(ttl, began + left, reply.field("renewable") == true)
    });
    Ok(Issued { token: Token { secret, may_look_itself_up: true }, life })
}

/// Watching a lease spends a use at each look, and the last use revokes the token and its leases.
fn refuse_limited_uses(uses: u64) -> Result<(), LoginError> {
    let text = "the Vault token may be used only a few times; set num_uses or token_num_uses to 0";
    if uses == 0 { Ok(()) } else { Err(LoginError { is_rejection: true, text: text.into() }) }
}
