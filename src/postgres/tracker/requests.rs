//! Handles the client's messages. Each one is forwarded, rewritten, dropped or made to wait.

use super::{
    context::Context,
    expected::Expected,
    framing,
    outcome::{Fault, NotSent, Stop},
    prepared, sequences, staging,
    unnamed::UnnamedStatement,
};
use crate::postgres::{
    sql::{self, Effects, Flags, Key, SequenceName, Use},
    wire::{Fields, MAX_INSPECTED_BYTES, Message, write},
};

/// Takes the client's messages from the pipe, until one must wait or is incomplete.
pub fn handle_messages(cx: &mut Context, to_client: &mut Vec<u8>) -> Result<Stop, Fault> {
    loop {
        match cx.client.framer.advance_tail(cx.pipe) {
            Some((effects, true)) => note_query(cx, &cx.client.statements.expand(effects)),
            Some((effects, false)) => cx.server.suspect_unbound(&effects),
            None if cx.client.framer.has_tail() => return Ok(Stop::NeedsBytes),
            None => {}
        }
        cx.server.replies.send_resync(cx.pipe);
        let max_parse = cx.rules.statement_bytes_per_client;
        let max_query = if sequences::is_discard_risky(cx.server) { max_parse } else { 0 };
        let Some(message) = framing::peek_request(cx.pipe.rest(), max_parse, max_query, MAX_INSPECTED_BYTES)? else {
            return Ok(Stop::NeedsBytes);
        };
        if message.tag == b'X' && cx.server.replies.is_settled() {
            return Ok(Stop::Terminated);
        }
        match request(cx, &message, to_client) {
            Ok(()) => cx.server.loan.staged = Default::default(),
            Err(NotSent::Invalid(violation)) => return Err(violation.into()),
            Err(NotSent::Wait) => {
                // The replies that this message waits for may still be in the server's buffer, so ask for them.
                if std::mem::take(&mut cx.server.loan.batch.is_unflushed) {
                    cx.pipe.inject().extend_from_slice(write::FLUSH);
                }
                return Ok(Stop::NeedsReplies);
            }
        }
    }
}

fn request(cx: &mut Context, message: &Message, to_client: &mut Vec<u8>) -> Result<(), NotSent> {
    let (loan, replies) = (&cx.server.loan, &cx.server.replies);
    // A failed replay makes the server skip only as far as the first Sync, so nothing may follow that Sync yet.
    let awaits_replay = cx.server.is_replaying() && !loan.batch.is_open();
    let awaits_probe = loan.suspicions.is_withholding_ready() || cx.server.probe_ahead.is_some();
    if awaits_replay || awaits_probe || replies.is_copy_in_doubt() || cx.server.may_leave_replica() {
        return Err(NotSent::Wait);
    }
    match message.tag {
        b'X' => return Err(NotSent::Wait),
        b'S' | b'Q' | b'F' | b'P' | b'B' | b'D' | b'E' | b'C' if replies.is_full() => return Err(NotSent::Wait),
        b'S' if replies.has_too_many_ignored_syncs() => cx.pipe.skip(message.seen()),
        b'S' => {
            cx.pipe.pass(message.seen());
            cx.server.loan.transaction.note_sync();
            cx.server.end_request(Expected::Sync);
        }
        b'H' => {
            cx.server.loan.batch.is_unflushed = false;
            cx.pipe.pass(message.seen());
        }
        b'c' | b'f' if matches!(replies.back(), Some(Expected::CopyEnd { .. })) => return Err(NotSent::Wait),
        b'd' | b'c' | b'f' => copy(cx, message),
        // The script that was staged for this Query failed, which left the server waiting for a Sync.
        b'Q' | b'F' if loan.batch.is_skipping() && loan.staged.is_for_query => {
            cx.client.framer.discard(message, cx.pipe);
            if message.tag == b'Q' {
                // Even a Query that fails drops the unnamed statement.
                cx.server.loan.unnamed.note_query();
                cx.server.change_unnamed(cx.client, UnnamedStatement::None);
            }
            cx.pipe.inject().extend_from_slice(write::SYNC);
            cx.server.end_request(Expected::Sync);
        }
        _ if loan.batch.is_skipping() => cx.client.framer.discard(message, cx.pipe),
        tag => {
            if cx.server.replies.is_settled() {
                cx.server.loan.batch.handle_settled();
            } else if must_wait(cx) {
                return Err(NotSent::Wait);
            }
            cx.server.send_closes(cx.pipe);
            return match tag {
                b'Q' => query(cx, message),
                b'P' => prepared::parse(cx, message),
                b'B' => prepared::bind(cx, message),
                b'D' => prepared::describe(cx, message, to_client),
                b'E' => execute(cx, message),
                b'C' => prepared::close(cx, message),
                _ => call_function(cx, message),
            };
        }
    }
    Ok(())
}

