//! What a server gives a session that has set nothing.

use std::collections::BTreeMap;

use mysql_common::collations::{Collation, CollationId};

use super::{Name, Value};
use crate::mysql::{
    sql::{Dialect, Encoding},
    wire::Status,
};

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
    /// The common variables, those that the pool or `init_connect` sets, and others once they have been needed.
    pub values: BTreeMap<Name, Value>,
    /// What SET ROLE takes for the roles that a session starts with.
    pub role: Name,
    /// The server's `max_prepared_stmt_count`.
    pub max_statements: usize,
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

    /// Returns the defaults of which a greeting tells.
    pub fn new(version: &str, collation: u8, status: Status) -> Self {
        let (product, (values, role, collations)) = (Product::of_version(version), Default::default());
        Self { version: version.to_owned(), collation, product, status, values, role, max_statements: 0, collations }
    }

    /// Returns a collation that both the server and leasepool know, and in which a client can write SQL.
    pub fn collation(&self, id: u16) -> Option<Collation<'static>> {
        let is_usable = |known: &Collation| !["ucs2", "utf16", "utf16le", "utf32"].contains(&known.charset());
        let is_known = CollationId::from(id) != CollationId::UNKNOWN_COLLATION_ID && self.collations.contains(&id);
        is_known.then(|| Collation::resolve(id.into())).filter(is_usable)
    }

    /// Returns how the server reads SQL in this `sql_mode`.
    pub fn dialect(&self, modes: &[u8], encoding: Encoding) -> Dialect {
        let version = Self::release(&self.version).iter().fold(0, |number, part| number * 100 + part.min(&99));
        Dialect { encoding, is_mariadb: self.product != Product::MySql, version, ..Dialect::default() }
            .with_modes(modes)
    }
}
