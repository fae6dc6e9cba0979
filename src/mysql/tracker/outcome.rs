//! Records what a request has left on its backend.

use super::{ClientSession, Kind, Request, ServerSession, client::Phase};
use crate::mysql::{
    sql::Effects,
    state::Statement,
    wire::{MyError, OkPacket, Status},
};

const TOO_MANY_STATEMENTS: u16 = 1461;
/// These come from a server that is read-only.
const READ_ONLY: [u16; 2] = [1290, 1836];
/// These say that the server is out of disk, memory or time, or that an operator has ended the query's connection.
const SERVER_FAILURES: [u16; 7] = [1021, 1037, 1041, 1053, 1114, 1135, 1927];
/// A client that calls more procedures than this on one backend, before they are looked up, is pinned.
const MAX_CALLS: usize = 64;

/// Returns the client's id for the statement, or `None` if the prepare was leasepool's own.
pub fn record_prepare(
    client: &mut ClientSession,
    server: &mut ServerSession,
    server_id: u32,
    parameters: usize,
) -> Option<u32> {
    let request = server.request.as_mut()?;
    if let Some(known) = client.statements.get(request.statement) {
        server.statements.share_new(known.key, server_id);
        return None;
    }
    let text = server.text.take().and_then(|text| client.texts.share(&text, client.statements.bytes()));
    let key = text.as_ref().map(|text| client.settings.statement_key(text.fingerprint()));
    let mut scan = std::mem::take(&mut request.scan);
    scan.effects |= Effects::NEEDS_DATABASE;
    let (settings, types) = (client.settings.clone(), Vec::new());
    let id = client.statements.insert(Statement {
        text,
        key: key.unwrap_or(0),
        settings,
        scan,
        parameters,
        types,
        failure: None,
    });
    match key {
        Some(key) => server.statements.share_new(key, server_id),
        None => server.statements.hold_new(id, server_id),
    }
    Some(id)
}

#[inline]
pub fn record_result(client: &mut ClientSession, server: &mut ServerSession, ok: &OkPacket) {
    client.set_status(ok.status);
    server.set_status(ok.status);
    server.unread.insert_id |= ok.insert_id != 0;
    server.reply.has_warnings |= ok.warnings > 0;
    server.reply.marks = server.reply.marks.saturating_add(ok.marks_change().into());
}

/// Call it when the last packet of a reply has passed.
#[inline]
pub fn finish(client: &mut ClientSession, server: &mut ServerSession, error: Option<MyError>) {
    let Some(mut request) = server.request.take() else { return };
    let (kind, has_failed) = (request.kind, error.is_some());
    if request.kind == Kind::Prepare {
        (request.scan, server.text) = Default::default();
    } else if request.statement != 0 {
        settle_statement(client, server, &request, has_failed);
    }
    let (effects, has_rows, has_warnings) =
        (request.scan.effects, server.reply.has_rows, server.reply.has_warnings || has_failed);
    let is_statement = matches!(request.kind, Kind::Query | Kind::Execute);
    // MySQL's OK for any other command counts the warnings of the statement before it, which may be a stranger's.
    let has_own_warnings = has_failed || has_warnings && kind == Kind::Prepare;
    if is_statement || has_own_warnings && !client.has_planned() {
        server.linger = server.leftovers_of(client).record(effects, has_rows, has_warnings);
    }
    record_effects(server, request, has_failed);
    if is_statement {
        client.queries += 1;
        client.transactions += u64::from(!server.is_in_transaction());
    }
    if let Some(error) = error {
        record_error(client, server, error);
    }
    if client.phase == Phase::AwaitingReply {
        client.phase = Phase::Between;
    }
}

/// Holds a statement for as long as it has a cursor.
#[inline]
fn settle_statement(client: &ClientSession, server: &mut ServerSession, request: &Request, has_failed: bool) {
    let Some(statement) = client.statements.get(request.statement) else { return };
    let has_cursor = server.status.contains(Status::SERVER_STATUS_CURSOR_EXISTS)
        && !server.status.contains(Status::SERVER_STATUS_LAST_ROW_SENT);
    if has_cursor && !has_failed {
        server.statements.hold(request.statement, statement.key);
    } else if server.statements.holds_any() && statement.text.is_some() {
        server.statements.let_go(request.statement, Some(statement.key).filter(|_| !has_failed));
    }
    // If another statement still has long data, that one is held and pins the backend.
    server.has_long_data = false;
}

#[inline]
fn record_effects(server: &mut ServerSession, request: Request, has_failed: bool) {
    let (effects, unread) = (request.scan.effects, &mut server.unread);
    server.pins |= effects & Effects::PINS;
    if server.reply.marks > request.scan.followed {
        server.pins |= Effects::OTHER;
    }
    server.has_inserted |= effects.contains(Effects::INSERTS);
    unread.variables |= request.scan.variables;
    // A lone USE is sent without the client's old database, so after a failure the backend may have a stranger's.
    unread.database |=
        effects.contains(Effects::CHANGES_DATABASE) && (!has_failed || effects.contains(Effects::NEEDS_DATABASE));
    unread.insert_id |= effects.contains(Effects::INSERT_ID)
        || effects.contains(Effects::INSERTS) && (has_failed || server.reply.has_rows);
    if effects.contains(Effects::CALLS) {
        for call in request.scan.calls {
            unread.calls.extend((!unread.calls.contains(&call) && unread.calls.len() < MAX_CALLS).then_some(call));
        }
        // MariaDB does not report what a procedure has set before it failed.
        if has_failed || unread.calls.len() == MAX_CALLS {
            server.pins |= Effects::ROUTINE;
        }
    }
    if effects.contains(Effects::AWAITS_TRANSACTION) {
        server.awaits_transaction = has_failed || !server.status.contains(Status::SERVER_STATUS_IN_TRANS);
    } else if effects.contains(Effects::ENDS) && !has_failed {
        server.awaits_transaction = false;
    }
}

#[cold]
fn record_error(client: &mut ClientSession, server: &mut ServerSession, error: MyError) {
    let number = error.code.0;
    server.is_status_stale = true;
    if READ_ONLY.contains(&number) {
        (server.unread.read_only, server.linger) = (true, None);
    }
    let may_make_room = number == TOO_MANY_STATEMENTS && server.statements.evict_down_to(0);
    if SERVER_FAILURES.contains(&number) || READ_ONLY.contains(&number) {
        server.failure = Some(Box::new(error.clone()));
    }
    // If a request is still waiting, then it was leasepool's own prepare for it that failed.
    if !may_make_room {
        client.refuse(error);
    }
}
