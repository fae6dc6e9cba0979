//! Suspicions about a client's state, and what follows once the server has confirmed or cleared them.

use std::sync::Arc;

use super::{Mode, Tracker, Unnamed};
use crate::postgres::{
    sql::{Effects, Flags},
    state::Settings,
    wire::write,
};

/// A backend held for several reasons is counted under the first.
pub const PIN_REASONS: [(Flags, &str); 7] = [
    (Flags::TAINT, "load"),
    (Flags::UNREADABLE, "setting"),
    (Flags::LISTEN, "listen"),
    (Flags::LOCK, "advisory_lock"),
    (Flags::TEMP, "temp"),
    (Flags::CURSOR, "cursor"),
    (Flags::PREPARED, "prepared"),
];
/// Announced parameters that say something of the server or the login, not of what the client has set.
const NOT_SET_BY_CLIENTS: [&[u8]; 6] = [
    b"in_hot_standby",
    b"integer_datetimes",
    b"is_superuser",
    b"server_encoding",
    b"server_version",
    b"session_authorization",
];

impl Tracker<'_> {
    pub(super) fn suspect(&mut self, effects: &Effects) {
        let hold = &mut self.server.hold;
        hold.has_begun |= effects.flags.contains(Flags::BEGINS);
        if effects.is_ordinary() {
            return;
        }
        hold.suspected.absorb(effects);
        hold.has_unannounced_literals |= effects.flags.contains(Flags::LITERALS);
        let lasting = Flags::HOLDINGS | Flags::TAINT | Flags::UNREADABLE | Flags::RESETS_ALL | Flags::SETS_ANY;
        hold.needs_review |= effects.flags.intersects(lasting)
            || !effects.settings.is_empty()
            || effects.flags.contains(Flags::RELEASES) && hold.pins.intersects(Flags::HOLDINGS);
        if effects.flags.contains(Flags::DEALLOCATES_UNSEEN) {
            self.server.cache.distrust();
        }
    }

    /// For SQL whose parameters we will not see.
    pub(super) fn suspect_unbound(&mut self, effects: &Effects) {
        let mut unbound = Effects::default();
        unbound.absorb_unbound(effects);
        self.suspect(&unbound);
    }

    /// Before a session moves, everything is asked, since a function may have done what no scan can see.
    pub fn suspect_everything(&mut self) {
        self.suspect(&Effects { flags: Flags::HOLDINGS | Flags::SETS_ANY, ..Effects::default() });
    }

    pub(super) fn end_transaction(&mut self) {
        let hold = &mut self.server.hold;
        (hold.has_begun, hold.has_query_in_batch) = (false, false);
        hold.portals.clear();
        // The server announces some settings whoever changes them, even a stored function.
        let before = hold.told_before.take();
        let before = before.as_deref().unwrap_or(&self.client.told);
        if before.fingerprint != self.server.parameters.fingerprint {
            for (name, _) in self.server.parameters.changed_since(before) {
                if !NOT_SET_BY_CLIENTS.contains(&name) {
                    hold.suspected.add_setting(name, false);
                    hold.needs_review = true;
                }
            }
        }
        if !hold.needs_review {
            hold.suspected.flags -= Flags::LITERALS;
            hold.has_seen_error = false;
        }
    }

    pub fn needs_review(&self) -> bool {
        self.server.hold.needs_review
    }

    /// What to ask the server, and whether any statement since the last review has failed.
    pub fn suspicions(&self) -> (Effects, bool) {
        (self.server.hold.suspected.clone(), self.server.hold.has_seen_error)
    }

    /// Takes what the probe found: the holdings that exist, and the client's settings. If it failed,
    /// everything suspected is taken to be so. Writes the ReadyForQuery that was kept back.
    pub fn handle_findings(&mut self, findings: Option<(Flags, Arc<Settings>)>, to_client: &mut Vec<u8>) {
        let hold = &mut self.server.hold;
        let lasting = (hold.pins | hold.suspected.flags) & (Flags::TAINT | Flags::UNREADABLE);
        match findings {
            Some((holdings, settings)) => {
                let has_native_unnamed = matches!(self.client.unnamed, Unnamed::Native);
                hold.pins = lasting | holdings | if has_native_unnamed { Flags::PREPARED } else { Flags::empty() };
                self.client.settings = settings.clone();
                self.server.settings = settings;
                // Statements that we do not remember may run again unseen, so their suspicions stay.
                if hold.pins.contains(Flags::PREPARED) {
                    hold.suspected.flags -= Flags::UNREADABLE;
                } else {
                    hold.suspected = Effects { flags: holdings & Flags::HOLDINGS, ..Effects::default() };
                    self.client.statements.forget_native();
                }
            }
            None => hold.pins = lasting | hold.suspected.flags & Flags::HOLDINGS | Flags::UNREADABLE,
        }
        (hold.needs_review, hold.has_seen_error) = (false, false);
        if std::mem::take(&mut hold.owes_ready) {
            self.announce_parameters(to_client);
            write::ready(to_client, self.server.status);
        }
    }

    pub fn pin_reason(&self) -> Option<&'static str> {
        PIN_REASONS.iter().find(|(flag, _)| self.server.hold.pins.contains(*flag)).map(|(_, reason)| *reason)
    }

    pub fn is_tainted(&self) -> bool {
        (self.server.hold.pins | self.server.hold.suspected.flags).contains(Flags::TAINT)
    }

    /// Whether all that the client has on this backend is known and can be put on another.
    pub fn can_move(&self) -> bool {
        self.server.hold.pins.is_empty() && !self.server.hold.needs_review && self.is_idle()
    }

    pub fn may_lose_backend(&self) -> bool {
        self.can_move() && (self.rules.mode == Mode::Transaction || self.rules.move_sessions)
    }
}
