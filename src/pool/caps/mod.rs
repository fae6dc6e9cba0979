//! Limits on the connections that several pools of this process have together.
//!
//! A pool with a [`Cap`] opens a connection only when the [`CapKeeper`] allows it. The keeper reads how each such pool
//! stands, and `plan` decides who may grow and who must make room. No query waits for the keeper unless its pool has to
//! grow.

mod plan;
#[cfg(test)]
mod tests;

use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use plan::Order;
pub use plan::Standing;
use tokio::{sync::Notify, time::timeout};

use super::{CloseReason, Connector, Pool};

/// How often the keeper looks again while a pool waits for room.
const RETRY: Duration = Duration::from_millis(20);

/// Pools whose caps have the same `key` and `scope` share one limit, which is the smallest that any of them gives.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Cap {
    /// The config key that sets it.
    pub key: &'static str,
    /// The name of the pattern, database or user that it applies to.
    pub scope: String,
    pub connections: usize,
}

impl Cap {
    pub const OF_DATABASE: &str = "max_db_connections";
}

impl std::fmt::Display for Cap {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "pools of \"{}\" share {} = {}, and have reached it", self.scope, self.key, self.connections)
    }
}

/// What a pool keeps for its keeper.
#[derive(Default)]
pub struct CapLink {
    pub caps: Arc<[Cap]>,
    /// The cap that keeps the pool from growing now.
    pub reached: Option<Cap>,
    keeper: Option<Arc<Wakeup>>,
    /// How many connections this pool and others must still close, as they come back, to make room.
    owed: Option<Arc<AtomicUsize>>,
}

impl CapLink {
    /// Call it when the pool may need room, or may have made some.
    pub fn notify(&self, needs_room: bool) {
        if let Some(keeper) = self.keeper.as_ref().filter(|keeper| needs_room || keeper.is_contended.load(Relaxed)) {
            keeper.notify.notify_one();
        }
    }

    /// Whether a connection that has come back must close. It says so at most once in a round.
    #[inline]
    pub fn must_yield(&mut self) -> bool {
        self.owed.take().is_some_and(|owed| owed.fetch_update(Relaxed, Relaxed, |count| count.checked_sub(1)).is_ok())
    }
}

#[derive(Default)]
struct Wakeup {
    notify: Notify,
    is_contended: AtomicBool,
}

trait Member: Send + Sync {
    fn standing(&self) -> Standing;
    fn obey(self: Arc<Self>, order: &Order, owed: Option<Arc<AtomicUsize>>);
}

impl<C: Connector> Member for Pool<C> {
    fn standing(&self) -> Standing {
        let mut state = self.state.lock();
        state.caps.owed = None;
        state.ledger.standing(state.caps.caps.clone(), Instant::now())
    }

    fn obey(self: Arc<Self>, order: &Order, owed: Option<Arc<AtomicUsize>>) {
        self.update(|state, now| {
            state.ledger.close_idle(order.close_idle, CloseReason::Budget, now);
            state.ledger.handle_room(order.open, order.reached.is_some(), now);
            (state.caps.reached, state.caps.owed) = (order.reached.clone(), owed);
        });
    }
}

/// Keeps all pools within their caps. It works only while [`run`](Self::run) does.
#[derive(Default)]
pub struct CapKeeper {
    members: Mutex<Vec<Weak<dyn Member>>>,
    wakeup: Arc<Wakeup>,
}

impl CapKeeper {
    /// Takes the pool on, if it has caps and is not known yet. Call it whenever the pool has got new settings.
    pub fn add<C: Connector>(&self, pool: &Arc<Pool<C>>) {
        let mut state = pool.state.lock();
        if state.caps.caps.is_empty() {
            return;
        }
        let is_new = state.caps.keeper.replace(self.wakeup.clone()).is_none();
        drop(state);
        self.members.lock().extend(is_new.then(|| Arc::downgrade(pool) as Weak<dyn Member>));
        self.wakeup.notify.notify_one();
    }

    /// Spawn it on the relay runtime.
    pub async fn run(self: Arc<Self>) {
        loop {
            let is_contended = self.round();
            self.wakeup.is_contended.store(is_contended, Relaxed);
            if is_contended {
                timeout(RETRY, self.wakeup.notify.notified()).await.ok();
            } else {
                self.wakeup.notify.notified().await;
            }
        }
    }

    /// Only this makes a capped pool grow, so what it has counted can only have shrunk by the time it acts. Returns
    /// whether it must look again.
    fn round(&self) -> bool {
        let mut members = Vec::new();
        self.members.lock().retain(|weak| weak.upgrade().map(|live| members.push(live)).is_some());
        let standings: Vec<_> = members.iter().map(|member| member.standing()).collect();
        let plan = plan::make(&standings);
        let owed: Vec<_> =
            plan.owed.iter().map(|count| (*count > 0).then(|| Arc::new(AtomicUsize::new(*count)))).collect();
        for ((member, standing), order) in members.into_iter().zip(&standings).zip(&plan.orders) {
            if standing.is_held_back || *order != Order::default() {
                member.obey(order, order.yields_to.and_then(|cap| owed[cap].clone()));
            }
        }
        plan.orders.iter().any(|order| order.reached.is_some() || order.yields_to.is_some())
    }
}
