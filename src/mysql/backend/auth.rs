//! Proves a password to a server, in whichever of three ways it asks for.

use std::io;

use aws_lc_rs::rsa::{OAEP_SHA1_MGF1SHA1, OaepPublicEncryptingKey, PublicEncryptingKey};
use mysql_common::scramble::{create_response_for_ed25519, scramble_native, scramble_sha256};
use rustls::pki_types::{SubjectPublicKeyInfoDer, pem::PemObject};

use crate::{
    hosts::{ConnectError, ConnectErrorKind},
    mysql::wire::{
        self, Fields, MyError, Violation,
        handshake::{self, CACHING_SHA2, Greeting, NATIVE_PASSWORD, NONCE_BYTES},
        marker, write_packet,
    },
    net::{Link, Stream},
};

const ED25519: &[u8] = b"client_ed25519";
pub const MAX_LOGIN_PACKET: usize = 16 * 1024;
/// An exchange with a switch of plugins and a public key has this many steps.
const MAX_STEPS: usize = 6;

pub struct Password<'a> {
    pub text: &'a [u8],
    /// The server's RSA key in PEM, if the operator has given it.
    pub server_key: Option<&'a [u8]>,
}

impl From<MyError> for ConnectError {
    fn from(error: MyError) -> Self {
        let kind = match error.code.0 {
            // MySQL answers for a user that does not exist with a plugin chosen by chance, which may not be loaded (1524).
            1044 | 1045 | 1524 | 1698 | 1820 | 1862 | 3118 | 4151 => ConnectErrorKind::Auth,
            1049 => ConnectErrorKind::NoDatabase,
            1040 | 1203 | 1226 => ConnectErrorKind::Full,
            _ => ConnectErrorKind::Declined,
        };
        Self { kind, text: error.to_string() }
    }
}

impl From<Violation> for ConnectError {
    fn from(violation: Violation) -> Self {
        io::Error::from(violation).into()
    }
}

impl Password<'_> {
    /// Returns the plugin and the proof with which a login starts.
    pub fn first_proof(&self, greeting: &Greeting) -> (Vec<u8>, Vec<u8>) {
        let plugin = if greeting.plugin == CACHING_SHA2 { CACHING_SHA2 } else { NATIVE_PASSWORD };
        (plugin.to_vec(), self.proof(plugin, &greeting.nonce).unwrap_or_default())
    }

    /// Returns `None` for a plugin that is not supported.
    fn proof(&self, plugin: &[u8], challenge: &[u8]) -> Option<Vec<u8>> {
        let nonce = challenge.get(..NONCE_BYTES)?;
        match plugin {
            NATIVE_PASSWORD => Some(scramble_native(nonce, self.text).map_or_else(Vec::new, Vec::from)),
            CACHING_SHA2 => Some(scramble_sha256(nonce, self.text).map_or_else(Vec::new, Vec::from)),
            ED25519 => Some(create_response_for_ed25519(self.text, challenge).into()),
            _ => None,
        }
    }

    /// Answers the server until it has accepted or refused the login whose first packet is in the outbox.
    ///
    /// It answers even a plugin that it does not know, since the server counts a login that is left unfinished
    /// against the host. If the server changes its nonce, `greeting` gets the new one.
    pub async fn finish_login(&self, link: &mut Link, greeting: &mut Greeting) -> Result<(), ConnectError> {
        let (mut sequence, mut unsupported) = (0, None);
        for _ in 0..MAX_STEPS {
            let payload = wire::receive(link, &mut sequence, MAX_LOGIN_PACKET).await?;
            let mut fields = Fields(&payload);
            let answer = match (fields.u8()?, fields.0) {
                (marker::OK, _) => return Ok(()),
                (marker::ERR, _) => return Err(explain(MyError::parse(&payload)?.into(), unsupported)),
                (marker::EOF, _) => {
                    let plugin = fields.terminated();
                    greeting.nonce = *fields.0.first_chunk().filter(|_| plugin != ED25519).unwrap_or(&greeting.nonce);
                    self.proof(plugin, fields.0).unwrap_or_else(|| {
                        unsupported = Some(plugin.escape_ascii().to_string());
                        Vec::new()
                    })
                }
                _ if unsupported.is_some() => Vec::new(),
                (marker::AUTH_MORE_DATA, [handshake::FAST_AUTH_SUCCESS]) => continue,
                (marker::AUTH_MORE_DATA, [handshake::PERFORM_FULL_AUTH]) => match (&link.stream, self.server_key) {
                    (Stream::Tls(_) | Stream::Unix(_), _) => [self.text, &[0]].concat(),
                    (_, Some(key)) => self.encrypt(key, &greeting.nonce)?,
                    _ => vec![handshake::REQUEST_PUBLIC_KEY],
                },
                (marker::AUTH_MORE_DATA, key) if self.server_key.is_none() => self.encrypt(key, &greeting.nonce)?,
                _ => break,
            };
            write_packet(&mut link.outbox, &mut sequence, |out| out.extend(answer));
        }
        Err(explain(Violation("the server's login does not come to an end").into(), unsupported))
    }

    fn encrypt(&self, pem: &[u8], nonce: &[u8]) -> io::Result<Vec<u8>> {
        let key = read_public_key(pem)?;
        let masked: Vec<_> =
            self.text.iter().chain(&[0]).zip(nonce.iter().cycle()).map(|(byte, mask)| byte ^ mask).collect();
        let mut room = vec![0; key.ciphertext_size()];
        let encrypted = key.encrypt(&OAEP_SHA1_MGF1SHA1, &masked, &mut room, None);
        encrypted
            .map(|bytes| bytes.to_vec())
            .map_err(|_| io::Error::other("the password is too long for the server's RSA key; use TLS"))
    }
}

pub fn read_public_key(pem: &[u8]) -> io::Result<OaepPublicEncryptingKey> {
    let der = SubjectPublicKeyInfoDer::from_pem_slice(pem).ok();
    let key = der.and_then(|der| OaepPublicEncryptingKey::new(PublicEncryptingKey::from_der(&der).ok()?).ok());
    key.ok_or_else(|| io::Error::other("the server's public key is not an RSA key of at least 2048 bits in PEM"))
}

fn explain(mut error: ConnectError, unsupported: Option<String>) -> ConnectError {
    error.text.extend(unsupported.map(|plugin| {
        format!("; the server asked for {plugin}, and leasepool has only caching_sha2_password, mysql_native_password and ed25519")
    }));
    error
}
