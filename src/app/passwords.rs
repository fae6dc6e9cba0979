//! Keeps clients' passwords and our certificate in step with their sources.

use std::{io, sync::Arc, time::Duration};

use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;
use tracing::{info, warn};

use super::{read_limiter::ReadLimiter, state::App};
use crate::{
    config::PasswordSource,
    credentials::{
        CredentialError,
        vault::{Vault, VaultSecret},
    },
    frontend::{Frontend, Password, User},
    text,
};

const FILE_INTERVAL: Duration = Duration::from_secs(2);
/// This is the default. With more than a hundred users, the [`ReadLimiter`] stretches it.
const VAULT_INTERVAL: Duration = Duration::from_secs(10);
/// How soon after a read a failed login can cause the next.
const MIN_URGENT_INTERVAL: Duration = Duration::from_secs(2);

/// Keeps one user's password in step with its source, until it is dropped.
pub struct PasswordWatcher {
    source: PasswordSource,
    overlap: Duration,
    vault: Option<Arc<Vault>>,
    _task: AbortOnDropHandle<()>,
}

impl PasswordWatcher {
    /// A password that needs no Vault is in force when this returns.
    pub fn start(user: Arc<User>, source: PasswordSource, overlap: Duration, before: Option<&Self>, app: &App) -> Self {
        let known = read_at_once(&source).ok().inspect(|password| user.set_password(password, overlap));
        if known.is_none() && before.is_some_and(|before| before.source != source) {
            // The password of a source that the config has dropped must not wait for the new one to answer.
            user.retire_password(overlap);
        }
        let (vault, limiter) = (vault_of(&source, app), app.password_reads.clone());
        let watching = watch_password(user, source.clone(), known, overlap, vault.clone(), limiter);
        let task = app.runtimes.control.spawn(app.supervisor.watch(watching));
        Self { source, overlap, vault, _task: AbortOnDropHandle::new(task) }
    }

    /// Whether a reload can keep this watcher. A file's is never kept, so that a reload reads the file at once.
    pub fn is_for(&self, source: &PasswordSource, overlap: Duration, app: &App) -> bool {
        (&self.source, self.overlap, &self.vault) == (source, overlap, &vault_of(source, app))
            && !matches!(source, PasswordSource::File(_))
    }
}

fn vault_of(source: &PasswordSource, app: &App) -> Option<Arc<Vault>> {
    app.vaults.get(source.vault()?)
}

fn unusable(problem: &str) -> CredentialError {
    CredentialError::Unavailable(problem.to_owned())
}

fn read_at_once(source: &PasswordSource) -> Result<Password, CredentialError> {
    match source {
        PasswordSource::Given(password) => Ok(password.clone()),
        PasswordSource::File(path) => match text::read(path) {
            Ok(text) => Password::parse(&text).map_err(unusable),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Err(CredentialError::Withdrawn(error.to_string())),
            Err(error) => Err(unusable(&error.to_string())),
        },
        PasswordSource::Vault { .. } => Err(unusable("there is no Vault")),
    }
}

pub async fn read_password(source: &PasswordSource, vault: Option<&Arc<Vault>>) -> Result<Password, CredentialError> {
    match (source, vault) {
        (PasswordSource::Vault { path, field, .. }, Some(vault)) => {
            password_in(vault.read_in_background(path).await?, path, field).await
        }
        _ => read_at_once(source),
    }
}

async fn password_in(secret: VaultSecret, path: &str, field: &str) -> Result<Password, CredentialError> {
    if let Some(lease) = secret.lease {
        if let Err(error) = lease.revoke().await {
            warn!(error, "cannot revoke a lease");
        }
        return Err(unusable(&format!("{path} makes a new secret at each read; give a KV path")));
    }
    let missing = || CredentialError::Withdrawn(format!("{path} has no text in the field `{field}`"));
    Password::parse(secret.fields.get(field).and_then(|value| value.as_str()).ok_or_else(missing)?).map_err(unusable)
}

async fn watch_password(
    user: Arc<User>,
    source: PasswordSource,
    mut known: Option<Password>,
    overlap: Duration,
    vault: Option<Arc<Vault>>,
    limiter: Arc<ReadLimiter>,
) {
    let (mut logged, mut has_answered) = (None, false);
    loop {
        let outcome = match (&source, &vault) {
            (PasswordSource::Vault { path, field, .. }, Some(vault)) => {
                let secret = vault.read_in_background(path).await;
                has_answered |= !matches!(secret, Err(CredentialError::Unavailable(_)));
                async { password_in(secret?, path, field).await }.await
            }
            _ => read_at_once(&source),
        };
        match &outcome {
            Ok(password) if known.as_ref() == Some(password) => {}
            Ok(password) => {
                user.set_password(password, overlap);
                if known.replace(password.clone()).is_some() {
                    info!(user = user.rules.name, "a user's password has changed");
                }
            }
            Err(CredentialError::Unavailable(_)) => {}
            Err(CredentialError::Withdrawn(_)) => {
                user.withdraw_password();
                known = None;
            }
        }
        let failure = outcome.err();
        if let Some(error) = failure.as_ref().filter(|_| failure != logged) {
            warn!(user = user.rules.name, error = error.to_string(), "cannot read a user's password");
        }
        logged = failure;
        match source {
            PasswordSource::Given(_) => return,
            PasswordSource::Vault { refresh, .. } if has_answered => {
                wait_to_read_again(&user, refresh, known.is_some(), &limiter).await;
            }
            // Readiness waits for the first answer, so only the cap on requests in flight holds this back.
            PasswordSource::Vault { refresh, .. } => sleep(refresh.unwrap_or(VAULT_INTERVAL).min(FILE_INTERVAL)).await,
            PasswordSource::File(_) => sleep(FILE_INTERVAL).await,
        }
    }
}

/// A failed login brings the read forward, since the client may have a password that is newer than ours.
async fn wait_to_read_again(user: &User, refresh: Option<Duration>, is_known: bool, limiter: &ReadLimiter) {
    let routine = async {
        sleep(refresh.unwrap_or(VAULT_INTERVAL)).await;
        if refresh.is_none() {
            limiter.routine_turn().await;
        }
    };
    let while_missing = async {
        sleep(FILE_INTERVAL).await;
        limiter.routine_turn().await;
    };
    let urgent = async {
        sleep(MIN_URGENT_INTERVAL).await;
        user.wrong_password().await;
        limiter.urgent_turn().await;
    };
    tokio::select! {
        () = routine => {}
        () = while_missing, if !is_known => {}
        () = urgent => {}
    }
}

/// Compares contents, since Kubernetes swaps a symlink and leaves the file's own times alone.
pub async fn watch_certificates(frontend: Arc<Frontend>) {
    let Some(acceptor) = &frontend.tls else { return };
    let mut logged = None;
    loop {
        sleep(FILE_INTERVAL).await;
        let outcome = acceptor.reload().map_err(|error| error.to_string());
        match &outcome {
            Ok(true) => info!("the TLS certificates have changed"),
            Err(error) if logged.as_ref() != Some(error) => warn!(error, "keeping the old TLS certificates"),
            _ => {}
        }
        logged = outcome.err();
    }
}
