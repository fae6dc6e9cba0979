//! Recognises the one kind of statement that is known to parse without asking a server.

const LONGEST: usize = 100;
const OPENINGS: [&str; 4] = ["begin transaction ", "begin work ", "begin ", "start transaction "];
const MODES: [&str; 8] = [
    "isolation level serializable ",
    "isolation level repeatable read ",
    "isolation level read committed ",
    "isolation level read uncommitted ",
    "read only ",
    "read write ",
    "deferrable ",
    "not deferrable ",
];

pub fn is_plain_begin(sql: &[u8]) -> bool {
    let Some(sql) = str::from_utf8(sql).ok().filter(|sql| sql.len() <= LONGEST) else { return false };
    let words = sql.trim_ascii_end().trim_end_matches(';').split_ascii_whitespace();
    let spaced: String = words.map(|word| word.to_ascii_lowercase() + " ").collect();
    let Some(mut rest) = OPENINGS.iter().find_map(|opening| spaced.strip_prefix(opening)) else { return false };
    while let Some(after) = MODES.iter().find_map(|mode| rest.strip_prefix(mode)) {
        rest = after;
    }
    rest.is_empty()
}
