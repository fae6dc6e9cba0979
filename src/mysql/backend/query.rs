//! Runs leasepool's own commands on a connection, one at a time.

use std::{io, time::Duration};

use mysql_common::constants::{ColumnFlags, ColumnType};
use tokio::time::{error::Elapsed, timeout};

use super::Backend;
use crate::{
    mysql::{
        state::Value,
        wire::{self, Fields, MAX_PAYLOAD, MyError, OkPacket, Status, Violation, command, marker, write_command},
    },
    net::Link,
};

const QUERY_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
pub enum QueryError {
    #[error("{0}")]
    Sql(MyError),
    /// The connection cannot be used again.
    #[error(transparent)]
    Broken(#[from] io::Error),
}

impl From<Violation> for QueryError {
    fn from(violation: Violation) -> Self {
        Self::Broken(violation.into())
    }
}

impl From<Elapsed> for QueryError {
    fn from(_: Elapsed) -> Self {
        Self::Broken(io::Error::new(io::ErrorKind::TimedOut, "the server has not answered in time"))
    }
}

pub struct Column {
    pub kind: ColumnType,
    pub is_unsigned: bool,
    pub collation: u16,
}

pub struct Answer {
    pub columns: Vec<Column>,
    pub rows: Vec<Vec<Value>>,
    pub status: Status,
    pub has_warnings: bool,
    pub marks_change: bool,
}

impl Answer {
    pub fn into_row(self) -> Vec<Value> {
        self.rows.into_iter().next().unwrap_or_default()
    }
}

/// An SQL error is an answer too, and counts as no rows.
pub fn rows_if_allowed(outcome: Result<Answer, QueryError>) -> Result<Vec<Vec<Value>>, QueryError> {
    match outcome {
        Err(QueryError::Sql(_)) => Ok(Vec::new()),
        outcome => outcome.map(|answer| answer.rows),
    }
}

/// Returns a SELECT whose one row no setting of the session can change or withhold.
pub fn select<S: AsRef<str>>(expressions: impl IntoIterator<Item = S>) -> String {
    let columns: Vec<_> = expressions.into_iter().map(|sql| format!("CAST({} AS BINARY) c", sql.as_ref())).collect();
    format!("SELECT {} LIMIT 1", columns.join(", "))
}

/// Sends a command that has one result, and reads that.
pub async fn exchange(link: &mut Link, command: u8, argument: &[u8]) -> Result<Answer, QueryError> {
    write_command(&mut link.outbox, command, argument);
    let (mut rows, mut columns, mut columns_left) = (Vec::new(), Vec::new(), None);
    loop {
        let payload = wire::receive(link, &mut 0, MAX_PAYLOAD - 1).await?;
        match (columns_left, Fields(&payload).u8()?) {
            (_, marker::ERR) => return Err(QueryError::Sql(MyError::parse(&payload)?)),
            (None, marker::OK) | (None | Some(0), marker::EOF) => {
                let ok = OkPacket::parse(&payload)?;
                let (status, has_warnings, marks_change) = (ok.status, ok.warnings > 0, ok.marks_change());
                return Ok(Answer { columns, rows, status, has_warnings, marks_change });
            }
            (None, _) => columns_left = Some(Fields(&payload).length()?),
            (Some(0), _) => rows.push(read_row(Fields(&payload))?),
            (Some(left), _) => {
                columns.push(read_column(Fields(&payload))?);
                columns_left = Some(left - 1);
            }
        }
    }
}

/// Six names come first.
fn read_column(mut fields: Fields) -> Result<Column, Violation> {
    (0..6).try_for_each(|_| fields.counted().map(drop))?;
    let (_, collation, _, kind, flags) = (fields.u8()?, fields.u16()?, fields.u32()?, fields.u8()?, fields.u16()?);
    let kind = kind.try_into().unwrap_or(ColumnType::MYSQL_TYPE_UNKNOWN);
    Ok(Column { kind, is_unsigned: flags & ColumnFlags::UNSIGNED_FLAG.bits() != 0, collation })
}

fn read_row(mut fields: Fields) -> Result<Vec<Value>, Violation> {
    let mut row = Vec::new();
    while let Some(&first) = fields.0.first() {
        row.push(if first == marker::NULL { fields.u8().map(|_| None)? } else { Some(fields.counted()?.into()) });
    }
    Ok(row)
}

impl Backend {
    /// The backend counts as broken until the answer is there, so the future may be dropped at any point.
    pub(super) async fn exchange(&mut self, command: u8, argument: &[u8]) -> Result<Answer, QueryError> {
        self.server.is_broken = true;
        let outcome = timeout(QUERY_TIMEOUT, exchange(&mut self.link, command, argument)).await?;
        self.server.is_broken = matches!(outcome, Err(QueryError::Broken(_)));
        outcome
    }

    pub(super) async fn command(&mut self, command: u8, argument: &[u8]) -> Result<Answer, QueryError> {
        let outcome = self.exchange(command, argument).await;
        self.server.overwrite_leftovers(outcome.as_ref().map_or(true, |answer| answer.has_warnings));
        outcome
    }

    pub(in crate::mysql) async fn query(&mut self, sql: &str) -> Result<Answer, QueryError> {
        self.command(command::QUERY, sql.as_bytes()).await
    }

    /// Returns the first value that a query gives.
    pub(super) async fn value(&mut self, expression: &str) -> Result<Value, QueryError> {
        Ok(self.query(&select([expression])).await?.into_row().into_iter().next().flatten())
    }

    // Both of these give the true status after an error, and keep the warnings and `FOUND_ROWS()`.
    pub(super) async fn ping(&mut self) -> Result<Answer, QueryError> {
        self.server.overwrite_row_count();
        self.exchange(command::PING, &[]).await
    }

    pub(super) async fn show_warnings(&mut self) -> Result<Answer, QueryError> {
        self.server.overwrite_row_count();
        self.exchange(command::QUERY, b"SHOW WARNINGS LIMIT 65535").await
    }

    /// Ends a transaction that has done nothing, whatever the session's `completion_type`.
    pub(in crate::mysql) async fn commit(&mut self) -> Result<(), QueryError> {
        self.query("COMMIT AND NO CHAIN NO RELEASE").await.map(drop)
    }
}
