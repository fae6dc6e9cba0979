//! Checks that each of a pool's replicas takes the login, and follows the primary.

use std::time::{Duration, Instant};

use tokio::time::sleep;

use super::{capacity::Capacity, report::Report};
use crate::{
    config::{PoolConfig, Protocol, ReplicasConfig},
    credentials::Conninfo,
    hosts::{ConnectError, ConnectErrorKind},
    mysql::{self, MyConnector},
    pool::{Connector, PooledConnection},
    postgres::PgConnector,
    replicas::{Fallback, Replicated, compare},
};

/// How long a new user may take to reach a replica, and a replica to catch up.
const PATIENCE: Duration = Duration::from_secs(3);
const RETRY: Duration = Duration::from_millis(100);

/// `conninfo` is the primary's, and `login` has the replicas' user and password.
pub async fn check(
    pool: &PoolConfig,
    conninfo: &Conninfo,
    wanted: &ReplicasConfig,
    login: &Conninfo,
    capacity: &mut Capacity,
    report: &mut Report,
) {
    let (profile, own) = (pool.profile.clone(), wanted.pool.profile.clone());
    let mut check = Check { name: &pool.name, conninfo, wanted, login, capacity };
    if pool.protocol == Protocol::Mysql {
        let room = async |backend: &mut mysql::Backend| backend.max_connections().await.ok().map(|most| (most, most));
        let primary = MyConnector::new(profile);
        check.run(&primary, &MyConnector::new(own).for_replica_of(&primary), room, report).await;
    } else {
        let room = async |backend: &mut <PgConnector as Connector>::Connection| backend.server_capacity().await.ok();
        let primary = PgConnector::new(profile);
        check.run(&primary, &PgConnector::new(own).for_replica_of(&primary), room, report).await;
    }
}

struct Check<'a> {
    name: &'a str,
    conninfo: &'a Conninfo,
    wanted: &'a ReplicasConfig,
    login: &'a Conninfo,
    capacity: &'a mut Capacity,
}

impl Check<'_> {
    /// `room` asks a server for what [`Capacity::add`] needs.
    async fn run<C: Replicated>(
        &mut self,
        of_primary: &C,
        of_replica: &C,
        room: impl AsyncFn(&mut C::Connection) -> Option<(usize, usize)>,
        report: &mut Report,
    ) {
        // If this fails, the step "backend login" has said why.
        let Ok(mut primary) = of_primary.connect(self.conninfo).await else { return };
        let give_up_at = Instant::now() + PATIENCE;
        for (index, url) in self.wanted.pool.url.for_each_server().iter().enumerate() {
            let (pool, conninfo) = (self.wanted.pool_at(self.name, index), url.overlaid_with(self.login));
            let step = format!("pool {}", pool.name);
            let mut replica = match connect(of_replica, &conninfo, give_up_at).await {
                Ok(replica) => replica,
                Err(error) => {
                    let fix = match error.kind {
                        ConnectErrorKind::Auth => {
                            "check the login and `role` in `replicas`, and that the replica does not lag"
                        }
                        _ => "check `url` and `role` in `replicas`",
                    };
                    report.fail(&step, error, fix);
                    continue;
                }
            };
            let server = replica.info().server;
            match compare::<C>(&mut primary, &mut replica, self.wanted.rules, PATIENCE).await {
                Ok(()) => report.ok(&step, format!("{server} follows the primary")),
                Err((reason, text)) => report.fail(&step, format!("{server} would get no reads: {text}"), fix(reason)),
            }
            if let Some(room) = room(&mut replica).await {
                self.capacity.add(&pool, &conninfo, server, room);
            }
            replica.close().await;
        }
        primary.close().await;
    }
}

/// A user that Vault has just made needs a moment to arrive.
async fn connect<C: Replicated>(
    connector: &C,
    conninfo: &Conninfo,
    give_up_at: Instant,
) -> Result<C::Connection, ConnectError> {
    loop {
        match connector.connect(conninfo).await {
            Err(error) if error.kind != ConnectErrorKind::Other && Instant::now() < give_up_at => sleep(RETRY).await,
            outcome => return outcome,
        }
    }
}

fn fix(reason: Fallback) -> &'static str {
    match reason {
        Fallback::Lag => "check that replication is running",
        Fallback::Unchecked => "let the primary give its position",
        _ => "list only this primary's replicas in `replicas`, each by its own address",
    }
}
