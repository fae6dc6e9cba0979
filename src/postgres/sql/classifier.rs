//! Turns tokens into [`Effects`].

use std::sync::Arc;

use super::{
    Effects, Flags, NameUse, SequenceName, Suspects,
    currval::CurrvalCall,
    databases::DatabaseClause,
    names::NameWatch,
    reads::ReadWatch,
    set_config::SetConfigCalls,
    token::SqlToken::{self, End, Quoted, Symbol, Text, Word},
};

const MAX_SETTING_NAME: usize = 256;
/// The scan descends into a DO block's body, and into the strings there that the block may execute.
const MAX_DEPTH: u8 = 2;

/// The language of a routine's body.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Language {
    Sql,
    PlPgSql,
    /// Any string in the body may be SQL that it runs.
    Other,
}

/// What a scan has found, before the suspects that it names are added.
#[derive(Default)]
pub struct Scanned {
    pub effects: Effects,
    pub names: Option<NameWatch>,
    /// The SQL has an UPDATE or ALTER, whose SET clause may follow in another string.
    may_take_set: bool,
}

impl Scanned {
    fn absorb(&mut self, other: Self) {
        self.effects.absorb_unbound(&other.effects);
        self.may_take_set |= other.may_take_set;
        match (&mut self.names, other.names) {
            (Some(names), Some(more)) => names.merge(more),
            (names, more) => *names = names.take().or(more),
        }
    }
}

/// The position within a statement, as far as it matters for the scan.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
enum Clause {
    #[default]
    Start,
    Other,
    Do,
    /// The statement is PL/pgSQL's RAISE. Its strings are only messages, so they are not scanned as code.
    Raise,
    Load,
    Update,
    Discard,
    Database(DatabaseClause),
    /// The scan has read CREATE, and perhaps TEMP.
    Create {
        is_temporary: bool,
    },
    /// The next token is the name of a prepared statement.
    Naming(NameUse),
    /// The scan has read `PREPARE TRANSACTION` or `DEALLOCATE PREPARE`. The next token shows whether the second word
    /// was a keyword or the statement's name.
    NamingOrKeyword(NameUse),
    /// A part of a setting's name comes next, after SET, RESET or a dot.
    SettingName,
    /// A part of a setting's name has been read. A dot continues the name.
    SettingEnd,
    SettingValue,
}

/// The previous token, for the few tokens whose meaning depends on the one that follows.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
enum Lookbehind {
    #[default]
    Other,
    InsertOrMerge,
    /// The token was INTO, after INSERT or MERGE or before a PL/pgSQL variable. It may still be that of a SELECT INTO
    /// that makes a table, so a TEMP that follows counts.
    Into,
    Dot,
    With,
    SetConfig,
    Currval,
    DotCurrval,
    /// These two start a name with Unicode escapes, as in `U&"d\0061ta"`.
    U,
    UAmpersand,
    /// The token names a function. Its flags are raised only if it turns out to be called.
    Function(Flags),
}

#[derive(Default)]
pub struct Classifier {
    pub effects: Effects,
    /// This is `None` if no name can matter.
    names: Option<NameWatch>,
    /// This is `None` unless the pool has replicas.
    reads: Option<ReadWatch>,
    /// The depth is 0 in the client's SQL, 1 in the body of a DO block or routine, and 2 in a string within that body.
    depth: u8,
    /// This is known only for a routine's body.
    language: Option<Language>,
    is_transcoded: bool,
    clause: Clause,
    previous: Lookbehind,
    setting: Vec<u8>,
    is_local: bool,
    calls: SetConfigCalls,
    currval: Option<Box<CurrvalCall>>,
    /// What the strings in a body hold. They count only if the body runs dynamic SQL.
    strings: Option<Box<Scanned>>,
    runs_strings: bool,
    may_take_set: bool,
    is_reset: bool,
}

impl Classifier {
    #[inline]
    pub fn new(is_transcoded: bool, suspects: Option<&Arc<Suspects>>) -> Self {
        let reads = suspects.filter(|suspects| suspects.judges_reads).map(|_| ReadWatch::default());
        Self { is_transcoded, names: suspects.cloned().map(NameWatch::for_suspects), reads, ..Self::default() }
    }

