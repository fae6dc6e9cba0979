//! Follows where each token stands in its statement.

use super::{Classifier, Origin, Previous, Statement, clauses::Head, definitions::Edge, set::InSet};
use crate::mysql::sql::{Effects, Hold, Suspects, Use, lexer::Token};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Position {
    #[default]
    Start,
    /// Before the statement that MariaDB's SET STATEMENT or ANALYZE runs.
    Inner,
    /// Nothing more depends on the position.
    Rest,
    /// In a program's control flow, where a statement can start at any word.
    Control,
    Begin,
    /// In a COMMIT or a ROLLBACK.
    Ending,
    /// Right after SELECT or DO, and then in a `RELEASE_ALL_LOCKS()` that is sure to run.
    FirstItem,
    ReleaseAll,
    Show,
    Flush,
    /// Before the kind of object in a CREATE, an ALTER or a DROP.
    Object(Verb),
    AlterTable,
    Rename,
    Set(InSet),
    Clause(Head),
    /// In the CREATE before a body, which goes on after this token.
    Header(Token<'static>),
    /// In a body that the request only defines, within this many blocks.
    Definition(u16, Edge),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verb {
    Create,
    Alter,
    Drop,
}

impl Position {
    #[inline]
    pub fn is_skipped(self) -> bool {
        matches!(self, Self::Header(_) | Self::Definition(..))
    }
}

impl Classifier {
    #[inline]
    pub(super) fn advance(&mut self, token: Token, text: &[u8], suspects: &Suspects) -> Position {
        use Position::*;
        match (self.position, token) {
            (Definition(depth, edge), _) => self.go_on_in_definition(depth, edge, token, text, suspects),
            (_, Token::Symbol(b';')) => self.end_statement(suspects),
            (Rest, _) if !self.is_in_program => Rest,
            (Start, _) => self.start_statement(token),
            (Header(end), _) if token == end => Control,
            (Header(_), _) => self.position,
            // A routine's own variable may have the name of a statement.
            (Clause(_), Token::Word(word @ (b"then" | b"do" | b"loop" | b"begin"))) if self.is_in_program => {
                self.clause.clear();
                self.go_on_in_program(Rest, word)
            }
            (Clause(head), _) => self.add_to_clause(head, token, text, suspects),
            (position, Token::Word(word)) if self.is_in_program && self.previous != Previous::Dot => {
                self.go_on_in_program(position, word)
            }
            (Set(place), _) => self.handle_in_set(place, token, text),
            (position, _) => self.go_on(position, token),
        }
    }

    #[inline]
    fn end_statement(&mut self, suspects: &Suspects) -> Position {
        match self.position {
            Position::Ending => self.note_end(),
            Position::Begin if !self.is_in_program => self.note_begin(),
            Position::ReleaseAll => self.step(false, Hold::UnnamedLock),
            Position::Clause(head) => drop(self.end_clause(head, suspects)),
            _ => {}
        }
        self.has_counted = self.scan.effects.intersects(Effects::SELECTS | Effects::USES_TABLES);
        self.statement = Statement::default();
        Position::Start
    }

    fn note_end(&mut self) {
        if !self.has_branched {
            self.scan.effects |= Effects::ENDS;
        }
    }

    fn note_begin(&mut self) {
        self.scan.effects |= Effects::UNLOCKS;
        if self.scan.traces.is_some() {
            self.step(false, Hold::Tables);
        }
    }

    #[inline]
    fn start_statement(&mut self, token: Token) -> Position {
        self.statements = self.statements.saturating_add(1);
        if self.statements > 1 {
            self.scan.effects |= Effects::SEVERAL | Effects::NEEDS_DATABASE;
        }
        let word = if let Token::Word(word) = token { word } else { b"" };
        self.classify(word).unwrap_or_else(|| self.classify_other(word))
    }

    #[inline]
    pub(super) fn begin_write(&mut self) {
        (self.statement.reach, self.statement.has_set_clause) = (Some(Use::Write), true);
        self.scan.effects |= Effects::RUNS | Effects::USES_TABLES;
    }

    /// Returns `None` for a word that starts no statement of interest.
    #[inline]
    fn classify(&mut self, word: &[u8]) -> Option<Position> {
        use Position::*;
        const TABLES: Effects = Effects::USES_TABLES;
        let (effects, next) = match word {
            b"select" => (Effects::SELECTS, FirstItem),
            b"do" => (Effects::HIDES_COUNT, FirstItem),
            b"set" => (Effects::empty(), Set(InSet::START)),
            b"insert" | b"replace" => (Effects::INSERTS, Rest),
            b"update" | b"delete" => (TABLES, Rest),
            // Its OK does not show the id that it has made.
            b"load" => (Effects::INSERT_ID, Rest),
            b"start" => (Effects::BEGINS, Clause(Head::Start)),
            b"commit" | b"rollback" => (Effects::empty(), Ending),
            b"savepoint" => (Effects::SAVEPOINT, Clause(Head::Savepoint)),
            b"release" => (Effects::empty(), Clause(Head::Release)),
            b"use" => (Effects::CHANGES_DATABASE, Clause(Head::Use)),
            b"show" => (Effects::empty(), Show),
            b"get" => self.note(Effects::READS_WARNINGS | Effects::DIAGNOSES, (Effects::empty(), Rest)),
            b"call" => (TABLES | Effects::CALLS | Effects::INSERT_ID | Effects::RUNS, Clause(Head::Call)),
            b"create" => (TABLES, Object(Verb::Create)),
            b"alter" => (TABLES, Object(Verb::Alter)),
            b"drop" => (TABLES, Object(Verb::Drop)),
            b"rename" => (TABLES | Effects::FREES | Effects::DEFINES, Rename),
            b"truncate" | b"optimize" | b"repair" => (TABLES, Rest),
            b"flush" => (TABLES, Flush),
            b"lock" => (TABLES, Clause(Head::Lock)),
            b"unlock" => (Effects::empty(), Clause(Head::Unlock)),
            b"backup" => (Effects::empty(), Clause(Head::Backup)),
            b"handler" if !self.is_in_program => (TABLES, Clause(Head::Handler)),
            b"xa" => (Effects::BEGINS, Clause(Head::Xa)),
            b"prepare" => (TABLES | Effects::RUNS, Clause(Head::Prepare)),
            b"deallocate" => (Effects::empty(), Clause(Head::Deallocate)),
            b"execute" => (TABLES | Effects::EXECUTES | Effects::MARKS | Effects::RUNS, Clause(Head::Execute)),
            _ => return None,
        };
        match word {
            b"select" | b"do" | b"set" | b"call" | b"execute" => self.statement.reach = Some(Use::Read),
            b"insert" | b"replace" | b"update" | b"delete" | b"load" => self.begin_write(),
            b"savepoint" => (self.scan.effects, self.has_branched) = (self.scan.effects - Effects::ENDS, false),
            _ => {}
        }
        self.statement.is_get = word == b"get";
        self.statement.is_insert = effects.contains(Effects::INSERTS);
        self.statement.has_outputs = matches!(word, b"call" | b"load" | b"get" | b"execute");
        let may_mark =
            matches!(next, Set(_) | Object(_) | Rename | Clause(Head::Use | Head::Prepare | Head::Deallocate));
        if may_mark || matches!(word, b"truncate" | b"optimize" | b"repair") {
            self.scan.followed = self.scan.followed.saturating_add(1);
        }
        let needs_database = !matches!(word, b"set" | b"use");
        Some(self.note(if needs_database { effects | Effects::NEEDS_DATABASE } else { effects }, next))
    }

    fn classify_other(&mut self, word: &[u8]) -> Position {
        self.scan.effects |= Effects::NEEDS_DATABASE;
        match word {
            _ if self.is_in_program => self.begin_control(word),
            b"begin" => self.note(Effects::BEGINS, Position::Begin),
            // MariaDB runs these outside of procedures too.
            b"if" | b"case" | b"loop" | b"while" | b"repeat" | b"for" | b"declare" => self.begin_program(word),
            b"grant" | b"revoke" => self.note(Effects::DEFINES | Effects::USES_TABLES, Position::Rest),
            b"" | b"with" | b"table" | b"values" | b"explain" | b"analyze" => {
                self.statement.reach = Some(Use::Read);
                self.scan.effects |= Effects::RUNS | Effects::USES_TABLES;
                match word {
                    b"explain" => Position::Rest,
                    b"analyze" => Position::Inner,
                    _ => self.note(Effects::SELECTS | Effects::HIDES_COUNT, Position::Rest),
                }
            }
            _ => self.note(Effects::USES_TABLES, Position::Rest),
        }
    }

    fn begin_program(&mut self, word: &[u8]) -> Position {
        self.is_in_program = true;
        self.scan.effects |=
            Effects::CALLS | Effects::MARKS | Effects::INSERT_ID | Effects::RUNS | Effects::USES_TABLES;
        self.begin_control(word)
    }

    fn begin_control(&mut self, word: &[u8]) -> Position {
        self.statement.reach = self.statement.reach.or(Some(Use::Read));
        let loops = matches!(word, b"loop" | b"while" | b"repeat" | b"for" | b"goto");
        self.note(if loops { Effects::LOOPS } else { Effects::empty() }, Position::Control)
    }

    fn go_on_in_program(&mut self, position: Position, word: &[u8]) -> Position {
        let is_in_list = matches!(position, Position::Set(_));
        let starts = match word {
            b"then" | b"else" | b"do" | b"loop" | b"repeat" | b"begin" if !is_in_list => {
                (self.statement.has_set_clause, self.statement.has_outputs) = (false, false);
                self.has_branched |= word != b"begin";
                return self.begin_control(word);
            }
            b"set" if self.statement.has_set_clause || self.previous == Previous::Character => false,
            b"update" if self.previous == Previous::For => false,
            b"set" | b"call" => true,
            b"while" | b"goto" => return self.begin_control(word),
            _ => position == Position::Control,
        };
        starts.then(|| self.classify(word)).flatten().unwrap_or_else(|| self.go_on(position, Token::Word(word)))
    }

    fn go_on(&mut self, position: Position, token: Token) -> Position {
        use Position::*;
        match (position, token) {
            (Inner, Token::Word(word)) => self.classify(word).unwrap_or_else(|| self.classify_other(word)),
            (Inner, _) => self.classify_other(b""),
            (Begin, Token::Word(b"work")) => Begin,
            (Begin, _) => self.begin_program(b""),
            (Ending, Token::Word(b"to")) => Rest,
            (Ending, Token::Word(b"no")) => {
                self.note_end();
                Rest
            }
            // The server is about to close the connection.
            (Ending, Token::Word(b"release")) => self.note(Effects::OTHER | Effects::TAINT, Rest),
            (FirstItem, Token::Word(b"release_all_locks")) => ReleaseAll,
            (ReleaseAll, Token::Word(b"from" | b"where" | b"limit" | b"having") | Token::Symbol(b',')) => Rest,
            (Flush, Token::Word(b"lock" | b"export")) => {
                self.step(true, Hold::Flush);
                Rest
            }
            (Show, Token::Word(b"count" | b"session" | b"local") | Token::Symbol(_)) => Show,
            (Show, Token::Word(b"warnings" | b"errors")) => {
                self.note(Effects::READS_WARNINGS | Effects::DIAGNOSES, Rest)
            }
            (Show, Token::Word(b"variables")) => {
                self.note(Effects::WAIT_TIMEOUT | Effects::TRACKER | Effects::USES_TABLES, Rest)
            }
            // The server goes to an object's database to show it.
            (Show, Token::Word(b"create")) => self.note(Effects::USES_TABLES | Effects::MARKS, Rest),
            (Show, _) => self.note(Effects::USES_TABLES, Rest),
            (Object(verb), Token::Word(word)) => self.handle_object(verb, word),
            (AlterTable, Token::Word(b"rename")) => self.note(Effects::FREES | Effects::DEFINES, Clause(Head::NewName)),
            (Rename, Token::Word(b"to")) => Clause(Head::NewName),
            (Set(place), _) => self.handle_in_set(place, token, &[]),
            (FirstItem, _) => Rest,
            _ => position,
        }
    }

    fn handle_object(&mut self, verb: Verb, word: &[u8]) -> Position {
        use Position::*;
        match (verb, word) {
            (Verb::Create, b"temporary") => {
                self.statement.reach = Some(Use::Read);
                Clause(Head::TemporaryTable)
            }
            (Verb::Create, b"table" | b"sequence") => {
                self.statement.reach = Some(Use::Read);
                Rest
            }
            (Verb::Alter, b"table") => AlterTable,
            (Verb::Drop, b"temporary" | b"table" | b"tables" | b"sequence") => self.note(Effects::FREES, Rest),
            (Verb::Drop, b"prepare") => Clause(Head::Deallocate),
            (Verb::Drop, b"database" | b"schema") => {
                self.note_change_of("");
                self.note(Effects::CHANGES_DATABASE | Effects::DEFINES, Rest)
            }
            (_, b"procedure" | b"function" | b"trigger" | b"event" | b"package") => match word {
                _ if verb == Verb::Drop => self.note(Effects::DEFINES, Rest),
                _ if self.origin != Origin::Body => self.begin_definition(word),
                _ => self.note_header(word),
            },
            (_, b"view") => self.note(Effects::DEFINES, Rest),
            (_, b"index" | b"user" | b"role" | b"database" | b"schema" | b"server" | b"tablespace") => Rest,
            _ => Object(verb),
        }
    }

    pub(super) fn note_start_of_transaction(&mut self) {
        if self.is_in_program { self.note_end() } else { self.note_begin() }
    }
}
