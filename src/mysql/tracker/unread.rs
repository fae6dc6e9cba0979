//! What a probe must ask a backend, and what it finds.

use crate::mysql::state::{Database, Value, Variables};

/// What a client may have changed on its backend, which must be read before the client leaves that.
#[derive(Debug, Default, PartialEq)]
pub struct Unread {
    pub variables: Variables,
    pub database: bool,
    pub insert_id: bool,
    pub calls: Vec<Box<[u8]>>,
    /// The server has refused a write, so it may have been demoted.
    pub read_only: bool,
}

/// The answers to an [`Unread`].
#[derive(Debug, Default)]
pub struct Findings {
    pub values: Vec<(Variables, Value)>,
    pub database: Option<Database>,
    pub insert_id: Option<u64>,
    pub has_suspect_call: bool,
}

impl Unread {
    #[inline]
    pub fn has_settings(&self) -> bool {
        self.database || !self.variables.is_empty()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        !(self.has_settings() || self.insert_id || self.read_only) && self.calls.is_empty()
    }

    pub fn take(&mut self, scope: Scope) -> Self {
        let mut taken = std::mem::take(self);
        if scope == Scope::Settings {
            (self.insert_id, self.calls) = (std::mem::take(&mut taken.insert_id), std::mem::take(&mut taken.calls));
        }
        taken
    }
}

/// How much a probe reads. Reading the insert id clears it, so that waits until the client leaves.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    Settings,
    All,
}
