//! What each SHOW answers. Where PgBouncer has the table, its columns come first, with its names and types.

mod connections;
mod pools;

use std::time::Instant;

use super::{
    Operated,
    command::{GRAMMAR, Subject},
    view::View,
};
use crate::{
    pool::Phase,
    postgres::{
        Access, Door,
        console::{Columns, Table},
    },
};

pub fn table(subject: Subject, pooler: &impl Operated) -> Table {
    let (door, view) = (pooler.door(), View::of(pooler.door()));
    match subject {
        Subject::Pools => pools::pools(&view),
        Subject::Stats => pools::stats(&view),
        Subject::StatsTotals => pools::totals(&view),
        Subject::StatsAverages => pools::averages(&view),
        Subject::Databases => pools::databases(&view),
        Subject::Credentials => pools::credentials(&view),
        Subject::Diagnosis => pools::diagnosis(&view),
        Subject::Budgets => pools::budgets(&view),
        Subject::Clients => connections::clients(&view, door),
        Subject::Servers => connections::servers(&view),
        Subject::Leaks => connections::leaks(&view),
        Subject::Lists => lists(&view, door),
        Subject::Users => users(door),
        Subject::State => state(&view),
        Subject::Config => Columns::of(&pooler.settings())
            .text("key", |setting| &setting.key)
            .text("value", |setting| &setting.value)
            .text_or_null("default", |setting| setting.default.as_ref())
            .text("changeable", |setting| yes_or_no(!setting.needs_restart))
            .done(),
        Subject::Version => {
            Columns::of(&[()]).text("version", |()| concat!("leasepool ", env!("CARGO_PKG_VERSION"))).done()
        }
        Subject::Help => Columns::of(GRAMMAR)
            .text("command", |(phrase, argument, ..)| [*phrase, argument].join(" ").trim_end().to_owned())
            .text("description", |(.., meaning)| meaning)
            .done(),
    }
}

fn yes_or_no(is_so: bool) -> &'static str {
    if is_so { "yes" } else { "no" }
}

/// As in `2026-01-31 12:00:00 UTC`.
fn timestamp(view: &View, at: Instant) -> String {
    humantime::format_rfc3339_seconds(view.wall_time(at)).to_string().replace('T', " ").replace('Z', " UTC")
}

fn lists(view: &View, door: &Door) -> Table {
    let servers = view.pools.iter().flat_map(|pool| Phase::ALL.map(|phase| pool.snapshot.count(phase))).sum();
    let counts = [
        ("databases", view.pools.len()),
        ("users", door.directory().users.all().len()),
        ("pools", view.pools.len()),
        ("free_clients", 0),
        ("used_clients", door.clients().len()),
        ("login_clients", door.pending_logins()),
        ("free_servers", 0),
        ("used_servers", servers),
        ("dns_names", 0),
        ("dns_zones", 0),
        ("dns_queries", 0),
        ("dns_pending", 0),
    ];
    Columns::of(&counts).text("list", |(name, _)| name).int("items", |(_, count)| *count).done()
}

fn users(door: &Door) -> Table {
    Columns::of(&door.directory().users.all())
        .text("name", |user| &user.name)
        .text_or_null("pool_mode", |_| None::<&str>)
        .text("pools", |user| user.pools.join(", "))
        .text(
            "admin",
            |user| if user.admin == Some(Access::ReadOnly) { "read-only" } else { yes_or_no(user.admin.is_some()) },
        )
        .done()
}

fn state(view: &View) -> Table {
    let is_paused = view.pools.iter().all(|pool| pool.snapshot.is_paused);
    Columns::of(&[("active", !is_paused), ("paused", is_paused), ("suspended", false)])
        .text("key", |(key, _)| key)
        .text("value", |(_, is_so)| yes_or_no(*is_so))
        .done()
}
