//! The pools, the users, and the rules on who may reach what.

use std::{
    any::TypeId,
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use ipnet::IpNet;

use super::{
    AccessRule, AuthMethod, OnDemandPools, PoolClaim, PoolEntry, PoolKey, RegisteredClient, Rejection, Route, User,
    Users,
    auth::{Arrival, Grants},
};
use crate::{credentials::ClientSecret, net::Peer, text};

/// Access rules know the console by this name alone.
pub(super) const CONSOLE_IN_RULES: &str = "pgbouncer";
const CONSOLE_NAMES: [&str; 2] = ["leasepool", CONSOLE_IN_RULES];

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
            Self::Always => peer.address().is_some(),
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
    /// Every client that uses TLS must show a certificate.
    pub requires_certificate: bool,
    /// The names and ports of the other replicas, for which a cancel request may be meant.
    pub peers: Vec<String>,
    /// The load balancers, which must send a PROXY header.
    pub proxy_protocol: Vec<IpNet>,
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
    /// The key is the entry's name.
    entries: BTreeMap<String, Arc<PoolEntry>>,
    /// The same entries by their database, other than the patterns, which are listed apart.
    by_database: BTreeMap<String, Vec<Arc<PoolEntry>>>,
    patterns: Vec<Arc<PoolEntry>>,
    /// All versions of the directory share these.
    pub on_demand: Arc<OnDemandPools>,
    pub users: Arc<Users>,
    /// If there are any, the first that applies to a client decides, and a client that none applies to is refused.
    pub access: Arc<[AccessRule]>,
    pub rules: ListenRules,
}

impl Directory {
    pub fn new(users: Users, rules: ListenRules) -> Self {
        let (entries, by_database, patterns, on_demand, access) = Default::default();
        Self { entries, by_database, patterns, on_demand, users: Arc::new(users), access, rules }
    }

    /// A pool that is left out keeps running, so that its clients can finish. The caller stops it after that.
    pub fn set_entries(&mut self, entries: impl IntoIterator<Item = PoolEntry>) {
        self.entries = entries.into_iter().map(|entry| (entry.name.clone(), Arc::new(entry))).collect();
        (self.by_database, self.patterns) = Default::default();
        for entry in self.entries.values() {
            let list = if entry.is_pattern() {
                &mut self.patterns
            } else {
                self.by_database.entry(entry.database.clone()).or_default()
            };
            list.push(entry.clone());
        }
    }

    pub fn entry(&self, name: &str) -> Option<&PoolEntry> {
        self.entries.get(name).map(|entry| &**entry)
    }

    pub fn entries(&self) -> impl Iterator<Item = &PoolEntry> {
        self.entries.values().map(|entry| &**entry)
    }

    /// Returns a pool that is listed.
    pub fn get(&self, pool: &str) -> Option<Arc<Route>> {
        let listed = |name| {
            let configured = self.entry(name).and_then(|entry| entry.route.clone());
            configured.or_else(|| self.on_demand.get(name).filter(|route| route.is_listed()))
        };
        let of_replica = || listed(pool.rsplit_once('@')?.0)?.with_replicas().find(|route| route.pool.name() == pool);
        listed(pool).or_else(of_replica)
    }

    /// Returns the pools that operators see, in the order of their names.
    pub fn routes(&self) -> Vec<Arc<Route>> {
        let mut routes = self.all_routes();
        routes.retain(|route| route.is_listed());
        routes.sort_by(|one, other| one.pool.name().cmp(other.pool.name()));
        routes
    }

    /// Returns every pool, even those of replicas and those that have not had a backend yet.
    pub fn all_routes(&self) -> Vec<Arc<Route>> {
        let routes = self.entries().filter_map(|entry| entry.route.clone()).chain(self.on_demand.routes(|_| true));
        routes.flat_map(Route::with_replicas).collect()
    }

    pub(super) fn routes_of_database(&self, database: &str) -> Vec<Arc<Route>> {
        let configured = self.named(database).filter_map(|entry| entry.route.clone());
        configured.chain(self.on_demand.routes(|route| route.database == database)).collect()
    }

    pub fn stop_unused_pools(&self, now: Instant) {
        self.on_demand.stop_unused(now, |name| Some(self.entry(name)?.rules.remove_after));
    }

