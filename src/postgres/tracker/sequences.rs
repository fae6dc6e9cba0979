//! Keeps `currval` and `lastval` from returning a value that another client drew on the same backend.
//!
//! DISCARD SEQUENCES forgets every value, so it is safe only before the client's transaction has drawn one. Later on,
//! the locks tell whose a value is, because `nextval` locks its sequence until the transaction ends. A client that has
//! read a sequence once gets the discard at the start of each loan, so it needs that check only once.

use super::{
    context::Context,
    expected::ScriptKind,
    outcome::NotSent,
    server::ServerSession,
    staging::await_script,
    transaction::{FAILED, IDLE},
};
use crate::postgres::{
    sql::{Effects, Flags, SequenceName},
    wire::Script,
};

pub const DISCARD: [&str; 3] = ["BEGIN", "DISCARD SEQUENCES", "COMMIT"];

const ANY_SEQUENCE: &str = "ANY (SELECT seqrelid FROM pg_catalog.pg_sequence)";
const FIRST: &str = "pg_catalog.convert_from($1, pg_catalog.pg_client_encoding())";
const SECOND: &str = "pg_catalog.convert_from($2, pg_catalog.pg_client_encoding())";

/// After it has run unknown code, a client is expected to do so again for this many loans.
const LOANS_AFTER_UNKNOWN_CODE: u8 = 8;

/// Predicts whether a client's loan will read a sequence. A discard at the start of a loan costs no round trip.
#[derive(Default)]
pub struct SequenceUse {
    /// The client has called `currval` or `lastval`.
    has_read: bool,
    loans_left: u8,
}

impl SequenceUse {
    pub fn note(&mut self, effects: &Effects) {
        self.has_read |= effects.flags.contains(Flags::READS_SEQUENCE);
        if effects.runs_unknown_code() {
            self.loans_left = LOANS_AFTER_UNKNOWN_CODE;
        }
    }

    /// Counts a loan, and returns whether it is likely to read a sequence.
    #[inline]
    pub fn start_loan(&mut self) -> bool {
        let is_likely = self.has_read || self.loans_left > 0;
        self.loans_left = self.loans_left.saturating_sub(1);
        is_likely
    }
}

/// What the locks of the client's transaction have shown, for the message that is being held back.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum SequenceCheck {
    #[default]
    NotSent,
    /// So far, the client has drawn every value that the message reads.
    Own,
    Foreign,
}

/// Whether a discard could lose the client's own values or take its snapshot too early. A long Query is then read
/// whole, to see whether it needs one.
#[inline]
pub fn is_discard_risky(server: &ServerSession) -> bool {
    !server.has_private_sequences && is_in_transaction(server)
}

fn is_in_transaction(server: &ServerSession) -> bool {
    server.loan.batch.has_execute || server.loan.transaction.status(server.status) != IDLE
}

/// Hides other clients' values from SQL with these effects.
pub fn stage(cx: &mut Context, effects: &Effects, is_query: bool) -> Result<(), NotSent> {
    cx.client.sequences.note(effects);
    let is_needed = effects.flags.intersects(Flags::READS_SEQUENCE | Flags::LOCKS_SEQUENCE)
        || effects.runs_unknown_code() && !would_disturb(cx.server, effects);
    if is_needed { hide_others(cx, &effects.sequences, is_query) } else { Ok(()) }
}

/// Whether a script ahead of this SQL could change its outcome. Unknown code seldom reads a sequence, so that is not
/// risked for it. While replies are owed the status is not known, and the message will be offered again.
fn would_disturb(server: &ServerSession, effects: &Effects) -> bool {
    let has_failed = server.loan.transaction.status(server.status) == FAILED;
    let needs_no_snapshot = effects.flags.intersects(Flags::PRECEDES_SNAPSHOT | Flags::BEGINS);
    server.replies.is_settled() && (has_failed || needs_no_snapshot && is_in_transaction(server))
}

/// Hides other clients' values from SQL that is streamed. Its tail may read any sequence, and by then it is too late
/// to send anything ahead of it.
pub fn stage_streamed(cx: &mut Context, is_query: bool) -> Result<(), NotSent> {
    hide_others(cx, &[SequenceName::Unknown], is_query)
}

/// Discards the backend's values, unless the client itself has drawn its last value and those of `names`.
fn hide_others(cx: &mut Context, names: &[SequenceName], is_query: bool) -> Result<(), NotSent> {
    if cx.server.has_private_sequences || names.is_empty() && cx.server.loan.has_own_last_value {
        return Ok(());
    }
    cx.server.replies.require_settled()?;
    let is_in_transaction = is_in_transaction(cx.server);
    let loan = &mut cx.server.loan;
    if loan.staged.sequences == SequenceCheck::Own {
        loan.has_own_last_value = true;
        return Ok(());
    }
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
