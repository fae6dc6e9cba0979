//! libpq's `target_session_attrs`: which kind of server will do. Pure.

use crate::{
    credentials::Conninfo,
    postgres::{state::Parameters, tracker::Server},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Target {
    Any,
    ReadWrite,
    ReadOnly,
    Primary,
    Standby,
    PreferStandby,
}

impl Target {
    pub fn of(conninfo: &Conninfo) -> Self {
        match conninfo.get("target_session_attrs") {
            Some("read-write") => Self::ReadWrite,
            Some("read-only") => Self::ReadOnly,
            Some("primary") => Self::Primary,
            Some("standby") => Self::Standby,
            Some("prefer-standby") => Self::PreferStandby,
            _ => Self::Any,
        }
    }

    /// What is wrong with a server that announced this at login.
    pub fn objection_to(self, announced: &Parameters) -> Option<&'static str> {
        if self != Self::Any && announced.get(b"in_hot_standby").is_none() {
            return Some("it does not say whether it is a standby; target_session_attrs needs PostgreSQL 14 or later");
        }
        self.objection(announced.is_standby, announced.is_read_only_by_default)
    }

    /// Whether a server that was right at login has since changed its part.
    #[inline]
    pub fn is_left_by(self, server: &Server, at_login: &Parameters) -> bool {
        let now = &server.parameters;
        let has_flipped = now.is_read_only_by_default != at_login.is_read_only_by_default
            && server.settings.get(b"default_transaction_read_only").is_none();
        self.objection(now.is_standby, at_login.is_read_only_by_default != has_flipped).is_some()
    }

    fn objection(self, is_standby: bool, is_read_only: bool) -> Option<&'static str> {
        match self {
            Self::ReadWrite | Self::Primary if is_standby => Some("it is a standby"),
            Self::ReadWrite if is_read_only => Some("its sessions are read-only"),
            Self::ReadOnly if !is_standby && !is_read_only => Some("its sessions are not read-only"),
            Self::Standby if !is_standby => Some("it is not a standby"),
            _ => None,
        }
    }
}
