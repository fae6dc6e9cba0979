//! The pools, the users, and the rules on who may reach what.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use tracing::info;

use super::{ClientError, ClientErrorKind, ProtocolPool, RegisteredClient, Rejection, Route, User, Users};
use crate::net::Peer;

const CONSOLE_NAMES: [&str; 2] = ["leasepool", "pgbouncer"];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TlsRequired {
    Never,
    UnlessLocal,
    /// Unix sockets are exempt, since clients never offer TLS over them.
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

/// The keys of `[listen]` that apply to each connection.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ListenRules {
    pub max_clients: usize,
    pub max_pending_logins: usize,
    pub max_statement_bytes: usize,
    pub login_timeout: Duration,
    pub stall_timeout: Duration,
    pub tls_required: TlsRequired,
    /// The names and ports of the other replicas, for which a cancel request may be meant.
    pub peers: Vec<String>,
}

/// What a client may do at the console.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ConsoleAccess {
    ReadOnly,
    Full,
}

/// Change it through [`Frontend::update`](super::Frontend::update).
#[derive(Clone)]
pub struct Directory {
    /// The key is the pool's name.
    routes: BTreeMap<String, Arc<Route>>,
    pub users: Arc<Users>,
    pub rules: ListenRules,
}

impl Directory {
    pub fn new(users: Users, rules: ListenRules) -> Self {
        Self { routes: BTreeMap::new(), users: Arc::new(users), rules }
    }

    /// Replaces any pool of the same name.
    pub fn add(&mut self, route: Arc<Route>) {
        self.routes.insert(route.pool.name().to_owned(), route);
    }

    /// The pool keeps running, so that its clients can finish. The caller stops it after that.
    pub fn remove(&mut self, pool: &str) {
        self.routes.remove(pool);
    }

    pub fn get(&self, pool: &str) -> Option<&Arc<Route>> {
        self.routes.get(pool)
    }

    /// Lists the pools in the order of their names.
    pub fn routes(&self) -> impl Iterator<Item = &Arc<Route>> {
        self.routes.values()
    }

    /// Lists the pools of one protocol that `user` may use. That is `None` for a client that did not authenticate.
    pub fn pools_of<P: ProtocolPool>(&self, user: Option<&User>) -> impl Iterator<Item = (&Arc<Route>, Arc<P>)> {
        let granted = self.routes().filter(move |route| is_granted(route, user));
        granted.filter_map(|route| Some((route, route.protocol_pool()?)))
    }

    /// Pools of different protocols may have the same database.
    pub(super) fn routes_for(&self, database: &[u8], user: Option<&User>) -> impl Iterator<Item = &Arc<Route>> {
        // Most pools are named after their database, so that one is tried first.
        let namesake = str::from_utf8(database).ok().and_then(|name| self.get(name));
        let candidates = namesake.into_iter().chain(self.routes());
        candidates.filter(move |route| route.database.as_bytes() == database && is_granted(route, user))
    }

    /// Tells the diagnosis of a login that leasepool could not take up, before it knew which user was asking.
    pub fn note_refused_login(&self, database: &[u8], rejection: &Rejection) {
        self.routes_for(database, None).next().inspect(|route| route.pool.note_refused_login(&rejection.error.text));
    }

    /// A pool whose database has one of the console's names takes that name over.
    pub fn is_console(&self, database: &[u8]) -> bool {
        CONSOLE_NAMES.map(str::as_bytes).contains(&database) && self.routes_for(database, None).next().is_none()
    }

    /// Returns a database name that leads to the console.
    pub fn console_name(&self) -> Option<&'static str> {
        CONSOLE_NAMES.into_iter().find(|name| self.is_console(name.as_bytes()))
    }

    pub(super) fn access_of(&self, peer: Peer, user: Option<&User>) -> Option<ConsoleAccess> {
        match user {
            _ if peer == (Peer::Unix { is_own_user: true }) => Some(ConsoleAccess::Full),
            Some(user) => user.rules.admin,
            None => (self.users.is_empty() && peer.is_local()).then_some(ConsoleAccess::ReadOnly),
        }
    }

    /// Returns the client's user, if that still exists and may still come from the client's address.
    fn user_of(&self, client: &RegisteredClient) -> Option<&User> {
        let identity = &client.borrower.identity;
        let user = self.users.get(identity.user.as_bytes())?;
        (user.id == client.user_id && user.may_come_from(identity.peer)).then_some(user)
    }

    /// Checks that a client of the console may run a `command` that changes something, and logs it.
    pub fn authorize(&self, client: &RegisteredClient, command: &str) -> Result<(), ClientError> {
        let (user, peer) = (&*client.borrower.identity.user, client.borrower.identity.peer);
        if self.access_of(peer, self.user_of(client)) != Some(ConsoleAccess::Full) {
            return Err(ClientErrorKind::Forbidden.with("admin access needed"));
        }
        info!(user, %peer, command, "console command");
        Ok(())
    }

    /// Whether a client that is logged in may stay.
    pub(super) fn still_admits(&self, client: &RegisteredClient) -> bool {
        let (identity, user) = (&client.borrower.identity, self.user_of(client));
        let Some(route) = &client.route else { return self.access_of(identity.peer, user).is_some() };
        let pool = route.pool.name();
        let is_granted = |user: &User| user.may_use(pool) && (user.rules.may_replicate || !identity.is_replication);
        self.get(pool).is_some_and(|listed| Arc::ptr_eq(listed, route))
            && user.map_or(self.users.is_empty(), is_granted)
    }
}

fn is_granted(route: &Route, user: Option<&User>) -> bool {
    user.is_none_or(|user| user.may_use(route.pool.name()))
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
