//! Turns a request's tokens into a [`Scan`].
//!
//! A reserved word or a function counts wherever it stands. Any other keyword counts only at the start of a statement,
//! since it may also be the name of a column.

use super::{Effects, Scan, lexer::Token};
use crate::mysql::state::Variables;

/// A request that calls more procedures than this is not looked into.
const MAX_CALLS: usize = 16;

#[derive(Debug, Default)]
pub struct Classifier {
    pub scan: Scan,
    position: Position,
    previous: Previous,
    statements: u32,
}

/// Where the next token stands in its statement.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
enum Position {
    #[default]
    Start,
    /// Nothing more depends on the position.
    Rest,
    Begin,
    /// In a COMMIT or a ROLLBACK.
    Ending,
    Drop,
    Flush,
    Show,
    /// In the name after CALL. It says whether a part of the name has just been read.
    Procedure(bool),
    /// Before the name of a variable in a SET.
    SetTarget {
        has_scope: bool,
        has_at_signs: bool,
    },
    /// In the value of a variable, within this many parentheses.
    SetValue(u16),
}

/// What the last token was, if the meaning of the next can depend on that.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
enum Previous {
    #[default]
    Other,
    Dot,
    /// `@@`, `@@session` or `@@session.`
    SystemVariable,
    Create,
    /// `NEXT` or `PREVIOUS`, and then that with `VALUE`.
    Direction(Effects),
    Value(Effects),
    /// The name of a function that has these effects.
    Function(Effects),
}

const SET_TARGET: Position = Position::SetTarget { has_scope: false, has_at_signs: false };

fn effects_of_function(name: &[u8]) -> Previous {
    Previous::Function(match name {
        b"get_lock" | b"service_get_read_locks" | b"service_get_write_locks" => Effects::LOCK,
        b"last_insert_id" => Effects::INSERT_ID,
        b"row_count" => Effects::READS_ROW_COUNT,
        b"found_rows" => Effects::READS_FOUND_ROWS,
        b"nextval" => Effects::SEQUENCE,
        b"lastval" => Effects::READS_SEQUENCE,
        _ => return Previous::Other,
    })
}

impl Classifier {
    #[inline]
    pub fn handle(&mut self, token: Token) {
        self.position = match (self.position, token) {
            (Position::Ending, Token::Symbol(b';')) => self.note(Effects::ENDS, Position::Start),
            (_, Token::Symbol(b';')) => Position::Start,
            (Position::Rest, _) => Position::Rest,
            (Position::Start, _) => self.start_statement(token),
            (position, _) => self.go_on(position, token),
        };
        self.previous = self.handle_anywhere(token);
    }

    /// Only the first statement reads what an earlier request has left.
    #[inline]
    fn note<T>(&mut self, effects: Effects, then: T) -> T {
        let reads_later = self.statements > 1 && effects.intersects(Effects::READS_LEFTOVERS);
        self.scan.effects |= if reads_later { Effects::READS_LATER } else { effects };
        then
    }

    #[inline]
    fn handle_anywhere(&mut self, token: Token) -> Previous {
        let effects = match (self.previous, token) {
            (_, Token::UserVariable) => Effects::USER_VARIABLE,
            (_, Token::SystemVariable) => return Previous::SystemVariable,
            (Previous::SystemVariable, Token::Word(b"session" | b"local") | Token::Symbol(b'.')) => {
                return self.previous;
            }
            (Previous::SystemVariable, Token::Word(name) | Token::Name(name)) => match name {
                b"last_insert_id" | b"identity" => Effects::INSERT_ID,
                b"warning_count" | b"error_count" => Effects::READS_WARNINGS,
                _ => Effects::empty(),
            },
            (_, Token::Symbol(b'.')) => return Previous::Dot,
            (Previous::Function(effects), Token::Symbol(b'(')) => effects,
            (Previous::Value(effects), Token::Word(b"for")) => effects,
            (Previous::Direction(effects), Token::Word(b"value")) => return Previous::Value(effects),
            (Previous::Dot, Token::Word(b"nextval")) => Effects::SEQUENCE,
            (Previous::Dot, Token::Word(b"currval")) => Effects::READS_SEQUENCE,
            (Previous::Dot, _) | (_, Token::Symbol(_) | Token::String) => return Previous::Other,
            (Previous::Create, Token::Word(b"temporary")) => Effects::TEMP,
            (_, Token::Word(b"create" | b"replace")) => return Previous::Create,
            (_, Token::Word(b"next")) => return Previous::Direction(Effects::SEQUENCE),
            (_, Token::Word(b"previous")) => return Previous::Direction(Effects::READS_SEQUENCE),
            (_, Token::Word(b"kill")) => Effects::KILL,
            (_, Token::Word(b"sql_calc_found_rows")) => Effects::COUNTS_ROWS,
            (_, Token::Word(name) | Token::Name(name)) => return effects_of_function(name),
        };
        self.note(effects, Previous::Other)
    }

