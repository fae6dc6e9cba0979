//! Follows the protocol between a client and the backend that it has borrowed. It only edits bytes, and does no I/O.
//!
//! The tracker decides when the backend is free for another client, and makes any backend look like the client's own
//! connection. Every message that needs a reply adds an [`Expected`] entry to one ordered queue. The queue shows
//! whether a reply is for the client or the tracker, and which messages an error makes the server skip.
//!
//! A *loan* lasts from when a client borrows a backend until it gives it back. A *probe* is a query
//! that asks the server what state the client has left there. State that cannot move to another
//! backend *pins* the client to this one.
//!
//! # Main types
//!
//! - [`ClientSession`] lasts as long as the client's connection, and [`ServerSession`] as long as the backend's.
//! - [`Tracker`] borrows one of each, and is the entry point for the relay.
//! - `LoanState` is the part of a [`ServerSession`] that lasts for one loan. It is made of `Batch`, `Transaction`,
//!   `Suspicions`, `UnnamedChanges` and `Aliases`, each in a file of its own.
//! - `Context` lends both sessions and the pipe to the functions that handle messages.
//!
//! # The path of a query
//!
//! 1. `client` reads messages until one needs a backend, and `local` answers the others. The relay borrows a backend
//!    and calls [`Tracker::start`]. In a pool with replicas, `access` first says which server the request needs.
//! 2. `requests` scans the SQL, forwards the message and adds an entry to the `reply_queue`. It hands Parse, Bind,
//!    Describe and Close to `prepared`, which maps the client's statement names onto the backend's. If the backend
//!    lacks the statement, or other SQL must run first, `staging` sends that and the message waits.
//! 3. `replies` matches each reply with the front of the queue. `errors` rewrites an error, and undoes the records of
//!    the messages that the server skips after it.
//! 4. At the last ReadyForQuery, `suspicions` says whether the relay must probe for state that was left behind.
//!    If nothing pins the backend, the relay calls [`Tracker::finish`] and gives it back.

mod access;
mod aliases;
mod batch;
mod client;
mod context;
mod errors;
mod expected;
mod failures;
mod framing;
mod last_statement;
mod loan;
mod local;
mod outcome;
mod prepared;
mod refusal;
mod replies;
mod reply_queue;
mod requests;
mod sequences;
mod server;
mod staging;
mod suspicions;
#[cfg(test)]
mod tests;
mod transaction;
mod unnamed;

use std::sync::Arc;

pub use crate::frontend::SessionRules;
pub use access::judge_reply;
pub use client::ClientSession;
pub use local::Shortcuts;
pub use outcome::{Fault, Stop};
pub use server::ServerSession;
pub use suspicions::PIN_REASONS;

use self::{
    context::Context,
    expected::{Expected, ScriptKind},
    loan::LoanPhase,
    transaction::IDLE,
    unnamed::UnnamedStatement,
};
use super::{
    sql::{Effects, Flags},
    state::Settings,
    wire::{PgError, Script, sqlstate, write},
};
use crate::{frontend::Isolation, net::Pipe};

/// Tracks a client and the backend that it has borrowed. The result never depends on how the bytes were chunked.
///
/// Call [`start`](Self::start) once, then [`handle_client`](Self::handle_client) and
/// [`handle_server`](Self::handle_server) in any order; each leaves in its pipe what it cannot take yet.
/// Whenever [`is_idle`](Self::is_idle), run the probe if one is due, and then the backend may be released.
pub struct Tracker<'a> {
    pub client: &'a mut ClientSession,
    pub server: &'a mut ServerSession,
    pub rules: &'a SessionRules,
}

