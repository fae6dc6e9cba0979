//! Logs in at one address, with or without TLS as the mysql client would choose.
//!
//! A server blocks a host after `max_connect_errors` logins in a row that were left unfinished. So once the greeting
//! is there, every login is carried to its end: if need be with no user, and even if nobody waits for it any more.

use std::{io, sync::Arc, time::Duration};

use rustls::{ClientConfig, pki_types::ServerName};
use secrecy::ExposeSecret;
use tokio::{sync::oneshot, time::timeout};
use tokio_rustls::TlsConnector;

use super::{
    auth::{self, MAX_LOGIN_PACKET, Password},
    query::{self, QueryError},
};
use crate::{
    credentials::Conninfo,
    hosts::{ConnectError, ConnectErrorKind, Dialer, SearchRules, ServerRole, Target},
    mysql::{
        state::{LOGIN_COLLATION, is_on},
        url::socket_path,
        wire::{
            self, Capabilities, MyError, Violation, code, command,
            handshake::{Greeting, Response},
            marker, write_command, write_packet,
        },
    },
    net::{
        Endpoint, Link, Stream, TcpOptions,
        tls::{self, Roots, ServerCheck, Verify},
    },
    pool::Variant,
};

/// A login that nobody waits for is given up after this long.
const LOGIN_TIMEOUT: Duration = Duration::from_secs(60);
const LOGOUT_TIMEOUT: Duration = Duration::from_secs(1);
const KILL_TIMEOUT: Duration = Duration::from_secs(5);

const REQUIRED: Capabilities = Capabilities::CLIENT_PROTOCOL_41
    .union(Capabilities::CLIENT_SECURE_CONNECTION)
    .union(Capabilities::CLIENT_PLUGIN_AUTH)
    .union(Capabilities::CLIENT_SESSION_TRACK)
    .union(Capabilities::CLIENT_DEPRECATE_EOF);
const WANTED: Capabilities = Capabilities::CLIENT_LONG_PASSWORD
    .union(Capabilities::CLIENT_LONG_FLAG)
    .union(Capabilities::CLIENT_LOCAL_FILES)
    .union(Capabilities::CLIENT_TRANSACTIONS)
    .union(Capabilities::CLIENT_CONNECT_ATTRS)
    .union(Capabilities::CLIENT_PLUGIN_AUTH_LENENC_CLIENT_DATA);
/// These change what the server does, and only a login can set them. So a backend must have those of its client.
const OF_VARIANT: Capabilities = Capabilities::CLIENT_FOUND_ROWS
    .union(Capabilities::CLIENT_MULTI_RESULTS)
    .union(Capabilities::CLIENT_PS_MULTI_RESULTS);

#[inline]
pub fn variant_of(client: Capabilities) -> Variant {
    Variant((client & OF_VARIANT).bits())
}

/// What a URL says about TLS and keys, with its files read.
pub struct TlsSettings {
    /// `None` if TLS is never used.
    config: Option<(Arc<ClientConfig>, ServerCheck)>,
    is_required: bool,
    server_key: Option<Vec<u8>>,
}

/// What a login needs, wherever it is tried.
#[derive(Clone)]
pub struct MyDialer {
    conninfo: Arc<Conninfo>,
    tls: Arc<TlsSettings>,
    variant: Variant,
}

/// One way to log in at one address. A KILL goes the same way as its backend's login did.
#[derive(Clone)]
pub struct Way {
    pub endpoint: Endpoint,
    pub variant: Variant,
    host: String,
    dialer: MyDialer,
}

/// A connection that has just logged in, and has no database yet.
pub struct Session {
    pub way: Way,
    pub link: Link,
    pub greeting: Greeting,
    pub is_read_only: bool,
}

