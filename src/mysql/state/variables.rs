//! The system variables that follow their client. Setting any other pins the backend.
//!
//! Each of these can be read back, and has the same effect when it is set again on another connection.

use std::{
    fmt::Write,
    ops::{BitAnd, BitOr, BitOrAssign},
};

use super::Product;

#[derive(Clone, Copy, PartialEq)]
enum On {
    Both,
    MySql,
    MariaDb,
}

/// The sets in [`Variables`] depend on the order of the first seven.
const FOLLOWED: [(&str, On); 23] = [
    ("character_set_client", On::Both),
    ("character_set_results", On::Both),
    ("collation_connection", On::Both),
    ("sql_mode", On::Both),
    ("transaction_isolation", On::Both),
    ("transaction_read_only", On::Both),
    ("autocommit", On::Both),
    ("time_zone", On::Both),
    ("foreign_key_checks", On::Both),
    ("unique_checks", On::Both),
    ("group_concat_max_len", On::Both),
    ("sql_auto_is_null", On::Both),
    ("sql_quote_show_create", On::Both),
    ("sql_safe_updates", On::Both),
    ("sql_select_limit", On::Both),
    ("lock_wait_timeout", On::Both),
    ("innodb_lock_wait_timeout", On::Both),
    ("net_read_timeout", On::Both),
    ("net_write_timeout", On::Both),
    ("session_track_schema", On::Both),
    ("session_track_system_variables", On::Both),
    ("max_execution_time", On::MySql),
    ("max_statement_time", On::MariaDb),
];

/// A variable's value as the server shows it. `None` is NULL.
pub type Value = Option<Box<[u8]>>;

/// A set of the variables that follow their client.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Variables(u32);

impl Variables {
    pub const CHARACTER_SET_CLIENT: Self = Self(1);
    pub const COLLATION: Self = Self(1 << 2);
    pub const OF_CHARACTER_SET: Self = Self(0b111);
    pub const SQL_MODE: Self = Self(1 << 3);
    /// A prepared statement keeps the values that these had when it was prepared.
    pub const OF_STATEMENTS: Self = Self(0b1101);
    pub const OF_TRANSACTIONS: Self = Self(0b11 << 4);

    /// Returns the empty set for a variable that does not follow its client.
    pub fn named(name: &[u8]) -> Self {
        let name = match name {
            b"character_set_connection" => b"collation_connection",
            b"tx_isolation" => &b"transaction_isolation"[..],
            b"tx_read_only" => b"transaction_read_only",
            _ => name,
        };
        Self(FOLLOWED.iter().position(|(known, _)| known.as_bytes() == name).map_or(0, |index| 1 << index))
    }

    /// Returns all that this product has.
    pub fn of(product: Product) -> Self {
        let own = if product == Product::MySql { On::MySql } else { On::MariaDb };
        let present = FOLLOWED.iter().enumerate().filter(|(_, (_, on))| [On::Both, own].contains(on));
        Self(present.map(|(index, _)| 1 << index).sum())
    }

    #[inline]
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn contains(self, other: Self) -> bool {
        self & other == other
    }

    /// Lists each variable as a set of one.
    pub fn each(self) -> impl Iterator<Item = Self> {
        (0..FOLLOWED.len()).map(|index| Self(1 << index)).filter(move |one| self.contains(*one))
    }

    /// Returns the name of the first variable in the set.
    pub fn name(self, product: Product) -> String {
        let name = FOLLOWED.get(self.0.trailing_zeros() as usize).map_or("", |(name, _)| name);
        if product == Product::OldMariaDb { name.replace("transaction_", "tx_") } else { name.to_owned() }
    }
}

impl BitOr for Variables {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitOrAssign for Variables {
    fn bitor_assign(&mut self, other: Self) {
        self.0 |= other.0;
    }
}

impl BitAnd for Variables {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

/// Returns SQL for a value. Text is in hexadecimal, which means the same in every `sql_mode` and character set.
pub fn literal(value: Option<&[u8]>) -> String {
    let Some(value) = value else { return "NULL".to_owned() };
    let is_number = |text: &&str| {
        text.bytes().all(|byte| byte.is_ascii_digit() || b"-.".contains(&byte)) && text.parse::<f64>().is_ok()
    };
    str::from_utf8(value).ok().filter(is_number).map(str::to_owned).unwrap_or_else(|| {
        let hex = value.iter().fold(String::new(), |mut hex, byte| {
            write!(hex, "{byte:02x}").ok();
            hex
        });
        format!("_utf8mb4 x'{hex}'")
    })
}

/// MariaDB shows a boolean as text in some places, and as a number in others.
pub fn is_on(value: &Value) -> bool {
    !matches!(value.as_deref(), None | Some(b"" | b"0" | b"OFF"))
}
