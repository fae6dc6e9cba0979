//! What a scan has found in a request, or in the body of stored code.

use super::{Hold, Question, Traces};

bitflags::bitflags! {
    #[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
    pub struct Effects: u64 {
        // In a scan, these stand for state whose end cannot be seen. They are also the kinds of a [`Hold`].
        const USER_VARIABLE = 1;
        const SETTING = 1 << 1;
        const TEMP = 1 << 2;
        const LOCK = 1 << 3;
        const PREPARED = 1 << 4;
        const HANDLER = 1 << 5;
        const XA = 1 << 6;
        const ROUTINE = 1 << 7;
        const OTHER = 1 << 8;
        /// A reset may not clear it, so the backend must close when its client leaves.
        const TAINT = 1 << 9;
        const PINS = (1 << 10) - 1;

        /// It starts a transaction, or may turn autocommit off.
        const BEGINS = 1 << 10;
        /// It has a BEGIN, which ends LOCK TABLES.
        const UNLOCKS = 1 << 11;
        // The server's status shows neither of these two.
        const NEXT_TRANSACTION = 1 << 12;
        const SAVEPOINT = 1 << 13;
        /// It ends a transaction, after the last of those two.
        const ENDS = 1 << 14;
        /// It may drop a temporary table, or release a named lock.
        const FREES = 1 << 15;
        const CHANGES_DATABASE = 1 << 16;
        const CHANGES_ROLE = 1 << 17;
        /// It may make the server mark any number of changes, which its traces explain.
        const MARKS = 1 << 18;
        /// It may change which code a name leads to.
        const DEFINES = 1 << 19;

        const KILL = 1 << 20;
        /// It has more than one statement.
        const SEVERAL = 1 << 21;
        /// Where its statements end is not certain.
        const UNBALANCED = 1 << 22;
        const NEEDS_DATABASE = 1 << 23;
        const INSERTS = 1 << 24;
        const CALLS = 1 << 25;
        /// It runs what PREPARE has prepared.
        const EXECUTES = 1 << 26;
        /// A part of it may run more than once.
        const LOOPS = 1 << 27;
        /// It may reach stored code, whether or not any is known.
        const RUNS = 1 << 28;
        /// It reaches known code, and then code that is not in the pool's database.
        const CODE = 1 << 29;
        const ELSEWHERE = 1 << 30;

        // These decide what it leaves for the next statement to read.
        const USES_TABLES = 1 << 31;
        const SELECTS = 1 << 32;
        /// Its rows do not show what `FOUND_ROWS()` is after it.
        const HIDES_COUNT = 1 << 33;
        const COUNTS_ROWS = 1 << 34;
        /// It starts with a statement such as SHOW WARNINGS, which keeps the warnings.
        const DIAGNOSES = 1 << 35;

        // These read what the statement before the request has left.
        const READS_WARNINGS = 1 << 36;
        const READS_ROW_COUNT = 1 << 37;
        const READS_FOUND_ROWS = 1 << 38;
        const READS_LEFTOVERS = 7 << 36;
        /// A statement after its first may read what an earlier one has left.
        const READS_LATER = 1 << 39;

        /// It may read or set `LAST_INSERT_ID()`.
        const INSERT_ID = 1 << 40;
        // It may read or set `wait_timeout`, or `session_track_state_change`.
        const WAIT_TIMEOUT = 1 << 41;
        const TRACKER = 1 << 42;
        const USER_VARIABLES = 1 << 43;
        /// Its first statement defines stored code.
        const STARTS_WITH_BODY = 1 << 44;
        /// Its SELECT locks or writes, or asks for something that differs from server to server.
        const PREFERS_PRIMARY = 1 << 45;
    }
}

/// The `reason` of a pin in metrics and errors. The first that applies is given.
pub const PIN_REASONS: [(Effects, &str); 9] = [
    (Effects::TEMP, "temp"),
    (Effects::LOCK, "lock"),
    (Effects::XA, "xa"),
    (Effects::HANDLER, "handler"),
    (Effects::PREPARED, "prepared"),
    (Effects::USER_VARIABLE, "user_variable"),
    (Effects::SETTING, "setting"),
    (Effects::ROUTINE, "routine"),
    (Effects::PINS, "other"),
];

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Scan {
    pub effects: Effects,
    /// How many of its statements may make the server mark a change that leasepool follows.
    pub followed: u16,
    pub question: Option<Question>,
    /// Most requests have none, and so cost no allocation.
    pub traces: Option<Box<Traces>>,
}

