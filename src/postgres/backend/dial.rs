//! Logs in at one address, with or without TLS as libpq would choose.

use std::{io, path::PathBuf, sync::Arc, time::Duration};

use pgwire::messages::startup::SslRequest;
use rustls::{ClientConfig, pki_types::ServerName};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::timeout,
};
use tokio_rustls::TlsConnector;
use tracing::warn;

use super::auth::{self, LoginReply};
use crate::{
    credentials::Conninfo,
    hosts::{ConnectError, ConnectErrorKind, Dialer, SearchRules, ServerRole, Target},
    net::{
        Endpoint, Link, Stream, TcpOptions,
        tls::{self, Roots, Verify},
    },
    postgres::{libpq, wire::write},
};

const LOGOUT_TIMEOUT: Duration = Duration::from_secs(1);
const CANCEL_TIMEOUT: Duration = Duration::from_secs(5);
const CANCEL_CODE: u32 = 80_877_102;

/// One way to reach one address. A cancel request goes the same way as its backend's login did.
#[derive(Clone)]
pub struct Transport {
    pub endpoint: Endpoint,
    tcp_options: TcpOptions,
    tls: Option<Tls>,
}

/// What a login needs, wherever it is tried.
pub struct PgDialer {
    conninfo: Conninfo,
    packet: Vec<u8>,
    tls: Option<Arc<ClientConfig>>,
}

/// A connection that has just logged in.
pub struct NewSession {
    pub transport: Transport,
    pub link: Link,
    pub login: LoginReply,
}

#[derive(Clone)]
struct Tls {
    config: Arc<ClientConfig>,
    name: ServerName<'static>,
    is_optional: bool,
}

impl Transport {
    /// Sends a cancel request, and returns whether the server has finished with it in time.
    pub async fn cancel(&self, key: &[u8]) -> bool {
        let deliver = async {
            let mut link = Link::new(self.secure(self.endpoint.connect(&self.tcp_options).await?).await?);
            link.outbox = [&(8 + key.len() as u32).to_be_bytes(), &CANCEL_CODE.to_be_bytes(), key].concat();
            link.drain().await;
            io::Result::Ok(())
        };
        timeout(CANCEL_TIMEOUT, deliver).await.is_ok()
    }

