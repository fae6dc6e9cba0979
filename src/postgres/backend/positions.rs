//! Reads how far a primary has written its WAL, and how far a standby has replayed it.

use super::{Backend, PgConnector, ScriptError, maintenance::BEGIN};
use crate::{
    frontend::fingerprint,
    postgres::wire::Violation,
    replicas::{Position, PrimaryReading, ReadError, ReplicaReading, Replicated, ServerFacts},
};

const SETTINGS: &str = "SELECT reset_val FROM pg_catalog.pg_settings WHERE name OPERATOR(pg_catalog.=) ANY \
    ('{default_transaction_isolation,wal_block_size,wal_segment_size}') ORDER BY name";
/// The time of the last reset of the statistics changes in a crash, which the postmaster outlives.
const IDENTITY: &str = "SELECT pg_catalog.current_database(), \
    pg_catalog.timestamptz_send(pg_catalog.pg_postmaster_start_time()), \
    pg_catalog.timestamptz_send(pg_catalog.pg_stat_get_bgwriter_stat_reset_time())";
const CLUSTER: &str = "SELECT system_identifier FROM pg_catalog.pg_control_system()";
/// The snapshot is taken before the positions are read.
const OF_PRIMARY: &str = "SELECT pg_catalog.txid_current_snapshot(), pg_catalog.pg_current_wal_insert_lsn(), \
    pg_catalog.pg_current_wal_flush_lsn()";
/// A quiet server may leave the end of its WAL unflushed for 15 s, even from the middle of a record. No standby could
/// reach its position meanwhile. This empty commit makes the WAL writer flush it all, and waits for nothing.
const URGE_FLUSH: &str = "SELECT pg_catalog.txid_current()";
const OF_STANDBY: &str = "SELECT CASE WHEN pg_catalog.pg_is_in_recovery() THEN pg_catalog.pg_last_wal_replay_lsn() END";
/// The sizes of the header of a WAL page, and of that of a segment's first page.
const PAGE_HEADER: u64 = 24;
const SEGMENT_HEADER: u64 = 40;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Lsn(u64);

#[derive(Debug, Clone, Copy)]
pub struct Facts {
    server: ServerFacts,
    page_bytes: u64,
    segment_bytes: u64,
}

#[derive(Default)]
pub struct Memory {
    /// The server, its snapshot, and the insert position when that snapshot was first seen.
    last_commit: Option<(u64, Vec<u8>, Lsn)>,
    /// The flush position at the last reading, and at the last [`URGE_FLUSH`].
    flushed: Option<Lsn>,
    urged_at: Option<Lsn>,
}

impl Memory {
    /// The insert position would always do, but WAL that is no commit, such as a hint, is not flushed at once. So the
    /// position is kept for as long as no transaction ends.
    fn end_of_last_commit(&mut self, server: u64, snapshot: &[u8], inserted: Lsn) -> Lsn {
        self.last_commit.take_if(|last| (last.0, &last.1[..]) != (server, snapshot) || last.2 > inserted);
        self.last_commit.get_or_insert_with(|| (server, snapshot.to_vec(), inserted)).2
    }
}

impl Position for Lsn {
    fn includes(&self, other: &Self) -> bool {
        self >= other
    }

    fn is_ahead_of(&self, primary: &Self) -> bool {
        self > primary
    }
}

impl Facts {
    /// The insert position lies behind the header of a new page, where the record before it ends ahead of that.
    fn end_of_last_record(&self, Lsn(insert): Lsn) -> Lsn {
        let (in_page, in_segment) = (insert % self.page_bytes.max(1), insert % self.segment_bytes.max(1));
        Lsn(insert - if in_segment <= SEGMENT_HEADER || in_page <= PAGE_HEADER { in_page } else { 0 })
    }
}

fn lsn(value: &Option<Vec<u8>>) -> Option<Lsn> {
    Some(Lsn(u64::from_be_bytes(value.as_deref()?.try_into().ok()?)))
}

