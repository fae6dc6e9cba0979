//! Reads users' passwords from a database with `auth_query`, and bounds how often strangers can make it do so.

use std::{
    num::NonZeroUsize,
    sync::Arc,
    time::{Duration, Instant},
};

use lru::LruCache;
use parking_lot::Mutex;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{sleep, timeout},
};

use super::{Password, PasswordHashes};
use crate::{
    frontend::{Login, PoolEntry, User},
    text,
};

/// A lookup that finds nobody, or follows a wrong password, keeps one of this many turns for [`PENALTY`].
const TURNS: usize = 20;
const PENALTY: Duration = Duration::from_secs(1);
const TURN_TIMEOUT: Duration = Duration::from_secs(5);
const USERS_KEPT: NonZeroUsize = NonZeroUsize::new(10_000).expect("not zero");
const STRANGERS_KEPT: NonZeroUsize = NonZeroUsize::new(1000).expect("not zero");

#[derive(Debug, Clone)]
pub struct AuthQuery {
    /// The name of a pool in the config. If that is a pattern, the query runs in the client's database.
    pub pool: String,
    pub sql: String,
    /// The patterns of the databases whose clients it checks, or `None` for all.
    pub databases: Option<Vec<String>>,
    /// A name is looked up at most twice in this time.
    pub cache: Duration,
}

#[derive(Debug, thiserror::Error)]
pub enum LookupError {
    #[error("too many lookups have found nobody")]
    Throttled,
    #[error("the database of its pool does not exist")]
    NoDatabase,
    #[error("{0}")]
    Failed(String),
}

/// The place of the query in its user's list, the database if that matters, and the user's name.
type Key = (usize, String, String);
/// Logins of one name take turns with its lock, so they share a lookup.
type Slot = Arc<tokio::sync::Mutex<Answer>>;

#[derive(Default)]
struct Answer {
    /// This is `None` if there is no such user.
    hashes: Option<PasswordHashes>,
    /// When the last lookup but one began, and the last.
    read_at: [Option<Instant>; 2],
}

pub struct Lookups {
    /// Names that were never found are kept apart, so that a flood of them cannot push out a user.
    slots: Mutex<(LruCache<Key, Slot>, LruCache<Key, Slot>)>,
    turns: Arc<Semaphore>,
}

impl Default for Lookups {
    fn default() -> Self {
        let slots = Mutex::new((LruCache::sparse(USERS_KEPT), LruCache::sparse(STRANGERS_KEPT)));
        Self { slots, turns: Arc::new(Semaphore::new(TURNS)) }
    }
}

/// The query that applies to one login.
pub struct Lookup<'l> {
    login: &'l Login<'l>,
    query: &'l AuthQuery,
    pool: &'l PoolEntry,
    key: Key,
}

impl<'l> Lookup<'l> {
    pub fn of(login: &'l Login<'l>, user: &'l User, name: &str) -> Option<Self> {
        let database = login.arrival(name).database;
        let applies = |(_, query): &(usize, &AuthQuery)| {
            query.databases.as_ref().is_none_or(|patterns| patterns.iter().any(|each| text::matches(each, database)))
        };
        let (place, query) = user.rules.auth_queries.iter().enumerate().find(applies)?;
        let pool = login.directory.entry(&query.pool)?;
        let database = if pool.is_pattern() { database } else { &pool.database };
        let is_served = text::matches(&pool.database, database) && !(pool.is_pattern() && login.is_console);
        is_served.then(|| Self { login, query, pool, key: (place, database.to_owned(), name.to_owned()) })
    }

    pub fn is_in_clients_database(&self) -> bool {
        self.pool.is_pattern()
    }

    fn slot(&self) -> Slot {
        let (users, strangers) = &mut *self.login.directory.users.lookups.slots.lock();
        users.get(&self.key).unwrap_or_else(|| strangers.get_or_insert(self.key.clone(), Slot::default)).clone()
    }

    /// Returns the user's hashes if it exists, and whether they came from the cache.
    ///
    /// SCRAM cannot start again with another salt, so a stale answer fails a login. That is why only a name that is
    /// logging in often is served from the cache.
    pub async fn get(&self) -> Result<(Option<PasswordHashes>, bool), LookupError> {
        let (slot, asked_at) = (self.slot(), Instant::now());
        let mut answer = slot.lock().await;
        let [earlier, last] = answer.read_at;
        if last.is_some_and(|at| at >= asked_at) || earlier.is_some_and(|at| at.elapsed() < self.query.cache) {
            return Ok((answer.hashes.clone(), true));
        }
        let turns = self.login.directory.users.lookups.turns.clone();
        let turn = match answer.hashes {
            Some(_) => None,
            None => timeout(TURN_TIMEOUT, turns.acquire_owned()).await.map_err(|_| LookupError::Throttled)?.ok(),
        };
        let outcome = self.read(&mut answer).await;
        if answer.hashes.is_some() {
            let (users, strangers) = &mut *self.login.directory.users.lookups.slots.lock();
            strangers.pop(&self.key);
            users.put(self.key.clone(), slot.clone());
        } else {
            turn.into_iter().for_each(keep_for_penalty);
        }
        outcome.map(|()| (answer.hashes.clone(), false))
    }

    /// Passes the cache by, unless there have been too many failures. It never waits for a turn.
    pub async fn get_again(&self) -> Option<PasswordHashes> {
        keep_for_penalty(self.login.directory.users.lookups.turns.clone().try_acquire_owned().ok()?);
        let slot = self.slot();
        let mut answer = slot.lock().await;
        self.read(&mut answer).await.ok().and_then(|()| answer.hashes.clone())
    }

    async fn read(&self, answer: &mut Answer) -> Result<(), LookupError> {
        let ((_, database, name), began) = (&self.key, Instant::now());
        let (route, _claim) = self.login.directory.route_to(self.pool, database, None).map_err(|refusal| {
            if refusal.reason == "database" { LookupError::NoDatabase } else { LookupError::Failed(refusal.error.text) }
        })?;
        let row = route.protocol.look_up(&self.query.sql, name).await?;
        // A user whose password is missing, expired or damaged exists, and no password is right for it.
        let hashes = match row.map(|text| text.and_then(|text| Password::parse(&text).ok())) {
            None => None,
            Some(password) => Some(match answer.hashes.clone().filter(|known| known.password == password) {
                Some(known) => known,
                None => {
                    let salt = self.login.directory.users.salt_for(name.as_bytes());
                    let hashing = tokio::task::spawn_blocking(|| PasswordHashes::new(password, salt));
                    hashing.await.map_err(|error| LookupError::Failed(error.to_string()))?
                }
            }),
        };
        *answer = Answer { hashes, read_at: [answer.read_at[1], Some(began)] };
        Ok(())
    }
}

fn keep_for_penalty(turn: OwnedSemaphorePermit) {
    tokio::spawn(async move {
        sleep(PENALTY).await;
        drop(turn);
    });
}
