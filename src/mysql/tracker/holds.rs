//! Keeps a backend's list of the state that cannot move, and of the names that a probe must ask about.

use std::mem::take;

use super::{NextTransaction, ServerSession, Topics};
use crate::mysql::{
    sql::{Effects, Hold, MAX_NAMES, Scan, Step, Traces},
    state::Database,
    wire::Status,
};

/// These say that a handler or a prepared statement does not exist.
const ALREADY_CLOSED: [u16; 2] = [1109, 1243];

/// These say that a procedure does not exist, or may not be called.
const NO_SUCH_PROCEDURE: [u16; 2] = [1305, 1370];

const NO_SUCH_TABLE: u16 = 1146;

/// How far a request has got.
#[derive(Debug, Clone, Copy)]
pub struct Progress {
    /// The number of results that it has given.
    pub results: u32,
    pub error: Option<u16>,
}

impl ServerSession {
    /// Records what has been left by a request that started in `database`.
    #[cold]
    pub(super) fn record_traces(&mut self, mut scan: Scan, database: &Database, progress: Progress) {
        // A routine runs in its own database.
        let is_elsewhere = scan.effects.contains(Effects::ELSEWHERE) || *database != Database::OfPool;
        let consults_database = scan.traces.as_ref().is_some_and(|traces| traces.consulted.contains(""));
        let was_elsewhere = scan.effects.contains(Effects::CODE) && is_elsewhere;
        if was_elsewhere && consults_database {
            scan.doubt_expressions();
        }
        if scan.traces.as_ref().is_some_and(|traces| !traces.sources.is_empty()) {
            self.unread.was_elsewhere = was_elsewhere || scan.effects.contains(Effects::CHANGES_DATABASE);
        }
        let mut traces = scan.traces.take().unwrap_or_default();
        for step in take(&mut traces.steps) {
            self.take_step(step, scan.effects, progress);
        }
        self.drawn |= traces.drawn;
        if traces.released.is_some() && traces.released == self.first_savepoint && progress.error.is_none() {
            self.has_savepoint = false;
        }
        if progress.error.is_some_and(|number| NO_SUCH_PROCEDURE.contains(&number)) && progress.results == 0 {
            traces.calls.clear();
        }
        traces.qualify(database);
        self.record_code(scan.effects, *traces);
    }

    fn take_step(&mut self, Step { statement, opens, hold }: Step, effects: Effects, progress: Progress) {
        // LOCK TABLES releases the old locks before it opens its tables.
        if hold == Hold::Tables
            && (statement, Some(NO_SUCH_TABLE)) == (progress.results, progress.error)
            && !effects.contains(Effects::CALLS)
        {
            self.holds.remove(&hold);
        }
        let has_run = match progress.error {
            None => true,
            // These give any number of results, so it is not known which statement has failed.
            Some(_) if effects.intersects(Effects::CALLS | Effects::EXECUTES) => opens,
            // A statement can take a lock and then fail.
            Some(_) if hold == Hold::UnnamedLock && opens => statement <= progress.results,
            Some(number) => {
                statement < progress.results
                    || statement == progress.results && !opens && ALREADY_CLOSED.contains(&number)
            }
        };
        if has_run && opens {
            if let Hold::Prepared(name) = &hold {
                self.unread.traces.deallocated.remove(name);
            }
            self.holds.insert(hold);
        } else if has_run {
            self.holds.remove(&hold);
        }
    }

