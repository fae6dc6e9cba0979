//! What operators and their tools see and do: the console, metrics, health and the status page.

mod actions;
mod command;
mod console;
mod http;
mod show;
mod status;
mod view;

use std::{sync::Arc, time::Instant};

pub use console::serve_console;
pub use http::serve_http;

use crate::{net::Peer, postgres::Door, telemetry::Scrape};

/// One line of the config in force. No secret is ever among them.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Setting {
    pub key: String,
    pub value: String,
    pub default: Option<String>,
    pub needs_restart: bool,
}

/// The running pooler, as far as an operator may see and steer it.
pub trait Operated: Send + Sync + 'static {
    fn door(&self) -> &Door;

    fn report(&self, scrape: &mut Scrape);

    /// Whether clients' tasks are being run, and if not, why.
    fn liveness(&self) -> impl Future<Output = Result<(), &'static str>> + Send;

    /// If not, why.
    fn readiness(&self) -> Result<(), &'static str>;

    fn started_at(&self) -> Instant;

    fn settings(&self) -> Vec<Setting>;

    /// `None` if the key is neither ours nor PgBouncer's.
    fn how_to_change(&self, key: &str) -> Option<String>;

    /// Besides loopback.
    fn shows_status_to(&self, peer: Peer) -> bool;

    /// Why the last reload failed, if it did.
    fn reload_error(&self) -> Option<String>;

    /// Returns the keys that have changed and need a restart.
    fn reload(self: &Arc<Self>) -> impl Future<Output = Result<Vec<&'static str>, String>> + Send;

    /// Does what SIGTERM does.
    fn shut_down(&self);
}
