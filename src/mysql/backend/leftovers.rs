//! Saves what a client's last statement has left, before anything replaces it.

use std::time::Duration;

use tokio::time::timeout;

use super::{Backend, QueryError};
use crate::{
    mysql::{
        sql::Effects,
        state::number,
        tracker::{ClientSession, READ_INSERT_ID, Saved, Warnings},
    },
    net::consume,
};

const READ_BACK_TIMEOUT: Duration = Duration::from_secs(5);

impl Backend {
    /// Asks for the status after an error, which has none.
    pub async fn ask_for_status(&mut self, client: &mut ClientSession) -> Result<(), QueryError> {
        self.save_warnings(client).await?;
        if self.server.needs_status() {
            let answer = self.ping().await?;
            self.server.handle_status(client, answer.status, answer.marks_change);
        }
        Ok(())
    }

    async fn save_warnings(&mut self, client: &mut ClientSession) -> Result<(), QueryError> {
        let Saved::OnBackend(count) = client.copies().warnings else { return Ok(()) };
        let is_here = self.server.own_leftovers(client).contains(Effects::READS_WARNINGS);
        client.copies().warnings = Saved::Lost;
        if is_here {
            let answer = match self.show_warnings().await {
                Err(QueryError::Sql(_)) => {
                    self.server.overwrite_leftovers(true);
                    return Ok(());
                }
                outcome => outcome?,
            };
            if self.server.needs_status() {
                self.server.handle_status(client, answer.status, answer.marks_change);
            }
            client.copies().warnings = Warnings::save(answer.rows, count);
        }
        Ok(())
    }

    /// Call it before any other SQL that runs for this client.
    pub async fn save_leftovers(&mut self, client: &mut ClientSession) -> Result<(), QueryError> {
        self.ask_for_status(client).await?;
        if let Saved::OnBackend(_) = client.copies().found_rows {
            let is_here = self.server.own_leftovers(client).contains(Effects::READS_FOUND_ROWS);
            client.copies().found_rows = Saved::Lost;
            if is_here {
                client.copies().found_rows =
                    number(&self.value("FOUND_ROWS()").await?).map_or(Saved::Lost, Saved::Copied);
            }
        }
        Ok(())
    }

    pub async fn clear_leftovers(&mut self) -> Result<(), QueryError> {
        // MariaDB clears warnings only for a statement that reads a table.
        self.query("SELECT 1 FROM (SELECT 1) t LIMIT 1").await?;
        self.server.handle_cleared_leftovers();
        Ok(())
    }

    pub(super) async fn read_insert_id(&mut self, client: &mut ClientSession) -> Result<(), QueryError> {
        let row = self.query(READ_INSERT_ID).await?.into_row();
        self.server.handle_insert_id(client, row.first().and_then(number).unwrap_or_default());
        Ok(())
    }

    /// Waits for the answer to the query that the relay has sent after an insert, if that is all that is due.
    pub async fn finish_read_back(&mut self, client: &mut ClientSession) -> Result<(), QueryError> {
        while self.server.is_only_reading_back() {
            self.server.is_broken = true;
            let taken = self.server.take_read_back(client, &self.link.inbox)?;
            consume(&mut self.link.inbox, taken);
            if self.server.is_only_reading_back() {
                timeout(READ_BACK_TIMEOUT, self.link.fill()).await??;
            }
            self.server.is_broken = false;
        }
        Ok(())
    }
}
