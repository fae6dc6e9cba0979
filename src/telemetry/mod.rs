//! Writes logs and the audit trail, and collects metrics.
//!
//! - [`logs`] installs the `tracing` subscriber. A line passes the level filter and `LogRateLimit`, and then joins a
//!   queue that another thread writes to standard error.
//! - [`Audit`] takes the lines of the audit trail, which have a queue and a thread of their own.
//! - [`LabeledCounter`] and [`Histogram`] are plain numbers, which their owner keeps under its own lock.
//! - [`Scrape`] is one answer to `/metrics`.
//!
//! There is no global registry of metrics. A request for `/metrics` makes an empty `Scrape`, each owner adds its
//! numbers to it in a `report` method, and [`Scrape::into_text`] encodes them for Prometheus. To add a metric, keep the
//! number in its owner and add a line to that method.

mod audit;
mod counts;
pub mod logs;
mod rate_limit;
mod scrape;

pub use audit::{Audit, AuditEvent, AuditFile, AuditLine, AuditSettings, WhenFull};
pub use counts::{Histogram, LabeledCounter};
pub use scrape::Scrape;
