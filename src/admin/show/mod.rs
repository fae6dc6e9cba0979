//! Builds the table that each SHOW returns. [`table`] takes one `View` of the pooler, and picks the columns from it.
//!
//! Where PgBouncer has the same table, its columns come first, with its names and types.

mod connections;
mod pools;
mod replicas;

use std::time::Instant;

use super::{
    PoolerHandle,
    advice::Adviser,
    command::{GRAMMAR, ShowTopic},
    view::View,
};
use crate::{
    frontend::{ColumnType, Columns, ConsoleAccess, Frontend, Table},
    pool::Phase,
};

pub fn table(topic: ShowTopic, pooler: &impl PoolerHandle) -> Table {
    let (frontend, view) = (pooler.frontend(), View::of(pooler.frontend()));
    match topic {
        ShowTopic::Pools => pools::pools(&view),
        ShowTopic::Stats => pools::stats(&view),
        ShowTopic::StatsTotals => pools::totals(&view),
        ShowTopic::StatsAverages => pools::averages(&view),
        ShowTopic::Databases => pools::databases(&view),
        ShowTopic::Credentials => pools::credentials(&view),
        ShowTopic::Diagnosis => pools::diagnosis(&view, &Adviser::new(pooler)),
        ShowTopic::Budgets => pools::budgets(&view),
        ShowTopic::Replicas => replicas::table(&view),
        ShowTopic::Routines => pools::routines(&view),
        ShowTopic::Clients => connections::clients(&view, frontend),
        ShowTopic::Servers => connections::servers(&view),
        ShowTopic::Totals => pools::grand_totals(&view),
        ShowTopic::Sockets | ShowTopic::ActiveSockets => {
            connections::sockets(&view, frontend, topic == ShowTopic::Sockets)
        }
        ShowTopic::Empty(names) => {
            Table { columns: names.iter().map(|name| (*name, ColumnType::Text)).collect(), rows: Vec::new() }
        }
        ShowTopic::Leaks => connections::leaks(&view),
        ShowTopic::Lists => lists(&view, frontend),
        ShowTopic::Users => users(frontend),
        ShowTopic::State => state(&view, frontend),
        ShowTopic::Config => Columns::of(&pooler.settings())
            .text("key", |setting| &setting.key)
            .text("value", |setting| &setting.value)
            .text_or_null("default", |setting| setting.default.as_ref())
            .text("changeable", |setting| yes_or_no(!setting.needs_restart))
            .done(),
        ShowTopic::Version => {
            Columns::of(&[()]).text("version", |()| concat!("leasepool ", env!("CARGO_PKG_VERSION"))).done()
        }
        ShowTopic::Help => Columns::of(GRAMMAR)
            .text("command", |(phrase, argument, ..)| [*phrase, argument].join(" ").trim_end().to_owned())
            .text("description", |(.., meaning)| meaning)
            .done(),
    }
}

fn yes_or_no(is_so: bool) -> &'static str {
    if is_so { "yes" } else { "no" }
}

/// Formats a time like `2026-01-31 12:00:00 UTC`.
fn timestamp(view: &View, at: Instant) -> String {
    humantime::format_rfc3339_seconds(view.wall_time(at)).to_string().replace('T', " ").replace('Z', " UTC")
}

fn lists(view: &View, frontend: &Frontend) -> Table {
    let servers = view.pools.iter().flat_map(|pool| Phase::ALL.map(|phase| pool.snapshot.count(phase))).sum();
    let counts = [
        ("databases", view.databases().len()),
        ("users", frontend.directory().users.all().len()),
        ("pools", view.pools.len()),
        ("free_clients", 0),
        ("used_clients", frontend.clients.connections()),
        ("login_clients", frontend.logins.pending()),
        ("free_servers", 0),
        ("used_servers", servers),
        ("dns_names", 0),
        ("dns_zones", 0),
        ("dns_queries", 0),
        ("dns_pending", 0),
    ];
    Columns::of(&counts).text("list", |(name, _)| name).int("items", |(_, count)| *count).done()
}

fn users(frontend: &Frontend) -> Table {
    Columns::of(&frontend.directory().users.all())
        .text("name", |user| &user.name)
        .text_or_null("pool_mode", |_| None::<&str>)
        .text("pools", |user| {
            [user.pools.clone(), user.captured_pools.iter().map(ToString::to_string).collect()].concat().join(", ")
        })
        .text("admin", |user| {
            if user.admin == Some(ConsoleAccess::ReadOnly) { "read-only" } else { yes_or_no(user.admin.is_some()) }
        })
        .done()
}

fn state(view: &View, frontend: &Frontend) -> Table {
    let is_paused = match &view.pools[..] {
        [] => frontend.directory().on_demand.are_all_paused(),
        pools => pools.iter().all(|pool| pool.snapshot.is_paused),
    };
    Columns::of(&[("active", !is_paused), ("paused", is_paused), ("suspended", false)])
        .text("key", |(key, _)| key)
        .text("value", |(_, is_so)| yes_or_no(*is_so))
        .done()
}
