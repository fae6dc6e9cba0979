//! Text that people typed or saved.

use std::{io, path::Path};

/// The closest of `known` to a mistyped `word`, if any is close.
pub fn closest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.to_lowercase();
    known
        .into_iter()
        .map(|candidate| (strsim::jaro_winkler(&word, candidate), candidate))
        .filter(|(likeness, _)| *likeness > 0.8)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, candidate)| candidate)
}

/// Whether what stands for a path is really a key or a connection string, which no error may quote.
pub fn is_content(path: &str) -> bool {
    ["\n", "-----BEGIN", "://", "password="].iter().any(|sign| path.contains(sign))
}

/// Reads a UTF-8 file without the byte-order mark and final line break that editors add.
pub fn read(path: &Path) -> io::Result<String> {
    if is_content(&path.to_string_lossy()) {
        return Err(io::Error::new(
            io::ErrorKind::InvalidInput,
            "expected the path of a file, not a URL or the file's content",
        ));
    }
    let text = std::fs::read_to_string(path)
        .map_err(|error| io::Error::new(error.kind(), format!("cannot read {}: {error}", path.display())))?;
    Ok(unwrapped(&text).to_owned())
}

pub fn unwrapped(text: &str) -> &str {
    text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n'])
}

/// What stands between quotes, in which a doubled one is itself, and what follows.
pub fn unquote(text: &str, quote: char) -> Option<(String, &str)> {
    let (mut parts, mut rest) = (Vec::new(), text);
    while let Some(opened) = rest.strip_prefix(quote) {
        let (part, after) = opened.split_once(quote)?;
        parts.push(part);
        rest = after;
    }
    (!parts.is_empty()).then(|| (parts.join(&quote.to_string()), rest))
}
