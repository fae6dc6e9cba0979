//! Records what a request has left on its backend.

use super::{
    ClientSession, Kind, Linger, Request, ServerSession, Topics, client::Phase, holds::Progress, leftovers::Shown,
};
use crate::mysql::{
    sql::{Effects, Hold, Question, Scan, Traces},
    state::{Database, Statement, variables},
    wire::{MyError, OkPacket, Status, code},
};

pub const TOO_MANY_STATEMENTS: u16 = 1461;
/// These come from a server that is read-only.
const READ_ONLY: [u16; 2] = [1290, 1836];
/// These say that the server is out of disk, memory or time, or that an operator has ended the query's connection.
const SERVER_FAILURES: [u16; 7] = [1021, 1037, 1041, 1053, 1114, 1135, 1927];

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
    let mut statement = Statement {
        text: server.text.take().and_then(|text| client.texts.share(&text, client.statements.bytes())),
        key: 0,
        is_private: false,
        settings: client.settings.clone(),
        dialect: client.dialect,
        scan: request.scan.clone(),
        scanned_for: server.scanned_for,
        parameters,
        types: Vec::new(),
        failure: None,
    };
    statement.settings = client.settings.at_prepare(statement.mentioned());
    let Some(text) = &statement.text else {
        let id = client.statements.insert(statement);
        server.statements.hold_new(id, server_id);
        return Some(id);
    };
    statement.scan.question = Question::of(&statement.scan, text, client.dialect);
    statement.key = statement.settings.statement_key(text.fingerprint());
    server.statements.share_new(statement.key, server_id);
    Some(client.statements.insert(statement))
}

#[inline]
pub fn record_result(client: &mut ClientSession, server: &mut ServerSession, ok: &OkPacket, ends_rows: bool) {
    client.set_status(ok.status);
    server.set_status(ok.status);
    if ok.insert_id != 0 {
        server.unread.topics |= Topics::INSERT_ID;
    }
    let reply = &mut server.reply;
    let is_whole = ends_rows && !ok.status.contains(Status::SERVER_STATUS_CURSOR_EXISTS);
    reply.shown = Shown {
        has_warnings: reply.shown.has_warnings || ok.warnings > 0,
        rows: is_whole.then_some(reply.rows),
        row_count: if ends_rows { -1 } else { ok.affected_rows.cast_signed() },
        warnings: ok.warnings,
        ..reply.shown
    };
    reply.results = reply.results.saturating_add(1);
    reply.marks = reply.marks.saturating_add(ok.marks_change().into());
}

/// Call it when the last packet of a reply has passed.
#[inline]
pub fn finish(client: &mut ClientSession, server: &mut ServerSession, error: Option<MyError>) {
    let Some(mut request) = server.request.take() else { return };
    let progress = Progress { results: server.reply.results, error: error.as_ref().map(|error| error.code.0) };
    record_leftovers(client, server, &request, error.is_some());
    let is_syntax_error = (progress.results, progress.error) == (0, Some(code::PARSE.0))
        && !request.scan.effects.intersects(Effects::CALLS | Effects::EXECUTES);
    if request.kind == Kind::Prepare || is_syntax_error {
        // A prepare already creates the user variables that its statement assigns to.
        let created = request.scan.traces.filter(|traces| !(is_syntax_error || traces.user_variables.is_empty()));
        let only_created =
            |all: Box<Traces>| Box::new(Traces { user_variables: all.user_variables, ..Traces::default() });
        (request.scan, server.text) = (Scan { traces: created.map(only_created), ..Scan::default() }, None);
    }
    if request.kind != Kind::Prepare && request.statement != 0 {
        settle_statement(client, server, &request, error.is_some());
    }
    let is_statement = matches!(request.kind, Kind::Query | Kind::Execute);
    // With one result, all that looked like further statements was the body.
    if request.scan.effects.contains(Effects::STARTS_WITH_BODY) && progress.results + u32::from(error.is_some()) == 1 {
        request.scan = (Effects::DEFINES | Effects::MARKS).into();
    } else if request.scan.effects.contains(Effects::EXECUTES) {
        request.scan.include(&server.dynamic);
    }
    if !server.has_savepoint {
        server.first_savepoint = request.scan.traces.as_ref().and_then(|traces| traces.savepoint);
    } else if request.scan.traces.as_ref().is_some_and(|traces| traces.savepoint == server.first_savepoint) {
        // Setting it again has moved it behind the others.
        server.first_savepoint = None;
    }
    server.record_transaction(request.scan.effects, progress.error);
    record_effects(client, server, request, progress);
    if is_statement {
        client.queries += 1;
        client.transactions += u64::from(!server.is_in_transaction());
    }
    if let Some(error) = error {
        record_error(client, server, error);
    }
    if !(server.unread.topics - Topics::INSERT_ID).is_empty() {
        put_off_probe(server);
    }
    if client.phase == Phase::AwaitingReply {
        client.phase = Phase::Between;
    }
}

