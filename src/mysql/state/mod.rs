//! The session state that moves with a client from one backend to the next. It does no I/O.
//!
//! - [`Settings`] are a session's database, role, user variables and system [`variables`], where they differ from the
//!   server's [`Defaults`].
//! - [`Statements`] are one client's prepared statements, and a [`StatementCache`] lists those on one backend.

mod cache;
mod defaults;
mod gtids;
mod settings;
mod statements;
mod values;
pub mod variables;

pub use cache::StatementCache;
pub use defaults::{Defaults, Product};
pub use gtids::Gtids;
pub use settings::{Database, LOGIN_COLLATION, Settings};
pub use statements::{Statement, Statements};
pub use values::{Name, TypedValue, Value, is_on, literal, number, quote, text_literal};
