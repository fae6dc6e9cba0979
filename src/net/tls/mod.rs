//! Certificates, keys and rustls configurations.

mod client;
mod server;

use std::{io, path::Path, sync::Arc};

pub use client::{Roots, Verify, client_config};
use rustls::{
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
pub use server::{Acceptor, Secured, ServerFiles};

use aws_lc_rs::digest;
use x509_cert::der::Decode;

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

/// The `tls-server-end-point` channel binding of RFC 5929: a hash of the server's certificate.
pub fn channel_binding(certificate: &CertificateDer) -> Option<Vec<u8>> {
    let signed_with = x509_cert::Certificate::from_der(certificate).ok()?.signature_algorithm().oid.to_string();
    let hash = match signed_with.as_str() {
        "1.2.840.113549.1.1.12" | "1.2.840.10045.4.3.3" => &digest::SHA384,
        "1.2.840.113549.1.1.13" | "1.2.840.10045.4.3.4" => &digest::SHA512,
        "1.2.840.113549.1.1.4" | "1.2.840.113549.1.1.5" | "1.2.840.113549.1.1.11" | "1.2.840.10045.4.3.2" => {
            &digest::SHA256
        }
        _ => return None,
    };
    Some(digest::digest(hash, certificate).as_ref().to_vec())
}
