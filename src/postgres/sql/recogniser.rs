//! Turns tokens into [`Effects`].

use super::{Effects, Flags, Verb, lexer::Token, set_config::Calls};

const LONGEST_SETTING: usize = 256;

/// How far into a statement that matters we are.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Clause {
    Start,
    Other,
    Do,
    /// PL/pgSQL's RAISE, whose strings are only messages.
    Raise,
    Load,
    Update,
    Discard,
    /// The next name is a prepared statement's.
    Naming(Verb),
    /// `PREPARE TRANSACTION` or `DEALLOCATE PREPARE`, unless that word is the name.
    NamingOrKeyword(Verb),
    /// After SET or RESET: a part of the name comes next.
    SettingName,
    /// After a part of the name.
    SettingEnd,
    SettingValue,
}

/// The last token, where the next one gives it a meaning.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Previous {
    Other,
    InsertOrMerge,
    /// Of INSERT or MERGE, unless that word was a column's label.
    Into,
    Dot,
    With,
    SetConfig,
    /// A function that has these effects, if it is called.
    Function(Flags),
}

pub struct Recogniser {
    pub effects: Effects,
    /// Above 0 within a DO block.
    depth: u8,
    is_transcoded: bool,
    clause: Clause,
    previous: Previous,
    setting: Vec<u8>,
    is_local: bool,
    calls: Calls,
    /// What a DO block's strings would do, and whether it executes anything.
    dynamic: (Effects, bool),
    is_reset: bool,
}

impl Recogniser {
    pub fn new(depth: u8, is_transcoded: bool) -> Self {
        Self {
            effects: Effects::default(),
            depth,
            is_transcoded,
            clause: Clause::Start,
            previous: Previous::Other,
            setting: Vec::new(),
            is_local: false,
            calls: Calls::default(),
            dynamic: Default::default(),
            is_reset: false,
        }
    }

    /// Whether a string that starts here may be run as code.
    pub fn may_run_text(&self) -> bool {
        self.clause == Clause::Do || self.depth > 0 && self.clause != Clause::Raise
    }

    /// Takes what such a string would do.
    pub fn take_code(&mut self, code: &Effects) {
        if self.depth == 0 { &mut self.effects } else { &mut self.dynamic.0 }.absorb_unbound(code);
    }

    pub fn finish(mut self) -> Effects {
        if let (dynamic, true) = &self.dynamic {
            self.effects.absorb(dynamic);
        }
        self.effects
    }

    /// Whether any symbol but a dot would change nothing.
    pub fn is_coasting(&self) -> bool {
        self.clause == Clause::Other && self.previous == Previous::Other && self.calls.is_empty()
    }

    pub fn take(&mut self, token: Token) {
        if !self.calls.is_empty() {
            self.calls.take(token, self.is_transcoded, &mut self.effects);
        }
        if let (1, Token::Word(word)) = (self.depth, token) {
            // EXECUTE, or another language's `spi_exec`.
            self.dynamic.1 |= word.windows(4).any(|part| part == b"exec");
        }
        let clause = self.advance(token);
        self.watch_for_words(token);
        self.clause = match token {
            Token::End => Clause::Start,
            Token::Word(b"begin" | b"then" | b"else" | b"loop") if self.depth > 0 => Clause::Start,
            // Also after EXPLAIN and CREATE TABLE AS. In a DO block the word means dynamic SQL.
            Token::Word(b"execute") if self.depth == 0 && clause == Clause::Other => Clause::Naming(Verb::Execute),
            // Also after WITH and PREPARE.
            Token::Word(b"update") if clause == Clause::Other => Clause::Update,
            _ => clause,
        };
    }

    fn watch_for_words(&mut self, token: Token) {
        let previous = std::mem::replace(&mut self.previous, Previous::Other);
        match (previous, token) {
            (Previous::SetConfig, Token::Symbol(b'(')) => self.calls.open(&mut self.effects),
            (Previous::Function(flags), Token::Symbol(b'(')) => self.raise(flags),
            (Previous::InsertOrMerge, Token::Word(b"into")) => self.previous = Previous::Into,
            (
                Previous::Into,
                Token::Word(b"temp" | b"temporary" | b"local" | b"global" | b"pg_temp") | Token::Quoted(b"pg_temp"),
            ) => {
                self.raise(Flags::TEMP);
            }
            (_, Token::Symbol(b'.')) => self.previous = Previous::Dot,
            // With pg_temp first in search_path, any new object is temporary.
            (_, Token::Word(b"create" | b"into")) => self.raise(Flags::TEMP),
            (Previous::With, Token::Word(b"hold")) => self.raise(Flags::CURSOR),
            (_, Token::Word(word) | Token::Quoted(word)) => {
                self.previous = meaning_of(word);
                // `(1).f` calls `f(1)`.
                if let (Previous::Dot, Previous::Function(flags)) = (previous, self.previous) {
                    self.raise(flags);
                }
            }
            _ => {}
        }
    }