/// Keeps the backend for a moment, so that a request which follows at once does not wait for the probe.
#[cold]
fn put_off_probe(server: &mut ServerSession) {
    server.unread.put_off = server.unread.put_off.saturating_add(1);
    if server.unread.can_wait(true) && !(server.is_in_transaction() || server.needs_status()) {
        server.linger.get_or_insert(Linger::Briefly);
    }
}

#[inline]
fn record_leftovers(client: &mut ClientSession, server: &mut ServerSession, request: &Request, has_failed: bool) {
    let (mut shown, effects, is_mariadb) = (server.reply.shown, request.scan.effects, client.dialect.is_mariadb);
    if has_failed {
        shown = Shown { has_warnings: true, row_count: -1, rows: None, warnings: 0, ..shown };
    }
    match request.kind {
        Kind::Query | Kind::Execute => server.linger = server.leftovers_of(client).record(effects, shown, is_mariadb),
        _ if has_failed => server.linger = server.leftovers_of(client).record(Effects::empty(), shown, is_mariadb),
        // This is leasepool's own prepare.
        Kind::Prepare if client.has_planned() => server.overwrite_leftovers(shown.has_warnings),
        Kind::Prepare => server.leftovers_of(client).record_warnings(effects, shown, is_mariadb),
        // MySQL's OK for any other command counts the warnings of the statement before it, which may be a stranger's.
        Kind::Other | Kind::ResetStatement => client.leftovers.handle_own_ok(),
        _ => {}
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
fn record_effects(client: &mut ClientSession, server: &mut ServerSession, request: Request, progress: Progress) {
    let (scan, has_failed) = (request.scan, progress.error.is_some());
    let effects = scan.effects;
    // The server marks its way to a routine's database and back too.
    let is_elsewhere = effects.contains(Effects::ELSEWHERE) || client.settings.database != Database::OfPool;
    let explains_all = effects.contains(Effects::MARKS) || effects.contains(Effects::CODE) && is_elsewhere;
    let explained = scan.followed.saturating_add(server.expects_mark.into());
    let is_misread = effects.contains(Effects::UNBALANCED) && progress.results + u32::from(has_failed) > 1;
    if server.reply.marks > explained && !explains_all || is_misread {
        server.pins |= Effects::OTHER;
    }
    server.expects_mark = has_failed && (explains_all || explained > 0);
    server.has_inserted |= effects.contains(Effects::INSERTS);
    client.has_run_ddl |= effects.contains(Effects::DEFINES);
    // A lone USE is sent without the client's old database, so after a failure the backend may have a stranger's.
    if effects.contains(Effects::CHANGES_DATABASE) && (!has_failed || effects.contains(Effects::NEEDS_DATABASE)) {
        server.unread.topics |= Topics::DATABASE;
    }
    let hides_id = effects.contains(Effects::INSERTS) && (has_failed || server.reply.shown.has_rows);
    if hides_id || effects.contains(Effects::INSERT_ID) {
        server.unread.topics |= Topics::INSERT_ID;
    }
    if effects.contains(Effects::UNLOCKS) && !has_failed {
        server.holds.remove(&Hold::Tables);
    }
    if scan.traces.is_some() || effects.intersects(RARE) || !server.shown.is_empty() {
        record_rare_effects(client, server, request.statement, scan, progress);
    }
}

const RARE: Effects = Effects::PINS.union(Effects::FREES).union(Effects::EXECUTES).union(Effects::CHANGES_ROLE);

#[cold]
fn record_rare_effects(
    client: &mut ClientSession,
    server: &mut ServerSession,
    id: u32,
    scan: Scan,
    progress: Progress,
) {
    match scan.traces.as_ref().map_or((0, 0), |traces| (traces.drawn, traces.recalled)) {
        (0, 0) => {}
        (0, _) => server.linger = server.linger.or(Some(Linger::InCase)),
        _ => (server.linger, client.has_drawn) = (Some(Linger::Surely), true),
    }
    let settings = client.statements.get(id).map_or(&client.settings, |statement| &statement.settings);
    server.record_traces(scan, &settings.database, progress);
    let is_set = |name| server.unread.traces.variables.contains(name);
    if !server.shown.is_empty() || is_set(variables::WAIT_TIMEOUT) || is_set(variables::TRACKER) {
        server.unread.topics |= Topics::GUARDS;
    }
}

#[cold]
fn record_error(client: &mut ClientSession, server: &mut ServerSession, error: MyError) {
    let number = error.code.0;
    server.is_status_stale = true;
    // The client will not see this error, since the primary takes its request over.
    if server.routed.is_refused {
        return;
    }
    if READ_ONLY.contains(&number) {
        (server.unread.topics, server.linger) = (server.unread.topics | Topics::READ_ONLY, None);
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
