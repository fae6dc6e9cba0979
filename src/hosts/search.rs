//! Finds a server that fits among the URL's hosts, and notices when a better one is available.

use std::{
    collections::BTreeMap,
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::{
    task::JoinSet,
    time::{sleep, timeout},
};

use super::{
    ConnectError, ConnectErrorKind, Dialer, SearchRules, Target,
    history::{self, Candidate, Health, HostHistory, LoadToken},
};
use crate::net::Endpoint;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// The timeout of a login to a server that the pool can do without.
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);
/// Once another server is primary, a silent server has this long to answer a login.
const FAILOVER_PROBE_TIMEOUT: Duration = Duration::from_secs(1);
/// After this long without an answer from one address or name, the next is tried as well.
const STAGGER: Duration = Duration::from_millis(500);

type Lookup = Result<Vec<Candidate>, String>;

pub struct Search<'a, D> {
    pub dialer: Arc<D>,
    pub rules: SearchRules,
    pub history: &'a Mutex<HostHistory>,
}

/// A login to a server that fits.
pub struct Found<D: Dialer> {
    pub session: D::Session,
    pub load_token: LoadToken,
    /// The connection must be closed if its server stops fitting this.
    pub target: Target,
    endpoint: Endpoint,
}

/// What has become of servers that have stopped answering.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Failover {
    NoOtherPrimary,
    /// Another server is primary, but the silent ones still answer a login.
    StillThere,
    /// Another server is primary, and the silent ones are gone.
    Superseded,
}

