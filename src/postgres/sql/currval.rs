//! Reads which sequence a call of `currval` asks about.

use super::{Name, token::SqlToken};

const MAX_SEQUENCES: usize = 16;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum SequenceName {
    Literal(Name),
    /// A table and a column, as `pg_get_serial_sequence` takes them.
    OfColumn(Name, Name),
    Parameter(u16),
    Unknown,
}

impl SequenceName {
    pub fn add_to(self, names: &mut Vec<Self>) {
        let name = if names.len() < MAX_SEQUENCES { self } else { Self::Unknown };
        if !names.contains(&name) {
            names.push(name);
        }
    }
}

/// The argument of a call whose closing parenthesis has not been read yet.
#[derive(Default)]
pub struct CurrvalCall {
    name: Option<SequenceName>,
    is_of_column: bool,
    parentheses: usize,
}

impl CurrvalCall {
    /// Returns the name once the call has ended, or has turned out to be too complex to read.
    pub fn feed(&mut self, token: SqlToken) -> Option<SequenceName> {
        match (token, &self.name) {
            (SqlToken::Symbol(b')'), _) if self.parentheses == 0 => {
                let is_whole = |name: &SequenceName| self.is_of_column == matches!(name, SequenceName::OfColumn(..));
                return Some(self.name.take().filter(is_whole).unwrap_or(SequenceName::Unknown));
            }
            (SqlToken::Symbol(b')'), _) => self.parentheses -= 1,
            (SqlToken::Symbol(b'('), _) => self.parentheses += 1,
            (SqlToken::Symbol(b':' | b'.' | b','), _) => {}
            (SqlToken::Word(b"cast" | b"as" | b"pg_catalog" | b"regclass" | b"text" | b"varchar"), _) => {}
            (SqlToken::Word(b"pg_get_serial_sequence"), None) => self.is_of_column = true,
            (SqlToken::Text(Some(text)), None) => self.name = Some(SequenceName::Literal(text.into())),
            (SqlToken::Text(Some(column)), Some(SequenceName::Literal(table))) => {
                self.name = Some(SequenceName::OfColumn(table.clone(), column.into()));
            }
            (SqlToken::Parameter(number), None) => self.name = Some(SequenceName::Parameter(number)),
            _ => return Some(SequenceName::Unknown),
        }
        None
    }
}