    fn raise(&mut self, flags: Flags) {
        self.effects.flags |= flags;
    }

    fn advance(&mut self, token: Token) -> Clause {
        match (self.clause, token) {
            (Clause::Other | Clause::Do | Clause::Raise, _) => return self.clause,
            (Clause::Start, Token::Word(word)) => return self.start(word),
            (Clause::Start, Token::Symbol(b'(')) => self.raise(Flags::PLANNABLE),
            // At the top level the command tag tells whether it worked.
            (Clause::Load, Token::Text(_) | Token::Symbol(b'%')) if self.depth > 0 => self.raise(Flags::TAINT),
            (Clause::Update, Token::Word(b"pg_settings") | Token::Quoted(b"pg_settings")) => {
                self.raise(Flags::SETS_ANY | Flags::LITERALS);
            }
            (
                Clause::Update,
                Token::Word(b"only" | b"pg_catalog") | Token::Quoted(b"pg_catalog") | Token::Symbol(b'.'),
            ) => {
                return Clause::Update;
            }
            (Clause::Discard, Token::Word(b"all")) => {
                self.raise(Flags::DEALLOCATES);
                self.effects.add_setting(b"session_authorization", false);
                self.effects.mark_reset(b"session_authorization");
                self.effects.mark_all_reset();
            }
            (Clause::Naming(verb) | Clause::NamingOrKeyword(verb), _) => return self.name_statement(verb, token),
            (Clause::SettingName | Clause::SettingEnd, _) => return self.name_setting(token),
            (Clause::SettingValue, Token::Word(b"default" | b"local") | Token::End) => {
                self.effects.mark_reset(&self.setting)
            }
            (Clause::SettingValue, Token::Word(b"to") | Token::Symbol(b'=')) => return Clause::SettingValue,
            _ => {}
        }
        Clause::Other
    }

    fn start(&mut self, word: &[u8]) -> Clause {
        let deallocates = if self.depth == 0 { Flags::DEALLOCATES } else { Flags::DEALLOCATES_UNSEEN };
        let (flags, clause) = match word {
            b"select" | b"insert" | b"delete" | b"merge" | b"with" | b"values" | b"table" => {
                (Flags::PLANNABLE, Clause::Other)
            }
            b"update" => (Flags::PLANNABLE, Clause::Update),
            b"begin" | b"start" if self.depth == 0 => (Flags::BEGINS, Clause::Other),
            b"set" | b"reset" => {
                self.setting.clear();
                (self.is_local, self.is_reset) = (false, word == b"reset");
                (Flags::empty(), Clause::SettingName)
            }
            b"do" => (Flags::HOLDINGS | Flags::SETS_ANY | Flags::RELEASES, Clause::Do),
            b"listen" => (Flags::LISTEN, Clause::Other),
            b"raise" if self.depth > 0 => (Flags::empty(), Clause::Raise),
            b"load" => (Flags::empty(), Clause::Load),
            b"prepare" => (Flags::empty(), Clause::Naming(Verb::Prepare)),
            b"deallocate" => (deallocates | Flags::RELEASES, Clause::Naming(Verb::Deallocate)),
            b"discard" => (Flags::RELEASES, Clause::Discard),
            b"unlisten" | b"close" | b"drop" | b"call" => (Flags::RELEASES, Clause::Other),
            _ => return Clause::Other,
        };
        self.raise(flags);
        clause
    }