    pub fn for_body(language: Language, judges_reads: bool) -> Self {
        let (names, runs_strings) = (Some(NameWatch::default()), language == Language::Other);
        let reads = judges_reads.then(ReadWatch::default);
        Self { depth: 1, language: Some(language), names, reads, runs_strings, ..Self::default() }
    }

    /// Returns the classifier for a string that may be run as code.
    pub fn nested(&self) -> Self {
        Self {
            depth: self.depth + 1,
            is_transcoded: self.is_transcoded,
            names: self.names.as_ref().map(NameWatch::nested),
            reads: self.reads.map(|_| ReadWatch::for_string()),
            may_take_set: self.strings.as_ref().is_some_and(|strings| strings.may_take_set),
            ..Self::default()
        }
    }

    /// Whether a string that starts here may be run as code.
    pub fn may_run_text(&self) -> bool {
        self.depth < MAX_DEPTH && (self.clause == Clause::Do || self.depth > 0 && self.clause != Clause::Raise)
    }

    /// Adds the effects of a string that was scanned as code because [`may_run_text`](Self::may_run_text) was true.
    pub fn feed_code(&mut self, code: Scanned) {
        if self.depth == 0 { self.absorb(code) } else { self.strings.get_or_insert_default().absorb(code) }
    }

    fn absorb(&mut self, code: Scanned) {
        self.effects.absorb_unbound(&code.effects);
        self.names.iter_mut().zip(code.names).for_each(|(names, more)| names.merge(more));
    }

    #[inline]
    pub fn finish(mut self) -> Scanned {
        if self.runs_strings {
            self.raise(Flags::ANYTHING);
            self.strings.take().into_iter().for_each(|strings| self.absorb(*strings));
        }
        self.raise(self.reads.map(ReadWatch::finish).unwrap_or_default());
        // SELECT INTO fires the same event triggers as CREATE.
        if let Some(names) = self.names.as_mut().filter(|_| self.effects.flags.contains(Flags::TEMP)) {
            names.feed(Word(b"create"));
        }
        Scanned { effects: self.effects, names: self.names, may_take_set: self.may_take_set }
    }

    /// Whether the classifier would now ignore every symbol except a dot, so that the lexer may skip them.
    pub fn ignores_symbols(&self) -> bool {
        self.clause == Clause::Other
            && self.previous == Lookbehind::Other
            && self.calls.is_empty()
            && self.currval.is_none()
            && !self.names.as_ref().is_some_and(|names| names.needs_next_symbol() || self.reads.is_some())
    }

    pub fn feed(&mut self, token: SqlToken) {
        if !self.calls.is_empty() {
            self.calls.feed(token, self.is_transcoded, &mut self.effects);
        }
        if let Some(name) = self.currval.as_mut().and_then(|call| call.feed(token)) {
            name.add_to(&mut self.effects.sequences);
            self.currval = None;
        }
        if let Some(names) = &mut self.names {
            names.feed(token);
            self.reads.iter_mut().for_each(|reads| reads.feed(token));
        }
        if let (1.., Word(word)) = (self.depth, token) {
            self.watch_body(word);
        }
        let clause = self.advance(token);
        self.watch_for_words(token);
        self.clause = match token {
            End => Clause::Start,
            Word(b"begin" | b"then" | b"else" | b"loop") if self.depth > 0 => Clause::Start,
            // EXECUTE may also follow EXPLAIN or CREATE TABLE AS. In a DO block, it runs dynamic SQL instead.
            Word(b"execute") if self.depth == 0 && clause == Clause::Other => Clause::Naming(NameUse::Execute),
            // UPDATE may also follow WITH or PREPARE.
            Word(b"update") if clause == Clause::Other => Clause::Update,
            _ => clause,
        };
    }

    fn watch_body(&mut self, word: &[u8]) {
        match self.language {
            _ if self.depth > 1 => self.may_take_set |= matches!(word, b"update" | b"alter"),
            Some(_) => self.runs_strings |= word == b"execute",
            // A DO block may be in another language, with functions such as `spi_exec`.
            None => self.runs_strings |= word.windows(4).any(|part| part == b"exec"),
        }
    }

