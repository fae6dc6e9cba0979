//! Gives a backend the pool's role, settings and database, when it is new and after each reset.

use std::{collections::BTreeMap, io, sync::Arc};

use super::{
    Backend,
    dial::MyDialer,
    query::{QueryError, select},
};
use crate::{
    frontend::BackendProfile,
    hosts::Found,
    mysql::{
        state::{
            Database, Defaults, LOGIN_COLLATION, Name, Product, Settings, Value, is_on, literal, number, quote,
            variables::{self, COMMON, TRACKER},
        },
        tracker::{ServerSession, Topics},
        wire::command,
    },
    pool::QUIET_CLOSE,
};

impl Backend {
    pub(super) fn new(
        id: u64,
        found: Found<MyDialer>,
        profile: BackendProfile,
        database: String,
        may_rebalance: bool,
    ) -> Self {
        let (session, settings) = (found.session, Settings::new(Database::None, LOGIN_COLLATION, false));
        let greeting = session.greeting;
        let defaults = Defaults::new(&greeting.version, greeting.collation, greeting.status);
        Self {
            link: session.link,
            server: ServerSession::new(id, settings, greeting.status),
            defaults: Arc::new(defaults),
            has_served: false,
            second_try: Default::default(),
            facts: None,
            way: session.way,
            greeting,
            profile,
            database,
            baseline: Vec::new(),
            has_init_connect: false,
            target: found.target,
            is_read_only: session.is_read_only,
            may_rebalance,
            is_outdated: false,
            _load_token: found.load_token,
        }
    }

    /// Completes a new backend. The role comes before the database, which only the role may be allowed to use.
    pub(super) async fn establish(&mut self, wants_database: bool) -> Result<(), QueryError> {
        let known = self.query("SELECT id FROM information_schema.collations WHERE id < 65536 LIMIT 65536").await?;
        Arc::make_mut(&mut self.defaults).collations = known.rows.iter().flatten().filter_map(number).collect();
        self.baseline = self.restore().await?;
        if self.has_init_connect {
            self.learn_initial_values().await?;
        }
        if wants_database { self.use_database(&Database::OfPool).await } else { Ok(()) }
    }

    /// Clears all that clients have left. If a reset cannot do that, the backend is outdated.
    pub async fn reset(&mut self) -> Result<(), QueryError> {
        self.is_outdated |= self.has_init_connect || self.server.is_tainted();
        self.command(command::RESET_CONNECTION, &[]).await?;
        self.is_outdated |= self.restore().await? != self.baseline;
        // A reset keeps the database, but not its character set.
        let database = self.server.settings.database.clone();
        if database != Database::None {
            match self.use_database(&database).await {
                // The last client's role may have been what allowed it. The next set-up will go to another.
                Err(QueryError::Sql(_)) => {}
                outcome => outcome?,
            }
        }
        Ok(())
    }

    /// Leaves the backend in no database, and resets it.
    pub(super) async fn leave_database(&mut self) -> Result<(), QueryError> {
        self.server.is_broken = true;
        let login = self.way.change_user(&mut self.link, &mut self.greeting);
        tokio::time::timeout(QUIET_CLOSE, login).await?.map_err(io::Error::other)?;
        self.restore().await.map(drop)
    }

    /// Finds out whether a new backend would start with other defaults.
    pub(super) async fn refresh(&mut self) -> Result<(), QueryError> {
        let now = self.query(&select(self.baseline_sql())).await?.into_row();
        // The roles are the last client's.
        self.is_outdated |= now.get(1..) != self.baseline.get(1..);
        Ok(())
    }

    /// A reset keeps the roles, so they are compared too. They come first, where `refresh` skips them.
    fn baseline_sql(&self) -> Vec<String> {
        let own = ["CURRENT_ROLE()", "@@GLOBAL.init_connect", "@@GLOBAL.max_prepared_stmt_count"].map(str::to_owned);
        let product = self.defaults.product;
        let time_limit = if product == Product::MySql { "max_execution_time" } else { "max_statement_time" };
        let names = COMMON.into_iter().chain([time_limit]);
        own.into_iter().chain(names.map(|name| variables::sql("GLOBAL", name, product))).collect()
    }

