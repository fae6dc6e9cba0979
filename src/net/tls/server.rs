//! TLS towards clients, with certificates that may be replaced while we run.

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

const ALPN: &[u8] = b"postgresql";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ServerFiles {
    pub certificate: PathBuf,
    pub key: PathBuf,
    pub client_ca: Option<PathBuf>,
}

pub struct Identity {
    files: ServerFiles,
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
    identity: Mutex<Arc<Identity>>,
    /// Signing is slow, and anyone may ask for it, so it is kept off the relay threads.
    handshakes: Handle,
}

impl ServerFiles {
    pub fn load(&self) -> io::Result<Identity> {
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
        config.alpn_protocols = vec![ALPN.to_vec()];
        // As in PostgreSQL: a resumed session would skip the check of a certificate that has since changed.
        (config.session_storage, config.send_tls13_tickets) = (Arc::new(NoServerSessionStorage {}), 0);
        let binding = chain.first().and_then(certificate::channel_binding);
        Ok(Identity {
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

    /// Returns whether the files have changed. If they cannot be used, the old ones stay in force.
    pub fn reload(&self) -> io::Result<bool> {
        let files = self.identity.lock().files.clone();
        self.switch_to(&files)
    }

    pub fn switch_to(&self, files: &ServerFiles) -> io::Result<bool> {
        let fresh = Arc::new(files.load()?);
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
            names: session
                .peer_certificates()
                .and_then(<[_]>::first)
                .map(certificate::client_names)
                .unwrap_or_default(),
            has_alpn: session.alpn_protocol() == Some(ALPN),
        };
        Ok((Stream::Tls(Box::new(stream.into())), secured))
    }
}

/// A client may come without a certificate, but not with a bad one.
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
        self.strict.verify_client_cert(own, intermediates, now).or_else(|refusal| {
            certificate::reconsider(refusal, own, &self.trusted, &self.algorithms, now)
                .map(|()| ClientCertVerified::assertion())
        })
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        own: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        certificate::verify_tls12_handshake(message, own, signed, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        own: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        certificate::verify_tls13_handshake(message, own, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
