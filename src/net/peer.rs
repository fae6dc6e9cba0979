//! Where a client's connection comes from.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, SocketAddr},
};

use ipnet::IpNet;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Peer {
    Tcp(SocketAddr),
    /// The address that a load balancer's PROXY header gives.
    Proxied(SocketAddr),
    /// The address of a load balancer that has named no client.
    Balancer(SocketAddr),
    Unix {
        is_own_user: bool,
    },
}

impl Peer {
    /// A balancer's loopback may be that of another machine, so what comes through one is never local.
    pub fn is_local(self) -> bool {
        matches!(self, Self::Tcp(_) | Self::Unix { .. }) && self.ip().is_loopback()
    }

    pub fn is_within(self, networks: &[IpNet]) -> bool {
        networks.iter().any(|network| network.contains(&self.ip()))
    }

    /// Returns `None` for a Unix socket.
    pub fn address(self) -> Option<SocketAddr> {
        match self {
            Self::Tcp(address) | Self::Proxied(address) | Self::Balancer(address) => Some(address),
            Self::Unix { .. } => None,
        }
    }

    /// A Unix socket counts as 127.0.0.1.
    fn ip(self) -> IpAddr {
        self.address().map_or(Ipv4Addr::LOCALHOST.into(), |address| address.ip().to_canonical())
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.address() {
            Some(address) => address.fmt(f),
            None => f.write_str("unix"),
        }
    }
}
