//! Splits SQL into tokens as it streams past, and keeps only the word that it is in.

/// This is the longest name that the server takes, in ASCII.
const MAX_WORD_BYTES: usize = 64;

/// The session's settings that change where a string or a name ends.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Dialect {
    pub no_backslash_escapes: bool,
    pub ansi_quotes: bool,
    pub double_byte: DoubleByte,
}

/// The character sets in which a character's second byte can be `\`, `` ` `` or `@`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum DoubleByte {
    #[default]
    No,
    ShiftJis,
    Chinese,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Token<'a> {
    /// A keyword, a name or a number, in lower case.
    Word(&'a [u8]),
    /// A name in quotes, in lower case.
    Name(&'a [u8]),
    String,
    /// The `@` before a user variable's name.
    UserVariable,
    /// The `@@` before a system variable's name.
    SystemVariable,
    Symbol(u8),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum State {
    Code,
    Word,
    /// The next byte may be the second of a character in a word.
    WordTrail,
    Quoted(u8),
    Escape(u8),
    QuotedTrail(u8),
    AfterQuote,
    At,
    Dash,
    TwoDashes,
    Slash,
    /// A `*` in an executable comment.
    Star,
    CommentStart,
    /// `/*M`, with which MariaDB's own executable comments start.
    CommentStartM,
    Version,
    LineComment,
    Comment,
    CommentStar,
}

#[derive(Debug)]
pub struct Lexer {
    state: State,
    dialect: Dialect,
    is_in_executable_comment: bool,
    word: [u8; MAX_WORD_BYTES],
    length: usize,
}

#[inline]
fn is_word_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$' | 0x80..)
}

impl DoubleByte {
    #[inline]
    fn is_lead(self, byte: u8) -> bool {
        match self {
            Self::No => false,
            Self::ShiftJis => matches!(byte, 0x81..=0x9F | 0xE0..=0xFC),
            Self::Chinese => matches!(byte, 0x81..=0xFE),
        }
    }
}

impl Lexer {
    pub fn new(dialect: Dialect) -> Self {
        Self { state: State::Code, dialect, is_in_executable_comment: false, word: [0; MAX_WORD_BYTES], length: 0 }
    }

    pub fn is_in_quotes(&self) -> bool {
        matches!(self.state, State::Quoted(_) | State::Escape(_) | State::QuotedTrail(_))
    }

    pub fn feed(&mut self, mut text: &[u8], emit: &mut impl FnMut(Token)) {
        loop {
            // Most of a large request is strings, which are skipped many bytes at a time.
            if self.state == State::Quoted(b'\'') && self.dialect.double_byte == DoubleByte::No {
                text = &text[memchr::memchr2(b'\'', b'\\', text).unwrap_or(text.len())..];
            }
            let Some(&byte) = text.split_off_first() else { return };
            self.state = self.step(byte, emit);
        }
    }

    #[inline]
    fn step(&mut self, byte: u8, emit: &mut impl FnMut(Token)) -> State {
        use State::*;
        match (self.state, byte) {
            (WordTrail, 0x40..) => return self.push(byte, Word),
            (Word | WordTrail, _) if is_word_byte(byte) => return self.push_to_word(byte),
            (Word | WordTrail, _) => emit(Token::Word(self.take_word())),
            (QuotedTrail(quote), 0x40..) | (Escape(quote), _) => return Quoted(quote),
            (Quoted(quote) | QuotedTrail(quote), _) => return self.step_in_quotes(quote, byte, emit),
            // This is the `@` of 'user'@'host'.
            (AfterQuote, b'@') => return Code,
            (At, b'@') => {
                emit(Token::SystemVariable);
                return Code;
            }
            (At, _) => emit(Token::UserVariable),
            (Dash, b'-') | (TwoDashes, b'-') => return TwoDashes,
            (TwoDashes, b'\n') | (LineComment, b'\n') | (CommentStar, b'/') => return Code,
            (TwoDashes, ..=b' ' | 0x7F) | (LineComment, _) => return LineComment,
            (Dash | TwoDashes, _) => emit(Token::Symbol(b'-')),
            (Slash, b'*') => return CommentStart,
            (Slash, _) => emit(Token::Symbol(b'/')),
            (Star, b'/') => {
                self.is_in_executable_comment = false;
                return Code;
            }
            (Star, _) => emit(Token::Symbol(b'*')),
            (CommentStart, b'M') => return CommentStartM,
            (CommentStart | CommentStartM, b'!') => {
                self.is_in_executable_comment = true;
                return Version;
            }
            (CommentStart | CommentStartM | Comment | CommentStar, b'*') => return CommentStar,
            (CommentStart | CommentStartM | Comment | CommentStar, _) => return Comment,
            (Version, b'0'..=b'9') => return Version,
            (Code | AfterQuote | Version, _) => {}
        }
        self.start_token(byte, emit)
    }

    #[inline]
    fn start_token(&mut self, byte: u8, emit: &mut impl FnMut(Token)) -> State {
        match byte {
            ..=b' ' => State::Code,
            _ if is_word_byte(byte) => self.push_to_word(byte),
            b'\'' | b'"' | b'`' => State::Quoted(byte),
            b'@' => State::At,
            b'-' => State::Dash,
            b'/' => State::Slash,
            b'#' => State::LineComment,
            b'*' if self.is_in_executable_comment => State::Star,
            _ => {
                emit(Token::Symbol(byte));
                State::Code
            }
        }
    }

    /// A doubled quote gives two tokens in a row.
    fn step_in_quotes(&mut self, quote: u8, byte: u8, emit: &mut impl FnMut(Token)) -> State {
        let is_name = quote == b'`' || quote == b'"' && self.dialect.ansi_quotes;
        if byte == quote {
            let name = self.take_word();
            emit(if is_name { Token::Name(name) } else { Token::String });
            State::AfterQuote
        } else if byte == b'\\' && !is_name && !self.dialect.no_backslash_escapes {
            State::Escape(quote)
        } else {
            let is_lead = self.dialect.double_byte.is_lead(byte);
            self.push(byte, if is_lead { State::QuotedTrail(quote) } else { State::Quoted(quote) })
        }
    }

    #[inline]
    fn push_to_word(&mut self, byte: u8) -> State {
        self.push(byte, if self.dialect.double_byte.is_lead(byte) { State::WordTrail } else { State::Word })
    }

    /// A word that is too long is cut short, and so matches no keyword.
    #[inline]
    fn push(&mut self, byte: u8, next: State) -> State {
        if let Some(place) = self.word.get_mut(self.length) {
            (*place, self.length) = (byte.to_ascii_lowercase(), self.length + 1);
        }
        next
    }

    #[inline]
    fn take_word(&mut self) -> &[u8] {
        &self.word[..std::mem::take(&mut self.length)]
    }
}
