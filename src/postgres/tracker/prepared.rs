//! Handles Parse, Bind, Describe and Close, and maps the client's statement names onto the backend's.

use std::sync::Arc;

use super::{
    context::Context,
    expected::{ClientName, Expected, ForcedError, ScriptKind},
    outcome::NotSent,
    sequences,
    staging::{self, BindInfo, Location},
    unnamed::MAX_INLINE_BYTES,
};
use crate::postgres::{
    sql::{self, Effects, Flags, SequenceName},
    state::{InternalName, NamedStatement, Statement, StatementText},
    wire::{Fields, Message, Script, Violation, write},
};

pub fn parse(cx: &mut Context, message: &Message) -> Result<(), NotSent> {
    let mut fields = Fields(message.body);
    let name = fields.name()?;
    cx.server.note_statement(fields.0, cx.client.parameters.dialect);
    if cx.client.statements.get(name).is_some() {
        return parse_duplicate(cx, name, message);
    }
    let (length, budget) = (message.body.len() + message.uninspected, cx.rules.statement_bytes_per_client);
    let fits = if name.is_empty() { length <= budget } else { cx.client.statements.can_remember(name, length, budget) };
    if !fits {
        return parse_native(cx, name, fields.0, message);
    }
    let rest = fields.0;
    let (text, types) = (fields.text()?, fields.0);
    let shared = if name.is_empty() { None } else { cx.client.statements.share_text(text, &cx.client.store) };
    if shared.is_none() && !name.is_empty() {
        return parse_native(cx, name, rest, message);
    }
    let effects = cx.server.scan(text, cx.client);
    staging::prepare_aliases(cx, &effects, false)?;
    if let Some(sql) = shared {
        cx.pipe.skip(message.seen());
        let parsed_under = Some(cx.client.parameters.clone());
        let statement = Statement { sql, types: types.to_vec(), effects, parsed_under, ..Statement::default() };
        parse_named(cx, name, statement);
    } else {
        cx.pipe.pass(message.seen());
        parse_unnamed(cx, rest, text, types, effects);
    }
    Ok(())
}

/// Records an unnamed Parse that has been forwarded. `whole` is the part of it that holds `text` and `types`.
fn parse_unnamed(cx: &mut Context, whole: &[u8], text: &[u8], types: &[u8], effects: Effects) {
    let mut statement = cx.server.spare_statement.take().unwrap_or_default();
    if let StatementText::Inline(start) = &mut statement.sql {
        text[..text.len().min(MAX_INLINE_BYTES)].clone_into(start);
    }
    statement.whole = (whole.len() > MAX_INLINE_BYTES).then(|| cx.client.store.insert_evictable(whole));
    cx.client.unused_text = statement.whole.as_ref().map(|kept| kept.id());
    (if types.len() > MAX_INLINE_BYTES { write::NO_TYPES } else { types }).clone_into(&mut statement.types);
    statement.has_resolved_types = false;
    (statement.columns, statement.effects) = (None, effects.clone());
    // Clients share these parameters, so a needless clone would make workers contend for the reference count.
    if !statement.parsed_under.as_ref().is_some_and(|known| Arc::ptr_eq(known, &cx.client.parameters)) {
        statement.parsed_under = Some(cx.client.parameters.clone());
    }
    expect_unnamed(cx, Expected::ParseUnnamed(Some(statement)), effects);
}

/// A named Parse is always sent, even if the backend has the text, so that the client gets current errors and
/// columns.
fn parse_named(cx: &mut Context, name: &[u8], statement: Statement) {
    let number = cx.server.cache.next_number();
    let (internal, out) = (InternalName::new(number), cx.pipe.inject());
    write::parse(out, internal.as_bytes(), &statement.sql, &statement.types);
    write::describe_statement(out, internal.as_bytes());
    let mut named = NamedStatement::new(statement, cx.server.literals(cx.client));
    named.pending = Some((number, cx.server.loan.batch.number));
    let key = named.key(cx.server.literals(cx.client), cx.client.settings.name_lookup);
    cx.client.statements.insert(name, named);
    cx.server.expect(Expected::Parse { name: name.into(), number, key });
}

