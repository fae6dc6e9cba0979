//! The tasks that move a pool's connections from one server to another.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::time::sleep;
use tracing::warn;

use super::{CloseReason, Connector, Pool, State, ledger::Slot};
use crate::{credentials::Conninfo, net::Endpoint};

const REBALANCE_INTERVAL: Duration = Duration::from_secs(2);
const LOOKOUT_INTERVAL: Duration = Duration::from_millis(500);
/// Longer than a server that answers its audits is ever quiet.
const SUSPICIOUS_SILENCE: Duration = Duration::from_millis(1250);

impl<C: Connector> Pool<C> {
    pub(super) async fn rebalance(self: Arc<Self>) {
        loop {
            sleep(REBALANCE_INTERVAL).await;
            let Some((conninfo, placed)) = self.state.lock().placement(Slot::is_open) else { continue };
            for server in self.connector.rebalance(&conninfo, &placed).await {
                self.update(|state, _| {
                    let is_there =
                        |slot| state.entries.get(slot).is_some_and(|entry| entry.description.server == server);
                    state.ledger.handle_doom_one(CloseReason::Rebalanced, is_there);
                });
            }
        }
    }

    /// A primary that has lost power sends no EOF. Its connections would fill the pool until TCP gives up on them.
    pub(super) async fn look_out_for_successor(self: Arc<Self>) {
        loop {
            sleep(LOOKOUT_INTERVAL).await;
            let (placement, silent) = {
                let state = self.state.lock();
                (state.placement(|slot| !slot.is_gone), state.silent_servers())
            };
            let Some((conninfo, placed)) = placement.filter(|_| !silent.is_empty()) else { continue };
            let is_alone = placed.iter().all(|server| silent.contains(server));
            if !self.connector.is_superseded(&conninfo, &silent, is_alone).await {
                continue;
            }
            self.update(|state, _| {
                let gone: Vec<_> =
                    state.silent_servers().into_iter().filter(|server| silent.contains(server)).collect();
                gone.iter().for_each(
                    |server| warn!(pool = self.name(), %server, "leaving a silent server for the new primary"),
                );
                if !gone.is_empty() {
                    state.outdate_control();
                }
                for (slot, entry) in state.entries.iter().filter(|(_, at)| gone.contains(&at.description.server)) {
                    entry.given_up.cancel();
                    state.ledger.handle_server_gone(slot);
                }
            });
        }
    }
}

impl<C: Connector> State<C> {
    /// The newest credentials among the slots that count, and the server of each.
    fn placement(&self, counts: impl Fn(&Slot) -> bool) -> Option<(Conninfo, Vec<Endpoint>)> {
        let entries = self.entries.iter().filter(|(slot, _)| counts(&self.ledger.slots()[*slot]));
        let entries: Vec<_> = entries.map(|(_, entry)| entry).collect();
        let newest = entries.iter().max_by_key(|entry| entry.id)?;
        Some((newest.grant.conninfo().clone(), entries.iter().map(|entry| entry.description.server.clone()).collect()))
    }

    fn silent_servers(&self) -> Vec<Endpoint> {
        let (mut is_heard, now) = (HashMap::<_, bool>::new(), Instant::now());
        for (slot, entry) in self.entries.iter().map(|(slot, entry)| (&self.ledger.slots()[slot], entry)) {
            *is_heard.entry(&entry.description.server).or_default() |=
                slot.is_gone || now < slot.verified_at + SUSPICIOUS_SILENCE;
        }
        is_heard.into_iter().filter(|(_, is_heard)| !is_heard).map(|(server, _)| server.clone()).collect()
    }
}