fn digest<'a>(values: impl IntoIterator<Item = &'a Option<Vec<u8>>>) -> u64 {
    fingerprint(values.into_iter().map(|value| value.as_deref().unwrap_or_default())) as u64
}

impl From<ScriptError> for ReadError {
    fn from(error: ScriptError) -> Self {
        Self { text: error.to_pg_error().text, is_broken: matches!(error, ScriptError::Broken(_)) }
    }
}

impl Backend {
    async fn values(&mut self, sql: &str) -> Result<Vec<Option<Vec<u8>>>, ScriptError> {
        self.run_for_columns(3, |script| [BEGIN, sql, "COMMIT"].iter().for_each(|sql| script.run(sql))).await
    }

    /// Asks the server only the first time.
    pub(super) async fn facts(&mut self) -> Result<Facts, ScriptError> {
        if let Some(facts) = self.facts {
            return Ok(facts);
        }
        let (settings, identity) = (self.values(SETTINGS).await?, self.values(IDENTITY).await?);
        let cluster = match self.values(CLUSTER).await {
            Err(error) if error.is_forbidden() => Vec::new(),
            outcome => outcome?,
        };
        let number = |index: usize| str::from_utf8(settings.get(index)?.as_deref()?).ok()?.parse().ok();
        let ([Some(page_bytes), Some(segment_bytes)], [database, started_at, reset_at]) =
            ([1, 2].map(number), &identity[..])
        else {
            return Err(Violation("the server has not said how it writes its WAL").into());
        };
        // A reset of a primary's statistics must not look like a failover.
        let instance = digest([started_at].into_iter().chain(self.server.is_replica.then_some(reset_at)));
        let is_serializable = settings[0].as_deref() == Some(b"serializable");
        let server = ServerFacts { cluster: digest(cluster.iter().chain([database])), instance, is_serializable };
        Ok(*self.facts.insert(Facts { server, page_bytes, segment_bytes }))
    }
}

impl Replicated for PgConnector {
    type Position = Lsn;
    type Memory = Memory;

    async fn read_primary(backend: &mut Backend, memory: &mut Memory) -> Result<PrimaryReading<Lsn>, ReadError> {
        let (facts, values) = (backend.facts().await?, backend.values(OF_PRIMARY).await?);
        let (Some(Some(snapshot)), [Some(inserted), Some(flushed)]) =
            (values.first(), [1, 2].map(|index| values.get(index).and_then(lsn)))
        else {
            return Err(ScriptError::from(Violation("the server has not given its WAL positions")).into());
        };
        let (server, inserted) = (facts.server, facts.end_of_last_record(inserted));
        let ends_by = memory.end_of_last_commit(server.instance, snapshot, inserted);
        let may_split_record = flushed < inserted && flushed.0.is_multiple_of(facts.page_bytes);
        let is_stuck = memory.flushed.replace(flushed) == Some(flushed) && flushed < ends_by;
        if (may_split_record || is_stuck) && memory.urged_at.replace(flushed) != Some(flushed) {
            backend.values(URGE_FLUSH).await?;
        }
        // A standby can show a commit that is flushed before the primary does.
        Ok(PrimaryReading { server, shipped: ends_by.min(flushed), latest: ends_by.max(flushed) })
    }

    async fn read_replica(backend: &mut Backend) -> Result<ReplicaReading<Lsn>, ReadError> {
        let (server, values) = (backend.facts().await?.server, backend.values(OF_STANDBY).await?);
        Ok(ReplicaReading { server, replayed: values.first().and_then(lsn) })
    }

    fn server_of(backend: &Backend) -> ServerFacts {
        backend.facts.map(|facts| facts.server).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_header_is_not_counted_as_wal_to_replay() {
        let (page, segment) = (8192, 16 << 20);
        let facts = Facts { server: ServerFacts::default(), page_bytes: page, segment_bytes: segment };
        let ends = [segment + 40, segment + 48, segment + page + 24, segment + page + 40];
        let ends = ends.map(|insert| facts.end_of_last_record(Lsn(insert)).0);
        assert_eq!(ends, [segment, segment + 48, segment + page, segment + page + 40]);
    }
}
