//! A budget's claims, as shared advisory locks that each member's control connection holds.
//!
//! A lock's key is a hash of the budget's name and a field, followed by that field's 32 bits. Members of every
//! release must agree on this.

use std::time::Duration;

use tokio::time::timeout;

use super::{Backend, ScriptError};
use crate::{
    budget::{Budget, Claim, ClaimLocks},
    postgres::wire::{MAX_INSPECTED_BYTES, Script, Violation},
};

const FIELDS: [&str; 3] = ["id", "budget and most", "demand and held"];
const PUBLISH_TIMEOUT: Duration = Duration::from_secs(5);

/// Every backend of a pool with a budget gets these, so that the server soon ends a dead member's backends.
pub const MEMBER_SETTINGS: [(&str, &str); 4] = [
    ("client_connection_check_interval", "250"),
    ("tcp_keepalives_idle", "10"),
    ("tcp_keepalives_interval", "5"),
    ("tcp_keepalives_count", "4"),
];
/// The control connection gets these, to override whatever the pool, the role or the database may set.
pub const CONTROL_SETTINGS: [(&str, &str); 7] = [
    ("application_name", "leasepool budget"),
    ("search_path", "pg_catalog"),
    ("default_transaction_isolation", "read committed"),
    ("statement_timeout", "0"),
    ("idle_session_timeout", "0"),
    ("tcp_user_timeout", "30000"),
    ("jit", "off"),
];

/// The upper 32 bits of the key of each of the [`FIELDS`].
struct LockKeys([u32; 3]);

impl LockKeys {
    fn of(name: &str) -> Self {
        Self(FIELDS.map(|field| {
            let digest =
                aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, format!("leasepool {field}: {name}").as_bytes());
            digest.as_ref().first_chunk().map_or(0, |start| u32::from_be_bytes(*start))
        }))
    }

    fn keys(&self, claim: Claim) -> [i64; 3] {
        let pair = |high: usize, low: usize| (high as u32) << 16 | low as u32;
        let values = [claim.id, pair(claim.budget, claim.most), pair(claim.demand, claim.held)];
        std::array::from_fn(|field| (u64::from(self.0[field]) << 32 | u64::from(values[field])) as i64)
    }

    /// Returns SQL that gives one row for each session: whether it is this session, and its keys.
    fn query(&self) -> String {
        let [first, second, third] = self.0;
        format!(
            "SELECT boolsend(pid = pg_backend_pid()) || string_agg(oidsend(classid) || oidsend(objid), '') FROM pg_locks \
             WHERE locktype = 'advisory' AND objsubid = 1 AND mode = 'ShareLock' AND granted AND pid IS NOT NULL \
             AND classid IN ('{first}', '{second}', '{third}') \
             AND database = (SELECT oid FROM pg_database WHERE datname = current_database()) GROUP BY pid"
        )
    }

    /// A session that is changing a field holds both values, of which the more cautious counts.
    fn claim_in(&self, keys: &[u8]) -> Option<Claim> {
        let values = |field: usize| {
            let keys = keys.as_chunks().0.iter().map(|key| u64::from_be_bytes(*key));
            keys.filter(move |key| (key >> 32) as u32 == self.0[field]).map(|key| key as u32)
        };
        let (high, low) = (|value: u32| (value >> 16) as usize, |value: u32| (value & 0xFFFF) as usize);
        Some(Claim {
            id: values(0).next()?,
            budget: values(1).map(high).min()?,
            most: values(1).map(low).max()?,
            demand: values(2).map(high).max()?,
            held: values(2).map(low).max()?,
        })
    }
}

impl ClaimLocks for Backend {
    async fn publish(&mut self, budget: &Budget, before: Option<Claim>, claim: Claim) -> Result<Vec<Claim>, String> {
        self.exchange_claims(&budget.name, before, Some(claim)).await.map_err(|error| error.to_string())
    }

    async fn until_closed(&mut self) {
        while self.link.fill().await.is_ok() && self.link.inbox.len() < MAX_INSPECTED_BYTES {}
    }
}

impl Backend {
    /// Replaces this session's claim, and then returns the others'. With no `claim`, it only reads.
    pub async fn exchange_claims(
        &mut self,
        name: &str,
        before: Option<Claim>,
        claim: Option<Claim>,
    ) -> Result<Vec<Claim>, ScriptError> {
        let locks = LockKeys::of(name);
        let [old, new] = [before, claim].map(|claim| claim.map_or(Vec::new(), |claim| locks.keys(claim).to_vec()));
        let call = |script: &mut Script, function: &str, keys: &[i64], unless_in: &[i64]| {
            for key in keys.iter().filter(|key| !unless_in.contains(key)) {
                script.run(format!("SELECT NULL FROM {function}('{key}'::int8)"));
            }
        };
        let exchange = self.run(|script| {
            call(script, "pg_try_advisory_lock_shared", &new, &old);
            call(script, "pg_advisory_unlock_shared", &old, &new);
            script.run(locks.query());
        });
        let rows = timeout(PUBLISH_TIMEOUT, exchange).await??;
        let (mut own, mut others) = (None, Vec::new());
        for (is_own, keys) in rows.iter().flatten().filter_map(|row| row.split_first()) {
            match is_own {
                0 => others.extend(locks.claim_in(keys).filter(|claim| claim.budget >= 2)),
                _ => own = locks.claim_in(keys),
            }
        }
        if own != claim {
            return Err(Violation("the server does not show the claim that was published").into());
        }
        Ok(others)
    }

    /// Returns how many connections the server takes from ordinary roles, and its `max_connections`.
    pub async fn server_capacity(&mut self) -> Result<(usize, usize), ScriptError> {
        let names = ["max_connections", "superuser_reserved_connections", "reserved_connections"];
        let rows = self
            .run(|script| {
                names.iter().for_each(|name| script.run(format!("SELECT pg_catalog.current_setting('{name}', true)")))
            })
            .await?;
        let mut numbers =
            rows.iter().flatten().filter_map(|text| std::str::from_utf8(text).ok()?.parse::<usize>().ok());
        let most = numbers.next().ok_or(Violation("the server gave no max_connections"))?;
        Ok((most.saturating_sub(numbers.sum()), most))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_keys_are_those_of_every_other_release() {
        let claim = Claim { id: 7, budget: 200, most: 21, demand: 3, held: 5 };
        let keys = LockKeys::of("orders").keys(claim).map(|key| format!("{key:016x}"));
        assert_eq!(keys, ["eedb42af00000007", "ea12bc8b00c80015", "2380e90500030005"]);
    }

    #[test]
    fn a_claim_that_is_being_changed_is_read_with_caution_and_half_of_one_is_none() {
        let (locks, old) = (LockKeys::of("orders"), Claim { id: 7, budget: 200, most: 21, demand: 3, held: 9 });
        let new = Claim { budget: 100, demand: 8, held: 4, ..old };
        let both: Vec<_> =
            [locks.keys(old), locks.keys(new)].concat().iter().flat_map(|key| key.to_be_bytes()).collect();
        assert_eq!(locks.claim_in(&both), Some(Claim { held: 9, ..new }));
        assert_eq!(locks.claim_in(&both[..16]), None);
    }
}
