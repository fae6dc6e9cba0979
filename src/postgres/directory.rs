//! Who may come in, and where to. A reload replaces it as a whole.

use std::{sync::Arc, time::Duration};

use super::{Route, User, Users};
use crate::{net::Peer, pool::Identity};

const CONSOLE_NAMES: [&[u8]; 2] = [b"pgbouncer", b"leasepool"];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TlsRequired {
    Never,
    UnlessLocal,
    /// But on Unix sockets, over which libpq never offers it.
    Always,
}

impl TlsRequired {
    pub fn applies_to(self, peer: Peer) -> bool {
        match self {
            Self::Never => false,
            Self::UnlessLocal => !peer.is_local(),
            Self::Always => matches!(peer, Peer::Tcp(_)),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DoorRules {
    pub max_clients: usize,
    pub max_pending_logins: usize,
    pub max_statement_bytes: usize,
    pub login_timeout: Duration,
    pub stall_timeout: Duration,
    pub tls_required: TlsRequired,
    /// Names with ports, which list the replicas that a cancel request may be meant for.
    pub peers: Vec<String>,
}

/// What a client may do at the console.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Access {
    ReadOnly,
    Full,
}

pub struct Directory {
    pub routes: Vec<Arc<Route>>,
    pub users: Users,
    pub rules: DoorRules,
}

impl Directory {
    /// `user` is `None` where none are configured.
    pub(super) fn route_for(&self, database: &[u8], user: Option<&User>) -> Option<&Arc<Route>> {
        let is_granted = |route: &Route| user.is_none_or(|user| user.may_use(route.pool.name()));
        self.routes.iter().find(|route| route.database.as_bytes() == database && is_granted(route))
    }

    /// A pool that has one of its names takes that name over.
    pub(super) fn is_console(&self, database: &[u8]) -> bool {
        CONSOLE_NAMES.contains(&database) && self.route_for(database, None).is_none()
    }

    pub(super) fn access_of(&self, peer: Peer, user: Option<&User>) -> Option<Access> {
        match user {
            _ if peer == (Peer::Unix { is_own_user: true }) => Some(Access::Full),
            Some(user) => user.rules.admin,
            None => (self.users.is_empty() && peer.is_local()).then_some(Access::ReadOnly),
        }
    }

    /// The user that logged in with this `id`, if it is still there and may still come from where it did.
    pub(super) fn user_of(&self, identity: &Identity, id: u64) -> Option<&User> {
        let user = self.users.get(identity.user.as_bytes())?;
        (user.id == id && user.may_come_from(identity.peer)).then_some(user)
    }

    /// Whether a client that is logged in may stay.
    pub(super) fn still_admits(&self, identity: &Identity, user: u64) -> bool {
        let user = self.user_of(identity, user);
        let Some(pool) = &identity.pool else { return self.access_of(identity.peer, user).is_some() };
        let is_granted = |user: &User| user.may_use(pool) && (user.rules.may_replicate || !identity.is_replication);
        self.routes.iter().any(|route| Arc::ptr_eq(&route.pool.shared_name(), pool))
            && user.map_or(self.users.is_empty(), is_granted)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn by_default_only_remote_clients_need_tls() {
        let needs_tls = |address: &str| TlsRequired::UnlessLocal.applies_to(Peer::Tcp(address.parse().unwrap()));
        assert_eq!(["127.0.0.2:1", "[::1]:1", "[::ffff:127.0.0.1]:1"].map(needs_tls), [false; 3]);
        assert_eq!(["192.0.2.1:1", "[2001:db8::1]:1", "[::ffff:192.0.2.1]:1"].map(needs_tls), [true; 3]);
    }
}
