//! The task that reads the positions of a primary and its replicas, on connections that it borrows from their pools.
//!
//! Each round asks the primary, and then the replicas. A replica that is slow to answer holds up no other.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::{
    sync::mpsc,
    time::{sleep, timeout},
};
use tracing::{info, warn};

use super::{Fallback, MAX_REPLICAS, ReadError, Replicas, Replicated, pace::BRISK, set::reason_for};
use crate::{
    clock,
    pool::{Borrower, CHECK_TIMEOUT, CloseReason, Pool, PoolHandle, Successor},
};

/// How long a check waits for a connection of a replica that is fully used, before one more is opened for it.
const REPLICA_PATIENCE: Duration = Duration::from_secs(1);
/// A server whose reading has failed is asked again after this.
const RETRY: Duration = Duration::from_millis(250);

/// What the monitor keeps about one replica.
#[derive(Clone, Copy, Default)]
struct Watch {
    is_being_read: bool,
    retry_at: Option<Instant>,
    /// What the log last said about it. `Some(None)` is that it serves reads.
    logged: Option<Option<Fallback>>,
}

impl<C: Replicated> Replicas<C> {
    /// Runs until the primary's pool has stopped, and then stops the replicas' pools. Spawn it on the relay runtime.
    pub async fn run(self: Arc<Self>) {
        tokio::select! {
            () = self.primary.finished() => {}
            () = self.watch() => {}
        }
        self.all().for_each(|pool| pool.stop());
    }

    async fn watch(&self) {
        let (mut watches, mut readings) = ([Watch::default(); MAX_REPLICAS], FuturesUnordered::new());
        let (rounds, mut finished_rounds) = mpsc::channel(1);
        let mut primary = std::pin::pin!(self.watch_primary(rounds));
        loop {
            tokio::select! {
                () = &mut primary => return,
                Some(()) = finished_rounds.recv() => {
                    let now = Instant::now();
                    // A replica's backends take some of their defaults from the primary's.
                    let may_read = self.router.lock().has_read_primary();
                    for (index, pool) in self.active().filter(|_| may_read) {
                        let watch = &mut watches[index];
                        let is_shunned = self.router.lock().replicas().get(index).is_none_or(|it| it.is_shunned(now));
                        if !(watch.is_being_read || is_shunned || pool.is_paused() || watch.retry_at > Some(now)) {
                            watch.is_being_read = true;
                            readings.push(async move { (index, self.read_replica(index, pool).await) });
                        }
                    }
                }
                Some((index, has_worked)) = readings.next() => {
                    watches[index].is_being_read = false;
                    watches[index].retry_at = (!has_worked).then(|| Instant::now() + RETRY);
                }
            }
            self.log_changes(&mut watches);
            self.progressed.notify_waiters();
        }
    }

    /// Reads the primary again and again, and tells of each time through `rounds`.
    async fn watch_primary(&self, rounds: mpsc::Sender<()>) {
        let (borrower, mut memory) = (Arc::new(Borrower::of_leasepool("leasepool replicas")), C::Memory::default());
        loop {
            if self.should_read() {
                let has_worked = self.read_primary(&borrower, &mut memory).await;
                rounds.try_send(()).ok();
                if !has_worked {
                    sleep(RETRY).await;
                }
            }
            let pause = async {
                sleep(BRISK).await;
                let pause = self.router.lock().plan(self.primary.may_empty(), Instant::now());
                if pause.is_none() {
                    *self.first_look.lock() = Some(None);
                }
                let end = pause.map(|pause| Instant::now() + pause.saturating_sub(BRISK));
                tokio::select! {
                    () = clock::sleep_until(end) => {}
                    () = self.wake.notified() => {}
                }
            };
            tokio::select! {
                () = pause => {}
                () = self.hurry.notified() => {}
            }
        }
    }

    /// A pool that has emptied itself, as for a DROP DATABASE, is left so until a client comes.
    fn should_read(&self) -> bool {
        !self.router.lock().replicas().is_empty() && self.primary.load().is_some() && !self.primary.is_vacant()
    }

