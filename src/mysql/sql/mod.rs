//! Finds out what a request's SQL may leave on a backend, without parsing it. It does no I/O.
//!
//! A [`Scanner`] takes the text in pieces of any size. Its `lexer` drops strings and comments, and its `classifier`
//! turns the remaining words into a [`Scan`]. When in doubt, it reports more than the SQL does.

mod classifier;
mod effects;
mod lexer;
#[cfg(test)]
mod tests;

use classifier::Classifier;
pub use effects::{Effects, PIN_REASONS, Scan};
pub use lexer::{Dialect, DoubleByte};
use lexer::{Lexer, Token};

#[derive(Debug)]
pub struct Scanner {
    lexer: Lexer,
    classifier: Classifier,
}

impl Scanner {
    pub fn new(dialect: Dialect) -> Self {
        Self { lexer: Lexer::new(dialect), classifier: Classifier::default() }
    }

    pub fn feed(&mut self, text: &[u8]) {
        self.lexer.feed(text, &mut |token| self.classifier.handle(token));
    }

    /// Returns what the text so far does.
    pub fn effects(&self) -> Effects {
        self.classifier.scan.effects
    }

    pub fn finish(mut self) -> Scan {
        self.feed(b"\n");
        self.classifier.handle(Token::Symbol(b';'));
        // The server may have read it otherwise, as it does a quote in a comment for a later version.
        self.classifier
            .scan
            .effects
            .set(Effects::OTHER, self.effects().contains(Effects::OTHER) || self.lexer.is_in_quotes());
        self.classifier.scan
    }
}

pub fn scan(text: &[u8], dialect: Dialect) -> Scan {
    let mut scanner = Scanner::new(dialect);
    scanner.feed(text);
    scanner.finish()
}

/// A KILL of one connection, or of its query.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Kill {
    pub id: u64,
    pub is_of_query: bool,
}

impl Kill {
    /// Returns `None` unless the whole text is one KILL of a number.
    pub fn parse(text: &[u8]) -> Option<Self> {
        let (mut lexer, mut words) = (Lexer::new(Dialect::default()), Vec::new());
        for part in [text, b"\n"] {
            lexer.feed(part, &mut |token| match token {
                Token::Word(word) => words.push(String::from_utf8_lossy(word).into_owned()),
                Token::Symbol(b';') => {}
                _ => words.push(String::new()),
            });
        }
        let words: Vec<_> = words.iter().map(String::as_str).filter(|word| !["hard", "soft"].contains(word)).collect();
        match words[..] {
            ["kill", id] | ["kill", "connection", id] => Some(Self { id: id.parse().ok()?, is_of_query: false }),
            ["kill", "query", id] => Some(Self { id: id.parse().ok()?, is_of_query: true }),
            _ => None,
        }
    }
}

/// Whether a procedure's body may leave state that the server does not report.
///
/// Strings are searched too, since MySQL shows a body without the escapes in them.
pub fn is_suspect_body(body: &[u8]) -> bool {
    const WORDS: [&str; 9] =
        ["call", "execute", "get_lock", "next", "nextval", "prepare", "savepoint", "temporary", "xa"];
    let body = String::from_utf8_lossy(body).to_lowercase().replace("@@", " @@ ");
    let words: Vec<_> = body
        .split(|next: char| !(next.is_alphanumeric() || "_@".contains(next)))
        .filter(|word| !word.is_empty())
        .collect();
    let is_suspect =
        |word: &&str| WORDS.contains(word) || word.contains('@') && *word != "@@" || word.starts_with("service_get_");
    // MariaDB does not report what holds only for the next transaction.
    let sets_next = |pair: &[&str]| {
        pair == ["set", "transaction"]
            || pair[0] == "@@" && ["transaction_", "tx_"].iter().any(|prefix| pair[1].starts_with(prefix))
    };
    words.iter().any(is_suspect) || words.windows(2).any(sets_next)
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
