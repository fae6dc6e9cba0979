//! Reads the whole config from variables, such as `LEASEPOOL__POOLS__ORDERS__MAX_SIZE`.

use toml::{Table, Value};

use super::{Config, ConfigError, Environment, File, KeyError, Overrides};
use crate::text;

const PREFIX: &str = "LEASEPOOL__";

pub struct Variable {
    key: Vec<String>,
    text: String,
    /// The text parsed as a TOML integer, boolean, array or table. It is tried first, and then the text as a string.
    literal: Option<Value>,
}

fn name_of(key: &[String]) -> String {
    format!("{PREFIX}{}", key.join("__").to_uppercase())
}

impl Variable {
    /// Returns `None` if the name does not start with `LEASEPOOL__`, or if the value is empty.
    pub(super) fn new(name: &str, text: &str) -> Option<Self> {
        let key = name.strip_prefix(PREFIX)?.split("__").map(str::to_lowercase).collect();
        let text = Some(text::trim_file_text(text)).filter(|text| !text.is_empty())?.to_owned();
        let is_literal = |value: &Value| {
            value.as_integer().is_some_and(|number| number.to_string() == text.trim())
                || value.is_bool()
                || value.is_array()
                || value.is_table()
        };
        Some(Self { key, literal: text.trim().parse().ok().filter(is_literal), text })
    }

    pub fn all() -> Result<Vec<Self>, ConfigError> {
        let ours = std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(PREFIX.as_bytes()));
        let read = ours.map(|(name, text)| match name.to_str().zip(text.to_str()) {
            Some((name, text)) => Ok(Self::new(name, text)),
            None => Err(ConfigError::new(format!("{} is not UTF-8", name.display()))),
        });
        read.filter_map(Result::transpose).collect()
    }

    pub fn name(&self) -> String {
        name_of(&self.key)
    }

    fn put_into(&self, mut table: &mut Table) -> Option<()> {
        let (last, tables) = self.key.split_last()?;
        for part in tables {
            table = table.entry(part).or_insert_with(|| Table::new().into()).as_table_mut()?;
        }
        let value = self.literal.clone().unwrap_or_else(|| self.text.as_str().into());
        table.insert(last.clone(), value).is_none().then_some(())
    }
}

impl Config {
    pub(crate) fn from_variables(mut variables: Vec<Variable>, overrides: &Overrides) -> Result<Self, ConfigError> {
        let blame = |error: KeyError| {
            if error.file.is_some() {
                return error.locate("".as_ref(), "");
            }
            let problem = error.problem.replace(", with no quotes", "").replace(" and in quotes", "");
            ConfigError::new(format!("{}: {}", name_of(&error.key), problem,))
        };
        variables.sort_by(|one, other| one.key.cmp(&other.key));
        let file: File = loop {
            let mut table = Table::new();
            if let Some(clash) = variables.iter().find(|variable| variable.put_into(&mut table).is_none()) {
                return Err(ConfigError::new(format!("{}: another variable gives this key too", clash.name())));
            }
            let error = match serde_path_to_error::deserialize(Value::Table(table)) {
                Ok(file) => break file,
                Err(error) => KeyError::of_shape(&error),
            };
            // A string such as a password may look like a number, so the value that failed is tried again as a string.
            let culprit = variables.iter_mut().find(|variable| variable.key == error.key);
            if culprit.and_then(|variable| variable.literal.take()).is_none() {
                return Err(blame(error));
            }
        };
        file.resolve(overrides, &Environment::of_process("".as_ref())).map_err(blame)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(pairs: &[(&str, &str)]) -> Result<Config, String> {
        let url = ("POOLS__MY_SHOP__URL", "postgres://app@db/shop\n");
        let variables =
            pairs.iter().chain([&url]).filter_map(|(name, text)| Variable::new(&format!("{PREFIX}{name}"), text));
        Config::from_variables(variables.collect(), &Overrides::default()).map_err(|error| error.to_string())
    }

    #[test]
    fn each_value_takes_the_type_of_its_key() {
        let config = load(&[
            ("POOLS__MY_SHOP__MAX_SIZE", "7"),
            ("POOLS__MY_SHOP__ROLE", "true"),
            ("POOLS__MY_SHOP__MODE", ""),
            ("POOLS__MY_SHOP__BUDGET", "{ name = 'all', connections = 9 }"),
            ("USERS__WEB__PASSWORD", "1_234"),
            ("USERS__WEB__POOLS", "['my_shop']"),
        ])
        .unwrap();
        let (pool, user) = (&config.pools[0], &config.users[0]);
        assert_eq!(
            (&*pool.name, pool.settings.limits.max_size, pool.profile.role.as_deref()),
            ("my_shop", 7, Some("true"))
        );
        assert_eq!(pool.settings.budget.as_ref().unwrap().connections, 9);
        assert_eq!(user.rules.pools, ["my_shop"]);
        assert_eq!(
            user.password,
            Some(super::super::PasswordSource::Given(crate::frontend::Password::parse("1_234").unwrap()))
        );
    }

    #[test]
    fn a_mistake_names_its_variable() {
        for (name, text, words) in [
            ("POOLS__MY_SHOP__MAX_SISE", "7", "did you mean `max_size`?"),
            ("POOLS__MY_SHOP__MAX_SIZE", "true", "expected a whole number"),
            ("POOLS__MY_SHOP__ACQUIRE_TIMEOUT", "5", "with its unit"),
            ("POOLS__MY_SHOP__URL__HOST", "db", "another variable"),
        ] {
            let error = load(&[(name, text)]).unwrap_err();
            assert!(error.starts_with(&format!("{PREFIX}{name}: ")) && error.contains(words), "{error}");
        }
    }
}