    fn name_statement(&mut self, verb: Verb, token: Token) -> Clause {
        let is_first = self.clause == Clause::Naming(verb);
        let name: &[u8] = match (verb, token) {
            (Verb::Prepare, Token::Word(b"transaction")) | (Verb::Deallocate, Token::Word(b"prepare")) if is_first => {
                return Clause::NamingOrKeyword(verb);
            }
            (Verb::Prepare, Token::Text(_)) | (Verb::Deallocate, Token::Word(b"all")) => return Clause::Other,
            (Verb::Prepare, _) if !is_first => b"transaction",
            (Verb::Deallocate, Token::End) if !is_first => b"prepare",
            (_, Token::Word(name) | Token::Quoted(name)) => name,
            _ => return Clause::Other,
        };
        if verb == Verb::Prepare {
            self.raise(Flags::PREPARED);
        }
        self.effects.add_statement(verb, name);
        Clause::Other
    }

    fn name_setting(&mut self, token: Token) -> Clause {
        match (self.clause, token) {
            (Clause::SettingName, Token::Word(part) | Token::Quoted(part)) if self.setting.len() < LONGEST_SETTING => {
                self.setting.extend_from_slice(part);
                Clause::SettingEnd
            }
            (Clause::SettingName, _) => {
                self.effects.add_unreadable_setting(self.is_local);
                Clause::Other
            }
            (_, Token::Symbol(b'.')) => {
                self.setting.push(b'.');
                Clause::SettingName
            }
            _ => self.end_setting_name(token),
        }
    }

    /// The words so far are a name, a scope, or the start of one of SQL's own spellings.
    fn end_setting_name(&mut self, next: Token) -> Clause {
        let words = std::mem::take(&mut self.setting);
        let name: &[u8] = match (&words[..], next) {
            (b"session", Token::Word(b"authorization")) => b"session_authorization",
            (b"session", Token::Word(b"characteristics")) => {
                self.effects.add_setting(b"default_transaction_isolation", self.is_local);
                self.effects.add_setting(b"default_transaction_read_only", self.is_local);
                b"default_transaction_deferrable"
            }
            (b"session" | b"local", Token::Word(part) | Token::Quoted(part)) => {
                self.is_local |= words == b"local";
                self.setting.extend_from_slice(part);
                return Clause::SettingEnd;
            }
            (b"local", _) | (b"transaction" | b"constraints", _) => return Clause::Other,
            (b"all", _) => {
                self.effects.mark_all_reset();
                return Clause::Other;
            }
            (b"time", Token::Word(b"zone")) => b"timezone",
            (b"xml", Token::Word(b"option")) => b"xmloption",
            (b"names", _) => b"client_encoding",
            (b"schema", _) => b"search_path",
            // U&"...", or a placeholder of format().
            (b"session", _) | (_, Token::Symbol(b'&' | b'%')) => {
                self.effects.add_unreadable_setting(self.is_local);
                return Clause::Other;
            }
            (name, _) => name,
        };
        // In a fragment of dynamic SQL, the rest of the name may be in the next.
        let is_cut_short = self.depth > 1 && next == Token::End && !self.is_reset;
        if is_cut_short || self.is_transcoded && !name.is_ascii() {
            self.effects.add_unreadable_setting(self.is_local);
        } else {
            self.effects.add_setting(name, self.is_local);
        }
        match next {
            _ if self.is_local => Clause::Other,
            Token::Word(b"default") | Token::End => {
                self.effects.mark_reset(name);
                Clause::Other
            }
            Token::Word(b"to" | b"zone" | b"authorization") | Token::Symbol(b'=') => {
                self.setting = name.to_vec();
                Clause::SettingValue
            }
            _ => Clause::Other,
        }
    }
}

fn meaning_of(word: &[u8]) -> Previous {
    match word {
        b"insert" | b"merge" => Previous::InsertOrMerge,
        b"with" => Previous::With,
        b"set_config" => Previous::SetConfig,
        b"currval" | b"lastval" => Previous::Function(Flags::READS_SEQUENCE),
        b"setseed" | b"dblink_connect" | b"dblink_connect_u" => Previous::Function(Flags::TAINT),
        b"pg_advisory_lock" | b"pg_advisory_lock_shared" | b"pg_try_advisory_lock" | b"pg_try_advisory_lock_shared" => {
            Previous::Function(Flags::LOCK)
        }
        b"pg_advisory_unlock" | b"pg_advisory_unlock_shared" | b"pg_advisory_unlock_all" => {
            Previous::Function(Flags::RELEASES)
        }
        _ => Previous::Other,
    }
}
