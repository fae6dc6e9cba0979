//! TLS towards clients, with certificates that may be replaced while we run.

use std::{io, path::PathBuf, sync::Arc};

use parking_lot::Mutex;
use rustls::{
    RootCertStore, ServerConfig,
    pki_types::CertificateDer,
    server::{NoServerSessionStorage, WebPkiClientVerifier},
};
use tokio::{net::TcpStream, runtime::Handle};
use tokio_rustls::TlsAcceptor;
use tokio_util::task::AbortOnDropHandle;
use x509_cert::{
    Certificate,
    der::Decode,
    ext::pkix::{SubjectAltName, name::GeneralName},
};

use super::{channel_binding, provider, read_certificates, read_key};
use crate::net::Stream;

const ALPN: &[u8] = b"postgresql";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ServerFiles {
    pub certificate: PathBuf,
    pub key: PathBuf,
    pub client_ca: Option<PathBuf>,
}

pub struct Identity {
    config: Arc<ServerConfig>,
    binding: Option<Vec<u8>>,
    /// Tells whether the files have changed.
    certificates: Vec<CertificateDer<'static>>,
}

/// What a handshake has shown of a client.
#[derive(Debug, Default)]
pub struct Secured {
    pub binding: Option<Vec<u8>>,
    /// The common name and the DNS and URI names of its certificate, which `client_ca` has signed.
    pub names: Vec<String>,
    pub has_alpn: bool,
}

pub struct Acceptor {
    files: ServerFiles,
    identity: Mutex<Arc<Identity>>,
    /// Signing is slow, and anyone may ask for it, so it is kept off the relay threads.
    handshakes: Handle,
}

impl ServerFiles {
    pub fn load(&self) -> io::Result<Identity> {
        let (chain, key) = (read_certificates(&self.certificate)?, read_key(&self.key)?);
        let authorities = self.client_ca.as_deref().map(read_certificates).transpose()?.unwrap_or_default();
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(authorities.iter().cloned());
        let verifier = match self.client_ca {
            None => WebPkiClientVerifier::no_client_auth(),
            Some(_) => {
                let builder = WebPkiClientVerifier::builder_with_provider(roots.into(), provider());
                builder.allow_unauthenticated().build().map_err(io::Error::other)?
            }
        };
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_client_cert_verifier(verifier).with_single_cert(chain.clone(), key))
            .map_err(|error| {
                io::Error::other(format!(
                    "{} and {} cannot be used: {error}",
                    self.certificate.display(),
                    self.key.display()
                ))
            })?;
        config.alpn_protocols = vec![ALPN.to_vec()];
        // As in PostgreSQL: a resumed session would skip the check of a certificate that has since changed.
        (config.session_storage, config.send_tls13_tickets) = (Arc::new(NoServerSessionStorage {}), 0);
        let binding = chain.first().and_then(channel_binding);
        Ok(Identity { config: Arc::new(config), binding, certificates: [chain, authorities].concat() })
    }
}

impl Acceptor {
    pub fn new(files: ServerFiles, handshakes: Handle) -> io::Result<Self> {
        Ok(Self { identity: Mutex::new(Arc::new(files.load()?)), files, handshakes })
    }

    /// Returns whether the files have changed. If they cannot be used, the old ones stay in force.
    pub fn reload(&self) -> io::Result<bool> {
        let fresh = Arc::new(self.files.load()?);
        let old = std::mem::replace(&mut *self.identity.lock(), fresh.clone());
        Ok(old.certificates != fresh.certificates)
    }

    pub async fn accept(&self, socket: TcpStream) -> io::Result<(Stream, Secured)> {
        let identity = self.identity.lock().clone();
        let acceptor = TlsAcceptor::from(identity.config.clone());
        let stream =
            AbortOnDropHandle::new(self.handshakes.spawn(async move { acceptor.accept(socket).await })).await??;
        let session = stream.get_ref().1;
        let secured = Secured {
            binding: identity.binding.clone(),
            names: session.peer_certificates().and_then(<[_]>::first).and_then(names_in).unwrap_or_default(),
            has_alpn: session.alpn_protocol() == Some(ALPN),
        };
        Ok((Stream::Tls(Box::new(stream.into())), secured))
    }
}

fn names_in(certificate: &CertificateDer) -> Option<Vec<String>> {
    let certificate = Certificate::from_der(certificate).ok()?;
    let facts = certificate.tbs_certificate();
    let alternatives = facts.get_extension::<SubjectAltName>().ok()?.map(|(_, names)| names.0).unwrap_or_default();
    let alternatives = alternatives.into_iter().filter_map(|name| match name {
        GeneralName::DnsName(name) | GeneralName::UniformResourceIdentifier(name) => Some(name.to_string()),
        _ => None,
    });
    Some(
        facts
            .subject()
            .common_name()
            .ok()?
            .map(|name| name.value().into_owned())
            .into_iter()
            .chain(alternatives)
            .collect(),
    )
}
