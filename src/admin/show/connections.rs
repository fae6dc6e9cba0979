//! The tables that have a row for each client or backend.

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use super::timestamp;
use crate::{
    admin::view::{ClientView, PoolView, View},
    clock::before,
    frontend::{Columns, Frontend, Table},
    net::Endpoint,
    pool::{Borrower, ConnectionSnapshot, Phase},
};

/// The columns that PgBouncer shows for both clients and servers. An address is `None` for a Unix socket.
struct Socket<'v> {
    kind: &'static str,
    user: &'v str,
    database: &'v str,
    state: &'static str,
    remote: Option<SocketAddr>,
    local: Option<SocketAddr>,
    connected_at: Instant,
    active_at: Instant,
    wait: Duration,
    must_close: bool,
    ptr: String,
    link: Option<String>,
    pid: i32,
    tls: Option<&'v str>,
    borrower: Option<&'v Borrower>,
    connection: Option<&'v ConnectionSnapshot>,
}

fn client_ptr(borrower: &Borrower) -> String {
    format!("{:#x}", borrower.id)
}

/// It takes both numbers to be unique: a process id is unique only on its server, and an id only in its pool.
fn server_ptr(open: &ConnectionSnapshot) -> String {
    format!("0x{:x}{:08x}", open.id, open.info.pid)
}

fn host(address: Option<SocketAddr>) -> String {
    address.map_or("unix".to_owned(), |address| address.ip().to_canonical().to_string())
}

fn port(address: Option<SocketAddr>) -> u16 {
    address.map_or(0, |address| address.port())
}

fn socket_columns<'s>(view: &View, sockets: &'s [Socket<'s>]) -> Columns<'s, Socket<'s>> {
    Columns::of(sockets)
        .text("type", |socket| socket.kind)
        .text("user", |socket| socket.user)
        .text("database", |socket| socket.database)
        .text("state", |socket| socket.state)
        .text("addr", |socket| host(socket.remote))
        .int("port", |socket| port(socket.remote))
        .text("local_addr", |socket| host(socket.local))
        .int("local_port", |socket| port(socket.local))
        .text("connect_time", |socket| timestamp(view, socket.connected_at))
        .text("request_time", |socket| timestamp(view, socket.active_at))
        .int("wait", |socket| socket.wait.as_secs())
        .int("wait_us", |socket| socket.wait.subsec_micros())
        .int("close_needed", |socket| socket.must_close)
        .text("ptr", |socket| &socket.ptr)
        .text("link", |socket| socket.link.as_deref().unwrap_or_default())
        .int("remote_pid", |socket| socket.pid)
        .text("tls", |socket| socket.tls.unwrap_or_default())
        .text("application_name", |socket| {
            socket.borrower.map(|client| client.application_name.lock().clone()).unwrap_or_default()
        })
}

fn client_socket<'v>(view: &View, client: &'v ClientView) -> Socket<'v> {
    let (registered, identity) = (&client.client, &client.client.borrower.identity);
    Socket {
        kind: "C",
        user: &identity.user,
        database: registered.route.as_ref().map_or("pgbouncer", |route| &route.shown_name),
        state: if client.wait().is_some() { "waiting" } else { "active" },
        remote: identity.peer.address(),
        local: identity.local,
        connected_at: registered.borrower.connected_at,
        active_at: before(view.now, client.activity.lasted),
        wait: client.wait().unwrap_or_default(),
        must_close: false,
        ptr: client_ptr(&registered.borrower),
        link: client.connection.map(server_ptr),
        pid: registered.pid,
        tls: identity.tls.as_deref(),
        borrower: Some(&registered.borrower),
        connection: client.connection,
    }
}

pub fn clients(view: &View, frontend: &Frontend) -> Table {
    let clients = view.clients(frontend);
    let sockets: Vec<_> = clients.iter().map(|client| client_socket(view, client)).collect();
    socket_columns(view, &sockets)
        .numeric_or_null("id", |socket| Some(socket.borrower?.id))
        .int_or_null("backend_pid", |socket| Some(socket.connection?.info.pid))
        .text_or_null("doing", |socket| Some(socket.borrower?.activity(view.now).state.label()))
        .text_or_null("subject", |socket| socket.borrower?.identity.subject())
        .text_or_null("certificate", |socket| socket.borrower?.identity.certificate())
        .text_or_null("lease_id", |socket| socket.connection?.lease_id.as_ref())
        .done()
}

fn server_socket<'v>((pool, open): (&'v PoolView, &'v ConnectionSnapshot)) -> Socket<'v> {
    let info = &open.info;
    Socket {
        kind: "S",
        user: &info.login,
        database: pool.shown_name(),
        state: match open.phase {
            Phase::Lent => "active",
            Phase::Maintenance => "tested",
            _ => "idle",
        },
        remote: if let Endpoint::Tcp(address) = info.server { Some(address) } else { None },
        local: info.local,
        connected_at: open.opened_at,
        active_at: open.used_at,
        wait: Duration::ZERO,
        must_close: open.must_close,
        ptr: server_ptr(open),
        link: open.borrower.as_deref().map(client_ptr),
        pid: info.pid,
        tls: info.tls.as_deref(),
        borrower: open.borrower.as_deref(),
        connection: Some(open),
    }
}

pub fn servers(view: &View) -> Table {
    let sockets: Vec<_> = view.connections().into_iter().map(server_socket).collect();
    socket_columns(view, &sockets)
        .numeric_or_null("client_id", |socket| Some(socket.borrower?.id))
        .text_or_null("pinned", |socket| socket.connection?.pin)
        .text_or_null("lease_id", |socket| socket.connection?.lease_id.as_ref())
        .done()
}

pub fn sockets(view: &View, frontend: &Frontend, wants_idle: bool) -> Table {
    let clients = view.clients(frontend);
    let all = clients
        .iter()
        .map(|client| client_socket(view, client))
        .chain(view.connections().into_iter().map(server_socket));
    let is_active = |socket: &Socket| socket.link.is_some() || socket.state == "waiting";
    socket_columns(view, &all.filter(|socket| wants_idle || is_active(socket)).collect::<Vec<_>>()).done()
}

pub fn leaks(view: &View) -> Table {
    let leaks = view
        .pools
        .iter()
        .flat_map(|pool| pool.snapshot.leaks().map(move |(open, client, last)| (pool, open, client, last)));
    Columns::of(&leaks.collect::<Vec<_>>())
        .text("database", |(pool, ..)| pool.name())
        .numeric("id", |(_, _, client, _)| client.id)
        .text("user", |(_, _, client, _)| &client.identity.user)
        .text("addr", |(_, _, client, _)| host(client.identity.peer.address()))
        .int("port", |(_, _, client, _)| port(client.identity.peer.address()))
        .text("application_name", |(_, _, client, _)| client.application_name.lock().clone())
        .int("backend_pid", |(_, open, ..)| open.info.pid)
        .int("held_seconds", |(_, _, client, _)| client.activity(view.now).transaction.unwrap_or_default().as_secs())
        .int("idle_seconds", |(_, _, client, _)| client.activity(view.now).lasted.as_secs())
        .text("last_statement", |(.., statement)| statement)
        .done()
}
