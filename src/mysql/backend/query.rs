//! Runs leasepool's own commands on a connection, one at a time.

use std::{io, time::Duration};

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

pub struct Answer {
    pub rows: Vec<Vec<Value>>,
    pub status: Status,
    pub marks_change: bool,
}

impl Answer {
    pub fn into_row(self) -> Vec<Value> {
        self.rows.into_iter().next().unwrap_or_default()
    }
}

pub fn number<T: std::str::FromStr>(value: &Value) -> Option<T> {
    str::from_utf8(value.as_deref()?).ok()?.parse().ok()
}

/// Returns a SELECT whose one row no setting of the session can change or withhold.
pub fn select<S: AsRef<str>>(expressions: impl IntoIterator<Item = S>) -> String {
    let columns: Vec<_> = expressions.into_iter().map(|sql| format!("CAST({} AS BINARY) c", sql.as_ref())).collect();
    format!("SELECT {} LIMIT 1", columns.join(", "))
}

/// Sends a command that has one result, and reads that.
pub async fn exchange(link: &mut Link, command: u8, argument: &[u8]) -> Result<Answer, QueryError> {
    write_command(&mut link.outbox, command, argument);
    let (mut rows, mut columns_left) = (Vec::new(), None);
    loop {
        let payload = wire::receive(link, &mut 0, MAX_PAYLOAD - 1).await?;
        match (columns_left, Fields(&payload).u8()?) {
            (_, marker::ERR) => return Err(QueryError::Sql(MyError::parse(&payload)?)),
            (None, marker::OK) | (None | Some(0), marker::EOF) => {
                let ok = OkPacket::parse(&payload)?;
                return Ok(Answer { rows, status: ok.status, marks_change: ok.marks_change() });
            }
            (None, _) => columns_left = Some(Fields(&payload).length()?),
            (Some(0), _) => rows.push(read_row(Fields(&payload))?),
            (Some(left), _) => columns_left = Some(left - 1),
        }
    }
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
    pub(super) async fn command(&mut self, command: u8, argument: &[u8]) -> Result<Answer, QueryError> {
        if command != command::PING {
            self.server.overwrite_leftovers();
        }
        self.server.is_broken = true;
        let outcome = timeout(QUERY_TIMEOUT, exchange(&mut self.link, command, argument)).await?;
        self.server.is_broken = matches!(outcome, Err(QueryError::Broken(_)));
        outcome
    }

    pub(super) async fn query(&mut self, sql: &str) -> Result<Answer, QueryError> {
        self.command(command::QUERY, sql.as_bytes()).await
    }

    /// A ping gives the true status after an error, and keeps the warnings.
    pub async fn ping(&mut self) -> Result<(Status, bool), QueryError> {
        self.command(command::PING, &[]).await.map(|answer| (answer.status, answer.marks_change))
    }
}
