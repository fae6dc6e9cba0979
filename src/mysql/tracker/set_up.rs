//! Works out what a backend needs before it can take its client's waiting request.

use std::sync::Arc;

use super::{
    ClientSession, Kind, NextTransaction, Request, ServerSession, Topics, begin::OF_BEGIN, client::Phase,
    leftovers::Reading,
};
use crate::{
    frontend::Mode,
    mysql::{
        sql::{Effects, Hold, Scan},
        state::{Database, Settings, Statement},
        wire::{Capabilities, Status},
    },
};

/// The next thing that a backend needs. Each may change what else it needs.
#[derive(Debug, PartialEq)]
pub enum SetUp {
    Reset,
    /// With no topics, this only saves the client's leftovers.
    Probe(Topics),
    Poll,
    Settings(Arc<Settings>),
    MultiStatements(bool),
    InsertId(u64),
    /// These variables must have the client's own values.
    Show(Effects),
    CountTransactions,
    ClearLeftovers,
}

impl SetUp {
    /// Returns `None` if the backend is ready.
    #[inline]
    pub fn of(client: &mut ClientSession, server: &mut ServerSession) -> Option<Self> {
        let Phase::Planned(request @ Request { kind, statement: id, scan, .. }) = &client.phase else { return None };
        let (kind, effects) =
            (*kind, scan.effects | if client.deferred.is_some() { OF_BEGIN } else { Effects::empty() });
        let head = Scan { question: scan.question, ..effects.into() };
        if server.needs_reset_for(client) {
            return Some(Self::Reset);
        }
        // leasepool's own SQL would replace what such a request is about to read.
        let reads_leftovers = effects.intersects(Effects::READS_LEFTOVERS);
        let unprepared =
            client.statements.get(*id).filter(|statement| server.statements.find(*id, statement).is_none());
        let prepares = kind == Kind::Prepare || unprepared.is_some();
        let settings = settings_for(client, server, unprepared, effects);
        // The scan must not have read the SQL in another way than the server will.
        let may_be_misread = kind == Kind::Query && !request.is_unambiguous && server.unread.has_dialect();
        let mut topics =
            if reads_leftovers && settings.is_none() && !may_be_misread { Topics::empty() } else { Topics::URGENT };
        if effects.contains(Effects::USER_VARIABLES) && prepares {
            topics |= Topics::USER_VARIABLES;
        }
        if settings
            .as_ref()
            .is_some_and(|wanted| wanted.database == Database::None && server.settings.database != Database::None)
        {
            topics = Topics::all();
        }
        let probe = server.unread.has(topics).then_some(Self::Probe(topics));
        let must_probe = probe.is_some() && (prepares || !server.unread.can_wait(request.is_unambiguous));
        if must_probe || unprepared.is_some() && client.has_unsaved_leftovers() {
            return Some(Self::Probe(topics));
        }
        // A deferred BEGIN turns the option on, so a client that lacks it must not depend on the scan alone.
        let multi_statements = client.has(Capabilities::CLIENT_MULTI_STATEMENTS);
        let may_be_several = effects.contains(Effects::SEVERAL) || request.has_semicolon && !multi_statements;
        let needed = if client.needs_poll && !(reads_leftovers || server.is_replica) && may_reach_code(effects, server)
        {
            Self::Poll
        } else if let Some(settings) = settings {
            Self::Settings(settings)
        } else if kind == Kind::Query && may_be_several && multi_statements != server.has_multi_statements {
            Self::MultiStatements(multi_statements)
        } else {
            Self::for_reading(client, server, &head)?
        };
        // Any other set-up starts from the backend's settings, so those must be known first.
        probe.or(Some(needed))
    }

    /// Returns what it needs for all that the request may read.
    #[inline]
    fn for_reading(client: &mut ClientSession, server: &mut ServerSession, scan: &Scan) -> Option<Self> {
        let (effects, reading) = (scan.effects, server.judge(client, scan));
        // A session that has moved gets its id at once, and so does a client whose row counts a later SET would spoil.
        let is_eager = client.rules.mode == Mode::Session
            || client.leftovers.reads_counts_in_place() && !effects.intersects(Effects::READS_LEFTOVERS);
        let wants_id = effects.contains(Effects::INSERT_ID) && !matches!(reading, Reading::FromCopy(_));
        let lacks_id = (wants_id || is_eager) && client.insert_id != 0 && !server.has_clients_insert_id;
        // Once the id has been read, the whole question can be answered from copies.
        let may_be_answered = scan.question.is_some() && server.unread.has(Topics::INSERT_ID);
        if may_be_answered && (lacks_id || matches!(reading, Reading::Lost(_))) {
            return Some(Self::Probe(Topics::INSERT_ID));
        }
        if lacks_id {
            return Some(Self::InsertId(client.insert_id));
        }
        if !server.shown.contains(effects & client.hidden) {
            return Some(Self::Show(effects & client.hidden));
        }
        if server.next_transaction == NextTransaction::Waiting
            && effects & (Effects::USES_TABLES | Effects::BEGINS) == Effects::USES_TABLES
            && server.status.contains(Status::SERVER_STATUS_AUTOCOMMIT)
        {
            return Some(Self::CountTransactions);
        }
        (reading == Reading::AfterClearing).then_some(Self::ClearLeftovers)
    }
}

/// A poll cannot run within a transaction, so it comes before that. Under LOCK TABLES it could not read all triggers.
#[inline]
fn may_reach_code(effects: Effects, server: &ServerSession) -> bool {
    effects.intersects(Effects::RUNS | Effects::UNLOCKS)
        && !server.is_in_transaction()
        && !server.needs_status()
        && !server.holds.iter().any(|hold| matches!(hold, Hold::Tables | Hold::Flush))
}

/// Returns the settings that the backend must have next, unless it has them.
#[inline]
fn settings_for(
    client: &ClientSession,
    server: &ServerSession,
    unprepared: Option<&Statement>,
    effects: Effects,
) -> Option<Arc<Settings>> {
    let for_statement = unprepared
        .filter(|statement| statement.settings != client.settings)
        .map(|statement| Arc::new(client.settings.for_statement(&statement.settings, statement.mentioned())));
    let wanted = for_statement.as_ref().unwrap_or(&client.settings);
    if Arc::ptr_eq(wanted, &server.settings) {
        return None;
    }
    // Only a new login leaves a database, and that would cost the client its other state.
    let needs_database = effects.intersects(Effects::NEEDS_DATABASE | Effects::PINS | Effects::NEXT_TRANSACTION)
        && (wanted.database != Database::None || server.is_free());
    match (wanted.has_variables_of(&server.settings), wanted.database == server.settings.database) {
        (true, has_database) if has_database || !needs_database => None,
        (_, false) if !needs_database => {
            let mut settings = Settings::clone(wanted);
            settings.database = server.settings.database.clone();
            Some(Arc::new(settings))
        }
        _ => Some(wanted.clone()),
    }
}
