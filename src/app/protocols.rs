//! Makes a pool of either protocol, and tries logins for it.

use std::{any::TypeId, sync::Arc};

use super::{
    pools::Pools,
    replicas::{Primary, ReplicaLogin},
};
use crate::{
    config::{PoolConfig, Protocol, ReplicasConfig},
    credentials::{Subscription, vault::Vault},
    frontend::{BackendProfile, ProtocolPool},
    mysql::{MyConnector, MyPool},
    pool::{self, CapKeeper},
    postgres::{PgConnector, PgPool},
    replicas::Replicas,
};

#[derive(Clone)]
pub enum AnyPool {
    Postgres(Arc<PgPool>),
    Mysql(Arc<MyPool>),
}

/// Returns the type by which the directory knows a protocol's pools.
pub fn pool_type(protocol: Protocol) -> TypeId {
    match protocol {
        Protocol::Postgres => TypeId::of::<PgPool>(),
        Protocol::Mysql => TypeId::of::<MyPool>(),
    }
}

impl AnyPool {
    pub fn start(pools: &Pools, config: &PoolConfig, credentials: Arc<Subscription>) -> Self {
        let (profile, rules) = (config.profile.clone(), config.rules);
        match config.protocol {
            Protocol::Postgres => Self::Postgres(PgPool::new(
                pools.run(config, PgConnector::new(profile).sharing(&pools.roots), credentials),
                rules,
                pools.frontend.clone(),
            )),
            Protocol::Mysql => Self::Mysql(MyPool::new(
                pools.run(config, MyConnector::new(profile).sharing(&pools.roots), credentials),
                rules,
            )),
        }
    }

    pub fn protocol(&self) -> Protocol {
        match self {
            Self::Postgres(_) => Protocol::Postgres,
            Self::Mysql(_) => Protocol::Mysql,
        }
    }

    pub fn get(&self) -> Arc<dyn ProtocolPool> {
        match self {
            Self::Postgres(pool) => pool.clone(),
            Self::Mysql(pool) => pool.clone(),
        }
    }

    pub fn join_caps(&self, keeper: &CapKeeper) {
        match self {
            Self::Postgres(pool) => keeper.add(&pool.backends),
            Self::Mysql(pool) => keeper.add(&pool.backends),
        }
    }

    pub fn configure_replicas(
        &self,
        pools: &Pools,
        config: &PoolConfig,
        vault: Option<&Arc<Vault>>,
        in_force: &mut Option<ReplicaLogin>,
    ) {
        match self {
            Self::Postgres(pool) => pools.configure_replicas(&**pool, config, vault, in_force),
            Self::Mysql(pool) => pools.configure_replicas(&**pool, config, vault, in_force),
        }
    }

    /// See [`pool::try_login`].
    pub async fn try_login(
        &self,
        profile: BackendProfile,
        credentials: &Subscription,
        reserves: &mut bool,
    ) -> Result<(), String> {
        match self {
            Self::Postgres(own) => {
                pool::try_login(&own.backends, &PgConnector::new(profile), credentials, reserves).await
            }
            Self::Mysql(own) => pool::try_login(&own.backends, &MyConnector::new(profile), credentials, reserves).await,
        }
    }
}

impl Primary for PgPool {
    type Connector = PgConnector;

    fn replicas(&self) -> Option<&Arc<Replicas<PgConnector>>> {
        self.replicas.get()
    }

    fn start_replicas(&self, config: &ReplicasConfig) -> &Arc<Replicas<PgConnector>> {
        self.scan_for_reads();
        self.replicas.get_or_init(|| Replicas::new(self.backends.clone(), config.rules))
    }

    fn replica_connector(&self, profile: BackendProfile, pools: &Pools) -> PgConnector {
        PgConnector::new(profile).sharing(&pools.roots).for_replica_of(&self.backends.connector)
    }

    fn set_profile(connector: &PgConnector, profile: BackendProfile) {
        connector.set_profile(profile);
    }
}

impl Primary for MyPool {
    type Connector = MyConnector;

    fn replicas(&self) -> Option<&Arc<Replicas<MyConnector>>> {
        self.replicas.get()
    }

    fn start_replicas(&self, config: &ReplicasConfig) -> &Arc<Replicas<MyConnector>> {
        self.replicas.get_or_init(|| Replicas::new(self.backends.clone(), config.rules))
    }

    fn replica_connector(&self, profile: BackendProfile, pools: &Pools) -> MyConnector {
        MyConnector::new(profile).sharing(&pools.roots).for_replica_of(&self.backends.connector)
    }

    fn set_profile(connector: &MyConnector, profile: BackendProfile) {
        connector.set_profile(profile);
    }
}
