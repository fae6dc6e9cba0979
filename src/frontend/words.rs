//! Matches short, fixed statements such as BEGIN, word by word and without allocating.

/// The rest of a statement that is being matched.
#[derive(Debug, Clone, Copy)]
pub struct Words<'a>(pub &'a [u8]);

impl Words<'_> {
    /// Moves past `phrase`, if that comes next in any case and with any white space. Returns whether it did.
    #[inline]
    pub fn take(&mut self, phrase: &str) -> bool {
        let mut rest = self.0;
        for word in phrase.as_bytes().split(|byte| *byte == b' ') {
            match rest.trim_ascii_start().split_at_checked(word.len()) {
                Some((found, after)) if found.eq_ignore_ascii_case(word) && ends_word(word, after) => rest = after,
                _ => return false,
            }
        }
        self.0 = rest;
        true
    }

    /// Whether nothing but white space and perhaps one semicolon is left.
    #[inline]
    pub fn is_at_end(self) -> bool {
        matches!(self.0.trim_ascii(), b"" | b";")
    }
}

fn ends_word(word: &[u8], after: &[u8]) -> bool {
    word == b"," || after.first().is_none_or(|next| next.is_ascii_whitespace() || b",;".contains(next))
}
