//! The `[audit]` table.

use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::{
    KeyError,
    values::{Keyword, in_range},
};
use crate::telemetry::{AuditSettings, WhenFull};

const DEFAULT_QUEUE_BYTES: usize = 4 << 20;

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields, default, expecting = "a table, such as { file = \"audit.jsonl\" }")]
pub struct AuditTable {
    file: PathBuf,
    transactions: bool,
    when_full: Keyword<WhenFull>,
    queue_bytes: Option<usize>,
}

impl AuditTable {
    pub(super) fn resolve(self, folder: &Path) -> Result<AuditSettings, KeyError> {
        let file = (self.file != Path::new("-")).then(|| folder.join(&self.file));
        let has_no_folder = |path: &PathBuf| !Path::new(".").join(path).parent().is_some_and(Path::is_dir);
        if self.file.as_os_str().is_empty() || file.as_ref().is_some_and(|path| path.is_dir()) {
            return Err(KeyError::at("file", "expected the path of a file, or \"-\" for standard output"));
        }
        if file.as_ref().is_some_and(has_no_folder) {
            return Err(KeyError::at("file", "its folder does not exist"));
        }
        let queue_bytes = in_range("queue_bytes", self.queue_bytes.unwrap_or(DEFAULT_QUEUE_BYTES), 4096..=1 << 28)?;
        Ok(AuditSettings { file, transactions: self.transactions, when_full: self.when_full.0, queue_bytes })
    }
}