impl Effects {
    /// What a statement takes over from the code that it runs.
    const INHERITED: Self = Self::PINS
        .union(Self::NEXT_TRANSACTION)
        .union(Self::SAVEPOINT)
        .union(Self::FREES)
        .union(Self::CHANGES_DATABASE)
        .union(Self::CHANGES_ROLE)
        .union(Self::READS_FOUND_ROWS)
        .union(Self::READS_ROW_COUNT)
        .union(Self::COUNTS_ROWS)
        .union(Self::MARKS)
        .union(Self::DEFINES)
        .union(Self::INSERTS)
        .union(Self::EXECUTES)
        .union(Self::CODE)
        .union(Self::ELSEWHERE)
        .union(Self::READS_LATER)
        .union(Self::INSERT_ID)
        .union(Self::WAIT_TIMEOUT)
        .union(Self::TRACKER);
}

impl From<Effects> for Scan {
    fn from(effects: Effects) -> Self {
        Self { effects, ..Self::default() }
    }
}

impl Scan {
    pub fn traces_mut(&mut self) -> &mut Traces {
        self.traces.get_or_insert_default()
    }

    /// Returns what this text does to a statement that runs it, as a routine or as dynamic SQL. Any part may be
    /// skipped.
    pub fn into_code(mut self) -> Self {
        if self.effects.contains(Effects::ENDS) {
            self.effects -= Effects::NEXT_TRANSACTION | Effects::SAVEPOINT;
        }
        let mut effects = self.effects & Effects::INHERITED;
        effects.set(Effects::READS_LATER, self.effects.intersects(Effects::READS_LEFTOVERS | Effects::READS_LATER));
        // A handler or a loop may name a count before the statement that leaves it.
        if self.effects.contains(Effects::USES_TABLES) {
            effects -= Effects::READS_LEFTOVERS;
        }
        let mut traces = self.traces.take().unwrap_or_default();
        traces.forget_order();
        let sets_any = !(traces.variables.is_empty() && traces.user_variables.is_empty());
        let has_other_state = !(traces.opened.is_empty() && traces.sources.is_empty());
        // An assignment to a local variable is a SET too, so the count of statements says nothing.
        if sets_any
            || has_other_state
            || effects.intersects(Effects::FREES | Effects::NEXT_TRANSACTION | Effects::CHANGES_DATABASE)
        {
            effects |= Effects::MARKS;
        }
        Self { effects, traces: (*traces != Traces::default()).then_some(traces), ..Self::default() }
    }

    /// Adds what code does that runs after all that is known so far. Returns whether anything was new.
    pub fn include(&mut self, code: &Self) -> bool {
        let before = self.effects;
        self.effects |= code.effects;
        let Some(more) = &code.traces else { return self.effects != before };
        let traces = self.traces_mut();
        let (is_overwritten, count) = (!traces.consulted.is_disjoint(&more.user_variables), traces.count());
        traces.include(more);
        if is_overwritten {
            self.doubt_expressions();
        }
        self.enforce_limits();
        self.effects != before || self.traces_mut().count() != count
    }

    /// Returns what code does that runs at an unknown point, or several times.
    pub fn out_of_order(&self) -> Self {
        let mut code = self.clone();
        code.effects -= Effects::READS_LEFTOVERS;
        code.doubt_expressions();
        code
    }

    /// An expression is evaluated after its request. That goes wrong if what it consults may have changed by then.
    pub fn doubt_expressions(&mut self) {
        let Some(traces) = self.traces.as_mut().filter(|traces| !traces.consulted.is_empty()) else { return };
        traces.consulted.clear();
        if !std::mem::take(&mut traces.locks).is_empty() {
            traces.opened.insert(Hold::UnnamedLock);
        }
        if !std::mem::take(&mut traces.sources).is_empty() {
            self.effects |= Effects::ROUTINE;
        }
    }

    pub fn enforce_limits(&mut self) {
        self.effects |= self.traces.as_mut().map_or(Effects::empty(), |traces| traces.cut_to_limits());
    }
}
