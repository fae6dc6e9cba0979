//! Decides which capped pools may grow, and which must make room. It does no I/O and reads no clock.
//!
//! Free room goes first to the pool with waiting clients that has the fewest connections. If there is none, such a pool
//! takes a connection that another has left idle, or else the next one that comes back to a larger pool.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, HashMap},
    sync::Arc,
    time::Duration,
};

use super::Cap;

/// A connection that has been idle for this long is spare, however small its pool is.
const SPARE_AFTER: Duration = Duration::from_millis(100);
/// A pool with no connection waits this long for another's only one. That bounds how often busy pools swap.
const TURN: Duration = Duration::from_millis(50);

/// How one pool stands.
#[derive(Debug, Clone, Default)]
pub struct Standing {
    pub caps: Arc<[Cap]>,
    /// Its connections in every phase, and how many of them are closing.
    pub held: usize,
    pub closing: usize,
    /// How long each idle connection has been idle, longest first.
    pub idle: Vec<Duration>,
    /// How many more it would open now.
    pub wanted: usize,
    /// How long its first client has waited, if any waits.
    pub longest_wait: Option<Duration>,
    /// It has asked for room, or was told that there is none.
    pub is_held_back: bool,
}

/// What one pool must do.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Order {
    pub open: usize,
    pub close_idle: usize,
    /// The cap that keeps it from opening all that it wants.
    pub reached: Option<Cap>,
    /// The index in [`Plan::owed`] of the debt that it helps to pay.
    pub yields_to: Option<usize>,
}

pub struct Plan {
    /// There is one for each standing.
    pub orders: Vec<Order>,
    /// For each cap, how many connections must close as they come back.
    pub owed: Vec<usize>,
}

/// One cap, over all the pools that share it.
struct Shared<'s> {
    cap: &'s Cap,
    members: Vec<usize>,
    used: usize,
    /// The connections that are closing, and that no pool counts on yet.
    closing: usize,
    owed: usize,
    /// A member that keeps more connections than this helps to pay what is owed.
    payers_above: usize,
    /// A search has found no idle connection to take. The pools that ask later have more, and would find none either.
    has_no_spare: bool,
}

struct Planner<'s> {
    pools: &'s [Standing],
    caps: Vec<Shared<'s>>,
    caps_of: Vec<Vec<usize>>,
    orders: Vec<Order>,
}

pub fn make(pools: &[Standing]) -> Plan {
    let mut planner = Planner::new(pools);
    (0..planner.caps.len()).for_each(|cap| planner.shed_excess(cap));
    let rank = |pool: usize, size: usize| {
        let wait = pools[pool].longest_wait;
        (wait.is_some(), Reverse(size), wait, pool)
    };
    let asking = (0..pools.len()).filter(|pool| pools[*pool].wanted > 0);
    let mut queue: BinaryHeap<_> = asking.map(|pool| rank(pool, planner.kept(pool))).collect();
    let mut served = vec![0; pools.len()];
    while let Some((_, Reverse(size), _, pool)) = queue.pop() {
        served[pool] += 1;
        if planner.serve(pool, size) && served[pool] < pools[pool].wanted {
            queue.push(rank(pool, size + 1));
        }
    }
    planner.finish()
}

impl<'s> Planner<'s> {
    fn new(pools: &'s [Standing]) -> Self {
        let (mut caps, mut caps_of, mut places) = (Vec::new(), vec![Vec::new(); pools.len()], HashMap::new());
        for (pool, standing) in pools.iter().enumerate() {
            for cap in &*standing.caps {
                let place = *places.entry((cap.key, &cap.scope)).or_insert_with(|| {
                    let (members, payers_above) = (Vec::new(), usize::MAX);
                    caps.push(Shared { cap, members, used: 0, closing: 0, owed: 0, payers_above, has_no_spare: false });
                    caps.len() - 1
                });
                let shared = &mut caps[place];
                shared.cap = std::cmp::min_by_key(shared.cap, cap, |cap| cap.connections);
                shared.members.push(pool);
                shared.used += standing.held;
                shared.closing += standing.closing;
                caps_of[pool].push(place);
            }
        }
        Self { pools, caps, caps_of, orders: vec![Order::default(); pools.len()] }
    }

