//! A client's copy of what its last statement has left, and the rows with which that answers a [`Question`].
//!
//! The question still goes to a server, whose definitions of the columns the client gets. Only the rows are replaced.

use crate::mysql::{
    sql::{Count, Question},
    state::{Value, number},
    wire::write_counted,
};

/// Warnings that take more than this are not copied.
const MAX_BYTES: usize = 128 * 1024;

#[derive(Debug, Clone, PartialEq)]
pub enum Saved<T> {
    Copied(T),
    /// It has not been read yet. For warnings, this has their number.
    OnBackend(u16),
    Lost,
}

#[derive(Debug, Default)]
pub struct Copies {
    pub row_count: i64,
    pub found_rows: Saved<u64>,
    pub warnings: Saved<Option<Box<Warnings>>>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Warnings {
    /// The level, the number and the message of each.
    rows: Vec<[Box<[u8]>; 3]>,
    /// The server counts those beyond `max_error_count` too.
    count: usize,
}

impl<T: Default> Default for Saved<T> {
    fn default() -> Self {
        Self::Copied(T::default())
    }
}

impl Warnings {
    /// Takes the rows of SHOW WARNINGS.
    pub fn save(rows: Vec<Vec<Value>>, count: u16) -> Saved<Option<Box<Self>>> {
        let is_small = rows.iter().flatten().flatten().map(|field| field.len()).sum::<usize>() <= MAX_BYTES;
        let parse = |row: Vec<Value>| {
            number::<u32>(row.get(1)?)?;
            row.into_iter().collect::<Option<Vec<_>>>()?.try_into().ok()
        };
        match rows.into_iter().map(parse).collect::<Option<Vec<_>>>().filter(|_| is_small) {
            Some(rows) => Saved::Copied(Some(Box::new(Self { count: rows.len().max(count.into()), rows }))),
            None => Saved::Lost,
        }
    }
}

impl Copies {
    #[inline]
    pub fn are_on_backend(&self) -> bool {
        matches!(self.warnings, Saved::OnBackend(_)) || matches!(self.found_rows, Saved::OnBackend(_))
    }

    fn conditions(&self, only_errors: bool) -> Option<impl Iterator<Item = &[Box<[u8]>; 3]>> {
        let Saved::Copied(warnings) = &self.warnings else { return None };
        Some(warnings.iter().flat_map(|all| &all.rows).filter(move |[level, ..]| !only_errors || **level == *b"Error"))
    }

    fn count(&self, count: Count, insert_id: u64) -> Option<i128> {
        match (count, &self.found_rows, &self.warnings) {
            (Count::InsertId, ..) => Some(insert_id.into()),
            (Count::Rows, ..) => Some(self.row_count.into()),
            (Count::FoundRows, Saved::Copied(rows), _) => Some((*rows).into()),
            (Count::Warnings, _, Saved::Copied(warnings)) => {
                warnings.as_ref().map_or(0, |all| all.count).try_into().ok()
            }
            (Count::Errors, ..) => self.conditions(true)?.count().try_into().ok(),
            _ => None,
        }
    }

    pub fn can_answer(&self, question: Question) -> bool {
        match question {
            Question::Conditions { .. } => matches!(self.warnings, Saved::Copied(_)),
            Question::Counts(counts) => counts.into_iter().flatten().all(|count| self.count(count, 0).is_some()),
        }
    }

    /// Returns the payload of each row. A binary row starts with a zero and a map of its NULLs, which is one byte here.
    pub fn answer(&self, question: Question, insert_id: u64, is_binary: bool) -> Vec<Vec<u8>> {
        let new_row = || if is_binary { vec![0, 0] } else { Vec::new() };
        match question {
            Question::Conditions { only_errors, skipped, most } => {
                let write = |[level, code, message]: &[Box<[u8]>; 3]| {
                    let mut row = new_row();
                    write_counted(&mut row, level);
                    match is_binary {
                        true => row.extend(number::<u32>(&Some(code.clone())).unwrap_or_default().to_le_bytes()),
                        false => write_counted(&mut row, code),
                    }
                    write_counted(&mut row, message);
                    row
                };
                self.conditions(only_errors)
                    .into_iter()
                    .flatten()
                    .skip(skipped.into())
                    .take(most.into())
                    .map(write)
                    .collect()
            }
            Question::Counts(counts) => {
                let mut row = new_row();
                for number in counts.into_iter().flatten().filter_map(|count| self.count(count, insert_id)) {
                    match is_binary {
                        true => row.extend_from_slice(&number.to_le_bytes()[..8]),
                        false => write_counted(&mut row, number.to_string().as_bytes()),
                    }
                }
                vec![row]
            }
        }
    }
}
