//! Turns tokens into a [`Scan`].
//!
//! A reserved word or a function counts wherever it stands, and `anywhere` finds those. Any other keyword counts only
//! at its place in a statement, since it may also be the name of a column. `statements` follows that place, with the
//! help of `set` for SET, `definitions` for bodies, and `clauses` for the short statements that name a hold.

mod anywhere;
mod clauses;
mod definitions;
mod set;
mod statements;

use std::collections::{BTreeMap, BTreeSet};

use anywhere::Previous;
use clauses::Part;
use definitions::NewCode;
use set::InSet;
use statements::Position;

use super::{
    Dialect, Effects, Hold, Key, Scan, Step, Suspects, Traces, Use,
    expression::{Progress, Purpose, Recorder},
    lexer::Token,
};
use crate::mysql::state::{Database, Name};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Origin {
    #[default]
    Query,
    Prepare,
    /// The body of stored code, with or without its CREATE.
    Body,
}

#[derive(Debug, Default)]
pub struct Classifier {
    pub scan: Scan,
    /// The keys that a body uses. Those of a request are looked up at once instead.
    pub uses: BTreeSet<Key>,
    origin: Origin,
    /// The dialect of the next statement, as far as literals say.
    pub dialect: Dialect,
    position: Position,
    previous: Previous,
    statement: Statement,
    statements: u32,
    parameters: u16,
    /// In a body or in a compound statement of MariaDB's, a statement can start after THEN and the like.
    is_in_program: bool,
    /// An earlier statement has replaced `FOUND_ROWS()`.
    has_counted: bool,
    /// In a program, a branch has begun since the last SET TRANSACTION or savepoint, so its end may be skipped.
    has_branched: bool,
    new_code: Option<Box<NewCode>>,
    /// The code that this text has defined, which no catalog has yet.
    defined: BTreeMap<Key, Scan>,
    /// The last USE in this text.
    database: Option<Database>,
    last_name: Option<Key>,
    last_variable: Option<Name>,
    clause: Vec<Part>,
    recorder: Option<Box<Recorder>>,
}

#[derive(Debug, Default)]
struct Statement {
    /// How it uses the names in it, if it can run stored code at all.
    reach: Option<Use>,
    /// It writes only to the table that it names first.
    is_insert: bool,
    /// A SET in it belongs to its own syntax.
    has_set_clause: bool,
    /// It may write to any user variable that it names.
    has_outputs: bool,
    /// It is a GET DIAGNOSTICS.
    is_get: bool,
    /// The user variable that its SET is about to assign to.
    target: Option<Name>,
    /// The keys whose effects have been added for it.
    reached: BTreeSet<Key>,
}

impl Classifier {
    #[inline]
    pub fn new(dialect: Dialect, origin: Origin) -> Self {
        Self { origin, dialect, is_in_program: origin == Origin::Body, ..Self::default() }
    }

    /// Returns whether it needs the exact text of the next token.
    #[inline]
    pub fn handle(&mut self, token: Token, text: &[u8], suspects: &Suspects) -> bool {
        if self.recorder.is_some() {
            self.record(token, text);
        }
        self.position = self.advance(token, text, suspects);
        if !self.position.is_skipped() {
            self.previous = self.handle_anywhere(token, suspects);
        }
        self.recorder.is_some()
            || matches!(self.position, Position::Clause(_) | Position::Set(InSet::Mode | InSet::Keyword(_)))
            || self.new_code.as_ref().is_some_and(|code| code.wants_text)
    }

    #[inline]
    pub fn finish(&mut self, suspects: &Suspects) {
        self.handle(Token::Symbol(b';'), &[], suspects);
        if self.position != Position::Start {
            self.scan.effects |= Effects::UNBALANCED;
        }
        if self.scan.traces.is_some() {
            if self.scan.effects.contains(Effects::LOOPS) {
                self.scan.doubt_expressions();
            }
            self.scan.enforce_limits();
        }
    }

