//! Listens on TCP addresses and Unix sockets.

use std::{
    fs, io,
    net::SocketAddr,
    os::{
        fd::AsFd,
        unix::fs::{FileTypeExt, MetadataExt, PermissionsExt},
    },
    path::{Path, PathBuf},
};

use socket2::SockRef;
use tokio::net::{TcpListener, TcpSocket, TcpStream, UnixListener, UnixStream};
use tracing::info;

use super::{Endpoint, Peer, Siblings, SocketPath, Stream, TcpOptions};

const BACKLOG: u32 = 4096;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ListenAddress {
    Tcp(SocketAddr),
    /// A further address of a name. It is left out if this machine does not have it, as when IPv6 is off.
    AlsoTcp(SocketAddr),
    /// A protocol's [`SocketPath`] makes the path of the socket from this.
    Socket(PathBuf),
}

pub enum Listener {
    Tcp(TcpListener),
    /// The number is the inode of the socket's file. A newer process may put its own socket at the same path, so the
    /// file is removed on drop only if the inode still matches.
    Unix(UnixListener, PathBuf, u64),
}

impl ListenAddress {
    pub fn is_local(&self) -> bool {
        match self {
            Self::Tcp(address) | Self::AlsoTcp(address) => Peer::Tcp(*address).is_local(),
            Self::Socket(..) => true,
        }
    }
}

/// Listens on `address`. With `siblings`, other processes of this user can listen there too.
pub fn listen_tcp(address: SocketAddr, siblings: Option<&Siblings>) -> io::Result<TcpListener> {
    listen(address, siblings, false)
}

fn listen(address: SocketAddr, siblings: Option<&Siblings>, is_only_v6: bool) -> io::Result<TcpListener> {
    let listener = match siblings.and_then(|siblings| siblings.take_listener(address)) {
        Some(shared) => TcpListener::from_std(shared)?,
        None => {
            let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
            socket.set_reuseaddr(true)?;
            socket.set_reuseport(siblings.is_some())?;
            if is_only_v6 {
                SockRef::from(&socket).set_only_v6(true)?;
            }
            // Accepted sockets inherit these options, which saves five system calls for each client.
            TcpOptions::OF_CLIENTS.apply_to(SockRef::from(&socket))?;
            socket.bind(address)?;
            socket.listen(BACKLOG)?
        }
    };
    if let Some(siblings) = siblings {
        siblings.offer(address, listener.as_fd().try_clone_to_owned()?);
    }
    Ok(listener)
}

impl Listener {
    /// Listens on every address. A Unix socket is named after the port of the first address, or after `default_port` if
    /// that address is not TCP.
    pub fn bind_all(
        addresses: &[ListenAddress],
        siblings: Option<&Siblings>,
        socket_path: SocketPath,
        default_port: u16,
    ) -> io::Result<Vec<Self>> {
        let (mut listeners, mut places) = (Vec::new(), Vec::new());
        for address in addresses {
            let place = match (address, listeners.first()) {
                (ListenAddress::Tcp(at) | ListenAddress::AlsoTcp(at), _) => Endpoint::Tcp(*at),
                (ListenAddress::Socket(path), Some(Self::Tcp(first))) => {
                    Endpoint::Unix(socket_path(path, first.local_addr()?.port()))
                }
                (ListenAddress::Socket(path), _) => Endpoint::Unix(socket_path(path, default_port)),
            };
            let is_optional = matches!(address, ListenAddress::AlsoTcp(_));
            let bound = match &place {
                // A name and one of its addresses may both be given.
                Endpoint::Tcp(at) if at.port() != 0 && places.contains(&place) => continue,
                Endpoint::Tcp(at) => listen(*at, siblings, is_optional && at.is_ipv6()).map(Self::Tcp),
                Endpoint::Unix(path) => Self::bind_unix(path, siblings.is_some()),
            };
            match bound {
                Ok(listener) => listeners.push(listener),
                Err(error) if is_optional => {
                    info!(address = %place, %error, "not listening on a further address of a name")
                }
                Err(error) => return Err(io::Error::new(error.kind(), format!("cannot listen on {place}: {error}"))),
            }
            places.push(place);
        }
        Ok(listeners)
    }