    /// Finds the variables that `init_connect` has set, which DEFAULT would not give back.
    async fn learn_initial_values(&mut self) -> Result<(), QueryError> {
        let pair =
            |row: Vec<Value>| Some((Name::from(str::from_utf8(row.first()?.as_deref()?).ok()?), row.get(1)?.clone()));
        let global: BTreeMap<_, _> =
            self.query("SHOW GLOBAL VARIABLES").await?.rows.into_iter().filter_map(pair).collect();
        for (name, value) in self.query("SHOW SESSION VARIABLES").await?.rows.into_iter().filter_map(pair) {
            if global.get(&name).is_some_and(|global| *global != value) {
                Arc::make_mut(&mut self.defaults).values.entry(variables::canonical(&name).into()).or_insert(value);
            }
        }
        Ok(())
    }

    /// Sets what the pool asks for, and reads the session's defaults. Returns the baseline as it is now.
    async fn restore(&mut self) -> Result<Vec<Value>, QueryError> {
        let (mut sql, mut names) = (String::from("SET "), COMMON.map(Name::from).to_vec());
        for (name, value) in &self.profile.settings {
            let value = if ["true", "false"].contains(&value.as_str()) {
                value.clone()
            } else {
                literal(Some(value.as_bytes()))
            };
            sql += &format!("@@SESSION.{} = {value}, ", quote(name));
            names.push(variables::canonical(&name.to_lowercase()).into());
        }
        self.query(&format!("{sql}@@SESSION.{TRACKER} = ON, NAMES utf8mb4 COLLATE utf8mb4_general_ci")).await?;
        let has_other_role = self.server.settings.role.is_some() || self.server.unread.has(Topics::ROLE);
        if let Some(role) =
            self.profile.role.as_deref().map(quote).or(has_other_role.then(|| self.defaults.role.to_string()))
        {
            self.query(&format!("SET ROLE {role}")).await?;
        }
        // The tracker is on only for leasepool's sake.
        let sql_of = |name: &Name| {
            variables::sql(if **name == *TRACKER { "GLOBAL" } else { "SESSION" }, name, self.defaults.product)
        };
        let sql = select(names.iter().map(sql_of).chain(["DATABASE()".to_owned()]).chain(self.baseline_sql()));
        let answer = self.query(&sql).await?;
        let (status, defaults) = (answer.status, Arc::make_mut(&mut self.defaults));
        let mut row = answer.into_row().into_iter();
        defaults.values.extend(names.into_iter().zip(&mut row));
        let (database, baseline) = (row.next().flatten(), row.collect::<Vec<_>>());
        let [role, init_connect, max_statements] = [0, 1, 2].map(|index| baseline.get(index).cloned().flatten());
        (defaults.role, defaults.status) = (role_sql(role, defaults.product), status);
        (defaults.max_statements, self.has_init_connect) = (number(&max_statements).unwrap_or(0), is_on(&init_connect));
        self.server.handle_reset(Settings::new(self.database_named(database), LOGIN_COLLATION, false), status);
        Ok(baseline)
    }

    pub(in crate::mysql) fn database_named(&self, name: Value) -> Database {
        match name {
            None => Database::None,
            Some(name) if *name == *self.database.as_bytes() => Database::OfPool,
            Some(name) => Database::Other(name),
        }
    }

    pub(super) fn name_of<'d>(&'d self, database: &'d Database) -> Option<&'d [u8]> {
        match database {
            Database::None => None,
            Database::OfPool => Some(self.database.as_bytes()),
            Database::Other(name) => Some(name),
        }
    }
}

/// Turns `CURRENT_ROLE()` into what SET ROLE takes. MySQL shows it in that form, and MariaDB as one bare name.
pub(super) fn role_sql(shown: Value, product: Product) -> Name {
    match shown.as_deref().map(String::from_utf8_lossy) {
        None => "NONE".into(),
        Some(roles) if product == Product::MySql => roles.into(),
        Some(role) => quote(&role).into(),
    }
}
