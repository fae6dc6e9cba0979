//! Helpers for text that people write: files, quoted strings and mistyped names.

use std::{io, os::unix::fs::MetadataExt, path::Path};

/// Tells whether a file has changed, without reading it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct FileVersion {
    inode: u64,
    pub length: u64,
    /// The file's ctime. It is used because a copy can preserve the modification time, but not the ctime.
    changed: (i64, i64),
}

impl FileVersion {
    /// It follows symlinks, so it sees Kubernetes swap a mounted Secret.
    pub fn of(path: &Path) -> Option<Self> {
        let file = path.metadata().ok()?;
        Some(Self { inode: file.ino(), length: file.len(), changed: (file.ctime(), file.ctime_nsec()) })
    }
}

/// Returns the word in `known` that is most like the mistyped `word`, if any is similar enough to suggest.
pub fn closest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.to_lowercase();
    known
        .into_iter()
        .map(|candidate| (strsim::jaro_winkler(&word, candidate), candidate))
        .filter(|(likeness, _)| *likeness > 0.8)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, candidate)| candidate)
}

/// Whether `name` fits `pattern`, in which each `*` stands for any text.
pub fn matches(pattern: &str, name: &str) -> bool {
    let Some((first, after)) = pattern.split_once('*') else { return pattern == name };
    let (middle, last) = after.rsplit_once('*').unwrap_or(("", after));
    let between = name.strip_prefix(first).and_then(|rest| rest.strip_suffix(last));
    between.and_then(|text| middle.split('*').try_fold(text, |rest, part| Some(rest.split_once(part)?.1))).is_some()
}

/// Whether a value given as a path looks like a key or a connection string. Errors must not quote such a value, because
/// it may be a secret.
pub fn looks_like_secret(path: &str) -> bool {
    ["\n", "-----BEGIN", "://", "password="].iter().any(|sign| path.contains(sign))
}

/// Reads a UTF-8 file without the byte-order mark and final line break that editors add.
pub fn read(path: &Path) -> io::Result<String> {
    if looks_like_secret(&path.to_string_lossy()) {
        let problem = "expected the path of a file, not a URL or the file's content";
        return Err(io::Error::new(io::ErrorKind::InvalidInput, problem));
    }
    let text = std::fs::read_to_string(path)
        .map_err(|error| io::Error::new(error.kind(), format!("cannot read {}: {error}", path.display())))?;
    Ok(trim_file_text(&text).to_owned())
}

pub fn trim_file_text(text: &str) -> &str {
    text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n'])
}

/// Returns `word` as it is if it is a plain name, and else in the quotes that [`unquote`] reads.
pub fn quote_if_needed(word: &str, quote: char) -> String {
    let is_plain = !word.is_empty() && word.chars().all(|next| next.is_ascii_alphanumeric() || next == '_');
    if is_plain {
        word.to_owned()
    } else {
        format!("{quote}{}{quote}", word.replace(quote, &format!("{quote}{quote}")))
    }
}

/// Returns `word` in a form that a POSIX shell reads as that one word.
pub fn quote_for_shell(word: &str) -> String {
    let is_plain = !word.is_empty() && word.chars().all(|next| next.is_ascii_alphanumeric() || "_-./:".contains(next));
    if is_plain { word.to_owned() } else { format!("'{}'", word.replace('\'', "'\\''")) }
}

/// Escapes the double quotes and the unprintable characters in a client's text. Backslashes stay as they are, since the
/// server may already have written each byte that is not ASCII as `\xNN`.
pub fn escape_for_reading(text: &str) -> String {
    text.split('\\').map(|part| part.escape_debug().to_string().replace("\\'", "'")).collect::<Vec<_>>().join("\\")
}

/// Parses the quoted string at the start of `text`, in which a doubled quote stands for one quote. Returns its content
/// and the text that follows it.
pub fn unquote(text: &str, quote: char) -> Option<(String, &str)> {
    let (mut parts, mut rest) = (Vec::new(), text);
    while let Some(opened) = rest.strip_prefix(quote) {
        let (part, after) = opened.split_once(quote)?;
        parts.push(part);
        rest = after;
    }
    (!parts.is_empty()).then(|| (parts.join(&quote.to_string()), rest))
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn a_quoted_word_reads_back_as_it_was() {
        for word in ["orders", "", "a b", "it's", "\"; RESUME", "$(id) `id` \\ * é\n"] {
            let quoted = quote_if_needed(word, '"');
            assert_eq!(unquote(&quoted, '"').map_or(quoted.clone(), |(content, rest)| content + rest), word);
            let script = format!("printf '[%s]' {}", quote_for_shell(word));
            assert_eq!(
                Command::new("sh").args(["-c", &script]).output().unwrap().stdout,
                format!("[{word}]").as_bytes()
            );
        }
    }

    #[test]
    fn a_star_stands_for_any_text() {
        let fits = |pattern| ["a", "aa", "a_b", "a_b_c", "b", "a*"].map(|name| u8::from(matches(pattern, name)));
        assert_eq!(fits("a"), [1, 0, 0, 0, 0, 0]);
        assert_eq!(fits("*"), [1; 6]);
        assert_eq!(fits("a*a"), [0, 1, 0, 0, 0, 0]);
        assert_eq!(fits("a_*"), [0, 0, 1, 1, 0, 0]);
        assert_eq!(fits("*_*_*"), [0, 0, 0, 1, 0, 0]);
        assert_eq!(fits("a?"), [0; 6]);
    }

    #[test]
    fn a_clients_text_is_escaped_only_once() {
        assert_eq!(
            escape_for_reading("caf\\xc3\\xa9 café it's \"a\"\n\u{202e}"),
            r#"caf\xc3\xa9 café it's \"a\"\n\u{202e}"#
        );
    }
}
