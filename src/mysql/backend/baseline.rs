//! Gives a backend the pool's role, settings and database, when it is new and after each reset.

use std::{io, sync::Arc};

use super::{
    Backend,
    dial::MyDialer,
    query::{QueryError, number, select},
};
use crate::{
    frontend::BackendProfile,
    hosts::Found,
    mysql::{
        state::{Database, Defaults, LOGIN_COLLATION, Product, Settings, Value, Variables, is_on, literal},
        tracker::ServerSession,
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
        let defaults = Defaults {
            version: greeting.version.clone(),
            collation: greeting.collation,
            product: Product::of_version(&greeting.version),
            status: greeting.status,
            values: Vec::new(),
            collations: Vec::new(),
        };
        Self {
            link: session.link,
            server: ServerSession::new(id, settings, greeting.status),
            defaults: Arc::new(defaults),
            has_served: false,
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
        if wants_database { self.use_database(&Database::OfPool).await } else { Ok(()) }
    }

    /// Clears all that clients have left. If a reset cannot do that, the backend is outdated.
    pub async fn reset(&mut self) -> Result<(), QueryError> {
        self.is_outdated |= self.has_init_connect || self.server.is_tainted();
        self.command(command::RESET_CONNECTION, &[]).await?;
        self.is_outdated |= self.restore().await? != self.baseline;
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
        self.is_outdated |= self.query(&select(self.baseline_sql())).await?.into_row() != self.baseline;
        Ok(())
    }

    /// A reset keeps the roles, so they are compared too.
    fn baseline_sql(&self) -> Vec<String> {
        let own = ["@@GLOBAL.init_connect".to_owned(), "CURRENT_ROLE()".to_owned()];
        own.into_iter().chain(self.names().map(|name| format!("@@GLOBAL.{name}"))).collect()
    }

    fn names(&self) -> impl Iterator<Item = String> {
        let product = self.defaults.product;
        Variables::of(product).each().map(move |variable| variable.name(product))
    }

    /// Sets what the pool asks for, and reads the session's defaults. Returns the baseline as it is now.
    async fn restore(&mut self) -> Result<Vec<Value>, QueryError> {
        let mut sql = String::from("SET ");
        for (name, value) in &self.profile.settings {
            let value = if ["true", "false"].contains(&value.as_str()) {
                value.clone()
            } else {
                literal(Some(value.as_bytes()))
            };
            sql += &format!("@@SESSION.{} = {value}, ", quote(name));
        }
        self.query(&(sql + "@@SESSION.session_track_state_change = ON, NAMES utf8mb4 COLLATE utf8mb4_general_ci"))
            .await?;
        if let Some(role) = &self.profile.role {
            self.query(&format!("SET ROLE {}", quote(role))).await?;
        }
        let of_session = self.names().map(|name| format!("@@SESSION.{name}"));
        let sql = select(of_session.chain(["DATABASE()".to_owned()]).chain(self.baseline_sql()));
        let answer = self.query(&sql).await?;
        let (status, defaults) = (answer.status, Arc::make_mut(&mut self.defaults));
        let mut row = answer.into_row().into_iter();
        (defaults.values, defaults.status) = (Variables::of(defaults.product).each().zip(&mut row).collect(), status);
        let database = self.database_named(row.next().flatten());
        self.server.handle_reset(Settings::new(database, LOGIN_COLLATION, false), status);
        let baseline: Vec<_> = row.collect();
        self.has_init_connect = baseline.first().is_some_and(is_on);
        Ok(baseline)
    }

    pub(super) fn database_named(&self, name: Value) -> Database {
        match name {
            None => Database::None,
            Some(name) if *name == *self.database.as_bytes() => Database::OfPool,
            Some(name) => Database::Other(name),
        }
    }
}

pub(super) fn quote(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}
