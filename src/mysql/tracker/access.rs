//! Says whether a replica could serve a client's waiting request, and keeps other requests off a replica's backend.

use super::{
    ClientSession, Interrupt, Kind, Request, ServerSession,
    begin::{self, Begin},
    client::Phase,
};
use crate::{
    frontend::Words,
    mysql::{
        sql::Effects,
        state::{is_on, variables},
        wire::{HEADER_BYTES, Header, MyError, Status, code},
    },
    pool::Ending,
    replicas::{Access, Claim, Effect, Fallback, NEEDS_PRIMARY, Needs, Verdict, explain_pin},
};

/// A SELECT with no other effects than these only reads.
const OF_READING: Effects = begin::OF_READING.union(Effects::HIDES_COUNT).union(Effects::USER_VARIABLES);
const OF_CODE: Effects = Effects::CODE.union(Effects::CALLS).union(Effects::EXECUTES);
/// A replica gives these for what the primary may allow: a write, and a right that only the primary's login has.
const REFUSALS: [u16; 5] = [1290, 1836, 1142, 1143, 1370];

/// How a backend's loan stands to the choice of its server.
#[derive(Debug, Default)]
pub struct RoutedLoan {
    /// The client has sent a request that had no part in that choice, and that may write.
    pub is_unjudged: bool,
    /// The primary could take over the request under way, and the server has refused it so that the primary must.
    pub is_repeatable: bool,
    pub(super) is_refused: bool,
}

impl Request {
    /// Whether it may leave something that would keep its client on the backend.
    fn may_pin(&self) -> bool {
        self.scan.effects.intersects(Effects::PINS | Effects::EXECUTES)
            || self.scan.traces.as_ref().is_some_and(|traces| {
                !(traces.locks.is_empty()
                    && traces.opened.is_empty()
                    && traces.sources.is_empty()
                    && traces.calls.is_empty())
            })
    }

    fn may_write(&self) -> bool {
        let effects = self.scan.effects;
        effects.intersects(OF_CODE | Effects::INSERTS | Effects::DEFINES | Effects::PREFERS_PRIMARY)
            || effects & (Effects::USES_TABLES | Effects::SELECTS) == Effects::USES_TABLES
    }

    /// The rest of a large request is not known, and is left to the replica's `read_only`.
    fn has_several(&self) -> bool {
        self.scan.effects.contains(Effects::SEVERAL) && !self.is_large
    }
}

impl ClientSession {
    fn is_read_only(&self) -> bool {
        self.usual_begin == Some(Begin::ReadOnly) || self.settings.values.get(variables::READ_ONLY).is_some_and(is_on)
    }

    /// Says what the transaction that starts with the waiting request needs, and whether the primary could take that
    /// request over from a replica. `unread` starts with it.
    pub fn access(&self, unread: &[u8]) -> ((Access, Needs), bool) {
        let Phase::Planned(request) = &self.phase else { return ((Access::WRITE, Needs::default()), false) };
        let (effects, is_statement) = (request.scan.effects, matches!(request.kind, Kind::Query | Kind::Execute));
        let payload = unread.get(HEADER_BYTES..).unwrap_or_default();
        let text = Header::read(unread)
            .and_then(|header| payload.get(1..header.length))
            .filter(|_| request.kind == Kind::Query);
        let begin = self.deferred.or_else(|| Begin::of(Words(text?)));
        let is_declared = match begin {
            Some(begin) => begin == Begin::ReadOnly || self.is_read_only(),
            None => self.is_read_only() && is_statement && effects.intersects(Effects::SELECTS | Effects::CALLS),
        };
        let is_alone = begin.is_none() && self.status.contains(Status::SERVER_STATUS_AUTOCOMMIT);
        let opens_cursor = request.kind == Kind::Execute && payload.get(5) != Some(&0);
        let only_reads = is_statement && effects.contains(Effects::SELECTS) && OF_READING.contains(effects);
        let is_select = is_alone && only_reads && request.scan.traces.is_none() && !opens_cursor;
        let prefers_primary = request.may_pin()
            || request.has_several()
            || effects.intersects(Effects::PREFERS_PRIMARY | Effects::READS_LEFTOVERS)
            || opens_cursor && is_alone;
        let reaches_data = Effects::USES_TABLES | Effects::RUNS | Effects::UNLOCKS | Effects::SEVERAL | Effects::PINS;
        let claim = if is_declared {
            Claim::Declared
        } else if is_select {
            Claim::Select
        } else {
            Claim::None
        };
        let effect = match claim {
            _ if begin.is_none() && !effects.intersects(reaches_data | OF_CODE) => Effect::Nothing,
            Claim::Declared if !prefers_primary => Effect::Reads,
            Claim::Select => Effect::Reads,
            _ => Effect::Writes,
        };
        let level = self.settings.values.get(variables::OF_TRANSACTIONS[0]);
        let needs = Needs {
            obstacle: if self.avoids_replicas {
                Some(Fallback::Session)
            } else {
                prefers_primary.then_some(Fallback::Statement)
            },
            is_serializable: level.map(|level| level.as_deref() == Some(b"SERIALIZABLE")),
            has_role: self.settings.role.is_some(),
        };
        ((Access { claim, effect }, needs), is_select)
    }

