//! Reads a pooler's audit trail.

use std::{fs, path::PathBuf};

use serde_json::Value;

use super::{pooler::Pooler, wait_for};

/// Turns the trail on. More of its keys may follow.
pub const AUDIT: &str = "[audit]\nfile = 'audit.jsonl'\n";

impl Pooler {
    pub fn audit_file(&self) -> PathBuf {
        self.folder.path().join("audit.jsonl")
    }

    /// Returns the whole lines that have been written so far.
    pub fn trail(&self, event: &str) -> Vec<Value> {
        let text = fs::read_to_string(self.audit_file()).unwrap();
        let lines = text.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        lines.map(|line| serde_json::from_str::<Value>(line).unwrap()).filter(|line| line["event"] == event).collect()
    }

    /// Waits for at least `count` lines of this event, and returns them all.
    #[track_caller]
    pub fn audited(&self, event: &str, count: usize) -> Vec<Value> {
        wait_for(&format!("{count} lines of {event}"), || self.trail(event).len() >= count);
        self.trail(event)
    }
}

/// Returns these fields of each line, separated by spaces.
pub fn fields(lines: &[Value], keys: &str) -> Vec<String> {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    lines.iter().map(|line| keys.split(' ').map(|key| text(&line[key])).collect::<Vec<_>>().join(" ")).collect()
}
