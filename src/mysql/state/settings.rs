//! A session's database, character set and system variables.

use mysql_common::collations::{Collation, CollationId};

use super::{Defaults, Value, Variables, literal};
use crate::{
    frontend::fingerprint,
    mysql::sql::{Dialect, DoubleByte},
};

/// Backends log in with `utf8mb4_general_ci`, which every server has.
pub const LOGIN_COLLATION: u16 = 45;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Database {
    None,
    OfPool,
    /// The name is in UTF-8.
    Other(Box<[u8]>),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Settings {
    pub database: Database,
    /// The collation of the login, which holds until a character set is set.
    pub collation: u16,
    /// The login asked for `IGNORE_SPACE`, which holds until `sql_mode` is set.
    pub ignores_space: bool,
    /// The variables that have been set, in order.
    values: Vec<(Variables, Value)>,
}

impl Settings {
    pub fn new(database: Database, collation: u16, ignores_space: bool) -> Self {
        Self { database, collation, ignores_space, values: Vec::new() }
    }

    fn get(&self, variable: Variables) -> Option<&Value> {
        self.values.iter().find(|(known, _)| *known == variable).map(|(_, value)| value)
    }

    pub fn set(&mut self, variable: Variables, value: Value) {
        match self.values.binary_search_by_key(&variable, |(known, _)| *known) {
            Ok(index) => self.values[index].1 = value,
            Err(index) => self.values.insert(index, (variable, value)),
        }
    }

    /// Whether the two differ in nothing but their databases.
    #[inline]
    pub fn has_variables_of(&self, other: &Self) -> bool {
        (self.collation, self.ignores_space, &self.values) == (other.collation, other.ignores_space, &other.values)
    }

    /// Returns the SQL for a variable's value in this session.
    fn sql_for(&self, variable: Variables, defaults: &Defaults) -> String {
        match self.get(variable) {
            Some(value) => literal(value.as_deref()),
            None if Variables::OF_CHARACTER_SET.contains(variable) => {
                let id = CollationId::from(self.collation);
                match variable {
                    // A server takes a collation that it does not know as its own default.
                    _ if id == CollationId::UNKNOWN_COLLATION_ID || !defaults.collations.contains(&self.collation) => {
                        "DEFAULT".to_owned()
                    }
                    Variables::COLLATION => self.collation.to_string(),
                    _ => literal(Some(Collation::resolve(id).charset().as_bytes())),
                }
            }
            None if variable == Variables::SQL_MODE && self.ignores_space => {
                literal(Some(&[defaults.value(variable).unwrap_or_default(), b",IGNORE_SPACE"].concat()))
            }
            None => literal(defaults.value(variable)),
        }
    }

    /// Returns the SET that gives a session with these settings the variables of `wanted`, if any differ.
    pub fn sql_to_reach(&self, wanted: &Self, defaults: &Defaults) -> Option<String> {
        let assignment = |variable: Variables| {
            let value = wanted.sql_for(variable, defaults);
            (value != self.sql_for(variable, defaults))
                .then(|| format!("@@SESSION.{} = {value}", variable.name(defaults.product)))
        };
        let assignments: Vec<_> = Variables::of(defaults.product).each().filter_map(assignment).collect();
        (!assignments.is_empty()).then(|| format!("SET {}", assignments.join(", ")))
    }

    /// Returns these settings, but with what a statement has kept from the settings of its prepare.
    pub fn for_statement(&self, at_prepare: &Self) -> Self {
        let mut values = self.values.clone();
        values.retain(|(variable, _)| !Variables::OF_STATEMENTS.contains(*variable));
        values.extend(at_prepare.of_statements().cloned());
        values.sort_unstable();
        Self { values, ..at_prepare.clone() }
    }

    fn of_statements(&self) -> impl Iterator<Item = &(Variables, Value)> {
        self.values.iter().filter(|(variable, _)| Variables::OF_STATEMENTS.contains(*variable))
    }

    /// Statements with the same key can stand in for each other.
    pub fn statement_key(&self, text: u128) -> u128 {
        let values: Vec<_> = self.of_statements().collect();
        let context = format!("{:?}", (&self.database, self.collation, self.ignores_space, values));
        fingerprint([&text.to_le_bytes()[..], context.as_bytes()])
    }

    pub fn dialect(&self, defaults: &Defaults) -> Dialect {
        let modes = self.get(Variables::SQL_MODE).map_or(defaults.value(Variables::SQL_MODE), |set| set.as_deref());
        let has_mode = |mode: &[u8]| modes.unwrap_or_default().split(|byte| *byte == b',').any(|set| set == mode);
        let of_login = Collation::resolve(CollationId::from(self.collation));
        let set = self.get(Variables::CHARACTER_SET_CLIENT).and_then(|set| set.as_deref());
        let double_byte = match set.unwrap_or(of_login.charset().as_bytes()) {
            b"sjis" | b"cp932" => DoubleByte::ShiftJis,
            b"gbk" | b"gb18030" | b"big5" => DoubleByte::Chinese,
            _ => DoubleByte::No,
        };
        Dialect {
            no_backslash_escapes: has_mode(b"NO_BACKSLASH_ESCAPES"),
            ansi_quotes: has_mode(b"ANSI_QUOTES"),
            double_byte,
        }
    }
}
