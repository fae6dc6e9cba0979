//! What operators are shown of a broker's generations and rotations. It holds no secret.

use std::{collections::VecDeque, sync::Arc, time::Instant};

const MAX_GONE_RECORDS: usize = 16;

/// One generation, as the console and the status page show it.
#[derive(Debug, Clone)]
pub struct GenerationRecord {
    pub number: u64,
    pub user: String,
    /// Vault's id of its lease, until the generation is gone.
    pub lease_id: Option<Arc<str>>,
    pub state: &'static str,
    pub fetched_at: Instant,
    pub current_at: Option<Instant>,
    pub draining_at: Option<Instant>,
    /// When it expired, or was found to be revoked or withdrawn. It may be gone only much later, if Vault is down.
    pub ended_at: Option<Instant>,
    pub gone_at: Option<Instant>,
    /// When its lease or token ends, unless that is renewed.
    pub expires_at: Option<Instant>,
    /// When a successor is due. It is `None` if the generation is out of service, or no rotation is planned.
    pub rotates_at: Option<Instant>,
    /// The time beyond which no renewal keeps its lease, once that is known.
    pub hard_end_at: Option<Instant>,
    pub connections: usize,
}

/// What lies ahead for the leases in service. With a lease for each connection, it has the earliest of each time.
#[derive(Debug, Clone, Copy)]
pub struct LeaseSchedule {
    pub rotates_at: Option<Instant>,
    pub hard_end_at: Option<Instant>,
}

/// Numbers the generations from 1, and keeps the records of the last few that are gone.
#[derive(Debug, Default)]
pub struct GenerationHistory {
    last_number: u64,
    gone: VecDeque<GenerationRecord>,
}

impl GenerationHistory {
    pub fn next_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    pub fn push_gone(&mut self, record: GenerationRecord, now: Instant) {
        if self.gone.len() == MAX_GONE_RECORDS {
            self.gone.pop_front();
        }
        let (gone_at, expires_at, rotates_at, hard_end_at) = (Some(now), None, None, None);
        self.gone.push_back(GenerationRecord { state: "gone", gone_at, expires_at, rotates_at, hard_end_at, ..record });
    }

    /// Returns the kept records together with `present`, oldest first.
    pub fn merged_with(&self, present: impl Iterator<Item = GenerationRecord>) -> Vec<GenerationRecord> {
        let mut records: Vec<_> = self.gone.iter().cloned().chain(present).collect();
        records.sort_by_key(|record| record.number);
        records
    }
}

/// The reasons for the rotations that the broker has yet to log and count.
#[derive(Debug, Default)]
pub struct Rotations {
    /// Why a current generation left service before it had a successor. The next successor is counted under this.
    pending: Option<&'static str>,
    completed: Vec<&'static str>,
}

impl Rotations {
    /// A current generation left service, and has no successor yet.
    pub fn begin(&mut self, reason: &'static str) {
        self.pending = Some(reason);
    }

    /// A candidate became current. `reason` is why its predecessor was replaced, if it has one.
    pub fn handle_successor(&mut self, reason: Option<&'static str>) {
        self.completed.extend(self.pending.take().or(reason));
    }

    pub fn handle_new_password(&mut self) {
        self.completed.push("changed");
    }

    pub fn pop(&mut self) -> Option<&'static str> {
        self.completed.pop()
    }
}