impl TlsSettings {
    /// Reads the files anew, so that renewed certificates are picked up.
    pub fn load(conninfo: &Conninfo, cache: &tls::RootCache) -> io::Result<Self> {
        let roots = conninfo.path("ssl-ca").map(Roots::File).or(conninfo.path("ssl-capath").map(Roots::Directory));
        let mode = conninfo.get("ssl-mode").unwrap_or(if roots.is_some() { "VERIFY_CA" } else { "PREFERRED" });
        let verify = match (mode, roots) {
            ("VERIFY_IDENTITY", roots) => Verify::ChainAndName(roots.unwrap_or(Roots::System), None),
            ("VERIFY_CA", None) => return Err(io::Error::other("ssl-mode=VERIFY_CA needs ssl-ca or ssl-capath")),
            ("VERIFY_CA", Some(roots)) => Verify::Chain(roots),
            _ => Verify::Nothing,
        };
        let (certificate, key) = (conninfo.path("ssl-cert"), conninfo.path("ssl-key"));
        if certificate.is_some() != key.is_some() {
            return Err(io::Error::other("ssl-cert and ssl-key go together; give both"));
        }
        let identity = certificate.as_deref().zip(key.as_deref());
        let config = || {
            io::Result::Ok((
                Arc::new(tls::client_config(&Verify::Nothing, identity)?),
                ServerCheck::new(&verify, cache)?,
            ))
        };
        let server_key = conninfo.path("server-public-key-path").map(|path| crate::text::read(&path)).transpose()?;
        server_key.as_ref().map(|pem| auth::read_public_key(pem.as_bytes())).transpose()?;
        Ok(Self {
            config: (mode != "DISABLED").then(config).transpose()?,
            is_required: !["DISABLED", "PREFERRED"].contains(&mode),
            server_key: server_key.map(String::into_bytes),
        })
    }
}

impl MyDialer {
    pub async fn new(conninfo: &Conninfo, variant: Variant, roots: tls::RootCache) -> io::Result<Arc<Self>> {
        let conninfo = Arc::new(conninfo.clone());
        tokio::task::spawn_blocking(move || {
            Ok(Arc::new(Self { tls: Arc::new(TlsSettings::load(&conninfo, &roots)?), conninfo, variant }))
        })
        .await?
    }
}

impl Dialer for MyDialer {
    type Session = Session;
    const PRODUCT: &str = "MySQL";

    async fn log_in(&self, host: &str, endpoint: &Endpoint) -> Result<Session, ConnectError> {
        let way =
            Way { endpoint: endpoint.clone(), variant: self.variant, host: host.to_owned(), dialer: self.clone() };
        let mut session = way.log_in().await?;
        if search_rules(&self.conninfo).target != Target::Any {
            let sql = query::select(["@@GLOBAL.read_only"]);
            let row = query::exchange(&mut session.link, command::QUERY, sql.as_bytes()).await?.into_row();
            session.is_read_only = row.iter().any(is_on);
        }
        Ok(session)
    }

    fn server_role(session: &Session) -> Result<ServerRole, &'static str> {
        Ok(ServerRole { is_standby: false, is_read_only: session.is_read_only })
    }

    async fn log_out(mut session: Session) {
        write_command(&mut session.link.outbox, command::QUIT, &[]);
        timeout(LOGOUT_TIMEOUT, session.link.drain()).await.ok();
    }
}

impl From<QueryError> for ConnectError {
    fn from(error: QueryError) -> Self {
        match error {
            QueryError::Sql(error) => error.into(),
            QueryError::Broken(error) => error.into(),
        }
    }
}

impl Way {
    pub fn user(&self) -> &str {
        self.dialer.conninfo.user().unwrap_or_default()
    }

