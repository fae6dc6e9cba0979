//! One pool's replicas: a pool of connections for each, and the router under one lock.

use std::{
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::{sync::Notify, time::timeout};

use super::{
    Access, Fallback, MAX_REPLICAS, Needs, Reader, ReplicaRules, Replicated,
    router::{Choice, Router},
};
use crate::{
    credentials::{Broker, Conninfo, Subscription},
    pool::{BorrowError, BorrowErrorKind, BorrowResult, Pool, PoolHandle},
};

/// How long a client that the primary keeps serving waits for a replica to catch up with it.
const CATCH_UP_TIMEOUT: Duration = Duration::from_millis(25);
/// How long logins wait for the first look at the replicas.
const FIRST_LOOK_TIMEOUT: Duration = Duration::from_secs(1);

/// Where a transaction goes.
pub enum Destination<'r, C: Replicated> {
    Primary,
    /// Borrow from this pool, and give the answer to [`Replicas::admit`].
    Replica(&'r Arc<Pool<C>>),
    /// Wait for [`Replicas::catch_up`], and then ask again.
    CatchUp,
}

/// How a pool's replicas log in.
#[derive(Default)]
pub struct ReplicaLogins {
    /// Each names one server.
    pub urls: Vec<Conninfo>,
    /// This is `None` if they share the primary's.
    pub broker: Option<Arc<Broker>>,
    pub role: Option<String>,
}

/// A pool gets this when it first has replicas, and keeps it. It works only while [`run`](Self::run) does.
pub struct Replicas<C: Replicated> {
    pub(super) primary: Arc<Pool<C>>,
    /// Loans borrow these for as long as their client lives. So a pool whose replica is removed is only paused, and
    /// serves the next replica in its place.
    pub(super) pools: [OnceLock<Arc<Pool<C>>>; MAX_REPLICAS],
    pub(super) router: Mutex<Router<C::Position>>,
    pub(super) logins: Mutex<ReplicaLogins>,
    /// This is `Some` until the replicas have been looked at. It has the moment at which the first login began to wait.
    pub(super) first_look: Mutex<Option<Option<Instant>>>,
    /// These end the monitor's pause: the first after the shortest one, and the second at once.
    pub(super) wake: Notify,
    pub(super) hurry: Notify,
    /// Notified after each reading.
    pub(super) progressed: Notify,
}

impl<C: Replicated> Replicas<C> {
    pub fn new(primary: Arc<Pool<C>>, rules: ReplicaRules) -> Arc<Self> {
        Arc::new(Self {
            primary,
            pools: Default::default(),
            router: Mutex::new(Router::new(rules)),
            logins: Mutex::new(ReplicaLogins::default()),
            first_look: Mutex::new(Some(None)),
            wake: Notify::new(),
            hurry: Notify::new(),
            progressed: Notify::new(),
        })
    }

    /// Applies a config. `start` makes the pool for a place in the list that has never had one.
    pub fn configure(
        &self,
        rules: ReplicaRules,
        logins: ReplicaLogins,
        start: impl Fn(usize, Arc<Subscription>) -> Arc<Pool<C>>,
    ) {
        let (count, before) = (logins.urls.len(), std::mem::replace(&mut *self.logins.lock(), logins));
        // A pause belongs to a server, which may move to another place in the list.
        let paused = before.urls.iter().zip(self.all()).filter(|(_, pool)| pool.is_paused());
        let paused: Vec<_> = paused.map(|(url, _)| url.servers()).collect();
        for (index, place) in self.pools.iter().enumerate().take(count.max(before.urls.len())) {
            let Some(wanted) = self.subscription(index) else {
                place.get().inspect(|pool| Self::retire(pool));
                continue;
            };
            let pool = place.get_or_init(|| start(index, wanted.clone()));
            let servers = wanted.url.servers();
            let is_moved = before.urls.get(index).is_none_or(|url| url.servers() != servers);
            let must_pause = self.primary.is_paused() || paused.contains(&servers);
            if is_moved && must_pause {
                pool.pause();
            }
            self.switch(index, pool, wanted.clone(), index >= before.urls.len());
            if is_moved && !must_pause {
                pool.resume();
            }
        }
        self.router.lock().handle_rules(rules, count, Instant::now());
        self.wake.notify_one();
    }

    pub fn remove_all(&self) {
        *self.logins.lock() = ReplicaLogins::default();
        self.active().for_each(|(_, pool)| Self::retire(pool));
        let mut router = self.router.lock();
        let rules = router.rules;
        router.handle_rules(rules, 0, Instant::now());
    }

    fn retire(pool: &Pool<C>) {
        pool.pause();
        pool.credentials().close();
    }

    /// Moves the replicas that share the primary's broker to the one that it has now.
    pub(super) fn follow_primary(&self) {
        for (index, pool) in self.active() {
            self.subscription(index).into_iter().for_each(|wanted| self.switch(index, pool, wanted, false));
        }
    }

    fn subscription(&self, index: usize) -> Option<Arc<Subscription>> {
        let logins = self.logins.lock();
        let broker = logins.broker.clone().unwrap_or_else(|| self.primary.credentials().broker.clone());
        Some(Subscription::for_replica(broker, logins.urls.get(index)?.clone()))
    }

    fn switch(&self, index: usize, pool: &Pool<C>, wanted: Arc<Subscription>, was_removed: bool) {
        let known = pool.credentials();
        let is_same = Arc::ptr_eq(&known.broker, &wanted.broker) && known.url == wanted.url && !was_removed;
        if is_same || Arc::ptr_eq(&known, &wanted) {
            return;
        }
        if known.url.servers() != wanted.url.servers() {
            self.router.lock().handle_replaced(index);
        }
        pool.switch_credentials(wanted).close();
    }

    /// Lists each pool that it has made, even for a replica that has been removed.
    pub fn all(&self) -> impl Iterator<Item = &Arc<Pool<C>>> {
        self.pools.iter().map_while(OnceLock::get)
    }

    /// Lists the pools of the replicas that the config has, each with its place.
    pub(super) fn active(&self) -> impl Iterator<Item = (usize, &Arc<Pool<C>>)> {
        let count = self.router.lock().replicas().len();
        self.all().take(count).enumerate()
    }

    /// Changes the router, and wakes the monitor if that is wanted.
    fn update<T>(&self, change: impl FnOnce(&mut Router<C::Position>) -> T) -> T {
        let mut router = self.router.lock();
        let result = change(&mut router);
        if router.pace.wants_wake() {
            self.wake.notify_one();
        }
        result
    }

    pub fn route(&self, reader: &mut Reader, request: (Access, Needs), now: Instant) -> Destination<'_, C> {
        match self.update(|router| router.route(reader, request, |index| self.pools[index].get()?.load(), now)) {
            Choice::Replica(index) => self.pools[index].get().map_or(Destination::Primary, Destination::Replica),
            Choice::Primary => Destination::Primary,
            Choice::CatchUp => Destination::CatchUp,
        }
    }

    /// Passes on the answer to a borrow, unless it is a replica's and will not do. The client must then ask for its
    /// destination again, which will be the primary.
    pub fn admit<'p>(&self, reader: &mut Reader, answer: BorrowResult<'p, C>) -> Option<BorrowResult<'p, C>> {
        let visited = reader.visit.and_then(|(index, _)| Some((index, self.pools[index].get()?)));
        let Some((index, pool)) = visited else { return Some(answer) };
        let lent = answer.as_ref().map(|loan| C::server_of(loan)).map_err(|error| reason_for(pool, error));
        let mut router = self.router.lock();
        let known = router.replicas().get(index).and_then(|replica| replica.server());
        if router.handle_loan(reader, lent, Instant::now()) {
            return Some(answer);
        }
        drop(router);
        if known.zip(lent.ok()).is_some_and(|(known, lent)| known.instance != lent.instance) {
            pool.reconnect();
        }
        answer.into_iter().for_each(|loan| loan.release());
        self.wake.notify_one();
        None
    }

    /// Call it when a client's backend has sent anything, before the client gets that.
    pub fn note_reply(&self, reader: &mut Reader) {
        self.update(|router| router.handle_reply(reader, Instant::now()));
    }

    /// Has positions read until a replica has all that the client has seen, or for a few milliseconds at most.
    pub async fn catch_up(&self, reader: &Reader) {
        let is_done = |router: &Router<_>| router.has_replica_for(reader, Instant::now());
        timeout(CATCH_UP_TIMEOUT, self.hurry_until(is_done)).await.ok();
    }

    /// Call it at each login. The first logins wait for the replicas, or their reads would all start on the primary.
    pub async fn await_first_look(&self) {
        let now = Instant::now();
        self.update(|router| router.pace.handle_demand(now));
        let Some(since) = self.first_look.lock().as_mut().map(|since| *since.get_or_insert(now)) else { return };
        let is_done = |router: &Router<_>| router.is_settled(since) || router.replicas().is_empty();
        tokio::time::timeout_at((since + FIRST_LOOK_TIMEOUT).into(), self.hurry_until(is_done)).await.ok();
        *self.first_look.lock() = None;
    }

    async fn hurry_until(&self, is_done: impl Fn(&Router<C::Position>) -> bool) {
        loop {
            let progressed = self.progressed.notified();
            if is_done(&self.router.lock()) {
                return;
            }
            self.hurry.notify_one();
            progressed.await;
        }
    }
}

pub(super) fn reason_for<C: Replicated>(pool: &Pool<C>, error: &BorrowError) -> Fallback {
    match error.kind {
        _ if pool.load().is_none() => Fallback::Paused,
        BorrowErrorKind::QueueFull | BorrowErrorKind::TimedOut => Fallback::Full,
        _ if pool.is_login_refused() => Fallback::Login,
        _ => Fallback::Unreachable,
    }
}
