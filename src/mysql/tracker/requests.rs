//! Takes a client's bytes, and sends its requests to the backend.

use super::{
    ClientSession, Interrupt, Kind, Request, ServerSession, SetUp, access,
    begin::Opening,
    client::{Answer, Phase},
    framing::Incoming,
    leftovers::{Linger, Reading},
    plan::{self, Plan},
    replies::Reply,
};
use crate::{
    frontend::{Mode, pump::Stop},
    mysql::{
        sql::{Effects, Origin, Scan, Scanner, Suspects},
        state::Statement,
        wire::{HEADER_BYTES, Header, MAX_PAYLOAD, code, command, write_command},
    },
    net::Pipe,
    pool::Ending,
};

/// Passes on what it can of `pipe`. The answers that leasepool gives itself go to `to_client`. It answers a
/// ping only if the pool `is_healthy`.
pub fn handle_client(
    client: &mut ClientSession,
    mut server: Option<&mut ServerSession>,
    pipe: &mut Pipe,
    to_client: &mut Vec<u8>,
    is_healthy: &dyn Fn() -> bool,
) -> Result<Stop, Interrupt> {
    loop {
        let stop = match (&client.phase, server.as_deref_mut()) {
            (Phase::Between, server) => begin_command(client, server, pipe, is_healthy)?,
            (Phase::Dropping(_), _) => drop_command(client, pipe, to_client)?,
            (Phase::AwaitingReply, _) if pipe.rest().is_empty() => Some(Stop::NeedsBytes),
            (Phase::AwaitingReply, _) => Some(Stop::NeedsReplies),
            (_, None) => Some(Stop::NeedsBackend),
            (Phase::Planned(_), Some(server)) if server.request.is_some() || server.own_replies > 0 => {
                Some(Stop::NeedsReplies)
            }
            (Phase::Planned(_), Some(server)) => start_request(client, server, pipe)?,
            (Phase::Sending, Some(server)) => send_request(client, server, pipe)?,
            (Phase::Uploading, Some(server)) => upload(client, server, pipe)?,
        };
        if let Some(stop) = stop {
            return Ok(stop);
        }
    }
}

/// `None` says that there is more to do.
type Step = Result<Option<Stop>, Interrupt>;

#[inline]
fn begin_command(
    client: &mut ClientSession,
    server: Option<&mut ServerSession>,
    pipe: &mut Pipe,
    is_healthy: &dyn Fn() -> bool,
) -> Step {
    let Some(header) = Header::read(pipe.rest()) else { return Ok(Some(Stop::NeedsBytes)) };
    if header.sequence != 0 {
        return Err(out_of_order());
    }
    let arrived = &pipe.rest()[HEADER_BYTES..];
    match plan::plan(client, server, &arrived[..arrived.len().min(header.length)], header.length, is_healthy) {
        Plan::NeedsBytes => return Ok(Some(Stop::NeedsBytes)),
        Plan::Quit => return Ok(Some(Stop::Terminated)),
        Plan::Answer(answer) => client.drop_command(answer),
        Plan::Request(request) => client.phase = Phase::Planned(request),
    }
    Ok(None)
}

fn out_of_order() -> Interrupt {
    Interrupt::Fatal(Ending::Protocol, Box::new(code::NET_PACKETS_OUT_OF_ORDER.with("Got packets out of order")))
}

/// Reads the header of the next packet of the client's message, and leaves it in the pipe. Take the payload of the
/// packet before it first.
#[inline]
fn next_packet(client: &mut ClientSession, pipe: &Pipe) -> Result<Option<Header>, Interrupt> {
    let Some(header) = Header::read(pipe.rest()) else { return Ok(None) };
    if header != Header::next(header.length, &mut client.sequence) {
        return Err(out_of_order());
    }
    client.incoming = Incoming::of(header);
    Ok(Some(header))
}

/// Returns as much of the current packet as has arrived. The caller must pass or skip it.
#[inline]
fn take_payload<'p>(client: &mut ClientSession, pipe: &Pipe<'p>) -> &'p [u8] {
    let piece = &pipe.rest()[..client.incoming.left.min(pipe.rest().len())];
    client.incoming.left -= piece.len();
    piece
}

fn drop_command(client: &mut ClientSession, pipe: &mut Pipe, to_client: &mut Vec<u8>) -> Step {
    loop {
        pipe.skip(take_payload(client, pipe).len());
        if client.incoming.is_at_end() {
            break;
        }
        if next_packet(client, pipe)?.is_none() {
            return Ok(Some(Stop::NeedsBytes));
        }
        pipe.skip(HEADER_BYTES);
    }
    let Phase::Dropping(answer) = std::mem::replace(&mut client.phase, Phase::Between) else { return Ok(None) };
    match answer {
        Answer::Nothing => {}
        Answer::Ok => client.answer(Ok(()), to_client),
        Answer::TransactionState => client.answer_with_transaction_state(to_client),
        Answer::Eof => client.answer_with_eof(to_client),
        Answer::Error(error) => client.answer(Err(&error), to_client),
        Answer::Interrupt(interrupt) => {
            if matches!(interrupt, Interrupt::Fatal(..)) {
                client.phase = Phase::AwaitingReply;
            }
            return Err(interrupt);
        }
    }
    Ok(None)
}

