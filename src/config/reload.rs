//! Reads the config file again, and finds the changes that need a restart.

use super::{Config, ConfigError};
use crate::net::ListenAddress;

/// A change to these keys needs a restart, because they are used to bind the sockets and to log in to Vault.
pub(super) const RESTART_KEYS: [&str; 7] = [
    "listen.address",
    "listen.mysql_address",
    "listen.reuse_port",
    "listen.max_pending_logins",
    "listen.tls",
    "http.address",
    "vault",
];

/// Overwrites `fresh` with the running value, and returns whether the two differed.
fn restore<T: PartialEq + Clone>(fresh: &mut T, running: &T) -> bool {
    std::mem::replace(fresh, running.clone()) != *running
}

impl Config {
    /// Loads the file again. Keys that need a restart keep their running values, and those that the file has changed
    /// are returned with the new config.
    pub(crate) fn reread(&self, is_mysql_bound: bool) -> Result<(Self, Vec<&'static str>), ConfigError> {
        let Some((path, overrides)) = &self.origin else {
            return Err(ConfigError::new("leasepool was started with a URL or variables, so there is no file to read"));
        };
        let mut fresh = Self::load(path, overrides)?;
        let (listen, running) = (&mut fresh.listen, &self.listen);
        let switches_tls = listen.tls.is_some() != running.tls.is_some();
        if switches_tls {
            (listen.tls, listen.rules.tls_required) = (running.tls.clone(), running.rules.tls_required);
            listen.rules.requires_certificate = running.rules.requires_certificate;
        }
        let has_other_vault = fresh.vault.is_some() && self.vault.is_some() && fresh.vault != self.vault;
        // A login may not work twice, so it is given up only when named ones have taken its place.
        if fresh.vault.is_some() || fresh.vaults.is_empty() {
            fresh.vault = self.vault.clone().or(fresh.vault);
        }
        let differs: [bool; RESTART_KEYS.len()] = [
            restore(&mut listen.addresses, &running.addresses),
            is_mysql_bound && restore(&mut listen.mysql_addresses, &running.mysql_addresses),
            restore(&mut listen.reuse_port, &running.reuse_port),
            restore(&mut listen.rules.max_pending_logins, &running.rules.max_pending_logins),
            switches_tls,
            restore(&mut fresh.http.address, &self.http.address),
            has_other_vault,
        ];
        let is_remote = |addresses: &[ListenAddress]| !addresses.iter().all(ListenAddress::is_local);
        let remote = [is_remote(&listen.addresses), is_mysql_bound && is_remote(&listen.mysql_addresses)];
        let exposed = RESTART_KEYS.into_iter().zip(remote).find(|(_, is_remote)| *is_remote);
        if let Some((key, _)) = exposed.filter(|_| fresh.users.is_empty() && !listen.allows_anyone) {
            let problem =
                format!("the file has no users, and {key} stays as it is until a restart, so anyone would get in");
            return Err(ConfigError::new(problem));
        }
        Ok((fresh, RESTART_KEYS.into_iter().zip(differs).filter_map(|(key, differs)| differs.then_some(key)).collect()))
    }
}
