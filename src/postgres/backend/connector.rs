//! Opens, maintains and closes the backends of one pool.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{task::JoinSet, time::timeout};

use super::{
    Backend, BackendKind, BackendProfile, ScriptError,
    dial::{self, PgDialer},
    startup,
};
use crate::{
    budget::Budget,
    credentials::Conninfo,
    hosts::{ConnectError, ConnectErrorKind, HostHistory, Search, Target},
    net::{Endpoint, TcpOptions, tls::RootCache},
    pool::{CHECK_TIMEOUT, Connector, LockWaits, Maintenance, PooledConnection, Product},
    postgres::{socket_path, state::Parameters},
};

const TCP_PROBE_TIMEOUT: Duration = Duration::from_millis(500);
/// The settings that a server announces, and that a login may give.
const ANNOUNCED_SETTINGS: [&str; 9] = [
    "application_name",
    "client_encoding",
    "DateStyle",
    "default_transaction_read_only",
    "IntervalStyle",
    "scram_iterations",
    "search_path",
    "standard_conforming_strings",
    "TimeZone",
];

/// The server's default parameters, as a backend last reported them.
type Defaults = Arc<Mutex<Option<Arc<Parameters>>>>;

pub struct PgConnector {
    profile: Mutex<BackendProfile>,
    hosts: Mutex<HostHistory>,
    roots: RootCache,
    /// A pool's replicas share this, so that each backend that a client meets has its own id.
    opened: Arc<AtomicU64>,
    defaults: Defaults,
    /// This is `None` unless its server is one of a pool's `replicas`.
    primary: Option<Defaults>,
}

impl PgConnector {
    pub fn new(profile: BackendProfile) -> Self {
        Self {
            profile: Mutex::new(profile),
            hosts: Mutex::default(),
            roots: RootCache::default(),
            opened: Arc::default(),
            defaults: Defaults::default(),
            primary: None,
        }
    }

    pub fn sharing(self, roots: &RootCache) -> Self {
        Self { roots: roots.clone(), ..self }
    }

    pub fn for_replica_of(self, primary: &Self) -> Self {
        Self { primary: Some(primary.defaults.clone()), opened: primary.opened.clone(), ..self }
    }

    /// A replica's backends start with the primary's defaults, so that a client sees no change when it moves.
    fn profile_for_login(&self) -> BackendProfile {
        let mut profile = self.profile();
        if let Some(primary) = self.primary.as_ref().and_then(|defaults| defaults.lock().clone()) {
            let value = |name: &str| Some((name.into(), str::from_utf8(primary.get(name.as_bytes())?).ok()?.into()));
            profile.settings.extend(ANNOUNCED_SETTINGS.into_iter().filter_map(value));
        }
        profile
    }

    pub fn profile(&self) -> BackendProfile {
        self.profile.lock().clone()
    }

    /// The new profile applies to backends that are opened from now on.
    pub fn set_profile(&self, profile: BackendProfile) {
        *self.profile.lock() = profile;
    }

    /// Returns the server's default parameters, as a backend last reported them.
    pub fn defaults(&self) -> Option<Arc<Parameters>> {
        self.defaults.lock().clone()
    }

    async fn search_for(&self, conninfo: &Conninfo, kind: BackendKind<'_>) -> io::Result<Search<'_, PgDialer>> {
        let dialer =
            PgDialer::new(conninfo, startup::packet(conninfo, &self.profile_for_login(), kind), self.roots.clone())
                .await?;
        Ok(Search { dialer, rules: dial::search_rules(conninfo), history: &self.hosts })
    }

    /// Logs in, and runs no SQL.
    pub async fn open(&self, conninfo: &Conninfo, kind: BackendKind<'_>) -> Result<Backend, ConnectError> {
        let search = self.search_for(conninfo, kind).await?;
        let (found, rules) = (search.find().await?, search.rules);
        let may_rebalance = rules.is_balanced || rules.target == Target::PreferStandby;
        Ok(Backend::new(self.opened.fetch_add(1, Ordering::Relaxed) + 1, found, may_rebalance))
    }

    async fn refresh(&self, backend: &mut Backend) -> Result<(), ScriptError> {
        backend.is_outdated = timeout(CHECK_TIMEOUT, backend.refresh()).await??;
        if !(backend.is_outdated || backend.is_on_wrong_server()) {
            *self.defaults.lock() = Some(backend.defaults.clone());
        }
        Ok(())
    }
}

impl Connector for PgConnector {
    type Connection = Backend;
    type Dialer = PgDialer;
    const PRODUCT: Product = Product {
        name: "PostgreSQL",
        activity_view: "pg_stat_activity",
        end_session: |pid| format!("SELECT pg_terminate_backend({pid})"),
    };

    async fn connect(&self, conninfo: &Conninfo) -> Result<Backend, ConnectError> {
        let (profile, mut backend) = (self.profile(), self.open(conninfo, BackendKind::Queries).await?);
        let mut outcome = backend.establish(&profile).await;
        if outcome.is_ok() && self.primary.is_some() {
            outcome = backend.become_replica().await;
        }
        if let Err(error) = outcome {
            let kind = if matches!(error, ScriptError::Sql(..)) {
                ConnectErrorKind::Declined
            } else {
                ConnectErrorKind::Other
            };
            let text = format!("PostgreSQL at {}: cannot set up a new backend: {error}", backend.info().server);
            return Err(ConnectError { kind, text });
        }
        *self.defaults.lock() = Some(backend.defaults.clone());
        Ok(backend)
    }

    async fn maintain(
        &self,
        backend: &mut Backend,
        task: Maintenance,
        logins: &[String],
    ) -> Result<Vec<String>, String> {
        let outcome = match task {
            Maintenance::Check | Maintenance::WaitCheck => backend.check_logins(logins).await,
            Maintenance::Reset => backend.reset().await.map(|()| Vec::new()),
            Maintenance::Refresh => self.refresh(backend).await.map(|()| Vec::new()),
        };
        outcome.map_err(|error| error.to_string())
    }

    async fn lock_waits(&self, backend: &mut Backend, pids: &[i32]) -> Result<LockWaits, String> {
        backend.lock_waits(pids).await.map_err(|error| error.to_string())
    }

    async fn connect_control(&self, conninfo: &Conninfo, budget: &Budget) -> Result<Backend, ConnectError> {
        self.open(conninfo, BackendKind::Control(budget)).await
    }

    async fn search(&self, conninfo: &Conninfo) -> io::Result<Search<'_, PgDialer>> {
        self.search_for(conninfo, BackendKind::Queries).await
    }

    /// PostgreSQL does not mind a connection that leaves without a login. If only the secret names the host, there is
    /// nothing to probe.
    async fn is_unreachable(url: &Conninfo) -> bool {
        let probe = |(host, port): (&str, u16)| timeout(TCP_PROBE_TIMEOUT, is_listening(host.to_owned(), port));
        let probes = || url.servers().into_iter().map(probe).collect::<JoinSet<_>>().join_all();
        url.get("host").is_some() && !probes().await.contains(&Ok(true))
    }
}

async fn is_listening(host: String, port: u16) -> bool {
    for endpoint in Endpoint::resolve(&host, port, socket_path).await.unwrap_or_default() {
        if endpoint.connect(&TcpOptions::OF_CLIENTS).await.is_ok() {
            return true;
        }
    }
    false
}
