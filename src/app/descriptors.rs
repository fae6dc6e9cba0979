//! Makes sure of as many file descriptors as the system allows.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tracing::warn;

use crate::config::Config;

/// For listeners, runtimes, Vault, HTTP, and logins that are being turned away.
const RESERVE: usize = 128;

pub fn raise_limit(config: &Config) {
    let rules = &config.listen.rules;
    // Each backend may have a cancel under way.
    let backends: usize = config.pools.iter().map(|pool| 2 * pool.settings.limits.max_size).sum();
    let needed = (rules.max_clients + rules.max_pending_logins + backends + RESERVE) as u64;
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: maximum.or(current.max(Some(needed))), maximum }).ok();
    if let Some(limit) = getrlimit(Resource::Nofile).current.filter(|limit| *limit < needed) {
        warn!(
            limit,
            needed, "too few file descriptors for this config; raise the hard limit (ulimit -Hn), or lower max_clients"
        );
    }
}
