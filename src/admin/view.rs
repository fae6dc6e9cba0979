//! One look at every pool and client, from which the console's tables and the page are made.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::{Duration, Instant, SystemTime, UNIX_EPOCH},
};

use crate::{
    frontend::{Frontend, RegisteredClient, Route},
    pool::{Activity, ClientState, ConnectionSnapshot, Finding, Snapshot},
};

pub struct View {
    pub pools: Vec<PoolView>,
    pub now: Instant,
    wall_clock: SystemTime,
}

pub struct PoolView {
    pub route: Arc<Route>,
    pub snapshot: Snapshot,
    pub clients: usize,
}

pub struct ClientView<'v> {
    pub client: RegisteredClient,
    pub activity: Activity,
    pub connection: Option<&'v ConnectionSnapshot>,
}

impl View {
    pub fn of(frontend: &Frontend) -> Self {
        Self::of_some(frontend, &frontend.directory().routes())
    }

    pub fn of_some<'r>(frontend: &Frontend, routes: impl IntoIterator<Item = &'r Arc<Route>>) -> Self {
        let view = |route: &Arc<Route>| PoolView {
            route: route.clone(),
            snapshot: route.pool.snapshot(),
            clients: frontend.clients.count_of_route(route),
        };
        let pools = routes.into_iter().map(view).collect();
        Self { pools, now: Instant::now(), wall_clock: SystemTime::now() }
    }

    pub fn connections(&self) -> Vec<(&PoolView, &ConnectionSnapshot)> {
        self.pools.iter().flat_map(|pool| pool.snapshot.connections.iter().map(move |open| (pool, open))).collect()
    }

    /// Groups the pools by the name that the console shows, so that the pools of a database's users are one row.
    pub fn databases(&self) -> Vec<Vec<&PoolView>> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        self.pools.iter().for_each(|pool| groups.entry(pool.shown_name()).or_default().push(pool));
        groups.into_values().collect()
    }

    pub fn clients(&self, frontend: &Frontend) -> Vec<ClientView<'_>> {
        let held = self.connections().into_iter().filter_map(|(_, open)| Some((open.borrower.as_ref()?.id, open)));
        let held: HashMap<_, _> = held.collect();
        let view = |client: RegisteredClient| ClientView {
            activity: client.borrower.activity(self.now),
            connection: held.get(&client.borrower.id).copied(),
            client,
        };
        frontend.clients.all().into_iter().map(view).collect()
    }

    pub fn since(&self, at: Instant) -> Duration {
        self.now.saturating_duration_since(at)
    }

    pub fn wall_time(&self, at: Instant) -> SystemTime {
        self.wall_clock + at.saturating_duration_since(self.now) - self.since(at)
    }

    pub fn unix_time(&self, at: Instant) -> f64 {
        self.wall_time(at).duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64()
    }
}

impl PoolView {
    pub fn name(&self) -> &str {
        self.route.pool.name()
    }

    /// What the console shows where PgBouncer has the name of a database.
    pub fn shown_name(&self) -> &str {
        &self.route.shown_name
    }

    /// Lists the findings, worst first, each with the time at which it began to hold.
    pub fn findings(&self) -> impl Iterator<Item = (&Finding, Instant)> {
        self.snapshot.diagnosis.findings().zip(self.snapshot.found_at.iter().copied())
    }
}

impl ClientView<'_> {
    pub fn wait(&self) -> Option<Duration> {
        (self.activity.state == ClientState::Waiting).then_some(self.activity.lasted)
    }
}
