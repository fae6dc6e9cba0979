//! The wire protocols that a pool can speak.

use crate::{credentials::Syntax, mysql::MYSQL, postgres::LIBPQ};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Protocol {
    Postgres,
    /// MariaDB speaks this too.
    Mysql,
}

impl Protocol {
    /// A connection string with no scheme is libpq's.
    pub(super) fn of_url(url: &str) -> Self {
        // A JDBC URL is refused, and its error should name the right scheme.
        if MYSQL.has_scheme_of(url.trim_start_matches("jdbc:")) { Self::Mysql } else { Self::Postgres }
    }

    pub(super) fn syntax(self) -> &'static Syntax {
        match self {
            Self::Postgres => LIBPQ,
            Self::Mysql => MYSQL,
        }
    }
}
