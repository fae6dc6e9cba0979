//! What operators and their tools see and do, for pools of any protocol: the console, metrics, health and the page.
//!
//! All of it reaches the running pooler through [`PoolerHandle`]. A console command arrives as text at [`Console`].
//! `command` parses it. A SHOW then becomes a table in `show`, and any other command runs in `actions`. `http` serves
//! `/metrics`, the health checks, `status` and its short form, `summary`. All of those are made from a `View`, and
//! `advice` tells the reader where to type a command.

mod actions;
mod advice;
mod command;
mod console;
mod http;
mod show;
mod status;
mod summary;
mod view;

use std::{path::PathBuf, sync::Arc, time::Instant};

pub use advice::ConsoleLogin;
pub use console::Console;
pub use http::serve_http;

use crate::{
    frontend::Frontend,
    net::{Endpoint, Peer},
    telemetry::Scrape,
};

/// One line of the config in force. No secret is ever among them.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ConfigEntry {
    pub key: String,
    pub value: String,
    pub default: Option<String>,
    pub needs_restart: bool,
}

/// What a stop waits for. A later one in this list cuts an earlier one short.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StopMode {
    /// Clients are served until they leave.
    WaitForClients,
    /// Clients are served for as long as they hold a backend.
    WaitForServers,
    /// Open transactions may finish.
    Drain,
}

impl StopMode {
    pub fn label(self) -> &'static str {
        ["wait_for_clients", "wait_for_servers", "drain"][self as usize]
    }
}

/// The running pooler, as far as an operator may see and steer it.
pub trait PoolerHandle: Send + Sync + 'static {
    fn frontend(&self) -> &Frontend;

    fn report(&self, scrape: &mut Scrape);

    /// Whether clients' tasks are being run, and if not, why.
    fn liveness(&self) -> impl Future<Output = Result<(), &'static str>> + Send;

    /// Whether the pooler can serve clients, and if not, why.
    fn readiness(&self) -> Result<(), &'static str>;

    fn started_at(&self) -> Instant;

    /// Where clients connect.
    fn endpoints(&self) -> &[Endpoint];

    /// Returns the words of the shell command that sends `command` to the console.
    fn console_client(&self, login: &ConsoleLogin, command: &str) -> Vec<String>;

    /// The absolute path of the config file, if there is one.
    fn config_file(&self) -> Option<PathBuf>;

    fn settings(&self) -> Vec<ConfigEntry>;

    /// Says how to change a config key. Returns `None` if the key is neither leasepool's nor PgBouncer's.
    fn how_to_change(&self, key: &str) -> Option<String>;

    /// Whether a peer that is not on loopback may see the status page.
    fn shows_status_to(&self, peer: Peer) -> bool;

    /// Why the last reload failed, if it did.
    fn reload_error(&self) -> Option<String>;

    /// Returns the keys that have changed and need a restart.
    fn reload(self: &Arc<Self>) -> impl Future<Output = Result<Vec<&'static str>, String>> + Send;

    fn shut_down(&self, mode: StopMode);
}
