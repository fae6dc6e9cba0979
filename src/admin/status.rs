//! The answer to `/status`, with all that is known of each pool. Times are Unix seconds.

use std::{cmp::Reverse, sync::Arc};

use serde::Serialize;
use serde_json::{Value, json};

use super::{
    PoolerHandle,
    advice::Adviser,
    view::{PoolView, View},
};
use crate::{
    credentials::GenerationRecord,
    frontend::Route,
    pool::{Borrower, ConnectionSnapshot, HistoryPoint, Phase},
    replicas::ReplicasStatus,
};

/// The upper bounds of all but the last of the buckets in `connections_by_age`, in seconds.
const AGE_BUCKETS: [u64; 5] = [10, 60, 300, 900, 3600];
const POOLS_IN_PART: usize = 8;

/// The history is most of a pool's text, and would take twenty times its size as a [`Value`].
#[derive(Serialize)]
struct PoolStatus {
    #[serde(flatten)]
    headline: Value,
    #[serde(flatten)]
    details: Value,
    history: Vec<HistoryPoint>,
}

/// Returns the JSON text, in parts. With a `limit`, each pool lists only that many connections, the most notable first.
///
/// Each part is made when it is asked for, so that a thousand pools hold up neither renewals nor much memory.
pub fn of<P: PoolerHandle>(
    pooler: Arc<P>,
    routes: Vec<Arc<Route>>,
    limit: Option<usize>,
) -> impl Iterator<Item = serde_json::Result<Vec<u8>>> {
    let opening = serde_json::to_vec(&process(&*pooler, &View::of_some(pooler.frontend(), []))).map(|mut text| {
        text.pop();
        text.extend(br#","pools":["#);
        text
    });
    let parts = (0..routes.len()).step_by(POOLS_IN_PART).map(move |first| {
        let (mut text, adviser) = (Vec::new(), Adviser::new(&*pooler));
        let view = View::of_some(pooler.frontend(), routes[first..].iter().take(POOLS_IN_PART));
        for (place, pool) in (first..).zip(&view.pools) {
            text.extend((place > 0).then_some(b','));
            let (headline, details) = (headline(&view, pool, &adviser), details(&view, pool, limit));
            serde_json::to_writer(&mut text, &PoolStatus { headline, details, history: pool.route.pool.history() })?;
        }
        Ok(text)
    });
    [opening].into_iter().chain(parts).chain([Ok(b"]}".into())])
}

pub fn process(pooler: &impl PoolerHandle, view: &View) -> Value {
    json!({
        "version": env!("CARGO_PKG_VERSION"),
        "now": view.unix_time(view.now),
        "started_at": view.unix_time(pooler.started_at()),
        "unready": pooler.readiness().err(),
        "reload_error": pooler.reload_error(),
    })
}

/// Returns the fields that a pool also has in the summary.
pub fn headline(view: &View, pool: &PoolView, adviser: &Adviser<impl PoolerHandle>) -> Value {
    let PoolView { route, snapshot, clients } = pool;
    let findings = pool.findings().map(|(finding, since)| {
        json!({
            "state": finding.condition.label(),
            "evidence": finding.evidence,
            "advice": adviser.advice(finding),
            "since_at": view.unix_time(since),
        })
    });
    let mut findings: Vec<_> = findings.collect();
    let mut diagnosis = findings.remove(0);
    (diagnosis["also"], diagnosis["checked"]) = (findings.into(), snapshot.diagnosis.is_checked.into());
    let schedule = route.pool.credentials().broker.schedule();
    json!({
        "name": pool.name(),
        "database": route.database,
        "replica_of": route.primary.as_ref().map(|primary| primary.pool.name()),
        "mode": route.protocol.mode().label(),
        "paused": snapshot.is_paused,
        "disabled": snapshot.is_disabled,
        "max_size": snapshot.limits.max_size,
        "size_limit": snapshot.size,
        "in_use": snapshot.count(Phase::Lent),
        "idle": snapshot.count(Phase::Idle),
        "waiting": snapshot.waiting,
        "clients": clients,
        "diagnosis": diagnosis,
        "has_lease": schedule.is_some(),
        "next_rotation_at": schedule.and_then(|own| own.rotates_at).map(|at| view.unix_time(at)),
        "hard_end_at": schedule.and_then(|own| own.hard_end_at).map(|at| view.unix_time(at)),
    })
}

fn details(view: &View, PoolView { route, snapshot, .. }: &PoolView, limit: Option<usize>) -> Value {
    let mut by_age = [0; AGE_BUCKETS.len() + 1];
    for open in &snapshot.connections {
        by_age[AGE_BUCKETS.partition_point(|bound| *bound <= view.since(open.opened_at).as_secs())] += 1;
    }
    let oldest = snapshot.connections.iter().map(|open| view.since(open.opened_at).as_secs_f64()).reduce(f64::max);
    let (mut connections, mut credentials) =
        (Vec::from_iter(&snapshot.connections), route.pool.credentials().broker.history());
    let generations = credentials.len();
    if let Some(limit) = limit {
        connections.sort_by_cached_key(|open| {
            let is_leak = open.borrower.as_ref().map(|borrower| borrower.leak.lock().is_some());
            (Reverse((is_leak, open.lease_warning.is_some())), open.used_at)
        });
        connections.truncate(limit);
        credentials.drain(..generations.saturating_sub(limit));
    }
    json!({
        "budget": snapshot.budget,
        "replicas": route.protocol.replicas().and_then(|all| replicas(&all.status())),
        "listening_clients": route.protocol.listening_clients(),
        "usual_query_seconds": snapshot.usual_query_time.map(|usual| usual.as_secs_f64()),
        "connections_by_age": by_age,
        "oldest_connection_seconds": oldest,
        "connections": connections.into_iter().map(|open| connection(view, open)).collect::<Value>(),
        "generations": generations,
        "credentials": credentials.iter().map(|record| generation(view, record)).collect::<Value>(),
    })
}

fn replicas(status: &ReplicasStatus) -> Option<Value> {
    let servers = status.replicas.iter().map(|replica| {
        json!({
            "pool": replica.name,
            "server": replica.server,
            "state": replica.state(),
            "detail": replica.trouble.as_ref().map(|(_, text)| text),
            "lag_seconds": replica.lag.map(|lag| lag.as_secs_f64()),
            "reads": replica.reads,
            "share": status.share_of(replica.reads),
        })
    });
    (!status.replicas.is_empty()).then(|| {
        json!({
            "reads": status.rules.reads.label(),
            "max_lag_seconds": status.rules.max_lag.as_secs_f64(),
            "servers": servers.collect::<Value>(),
            "fallbacks": status.fallbacks.iter().collect::<Value>(),
            "fallback_share": status.share_of(status.reads_on_primary()),
        })
    })
}

fn connection(view: &View, open: &ConnectionSnapshot) -> Value {
    let warning = |(holding, end)| json!({ "holding": holding, "ends_at": view.unix_time(end) });
    json!({
        "pid": open.info.pid,
        "server": open.info.server.to_string(),
        "login": open.info.login,
        "state": open.phase.label(),
        "age_seconds": view.since(open.opened_at).as_secs_f64(),
        "held_seconds": open.borrower.as_ref().map(|_| view.since(open.used_at).as_secs_f64()),
        "pinned": open.pin,
        "lease_warning": open.lease_warning.map(warning),
        "client": open.borrower.as_ref().map(|borrower| client(view, borrower)),
    })
}

fn client(view: &View, borrower: &Borrower) -> Value {
    let activity = borrower.activity(view.now);
    json!({
        "id": borrower.id,
        "is_leasepool": borrower.is_leasepool(),
        "address": borrower.identity.peer.to_string(),
        "user": borrower.identity.user,
        "application_name": borrower.application_name.lock().clone(),
        "doing": activity.state.label(),
        "doing_seconds": activity.lasted.as_secs_f64(),
        "leak": borrower.leak.lock().clone(),
    })
}

fn generation(view: &View, record: &GenerationRecord) -> Value {
    let time = |at| view.unix_time(at);
    json!({
        "generation": record.number,
        "user": record.user,
        "state": record.state,
        "fetched_at": time(record.fetched_at),
        "current_at": record.current_at.map(time),
        "draining_at": record.draining_at.map(time),
        "ended_at": record.ended_at.map(time),
        "gone_at": record.gone_at.map(time),
        "expires_at": record.expires_at.map(time),
        "next_rotation_at": record.rotates_at.map(time),
        "hard_end_at": record.hard_end_at.map(time),
        "connections": record.connections,
    })
}
