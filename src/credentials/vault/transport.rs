//! The HTTP client for Vault. It is kept, with its connections, until a certificate file changes.

use std::{io, path::Path};

use parking_lot::Mutex;
use reqwest::redirect;

use super::{VaultSettings, limiter::MAX_IN_FLIGHT};
use crate::net::{
    is_loopback_host,
    tls::{self, FileVersions},
};

const MAX_REDIRECTS: usize = 3;

/// Holds the client, and the versions of the certificate files that it was built from.
pub struct Transport(Mutex<(FileVersions, reqwest::Client)>);

impl Transport {
    pub fn new(settings: &VaultSettings) -> io::Result<Self> {
        // The versions are taken first, so that a file which changes during the build is read again.
        Ok(Self(Mutex::new((file_versions(settings), build(settings)?))))
    }

    pub fn client(&self) -> reqwest::Client {
        self.0.lock().1.clone()
    }

    /// Builds a new client if a certificate file has changed.
    pub fn reload_certificates(&self, settings: &VaultSettings) -> io::Result<()> {
        if settings.address.scheme() != "https" {
            return Ok(());
        }
        let versions = file_versions(settings);
        if self.0.lock().0 != versions {
            *self.0.lock() = (versions, build(settings)?);
        }
        Ok(())
    }
}

fn identity(settings: &VaultSettings) -> Option<(&Path, &Path)> {
    settings.identity.as_ref().map(|(certificate, key)| (certificate.as_path(), key.as_path()))
}

fn file_versions(settings: &VaultSettings) -> FileVersions {
    FileVersions::of(&settings.verify, identity(settings))
}

fn build(settings: &VaultSettings) -> io::Result<reqwest::Client> {
    let is_tls = settings.address.scheme() == "https";
    let follow = settings.follow_redirects;
    // A standby node answers 307. The token goes along, so a redirect from https to http is never followed.
    let redirects = redirect::Policy::custom(move |attempt| {
        let is_safe = !is_tls || attempt.url().scheme() == "https";
        if follow && is_safe && attempt.previous().len() <= MAX_REDIRECTS { attempt.follow() } else { attempt.stop() }
    });
    let mut builder = reqwest::Client::builder()
        .tls_backend_preconfigured(tls::client_config(&settings.verify, identity(settings))?)
        .timeout(settings.timeout)
        .pool_max_idle_per_host(MAX_IN_FLIGHT)
        .redirect(redirects)
        .default_headers(settings.headers.clone())
        .user_agent(concat!("leasepool/", env!("CARGO_PKG_VERSION")));
    let is_loopback = settings.address.host_str().is_some_and(is_loopback_host);
    builder = match (&settings.socket, &settings.proxy) {
        (Some(socket), _) => builder.unix_socket(socket.as_path()),
        (None, Some(proxy)) => builder.proxy(reqwest::Proxy::all(proxy.0.clone()).map_err(io::Error::other)?),
        // Vault's CLI does the same. HTTP_PROXY would otherwise be sent the token that is meant for a local Agent.
        (None, None) if is_loopback => builder.no_proxy(),
        (None, None) => builder,
    };
    builder.build().map_err(io::Error::other)
}