#[inline]
fn start_request(client: &mut ClientSession, server: &mut ServerSession, pipe: &mut Pipe) -> Step {
    if server.is_replica && !client.is_routed && !access::admit_to_replica(client, server)? {
        return Ok(None);
    }
    let Phase::Planned(request @ Request { kind, statement: id, scan, .. }) = &client.phase else { return Ok(None) };
    let opening = client.deferred.map(|_| Opening::of(request, client));
    let (kind, id, head) = (*kind, *id, Scan { question: scan.question, ..scan.effects.into() });
    let recalled = scan.traces.as_ref().map_or(0, |traces| traces.recalled);
    let reads_leftovers = head.effects.intersects(Effects::READS_LEFTOVERS) || recalled != 0;
    if matches!(kind, Kind::Query | Kind::Execute) {
        client.leftovers.expect(head.effects, client.dialect.is_mariadb);
    }
    // A client may prepare the statement with which it reads them.
    if kind != Kind::Prepare
        && server.linger.take().is_some_and(|linger| linger != Linger::Briefly)
        && !(reads_leftovers || server.is_in_transaction() || client.rules.mode == Mode::Session && !server.is_recalled)
    {
        return Err(Interrupt::Settle);
    }
    let needs_set_up = SetUp::of(client, server).is_some();
    let statement = client.statements.get(id);
    let server_id = statement.and_then(|statement| server.statements.find(id, statement));
    if let Some(read_back) = &server.read_back {
        let needs_more = needs_set_up || reads_leftovers || statement.is_some() && server_id.is_none();
        let needs_id = head.effects.contains(Effects::INSERT_ID) || client.leftovers.reads_counts_in_place();
        if needs_more || needs_id || !read_back.may_be_followed {
            return Ok(Some(Stop::NeedsReplies));
        }
    } else if needs_set_up {
        return Err(Interrupt::SetUp);
    }
    server.start(client);
    let is_unprepared = statement.is_some() && server_id.is_none();
    if is_unprepared || opening == Some(Opening::Alone) {
        Opening::Alone.send(client, server, pipe);
        if let Some(statement) = client.statements.get(id).filter(|_| is_unprepared) {
            prepare_again(statement, id, client.rules.statements_per_backend, server, pipe)?;
        }
        return Ok(Some(Stop::NeedsReplies));
    }
    let mut reply = Reply::to(kind);
    match server.judge(client, &head) {
        Reading::Lost(what) => return refuse_reading(client, what),
        _ if recalled != 0 && lacks_sequence(client, server, head.effects, recalled) => {
            return refuse_reading(client, "LASTVAL()");
        }
        Reading::FromCopy(question) => {
            reply.own_rows = Some(client.leftovers.copies.answer(question, client.insert_id, kind == Kind::Execute));
        }
        Reading::Allowed | Reading::AfterClearing => {}
    }
    let Phase::Planned(mut request) = std::mem::replace(&mut client.phase, Phase::Sending) else { return Ok(None) };
    server.note_request_for_routing(client, &request);
    if request.scan.question.is_some() {
        request.scan.effects -= Effects::INSERT_ID;
    }
    if kind == Kind::Prepare {
        server.statements.write_closes(client.rules.statements_per_backend - 1, pipe.inject());
    }
    (client.sequence, server.outgoing.sequence) = (0, 0);
    let Some(header) = next_packet(client, pipe)? else { return Ok(None) };
    let begin = opening.map_or(&b""[..], |opening| opening.send(client, server, pipe));
    match server_id {
        Some(server_id) => send_statement_head(client, server, pipe, header, &request, server_id),
        None => send_head(client, server, pipe, header, &request, begin),
    }
    (server.reply, server.request) = (reply, Some(request));
    Ok(None)
}

/// A column's default can draw from a sequence unseen, so after an insert the client is taken to have drawn.
#[cold]
fn lacks_sequence(client: &ClientSession, server: &ServerSession, effects: Effects, recalled: u64) -> bool {
    let has_drawn = recalled & !server.drawn == 0 || server.has_inserted || effects.contains(Effects::INSERTS);
    !has_drawn && (client.rules.mode == Mode::Transaction || client.has_drawn)
}

#[cold]
fn refuse_reading(client: &mut ClientSession, what: &str) -> Step {
    client.refuse(code::NOT_SUPPORTED_YET.with(format!(
        "leasepool no longer has this connection's {what}, since other SQL has run on its backend; read it in \
         the same request or transaction as its statement, or with a SELECT of nothing else"
    )));
    Ok(None)
}

/// Prepares a client's statement on a backend that lacks it. The client sees nothing of that but an error.
fn prepare_again(
    statement: &Statement,
    id: u32,
    limit: usize,
    server: &mut ServerSession,
    pipe: &mut Pipe,
) -> Result<(), Interrupt> {
    let text = statement.text.as_deref().ok_or(Interrupt::ServerFault("a prepared statement is missing".into()))?;
    server.statements.write_closes(limit - 1, pipe.inject());
    server.overwrite_leftovers(false);
    write_command(pipe.inject(), command::STMT_PREPARE, text);
    server.request = Some(Request::new(Kind::Prepare, id, Scan::default()));
    server.reply = Reply::to_own_prepare();
    Ok(())
}

