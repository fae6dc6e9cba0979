//! Handles the backend's messages. Each is matched with the reply queue, and then forwarded, dropped or replaced.

use std::sync::Arc;

use super::{
    context::Context,
    errors,
    expected::{Expected, ScriptKind},
    failures,
    loan::LoanPhase,
    outcome::Fault,
    sequences::SequenceCheck,
    transaction::{IDLE, IN_TRANSACTION},
    unnamed::{MAX_INLINE_BYTES, UnnamedStatement},
};
use crate::{
    frontend::Mode,
    pool::Ending,
    postgres::{
        sql::Flags,
        state::{CachedStatement, Statement, Statements, row_shape},
        wire::{Fields, MAX_INSPECTED_BYTES, Message, PgError, Violation, error_field, sqlstate, write},
    },
};

const UNEXPECTED: Violation = Violation("the server sent a reply that nothing asked for");

/// Takes the backend's messages from the pipe, until one is incomplete.
pub fn handle_messages(cx: &mut Context) -> Result<(), Fault> {
    if !cx.server.loan.notice.is_empty() && cx.server.replies.finish_tail(cx.pipe) {
        cx.pipe.inject().append(&mut cx.server.loan.notice);
    }
    while !cx.server.is_at_probe() && cx.server.replies.stream_rows(cx.pipe).map_err(Fault::Server)? {
        let Some(message) = Message::peek(cx.pipe.rest(), |_, _| Ok(MAX_INSPECTED_BYTES)).map_err(Fault::Server)?
        else {
            break;
        };
        let is_forwarded = match message.tag {
            b'E' => error(cx, &message)?,
            b'Z' if cx.server.probe_ahead.is_some()
                && message.body == [IN_TRANSACTION]
                && cx.server.replies.is_last() =>
            {
                return Err(Fault::Server(Violation("a transaction is open where none could be")));
            }
            b'Z' if cx.rules.mode == Mode::Statement && message.body != [IDLE] => return Err(left_transaction_open()),
            _ => reply(cx, &message).map_err(Fault::Server)?,
        };
        cx.server.replies.consume(&message, is_forwarded, cx.pipe);
    }
    Ok(())
}

#[cold]
fn left_transaction_open() -> Fault {
    Violation("transaction blocks not allowed in statement pooling mode").into()
}

/// Returns whether the error is forwarded as it is.
fn error(cx: &mut Context, message: &Message) -> Result<bool, Fault> {
    let field = |kind| error_field(message.body, kind).unwrap_or_default();
    if matches!(field(b'V'), b"FATAL" | b"PANIC") {
        // An idle client is not sent the error, because its next request can use another backend. The exception is
        // `idle_session_timeout`, which is meant to end the client's session.
        let goes_unnoticed = cx.server.may_close_unnoticed(cx.client, cx.rules);
        let is_forwarded = !(goes_unnoticed && field(b'C') != sqlstate::IDLE_SESSION_TIMEOUT.as_bytes());
        (cx.server.is_broken, cx.server.loan.has_forwarded_fatal) = (true, is_forwarded);
        return Ok(is_forwarded);
    }
    if let Some(Expected::InternalClose(_)) = cx.server.replies.front() {
        return Err(Fault::Client(Ending::RestoreFailed, PgError::from_server(message.body)));
    }
    if cx.server.is_replaying() {
        let cause = PgError::from_server(message.body);
        let has_begin = cx.server.loan.transaction.implied_status.is_some();
        let what = if has_begin { "settings and transaction" } else { "settings" };
        let text = format!("cannot restore this session's {what} on another backend: {}", cause.text);
        return Err(Fault::Client(Ending::RestoreFailed, PgError::new(&cause.code, text)));
    }
    let loan = &mut cx.server.loan;
    loan.suspicions.has_seen_error = true;
    loan.failure = failures::describe(message.body, loan.is_cancelled).or(loan.failure);
    let is_rewritten = message.uninspected == 0 && errors::rewrite(cx, message.body);
    if cx.server.replies.end_copy() {
        if let Some(Expected::Query) = cx.server.replies.pop() {
            cx.server.change_unnamed(cx.client, UnnamedStatement::None);
        }
        cx.server.replies.start_resync()?;
    } else {
        errors::skip_to_sync(cx);
    }
    Ok(!is_rewritten)
}

