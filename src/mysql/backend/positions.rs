//! Reads which transactions a primary has committed, and which of them a replica has applied.

use super::{Backend, MyConnector, QueryError, query::select};
use crate::{
    frontend::fingerprint,
    mysql::state::{Gtids, Product, Value, is_on, variables},
    replicas::{PrimaryReading, ReadError, ReplicaReading, Replicated, ServerFacts},
};

impl From<QueryError> for ReadError {
    fn from(error: QueryError) -> Self {
        Self { text: error.to_string(), is_broken: matches!(error, QueryError::Broken(_)) }
    }
}

fn unusable(text: &str) -> ReadError {
    ReadError { text: text.to_owned(), is_broken: false }
}

impl Backend {
    /// Asks the server only the first time.
    pub(super) async fn facts(&mut self) -> Result<ServerFacts, QueryError> {
        if let Some(facts) = self.facts {
            return Ok(facts);
        }
        let row = self.query(&select(["@@GLOBAL.server_id", "@@GLOBAL.hostname", "@@GLOBAL.port"])).await?.into_row();
        let level = self.defaults.values.get(variables::OF_TRANSACTIONS[0]).and_then(Option::as_deref);
        Ok(*self.facts.insert(ServerFacts {
            cluster: fingerprint([self.database.as_bytes(), &[self.is_mariadb().into()]]) as u64,
            instance: fingerprint(row.iter().flatten().map(|value| &**value)) as u64,
            is_serializable: level == Some(b"SERIALIZABLE"),
        }))
    }

    fn is_mariadb(&self) -> bool {
        self.defaults.product != Product::MySql
    }

    /// Returns the transactions that these values list between them.
    fn gtids(&self, values: &[Value]) -> Result<Gtids, ReadError> {
        let lists: Vec<_> = values.iter().flatten().map(|list| String::from_utf8_lossy(list)).collect();
        let parse = if self.is_mariadb() { Gtids::of_mariadb } else { Gtids::of_mysql };
        parse(&lists.join(",")).ok_or_else(|| unusable("its GTIDs cannot be read"))
    }
}

impl Replicated for MyConnector {
    type Position = Gtids;
    type Memory = ();

    async fn read_primary(backend: &mut Backend, (): &mut ()) -> Result<PrimaryReading<Gtids>, ReadError> {
        // A commit can be seen while MySQL still lists it as owned. So that list is read first.
        let (asked, needed) = match backend.is_mariadb() {
            true => (["@@GLOBAL.log_bin", "''", "@@GLOBAL.gtid_binlog_pos"], "replicas need log_bin on the primary"),
            false => (
                ["@@GLOBAL.log_bin AND @@GLOBAL.gtid_mode = 'ON'", "@@GLOBAL.gtid_owned", "@@GLOBAL.gtid_executed"],
                "replicas need log_bin and gtid_mode = ON on the primary",
            ),
        };
        let (server, row) = (backend.facts().await?, backend.query(&select(asked)).await?.into_row());
        match &row[..] {
            [has_gtids, lists @ ..] if is_on(has_gtids) && lists.len() == 2 => {
                Ok(PrimaryReading { server, shipped: backend.gtids(&lists[1..])?, latest: backend.gtids(lists)? })
            }
            _ => Err(unusable(needed)),
        }
    }

    async fn read_replica(backend: &mut Backend) -> Result<ReplicaReading<Gtids>, ReadError> {
        let applied = if backend.is_mariadb() { "@@GLOBAL.gtid_slave_pos" } else { "@@GLOBAL.gtid_executed" };
        let server = backend.facts().await?;
        match &backend.query(&select(["@@GLOBAL.read_only", applied])).await?.into_row()[..] {
            [read_only, list @ ..] if is_on(read_only) => {
                Ok(ReplicaReading { server, replayed: Some(backend.gtids(list)?) })
            }
            _ => Ok(ReplicaReading { server, replayed: None }),
        }
    }

    fn server_of(backend: &Backend) -> ServerFacts {
        backend.facts.unwrap_or_default()
    }
}
