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

/// Whether a host, as a URL gives it, is this machine's loopback.
pub fn is_loopback_host(host: &str) -> bool {
    host == "localhost" || host.trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}

impl Peer {
    /// Returns the peer that a PROXY header from `balancer` stands for.
    pub fn behind(balancer: SocketAddr, client: Option<SocketAddr>) -> Self {
        match client {
            None => Self::Balancer(balancer),
            // Version 1 has no mark for a health check, so HAProxy names its own socket.
            Some(client) if client == balancer => Self::Balancer(balancer),
            // The loopback of another machine must not pass for ours in `networks`.
            Some(client) if Self::Tcp(client).is_local() && !Self::Tcp(balancer).is_local() => Self::Proxied(balancer),
            Some(client) => Self::Proxied(client),
        }
    }

    /// What comes through a balancer is never local, since more balancers may stand before that one.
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_client_on_a_remote_balancers_loopback_has_that_balancers_address() {
        let seen =
            |balancer: &str, client: &str| Peer::behind(balancer.parse().unwrap(), client.parse().ok()).to_string();
        let own = "10.0.0.1:1".parse().unwrap();
        assert_eq!(Peer::behind(own, Some(own)), Peer::Balancer(own));
        assert_eq!(seen("10.0.0.1:1", "192.0.2.1:2"), "192.0.2.1:2");
        assert_eq!(seen("127.0.0.1:1", "127.0.0.2:2"), "127.0.0.2:2");
        for client in ["127.0.0.1:2", "[::1]:2", "[::ffff:127.0.0.1]:2", "none"] {
            assert_eq!(seen("10.0.0.1:1", client), "10.0.0.1:1");
        }
    }
}
