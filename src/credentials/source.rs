//! The places that credentials are read from.

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use serde_json::{Map, Value};
use tokio::sync::Semaphore;

use super::{
    ClientLogin, Command, Conninfo, CredentialError, LeaseRequest, Syntax,
    vault::{HeldLease, Vault},
};
use crate::text;

/// Where a broker gets credentials. `Fixed` means that the pool's URL holds them. `File` is one file, or a folder
/// with a file for each field.
#[derive(Clone)]
pub enum CredentialSource {
    Fixed,
    File(PathBuf),
    Vault {
        vault: Arc<Vault>,
        path: String,
        pool: String,
    },
    /// The semaphore bounds how many commands of all pools run at once.
    Command(Command, Arc<Semaphore>),
    Client(Arc<ClientLogin>),
}

impl CredentialSource {
    /// Whether it is read in the background too, and not only for each new connection.
    pub(super) fn is_watched(&self) -> bool {
        matches!(self, Self::File(_) | Self::Vault { .. })
    }

    /// Reads the source once and lays its answer over the pool's URL. The lease of an unusable secret is revoked.
    pub async fn read(&self, url: &Conninfo) -> Result<(Conninfo, Option<HeldLease>), CredentialError> {
        let syntax = url.syntax();
        let (secret, lease) = match self {
            Self::Fixed => (Ok(Conninfo::empty(syntax)), None),
            Self::File(path) => {
                let path = path.clone();
                let read = tokio::task::spawn_blocking(move || read_file(syntax, &path)).await;
                (read.map_err(io::Error::from).flatten().map_err(file_error)?, None)
            }
            Self::Vault { vault, path, pool } => {
                let secret = vault.read(path, pool).await?;
                (Conninfo::from_fields(syntax, &secret.fields), secret.lease)
            }
            Self::Command(command, turns) => {
                let failed = |error| CredentialError::Unavailable(format!("{self} failed: {error}"));
                (Conninfo::from_output(syntax, &command.run(turns).await.map_err(failed)?), None)
            }
            Self::Client(login) => (Ok(login.read(syntax)), None),
        };
        let merged = secret.map(|secret| url.overlaid_with(&secret));
        match merged.and_then(|merged| merged.require_complete().map(|()| merged)) {
            Ok(merged) => Ok((merged, lease)),
            Err(error) => {
                if let Some(lease) = lease {
                    lease.send(LeaseRequest::Revoke).await;
                }
                Err(CredentialError::Unavailable(format!("{self} does not hold usable credentials: {error}")))
            }
        }
    }
}

impl std::fmt::Display for CredentialSource {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Fixed => f.write_str("the pool's url"),
            Self::File(path) => write!(f, "the file {}", path.display()),
            Self::Vault { path, .. } => write!(f, "the Vault secret {path}"),
            Self::Command(command, _) => write!(f, "the command {}", command.program.display()),
            Self::Client(_) => f.write_str("the client's login"),
        }
    }
}

/// The outer error is a failure to read, and the inner one is a mistake in what was read.
fn read_file(syntax: &'static Syntax, path: &Path) -> io::Result<Result<Conninfo, super::conninfo::ConninfoError>> {
    if !path.is_dir() {
        return Ok(Conninfo::parse(syntax, &text::read(path)?));
    }
    // Kubernetes updates a mounted Secret by swapping `..data`. Following it once keeps one version's fields together.
    let folder = path.join("..data").canonicalize().unwrap_or_else(|_| path.to_owned());
    let mut fields = Map::new();
    for entry in folder.read_dir().map_err(io::Error::other)? {
        let file = entry?.path();
        if let Some(name) = file.file_name().and_then(|name| name.to_str()).filter(|name| syntax.has_field(name)) {
            // A field that vanishes was swapped away, which is not the secret's deletion.
            fields.insert(name.to_owned(), Value::String(text::read(&file).map_err(io::Error::other)?));
        }
    }
    Ok(Conninfo::from_fields(syntax, &fields))
}

fn file_error(error: io::Error) -> CredentialError {
    match error.kind() {
        io::ErrorKind::NotFound => CredentialError::Withdrawn(error.to_string()),
        _ => CredentialError::Unavailable(error.to_string()),
    }
}
