//! A client's login, from its first byte to its first ReadyForQuery.
//!
//! [`read_first_request`] negotiates TLS and reads the [`Startup`] packet. [`admit`] asks for a password in the way
//! that the frontend chooses, and makes an [`Admitted`] client of it. [`Admitted::greet`] then sends the parameters that a direct
//! connection would get, and makes the session that the relay works with.

mod first_request;
pub(super) mod oauth;
pub(super) mod scram;
pub(super) mod startup;

use std::sync::Arc;

pub use first_request::{FirstRequest, read_first_request};
use pgwire::messages::startup::Authentication;
use startup::Startup;

use super::{
    PgPool,
    backend::Replication,
    peers::draw_pid,
    state::StatementTextStore,
    tracker::ClientSession,
    wire::{self, Fields, PgError, Violation, sqlstate, write},
};
use crate::{
    credentials::ScramKeys,
    frontend::{
        self, Attempt, Authenticated, Challenge, Frontend, Login, NewClient, Registration, Rejection,
        jwt::MAX_TOKEN_BYTES, scram::random,
    },
    net::{Link, tls::TlsInfo},
};

/// This is PostgreSQL's own limit for SASL messages.
const MAX_AUTH_MESSAGE_BYTES: usize = 1024;
const USUAL_GREETING_BYTES: usize = 768;

/// A client that has been let in, and has not been greeted yet.
pub struct Admitted {
    /// `None` for the console.
    pub pool: Option<Arc<PgPool>>,
    pub registration: Registration,
    pub startup: Box<Startup>,
    cancel_secret: Vec<u8>,
}

/// What [`admit`] adds to a startup packet.
pub struct Admission {
    pool: Option<Arc<PgPool>>,
    registration: Registration,
    cancel_secret: Vec<u8>,
}

/// A [`Rejection`] in PostgreSQL's terms.
pub struct LoginError {
    pub reason: &'static str,
    pub error: PgError,
}

impl LoginError {
    /// Whether the client has left. It was a health check or a port scan, or psql going off to ask for a password.
    pub fn is_departure(&self) -> bool {
        self.error.code == sqlstate::CONNECTION_FAILURE
    }
}

impl From<Rejection> for LoginError {
    fn from(Rejection { reason, error }: Rejection) -> Self {
        Self { reason, error: error.into() }
    }
}

impl<Cause: Into<PgError>> From<Cause> for LoginError {
    fn from(cause: Cause) -> Self {
        Self { reason: "protocol", error: cause.into() }
    }
}

pub async fn admit(
    frontend: &Frontend,
    link: &mut Link,
    attempt: &Attempt<'_>,
    startup: &Startup,
) -> Result<Admission, LoginError> {
    let login = Login::start::<PgPool>(frontend, attempt)?;
    startup.negotiate(&mut link.outbox);
    let user = match login.needs_authentication() {
        true => Some(Box::pin(authenticate(&login, link, &startup.user, attempt.tls)).await?),
        false => None,
    };
    link.outbox.reserve(USUAL_GREETING_BYTES);
    link.outbox.extend_from_slice(write::AUTHENTICATION_OK);

    if startup.replication.is_some() && user.as_ref().is_some_and(|known| !known.grants.user.rules.may_replicate) {
        let name = String::from_utf8_lossy(&startup.user);
        let text = format!("permission denied to start WAL sender: user \"{name}\" has replication = false");
        return Err(LoginError { reason: "replication", error: PgError::new(sqlstate::INSUFFICIENT_PRIVILEGE, text) });
    }
    let cancel_secret = frontend.clients.draw_cancel_secret(startup.cancel_secret_length())?;
    let client = NewClient {
        local: link.stream.local_address(),
        tls: link.stream.describe_tls(),
        is_replication: startup.replication.is_some(),
        cancel_secret: &cancel_secret,
        draw_pid: &draw_pid,
    };
    let (registration, pool) = login.admit(user.as_ref(), client).map_err(|mut rejection| {
        if rejection.reason == "database" && startup.replication == Some(Replication::Physical) {
            rejection.error.text += "; physical replication too must name a pool, with dbname";
        }
        rejection
    })?;
    Ok(Admission { pool, registration, cancel_secret })
}

/// Whatever is wrong, the client goes through the same exchange and gets the same error.
async fn authenticate<'l>(
    login: &'l Login<'l>,
    link: &mut Link,
    name: &'l [u8],
    tls: Option<&TlsInfo>,
) -> Result<Authenticated<'l>, LoginError> {
    let mut authentication = frontend::Authentication::begin(login, name, link.stream.peer_uid()).await?;
    let mut keys = None;
    let is_right = match authentication.challenge {
        Challenge::None => true,
        Challenge::Scram => {
            keys = run_scram(&authentication, link, tls.and_then(|tls| tls.binding.as_deref())).await?;
            keys.is_some()
        }
        Challenge::Md5 => {
            let salt = random()?;
            write::encode(&mut link.outbox, Authentication::MD5Password(salt.into()));
            authentication.check_md5(salt, Fields(&password_message(link).await?).text()?).await
        }
        Challenge::Text => {
            write::encode(&mut link.outbox, Authentication::CleartextPassword);
            let text = String::from_utf8(Fields(&password_message(link).await?).text()?.to_vec());
            authentication.check_text(text.unwrap_or_default()).await?
        }
        Challenge::Token => {
            write::encode(&mut link.outbox, Authentication::CleartextPassword);
            authentication.check_token(Fields(&token_message(link).await?).text()?).await?
        }
        Challenge::Bearer => run_oauth(&mut authentication, link).await?,
    };
    Ok(authentication.finish(is_right, keys).await?)
}