    fn watch_for_words(&mut self, token: SqlToken) {
        let previous = std::mem::replace(&mut self.previous, Lookbehind::Other);
        if previous == Lookbehind::DotCurrval && token != Symbol(b'(') {
            self.raise(Flags::READS_SEQUENCE);
            SequenceName::Unknown.add_to(&mut self.effects.sequences);
        }
        match (previous, token) {
            (Lookbehind::SetConfig, Symbol(b'(')) => self.calls.open(&mut self.effects),
            (Lookbehind::Function(flags), Symbol(b'(')) => self.raise(flags),
            (Lookbehind::Currval | Lookbehind::DotCurrval, Symbol(b'(')) => {
                self.raise(Flags::READS_SEQUENCE);
                self.currval = Some(Box::default());
            }
            (Lookbehind::U, Symbol(b'&')) => self.previous = Lookbehind::UAmpersand,
            // The lexer does not decode the name, so it may be that of any function.
            (Lookbehind::UAmpersand, Quoted(_)) => self.raise(Flags::ANYTHING),
            (Lookbehind::InsertOrMerge, Word(b"into")) => self.previous = Lookbehind::Into,
            (
                Lookbehind::Into,
                Word(b"temp" | b"temporary" | b"local" | b"global" | b"pg_temp") | Quoted(b"pg_temp"),
            ) => {
                self.raise(Flags::TEMP);
            }
            (_, Symbol(b'.')) => self.previous = Lookbehind::Dot,
            (_, Word(b"into")) if self.language == Some(Language::PlPgSql) => self.previous = Lookbehind::Into,
            (_, Word(b"pg_sequences")) => self.raise(Flags::LOCKS_SEQUENCE),
            // With pg_temp first in search_path, any new object is temporary.
            (_, Word(b"create" | b"into")) => self.raise(Flags::TEMP),
            (Lookbehind::With, Word(b"hold")) => self.raise(Flags::CURSOR),
            (_, Word(word) | Quoted(word)) => {
                self.previous = meaning_of(word);
                // `(1).f` calls `f(1)`.
                match (previous, self.previous) {
                    (Lookbehind::Dot, Lookbehind::Function(flags)) => self.raise(flags),
                    (Lookbehind::Dot, Lookbehind::Currval) => self.previous = Lookbehind::DotCurrval,
                    _ => {}
                }
            }
            _ => {}
        }
    }

    fn raise(&mut self, flags: Flags) {
        self.effects.flags |= flags;
    }