fn must_wait(cx: &Context) -> bool {
    let loan = &cx.server.loan;
    // After a RESET, the probe must put back the startup values before the next transaction begins.
    let may_restore = loan.suspicions.needs_probe() && loan.suspicions.suspects(Flags::RESETS);
    loan.batch.must_wait(may_restore || loan.is_recalled)
}

/// Handles a CopyData, CopyDone or CopyFail.
fn copy(cx: &mut Context, message: &Message) {
    // With no reply owed, the message is left over from a failed COPY. The server would drop it too.
    let Some(last) = cx.server.replies.back() else { return cx.client.framer.discard(message, cx.pipe) };
    if message.tag != b'd' {
        let follows_sync = matches!(last, Expected::Sync);
        cx.server.replies.push(Expected::CopyEnd { follows_sync });
        cx.server.loan.batch.is_unflushed = true;
    }
    cx.client.framer.forward(message, cx.pipe);
}

#[inline]
fn query(cx: &mut Context, message: &Message) -> Result<(), NotSent> {
    let flags = if message.uninspected == 0 && sql::is_ordinary_query(message.body, cx.client.suspects.as_ref()) {
        cx.server.loan.transaction.note_sql(Flags::PLANNABLE);
        Flags::PLANNABLE
    } else {
        stage_query(cx, message)?
    };
    cx.server.note_statement(message.body, cx.client.parameters.dialect);
    cx.client.framer.forward(message, cx.pipe);
    cx.client.scan_tail(message.body, true);
    cx.server.loan.unnamed.note_query();
    cx.server.loan.transaction.note_query(flags, cx.server.loan.batch.has_execute);
    cx.server.end_request(Expected::Query);
    Ok(())
}

/// Scans a Query, and sends what must go before it. Returns its flags if they describe all of its text.
#[inline(never)]
fn stage_query(cx: &mut Context, message: &Message) -> Result<Flags, NotSent> {
    let is_whole = message.uninspected == 0;
    if !is_whole {
        cx.server.replies.require_settled()?;
        sequences::stage_streamed(cx, true)?;
    }
    let effects = cx.client.statements.expand(cx.server.scan(message.body, cx.client));
    if !effects.is_ordinary() {
        staging::stage(cx, &effects, true)?;
    }
    if is_whole {
        note_query(cx, &effects);
    }
    // SQL's EXECUTE brings the flags of other statements.
    Ok(if effects.is_ordinary() { effects.flags } else { Flags::empty() })
}

fn note_query(cx: &mut Context, effects: &Effects) {
    if effects.is_ordinary() {
        return cx.server.suspect(effects);
    }
    cx.server.suspect_unbound(effects);
    // If the SQL prepares or drops statements, the next message waits until the command tags have said which.
    cx.server.loan.batch.has_barrier |= cx.server.loan.aliases.expect_commands(effects);
}

fn execute(cx: &mut Context, message: &Message) -> Result<(), NotSent> {
    let portal = Fields(message.body).name()?;
    if let Some(effects) = cx.server.loan.transaction.portal_effects(portal).cloned() {
        staging::prepare_aliases(cx, &effects, false)?;
        cx.server.loan.batch.has_barrier |= cx.server.loan.aliases.expect_commands(&effects);
    }
    cx.pipe.pass(message.seen());
    cx.server.expect(Expected::Execute);
    cx.server.loan.transaction.note_execute(portal);
    cx.server.loan.batch.has_execute = true;
    Ok(())
}

fn call_function(cx: &mut Context, message: &Message) -> Result<(), NotSent> {
    // These are the OIDs of currval and lastval, setseed, set_config, and the advisory locks, in every release.
    let oid = Fields(message.body).int()?;
    let flags = match oid {
        1575 | 2559 => Flags::READS_SEQUENCE,
        1599 => Flags::TAINT,
        2078 => Flags::UNREADABLE | Flags::LITERALS,
        2880..=2892 => Flags::LOCK,
        _ => Flags::empty(),
    };
    let mut effects = Effects::from(flags);
    effects.sequences.extend((oid == 1575).then_some(SequenceName::Unknown));
    if let Some(suspects) = &cx.client.suspects {
        suspects.add_effects_of(Key::of_oid(oid as u32, Use::Call), &mut effects);
        effects.include(&suspects.always);
    }
    staging::stage(cx, &effects, true)?;
    cx.server.suspect(&effects);
    cx.client.framer.forward(message, cx.pipe);
    cx.server.end_request(Expected::FunctionCall);
    Ok(())
}
