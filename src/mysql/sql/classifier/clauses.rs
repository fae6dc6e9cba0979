//! Reads the first few tokens of the statements that name a hold, a database or a procedure.

use super::{Classifier, statements::Position};
use crate::mysql::{
    sql::{Effects, Hold, Key, Suspects, Table, Use, expression::Purpose, lexer::Token},
    state::{Database, Name},
};

/// The longest clause is `TABLE IF NOT EXISTS db . name`.
const MAX_PARTS: usize = 7;

/// The words before a clause.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Head {
    Backup,
    Call,
    Deallocate,
    Execute,
    Handler,
    Lock,
    /// The RENAME in an ALTER TABLE, or a TO in a RENAME TABLE.
    NewName,
    Prepare,
    Release,
    Savepoint,
    Start,
    TemporaryTable,
    Unlock,
    Use,
    Xa,
}

#[derive(Debug)]
pub struct Part {
    /// A word in lower case, or a symbol. It is empty for anything in quotes.
    key: String,
    /// Its exact text, if that can be said in UTF-8.
    text: Option<Name>,
}

impl Part {
    fn in_lower_case(&self) -> Name {
        self.text.as_deref().unwrap_or_default().to_ascii_lowercase().into()
    }
}

impl Classifier {
    pub(super) fn add_to_clause(&mut self, head: Head, token: Token, text: &[u8], suspects: &Suspects) -> Position {
        let key = match (head, token) {
            (Head::Start, _) => {
                if token == Token::Word(b"transaction") {
                    self.note_start_of_transaction();
                }
                return Position::Rest;
            }
            (Head::Execute, Token::Word(b"immediate")) | (Head::Prepare, Token::Word(b"from")) => {
                if let [name] = &self.clause[..] {
                    self.step(true, Hold::Prepared(name.in_lower_case()));
                }
                self.begin_expression(Purpose::Source);
                return self.end_clause(head, suspects);
            }
            (Head::Execute, _) => return self.note(Effects::INSERT_ID | Effects::READS_LATER, Position::Rest),
            (_, Token::Symbol(b'(' | b',')) => return self.end_clause(head, suspects),
            (_, Token::Word(word)) => String::from_utf8_lossy(word).into_owned(),
            (_, Token::Symbol(symbol)) => char::from(symbol).into(),
            _ => String::new(),
        };
        self.clause.push(Part { key, text: self.dialect.encoding.decode(text).map(Name::from) });
        if self.clause.len() < MAX_PARTS { Position::Clause(head) } else { self.end_clause(head, suspects) }
    }

    pub(super) fn end_clause(&mut self, head: Head, suspects: &Suspects) -> Position {
        let parts = std::mem::take(&mut self.clause);
        let keys: Vec<_> = parts.iter().map(|part| part.key.as_str()).collect();
        let last_name = || parts.last().map(Part::in_lower_case).unwrap_or_default();
        let savepoint = || Key::new(last_name().as_bytes(), Use::Read);
        match (head, &keys[..]) {
            (Head::Call, _) => self.note_call(parts.last(), suspects),
            (Head::Use, [_]) => self.note_use(&parts[0]),
            (Head::TemporaryTable, [_, "if", "not", "exists", ..]) => self.note_temporary(&parts[4..]),
            (Head::TemporaryTable, [_, ..]) => self.note_temporary(&parts[1..]),
            (Head::NewName, _) => {
                let name = &parts[usize::from(matches!(keys[..], ["to" | "as", ..]))..];
                if let Some(table) = self.table_in(name) {
                    self.trace(|traces| traces.renamed.insert(table));
                }
                return Position::Rename;
            }
            (Head::Lock | Head::Unlock, ["instance", ..]) => self.step(head == Head::Lock, Hold::Instance),
            (Head::Lock, ["table" | "tables", ..]) => self.step(true, Hold::Tables),
            (Head::Unlock, _) => [Hold::Tables, Hold::Flush].into_iter().for_each(|hold| self.step(false, hold)),
            (Head::Backup, ["stage", stage, ..]) => self.step(*stage != "end", Hold::BackupStage),
            (Head::Backup, [verb @ ("lock" | "unlock"), ..]) => self.step(*verb == "lock", Hold::BackupLock),
            (Head::Xa, ["start" | "begin", ..]) => self.step(true, Hold::Xa),
            // Where a prepared transaction stays with its session, the status shows it.
            (Head::Xa, ["prepare" | "commit" | "rollback", ..]) => self.step(false, Hold::Xa),

            (Head::Savepoint, [_]) => self.trace(|traces| {
                (traces.savepoint, traces.released) = (traces.savepoint.or(Some(savepoint())), None);
            }),
            (Head::Release, ["savepoint", _]) if !self.is_in_program => {
                self.trace(|traces| traces.released = Some(savepoint()))
            }
            (Head::Deallocate, _) => self.step(false, Hold::Prepared(last_name())),
            (Head::Execute, _) => self.scan.effects |= Effects::INSERT_ID | Effects::READS_LATER,
            (Head::Handler, [_, "close"]) => self.step(false, Hold::Handler(parts[0].in_lower_case())),
            (Head::Handler, [.., _, "open"]) => self.step(true, Hold::Handler(parts[parts.len() - 2].in_lower_case())),
            (Head::Handler, [_, "open", ..] | [_, ".", _, "open", ..]) => self.step(true, Hold::Handler(last_name())),
            _ => {}
        }
        self.statement.has_outputs &= head != Head::Execute;
        Position::Rest
    }

    fn note_call(&mut self, name: Option<&Part>, suspects: &Suspects) {
        // A name that cannot be decoded is empty here, which gives the key of all names that are not ASCII.
        let name = name.map(Part::in_lower_case).unwrap_or_default();
        let key = Key::new(name.as_bytes(), Use::Procedure);
        if !self.reach(key, suspects) {
            self.scan.effects |= Effects::MARKS | Effects::FREES;
            if !suspects.is_all_harmless {
                self.trace(|traces| traces.calls.insert(key));
            }
        }
    }

    fn note_use(&mut self, name: &Part) {
        self.note_change_of("");
        self.database =
            Some(name.text.as_deref().map_or(Database::None, |name| Database::Other(name.as_bytes().into())));
    }

    fn table_in(&self, parts: &[Part]) -> Option<Table> {
        match parts {
            [database, dot, name, ..] if dot.key == "." => {
                Some((Some(Database::Other(database.text.as_deref()?.as_bytes().into())), name.text.clone()?))
            }
            [name, ..] if self.database != Some(Database::None) => Some((self.database.clone(), name.text.clone()?)),
            _ => None,
        }
    }

    fn note_temporary(&mut self, name: &[Part]) {
        match self.table_in(name) {
            Some(table) => self.trace(|traces| traces.opened.insert(Hold::Table(table))),
            None => self.scan.effects |= Effects::TEMP,
        }
    }
}
