//! Sends the SQL that the backend must run and answer before a client's message can be forwarded.
//!
//! Each step injects a script and returns [`NotSent::Wait`]. When the message is offered again, the step finds
//! nothing left to do.

use super::{
    context::Context,
    expected::{CacheSlot, Expected, ForcedError, ScriptKind},
    outcome::NotSent,
    sequences,
    server::ServerSession,
    unnamed::UnnamedStatement,
};
use crate::postgres::{
    sql::{Effects, Flags, LITERAL_SETTINGS, NameUse},
    state::{InternalName, Parameters, SET_LOCALLY, Statement},
    wire::{Fields, MAX_NAME_BYTES, Script, write},
};

/// The result of looking for the statement that a Bind or Describe names.
pub enum Location {
    /// Leave the name as it is. If there is no such statement, the server says so.
    Native,
    /// Use the [`InternalName`] with this number.
    Internal(u64),
    /// The statement would now return different columns from those that were described to the client.
    ColumnsChanged,
    /// The statement is not on this backend, and its text has been evicted from the store.
    TextEvicted,
}

/// What a Bind says besides its statement's name. For a Describe, both fields are `None`.
#[derive(Clone, Copy, Default)]
pub struct BindInfo<'a> {
    pub portal: Option<&'a [u8]>,
    /// How many parameters the Bind supplies.
    pub supplied: Option<usize>,
}

/// Sends any script that must run before SQL with these effects. `is_query` is true for a Query or FunctionCall.
pub fn stage(cx: &mut Context, effects: &Effects, is_query: bool) -> Result<(), NotSent> {
    if cx.server.is_replica && effects.needs_primary() {
        return refuse_on_replica(cx, is_query);
    }
    sequences::stage(cx, effects, is_query)?;
    prepare_aliases(cx, effects, is_query)?;
    if !effects.databases.is_empty() {
        cx.server.loan.databases.clone_from(&effects.databases);
    }
    Ok(())
}

/// Fails the transaction ahead of the client's message, so that the server skips that.
#[cold]
pub fn refuse_on_replica(cx: &mut Context, is_query: bool) -> Result<(), NotSent> {
    write::describe_statement(cx.pipe.inject(), InternalName::new(0).as_bytes());
    cx.server.expect(Expected::ForcedError(ForcedError::NeedsPrimary));
    (cx.server.loan.batch.has_barrier, cx.server.loan.staged.is_for_query) = (true, is_query);
    cx.client.avoids_replicas = true;
    Err(NotSent::Wait)
}

/// Records that a script has been sent, and holds back the client's message until it is answered.
pub fn await_script(server: &mut ServerSession, closes: u32, kind: ScriptKind, is_query: bool) -> NotSent {
    server.expect(Expected::Script { closes, kind });
    (server.loan.batch.has_barrier, server.loan.staged.is_for_query) = (true, is_query);
    NotSent::Wait
}

/// Prepares an alias for each statement that the SQL names. An alias is a copy under the client's own name, which lasts
/// until the request ends.
pub fn prepare_aliases(cx: &mut Context, effects: &Effects, is_query: bool) -> Result<(), NotSent> {
    let mut missing = Vec::new();
    for (usage, name) in &effects.statements {
        let Some(named) = cx.client.statements.get(name) else { continue };
        if !name.is_ascii() {
            // The alias can be closed only under this client's encoding, and a probe closes it.
            cx.server.loan.suspicions.require_probe(Flags::PREPARED);
            // The name may have been cut within a character, which the server would refuse.
            if name.len() == MAX_NAME_BYTES {
                continue;
            }
        }
        let needs_text = *usage == NameUse::Execute;
        let is_unanswered = named.pending.is_some() || named.is_closing;
        if is_unanswered || !cx.server.loan.aliases.has(name, needs_text) {
            cx.server.replies.require_settled()?;
            let Statement { sql, types, .. } = &named.statement;
            let (sql, types) = if needs_text { (&sql[..], &types[..]) } else { (&b""[..], write::NO_TYPES) };
            missing.push((name, sql, types));
            cx.server.loan.aliases.add(name.clone(), needs_text);
        }
    }
    if missing.is_empty() {
        effects.statements.iter().for_each(|(_, name)| cx.server.hide_internal_statements(name, cx.pipe));
        return Ok(());
    }
    let mut script = Script::new(cx.pipe.inject());
    missing.into_iter().for_each(|(name, sql, types)| script.prepare_as(name, sql, types));
    Err(await_script(cx.server, script.end(), ScriptKind::Aliases, is_query))
}