/// Returns whether the message is forwarded.
fn reply(cx: &mut Context, message: &Message) -> Result<bool, Violation> {
    let Some(head) = cx.server.replies.front_mut() else { return unsolicited(cx, message) };
    match (message.tag, head) {
        (b'A' | b'S', _) => return unsolicited(cx, message),
        (_, Expected::Script { .. }) => return script_reply(cx, message).map(|()| false),
        (_, Expected::Resync { .. }) => return resync_reply(cx, message),
        (b'N', _) | (b'I', Expected::Query) | (b'V', Expected::FunctionCall) => {}
        (b'H' | b'c', Expected::Query | Expected::Execute) => {}
        (b'G', Expected::Query | Expected::Execute) => cx.server.replies.is_copying_in = true,
        (b'C', Expected::Query | Expected::Execute) => command_complete(cx, message.body),
        (b'Z', Expected::Query | Expected::FunctionCall | Expected::Sync) => {
            if let Some(Expected::Query) = cx.server.replies.pop() {
                cx.server.change_unnamed(cx.client, UnnamedStatement::None);
            }
            return Ok(ready(cx, Fields(message.body).byte()?));
        }
        (b'1', Expected::Parse { .. }) => return Ok(false),
        (b't', Expected::Parse { name, .. }) => {
            if let Some(named) = cx.client.statements.get_mut(name) {
                named.statement.resolve_types(message.body);
            }
            return Ok(false);
        }
        (b't', Expected::Describe { is_of_unnamed, .. }) => {
            let is_kept = *is_of_unnamed && message.body.len() <= MAX_INLINE_BYTES;
            if let (true, UnnamedStatement::Remembered(statement)) = (is_kept, &mut cx.client.unnamed) {
                statement.resolve_types(message.body);
            }
        }
        _ => return last_reply(cx, message),
    }
    Ok(true)
}

/// Handles a reply that completes the message at the front of the queue.
fn last_reply(cx: &mut Context, message: &Message) -> Result<bool, Violation> {
    match (message.tag, cx.server.replies.pop().ok_or(UNEXPECTED)?) {
        (b'2', Expected::Bind(_)) | (b'I' | b's', Expected::Execute) => {}
        (b'3', Expected::CloseOther) => {}
        (b'1', Expected::ParseNative(name)) => {
            cx.client.statements.note_native(&name, cx.rules.statement_bytes_per_client)
        }
        (b'1', Expected::ParseUnnamed(statement)) => {
            let new = statement.map_or(UnnamedStatement::Native, UnnamedStatement::Remembered);
            cx.server.change_unnamed(cx.client, new);
        }
        (b'3', Expected::CloseUnnamed) => cx.server.change_unnamed(cx.client, UnnamedStatement::None),
        (b'3', Expected::Close(name)) => {
            cx.client.statements.remove(&name);
            cx.server.loan.aliases.close_if(|alias| *alias == *name, &mut cx.server.cache.to_close);
        }
        (b'3', Expected::InternalClose(_)) => return Ok(false),
        (b'T' | b'n', Expected::Describe { is_of_unnamed, .. }) => {
            if let (true, UnnamedStatement::Remembered(statement)) = (is_of_unnamed, &mut cx.client.unnamed) {
                statement.columns = Some(columns_of(message)?);
            }
        }
        (b'T' | b'n', Expected::Parse { name, number, key }) => {
            let named = cx.client.statements.get_mut(&name).ok_or(UNEXPECTED)?;
            (named.pending, named.statement.columns) = (None, Some(columns_of(message)?));
            let cached =
                CachedStatement { number, shape: named.statement.shape(), text_length: named.statement.sql.len() };
            cx.server.cache.insert(key, cached, cx.rules.statements_per_backend);
            cx.pipe.inject().extend_from_slice(write::PARSE_COMPLETE);
            return Ok(false);
        }
        _ => return Err(UNEXPECTED),
    }
    Ok(true)
}

/// Handles a message that the server may send without being asked.
fn unsolicited(cx: &mut Context, message: &Message) -> Result<bool, Violation> {
    let mut fields = Fields(message.body);
    match message.tag {
        // A ParameterStatus is held back. The client gets the value before its next ReadyForQuery, if it still differs
        // from the one that the client knows.
        b'S' => Arc::make_mut(&mut cx.server.parameters).set(fields.text()?, fields.text()?).map(|()| false),
        // A client recognises its own notifications by the process id that it was given at login,
        // so that id replaces the backend's.
        b'A' if message.uninspected == 0 && fields.int()? == cx.server.pid => {
            write::message(cx.pipe.inject(), b'A', &[&cx.client.pid.to_be_bytes(), fields.0]);
            Ok(false)
        }
        b'A' | b'N' => Ok(true),
        b'Z' if !cx.server.loan.suspicions.is_withholding_ready() => Ok(ready(cx, fields.byte()?)),
        _ => Err(UNEXPECTED),
    }
}