    fn start_statement(&mut self, token: Token) -> Position {
        self.statements = self.statements.saturating_add(1);
        let word = if let Token::Word(word) = token { word } else { b"" };
        if self.statements > 1 {
            self.scan.effects |= Effects::SEVERAL | Effects::NEEDS_DATABASE;
        }
        let (effects, next) = match word {
            b"set" => return self.follow(Effects::empty(), SET_TARGET),
            b"use" => return self.follow(Effects::CHANGES_DATABASE, Position::Rest),
            b"insert" | b"replace" => (Effects::INSERTS, Position::Rest),
            // Its OK does not show the id that it has made.
            b"load" => (Effects::INSERT_ID, Position::Rest),
            b"begin" => (Effects::BEGINS, Position::Begin),
            b"start" => (Effects::BEGINS, Position::Rest),
            b"commit" | b"rollback" => (Effects::empty(), Position::Ending),
            b"savepoint" => (Effects::AWAITS_TRANSACTION, Position::Rest),
            b"show" => (Effects::empty(), Position::Show),
            b"get" => self.note(Effects::READS_WARNINGS, (Effects::empty(), Position::Rest)),
            b"call" => (Effects::CALLS | Effects::INSERT_ID, Position::Procedure(false)),
            b"drop" => (Effects::empty(), Position::Drop),
            b"flush" => (Effects::empty(), Position::Flush),
            b"lock" => (Effects::LOCK, Position::Flush),
            b"backup" => (Effects::LOCK | Effects::TAINT, Position::Rest),
            b"prepare" | b"execute" => (Effects::PREPARED | Effects::INSERT_ID, Position::Rest),
            b"handler" => (Effects::HANDLER, Position::Rest),
            b"xa" => (Effects::XA | Effects::TAINT | Effects::BEGINS, Position::Rest),
            // MariaDB runs these outside of procedures too.
            b"if" | b"case" | b"loop" | b"while" | b"repeat" | b"for" | b"declare" => {
                (Effects::ROUTINE | Effects::INSERT_ID, Position::Rest)
            }
            _ => (Effects::empty(), Position::Rest),
        };
        self.note(effects | Effects::NEEDS_DATABASE, next)
    }

    fn follow(&mut self, effects: Effects, next: Position) -> Position {
        self.scan.followed = self.scan.followed.saturating_add(1);
        self.note(effects, next)
    }

    fn go_on(&mut self, position: Position, token: Token) -> Position {
        use Position::*;
        match (position, token) {
            (Begin, Token::Word(b"work")) => Rest,
            (Begin, _) => self.note(Effects::ROUTINE | Effects::INSERT_ID, Rest),
            (Ending, Token::Word(b"to")) => Rest,
            // The server is about to close the connection.
            (Ending, Token::Word(b"release")) => self.note(Effects::OTHER | Effects::TAINT, Rest),
            (Drop, Token::Word(b"database" | b"schema")) => self.follow(Effects::CHANGES_DATABASE, Rest),
            (Flush, Token::Word(b"lock" | b"export" | b"instance")) => self.note(Effects::LOCK | Effects::TAINT, Rest),
            (Ending | Flush, _) | (Show, Token::Word(b"count") | Token::Symbol(_)) => position,
            (Show, Token::Word(b"warnings" | b"errors")) => self.note(Effects::READS_WARNINGS, Rest),
            (Procedure(false), Token::Word(name) | Token::Name(name)) if self.scan.calls.len() < MAX_CALLS => {
                self.scan.calls.push(name.into());
                Procedure(true)
            }
            (Procedure(true), Token::Symbol(b'.')) => {
                self.scan.calls.pop();
                Procedure(false)
            }
            (Procedure(true), Token::Symbol(b'(')) => Rest,
            (Procedure(_), _) => self.note(Effects::ROUTINE, Rest),
            (SetTarget { has_scope, has_at_signs }, _) => self.handle_set_target(token, has_scope, has_at_signs),
            (SetValue(0), Token::Symbol(b',')) => SET_TARGET,
            (SetValue(depth), Token::Symbol(b'(')) => {
                self.note(Effects::NEEDS_DATABASE, SetValue(depth.saturating_add(1)))
            }
            (SetValue(depth), Token::Symbol(b')')) => SetValue(depth.saturating_sub(1)),
            (SetValue(_), _) => position,
            (Start | Rest | Drop | Show, _) => Rest,
        }
    }

    fn handle_set_target(&mut self, token: Token, has_scope: bool, has_at_signs: bool) -> Position {
        let name = match token {
            Token::SystemVariable => return Position::SetTarget { has_scope, has_at_signs: true },
            Token::Word(b"session" | b"local") | Token::Symbol(b'.') => {
                return Position::SetTarget { has_scope: true, has_at_signs };
            }
            Token::UserVariable => return Position::SetValue(0),
            Token::Word(name) | Token::Name(name) => name,
            _ => b"",
        };
        let variables = match name {
            b"transaction" if has_scope => {
                self.scan.variables |= Variables::OF_TRANSACTIONS;
                return Position::Rest;
            }
            b"transaction" => return self.note(Effects::AWAITS_TRANSACTION, Position::Rest),
            b"names" | b"charset" | b"character" | b"char" => Variables::OF_CHARACTER_SET,
            _ => Variables::named(name),
        };
        self.scan.variables |= variables;
        let effects = match name {
            b"autocommit" => Effects::BEGINS,
            b"session_track_state_change" => Effects::SETTING | Effects::TRACKS_CHANGES,
            b"resource" => Effects::SETTING | Effects::TAINT,
            // MariaDB's SET STATEMENT runs a statement that the classifier does not see the start of.
            b"statement" | b"last_insert_id" | b"identity" => {
                Effects::SETTING | Effects::NEEDS_DATABASE | Effects::INSERT_ID
            }
            _ if variables.is_empty() => Effects::SETTING | Effects::NEEDS_DATABASE,
            // Spelled in this way, they hold only for the next transaction.
            _ if has_at_signs && !has_scope && Variables::OF_TRANSACTIONS.contains(variables) => {
                Effects::AWAITS_TRANSACTION
            }
            _ => Effects::empty(),
        };
        self.note(effects, Position::SetValue(0))
    }
}