    /// Records what code may have left. Its tables have their databases.
    pub fn record_code(&mut self, effects: Effects, mut traces: Traces) {
        self.pins |= effects & Effects::PINS;
        self.unread.has_run_code |= effects.contains(Effects::CODE);
        let opens_table = traces.opened.iter().any(|hold| matches!(hold, Hold::Table(_)));
        self.holds.append(&mut traces.opened);
        let has = |kind| self.holds.iter().any(|hold| hold.kind() == kind);
        let sets_any = !(traces.variables.is_empty() && traces.user_variables.is_empty());
        let may_have_freed = effects.contains(Effects::FREES) && (has(Effects::TEMP) || has(Effects::LOCK))
            || sets_any && (has(Effects::SETTING) || has(Effects::USER_VARIABLE));
        if has(Effects::TEMP) {
            self.holds.extend(take(&mut traces.renamed).into_iter().map(Hold::Table));
        }
        // The client's own statement of that name is still there if the routine has skipped its own.
        traces.deallocated.retain(|name| !self.holds.contains(&Hold::Prepared(name.clone())));
        for (topic, is_due) in [
            (Topics::VARIABLES, !traces.variables.is_empty()),
            (Topics::USER_VARIABLES, !traces.user_variables.is_empty()),
            (Topics::EXPRESSIONS, !(traces.locks.is_empty() && traces.sources.is_empty())),
            (Topics::HOLDS, opens_table || may_have_freed || !traces.deallocated.is_empty()),
            (Topics::CALLS, !traces.calls.is_empty()),
            (Topics::ROLE, effects.contains(Effects::CHANGES_ROLE)),
            (Topics::INSERT_ID, effects.contains(Effects::INSERT_ID)),
        ] {
            self.unread.topics |= if is_due { topic } else { Topics::empty() };
        }
        let unread = &mut self.unread.traces;
        unread.variables.extend(traces.variables);
        unread.user_variables.extend(traces.user_variables);
        unread.locks.extend(traces.locks);
        unread.sources.extend(traces.sources);
        unread.calls.extend(traces.calls);
        unread.deallocated.extend(traces.deallocated);
        self.pins |= unread.cut_to_limits();
        while self.holds.len() > MAX_NAMES {
            self.pins |= self.holds.pop_first().map_or(Effects::empty(), |hold| hold.kind());
        }
    }

    /// Takes what the text of dynamic SQL does. It has run, or will at each EXECUTE.
    pub fn record_dynamic(&mut self, mut code: Scan) {
        if let Some(traces) = &mut code.traces {
            if self.unread.was_elsewhere && traces.opened.iter().any(|hold| matches!(hold, Hold::Table((None, _)))) {
                code.effects |= Effects::TEMP;
            }
            traces.qualify(&self.settings.database);
        }
        self.dynamic.include(&code);
        self.record_transaction(code.effects, None);
        if code.effects.contains(Effects::CHANGES_DATABASE) {
            self.unread.topics |= Topics::DATABASE;
        }
        self.record_code(code.effects, *code.traces.unwrap_or_default());
    }

    /// Whether its list has grown so much that all of it should be checked, even if that cannot free it.
    pub fn has_many_holds(&self) -> bool {
        self.holds.len() >= self.checked_holds + MAX_NAMES / 8
    }

    /// Follows what waits for the next transaction.
    #[inline]
    pub(super) fn record_transaction(&mut self, effects: Effects, error: Option<u16>) {
        // Turning autocommit on commits, but leaves the transaction's characteristics to the next one.
        let has_ended = !self.status.contains(Status::SERVER_STATUS_IN_TRANS) && take(&mut self.has_characteristics);
        if has_ended && effects.contains(Effects::BEGINS) {
            self.next_transaction = NextTransaction::Waiting;
        }
        if effects.contains(Effects::ENDS) && error.is_none() {
            (self.next_transaction, self.has_savepoint) = (NextTransaction::None, false);
        } else if effects.intersects(Effects::NEXT_TRANSACTION | Effects::SAVEPOINT) {
            self.has_savepoint |= effects.contains(Effects::SAVEPOINT);
            if effects.contains(Effects::NEXT_TRANSACTION) {
                self.next_transaction = NextTransaction::Waiting;
            }
            if error.is_none() {
                self.set_status(self.status);
            }
        }
        match self.next_transaction {
            // The server's own search for a missing table or for a routine would count as a transaction.
            NextTransaction::Counted(_) if error.is_some() || effects.contains(Effects::CODE) => {
                self.next_transaction = NextTransaction::Waiting
            }
            NextTransaction::Counted(_) => self.unread.topics |= Topics::NEXT_TRANSACTION,
            _ => {}
        }
    }

    /// Returns the kinds of all the state that ties its client to it.
    pub(super) fn kinds_held(&self) -> Effects {
        self.holds.iter().fold(self.pins, |kinds, hold| kinds | hold.kind())
    }
}
