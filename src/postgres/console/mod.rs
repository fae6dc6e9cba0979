//! Serves the admin console over the simple and the extended protocol.
//!
//! A [`ConsoleSession`] reads each message, and keeps the client's statements and portals. It hands the text to an
//! [`Interpreter`], which alone knows what the commands mean, and `table` encodes the rows that come back.

mod table;

use std::{collections::HashMap, sync::Arc};

use pgwire::messages::{
    data::{NoData, ParameterDescription},
    extendedquery::{BindComplete, CloseComplete, ParseComplete, PortalSuspended},
    response::{CommandComplete, EmptyQueryResponse},
};
use table::Formats;

use super::{
    login::Admitted,
    wire::{self, Fields, PgError, Violation, sqlstate, write},
};
use crate::{
    frontend::{ClientError, Frontend, Interpreter, Registration, Table},
    net::Link,
    pool::{Ending, Signal},
};

const MAX_MESSAGE_BYTES: usize = 16 * 1024;
const MAX_STATEMENTS: usize = 256;
const MAX_PORTALS: usize = 16;
/// Drivers parse the number and choose their features by it, so it must look like a real version.
const SERVER_VERSION: &str = concat!("18.0 (leasepool ", env!("CARGO_PKG_VERSION"), ")");
const ANNOUNCED: [(&str, &str); 8] = [
    ("server_version", SERVER_VERSION),
    ("server_encoding", "UTF8"),
    ("client_encoding", "UTF8"),
    ("DateStyle", "ISO, MDY"),
    ("TimeZone", "UTC"),
    ("integer_datetimes", "on"),
    ("standard_conforming_strings", "on"),
    ("is_superuser", "off"),
];

/// A client that has logged in to the console.
pub struct ConsoleSession {
    frontend: Arc<Frontend>,
    registration: Registration,
    link: Link,
}

/// The command is `None` where the text is empty.
struct Portal<Command> {
    command: Option<Command>,
    table: Option<Table>,
    formats: Formats,
}

enum ConsoleError {
    Error(PgError),
    Fatal(PgError),
}

impl From<Violation> for ConsoleError {
    fn from(violation: Violation) -> Self {
        Self::Fatal(violation.into())
    }
}

impl From<ClientError> for ConsoleError {
    fn from(error: ClientError) -> Self {
        Self::Error(error.into())
    }
}

fn error<T>(code: &str, text: impl std::fmt::Display) -> Result<T, ConsoleError> {
    Err(ConsoleError::Error(PgError::new(code, text)))
}

struct Conversation<'i, I: Interpreter> {
    session: ConsoleSession,
    interpreter: &'i I,
    statements: HashMap<Vec<u8>, Option<I::Command>>,
    portals: HashMap<Vec<u8>, Portal<I::Command>>,
}

impl ConsoleSession {
    pub(super) fn greet(frontend: Arc<Frontend>, admitted: Admitted, mut link: Link) -> Self {
        ANNOUNCED
            .iter()
            .for_each(|(name, value)| write::parameter_status(&mut link.outbox, name.as_bytes(), value.as_bytes()));
        admitted.announce(&[], &mut link);
        Self { frontend, registration: admitted.registration, link }
    }

    pub async fn serve(self, interpreter: &impl Interpreter) {
        let borrower = self.registration.borrower.clone();
        let mut conversation =
            Conversation { session: self, interpreter, statements: HashMap::new(), portals: HashMap::new() };
        let outcome = tokio::select! {
            biased;
            outcome = conversation.run() => outcome,
            signals = borrower.signals.wait(Signal::KILL | Signal::DISMISS | Signal::EXPIRED) => {
                borrower.note_ending(Ending::of_signals(signals));
                Err(ClientError::terminated(signals).into())
            }
        };
        let link = &mut conversation.session.link;
        if let Err(error) = outcome {
            error.write_fatal(&mut link.outbox);
        }
        link.hang_up().await;
    }
}