/// Returns the client's keys if it gets in.
async fn run_scram(
    authentication: &frontend::Authentication<'_>,
    link: &mut Link,
    binding: Option<&[u8]>,
) -> Result<Option<ScramKeys>, PgError> {
    let verifiers = authentication.hashes.each_ref().map(|hashes| &hashes.scram);
    write::encode(&mut link.outbox, Authentication::SASL(scram::mechanisms(binding.is_some())));
    let exchange =
        scram::ServerExchange::begin(&password_message(link).await?, binding, verifiers[0], &random::<18>()?)?;
    write::encode(&mut link.outbox, Authentication::SASLContinue(exchange.server_first.clone().into()));
    let proved = exchange.finish(&password_message(link).await?, verifiers)?.filter(|_| authentication.may_succeed());
    Ok(proved.map(|(last, keys)| {
        write::encode(&mut link.outbox, Authentication::SASLFinal(last.into()));
        keys
    }))
}

/// Returns whether the token is good.
async fn run_oauth(authentication: &mut frontend::Authentication<'_>, link: &mut Link) -> Result<bool, LoginError> {
    write::encode(&mut link.outbox, Authentication::SASL(vec![oauth::MECHANISM.into()]));
    let message = token_message(link).await?;
    let token = oauth::token_in(&message)?;
    if !token.is_empty() && authentication.check_token(token.as_bytes()).await? {
        return Ok(true);
    }
    write::encode(&mut link.outbox, Authentication::SASLContinue(oauth::refusal(authentication.token_rules()).into()));
    // The client only confirms the answer. If it leaves instead, its bad token must still be reported.
    password_message(link).await.ok();
    if token.is_empty() {
        // libpq starts each login so, and comes back with a token. That is no refusal.
        PgError::new(sqlstate::INVALID_AUTHORIZATION, "an OAuth token is required").write_fatal(&mut link.outbox);
        link.hang_up().await;
        return Err(PgError::new(sqlstate::CONNECTION_FAILURE, "the client has gone for a token").into());
    }
    Ok(false)
}

async fn password_message(link: &mut Link) -> Result<Vec<u8>, PgError> {
    auth_message(link, MAX_AUTH_MESSAGE_BYTES).await
}

async fn token_message(link: &mut Link) -> Result<Vec<u8>, PgError> {
    auth_message(link, MAX_TOKEN_BYTES + MAX_AUTH_MESSAGE_BYTES).await.map_err(|error| PgError {
        text: format!("{}; expected a token of at most {MAX_TOKEN_BYTES} bytes", error.text),
        ..error
    })
}

async fn auth_message(link: &mut Link, max_bytes: usize) -> Result<Vec<u8>, PgError> {
    match wire::receive(link, max_bytes).await? {
        (b'p', body) => Ok(body),
        _ => Err(Violation("expected a SASL response or a password").into()),
    }
}

impl Admitted {
    pub fn new(Admission { pool, registration, cancel_secret }: Admission, startup: Box<Startup>) -> Self {
        Self { pool, registration, startup, cancel_secret }
    }

    pub async fn greet(
        &mut self,
        pool: &PgPool,
        link: &mut Link,
        texts: &Arc<StatementTextStore>,
    ) -> Result<ClientSession, PgError> {
        let (asked, client) = (std::mem::take(&mut self.startup.settings), &self.registration);
        let greeting = if self.startup.is_health_check && asked.len() == 1 {
            pool.greeting_for_health_check(asked)
        } else {
            pool.backends.prove_login(&client.borrower).await.map_err(|error| PgError::from(&*error))?;
            pool.backends.await_defaults().await;
            if let Some(replicas) = pool.replicas.get() {
                Box::pin(replicas.await_first_look()).await;
            }
            pool.greeting_for(&asked, &client.borrower).await?
        };
        self.announce(&greeting.announcement, link);
        let (id, user_id) = (client.borrower.id, client.user_id);
        let mut session = ClientSession::new(id, user_id, greeting.settings, greeting.parameters, texts.clone());
        session.pid = client.pid;
        Ok(session)
    }

    /// Writes the end of the login: the parameters, the cancel key and ReadyForQuery.
    pub fn announce(&self, parameters: &[u8], link: &mut Link) {
        link.outbox.extend_from_slice(parameters);
        write::message(&mut link.outbox, b'K', &[&self.registration.pid.to_be_bytes(), &self.cancel_secret]);
        write::ready(&mut link.outbox, b'I');
    }
}
