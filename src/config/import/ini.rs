//! Reads pgbouncer.ini, what it includes, and its `auth_file`. Errors never quote a value, which may be a password.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
    time::Duration,
};

use super::{ConfigError, Result};
use crate::text::{self, unquote};

/// This limit on included files also ends a loop of includes.
const MAX_FILES: usize = 100;

/// One `key = value` line, and where it was found.
#[derive(Debug, Clone)]
pub struct IniEntry {
    pub key: String,
    pub value: String,
    file: PathBuf,
    line: usize,
}

/// The keys of a section or of one database. Reading a key removes it, so those that remain were not carried over.
/// The second field has the keys that were asked for.
#[derive(Debug, Default)]
pub struct IniKeys(pub BTreeMap<String, IniEntry>, BTreeSet<String>);

/// The keys of each section, by its name.
pub type IniSections = BTreeMap<String, IniKeys>;

impl IniEntry {
    pub fn error(&self, expected: &str) -> ConfigError {
        let hint = if self.value.contains([';', '#']) { "; a comment needs a line of its own" } else { "" };
        ConfigError::new(format!("{}:{}: {}: expected {expected}{hint}", self.file.display(), self.line, self.key))
    }

    /// Returns the value as a path. A relative path starts at the folder of the file that names it.
    pub fn path(&self) -> PathBuf {
        let path = self.file.with_file_name("").join(&self.value);
        std::path::absolute(&path).unwrap_or(path)
    }

    /// Parses the value as `key=value` pairs.
    pub fn pairs(&self) -> Result<IniKeys> {
        let (mut keys, mut rest) = (IniKeys::default(), self.value.as_str());
        while !rest.is_empty() {
            let pair = rest.split_once('=').filter(|(key, _)| is_word(key.trim_end()));
            let (key, after) = pair.ok_or_else(|| self.error("key=value pairs"))?;
            let (value, after) = match after.trim_start() {
                quoted if quoted.starts_with('\'') => unquote(quoted, '\'')
                    .filter(|(_, after)| after.chars().next().is_none_or(char::is_whitespace))
                    .ok_or_else(|| self.error("a closing quote and then a space; a quote within a value is doubled"))?,
                bare => bare
                    .split_once(char::is_whitespace)
                    .map_or((bare.into(), ""), |(value, after)| (value.into(), after)),
            };
            let key = key.trim_end().to_lowercase();
            keys.0.insert(key.clone(), IniEntry { key, value, file: self.file.clone(), line: self.line });
            rest = after.trim_start();
        }
        Ok(keys)
    }
}

impl IniKeys {
    /// Removes the key and returns its entry. An empty value counts as missing.
    pub fn entry(&mut self, key: &str) -> Option<IniEntry> {
        self.1.insert(key.to_owned());
        self.0.remove(key).filter(|entry| !entry.value.is_empty())
    }

    /// Returns the key that was asked for and is a slip or two away from `key`.
    pub fn closest_known(&self, key: &str) -> Option<&str> {
        let near = self.1.iter().map(String::as_str).filter(|known| strsim::osa_distance(key, known) <= 2);
        text::closest(key, near)
    }

    /// PgBouncer has no comments after a value.
    pub fn with_trailing_comments(&self) -> impl Iterator<Item = &str> {
        let has_comment = |entry: &&IniEntry| [" ;", " #", "\t;", "\t#"].iter().any(|sign| entry.value.contains(sign));
        self.0.values().filter(has_comment).map(|entry| &*entry.key).filter(|key| !key.ends_with("query"))
    }

    pub fn text(&mut self, key: &str) -> Option<String> {
        self.entry(key).map(|entry| entry.value)
    }

    pub fn path(&mut self, key: &str) -> Option<String> {
        self.entry(key).map(|entry| entry.path().display().to_string())
    }

    pub fn list(&mut self, key: &str) -> Vec<String> {
        let text = self.text(key).unwrap_or_default();
        text.split(',').map(str::trim).filter(|item| !item.is_empty()).map(str::to_owned).collect()
    }

    pub fn number(&mut self, key: &str) -> Result<Option<u32>> {
        self.entry(key).map(|entry| entry.value.parse().map_err(|_| entry.error("a whole number"))).transpose()
    }

    pub fn seconds(&mut self, key: &str, default: u64) -> Result<Duration> {
        let Some(entry) = self.entry(key) else { return Ok(Duration::from_secs(default)) };
        let duration = entry.value.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        duration.ok_or_else(|| entry.error("seconds, with no unit"))
    }

    pub fn choice(&mut self, key: &str, known: &[&'static str]) -> Result<Option<&'static str>> {
        let find = |entry: IniEntry| {
            let found = known.iter().find(|word| word.eq_ignore_ascii_case(&entry.value));
            found.copied().ok_or_else(|| entry.error(&format!("one of {}", known.join(", "))))
        };
        self.entry(key).map(find).transpose()
    }
}

fn is_word(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|each| each.is_alphanumeric() || "_.-*".contains(each))
}

/// Returns the lines that are neither blank nor comments, with their numbers.
fn content_lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    (1..).zip(text.lines().map(str::trim)).filter(|(_, line)| !line.is_empty() && !line.starts_with([';', '#']))
}

#[derive(Default)]
struct IniReader {
    sections: IniSections,
    current_section: Option<String>,
    files_read: usize,
}

pub fn read_ini(path: &Path) -> Result<IniSections> {
    let mut reader = IniReader::default();
    reader.read(path).map(|()| reader.sections)
}

impl IniReader {
    fn read(&mut self, path: &Path) -> Result<()> {
        self.files_read += 1;
        for (number, line) in content_lines(&text::read(path).map_err(ConfigError::new)?) {
            let error = |problem: &str| ConfigError::new(format!("{}:{number}: {problem}", path.display()));
            let entry = |key: String, value: &str| IniEntry {
                key,
                value: value.trim().into(),
                file: path.into(),
                line: number,
            };
            if let Some(included) = line.strip_prefix("%include") {
                if self.files_read >= MAX_FILES {
                    return Err(error(&format!("more than {MAX_FILES} files are included; does one include itself?")));
                }
                self.read(&entry(String::new(), included).path())?;
            } else if let Some(name) = line.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
                self.sections.entry(self.current_section.insert(name.trim().to_lowercase()).clone()).or_default();
            } else {
                let section =
                    self.current_section.clone().ok_or_else(|| error("expected a section, such as [databases]"))?;
                let pair = match unquote(line, '"') {
                    Some((key, rest)) => rest.trim_start().strip_prefix('=').map(|value| (key, value)),
                    None => line
                        .split_once('=')
                        .filter(|(key, _)| is_word(key.trim_end()))
                        .map(|(key, value)| (key.trim_end().into(), value)),
                };
                let (key, value) = pair.ok_or_else(|| error("expected key = value, a [section] or %include"))?;
                let key = if section == "pgbouncer" { key.to_lowercase() } else { key };
                self.sections.entry(section).or_default().0.insert(key.clone(), entry(key, value));
            }
        }
        Ok(())
    }
}

/// Returns each user's password as it is written, which may be plain text, an MD5 hash or a SCRAM verifier.
pub fn parse_auth_file(path: &Path, text: &str) -> Result<BTreeMap<String, String>> {
    let user = |(number, line)| {
        let fields = unquote(line, '"').and_then(|(name, rest)| Some((name, unquote(rest.trim_start(), '"')?.0)));
        fields.ok_or_else(|| {
            ConfigError::new(format!("{}:{number}: expected \"name\" \"password\", in double quotes", path.display()))
        })
    };
    content_lines(text).map(user).collect()
}
