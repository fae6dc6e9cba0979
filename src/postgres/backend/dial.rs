//! Reaching a server: its hosts and addresses in turn, with or without TLS as libpq would choose.

use std::{io, path::PathBuf, sync::Arc, time::Duration};

use rustls::{ClientConfig, pki_types::ServerName};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::timeout,
};
use tokio_rustls::TlsConnector;
use tracing::warn;

use super::auth::{self, Login};
use crate::{
    credentials::Conninfo,
    net::{
        Endpoint, Stream,
        tls::{self, Roots, Verify},
    },
    pool::ConnectError,
    postgres::link::Link,
};

const SSL_REQUEST: [u8; 8] = [0, 0, 0, 8, 0x04, 0xD2, 0x16, 0x2F];

/// One way to one address. A cancel goes the way that its backend came.
#[derive(Clone)]
pub struct Dial {
    endpoint: Endpoint,
    tls: Option<Tls>,
}

#[derive(Clone)]
struct Tls {
    config: Arc<ClientConfig>,
    name: ServerName<'static>,
    is_optional: bool,
}

impl Dial {
    pub async fn connect(&self) -> io::Result<Stream> {
        self.secure(self.endpoint.connect().await?).await
    }

    async fn secure(&self, stream: Stream) -> io::Result<Stream> {
        let (tls, mut socket) = match (&self.tls, stream) {
            (Some(tls), Stream::Tcp(socket)) => (tls, socket),
            (_, stream) => return Ok(stream),
        };
        socket.write_all(&SSL_REQUEST).await?;
        // Exactly one byte: plaintext queued behind it then fails the handshake, and is never believed.
        match socket.read_u8().await? {
            b'S' => {
                let secured = TlsConnector::from(tls.config.clone()).connect(tls.name.clone(), socket).await?;
                Ok(Stream::Tls(Box::new(secured.into())))
            }
            b'N' if tls.is_optional => Ok(Stream::Tcp(socket)),
            b'N' => Err(io::Error::other("the server does not offer TLS, which sslmode requires")),
            _ => Err(io::Error::other("the server gave an error or a strange answer to the request for TLS")),
        }
    }
}

pub async fn log_in_anywhere(
    conninfo: &Conninfo,
    packet: &[u8],
    limit: Duration,
) -> Result<(Dial, Link, Login), ConnectError> {
    let mut failures = Vec::new();
    let mut is_refusal = false;
    let owned = conninfo.clone();
    let config = tokio::task::spawn_blocking(move || tls_config(&owned)).await.map_err(io::Error::from)??;
    for (host, port) in conninfo.servers() {
        let endpoints = timeout(limit, Endpoint::resolve(host, port)).await.map_err(io::Error::from).flatten();
        let endpoints = endpoints.inspect_err(|error| failures.push(format!("cannot resolve {host}: {error}")));
        for endpoint in endpoints.unwrap_or_default() {
            let tls = config.clone().zip(ServerName::try_from(host.to_owned()).ok());
            let failure = match timeout(limit, log_in(&endpoint, tls, conninfo, packet)).await {
                Ok(Ok(connected)) => return Ok(connected),
                Ok(Err(failure)) => failure,
                Err(_) => ConnectError { is_refusal: false, text: format!("no answer within {} s", limit.as_secs()) },
            };
            is_refusal |= failure.is_refusal;
            failures.push(format!("PostgreSQL at {endpoint}: {}", failure.text));
        }
    }
    Err(ConnectError { is_refusal, text: failures.join("; ") })
}

