//! Finds out what SQL may leave on a backend, without parsing it. It does no I/O.
//!
//! A [`Scanner`] takes the text in pieces of any size. Its `lexer` drops strings and comments, and its `classifier`
//! turns the remaining words into a [`Scan`]. When in doubt, it reports more than the SQL does, and a probe then asks
//! the server about the [`Traces`].

mod classifier;
mod effects;
mod expression;
mod lexer;
mod names;
mod question;
#[cfg(test)]
mod tests;
mod traces;

use classifier::Classifier;
pub use classifier::Origin;
pub use effects::{Effects, PIN_REASONS, Scan};
pub use expression::Expression;
pub use lexer::{Dialect, Encoding};
use lexer::{Lexer, Token};
pub use names::{Key, Suspects, Use};
pub use question::{Count, Question};
pub use traces::{Hold, MAX_NAMES, Step, Table, Traces};

#[derive(Debug)]
pub struct Scanner {
    lexer: Lexer,
    classifier: Classifier,
}

impl Scanner {
    #[inline]
    pub fn new(dialect: Dialect, origin: Origin) -> Self {
        Self { lexer: Lexer::new(dialect), classifier: Classifier::new(dialect, origin) }
    }

    pub fn feed(&mut self, text: &[u8], suspects: &Suspects) {
        self.lexer.feed(text, &mut |token: Token, text: &[u8], dialect: &mut Dialect| {
            let wants_text = self.classifier.handle(token, text, suspects);
            if token == Token::Symbol(b';') {
                *dialect = self.classifier.dialect;
            }
            wants_text
        });
    }

    /// Returns what the text so far does.
    pub fn effects(&self) -> Effects {
        self.classifier.scan.effects
    }

    #[inline]
    pub fn finish(&mut self, suspects: &Suspects) -> Scan {
        self.feed(b"\n", suspects);
        self.classifier.finish(suspects);
        // Unless that is a syntax error, the server has read it otherwise, as after a computed `sql_mode`.
        if self.lexer.is_in_quotes() {
            self.classifier.scan.effects |= Effects::OTHER;
        }
        std::mem::take(&mut self.classifier.scan)
    }
}

#[inline]
pub fn scan(text: &[u8], dialect: Dialect, origin: Origin, suspects: &Suspects) -> Scan {
    let mut scanner = Scanner::new(dialect, origin);
    scanner.feed(text, suspects);
    let scan = scanner.finish(suspects);
    Scan { question: Question::of(&scan, text, dialect), ..scan }
}

/// Returns what a body does by itself, and the keys that it uses.
pub fn scan_body(text: &[u8], dialect: Dialect) -> (Scan, Vec<Key>) {
    let (mut scanner, none) = (Scanner::new(dialect, Origin::Body), Suspects::default());
    scanner.feed(text, &none);
    (scanner.finish(&none), scanner.classifier.uses.into_iter().collect())
}

/// Lists the tokens of a short statement. Anything in quotes is a lone quote.
fn words(text: &[u8], dialect: Dialect) -> Vec<String> {
    let (mut lexer, mut words) = (Lexer::new(dialect), Vec::new());
    for part in [text, b"\n"] {
        lexer.feed(part, &mut |token: Token, _: &[u8], _: &mut Dialect| {
            words.extend(match token {
                Token::Word(word) => Some(String::from_utf8_lossy(word).into_owned()),
                Token::Symbol(symbol) => (symbol != b';').then(|| char::from(symbol).into()),
                Token::SystemVariable => Some("@@".into()),
                _ => Some("'".into()),
            });
            false
        });
    }
    words
}

/// A KILL of one connection, or of its query.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Kill {
    pub id: u64,
    pub is_of_query: bool,
}

impl Kill {
    /// Returns `None` unless the whole text is one KILL of a number.
    pub fn parse(text: &[u8], dialect: Dialect) -> Option<Self> {
        let words = words(text, dialect);
        let words: Vec<_> = words.iter().map(String::as_str).filter(|word| !["hard", "soft"].contains(word)).collect();
        match words[..] {
            ["kill", id] | ["kill", "connection", id] => Some(Self { id: id.parse().ok()?, is_of_query: false }),
            ["kill", "query", id] => Some(Self { id: id.parse().ok()?, is_of_query: true }),
            _ => None,
        }
    }
}

/// Returns the start of a statement, up to its first string or comment, and with `?` for each number.
pub fn without_literals(text: &[u8]) -> String {
    let text = String::from_utf8_lossy(text);
    let end = ["'", "\"", "#", "--", "/*"].iter().filter_map(|opening| text.find(opening)).min();
    let is_in_word = |next: char| next.is_alphanumeric() || next == '_';
    let mut shown = String::new();
    for piece in text[..end.unwrap_or(text.len())].split_inclusive(|next| !is_in_word(next)) {
        let is_number = piece.starts_with(|first: char| first.is_ascii_digit());
        shown.extend(if is_number { ["?", piece.trim_start_matches(is_in_word)] } else { [piece, ""] });
    }
    shown + end.map_or("", |_| "...")
}