impl<I: Interpreter> Conversation<'_, I> {
    fn out(&mut self) -> &mut Vec<u8> {
        &mut self.session.link.outbox
    }

    fn send(&mut self, message: impl pgwire::messages::Message) {
        write::encode(self.out(), message);
    }

    async fn run(&mut self) -> Result<(), PgError> {
        let mut is_skipping = false;
        loop {
            // A client that does not read gets nothing more, and one that floods leaves others their turn.
            self.session.link.flush().await;
            tokio::task::yield_now().await;
            let (tag, body) = wire::receive(&mut self.session.link, MAX_MESSAGE_BYTES).await?;
            let fields = Fields(&body);
            let outcome = match tag {
                b'X' => return Ok(()),
                b'S' | b'H' => Ok(()),
                _ if is_skipping => continue,
                b'Q' => self.query(fields).await,
                b'P' => self.parse(fields),
                b'B' => self.bind(fields),
                b'D' => self.describe(fields),
                b'E' => self.execute(fields).await,
                b'C' => self.close(fields),
                _ => Err(Violation("the console takes no message of this type").into()),
            };
            match outcome {
                Err(ConsoleError::Fatal(error)) => return Err(error),
                Err(ConsoleError::Error(error)) => {
                    error.write_error(self.out());
                    is_skipping = true;
                }
                Ok(()) => {}
            }
            if matches!(tag, b'Q' | b'S') {
                is_skipping = false;
                write::ready(self.out(), b'I');
            }
        }
    }

    fn commands(&self, fields: &mut Fields) -> Result<Vec<I::Command>, ConsoleError> {
        Ok(self.interpreter.parse(&String::from_utf8_lossy(fields.text()?))?)
    }

    fn open(&self, command: Option<I::Command>, formats: Formats) -> Portal<I::Command> {
        Portal { table: command.as_ref().and_then(|command| self.interpreter.show(command)), command, formats }
    }

    async fn query(&mut self, mut fields: Fields<'_>) -> Result<(), ConsoleError> {
        let commands = self.commands(&mut fields)?;
        if commands.is_empty() {
            self.send(EmptyQueryResponse::new());
        }
        for command in commands {
            let mut portal = self.open(Some(command), Formats::default());
            portal.table.iter().for_each(|table| portal.formats.write_description(table, self.out()));
            self.run_portal(&mut portal, usize::MAX).await?;
            self.session.link.flush().await;
        }
        Ok(())
    }

    fn parse(&mut self, mut fields: Fields) -> Result<(), ConsoleError> {
        let (name, mut commands) = (fields.name()?, self.commands(&mut fields)?);
        if commands.len() > 1 {
            return error(sqlstate::SYNTAX_ERROR, "cannot insert multiple commands into a prepared statement");
        }
        if self.statements.len() >= MAX_STATEMENTS && !self.statements.contains_key(name) {
            return error(sqlstate::LIMIT_EXCEEDED, format!("the console keeps at most {MAX_STATEMENTS} statements"));
        }
        self.statements.insert(name.to_vec(), commands.pop());
        self.send(ParseComplete::new());
        Ok(())
    }

    fn statement(&self, name: &[u8]) -> Result<Option<I::Command>, ConsoleError> {
        let unknown = || {
            error(sqlstate::UNKNOWN_STATEMENT, format!("prepared statement \"{}\" does not exist", name.escape_ascii()))
        };
        self.statements.get(name).cloned().map_or_else(unknown, Ok)
    }

    fn take_portal(&mut self, name: &[u8]) -> Result<Portal<I::Command>, ConsoleError> {
        let unknown = || error(sqlstate::UNKNOWN_PORTAL, format!("portal \"{}\" does not exist", name.escape_ascii()));
        self.portals.remove(name).map_or_else(unknown, Ok)
    }

    fn bind(&mut self, mut fields: Fields) -> Result<(), ConsoleError> {
        let (portal, command) = (fields.name()?, self.statement(fields.name()?)?);
        fields.count().and_then(|formats| fields.bytes(formats * 2))?;
        if fields.count()? > 0 {
            return error(sqlstate::PROTOCOL_VIOLATION, "a command of the console takes no parameters");
        }
        if self.portals.len() >= MAX_PORTALS && !self.portals.contains_key(portal) {
            return error(sqlstate::LIMIT_EXCEEDED, format!("the console keeps at most {MAX_PORTALS} portals"));
        }
        let formats = (0..fields.count()?).map(|_| fields.count().map(|code| code == 1)).collect::<Result<_, _>>()?;
        self.portals.insert(portal.to_vec(), self.open(command, Formats(formats)));
        self.send(BindComplete::new());
        Ok(())
    }

    fn describe(&mut self, mut fields: Fields) -> Result<(), ConsoleError> {
        let (is_statement, name) = (fields.byte()? == b'S', fields.name()?);
        let portal =
            if is_statement { self.open(self.statement(name)?, Formats::default()) } else { self.take_portal(name)? };
        if is_statement {
            self.send(ParameterDescription::new(Vec::new()));
        }
        match &portal.table {
            Some(table) => portal.formats.write_description(table, self.out()),
            None => self.send(NoData::new()),
        }
        self.portals.extend((!is_statement).then(|| (name.to_vec(), portal)));
        Ok(())
    }

    async fn execute(&mut self, mut fields: Fields<'_>) -> Result<(), ConsoleError> {
        let (name, max_rows) = (fields.name()?, usize::try_from(fields.int()?).ok().filter(|max_rows| *max_rows > 0));
        let mut portal = self.take_portal(name)?;
        if !self.run_portal(&mut portal, max_rows.unwrap_or(usize::MAX)).await? {
            self.portals.insert(name.to_vec(), portal);
        }
        Ok(())
    }

    fn close(&mut self, mut fields: Fields) -> Result<(), ConsoleError> {
        match (fields.byte()?, fields.name()?) {
            (b'S', name) => drop(self.statements.remove(name)),
            (_, name) => drop(self.portals.remove(name)),
        }
        self.send(CloseComplete::new());
        Ok(())
    }

    /// Returns whether it has run to its end.
    async fn run_portal(&mut self, portal: &mut Portal<I::Command>, max_rows: usize) -> Result<bool, ConsoleError> {
        let Some(command) = &portal.command else {
            self.send(EmptyQueryResponse::new());
            return Ok(true);
        };
        if portal.table.as_mut().is_some_and(|table| !portal.formats.write_rows(table, max_rows, self.out())) {
            self.send(PortalSuspended::new());
            return Ok(false);
        }
        if I::changes_anything(command) {
            self.run_command(command).await?;
        }
        self.send(CommandComplete::new(I::tag(command).to_owned()));
        Ok(true)
    }

    async fn run_command(&mut self, command: &I::Command) -> Result<(), ConsoleError> {
        let ConsoleSession { frontend, registration, link } = &mut self.session;
        frontend.authorize(registration, &command.to_string())?;
        let signals = &registration.borrower.signals;
        // An earlier cancel was meant for another command.
        signals.take(Signal::CANCEL);
        let departure = async {
            while link.inbox.len() < MAX_MESSAGE_BYTES {
                link.fill().await?;
            }
            std::future::pending::<std::io::Result<()>>().await
        };
        let warnings = tokio::select! {
            biased;
            outcome = self.interpreter.execute(command) => outcome?,
            _ = signals.wait(Signal::CANCEL) => {
                return error(sqlstate::QUERY_CANCELED, "the wait was cancelled; the command stays in force");
            }
            Err(lost) = departure => return Err(ConsoleError::Fatal(lost.into())),
        };
        warnings.iter().for_each(|text| PgError::new(sqlstate::WARNING, text).write_warning(self.out()));
        Ok(())
    }
}