impl Tracker<'_> {
    /// Whether the backend must be reset before this client uses it.
    pub fn needs_reset(&self) -> bool {
        let is_stranger = self.server.last_client != 0 && self.server.last_client != self.client.id;
        is_stranger && (self.rules.isolation == Isolation::Strict || self.server.last_user != self.client.user)
            || self.server.discoveries < self.client.discoveries && self.server.last_client != 0
    }

    /// Whether the caller must set up the backend in separate round trips, which can be retried, before `start`.
    pub fn needs_set_up(&self) -> bool {
        self.client.is_in_failed_transaction()
            || (self.client.settings.needs_round_trip || self.server.settings.needs_round_trip)
                && (self.has_other_settings() || self.needs_reset())
    }

    /// Whether the backend may have a setting that is not the client's.
    pub fn has_other_settings(&self) -> bool {
        self.server.settings.fingerprint != self.client.settings.fingerprint
            || self.server.has_unknown_settings && self.server.last_client != self.client.id
    }

    /// Returns the error that this backend would give for the client's deferred BEGIN. Call it before `start`.
    #[inline]
    pub fn error_of_begin(&self) -> Option<PgError> {
        let text = self.client.deferred_begin().filter(|_| self.server.parameters.is_standby)?.error_on_standby()?;
        Some(PgError::new(sqlstate::FEATURE_NOT_SUPPORTED, text))
    }

    /// Starts the loan, and writes any reset, replay of settings and deferred BEGIN. The request follows with no round
    /// trip.
    pub fn start(&mut self, out: &mut Vec<u8>) {
        let needs_reset = self.needs_reset();
        if needs_reset {
            self.server.handle_reset();
        }
        let needs_replay = self.has_other_settings() || needs_reset && !self.server.repairs.values().is_empty();
        let (client, server) = (&mut *self.client, &mut *self.server);
        let begin = client.deferred_begin();
        server.start_loan(client);
        if begin.is_some() {
            server.note_deferred_begin(client);
        }
        let shares_sequences = client.sequences.start_loan() && !server.has_private_sequences && server.status == IDLE;
        if !(needs_reset || needs_replay || shares_sequences || begin.is_some()) {
            return;
        }
        let mut script = Script::new(out);
        if needs_reset {
            server.reset_steps().iter().for_each(|sql| script.run(sql));
        }
        if shares_sequences {
            sequences::DISCARD.into_iter().for_each(|sql| script.run(sql));
            server.has_private_sequences = true;
        }
        if needs_replay {
            client.settings.over(&server.repairs).replay(&server.settings, &mut script);
            (server.settings, server.has_unknown_settings) = (client.settings.clone(), false);
        }
        if let Some(begin) = begin {
            script.run_joined(begin.sql());
        }
        server.replies.push(Expected::Script { closes: script.end(), kind: ScriptKind::Replay });
        // Cancels wait for the acknowledgement, so the server must not buffer it behind a slow request.
        out.extend_from_slice(write::FLUSH);
        server.loan.phase = LoanPhase::Replaying;
        server.loan.batch.open();
    }

    /// Handles the client's bytes in `pipe`. Replies that the tracker makes itself are written to `to_client`.
    pub fn handle_client(&mut self, pipe: &mut Pipe, to_client: &mut Vec<u8>) -> Result<Stop, Fault> {
        let cx = &mut Context { client: self.client, server: self.server, rules: self.rules, pipe };
        requests::handle_messages(cx, to_client)
    }

    /// Handles the backend's bytes in `pipe`, and leaves an incomplete message there.
    pub fn handle_server(&mut self, pipe: &mut Pipe) -> Result<(), Fault> {
        replies::handle_messages(&mut Context { client: self.client, server: self.server, rules: self.rules, pipe })
    }

    /// Whether [`handle_client`](Self::handle_client) has something to send, even with no input.
    pub fn has_something_to_send(&self) -> bool {
        matches!(self.server.replies.front(), Some(Expected::Resync { is_sent: false, .. }))
    }

    /// Whether nothing is under way in either direction. A transaction may still be open.
    pub fn is_quiet(&self) -> bool {
        self.server.is_quiet(self.client)
    }

    /// Whether the backend is quiet and outside a transaction.
    pub fn is_idle(&self) -> bool {
        self.server.is_idle(self.client)
    }

    /// Makes the next probe ask about effects that the scan may have missed.
    pub fn suspect(&mut self, effects: &Effects) {
        self.server.suspect(effects);
    }

    /// Call it after [`ClientSession::set_suspects`]. What the loan has run so far was scanned for the old suspects.
    /// After a discovery, a probe could make the client adopt what an earlier one left, so it runs only if it must.
    pub fn handle_new_suspects(&mut self) {
        let suspects = self.client.suspects.as_ref();
        self.server.replies.unnamed_statements().for_each(|statement| statement.scan_again(suspects));
        if let Some(suspects) = suspects.filter(|suspects| self.server.is_started() && !suspects.is_in_window) {
            self.server.suspect(&suspects.anything);
        }
    }

    /// Whether the client may have created or changed stored code since the last probe.
    pub fn has_run_ddl(&self) -> bool {
        self.server.loan.suspicions.suspects(Flags::DDL)
    }

    pub fn needs_probe(&self) -> bool {
        self.server.loan.suspicions.needs_probe()
    }

    /// Whether a probe will be due after the request that has just been sent, and may be sent right behind it. That is
    /// safe only if the request cannot leave a transaction open or start a COPY.
    #[inline]
    pub fn may_probe_ahead(&self) -> bool {
        let server = &*self.server;
        self.needs_probe()
            && server.probe_ahead.is_none()
            && server.loan.transaction.will_be_over(server.status)
            && server.replies.ends_in_sure_ready()
            && !(server.is_in_batch() || server.loan.batch.has_barrier || self.client.framer.has_tail())
            && server.cache.to_close.is_empty()
            && !self.has_run_ddl()
    }

    /// Returns the effects that the probe must check, and whether a failed statement may have prevented them.
    pub fn suspicions(&self) -> (Effects, bool) {
        (self.server.loan.suspicions.suspected().clone(), self.server.loan.suspicions.has_seen_error)
    }

    /// Records the pins and the client's settings that the probe found, and writes the ReadyForQuery that was withheld.
    /// `None` means that the probe failed, so every suspicion counts as confirmed.
    pub fn handle_findings(&mut self, findings: Option<(Flags, Arc<Settings>)>, to_client: &mut Vec<u8>) {
        let owes_ready = self.server.loan.suspicions.is_withholding_ready();
        let pins = findings.map(|(mut pins, settings)| {
            (self.client.settings, self.server.settings) = (settings.clone(), settings);
            if matches!(self.client.unnamed, UnnamedStatement::Native) {
                pins |= Flags::PREPARED;
            } else if !pins.contains(Flags::PREPARED) {
                self.client.statements.forget_native();
            }
            pins
        });
        self.server.loan.suspicions.handle_probe(pins);
        if owes_ready {
            self.server.announce_parameters(self.client, to_client);
            write::ready(to_client, self.server.status);
        }
    }

    /// Returns the kinds of state that keep the client on this backend.
    pub fn pins(&self) -> Flags {
        self.server.loan.suspicions.pins()
    }

    /// Records which session objects the backend has, now that leasepool itself has moved them there or away.
    pub fn set_pins(&mut self, pins: Flags) {
        self.server.loan.suspicions.handle_probe(Some(pins));
    }

    pub fn pin_reason(&self) -> Option<&'static str> {
        let pins = self.server.loan.suspicions.pins();
        PIN_REASONS.iter().find(|(flag, _)| pins.contains(*flag)).map(|(_, reason)| *reason)
    }

    /// Whether the backend may have state that no reset removes.
    pub fn is_tainted(&self) -> bool {
        self.server.loan.suspicions.pins().contains(Flags::TAINT) || self.server.loan.suspicions.suspects(Flags::TAINT)
    }

    /// Whether the tracker knows all of the client's state on this backend, and can recreate it on another.
    pub fn can_move(&self) -> bool {
        self.server.can_move(self.client)
    }

    /// Whether the client would not notice if the backend closed now.
    pub fn may_lose_backend(&self) -> bool {
        self.server.may_close_unnoticed(self.client, self.rules)
    }

    /// Ends the loan. Returns whether the backend needs a reset before another client gets it.
    pub fn finish(&mut self) -> bool {
        let is_clean = self.can_move();
        self.server.end_loan();
        !is_clean
    }
}