    fn named(&self, database: &str) -> impl Iterator<Item = &PoolEntry> + Clone + use<'_> {
        self.by_database.get(database).into_iter().flatten().map(|entry| &**entry)
    }

    /// Whether any entry fits the name, whoever asks.
    pub fn serves(&self, database: &str) -> bool {
        self.by_database.contains_key(database)
            || self.patterns.iter().any(|entry| text::matches(&entry.database, database))
    }

    /// Returns the entry that a login leads to. An exact name wins, and then the longest pattern, even if the user may
    /// not use it. Among equals, the user's grants choose. With no `protocol`, any will do.
    pub(super) fn find(&self, database: &str, user: Option<&Grants>, protocol: Option<TypeId>) -> Option<&PoolEntry> {
        let patterns = self.patterns.iter().map(|entry| &**entry);
        let fitting = self.named(database).chain(patterns.filter(|entry| text::matches(&entry.database, database)));
        let fitting =
            fitting.filter(|entry| entry.is_visible_to(user) && protocol.is_none_or(|own| own == entry.protocol));
        let best = fitting.clone().map(PoolEntry::rank).max()?;
        let granted = fitting.filter(|entry| entry.rank() == best && entry.is_granted(database, user));
        granted.min_by_key(|entry| (!user.is_some_and(|user| user.names(&entry.name)), entry.name != entry.database))
    }

    /// Returns the entry's pool for this database and client, and makes it if need be.
    pub(super) fn route_to(
        &self,
        entry: &PoolEntry,
        database: &str,
        client: Option<(&str, Option<ClientSecret>)>,
    ) -> Result<(Arc<Route>, Option<PoolClaim>), Rejection> {
        let client = client.filter(|(name, _)| entry.rules.is_per_user || entry.rules.own_pools.contains(*name));
        if let (Some(route), None) = (&entry.route, &client) {
            return Ok((route.clone(), None));
        }
        let (user, secret) = client.unzip();
        let key = PoolKey { entry: entry.name.clone(), database: database.to_owned(), user: user.map(str::to_owned) };
        let secret = secret.flatten().filter(|_| entry.rules.is_per_user);
        self.on_demand.claim(entry, key, secret).map(|(route, claim)| (route, Some(claim)))
    }

    /// Tells the diagnosis of a login that leasepool could not take up, before it knew which user was asking.
    pub fn note_refused_login(&self, database: &[u8], rejection: &Rejection) {
        let routes = self.routes_of_database(&String::from_utf8_lossy(database));
        routes.first().inspect(|route| route.pool.note_refused_login(&rejection.error.text));
    }

    /// A pool whose database has one of the console's names takes that name over. A pattern does not.
    pub fn is_console(&self, database: &[u8]) -> bool {
        CONSOLE_NAMES
            .iter()
            .any(|name| name.as_bytes() == database && self.named(name).all(|entry| entry.rules.is_for_lookups))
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

    /// Returns the client's grants, if its user still exists, and still takes its address, certificate and claims.
    fn grants_of(&self, client: &RegisteredClient) -> Option<Grants<'_>> {
        let identity = &client.borrower.identity;
        let (name, peer) = (identity.user.as_bytes(), identity.peer);
        let user = self.users.find(name)?;
        let database = client.route.as_ref().map_or(CONSOLE_IN_RULES, |route| &route.database);
        let arrival = Arrival { user: &identity.user, database, peer, has_tls: identity.tls.is_some() };
        let rule = self.access.iter().find(|rule| rule.applies_to(&arrival));
        let method = rule.and_then(|rule| rule.method).unwrap_or(user.rules.method);
        let is_allowed = (rule.is_some() || self.access.is_empty())
            && method != AuthMethod::Reject
            && self.users.id_of(user, name) ^ identity.workload() == client.user_id
            && user.may_come_from(peer);
        Grants::of(user, &identity.user, identity.evidence.as_deref(), method.takes_token()).ok().filter(|_| is_allowed)
    }

    pub(super) fn is_admin(&self, client: &RegisteredClient) -> bool {
        self.access_of(client.borrower.identity.peer, self.grants_of(client).map(|grants| grants.user))
            == Some(ConsoleAccess::Full)
    }

    /// Returns how long ago the client's token expired, if it has and its user does not let the client outlive it.
    pub(super) fn expired_for(&self, client: &RegisteredClient, now: SystemTime) -> Option<Duration> {
        let identity = &client.borrower.identity;
        let overdue = now.duration_since(identity.evidence.as_ref()?.expires_at?).ok()?;
        self.users.find(identity.user.as_bytes())?.rules.jwt.as_ref()?.disconnect_on_expiry.then_some(overdue)
    }

    /// Whether a client that is logged in may stay.
    pub(super) fn still_admits(&self, client: &RegisteredClient) -> bool {
        let (identity, grants) = (&client.borrower.identity, self.grants_of(client));
        let Some(route) = &client.route else {
            return self.access_of(identity.peer, grants.map(|grants| grants.user)).is_some();
        };
        let Some(entry) = self.entry(route.entry_name()) else { return false };
        let current = if route.origin.is_some() { self.on_demand.get(route.pool.name()) } else { entry.route.clone() };
        let is_granted = |grants: Grants| {
            entry.is_granted(&route.database, Some(&grants))
                && (grants.user.rules.may_replicate || !identity.is_replication)
        };
        // A closer entry may have taken the name from a pattern. Clients that could log in to that one need not move.
        let is_shut_out =
            entry.is_pattern() && self.find(&route.database, grants.as_ref(), Some(entry.protocol)).is_none();
        !is_shut_out
            && current.is_some_and(|current| Arc::ptr_eq(&current, route))
            && grants.map_or(self.users.is_empty(), is_granted)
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
        let loopback = "127.0.0.1:1".parse().unwrap();
        for rule in [TlsRequired::UnlessLocal, TlsRequired::Always] {
            assert!(rule.applies_to(Peer::Proxied(loopback)) && rule.applies_to(Peer::Balancer(loopback)));
        }
    }
}
