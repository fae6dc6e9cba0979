//! The audit trail: one JSON line for each event that a security team may ask about.
//!
//! The task that sees an event formats it with [`Audit::record`], and appends it to the `queue` in memory. A `writer`
//! thread empties the queue into the file, so no task ever waits for a disk or a pipe. Without `[audit]` there is no
//! thread, and an event costs one load of a flag.

mod line;
mod queue;
#[cfg(test)]
mod tests;
mod writer;

use std::{
    io,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

pub use line::{AuditEvent, AuditLine};
use parking_lot::{Condvar, Mutex};
use queue::Queue;
use tracing::warn;
pub use writer::AuditFile;
use writer::Writer;

use super::Scrape;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct AuditSettings {
    /// `None` means standard output.
    pub file: Option<PathBuf>,
    pub transactions: bool,
    pub when_full: WhenFull,
    pub queue_bytes: usize,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum WhenFull {
    #[default]
    Drop,
    Refuse,
}

/// A handle to one process's trail. The default records nothing until it is given a file.
#[derive(Clone, Default)]
pub struct Audit(Arc<Shared>);

struct Shared {
    is_on: AtomicBool,
    records_transactions: AtomicBool,
    /// Tells this process's lines from those of other processes, whose clients have the same ids.
    instance: String,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    queue: Queue,
    /// The thread that may take lines from the queue.
    writer: Option<Writer>,
    /// The writer must end once the queue is empty.
    is_closing: bool,
}

impl Default for Shared {
    fn default() -> Self {
        let (is_on, records_transactions, state, changed) = Default::default();
        Self { is_on, records_transactions, instance: format!("{:016x}", fastrand::u64(..)), state, changed }
    }
}

impl Audit {
    #[inline]
    pub fn is_on(&self) -> bool {
        self.0.is_on.load(Relaxed)
    }

    #[inline]
    pub fn records_transactions(&self) -> bool {
        self.0.records_transactions.load(Relaxed)
    }

    /// Queues a line, to which `describe` adds the event's own fields. Returns false if the line is not recorded.
    #[inline]
    pub fn record(&self, event: AuditEvent, describe: impl FnOnce(&mut AuditLine)) -> bool {
        self.is_on() && {
            let mut line = AuditLine::new(event, &self.0.instance);
            describe(&mut line);
            self.push(event, &line.finish())
        }
    }

    fn push(&self, event: AuditEvent, line: &[u8]) -> bool {
        let queue = &mut self.0.state.lock().queue;
        let (was_empty, is_queued) = (queue.is_empty(), queue.push(event, line));
        if was_empty || queue.is_urgent() {
            self.0.changed.notify_all();
        }
        is_queued
    }

    /// Whether new clients must be kept out, because their lines might be lost.
    pub fn refuses_logins(&self) -> bool {
        self.is_on() && self.0.state.lock().queue.refuses_logins()
    }

    /// Sends the lines to `file` from now on, along with those that are still queued.
    pub fn switch_to(&self, file: AuditFile, settings: &AuditSettings) -> io::Result<()> {
        let mut state = self.0.state.lock();
        if !state.writer.as_ref().is_some_and(|writer| writer.writes_to(&file)) {
            state.writer = Some(Writer::start(self.0.clone(), file)?);
            state.queue.set_in_flight(0);
        }
        state.queue.set_limit(settings.queue_bytes, settings.when_full);
        state.is_closing = false;
        self.0.is_on.store(true, Relaxed);
        self.0.records_transactions.store(settings.transactions, Relaxed);
        self.0.changed.notify_all();
        Ok(())
    }

    /// Records nothing more. What is queued is still written.
    pub fn close(&self) {
        self.0.is_on.store(false, Relaxed);
        self.0.records_transactions.store(false, Relaxed);
        self.0.state.lock().is_closing = true;
        self.0.changed.notify_all();
    }

    /// Closes the trail, and blocks for at most `limit` until the queue has been written.
    pub fn finish(&self, limit: Duration) {
        self.close();
        let mut state = self.0.state.lock();
        self.0.changed.wait_while_for(&mut state, |state| state.writer.is_some(), limit);
        if let bytes @ 1.. = state.queue.unwritten_bytes() {
            warn!(bytes, "the end of the audit trail could not be written");
        }
    }

    pub fn report(&self, scrape: &mut Scrape) {
        if self.is_on() {
            let queue = &self.0.state.lock().queue;
            let (queued, dropped, bytes) = (queue.lines_queued, queue.lines_dropped, queue.unwritten_bytes());
            scrape.counter("audit_lines_total", "Lines added to the audit trail's queue.", &[], queued);
            scrape.counter("audit_lines_dropped_total", "Lines that found that queue full.", &[], dropped);
            scrape.gauge("audit_queue_bytes", "Audit lines that are not written yet.", &[], bytes as f64);
        }
    }
}
