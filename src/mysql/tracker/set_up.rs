//! Works out what a backend needs before it can take its client's waiting request.

use std::sync::Arc;

use super::{ClientSession, Kind, Request, Scope, ServerSession, client::Phase, leftovers::Reading};
use crate::{
    frontend::Mode,
    mysql::{
        sql::Effects,
        state::{Database, Settings, Statement},
        wire::Capabilities,
    },
};

/// What a backend needs before it can take the waiting request, in this order.
#[derive(Debug, Default, PartialEq)]
pub struct SetUp {
    pub reset: bool,
    /// If this is set, the other fields are not, since the findings may change them.
    pub probe: Option<Scope>,
    pub settings: Option<Arc<Settings>>,
    /// The settings have no database, and the backend has one.
    pub leaves_database: bool,
    pub multi_statements: Option<bool>,
    pub insert_id: Option<u64>,
    pub clear_leftovers: bool,
}

impl SetUp {
    /// Returns what the client's waiting request needs.
    #[inline]
    pub fn of(client: &mut ClientSession, server: &mut ServerSession) -> Self {
        let Phase::Planned(Request { kind, statement, scan, .. }) = &client.phase else { return Self::default() };
        let (kind, id, effects) = (*kind, *statement, scan.effects);
        if server.needs_reset_for(client) {
            return Self { reset: true, ..Self::default() };
        }
        // leasepool's own SQL would replace what such a request is about to read.
        let reads_leftovers = effects.intersects(Effects::READS_LEFTOVERS);
        let statement = client.statements.get(id);
        let unprepared = statement.filter(|statement| server.statements.find(id, statement).is_none());
        let settings = settings_for(client, server, unprepared, effects);
        let has_database = server.settings.database != Database::None;
        let leaves_database = has_database && settings.as_ref().is_some_and(|wanted| wanted.database == Database::None);
        if server.unread.has_settings() && (!reads_leftovers || settings.is_some()) {
            return Self { probe: Some(Scope::Settings), ..Self::default() };
        }
        if leaves_database && !server.unread.is_empty() {
            return Self { probe: Some(Scope::All), ..Self::default() };
        }
        let multi_statements = client.has(Capabilities::CLIENT_MULTI_STATEMENTS);
        let depends_on_option = kind == Kind::Query && effects.contains(Effects::SEVERAL);
        // A session that has moved gets its id at once, since its functions and triggers may read that too.
        let needs_insert_id = effects.contains(Effects::INSERT_ID) || client.rules.mode == Mode::Session;
        let may_read = reads_leftovers || effects.contains(Effects::READS_LATER);
        Self {
            reset: false,
            probe: None,
            settings,
            leaves_database,
            multi_statements: (depends_on_option && multi_statements != server.has_multi_statements)
                .then_some(multi_statements),
            insert_id: Some(client.insert_id).filter(|id| needs_insert_id && *id != 0 && !server.has_clients_insert_id),
            clear_leftovers: may_read && server.leftovers_of(client).judge(effects) == Reading::AfterClearing,
        }
    }
}

/// Returns the settings that the backend must have next, unless it has them.
#[inline]
fn settings_for(
    client: &ClientSession,
    server: &ServerSession,
    unprepared: Option<&Statement>,
    effects: Effects,
) -> Option<Arc<Settings>> {
    let for_statement = unprepared.filter(|statement| statement.settings != client.settings).map(|statement| {
        let mut settings = client.settings.for_statement(&statement.settings);
        if settings.database == Database::None {
            settings.database = client.settings.database.clone();
        }
        Arc::new(settings)
    });
    let wanted = for_statement.as_ref().unwrap_or(&client.settings);
    if Arc::ptr_eq(wanted, &server.settings) {
        return None;
    }
    // Only a new login leaves a database, and that would cost the client its other state.
    let needs_database = effects.intersects(Effects::NEEDS_DATABASE | Effects::PINS | Effects::AWAITS_TRANSACTION)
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
