//! The pools that are made when a client asks for them: one for each database of a pattern, or for each user.
//!
//! Such a pool is listed, and so has metrics, only once a backend has logged in. One that never gets that far goes with
//! its last client. The others go when they have been unused for long, or when `max_pools` needs their place.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, OnceLock, Weak},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tracing::debug;

use super::{PoolEntry, ProtocolPool, Rejection, Route};
use crate::credentials::{ClientLogin, ClientSecret};

/// What a pool was made for.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct PoolKey {
    /// The name of its entry in the config.
    pub entry: String,
    pub database: String,
    pub user: Option<String>,
}

/// Starts pools from the config. Its methods are called under a lock that logins wait for, so they must be quick.
pub trait PoolFactory: Send + Sync {
    fn is_name_taken(&self, name: &str) -> bool;
    fn start(&self, key: &PoolKey, name: &str, login: &Arc<ClientLogin>) -> Result<Arc<dyn ProtocolPool>, Rejection>;
    /// Frees the name of a pool that has left the directory.
    fn forget(&self, name: &str);
}

/// What an operator has done to pools, which those that are made later must share.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Restriction {
    Paused,
    Disabled,
}

#[derive(Default)]
pub struct OnDemandPools {
    pub factory: OnceLock<Weak<dyn PoolFactory>>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    by_key: HashMap<PoolKey, Made>,
    by_name: BTreeMap<String, Arc<Route>>,
    /// How many pools each entry has.
    counts: HashMap<String, usize>,
    /// The commands in their order, each with its name or `None` for all pools, and whether it turned that on.
    commands: Vec<(Restriction, Option<String>, bool)>,
    is_closed: bool,
}

struct Made {
    route: Arc<Route>,
    login: Arc<ClientLogin>,
    claims: usize,
    released_at: Instant,
}

/// Keeps a pool from being removed as unused, until it is dropped.
pub struct PoolClaim(Arc<OnDemandPools>, Arc<Route>);

impl OnDemandPools {
    /// Finds or makes the pool. A `secret` is for its next backends.
    pub(super) fn claim(
        self: &Arc<Self>,
        entry: &PoolEntry,
        key: PoolKey,
        secret: Option<ClientSecret>,
    ) -> Result<(Arc<Route>, PoolClaim), Rejection> {
        let mut state = self.state.lock();
        let mut made = match state.by_key.remove(&key) {
            Some(made) => made,
            None => self.make(&mut state, entry, &key, secret.clone())?,
        };
        made.claims += 1;
        secret.into_iter().for_each(|secret| made.login.set_secret(secret));
        let route = made.route.clone();
        state.by_key.insert(key, made);
        Ok((route.clone(), PoolClaim(self.clone(), route)))
    }

    fn make(
        &self,
        state: &mut State,
        entry: &PoolEntry,
        key: &PoolKey,
        secret: Option<ClientSecret>,
    ) -> Result<Made, Rejection> {
        let factory = self.factory.get().and_then(Weak::upgrade).filter(|_| !state.is_closed);
        let factory = factory.ok_or_else(|| Rejection::unavailable("leasepool is shutting down"))?;
        let evicted = state.make_room_for(entry)?;
        let mut shown_name = entry.shown_name(&key.database);
        let name = loop {
            let name = key.user.as_ref().map_or(shown_name.clone(), |user| format!("{shown_name}/{user}"));
            if !factory.is_name_taken(&name) {
                break name;
            }
            shown_name.push('~');
        };
        let login = Arc::new(ClientLogin::new(key.user.as_deref().unwrap_or_default()));
        secret.into_iter().for_each(|secret| login.set_secret(secret));
        let protocol = factory.start(key, &name, &login)?;
        let (database, origin) = (key.database.clone(), Some(key.clone()));
        let route = Arc::new(Route { database, shown_name, origin, primary: None, pool: protocol.handle(), protocol });
        if state.is_restricted(Restriction::Paused, &route) {
            route.pool.pause();
        }
        route.pool.set_disabled(state.is_restricted(Restriction::Disabled, &route));
        evicted.iter().for_each(|key| self.stop(state, key));
        debug!(pool = name, "made a pool");
        state.by_name.insert(name, route.clone());
        *state.counts.entry(key.entry.clone()).or_default() += 1;
        Ok(Made { route, login, claims: 0, released_at: Instant::now() })
    }

