//! The entries of the reply queue.

use crate::postgres::{sql::Name, state::Statement, wire::MAX_NAME_BYTES};

/// A reply that the server owes. Each entry holds what is needed to finish its message, or to undo it.
#[derive(Debug)]
pub enum Expected {
    Query,
    FunctionCall,
    Sync,
    Execute,
    /// CopyDone or CopyFail. It has no reply, but marks where the server stops ignoring Sync.
    CopyEnd {
        follows_sync: bool,
    },
    Bind(Option<ClientName>),
    Describe {
        renamed: Option<ClientName>,
        is_of_unnamed: bool,
    },
    /// A named Parse. It was sent under an internal name, and the tracker added a Describe.
    Parse {
        name: Name,
        number: u64,
        key: u128,
    },
    /// An unnamed Parse. The statement is `None` if it is too large to remember.
    ParseUnnamed(Option<Box<Statement>>),
    /// A named Parse that was forwarded under the client's name.
    ParseNative(Name),
    Close(Name),
    CloseUnnamed,
    /// A Close of a portal, or of a statement that the tracker does not know.
    CloseOther,
    /// A Close that the tracker sent, whose reply is dropped.
    InternalClose(Name),
    /// SQL that the tracker sent. Its replies are dropped, up to its last CloseComplete.
    Script {
        closes: u32,
        kind: ScriptKind,
    },
    /// A Describe that is meant to fail, so that the server really aborts the transaction.
    ForcedError(ForcedError),
    /// After a failed COPY, the server sends an unknown number of ReadyForQuery for the client's Syncs, one for the
    /// tracker's, and then a CloseComplete.
    Resync {
        is_sent: bool,
        withheld: Option<u8>,
        has_forwarded: bool,
    },
}

/// The error that the client gets in place of the server's error for the failed Describe.
#[derive(Debug, Clone, Copy)]
pub enum ForcedError {
    ColumnsChanged,
    TextEvicted,
    NeedsPrimary,
}

#[derive(Debug)]
pub enum ScriptKind {
    /// Puts the client's settings in force at the start of a loan, and runs its deferred BEGIN.
    Replay,
    /// Prepares an alias or a placeholder. Nothing is left to finish or undo.
    Aliases,
    CheckSequences,
    DiscardSequences,
    /// Prepares a client's statement again. `cached` is `None` for the unnamed statement.
    Prepare {
        cached: Option<CacheSlot>,
        types: Vec<u8>,
        columns: u64,
    },
}

/// Where a statement goes in the backend's cache, once it is prepared.
#[derive(Debug, Clone, Copy)]
pub struct CacheSlot {
    pub key: u128,
    pub number: u64,
    pub text_length: usize,
}

/// The client's name for a statement that was sent under an internal name, kept in case an error quotes it.
#[derive(Debug, Clone, Copy)]
pub struct ClientName([u8; MAX_NAME_BYTES], u8);

impl ClientName {
    pub fn new(name: &[u8]) -> Self {
        let mut bytes = [0; MAX_NAME_BYTES];
        let length = name.len().min(MAX_NAME_BYTES);
        bytes[..length].copy_from_slice(&name[..length]);
        Self(bytes, length as u8)
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0[..self.1.into()]
    }
}