    /// How many connections the pool has once the orders so far are carried out.
    fn kept(&self, pool: usize) -> usize {
        let (standing, order) = (&self.pools[pool], &self.orders[pool]);
        standing.held + order.open - standing.closing - order.close_idle
    }

    /// A reload may have lowered the cap.
    fn shed_excess(&mut self, cap: usize) {
        for _ in self.caps[cap].cap.connections..self.caps[cap].used {
            if !self.find_room(cap, 0) {
                self.add_debt(cap, 0);
            }
        }
    }

    /// Finds one more connection for a pool of this size. Returns whether it is worth asking for another.
    fn serve(&mut self, pool: usize, size: usize) -> bool {
        let is_full = |cap: &usize| self.caps[*cap].used >= self.caps[*cap].cap.connections;
        let full: Vec<_> = self.caps_of[pool].iter().copied().filter(is_full).collect();
        let Some(first) = full.first() else {
            self.caps_of[pool].iter().for_each(|cap| self.caps[*cap].used += 1);
            self.orders[pool].open += 1;
            return true;
        };
        self.orders[pool].reached = Some(self.caps[*first].cap.clone());
        let Some(wait) = self.pools[pool].longest_wait else { return false };
        let is_starving = size == 0 && wait >= TURN;
        // A pool needs room in all its caps at once, so it holds on to what it has found. It lets go every other second,
        // since a cap that never makes room would otherwise block the others for good.
        let holds_on = is_starving && wait.as_secs().is_multiple_of(2);
        for &cap in self.caps_of[pool].iter().filter(|cap| holds_on && !full.contains(cap)) {
            self.caps[cap].used += 1;
        }
        let mut has_all = true;
        for cap in full {
            if (has_all || holds_on) && !self.find_room(cap, size) {
                self.add_debt(cap, if is_starving { 0 } else { size + 1 });
                has_all = false;
            }
        }
        has_all
    }

    /// Counts on a connection that is closing, or closes an idle one, for a pool of this size.
    fn find_room(&mut self, cap: usize, size: usize) -> bool {
        if self.caps[cap].closing == 0 && !self.caps[cap].has_no_spare {
            let spare = self.caps[cap].members.iter().filter_map(|&other| {
                let idle_for = *self.pools[other].idle.get(self.orders[other].close_idle)?;
                let is_spare = idle_for >= SPARE_AFTER || size == 0 || self.kept(other) > size + 1;
                (is_spare && self.pools[other].longest_wait.is_none()).then_some((idle_for, other))
            });
            match spare.max() {
                Some((_, other)) => {
                    self.orders[other].close_idle += 1;
                    self.caps_of[other].iter().for_each(|cap| self.caps[*cap].closing += 1);
                }
                None => self.caps[cap].has_no_spare = true,
            }
        }
        let closing = &mut self.caps[cap].closing;
        closing.checked_sub(1).map(|left| *closing = left).is_some()
    }

    /// A debt is left out if its payers would be larger than those of an earlier one, or too many could pay it.
    fn add_debt(&mut self, cap: usize, payers_above: usize) {
        let shared = &mut self.caps[cap];
        if shared.owed == 0 || payers_above == shared.payers_above {
            (shared.owed, shared.payers_above) = (shared.owed + 1, payers_above);
        }
    }

    fn finish(mut self) -> Plan {
        for pool in 0..self.pools.len() {
            let must_pay = |cap: &usize| self.kept(pool) > self.caps[*cap].payers_above;
            self.orders[pool].yields_to = self.caps_of[pool].iter().copied().find(must_pay);
        }
        Plan { orders: self.orders, owed: self.caps.iter().map(|shared| shared.owed).collect() }
    }
}
