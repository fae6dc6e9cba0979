//! Values as the server shows them, and the SQL that gives them again in any `sql_mode` and character set.

use mysql_common::constants::ColumnType;

/// The name of a variable, a table or the like.
pub type Name = Box<str>;
/// `None` is NULL.
pub type Value = Option<Box<[u8]>>;

const NULL: &str = "NULL";

/// The value of a user variable.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TypedValue {
    pub sql: Box<str>,
    /// SQL for a small value of the same type.
    pub sample: Box<str>,
}

impl TypedValue {
    /// `names` are those of its character set and its collation. Returns `None` if the server has shown nonsense.
    pub fn new(kind: ColumnType, is_unsigned: bool, value: Option<&[u8]>, names: [&str; 2]) -> Option<Self> {
        let is_plain = |text: &&str| text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.+-".contains(&byte));
        let [character_set, collation] = [Some(names[0]).filter(is_plain)?, Some(names[1]).filter(is_plain)?];
        let sql_for = |value: &[u8]| {
            let digits = || str::from_utf8(value).ok().filter(is_plain);
            Some(match (kind, value) {
                (ColumnType::MYSQL_TYPE_NEWDECIMAL, _) if value.contains(&b'.') => digits()?.to_owned(),
                (ColumnType::MYSQL_TYPE_NEWDECIMAL, _) => format!("CAST({} AS DECIMAL(65))", digits()?),
                (ColumnType::MYSQL_TYPE_DOUBLE, _) if value.contains(&b'e') => digits()?.to_owned(),
                (ColumnType::MYSQL_TYPE_DOUBLE, _) => format!("{}e0", digits()?),
                _ if kind.is_numeric_type() => {
                    format!("CAST({} AS {})", digits()?, if is_unsigned { "UNSIGNED" } else { "SIGNED" })
                }
                (ColumnType::MYSQL_TYPE_GEOMETRY, [a, b, c, d, shape @ ..]) => {
                    format!("ST_GeomFromWKB(x'{}', {})", hex(shape), u32::from_le_bytes([*a, *b, *c, *d]))
                }
                _ => format!("_{character_set} x'{}' COLLATE `{collation}`", hex(value)),
            })
        };
        let sample = sql_for(if kind.is_numeric_type() { b"0" } else { b"" })?.into();
        Some(Self { sql: value.map_or(Some(NULL.to_owned()), sql_for)?.into(), sample })
    }

    /// Returns the nearest that a SET comes to a variable that was never set.
    pub fn cleared() -> Self {
        Self { sql: NULL.into(), sample: "_binary x''".into() }
    }

    /// A variable that is set to NULL keeps the type that it had.
    pub fn assignment(&self, name: &str) -> String {
        let (name, Self { sql, sample }) = (quote(name), self);
        if **sql == *NULL { format!("@{name} = {sample}, @{name} = NULL") } else { format!("@{name} = {sql}") }
    }
}

fn hex(bytes: &[u8]) -> String {
    let digits = bytes.iter().flat_map(|byte| [byte >> 4, byte & 15]);
    digits.filter_map(|digit| char::from_digit(digit.into(), 16)).collect()
}

pub fn text_literal(text: &[u8]) -> String {
    format!("_utf8mb4 x'{}'", hex(text))
}

/// Returns SQL for a system variable's value. A numeric variable takes no text.
pub fn literal(value: Option<&[u8]>) -> String {
    let Some(value) = value else { return NULL.to_owned() };
    let is_number = |text: &&str| {
        text.bytes().all(|byte| byte.is_ascii_digit() || b"-.".contains(&byte)) && text.parse::<f64>().is_ok()
    };
    str::from_utf8(value).ok().filter(is_number).map_or_else(|| text_literal(value), str::to_owned)
}

pub fn quote(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}

pub fn number<T: std::str::FromStr>(value: &Value) -> Option<T> {
    str::from_utf8(value.as_deref()?).ok()?.parse().ok()
}

/// MariaDB shows a boolean as text in some places, and as a number in others.
pub fn is_on(value: &Value) -> bool {
    !matches!(value.as_deref(), None | Some(b"" | b"0" | b"OFF"))
}
