//! One pool as the clients of MariaDB and MySQL see it.

use std::{
    collections::VecDeque,
    sync::{Arc, OnceLock},
};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;

use super::{
    backend::Backend,
    backend::MyConnector,
    routines::Routines,
    sql::PIN_REASONS,
    state::{Defaults, Settings},
    wire::MyError,
};
use crate::{
    frontend::{BackendProfile, Mode, ProtocolPool, SessionMoves, SessionRules, SuspectRoutine},
    pool::{Borrower, Pool, PoolHandle, WarmUp},
    replicas::{Replicas, ReplicasHandle},
    telemetry::Scrape,
};

const SETTINGS_KEPT: usize = 16;

pub struct MyPool {
    pub backends: Arc<Pool<MyConnector>>,
    /// This is empty until the config has replicas.
    pub replicas: OnceLock<Arc<Replicas<MyConnector>>>,
    pub(super) moves: SessionMoves,
    pub(super) routines: Routines,
    rules: Mutex<SessionRules>,
    recent_settings: Mutex<VecDeque<Arc<Settings>>>,
}

impl MyPool {
    pub fn new(backends: Arc<Pool<MyConnector>>, rules: SessionRules) -> Arc<Self> {
        let pool = Arc::new(Self {
            backends,
            replicas: OnceLock::new(),
            moves: SessionMoves::default(),
            rules: Mutex::new(rules),
            routines: Routines::default(),
            recent_settings: Mutex::default(),
        });
        pool.backends.set_warm_up(Arc::<Self>::downgrade(&pool));
        pool
    }

    #[inline]
    pub(super) fn name(&self) -> &str {
        self.backends.name()
    }

    fn rules(&self) -> SessionRules {
        *self.rules.lock()
    }

    /// The server limits the statements of all its connections together, so the backends' copies take half at most.
    pub(super) fn rules_for(&self, defaults: &Defaults) -> SessionRules {
        let (rules, share) = (self.rules(), defaults.max_statements / 2 / self.backends.max_size().max(1));
        SessionRules { statements_per_backend: rules.statements_per_backend.min(share.max(1)), ..rules }
    }

    /// Has clients with equal settings share one copy, which saves memory and makes them quick to compare.
    pub(super) fn share_settings(&self, settings: &mut Arc<Settings>) {
        if !settings.user_variables.is_empty() {
            return;
        }
        let mut recent = self.recent_settings.lock();
        match recent.iter().find(|known| *known == settings) {
            Some(known) => *settings = known.clone(),
            None => {
                recent.truncate(SETTINGS_KEPT - 1);
                recent.push_front(settings.clone());
            }
        }
    }

    /// A client cannot be let in before these are known, since they tell it how to escape its strings.
    pub(super) async fn defaults(&self, borrower: &Arc<Borrower>) -> Result<Arc<Defaults>, MyError> {
        self.backends.prove_login(borrower).await.map_err(|error| MyError::from(&*error))?;
        self.backends.await_defaults().await;
        if let Some(replicas) = self.replicas.get() {
            replicas.await_first_look().await;
        }
        if let Some(defaults) = self.backends.connector.defaults() {
            return Ok(defaults);
        }
        let loan = self.backends.acquire(borrower).await.map_err(|error| MyError::from(&*error))?;
        let defaults = loan.defaults.clone();
        loan.release();
        Ok(defaults)
    }
}

impl WarmUp<Backend> for MyPool {
    fn warm_up<'a>(&'a self, backend: &'a mut Backend) -> BoxFuture<'a, Result<(), String>> {
        Box::pin(async {
            if !self.routines.is_in_use() && self.replicas.get().is_none() {
                return Ok(());
            }
            let settings = backend.server.settings.clone();
            self.routines.keep_fresh(self.name(), backend).await.map_err(|error| error.to_string())?;
            // A poll changes some settings, and the last client is likely to be the next.
            if backend.server.settings != settings {
                backend.apply(settings).await.map_err(|error| error.to_string())?;
            }
            Ok(())
        })
    }
}

impl ProtocolPool for MyPool {
    fn handle(&self) -> Arc<dyn PoolHandle> {
        self.backends.clone()
    }

    fn mode(&self) -> Mode {
        self.rules().mode
    }

    fn role(&self) -> Option<String> {
        self.backends.connector.profile().role
    }

    fn set_rules(&self, rules: SessionRules, harmless_routines: &[String]) {
        *self.rules.lock() = rules;
        self.routines.set_harmless(harmless_routines);
    }

    fn set_profile(&self, profile: BackendProfile) {
        self.backends.connector.set_profile(profile);
    }

    fn listening_clients(&self) -> usize {
        0
    }

    fn suspect_routines(&self) -> Vec<SuspectRoutine> {
        self.routines.report()
    }

    fn replicas(&self) -> Option<Arc<dyn ReplicasHandle>> {
        Some(self.replicas.get()?.clone())
    }

    fn report(&self, scrape: &mut Scrape, clients: &[Arc<Borrower>]) {
        self.backends.snapshot().report(scrape, self.name(), clients, &PIN_REASONS.map(|(_, reason)| reason));
        self.moves.report(scrape, self.name());
    }
}
