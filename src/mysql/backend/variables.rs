//! Reads back the system variables and the user variables that a client may have set.

use std::{mem::take, sync::Arc};

use mysql_common::constants::ColumnType;

use super::{
    Backend, QueryError,
    query::{Column, rows_if_allowed, select},
};
use crate::mysql::{
    sql::{Effects, Hold, MAX_NAMES},
    state::{
        Name, Product, TypedValue, Value, literal, quote,
        variables::{self, CHARACTER_SET_RESULTS, COMMON, TIMESTAMP},
    },
    tracker::{ClientSession, Topics},
};

/// A user variable with more than this keeps its client on the backend, and so does one that makes the total too large.
const MAX_VALUE_BYTES: usize = 64 * 1024;
/// This counts the SQL that restores them, in which a byte takes two.
const MAX_TOTAL_BYTES: usize = 512 * 1024;
/// The row with this many values still fits into one packet.
const VALUES_A_QUERY: usize = 32;

/// These say that there is no such variable, or that no session can set it.
const NOT_SETTABLE: [u16; 5] = [1193, 1229, 1238, 1272, 1621];
const ACCESS_DENIED: u16 = 1227;

/// What the server has for a user variable or an expression.
pub(super) enum Typed {
    /// It is like a variable that was never set.
    Unset,
    Value(TypedValue),
    /// It is too large, or the server would not take it back.
    Unmovable,
}

impl Backend {
    fn sql_of(&self, name: &str) -> String {
        variables::sql("SESSION", name, self.defaults.product)
    }

    pub(super) async fn read_variables(&mut self, client: &mut ClientSession) -> Result<(), QueryError> {
        let mut names = take(&mut self.server.unread.traces.variables);
        let is_rare = |name: &Name| !COMMON.contains(&&**name);
        // One variable may be another's alias, or change it.
        if names.iter().any(is_rare) {
            names.extend(self.server.settings.values.keys().filter(|name| is_rare(name)).cloned());
        }
        let found = match self.read_together(names.iter().cloned().collect()).await {
            Err(QueryError::Sql(_)) => self.read_one_by_one(names).await?,
            outcome => outcome?,
        };
        let mut changes = Vec::new();
        for (name, value) in found {
            let is_ticking = *name == *TIMESTAMP && self.value(&self.sql_of(&name)).await? != value;
            let is_known = self.server.settings.values.get(&name) == Some(&value);
            let is_kept = !is_ticking && (is_known || !is_rare(&name) || self.can_restore(&name, &value).await?);
            if is_kept && (is_known || !is_rare(&name)) || variables::pins(&name, &value) {
                self.server.set_hold(Hold::Variable(name.clone()), variables::pins(&name, &value));
            }
            changes.push((name, is_kept.then_some(value)));
        }
        self.server.learn(client, &self.defaults, |settings| {
            for (name, value) in &changes {
                match value {
                    Some(value) => settings.values.insert(name.clone(), value.clone()),
                    None => settings.values.remove(name),
                };
            }
        });
        Ok(())
    }

    /// `character_set_results` has a collation too, which only a column of text shows.
    async fn read_together(&mut self, names: Vec<Name>) -> Result<Vec<(Name, Value)>, QueryError> {
        let sql = select(names.iter().map(|name| self.sql_of(name))).replacen("SELECT", "SELECT _utf8mb4 x'20',", 1);
        let answer = self.query(&sql).await?;
        let collation =
            answer.columns.first().map(|column| column.collation).filter(|id| self.defaults.collation(*id).is_some());
        let collation = collation.map(|id| id.to_string().into_bytes().into());
        let pair = |(name, value): (Name, Value)| {
            let is_converted = *name == *CHARACTER_SET_RESULTS && value.as_deref().is_some_and(|set| set != b"binary");
            (name, collation.clone().filter(|_| is_converted).or(value))
        };
        Ok(names.into_iter().zip(answer.into_row().into_iter().skip(1)).map(pair).collect())
    }

    /// Leaves out the names that are no session's variables, as from a SET that has failed.
    async fn read_one_by_one(
        &mut self,
        names: impl IntoIterator<Item = Name>,
    ) -> Result<Vec<(Name, Value)>, QueryError> {
        let mut found = Vec::new();
        for name in names {
            match self.read_together(vec![name]).await {
                Err(QueryError::Sql(error)) if NOT_SETTABLE.contains(&error.code.0) => {}
                outcome => found.extend(outcome?),
            }
        }
        Ok(found)
    }

