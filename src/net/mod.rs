//! Sockets and TLS, for both legs and for Vault.

mod listener;
mod stream;
pub mod tls;

pub use listener::{DEFAULT_PORT, ListenAddress, Listener, Peer};
pub use stream::{Endpoint, Stream};
