//! The wire protocols that a pool can speak.

use crate::{credentials::Syntax, mysql::MYSQL, postgres::LIBPQ};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Protocol {
    Postgres,
    /// MariaDB speaks this too.
    Mysql,
}

impl Protocol {
    /// A connection string with no scheme is libpq's.
    pub(super) fn of_url(url: &str) -> Self {
        if MYSQL.has_scheme_of(url) { Self::Mysql } else { Self::Postgres }
    }

    pub(super) fn syntax(self) -> &'static Syntax {
        match self {
            Self::Postgres => LIBPQ,
            Self::Mysql => MYSQL,
        }
    }
}
