//! Formats one line of the audit trail.

use std::{fmt::Display, time::SystemTime};

use serde::{Serialize, Serializer};

const USUAL_BYTES: usize = 512;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum AuditEvent {
    Login,
    Refusal,
    Logout,
    Console,
    LeaseIssued,
    LeaseUsed,
    LeaseRevoked,
    /// leasepool has given a lease up without Vault's word that it has ended.
    LeaseAbandoned,
    BackendOpened,
    BackendClosed,
    Transaction,
    LinesDropped,
}

/// A JSON object whose fields stay in the order in which they were added.
pub struct AuditLine(Vec<u8>);

impl AuditLine {
    pub(super) fn new(event: AuditEvent, instance: &str) -> Self {
        let mut line = Self(Vec::with_capacity(USUAL_BYTES));
        line.time("time", SystemTime::now()).add("event", event).add("instance", instance);
        line
    }

    pub fn add(&mut self, key: &'static str, value: impl Serialize) -> &mut Self {
        // No value that the trail uses can fail to serialize.
        serde_json::to_writer(self.begin(key), &value).ok();
        self
    }

    pub fn text(&mut self, key: &'static str, value: impl Display) -> &mut Self {
        serde_json::Serializer::new(self.begin(key)).collect_str(&value).ok();
        self
    }

    /// Every time has the same length, so times can be compared as text.
    pub fn time(&mut self, key: &'static str, at: SystemTime) -> &mut Self {
        self.text(key, humantime::format_rfc3339_micros(at))
    }

    fn begin(&mut self, key: &'static str) -> &mut Vec<u8> {
        let start = if self.0.is_empty() { "{\"" } else { ",\"" };
        [start, key, "\":"].iter().for_each(|part| self.0.extend_from_slice(part.as_bytes()));
        &mut self.0
    }

    pub(super) fn finish(mut self) -> Vec<u8> {
        self.0.extend_from_slice(b"}\n");
        self.0
    }
}