async fn log_in(
    endpoint: &Endpoint,
    tls: Option<(Arc<ClientConfig>, ServerName<'static>)>,
    conninfo: &Conninfo,
    packet: &[u8],
) -> Result<(Dial, Link, Login), ConnectError> {
    let mode = ssl_mode(conninfo);
    let tls = tls.map(|(config, name)| Tls { config, name, is_optional: mode == "prefer" });
    let ways = match (mode, endpoint, tls) {
        ("disable", ..) | (_, Endpoint::Unix(_), _) | ("allow" | "prefer", _, None) => vec![None],
        (_, _, None) => return Err(io::Error::other("the host's name cannot be used with TLS").into()),
        ("allow", _, tls) => vec![None, tls],
        ("prefer", _, tls) => vec![tls, None],
        (_, _, tls) => vec![tls],
    };
    let mut failures = Vec::new();
    let mut is_refusal = false;
    for tls in ways {
        let dial = Dial { endpoint: endpoint.clone(), tls };
        let mut link = match dial.secure(endpoint.connect().await?).await {
            Ok(stream) => Link::new(stream),
            Err(error) => {
                failures.push(error.to_string());
                continue;
            }
        };
        let was_declined = dial.tls.is_some() && !matches!(link.stream, Stream::Tls(_));
        match auth::log_in(&mut link, conninfo, packet).await {
            Ok(login) => {
                if let ("prefer", Some(error)) = (mode, failures.first()) {
                    warn!(%endpoint, error, "TLS failed, so sslmode=prefer connects without it");
                }
                return Ok((dial, link, login));
            }
            Err(failure) => {
                is_refusal |= failure.is_refusal;
                failures.push(failure.text);
                // Only pg_hba.conf can answer otherwise to the same login made the other way.
                if was_declined || !failure.is_refusal {
                    break;
                }
            }
        }
    }
    failures.dedup();
    Err(ConnectError { is_refusal, text: failures.join("; then ") })
}

fn ssl_mode(conninfo: &Conninfo) -> &str {
    let default = if conninfo.get("sslrootcert") == Some("system") { "verify-full" } else { "prefer" };
    conninfo.get("sslmode").unwrap_or(default)
}

/// Reads the files anew, so that renewed certificates are picked up. `None` if TLS cannot come into play.
pub fn tls_config(conninfo: &Conninfo) -> io::Result<Option<Arc<ClientConfig>>> {
    if ssl_mode(conninfo) == "disable" || conninfo.servers().iter().all(|(host, _)| host.starts_with('/')) {
        return Ok(None);
    }
    let [certificate, key] = [("sslcert", "postgresql.crt"), ("sslkey", "postgresql.key")]
        .map(|(option, default)| conninfo.path(option).or_else(|| in_libpq_folder(default)));
    let identity = match (&certificate, &key) {
        (Some(_), None) => return Err(io::Error::other("sslcert needs sslkey")),
        _ => certificate.as_deref().zip(key.as_deref()),
    };
    let mut config = tls::client_config(&verification(conninfo)?, identity)?;
    config.enable_sni = conninfo.get("sslsni") != Some("0");
    config.alpn_protocols = vec![b"postgresql".to_vec()];
    Ok(Some(Arc::new(config)))
}

fn verification(conninfo: &Conninfo) -> io::Result<Verify> {
    let roots = match conninfo.get("sslrootcert") {
        Some("system") => Some(Roots::System),
        given => given.map(PathBuf::from).or_else(|| in_libpq_folder("root.crt")).map(Roots::File),
    };
    match (ssl_mode(conninfo), roots) {
        ("verify-full", Some(roots)) => Ok(Verify::ChainAndName(roots, None)),
        (_, Some(Roots::System)) => Err(io::Error::other("sslrootcert=system needs sslmode=verify-full")),
        (_, Some(roots)) => Ok(Verify::Chain(roots)),
        (mode @ ("verify-ca" | "verify-full"), None) => {
            Err(io::Error::other(format!("sslmode={mode} needs sslrootcert: a CA file, or `system`")))
        }
        (_, None) => Ok(Verify::Nothing),
    }
}

fn in_libpq_folder(name: &str) -> Option<PathBuf> {
    std::env::home_dir().map(|home| home.join(".postgresql").join(name)).filter(|path| path.exists())
}