    fn password(&self) -> Password<'_> {
        let text = self.dialer.conninfo.password().map_or("", ExposeSecret::expose_secret).as_bytes();
        Password { text, server_key: self.dialer.tls.server_key.as_deref() }
    }

    fn response(&self, greeting: &Greeting, uses_tls: bool) -> Response {
        let mut capabilities = REQUIRED | WANTED | Capabilities::from_bits_truncate(self.variant.0);
        capabilities.set(Capabilities::CLIENT_SSL, uses_tls);
        let ((plugin, proof), user) = (self.password().first_proof(greeting), self.user().into());
        Response {
            capabilities,
            collation: LOGIN_COLLATION,
            user,
            proof,
            database: Vec::new(),
            plugin,
            program: "leasepool".into(),
        }
    }

    /// The login runs in a task of its own, which outlives a caller that gives up.
    async fn log_in(self) -> Result<Session, ConnectError> {
        let stream = self.endpoint.connect(&TcpOptions::OF_BACKENDS).await?;
        let (sender, outcome) = oneshot::channel();
        tokio::spawn(timeout(LOGIN_TIMEOUT, async move {
            if let Err(Ok(unwanted)) = sender.send(self.shake_hands(Link::new(stream)).await) {
                MyDialer::log_out(unwanted).await;
            }
        }));
        outcome.await.map_err(|_| io::Error::other("the server has not finished the login"))?
    }

    async fn shake_hands(self, mut link: Link) -> Result<Session, ConnectError> {
        let mut sequence = 0;
        let payload = wire::receive(&mut link, &mut sequence, MAX_LOGIN_PACKET).await?;
        if payload.first() == Some(&marker::ERR) {
            return Err(MyError::parse(&payload)?.into());
        }
        let (mut greeting, settings) = (Greeting::parse(&payload)?, &self.dialer.tls);
        let is_tcp = matches!(link.stream, Stream::Tcp(_));
        let tls =
            settings.config.as_ref().filter(|_| is_tcp && greeting.capabilities.contains(Capabilities::CLIENT_SSL));
        let (mut response, mut objection) = (self.response(&greeting, tls.is_some()), None);
        if let Some((config, check)) = tls {
            write_packet(&mut link.outbox, &mut sequence, |out| response.write_tls_request(out));
            (link, objection) = self.secure(link, config, check).await?;
        } else if is_tcp && settings.is_required {
            objection = Some("the server does not offer TLS, which ssl-mode requires".to_owned());
        }
        if !greeting.capabilities.contains(REQUIRED) {
            objection =
                Some(format!("version {} is too old; leasepool needs MariaDB 10.11 or MySQL 8.0", greeting.version));
        }
        let password = if objection.is_some() { Password { text: b"", server_key: None } } else { self.password() };
        if objection.is_some() {
            (response.user, response.proof) = Default::default();
        }
        write_packet(&mut link.outbox, &mut sequence, |out| response.write(out));
        let outcome = password.finish_login(&mut link, &mut greeting).await;
        match objection {
            Some(text) => Err(ConnectError { kind: ConnectErrorKind::Other, text }),
            None => outcome.map(|()| Session { way: self, link, greeting, is_read_only: false }),
        }
    }

    /// Also returns what is wrong with the server's certificate, if anything is.
    async fn secure(
        &self,
        mut link: Link,
        config: &Arc<ClientConfig>,
        check: &ServerCheck,
    ) -> io::Result<(Link, Option<String>)> {
        link.flush().await;
        let (Stream::Tcp(socket), true) = (link.stream, link.inbox.is_empty()) else {
            return Err(Violation("the server sent more than a greeting before TLS").into());
        };
        let name = ServerName::try_from(self.host.clone())
            .map_err(|_| io::Error::other("the host's name cannot be used with TLS"))?;
        let secured = TlsConnector::from(config.clone()).connect(name.clone(), socket).await?;
        let verdict = check.verify(secured.get_ref().1.peer_certificates().unwrap_or_default(), &name);
        Ok((Link::new(Stream::Tls(Box::new(secured.into()))), verdict.err().map(|error| error.to_string())))
    }

    /// Logs in again on a connection that is open, which is the only way to leave a database.
    pub async fn change_user(&self, link: &mut Link, greeting: &mut Greeting) -> Result<(), ConnectError> {
        write_packet(&mut link.outbox, &mut 0, |out| self.response(greeting, false).write_change_user(out));
        self.password().finish_login(link, greeting).await
    }

    /// Ends a connection or its query, as the same user. Returns whether the server has taken it.
    pub async fn kill(&self, what: &str, connection_id: u32) -> bool {
        let kill = async {
            let mut session = self.clone().log_in().await.ok()?;
            let sql = format!("KILL {what} {connection_id}");
            let outcome = query::exchange(&mut session.link, command::QUERY, sql.as_bytes()).await;
            MyDialer::log_out(session).await;
            Some(matches!(outcome, Ok(_) | Err(QueryError::Sql(MyError { code: code::NO_SUCH_THREAD, .. }))))
        };
        timeout(KILL_TIMEOUT, kill).await == Ok(Some(true))
    }
}

/// With several hosts, a pool looks for the one that takes writes unless its URL says otherwise.
pub fn search_rules(conninfo: &Conninfo) -> SearchRules {
    let mut servers: Vec<_> = conninfo.servers().into_iter().map(|(host, port)| (host.to_owned(), port)).collect();
    if let Some(socket) = conninfo.path("socket").and_then(|path| std::path::absolute(path).ok()) {
        servers = vec![(socket.to_string_lossy().into_owned(), 0)];
    }
    let target = match conninfo.get("target_session_attrs") {
        Some("read-write") => Target::ReadWrite,
        Some("read-only") => Target::ReadOnly,
        None if servers.len() > 1 => Target::ReadWrite,
        _ => Target::Any,
    };
    let connect_timeout = conninfo.number("connect-timeout").filter(|seconds| *seconds > 0);
    SearchRules {
        servers,
        socket_path,
        target,
        is_balanced: conninfo.get("load_balance_hosts") == Some("random"),
        connect_timeout: connect_timeout.map(|seconds| Duration::from_secs(seconds.into())),
    }
}