    async fn secure(&self, stream: Stream) -> io::Result<Stream> {
        let (tls, mut socket) = match (&self.tls, stream) {
            (Some(tls), Stream::Tcp(socket)) => (tls, socket),
            (_, stream) => return Ok(stream),
        };
        let mut request = Vec::new();
        write::encode(&mut request, SslRequest::new());
        socket.write_all(&request).await?;
        // Read exactly one byte. Plaintext that an attacker queued behind it then fails the handshake.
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

impl PgDialer {
    pub async fn new(conninfo: &Conninfo, packet: Vec<u8>, roots: tls::RootCache) -> io::Result<Arc<Self>> {
        let conninfo = conninfo.clone();
        tokio::task::spawn_blocking(move || {
            Ok(Arc::new(Self { tls: tls_config(&conninfo, &roots)?, conninfo, packet }))
        })
        .await?
    }
}

impl Dialer for PgDialer {
    type Session = NewSession;
    const PRODUCT: &str = "PostgreSQL";

    fn server_role(session: &NewSession) -> Result<ServerRole, &'static str> {
        let announced = &session.login.parameters;
        let too_old = "it does not say whether it is a standby; target_session_attrs needs PostgreSQL 14 or later";
        announced.get(b"in_hot_standby").ok_or(too_old)?;
        Ok(ServerRole { is_standby: announced.is_standby, is_read_only: announced.is_read_only_by_default })
    }

    async fn log_out(mut session: NewSession) {
        session.link.outbox.extend_from_slice(write::TERMINATE);
        timeout(LOGOUT_TIMEOUT, session.link.drain()).await.ok();
    }

    async fn log_in(&self, host: &str, endpoint: &Endpoint) -> Result<NewSession, ConnectError> {
        let (mode, tcp_options) = (ssl_mode(&self.conninfo), tcp_options(&self.conninfo));
        let tls = self.tls.clone().zip(ServerName::try_from(host.to_owned()).ok());
        let tls = tls.map(|(config, name)| Tls { config, name, is_optional: mode == "prefer" });
        let attempts = match (mode, endpoint, tls) {
            ("disable", ..) | (_, Endpoint::Unix(_), _) | ("allow" | "prefer", _, None) => vec![None],
            (_, _, None) => return Err(io::Error::other("the host's name cannot be used with TLS").into()),
            ("allow", _, tls) => vec![None, tls],
            ("prefer", _, tls) => vec![tls, None],
            (_, _, tls) => vec![tls],
        };
        let (mut failures, mut kind) = (Vec::new(), ConnectErrorKind::Other);
        for tls in attempts {
            let transport = Transport { endpoint: endpoint.clone(), tcp_options, tls };
            let mut link = match transport.secure(endpoint.connect(&tcp_options).await?).await {
                Ok(stream) => Link::new(stream),
                Err(error) => {
                    failures.push(error.to_string());
                    continue;
                }
            };
            let was_declined = transport.tls.is_some() && !matches!(link.stream, Stream::Tls(_));
            match auth::log_in(&mut link, &self.conninfo, &self.packet).await {
                Ok(login) => {
                    if let ("prefer", Some(error)) = (mode, failures.first()) {
                        warn!(%endpoint, error, "TLS failed, so sslmode=prefer connects without it");
                    }
                    return Ok(NewSession { transport, link, login });
                }
                Err(error) => {
                    kind = kind.max(error.kind);
                    failures.push(error.text);
                    // Trying the other way can only help if it was pg_hba.conf that refused the login.
                    if was_declined || error.kind != ConnectErrorKind::Auth {
                        break;
                    }
                }
            }
        }
        failures.dedup();
        Err(ConnectError { kind, text: failures.join("; then ") })
    }
}

pub fn search_rules(conninfo: &Conninfo) -> SearchRules {
    let connect_timeout = conninfo.number("connect_timeout").filter(|seconds| *seconds > 0);
    SearchRules {
        servers: conninfo.servers().into_iter().map(|(host, port)| (host.to_owned(), port)).collect(),
        socket_path: libpq::socket_path,
        target: match conninfo.get("target_session_attrs") {
            Some("read-write") => Target::ReadWrite,
            Some("read-only") => Target::ReadOnly,
            Some("primary") => Target::Primary,
            Some("standby") => Target::Standby,
            Some("prefer-standby") => Target::PreferStandby,
            _ => Target::Any,
        },
        is_balanced: conninfo.get("load_balance_hosts") == Some("random"),
        connect_timeout: connect_timeout.map(|seconds| Duration::from_secs(seconds.into())),
    }
}

/// The keys are libpq's, but the defaults give up on a silent server after 30 s instead of two hours.
fn tcp_options(conninfo: &Conninfo) -> TcpOptions {
    let (number, defaults) = (|key| conninfo.number(key).map(u64::from), TcpOptions::OF_BACKENDS);
    TcpOptions {
        keepalives: number("keepalives") != Some(0),
        idle: number("keepalives_idle").map_or(defaults.idle, Duration::from_secs),
        interval: number("keepalives_interval").map_or(defaults.interval, Duration::from_secs),
        count: conninfo.number("keepalives_count").unwrap_or(defaults.count),
        user_timeout: number("tcp_user_timeout").map_or(defaults.user_timeout, Duration::from_millis),
    }
}

fn ssl_mode(conninfo: &Conninfo) -> &str {
    let default = if conninfo.get("sslrootcert") == Some("system") { "verify-full" } else { "prefer" };
    conninfo.get("sslmode").unwrap_or(default)
}

/// Reads the files anew, so that renewed certificates are picked up. Returns `None` if TLS is never used.
pub fn tls_config(conninfo: &Conninfo, roots: &tls::RootCache) -> io::Result<Option<Arc<ClientConfig>>> {
    if ssl_mode(conninfo) == "disable" || conninfo.servers().iter().all(|(host, _)| host.starts_with('/')) {
        return Ok(None);
    }
    let [certificate, key] = [("sslcert", "postgresql.crt"), ("sslkey", "postgresql.key")]
        .map(|(option, default)| conninfo.path(option).or_else(|| in_libpq_folder(default)));
    let identity = match (&certificate, &key) {
        (Some(_), None) => return Err(io::Error::other("sslcert needs sslkey")),
        _ => certificate.as_deref().zip(key.as_deref()),
    };
    let mut config = tls::client_config_sharing(&verification(conninfo)?, identity, roots)?;
    config.enable_sni = conninfo.get("sslsni") != Some("0");
    config.alpn_protocols = vec![libpq::ALPN.to_vec()];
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
