//! Starts, changes and ends pools, each with its broker.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use tokio::{runtime::Handle, sync::Semaphore};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    login_switch::{BackendLogin, LoginSwitch, PendingSwitch},
    protocols::AnyPool,
    replicas::ReplicaLogin,
};
use crate::{
    clock::Timers,
    config::{CredentialsConfig, PoolConfig, Protocol},
    credentials::{Broker, ClientLogin, CredentialSource, Subscription, vault::Vault},
    frontend::{Frontend, ProtocolPool, Route},
    net::tls::RootCache,
    pool::{CapKeeper, Connector, Pool, PoolHandle, budget_keeper, housekeeper},
    supervisor::Supervisor,
    telemetry::Audit,
};

/// This keeps a reload that changes every pool from filling the server with trial logins.
const MAX_TRIALS: usize = 4;
/// A cloud's tool may take 100 MiB, so a thousand pools must not run theirs at once.
const MAX_COMMANDS: usize = 8;

/// Where a pooler's tasks run.
#[derive(Clone)]
pub struct Runtimes {
    pub relay: Handle,
    pub control: Handle,
    pub timers: Timers,
}

pub struct Pools {
    runtimes: Runtimes,
    supervisor: Supervisor,
    audit: Audit,
    stopping: CancellationToken,
    pub running: TaskTracker,
    pub brokers: TaskTracker,
    by_name: Mutex<HashMap<String, RunningPool>>,
    trials: Arc<Semaphore>,
    commands: Arc<Semaphore>,
    pub caps: Arc<CapKeeper>,
    pub roots: RootCache,
    pub frontend: Weak<Frontend>,
}

struct RunningPool {
    pool: AnyPool,
    in_force: Arc<Mutex<BackendLogin>>,
    pending: Option<PendingSwitch>,
    client: Option<Arc<ClientLogin>>,
    replicas: Option<ReplicaLogin>,
}

/// The logins to Vault that a pool's credentials come from, and those of its replicas.
pub struct PoolVaults {
    pub own: Option<Arc<Vault>>,
    pub of_replicas: Option<Arc<Vault>>,
}

impl Pools {
    pub fn new(
        runtimes: Runtimes,
        supervisor: Supervisor,
        stopping: CancellationToken,
        frontend: &Arc<Frontend>,
    ) -> Self {
        let (running, brokers, trials) = (TaskTracker::new(), TaskTracker::new(), Arc::new(Semaphore::new(MAX_TRIALS)));
        let (commands, caps) = (Arc::new(Semaphore::new(MAX_COMMANDS)), Arc::<CapKeeper>::default());
        runtimes.relay.spawn(supervisor.watch(caps.clone().run()));
        Self {
            roots: RootCache::default(),
            runtimes,
            supervisor,
            stopping,
            running,
            brokers,
            by_name: Mutex::default(),
            trials,
            commands,
            caps,
            audit: frontend.audit.clone(),
            frontend: Arc::downgrade(frontend),
        }
    }

    /// Starts a pool and its broker. Stopping the pool later stops the broker too.
    pub fn start(
        &self,
        config: &PoolConfig,
        vaults: &PoolVaults,
        client: Option<Arc<ClientLogin>>,
    ) -> Arc<dyn ProtocolPool> {
        let (vault, mut replicas) = (vaults.own.as_ref(), None);
        let pool = AnyPool::start(self, config, self.start_broker(config, vault, client.as_ref()));
        let protocol = pool.get();
        protocol.set_rules(config.rules, &config.harmless_routines);
        pool.configure_replicas(self, config, vaults.of_replicas.as_ref(), &mut replicas);
        let in_force = Arc::new(Mutex::new(BackendLogin::of(config, vault)));
        self.by_name
            .lock()
            .insert(config.name.clone(), RunningPool { pool, in_force, pending: None, client, replicas });
        protocol
    }

    /// Makes a pool, and starts the tasks that keep it.
    pub fn run<C: Connector>(&self, config: &PoolConfig, connector: C, credentials: Arc<Subscription>) -> Arc<Pool<C>> {
        let supervisor = &self.supervisor;
        let pool = Pool::new(
            &config.name,
            connector,
            credentials,
            config.settings.clone(),
            supervisor.clone(),
            self.audit.clone(),
        );
        self.caps.add(&pool);
        self.running.spawn_on(supervisor.watch(budget_keeper::run(pool.clone())), &self.runtimes.control);
        let (kept, timers) = (pool.clone(), self.runtimes.timers.clone());
        let life = async move {
            housekeeper::run(kept.clone(), timers).await;
            kept.credentials().close();
        };
        self.spawn_on_relay(life);
        pool
    }

