//! A pool's `credentials` table.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use serde::Deserialize;

use super::{
    KeyError,
    values::{Keyword, TimeSpan, vault_path},
};
use crate::{
    credentials::{Command, Conninfo, LeaseRules},
    text,
};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum CredentialsConfig {
    InUrl,
    File(PathBuf),
    /// `vault` is the name of a `[vaults.NAME]` table, or `None` for `[vault]`.
    Vault {
        path: String,
        vault: Option<String>,
    },
    Command(Command),
    Client,
}

impl CredentialsConfig {
    /// Returns the name of the login to Vault that it needs, if it needs one.
    pub fn vault(&self) -> Option<&Option<String>> {
        if let Self::Vault { vault, .. } = self { Some(vault) } else { None }
    }
}

#[derive(Deserialize, Clone)]
#[serde(deny_unknown_fields, expecting = "a table, such as { source = \"vault\", path = \"database/creds/orders\" }")]
pub struct CredentialsTable {
    source: Keyword<SourceKind>,
    path: Option<String>,
    vault: Option<String>,
    command: Option<Vec<String>>,
    timeout: Option<TimeSpan>,
    lease: Option<Keyword<LeaseMode>>,
    pub(super) login_only: Option<bool>,
    rotate_before: Option<TimeSpan>,
    expired_grace: Option<TimeSpan>,
    check_interval: Option<TimeSpan>,
}

#[derive(Deserialize, Clone, Copy, PartialEq)]
#[serde(rename_all = "lowercase")]
enum SourceKind {
    Vault,
    File,
    Command,
    Client,
}

#[derive(Deserialize, Clone, PartialEq)]
#[serde(rename_all = "kebab-case")]
enum LeaseMode {
    Shared,
    PerConnection,
}

impl CredentialsTable {
    pub(super) fn of_client() -> Self {
        let (path, vault, command, timeout, lease, login_only, rotate_before, expired_grace, check_interval) =
            Default::default();
        let source = Keyword(SourceKind::Client);
        Self { source, path, vault, command, timeout, lease, login_only, rotate_before, expired_grace, check_interval }
    }

    /// Refuses a key that means nothing for this source.
    fn check_keys(&self) -> Result<(), KeyError> {
        let source = self.source.0;
        let (is_read, is_command) =
            (matches!(source, SourceKind::Vault | SourceKind::File), source == SourceKind::Command);
        let what = ["Vault", "a file", "a command", "a client's login"][source as usize];
        let misplaced = [
            ("lease", "lease", self.lease.is_some() && source != SourceKind::Vault),
            ("rotate_before", "lease", self.rotate_before.is_some() && source != SourceKind::Vault),
            ("vault", "login to Vault", self.vault.is_some() && source != SourceKind::Vault),
            ("path", "path", self.path.is_some() && !is_read),
            ("check_interval", "periodic check", self.check_interval.is_some() && !is_read),
            ("command", "command", self.command.is_some() && !is_command),
            ("timeout", "timeout here", self.timeout.is_some() && !is_command),
        ];
        let first = misplaced.into_iter().find(|(.., is_so)| *is_so);
        first
            .map_or(Ok(()), |(key, thing, _)| Err(KeyError::at(key, format!("{what} has no {thing}; remove this key"))))
    }

    fn command(&self, folder: &Path) -> Result<Command, KeyError> {
        let words = self.command.as_deref().filter(|words| !words.iter().any(|word| word.contains('\0')));
        let Some([program, arguments @ ..]) =
            words.filter(|words| words.first().is_some_and(|first| !first.is_empty()))
        else {
            return Err(KeyError::at(
                "command",
                "expected a program and its arguments, such as [\"gcloud\", \"sql\", \"generate-login-token\"]",
            ));
        };
        if program.contains(char::is_whitespace) && !folder.join(program).exists() {
            return Err(KeyError::at(
                "command",
                "no shell runs it, so give the program and each argument as a string of its own",
            ));
        }
        // As in a shell, a name without a slash is looked for in PATH.
        let program = if program.contains('/') { folder.join(program) } else { program.into() };
        let timeout = self.timeout.unwrap_or(TimeSpan::seconds(10)).not_zero("timeout")?;
        Ok(Command { program, arguments: arguments.to_vec(), timeout })
    }

    pub(super) fn resolve(&self, url: &Conninfo, folder: &Path) -> Result<(CredentialsConfig, LeaseRules), KeyError> {
        self.check_keys()?;
        let path = || self.path.as_deref().ok_or_else(|| KeyError::here("add the key `path`"));
        let credentials = match self.source.0 {
            SourceKind::Vault => {
                CredentialsConfig::Vault { path: vault_path("path", path()?)?, vault: self.vault.clone() }
            }
            SourceKind::File if text::looks_like_secret(path()?) => {
                return Err(KeyError::at("path", "expected the path of a file, not its content"));
            }
            SourceKind::File => CredentialsConfig::File(folder.join(path()?)),
            SourceKind::Command => CredentialsConfig::Command(self.command(folder)?),
            SourceKind::Client if url.user().is_some() || url.password().is_some() => {
                return Err(KeyError::at("source", "each client brings its own login; remove the one in `url`"));
            }
            SourceKind::Client => CredentialsConfig::Client,
        };
        let rules = LeaseRules {
            per_connection: self.lease == Some(Keyword(LeaseMode::PerConnection)),
            is_from_vault: self.source.0 == SourceKind::Vault,
            check_interval: self.check_interval.map(|span| span.not_zero("check_interval")).transpose()?,
            rotate_before: self.rotate_before.map(|span| span.not_zero("rotate_before")).transpose()?,
            expired_grace: self.expired_grace.map_or(Duration::ZERO, |grace| grace.0),
            read_timeout: if let CredentialsConfig::Command(command) = &credentials {
                Some(command.timeout)
            } else {
                None
            },
            ..LeaseRules::default()
        };
        Ok((credentials, rules))
    }
}
