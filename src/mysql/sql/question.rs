//! Recognises the statements that only ask what the last one has left. leasepool can give their rows itself.

use super::{Dialect, Effects, Scan, words};

/// A longer text is not looked at.
const MAX_BYTES: usize = 512;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Question {
    Conditions {
        only_errors: bool,
        skipped: u16,
        most: u16,
    },
    /// One row of numbers.
    Counts([Option<Count>; 5]),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Count {
    Warnings,
    Errors,
    Rows,
    FoundRows,
    InsertId,
}

impl Question {
    pub fn asks_for(self, count: Count) -> bool {
        matches!(self, Self::Counts(counts) if counts.contains(&Some(count)))
    }

    /// `scan` is that of `text`.
    #[inline]
    pub fn of(scan: &Scan, text: &[u8], dialect: Dialect) -> Option<Self> {
        let may_ask = scan.effects.intersects(Effects::READS_LEFTOVERS | Effects::INSERT_ID);
        (may_ask && !scan.effects.intersects(Effects::SEVERAL | Effects::USES_TABLES))
            .then(|| Self::parse(text, dialect))?
    }

    fn parse(text: &[u8], dialect: Dialect) -> Option<Self> {
        let words = (text.len() <= MAX_BYTES).then(|| words(text, dialect))?;
        let words: Vec<_> = words.iter().map(String::as_str).collect();
        let number = |word: &str| word.parse::<u64>().ok().map(|number| number.try_into().unwrap_or(u16::MAX));
        let one = |count| Some(Self::Counts([Some(count), None, None, None, None]));
        match words[..] {
            ["show", "count", "(", "*", ")", "warnings"] => one(Count::Warnings),
            ["show", "count", "(", "*", ")", "errors"] => one(Count::Errors),
            ["show", kind @ ("warnings" | "errors"), ref limit @ ..] => {
                let (skipped, most) = match *limit {
                    [] => (0, u16::MAX),
                    ["limit", most] => (0, number(most)?),
                    ["limit", skipped, ",", most] | ["limit", most, "offset", skipped] => {
                        (number(skipped)?, number(most)?)
                    }
                    _ => return None,
                };
                Some(Self::Conditions { only_errors: kind == "errors", skipped, most })
            }
            ["select", ref items @ ..] => {
                let items = items.strip_suffix(&["limit", "1"]).unwrap_or(items);
                let mut counts = [None; 5];
                for (index, item) in
                    items.strip_suffix(&["from", "dual"]).unwrap_or(items).split(|word| *word == ",").enumerate()
                {
                    *counts.get_mut(index)? = Some(count_in(item)?);
                }
                Some(Self::Counts(counts))
            }
            _ => None,
        }
    }
}

fn count_in(item: &[&str]) -> Option<Count> {
    let (name, alias) = match *item {
        ["@@", "session" | "local", ".", name, ref alias @ ..] | ["@@", name, ref alias @ ..] => (name, alias),
        [name, "(", ")", ref alias @ ..] => (name, alias),
        _ => return None,
    };
    let count = match name {
        "warning_count" => Count::Warnings,
        "error_count" => Count::Errors,
        "row_count" => Count::Rows,
        "found_rows" => Count::FoundRows,
        "last_insert_id" | "identity" => Count::InsertId,
        _ => return None,
    };
    matches!(alias, [] | [_] | ["as", _]).then_some(count)
}
