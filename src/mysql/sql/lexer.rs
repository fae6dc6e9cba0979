//! Splits SQL into tokens as it streams past, and keeps only the word that it is in.

/// This is one more than the longest name that the server takes, in ASCII.
pub const MAX_WORD_BYTES: usize = 65;
/// A token's exact text is cut at this length.
pub const MAX_TEXT_BYTES: usize = 256 * 1024;

/// What changes the way that a server reads a session's SQL.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Dialect {
    pub no_backslash_escapes: bool,
    pub ansi_quotes: bool,
    pub encoding: Encoding,
    pub is_mariadb: bool,
    /// The server's version as an executable comment writes it, such as 80402.
    pub version: u32,
}

/// In `ShiftJis` and `Chinese`, a character's second byte can be `\`, `` ` `` or `@`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Encoding {
    #[default]
    Utf8,
    ShiftJis,
    Chinese,
    Other,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Token<'a> {
    /// A keyword, a name or a number, in lower case.
    Word(&'a [u8]),
    /// A name in quotes, in lower case.
    Name(&'a [u8]),
    String,
    /// A user variable's name, in lower case.
    UserVariable(&'a [u8]),
    /// The `@@` before a system variable's name.
    SystemVariable,
    Symbol(u8),
}

/// Takes a token and its exact text, without quotes and escapes. That text is empty unless the last call returned true.
/// It may change the dialect for the text that follows.
pub trait Sink: FnMut(Token, &[u8], &mut Dialect) -> bool {}
impl<F: FnMut(Token, &[u8], &mut Dialect) -> bool> Sink for F {}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum State {
    Code,
    Word,
    /// The next byte may be the second of a character in a word.
    WordTrail,
    Quoted(u8),
    Escape(u8),
    QuotedTrail(u8),
    /// The quote has ended its token, unless it is doubled.
    AfterQuote(u8),
    At,
    Dash,
    TwoDashes,
    Slash,
    /// A `*` in an executable comment.
    Star,
    CommentStart,
    /// `/*M`, with which MariaDB's own executable comments start.
    CommentStartM,
    /// In the version of an executable comment. It says whether the comment is MariaDB's own.
    Version(bool),
    LineComment,
    Comment,
    CommentStar,
}

#[derive(Debug)]
pub struct Lexer {
    state: State,
    dialect: Dialect,
    is_in_executable_comment: bool,
    is_in_variable: bool,
    word: [u8; MAX_WORD_BYTES],
    length: usize,
    keeps_text: bool,
    text: Vec<u8>,
}

#[inline]
fn is_word_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$' | 0x80..)
}

impl Dialect {
    pub fn with_modes(self, modes: &[u8]) -> Self {
        let has = |names: &[&str]| {
            modes
                .split(|byte| *byte == b',')
                .any(|mode| names.iter().any(|name| mode.trim_ascii().eq_ignore_ascii_case(name.as_bytes())))
        };
        let ansi_quotes = has(&["ANSI_QUOTES", "ANSI", "DB2", "MAXDB", "MSSQL", "ORACLE", "POSTGRESQL"]);
        Self { no_backslash_escapes: has(&["NO_BACKSLASH_ESCAPES"]), ansi_quotes, ..self }
    }
}

impl Encoding {
    pub fn of_character_set(name: &[u8]) -> Self {
        match &name.to_ascii_lowercase()[..] {
            b"utf8" | b"utf8mb3" | b"utf8mb4" => Self::Utf8,
            b"sjis" | b"cp932" => Self::ShiftJis,
            b"gbk" | b"gb18030" | b"big5" => Self::Chinese,
            _ => Self::Other,
        }
    }

    #[inline]
    fn is_lead(self, byte: u8) -> bool {
        match self {
            Self::Utf8 | Self::Other => false,
            Self::ShiftJis => matches!(byte, 0x81..=0x9F | 0xE0..=0xFC),
            Self::Chinese => matches!(byte, 0x81..=0xFE),
        }
    }

    /// Returns `None` for text that leasepool could not say again in its own SQL, which is UTF-8.
    pub fn decode(self, text: &[u8]) -> Option<&str> {
        str::from_utf8(text).ok().filter(|text| self == Self::Utf8 || text.is_ascii())
    }
}

impl Lexer {
    pub fn new(dialect: Dialect) -> Self {
        Self {
            state: State::Code,
            dialect,
            is_in_executable_comment: false,
            is_in_variable: false,
            word: [0; MAX_WORD_BYTES],
            length: 0,
            keeps_text: false,
            text: Vec::new(),
        }
    }

    pub fn is_in_quotes(&self) -> bool {
        matches!(self.state, State::Quoted(_) | State::Escape(_) | State::QuotedTrail(_))
    }

    pub fn feed(&mut self, mut text: &[u8], sink: &mut impl Sink) {
        loop {
            // Most of a large request is strings, which are skipped many bytes at a time.
            if self.state == State::Quoted(b'\'')
                && matches!(self.dialect.encoding, Encoding::Utf8 | Encoding::Other)
                && !(self.keeps_text || self.is_in_variable)
            {
                text = &text[memchr::memchr2(b'\'', b'\\', text).unwrap_or(text.len())..];
            }
            let Some(&byte) = text.split_off_first() else { return };
            self.state = self.step(byte, sink);
        }
    }

    #[inline]
    fn step(&mut self, byte: u8, sink: &mut impl Sink) -> State {
        use State::*;
        match (self.state, byte) {
            (WordTrail, 0x40..) => return self.push(byte, Word),
            (Word | WordTrail, _) if is_word_byte(byte) || byte == b'.' && self.is_in_variable => {
                return self.push_to_word(byte);
            }
            (Word | WordTrail, _) => self.emit_word(0, sink),
            (QuotedTrail(quote), 0x40..) => return self.push(byte, Quoted(quote)),
            (Escape(quote), _) => return self.push_escaped(byte, Quoted(quote)),
            (Quoted(quote) | QuotedTrail(quote), _) => return self.step_in_quotes(quote, byte),
            (AfterQuote(quote), _) if byte == quote => return self.push(byte, Quoted(quote)),
            (AfterQuote(quote), _) => {
                self.emit_word(quote, sink);
                // This is the `@` of 'user'@'host'.
                if byte == b'@' {
                    return Code;
                }
            }
            (At, b'@') => {
                self.keeps_text = sink(Token::SystemVariable, &[], &mut self.dialect);
                return Code;
            }
            (At, _) if is_word_byte(byte) || byte == b'.' => {
                self.is_in_variable = true;
                return self.push_to_word(byte);
            }
            (At, _) => self.is_in_variable = b"'\"`".contains(&byte),
            (Dash, b'-') | (TwoDashes, b'-') => return TwoDashes,
            (TwoDashes, b'\n') | (LineComment, b'\n') | (CommentStar, b'/') => return Code,
            (TwoDashes, ..=b' ' | 0x7F) | (LineComment, _) => return LineComment,
            (Dash | TwoDashes, _) => self.emit_symbol(b'-', sink),
            (Slash, b'*') => return CommentStart,
            (Slash, _) => self.emit_symbol(b'/', sink),
            (Star, b'/') => {
                self.is_in_executable_comment = false;
                return Code;
            }
            (Star, _) => self.emit_symbol(b'*', sink),
            (CommentStart, b'M') if self.dialect.is_mariadb => return CommentStartM,
            (CommentStart | CommentStartM, b'!') => return Version(self.state == CommentStartM),
            (Version(_), b'0'..=b'9') if self.length < 6 => return self.push(byte, self.state),
            (Version(is_own), _) if self.enter_comment(is_own) => {}
            (CommentStart | CommentStartM | Version(_) | Comment | CommentStar, b'*') => return CommentStar,
            (CommentStart | CommentStartM | Version(_) | Comment | CommentStar, _) => return Comment,
            (Code, _) => {}
        }
        self.start_token(byte, sink)
    }

    /// Returns whether the server runs the comment. MariaDB skips those that are for MySQL 5.7 and later.
    #[cold]
    fn enter_comment(&mut self, is_mariadbs_own: bool) -> bool {
        let digits = &self.word[..std::mem::take(&mut self.length)];
        let version = digits.iter().fold(0, |number, digit| number * 10 + u32::from(digit - b'0'));
        let is_for_mysql = self.dialect.is_mariadb && !is_mariadbs_own && (50_700..100_000).contains(&version);
        let is_run = version <= self.dialect.version && !is_for_mysql;
        self.text.clear();
        self.is_in_executable_comment |= is_run;
        is_run
    }

    #[inline]
    fn start_token(&mut self, byte: u8, sink: &mut impl Sink) -> State {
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
                self.emit_symbol(byte, sink);
                State::Code
            }
        }
    }

    #[inline]
    fn is_name(&self, quote: u8) -> bool {
        quote == b'`' || quote == b'"' && self.dialect.ansi_quotes
    }

    fn step_in_quotes(&mut self, quote: u8, byte: u8) -> State {
        if byte == quote {
            State::AfterQuote(quote)
        } else if byte == b'\\' && !self.is_name(quote) && !self.dialect.no_backslash_escapes {
            State::Escape(quote)
        } else {
            let is_lead = self.dialect.encoding.is_lead(byte);
            self.push(byte, if is_lead { State::QuotedTrail(quote) } else { State::Quoted(quote) })
        }
    }

    fn push_escaped(&mut self, byte: u8, next: State) -> State {
        if b"%_".contains(&byte) {
            self.push(b'\\', next);
        }
        self.push(b"0bnrtZ".iter().position(|known| *known == byte).map_or(byte, |at| b"\0\x08\n\r\t\x1A"[at]), next)
    }

    #[inline]
    fn push_to_word(&mut self, byte: u8) -> State {
        self.push(byte, if self.dialect.encoding.is_lead(byte) { State::WordTrail } else { State::Word })
    }

    /// A word that is too long is cut short, and so matches no keyword.
    #[inline]
    fn push(&mut self, byte: u8, next: State) -> State {
        if let Some(place) = self.word.get_mut(self.length) {
            (*place, self.length) = (byte.to_ascii_lowercase(), self.length + 1);
        }
        if self.keeps_text && self.text.len() < MAX_TEXT_BYTES {
            self.text.push(byte);
        }
        next
    }

    #[inline]
    fn emit_symbol(&mut self, symbol: u8, sink: &mut impl Sink) {
        self.keeps_text = sink(Token::Symbol(symbol), &[], &mut self.dialect);
    }

    /// `quote` is zero for a word that has none.
    #[inline]
    fn emit_word(&mut self, quote: u8, sink: &mut impl Sink) {
        let word = &self.word[..std::mem::take(&mut self.length)];
        let token = match quote {
            _ if std::mem::take(&mut self.is_in_variable) => Token::UserVariable(word),
            0 => Token::Word(word),
            _ if self.is_name(quote) => Token::Name(word),
            _ => Token::String,
        };
        self.keeps_text = sink(token, &self.text, &mut self.dialect);
        self.text.clear();
    }
}
