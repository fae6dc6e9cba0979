//! The tables that have a row for each pool.

use std::time::Duration;

use super::timestamp;
use crate::{
    admin::{
        PoolerHandle,
        advice::Adviser,
        view::{PoolView, View},
    },
    credentials::{CredentialSource, GenerationRecord},
    frontend::{Columns, Table},
    net::Endpoint,
    pool::{Finding, Phase, Totals, Usage},
};

/// Each figure's name among the totals and the averages, in that order, and with no prefix.
const FIGURES: [[&str; 3]; 7] = [
    ["total_xact_count", "avg_xact_count", "xact_count"],
    ["total_query_count", "avg_query_count", "query_count"],
    ["total_received", "avg_recv", "bytes_received"],
    ["total_sent", "avg_sent", "bytes_sent"],
    ["total_xact_time", "avg_xact_time", "xact_time"],
    ["total_query_time", "avg_query_time", "query_time"],
    ["total_wait_time", "avg_wait_time", "wait_time"],
];

/// Returns a pool's `user` column. It stays the same through rotations, since exporters make a label of it.
fn user(pool: &PoolView) -> String {
    let client = pool.route.origin.as_ref().and_then(|key| key.user.clone());
    client
        .or_else(|| pool.route.protocol.role())
        .or_else(|| pool.route.pool.credentials().user_in_url().map(str::to_owned))
        .unwrap_or_else(|| pool.name().to_owned())
}

pub fn pools(view: &View) -> Table {
    let count = |phase| move |pool: &PoolView| pool.snapshot.count(phase);
    Columns::of(&view.pools)
        .text("database", PoolView::shown_name)
        .text("user", user)
        .int("cl_active", |pool| pool.clients.saturating_sub(pool.snapshot.waiting))
        .int("cl_waiting", |pool| pool.snapshot.waiting)
        .int("cl_active_cancel_req", |_| 0)
        .int("cl_waiting_cancel_req", |_| 0)
        .int("sv_active", count(Phase::Lent))
        .int("sv_active_cancel", |_| 0)
        .int("sv_being_canceled", |_| 0)
        .int("sv_idle", count(Phase::Idle))
        .int("sv_used", |_| 0)
        .int("sv_tested", count(Phase::Maintenance))
        .int("sv_login", count(Phase::Connecting))
        .int("maxwait", |pool| pool.snapshot.longest_wait.as_secs())
        .int("maxwait_us", |pool| pool.snapshot.longest_wait.subsec_micros())
        .text("pool_mode", |pool| pool.route.protocol.mode().label())
        .done()
}

/// Returns the figures in the order of [`FIGURES`], with times in microseconds.
fn figures(Totals { usage, wait_time, .. }: &Totals) -> [u64; 7] {
    let Usage { transactions, queries, received, sent, transaction_micros, query_micros } = *usage;
    [transactions, queries, received, sent, transaction_micros, query_micros, wait_time.as_micros() as u64]
}

/// The pools that one row stands for. There is at least one, except over all pools.
type Group<'v> = Vec<&'v PoolView>;

fn total_figures(group: &Group) -> [u64; 7] {
    let each: Vec<_> = group.iter().map(|pool| figures(&pool.snapshot.totals)).collect();
    std::array::from_fn(|place| each.iter().map(|figures| figures[place]).sum())
}

/// Counts are averaged for each second. Times are averaged for each transaction, query or wait.
fn average_figures(group: &Group) -> [u64; 7] {
    let (mut sums, mut divisors) = ([0.0; 7], [0.0_f64; 7]);
    for [(began, before), (ended, after)] in group.iter().map(|pool| &pool.snapshot.period) {
        let (old, new) = (figures(before), figures(after));
        let seconds = (*ended - *began).max(Duration::from_secs(1)).as_secs_f64();
        let counts = [0, 0, 0, 0, new[0] - old[0], new[1] - old[1], after.waits - before.waits];
        for place in 0..FIGURES.len() {
            sums[place] += (new[place] - old[place]) as f64 / if place < 4 { seconds } else { 1.0 };
            divisors[place] += counts[place] as f64;
        }
    }
    std::array::from_fn(|place| (sums[place] / divisors[place].max(1.0)) as u64)
}

type Figures = fn(&Group) -> [u64; 7];

/// Each of `sets` is which of the names in [`FIGURES`] to use, and the figures.
fn figure_columns<'g>(groups: &'g [Group<'g>], sets: &[(usize, Figures)]) -> Columns<'g, Group<'g>> {
    let mut columns = Columns::of(groups).text("database", |group| group[0].shown_name());
    for (naming, figures) in sets {
        for (place, names) in FIGURES.iter().enumerate() {
            columns = columns.numeric(names[*naming], |group| figures(group)[place]);
        }
    }
    columns
}

const ALL_FIGURES: [(usize, Figures); 2] = [(0, total_figures), (1, average_figures)];

/// Debian's exporter reads the last column, which PgBouncer had until 1.8.
pub fn stats(view: &View) -> Table {
    figure_columns(&view.databases(), &ALL_FIGURES).numeric("total_requests", |group| total_figures(group)[1]).done()
}

pub fn totals(view: &View) -> Table {
    figure_columns(&view.databases(), &[(2, total_figures)]).done()
}

pub fn averages(view: &View) -> Table {
    figure_columns(&view.databases(), &[(2, average_figures)]).done()
}

pub fn grand_totals(view: &View) -> Table {
    let all = view.pools.iter().collect();
    let rows = ALL_FIGURES
        .into_iter()
        .flat_map(|(naming, figures)| FIGURES.map(|names| names[naming]).into_iter().zip(figures(&all)));
    Columns::of(&rows.collect::<Vec<_>>()).text("name", |(name, _)| name).numeric("value", |(_, value)| *value).done()
}

