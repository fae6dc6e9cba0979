//! Talks to the other leasepool processes that serve the same address, as the old and the new one do in an upgrade.
//!
//! Closing one of two sockets that share a port resets the connections that are on their way to it. So a new process
//! does not bind its own: it asks a sibling for the very same socket, whose queue then outlives either of them. Siblings
//! also pass on the cancels that reach the wrong one.
//!
//! Each listens on one of a few abstract Unix sockets, and deals only with processes of its own user. A connection
//! carries one request, and one byte in answer. Old and new releases must agree on this.

use std::{
    io::{self, IoSlice, IoSliceMut, Write},
    mem::MaybeUninit,
    net::{Shutdown, SocketAddr, TcpListener},
    os::fd::{AsFd, OwnedFd},
    sync::OnceLock,
    time::Duration,
};

use aws_lc_rs::digest::{SHA256, digest};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use parking_lot::Mutex;
use rustix::{
    net::{
        RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
        recvmsg, sendmsg, sockopt::socket_peercred,
    },
    process::geteuid,
};
use socket2::{Domain, SockAddr, Socket, Type};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{UnixListener, UnixStream},
    time::{sleep, timeout},
};

use super::ListenAddress;

const MAX_SIBLINGS: usize = 16;
const MAX_REQUEST_BYTES: u64 = 512;
const TIMEOUT: Duration = Duration::from_secs(1);
/// A request for a listener is this byte and its address. Any other request is the caller's.
const LISTENER: u8 = b'L';

pub struct Siblings {
    /// What the names of their sockets start with.
    prefix: String,
    own_name: OnceLock<String>,
    offered: Mutex<Vec<(SocketAddr, OwnedFd)>>,
}

fn is_of_own_user(socket: impl AsFd) -> bool {
    socket_peercred(socket).is_ok_and(|peer| peer.uid == geteuid())
}

impl Siblings {
    /// Processes are siblings if their first address is the same.
    pub fn new(addresses: &[ListenAddress]) -> Self {
        let place = match addresses.first() {
            Some(ListenAddress::Tcp(address) | ListenAddress::AlsoTcp(address)) => address.to_string(),
            // A path may be longer than a socket's name can be.
            Some(ListenAddress::Socket(path)) => {
                BASE64_URL_SAFE_NO_PAD.encode(digest(&SHA256, path.as_os_str().as_encoded_bytes()))
            }
            None => String::new(),
        };
        let prefix = format!("leasepool/{}/{place}", geteuid().as_raw());
        Self { prefix, own_name: OnceLock::new(), offered: Mutex::default() }
    }

    fn others(&self) -> impl Iterator<Item = String> {
        (0..MAX_SIBLINGS).map(|slot| format!("{}/{slot}", self.prefix)).filter(|name| self.own_name.get() != Some(name))
    }

    /// Takes a name among the siblings. Returns `None` if this process has one already.
    pub fn join(&self) -> io::Result<Option<UnixListener>> {
        if self.own_name.get().is_some() {
            return Ok(None);
        }
        let bind =
            |name: String| UnixListener::bind(format!("\0{name}")).ok().inspect(|_| drop(self.own_name.set(name)));
        self.others()
            .find_map(bind)
            .map(Some)
            .ok_or_else(|| io::Error::other(format!("{MAX_SIBLINGS} processes share this address")))
    }

    pub(super) fn offer(&self, address: SocketAddr, listener: OwnedFd) {
        self.offered.lock().push((address, listener));
    }

    /// Call it when the listeners that `filter` accepts close, or these copies would keep them open.
    pub fn withdraw(&self, filter: impl Fn(SocketAddr) -> bool) {
        self.offered.lock().retain(|(address, _)| !filter(*address));
    }

    /// Returns a sibling's listener on this address, if one has it. This blocks.
    pub fn take_listener(&self, address: SocketAddr) -> Option<TcpListener> {
        let ask = |name: String| {
            // Anyone can take such a name and never accept, and only the write timeout limits a connect.
            let mut socket = Socket::new(Domain::UNIX, Type::STREAM, None).ok()?;
            socket.set_write_timeout(Some(TIMEOUT)).ok()?;
            socket.connect(&SockAddr::unix(format!("\0{name}")).ok()?).ok()?;
            socket.set_read_timeout(Some(TIMEOUT)).ok().filter(|()| is_of_own_user(&socket))?;
            socket.write_all(&[&[LISTENER], address.to_string().as_bytes()].concat()).ok()?;
            socket.shutdown(Shutdown::Write).ok()?;
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut control = RecvAncillaryBuffer::new(&mut space);
            recvmsg(&socket, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC).ok()?;
            let RecvAncillaryMessage::ScmRights(mut passed) = control.drain().next()? else { return None };
            passed
                .next()
                .map(TcpListener::from)
                .filter(|listener| listener.local_addr().is_ok_and(|own| own == address))
        };
        self.others().filter(|_| address.port() != 0).find_map(ask)
    }

    /// Puts a request to each sibling in turn, and returns whether one has said yes.
    pub async fn ask(&self, request: &[u8]) -> bool {
        for name in self.others() {
            let exchange = async {
                let mut socket =
                    UnixStream::connect(format!("\0{name}")).await.ok().filter(|socket| is_of_own_user(socket))?;
                socket.write_all(request).await.and(socket.shutdown().await).ok()?;
                socket.read_u8().await.ok()
            };
            if timeout(TIMEOUT, exchange).await == Ok(Some(1)) {
                return true;
            }
        }
        false
    }

    /// Answers the siblings. `answer` gets what they [`ask`](Self::ask).
    pub async fn serve(&self, listener: UnixListener, answer: impl Fn(&[u8]) -> bool) {
        loop {
            match listener.accept().await {
                Ok((socket, _)) if is_of_own_user(&socket) => drop(timeout(TIMEOUT, self.reply(socket, &answer)).await),
                Ok(_) => {}
                Err(_) => sleep(TIMEOUT / 10).await,
            }
        }
    }

    async fn reply(&self, mut socket: UnixStream, answer: &impl Fn(&[u8]) -> bool) -> io::Result<()> {
        let mut request = Vec::new();
        (&mut socket).take(MAX_REQUEST_BYTES).read_to_end(&mut request).await?;
        let [LISTENER, wanted @ ..] = &request[..] else { return socket.write_u8(answer(&request).into()).await };
        let offered = self.offered.lock();
        let Some((_, listener)) = offered.iter().find(|(address, _)| address.to_string().as_bytes() == wanted) else {
            return Ok(());
        };
        let (passed, mut space) = ([listener.as_fd()], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&passed));
        Ok(sendmsg(&socket, &[IoSlice::new(&[1])], &mut control, SendFlags::NOSIGNAL).map(drop)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sibling_that_never_accepts_is_given_up_on() {
        let port = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = port.local_addr().unwrap();
        let siblings = Siblings::new(&[ListenAddress::Tcp(address)]);
        let name = SockAddr::unix(format!("\0{}", siblings.others().next().unwrap())).unwrap();
        let [stuck, queued] = [0; 2].map(|_| Socket::new(Domain::UNIX, Type::STREAM, None).unwrap());
        stuck.bind(&name).and_then(|()| stuck.listen(0)).and_then(|()| queued.connect(&name)).unwrap();
        assert!(siblings.take_listener(address).is_none());
    }
}
