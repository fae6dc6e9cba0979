//! The thread that writes the queued lines to the audit file.
//!
//! Each file has a thread of its own. So a file that is stuck cannot keep a reload from switching to another.

use std::{
    fs::{File, OpenOptions},
    io::{self, Write},
    os::{
        fd::AsFd,
        unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt},
    },
    path::Path,
    sync::Arc,
    thread::{self, ThreadId},
    time::Duration,
};

use tracing::{info, warn};

use super::{AuditEvent, AuditLine, Shared, State};

/// The lines of this span share one write.
const BATCH_TIME: Duration = Duration::from_millis(20);
const RETRY_AFTER: Duration = Duration::from_millis(200);
/// A longer write to a pipe may be mixed with another writer's, such as that of the log.
const PIPE_BUF: usize = 4096;

pub struct AuditFile {
    file: File,
    /// The device and the inode.
    id: (u64, u64),
    max_write: usize,
    /// A crash or a full disk has left half a line at its end.
    is_torn: bool,
}

pub struct Writer {
    thread: ThreadId,
    file_id: (u64, u64),
}

impl AuditFile {
    /// With no path, it is standard output.
    pub fn open(path: Option<&Path>) -> io::Result<Self> {
        let file = match path {
            None => io::stdout().as_fd().try_clone_to_owned()?.into(),
            Some(path) => {
                // Opening a named pipe only for writing would block until it has a reader.
                let is_pipe = path.metadata().is_ok_and(|file| file.file_type().is_fifo());
                OpenOptions::new().read(is_pipe).append(true).create(true).mode(0o640).open(path).map_err(|error| {
                    io::Error::new(error.kind(), format!("cannot open the audit file {}: {error}", path.display()))
                })?
            }
        };
        let metadata = file.metadata()?;
        let max_write = if metadata.is_file() { usize::MAX } else { PIPE_BUF };
        let mut last = [b'\n'];
        if let Some((path, end)) = path.zip(metadata.len().checked_sub(1)).filter(|_| metadata.is_file()) {
            File::open(path).and_then(|file| file.read_exact_at(&mut last, end)).ok();
        }
        let is_torn = last != [b'\n'];
        Ok(Self { file, id: (metadata.dev(), metadata.ino()), max_write, is_torn })
    }

    /// Writes as many whole lines as fit in one write, or else the first.
    fn write_some(&mut self, lines: &[u8]) -> io::Result<usize> {
        if self.is_torn {
            self.file.write_all(b"\n")?;
            self.is_torn = false;
        }
        let whole = memchr::memrchr(b'\n', &lines[..lines.len().min(self.max_write)]);
        let end = whole.or_else(|| memchr::memchr(b'\n', lines)).map_or(lines.len(), |last| last + 1);
        match self.file.write(&lines[..end])? {
            0 => Err(io::ErrorKind::WriteZero.into()),
            written => Ok(written),
        }
    }
}

impl Writer {
    /// The thread works for as long as the state names it. So call this under the state's lock.
    pub(super) fn start(shared: Arc<Shared>, mut file: AuditFile) -> io::Result<Self> {
        let file_id = file.id;
        let thread = thread::Builder::new()
            .name("audit".into())
            .spawn(move || while next_batch(&shared).is_some_and(|batch| write_batch(&shared, &mut file, &batch)) {})?;
        Ok(Self { thread: thread.thread().id(), file_id })
    }

    pub fn writes_to(&self, file: &AuditFile) -> bool {
        self.file_id == file.id
    }
}

fn is_current(state: &State) -> bool {
    state.writer.as_ref().is_some_and(|writer| writer.thread == thread::current().id())
}

/// Returns `None` when this thread must end.
fn next_batch(shared: &Shared) -> Option<Vec<u8>> {
    let mut state = shared.state.lock();
    if is_current(&state) {
        state.queue.set_in_flight(0);
    }
    let may_wait = |state: &State| is_current(state) && !state.is_closing;
    shared.changed.wait_while(&mut state, |state| may_wait(state) && state.queue.is_empty());
    shared.changed.wait_while_for(&mut state, |state| may_wait(state) && !state.queue.is_urgent(), BATCH_TIME);
    if !is_current(&state) {
        return None;
    }
    if state.is_closing && state.queue.is_empty() {
        state.writer = None;
        shared.changed.notify_all();
        return None;
    }
    let (mut batch, dropped) = state.queue.take();
    drop(state);
    if dropped > 0 {
        warn!(lines = dropped, "the audit trail has lost lines to a full queue");
        let mut line = AuditLine::new(AuditEvent::LinesDropped, &shared.instance);
        line.add("count", dropped);
        batch.extend(line.finish());
    }
    Some(batch)
}

/// Tries until the batch is written. Returns false if this thread must end first, and puts the rest back.
fn write_batch(shared: &Shared, file: &mut AuditFile, batch: &[u8]) -> bool {
    let (mut written, mut is_failing) = (0, false);
    while written < batch.len() {
        let error = match file.write_some(&batch[written..]) {
            Ok(count) => {
                written += count;
                continue;
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            Err(error) => error,
        };
        if !std::mem::replace(&mut is_failing, true) {
            warn!(%error, "cannot write the audit trail");
        }
        thread::sleep(RETRY_AFTER);
        let mut state = shared.state.lock();
        if !is_current(&state) || state.is_closing {
            state.queue.put_back(&batch[memchr::memrchr(b'\n', &batch[..written]).map_or(0, |last| last + 1)..]);
            if is_current(&state) {
                state.writer = None;
                state.queue.set_in_flight(0);
            }
            shared.changed.notify_all();
            return false;
        }
    }
    if is_failing {
        info!("the audit trail can be written again");
    }
    true
}
