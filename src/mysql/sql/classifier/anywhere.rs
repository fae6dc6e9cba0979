//! Finds the words that count wherever they stand: variables, functions, and the names of stored code.

use super::{Classifier, Origin, statements::Position};
use crate::mysql::sql::{
    Effects, Key, Suspects, Use,
    expression::{Purpose, variable_name},
    lexer::Token,
};

/// What the last token was, if the meaning of the next can depend on that.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Previous {
    #[default]
    Other,
    Dot,
    Number,
    Sys,
    /// `@@`, `@@session` or `@@session.`
    SystemVariable,
    UserVariable,
    /// In the list after INTO. It says whether an item comes next.
    Into(bool),
    From,
    For,
    Character,
    Function(Function),
    /// `NEXT` or `PREVIOUS`, and then that with `VALUE`. The flag says whether it draws from the sequence.
    Direction(bool),
    Value(bool),
    /// Before a part of a sequence's name, and after one.
    Sequence(bool),
    InSequence(bool),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Function {
    GetLock,
    Sequence(bool),
    Plain(Effects),
}

#[inline]
fn function_named(name: &[u8]) -> Previous {
    Previous::Function(Function::Plain(match name {
        b"get_lock" => return Previous::Function(Function::GetLock),
        b"nextval" | b"lastval" => return Previous::Function(Function::Sequence(name == b"nextval")),
        b"release_lock" | b"release_all_locks" => Effects::FREES,
        b"service_get_read_locks" | b"service_get_write_locks" => Effects::LOCK,
        b"is_free_lock" | b"is_used_lock" | b"setval" | b"uuid_short" => Effects::PREFERS_PRIMARY,
        b"last_insert_id" => Effects::INSERT_ID,
        b"row_count" => Effects::READS_ROW_COUNT,
        b"found_rows" => Effects::READS_FOUND_ROWS,
        _ => return Previous::Other,
    }))
}

pub fn effects_of_variable(name: &[u8]) -> Effects {
    match name {
        b"last_insert_id" | b"identity" => Effects::INSERT_ID,
        b"warning_count" | b"error_count" => Effects::READS_WARNINGS,
        b"character_set_database" | b"collation_database" => Effects::NEEDS_DATABASE,
        b"wait_timeout" => Effects::WAIT_TIMEOUT,
        b"session_track_state_change" => Effects::TRACKER,
        _ => Effects::empty(),
    }
}

impl Classifier {
    #[inline]
    pub(super) fn handle_anywhere(&mut self, token: Token, suspects: &Suspects) -> Previous {
        use Previous::*;
        if let Some(usage) = self.statement.reach {
            self.look_up(token, usage, suspects);
        }
        let effects = match (self.previous, token) {
            (_, Token::UserVariable(name)) => return self.handle_user_variable(name),
            (_, Token::SystemVariable) => return SystemVariable,
            (SystemVariable, Token::Word(b"session" | b"local") | Token::Symbol(b'.')) => return SystemVariable,
            (SystemVariable, Token::Word(name) | Token::Name(name)) => effects_of_variable(name),
            (InSequence(draws), Token::Symbol(b'.')) | (Value(draws), Token::Word(b"for")) => return Sequence(draws),
            (Sequence(draws), Token::Word(name) | Token::Name(name)) => {
                return self.note_sequence(draws, Key::new(name, Use::Read).bit());
            }
            (_, Token::Symbol(symbol)) => return self.handle_symbol(symbol),
            (_, Token::String) => return Other,
            (Direction(draws), Token::Word(b"value")) => return Value(draws),
            // Oracle's spelling has the name first, so this stands for any sequence.
            (Dot, Token::Word(b"nextval")) => return self.note_sequence(true, u64::MAX),
            (Dot, Token::Word(b"currval")) => return self.note_sequence(false, u64::MAX),
            (_, Token::Word(b"session_variables") | Token::Name(b"session_variables")) => {
                Effects::WAIT_TIMEOUT | Effects::TRACKER
            }
            (Dot, Token::Word(b"processlist") | Token::Name(b"processlist")) => Effects::PREFERS_PRIMARY,
            (From, Token::Word(b"performance_schema") | Token::Name(b"performance_schema")) => {
                Effects::USES_TABLES | Effects::PREFERS_PRIMARY
            }
            (Dot, _) | (From, Token::Word(b"dual")) => return Other,
            (From, Token::Word(b"sys")) => return self.note(Effects::USES_TABLES, Sys),
            (From, _) => Effects::USES_TABLES,
            (Into(true), _) => return Into(false),
            (_, Token::Word(word)) => return self.handle_word(word),
            (_, Token::Name(name)) => return function_named(name),
        };
        self.note(effects, Other)
    }

