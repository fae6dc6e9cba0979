//! What a client may have left on its backend, and the pins that a probe has confirmed.
//!
//! The SQL scan only raises suspicions. When the transaction ends, its ReadyForQuery is withheld while the relay
//! probes the server. Settings that the probe finds move with the client. Anything else pins the backend.

use crate::postgres::{
    sql::{Effects, Flags},
    state::Parameters,
};

/// The label of each kind of pin. A backend with several pins is counted under the first, which is the hardest to move.
pub const PIN_REASONS: [(Flags, &str); 7] = [
    (Flags::TAINT, "load"),
    (Flags::UNREADABLE, "setting"),
    (Flags::TEMP, "temp"),
    (Flags::CURSOR, "cursor"),
    (Flags::PREPARED, "prepared"),
    (Flags::LOCK, "advisory_lock"),
    (Flags::LISTEN, "listen"),
];
/// These announced parameters describe the server or the login, so a change in them does not count as a client's SET.
const NOT_SET_BY_CLIENTS: [&[u8]; 6] = [
    b"in_hot_standby",
    b"integer_datetimes",
    b"is_superuser",
    b"server_encoding",
    b"server_version",
    b"session_authorization",
];

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum ProbeState {
    #[default]
    NotNeeded,
    /// A probe must run once the backend is idle.
    Needed,
    /// The transaction has ended, and the client gets its ReadyForQuery after the probe.
    WithholdingReady,
}

#[derive(Default)]
pub struct Suspicions {
    suspected: Effects,
    pins: Flags,
    probe: ProbeState,
    /// A statement has failed, so a suspected SET may never have happened.
    pub has_seen_error: bool,
    /// A setting that changes what literals mean may differ from what the server last announced.
    pub has_unannounced_literals: bool,
}

impl Suspicions {
    pub fn needs_probe(&self) -> bool {
        self.probe != ProbeState::NotNeeded
    }

    pub fn is_withholding_ready(&self) -> bool {
        self.probe == ProbeState::WithholdingReady
    }

    pub fn suspects(&self, flags: Flags) -> bool {
        self.suspected.flags.contains(flags)
    }

    /// Returns the kinds of state that keep the client on this backend, according to the last probe.
    pub fn pins(&self) -> Flags {
        self.pins
    }

    pub fn suspected(&self) -> &Effects {
        &self.suspected
    }

    /// Records the effects of SQL that is about to run, and asks for a probe if they may outlast the transaction.
    pub fn add(&mut self, effects: &Effects) {
        self.suspected.absorb(effects);
        self.has_unannounced_literals |= effects.flags.contains(Flags::LITERALS);
        let lasting = Flags::SESSION_OBJECTS | Flags::TAINT | Flags::UNREADABLE | Flags::RESETS_ALL | Flags::SETS_ANY;
        let may_unpin = effects.flags.contains(Flags::RELEASES) && self.pins.intersects(Flags::SESSION_OBJECTS);
        if effects.flags.intersects(lasting | Flags::DDL) || !effects.settings.is_empty() || may_unpin {
            self.require_probe(Flags::empty());
        }
    }

    /// Asks for a probe, and adds `flags` to what is suspected.
    pub fn require_probe(&mut self, flags: Flags) {
        self.suspected.flags |= flags;
        if self.probe == ProbeState::NotNeeded {
            self.probe = ProbeState::Needed;
        }
    }

    /// DISCARD ALL resets even the settings whose names could not be read.
    pub fn handle_discard_all(&mut self) {
        self.pins -= Flags::UNREADABLE;
    }

    /// Compares the announced parameters from before and after a transaction. Returns whether its ReadyForQuery must be
    /// withheld for a probe.
    pub fn end_transaction(&mut self, before: &Parameters, after: &Parameters) -> bool {
        // The server announces some settings whoever changes them, even a stored function.
        if before.fingerprint != after.fingerprint {
            for (name, _) in after.changed_since(before).filter(|(name, _)| !NOT_SET_BY_CLIENTS.contains(name)) {
                self.suspected.add_setting(name, false);
                self.require_probe(Flags::empty());
            }
        }
        if self.needs_probe() {
            self.probe = ProbeState::WithholdingReady;
        } else {
            self.suspected.flags -= Flags::LITERALS;
            self.has_seen_error = false;
        }
        self.needs_probe()
    }

    /// Records the pins that a probe found. `None` means that it failed, so every suspicion counts as confirmed.
    pub fn handle_probe(&mut self, found: Option<Flags>) {
        let lasting = (self.pins | self.suspected.flags) & (Flags::TAINT | Flags::UNREADABLE);
        self.pins = lasting | found.unwrap_or(self.suspected.flags & Flags::SESSION_OBJECTS | Flags::UNREADABLE);
        match found {
            // A statement that the tracker does not remember may run again unseen, so its suspicions stay.
            Some(found) if found.contains(Flags::PREPARED) => self.suspected.flags -= Flags::UNREADABLE | Flags::DDL,
            Some(found) => self.suspected = (found & Flags::SESSION_OBJECTS).into(),
            None => self.suspected.flags -= Flags::DDL,
        }
        (self.probe, self.has_seen_error) = (ProbeState::NotNeeded, false);
    }
}