fn script_reply(cx: &mut Context, message: &Message) -> Result<(), Violation> {
    let Some(Expected::Script { closes, kind }) = cx.server.replies.front_mut() else { return Ok(()) };
    match (message.tag, kind) {
        (b't', ScriptKind::Prepare { types, .. }) => message.body.clone_into(types),
        (b'T', ScriptKind::Prepare { columns, .. }) => *columns = row_shape(message.body)?,
        (b'C', ScriptKind::CheckSequences) if message.body != b"SELECT 0\0" => {
            cx.server.loan.staged.sequences = SequenceCheck::Foreign;
        }
        (b'3', _) => *closes -= 1,
        (b'1' | b'2' | b'C' | b'n' | b'N', _) => {}
        _ => return Err(UNEXPECTED),
    }
    if *closes > 0 {
        return Ok(());
    }
    match cx.server.replies.pop() {
        Some(Expected::Script { kind: ScriptKind::Replay, .. }) => cx.server.loan.phase = LoanPhase::Serving,
        Some(Expected::Script { kind: ScriptKind::Prepare { cached, types, columns }, .. }) => {
            cx.server.loan.staged.columns = Some(columns);
            if let Some(slot) = cached {
                let shape = Statement::shape_of(&types, Some(columns));
                let cached = CachedStatement { number: slot.number, shape, text_length: slot.text_length };
                cx.server.cache.insert(slot.key, cached, cx.rules.statements_per_backend);
            }
        }
        _ => {}
    }
    Ok(())
}

/// Handles a reply during the resynchronisation after a failed COPY. Each ReadyForQuery is withheld until another
/// follows, because the last one answers the tracker's own Sync and must not reach the client.
fn resync_reply(cx: &mut Context, message: &Message) -> Result<bool, Violation> {
    let Some(Expected::Resync { withheld, has_forwarded, .. }) = cx.server.replies.front_mut() else {
        return Err(UNEXPECTED);
    };
    match message.tag {
        b'Z' => {
            cx.server.status = Fields(message.body).byte()?;
            if let Some(status) = withheld.replace(cx.server.status) {
                *has_forwarded = true;
                cx.server.announce_parameters(cx.client, cx.pipe.inject());
                write::ready(cx.pipe.inject(), status);
            }
        }
        b'3' => {
            cx.server.loan.batch.handle_error(*has_forwarded);
            cx.server.replies.pop();
        }
        b'N' => return Ok(true),
        _ => return Err(UNEXPECTED),
    }
    Ok(false)
}

fn command_complete(cx: &mut Context, tag: &[u8]) {
    let has_ignored_sync = cx.server.replies.end_copy();
    let loan = &mut cx.server.loan;
    if let Some(Expected::Execute) = cx.server.replies.front() {
        cx.server.replies.pop();
        if has_ignored_sync {
            loan.batch.open();
        }
    }
    match tag {
        b"DEALLOCATE\0" => {
            let Some(name) = loan.aliases.next_command_name() else { return };
            cx.client.statements.remove(&name);
            // The client may reuse the name at once, so a queued Close must not drop the new statement.
            loan.aliases.forget_if(|alias| *alias == *name);
            cx.server.cache.to_close.retain(|queued| *queued != name);
        }
        b"PREPARE\0" => {
            let Some(name) = loan.aliases.next_command_name() else { return };
            cx.client.statements.note_native(&name, cx.rules.statement_bytes_per_client);
        }
        b"DEALLOCATE ALL\0" | b"DISCARD ALL\0" => {
            cx.client.statements = Statements::default();
            cx.server.cache.clear();
            loan.aliases.forget_if(|_| true);
            if tag == b"DISCARD ALL\0" {
                loan.suspicions.handle_discard_all();
                cx.server.has_private_sequences = true;
            }
        }
        b"BEGIN\0" | b"START TRANSACTION\0" => loan.transaction.implied_status = Some(IN_TRANSACTION),
        b"COMMIT\0" | b"ROLLBACK\0" => loan.transaction.implied_status = Some(IDLE),
        b"LOAD\0" => loan.suspicions.require_probe(Flags::TAINT),
        _ => {}
    }
}

/// Returns whether the ReadyForQuery is forwarded. It is withheld if a probe must run first.
fn ready(cx: &mut Context, status: u8) -> bool {
    let (client, server) = (&mut *cx.client, &mut *cx.server);
    server.is_broken |= server.loan.transaction.handle_ready(status);
    (server.status, server.loan.is_timed_out, server.loan.is_cancelled) = (status, false, false);
    client.queries += 1;
    client.transactions += u64::from(status == IDLE);
    if server.is_quiet(client) {
        // The server has answered everything, so it has also announced every change of its parameters.
        server.loan.suspicions.has_unannounced_literals = false;
        if status == IDLE {
            let at_start = server.loan.transaction.end();
            let at_start = at_start.as_deref().unwrap_or(&client.parameters);
            if server.loan.suspicions.end_transaction(at_start, &server.parameters) {
                return false;
            }
        }
    }
    if client.parameters.fingerprint != server.parameters.fingerprint {
        server.announce_parameters(client, cx.pipe.inject());
    }
    true
}

fn columns_of(description: &Message) -> Result<u64, Violation> {
    if description.tag == b'n' { Ok(0) } else { row_shape(description.body) }
}