    /// Forgets a request that a replica has refused. Returns whether the request had been taken from the pipe.
    pub fn take_back_request(&mut self, server: &mut ServerSession) -> bool {
        let was_sent = !self.has_planned();
        (self.phase, self.is_routed, server.routed) = (Phase::Between, false, RoutedLoan::default());
        self.leftovers.handle_own_statement(false);
        was_sent
    }
}

impl ServerSession {
    /// Judges what has come of a replica's reply to a lone SELECT.
    pub fn judge_reply(&self, client: &ClientSession) -> Verdict {
        if self.routed.is_refused {
            Verdict::Refused
        } else if self.reply.rows > 0 || !(self.is_busy() || client.has_planned()) {
            Verdict::Served
        } else {
            Verdict::Undecided
        }
    }

    /// Call it for an error, before the request is finished. Returns whether it has put the primary's error in its place.
    pub(super) fn note_error_for_routing(&mut self, error: &mut MyError, is_mariadb: bool) -> bool {
        let is_untouched = (self.reply.rows, self.reply.results) == (0, 0);
        self.routed.is_refused = self.routed.is_repeatable && is_untouched && REFUSALS.contains(&error.code.0);
        // Some drivers take the replica's own error for a failover.
        let is_write =
            self.is_replica && !self.routed.is_repeatable && error.code.0 == 1290 && error.text.contains("-read-only");
        if is_write {
            let end = if is_mariadb { "" } else { "." };
            *error =
                code::READ_ONLY_TRANSACTION.with(format!("Cannot execute statement in a READ ONLY transaction{end}"));
        }
        is_write
    }

    /// Whether the server will refuse any write in the request.
    fn is_guarded(&self, request: &Request) -> bool {
        self.status.contains(Status::SERVER_STATUS_IN_TRANS_READONLY) && !request.has_several()
    }

    /// Call it when a request of the client's is about to be sent.
    #[inline]
    pub(super) fn note_request_for_routing(&mut self, client: &mut ClientSession, request: &Request) {
        if !std::mem::take(&mut client.is_routed) {
            self.routed.is_repeatable = false;
            self.routed.is_unjudged |= !self.is_guarded(request);
        }
    }
}

/// Decides about a request for which the replica was not chosen. Returns false if it has been refused.
#[inline(never)]
pub fn admit_to_replica(client: &mut ClientSession, server: &mut ServerSession) -> Result<bool, Interrupt> {
    let Phase::Planned(request) = &client.phase else { return Ok(true) };
    let needs_this_backend = matches!(request.kind, Kind::Fetch | Kind::ResetStatement)
        || request.scan.effects.intersects(Effects::READS_LEFTOVERS);
    if !needs_this_backend && (server.needs_status() || !server.is_in_transaction()) {
        return Err(match server.pin_reason().filter(|_| !server.needs_status() && server.unread.is_empty()) {
            Some(reason) => {
                Interrupt::Fatal(Ending::RestoreFailed, Box::new(code::NOT_SUPPORTED_YET.with(explain_pin(reason))))
            }
            None => Interrupt::Settle,
        });
    }
    if request.may_pin() || request.may_write() && !server.is_guarded(request) {
        client.avoids_replicas = true;
        client.refuse(code::NOT_SUPPORTED_YET.with(NEEDS_PRIMARY));
        return Ok(false);
    }
    Ok(true)
}
