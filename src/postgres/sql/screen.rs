//! Clears most SQL in one quick pass, so that it needs no full scan.
//!
//! The pass knows nothing of strings or comments. It takes every run of letters for a word, wherever that stands, so it
//! may find a word that the lexer would not, but it cannot miss one.

use super::classifier::is_notable;

/// No notable word is longer.
const MAX_WORD: usize = 32;
/// The lower case of each byte that a word can have, or zero. A `$` parts words here, since it may end a string.
static LETTERS: [u8; 256] = {
    let (mut letters, mut index) = ([0; 256], 0);
    while index < 256 {
        let byte = index as u8;
        if byte.is_ascii_alphanumeric() || byte == b'_' || !byte.is_ascii() {
            letters[index] = byte.to_ascii_lowercase();
        }
        index += 1;
    }
    letters
};

/// Whether the SQL is one query or write in which a full scan would find nothing else, unless it names a suspect.
#[inline]
pub fn is_ordinary_query(sql: &[u8]) -> bool {
    let Some(mut rest) = after_verb(sql.trim_ascii_start()) else { return false };
    let mut word = [0; MAX_WORD];
    while let [byte, after @ ..] = rest {
        match byte {
            b';' => return after.iter().all(|byte| byte.is_ascii_whitespace() || *byte == 0),
            // It may be part of a name with Unicode escapes.
            b'&' => return false,
            _ if LETTERS[usize::from(*byte)] <= b'9' => rest = after,
            _ => {
                let mut length = 0;
                while let Some(letter @ 1..) = rest.get(length).map(|byte| LETTERS[usize::from(*byte)]) {
                    word[length % MAX_WORD] = letter;
                    length += 1;
                }
                if word.get(..length).is_some_and(is_notable) {
                    return false;
                }
                rest = &rest[length..];
            }
        }
    }
    true
}

#[inline]
fn after_verb(sql: &[u8]) -> Option<&[u8]> {
    let after = |verb: &[u8]| {
        let (start, rest) = sql.split_at_checked(verb.len())?;
        (start.eq_ignore_ascii_case(verb) && rest.first()?.is_ascii_whitespace()).then_some(rest)
    };
    after(b"select")
        .or_else(|| after(b"insert into"))
        .or_else(|| after(b"update"))
        .or_else(|| after(b"delete"))
        .or_else(|| after(b"with"))
}
