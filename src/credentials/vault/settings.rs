//! How to reach Vault and log in to it.

use std::{fmt, io, path::PathBuf, time::Duration};

use secrecy::{ExposeSecret, SecretString};
use url::Url;

use crate::{net::tls::Verify, text};

#[derive(Debug, Clone, PartialEq)]
pub struct VaultSettings {
    /// The name of its `[vaults.NAME]` table, or `None` for `[vault]`.
    pub name: Option<String>,
    /// The address holds no user or password, so it is safe to show.
    pub address: Url,
    /// The socket's path, if the address was given as `unix://`.
    pub socket: Option<PathBuf>,
    pub headers: reqwest::header::HeaderMap,
    pub namespace: Option<String>,
    pub timeout: Duration,
    pub verify: Verify,
    /// A client certificate and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
    pub proxy: Option<HttpProxy>,
    pub follow_redirects: bool,
    pub auth: VaultAuth,
}

/// An HTTP proxy's URL, which may hold a user and a password.
#[derive(Clone, PartialEq)]
pub struct HttpProxy(pub Url);

impl fmt::Debug for HttpProxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.origin().ascii_serialization())
    }
}

/// How to get a token. The `kubernetes` method sends the same request as `jwt`, so both are `Jwt`.
#[derive(Debug, Clone, PartialEq)]
pub enum VaultAuth {
    Token(SecretText),
    AppRole { mount: String, role_id: SecretText, secret_id: Option<SecretText>, wrapped: bool },
    Jwt { mount: String, role: Option<String>, jwt: SecretText },
    Certificate { mount: String, name: Option<String> },
}

/// A secret given outright, or in a file that is read at each use.
#[derive(Debug, Clone)]
pub enum SecretText {
    Given(SecretString),
    File(PathBuf),
}

impl PartialEq for SecretText {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Given(own), Self::Given(other)) => own.expose_secret() == other.expose_secret(),
            (Self::File(own), Self::File(other)) => own == other,
            _ => false,
        }
    }
}

impl SecretText {
    pub fn read(&self) -> io::Result<SecretString> {
        let (text, name) = match self {
            Self::Given(secret) => (secret.expose_secret().trim().to_owned(), "a Vault credential".to_owned()),
            Self::File(path) => (text::read(path)?.trim().to_owned(), path.display().to_string()),
        };
        // The text may go into an HTTP header, and vaultrs panics on a value that is not valid there.
        if text.is_empty() || !text.bytes().all(|byte| byte == b' ' || byte.is_ascii_graphic()) {
            return Err(io::Error::other(format!("{name} is empty, or not one line of ASCII")));
        }
        Ok(text.into())
    }
}
