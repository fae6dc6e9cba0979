//! What a SHOW answers, and its form on the wire.

use std::fmt::Display;

use crate::postgres::wire::write;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Kind {
    Text,
    Int,
    Numeric,
}

#[derive(Debug, Default)]
pub struct Table {
    columns: Vec<(&'static str, Kind)>,
    rows: Vec<Vec<Cell>>,
}

#[derive(Debug)]
enum Cell {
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

    fn add(mut self, name: &'static str, kind: Kind, cell: impl Fn(&'s Row) -> Option<Cell>) -> Self {
        self.table.columns.push((name, kind));
        self.table
            .rows
            .iter_mut()
            .zip(self.source)
            .for_each(|(cells, row)| cells.push(cell(row).unwrap_or(Cell::Null)));
        self
    }

    pub fn text<T: Display>(self, name: &'static str, value: impl Fn(&'s Row) -> T) -> Self {
        self.text_or_null(name, |row| Some(value(row)))
    }

    pub fn text_or_null<T: Display>(self, name: &'static str, value: impl Fn(&'s Row) -> Option<T>) -> Self {
        self.add(name, Kind::Text, |row| Some(Cell::Text(value(row)?.to_string())))
    }

    pub fn int<T: TryInto<i32>>(self, name: &'static str, value: impl Fn(&'s Row) -> T) -> Self {
        self.int_or_null(name, |row| Some(value(row)))
    }

    pub fn int_or_null<T: TryInto<i32>>(self, name: &'static str, value: impl Fn(&'s Row) -> Option<T>) -> Self {
        self.add(name, Kind::Int, |row| Some(Cell::Int(value(row)?.try_into().unwrap_or(i32::MAX))))
    }

    pub fn numeric(self, name: &'static str, value: impl Fn(&'s Row) -> u64) -> Self {
        self.numeric_or_null(name, |row| Some(value(row)))
    }

    pub fn numeric_or_null(self, name: &'static str, value: impl Fn(&'s Row) -> Option<u64>) -> Self {
        self.add(name, Kind::Numeric, |row| value(row).map(Cell::Numeric))
    }

    pub fn done(self) -> Table {
        self.table
    }
}

/// A Bind's result formats: none, one for all, or one for each column.
#[derive(Debug, Clone, Default)]
pub(super) struct Formats(pub Vec<bool>);

impl Formats {
    fn is_binary(&self, column: usize) -> bool {
        self.0.get(column).or(self.0.first()).copied().unwrap_or(false)
    }
}

impl Table {
    pub(super) fn write_description(&self, formats: &Formats, out: &mut Vec<u8>) {
        let mut body = (self.columns.len() as u16).to_be_bytes().to_vec();
        for (column, (name, kind)) in self.columns.iter().enumerate() {
            let (oid, size): (u32, i16) = match kind {
                Kind::Text => (25, -1),
                Kind::Int => (23, 4),
                Kind::Numeric => (1700, -1),
            };
            let (no_table, no_modifier, format) = ([0; 6], [0xFF; 4], [0, formats.is_binary(column).into()]);
            body.extend(
                [name.as_bytes(), b"\0", &no_table, &oid.to_be_bytes(), &size.to_be_bytes(), &no_modifier, &format]
                    .concat(),
            );
        }
        write::message(out, b'T', &[&body]);
    }

    /// Takes up to `most` rows off the top. Returns whether that was the last of them.
    pub(super) fn write_rows(&mut self, most: usize, formats: &Formats, out: &mut Vec<u8>) -> bool {
        for row in self.rows.drain(..most.min(self.rows.len())) {
            let mut body = (row.len() as u16).to_be_bytes().to_vec();
            for (column, cell) in row.into_iter().enumerate() {
                let value = cell.encode(formats.is_binary(column));
                body.extend(value.as_ref().map_or(-1, |value| value.len() as i32).to_be_bytes());
                body.extend(value.unwrap_or_default());
            }
            write::message(out, b'D', &[&body]);
        }
        self.rows.is_empty()
    }
}

impl Cell {
    fn encode(self, is_binary: bool) -> Option<Vec<u8>> {
        Some(match (self, is_binary) {
            (Self::Null, _) => return None,
            (Self::Text(text), _) => text.into_bytes(),
            (Self::Int(number), false) => number.to_string().into_bytes(),
            (Self::Numeric(number), false) => number.to_string().into_bytes(),
            (Self::Int(number), true) => number.to_be_bytes().to_vec(),
            (Self::Numeric(number), true) => binary_numeric(number),
        })
    }
}

/// The count of base-10000 digits, the weight of the first, the sign, the scale, and the digits.
fn binary_numeric(number: u64) -> Vec<u8> {
    let count = number.checked_ilog(10_000).map_or(0, |weight| weight + 1);
    let digits = (0..count).rev().map(|place| (number / 10_000u64.pow(place) % 10_000) as u16);
    [count as u16, count.saturating_sub(1) as u16, 0, 0].into_iter().chain(digits).flat_map(u16::to_be_bytes).collect()
}