    fn remove(&self, state: &mut State, key: &PoolKey) -> Option<Arc<Route>> {
        let route = state.by_key.remove(key)?.route;
        state.by_name.remove(route.pool.name());
        state.counts.entry(key.entry.clone()).and_modify(|count| *count -= 1);
        self.factory.get()?.upgrade()?.forget(route.pool.name());
        debug!(pool = route.pool.name(), "removed a pool");
        Some(route)
    }

    fn stop(&self, state: &mut State, key: &PoolKey) {
        self.remove(state, key).inspect(|route| route.pool.stop());
    }

    /// Stops the pools that have had no client for as long as `kept_for` gives for their entry.
    pub(super) fn stop_unused(&self, now: Instant, kept_for: impl Fn(&str) -> Option<Duration>) {
        let mut state = self.state.lock();
        let is_due = |(key, made): &(&PoolKey, &Made)| {
            made.claims == 0 && kept_for(&key.entry).is_some_and(|span| made.released_at + span <= now)
        };
        let due: Vec<_> = state.by_key.iter().filter(is_due).map(|(key, _)| key.clone()).collect();
        due.iter().for_each(|key| self.stop(&mut state, key));
    }

    /// Removes and returns the pools that `keep` refuses. It also gets whether the pool is in use. They keep running, so
    /// that their clients can finish.
    pub fn retain(&self, keep: impl Fn(&PoolKey, &Route, bool) -> bool) -> Vec<Arc<Route>> {
        let mut state = self.state.lock();
        let refused = state.by_key.iter().filter(|(key, made)| !keep(key, &made.route, made.claims > 0));
        let refused: Vec<_> = refused.map(|(key, _)| key.clone()).collect();
        refused.iter().filter_map(|key| self.remove(&mut state, key)).collect()
    }

    /// Records a command for the pools that it names and that do not exist yet. With no name it is for all.
    pub fn restrict(&self, restriction: Restriction, name: Option<&str>, is_on: bool) {
        let commands = &mut self.state.lock().commands;
        commands.retain(|(kind, known, _)| *kind != restriction || name.is_some() && known.as_deref() != name);
        if is_on || commands.iter().any(|(kind, ..)| *kind == restriction) {
            commands.push((restriction, name.map(str::to_owned), is_on));
        }
    }

    /// Whether the last command for all pools was PAUSE.
    pub fn are_all_paused(&self) -> bool {
        self.state.lock().commands.contains(&(Restriction::Paused, None, true))
    }

    /// Makes no more pools.
    pub fn close(&self) {
        self.state.lock().is_closed = true;
    }

    pub(super) fn get(&self, name: &str) -> Option<Arc<Route>> {
        self.state.lock().by_name.get(name).cloned()
    }

    /// Lists the pools that `filter` accepts, in the order of their names.
    pub(super) fn routes(&self, filter: impl Fn(&Route) -> bool) -> Vec<Arc<Route>> {
        self.state.lock().by_name.values().filter(|route| filter(route)).cloned().collect()
    }
}

impl State {
    /// Returns the pool that must go for the entry to have another, if one must.
    fn make_room_for(&self, entry: &PoolEntry) -> Result<Option<PoolKey>, Rejection> {
        let max_pools = entry.rules.max_pools;
        if self.counts.get(&entry.name).is_none_or(|count| *count < max_pools) {
            return Ok(None);
        }
        let unused = self.by_key.iter().filter(|(key, made)| key.entry == entry.name && made.claims == 0);
        let text = || format!("too many pools: \"{}\" has max_pools = {max_pools}, and all have clients", entry.name);
        let (oldest, _) = unused.min_by_key(|(_, made)| made.released_at).ok_or_else(|| Rejection::too_many(text()))?;
        Ok(Some(oldest.clone()))
    }

    fn is_restricted(&self, restriction: Restriction, route: &Route) -> bool {
        let applies = |name: &Option<String>| name.as_ref().is_none_or(|name| route.answers_to(name));
        self.commands
            .iter()
            .rfind(|(kind, name, _)| *kind == restriction && applies(name))
            .is_some_and(|(.., is_on)| *is_on)
    }
}

impl Drop for PoolClaim {
    fn drop(&mut self) {
        let (Self(pools, route), now) = (&*self, Instant::now());
        let (Some(key), mut state) = (&route.origin, pools.state.lock()) else { return };
        let Some(made) = state.by_key.get_mut(key).filter(|made| Arc::ptr_eq(&made.route, route)) else { return };
        (made.claims, made.released_at) = (made.claims - 1, now);
        if made.claims == 0 && (!route.pool.has_connected() || route.pool.is_refused()) {
            pools.stop(&mut state, key);
        }
    }
}
