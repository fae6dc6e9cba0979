//! What a pool tells the audit trail: its backends, which client has used which lease, and each transaction.

use std::{
    hash::BuildHasher,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant, SystemTime},
};

use foldhash::{HashSet, quality::FixedState};
use parking_lot::Mutex;

use super::{Borrower, ConnectionInfo, Connector, Ending, Pool, PooledConnection, backends::Backends, ledger::SlotId};
use crate::{
    credentials::Credential,
    telemetry::{Audit, AuditEvent, AuditLine},
};

/// One open backend, as the trail knows it.
pub struct BackendRecord {
    audit: Audit,
    pool: Arc<str>,
    pub info: Arc<ConnectionInfo>,
    lease_id: Option<Arc<str>>,
    /// All backends of a pool that have the same lease and user have the same key. It is never zero.
    lease_key: u64,
}

/// What the trail has been told of one client.
#[derive(Default)]
pub struct ClientTrail {
    /// The key of the lease that it used last, which spares nearly every loan the lock.
    last_lease: AtomicU64,
    records_transactions: AtomicBool,
    details: Mutex<Details>,
    pub(super) ending: OnceLock<Ending>,
}

#[derive(Default)]
struct Details {
    /// The keys of the other leases that it has used.
    leases: HashSet<u64>,
    /// The backends that it holds. It has a second only while its session moves, and then runs no transaction.
    held: Vec<Arc<BackendRecord>>,
    /// When it got the last of them, until its next transaction has ended.
    lent_at: Option<Instant>,
}

impl BackendRecord {
    /// Records that the backend has been opened. `purpose` says what for.
    pub fn open<C: Connector>(
        pool: &Pool<C>,
        connection: &C::Connection,
        credential: &Credential,
        purpose: &str,
    ) -> Arc<Self> {
        let (audit, pool, info) = (&pool.audit, &pool.name, Arc::new(connection.info()));
        let lease_id = credential.lease_id.clone();
        let lease_key = FixedState::default().hash_one((pool, &info.login, &lease_id)) | 1;
        let record = Self { audit: audit.clone(), pool: pool.clone(), info, lease_id, lease_key };
        audit.record(AuditEvent::BackendOpened, |line| _ = record.describe(line).add("purpose", purpose));
        Arc::new(record)
    }

    pub fn close(&self, reason: &str) {
        self.audit.record(AuditEvent::BackendClosed, |line| _ = self.describe(line).add("reason", reason));
    }

    fn describe<'l>(&self, line: &'l mut AuditLine) -> &'l mut AuditLine {
        line.add("pool", &*self.pool).add("database_user", &self.info.login).add("lease_id", self.lease_id.as_deref());
        line.text("server", &self.info.server).add("backend_pid", self.info.pid)
    }
}

/// Records that the backend in `slot` is with its borrower, if it has one. Calling it again changes nothing.
#[inline]
pub fn note_loan<K: PooledConnection>(backends: &Backends<K>, slot: SlotId, now: Instant) {
    let Some(entry) = backends.get(slot) else { return };
    let Some(client) = entry.borrower().filter(|client| !client.is_leasepool()) else { return };
    if client.trail().last_lease.load(Relaxed) != entry.record.lease_key {
        note_lease(client, &entry.record, backends);
    }
    if entry.record.audit.records_transactions() {
        client.trail().records_transactions.store(true, Relaxed);
        let mut details = client.trail().details.lock();
        if !details.held.iter().any(|known| Arc::ptr_eq(known, &entry.record)) {
            details.held.push(entry.record.clone());
            details.lent_at = Some(now);
        }
    }
}

/// A line that is dropped is tried again at the client's next loan.
fn note_lease<K>(client: &Borrower, backend: &BackendRecord, backends: &Backends<K>) {
    let mut details = client.trail().details.lock();
    let is_known = details.leases.contains(&backend.lease_key);
    if !is_known && !backend.audit.record(AuditEvent::LeaseUsed, |line| _ = backend.describe(client.describe(line))) {
        return;
    }
    if let last @ 1.. = client.trail().last_lease.swap(backend.lease_key, Relaxed) {
        let leases = &mut details.leases;
        // A client may outlive any number of leases, so those that no backend has any more are forgotten.
        if leases.insert(last) && leases.len() > 2 * backends.len() + 8 {
            let live: HashSet<_> = backends.values().map(|entry| entry.record.lease_key).collect();
            leases.retain(|key| live.contains(key));
        }
    }
}

impl ClientTrail {
    #[inline]
    pub(super) fn records_transactions(&self) -> bool {
        self.records_transactions.load(Relaxed)
    }

    /// Records transactions that have just ended. Those of a pipeline may end together, and then have the same times.
    #[cold]
    pub(super) fn note_transactions(&self, client: &Borrower, count: u64, lasted: Duration, is_finished: bool) {
        let Details { held, lent_at, .. } = &mut *self.details.lock();
        let Some(backend) = held.first() else { return };
        // The request may have reached the server before the client's task noted its start, but not before the loan.
        let (lasted, ended) = (lent_at.take().map_or(lasted, |at| at.elapsed()), SystemTime::now());
        for _ in (0..count).take_while(|_| backend.audit.records_transactions()) {
            backend.audit.record(AuditEvent::Transaction, |line| {
                backend.describe(client.describe(line));
                line.time("began", ended - lasted).time("ended", ended).add("finished", is_finished);
            });
        }
    }

    /// Call it when the client gives a backend back.
    pub(super) fn note_return(&self, backend: &Arc<BackendRecord>) {
        let held = &mut self.details.lock().held;
        held.retain(|known| !Arc::ptr_eq(known, backend));
        self.records_transactions.store(!held.is_empty(), Relaxed);
    }
}
