//! The session state that moves with a client from one backend to the next. It does no I/O.
//!
//! - [`Settings`] are what a session has set, and [`Parameters`] are what the server has announced.
//! - [`Statements`] are one client's prepared statements. All clients keep their text in one [`StatementTextStore`].
//! - [`StatementCache`] lists the statements that exist on one backend, each under an [`InternalName`].
//!
//! When a loan starts, the tracker compares the client's settings with the backend's, and replays them if they differ.
//! At a Bind, it finds the name in the client's statements, and then that statement's key in the backend's cache.

mod cache;
mod parameters;
mod settings;
mod statements;

pub use cache::{CachedStatement, InternalName, StatementCache};
pub use parameters::Parameters;
pub use settings::{SET_CONFIG, SET_LOCALLY, Settings, Values};
pub use statements::{NamedStatement, Statement, StatementText, Statements, row_shape};

use crate::frontend::fingerprint;
pub use crate::frontend::{StatementTextStore, TextId};
