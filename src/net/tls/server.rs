//! Accepts TLS connections from clients. The certificates can be replaced while leasepool runs.

use std::{io, path::PathBuf, sync::Arc};

use parking_lot::Mutex;
use rustls::{
    DigitallySignedStruct, DistinguishedName, Error, RootCertStore, ServerConfig, SignatureScheme,
    client::danger::HandshakeSignatureValid,
    crypto::WebPkiSupportedAlgorithms,
    pki_types::{CertificateDer, UnixTime},
    server::{
        NoServerSessionStorage, WebPkiClientVerifier,
        danger::{ClientCertVerified, ClientCertVerifier},
    },
    sign::SingleCertAndKey,
};
use tokio::{net::TcpStream, runtime::Handle};
use tokio_rustls::TlsAcceptor;
use tokio_util::task::AbortOnDropHandle;

use super::{certificate, provider, read_certificates, read_identity};
use crate::net::Stream;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ServerFiles {
    pub certificate: PathBuf,
    pub key: PathBuf,
    pub client_ca: Option<PathBuf>,
    /// The name of the listener's protocol in ALPN.
    pub alpn: &'static [u8],
}

pub struct ServerIdentity {
    files: ServerFiles,
    config: Arc<ServerConfig>,
    binding: Option<Vec<u8>>,
    /// The certificate chain and the client CAs. A reload compares them to find out whether the files have changed.
    certificates: Vec<CertificateDer<'static>>,
}

/// What a client's TLS handshake has established.
#[derive(Debug, Default)]
pub struct TlsInfo {
    /// The hash of leasepool's certificate, for SCRAM's channel binding.
    pub binding: Option<Vec<u8>>,
    /// This is `None` unless the client has shown a certificate that `client_ca` has signed.
    pub names: Option<certificate::ClientNames>,
    pub has_alpn: bool,
}

pub struct Acceptor {
    identity: Mutex<Arc<ServerIdentity>>,
    /// The runtime for handshakes. Signing is slow and any peer can cause it, so it is kept off the relay threads.
    handshakes: Handle,
}

impl ServerFiles {
    pub fn load(&self) -> io::Result<ServerIdentity> {
        let own = read_identity(&self.certificate, &self.key)?;
        let chain = own.cert.clone();
        let authorities = self.client_ca.as_deref().map(read_certificates).transpose()?.unwrap_or_default();
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(authorities.iter().cloned());
        let verifier = match self.client_ca {
            None => WebPkiClientVerifier::no_client_auth(),
            Some(_) => {
                let builder = WebPkiClientVerifier::builder_with_provider(roots.into(), provider());
                let strict = builder.build().map_err(io::Error::other)?;
                let algorithms = provider().signature_verification_algorithms;
                Arc::new(ClientVerifier { strict, trusted: authorities.clone(), algorithms })
            }
        };
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .map_err(io::Error::other)?
            .with_client_cert_verifier(verifier)
            .with_cert_resolver(Arc::new(SingleCertAndKey::from(own)));
        config.alpn_protocols = vec![self.alpn.to_vec()];
        // Session resumption is off, as in PostgreSQL. A resumed session would skip the check of a
        // certificate that has since changed.
        (config.session_storage, config.send_tls13_tickets) = (Arc::new(NoServerSessionStorage {}), 0);
        let binding = chain.first().and_then(certificate::channel_binding);
        Ok(ServerIdentity {
            files: self.clone(),
            config: Arc::new(config),
            binding,
            certificates: [chain, authorities].concat(),
        })
    }
}

impl Acceptor {
    pub fn new(files: ServerFiles, handshakes: Handle) -> io::Result<Self> {
        Ok(Self { identity: Mutex::new(Arc::new(files.load()?)), handshakes })
    }

    /// Reads the files again, and returns whether the certificates changed. On an error, the old ones stay in use.
    pub fn reload(&self) -> io::Result<bool> {
        let files = self.identity.lock().files.clone();
        self.switch_to(&files)
    }

    pub fn switch_to(&self, files: &ServerFiles) -> io::Result<bool> {
        let fresh = Arc::new(files.load()?);
        let old = std::mem::replace(&mut *self.identity.lock(), fresh.clone());
        Ok(old.certificates != fresh.certificates)
    }

    pub async fn accept(&self, socket: TcpStream) -> io::Result<(Stream, TlsInfo)> {
        let identity = self.identity.lock().clone();
        let acceptor = TlsAcceptor::from(identity.config.clone());
        let stream =
            AbortOnDropHandle::new(self.handshakes.spawn(async move { acceptor.accept(socket).await })).await??;
        let session = stream.get_ref().1;
        let names = session.peer_certificates().and_then(<[_]>::first).map(certificate::client_names);
        let has_alpn = session.alpn_protocol() == Some(identity.files.alpn);
        let info = TlsInfo { binding: identity.binding.clone(), names, has_alpn };
        Ok((Stream::Tls(Box::new(stream.into())), info))
    }
}

/// Verifies client certificates. A client may connect without one, but an invalid one fails the handshake.
#[derive(Debug)]
struct ClientVerifier {
    strict: Arc<dyn ClientCertVerifier>,
    trusted: Vec<CertificateDer<'static>>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ClientCertVerifier for ClientVerifier {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.strict.root_hint_subjects()
    }

    fn verify_client_cert(
        &self,
        own: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.strict.verify_client_cert(own, intermediates, now).or_else(|error| {
            certificate::verify_leniently(error, own, &self.trusted, &self.algorithms, now)
                .map(|()| ClientCertVerified::assertion())
        })
    }

    certificate::signature_methods!();
}
