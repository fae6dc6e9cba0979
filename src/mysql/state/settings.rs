//! A session's database, role, system variables and user variables.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use mysql_common::collations::Collation;

use super::{
    Defaults, Name, TypedValue, Value, is_on, literal, number, quote,
    variables::{
        self, CHARACTER_SET_CLIENT, CHARACTER_SET_RESULTS, COLLATION, OF_STATEMENTS, SQL_MODE, TRACKER, WAIT_TIMEOUT,
    },
};
use crate::{
    frontend::fingerprint,
    mysql::sql::{Dialect, Effects, Encoding},
};

/// Backends log in with `utf8mb4_general_ci`, which every server has.
pub const LOGIN_COLLATION: u16 = 45;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Database {
    None,
    OfPool,
    /// The name is in UTF-8.
    Other(Box<[u8]>),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Settings {
    pub database: Database,
    /// The collation of the login, which holds until a character set is set.
    pub collation: u16,
    /// The login asked for `IGNORE_SPACE`, which holds until `sql_mode` is set.
    pub ignores_space: bool,
    /// What SET ROLE takes for its roles, unless they are the pool's.
    pub role: Option<Name>,
    /// The system variables that have been set.
    pub values: BTreeMap<Name, Value>,
    pub user_variables: BTreeMap<Name, Arc<TypedValue>>,
}

impl Settings {
    pub fn new(database: Database, collation: u16, ignores_space: bool) -> Self {
        let (role, values, user_variables) = Default::default();
        Self { database, collation, ignores_space, role, values, user_variables }
    }

    pub fn value<'s>(&'s self, name: &str, defaults: &'s Defaults) -> &'s Value {
        self.values.get(name).or(defaults.values.get(name)).unwrap_or(&None)
    }

    /// Whether the two differ in nothing but their databases.
    #[inline]
    pub fn has_variables_of(&self, other: &Self) -> bool {
        (self.collation, self.ignores_space, &self.role, &self.values, &self.user_variables)
            == (other.collation, other.ignores_space, &other.role, &other.values, &other.user_variables)
    }

    /// Counts the user variables that `other` lacks.
    pub fn count_surplus(&self, other: &Self) -> usize {
        self.user_variables.keys().filter(|name| !other.user_variables.contains_key(*name)).count()
    }

    /// Returns the SQL for a variable's value on this session's backend.
    fn sql_for(&self, name: &str, defaults: &Defaults) -> String {
        match (self.values.get(name), defaults.values.get(name)) {
            _ if name == TRACKER => "ON".to_owned(),
            (Some(value), Some(default)) if name == WAIT_TIMEOUT => {
                number::<u64>(value).max(number(default)).unwrap_or_default().to_string()
            }
            (Some(value), _) => literal(value.as_deref()),
            // A server takes a collation that it does not know as its own default.
            _ if variables::OF_CHARACTER_SET.contains(&name) => match defaults.collation(self.collation) {
                Some(known) => {
                    literal(Some(if name == COLLATION { known.collation() } else { known.charset() }.as_bytes()))
                }
                None => "DEFAULT".to_owned(),
            },
            (_, Some(Some(modes))) if name == SQL_MODE && self.ignores_space => {
                literal(Some(&[modes, &b",IGNORE_SPACE"[..]].concat()))
            }
            (_, default) => default.map_or_else(|| "DEFAULT".to_owned(), |value| literal(value.as_deref())),
        }
    }

    /// The value of `character_set_results` is the number of a collation, if SET NAMES can give that.
    fn results_collation(&self, defaults: &Defaults) -> Option<u16> {
        self.values
            .get(CHARACTER_SET_RESULTS)
            .map_or(Some(self.collation), number)
            .filter(|id| defaults.collation(*id).is_some())
    }

    /// Returns the SET that gives a session with these settings the variables of `wanted`, if any differ.
    pub fn sql_to_reach(&self, wanted: &Self, defaults: &Defaults) -> Option<String> {
        let differs = |name: &&str| wanted.sql_for(name, defaults) != self.sql_for(name, defaults);
        let is_rare = |name: &&str| !variables::COMMON.contains(name);
        let dropped = self.values.keys().map(|name| &**name).filter(|name| !wanted.values.contains_key(*name));
        let rare = dropped.chain(wanted.values.keys().map(|name| &**name)).filter(is_rare);
        // Some variables change others, so all the rare ones are set if one is.
        let has_rare = rare.clone().any(|name| differs(&name));
        // Only SET NAMES gives results a collation. It changes the other two variables of the character set as well.
        let results = wanted.results_collation(defaults);
        let has_other_results =
            results != self.results_collation(defaults) || results.is_none() && differs(&CHARACTER_SET_RESULTS);
        let set_names = results.filter(|_| has_other_results).map(|id| Collation::resolve(id.into()));
        let is_due = |name: &&str| match *name {
            CHARACTER_SET_RESULTS => has_other_results && set_names.is_none(),
            CHARACTER_SET_CLIENT | COLLATION if set_names.is_some() => true,
            _ => differs(name),
        };
        let names = variables::COMMON.into_iter().filter(is_due).chain(rare.filter(|_| has_rare));
        let assign = |name| {
            format!("{} = {}", variables::sql("SESSION", name, defaults.product), wanted.sql_for(name, defaults))
        };
        let cleared = self.user_variables.keys().filter(|name| !wanted.user_variables.contains_key(*name));
        let changed =
            wanted.user_variables.iter().filter(|(name, value)| self.user_variables.get(*name) != Some(value));
        let assignments: Vec<_> = set_names
            .iter()
            .map(|known| format!("NAMES {} COLLATE {}", quote(known.charset()), quote(known.collation())))
            .chain(names.map(assign))
            .chain(cleared.map(|name| TypedValue::cleared().assignment(name)))
            .chain(changed.map(|(name, value)| value.assignment(name)))
            .collect();
        (!assignments.is_empty()).then(|| format!("SET {}", assignments.join(", ")))
    }

    /// Says which of `wait_timeout` and the tracker have another value on the backend than the client has asked for.
    pub fn hidden(&self, defaults: &Defaults) -> Effects {
        let default = defaults.values.get(WAIT_TIMEOUT).and_then(number);
        let mut hidden = Effects::empty();
        hidden.set(Effects::WAIT_TIMEOUT, self.wait_timeout().is_some_and(|own| Some(own) < default));
        hidden.set(Effects::TRACKER, !is_on(self.value(TRACKER, defaults)));
        hidden
    }

    pub fn wait_timeout(&self) -> Option<u32> {
        self.values.get(WAIT_TIMEOUT).and_then(number)
    }

    /// Returns the SET that gives the client's values to those of the two that are `shown`, and hides the others.
    pub fn sql_to_show(&self, shown: Effects, defaults: &Defaults) -> String {
        let [timeout, tracker] =
            [(Effects::WAIT_TIMEOUT, WAIT_TIMEOUT), (Effects::TRACKER, TRACKER)].map(|(flag, name)| {
                if shown.contains(flag) {
                    literal(self.value(name, defaults).as_deref())
                } else {
                    self.sql_for(name, defaults)
                }
            });
        format!("SET @@SESSION.{WAIT_TIMEOUT} = {timeout}, @@SESSION.{TRACKER} = {tracker}")
    }

    /// Returns what a statement keeps of these settings. Of the user variables in `mentioned`, that is their types.
    pub fn at_prepare(self: &Arc<Self>, mentioned: Option<&BTreeSet<Name>>) -> Arc<Self> {
        if self.user_variables.is_empty() {
            return self.clone();
        }
        let sample_of = |name: &Name| {
            let sample = &self.user_variables.get(name)?.sample;
            Some((name.clone(), Arc::new(TypedValue { sql: sample.clone(), sample: sample.clone() })))
        };
        let user_variables = mentioned.into_iter().flatten().filter_map(sample_of).collect();
        Arc::new(Self { user_variables, ..Self::clone(self) })
    }

    /// Returns these settings, but with what a statement has kept from the settings of its prepare.
    pub fn for_statement(&self, at_prepare: &Self, mentioned: Option<&BTreeSet<Name>>) -> Self {
        let mut settings =
            Self { collation: at_prepare.collation, ignores_space: at_prepare.ignores_space, ..self.clone() };
        if at_prepare.database != Database::None {
            settings.database = at_prepare.database.clone();
        }
        settings.values.retain(|name, _| !OF_STATEMENTS.contains(&&**name));
        settings.values.extend(at_prepare.of_statements().map(|(name, value)| (name.clone(), value.clone())));
        settings.user_variables.retain(|name, _| !mentioned.is_some_and(|names| names.contains(name)));
        settings.user_variables.extend(at_prepare.user_variables.clone());
        settings
    }

    fn of_statements(&self) -> impl Iterator<Item = (&Name, &Value)> {
        self.values.iter().filter(|(name, _)| OF_STATEMENTS.contains(&&***name))
    }

    /// Whether the two agree in the system variables that a statement keeps.
    #[inline]
    pub fn prepares_like(&self, other: &Self) -> bool {
        std::ptr::eq(self, other) || self.of_statements().eq(other.of_statements())
    }

    /// Statements with the same key can stand in for each other. Call it on the result of [`Self::at_prepare`].
    pub fn statement_key(&self, text: u128) -> u128 {
        let values: Vec<_> = self.of_statements().collect();
        let context =
            format!("{:?}", (&self.database, self.collation, self.ignores_space, values, &self.user_variables));
        fingerprint([&text.to_le_bytes()[..], context.as_bytes()])
    }

    pub fn dialect(&self, defaults: &Defaults) -> Dialect {
        let of_login =
            defaults.collation(self.collation).unwrap_or(Collation::resolve(u16::from(defaults.collation).into()));
        let set = self.values.get(CHARACTER_SET_CLIENT).and_then(|set| set.as_deref());
        let encoding = Encoding::of_character_set(set.unwrap_or(of_login.charset().as_bytes()));
        defaults.dialect(self.value(SQL_MODE, defaults).as_deref().unwrap_or_default(), encoding)
    }
}
