//! The one list of the clients that are logged in, to any pool or to the console.

use std::{
    collections::{HashMap, HashSet},
    io,
    ops::Deref,
    sync::Arc,
};

use foldhash::fast::RandomState;
use parking_lot::Mutex;
use subtle::ConstantTimeEq;
use tokio::sync::Notify;

use super::{Authenticated, NewClient, PoolClaim, Rejection, Route, scram::random};
use crate::{
    pool::{Borrower, ClientIdentity, Ending, Signal},
    telemetry::{Audit, AuditEvent, AuditLine},
};

/// These come on top of `max_clients`, so that an operator can look into a pooler that is full.
pub const MAX_AT_CONSOLE: usize = 16;
/// Admins may exceed that by this many, so that read-only users cannot shut them out.
const KEPT_FOR_ADMINS: usize = 4;

pub struct Registry {
    state: Mutex<State>,
    emptied: Notify,
    audit: Audit,
}

#[derive(Default)]
struct State {
    /// Each client and its cancel secret, by its `pid`.
    clients: HashMap<i32, (RegisteredClient, Box<[u8]>), RandomState>,
    /// An index into `clients`, so that work on one pool does not walk the clients of all.
    by_route: HashMap<usize, HashSet<i32, RandomState>, RandomState>,
    /// How many clients each user has, not counting those at the console.
    by_user: HashMap<u64, usize, RandomState>,
    at_console: usize,
    /// Random bytes for cancel secrets. Drawing many costs little more than drawing four.
    unused_random: Vec<u8>,
    admitted: u64,
    is_closed: bool,
    is_draining: bool,
}

#[derive(Clone)]
pub struct RegisteredClient {
    /// The number by which the client knows its connection.
    pub pid: i32,
    /// Zero if the client did not have to authenticate.
    pub user_id: u64,
    /// The route that the client logged in to, or `None` at the console.
    pub route: Option<Arc<Route>>,
    pub borrower: Arc<Borrower>,
}

/// Keeps a client in the registry until it is dropped.
pub struct Registration {
    client: RegisteredClient,
    registry: Arc<Registry>,
    _claim: Option<Box<PoolClaim>>,
}

pub(super) struct Entrant<'a> {
    pub identity: ClientIdentity,
    pub application_name: &'a str,
    pub client: NewClient<'a>,
}

/// The pool that a new client goes to.
pub(super) struct Placement {
    pub route: Arc<Route>,
    pub claim: Option<PoolClaim>,
    /// The limit on the clients of its database, and all the pools of that.
    pub max_db_clients: Option<(usize, Vec<Arc<Route>>)>,
}

/// Identifies a route by its address, since a removed route's name may be in use again.
fn key_of(route: &Arc<Route>) -> usize {
    Arc::as_ptr(route).addr()
}

impl State {
    fn count_of_pools(&self) -> usize {
        self.clients.len() - self.at_console
    }

    fn count_of_route(&self, route: &Arc<Route>) -> usize {
        self.by_route.get(&key_of(route)).map_or(0, HashSet::len)
    }

    /// Counts one more client of a pool, or says which limit forbids it.
    fn count_in(
        &mut self,
        user: Option<&Authenticated>,
        name: &str,
        to: &Placement,
        max_clients: usize,
    ) -> Result<(), String> {
        let id = user.map_or(0, |user| user.id);
        let count = self.by_user.get(&id).copied().unwrap_or(0);
        if let Some(max) = user.and_then(|user| user.grants.user.rules.max_clients).filter(|max| count >= *max) {
            return Err(format!("user \"{name}\" has max_clients = {max}"));
        }
        if let Some((max, routes)) = &to.max_db_clients
            && routes.iter().map(|route| self.count_of_route(route)).sum::<usize>() >= *max
        {
            return Err(format!("database \"{}\" has max_db_clients = {max}", to.route.database));
        }
        if self.count_of_pools() >= max_clients {
            return Err(format!("leasepool has max_clients = {max_clients}"));
        }
        self.by_user.insert(id, count + 1);
        Ok(())
    }
}

impl RegisteredClient {
    /// Adds the client and its pool to a line of the audit trail. The console has no pool.
    pub(super) fn describe<'l>(&self, line: &'l mut AuditLine) -> &'l mut AuditLine {
        self.borrower.describe(line).add("pool", self.route.as_ref().map(|route| route.pool.name()))
    }
}

impl Registry {
    pub(super) fn new(audit: Audit) -> Self {
        Self { state: Mutex::default(), emptied: Notify::new(), audit }
    }

