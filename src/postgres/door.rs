//! Accepts connections, and gives each a task that logs it in and then relays for it.

use std::{sync::Arc, time::Duration};

use tokio::time::timeout;
use tracing::{debug, warn};

use super::{
    Route,
    link::Link,
    login::{self, Admitted},
    registry::{Membership, Registry},
    relay::{End, Relay},
    replication,
    tracker::Client,
    wire::{Complaint, sqlstate},
};
use crate::{
    net::{Listener, Peer, Stream},
    telemetry::Scrape,
};

/// Accepting fails at once for as long as descriptors are short.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DoorRules {
    pub max_clients: usize,
    pub login_timeout: Duration,
}

pub struct Door {
    pub routes: Vec<Arc<Route>>,
    pub(super) rules: DoorRules,
    pub(super) registry: Arc<Registry>,
}

struct LoggedIn {
    route: Arc<Route>,
    membership: Membership,
    link: Link,
    client: Client,
}

impl Door {
    pub fn new(routes: Vec<Arc<Route>>, rules: DoorRules) -> Arc<Self> {
        Arc::new(Self { routes, rules, registry: Arc::default() })
    }

    pub async fn accept_from(self: Arc<Self>, listener: Listener) {
        let mut is_failing = false;
        loop {
            match listener.accept().await {
                Ok((stream, peer)) => {
                    is_failing = false;
                    tokio::spawn(serve(Box::pin(self.clone().log_in(stream, peer)), peer));
                }
                Err(error) => {
                    if !std::mem::replace(&mut is_failing, true) {
                        warn!(%error, "cannot accept a client");
                    }
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                }
            }
        }
    }

    async fn log_in(self: Arc<Self>, stream: Stream, peer: Peer) -> Option<Box<LoggedIn>> {
        let mut link = Link::new(stream);
        match self.let_in(&mut link).await {
            Ok(Some((Admitted { route, membership, .. }, client))) => {
                return Some(Box::new(LoggedIn { route, membership, link, client }));
            }
            Ok(None) => {}
            Err(complaint) => {
                debug!(%peer, error = complaint.text, "login failed");
                complaint.write_fatal(&mut link.outbox);
            }
        }
        link.hang_up().await;
        None
    }

    /// `None` if the connection has already done all that it came for.
    async fn let_in(&self, link: &mut Link) -> Result<Option<(Admitted, Client)>, Complaint> {
        let late = |_| Complaint::new(sqlstate::QUERY_CANCELED, "the login took longer than login_timeout");
        let Some(mut admitted) = timeout(self.rules.login_timeout, login::admit(self, link)).await.map_err(late)??
        else {
            return Ok(None);
        };
        if let Some(kind) = &admitted.startup.replication {
            return replication::serve(&admitted, kind, link).await.map(|()| None);
        }
        let client = admitted.greet(link).await?;
        Ok(Some((admitted, client)))
    }

    /// Ends each client when it is between transactions, and returns when none is left.
    pub async fn drain(&self) {
        self.registry.drain().await;
    }

    pub fn report(&self, scrape: &mut Scrape) {
        scrape.gauge("clients", "Clients that are logged in.", &[], self.registry.len() as f64);
        self.routes.iter().for_each(|route| route.report(scrape));
    }
}

/// The login is boxed, so that its large future is gone once it is over.
async fn serve(login: impl Future<Output = Option<Box<LoggedIn>>>, peer: Peer) {
    let Some(logged_in) = login.await else { return };
    let LoggedIn { route, membership, link, client } = *logged_in;
    let mut relay = Relay::new(&route, &membership.doorbell, link, client);
    match relay.run().await {
        End::Goodbye => {}
        End::Vanished => debug!(pool = route.pool.name(), %peer, "a client left without a goodbye"),
        End::Fatal(complaint) if complaint.code == sqlstate::ADMIN_SHUTDOWN => {
            debug!(pool = route.pool.name(), %peer, error = complaint.text, "ended a client");
        }
        End::Fatal(complaint) => warn!(pool = route.pool.name(), %peer, error = complaint.text, "ended a client"),
    }
}
