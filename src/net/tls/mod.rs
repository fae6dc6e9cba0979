//! Builds rustls configurations from certificate and key files.
//!
//! An [`Acceptor`] runs the handshakes of clients, and [`client_config`] serves connections to databases and Vault.
//! Both fall back on `certificate` for the self-made certificates that libpq accepts and webpki does not.

mod certificate;
mod client;
mod roots;
mod server;

use std::{io, path::Path, sync::Arc};

pub use certificate::channel_binding;
pub use client::{FileVersions, ServerCheck, Verify, client_config, client_config_sharing};
pub use roots::{RootCache, Roots};
use rustls::{
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::CertifiedKey,
};
pub use server::{Acceptor, ServerFiles, TlsInfo};

use crate::text;

fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}

fn parse_certificates(pem: &str, origin: &dyn std::fmt::Display) -> io::Result<Vec<CertificateDer<'static>>> {
    let parsed: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem.as_bytes()).collect();
    let certificates = parsed.ok().filter(|certificates| !certificates.is_empty());
    certificates.ok_or_else(|| io::Error::other(format!("{origin} holds no PEM certificate")))
}

fn read_certificates(path: &Path) -> io::Result<Vec<CertificateDer<'static>>> {
    parse_certificates(&text::read(path)?, &path.display())
}

fn read_key(path: &Path) -> io::Result<PrivateKeyDer<'static>> {
    PrivateKeyDer::from_pem_slice(text::read(path)?.as_bytes())
        .map_err(|_| io::Error::other(format!("{} holds no unencrypted PEM private key", path.display())))
}

/// Reads a certificate chain and its key, and checks that they match. rustls' own check is not used, because it refuses
/// a version 1 certificate.
fn read_identity(certificate: &Path, key: &Path) -> io::Result<CertifiedKey> {
    let (chain, private) = (read_certificates(certificate)?, read_key(key)?);
    let unusable = |why: &dyn std::fmt::Display| {
        io::Error::other(format!("{} and {} cannot be used: {why}", certificate.display(), key.display()))
    };
    let signer = provider().key_provider.load_private_key(private).map_err(|error| unusable(&error))?;
    if chain.first().and_then(|own| certificate::public_key(own).ok()) != signer.public_key() {
        return Err(unusable(&"the key is not that of the first certificate"));
    }
    Ok(CertifiedKey::new(chain, signer))
}