    /// Returns whether that has worked.
    async fn read_primary(&self, borrower: &Arc<Borrower>, memory: &mut C::Memory) -> bool {
        let patience = self.router.lock().rules.max_lag / 3;
        let (began, outcome) = match self.primary.acquire_for_check(borrower, patience).await {
            Err(error) => (Instant::now(), Err(error.to_string())),
            Ok((mut loan, overlap)) => {
                // Clients that use only replicas would never look for changes in stored code.
                let warmed = self.primary.warm_up(&mut loan).await.map_err(|text| ReadError { text, is_broken: true });
                let began = Instant::now();
                let outcome = match warmed {
                    Ok(()) => in_time(C::read_primary(&mut loan, memory)).await,
                    Err(error) => Err(error),
                };
                (began, give_back((loan, overlap), outcome))
            }
        };
        let (mut router, has_worked) = (self.router.lock(), outcome.is_ok());
        router.handle_primary(outcome, began);
        has_worked
    }

    /// Returns whether that has worked.
    async fn read_replica(&self, index: usize, pool: &Arc<Pool<C>>) -> bool {
        let (borrower, asked) = (Arc::new(Borrower::of_leasepool("leasepool replicas")), pool.credentials());
        let lent = timeout(REPLICA_PATIENCE + CHECK_TIMEOUT, pool.acquire_for_check(&borrower, REPLICA_PATIENCE)).await;
        let outcome = match lent {
            Err(_) => Err((Fallback::Unreachable, "it has not answered a login in time".to_owned())),
            Ok(Err(error)) => Err((reason_for(pool, &error), error.to_string())),
            Ok(Ok((mut loan, overlap))) => {
                let outcome = in_time(C::read_replica(&mut loan)).await;
                give_back((loan, overlap), outcome).map_err(|text| (Fallback::Unreachable, text))
            }
        };
        match outcome {
            // A reload has put another server in its place.
            _ if !Arc::ptr_eq(&asked, &pool.credentials()) => {}
            Ok(reading) => {
                if self.router.lock().handle_replica(index, reading, Instant::now()) {
                    pool.reconnect();
                }
            }
            Err((Fallback::Full | Fallback::Paused, _)) => return false,
            Err((reason, text)) => {
                self.router.lock().handle_failure(index, reason, text);
                pool.turn_away_waiters();
                return false;
            }
        }
        true
    }

    fn log_changes(&self, watches: &mut [Watch]) {
        let (router, now, pool) = (self.router.lock(), Instant::now(), self.primary.name());
        for ((standing, watch), own) in router.replicas().iter().zip(watches).zip(&self.pools) {
            let (trouble, replica) = (router.trouble(standing, now), own.get().map(|own| own.name()));
            let reason = trouble.map(|(reason, _)| reason);
            let is_passing = reason == Some(Fallback::Unchecked) && router.primary_error().is_none();
            match trouble {
                _ if is_passing || watch.logged.replace(reason) == Some(reason) => {}
                None => info!(pool, replica, "a replica serves reads"),
                Some((reason, detail)) => {
                    warn!(pool, replica, reason = reason.label(), detail, "a replica is left out")
                }
            }
        }
    }
}

pub(super) async fn in_time<T>(reading: impl Future<Output = Result<T, ReadError>>) -> Result<T, ReadError> {
    let late = || ReadError { text: "it has not answered in time".into(), is_broken: true };
    timeout(CHECK_TIMEOUT, reading).await.unwrap_or_else(|_| Err(late()))
}

fn give_back<C: Replicated, T>((loan, overlap): Successor<'_, C>, outcome: Result<T, ReadError>) -> Result<T, String> {
    match &outcome {
        Err(error) if error.is_broken => loan.discard(CloseReason::Broken),
        _ => Pool::end_check((loan, overlap)),
    }
    outcome.map_err(|error| error.text)
}
