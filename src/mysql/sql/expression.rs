//! Copies the expression that gives a lock's name or the text of dynamic SQL, so that a probe can evaluate it.
//!
//! That is safe only for literals, parameters, user variables and functions that always give the same result.

use super::{
    Encoding,
    lexer::{MAX_TEXT_BYTES, MAX_WORD_BYTES, Token},
};
use crate::mysql::state::{Name, quote, text_literal};

const PURE_FUNCTIONS: [&str; 19] = [
    "coalesce",
    "concat",
    "concat_ws",
    "crc32",
    "database",
    "hex",
    "if",
    "ifnull",
    "lcase",
    "left",
    "lower",
    "md5",
    "quote",
    "replace",
    "schema",
    "sha1",
    "sha2",
    "substring",
    "upper",
];
/// These may stand before a string, and change nothing that matters here.
const INTRODUCERS: [&str; 5] = ["_binary", "_utf8", "_utf8mb3", "_utf8mb4", "n"];

#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Expression {
    sql: String,
    /// Where in `sql` each parameter belongs, and its index in the statement.
    parameters: Vec<(usize, u16)>,
}

impl Expression {
    /// Returns `None` while it has parameters.
    pub fn sql(&self) -> Option<&str> {
        self.parameters.is_empty().then_some(&self.sql)
    }

    /// Whether no later statement can change its value. Its strings are in hex, so they hide nothing.
    pub fn is_constant(&self) -> bool {
        !["@", "database", "schema"].iter().any(|word| self.sql.contains(word))
    }

    pub fn bind(&self, literal_of: impl Fn(u16) -> Option<String>) -> Option<Self> {
        let mut sql = self.sql.clone();
        for (place, index) in self.parameters.iter().rev() {
            sql.insert_str(*place, &literal_of(*index)?);
        }
        Some(Self { sql, parameters: Vec::new() })
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Lock,
    Source,
}

#[derive(Debug)]
pub struct Recorder {
    pub purpose: Purpose,
    pub expression: Expression,
    pub consulted: Vec<Name>,
    depth: u16,
    /// The last word was one that a column could have as its name too.
    needs: Option<Token<'static>>,
    is_after_string: bool,
}

pub enum Progress {
    More,
    Done,
    Unsafe,
}

/// Returns `None` for a name that is too long, or that cannot be said in UTF-8.
pub fn variable_name(name: &[u8], encoding: Encoding) -> Option<Name> {
    encoding
        .decode(name)
        .filter(|name| (1..MAX_WORD_BYTES).contains(&name.len()))
        .map(|name| name.to_lowercase().into())
}

impl Recorder {
    pub fn new(purpose: Purpose) -> Self {
        Self {
            purpose,
            expression: Expression::default(),
            consulted: Vec::new(),
            depth: 0,
            needs: None,
            is_after_string: false,
        }
    }

    /// `parameter` is the index that the token has if it is a `?`.
    pub fn record(&mut self, token: Token, text: &[u8], parameter: u16, encoding: Encoding) -> Progress {
        if self.needs.take().is_some_and(|needed| needed != token) {
            return Progress::Unsafe;
        }
        if self.depth == 0 && matches!(token, Token::Symbol(b',' | b';') | Token::Word(b"using")) {
            return Progress::Done;
        }
        // Strings in a row are one string.
        let is_joined = std::mem::replace(&mut self.is_after_string, token == Token::String) && token == Token::String;
        match self.translate(token, text, parameter, encoding) {
            Some(sql) if text.len() < MAX_TEXT_BYTES && self.expression.sql.len() < MAX_TEXT_BYTES => {
                if is_joined {
                    self.expression.sql.pop();
                }
                self.expression.sql += sql.split_once('\'').filter(|_| is_joined).map_or(&sql, |(_, digits)| digits);
                Progress::More
            }
            _ => Progress::Unsafe,
        }
    }

    fn translate(&mut self, token: Token, text: &[u8], parameter: u16, encoding: Encoding) -> Option<String> {
        let word = if let Token::Word(word) = token { str::from_utf8(word).ok()? } else { "" };
        match token {
            Token::String => return encoding.decode(text).map(|text| text_literal(text.as_bytes())),
            Token::UserVariable(name) => {
                self.consulted.push(variable_name(name, encoding).filter(|name| name.is_ascii())?);
                return self.consulted.last().map(|name| format!("@{}", quote(name)));
            }
            Token::Symbol(b'?') => self.expression.parameters.push((self.expression.sql.len(), parameter)),
            Token::Symbol(symbol @ (b'(' | b')' | b',' | b'+' | b'=' | b'<' | b'>')) => {
                self.depth = self.depth.checked_add_signed(i16::from(symbol == b'(') - i16::from(symbol == b')'))?;
                return Some(char::from(symbol).into());
            }
            Token::Word(_) if INTRODUCERS.contains(&word) => self.needs = Some(Token::String),
            Token::Word(_) if PURE_FUNCTIONS.contains(&word) => {
                self.consulted.extend(["database", "schema"].contains(&word).then(Name::default));
                self.needs = Some(Token::Symbol(b'('));
                return Some(format!(" {word}"));
            }
            Token::Word(b"null") => return Some(" NULL ".into()),
            Token::Word(digits) if digits.len() < MAX_WORD_BYTES && digits.iter().all(u8::is_ascii_digit) => {
                return Some(format!(" {word} "));
            }
            _ => return None,
        }
        Some(String::new())
    }
}
