//! Reads an issuer's public keys from a file, a URL, or the URL that its discovery document gives.

use std::{error::Error, fmt, path::PathBuf, time::Duration};

use reqwest::{Client, redirect};
use serde_json::Value;
use url::Url;

use super::verify::{Key, parse_keys};
use crate::{
    net::{
        is_loopback_host,
        tls::{self, Roots, Verify},
    },
    text,
};

/// This is for each request.
pub const TIMEOUT: Duration = Duration::from_secs(4);
const MAX_DOCUMENT_BYTES: usize = 1 << 20;
const MAX_REDIRECTS: usize = 3;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum KeyLocation {
    File(PathBuf),
    Url(Url),
    /// The issuer, whose discovery document says where its keys are.
    Issuer(String),
}

/// Users that have the same source share its keys.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct KeySource {
    pub location: KeyLocation,
    pub ca_file: Option<PathBuf>,
    /// Holds a token of our own, which Kubernetes asks for before it shows its keys.
    pub bearer_file: Option<PathBuf>,
    pub refresh: Duration,
}

pub fn discovery_url(issuer: &str) -> String {
    format!("{}/.well-known/openid-configuration", issuer.trim_end_matches('/'))
}

fn is_loopback(url: &Url) -> bool {
    url.host_str().is_some_and(is_loopback_host)
}

/// Whoever can change the keys on their way can log in as anyone. The URL is also shown, so it may hold no password.
pub fn is_safe_url(url: &Url) -> bool {
    (url.scheme() == "https" || url.scheme() == "http" && is_loopback(url))
        && url.username().is_empty()
        && url.password().is_none()
}

impl KeySource {
    pub async fn fetch(&self) -> Result<Vec<Key>, String> {
        let url = match &self.location {
            KeyLocation::File(_) => return self.read_file(),
            KeyLocation::Url(url) => url.clone(),
            KeyLocation::Issuer(issuer) => self.discover(issuer).await?,
        };
        parse_keys(&self.get(&url).await?).map_err(|problem| format!("{url}: {problem}"))
    }

    /// Returns no keys if the source is not a file.
    pub fn read_file(&self) -> Result<Vec<Key>, String> {
        let KeyLocation::File(path) = &self.location else { return Ok(Vec::new()) };
        let json = text::read(path).map_err(|error| error.to_string())?;
        parse_keys(json.as_bytes()).map_err(|problem| format!("{}: {problem}", path.display()))
    }

    async fn discover(&self, issuer: &str) -> Result<Url, String> {
        let url = Url::parse(&discovery_url(issuer)).map_err(|error| error.to_string())?;
        let document: Value =
            serde_json::from_slice(&self.get(&url).await?).map_err(|_| format!("{url} does not give JSON"))?;
        if document["issuer"] != issuer {
            return Err(format!("{url} gives the issuer as {}, which `issuer` must equal", document["issuer"]));
        }
        let keys = document["jwks_uri"].as_str().and_then(|keys| Url::parse(keys).ok());
        let keys = keys.filter(|keys| is_safe_url(keys) && (keys.scheme() == "https" || url.scheme() == "http"));
        keys.ok_or_else(|| format!("{url} has no jwks_uri that starts with https://"))
    }

    async fn get(&self, url: &Url) -> Result<Vec<u8>, String> {
        self.download(url).await.map_err(|error| {
            let cause = std::iter::successors(Some(&*error as &dyn Error), |error| (*error).source()).last();
            format!("cannot get {url}: {}", cause.unwrap_or(&*error))
        })
    }

    /// Keys are fetched seldom, so each request has a new client, which also reads the files anew.
    async fn download(&self, url: &Url) -> Result<Vec<u8>, Box<dyn Error + Send + Sync>> {
        let is_tls = url.scheme() == "https";
        let roots = self.ca_file.clone().map_or(Roots::System, Roots::File);
        let verify = if is_tls { Verify::ChainAndName(roots, None) } else { Verify::Nothing };
        let builder = Client::builder()
            .tls_backend_preconfigured(tls::client_config(&verify, None)?)
            .https_only(is_tls)
            .redirect(if is_tls { redirect::Policy::limited(MAX_REDIRECTS) } else { redirect::Policy::none() })
            .timeout(TIMEOUT)
            .user_agent(concat!("leasepool/", env!("CARGO_PKG_VERSION")));
        let mut request = if is_loopback(url) { builder.no_proxy() } else { builder }.build()?.get(url.clone());
        if let Some(path) = &self.bearer_file {
            request = request.bearer_auth(text::read(path)?.trim());
        }
        let (mut response, mut body) = (request.send().await?, Vec::new());
        match response.status().as_u16() {
            200 => {}
            401 | 403 => return Err(format!("it answered {}; see `bearer_file`", response.status()).into()),
            _ => return Err(format!("it answered {}", response.status()).into()),
        }
        while let Some(chunk) = response.chunk().await? {
            body.extend_from_slice(&chunk);
            if body.len() > MAX_DOCUMENT_BYTES {
                return Err("the answer is larger than 1 MiB".into());
            }
        }
        Ok(body)
    }
}

impl fmt::Display for KeySource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.location {
            KeyLocation::File(path) => path.display().fmt(f),
            KeyLocation::Url(url) => url.fmt(f),
            KeyLocation::Issuer(issuer) => issuer.fmt(f),
        }
    }
}
