//! Reads what a client may have changed on its backend.

use super::{Backend, QueryError, baseline::role_sql};
use crate::mysql::{
    sql::{Effects, Hold},
    state::is_on,
    tracker::{ClientSession, ServerSession, Topics},
};

impl Backend {
    /// Reads those of the `wanted` topics that are unread. After an SQL error, the client's state is not known.
    pub async fn probe(&mut self, client: &mut ClientSession, wanted: Topics) -> Result<(), QueryError> {
        self.save_leftovers(client).await?;
        self.server.unread.put_off = 0;
        // Until dynamic SQL has been read, it is not known what else has changed.
        if self.server.unread.take(Topics::EXPRESSIONS, wanted) {
            self.evaluate_expressions(client).await?;
        }
        // Some variables cannot be set within a transaction, so they get another try after it.
        let ServerSession { unread, holds, .. } = &mut self.server;
        for hold in holds.iter().filter(|_| unread.topics.intersects(wanted & Topics::HOLDS)).collect::<Vec<_>>() {
            if let Hold::Variable(name) = hold {
                unread.traces.variables.insert(name.clone());
                unread.topics |= Topics::VARIABLES;
            }
        }
        if self.server.unread.take(Topics::VARIABLES, wanted) {
            self.read_variables(client).await?;
        }
        if self.server.unread.take(Topics::GUARDS, wanted) || !self.server.shown.is_empty() {
            self.show(Effects::empty()).await?;
        }
        if self.server.unread.take(Topics::DATABASE, wanted) {
            let name = self.value("DATABASE()").await?;
            let database = self.database_named(name);
            self.server.learn(client, &self.defaults, |settings| settings.database = database.clone());
        }
        if self.server.unread.take(Topics::ROLE, wanted) {
            let role = role_sql(self.value("CURRENT_ROLE()").await?, self.defaults.product);
            let role = Some(role).filter(|role| *role != self.defaults.role);
            self.server.learn(client, &self.defaults, |settings| settings.role = role.clone());
        }
        if self.server.unread.take(Topics::USER_VARIABLES, wanted) {
            self.read_user_variables(client).await?;
        }
        if self.server.unread.take(Topics::NEXT_TRANSACTION, wanted) {
            self.check_next_transaction().await?;
        }
        if self.server.unread.take(Topics::HOLDS, wanted) {
            self.check_holds().await?;
        }
        if self.server.unread.take(Topics::READ_ONLY, wanted) {
            self.is_read_only = is_on(&self.value("@@GLOBAL.read_only").await?);
        }
        if self.server.unread.take(Topics::INSERT_ID, wanted) {
            self.read_insert_id(client).await?;
        }
        Ok(())
    }
}
