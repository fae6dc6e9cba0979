//! What operators and reloads can see of a pool's replicas, whatever its protocol.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{Fallback, ReplicaRules, Replicas, Replicated};
use crate::{
    pool::PoolHandle,
    telemetry::{LabeledCounter, Scrape},
};

pub trait ReplicasHandle: Send + Sync {
    /// Returns the pool of each replica, in the order of the config.
    fn pools(&self) -> Vec<Arc<dyn PoolHandle>>;
    fn status(&self) -> ReplicasStatus;
    /// Call it when the primary's pool has moved to another broker.
    fn follow_credentials(&self);
}

pub struct ReplicasStatus {
    pub rules: ReplicaRules,
    /// The role that the replicas' backends act as.
    pub role: Option<String>,
    pub replicas: Vec<ReplicaStatus>,
    /// How many reads the primary has served, for each reason.
    pub fallbacks: LabeledCounter,
}

pub struct ReplicaStatus {
    /// The name of its own pool.
    pub name: String,
    /// Its host and port.
    pub server: String,
    /// Why it is left out, if it is.
    pub trouble: Option<(Fallback, String)>,
    pub lag: Option<Duration>,
    pub reads: u64,
}

impl<C: Replicated> ReplicasHandle for Replicas<C> {
    fn pools(&self) -> Vec<Arc<dyn PoolHandle>> {
        self.active().map(|(_, pool)| pool.clone() as _).collect()
    }

    fn status(&self) -> ReplicasStatus {
        let (pools, role, now) = (self.pools(), self.logins.lock().role.clone(), Instant::now());
        let router = self.router.lock();
        let replicas = router.replicas().iter().zip(pools).map(|(standing, pool)| {
            let paused = pool.is_paused().then_some((Fallback::Paused, "it is paused"));
            ReplicaStatus {
                name: pool.name().to_owned(),
                server: pool.credentials().url.servers().iter().map(|(host, port)| format!("{host}:{port}")).collect(),
                trouble: paused.or(router.trouble(standing, now)).map(|(reason, text)| (reason, text.to_owned())),
                lag: standing.lag(),
                reads: standing.reads,
            }
        });
        ReplicasStatus { rules: router.rules, role, replicas: replicas.collect(), fallbacks: router.fallbacks.clone() }
    }

    fn follow_credentials(&self) {
        self.follow_primary();
    }
}

impl ReplicaStatus {
    pub fn state(&self) -> &'static str {
        self.trouble.as_ref().map_or("serving", |(reason, _)| reason.label())
    }
}

impl ReplicasStatus {
    pub fn reads_on_primary(&self) -> u64 {
        self.fallbacks.iter().map(|(_, count)| count).sum()
    }

    /// Returns which part this many reads are of all that a replica could have served.
    pub fn share_of(&self, reads: u64) -> f64 {
        let all = self.reads_on_primary() + self.replicas.iter().map(|replica| replica.reads).sum::<u64>();
        reads as f64 / all.max(1) as f64
    }

    pub fn report(&self, scrape: &mut Scrape, pool: &str) {
        for replica in &self.replicas {
            let labels = [("pool", pool), ("replica", &replica.server)];
            let lag = replica.lag.as_ref().map_or(f64::NAN, Duration::as_secs_f64);
            scrape.gauge("replica_lag_seconds", "How far a replica is behind the primary.", &labels, lag);
            scrape.gauge("replica_serving", "1 while a replica gets reads.", &labels, replica.trouble.is_none().into());
            scrape.counter("replica_reads_total", "Transactions sent to a replica.", &labels, replica.reads);
        }
        let help = "Reads that went to the primary in place of a replica.";
        scrape.counters("replica_fallbacks_total", help, &[("pool", pool)], "reason", &self.fallbacks);
    }
}
