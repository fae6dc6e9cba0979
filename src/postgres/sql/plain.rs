//! Recognises the few statements whose answer is known without asking a server.

use crate::frontend::Words;

const MAX_LENGTH: usize = 200;
const ISOLATION_LEVELS: [&str; 4] = [
    " ISOLATION LEVEL SERIALIZABLE",
    " ISOLATION LEVEL REPEATABLE READ",
    " ISOLATION LEVEL READ COMMITTED",
    " ISOLATION LEVEL READ UNCOMMITTED",
];
/// A BEGIN takes at most one mode of each kind. A standby refuses the first mode of the first two kinds.
const MODES: [&[&str]; 3] = [&ISOLATION_LEVELS, &[" READ WRITE", " READ ONLY"], &[" DEFERRABLE", " NOT DEFERRABLE"]];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Plain {
    /// There is no statement at all, as in a driver's ping.
    Empty,
    Begin(Begin),
    Commit,
    Rollback,
    DeallocateAll,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Begin {
    /// It is spelled START TRANSACTION, which is then its command tag too.
    pub is_start: bool,
    /// An index into each list of [`MODES`].
    modes: [Option<u8>; 3],
}

impl Plain {
    /// `sql` has no NUL at its end.
    #[inline]
    pub fn of(sql: &[u8]) -> Option<Self> {
        // Nearly all SQL starts with one of these, so it is turned away first.
        match sql.first_chunk().map(|start: &[u8; 2]| start.map(|letter| letter | 0x20)).as_ref() {
            Some(b"se" | b"in" | b"up" | b"wi") => None,
            _ => (sql.len() <= MAX_LENGTH && sql.is_ascii()).then(|| Self::parse(sql))?,
        }
    }

    fn parse(sql: &[u8]) -> Option<Self> {
        let mut words = Words(without_leading_comments(sql)?);
        let mut take_verb = |verbs: &[&str]| {
            let is_taken = verbs.iter().any(|verb| words.take(verb));
            if is_taken && !words.take("WORK") {
                words.take("TRANSACTION");
            }
            is_taken
        };
        let plain = if take_verb(&["BEGIN"]) {
            Self::Begin(Begin::parse(false, &mut words)?)
        } else if take_verb(&["COMMIT", "END"]) {
            Self::Commit
        } else if take_verb(&["ROLLBACK", "ABORT"]) {
            Self::Rollback
        } else if words.take("START TRANSACTION") {
            Self::Begin(Begin::parse(true, &mut words)?)
        } else if words.take("DEALLOCATE ALL") {
            Self::DeallocateAll
        } else {
            Self::Empty
        };
        words.is_at_end().then_some(plain)
    }

    pub fn is_end(self) -> bool {
        matches!(self, Self::Commit | Self::Rollback)
    }
}

impl Begin {
    fn parse(is_start: bool, words: &mut Words) -> Option<Self> {
        let mut begin = Self { is_start, ..Self::default() };
        while !words.is_at_end() {
            if begin.modes != [None; 3] {
                words.take(",");
            }
            let mut take = |kind: usize| Some((kind, MODES[kind].iter().position(|mode| words.take(&mode[1..]))?));
            let (kind, index) = (0..MODES.len()).find_map(&mut take)?;
            if begin.modes[kind].replace(index as u8).is_some() {
                return None;
            }
        }
        Some(begin)
    }

    /// Returns the pieces of its SQL.
    pub fn sql(self) -> [&'static [u8]; 4] {
        let mode = |kind: usize| self.modes[kind].map_or("", |index| MODES[kind][usize::from(index)]).as_bytes();
        [b"BEGIN", mode(0), mode(1), mode(2)]
    }

    /// This is `None` if the session's default decides.
    pub fn is_read_only(self) -> Option<bool> {
        self.modes[1].map(|index| index == 1)
    }

    /// This is `None` if the session's default decides.
    pub fn is_serializable(self) -> Option<bool> {
        self.modes[0].map(|index| index == 0)
    }

    /// Returns the error that a standby gives for it, if any.
    pub fn error_on_standby(self) -> Option<&'static str> {
        match self.modes {
            [Some(0), ..] => Some("cannot use serializable mode in a hot standby"),
            [_, Some(0), _] => Some("cannot set transaction read-write mode during recovery"),
            _ => None,
        }
    }
}

/// Returns `None` for a comment that has no end, or has another inside it.
fn without_leading_comments(mut sql: &[u8]) -> Option<&[u8]> {
    loop {
        sql = match sql.trim_ascii_start() {
            [b'-', b'-', rest @ ..] => &rest[memchr::memchr2(b'\n', b'\r', rest).unwrap_or(rest.len())..],
            [b'/', b'*', rest @ ..] => {
                let slash = memchr::memchr(b'/', rest).filter(|slash| rest[..*slash].ends_with(b"*"))?;
                &rest[slash + 1..]
            }
            rest => return Some(rest),
        };
    }
}

/// Whether the SQL starts with a query or a write, which the server always refuses in a failed transaction.
pub fn starts_with_query(sql: &[u8]) -> bool {
    ["SELECT", "INSERT", "UPDATE", "DELETE", "WITH"].iter().any(|verb| Words(sql).take(verb))
}
