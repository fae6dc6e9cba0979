//! Runs real ledgers under the plan, on a virtual clock.

use std::{collections::VecDeque, time::Duration};

use slotmap::SlotMap;

use super::*;
use crate::{
    credentials::Validity,
    pool::{
        Limits, Phase,
        ledger::{Action, Ledger, SlotId, WaiterId},
    },
};

const STEP: Duration = Duration::from_millis(5);

struct Tenant {
    ledger: Ledger,
    caps: Arc<[Cap]>,
    /// Each borrows again as soon as it has released.
    clients: usize,
    waiters: SlotMap<WaiterId, ()>,
    /// The actions that end in the next step.
    under_way: VecDeque<Action>,
    yields_to: Option<usize>,
    longest_wait: Duration,
}

impl Tenant {
    fn new(caps: Vec<Cap>, clients: usize) -> Self {
        let long = Duration::from_secs(3600);
        let limits = Limits {
            max_size: 8,
            max_waiters: 100,
            acquire_timeout: long,
            check_after: long,
            validation_interval: long,
            ..Limits::default()
        };
        let mut ledger = Ledger::new(limits, fastrand::Rng::with_seed(0));
        ledger.handle_capped(true);
        let (waiters, under_way) = (SlotMap::with_key(), VecDeque::new());
        Self { ledger, caps: caps.into(), clients, waiters, under_way, yields_to: None, longest_wait: Duration::ZERO }
    }

    fn release(&mut self, slot: SlotId, owed: &mut [usize], now: Instant) {
        match self.yields_to.take().filter(|cap| owed[*cap] > 0) {
            Some(cap) => {
                owed[cap] -= 1;
                self.ledger.handle_discard(slot, CloseReason::Budget, now);
            }
            None => self.ledger.handle_release(slot, false, now),
        }
    }

    fn step(&mut self, owed: &mut [usize], now: Instant) {
        for action in std::mem::take(&mut self.under_way) {
            match action {
                Action::Connect(slot) => self.ledger.handle_opened(slot, Validity::OPEN_ENDED, now),
                Action::Close(slot, _) => self.ledger.handle_closed(slot, now),
                Action::Lend { slot, waiter, .. } => {
                    self.waiters.remove(waiter);
                    self.release(slot, owed, now);
                }
                other => panic!("{other:?}"),
            }
        }
        while self.waiters.len() < self.clients {
            self.ledger.handle_borrow(self.waiters.insert(()), None, now);
        }
        self.longest_wait = self.longest_wait.max(self.ledger.longest_wait(now));
    }
}

fn cap(key: &'static str, scope: usize, connections: usize) -> Cap {
    Cap { key, scope: scope.to_string(), connections }
}

/// Runs for this many steps, and fails if any cap is ever exceeded.
fn run(tenants: &mut [Tenant], steps: usize, now: &mut Instant) {
    for _ in 0..steps {
        let standings: Vec<_> = tenants.iter().map(|each| each.ledger.standing(each.caps.clone(), *now)).collect();
        let mut plan = plan::make(&standings);
        for (tenant, order) in tenants.iter_mut().zip(&plan.orders) {
            tenant.ledger.close_idle(order.close_idle, CloseReason::Budget, *now);
            tenant.ledger.handle_room(order.open, order.reached.is_some(), *now);
            tenant.yields_to = order.yields_to;
            tenant.under_way.extend(std::iter::from_fn(|| tenant.ledger.poll_action()));
        }
        for cap in tenants.iter().flat_map(|tenant| &*tenant.caps) {
            let sharing = tenants.iter().filter(|tenant| tenant.caps.contains(cap));
            assert!(sharing.map(|tenant| tenant.ledger.slots().len()).sum::<usize>() <= cap.connections, "{cap}");
        }
        *now += STEP;
        tenants.iter_mut().for_each(|tenant| tenant.step(&mut plan.owed, *now));
    }
}

#[test]
fn no_cap_is_exceeded_and_no_pool_starves() {
    for seed in 0..150 {
        let (mut rng, mut now) = (fastrand::Rng::with_seed(seed), Instant::now());
        let limits = [rng.usize(1..6), rng.usize(1..6), rng.usize(1..12)];
        let tenant = |index: usize| {
            let caps =
                [cap("database", index % 3, limits[0]), cap("user", index / 3, limits[1]), cap("all", 0, limits[2])];
            Tenant::new(caps.into_iter().filter(|_| rng.u8(..4) > 0).collect(), 0)
        };
        let mut tenants: Vec<_> = (0..9).map(tenant).collect();
        for _ in 0..3 {
            tenants.iter_mut().for_each(|tenant| tenant.clients = rng.usize(..6));
            run(&mut tenants, 400, &mut now);
        }
        let longest = tenants.iter().map(|tenant| tenant.longest_wait).max().unwrap();
        assert!(longest < Duration::from_millis(1500), "seed {seed}: {longest:?}");
    }
}

#[test]
fn a_cap_is_shared_by_demand_and_then_stays_put() {
    let (mut tenants, mut now) = ([0; 3].map(|_| Tenant::new(vec![cap("all", 0, 7)], 0)), Instant::now());
    for (clients, sizes) in [([20, 0, 0], [7, 0, 0]), ([20, 20, 1], [3, 3, 1]), ([0, 2, 20], [0, 2, 5])] {
        tenants.iter_mut().zip(clients).for_each(|(tenant, clients)| tenant.clients = clients);
        run(&mut tenants, 100, &mut now);
        for _ in 0..50 {
            run(&mut tenants, 1, &mut now);
            assert_eq!(tenants.each_ref().map(|tenant| tenant.ledger.open_count()), sizes);
            assert!(tenants.iter().all(|tenant| tenant.ledger.count(Phase::Closing) == 0));
        }
    }
}

#[test]
fn a_lowered_cap_closes_idle_connections_first() {
    let pool = |held, idle: &[u64]| Standing {
        caps: [cap("all", 0, 3)].into(),
        held,
        idle: idle.iter().copied().map(Duration::from_millis).collect(),
        ..Standing::default()
    };
    let plan = plan::make(&[pool(4, &[]), pool(2, &[5, 1])]);
    assert_eq!(
        plan.orders.iter().map(|order| (order.close_idle, order.yields_to)).collect::<Vec<_>>(),
        [(0, Some(0)), (2, None)]
    );
    assert_eq!(plan.owed, [1]);
}
