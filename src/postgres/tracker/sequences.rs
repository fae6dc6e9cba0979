//! Keeps `currval` and `lastval` from returning a value that another client drew on the same backend.
//!
//! DISCARD SEQUENCES forgets every value, so it is safe only before the client's transaction has drawn one. Later on,
//! the locks tell whose a value is, because `nextval` locks its sequence until the transaction ends. A client that has
//! read a sequence once gets the discard at the start of each loan, so it needs that check only once.

use super::{context::Context, expected::ScriptKind, outcome::NotSent, staging::await_script};
use crate::postgres::{
    sql::{Flags, SequenceName},
    wire::Script,
};

pub const DISCARD: [&str; 3] = ["BEGIN", "DISCARD SEQUENCES", "COMMIT"];

const ANY_SEQUENCE: &str = "ANY (SELECT seqrelid FROM pg_catalog.pg_sequence)";
const FIRST: &str = "pg_catalog.convert_from($1, pg_catalog.pg_client_encoding())";
const SECOND: &str = "pg_catalog.convert_from($2, pg_catalog.pg_client_encoding())";

/// What the locks of the client's transaction have shown, for the message that is being held back.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum SequenceCheck {
    #[default]
    NotSent,
    /// So far, the client has drawn every value that the message reads.
    Own,
    Foreign,
}

/// Discards the backend's values, unless the client itself has drawn its last value and those of `names`.
pub fn hide_others(cx: &mut Context, names: &[SequenceName], is_query: bool) -> Result<(), NotSent> {
    if cx.server.has_private_sequences {
        return Ok(());
    }
    cx.server.replies.require_settled()?;
    let loan = &mut cx.server.loan;
    if loan.staged.sequences == SequenceCheck::Own {
        return Ok(());
    }
    let is_in_transaction = loan.batch.has_execute || loan.transaction.is_in_block(cx.server.status);
    let is_named = |name: &SequenceName| matches!(name, SequenceName::Literal(_) | SequenceName::OfColumn(..));
    let can_check =
        names.iter().all(is_named) && (names.is_empty() || !loan.suspicions.suspects(Flags::LOCKS_SEQUENCE));
    let mut script = Script::new(cx.pipe.inject());
    if is_in_transaction && can_check && loan.staged.sequences == SequenceCheck::NotSent {
        loan.staged.sequences = SequenceCheck::Own;
        write_check(&mut script, names);
        return Err(await_script(cx.server, script.end(), ScriptKind::CheckSequences, is_query));
    }
    // The script commits, or a Query that follows would join its implicit transaction. It must not commit the client's.
    let steps = if is_in_transaction { &DISCARD[1..2] } else { &DISCARD };
    steps.iter().for_each(|sql| script.run(sql));
    cx.server.has_private_sequences = true;
    Err(await_script(cx.server, script.end(), ScriptKind::DiscardSequences, is_query))
}

/// Writes queries that each return a row if the transaction has not drawn the value.
fn write_check(script: &mut Script, names: &[SequenceName]) {
    let mut unless_locked = |sequence: &str, values: &[&[u8]]| {
        let sql = format!(
            "SELECT WHERE NOT EXISTS (SELECT FROM pg_catalog.pg_locks \
             WHERE pid OPERATOR(pg_catalog.=) pg_catalog.pg_backend_pid() \
             AND mode OPERATOR(pg_catalog.=) 'RowExclusiveLock' AND relation OPERATOR(pg_catalog.=) {sequence})"
        );
        script.prepare(&sql, values.len() as u16);
        script.execute(values);
    };
    unless_locked(ANY_SEQUENCE, &[]);
    for name in names {
        match name {
            SequenceName::Literal(name) => unless_locked(&format!("pg_catalog.to_regclass({FIRST})"), &[name]),
            SequenceName::OfColumn(table, column) => {
                let table_if_any = format!("pg_catalog.to_regclass({FIRST})::pg_catalog.text");
                let sequence =
                    format!("pg_catalog.to_regclass(pg_catalog.pg_get_serial_sequence({table_if_any}, {SECOND}))");
                unless_locked(&sequence, &[table, column]);
            }
            SequenceName::Parameter(_) | SequenceName::Unknown => {}
        }
    }
}
