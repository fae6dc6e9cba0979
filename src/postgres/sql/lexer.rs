//! Splits SQL into tokens as PostgreSQL does, a byte at a time, so that chunks may end anywhere.

use std::sync::Arc;

use super::{
    Effects, Flags, Suspects,
    classifier::{Classifier, Scanned},
    token::SqlToken,
};
use crate::postgres::wire::MAX_NAME_BYTES;

const MAX_TEXT: usize = 128;
const MAX_TAG: usize = 1024;

/// The session's settings that change how SQL is split into tokens.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Dialect {
    /// `standard_conforming_strings` is off.
    pub backslash_escapes: bool,
    /// The encoding has two-byte characters whose second byte can look like ASCII.
    pub has_trail_bytes: bool,
    /// The encoding is Shift JIS, in which the bytes 0xA1 to 0xDF are whole characters with no second byte.
    pub has_single_kana: bool,
    /// The client's encoding differs from the server's, so the server sees other bytes for non-ASCII text.
    pub is_transcoded: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum LexerState {
    Between,
    Word,
    Dash,
    Slash,
    LineComment,
    Comment {
        depth: u32,
        previous: u8,
    },
    Quoted,
    AfterQuoted,
    Text,
    Escape,
    AfterText,
    Parameter(u16),
    OpeningTag,
    DollarText,
    /// The lexer has read a `$` in a dollar-quoted string, and then this many bytes of the string's tag.
    ClosingTag(usize),
    /// A NUL ended the SQL.
    Done,
}

pub struct Scanner {
    dialect: Dialect,
    pub(super) state: LexerState,
    expects_trail_byte: bool,
    /// Whether a backslash is an escape in the current string. The value is kept after the string ends, because a
    /// string that follows may continue it.
    has_escapes: Option<bool>,
    text: [u8; MAX_TEXT],
    /// The length of the token in `text`. A value above `MAX_TEXT` marks the token as unreadable.
    length: usize,
    tag: Vec<u8>,
    /// A second scanner, which reads the current string as SQL if a DO block may run it.
    inner: Option<Box<Scanner>>,
    classifier: Classifier,
}

fn starts_word(byte: u8) -> bool {
    byte.is_ascii_alphabetic() || byte == b'_' || byte >= 0x80
}

fn continues_word(byte: u8) -> bool {
    starts_word(byte) || byte.is_ascii_digit() || byte == b'$'
}

impl Scanner {
    #[inline]
    pub fn new(dialect: Dialect, suspects: Option<&Arc<Suspects>>) -> Self {
        Self::with(dialect, Classifier::new(dialect.is_transcoded, suspects))
    }

    #[inline]
    pub(super) fn with(dialect: Dialect, classifier: Classifier) -> Self {
        Self {
            dialect,
            state: LexerState::Between,
            expects_trail_byte: false,
            has_escapes: None,
            text: [0; MAX_TEXT],
            length: 0,
            tag: Vec::new(),
            inner: None,
            classifier,
        }
    }

    pub fn feed(&mut self, mut bytes: &[u8]) {
        while let Some((&byte, rest)) = bytes.split_first() {
            bytes = rest;
            if self.dialect.has_trail_bytes {
                let is_trail = std::mem::take(&mut self.expects_trail_byte);
                let is_kana = self.dialect.has_single_kana && (0xA1..=0xDF).contains(&byte);
                self.expects_trail_byte = !is_trail && byte >= 0x80 && !is_kana;
                self.step(byte, if is_trail && byte != 0 { 0x80 } else { byte });
                continue;
            }
            self.step(byte, byte);
            if self.state == LexerState::Word {
                bytes = self.keep_rest_of_word(bytes);
            } else if self.state == LexerState::Between && self.classifier.ignores_symbols() {
                bytes = self.skip_filler(bytes);
            } else if self.length > MAX_TEXT && self.inner.is_none() {
                let next = match self.state {
                    LexerState::Text => memchr::memchr3(b'\'', b'\\', 0, bytes),
                    LexerState::DollarText => memchr::memchr2(b'$', 0, bytes),
                    _ => Some(0),
                };
                bytes = &bytes[next.unwrap_or(bytes.len())..];
            }
        }
    }

