//! Keeps clients' passwords and our certificate in step with their sources.

use std::{io, sync::Arc, time::Duration};

use tokio::{runtime::Handle, time::sleep};
use tokio_util::task::AbortOnDropHandle;
use tracing::{info, warn};

use crate::{
    config::PasswordSource,
    credentials::{CredentialError, vault::Vault},
    postgres::{Door, Password, User},
    text,
};

const FILE_INTERVAL: Duration = Duration::from_secs(2);

/// Keeps one user's password in step with its source, until it is dropped.
pub struct Follower {
    source: PasswordSource,
    overlap: Duration,
    _task: AbortOnDropHandle<()>,
}

impl Follower {
    /// A password that needs no Vault is in force when this returns.
    pub fn start(
        user: Arc<User>,
        source: PasswordSource,
        overlap: Duration,
        before: Option<&Self>,
        vault: Option<Arc<Vault>>,
        control: &Handle,
    ) -> Self {
        let known = read_at_once(&source).ok().inspect(|password| user.set_password(password, overlap));
        if known.is_none() && before.is_some_and(|before| before.source != source) {
            // The password of a source that the config has dropped must not wait for the new one to answer.
            user.retire_password(overlap);
        }
        let task = control.spawn(follow_password(user, source.clone(), known, overlap, vault));
        Self { source, overlap, _task: AbortOnDropHandle::new(task) }
    }

    /// Never so for a file, so that a reload puts what it holds in force at once.
    pub fn is_for(&self, source: &PasswordSource, overlap: Duration) -> bool {
        (&self.source, self.overlap) == (source, overlap) && !matches!(source, PasswordSource::File(_))
    }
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
    let (PasswordSource::Vault { path, field, .. }, Some(vault)) = (source, vault) else { return read_at_once(source) };
    let secret = vault.read(path).await?;
    if let Some(lease) = secret.lease {
        lease.give_back().await;
        return Err(unusable(&format!("{path} makes a new secret at each read; give a KV path")));
    }
    let missing = || CredentialError::Withdrawn(format!("{path} has no text in the field `{field}`"));
    Password::parse(secret.fields.get(field).and_then(|value| value.as_str()).ok_or_else(missing)?).map_err(unusable)
}

async fn follow_password(
    user: Arc<User>,
    source: PasswordSource,
    mut known: Option<Password>,
    overlap: Duration,
    vault: Option<Arc<Vault>>,
) {
    let mut logged = None;
    loop {
        let outcome = read_password(&source, vault.as_ref()).await;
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
            PasswordSource::Vault { refresh, .. } if known.is_some() => sleep(refresh).await,
            PasswordSource::Vault { refresh, .. } => sleep(refresh.min(FILE_INTERVAL)).await,
            PasswordSource::File(_) => sleep(FILE_INTERVAL).await,
        }
    }
}

/// Compares contents, since Kubernetes swaps a symlink and leaves the file's own times alone.
pub async fn follow_certificates(door: Arc<Door>) {
    let Some(acceptor) = &door.tls else { return };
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
