//! The `[listen]` and `[http]` tables.

use std::{
    net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs},
    path::PathBuf,
    time::Duration,
};

use ipnet::IpNet;
use serde::Deserialize;

use super::{
    Environment, KeyError, Overrides,
    values::{Keyword, Strings, TimeSpan, in_range},
};
use crate::{
    admin::StopMode,
    frontend::{DEFAULT_STATEMENT_BYTES, ListenRules, TlsRequired},
    mysql,
    net::{ListenAddress, tls::ServerFiles},
    postgres::{ALPN, DEFAULT_LISTEN_PORT},
};

pub const DEFAULT_HTTP: &str = "127.0.0.1:9432";
const STATEMENT_BYTES: std::ops::RangeInclusive<usize> = 1 << 20..=usize::MAX / 2;

#[derive(Debug)]
pub struct ListenConfig {
    pub addresses: Vec<ListenAddress>,
    /// These are bound only while there is a pool for them.
    pub mysql_addresses: Vec<ListenAddress>,
    pub rules: ListenRules,
    pub tls: Option<ServerFiles>,
    pub drain_delay: Duration,
    pub drain_timeout: Duration,
    /// This takes the place of `drain_timeout` in a stop that waits for clients or servers.
    pub wait_timeout: Duration,
    pub on_sigterm: StopMode,
    pub reuse_port: bool,
    pub allows_anyone: bool,
}

#[derive(Debug)]
pub struct HttpConfig {
    pub address: SocketAddr,
    /// The networks that may see the status page. Loopback addresses need not be listed.
    pub networks: Vec<IpNet>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, default, expecting = "a table")]
pub struct ListenTable {
    address: Strings,
    mysql_address: Strings,
    max_clients: usize,
    login_timeout: TimeSpan,
    drain_delay: TimeSpan,
    drain_timeout: Option<TimeSpan>,
    on_sigterm: Keyword<StopMode>,
    max_pending_logins: usize,
    max_statement_bytes: usize,
    stall_timeout: TimeSpan,
    tls: Option<TlsTable>,
    insecure_allow_anyone: bool,
    reuse_port: bool,
    peers: Strings,
    proxy_protocol: Strings,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table, such as { cert = \"server.crt\", key = \"server.key\" }")]
struct TlsTable {
    cert: PathBuf,
    key: PathBuf,
    client_ca: Option<PathBuf>,
    require: Option<bool>,
    require_certificate: Option<bool>,
}

impl Default for ListenTable {
    fn default() -> Self {
        Self {
            address: Strings(vec![format!("127.0.0.1:{DEFAULT_LISTEN_PORT}")]),
            mysql_address: Strings(vec![format!("127.0.0.1:{}", mysql::DEFAULT_LISTEN_PORT)]),
            max_clients: 10_000,
            login_timeout: TimeSpan::seconds(10),
            drain_delay: TimeSpan::seconds(0),
            drain_timeout: None,
            on_sigterm: Keyword(StopMode::Drain),
            max_pending_logins: 1024,
            max_statement_bytes: DEFAULT_STATEMENT_BYTES,
            stall_timeout: TimeSpan::seconds(300),
            tls: None,
            insecure_allow_anyone: false,
            reuse_port: false,
            peers: Strings(Vec::new()),
            proxy_protocol: Strings(Vec::new()),
        }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, default, expecting = "a table")]
pub struct HttpTable {
    address: String,
    networks: Strings,
}

impl Default for HttpTable {
    fn default() -> Self {
        Self { address: DEFAULT_HTTP.into(), networks: Strings(Vec::new()) }
    }
}

/// Returns at least one address. Those of IPv4 come first, since that always works. `*` stands for all of this machine's.
pub(super) fn socket_addresses(key: &str, text: &str) -> Result<Vec<SocketAddr>, KeyError> {
    let split = text.trim().rsplit_once(':').and_then(|(host, port)| Some((host, port.parse::<u16>().ok()?)));
    let mut found: Vec<_> = match split {
        None => return Err(KeyError::at(key, "expected an address with a port, such as \"127.0.0.1:6432\"")),
        Some(("*", port)) => vec![(Ipv4Addr::UNSPECIFIED, port).into(), (Ipv6Addr::UNSPECIFIED, port).into()],
        Some(_) => text.trim().to_socket_addrs().into_iter().flatten().collect(),
    };
    // A resolver may change the order, which a reload would take for another address.
    found.sort_unstable();
    found.dedup();
    let unknown = || KeyError::at(key, "a host here is neither an address nor a name that this machine can resolve");
    Some(found).filter(|found| !found.is_empty()).ok_or_else(unknown)
}

/// Checks only the form `host:port`. The name is resolved later, because a service may have no addresses yet.
fn name_with_port(text: &str) -> Result<String, KeyError> {
    let is_whole =
        text.trim().rsplit_once(':').is_some_and(|(host, port)| !host.is_empty() && port.parse::<u16>().is_ok());
    is_whole
        .then(|| text.trim().to_owned())
        .ok_or_else(|| KeyError::at("peers", "expected a name with a port, such as \"leasepool-peers:6432\""))
}

