//! Checks whether pools and budgets fit into their server.

use std::collections::{BTreeMap, HashMap};

use super::report::Report;
use crate::{
    config::PoolConfig,
    credentials::Conninfo,
    net::Endpoint,
    pool::{Connector, PooledConnection},
    postgres::PgConnector,
};

/// What each server has room for, and what is asked of it.
#[derive(Default)]
pub struct Capacity(HashMap<Endpoint, Server>);

#[derive(Default)]
struct Server {
    usable: usize,
    max_connections: usize,
    /// The connections that each budget wants, and each pool that has no budget.
    wanted: BTreeMap<String, usize>,
}

impl Capacity {
    /// `room` is how many connections the server takes from ordinary users, and its `max_connections`.
    pub fn add(&mut self, pool: &PoolConfig, conninfo: &Conninfo, server: Endpoint, room: (usize, usize)) {
        let size =
            conninfo.pool_size().filter(|_| pool.settings.size_from_secret).unwrap_or(pool.settings.limits.max_size);
        let server = self.0.entry(server).or_default();
        (server.usable, server.max_connections) = room;
        server.wanted.extend([pool.settings.budget.as_ref().map_or((format!("pool {}", pool.name), size), |budget| {
            (format!("budget {}", budget.name), budget.connections)
        })]);
    }

    /// Asks a PostgreSQL pool's server for its room, and checks the pool's budget.
    pub async fn measure(&mut self, pool: &PoolConfig, conninfo: &Conninfo, report: &mut Report) {
        let (connector, budget) = (PgConnector::new(pool.profile.clone()), pool.settings.budget.as_ref());
        let step = format!("pool {}: {}", pool.name, if budget.is_some() { "budget" } else { "size" });
        let opened = match budget {
            Some(budget) => connector.connect_control(conninfo, budget).await,
            None => connector.connect(conninfo).await,
        };
        let mut backend = match opened {
            Ok(backend) => backend,
            Err(error) => {
                return report.fail(&step, error, "check `budget.database`, and that the user may connect to it");
            }
        };
        match backend.server_capacity().await {
            Ok(room) => self.add(pool, conninfo, backend.info().server, room),
            Err(error) => report.warn(&step, error, "let the user read max_connections"),
        }
        if let Some(budget) = budget {
            let (given, claims) = (budget.connections, backend.exchange_claims(&budget.name, None, None).await);
            match claims
                .map(|claims| (claims.len(), claims.iter().map(|claim| claim.budget).find(|other| *other != given)))
            {
                Err(error) => report.fail(&step, error, "let the user read pg_locks"),
                Ok((_, Some(other))) => report.warn(
                    &step,
                    format!("a member gives {other} connections and this file {given}, and the smallest holds"),
                    "give every member the same number",
                ),
                Ok((members, None)) if members >= given / 2 => report.warn(
                    &step,
                    format!("{members} members leave no room for another in {given} connections"),
                    "raise `budget.connections` to at least twice the number of members",
                ),
                Ok((members, None)) => report.ok(&step, format!("{given} connections, and {members} members now")),
            }
        }
        backend.close().await;
    }

    pub fn report(&self, report: &mut Report) {
        for (endpoint, Server { usable, max_connections, wanted }) in &self.0 {
            let parts: Vec<_> = wanted.iter().map(|(name, size)| format!("{name}: {size}")).collect();
            let (step, total) = (format!("server {endpoint}"), wanted.values().sum::<usize>());
            let found = format!(
                "up to {total} connections ({}) of the {usable} that max_connections = {max_connections} leaves to ordinary roles",
                parts.join(", ")
            );
            if total <= *usable {
                report.ok(&step, found);
            } else {
                report.warn(&step, found, "lower `max_size` or `budget.connections`, or raise max_connections");
            }
        }
    }
}