    pub(super) fn add(
        self: &Arc<Self>,
        Entrant { identity, application_name, client: new }: Entrant,
        user: Option<&Authenticated>,
        placement: Option<Placement>,
        is_admin: bool,
        max_clients: usize,
    ) -> Result<Registration, Rejection> {
        let too_many = |limit| Rejection::too_many(format!("too many clients: {limit}"));
        let mut state = self.state.lock();
        let route = placement.as_ref().map(|placement| &placement.route);
        match &placement {
            Some(placement) => state.count_in(user, &identity.user, placement, max_clients).map_err(too_many)?,
            None if state.at_console < MAX_AT_CONSOLE + usize::from(is_admin) * KEPT_FOR_ADMINS => {
                state.at_console += 1
            }
            None => return Err(too_many(format!("the console takes {MAX_AT_CONSOLE}"))),
        }
        state.admitted += 1;
        let mut pid = (new.draw_pid)(identity.local);
        while state.clients.contains_key(&pid) {
            pid = (new.draw_pid)(identity.local);
        }
        let borrower = Arc::new(Borrower::new(state.admitted, identity, application_name));
        if state.is_draining {
            borrower.signals.send(Signal::DRAIN);
        }
        let client = RegisteredClient { pid, user_id: user.map_or(0, |user| user.id), route: route.cloned(), borrower };
        state.clients.insert(pid, (client.clone(), new.cancel_secret.into()));
        route.inspect(|route| _ = state.by_route.entry(key_of(route)).or_default().insert(pid));
        Ok(Registration { client, registry: self.clone(), _claim: placement.and_then(|own| own.claim).map(Box::new) })
    }

    /// `length` must be at most 256.
    pub fn draw_cancel_secret(&self, length: usize) -> io::Result<Vec<u8>> {
        let unused = &mut self.state.lock().unused_random;
        if unused.len() < length {
            *unused = random::<256>()?.into();
        }
        Ok(unused.drain(unused.len() - length..).collect())
    }

    /// Returns whether the key is that of a client. The client's own task cancels, since only it knows what runs where.
    pub fn cancel(&self, pid: i32, secret: &[u8]) -> bool {
        let state = self.state.lock();
        let found = state.clients.get(&pid).filter(|(_, own)| own.ct_eq(secret).into());
        found.inspect(|(client, _)| client.borrower.signals.send(Signal::CANCEL)).is_some()
    }

    pub fn get(&self, pid: i32) -> Option<RegisteredClient> {
        self.state.lock().clients.get(&pid).map(|(client, _)| client.clone())
    }

    /// Has logins to pools refused from now on.
    pub fn close(&self) {
        self.state.lock().is_closed = true;
    }

    pub fn is_closed(&self) -> bool {
        self.state.lock().is_closed
    }

    /// Counts the clients that are not at the console.
    pub fn count_of_pools(&self) -> usize {
        self.state.lock().count_of_pools()
    }

    pub fn connections(&self) -> usize {
        self.state.lock().clients.len()
    }

    /// Counts the logins since the start.
    pub fn admitted(&self) -> u64 {
        self.state.lock().admitted
    }

    /// Lists the clients, oldest first.
    pub fn all(&self) -> Vec<RegisteredClient> {
        let mut all: Vec<_> = self.state.lock().clients.values().map(|(client, _)| client.clone()).collect();
        all.sort_unstable_by_key(|client| client.borrower.id);
        all
    }

    /// Sends each client the signal that `signal_for` gives, if any. Logins wait meanwhile, so that must be quick.
    pub(super) fn signal_each(&self, signal_for: impl Fn(&RegisteredClient) -> Option<Signal>) {
        for (client, _) in self.state.lock().clients.values() {
            signal_for(client).into_iter().for_each(|signal| client.borrower.signals.send(signal));
        }
    }

    pub fn of_route(&self, route: &Arc<Route>) -> Vec<Arc<Borrower>> {
        let state = self.state.lock();
        let pids = state.by_route.get(&key_of(route)).into_iter().flatten();
        pids.filter_map(|pid| Some(state.clients.get(pid)?.0.borrower.clone())).collect()
    }

    pub fn count_of_route(&self, route: &Arc<Route>) -> usize {
        self.state.lock().count_of_route(route)
    }

    /// Tells every client to leave between transactions, and returns when all have. Clients of the console stay.
    pub async fn drain(&self) {
        {
            let mut state = self.state.lock();
            (state.is_closed, state.is_draining) = (true, true);
            state.clients.values().for_each(|(client, _)| client.borrower.signals.send(Signal::DRAIN));
        }
        while self.count_of_pools() > 0 {
            self.emptied.notified().await;
        }
    }
}

impl Deref for Registration {
    type Target = RegisteredClient;

    fn deref(&self) -> &RegisteredClient {
        &self.client
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let Self { client, registry, .. } = self;
        client.route.iter().for_each(|route| route.pool.collect_usage(&client.borrower));
        registry.audit.record(AuditEvent::Logout, |line| {
            client.describe(line).add("reason", client.borrower.ending().map_or("left", Ending::label));
        });
        let mut state = registry.state.lock();
        state.clients.remove(&client.pid);
        if let Some(key) = client.route.as_ref().map(key_of) {
            if *state.by_user.entry(client.user_id).and_modify(|count| *count -= 1).or_default() == 0 {
                state.by_user.remove(&client.user_id);
            }
            if state.by_route.get_mut(&key).is_some_and(|pids| pids.remove(&client.pid) && pids.is_empty()) {
                state.by_route.remove(&key);
            }
        } else {
            state.at_console -= 1;
        }
        if state.is_draining && state.count_of_pools() == 0 {
            registry.emptied.notify_one();
        }
    }
}
