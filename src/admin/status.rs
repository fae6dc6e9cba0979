//! The answer to `/status`. Times are Unix seconds.

use std::time::{Instant, UNIX_EPOCH};

use serde_json::{Value, json};

use super::{
    PoolerHandle,
    view::{PoolView, View},
};
use crate::{
    credentials::GenerationRecord,
    pool::{Borrower, ConnectionSnapshot, Phase},
};

pub fn of(pooler: &impl PoolerHandle) -> Value {
    let view = View::of(pooler.frontend());
    json!({
        "version": env!("CARGO_PKG_VERSION"),
        "now": time(&view, view.now),
        "started_at": time(&view, pooler.started_at()),
        "unready": pooler.readiness().err(),
        "reload_error": pooler.reload_error(),
        "pools": view.pools.iter().map(|each| pool(&view, each)).collect::<Value>(),
    })
}

fn time(view: &View, at: Instant) -> f64 {
    view.wall_time(at).duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}

fn pool(view: &View, pool: &PoolView) -> Value {
    let PoolView { route, snapshot, clients } = pool;
    json!({
        "name": pool.name(),
        "database": route.database,
        "mode": route.protocol.mode().label(),
        "paused": snapshot.is_paused,
        "disabled": route.is_disabled(),
        "max_size": snapshot.limits.max_size,
        "size_limit": snapshot.size,
        "budget": snapshot.budget,
        "in_use": snapshot.count(Phase::Lent),
        "idle": snapshot.count(Phase::Idle),
        "waiting": snapshot.waiting,
        "clients": clients,
        "listening_clients": route.protocol.listening_clients(),
        "usual_query_seconds": snapshot.usual_query_time.map(|usual| usual.as_secs_f64()),
        "diagnosis": {
            "state": snapshot.diagnosis.condition.label(),
            "evidence": snapshot.diagnosis.evidence,
            "advice": snapshot.diagnosis.advice,
            "since_at": time(view, snapshot.diagnosed_at),
        },
        "history": route.pool.history(),
        "connections": snapshot.connections.iter().map(|open| connection(view, open)).collect::<Value>(),
        "credentials": route.pool.credentials().broker.history().iter().map(|record| generation(view, record)).collect::<Value>(),
    })
}

fn connection(view: &View, open: &ConnectionSnapshot) -> Value {
    let warning = |(holding, end)| json!({ "holding": holding, "ends_at": time(view, end) });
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
        "address": borrower.identity.peer.to_string(),
        "user": borrower.identity.user,
        "application_name": borrower.application_name.lock().clone(),
        "doing": activity.state.label(),
        "doing_seconds": activity.lasted.as_secs_f64(),
        "leak": borrower.leak.lock().clone(),
    })
}

fn generation(view: &View, record: &GenerationRecord) -> Value {
    let time = |at| time(view, at);
    json!({
        "generation": record.number,
        "user": record.user,
        "state": record.state,
        "fetched_at": time(record.fetched_at),
        "current_at": record.current_at.map(time),
        "draining_at": record.draining_at.map(time),
        "gone_at": record.gone_at.map(time),
        "expires_at": record.expires_at.map(time),
        "connections": record.connections,
    })
}
