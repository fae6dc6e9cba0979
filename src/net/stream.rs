//! One type for every kind of connection, so that the relay is not generic and needs no `dyn`.

use std::{
    fmt, io,
    net::SocketAddr,
    path::{Path, PathBuf},
    pin::Pin,
    task::{Context, Poll, Waker},
    time::Duration,
};

use rustix::{io::Errno, net::SendFlags};
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::{TcpStream, UnixStream},
};
use tokio_rustls::TlsStream;

/// The TCP options that decide how soon the kernel drops a silent peer. A zero keeps the system's default.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct TcpOptions {
    pub keepalives: bool,
    pub idle: Duration,
    pub interval: Duration,
    pub count: u32,
    /// How long sent bytes may stay unacknowledged.
    pub user_timeout: Duration,
}

impl TcpOptions {
    pub(crate) const OF_CLIENTS: Self = Self {
        keepalives: true,
        idle: Duration::from_secs(30),
        interval: Duration::from_secs(10),
        count: 3,
        user_timeout: Duration::ZERO,
    };

    /// These give up on a silent server after 30 s.
    pub(crate) const OF_BACKENDS: Self = Self {
        keepalives: true,
        idle: Duration::from_secs(10),
        interval: Duration::from_secs(5),
        count: 4,
        user_timeout: Duration::from_secs(30),
    };

    /// Sets these options on `socket`, and turns off Nagle's algorithm.
    pub(super) fn apply_to(&self, socket: SockRef) -> io::Result<()> {
        socket.set_tcp_nodelay(true)?;
        let mut keepalive = TcpKeepalive::new();
        if !self.idle.is_zero() {
            keepalive = keepalive.with_time(self.idle);
        }
        if !self.interval.is_zero() {
            keepalive = keepalive.with_interval(self.interval);
        }
        if self.count > 0 {
            keepalive = keepalive.with_retries(self.count);
        }
        if self.keepalives {
            socket.set_tcp_keepalive(&keepalive)?;
        }
        #[cfg(target_os = "linux")]
        if !self.user_timeout.is_zero() {
            socket.set_tcp_user_timeout(Some(self.user_timeout))?;
        }
        Ok(())
    }
}

#[derive(Debug)]
pub enum Stream {
    Tcp(TcpStream),
    Unix(UnixStream),
    Tls(Box<TlsStream<TcpStream>>),
}

/// A protocol's rule for naming a Unix socket, given a configured path and a port.
pub type SocketPath = fn(&Path, u16) -> PathBuf;

/// The address at which a server or a listener accepts connections.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Endpoint {
    /// An address and a port.
    Tcp(SocketAddr),
    /// The path of the socket itself.
    Unix(PathBuf),
}

impl Endpoint {
    /// Looks up every address of a host. A host that starts with `/` stands for a Unix socket.
    pub(crate) async fn resolve(host: &str, port: u16, socket_path: SocketPath) -> io::Result<Vec<Self>> {
        if host.starts_with('/') {
            return Ok(vec![Self::Unix(socket_path(host.as_ref(), port))]);
        }
        Ok(tokio::net::lookup_host((host, port)).await?.map(Self::Tcp).collect())
    }

    pub(crate) async fn connect(&self, tcp_options: &TcpOptions) -> io::Result<Stream> {
        match self {
            Self::Tcp(address) => {
                let socket = TcpStream::connect(address).await?;
                tcp_options.apply_to(SockRef::from(&socket)).map(|()| Stream::Tcp(socket))
            }
            Self::Unix(path) => UnixStream::connect(path).await.map(Stream::Unix),
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => address.fmt(f),
            Self::Unix(path) => path.display().fmt(f),
        }
    }
}

impl Stream {
    /// Returns the system user at the other end of a Unix socket.
    pub fn peer_uid(&self) -> Option<u32> {
        if let Self::Unix(socket) = self { socket.peer_cred().ok().map(|peer| peer.uid()) } else { None }
    }

    pub fn local_address(&self) -> Option<SocketAddr> {
        match self {
            Self::Tcp(socket) => socket.local_addr().ok(),
            Self::Unix(_) => None,
            Self::Tls(tls) => tls.get_ref().0.local_addr().ok(),
        }
    }

    /// Returns the TLS version and the cipher suite.
    pub fn describe_tls(&self) -> Option<Box<str>> {
        let Self::Tls(tls) = self else { return None };
        let session = tls.get_ref().1;
        let version = session.protocol_version()?.as_str()?.replace('_', ".");
        Some(format!("{version}/{}", session.negotiated_cipher_suite()?.suite().as_str()?).into())
    }

    /// Whether an idle socket has data, an error or an EOF to read. This makes no system call unless it is ready.
    pub fn has_input(&self) -> bool {
        !self.try_read_raw(&mut [0]).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
    }

    /// Has `waker` woken once the socket may have data or an EOF to read.
    pub fn wake_on_input(&self, waker: &Waker) {
        if self.poll_read_ready(&mut Context::from_waker(waker)).is_ready() {
            waker.wake_by_ref();
        }
    }

    /// Returns `Ready` once the socket may have data or an EOF to read. It makes no system call.
    pub fn poll_read_ready(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        match self {
            Self::Tcp(socket) => socket.poll_read_ready(cx),
            Self::Unix(socket) => socket.poll_read_ready(cx),
            Self::Tls(tls) => tls.get_ref().0.poll_read_ready(cx),
        }
    }

    /// Reads straight from the socket and bypasses TLS. Use it only to find out whether anything has arrived.
    pub fn try_read_raw(&self, buffer: &mut [u8]) -> io::Result<usize> {
        match self {
            Self::Tcp(socket) => socket.try_read(buffer),
            Self::Unix(socket) => socket.try_read(buffer),
            Self::Tls(tls) => tls.get_ref().0.try_read(buffer),
        }
    }
}

macro_rules! on_inner {
    ($stream:expr, $inner:ident => $call:expr) => {
        match $stream.get_mut() {
            Stream::Tcp($inner) => $call,
            Stream::Unix($inner) => $call,
            Stream::Tls($inner) => $call,
        }
    };
}

impl AsyncRead for Stream {
    #[inline]
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        on_inner!(self, inner => Pin::new(inner).poll_read(cx, buffer))
    }
}

impl AsyncWrite for Stream {
    #[inline]
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        // A socket nearly always has room, so tokio is asked only once it has none.
        let sent = match &*self {
            Self::Tcp(socket) => rustix::net::send(socket, bytes, SendFlags::empty()),
            Self::Unix(socket) => rustix::net::send(socket, bytes, SendFlags::empty()),
            Self::Tls(_) => Err(Errno::WOULDBLOCK),
        };
        if sent != Err(Errno::WOULDBLOCK) {
            return Poll::Ready(sent.map_err(Into::into));
        }
        on_inner!(self, inner => Pin::new(inner).poll_write(cx, bytes))
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        on_inner!(self, inner => Pin::new(inner).poll_flush(cx))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        on_inner!(self, inner => Pin::new(inner).poll_shutdown(cx))
    }
}
