//! One entry of the directory: a pool, and the database name that leads to it.

use std::{any::Any, pin::Pin, sync::Arc};

use super::{BackendProfile, LookupError, Mode, PoolKey, SessionRules};
use crate::{
    pool::{Borrower, PoolHandle},
    replicas::ReplicasHandle,
    telemetry::Scrape,
};

pub struct Route {
    /// The name that clients ask for.
    pub database: String,
    /// The pool's name without its user's. The console shows all pools that have the same one as one database.
    pub shown_name: String,
    /// This is `None` unless the pool was made on demand.
    pub origin: Option<PoolKey>,
    /// This is `None` unless the pool is a replica's.
    pub primary: Option<Arc<Route>>,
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

    /// Returns `None` if the pool has never had replicas.
    fn replicas(&self) -> Option<Arc<dyn ReplicasHandle>> {
        None
    }

    /// Runs an `auth_query`.
    fn look_up<'a>(&'a self, _sql: &'a str, _user: &'a str) -> Pin<Box<dyn Future<Output = LookupResult> + Send + 'a>> {
        Box::pin(async { Err(LookupError::Failed("its pool is not one of PostgreSQL".into())) })
    }
}

/// The outer `None` means that there is no such user, and the inner one that it has no password.
pub type LookupResult = Result<Option<Option<String>>, LookupError>;

/// Stored code that may leave session state, or that leads to such code.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct SuspectRoutine {
    pub kind: String,
    pub name: String,
    pub reason: String,
}

impl Route {
    pub fn new(database: &str, protocol: Arc<dyn ProtocolPool>) -> Arc<Self> {
        let pool = protocol.handle();
        let (database, shown_name) = (database.into(), pool.name().into());
        Arc::new(Self { database, shown_name, origin: None, primary: None, pool, protocol })
    }

    /// The name of its table in the config.
    pub fn entry_name(&self) -> &str {
        self.origin.as_ref().map_or(self.pool.name(), |key| &key.entry)
    }

    /// Whether an operator's command for `name` may mean this pool.
    pub fn answers_to(&self, name: &str) -> bool {
        [self.pool.name(), &self.shown_name, self.entry_name(), &self.database].contains(&name)
            || self.primary.as_ref().is_some_and(|primary| primary.answers_to(name))
    }

    /// A name that a client chose is shown to nobody until a backend has logged in with it.
    pub fn is_listed(&self) -> bool {
        self.origin.is_none() || self.primary.as_deref().unwrap_or(self).pool.has_connected()
    }

    /// Returns the route that this pool's clients have logged in to, which for a replica is its primary's.
    pub fn of_clients(self: &Arc<Self>) -> &Arc<Self> {
        self.primary.as_ref().unwrap_or(self)
    }

    /// Returns `None` if the pool speaks another protocol.
    pub fn protocol_pool<P: ProtocolPool>(&self) -> Option<Arc<P>> {
        (self.protocol.clone() as Arc<dyn Any + Send + Sync>).downcast().ok()
    }
}
