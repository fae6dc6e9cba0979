//! Asks the server which sessions wait for a lock, and behind whom.

use tokio::time::timeout;

use super::{Backend, ScriptError};
use crate::pool::{CHECK_TIMEOUT, LockWaits};

/// A deadlock is a chain with no head, and the server ends it by itself.
const LONGEST_CHAIN: usize = 16;

impl Backend {
    /// `pg_locks` is used because any role may read it, while `pg_stat_activity` hides the waits of other roles.
    pub(super) async fn lock_waits(&mut self, pids: &[i32]) -> Result<LockWaits, ScriptError> {
        if pids.is_empty() {
            return self.check_logins(&[]).await.map(|_| LockWaits::default());
        }
        let list = pids.iter().map(i32::to_string).collect::<Vec<_>>().join(",");
        // The first row is the blocker, or 0 if that is a prepared transaction or has gone. The waiters follow.
        let sql = format!(
            "WITH RECURSIVE waiting AS (SELECT pid, place FROM unnest('{{{list}}}'::int4[]) WITH ORDINALITY asked (pid, place) \
               WHERE pid IN (SELECT pid FROM pg_locks WHERE NOT granted AND locktype <> 'advisory')), \
             chain AS ((SELECT pid, 0 AS depth FROM waiting ORDER BY place LIMIT 1) UNION ALL \
               SELECT (pg_blocking_pids(pid))[1], depth + 1 FROM chain WHERE pid <> 0 AND depth < {LONGEST_CHAIN}) \
             SELECT coalesce((SELECT pid FROM chain WHERE depth > 0 AND pid IS NOT NULL ORDER BY depth DESC LIMIT 1), 0) \
             UNION ALL SELECT pid FROM waiting"
        );
        let rows = match timeout(CHECK_TIMEOUT, self.read_catalog(&sql)).await? {
            // The server has answered, even if it will not show its locks.
            Err(ScriptError::Sql(..)) => Vec::new(),
            outcome => outcome?,
        };
        let mut found = rows.into_iter().filter_map(|value| Some(i32::from_be_bytes(value.try_into().ok()?)));
        Ok(LockWaits { blocker: found.next().filter(|pid| *pid != 0), waiting: found.collect() })
    }
}
