//! Keeps clients' passwords and our certificate in step with their sources.

use std::{io, sync::Arc, time::Duration};

use tokio::time::sleep;
use tracing::{info, warn};

use crate::{
    config::PasswordSource,
    credentials::{CredentialError, vault::Vault},
    postgres::{Door, Password, User},
    text,
};

const FILE_INTERVAL: Duration = Duration::from_secs(2);

pub async fn read_password(source: &PasswordSource, vault: Option<&Arc<Vault>>) -> Result<Password, CredentialError> {
    let unusable = |problem: &str| CredentialError::Unavailable(problem.to_owned());
    match source {
        PasswordSource::Given(password) => Ok(password.clone()),
        PasswordSource::File(path) => match text::read(path) {
            Ok(text) => Password::parse(&text).map_err(unusable),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Err(CredentialError::Withdrawn(error.to_string())),
            Err(error) => Err(unusable(&error.to_string())),
        },
        PasswordSource::Vault { path, field, .. } => {
            let secret = vault.ok_or_else(|| unusable("there is no Vault"))?.read(path).await?;
            if let Some(lease) = secret.lease {
                lease.give_back().await;
                return Err(unusable(&format!("{path} makes a new secret at each read; give a KV path")));
            }
            let missing = || CredentialError::Withdrawn(format!("{path} has no text in the field `{field}`"));
            Password::parse(secret.fields.get(field).and_then(|value| value.as_str()).ok_or_else(missing)?)
                .map_err(unusable)
        }
    }
}

pub async fn follow_password(user: Arc<User>, source: PasswordSource, overlap: Duration, vault: Option<Arc<Vault>>) {
    let (mut known, mut logged) = (None, None);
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
