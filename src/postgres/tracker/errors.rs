//! Handles an error from the backend: rewrites its text for the client, and undoes the messages that the server skips.

use super::{
    context::Context,
    expected::{Expected, ForcedError, ScriptKind},
    unnamed::UnnamedStatement,
};
use crate::{
    frontend::Mode,
    postgres::{
        sql::Flags,
        state::InternalName,
        wire::{error_field, rewrite_error, sqlstate},
    },
    replicas::NEEDS_PRIMARY,
};

const SEQUENCE_ADVICE: &[u8] = b" (leasepool: transaction pooling keeps currval and lastval only within a \
    transaction; use RETURNING, or put both statements in one transaction)";
const TEXT_EVICTED: &[u8] = b"unnamed prepared statement does not exist: leasepool forgot its text to stay within \
    listen.max_statement_bytes; parse it again, or give it a name";

/// Writes a replacement for an error whose text would mislead the client. Returns whether it did.
pub fn rewrite(cx: &mut Context, body: &[u8]) -> bool {
    let [code, text] = [b'C', b'M'].map(|kind| error_field(body, kind).unwrap_or_default());
    let is = |wanted: &str| code == wanted.as_bytes();
    let reads_sequence = cx.server.loan.suspicions.suspects(Flags::READS_SEQUENCE);
    let needs_primary = match cx.server.replies.front() {
        Some(Expected::ForcedError(ForcedError::NeedsPrimary)) => is(sqlstate::UNKNOWN_STATEMENT),
        _ if cx.server.is_replica && cx.server.may_have_left_read_only() => {
            is(sqlstate::READ_ONLY_TRANSACTION) || is(sqlstate::NOT_IN_PREREQUISITE_STATE)
        }
        _ => false,
    };
    match cx.server.replies.front() {
        _ if cx.server.loan.is_timed_out && is(sqlstate::QUERY_CANCELED) => {
            rewrite_error(cx.pipe.inject(), body, &[(b'M', b"canceling statement due to leasepool's query_timeout")]);
        }
        Some(Expected::ForcedError(ForcedError::TextEvicted)) if is(sqlstate::UNKNOWN_STATEMENT) => {
            rewrite_error(cx.pipe.inject(), body, &[(b'M', TEXT_EVICTED)]);
        }
        _ if needs_primary => {
            cx.client.avoids_replicas = true;
            let changes = [(b'C', sqlstate::SERIALIZATION_FAILURE.as_bytes()), (b'M', NEEDS_PRIMARY.as_bytes())];
            rewrite_error(cx.pipe.inject(), body, &changes);
        }
        Some(Expected::ForcedError(ForcedError::ColumnsChanged)) if is(sqlstate::UNKNOWN_STATEMENT) => {
            // asyncpg retries the statement only if the error names this routine.
            let changes: [(_, &[u8]); 3] = [
                (b'C', sqlstate::FEATURE_NOT_SUPPORTED.as_bytes()),
                (b'M', b"cached plan must not change result type"),
                (b'R', b"RevalidateCachedQuery"),
            ];
            rewrite_error(cx.pipe.inject(), body, &changes);
        }
        Some(Expected::Bind(Some(renamed)) | Expected::Describe { renamed: Some(renamed), .. }) => {
            let Some(quoted) = InternalName::find_in(text)
                .filter(|_| is(sqlstate::UNKNOWN_STATEMENT) || is(sqlstate::PROTOCOL_VIOLATION))
            else {
                return false;
            };
            if is(sqlstate::UNKNOWN_STATEMENT) {
                cx.server.cache.invalidate();
            }
            let text = [&text[..quoted.start], renamed.as_bytes(), &text[quoted.end..]].concat();
            rewrite_error(cx.pipe.inject(), body, &[(b'M', &text)]);
        }
        _ if reads_sequence && cx.rules.mode != Mode::Session && is(sqlstate::NOT_IN_PREREQUISITE_STATE) => {
            rewrite_error(cx.pipe.inject(), body, &[(b'M', &[text, SEQUENCE_ADVICE].concat())]);
        }
        _ => return false,
    }
    true
}

/// Undoes the messages that the server will skip. After an extended-protocol message fails, it skips everything up
/// to the next Sync, even a Query.
pub fn skip_to_sync(cx: &mut Context) {
    match cx.server.replies.front() {
        Some(Expected::Query | Expected::FunctionCall | Expected::Sync | Expected::Resync { .. }) => return,
        None if !cx.server.is_in_batch() => return,
        // A failed Parse has already dropped the old unnamed statement.
        Some(Expected::ParseUnnamed(_)) => {
            cx.server.replies.pop();
            cx.server.change_unnamed(cx.client, UnnamedStatement::None);
        }
        _ => {}
    }
    while !matches!(cx.server.replies.front(), Some(Expected::Sync)) {
        let Some(reply) = cx.server.replies.pop() else { return cx.server.loan.batch.handle_error(false) };
        undo(cx, reply);
    }
}

fn undo(cx: &mut Context, reply: Expected) {
    match reply {
        Expected::Query | Expected::ParseUnnamed(_) | Expected::CloseUnnamed => cx.server.loan.unnamed.note_answer(),
        Expected::Parse { name, number, .. } => {
            cx.client.statements.remove(&name);
            cx.server.cache.discard(number);
        }
        Expected::Close(name) => {
            if let Some(named) = cx.client.statements.get_mut(&name) {
                named.is_closing = false;
            }
        }
        Expected::InternalClose(name) if !name.is_empty() => cx.server.cache.to_close.push(name),
        Expected::Script { kind: ScriptKind::DiscardSequences, .. } => cx.server.has_private_sequences = false,
        Expected::Script { kind: ScriptKind::Prepare { cached: Some(slot), .. }, .. } => {
            cx.server.cache.discard(slot.number)
        }
        _ => {}
    }
}
