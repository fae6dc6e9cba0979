//! Prepares a backend for its client's next request.

use std::sync::Arc;

use super::{Backend, QueryError};
use crate::mysql::{
    state::{Database, Settings, Variables},
    tracker::SetUp,
    wire::command,
};

impl Backend {
    /// After an SQL error, the backend's state is still known.
    pub async fn set_up(&mut self, needed: SetUp) -> Result<(), QueryError> {
        if let Some(settings) = needed.settings {
            self.apply(settings).await?;
        }
        if let Some(is_wanted) = needed.multi_statements {
            self.command(command::SET_OPTION, &u16::from(!is_wanted).to_le_bytes()).await?;
            self.server.has_multi_statements = is_wanted;
        }
        if let Some(id) = needed.insert_id {
            // If the backend has an id, then the client has made it during this loan, and it is the newer one.
            self.query(&format!(
                "SET @@SESSION.last_insert_id = CAST(IF(LAST_INSERT_ID() = 0, {id}, LAST_INSERT_ID()) AS UNSIGNED)"
            ))
            .await?;
            (self.server.has_clients_insert_id, self.server.unread.insert_id) = (true, true);
        }
        if needed.clear_leftovers {
            // MariaDB clears warnings only for a statement that reads a table.
            self.query("SELECT 1 FROM (SELECT 1) t LIMIT 1").await?;
            self.server.handle_cleared_leftovers();
        }
        Ok(())
    }

    async fn apply(&mut self, wanted: Arc<Settings>) -> Result<(), QueryError> {
        if wanted.database != self.server.settings.database {
            self.use_database(&wanted.database).await?;
        }
        self.set_variables(wanted).await
    }

    async fn set_variables(&mut self, wanted: Arc<Settings>) -> Result<(), QueryError> {
        if let Some(sql) = self.server.settings.sql_to_reach(&wanted, &self.defaults) {
            self.query(&sql).await?;
        }
        self.server.settings = wanted;
        Ok(())
    }

    pub(super) async fn use_database(&mut self, database: &Database) -> Result<(), QueryError> {
        let name = match database {
            Database::None => return self.leave_database().await,
            Database::OfPool => self.database.clone().into_bytes(),
            Database::Other(name) => name.to_vec(),
        };
        // The server reads the name in the session's character set.
        if !name.is_ascii() {
            let mut in_utf8 = Settings::clone(&self.server.settings);
            in_utf8.set(Variables::CHARACTER_SET_CLIENT, Some(b"utf8mb4"[..].into()));
            self.set_variables(Arc::new(in_utf8)).await?;
        }
        self.command(command::INIT_DB, &name).await?;
        Arc::make_mut(&mut self.server.settings).database = database.clone();
        Ok(())
    }
}
