//! Serves the admin console over the text protocol.
//!
//! A [`ConsoleSession`] hands each query to an [`Interpreter`], which alone knows what the commands mean.

use std::sync::Arc;

use mysql_common::constants::ColumnType as WireType;

use super::{
    state::LOGIN_COLLATION,
    wire::{
        self, Capabilities, MyError, Status, code, command, marker, write_counted, write_eof, write_length, write_ok,
        write_packet,
    },
};
use crate::{
    frontend::{Cell, ClientError, ColumnType, Frontend, Interpreter, Registration, Table},
    net::Link,
    pool::{Ending, Signal},
};

const MAX_PACKET_BYTES: usize = 16 * 1024;
const IDLE: Status = Status::SERVER_STATUS_AUTOCOMMIT;
const BINARY_COLLATION: u16 = 63;

/// A client that has logged in to the console.
pub struct ConsoleSession {
    frontend: Arc<Frontend>,
    registration: Registration,
    link: Link,
    capabilities: Capabilities,
    sequence: u8,
}

impl ConsoleSession {
    pub(super) fn greet(
        frontend: Arc<Frontend>,
        registration: Registration,
        mut link: Link,
        capabilities: Capabilities,
        mut sequence: u8,
    ) -> Self {
        write_ok(&mut link.outbox, &mut sequence, marker::OK, IDLE);
        Self { frontend, registration, link, capabilities, sequence }
    }

    pub async fn serve(mut self, interpreter: &impl Interpreter) {
        let borrower = self.registration.borrower.clone();
        tokio::select! {
            biased;
            _ = self.run(interpreter) => {}
            signals = borrower.signals.wait(Signal::KILL | Signal::DISMISS | Signal::EXPIRED) => {
                borrower.note_ending(Ending::of_signals(signals));
                MyError::from(ClientError::terminated(signals)).write(&mut self.link.outbox, &mut 1);
            }
        }
        self.link.hang_up().await;
    }

    async fn run(&mut self, interpreter: &impl Interpreter) -> std::io::Result<()> {
        loop {
            // A client that does not read gets nothing more, and one that floods leaves others their turn.
            self.link.flush().await;
            tokio::task::yield_now().await;
            let outcome = match wire::receive(&mut self.link, &mut self.sequence, MAX_PACKET_BYTES).await {
                Ok(payload) => match payload.split_first() {
                    Some((&command::QUIT, _)) => return Ok(()),
                    Some((&command::QUERY, text)) => self.query(interpreter, &String::from_utf8_lossy(text)).await,
                    Some((&(command::PING | command::RESET_CONNECTION), _)) => self.query(interpreter, "").await,
                    _ => Err(code::UNKNOWN_COM.with("the console takes only queries in the text protocol")),
                },
                Err(error) => {
                    code::NET_READ.with(&error).write(&mut self.link.outbox, &mut self.sequence);
                    return Err(error);
                }
            };
            outcome.unwrap_or_else(|error| error.write(&mut self.link.outbox, &mut self.sequence));
        }
    }

    async fn query<I: Interpreter>(&mut self, interpreter: &I, text: &str) -> Result<(), MyError> {
        let commands = interpreter.parse(text)?;
        if commands.len() > 1 && !self.capabilities.contains(Capabilities::CLIENT_MULTI_STATEMENTS) {
            return Err(code::PARSE.with("this client has not enabled several statements in one query"));
        }
        if commands.is_empty() {
            self.write_ok(IDLE);
        }
        for (index, command) in commands.iter().enumerate() {
            let status = if index + 1 < commands.len() { IDLE | Status::SERVER_MORE_RESULTS_EXISTS } else { IDLE };
            let mut table = interpreter.show(command);
            if I::changes_anything(command) {
                table = self.execute(interpreter, command).await?;
            }
            match table {
                Some(table) => self.write_table(&table, status),
                None => self.write_ok(status),
            }
        }
        Ok(())
    }

    /// Returns the command's warnings as rows, since few clients would ask for them.
    async fn execute<I: Interpreter>(
        &mut self,
        interpreter: &I,
        command: &I::Command,
    ) -> Result<Option<Table>, MyError> {
        self.frontend.authorize(&self.registration, &command.to_string())?;
        let departure = async { while self.link.inbox.len() < MAX_PACKET_BYTES && self.link.fill().await.is_ok() {} };
        let warnings = tokio::select! {
            biased;
            outcome = interpreter.execute(command) => outcome?,
            () = departure => return Err(code::QUERY_INTERRUPTED.with("the wait was given up; the command stays in force")),
        };
        let rows: Vec<_> = warnings.into_iter().map(|text| vec![Cell::Text(text)]).collect();
        Ok((!rows.is_empty()).then(|| Table { columns: vec![("warning", ColumnType::Text)], rows }))
    }

    fn write_ok(&mut self, status: Status) {
        write_ok(&mut self.link.outbox, &mut self.sequence, marker::OK, status);
    }

    fn write_table(&mut self, table: &Table, status: Status) {
        let (out, sequence) = (&mut self.link.outbox, &mut self.sequence);
        let wants_eof = !self.capabilities.contains(Capabilities::CLIENT_DEPRECATE_EOF);
        write_packet(out, sequence, |out| write_length(out, table.columns.len()));
        for (name, column_type) in &table.columns {
            write_packet(out, sequence, |out| write_column(out, name, *column_type));
        }
        if wants_eof {
            write_eof(out, sequence, status, 0);
        }
        for row in &table.rows {
            write_packet(out, sequence, |out| row.iter().for_each(|cell| write_cell(out, cell)));
        }
        if wants_eof { write_eof(out, sequence, status, 0) } else { write_ok(out, sequence, marker::EOF, status) }
    }
}

fn write_column(out: &mut Vec<u8>, name: &str, column_type: ColumnType) {
    let (collation, wire_type) = match column_type {
        ColumnType::Text => (LOGIN_COLLATION, WireType::MYSQL_TYPE_VAR_STRING),
        ColumnType::Int | ColumnType::Numeric => (BINARY_COLLATION, WireType::MYSQL_TYPE_LONGLONG),
    };
    ["def", "", "", "", name, ""].iter().for_each(|text| write_counted(out, text.as_bytes()));
    // After the type come the flags, the decimals and a filler.
    write_counted(out, &[&collation.to_le_bytes()[..], &1024u32.to_le_bytes(), &[wire_type as u8], &[0; 5]].concat());
}

fn write_cell(out: &mut Vec<u8>, cell: &Cell) {
    match cell {
        Cell::Null => out.push(marker::NULL),
        Cell::Text(text) => write_counted(out, text.as_bytes()),
        Cell::Int(number) => write_counted(out, number.to_string().as_bytes()),
        Cell::Numeric(number) => write_counted(out, number.to_string().as_bytes()),
    }
}
