//! Listening on TCP addresses and Unix sockets.

use std::{
    fmt, fs, io,
    net::SocketAddr,
    os::unix::fs::{FileTypeExt, PermissionsExt},
    path::{Path, PathBuf},
};

use tokio::net::{TcpListener, TcpSocket, UnixListener};

use super::{Endpoint, Stream};

pub const DEFAULT_PORT: u16 = 6432;
const BACKLOG: u32 = 4096;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ListenAddress {
    Tcp(SocketAddr),
    SocketDirectory(PathBuf),
}

pub enum Listener {
    Tcp(TcpListener),
    Unix(UnixListener, PathBuf),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Peer {
    Tcp(SocketAddr),
    Unix,
}

pub(super) fn socket_path(directory: &Path, port: u16) -> PathBuf {
    directory.join(format!(".s.PGSQL.{port}"))
}

impl ListenAddress {
    pub fn is_local(&self) -> bool {
        match self {
            Self::Tcp(address) => Peer::Tcp(*address).is_local(),
            Self::SocketDirectory(..) => true,
        }
    }
}

impl Peer {
    pub fn is_local(self) -> bool {
        match self {
            Self::Tcp(address) => address.ip().to_canonical().is_loopback(),
            Self::Unix => true,
        }
    }
}

impl Listener {
    /// A socket is named `.s.PGSQL.<port>`, as libpq expects, after the first TCP port before it in the list.
    pub fn bind_all(addresses: &[ListenAddress]) -> io::Result<Vec<Self>> {
        let mut listeners = Vec::new();
        for address in addresses {
            let port = match listeners.first() {
                Some(Self::Tcp(first)) => first.local_addr()?.port(),
                _ => DEFAULT_PORT,
            };
            listeners.push(Self::bind(address, port)?);
        }
        Ok(listeners)
    }

    fn bind(address: &ListenAddress, port: u16) -> io::Result<Self> {
        let (bound, place) = match address {
            ListenAddress::Tcp(address) => (Self::bind_tcp(*address).map(Self::Tcp), Endpoint::Tcp(*address)),
            ListenAddress::SocketDirectory(directory) => {
                let path = socket_path(directory, port);
                (Self::bind_unix(&path), Endpoint::Unix(path))
            }
        };
        bound.map_err(|error| io::Error::new(error.kind(), format!("cannot listen on {place}: {error}")))
    }

    fn bind_tcp(address: SocketAddr) -> io::Result<TcpListener> {
        let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    }

    fn bind_unix(path: &Path) -> io::Result<Self> {
        let is_socket = fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket());
        let is_refused = |error: io::Error| error.kind() == io::ErrorKind::ConnectionRefused;
        if is_socket && std::os::unix::net::UnixStream::connect(path).is_err_and(is_refused) {
            fs::remove_file(path)?;
        }
        let listener = Self::Unix(UnixListener::bind(path)?, path.to_owned());
        // As with PostgreSQL, the directory's permissions decide who may connect.
        fs::set_permissions(path, fs::Permissions::from_mode(0o777))?;
        Ok(listener)
    }

    pub fn endpoint(&self) -> io::Result<Endpoint> {
        match self {
            Self::Tcp(listener) => listener.local_addr().map(Endpoint::Tcp),
            Self::Unix(_, path) => Ok(Endpoint::Unix(path.clone())),
        }
    }

    pub async fn accept(&self) -> io::Result<(Stream, Peer)> {
        match self {
            Self::Tcp(listener) => {
                let (socket, address) = listener.accept().await?;
                Ok((Stream::tuned(socket)?, Peer::Tcp(address)))
            }
            Self::Unix(listener, _) => Ok((Stream::Unix(listener.accept().await?.0), Peer::Unix)),
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Self::Unix(_, path) = self {
            fs::remove_file(path).ok();
        }
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => address.fmt(f),
            Self::Unix => f.write_str("unix"),
        }
    }
}
