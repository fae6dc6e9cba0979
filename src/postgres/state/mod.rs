//! What a client would have on a connection of its own, and what a backend has now. Pure.

mod cache;
mod memory;
mod parameters;
mod settings;
mod statements;

pub use cache::{Cached, OwnName, StatementCache};
pub use memory::{DEFAULT_LIMIT as DEFAULT_STATEMENT_BYTES, StatementMemory, Ticket};
pub use parameters::Parameters;
pub use settings::{SET_CONFIG, SET_LOCALLY, Settings};
pub use statements::{Named, Statement, Statements, Text, row_shape};

/// Stands for some text when deciding what clients may share, so it must be safe against forgery. Nothing is zero.
fn fingerprint<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> u128 {
    let mut parts = parts.into_iter().peekable();
    if parts.peek().is_none() {
        return 0;
    }
    let mut digest = aws_lc_rs::digest::Context::new(&aws_lc_rs::digest::SHA256);
    for part in parts {
        digest.update(&part.len().to_le_bytes());
        digest.update(part);
    }
    digest.finish().as_ref().first_chunk().map_or(0, |half| u128::from_le_bytes(*half))
}
