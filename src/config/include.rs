//! Reads the files that `include` names. They hold more pools, users and logins to Vault.

use std::{
    collections::{BTreeMap, HashMap},
    path::{Path, PathBuf},
};

use serde::Deserialize;

use super::{Environment, File, KeyError, parse_toml, pools::PoolTable, users::UserTable, vault::VaultTable};
use crate::text;

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields, default, expecting = "a table")]
struct IncludedFile {
    pools: BTreeMap<String, PoolTable>,
    users: BTreeMap<String, UserTable>,
    vaults: BTreeMap<String, VaultTable>,
}

/// Remembers which file each included table came from.
#[derive(Default)]
pub struct Includes {
    /// Each file's path and text.
    files: Vec<(PathBuf, String)>,
    /// The key is `pools`, `users` or `vaults`, and the table's name.
    places: HashMap<[String; 2], usize>,
}

impl Includes {
    /// Moves the included tables into `file`.
    pub(super) fn read(file: &mut File, folder: &Path) -> Result<Self, KeyError> {
        let mut includes = Self::default();
        for path in paths(file.include.iter().flat_map(|patterns| &patterns.0), folder)? {
            let text = text::read(&path).map_err(|error| KeyError::at("include", error))?;
            let parsed = parse_toml::<IncludedFile>(&text);
            includes.files.push((path, text));
            let outcome = parsed.and_then(|IncludedFile { pools, users, vaults }| {
                includes.merge("pools", pools, &mut file.pools)?;
                includes.merge("vaults", vaults, &mut file.vaults)?;
                includes.merge("users", users, &mut file.users)
            });
            outcome.map_err(|error| KeyError { file: includes.files.pop().map(Box::new), ..error })?;
        }
        Ok(includes)
    }

    fn merge<T>(
        &mut self,
        kind: &str,
        tables: BTreeMap<String, T>,
        all: &mut BTreeMap<String, T>,
    ) -> Result<(), KeyError> {
        for (name, table) in tables {
            if all.insert(name.clone(), table).is_some() {
                let other =
                    self.file_of(kind, &name).map_or("the main file".into(), |(path, _)| path.display().to_string());
                return Err(KeyError::within(kind)(KeyError::at(
                    &name,
                    format!("is defined in {other} too; keep one"),
                )));
            }
            self.places.insert([kind.to_owned(), name], self.files.len() - 1);
        }
        Ok(())
    }

    fn file_of(&self, kind: &str, name: &str) -> Option<&(PathBuf, String)> {
        self.files.get(*self.places.get(&[kind, name].map(str::to_owned))?)
    }

    /// A relative path in a table starts at the folder of that table's own file.
    pub(super) fn environment_of<'a>(&'a self, kind: &str, name: &str, main: &Environment<'a>) -> Environment<'a> {
        let folder = self.file_of(kind, name).and_then(|(path, _)| path.parent());
        Environment { folder: folder.unwrap_or(main.folder), variable: main.variable }
    }

    pub(super) fn attribute(&self, error: KeyError) -> KeyError {
        let [kind, name, ..] = &error.key[..] else { return error };
        KeyError { file: self.file_of(kind, name).cloned().map(Box::new), ..error }
    }
}

/// A pattern may fit no file. As in a shell, it leaves out hidden files, such as an editor's.
fn paths<'a>(patterns: impl Iterator<Item = &'a String>, folder: &Path) -> Result<Vec<PathBuf>, KeyError> {
    let options = glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
    let (start, mut paths) = (PathBuf::from(glob::Pattern::escape(&folder.to_string_lossy())), Vec::new());
    for pattern in patterns {
        if !pattern.contains(['*', '?', '[']) {
            paths.push(folder.join(pattern));
            continue;
        }
        let found = glob::glob_with(&start.join(pattern).to_string_lossy(), options);
        for path in found.map_err(|error| KeyError::at("include", error.msg))? {
            paths.push(path.map_err(|error| KeyError::at("include", error))?);
        }
    }
    paths.sort_unstable();
    paths.dedup();
    Ok(paths)
}