    #[inline]
    fn handle_word(&mut self, word: &[u8]) -> Previous {
        if matches!(word, b"into" | b"update" | b"delete" | b"share") && self.scan.effects.contains(Effects::SELECTS) {
            self.scan.effects |= Effects::PREFERS_PRIMARY;
        }
        match word {
            b"from" => Previous::From,
            b"for" => Previous::For,
            b"sys" => Previous::Sys,
            b"into" => Previous::Into(true),
            b"character" | b"char" => Previous::Character,
            b"next" | b"previous" => Previous::Direction(word == b"next"),
            b"limit" | b"fetch" => self.note(Effects::HIDES_COUNT, Previous::Other),
            b"row_count" if self.statement.is_get => self.note(Effects::READS_ROW_COUNT, Previous::Other),
            [b'0'..=b'9', ..] if word.iter().all(u8::is_ascii_digit) => Previous::Number,
            b"kill" => self.note(Effects::KILL, Previous::Other),
            b"sql_calc_found_rows" => self.note(Effects::COUNTS_ROWS, Previous::Other),
            // They may follow a WITH, or an EXPLAIN ANALYZE.
            b"update" | b"delete" if self.previous != Previous::For && self.statement.reach.is_some() => {
                self.begin_write();
                Previous::Other
            }
            _ => function_named(word),
        }
    }

    #[inline]
    fn handle_symbol(&mut self, symbol: u8) -> Previous {
        match (self.previous, symbol) {
            (Previous::Number, b'.') => {}
            // The catalog leaves out the server's own helpers. Its functions and views leave nothing that matters.
            (Previous::Sys, b'.') => return self.note(Effects::CODE | Effects::ELSEWHERE, Previous::Dot),
            (_, b'.') => return Previous::Dot,
            (_, b'?') => self.parameters = self.parameters.saturating_add(1),
            (Previous::Into(false), b',') => return Previous::Into(true),
            (Previous::From, b'(') => self.scan.effects |= Effects::USES_TABLES,
            (Previous::Function(Function::GetLock), b'(') => self.begin_expression(Purpose::Lock),
            (Previous::Function(Function::Sequence(draws)), b'(') => return Previous::Sequence(draws),
            (Previous::Function(Function::Plain(effects)), b'(') => self.note(effects, ()),
            (Previous::UserVariable, b':') if !matches!(self.position, Position::Set(set) if set.is_before_value()) => {
                let name = self.last_variable.take();
                self.note_write(name);
                self.scan.effects |= Effects::LOOPS;
            }
            _ => {}
        }
        Previous::Other
    }

    fn handle_user_variable(&mut self, name: &[u8]) -> Previous {
        let name = variable_name(name, self.dialect.encoding);
        self.scan.effects |= Effects::USER_VARIABLES;
        if self.origin == Origin::Prepare {
            self.trace(|traces| traces.mentioned.extend(name.clone()));
        }
        let is_in_list = self.previous == Previous::Into(true);
        if is_in_list || self.statement.has_outputs {
            self.note_write(name.clone());
        }
        self.last_variable = name;
        if is_in_list { Previous::Into(false) } else { Previous::UserVariable }
    }

    fn note_sequence(&mut self, draws: bool, bits: u64) -> Previous {
        self.trace(|traces| if draws { traces.drawn |= bits } else { traces.recalled |= bits & !traces.drawn });
        self.note(Effects::USES_TABLES | Effects::NEEDS_DATABASE, Previous::InSequence(draws))
    }

    /// Any name may be a table or a view, and any name before a parenthesis a function.
    #[inline]
    fn look_up(&mut self, token: Token, usage: Use, suspects: &Suspects) {
        let last_name = self.last_name.take();
        match token {
            Token::Symbol(b'(') => {
                self.scan.effects |= Effects::RUNS;
                last_name.map(|key| self.reach(key.used_as(Use::Function), suspects));
            }
            Token::Word(name) | Token::Name(name)
                if self.origin == Origin::Body || !(suspects.by_key.is_empty() && self.defined.is_empty()) =>
            {
                self.last_name = Some(Key::new(name, usage));
                self.last_name.map(|key| self.reach(key, suspects));
            }
            _ => {}
        }
        if self.statement.is_insert && matches!(token, Token::Symbol(b'(') | Token::Word(b"select")) {
            self.statement.reach = Some(Use::Read);
        }
        if self.previous == Previous::From {
            self.scan.effects |= Effects::RUNS;
        }
    }
}
