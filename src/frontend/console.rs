//! What a protocol needs to serve the admin console: an interpreter for its commands, and the tables that it returns.

use std::fmt::Display;

use super::ClientError;

/// Knows what the console's commands mean, and nothing of how they are sent.
pub trait Interpreter: Sync {
    type Command: Clone + Send + Sync + Display;

    fn parse(&self, text: &str) -> Result<Vec<Self::Command>, ClientError>;

    /// Returns the command's table, if it is one that shows something.
    fn show(&self, command: &Self::Command) -> Option<Table>;

    fn changes_anything(command: &Self::Command) -> bool;

    /// Runs a command that changes something, and returns its warnings. Call `Frontend::authorize` first. The
    /// future may be dropped at any point, so it must act before it waits.
    fn execute(&self, command: &Self::Command) -> impl Future<Output = Result<Vec<String>, ClientError>> + Send;

    /// The word that tells the client which command has completed.
    fn tag(command: &Self::Command) -> &str;
}

#[derive(Debug, Default)]
pub struct Table {
    pub columns: Vec<(&'static str, ColumnType)>,
    pub rows: Vec<Vec<Cell>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ColumnType {
    Text,
    Int,
    Numeric,
}

#[derive(Debug)]
pub enum Cell {
    Null,
    Text(String),
    Int(i32),
    Numeric(u64),
}

/// Builds a table a column at a time, so that each name stands beside its value.
pub struct Columns<'s, Row> {
    source: &'s [Row],
    table: Table,
}

impl<'s, Row> Columns<'s, Row> {
    pub fn of(source: &'s [Row]) -> Self {
        Self { source, table: Table { columns: Vec::new(), rows: source.iter().map(|_| Vec::new()).collect() } }
    }

    fn add(mut self, name: &'static str, column_type: ColumnType, cell: impl Fn(&'s Row) -> Option<Cell>) -> Self {
        self.table.columns.push((name, column_type));
        for (cells, row) in self.table.rows.iter_mut().zip(self.source) {
            cells.push(cell(row).unwrap_or(Cell::Null));
        }
        self
    }

    pub fn text<T: Display>(self, name: &'static str, value: impl Fn(&'s Row) -> T) -> Self {
        self.text_or_null(name, |row| Some(value(row)))
    }

    pub fn text_or_null<T: Display>(self, name: &'static str, value: impl Fn(&'s Row) -> Option<T>) -> Self {
        self.add(name, ColumnType::Text, |row| Some(Cell::Text(value(row)?.to_string())))
    }

    pub fn int<T: TryInto<i32>>(self, name: &'static str, value: impl Fn(&'s Row) -> T) -> Self {
        self.int_or_null(name, |row| Some(value(row)))
    }

    pub fn int_or_null<T: TryInto<i32>>(self, name: &'static str, value: impl Fn(&'s Row) -> Option<T>) -> Self {
        self.add(name, ColumnType::Int, |row| Some(Cell::Int(value(row)?.try_into().unwrap_or(i32::MAX))))
    }

    pub fn numeric(self, name: &'static str, value: impl Fn(&'s Row) -> u64) -> Self {
        self.numeric_or_null(name, |row| Some(value(row)))
    }

    pub fn numeric_or_null(self, name: &'static str, value: impl Fn(&'s Row) -> Option<u64>) -> Self {
        self.add(name, ColumnType::Numeric, |row| value(row).map(Cell::Numeric))
    }

    pub fn done(self) -> Table {
        self.table
    }
}
