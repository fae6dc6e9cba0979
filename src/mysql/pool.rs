//! One pool as the clients of MariaDB and MySQL see it.

use std::{collections::VecDeque, sync::Arc};

use parking_lot::Mutex;

use super::{
    backend::MyConnector,
    sql::PIN_REASONS,
    state::{Defaults, Settings},
    wire::MyError,
};
use crate::{
    frontend::{BackendProfile, Mode, ProtocolPool, SessionMoves, SessionRules, SuspectRoutine},
    pool::{Borrower, Pool, PoolHandle},
    telemetry::Scrape,
};

const SETTINGS_KEPT: usize = 16;

pub struct MyPool {
    pub backends: Arc<Pool<MyConnector>>,
    pub(super) moves: SessionMoves,
    rules: Mutex<SessionRules>,
    harmless_routines: Mutex<Arc<[String]>>,
    recent_settings: Mutex<VecDeque<Arc<Settings>>>,
}

impl MyPool {
    pub fn new(backends: Arc<Pool<MyConnector>>, rules: SessionRules) -> Arc<Self> {
        Arc::new(Self {
            backends,
            moves: SessionMoves::default(),
            rules: Mutex::new(rules),
            harmless_routines: Mutex::default(),
            recent_settings: Mutex::default(),
        })
    }

    #[inline]
    pub(super) fn name(&self) -> &str {
        self.backends.name()
    }

    pub(super) fn rules(&self) -> SessionRules {
        *self.rules.lock()
    }

    pub(super) fn harmless_routines(&self) -> Arc<[String]> {
        self.harmless_routines.lock().clone()
    }

    /// Has clients with equal settings share one copy, which saves memory and makes them quick to compare.
    pub(super) fn share_settings(&self, settings: &mut Arc<Settings>) {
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
        self.backends.await_defaults().await;
        if let Some(defaults) = self.backends.connector.defaults() {
            return Ok(defaults);
        }
        let loan = self.backends.acquire(borrower).await.map_err(|error| MyError::from(&*error))?;
        let defaults = loan.defaults.clone();
        loan.release();
        Ok(defaults)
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
        (*self.rules.lock(), *self.harmless_routines.lock()) = (rules, harmless_routines.into());
    }

    fn set_profile(&self, profile: BackendProfile) {
        self.backends.connector.set_profile(profile);
    }

    fn listening_clients(&self) -> usize {
        0
    }

    /// A procedure is looked at after each call, so there is no list of them.
    fn suspect_routines(&self) -> Vec<SuspectRoutine> {
        Vec::new()
    }

    fn report(&self, scrape: &mut Scrape, clients: &[Arc<Borrower>]) {
        self.backends.snapshot().report(scrape, self.name(), clients, &PIN_REASONS.map(|(_, reason)| reason));
        self.moves.report(scrape, self.name());
    }
}
