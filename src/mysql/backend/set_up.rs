//! Prepares a backend for its client's next request, or for a query of leasepool's own.

use std::sync::Arc;

use super::{Backend, QueryError};
use crate::mysql::{
    sql::{Effects, Encoding, MAX_NAMES},
    state::{
        Database, Name, Product, Settings,
        variables::{self, CHARACTER_SET_CLIENT},
    },
    tracker::Topics,
    wire::command,
};

impl Backend {
    /// Whether the last client's user variables should go by a reset, and not by being set to NULL. MySQL shows one
    /// that is NULL with another type than one that was never set.
    pub fn is_better_reset_for(&self, wanted: &Settings) -> bool {
        let surplus = self.server.settings.count_surplus(wanted);
        let is_visible = self.defaults.product == Product::MySql && !self.has_init_connect;
        surplus > 0
            && !self.server.is_started()
            && (is_visible || self.server.cleared_variables + surplus > 4 * MAX_NAMES)
    }

    /// After an SQL error, the backend's state is still known. The role may be what allows the database.
    pub async fn apply(&mut self, wanted: Arc<Settings>) -> Result<(), QueryError> {
        self.set_role(&wanted).await?;
        if wanted.database != self.server.settings.database {
            self.use_database(&wanted.database).await?;
            self.set_role(&wanted).await?;
        }
        if !wanted.user_variables.keys().chain(self.server.settings.user_variables.keys()).all(|name| name.is_ascii()) {
            self.speak_utf8().await?;
        }
        self.set_variables(wanted).await
    }

    async fn set_role(&mut self, wanted: &Settings) -> Result<(), QueryError> {
        if wanted.role != self.server.settings.role {
            self.query_in_utf8(&format!("SET ROLE {}", wanted.role.as_ref().unwrap_or(&self.defaults.role))).await?;
            Arc::make_mut(&mut self.server.settings).role = wanted.role.clone();
        }
        Ok(())
    }

    async fn set_variables(&mut self, wanted: Arc<Settings>) -> Result<(), QueryError> {
        let is_unknown =
            |name: &&Name| !(wanted.values.contains_key(*name) || self.defaults.values.contains_key(*name));
        for name in self.server.settings.values.keys().filter(is_unknown).cloned().collect::<Vec<_>>() {
            // On MySQL, DEFAULT turns some switches the wrong way. It is left for variables that have no global value.
            match self.value(&variables::sql("GLOBAL", &name, self.defaults.product)).await {
                Err(QueryError::Sql(_)) => {}
                value => drop(Arc::make_mut(&mut self.defaults).values.insert(name, value?)),
            }
        }
        if let Some(sql) = self.server.settings.sql_to_reach(&wanted, &self.defaults) {
            self.query(&sql).await?;
        }
        self.server.cleared_variables += self.server.settings.count_surplus(&wanted);
        self.server.settings = wanted;
        Ok(())
    }

    /// The next set-up undoes the change.
    async fn change_variables(&mut self, change: impl FnOnce(&mut Settings)) -> Result<(), QueryError> {
        let mut settings = Settings::clone(&self.server.settings);
        change(&mut settings);
        if settings == *self.server.settings { Ok(()) } else { self.set_variables(Arc::new(settings)).await }
    }

    /// The server reads a name in the session's character set.
    async fn speak_utf8(&mut self) -> Result<(), QueryError> {
        if self.server.settings.dialect(&self.defaults).encoding == Encoding::Utf8 {
            return Ok(());
        }
        self.change_variables(|settings| {
            drop(settings.values.insert(CHARACTER_SET_CLIENT.into(), Some(b"utf8mb4"[..].into())))
        })
        .await
    }

    pub(super) async fn query_in_utf8(&mut self, sql: &str) -> Result<super::query::Answer, QueryError> {
        if !sql.is_ascii() {
            self.speak_utf8().await?;
        }
        self.query(sql).await
    }

    /// Removes what a client has set that could cut a query short.
    pub(in crate::mysql) async fn lift_limits(&mut self) -> Result<(), QueryError> {
        self.change_variables(|settings| settings.values.retain(|name, _| !variables::LIMITS.contains(&&**name))).await
    }

    /// Gives the session the pool's own role, mode and character set.
    pub(in crate::mysql) async fn act_as_pool(&mut self) -> Result<(), QueryError> {
        let mut settings = Settings::clone(&self.server.settings);
        (settings.role, settings.collation) = (None, crate::mysql::state::LOGIN_COLLATION);
        settings
            .values
            .retain(|name, _| !variables::OF_CHARACTER_SET.contains(&&**name) && **name != *variables::SQL_MODE);
        self.set_role(&settings).await?;
        self.set_variables(Arc::new(settings)).await
    }

    pub(super) async fn use_database(&mut self, database: &Database) -> Result<(), QueryError> {
        let Some(name) = self.name_of(database).map(<[u8]>::to_vec) else { return self.leave_database().await };
        if !name.is_ascii() {
            self.speak_utf8().await?;
        }
        self.command(command::INIT_DB, &name).await?;
        Arc::make_mut(&mut self.server.settings).database = database.clone();
        Ok(())
    }

    pub async fn set_multi_statements(&mut self, is_wanted: bool) -> Result<(), QueryError> {
        self.server.overwrite_row_count();
        self.exchange(command::SET_OPTION, &u16::from(!is_wanted).to_le_bytes()).await?;
        self.server.has_multi_statements = is_wanted;
        Ok(())
    }

    /// If the backend has an id, then the client has made it during this loan, and it is the newer one.
    pub async fn restore_insert_id(&mut self, id: u64) -> Result<(), QueryError> {
        self.query(&format!(
            "SET @@SESSION.last_insert_id = CAST(IF(LAST_INSERT_ID() = 0, {id}, LAST_INSERT_ID()) AS UNSIGNED)"
        ))
        .await?;
        self.server.has_clients_insert_id = true;
        self.server.unread.topics |= Topics::INSERT_ID;
        Ok(())
    }

    /// Gives the client's values to those of `wait_timeout` and the tracker that are `shown`, and hides the others.
    pub async fn show(&mut self, shown: Effects) -> Result<(), QueryError> {
        self.query(&self.server.settings.sql_to_show(shown, &self.defaults)).await?;
        self.server.shown = shown;
        Ok(())
    }
}
