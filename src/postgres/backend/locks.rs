//! Moves a session's advisory locks to another backend, with no instant at which a third session could take one.
//!
//! The new backend asks for a lock and waits. The old one lets go only while the new one is first in the queue, and
//! the server grants the lock in that same step. A lock that was taken several times is taken as often again.

use std::time::{Duration, Instant};

use super::{Backend, ScriptError};

const MAX_LOCKS: usize = 1000;
/// How long the old backend looks for the new one in a lock's queue. The new one waits far longer, so that it cannot
/// give up just as the old one lets go.
const QUEUE_SEARCH: Duration = Duration::from_millis(500);
const LOCK_TIMEOUT: Duration = Duration::from_secs(3);
/// No catalog shows how often a lock is held, so the unlocks are counted. This many first check that it is still held.
/// The rest are much faster, and end with one that fails and leaves a warning in the server's log.
const CHECKED_UNLOCKS: u32 = 1000;

/// Each row is a key's two halves, whether they are two numbers, and whether the key is held in exclusive mode, held in
/// shared mode, and awaited by another session.
const HELD: &str = "SELECT int4send(classid::int4) || int4send(objid::int4) || boolsend(objsubid = 2) \
    || boolsend(bool_or(pid = pg_backend_pid() AND mode = 'ExclusiveLock')) \
    || boolsend(bool_or(pid = pg_backend_pid() AND mode = 'ShareLock')) || boolsend(bool_or(NOT granted)) \
    FROM pg_locks WHERE locktype = 'advisory' GROUP BY database, classid, objid, objsubid \
    HAVING bool_or(pid = pg_backend_pid()) LIMIT 1001";

#[derive(Debug, Clone, Copy)]
pub struct AdvisoryLock {
    key: i64,
    is_pair: bool,
    is_exclusive: bool,
    is_shared: bool,
    is_awaited: bool,
}

#[derive(Debug)]
pub enum LockMoveError {
    /// Every lock is still on the old backend.
    Blocked,
    /// The old backend no longer has every lock, so its client must be told.
    Lost,
}

impl From<ScriptError> for LockMoveError {
    fn from(_: ScriptError) -> Self {
        Self::Lost
    }
}

impl AdvisoryLock {
    /// Says what keeps these locks from moving, if anything does.
    pub fn obstacle(locks: &[Self]) -> Option<&'static str> {
        let is_awaited = locks.iter().any(|lock| lock.is_awaited);
        let too_many = (locks.len() > MAX_LOCKS).then_some("more than 1000 advisory locks");
        too_many.or(is_awaited.then_some("an advisory lock that another session is waiting for"))
    }

    /// Returns a call of `pg_advisory_{function}` for this key.
    fn call(&self, function: &str) -> String {
        match self.is_pair {
            true => format!("pg_advisory_{function}('{}'::int4, '{}'::int4)", (self.key >> 32) as i32, self.key as i32),
            false => format!("pg_advisory_{function}('{}'::int8)", self.key),
        }
    }
}

impl Backend {
    pub async fn advisory_locks(&mut self) -> Result<Vec<AdvisoryLock>, ScriptError> {
        let parse = |row: &Vec<u8>| {
            let (key, flags) = row.split_first_chunk()?;
            let [is_pair, is_exclusive, is_shared, is_awaited] = flags.first_chunk()?.map(|flag| flag != 0);
            Some(AdvisoryLock { key: i64::from_be_bytes(*key), is_pair, is_exclusive, is_shared, is_awaited })
        };
        Ok(self.read_catalog(HELD).await?.iter().filter_map(parse).collect())
    }

    /// Moves all of the locks to `next`, or none.
    pub async fn hand_locks_to(&mut self, next: &mut Self, locks: &[AdvisoryLock]) -> Result<(), LockMoveError> {
        for (moved, lock) in locks.iter().enumerate() {
            let outcome = self.hand_lock_to(next, lock).await;
            if let Err(LockMoveError::Blocked) = outcome {
                for lock in &locks[..moved] {
                    next.hand_lock_to(self, lock).await.map_err(|_| LockMoveError::Lost)?;
                }
            }
            outcome?;
        }
        Ok(())
    }

    async fn hand_lock_to(&mut self, next: &mut Self, lock: &AdvisoryLock) -> Result<(), LockMoveError> {
        if !lock.is_exclusive {
            next.repeat(&lock.call("lock_shared"), 1).await.map_err(|_| LockMoveError::Blocked)?;
            let shares = self.release_shares(lock).await?;
            return Ok(next.repeat(&lock.call("lock_shared"), shares.saturating_sub(1)).await?);
        }
        // The exclusive hold keeps others out meanwhile.
        let shares = if lock.is_shared { self.release_shares(lock).await? } else { 0 };
        let (next_pid, take) = (next.server.pid, lock.call("lock"));
        let (taken, released) = tokio::join!(next.repeat(&take, 1), self.release_for(next_pid, lock));
        let released = released?;
        if released == 0 {
            self.repeat(&lock.call("lock_shared"), shares).await?;
            return Err(LockMoveError::Blocked);
        }
        taken?;
        next.repeat(&take, released - 1).await?;
        Ok(next.repeat(&lock.call("lock_shared"), shares).await?)
    }

    /// Lets go of an exclusive lock once only this backend blocks `waiter`. Returns how often it was held, or zero if
    /// it still is.
    async fn release_for(&mut self, waiter: i32, lock: &AdvisoryLock) -> Result<u32, ScriptError> {
        let (is_next, began) = (format!("pg_blocking_pids({waiter}) = ARRAY[pg_backend_pid()]"), Instant::now());
        loop {
            let count = self.unlock_while(&is_next, &lock.call("unlock")).await?;
            if count > 0 || began.elapsed() > QUEUE_SEARCH {
                return Ok(count);
            }
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }

    async fn release_shares(&mut self, lock: &AdvisoryLock) -> Result<u32, ScriptError> {
        // The subquery names `count`, so that the server reads the locks anew for each unlock.
        let is_held = format!(
            "EXISTS (SELECT FROM (SELECT pg_lock_status() l, count OFFSET 0) locks WHERE (l).pid = pg_backend_pid() \
             AND ((l).locktype, (l).mode, (l).classid, (l).objid, (l).objsubid) = ('advisory', \
             'ShareLock', '{}', '{}', {}) \
             AND locks.count >= 0)",
            (lock.key >> 32) as u32,
            lock.key as u32,
            1 + u8::from(lock.is_pair)
        );
        self.unlock_while(&is_held, &lock.call("unlock_shared")).await
    }

    async fn unlock_while(&mut self, condition: &str, unlock: &str) -> Result<u32, ScriptError> {
        let sql = format!(
            "WITH RECURSIVE unlocks (count) AS (SELECT 0 UNION ALL SELECT count + 1 FROM unlocks \
             WHERE CASE WHEN count >= {CHECKED_UNLOCKS} THEN {unlock} WHEN {condition} THEN {unlock} END) \
             SELECT max(count) FROM unlocks"
        );
        let count = self.run_unhindered(&sql, LOCK_TIMEOUT).await?.concat();
        Ok(count.first_chunk().map_or(0, |count| u32::from_be_bytes(*count)))
    }

    async fn repeat(&mut self, call: &str, times: u32) -> Result<(), ScriptError> {
        if times > 0 {
            self.run_unhindered(&format!("SELECT count({call}) FROM generate_series(1, {times})"), LOCK_TIMEOUT)
                .await?;
        }
        Ok(())
    }
}