/// Finds the client's statement on the backend, preparing it there first if need be.
pub fn find(cx: &mut Context, name: &[u8], bind: BindInfo) -> Result<Location, NotSent> {
    if name.is_empty() {
        return find_unnamed(cx, bind);
    }
    let (literals, name_lookup) = (cx.server.literals(cx.client), cx.client.settings.name_lookup);
    let Some(named) = cx.client.statements.get(name) else {
        cx.server.hide_internal_statements(name, cx.pipe);
        return Ok(Location::Native);
    };
    let (cache, key, shape) = (&mut cx.server.cache, named.key(literals, name_lookup), named.statement.shape());
    // A client whose literal settings have changed needs a private copy. It takes over the shared one, which still has
    // the meaning that the text had when the client prepared it.
    if let Some(shared) = named.shared_key(name_lookup).filter(|shared| *shared != key && !cache.has(key, shape))
        && let Some(cached) = cache.take(shared)
    {
        cache.insert(key, cached, cx.rules.statements_per_backend);
    }
    let cached = || cache.get(key).filter(|cached| cached.shape == shape).map(|cached| cached.number);
    if let Some(number) = named.pending.map(|(number, _)| number).or_else(cached) {
        return Ok(Location::Internal(number));
    }
    let text_length = named.statement.sql.len();
    if is_miscounted(cx, name, bind) {
        let number = cx.server.cache.next_number();
        prepare_placeholder(cx, name, InternalName::new(number).as_bytes());
        cx.server.cache.discard(number);
        return Ok(Location::Internal(number));
    }
    if cx.server.loan.staged.columns.is_some() {
        return Ok(Location::ColumnsChanged);
    }
    reprepare(cx, name, Some(CacheSlot { key, number: 0, text_length }), bind)
}

/// Whether the Bind supplies more or fewer parameters than the statement takes.
fn is_miscounted(cx: &Context, name: &[u8], bind: BindInfo) -> bool {
    let types = cx.client.statement(name).and_then(Statement::known_types);
    types.zip(bind.supplied).is_some_and(|(types, supplied)| Fields(types).count() != Ok(supplied))
}

/// Prepares an empty statement with the same parameter types, for a Bind with the wrong number of parameters. The
/// server checks that number first, so the client gets the error that the real statement would give.
fn prepare_placeholder(cx: &mut Context, name: &[u8], internal: &[u8]) {
    let mut script = Script::new(cx.pipe.inject());
    if let Some(statement) = cx.client.statement(name) {
        script.prepare_as(internal, b"", &statement.types);
    }
    cx.server.expect(Expected::Script { closes: script.end(), kind: ScriptKind::Aliases });
}

fn find_unnamed(cx: &mut Context, bind: BindInfo) -> Result<Location, NotSent> {
    if has_unnamed(cx.server) {
        return Ok(Location::Native);
    }
    if is_miscounted(cx, b"", bind) {
        prepare_placeholder(cx, b"", b"");
        return Ok(Location::Native);
    }
    let UnnamedStatement::Remembered(statement) = &cx.client.unnamed else {
        write::close_statement(cx.pipe.inject(), b"");
        cx.server.expect(Expected::InternalClose(Box::default()));
        return Ok(Location::Native);
    };
    let Some(columns) = cx.server.loan.staged.columns else { return reprepare(cx, b"", None, bind) };
    if statement.columns.is_some_and(|known| known != columns) {
        return Ok(Location::ColumnsChanged);
    }
    cx.server.has_clients_unnamed = true;
    Ok(Location::Native)
}

