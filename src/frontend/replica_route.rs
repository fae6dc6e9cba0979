//! Shows the pool of a replica to operators as a pool like any other. No client logs in to it.

use std::sync::Arc;

use super::{BackendProfile, Mode, ProtocolPool, Route, SessionRules, SuspectRoutine};
use crate::{
    pool::{Borrower, PoolHandle},
    telemetry::Scrape,
};

struct ReplicaPool {
    pool: Arc<dyn PoolHandle>,
    primary: Arc<dyn ProtocolPool>,
}

/// Returns the name of the pool for the replica at this place in the list.
pub fn replica_name(primary: &str, index: usize) -> String {
    format!("{primary}@replica{}", index + 1)
}

impl Route {
    /// Lists this route, and then one for each of its replicas.
    pub fn with_replicas(self: Arc<Self>) -> impl Iterator<Item = Arc<Self>> {
        let pools = self.protocol.replicas().map(|replicas| replicas.pools()).unwrap_or_default();
        let primary = self.clone();
        let route = move |(index, pool): (usize, Arc<dyn PoolHandle>)| Self {
            database: primary.database.clone(),
            shown_name: replica_name(&primary.shown_name, index),
            origin: primary.origin.clone(),
            primary: Some(primary.clone()),
            protocol: Arc::new(ReplicaPool { pool: pool.clone(), primary: primary.protocol.clone() }),
            pool,
        };
        [self].into_iter().chain(pools.into_iter().enumerate().map(route).map(Arc::new))
    }
}

impl ProtocolPool for ReplicaPool {
    fn handle(&self) -> Arc<dyn PoolHandle> {
        self.pool.clone()
    }

    fn mode(&self) -> Mode {
        self.primary.mode()
    }

    fn role(&self) -> Option<String> {
        self.primary.replicas()?.status().role
    }

    // A reload reaches a replica through its primary.
    fn set_rules(&self, _: SessionRules, _: &[String]) {}

    fn set_profile(&self, _: BackendProfile) {}

    fn listening_clients(&self) -> usize {
        0
    }

    fn suspect_routines(&self) -> Vec<SuspectRoutine> {
        Vec::new()
    }

    fn report(&self, scrape: &mut Scrape, clients: &[Arc<Borrower>]) {
        self.pool.snapshot().report(scrape, self.pool.name(), clients, &[]);
    }
}
