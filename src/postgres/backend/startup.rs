//! Builds a backend's startup packet. This file does no I/O.
//!
//! The packet picks the user, the database and the kind of connection. So every name in it is the operator's or
//! one of our constants, and a client supplies only the values of [`CLIENT_SETTINGS`].

use super::claims::CONTROL_SETTINGS;
use crate::{budget::Budget, credentials::Conninfo, frontend::BackendProfile, postgres::state::Settings};

const PROTOCOL_3_0: u32 = 3 << 16;
/// A physical walsender runs no SQL, so these can reach it in no other way.
const CLIENT_SETTINGS: [&str; 3] = ["application_name", "client_encoding", "wal_sender_timeout"];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Replication {
    Physical,
    Logical,
}

/// What a backend is opened for.
#[derive(Clone, Copy)]
pub enum BackendKind<'a> {
    Queries,
    Control(&'a Budget),
    /// Holds the client's startup settings.
    Replication(Replication, &'a Settings),
}

/// The role and the settings go in the packet, so that RESET and DISCARD ALL return to them.
pub fn packet(conninfo: &Conninfo, profile: &BackendProfile, kind: BackendKind) -> Vec<u8> {
    let mut pairs = Vec::new();
    let mut add = |name: &str, value: &[u8]| pairs.extend([name.as_bytes(), b"\0", value, b"\0"].concat());
    let given = [
        ("user", conninfo.user()),
        ("database", conninfo.database().or(Some(&profile.database))),
        ("application_name", conninfo.get("application_name")),
        ("options", conninfo.get("options")),
    ];
    let given = given.into_iter().filter_map(|(name, value)| Some((name, value?)));
    let settings = profile.settings.iter().map(|(name, value)| (name.as_str(), value.as_str()));
    let role = profile.role.as_deref().map(|role| ("role", role));
    given.chain(settings).chain(role).for_each(|(name, value)| add(name, value.as_bytes()));
    // Of two values in a startup packet, the later holds.
    match kind {
        BackendKind::Queries => {}
        BackendKind::Control(budget) => {
            CONTROL_SETTINGS.iter().for_each(|(name, value)| add(name, value.as_bytes()));
            budget.database.iter().for_each(|database| add("database", database.as_bytes()));
        }
        BackendKind::Replication(kind, asked) => {
            for name in CLIENT_SETTINGS {
                asked.get(name.as_bytes()).into_iter().for_each(|value| add(name, value));
            }
            add("replication", if kind == Replication::Logical { b"database" } else { b"true" });
        }
    }
    [&(pairs.len() as u32 + 9).to_be_bytes(), &PROTOCOL_3_0.to_be_bytes(), &pairs[..], b"\0"].concat()
}
