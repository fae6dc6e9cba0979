//! Gives a running pool the replicas that its config has.

use std::sync::Arc;

use super::{login_switch::BackendLogin, pools::Pools};
use crate::{
    config::{PoolConfig, ReplicasConfig},
    credentials::{Broker, vault::Vault},
    frontend::BackendProfile,
    pool::PoolHandle,
    replicas::{ReplicaLogins, Replicas, Replicated},
};

/// What a protocol's pool must do for its replicas.
pub trait Primary {
    type Connector: Replicated;

    fn replicas(&self) -> Option<&Arc<Replicas<Self::Connector>>>;
    /// Call it once, when the config first has replicas.
    fn start_replicas(&self, config: &ReplicasConfig) -> &Arc<Replicas<Self::Connector>>;
    fn replica_connector(&self, profile: BackendProfile, pools: &Pools) -> Self::Connector;
    fn set_profile(connector: &Self::Connector, profile: BackendProfile);
}

/// The login that a pool's replicas have. Unlike the primary's, a new one is not tried first, since reads fall back.
pub struct ReplicaLogin {
    login: BackendLogin,
    /// This is `None` if they share the primary's broker.
    own: Option<Arc<Broker>>,
}

impl Pools {
    /// `vault` is the one for the replicas' own credentials.
    pub(super) fn configure_replicas<P: Primary>(
        &self,
        primary: &P,
        config: &PoolConfig,
        vault: Option<&Arc<Vault>>,
        in_force: &mut Option<ReplicaLogin>,
    ) {
        let Some(wanted) = config.replicas.as_deref() else {
            primary.replicas().inspect(|replicas| replicas.remove_all());
            return *in_force = None;
        };
        let replicas = primary.replicas().unwrap_or_else(|| {
            let started = primary.start_replicas(wanted);
            self.spawn_on_relay(started.clone().run());
            started
        });
        let (login, before) = (BackendLogin::of(&wanted.pool, vault), in_force.take());
        let named = |index| wanted.pool_at(&config.name, index);
        let kept = before.as_ref().filter(|before| before.login.has_source_of(&login)).and_then(|it| it.own.clone());
        kept.iter().for_each(|broker| broker.set_rules(wanted.pool.credential_rules.clone()));
        // A new broker stops with its last subscription, so its first must last until the replicas have theirs.
        let started = (!wanted.shares_credentials && kept.is_none()).then(|| self.start_broker(&named(0), vault, None));
        let own = kept.or_else(|| Some(started.as_ref()?.broker.clone()));
        for pool in replicas.all() {
            pool.reconfigure(wanted.pool.settings.clone());
            if before.as_ref().is_none_or(|before| before.login != login) {
                P::set_profile(&pool.connector, wanted.pool.profile.clone());
                pool.reconnect();
            }
        }
        let logins = ReplicaLogins {
            urls: wanted.pool.url.for_each_server(),
            broker: own.clone(),
            role: wanted.pool.profile.role.clone(),
        };
        replicas.configure(wanted.rules, logins, |index, credentials| {
            self.run(&named(index), primary.replica_connector(wanted.pool.profile.clone(), self), credentials)
        });
        *in_force = Some(ReplicaLogin { login, own });
    }
}