impl ListenTable {
    /// `is_open` says that a client needs no password there.
    fn addresses(
        &self,
        key: &str,
        given: &[String],
        is_open: bool,
        environment: &Environment,
    ) -> Result<Vec<ListenAddress>, KeyError> {
        let (directories, hosts): (Vec<_>, Vec<_>) = given.iter().partition(|address| address.starts_with(['/', '.']));
        let mut sockets = Vec::new();
        for host in hosts {
            let found = socket_addresses(key, host)?;
            // With port 0, each further address would get a port of its own.
            let others =
                found.iter().skip(1).filter(|address| address.port() != 0).copied().map(ListenAddress::AlsoTcp);
            sockets.extend(found.first().copied().map(ListenAddress::Tcp).into_iter().chain(others));
        }
        let directories = directories.into_iter().map(|path| ListenAddress::Socket(environment.folder.join(path)));
        let addresses: Vec<_> = sockets.into_iter().chain(directories).collect();
        if addresses.is_empty() {
            return Err(KeyError::at(key, "the list is empty; give an address or a socket directory"));
        }
        if is_open && !(self.insecure_allow_anyone || addresses.iter().all(ListenAddress::is_local)) {
            let problem = "anyone who can reach this address would get in without a password; add [users.NAME], \
                listen on loopback or a Unix socket, or set insecure_allow_anyone = true";
            return Err(KeyError::at(key, problem));
        }
        Ok(addresses)
    }

    pub(super) fn resolve(
        self,
        overrides: &Overrides,
        has_users: bool,
        has_mysql: bool,
        environment: &Environment,
    ) -> Result<ListenConfig, KeyError> {
        let [postgres, mysql] =
            [(&overrides.listen, &self.address.0), (&overrides.mysql_listen, &self.mysql_address.0)]
                .map(|(overridden, given)| if overridden.is_empty() { given } else { overridden });
        let addresses = self.addresses("address", postgres, !has_users, environment)?;
        let mysql_addresses = self.addresses("mysql_address", mysql, has_mysql && !has_users, environment)?;
        if !(has_users || self.insecure_allow_anyone || self.proxy_protocol.0.is_empty()) {
            let problem = "anyone who can reach the load balancer would get in without a password; add [users.NAME], \
                or set insecure_allow_anyone = true";
            return Err(KeyError::at("proxy_protocol", problem));
        }
        let requires_certificate = self.tls.as_ref().is_some_and(|tls| tls.require_certificate == Some(true));
        if self
            .tls
            .as_ref()
            .is_some_and(|tls| requires_certificate && (tls.client_ca.is_none() || tls.require == Some(false)))
        {
            let problem = "needs `client_ca`, and does not go with require = false";
            return Err(KeyError::within("tls")(KeyError::at("require_certificate", problem)));
        }
        let tls_required = match self.tls.as_ref().map(|tls| tls.require) {
            _ if requires_certificate => TlsRequired::Always,
            None | Some(Some(false)) => TlsRequired::Never,
            Some(None) => TlsRequired::UnlessLocal,
            Some(Some(true)) => TlsRequired::Always,
        };
        let anchor = |path| environment.folder.join(path);
        let tls = self.tls.map(|tls| ServerFiles {
            certificate: anchor(tls.cert),
            key: anchor(tls.key),
            client_ca: tls.client_ca.map(anchor),
            alpn: ALPN,
        });
        tls.as_ref().map(ServerFiles::load).transpose().map_err(|error| KeyError::at("tls", error))?;
        Ok(ListenConfig {
            addresses,
            mysql_addresses,
            tls,
            rules: ListenRules {
                max_clients: in_range("max_clients", self.max_clients, 1..=1_000_000)?,
                max_pending_logins: in_range("max_pending_logins", self.max_pending_logins, 1..=1_000_000)?,
                max_statement_bytes: in_range("max_statement_bytes", self.max_statement_bytes, STATEMENT_BYTES)?,
                login_timeout: self.login_timeout.not_zero("login_timeout")?,
                stall_timeout: self.stall_timeout.not_zero("stall_timeout")?,
                tls_required,
                requires_certificate,
                peers: self.peers.0.iter().map(|peer| name_with_port(peer)).collect::<Result<_, _>>()?,
                proxy_protocol: self.proxy_protocol.as_networks("proxy_protocol")?,
            },
            drain_delay: self.drain_delay.0,
            drain_timeout: self.drain_timeout.unwrap_or(TimeSpan::seconds(25)).0,
            wait_timeout: self.drain_timeout.unwrap_or(TimeSpan::seconds(3600)).0,
            on_sigterm: self.on_sigterm.0,
            reuse_port: self.reuse_port,
            allows_anyone: self.insecure_allow_anyone,
        })
    }
}

impl HttpTable {
    pub(super) fn resolve(self, overridden: Option<&str>) -> Result<HttpConfig, KeyError> {
        Ok(HttpConfig {
            address: socket_addresses("address", overridden.unwrap_or(&self.address))?[0],
            networks: self.networks.as_networks("networks")?,
        })
    }
}