/// Prepares the statement under the literal settings of its Parse, and describes it to compare its columns.
fn reprepare(cx: &mut Context, name: &[u8], mut slot: Option<CacheSlot>, bind: BindInfo) -> Result<Location, NotSent> {
    let Some(statement) = cx.client.statement(name) else { return Ok(Location::Native) };
    let whole = match statement.whole.as_ref().map(|whole| whole.get()) {
        Some(None) => return Ok(Location::TextEvicted),
        found => found.flatten(),
    };
    let (sql, declared) = match whole.as_deref().map(Fields) {
        Some(mut fields) => (fields.text().unwrap_or_default(), fields.0),
        None => (&*statement.sql, &statement.types[..]),
    };
    let now = &*cx.client.parameters;
    let then = statement.parsed_under.as_deref().unwrap_or(now);
    let is_plannable = statement.effects.flags.contains(Flags::PLANNABLE);
    let is_unannounced = cx.server.loan.suspicions.has_unannounced_literals;
    let may_differ = is_unannounced || changed_literals(then, now).next().is_some();
    if is_plannable && may_differ {
        cx.server.replies.require_settled()?;
    }
    // Switching the settings takes a snapshot, which only a plannable statement would have taken anyway.
    let switches = is_plannable && !is_unannounced;
    let internal = slot.as_mut().map(|slot| {
        slot.number = cx.server.cache.next_number();
        InternalName::new(slot.number)
    });
    let internal = internal.as_ref().map_or(&b""[..], InternalName::as_bytes);
    let mut script = Script::new(cx.pipe.inject());
    let switch = |script: &mut Script, to, from| {
        for (name, value) in changed_literals(to, from).filter(|_| switches) {
            script.prepare(SET_LOCALLY, 2);
            script.execute(&[name, value]);
        }
    };
    // The server opens a Bind's portal before it finds that the statement is no longer valid, and leaves the portal
    // open after the error. An empty portal imitates that if the Parse below fails.
    let portal = bind.portal.filter(|_| is_plannable || statement.columns.is_some_and(|columns| columns != 0));
    portal.iter().for_each(|portal| script.open_empty_portal(portal));
    switch(&mut script, then, now);
    script.prepare_as(internal, sql, if statement.has_resolved_types { &statement.types } else { declared });
    switch(&mut script, now, then);
    script.describe(internal);
    portal.iter().for_each(|portal| script.close_portal(portal));
    cx.server.loan.batch.has_execute |= switches && may_differ;
    Err(await_script(
        cx.server,
        script.end(),
        ScriptKind::Prepare { cached: slot, types: Vec::new(), columns: 0 },
        false,
    ))
}

/// Returns the statement's parameter types, if it returns no rows and is not prepared on this backend.
pub fn types_if_absent<'a>(cx: &'a Context, name: &[u8]) -> Option<&'a [u8]> {
    let Context { client, server, .. } = cx;
    let statement = client.statement(name).filter(|statement| statement.columns == Some(0))?;
    let is_there = match client.statements.get(name) {
        Some(named) => {
            server.cache.has(named.key(server.literals(client), client.settings.name_lookup), statement.shape())
        }
        None => has_unnamed(server),
    };
    statement.known_types().filter(|_| !is_there)
}

fn has_unnamed(server: &ServerSession) -> bool {
    server.loan.unnamed.in_batch.is_some() || server.has_clients_unnamed
}

fn changed_literals<'a>(to: &'a Parameters, from: &'a Parameters) -> impl Iterator<Item = (&'a [u8], &'a [u8])> {
    to.changed_since(from).filter(|(name, _)| LITERAL_SETTINGS.iter().any(|known| known.eq_ignore_ascii_case(name)))
}
