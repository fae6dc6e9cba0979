//! Scans SQL text for anything that may outlast its transaction, in linear time and constant memory, with no I/O.
//!
//! The scan only raises suspicions. When the transaction ends, a probe (a query of leasepool's own) asks the server
//! what really happened, so a false alarm costs one probe.
//!
//! `screen` clears most queries at a glance.
//! Other text passes through the [`Scanner`] in `lexer`, which splits it into tokens. The `classifier` turns the tokens into
//! [`Effects`]. `set_config` and `currval` read the arguments of calls to those functions, and `names` adds the effects
//! of the [`Suspects`] that the SQL names. `reads` says whether a replica could run it.
//! Two modules stand apart from the scan: `plain` recognises the few statements
//! that need no backend, and [`redact()`] removes literals from logged SQL.

mod classifier;
mod currval;
mod databases;
mod effects;
mod lexer;
mod names;
mod plain;
mod reads;
mod redact;
mod screen;
mod set_config;
#[cfg(test)]
mod tests;
mod token;

use std::sync::Arc;

pub use classifier::Language;
use classifier::{Classifier, Scanned};
pub use currval::SequenceName;
pub use effects::{Effects, Flags, IDENTITIES, LITERAL_SETTINGS, MAX_SETTINGS, Name, NameUse};
pub use lexer::{Dialect, Scanner};
pub use names::{Key, Suspects, Use};
pub use plain::{Begin, Plain, starts_with_query};
pub use redact::redact;

pub fn scan(sql: &[u8], dialect: Dialect) -> Effects {
    scan_with(sql, dialect, None)
}

#[inline]
pub fn scan_with(sql: &[u8], dialect: Dialect, suspects: Option<&Arc<Suspects>>) -> Effects {
    if is_ordinary_query(sql, suspects) { Flags::PLANNABLE.into() } else { scan_in_full(sql, dialect, suspects) }
}

/// Whether a quick pass shows that the scan would find nothing but [`Flags::PLANNABLE`], in any dialect.
#[inline]
pub fn is_ordinary_query(sql: &[u8], suspects: Option<&Arc<Suspects>>) -> bool {
    suspects.is_none() && screen::is_ordinary_query(sql)
}

#[inline(never)]
fn scan_in_full(sql: &[u8], dialect: Dialect, suspects: Option<&Arc<Suspects>>) -> Effects {
    let mut scanner = Scanner::new(dialect, suspects);
    scanner.feed(sql);
    let mut effects = scanner.finish();
    if effects.flags.intersects(Flags::UNKNOWN_CODE | Flags::DDL) {
        effects.guess_from(sql);
    }
    if effects.flags.is_empty() && Plain::of(sql.strip_suffix(b"\0").unwrap_or(sql)).is_some_and(Plain::is_end) {
        effects.flags = Flags::ONLY_ENDS;
    }
    effects
}

/// Returns a routine's own effects, and the names that its body uses.
pub fn scan_body(body: &[u8], language: Language, judges_reads: bool) -> (Effects, Vec<Key>) {
    let mut scanner = Scanner::with(Dialect::default(), Classifier::for_body(language, judges_reads));
    scanner.feed(body);
    let Scanned { effects, names, .. } = scanner.end();
    (effects, names.iter().flat_map(|names| names.keys()).collect())
}