#[inline]
fn send_head(
    client: &mut ClientSession,
    server: &mut ServerSession,
    pipe: &mut Pipe,
    header: Header,
    request: &Request,
    begin: &[u8],
) {
    server.outgoing.begin_packet(pipe, header, begin.len());
    server.outgoing.pass(pipe, 1);
    if !begin.is_empty() {
        server.outgoing.inject(pipe, begin);
    }
    client.incoming.left -= 1;
    if request.kind == Kind::Query {
        server.note_statement(&pipe.rest()[..client.incoming.left.min(pipe.rest().len())]);
    }
    if request.is_large || request.kind == Kind::Prepare {
        let origin = if request.kind == Kind::Prepare { Origin::Prepare } else { Origin::Query };
        server.scanner = Some(Box::new(Scanner::new(client.dialect, origin)));
        server.scanned_for = client.suspects.version;
    }
    let room = client.rules.statement_bytes_per_client.saturating_sub(client.statements.bytes());
    if request.kind == Kind::Prepare && header.length < MAX_PAYLOAD && Statement::cost_of(header.length, 0) <= room {
        server.text = Some(Vec::new());
    }
}

/// Puts in the server's id of the statement. An execute also gets the types that the client has left out, since the
/// server may have none for it, or another client's.
#[inline]
fn send_statement_head(
    client: &mut ClientSession,
    server: &mut ServerSession,
    pipe: &mut Pipe,
    header: Header,
    request: &Request,
    server_id: u32,
) {
    let Some(statement) = client.statements.get(request.statement) else { return };
    let (payload, flag_at) = (&pipe.rest()[HEADER_BYTES..], plan::types_flag_at(statement.parameters));
    let lacks_types = request.kind == Kind::Execute && statement.parameters > 0 && payload[flag_at] == 0;
    let out = &mut server.outgoing;
    out.begin_packet(pipe, header, if lacks_types { statement.types.len() } else { 0 });
    out.pass(pipe, 1);
    pipe.skip(4);
    out.inject(pipe, &server_id.to_le_bytes());
    client.incoming.left -= if lacks_types { flag_at + 1 } else { 5 };
    if lacks_types {
        out.pass(pipe, flag_at - 5);
        pipe.skip(1);
        out.inject(pipe, &[1]);
        out.inject(pipe, &statement.types);
    }
    match request.kind {
        Kind::Execute => {
            server.note_statement(statement.text.as_deref().unwrap_or_default());
            server.statements.note_execute(request.statement, statement);
        }
        Kind::LongData => {
            server.statements.hold(request.statement, statement.key);
            server.has_long_data = true;
        }
        _ => {}
    }
}

#[inline]
fn send_request(client: &mut ClientSession, server: &mut ServerSession, pipe: &mut Pipe) -> Step {
    loop {
        let piece = take_payload(client, pipe);
        let is_at_end = client.incoming.is_at_end();
        if server.scanner.is_some() {
            scan_piece(server, piece, is_at_end, &client.suspects)?;
        }
        server.outgoing.pass(pipe, piece.len());
        if is_at_end {
            break;
        }
        let Some(header) = next_packet(client, pipe)? else { return Ok(Some(Stop::NeedsBytes)) };
        server.outgoing.begin_packet(pipe, header, 0);
    }
    server.outgoing.end_message(pipe);
    let has_no_reply = server.request.take_if(|request| request.kind == Kind::LongData).is_some();
    client.phase = if has_no_reply { Phase::Between } else { Phase::AwaitingReply };
    Ok(None)
}

/// A KILL is found before the last of its request is sent, so the server never runs it.
fn scan_piece(server: &mut ServerSession, piece: &[u8], is_at_end: bool, suspects: &Suspects) -> Result<(), Interrupt> {
    server.scanner.iter_mut().for_each(|scanner| scanner.feed(piece, suspects));
    server.text.iter_mut().for_each(|text| text.extend_from_slice(piece));
    if let (Some(mut scanner), Some(request)) = (server.scanner.take_if(|_| is_at_end), &mut server.request) {
        request.scan = scanner.finish(suspects);
        if request.scan.effects.contains(Effects::KILL) {
            return Err(Interrupt::Fatal(Ending::Protocol, Box::new(plan::unsupported_kill())));
        }
    }
    Ok(())
}

fn upload(client: &mut ClientSession, server: &mut ServerSession, pipe: &mut Pipe) -> Step {
    loop {
        server.outgoing.pass(pipe, take_payload(client, pipe).len());
        let is_new_message = client.incoming.is_last_packet;
        let Some(header) = next_packet(client, pipe)? else { return Ok(Some(Stop::NeedsBytes)) };
        server.outgoing.begin_packet(pipe, header, 0);
        if is_new_message && header.length == 0 {
            client.phase = Phase::AwaitingReply;
            return Ok(None);
        }
    }
}