    fn keep_rest_of_word<'b>(&mut self, bytes: &'b [u8]) -> &'b [u8] {
        let (word, rest) = bytes.split_at(bytes.iter().take_while(|byte| continues_word(**byte)).count());
        let room = self.text.iter_mut().skip(self.length);
        room.zip(word).for_each(|(place, byte)| *place = byte.to_ascii_lowercase());
        self.length = (self.length + word.len()).min(MAX_TEXT + 1);
        rest
    }

    /// Skips numbers, operators and spaces where the classifier would ignore them.
    fn skip_filler<'b>(&mut self, bytes: &'b [u8]) -> &'b [u8] {
        // Nothing is skipped after a string, because only white space may lie between it and its continuation.
        if self.has_escapes.is_some() {
            return bytes;
        }
        let is_filler = |byte: &&u8| matches!(byte, b' ' | b'\n' | b'0'..=b'9' | b'('..=b',' | b':' | b'<'..=b'>');
        &bytes[bytes.iter().take_while(is_filler).count()..]
    }

    #[inline]
    pub fn finish(self) -> Effects {
        let mut scanned = self.end();
        scanned.names.iter().for_each(|names| names.add_effects(&mut scanned.effects));
        scanned.effects
    }

    #[inline]
    pub(super) fn end(mut self) -> Scanned {
        self.step(0, 0);
        self.classifier.finish()
    }

    /// Handles one byte. `class` equals `byte`, but is 0x80 for the second byte of a two-byte character, so that it is
    /// never mistaken for an ASCII character such as a backslash.
    fn step(&mut self, byte: u8, class: u8) {
        match (self.state, class) {
            (LexerState::Word, _) if continues_word(class) => {
                self.keep(if class < 0x80 { byte.to_ascii_lowercase() } else { byte });
            }
            (LexerState::Word, b'\'') if self.text[..self.length.min(2)] == *b"e" => {
                self.open_text(LexerState::Text, true)
            }
            (LexerState::Word, _) => self.emit_then(|text| SqlToken::Word(name(text)), byte, class),
            (LexerState::Between, _) => self.begin(byte, class),
            (LexerState::Dash, b'-') => self.state = LexerState::LineComment,
            (LexerState::Dash, _) => self.emit_then(|_| SqlToken::Symbol(b'-'), byte, class),
            (LexerState::Slash, b'*') => self.state = LexerState::Comment { depth: 1, previous: 0 },
            (LexerState::Slash, _) => self.emit_then(|_| SqlToken::Symbol(b'/'), byte, class),
            (LexerState::AfterQuoted, b'"') => self.keep_in(LexerState::Quoted, byte),
            (LexerState::AfterQuoted, _) => self.emit_then(|text| SqlToken::Quoted(name(text)), byte, class),
            (LexerState::AfterText, b'\'') => self.keep_in(LexerState::Text, byte),
            (LexerState::AfterText, _) => {
                let has_escapes = self.has_escapes;
                self.close_text();
                self.has_escapes = has_escapes;
                self.begin(byte, class);
            }
            (LexerState::Parameter(number), b'0'..=b'9') => {
                self.state = LexerState::Parameter(number.saturating_mul(10).saturating_add((byte - b'0').into()));
            }
            (LexerState::Parameter(number), _) => self.emit_then(|_| SqlToken::Parameter(number), byte, class),
            (LexerState::OpeningTag, _) => self.read_tag(byte, class),
            (LexerState::Done, _) => {}
            (_, 0) => {
                self.close_inner();
                self.begin(0, 0);
            }
            (LexerState::LineComment, b'\n' | b'\r') => self.state = LexerState::Between,
            (LexerState::LineComment, _) => {}
            (LexerState::Comment { depth, previous }, _) => {
                self.state = match (previous, class) {
                    (b'*', b'/') if depth == 1 => LexerState::Between,
                    (b'*', b'/') => LexerState::Comment { depth: depth - 1, previous: 0 },
                    (b'/', b'*') => LexerState::Comment { depth: depth + 1, previous: 0 },
                    _ => LexerState::Comment { depth, previous: class },
                };
            }
            (LexerState::Quoted, b'"') => self.state = LexerState::AfterQuoted,
            (LexerState::Text, b'\'') => self.state = LexerState::AfterText,
            (LexerState::Text, b'\\') if self.has_escapes == Some(true) => self.state = LexerState::Escape,
            (LexerState::Escape, b'\'' | b'\\') => self.keep_in(LexerState::Text, byte),
            (LexerState::Escape, _) => {
                self.keep_in(LexerState::Text, if b"nrtf".contains(&class) { b'\n' } else { byte });
                self.length = MAX_TEXT + 1;
            }
            (LexerState::DollarText, b'$') => self.state = LexerState::ClosingTag(0),
            (LexerState::Quoted | LexerState::Text | LexerState::DollarText, _) => self.keep(byte),
            (LexerState::ClosingTag(matched), _) => self.match_tag(matched, byte, class),
        }
    }

    fn begin(&mut self, byte: u8, class: u8) {
        (self.state, self.length) = (LexerState::Between, 0);
        match class {
            b' ' | b'\t'..=b'\r' => {}
            _ if starts_word(class) => self.keep_in(LexerState::Word, byte.to_ascii_lowercase()),
            b'\'' => self.open_text(LexerState::Text, self.has_escapes.unwrap_or(self.dialect.backslash_escapes)),
            b'"' => self.state = LexerState::Quoted,
            b'-' => self.state = LexerState::Dash,
            b'/' => self.state = LexerState::Slash,
            b'$' => {
                self.tag.clear();
                self.state = LexerState::OpeningTag;
            }
            b';' => self.emit(|_| SqlToken::End),
            0 => {
                self.emit(|_| SqlToken::End);
                self.state = LexerState::Done;
            }
            _ => self.emit(|_| SqlToken::Symbol(byte)),
        }
    }

    fn read_tag(&mut self, byte: u8, class: u8) {
        match class {
            b'$' => self.open_text(LexerState::DollarText, false),
            b'0'..=b'9' if self.tag.is_empty() => self.state = LexerState::Parameter((byte - b'0').into()),
            _ if !starts_word(class) && !class.is_ascii_digit() => {
                self.emit_then(|_| SqlToken::Symbol(b'$'), byte, class)
            }
            _ if self.tag.len() < MAX_TAG => self.tag.push(byte),
            _ => self.classifier.effects.flags |= Flags::TAINT,
        }
    }

    fn match_tag(&mut self, matched: usize, byte: u8, class: u8) {
        match self.tag.get(matched) {
            None if class == b'$' => self.close_text(),
            Some(next) if *next == byte => self.state = LexerState::ClosingTag(matched + 1),
            _ => {
                self.keep_in(LexerState::DollarText, b'$');
                (0..matched).for_each(|index| self.keep(self.tag[index]));
                self.step(byte, class);
            }
        }
    }

    fn open_text(&mut self, state: LexerState, has_escapes: bool) {
        (self.state, self.length, self.has_escapes) = (state, 0, Some(has_escapes));
        if self.classifier.may_run_text() {
            self.inner = Some(Box::new(Self::with(self.dialect, self.classifier.nested())));
        }
    }

    fn close_text(&mut self) {
        self.close_inner();
        let is_readable = self.length <= MAX_TEXT;
        self.emit(|text| SqlToken::Text(is_readable.then_some(text)));
    }

    fn close_inner(&mut self) {
        if let Some(inner) = self.inner.take() {
            self.classifier.feed_code(inner.end());
        }
    }

    fn keep_in(&mut self, state: LexerState, byte: u8) {
        self.state = state;
        self.keep(byte);
    }

    #[inline]
    fn keep(&mut self, byte: u8) {
        if let Some(place) = self.text.get_mut(self.length) {
            *place = byte;
        }
        self.length = (self.length + 1).min(MAX_TEXT + 1);
        if let Some(inner) = &mut self.inner {
            inner.feed(&[byte]);
        }
    }

    fn emit(&mut self, token: impl FnOnce(&[u8]) -> SqlToken<'_>) {
        self.classifier.feed(token(&self.text[..self.length.min(MAX_TEXT)]));
        (self.state, self.length, self.has_escapes) = (LexerState::Between, 0, None);
    }

    fn emit_then(&mut self, token: impl FnOnce(&[u8]) -> SqlToken<'_>, byte: u8, class: u8) {
        self.emit(token);
        self.begin(byte, class);
    }
}

fn name(text: &[u8]) -> &[u8] {
    &text[..text.len().min(MAX_NAME_BYTES)]
}