impl<D: Dialer> Search<'_, D> {
    pub async fn find(&self) -> Result<Found<D>, ConnectError> {
        if self.rules.target != Target::PreferStandby {
            return self.race(self.rules.target, false).await;
        }
        let mut found = match self.race(Target::Standby, true).await {
            Ok(found) => found,
            Err(_) => self.race(Target::Any, false).await?,
        };
        if D::server_role(&found.session).is_ok_and(|role| role.is_standby) {
            found.target = Target::Standby;
        } else {
            self.record(&found.endpoint, Health::WrongRole);
        }
        Ok(found)
    }

    fn record(&self, endpoint: &Endpoint, health: Health) {
        self.history.lock().record(endpoint, health, Instant::now());
    }

    fn record_outcome<T>(&self, endpoint: &Endpoint, outcome: &Result<T, ConnectError>) {
        match outcome {
            Ok(_) => self.record(endpoint, Health::Usable),
            Err(error) if error.kind == ConnectErrorKind::WrongRole => self.record(endpoint, Health::WrongRole),
            Err(_) => self.record(endpoint, Health::Dead),
        }
    }

    fn look_up(&self, limit: Duration) -> JoinSet<Lookup> {
        let socket_path = self.rules.socket_path;
        let lookups = self.rules.servers.iter().cloned().enumerate().map(|(position, (host, port))| async move {
            let resolved = timeout(limit, Endpoint::resolve(&host, port, socket_path)).await;
            match resolved.map_err(io::Error::from).flatten() {
                Ok(found) => {
                    Ok(found.into_iter().map(|endpoint| Candidate { host: host.clone(), endpoint, position }).collect())
                }
                Err(error) => Err(format!("cannot resolve {host}: {error}")),
            }
        });
        lookups.collect()
    }

    /// Returns the addresses of the hosts whose names resolve.
    async fn addresses(&self) -> Vec<Candidate> {
        self.look_up(PROBE_TIMEOUT).join_all().await.into_iter().flatten().flatten().collect()
    }

    /// Returns the name that leads to `endpoint`, or else the first, since a name may resolve to another address by now.
    pub async fn host_of(&self, endpoint: &Endpoint) -> Option<String> {
        let named = self.addresses().await.into_iter().find(|at| at.endpoint == *endpoint);
        named.map(|at| at.host).or_else(|| Some(self.rules.servers.first()?.0.clone()))
    }

    /// Also returns whether the address was dead when it was last tried.
    fn take_best(
        &self,
        queue: &mut Vec<Candidate>,
        rng: Option<&mut fastrand::Rng>,
    ) -> Option<(Candidate, LoadToken, bool)> {
        let mut history = self.history.lock();
        let (candidate, load_token) = history.take_best(queue, rng, Instant::now())?;
        let was_dead = history.was_dead(&candidate.endpoint);
        Some((candidate, load_token, was_dead))
    }

    /// Tries addresses until one fits `target`.
    ///
    /// A plain list of hosts is an order of preference. So it is tried one address at a time, as libpq does, unless an
    /// address was dead before. With a target or with balancing, any server that fits will do. Then a silent address
    /// does not hold up the next, and those that have refused are asked again, since one may be promoted meanwhile.
    ///
    /// A search that `is_optional` has a short timeout, and skips the addresses that have just failed.
    async fn race(&self, target: Target, is_optional: bool) -> Result<Found<D>, ConnectError> {
        let mut rng = self.rules.is_balanced.then(fastrand::Rng::new);
        let mut may_overtake = rng.is_some() || self.rules.target != Target::Any;
        let limit = self.rules.connect_timeout.unwrap_or(CONNECT_TIMEOUT);
        let limit = if is_optional { limit.min(PROBE_TIMEOUT) } else { limit };
        let (began, mut lookups, mut attempts) = (Instant::now(), self.look_up(limit), JoinSet::new());
        let (mut queue, mut under_way, mut worth_retrying) = (Vec::new(), Vec::new(), Vec::new());
        let (mut failures, mut kind) = (BTreeMap::new(), ConnectErrorKind::Other);
        let mut is_next_due = false;
        loop {
            if (std::mem::take(&mut is_next_due) || attempts.is_empty() && lookups.is_empty())
                && let Some((candidate, load_token, was_dead)) = self.take_best(&mut queue, rng.as_mut())
            {
                may_overtake |= was_dead;
                under_way.push(candidate.endpoint.clone());
                let dialer = self.dialer.clone();
                attempts
                    .spawn(async move { (attempt(&*dialer, &candidate, target, limit).await, candidate, load_token) });
            }
            if attempts.is_empty() && lookups.is_empty() {
                return Err(ConnectError { kind, text: failures.into_values().collect::<Vec<_>>().join("; ") });
            }
            tokio::select! {
                Some(found) = lookups.join_next() => match found.map_err(io::Error::from)? {
                    Ok(found) => {
                        let history = self.history.lock();
                        queue.extend(found.into_iter().filter(|at| !(is_optional && history.has_failed_recently(&at.endpoint, began))));
                    }
                    Err(text) => drop(failures.insert(text.clone(), text)),
                },
                Some(ended) = attempts.join_next() => {
                    let (outcome, candidate, load_token) = ended.map_err(io::Error::from)?;
                    under_way.retain(|endpoint| *endpoint != candidate.endpoint);
                    self.record_outcome(&candidate.endpoint, &outcome);
                    let error = match outcome {
                        Ok(session) => {
                            under_way.iter().for_each(|overtaken| self.record(overtaken, Health::Dead));
                            return Ok(Found { session, load_token, target, endpoint: candidate.endpoint });
                        }
                        Err(error) => error,
                    };
                    let place = candidate.endpoint.to_string();
                    failures.insert(place.clone(), format!("{} at {place}: {}", D::PRODUCT, error.text));
                    worth_retrying.extend((error.kind != ConnectErrorKind::Auth).then_some(candidate));
                    (kind, is_next_due) = (kind.max(error.kind), true);
                }
                () = sleep(STAGGER), if may_overtake || attempts.is_empty() => {
                    if queue.is_empty() && !is_optional && began.elapsed() < limit {
                        queue.append(&mut worth_retrying);
                    }
                    is_next_due = true;
                }
            }
        }
    }

    /// Chooses the connections that should be opened anew elsewhere. `in_use` and the result have one server for
    /// each connection.
    pub async fn rebalance(&self, in_use: &[Endpoint]) -> Vec<Endpoint> {
        let (is_balanced, target) = (self.rules.is_balanced, self.rules.target);
        let target = if target == Target::PreferStandby { Target::Standby } else { target };
        let is_unwanted = |endpoint: &Endpoint| self.history.lock().has_wrong_role(endpoint);
        if !(is_balanced && in_use.len() > 1 || in_use.iter().any(is_unwanted)) {
            return Vec::new();
        }
        let known = self.addresses().await;
        let mut probes = JoinSet::new();
        for candidate in known.iter().filter(|at| !in_use.contains(&at.endpoint)).cloned() {
            let health = self.history.lock().recent_health(&candidate.endpoint, Instant::now());
            if matches!(health, None | Some(Health::Dead)) {
                let dialer = self.dialer.clone();
                probes.spawn(
                    async move { (probe(&*dialer, &candidate, target, PROBE_TIMEOUT).await, candidate.endpoint) },
                );
            }
        }
        probes.join_all().await.iter().for_each(|(outcome, endpoint)| self.record_outcome(endpoint, outcome));
        let mut available: Vec<_> = known.into_iter().map(|candidate| candidate.endpoint).collect();
        available.retain(|endpoint| {
            !is_unwanted(endpoint) && !self.history.lock().has_failed_recently(endpoint, Instant::now())
        });
        history::plan_moves(in_use, &available, is_unwanted, is_balanced)
    }

    /// Finds out whether a new primary has replaced the `silent` servers. `is_alone` says that no other is in use.
    ///
    /// Silence proves nothing, since every connection may be in a long query. Nor does another primary, which may be
    /// the same server at a second address. So the silent servers must also fail to answer a login.
    pub async fn check_failover(&self, silent: &[Endpoint], is_alone: bool) -> Failover {
        let known = self.addresses().await;
        let others = known.iter().filter(|at| !silent.contains(&at.endpoint));
        if known.is_empty() || is_alone && !self.probe_for(others.cloned().collect(), Result::is_ok).await {
            return Failover::NoOtherPrimary;
        }
        // A silent server's name may resolve to another address by now.
        let named = |endpoint: &Endpoint| known.iter().find(|at| at.endpoint == *endpoint).unwrap_or(&known[0]).clone();
        let silent = silent.iter().map(|endpoint| Candidate { endpoint: endpoint.clone(), ..named(endpoint) });
        // A server that refuses the login is still there.
        let answers = |outcome: &Result<(), ConnectError>| {
            !outcome.as_ref().is_err_and(|error| error.kind == ConnectErrorKind::Other)
        };
        if self.probe_for(silent.collect(), answers).await { Failover::StillThere } else { Failover::Superseded }
    }

    /// Returns whether a login to any of the `candidates` has the `wanted` outcome.
    async fn probe_for(&self, candidates: Vec<Candidate>, wanted: impl Fn(&Result<(), ConnectError>) -> bool) -> bool {
        let (target, mut probes) = (self.rules.target, JoinSet::new());
        for at in candidates {
            let dialer = self.dialer.clone();
            probes.spawn(async move { (probe(&*dialer, &at, target, FAILOVER_PROBE_TIMEOUT).await, at.endpoint) });
        }
        while let Some(Ok((outcome, endpoint))) = probes.join_next().await {
            self.record_outcome(&endpoint, &outcome);
            if wanted(&outcome) {
                return true;
            }
        }
        false
    }
}

async fn attempt<D: Dialer>(
    dialer: &D,
    at: &Candidate,
    target: Target,
    limit: Duration,
) -> Result<D::Session, ConnectError> {
    let silence = |_| io::Error::other(format!("no answer within {} s", limit.as_secs()));
    let session = timeout(limit, dialer.log_in(&at.host, &at.endpoint)).await.map_err(silence)??;
    let mismatch = D::server_role(&session).map_or_else(Some, |role| target.mismatch(role));
    let Some(mismatch) = mismatch.filter(|_| target != Target::Any) else { return Ok(session) };
    D::log_out(session).await;
    Err(ConnectError { kind: ConnectErrorKind::WrongRole, text: mismatch.to_owned() })
}

async fn probe<D: Dialer>(dialer: &D, at: &Candidate, target: Target, limit: Duration) -> Result<(), ConnectError> {
    D::log_out(attempt(dialer, at, target, limit).await?).await;
    Ok(())
}
