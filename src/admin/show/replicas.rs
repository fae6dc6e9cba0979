//! The table of SHOW REPLICAS. Each pool has a row for each replica, and one for the reads that its primary has served.

use std::time::Duration;

use crate::{
    admin::view::View,
    frontend::{Columns, Table},
    replicas::ReplicasStatus,
};

struct Row<'v> {
    pool: &'v str,
    server: String,
    state: &'static str,
    lag: Option<Duration>,
    reads: u64,
    share: f64,
    detail: String,
}

fn rows_of<'v>(pool: &'v str, status: &ReplicasStatus) -> Vec<Row<'v>> {
    let replicas = status.replicas.iter().map(|replica| Row {
        pool,
        server: replica.server.clone(),
        state: replica.state(),
        lag: replica.lag,
        reads: replica.reads,
        share: status.share_of(replica.reads),
        detail: replica.trouble.as_ref().map(|(_, text)| text.clone()).unwrap_or_default(),
    });
    let reasons = status.fallbacks.iter().filter(|(_, count)| *count > 0);
    let (detail, reads) = (
        reasons.map(|(reason, count)| format!("{reason} {count}")).collect::<Vec<_>>().join(", "),
        status.reads_on_primary(),
    );
    let primary = Row {
        pool,
        server: "primary".into(),
        state: "fallback",
        lag: None,
        reads,
        share: status.share_of(reads),
        detail,
    };
    replicas.chain((!status.replicas.is_empty()).then_some(primary)).collect()
}

pub fn table(view: &View) -> Table {
    let pools =
        view.pools.iter().filter_map(|pool| Some(rows_of(pool.name(), &pool.route.protocol.replicas()?.status())));
    Columns::of(&pools.flatten().collect::<Vec<_>>())
        .text("database", |row| row.pool)
        .text("server", |row| &row.server)
        .text("state", |row| row.state)
        .numeric_or_null("lag_ms", |row| row.lag.map(|lag| lag.as_millis() as u64))
        .numeric("reads", |row| row.reads)
        .int("percent", |row| (row.share * 100.0).round() as i32)
        .text("detail", |row| &row.detail)
        .done()
}
