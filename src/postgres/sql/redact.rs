//! Makes SQL safe to log: each literal becomes `?`, and comments are removed.

use super::lexer::{Dialect, LexerState, Scanner};

/// Returns `sql` without its literals and comments. No literal shows, even if `sql` is cut off in the middle of one.
pub fn redact(sql: &[u8], dialect: Dialect) -> String {
    let (mut scanner, mut shown) = (Scanner::new(dialect, None), Vec::new());
    let (mut is_in_number, mut tag_start) = (false, 0);
    for &byte in sql.iter().take_while(|byte| **byte != 0) {
        let before = scanner.state;
        scanner.feed(&[byte]);
        is_in_number &= byte.is_ascii_alphanumeric() || matches!(byte, b'.' | b'_');
        match (before, scanner.state) {
            (LexerState::Dash, LexerState::LineComment) | (LexerState::Slash, LexerState::Comment { .. }) => {
                shown.pop();
                push_space(&mut shown);
            }
            (LexerState::LineComment | LexerState::Comment { .. }, _) => {}
            (LexerState::Text | LexerState::Escape | LexerState::DollarText | LexerState::ClosingTag(_), _) => {}
            (LexerState::AfterText, LexerState::Text) => {}
            (LexerState::OpeningTag, LexerState::DollarText) => {
                shown.truncate(tag_start);
                shown.push(b'?');
            }
            (_, LexerState::Text) => shown.push(b'?'),
            _ if is_in_number => {}
            (_, LexerState::Between) if byte.is_ascii_digit() => {
                is_in_number = true;
                shown.push(b'?');
            }
            _ if byte.is_ascii_whitespace() => push_space(&mut shown),
            (_, after) => {
                if after == LexerState::OpeningTag && before != after {
                    tag_start = shown.len();
                }
                shown.push(byte);
            }
        }
    }
    String::from_utf8_lossy(shown.trim_ascii()).into_owned()
}

fn push_space(shown: &mut Vec<u8>) {
    if shown.last() != Some(&b' ') {
        shown.push(b' ');
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_literal_or_comment_survives_wherever_the_text_is_cut() {
        for (sql, shown) in [
            (
                "UPDATE t1 SET a = 'zz''zz', \"b 2\" = -77.7e7\n  WHERE c = $1",
                "UPDATE t1 SET a = ?, \"b 2\" = -? WHERE c = $1",
            ),
            (r"SELECT E'zz\'zz', 'zz\', x'77', 0x77, 7_777, .77", "SELECT E?, ?, x?, ?, ?, .?"),
            ("DO $body$ zz $b$ 'zz $body$; SELECT $$zz$$||'zz'", "DO ?; SELECT ?||?"),
            ("SELECT /* zz /* zz */ zz */ a -- zz\n, a/7, a-7", "SELECT a , a/?, a-?"),
            ("SELECT E'zz'\n'zz\\'zz'", "SELECT E? ?"),
        ] {
            assert_eq!(redact(sql.as_bytes(), Dialect::default()), shown);
            for end in 0..sql.len() {
                let cut = redact(&sql.as_bytes()[..end], Dialect::default());
                assert!(!cut.contains(['z', '7']), "{cut}");
            }
        }
        let escaping = Dialect { backslash_escapes: true, ..Dialect::default() };
        assert_eq!(redact(br"SELECT 'zz\'zz', a", escaping), "SELECT ?, a");
    }
}