/// Handles a Parse of a name that the client already uses. An alias occupies that name on the backend, so that the
/// server gives its usual error.
fn parse_duplicate(cx: &mut Context, name: &[u8], message: &Message) -> Result<(), NotSent> {
    let effects = Effects { statements: vec![(sql::NameUse::Prepare, name.into())], ..Effects::default() };
    staging::prepare_aliases(cx, &effects, false)?;
    cx.client.framer.forward(message, cx.pipe);
    cx.server.expect(Expected::ParseNative(name.into()));
    Ok(())
}

/// Forwards a Parse that cannot be remembered, which pins the backend.
fn parse_native(cx: &mut Context, name: &[u8], text: &[u8], message: &Message) -> Result<(), NotSent> {
    if cx.server.is_replica && !name.is_empty() {
        return staging::refuse_on_replica(cx, false);
    }
    // Its effects are not known at its Bind, so they count from here.
    if message.uninspected == 0 {
        let effects = cx.server.scan(text, cx.client);
        sequences::stage(cx, &effects, false)?;
        cx.server.suspect_unbound(&effects);
    } else {
        sequences::stage_streamed(cx, false)?;
    }
    cx.server.hide_internal_statements(name, cx.pipe);
    cx.client.framer.forward(message, cx.pipe);
    cx.client.scan_tail(text, false);
    if name.is_empty() {
        // Its Bind will not know what it is, and must expect a COPY.
        expect_unnamed(cx, Expected::ParseUnnamed(None), Flags::COPIES.into());
    } else {
        let taint = if InternalName::is_internal(name) { Flags::TAINT } else { Flags::empty() };
        cx.server.suspect(&Effects::from(Flags::PREPARED | taint));
        cx.server.loan.batch.has_barrier = true;
        cx.server.expect(Expected::ParseNative(name.into()));
    }
    Ok(())
}

fn expect_unnamed(cx: &mut Context, reply: Expected, effects: Effects) {
    cx.server.loan.unnamed.note_parse_or_close(effects);
    cx.server.expect(reply);
}

pub fn bind(cx: &mut Context, message: &Message) -> Result<(), NotSent> {
    let mut fields = Fields(message.body);
    let (whole_portal, name) = (fields.text()?, fields.name()?);
    let portal = Fields(message.body).name()?;
    await_statement(cx, name)?;
    let mut notable = notable_effects(cx, name);
    if let Some(effects) = &mut notable {
        read_parameters(effects, fields);
        staging::stage(cx, effects, false)?;
    }
    let bind = BindInfo { portal: Some(whole_portal), supplied: skip_to_parameters(&mut fields.clone()).ok() };
    let renamed = match staging::find(cx, name, bind)? {
        Location::ColumnsChanged => {
            // The server's own error would leave the portal open, so this one does too.
            let mut script = Script::new(cx.pipe.inject());
            script.open_empty_portal(whole_portal);
            cx.server.expect(Expected::Script { closes: script.end(), kind: ScriptKind::Aliases });
            return force_error(cx, ForcedError::ColumnsChanged, message);
        }
        Location::TextEvicted => return force_error(cx, ForcedError::TextEvicted, message),
        Location::Native => {
            cx.client.framer.forward(message, cx.pipe);
            None
        }
        Location::Internal(number) => {
            cx.pipe.skip(message.seen() - fields.0.len());
            let internal = InternalName::new(number);
            let names = [whole_portal, b"\0", internal.as_bytes(), b"\0"];
            write::start_of(cx.pipe.inject(), b'B', &names, fields.0.len() + message.uninspected);
            cx.pipe.pass(fields.0.len());
            cx.client.framer.expect_tail(message, true);
            Some(ClientName::new(name))
        }
    };
    cx.server.expect(Expected::Bind(renamed));
    if let Some(text) = cx.client.unused_text.take_if(|_| name.is_empty()) {
        cx.client.store.mark_used(text);
    }
    let is_just_parsed = name.is_empty() && cx.server.loan.unnamed.in_batch.is_some();
    if let Some(statement) = cx.client.statement(name).filter(|_| !is_just_parsed) {
        let parameters = statement.parsed_under.as_ref().unwrap_or(&cx.client.parameters);
        cx.server.note_statement(&statement.sql, parameters.dialect);
    }
    let flags = effects_of(cx, name).map(|effects| effects.flags);
    cx.server.loan.transaction.note_bind(portal, flags);
    cx.server.loan.unnamed.is_bound = portal.is_empty() && name.is_empty();
    if let Some(effects) = notable {
        note_portal(cx, portal, effects, fields);
    }
    Ok(())
}