    fn advance(&mut self, token: SqlToken) -> Clause {
        match (self.clause, token) {
            (Clause::Other | Clause::Do | Clause::Raise, _) => return self.clause,
            (Clause::Start, Word(word)) => return self.start(word),
            (Clause::Start, Symbol(b'(')) => self.raise(Flags::PLANNABLE),
            // A LOAD outside a DO block needs no flag, because its command tag shows whether it worked.
            (Clause::Load, Text(_) | Symbol(b'%')) if self.depth > 0 => self.raise(Flags::TAINT),
            (Clause::Update, Word(b"pg_settings") | Quoted(b"pg_settings")) => {
                self.raise(Flags::SETS_ANY | Flags::LITERALS);
            }
            (Clause::Update, Word(b"only" | b"pg_catalog") | Quoted(b"pg_catalog") | Symbol(b'.')) => {
                return Clause::Update;
            }
            // A temporary table is common, and brings no code of its own.
            (Clause::Create { .. }, Word(b"global" | b"local")) => return self.clause,
            (Clause::Create { .. }, Word(b"temp" | b"temporary")) => return Clause::Create { is_temporary: true },
            (Clause::Create { is_temporary: true }, Word(b"table")) => {}
            (Clause::Create { .. }, Word(b"database")) => {
                // It is the template unless the statement names another.
                self.effects.add_database(b"template1");
                return Clause::Database(DatabaseClause::Name);
            }
            (Clause::Database(next), _) => {
                return next.advance(token, &mut self.effects).map_or(Clause::Other, Clause::Database);
            }
            // An index brings code only if it calls a suspect, and `names` sees to that.
            (Clause::Create { .. }, Word(b"index" | b"unique" | b"sequence" | b"role" | b"user")) => {}
            (Clause::Create { .. }, _) => self.raise(Flags::DDL),
            (Clause::Discard, Word(b"all")) => {
                self.raise(Flags::DEALLOCATES);
                self.effects.add_setting(b"session_authorization", false);
                self.effects.mark_reset(b"session_authorization");
                self.effects.mark_all_reset();
            }
            (Clause::Naming(usage) | Clause::NamingOrKeyword(usage), _) => return self.name_statement(usage, token),
            (Clause::SettingName | Clause::SettingEnd, _) => return self.name_setting(token),
            (Clause::SettingValue, Word(b"default" | b"local") | End) => self.effects.mark_reset(&self.setting),
            (Clause::SettingValue, Word(b"to") | Symbol(b'=')) => return Clause::SettingValue,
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
            b"copy" if self.depth == 0 => (Flags::COPIES, Clause::Other),
            b"lock" if self.depth == 0 => (Flags::PRECEDES_SNAPSHOT, Clause::Other),
            b"set" if self.may_take_set => return Clause::Other,
            b"set" | b"reset" => {
                self.setting.clear();
                (self.is_local, self.is_reset) = (false, word == b"reset");
                (Flags::empty(), Clause::SettingName)
            }
            b"do" => (Flags::SESSION_OBJECTS | Flags::SETS_ANY | Flags::RELEASES, Clause::Do),
            b"create" => (Flags::empty(), Clause::Create { is_temporary: false }),
            b"alter" => (Flags::DDL, Clause::Database(DatabaseClause::Keyword)),
            b"drop" => (Flags::RELEASES, Clause::Database(DatabaseClause::Keyword)),
            b"listen" => (Flags::LISTEN, Clause::Other),
            b"raise" if self.depth > 0 => (Flags::empty(), Clause::Raise),
            b"load" => (Flags::empty(), Clause::Load),
            b"prepare" => (Flags::empty(), Clause::Naming(NameUse::Prepare)),
            b"deallocate" => (deallocates | Flags::RELEASES, Clause::Naming(NameUse::Deallocate)),
            b"discard" => (Flags::RELEASES, Clause::Discard),
            b"unlisten" | b"close" | b"call" => (Flags::RELEASES, Clause::Other),
            _ => return Clause::Other,
        };
        self.raise(flags);
        clause
    }

    fn name_statement(&mut self, usage: NameUse, token: SqlToken) -> Clause {
        let is_first = self.clause == Clause::Naming(usage);
        let name: &[u8] = match (usage, token) {
            (NameUse::Prepare, Word(b"transaction")) | (NameUse::Deallocate, Word(b"prepare")) if is_first => {
                return Clause::NamingOrKeyword(usage);
            }
            (NameUse::Prepare, Text(_)) | (NameUse::Deallocate, Word(b"all")) => {
                return Clause::Other;
            }
            (NameUse::Prepare, _) if !is_first => b"transaction",
            (NameUse::Deallocate, End) if !is_first => b"prepare",
            (_, Word(name) | Quoted(name)) => name,
            _ => return Clause::Other,
        };
        if usage == NameUse::Prepare {
            self.raise(Flags::PREPARED);
        }
        self.effects.add_statement(usage, name);
        Clause::Other
    }

    fn name_setting(&mut self, token: SqlToken) -> Clause {
        match (self.clause, token) {
            (Clause::SettingName, Word(part) | Quoted(part)) if self.setting.len() < MAX_SETTING_NAME => {
                self.setting.extend_from_slice(part);
                Clause::SettingEnd
            }
            (Clause::SettingName, _) => {
                self.effects.add_unreadable_setting(self.is_local);
                Clause::Other
            }
            (_, Symbol(b'.')) => {
                self.setting.push(b'.');
                Clause::SettingName
            }
            _ => self.end_setting_name(token),
        }
    }