/// Returns the URL's hosts and first port. If a secret supplies the host, it returns a connection's instead.
fn host_and_port(pool: &PoolView) -> (String, u16) {
    let url = &pool.route.pool.credentials().url;
    let (hosts, ports): (Vec<_>, Vec<_>) = url.servers().into_iter().unzip();
    match pool.snapshot.connections.first().map(|open| &open.info.server) {
        Some(Endpoint::Tcp(address)) if url.get("host").is_none() => (address.ip().to_string(), address.port()),
        _ => (hosts.join(","), ports.first().copied().unwrap_or(0)),
    }
}

pub fn databases(view: &View) -> Table {
    let connections = |pool: &&PoolView| Phase::ALL.iter().map(|phase| pool.snapshot.count(*phase)).sum::<usize>();
    let sizes = |group: &Group| group.iter().map(|pool| pool.snapshot.limits.max_size).sum::<usize>();
    let is_as_client =
        |pool: &PoolView| matches!(pool.route.pool.credentials().broker.source(), CredentialSource::Client(_));
    Columns::of(&view.databases())
        .text("name", |group| group[0].shown_name())
        .text("host", |group| host_and_port(group[0]).0)
        .int("port", |group| host_and_port(group[0]).1)
        .text("database", |group| {
            group[0].route.pool.credentials().url.database().unwrap_or(&group[0].route.database).to_owned()
        })
        .text_or_null("force_user", |group| (!is_as_client(group[0])).then(|| user(group[0])))
        .int("pool_size", |group| group[0].snapshot.limits.max_size)
        .int("min_pool_size", |group| group[0].snapshot.limits.min_size)
        .int("reserve_pool", |_| 0)
        .text("pool_mode", |group| group[0].route.protocol.mode().label())
        .int("max_connections", |group| group[0].snapshot.max_db_connections.unwrap_or_else(|| sizes(group)))
        .int("current_connections", |group| group.iter().map(connections).sum::<usize>())
        .int("paused", |group| group.iter().all(|pool| pool.snapshot.is_paused))
        .int("disabled", |group| group.iter().all(|pool| pool.snapshot.is_disabled))
        .done()
}

pub fn credentials(view: &View) -> Table {
    let rows = view
        .pools
        .iter()
        .flat_map(|pool| pool.route.pool.credentials().broker.history().into_iter().map(move |record| (pool, record)));
    let rows: Vec<(_, GenerationRecord)> = rows.filter(|(_, record)| record.gone_at.is_none()).collect();
    Columns::of(&rows)
        .text("database", |(pool, _)| pool.name())
        .text("source", |(pool, _)| pool.route.pool.credentials().broker.source().to_string())
        .int("generation", |(_, record)| record.number)
        .text("user", |(_, record)| &record.user)
        .text("state", |(_, record)| record.state)
        .text("fetched_at", |(_, record)| timestamp(view, record.fetched_at))
        .text_or_null("expires_at", |(_, record)| record.expires_at.map(|at| timestamp(view, at)))
        .int_or_null("ttl_seconds", |(_, record)| {
            record.expires_at.map(|at| at.saturating_duration_since(view.now).as_secs())
        })
        .int("connections", |(_, record)| record.connections)
        .text_or_null("next_rotation_at", |(_, record)| record.rotates_at.map(|at| timestamp(view, at)))
        .text_or_null("hard_end_at", |(_, record)| record.hard_end_at.map(|at| timestamp(view, at)))
        .text_or_null("lease_id", |(_, record)| record.lease_id.as_ref())
        .done()
}

/// Each pool has one row, with its worst finding. The last column has a line for each other finding.
pub fn diagnosis(view: &View, adviser: &Adviser<impl PoolerHandle>) -> Table {
    let line = |other: &Finding| {
        format!("{}: {} {}", other.condition.label(), other.evidence, adviser.advice_for_terminal(other))
    };
    Columns::of(&view.pools)
        .text("database", PoolView::name)
        .text("state", |pool| pool.snapshot.diagnosis.worst.condition.label())
        .text("since", |pool| timestamp(view, pool.snapshot.found_at[0]))
        .text("evidence", |pool| &pool.snapshot.diagnosis.worst.evidence)
        .text("advice", |pool| adviser.advice_for_terminal(&pool.snapshot.diagnosis.worst))
        .text("also", |pool| pool.snapshot.diagnosis.others.iter().map(line).collect::<Vec<_>>().join("\n"))
        .done()
}

pub fn budgets(view: &View) -> Table {
    let rows: Vec<_> = view.pools.iter().filter_map(|pool| Some((pool, pool.snapshot.budget.as_ref()?))).collect();
    Columns::of(&rows)
        .text("database", |(pool, _)| pool.name())
        .text("budget", |(_, budget)| &budget.name)
        .text("state", |(_, budget)| budget.state())
        .int("connections", |(_, budget)| budget.view.connections)
        .int("largest_given", |(_, budget)| budget.view.largest_given)
        .int("members", |(_, budget)| budget.view.members)
        .int("share", |(_, budget)| budget.view.share)
        .int("demand", |(_, budget)| budget.view.demand)
        .done()
}

pub fn routines(view: &View) -> Table {
    let rows = view.pools.iter().flat_map(|pool| std::iter::repeat(pool).zip(pool.route.protocol.suspect_routines()));
    Columns::of(&rows.collect::<Vec<_>>())
        .text("database", |(pool, _)| pool.name())
        .text("kind", |(_, routine)| &routine.kind)
        .text("name", |(_, routine)| &routine.name)
        .text("reason", |(_, routine)| &routine.reason)
        .done()
}