    fn bind_unix(path: &Path, may_take_over: bool) -> io::Result<Self> {
        let is_socket = fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket());
        let is_refused = |error: io::Error| error.kind() == io::ErrorKind::ConnectionRefused;
        let replaces =
            is_socket && (may_take_over || std::os::unix::net::UnixStream::connect(path).is_err_and(is_refused));
        // An old socket is replaced by a rename, so that clients never find the path missing.
        let draft = if replaces { path.with_file_name(format!(".s.{:08x}", fastrand::u32(..))) } else { path.into() };
        let listener = UnixListener::bind(&draft)?;
        // As with PostgreSQL, the directory's permissions decide who may connect.
        fs::set_permissions(&draft, fs::Permissions::from_mode(0o777))?;
        let inode = fs::symlink_metadata(&draft)?.ino();
        fs::rename(draft, path)?;
        Ok(Self::Unix(listener, path.to_owned(), inode))
    }

    pub fn endpoint(&self) -> io::Result<Endpoint> {
        match self {
            Self::Tcp(listener) => listener.local_addr().map(Endpoint::Tcp),
            Self::Unix(_, path, _) => Ok(Endpoint::Unix(path.clone())),
        }
    }

    pub async fn accept(&self) -> io::Result<(Stream, Peer)> {
        match self {
            Self::Tcp(listener) => listener.accept().await.map(|(socket, address)| tcp_client(socket, address)),
            Self::Unix(listener, ..) => unix_client(listener.accept().await?.0),
        }
    }

    /// Closes the listener. It first accepts and returns the connections in the backlog, which
    /// would otherwise be reset.
    pub fn close(self) -> Vec<(Stream, Peer)> {
        let listener = match &self {
            Self::Tcp(listener) => SockRef::from(listener),
            Self::Unix(listener, ..) => SockRef::from(listener),
        };
        let adopt = |(socket, address): (socket2::Socket, socket2::SockAddr)| {
            socket.set_nonblocking(true)?;
            match address.as_socket() {
                Some(address) => Ok(tcp_client(TcpStream::from_std(socket.into())?, address)),
                None => unix_client(UnixStream::from_std(socket.into())?),
            }
        };
        std::iter::from_fn(|| listener.accept().ok()).take(BACKLOG as usize).flat_map(adopt).collect()
    }
}

fn tcp_client(socket: TcpStream, address: SocketAddr) -> (Stream, Peer) {
    (Stream::Tcp(socket), Peer::Tcp(address))
}

fn unix_client(socket: UnixStream) -> io::Result<(Stream, Peer)> {
    let is_own_user = socket.peer_cred()?.uid() == rustix::process::geteuid().as_raw();
    Ok((Stream::Unix(socket), Peer::Unix { is_own_user }))
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Self::Unix(_, path, inode) = self
            && fs::symlink_metadata(&path).is_ok_and(|file| file.ino() == *inode)
        {
            fs::remove_file(path).ok();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_client_inherits_the_options_of_its_listener() {
        let listener = listen_tcp(([127, 0, 0, 1], 0).into(), None).unwrap();
        let _client = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let (accepted, _) = listener.accept().await.unwrap();
        let (socket, wanted) = (SockRef::from(&accepted), TcpOptions::OF_CLIENTS);
        assert!(socket.tcp_nodelay().unwrap() && socket.keepalive().unwrap());
        assert_eq!(socket.tcp_keepalive_time().unwrap(), wanted.idle);
        assert_eq!(socket.tcp_keepalive_interval().unwrap(), wanted.interval);
        assert_eq!(socket.tcp_keepalive_retries().unwrap(), wanted.count);
    }
}
