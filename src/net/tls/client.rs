//! Configures TLS for connections to a server, with the levels of verification that libpq and Vault's CLI offer.

use std::{io, path::Path, sync::Arc};

use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, SignatureScheme,
    client::{
        Resumption,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::WebPkiSupportedAlgorithms,
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::ParsedCertificate,
    sign::SingleCertAndKey,
};

use super::{
    certificate, provider, read_identity,
    roots::{RootCache, Roots, Trusted},
};
use crate::text::FileVersion;

/// Each backend has a config of its own, and rustls's default would set 14 KiB aside in each.
const SESSIONS_KEPT: usize = 32;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Verify {
    Nothing,
    Chain(Roots),
    /// Verifies the chain and the server's name. With `None`, the expected name is the host that was connected to.
    ChainAndName(Roots, Option<ServerName<'static>>),
}

/// Tells whether the files behind a [`client_config`] have changed, without reading them.
#[derive(Debug, PartialEq, Eq)]
pub struct FileVersions(Vec<Option<FileVersion>>);

impl FileVersions {
    pub fn of(verify: &Verify, identity: Option<(&Path, &Path)>) -> Self {
        let mut paths = match verify.roots() {
            Some(Roots::File(path)) => vec![path.clone()],
            Some(Roots::Directory(path)) => {
                path.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect()
            }
            _ => Vec::new(),
        };
        paths.sort_unstable();
        paths.extend(identity.into_iter().flat_map(|(certificate, key)| [certificate.into(), key.into()]));
        Self(paths.iter().map(|path| FileVersion::of(path)).collect())
    }
}

/// Builds a TLS config. Each call reads the files again and blocks, so do not call it on a relay thread. The system's
/// roots are read only once.
pub fn client_config(verify: &Verify, identity: Option<(&Path, &Path)>) -> io::Result<ClientConfig> {
    client_config_sharing(verify, identity, &RootCache::default())
}

/// Does what [`client_config`] does, for callers that keep many configs.
pub fn client_config_sharing(
    verify: &Verify,
    identity: Option<(&Path, &Path)>,
    cache: &RootCache,
) -> io::Result<ClientConfig> {
    let builder = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .map_err(io::Error::other)?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(ServerCheck::new(verify, cache)?.0));
    let mut config = match identity {
        None => builder.with_no_client_auth(),
        Some((certificate, key)) => {
            builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(read_identity(certificate, key)?)))
        }
    };
    config.resumption = Resumption::in_memory_sessions(SESSIONS_KEPT);
    Ok(config)
}

/// Verifies a server's certificate after a handshake that verified nothing, for a protocol that must end its login in
/// good order even then. Nothing secret may be sent before it has passed.
pub struct ServerCheck(Verifier);

impl ServerCheck {
    /// This reads files and blocks, as [`client_config`] does.
    pub fn new(verify: &Verify, cache: &RootCache) -> io::Result<Self> {
        let trusted = verify.roots().map_or_else(|| Ok(cache.share(Vec::new())), |roots| roots.load(cache))?;
        Ok(Self(Verifier { verify: verify.clone(), trusted, algorithms: provider().signature_verification_algorithms }))
    }

    pub fn verify(&self, chain: &[CertificateDer<'_>], connected_to: &ServerName<'_>) -> Result<(), Error> {
        let (own, intermediates) = chain.split_first().ok_or(Error::NoCertificatesPresented)?;
        self.0.verify_server_cert(own, intermediates, connected_to, &[], UnixTime::now()).map(drop)
    }
}

impl Verify {
    fn roots(&self) -> Option<&Roots> {
        match self {
            Self::Nothing => None,
            Self::Chain(roots) | Self::ChainAndName(roots, _) => Some(roots),
        }
    }
}

#[derive(Debug)]
struct Verifier {
    verify: Verify,
    trusted: Arc<Trusted>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        connected_to: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let (roots, name) = match &self.verify {
            Verify::Nothing => return Ok(ServerCertVerified::assertion()),
            Verify::Chain(roots) => (roots, None),
            Verify::ChainAndName(roots, name) => (roots, Some(name.as_ref().unwrap_or(connected_to))),
        };
        // The lenient checks apply only to private CAs, because public ones issue no certificates that need them.
        let is_private = *roots != Roots::System;
        let parsed = ParsedCertificate::try_from(own);
        let Trusted { certificates, store } = &*self.trusted;
        let chain = parsed.as_ref().map_err(Error::clone).and_then(|parsed| {
            verify_server_cert_signed_by_trust_anchor(parsed, store, intermediates, now, self.algorithms.all)
        });
        match chain {
            Err(error) if is_private => certificate::verify_leniently(error, own, certificates, &self.algorithms, now)?,
            outcome => outcome?,
        }
        if let Some(name) = name.filter(|name| !(is_private && certificate::has_host_as_common_name(own, name))) {
            verify_server_name(&parsed.map_err(|_| CertificateError::NotValidForName)?, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    certificate::signature_methods!();
}
