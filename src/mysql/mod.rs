//! The wire protocol of MariaDB and MySQL, towards clients and towards servers.
//!
//! [`MyServer`] takes the connections of a listener, and gives each a task. A [`MyPool`] is one pool together with what
//! only this protocol's clients need of it, and its [`MyConnector`] opens the backends.
//!
//! A client's task goes through these folders:
//!
//! 1. `login` sends the greeting, runs TLS and the password exchange, and has the frontend admit the client.
//! 2. `relay` then moves its bytes, and borrows a backend for each transaction. A client of the admin console goes to
//!    `console` instead.
//! 3. `tracker` follows the packets that pass, and says when the backend is free again. It uses `sql` to find
//!    statements that may leave state behind, and `state` to remember settings and prepared statements.
//! 4. `backend` logs in to the server, and runs leasepool's own SQL: set-up, probes, resets and checks.
//!
//! `wire` frames and encodes the packets for all of them, and `routines` tells the scan which stored code is suspect.

mod backend;
mod console;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod login;
mod pool;
mod relay;
mod routines;
mod server;
mod sql;
mod state;
mod tracker;
mod url;
mod wire;

pub use backend::{Backend, MyConnector, NO_BUDGETS, TlsSettings};
pub use pool::MyPool;
pub use server::MyServer;
pub use url::{DEFAULT_LISTEN_PORT, MYSQL, client_command, socket_path};
