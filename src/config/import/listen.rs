//! Translates the addresses, the client limits and client TLS into `[listen]`.

use std::net::IpAddr;

use toml::{Table, Value};

use super::{Import, Result, format_timeout, ini::IniKeys, put};
use crate::{config::listen::socket_addresses, postgres::SSL_MODES};

/// Each pair is leasepool's key and PgBouncer's key for the same certificate or key file.
const TLS_FILES: [(&str, &str); 3] =
    [("cert", "client_tls_cert_file"), ("key", "client_tls_key_file"), ("client_ca", "client_tls_ca_file")];

/// The `[listen]` table, and the facts about it that the later steps need.
pub struct ImportedListener {
    pub table: Table,
    pub max_clients: u32,
    /// Every TCP address is a loopback address.
    pub is_local: bool,
    pub requires_certificates: bool,
    pub has_client_ca: bool,
    /// PgBouncer also looks for the server's socket in this directory.
    pub socket_directory: Option<String>,
}

pub fn translate(settings: &mut IniKeys, import: &mut Import) -> Result<ImportedListener> {
    if let Some(quoted) = settings.0.get("listen_addr").filter(|entry| entry.value.contains(['\'', '"'])) {
        return Err(quoted.error("addresses or host names, without quotes"));
    }
    let (port, hosts) = (settings.number("listen_port")?.unwrap_or(6432), settings.list("listen_addr"));
    // An address that a wildcard covers is dropped, because the two cannot both be bound.
    let has = |wildcard: &str| hosts.iter().any(|host| host == wildcard);
    let is_covered =
        |host: &str| has("::") && host != "::" || has("0.0.0.0") && !host.contains(':') && host != "0.0.0.0";
    let address = |host: &str| if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") };
    let mut addresses: Vec<_> = match has("*") || has("::") && has("0.0.0.0") {
        true => vec![address("*")],
        false => hosts.iter().filter(|host| !is_covered(host)).map(|host| address(host)).collect(),
    };
    if addresses == [address("::")] {
        import.note("listen_addr: looser: :: takes IPv4 clients too");
    }
    let socket_directory = match settings.0.contains_key("unix_socket_dir") {
        true => settings
            .entry("unix_socket_dir")
            .map(|given| if given.value.starts_with('@') { given.value } else { given.path().display().to_string() }),
        false => Some("/tmp".to_owned()),
    };
    let is_open_to_all = settings.text("unix_socket_mode").is_none_or(|mode| mode.trim_start_matches('0') == "777");
    match &socket_directory {
        None => {}
        Some(name) if name.starts_with('@') => import.note("unix_socket_dir: abstract sockets are not supported; give a directory in listen.address"),
        Some(_) if !is_open_to_all => import.note("unix_socket_mode: leasepool's socket is open to all who may enter its directory, so it is left out; restrict the directory, and add it to listen.address"),
        Some(directory) if addresses.is_empty() => addresses.push(format!("{directory}/.s.PGSQL.{port}")),
        Some(directory) => addresses.push(directory.clone()),
    }
    let (mut table, max_clients) = (Table::new(), settings.number("max_client_conn")?.unwrap_or(100));
    put(&mut table, "address", addresses);
    put(&mut table, "max_clients", max_clients);
    put(&mut table, "login_timeout", format_timeout(settings.seconds("client_login_timeout", 60)?));
    if settings.number("so_reuseport")?.is_some_and(|flag| flag != 0) {
        put(&mut table, "reuse_port", true);
        // This is what makes a rolling restart of PgBouncer work, since 1.23.
        put(&mut table, "on_sigterm", "wait_for_clients");
    }
    let mode = settings.choice("client_tls_sslmode", SSL_MODES)?.unwrap_or("disable");
    let mut tls = Table::new();
    if mode != "disable" {
        put(&mut tls, "require", !matches!(mode, "allow" | "prefer"));
        for (ours, theirs) in TLS_FILES {
            settings.path(theirs).into_iter().for_each(|path| put(&mut tls, ours, path));
        }
        if mode.starts_with("verify") && tls.contains_key("client_ca") {
            put(&mut tls, "require_certificate", true);
        }
        put(&mut table, "tls", tls.clone());
    }
    let is_local =
        hosts.iter().all(|host| host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback()));
    let (requires_certificates, has_client_ca) = (mode.starts_with("verify"), tls.contains_key("client_ca"));
    Ok(ImportedListener { table, max_clients, is_local, requires_certificates, has_client_ca, socket_directory })
}

/// Leaves out the names that do not resolve here, as PgBouncer does if it has another address to listen on.
pub fn drop_unknown_hosts(import: &mut Import) {
    let listed = import.config.get_mut("listen").and_then(|listen| listen.get_mut("address")?.as_array_mut());
    let Some(addresses) = listed else { return };
    let is_known = |address: &Value| {
        address.as_str().filter(|text| !text.starts_with('/')).map(|text| socket_addresses("", text).is_ok())
    };
    if addresses.iter().any(|address| is_known(address) == Some(true)) {
        let unknown = addresses.extract_if(.., |address| is_known(address) == Some(false));
        import
            .notes
            .extend(unknown.map(|address| format!("listen_addr: {address} does not resolve, so it is left out")));
    }
}
