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
    crypto::WebPkiSupportedAlgorithms,
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::ParsedCertificate,
    sign::SingleCertAndKey,
};

use super::{certificate, parse_certificates, provider, read_certificates, read_identity};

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
    Ok(builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(read_identity(certificate, key)?))))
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
        let (roots, name) = match &self.verify {
            Verify::Nothing => return Ok(ServerCertVerified::assertion()),
            Verify::Chain(roots) => (roots, None),
            Verify::ChainAndName(roots, name) => (roots, Some(name.as_ref().unwrap_or(connected_to))),
        };
        // Public authorities issue nothing that needs our leniency.
        let is_private = *roots != Roots::System;
        let parsed = ParsedCertificate::try_from(own);
        let chain = parsed.as_ref().map_err(Error::clone).and_then(|parsed| {
            verify_server_cert_signed_by_trust_anchor(parsed, &self.roots, intermediates, now, self.algorithms.all)
        });
        match chain {
            Err(refusal) if is_private => certificate::reconsider(refusal, own, &self.trusted, &self.algorithms, now)?,
            outcome => outcome?,
        }
        if let Some(name) = name.filter(|name| !(is_private && certificate::has_host_as_common_name(own, name))) {
            verify_server_name(&parsed.map_err(|_| CertificateError::NotValidForName)?, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        certificate::verify_tls12_handshake(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        certificate::verify_tls13_handshake(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