    /// Returns which of an earlier request's leftovers are gone by now. In a body, a statement may be a mere DECLARE.
    #[inline]
    fn replaced(&self) -> Effects {
        match (self.has_counted, self.statements > 1, self.origin) {
            (true, ..) => Effects::READS_LEFTOVERS,
            (_, true, Origin::Body) => Effects::READS_WARNINGS,
            (_, true, _) => Effects::READS_WARNINGS | Effects::READS_ROW_COUNT,
            _ => Effects::empty(),
        }
    }

    #[inline]
    fn note<T>(&mut self, effects: Effects, then: T) -> T {
        let reads_later = effects.intersects(Effects::READS_LEFTOVERS) && effects.intersects(self.replaced());
        self.scan.effects |= if reads_later { Effects::READS_LATER } else { effects };
        then
    }

    fn trace<T>(&mut self, change: impl FnOnce(&mut Traces) -> T) {
        change(self.scan.traces_mut());
        self.scan.enforce_limits();
    }

    fn step(&mut self, opens: bool, hold: Hold) {
        let statement = self.statements.saturating_sub(1);
        // In a compound statement, the server may have skipped it.
        match self.is_in_program && self.origin != Origin::Body {
            true => self.trace(|traces| opens && traces.opened.insert(hold)),
            false => self.trace(|traces| traces.steps.push(Step { statement, opens, hold })),
        }
    }

    /// The empty name stands for the current database.
    fn note_change_of(&mut self, name: &str) {
        if self.scan.traces.as_ref().is_some_and(|traces| traces.consulted.contains(name)) {
            self.scan.doubt_expressions();
        }
    }

    fn note_write(&mut self, variable: Option<Name>) {
        let Some(name) = variable else { return self.scan.effects |= Effects::USER_VARIABLE };
        self.note_change_of(&name);
        self.scan.effects |= Effects::NEEDS_DATABASE;
        self.trace(|traces| traces.user_variables.insert(name));
    }

    /// Adds the effects of the code that has this key. Returns false if none is known.
    #[inline]
    fn reach(&mut self, key: Key, suspects: &Suspects) -> bool {
        if self.origin == Origin::Body {
            self.uses.insert(key);
            return true;
        }
        let known = [suspects.by_key.get(&key), self.defined.get(&key)];
        for code in known.into_iter().flatten() {
            if code.traces.is_none() || !self.statement.reached.contains(&key) {
                let replaced = self.replaced() - self.scan.effects;
                self.scan.include(code);
                self.scan.effects -= replaced;
            }
        }
        if known.iter().flatten().any(|code| code.traces.is_some()) {
            self.statement.reached.insert(key);
        }
        known != [None, None]
    }

    fn begin_expression(&mut self, purpose: Purpose) {
        self.recorder = Some(Box::new(Recorder::new(purpose)));
    }

    #[cold]
    fn record(&mut self, token: Token, text: &[u8]) {
        let Some(mut recorder) = self.recorder.take() else { return };
        let progress = match recorder.record(token, text, self.parameters, self.dialect.encoding) {
            Progress::Done if self.statement.target.iter().any(|name| recorder.consulted.contains(name)) => {
                Progress::Unsafe
            }
            progress => progress,
        };
        // The arguments of EXECUTE IMMEDIATE come after its text.
        self.statement.has_outputs |= token == Token::Word(b"using") && recorder.purpose == Purpose::Source;
        match (progress, recorder.purpose) {
            (Progress::More, _) => self.recorder = Some(recorder),
            (Progress::Unsafe, Purpose::Lock) => self.step(true, Hold::UnnamedLock),
            (Progress::Unsafe, Purpose::Source) => self.scan.effects |= Effects::ROUTINE,
            (Progress::Done, purpose) => self.trace(|traces| {
                traces.consulted.extend(recorder.consulted);
                if purpose == Purpose::Lock { &mut traces.locks } else { &mut traces.sources }
                    .insert(recorder.expression)
            }),
        }
    }
}
