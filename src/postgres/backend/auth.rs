//! Logs in to PostgreSQL with SCRAM-SHA-256 with or without channel binding, MD5, or a plain password.

use std::io;

use pgwire::{
    error::PgWireError,
    messages::{
        DecodeContext, Message,
        startup::{Authentication, SASLInitialResponse},
    },
};
use postgres_protocol::authentication::sasl::{SCRAM_SHA_256, SCRAM_SHA_256_PLUS};
use secrecy::ExposeSecret;

use super::scram::{Binding, ClientExchange};
use crate::{
    credentials::{ClientSecret, Conninfo},
    frontend::{is_md5_hash, md5_response, scram::random},
    hosts::{ConnectError, ConnectErrorKind},
    net::{Link, Stream, tls},
    postgres::{
        state::Parameters,
        wire::{self, Fields, MAX_NAME_BYTES, PgError, Violation, sqlstate, write},
    },
};

const BROKEN_OFF: Violation = Violation("the server broke off the authentication exchange");
const MAX_REPLY_BYTES: usize = 64 * 1024;

/// What the server sends at the end of a login.
pub struct LoginReply {
    pub parameters: Parameters,
    pub key: Vec<u8>,
}

impl From<Violation> for ConnectError {
    fn from(violation: Violation) -> Self {
        io::Error::other(violation).into()
    }
}

pub async fn log_in(link: &mut Link, conninfo: &Conninfo, packet: &[u8]) -> Result<LoginReply, ConnectError> {
    link.outbox.extend_from_slice(packet);
    authenticate(link, conninfo).await?;
    let mut login = LoginReply { parameters: Parameters::default(), key: Vec::new() };
    loop {
        match receive(link).await? {
            (b'S', body) => {
                let mut fields = Fields(&body);
                login.parameters.set(fields.text()?, fields.text()?)?;
            }
            (b'K', key) => login.key = key,
            (b'Z', _) => return Ok(login),
            _ => return Err(Violation("the server sent an unexpected message during login").into()),
        }
    }
}

async fn receive(link: &mut Link) -> Result<(u8, Vec<u8>), ConnectError> {
    loop {
        match wire::receive(link, MAX_REPLY_BYTES).await? {
            (b'N', _) => {}
            (b'E', body) => {
                let error = PgError::from_server(&body);
                let kind = match &*error.code {
                    code if code.starts_with("28") => ConnectErrorKind::Auth,
                    // The pool's `role` fails with one of these if it was dropped, or if the user is no longer a
                    // member.
                    "42501" | "42704" | "22023" => ConnectErrorKind::Auth,
                    "3D000" => ConnectErrorKind::NoDatabase,
                    sqlstate::TOO_MANY_CONNECTIONS => ConnectErrorKind::Full,
                    _ => ConnectErrorKind::Declined,
                };
                return Err(ConnectError { kind, text: error.to_string() });
            }
            other => return Ok(other),
        }
    }
}

async fn challenge(link: &mut Link) -> Result<Authentication, ConnectError> {
    let (b'R', body) = receive(link).await? else { return Err(Violation("this is not a PostgreSQL server").into()) };
    Authentication::decode_body(&mut body[..].into(), body.len() + 4, &DecodeContext::default()).map_err(|error| {
        match error {
            PgWireError::InvalidAuthenticationMessageCode(_) => unsupported(),
            _ => Violation("the server sent a malformed authentication request").into(),
        }
    })
}

async fn authenticate(link: &mut Link, conninfo: &Conninfo) -> Result<(), ConnectError> {
    let binding = conninfo.get("channel_binding").unwrap_or("prefer");
    let lacking = |text: &str| ConnectError { kind: ConnectErrorKind::Auth, text: text.into() };
    let password = || match (conninfo.password(), conninfo.scram_keys()) {
        (Some(password), _) => Ok(password),
        (None, Some(_)) => Err(lacking("it does not ask for SCRAM, and only the client's SCRAM keys are known")),
        (None, None) => Err(lacking("it wants a password, and the credentials have none")),
    };
    let plain_password = || match password()? {
        hash if is_md5_hash(hash.expose_secret()) => {
            Err(lacking("it does not ask for MD5, and only an MD5 hash is known"))
        }
        plain => Ok(plain),
    };
    let send_password = |link: &mut Link, text: &str| write::message(&mut link.outbox, b'p', &[text.as_bytes(), b"\0"]);
    match challenge(link).await? {
        Authentication::SASL(mechanisms) => {
            let secret = match conninfo.scram_keys() {
                Some(keys) => ClientSecret::Scram(keys),
                None => ClientSecret::Password(plain_password()?.clone()),
            };
            scram(link, secret, &mechanisms, binding).await?
        }
        Authentication::Ok | Authentication::CleartextPassword | Authentication::MD5Password(_)
            if binding == "require" =>
        {
            return Err(unbound());
        }
        Authentication::Ok => return Ok(()),
        Authentication::CleartextPassword => send_password(link, plain_password()?.expose_secret()),
        Authentication::MD5Password(salt) => {
            // The server has truncated the name, and salted the stored hash with what was left.
            let user = conninfo.user().unwrap_or_default().as_bytes();
            let (user, salt) = (&user[..user.len().min(MAX_NAME_BYTES)], salt.try_into().map_err(|_| BROKEN_OFF)?);
            send_password(link, &md5_response(user, password()?.expose_secret(), salt));
        }
        _ => return Err(unsupported()),
    }
    if challenge(link).await? == Authentication::Ok { Ok(()) } else { Err(BROKEN_OFF.into()) }
}

fn unsupported() -> ConnectError {
    io::Error::other("it wants GSSAPI, SSPI or another method that is not supported").into()
}

fn unbound() -> ConnectError {
    io::Error::other("channel_binding=require needs TLS and SCRAM-SHA-256-PLUS, which the server did not offer").into()
}

async fn scram(
    link: &mut Link,
    secret: ClientSecret,
    mechanisms: &[String],
    binding: &str,
) -> Result<(), ConnectError> {
    let offers = |mechanism: &str| mechanisms.iter().any(|offered| offered == mechanism);
    let end_point = match &link.stream {
        Stream::Tls(secured) if binding != "disable" => {
            secured.get_ref().1.peer_certificates().and_then(<[_]>::first).and_then(tls::channel_binding)
        }
        _ => None,
    };
    let (mechanism, channel) = match end_point {
        Some(hash) if offers(SCRAM_SHA_256_PLUS) => (SCRAM_SHA_256_PLUS, Binding::EndPoint(hash)),
        _ if binding == "require" => return Err(unbound()),
        _ if !offers(SCRAM_SHA_256) => return Err(io::Error::other("it does not offer SCRAM-SHA-256").into()),
        Some(_) => (SCRAM_SHA_256, Binding::NotOffered),
        None => (SCRAM_SHA_256, Binding::Unsupported),
    };
    let exchange = ClientExchange::new(channel, &random::<18>()?);
    write::encode(&mut link.outbox, SASLInitialResponse::new(mechanism.into(), Some(exchange.first_message().into())));
    let Authentication::SASLContinue(server_first) = challenge(link).await? else { return Err(BROKEN_OFF.into()) };
    let hashing = tokio::task::spawn_blocking(move || exchange.last_message(&secret, &server_first));
    let (last, signature) = hashing.await.map_err(io::Error::from)??;
    // This echoes the server's nonce, which may be longer than pgwire allows.
    write::message(&mut link.outbox, b'p', &[last.as_bytes()]);
    let Authentication::SASLFinal(server_last) = challenge(link).await? else { return Err(BROKEN_OFF.into()) };
    Ok(signature.verify(&server_last)?)
}
