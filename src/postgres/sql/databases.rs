//! Finds the databases that DROP, ALTER and CREATE DATABASE name, since no other session may be connected to them.

use super::{
    Effects,
    token::SqlToken::{self, Quoted, Symbol, Text, Word},
};

/// Which token of such a statement comes next.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DatabaseClause {
    /// The word DATABASE, after DROP or ALTER.
    Keyword,
    /// A database's name, or the words and signs that may stand before one.
    Name,
    /// What follows a name.
    Options,
}

impl DatabaseClause {
    /// Returns `None` once the statement can name no more.
    pub fn advance(self, token: SqlToken, effects: &mut Effects) -> Option<Self> {
        match (self, token) {
            (Self::Keyword, Word(b"database")) => Some(Self::Name),
            (Self::Keyword, _) => None,
            (Self::Name, Word(b"if" | b"exists" | b"to") | Symbol(b'=')) => Some(Self::Name),
            (Self::Name, Word(name) | Quoted(name) | Text(Some(name))) => {
                effects.add_database(name);
                Some(Self::Options)
            }
            (_, Word(b"template" | b"rename")) => Some(Self::Name),
            _ => Some(Self::Options),
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::postgres::sql::{Dialect, scan};

    #[test]
    fn each_spelling_gives_its_names() {
        for (sql, names) in [
            ("DROP DATABASE Shop", "shop"),
            ("drop /* x */ database if exists \"A \"\"b\" with (force)", "A \"b"),
            ("ALTER DATABASE a RENAME TO b; DROP TABLE c", "a b"),
            ("CREATE DATABASE a WITH OWNER = o TEMPLATE = 'T'", "template1 a T"),
            ("CREATE DATABASE a ENCODING 'UTF8' TEMPLATE \"t\"", "template1 a t"),
            ("DROP TABLE database; SELECT 'drop database a', template b", ""),
        ] {
            let found = scan(sql.as_bytes(), Dialect::default()).databases;
            assert_eq!(String::from_utf8_lossy(&found.join(&b' ')), names, "{sql}");
        }
    }
}
