//! The connections that a pool has open, each with its credential and its borrower.

use std::{sync::Arc, time::Instant};

use slotmap::SecondaryMap;
use tokio_util::sync::CancellationToken;

use super::{Borrower, ConnectionInfo, PooledConnection, Signal, audit::BackendRecord, ledger::SlotId};
use crate::credentials::{Credential, Validity};

/// The ledger knows each of them by the same [`SlotId`].
pub type Backends<K> = SecondaryMap<SlotId, Entry<K>>;

pub struct Entry<K> {
    /// Grows with each connection that the pool opens.
    pub id: u64,
    pub info: Arc<ConnectionInfo>,
    pub credential: Credential,
    pub record: Arc<BackendRecord>,
    /// Cancelled when the server is gone, so that no task waits for its answer.
    pub abandoned: CancellationToken,
    /// What keeps its borrower on a lease that is draining, once that borrower has been warned.
    pub lease_warning: Option<&'static str>,
    place: Place<K>,
    /// How many bytes the borrower had been sent, and when that count was first seen.
    streamed: (u64, Instant),
}

/// Who has the connection.
enum Place<K> {
    Pool(Box<K>),
    Borrower(Arc<Borrower>),
    /// One of the pool's tasks is maintaining or closing it.
    Task,
}

impl<K: PooledConnection> Entry<K> {
    pub fn new(id: u64, connection: K, credential: Credential, record: Arc<BackendRecord>, now: Instant) -> Self {
        let (info, abandoned) = (record.info.clone(), CancellationToken::new());
        Self {
            id,
            info,
            credential,
            record,
            abandoned,
            lease_warning: None,
            place: Place::Pool(Box::new(connection)),
            streamed: (0, now),
        }
    }

    pub fn validity(&self) -> Validity {
        let mut validity = self.credential.validity();
        let intervals = validity.role_check_interval.into_iter().chain(self.info.role_check_interval);
        validity.role_check_interval = intervals.min();
        validity
    }

    /// Returns the connection if the pool has it.
    pub fn connection(&self) -> Option<&K> {
        if let Place::Pool(connection) = &self.place { Some(connection) } else { None }
    }

    pub fn borrower(&self) -> Option<&Arc<Borrower>> {
        if let Place::Borrower(borrower) = &self.place { Some(borrower) } else { None }
    }

    pub fn signal_borrower(&self, signal: Signal) {
        self.borrower().inspect(|borrower| borrower.signals.send(signal));
    }

    /// Takes the connection for a borrower, or with `None` for one of the pool's tasks.
    pub fn take(&mut self, borrower: Option<Arc<Borrower>>) -> Option<Box<K>> {
        match std::mem::replace(&mut self.place, borrower.map_or(Place::Task, Place::Borrower)) {
            Place::Pool(connection) => return Some(connection),
            elsewhere => self.place = elsewhere,
        }
        None
    }

    /// Returns the borrower that had the connection, if one did.
    pub fn put_back(&mut self, connection: Box<K>) -> Option<Arc<Borrower>> {
        let before = std::mem::replace(&mut self.place, Place::Pool(connection));
        if let Place::Borrower(borrower) = before { Some(borrower) } else { None }
    }

    /// Returns when bytes were last seen flowing to a borrower. It is only as exact as the calls are frequent.
    pub fn last_streamed(&mut self, now: Instant) -> Instant {
        let sent = self.borrower().map(|borrower| borrower.bytes_sent());
        if let Some(sent) = sent.filter(|sent| *sent != self.streamed.0) {
            self.streamed = (sent, now);
        }
        self.streamed.1
    }
}
