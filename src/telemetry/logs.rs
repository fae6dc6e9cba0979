//! Where and how log lines are written.

use std::io::{IsTerminal, stderr};

use tracing::level_filters::LevelFilter;
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

/// Logs to standard error. Only our own lines pass, at any level: the HTTP and Vault crates log secrets.
pub fn install(format: Format, level: LevelFilter) {
    let lines = fmt::layer().with_writer(stderr).with_target(false);
    let lines = match format {
        Format::Text => lines.with_ansi(stderr().is_terminal()).boxed(),
        Format::Json => lines.json().flatten_event(true).boxed(),
    };
    tracing_subscriber::registry().with(lines.with_filter(Targets::new().with_target("leasepool", level))).init();
}