/// Fills in the sequences that a Bind's parameters name, and guesses what unknown code may do with them. An OID in
/// binary format stays unknown.
fn read_parameters(effects: &mut Effects, parameters: Fields) {
    let mut values = parameters;
    if effects.runs_unknown_code()
        && let Ok(count) = skip_to_parameters(&mut values)
    {
        (0..count).map_while(|_| values.value().ok()).flatten().for_each(|value| effects.guess_from(value));
    }
    for sequence in &mut effects.sequences {
        if let SequenceName::Parameter(number) = *sequence
            && let Ok(Some(name)) = parameter(parameters, number)
            && !name.iter().any(u8::is_ascii_control)
        {
            *sequence = SequenceName::Literal(name.into());
        }
    }
}

/// Records the effects of a Bind, now that its parameters show which settings `set_config` will change.
fn note_portal(cx: &mut Context, portal: &[u8], mut effects: Effects, parameters: Fields) {
    for (number, is_local) in std::mem::take(&mut effects.bound_settings) {
        match parameter(parameters, number) {
            // In a PREPARE, `$n` belongs to the new statement, so this Bind does not give its value.
            _ if effects.flags.contains(Flags::PREPARED) => effects.add_unreadable_setting(is_local),
            Ok(Some(name)) if name.is_ascii() || !cx.client.parameters.dialect.is_transcoded => {
                effects.add_setting(name, is_local)
            }
            Ok(None) => {}
            _ => effects.add_unreadable_setting(is_local),
        }
    }
    cx.server.suspect(&effects);
    cx.server.loan.transaction.note_portal(portal, effects);
}

pub fn describe(cx: &mut Context, message: &Message, to_client: &mut Vec<u8>) -> Result<(), NotSent> {
    let mut fields = Fields(message.body);
    let (kind, name) = (fields.byte()?, fields.name()?);
    if kind != b'S' {
        cx.pipe.pass(message.seen());
        let is_of_unnamed = name.is_empty() && cx.server.loan.unnamed.is_bound;
        cx.server.expect(Expected::Describe { renamed: None, is_of_unnamed });
        return Ok(());
    }
    await_statement(cx, name)?;
    // The server describes a statement with no rows without analysing it again, so that works even where a new Parse
    // would fail. The tracker therefore answers by itself, and does not prepare the statement.
    if let Some(types) = staging::types_if_absent(cx, name) {
        cx.server.replies.require_settled()?;
        write::message(to_client, b't', &[types]);
        to_client.extend_from_slice(write::NO_DATA);
        cx.pipe.skip(message.seen());
        cx.server.loan.batch.open();
        return Ok(());
    }
    if let Some(effects) = notable_effects(cx, name) {
        staging::prepare_aliases(cx, &effects, false)?;
    }
    let renamed = match staging::find(cx, name, BindInfo::default())? {
        Location::TextEvicted => return force_error(cx, ForcedError::TextEvicted, message),
        Location::ColumnsChanged => {
            // The server describes the parameters before it finds that the rows have changed.
            if let Some(statement) = cx.client.statement(name) {
                write::message(to_client, b't', &[&statement.types]);
            }
            return force_error(cx, ForcedError::ColumnsChanged, message);
        }
        Location::Native => {
            cx.pipe.pass(message.seen());
            None
        }
        Location::Internal(number) => {
            cx.pipe.skip(message.seen());
            write::describe_statement(cx.pipe.inject(), InternalName::new(number).as_bytes());
            Some(ClientName::new(name))
        }
    };
    cx.server.expect(Expected::Describe { renamed, is_of_unnamed: name.is_empty() });
    Ok(())
}

