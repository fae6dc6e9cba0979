//! Provides sockets and TLS for clients, backends and Vault. Nothing here depends on a database's wire protocol.
//!
//! A [`Listener`] accepts a [`Stream`], and an [`Endpoint`] connects one. A [`Link`] adds buffers to a stream. On the
//! path of a query, bytes are read into the thread's [`Scratch`] buffer, pass through a [`Pipe`] that lets a protocol
//! edit them, and are written to the other link in the same poll.

mod link;
mod listener;
mod peer;
mod pipe;
pub mod proxy;
mod scratch;
mod siblings;
mod stream;
pub mod tls;

pub use link::{LINGER, Link, consume};
pub use listener::{ListenAddress, Listener, listen_tcp};
pub use peer::{Peer, is_loopback_host};
pub use pipe::Pipe;
pub use scratch::{Scratch, with_scratch};
pub use siblings::Siblings;
pub use stream::{Endpoint, SocketPath, Stream, TcpOptions};