    /// A stop waits for the task.
    pub fn spawn_on_relay(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.running.spawn_on(self.supervisor.watch(task), &self.runtimes.relay);
    }

    pub fn protocol_of(&self, pool: &str) -> Option<Protocol> {
        self.by_name.lock().get(pool).map(|running| running.pool.protocol())
    }

    /// Whether a running pool would have to try a new login for this config.
    pub fn has_other_login(&self, config: &PoolConfig, vault: Option<&Arc<Vault>>) -> bool {
        self.by_name
            .lock()
            .get(&config.name)
            .is_some_and(|running| *running.in_force.lock() != BackendLogin::of(config, vault))
    }

    pub(super) fn start_broker(
        &self,
        config: &PoolConfig,
        vault: Option<&Arc<Vault>>,
        client: Option<&Arc<ClientLogin>>,
    ) -> Arc<Subscription> {
        let (rules, supervisor) = (config.credential_rules.clone(), self.supervisor.clone());
        let broker = Broker::new(
            &config.name,
            config.url.clone(),
            source(config, vault, &self.commands, client),
            rules,
            supervisor,
        );
        let subscription = Subscription::new(broker.clone(), config.url.clone());
        self.brokers.spawn_on(self.supervisor.watch(broker.run()), &self.runtimes.control);
        subscription
    }

    /// Keeps the lease unless its source has changed, and keeps the connections unless their login has changed.
    pub fn reconfigure(&self, route: &Route, new: &PoolConfig, vaults: &PoolVaults) {
        let vault = vaults.own.as_ref();
        route.pool.reconfigure(new.settings.clone());
        let mut by_name = self.by_name.lock();
        let Some(RunningPool { pool, in_force, pending, client, replicas }) = by_name.get_mut(&new.name) else {
            return;
        };
        pool.join_caps(&self.caps);
        route.protocol.set_rules(new.rules, &new.harmless_routines);
        pool.configure_replicas(self, new, vaults.of_replicas.as_ref(), replicas);
        let (old, wanted, mut rules) =
            (in_force.lock().clone(), BackendLogin::of(new, vault), new.credential_rules.clone());
        (rules.per_connection, rules.is_from_vault) = (old.per_connection, route.pool.credentials().broker.is_vault());
        route.pool.credentials().broker.set_rules(rules);
        *pending = None;
        if old == wanted {
            return;
        }
        let successor = (!old.has_source_of(&wanted)).then(|| self.start_broker(new, vault, client.as_ref()));
        let switch = LoginSwitch { pool: pool.clone(), in_force: in_force.clone(), wanted, successor };
        // The operator has paused the pool to move it, so after RESUME nothing may reach the old server.
        if route.pool.is_paused() {
            return switch.switch();
        }
        let (started, task) = switch.start(self.trials.clone());
        self.runtimes.control.spawn(self.stopping.clone().run_until_cancelled_owned(self.supervisor.watch(task)));
        *pending = Some(started);
    }

    /// Cancels any login switch of a pool that has left the directory.
    pub fn forget(&self, pool: &str) {
        self.by_name.lock().remove(pool);
    }

    /// Returns once each changed login has been tried. Returns false if a later reload has come first.
    pub async fn await_trials(&self) -> bool {
        let trials: Vec<_> =
            self.by_name.lock().values().filter_map(|pool| Some(pool.pending.as_ref()?.tried())).collect();
        for trial in trials {
            if !trial.await {
                return false;
            }
        }
        true
    }

    /// Says why a pool still logs in as it did before the last reload.
    pub fn login_switch_error(&self) -> Option<String> {
        let mut errors: Vec<_> =
            self.by_name.lock().values().filter_map(|pool| pool.pending.as_ref()?.error()).collect();
        errors.sort_unstable();
        let (first, others) = errors.split_first()?;
        Some(if others.is_empty() { first.clone() } else { format!("{first}; and {} more pools", others.len()) })
    }
}

pub fn source(
    config: &PoolConfig,
    vault: Option<&Arc<Vault>>,
    commands: &Arc<Semaphore>,
    client: Option<&Arc<ClientLogin>>,
) -> CredentialSource {
    match (&config.credentials, vault, client) {
        (CredentialsConfig::Vault { path, .. }, Some(vault), _) => {
            CredentialSource::Vault { vault: vault.clone(), path: path.clone(), pool: config.name.clone() }
        }
        (CredentialsConfig::File(path), ..) => CredentialSource::File(path.clone()),
        (CredentialsConfig::Command(command), ..) => CredentialSource::Command(command.clone(), commands.clone()),
        (CredentialsConfig::Client, _, Some(login)) => CredentialSource::Client(login.clone()),
        _ => CredentialSource::Fixed,
    }
}