    /// Sets a variable to the value that it has. If that fails although the client could set it, the client must stay.
    async fn can_restore(&mut self, name: &Name, value: &Value) -> Result<bool, QueryError> {
        let refusal = match self.query(&format!("SET {} = {}", self.sql_of(name), literal(value.as_deref()))).await {
            Err(QueryError::Sql(error)) => Some(error.code.0),
            outcome => outcome.map(|_| None)?,
        };
        let is_out_of_reach =
            |number| NOT_SETTABLE.contains(&number) || number == ACCESS_DENIED && !self.server.unread.has_run_code;
        let is_held = refusal.is_some_and(|number| !is_out_of_reach(number));
        self.server.set_hold(Hold::Variable(name.clone()), is_held);
        if is_held && self.server.is_in_transaction() {
            self.server.unread.topics |= Topics::HOLDS;
        }
        Ok(refusal.is_none())
    }

    pub(super) async fn read_typed(&mut self, expressions: &[String]) -> Result<Vec<Typed>, QueryError> {
        let columns_of = |sql: &String| {
            format!(
                "NULLIF({sql}, {sql}) c, CAST(LEFT({sql}, {MAX_VALUE_BYTES} + 1) AS BINARY) c, \
                 CAST(CHARSET({sql}) AS BINARY) c, CAST(COLLATION({sql}) AS BINARY) c"
            )
        };
        let columns: Vec<_> = expressions.iter().map(columns_of).collect();
        let mut answer = self.query_in_utf8(&format!("SELECT {} LIMIT 1", columns.join(", "))).await?;
        let (kinds, is_mysql) = (take(&mut answer.columns), self.defaults.product == Product::MySql);
        let typed =
            |(&Column { kind, is_unsigned, .. }, [_, value, character_set, collation]): (&Column, &[Value; 4])| {
                let names = [character_set, collation]
                    .map(|name| str::from_utf8(name.as_deref().unwrap_or_default()).unwrap_or_default());
                let is_like_unset = kind == ColumnType::MYSQL_TYPE_VAR_STRING || !is_mysql && !kind.is_numeric_type();
                match value.as_deref() {
                    None if is_like_unset && names[0] == "binary" => Typed::Unset,
                    Some(value) if value.len() > MAX_VALUE_BYTES => Typed::Unmovable,
                    value => TypedValue::new(kind, is_unsigned, value, names).map_or(Typed::Unmovable, Typed::Value),
                }
            };
        let (row, mut values) = (answer.into_row(), Vec::new());
        for (column, fields @ [_, bytes, character_set, _]) in kinds.iter().step_by(4).zip(row.as_chunks().0) {
            // A variable can hold bytes that are no text in its character set, but a literal cannot.
            let (bytes, character_set) =
                (bytes.as_deref().unwrap_or_default(), character_set.as_deref().unwrap_or_default());
            let is_sound = bytes.is_ascii()
                || character_set == b"binary"
                || character_set == b"utf8mb4" && str::from_utf8(bytes).is_ok();
            values.push(match typed((column, fields)) {
                Typed::Value(value)
                    if !is_sound
                        && rows_if_allowed(self.query(&select([format!("LENGTH({})", value.sql)])).await)?
                            .is_empty() =>
                {
                    Typed::Unmovable
                }
                typed => typed,
            });
        }
        Ok(values)
    }

    pub(super) async fn read_user_variables(&mut self, client: &mut ClientSession) -> Result<(), QueryError> {
        let names = Vec::from_iter(take(&mut self.server.unread.traces.user_variables));
        let others = client.settings.user_variables.iter().filter(|(name, _)| names.binary_search(name).is_err());
        let (mut count, mut bytes) =
            others.fold((0, 0), |(count, bytes), (_, value)| (count + 1, bytes + value.sql.len()));
        let mut changes = Vec::new();
        for some in names.chunks(VALUES_A_QUERY) {
            let expressions: Vec<_> = some.iter().map(|name| format!("@{}", quote(name))).collect();
            for (name, typed) in some.iter().zip(self.read_typed(&expressions).await?) {
                let is_set = !matches!(typed, Typed::Unset);
                let value = match typed {
                    Typed::Value(value) if count < MAX_NAMES && bytes + value.sql.len() <= MAX_TOTAL_BYTES => {
                        (count, bytes) = (count + 1, bytes + value.sql.len());
                        Some(Arc::new(value))
                    }
                    _ => None,
                };
                self.server.cleared_variables += usize::from(!is_set);
                self.server.set_hold(Hold::UserVariable(name.clone()), is_set && value.is_none());
                changes.push((name, value));
            }
        }
        if self.server.holds.len() > MAX_NAMES {
            self.server.pins |= Effects::USER_VARIABLE;
        }
        self.server.learn(client, &self.defaults, |settings| {
            for (name, value) in &changes {
                match value {
                    Some(value) => settings.user_variables.insert(Name::clone(name), value.clone()),
                    None => settings.user_variables.remove(*name),
                };
            }
        });
        Ok(())
    }
}