    /// Interprets the words read after SET or RESET. They are a setting's name, a scope such as LOCAL, or the start of
    /// a special form such as TIME ZONE.
    fn end_setting_name(&mut self, next: SqlToken) -> Clause {
        let words = std::mem::take(&mut self.setting);
        let name: &[u8] = match (&words[..], next) {
            (b"session", Word(b"authorization")) => b"session_authorization",
            (b"session", Word(b"characteristics")) => {
                self.effects.add_setting(b"default_transaction_isolation", self.is_local);
                self.effects.add_setting(b"default_transaction_read_only", self.is_local);
                b"default_transaction_deferrable"
            }
            (b"session" | b"local", Word(part) | Quoted(part)) => {
                self.is_local |= words == b"local";
                self.setting.extend_from_slice(part);
                return Clause::SettingEnd;
            }
            (b"local" | b"constraints", _) => return Clause::Other,
            (b"transaction", _) => {
                self.raise(Flags::PRECEDES_SNAPSHOT);
                return Clause::Other;
            }
            (b"all", _) => {
                self.effects.mark_all_reset();
                return Clause::Other;
            }
            (b"time", Word(b"zone")) => b"timezone",
            (b"xml", Word(b"option")) => b"xmloption",
            (b"names", _) => b"client_encoding",
            (b"schema", _) => b"search_path",
            // In dynamic SQL, a role's name is often all that is left to fill in.
            (b"role", End | Symbol(b'%')) if !self.is_reset => {
                self.effects.add_setting(b"role", self.is_local);
                return Clause::Other;
            }
            // The name cannot be read if it has Unicode escapes (`U&"..."`) or a placeholder of `format()`.
            (b"session", _) | (_, Symbol(b'&' | b'%')) => {
                self.effects.add_unreadable_setting(self.is_local);
                return Clause::Other;
            }
            (name, _) => name,
        };
        // Dynamic SQL may be joined from several strings, so the name may continue in the next string.
        let is_cut_short = self.depth > 1 && next == End && !self.is_reset;
        if is_cut_short || self.is_transcoded && !name.is_ascii() {
            self.effects.add_unreadable_setting(self.is_local);
        } else {
            self.effects.add_setting(name, self.is_local);
        }
        match next {
            _ if self.is_local => Clause::Other,
            Word(b"default") | End => {
                self.effects.mark_reset(name);
                Clause::Other
            }
            Word(b"to" | b"zone" | b"authorization") | Symbol(b'=') => {
                self.setting = name.to_vec();
                Clause::SettingValue
            }
            _ => Clause::Other,
        }
    }
}

fn meaning_of(word: &[u8]) -> Lookbehind {
    match word {
        b"insert" | b"merge" => Lookbehind::InsertOrMerge,
        b"with" => Lookbehind::With,
        b"u" => Lookbehind::U,
        b"set_config" => Lookbehind::SetConfig,
        b"currval" => Lookbehind::Currval,
        b"lastval" => Lookbehind::Function(Flags::READS_SEQUENCE),
        b"setval" | b"pg_sequence_last_value" => Lookbehind::Function(Flags::LOCKS_SEQUENCE),
        b"query_to_xml"
        | b"table_to_xml"
        | b"schema_to_xml"
        | b"database_to_xml"
        | b"ts_stat"
        | b"ts_rewrite"
        | b"query_to_xml_and_xmlschema"
        | b"table_to_xml_and_xmlschema"
        | b"schema_to_xml_and_xmlschema"
        | b"database_to_xml_and_xmlschema" => Lookbehind::Function(Flags::ANYTHING),
        b"setseed" | b"dblink_connect" | b"dblink_connect_u" => Lookbehind::Function(Flags::TAINT),
        b"pg_advisory_lock" | b"pg_advisory_lock_shared" | b"pg_try_advisory_lock" | b"pg_try_advisory_lock_shared" => {
            Lookbehind::Function(Flags::LOCK)
        }
        b"pg_advisory_unlock" | b"pg_advisory_unlock_shared" | b"pg_advisory_unlock_all" => {
            Lookbehind::Function(Flags::RELEASES)
        }
        _ => Lookbehind::Other,
    }
}

/// Whether the word can give a query or a write an effect, wherever it stands.
#[inline]
pub fn is_notable(word: &[u8]) -> bool {
    matches!(word, b"create" | b"execute" | b"hold" | b"into" | b"pg_sequences" | b"pg_settings")
        || matches!(word, b"temp" | b"temporary" | b"local" | b"global" | b"pg_temp")
        || matches!(meaning_of(word), Lookbehind::SetConfig | Lookbehind::Currval | Lookbehind::Function(_))
}