pub fn close(cx: &mut Context, message: &Message) -> Result<(), NotSent> {
    let mut fields = Fields(message.body);
    let (is_statement, name) = (fields.byte()? == b'S', fields.name()?);
    if is_statement && !name.is_empty() {
        await_statement(cx, name)?;
    }
    match cx.client.statements.get_mut(name).filter(|_| is_statement) {
        // The backend keeps its copy for other clients. A Close of an unused name is sent instead, so that the
        // CloseComplete arrives in the right order.
        Some(named) => {
            named.is_closing = true;
            cx.pipe.skip(message.seen());
            write::close_statement(cx.pipe.inject(), InternalName::new(0).as_bytes());
            cx.server.expect(Expected::Close(name.into()));
        }
        None if is_statement && name.is_empty() => {
            cx.pipe.pass(message.seen());
            expect_unnamed(cx, Expected::CloseUnnamed, Effects::default());
        }
        None => {
            cx.server.hide_internal_statements(name, cx.pipe);
            cx.pipe.pass(message.seen());
            cx.server.suspect(&Effects::from(Flags::RELEASES));
            let is_known = is_statement && cx.client.statements.is_native(name);
            cx.server.loan.batch.has_barrier |= is_known;
            cx.server.expect(if is_known { Expected::Close(name.into()) } else { Expected::CloseOther });
        }
    }
    Ok(())
}

/// Holds back a use of the statement until its Parse or Close is answered. A use in the same batch as the Parse
/// need not wait, because an error there skips both.
fn await_statement(cx: &Context, name: &[u8]) -> Result<(), NotSent> {
    let loan = &cx.server.loan;
    let is_unanswered = match cx.client.statements.get(name) {
        Some(named) => named.is_closing || named.pending.is_some_and(|(_, batch)| batch != loan.batch.number),
        None => name.is_empty() && loan.unnamed.is_in_doubt(),
    };
    if is_unanswered { cx.server.replies.require_settled() } else { Ok(()) }
}

fn effects_of<'a>(cx: &'a Context, name: &[u8]) -> Option<&'a Effects> {
    let just_parsed = cx.server.loan.unnamed.in_batch.as_ref().filter(|_| name.is_empty());
    just_parsed.or_else(|| cx.client.statement(name).map(|statement| &statement.effects))
}

fn notable_effects(cx: &Context, name: &[u8]) -> Option<Effects> {
    effects_of(cx, name)
        .filter(|effects| !effects.is_ordinary())
        .map(|effects| cx.client.statements.expand(effects.clone()))
}

/// Replaces the message with a Describe that is sure to fail. The server's error is then rewritten as `error`.
fn force_error(cx: &mut Context, error: ForcedError, message: &Message) -> Result<(), NotSent> {
    cx.client.framer.discard(message, cx.pipe);
    write::describe_statement(cx.pipe.inject(), InternalName::new(0).as_bytes());
    cx.server.expect(Expected::ForcedError(error));
    Ok(())
}

/// Skips a Bind's format codes, which follow its names and precede its parameters. Returns the number of parameters.
fn skip_to_parameters(fields: &mut Fields) -> Result<usize, Violation> {
    let formats = fields.count()?;
    fields.bytes(formats * 2)?;
    fields.count()
}

/// Returns the value that a Bind gives for `$number`, or `None` if it is NULL or missing.
fn parameter(mut fields: Fields<'_>, number: u16) -> Result<Option<&[u8]>, Violation> {
    if skip_to_parameters(&mut fields)? < number.into() {
        return Ok(None);
    }
    (0..number).try_fold(None, |_, _| fields.value())
}
