//! Greets a client, and reads its response over TLS if it asks for that.

use std::{io, sync::Arc};

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{LoginError, MAX_PACKET_BYTES, MAX_TOKEN_PACKET_BYTES, draw_id};
use crate::{
    frontend::{Frontend, Rejection, scram::random},
    mysql::{
        MyPool,
        state::{Defaults, LOGIN_COLLATION, Product},
        wire::{
            self, Capabilities, HEADER_BYTES, Header, Status, Violation,
            handshake::{CACHING_SHA2, Greeting, NATIVE_PASSWORD, NONCE_BYTES, Response},
            write_packet,
        },
    },
    net::{Link, Peer, Stream, proxy, tls::TlsInfo},
};

/// Each of these is passed to a backend, or carried out by leasepool itself.
const OFFERED: Capabilities = Capabilities::CLIENT_LONG_PASSWORD
    .union(Capabilities::CLIENT_FOUND_ROWS)
    .union(Capabilities::CLIENT_LONG_FLAG)
    .union(Capabilities::CLIENT_CONNECT_WITH_DB)
    .union(Capabilities::CLIENT_LOCAL_FILES)
    .union(Capabilities::CLIENT_IGNORE_SPACE)
    .union(Capabilities::CLIENT_PROTOCOL_41)
    .union(Capabilities::CLIENT_TRANSACTIONS)
    .union(Capabilities::CLIENT_SECURE_CONNECTION)
    .union(Capabilities::CLIENT_MULTI_STATEMENTS)
    .union(Capabilities::CLIENT_MULTI_RESULTS)
    .union(Capabilities::CLIENT_PS_MULTI_RESULTS)
    .union(Capabilities::CLIENT_PLUGIN_AUTH)
    .union(Capabilities::CLIENT_CONNECT_ATTRS)
    .union(Capabilities::CLIENT_PLUGIN_AUTH_LENENC_CLIENT_DATA)
    .union(Capabilities::CLIENT_SESSION_TRACK)
    .union(Capabilities::CLIENT_DEPRECATE_EOF);
/// The version in the greeting until a server has been reached.
const UNKNOWN_VERSION: &str = "8.0.0-leasepool";

/// What the start of a connection has settled. COM_CHANGE_USER needs it again.
pub struct Handshake {
    pub peer: Peer,
    pub id: i32,
    pub nonce: [u8; NONCE_BYTES],
    /// The plugin that the greeting has named.
    pub plugin: &'static [u8],
    pub tls: Option<Arc<TlsInfo>>,
    /// The number of the next packet.
    pub sequence: u8,
    max_response_bytes: usize,
}

/// The greeting comes before the client names its pool. So it shows the oldest server, whose features all have.
async fn defaults_to_show(frontend: &Frontend) -> Option<Arc<Defaults>> {
    let routes = frontend.directory().all_routes();
    let pools = || routes.iter().filter_map(|route| route.protocol_pool::<MyPool>());
    let oldest = || {
        let known = pools().filter_map(|pool| pool.backends.connector.defaults());
        known.min_by_key(|defaults| Defaults::release(&defaults.version))
    };
    if let Some(defaults) = oldest() {
        return Some(defaults);
    }
    let first = pools().next()?;
    first.backends.await_defaults().await;
    oldest()
}

impl Handshake {
    pub fn new(frontend: &Frontend, peer: Peer) -> io::Result<Self> {
        let id = std::iter::repeat_with(draw_id).find(|id| frontend.clients.get(*id).is_none()).unwrap_or_default();
        // Some clients read the nonce as text.
        let nonce = random()?.map(|byte: u8| b'0' + byte % 64);
        // A client that is set to send its password in the clear puts its token in its first response.
        let max_response_bytes =
            if frontend.directory().users.take_tokens() { MAX_TOKEN_PACKET_BYTES } else { MAX_PACKET_BYTES };
        Ok(Self { peer, id, nonce, plugin: CACHING_SHA2, tls: None, sequence: 0, max_response_bytes })
    }

    pub fn has_shown_mariadb(&self) -> bool {
        self.plugin == NATIVE_PASSWORD
    }

    /// Sends the greeting, and returns the client's first packet.
    ///
    /// A client starts TLS right behind its request for it, so this reads not a byte too many.
    pub async fn greet(&mut self, frontend: &Frontend, stream: &mut Stream) -> Result<Vec<u8>, LoginError> {
        let defaults = defaults_to_show(frontend).await;
        if defaults.as_ref().is_some_and(|defaults| defaults.product != Product::MySql) {
            self.plugin = NATIVE_PASSWORD;
        }
        let mut capabilities = OFFERED;
        capabilities.set(Capabilities::CLIENT_SSL, frontend.tls.is_some() && matches!(stream, Stream::Tcp(_)));
        let greeting = Greeting {
            version: defaults.as_ref().map_or(UNKNOWN_VERSION, |known| &known.version).to_owned(),
            connection_id: self.id.cast_unsigned(),
            nonce: self.nonce,
            capabilities,
            collation: defaults.as_ref().map_or(LOGIN_COLLATION as u8, |known| known.collation),
            status: defaults.map_or(Status::SERVER_STATUS_AUTOCOMMIT, |known| known.status),
            plugin: self.plugin.to_vec(),
        };
        let (mut out, mut header) = (Vec::new(), [0; HEADER_BYTES]);
        write_packet(&mut out, &mut self.sequence, |out| greeting.write(out));
        stream.write_all(&out).await?;
        stream.read_exact(&mut header).await?;
        if proxy::is_header_start(&header) {
            self.sequence = 2;
            return Err(Rejection::unexpected_proxy_header().into());
        }
        let header =
            Header::read(&header).filter(|header| header.length <= self.max_response_bytes && header.sequence == 1);
        self.sequence = 2;
        let mut payload = vec![0; header.ok_or(Violation("this is no MySQL login, or one that is too long"))?.length];
        stream.read_exact(&mut payload).await?;
        Ok(payload)
    }

    /// Starts TLS if the client's `first` packet asks for it.
    pub async fn secure(&mut self, frontend: &Frontend, stream: Stream, first: &[u8]) -> io::Result<Link> {
        match (stream, &frontend.tls) {
            (Stream::Tcp(socket), Some(acceptor)) if Response::asks_for_tls(first) => {
                let (stream, info) = acceptor.accept(socket).await?;
                self.tls = Some(Arc::new(info));
                Ok(Link::new(stream))
            }
            (stream, _) => Ok(Link::new(stream)),
        }
    }

    pub async fn read_response(&mut self, link: &mut Link, first: Vec<u8>) -> Result<Response, LoginError> {
        let payload = match self.tls.is_some() {
            true => wire::receive(link, &mut self.sequence, self.max_response_bytes).await?,
            false if Response::asks_for_tls(&first) => return Err(Violation("TLS was not offered").into()),
            false => first,
        };
        Ok(Response::parse(&payload, OFFERED)?)
    }
}
