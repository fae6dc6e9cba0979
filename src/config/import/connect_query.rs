//! Turns a `connect_query` of plain SETs into settings, which cost a new backend no round trip.

use toml::Table;

use super::put;
use crate::text::unquote;

/// Returns `None` if the query may do anything else.
pub fn as_settings(sql: &str) -> Option<Table> {
    let (mut settings, is_simple) = (Table::new(), !["--", "/*", "$", "\\"].iter().any(|marker| sql.contains(marker)));
    (is_simple && sql.split(';').all(|statement| apply_set_statement(statement, &mut settings))).then_some(settings)
}

/// Adds the effect of a plain SET to `settings`. Returns false for a statement that may do anything else.
fn apply_set_statement(statement: &str, settings: &mut Table) -> bool {
    let spaced = statement.replacen('=', " = ", 1);
    let words: Vec<_> = spaced.split_whitespace().collect();
    let is = |word: &str, keyword: &str| word.eq_ignore_ascii_case(keyword);
    let (name, value) = match words[..] {
        [] => return true,
        [select, number] if is(select, "select") => return number.parse::<i64>().is_ok(),
        [set, role, value] if is(set, "set") && is(role, "role") => (role, value.to_owned()),
        [set, time, zone, value] if is(set, "set") && is(time, "time") && is(zone, "zone") => {
            ("timezone", value.to_owned())
        }
        [set, name, to, _, ..] if is(set, "set") && (to == "=" || is(to, "to")) => (name, words[3..].join(" ")),
        _ => return false,
    };
    let is_plain =
        |text: &str| text.bytes().all(|byte| byte == b'_' || byte.is_ascii_lowercase() || byte.is_ascii_digit());
    let value = match unquote(&value, '\'').or(unquote(&value, '"')) {
        Some((text, "")) if !text.contains([' ', ',', '=']) && (is_plain(&text) || !is(name, "search_path")) => text,
        // The server folds unquoted words to lower case.
        None if !value.contains(['\'', '"']) && !["default", "local", "none"].iter().any(|word| is(&value, word)) => {
            value.to_lowercase()
        }
        _ => return false,
    };
    put(settings, &name.to_lowercase(), value);
    // The server ignores `session_authorization` among the settings of a login.
    is_plain(&name.to_lowercase().replace('.', "")) && !is(name, "session_authorization")
}
