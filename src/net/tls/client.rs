//! TLS towards a server, with the degrees of trust that libpq and Vault's CLI offer.

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature},
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::ParsedCertificate,
};

use super::{parse_certificates, provider, read_certificates, read_key};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Roots {
    System,
    File(PathBuf),
    Directory(PathBuf),
    Pem(String),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Verify {
    Nothing,
    Chain(Roots),
    /// The chain, and the name given here or else the one connected to.
    ChainAndName(Roots, Option<ServerName<'static>>),
}

/// Reads the files anew, so call it off the relay threads.
pub fn client_config(verify: &Verify, identity: Option<(&Path, &Path)>) -> io::Result<ClientConfig> {
    let trusted = match verify {
        Verify::Nothing => Vec::new(),
        Verify::Chain(roots) | Verify::ChainAndName(roots, _) => roots.load()?,
    };
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(trusted.iter().cloned());
    let provider = provider();
    let algorithms = provider.signature_verification_algorithms;
    let builder = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(io::Error::other)?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(Verifier { verify: verify.clone(), trusted, roots, algorithms }));
    let Some((certificate, key)) = identity else { return Ok(builder.with_no_client_auth()) };
    builder.with_client_auth_cert(read_certificates(certificate)?, read_key(key)?).map_err(|error| {
        io::Error::other(format!("{} and {} cannot be used: {error}", certificate.display(), key.display()))
    })
}

impl Roots {
    fn load(&self) -> io::Result<Vec<CertificateDer<'static>>> {
        match self {
            Self::System => Ok(rustls_native_certs::load_native_certs().certs),
            Self::File(path) => read_certificates(path),
            Self::Pem(pem) => parse_certificates(pem, &"the CA text"),
            Self::Directory(path) => match rustls_native_certs::load_certs_from_paths(None, Some(path)).certs {
                none if none.is_empty() => {
                    Err(io::Error::other(format!("{} holds no PEM certificate", path.display())))
                }
                certificates => Ok(certificates),
            },
        }
    }
}

#[derive(Debug)]
struct Verifier {
    verify: Verify,
    trusted: Vec<CertificateDer<'static>>,
    roots: RootCertStore,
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
        if self.verify == Verify::Nothing {
            return Ok(ServerCertVerified::assertion());
        }
        let parsed = ParsedCertificate::try_from(own)?;
        match verify_server_cert_signed_by_trust_anchor(&parsed, &self.roots, intermediates, now, self.algorithms.all) {
            // `openssl req -x509` makes a CA certificate, which webpki refuses as a server's own, after
            // it has checked the dates. OpenSSL accepts one that is itself trusted, and so do we.
            Err(Error::InvalidCertificate(CertificateError::Other(_))) if self.trusted.contains(own) => {}
            outcome => outcome?,
        }
        if let Verify::ChainAndName(_, name) = &self.verify {
            verify_server_name(&parsed, name.as_ref().unwrap_or(connected_to))?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
