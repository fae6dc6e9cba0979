//! Raises the limit on file descriptors as far as the system allows, and keeps clients from taking them all.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tracing::warn;

use crate::{
    config::Config,
    frontend::{Frontend, SPARE_CONNECTIONS},
};

/// These are kept for listeners, runtimes and files (32), for HTTP (32), and for connections that are being refused.
const FIXED: usize = 64 + SPARE_CONNECTIONS;
const FOR_VAULT: usize = 20;

/// A quarter of the backends may have a cancel under way, and one more connection may be open outside the pool.
fn for_pool(max_size: usize) -> usize {
    max_size + max_size.div_ceil(4) + 1
}

pub fn raise_limit(config: &Config) {
    let rules = &config.listen.rules;
    let replicas = config.pools.iter().flat_map(|pool| &pool.replicas).map(|replicas| &replicas.pool);
    let of_replicas = replicas.flat_map(|pool| std::iter::repeat_n(pool, pool.url.servers().len()));
    let backends: usize =
        config.pools.iter().chain(of_replicas).map(|pool| for_pool(pool.settings.limits.max_size)).sum();
    let needed =
        (rules.max_clients + rules.max_pending_logins + backends + FIXED + FOR_VAULT * (1 + config.vaults.len()))
            as u64;
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: maximum.or(current.max(Some(needed))), maximum }).ok();
    if let Some(limit) = getrlimit(Resource::Nofile).current.filter(|limit| *limit < needed) {
        warn!(
            limit,
            needed, "too few file descriptors for this config; raise the hard limit (ulimit -Hn), or lower max_clients"
        );
    }
}

/// Call it again now and then, since a secret can resize a pool and an operator can change the limit.
pub fn apportion(frontend: &Frontend, vaults: usize) {
    let limit = getrlimit(Resource::Nofile).current.and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX);
    let backends: usize = frontend.directory().all_routes().iter().map(|route| for_pool(route.pool.max_size())).sum();
    // Many pools are never all full at once, and each backend in use needs a client.
    let reserve = FIXED + (vaults * FOR_VAULT + backends).min(limit / 2 + vaults.min(1) * FOR_VAULT);
    frontend.logins.set_capacity(limit.saturating_sub(reserve).max(limit / 8));
}
