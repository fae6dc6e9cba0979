//! The PostgreSQL wire protocol, towards clients and towards servers.
//!
//! [`PgServer`] takes the connections of a listener, and gives each a task. A [`PgPool`] is one pool together with what
//! only PostgreSQL's clients need of it, and its [`PgConnector`] opens the backends.
//!
//! A client's task goes through these folders:
//!
//! 1. `login` reads the startup packet, runs TLS and SCRAM, and has the frontend admit the client.
//! 2. `relay` then moves its bytes, and borrows a backend for each transaction. A client of the admin console goes to
//!    `console` instead, and a replication client to `replication`.
//! 3. `tracker` follows the messages that pass, and says when the backend is free again. It uses `sql` to find
//!    statements that may leave state behind, and `state` to remember settings and prepared statements.
//! 4. `backend` logs in to the server, and runs leasepool's own SQL: probes, resets and checks.
//!
//! `wire` frames and encodes the messages for all of them. `routines` tells the scan which stored code is suspect,
//! and `listen` lets listeners share one backend.

mod backend;
mod console;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod libpq;
#[cfg(test)]
mod libpq_tests;
mod listen;
mod login;
mod peers;
mod pool;
mod relay;
mod replication;
mod routines;
mod server;
mod sql;
mod state;
mod tracker;
mod wire;

pub use backend::{MEMBER_SETTINGS, PgConnector, tls_config};
pub use libpq::{ALPN, DEFAULT_LISTEN_PORT, LIBPQ, SSL_MODES, psql_command, socket_path};
pub use pool::PgPool;
pub use server::PgServer;
pub use wire::MAX_NAME_BYTES;
