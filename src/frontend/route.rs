//! One entry of the directory: a pool, and the database name that leads to it.

use std::{any::Any, sync::Arc};

use super::{BackendProfile, Mode, SessionRules};
use crate::{
    pool::{Borrower, PoolHandle},
    telemetry::Scrape,
};

pub struct Route {
    /// The name that clients ask for.
    pub database: String,
    pub pool: Arc<dyn PoolHandle>,
    pub protocol: Arc<dyn ProtocolPool>,
}

/// What a wire protocol keeps for one pool. A client's task gets its concrete type once, at login.
pub trait ProtocolPool: Any + Send + Sync {
    fn handle(&self) -> Arc<dyn PoolHandle>;
    fn mode(&self) -> Mode;
    /// The role that the pool's backends act as.
    fn role(&self) -> Option<String>;
    /// The new rules apply to clients that log in from now on.
    fn set_rules(&self, rules: SessionRules, harmless_routines: &[String]);
    /// The new profile applies to backends that are opened from now on.
    fn set_profile(&self, profile: BackendProfile);
    fn listening_clients(&self) -> usize;
    fn suspect_routines(&self) -> Vec<SuspectRoutine>;
    fn report(&self, scrape: &mut Scrape, clients: &[Arc<Borrower>]);
}

/// Stored code that may leave session state, or that leads to such code.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct SuspectRoutine {
    pub kind: String,
    pub name: String,
    pub reason: String,
}

impl Route {
    pub fn new(database: &str, protocol: Arc<dyn ProtocolPool>) -> Arc<Self> {
        Arc::new(Self { database: database.into(), pool: protocol.handle(), protocol })
    }

    /// Returns `None` if the pool speaks another protocol.
    pub fn protocol_pool<P: ProtocolPool>(&self) -> Option<Arc<P>> {
        (self.protocol.clone() as Arc<dyn Any + Send + Sync>).downcast().ok()
    }
}
