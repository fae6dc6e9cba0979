//! Finds what a SET assigns to.

use super::{Classifier, Origin, anywhere::effects_of_variable, statements::Position};
use crate::mysql::{
    sql::{Effects, Encoding, expression::variable_name, lexer::Token},
    state::variables,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum InSet {
    Target {
        scope: Scope,
        has_at_signs: bool,
    },
    /// After a word that starts another kind of statement, unless it is the name of a routine's own variable.
    Keyword(Keyword),
    /// After a variable's name.
    Operator,
    /// After `sql_mode`.
    Mode,
    /// In a value, within this many parentheses.
    Value(u16),
    /// In the variables that MariaDB's SET STATEMENT sets for one statement.
    ForStatement,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    None,
    Session,
    Global,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Keyword {
    Names,
    Role,
    Resource,
    Statement,
    Transaction(Scope),
}

impl InSet {
    pub const START: Self = Self::Target { scope: Scope::None, has_at_signs: false };

    pub fn is_before_value(self) -> bool {
        self == Self::Operator
    }
}

impl Classifier {
    pub(super) fn handle_in_set(&mut self, place: InSet, token: Token, text: &[u8]) -> Position {
        use InSet::*;
        Position::Set(match (place, token) {
            (Target { .. }, Token::UserVariable(name)) => {
                self.statement.target = variable_name(name, self.dialect.encoding);
                self.note_write(self.statement.target.clone());
                Operator
            }
            (Target { scope, .. }, Token::SystemVariable) => Target { scope, has_at_signs: true },
            (Target { .. }, Token::Symbol(b'.')) | (Operator, Token::Symbol(b':')) => place,
            (Target { scope, has_at_signs }, Token::Word(name) | Token::Name(name)) => {
                self.handle_target(name, scope, has_at_signs)
            }
            // This is the type SET, in a declaration.
            (Target { .. }, _) => return if self.is_in_program { Position::Control } else { Position::Rest },
            (Mode, Token::Symbol(b'=' | b':')) => Mode,
            (Mode, Token::String | Token::Word(_))
                if !text.eq_ignore_ascii_case(b"default") && self.origin != Origin::Body =>
            {
                // A word is one mode, unless it is a function. That counts as one that changes nothing.
                let named = self.dialect.with_modes(text);
                if token == Token::String || named != self.dialect.with_modes(b"") {
                    self.dialect = named;
                }
                Value(0)
            }
            (Mode, _) => return self.handle_in_set(Value(0), token, text),
            (Keyword(_) | Operator, Token::Symbol(b'=' | b':')) => Value(0),
            (Keyword(self::Keyword::Names), _) if self.origin != Origin::Body && !text.eq_ignore_ascii_case(b"set") => {
                self.dialect.encoding = Encoding::of_character_set(text);
                return self.handle_keyword(self::Keyword::Names);
            }
            (Keyword(keyword), _) => return self.handle_keyword(keyword),
            // A component's variable has two names. In a trigger, this is a column.
            (Operator, Token::Symbol(b'.')) if !self.is_in_program => self.note(Effects::SETTING, Value(0)),
            (Operator, _) => Value(0),
            (Value(0), Token::Symbol(b',')) => {
                self.statement.target = None;
                InSet::START
            }
            (Value(depth), Token::Symbol(b'(')) => self.note(Effects::NEEDS_DATABASE, Value(depth.saturating_add(1))),
            (Value(depth), Token::Symbol(b')')) => Value(depth.saturating_sub(1)),
            (ForStatement, Token::Word(b"for")) => return Position::Inner,
            (Value(_) | ForStatement, _) => place,
        })
    }

    fn handle_target(&mut self, name: &[u8], scope: Scope, has_at_signs: bool) -> InSet {
        let keyword = match name {
            b"session" | b"local" => return InSet::Target { scope: Scope::Session, has_at_signs },
            b"global" | b"persist" | b"persist_only" => return InSet::Target { scope: Scope::Global, has_at_signs },
            b"default" | b"password" => return InSet::Value(0),
            b"names" => Keyword::Names,
            // This takes the collation of the current database.
            b"charset" | b"character" | b"char" => self.note(Effects::NEEDS_DATABASE, Keyword::Names),
            b"role" => Keyword::Role,
            b"resource" => Keyword::Resource,
            b"statement" => Keyword::Statement,
            b"transaction" => Keyword::Transaction(scope),
            _ if scope == Scope::Global => return InSet::Value(0),
            _ => {
                self.note_variable(name, scope, has_at_signs);
                return if name == variables::SQL_MODE.as_bytes() { InSet::Mode } else { InSet::Operator };
            }
        };
        InSet::Keyword(keyword)
    }

    fn note_variable(&mut self, name: &[u8], scope: Scope, has_at_signs: bool) {
        let Some(name) = str::from_utf8(name).ok().filter(|name| name.is_ascii()).map(variables::canonical) else {
            return;
        };
        let may_be_local = self.origin == Origin::Body && scope == Scope::None && !has_at_signs;
        self.scan.effects |= effects_of_variable(name.as_bytes()) - Effects::READS_WARNINGS;
        match name {
            "last_insert_id" | "identity" => self.scan.effects |= Effects::MARKS,
            // If it is the server's after all, then the server marks the change, and that pins.
            _ if variables::cannot_move(name) && may_be_local => {}
            _ if variables::cannot_move(name) => self.scan.effects |= Effects::SETTING,
            // Spelled in this way, they hold only for the next transaction.
            _ if variables::OF_TRANSACTIONS.contains(&name) && has_at_signs && scope == Scope::None => {
                self.note_next_transaction();
            }
            _ => self.note_variables(variables::changed_with(name)),
        }
        // A client that has no database could not leave a stranger's if this pinned it.
        if !variables::COMMON.contains(&name) || name == "sql_auto_is_null" {
            self.scan.effects |= Effects::NEEDS_DATABASE;
        }
        if name == "autocommit" {
            self.scan.effects |= Effects::BEGINS;
        }
    }

    fn note_variables<'n>(&mut self, names: impl IntoIterator<Item = &'n str>) {
        self.trace(|traces| traces.variables.extend(names.into_iter().map(Into::into)));
    }

    fn note_next_transaction(&mut self) {
        self.has_branched = false;
        self.scan.effects = (self.scan.effects | Effects::NEXT_TRANSACTION) - Effects::ENDS;
    }

    fn handle_keyword(&mut self, keyword: Keyword) -> Position {
        match keyword {
            Keyword::Names => {
                self.note_variables(variables::OF_CHARACTER_SET);
                return Position::Set(InSet::Value(0));
            }
            Keyword::Statement => return Position::Set(InSet::ForStatement),
            Keyword::Role => {
                self.scan.effects |= Effects::CHANGES_ROLE | Effects::NEEDS_DATABASE;
                return Position::Set(InSet::Value(0));
            }
            Keyword::Resource => self.scan.effects |= Effects::SETTING | Effects::TAINT,
            Keyword::Transaction(Scope::None) => self.note_next_transaction(),
            Keyword::Transaction(Scope::Session) => self.note_variables(variables::OF_TRANSACTIONS),
            Keyword::Transaction(Scope::Global) => {}
        }
        Position::Rest
    }
}
