//! A connection pooler for PostgreSQL, MariaDB and MySQL whose backend credentials come from Vault.
//!
//! To run one inside another program, load a [`Config`] and hand it to [`Pooler::bind`].
#![warn(missing_docs, clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod admin;
mod app;
mod budget;
#[doc(hidden)]
pub mod cli;
mod clock;
mod config;
mod credentials;
mod frontend;
mod hosts;
mod mysql;
mod net;
mod pool;
mod postgres;
mod replicas;
mod supervisor;
mod telemetry;
mod text;

pub use app::Pooler;
pub use config::{Config, ConfigError, Overrides};
pub use net::Endpoint;
#[cfg(fuzzing)]
#[doc(hidden)]
pub use {frontend::fuzzing as frontend_fuzzing, mysql::fuzzing as mysql_fuzzing, postgres::fuzzing};
