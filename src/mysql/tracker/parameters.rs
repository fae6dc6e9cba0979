//! Puts the values of an execute into the expressions of its statement, such as the name in `GET_LOCK(?, 0)`.

use mysql_common::constants::ColumnType::{self, *};

use super::plan::types_flag_at;
use crate::mysql::{
    sql::{Encoding, Hold, Scan},
    state::{Statement, text_literal},
    wire::Fields,
};

/// `payload` is the execute, unless only a part of its values is at hand.
#[cold]
pub fn bind(scan: &mut Scan, statement: &Statement, payload: Option<&[u8]>, encoding: Encoding) {
    let Some(traces) = &mut scan.traces else { return };
    let literals = payload.and_then(|payload| read_literals(statement, payload, encoding)).unwrap_or_default();
    for lock in std::mem::take(&mut traces.locks) {
        match lock.bind(|index| literals.get(usize::from(index))?.clone()) {
            Some(bound) => traces.locks.insert(bound),
            None => traces.opened.insert(Hold::UnnamedLock),
        };
    }
}

/// Has SQL for the strings and most numbers among the parameters.
fn read_literals(statement: &Statement, payload: &[u8], encoding: Encoding) -> Option<Vec<Option<String>>> {
    let flag_at = types_flag_at(statement.parameters);
    let (nulls, has_types) = (payload.get(types_flag_at(0)..flag_at)?, *payload.get(flag_at)? != 0);
    let mut values = Fields(payload.get(flag_at + 1 + if has_types { statement.types.len() } else { 0 }..)?);
    let read = |(index, &[kind, flags]): (usize, &[u8; 2])| {
        let width = match ColumnType::try_from(kind).ok()? {
            _ if nulls.get(index / 8)? >> (index % 8) & 1 == 1 => return Some(Some("NULL".to_owned())),
            MYSQL_TYPE_TINY => 1,
            MYSQL_TYPE_SHORT | MYSQL_TYPE_YEAR => 2,
            MYSQL_TYPE_LONG | MYSQL_TYPE_INT24 => 4,
            MYSQL_TYPE_LONGLONG => 8,
            MYSQL_TYPE_FLOAT => return values.bytes(4).ok().map(|_| None),
            // JavaScript's drivers send every number in this way.
            MYSQL_TYPE_DOUBLE => {
                let number = f64::from_le_bytes(values.bytes(8).ok()?.try_into().ok()?);
                return Some(number.is_finite().then(|| format!(" {number:e} ")));
            }
            MYSQL_TYPE_DATE | MYSQL_TYPE_TIME | MYSQL_TYPE_DATETIME | MYSQL_TYPE_TIMESTAMP => {
                return values.counted().ok().map(|_| None);
            }
            _ => return Some(encoding.decode(values.counted().ok()?).map(|text| text_literal(text.as_bytes()))),
        };
        let unsigned = values.bytes(width).ok()?.iter().rfold(0, |number, byte| number << 8 | i128::from(*byte));
        let is_negative = flags == 0 && unsigned >> (8 * width - 1) == 1;
        Some(Some(format!(" {} ", unsigned - (i128::from(is_negative) << (8 * width)))))
    };
    statement.types.as_chunks().0.iter().enumerate().map(read).collect()
}
