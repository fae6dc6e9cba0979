//! Opens, maintains and closes the backends of one pool.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicU32, AtomicU64, Ordering},
    },
};

use parking_lot::Mutex;
use tokio::time::timeout;

use super::{
    Backend, NO_BUDGETS, QueryError,
    dial::{self, MyDialer, variant_of},
};
use crate::{
    budget::Budget,
    credentials::Conninfo,
    frontend::BackendProfile,
    hosts::{ConnectError, ConnectErrorKind, Dialer, HostHistory, Search},
    mysql::{state::Defaults, wire::Capabilities},
    net::{Endpoint, tls::RootCache},
    pool::{CHECK_TIMEOUT, Connector, LockWaits, Maintenance, Product, Variant},
};

pub struct MyConnector {
    profile: Mutex<BackendProfile>,
    hosts: Mutex<HostHistory>,
    roots: RootCache,
    /// A pool's replicas share this, so that each backend that a client meets has its own id.
    opened: Arc<AtomicU64>,
    /// The variant that a client has last had to wait for. New backends get it.
    variant: AtomicU32,
    defaults: Mutex<Option<Arc<Defaults>>>,
    /// Its server is one of a pool's `replicas`.
    is_for_replica: bool,
}

impl MyConnector {
    pub fn new(profile: BackendProfile) -> Self {
        let usual = variant_of(Capabilities::CLIENT_MULTI_RESULTS | Capabilities::CLIENT_PS_MULTI_RESULTS);
        let (profile, variant) = (Mutex::new(profile), usual.0.into());
        Self {
            profile,
            hosts: Mutex::default(),
            roots: RootCache::default(),
            opened: Arc::default(),
            variant,
            defaults: Mutex::new(None),
            is_for_replica: false,
        }
    }

    pub fn sharing(self, roots: &RootCache) -> Self {
        Self { roots: roots.clone(), ..self }
    }

    pub fn for_replica_of(self, primary: &Self) -> Self {
        Self { is_for_replica: true, opened: primary.opened.clone(), ..self }
    }

    pub fn profile(&self) -> BackendProfile {
        self.profile.lock().clone()
    }

    /// The new profile applies to backends that are opened from now on.
    pub fn set_profile(&self, profile: BackendProfile) {
        *self.profile.lock() = profile;
    }

    /// Returns the server's defaults, as the newest backend has found them.
    pub fn defaults(&self) -> Option<Arc<Defaults>> {
        self.defaults.lock().clone()
    }

    pub fn prefer(&self, variant: Variant) {
        self.variant.store(variant.0, Ordering::Relaxed);
    }

    async fn search_for(&self, conninfo: &Conninfo, variant: Variant) -> io::Result<Search<'_, MyDialer>> {
        Ok(Search {
            dialer: MyDialer::new(conninfo, variant, self.roots.clone()).await?,
            rules: dial::search_rules(conninfo),
            history: &self.hosts,
        })
    }

    pub async fn connect_as(
        &self,
        conninfo: &Conninfo,
        variant: Variant,
        wants_database: bool,
    ) -> Result<Backend, ConnectError> {
        let (search, profile) = (self.search_for(conninfo, variant).await?, self.profile());
        let (found, database) = (search.find().await?, conninfo.database().unwrap_or(&profile.database).to_owned());
        let id = self.opened.fetch_add(1, Ordering::Relaxed) + 1;
        let mut backend = Backend::new(id, found, profile, database, search.rules.is_balanced);
        let mut outcome = backend.establish(wants_database).await;
        if outcome.is_ok() && self.is_for_replica {
            backend.server.is_replica = true;
            outcome = backend.facts().await.map(drop);
        }
        if let Err(error) = outcome {
            let ConnectError { kind, text } = error.into();
            return Err(ConnectError {
                kind,
                text: format!("MySQL at {}: cannot set up a new backend: {text}", backend.way.endpoint),
            });
        }
        *self.defaults.lock() = Some(backend.defaults.clone());
        Ok(backend)
    }
}

async fn within_check_timeout<T>(work: impl Future<Output = Result<T, QueryError>>) -> Result<T, String> {
    timeout(CHECK_TIMEOUT, work).await.map_err(QueryError::from).flatten().map_err(|error| error.to_string())
}

impl Connector for MyConnector {
    type Connection = Backend;
    type Dialer = MyDialer;
    const PRODUCT: Product = Product {
        name: "MySQL",
        activity_view: "SHOW PROCESSLIST",
        end_session: |pid| format!("KILL {}", pid.cast_unsigned()),
    };
    const SEES_OTHER_LOGINS: bool = false;

    async fn connect(&self, conninfo: &Conninfo) -> Result<Backend, ConnectError> {
        self.connect_as(conninfo, Variant(self.variant.load(Ordering::Relaxed)), true).await
    }

    async fn connect_control(&self, _: &Conninfo, _: &Budget) -> Result<Backend, ConnectError> {
        Err(ConnectError { kind: ConnectErrorKind::Declined, text: NO_BUDGETS.to_owned() })
    }

    async fn maintain(
        &self,
        backend: &mut Backend,
        task: Maintenance,
        logins: &[String],
    ) -> Result<Vec<String>, String> {
        match task {
            Maintenance::Check | Maintenance::WaitCheck => within_check_timeout(backend.check(logins)).await,
            Maintenance::Reset => backend.reset().await.map(|()| Vec::new()).map_err(|error| error.to_string()),
            Maintenance::Refresh => within_check_timeout(backend.refresh()).await.map(|()| Vec::new()),
        }
    }

    async fn is_login_gone(&self, conninfo: &Conninfo, server: &Endpoint) -> bool {
        let Ok(search) = self.search(conninfo).await else { return false };
        let Some(host) = search.host_of(server).await else { return false };
        match search.dialer.log_in(&host, server).await {
            Ok(session) => {
                MyDialer::log_out(session).await;
                false
            }
            Err(error) => error.kind == ConnectErrorKind::Auth,
        }
    }

    async fn lock_waits(&self, backend: &mut Backend, pids: &[i32]) -> Result<LockWaits, String> {
        within_check_timeout(backend.lock_waits(pids)).await
    }

    async fn search(&self, conninfo: &Conninfo) -> io::Result<Search<'_, MyDialer>> {
        self.search_for(conninfo, Variant::default()).await
    }

    /// A connection that leaves without a login counts towards `max_connect_errors`.
    async fn is_unreachable(_: &Conninfo) -> bool {
        false
    }
}
