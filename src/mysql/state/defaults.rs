//! What a server gives a session that has set nothing.

use super::{Value, Variables};
use crate::mysql::wire::Status;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Product {
    MySql,
    MariaDb,
    /// MariaDB before 11.1, which has other names for some variables.
    OldMariaDb,
}

#[derive(Debug, Clone)]
pub struct Defaults {
    /// The version and the collation in the server's greeting.
    pub version: String,
    pub collation: u8,
    pub product: Product,
    pub status: Status,
    /// The value of each variable that follows its client.
    pub values: Vec<(Variables, Value)>,
    /// The collations that the server knows, by their numbers.
    pub collations: Vec<u16>,
}

impl Product {
    pub fn of_version(version: &str) -> Self {
        match version.contains("MariaDB") {
            false => Self::MySql,
            true if Defaults::release(version) < [11, 1, 0] => Self::OldMariaDb,
            true => Self::MariaDb,
        }
    }
}

impl Defaults {
    /// Returns the numbers in a version. MariaDB 10 puts `5.5.5-` before its own, for the sake of old clients.
    pub fn release(version: &str) -> [u32; 3] {
        let mut parts = version.trim_start_matches("5.5.5-").split(['.', '-']);
        [(); 3].map(|()| parts.next().and_then(|part| part.parse().ok()).unwrap_or(0))
    }

    pub fn value(&self, variable: Variables) -> Option<&[u8]> {
        self.values.iter().find(|(known, _)| *known == variable)?.1.as_deref()
    }
}
