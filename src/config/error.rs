//! Config errors that name the file, line, key and fix. They never quote a value, since it may be a secret.

use std::{
    fmt,
    path::{Path, PathBuf},
};

use serde_path_to_error::Segment;
use toml::de::{DeTable, DeValue};

use crate::text;

/// What is wrong with a config, where, and how to mend it.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(String);

impl ConfigError {
    pub(crate) fn new(text: impl fmt::Display) -> Self {
        Self(text.to_string())
    }
}

#[derive(Debug)]
pub struct KeyError {
    pub key: Vec<String>,
    /// The position in the file, for an error that has no key to look up.
    pub offset: Option<usize>,
    pub problem: String,
    /// The path and the text of the included file that has the key, if one does.
    pub file: Option<Box<(PathBuf, String)>>,
}

impl KeyError {
    pub fn at(key: &str, problem: impl fmt::Display) -> Self {
        Self { key: vec![key.to_owned()], offset: None, problem: problem.to_string(), file: None }
    }

    /// Returns an error about the table as a whole.
    pub fn here(problem: impl fmt::Display) -> Self {
        Self { key: Vec::new(), offset: None, problem: problem.to_string(), file: None }
    }

    /// Returns a function that puts `table` in front of an error's key.
    pub fn within(table: &str) -> impl Fn(Self) -> Self {
        move |error| Self { key: [&[table.to_owned()], &error.key[..]].concat(), ..error }
    }

    pub fn of_syntax(error: &toml::de::Error, text: &str) -> Self {
        let offset = error.span().map_or(0, |span| span.start);
        let line = text.get(..offset).and_then(|before| before.rsplit('\n').next()).unwrap_or_default();
        let is_bare_key = |key: &&str| key.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_');
        let duplicate =
            error.span().filter(|_| error.message().starts_with("duplicate")).and_then(|span| text.get(span));
        let key = duplicate.or(line.split_once('=').map(|(key, _)| key.trim())).filter(is_bare_key).map(str::to_owned);
        Self {
            key: key.into_iter().collect(),
            offset: Some(offset),
            file: None,
            problem: format!("not valid TOML: {}", error.message()),
        }
    }

    /// serde's messages quote the value that they found, so only what they expected is kept.
    pub fn of_shape(error: &serde_path_to_error::Error<toml::de::Error>) -> Self {
        let key_of = |segment: &Segment| match segment {
            Segment::Map { key } => Some(key.clone()),
            Segment::Seq { index } => Some((index + 1).to_string()),
            _ => None,
        };
        let key: Vec<_> = error.path().iter().filter_map(key_of).collect();
        let message = error.inner().message();
        let problem = match message.rsplit_once(", expected ") {
            Some((_, known)) if message.starts_with("unknown field") => {
                match text::closest(key.last().map_or("", String::as_str), known.split('`').skip(1).step_by(2)) {
                    Some(meant) => format!("unknown key; did you mean `{meant}`?"),
                    None => format!("unknown key; expected {known}"),
                }
            }
            Some((_, "usize")) => "expected a whole number, 0 or more, with no quotes".to_owned(),
            Some((_, expected)) => format!("expected {expected}"),
            None => message.replace("missing field", "add the key"),
        };
        Self { key, offset: None, problem, file: None }
    }

    pub fn locate(self, path: &Path, text: &str) -> ConfigError {
        let (path, text) = self.file.as_deref().map_or((path, text), |(path, text)| (path, text));
        let offset = self.offset.unwrap_or_else(|| offset_of(&self.key, text));
        let line = 1 + text.bytes().take(offset).filter(|byte| *byte == b'\n').count();
        let key = if self.key.is_empty() { String::new() } else { format!(" {}:", self.key.join(".")) };
        ConfigError(format!("{}:{line}:{key} {}", path.display(), self.problem))
    }
}

/// Returns the position of the key, or else that of the nearest table that should hold it. A list counts from 1.
fn offset_of(key: &[String], text: &str) -> usize {
    let Ok(document) = DeTable::parse(text) else { return 0 };
    let document = DeValue::Table(document.into_inner());
    let (mut value, mut offset) = (&document, 0);
    for part in key {
        let found = match value {
            DeValue::Table(table) => {
                table.iter().find(|(name, _)| name.get_ref() == part).map(|(name, value)| (name.span(), value))
            }
            DeValue::Array(list) => (1..)
                .zip(list.iter())
                .find(|(place, _)| part.parse() == Ok(*place))
                .map(|(_, value)| (value.span(), value)),
            _ => None,
        };
        let Some((span, inner)) = found else { break };
        (value, offset) = (inner.get_ref(), span.start);
    }
    offset
}
