//! Accepts connections, and gives each a task that logs it in and then relays for it.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::{
    io::AsyncWriteExt,
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{timeout, timeout_at},
};
use tracing::{debug, warn};

use super::{
    Route,
    link::Link,
    login::{self, Admitted, Purpose, REJECTION_REASONS, Rejection, Users, reject},
    registry::{Membership, Registry},
    relay::{End, Relay},
    replication,
    tracker::Client,
    wire::sqlstate,
};
use crate::{
    net::{Listener, Peer, Stream, tls::Acceptor},
    telemetry::{Scrape, Tally},
};

/// Accepting fails at once for as long as descriptors are short.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// Past `max_pending_logins`, this many are still heard out: libpq shows no error that comes before its
/// startup packet, and a cancel request deserves to be served.
const MOST_SURPLUS: usize = 32;
const SURPLUS_PATIENCE: Duration = Duration::from_secs(1);
/// Anyone can cause a failed login, so they must not be able to fill the log. All are counted.
const REJECTIONS_LOGGED_A_SECOND: u32 = 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TlsRequired {
    OfNobody,
    OfRemoteClients,
    /// But Unix sockets, over which libpq never offers it.
    OfEveryone,
}

impl TlsRequired {
    pub fn applies_to(self, peer: Peer) -> bool {
        match self {
            Self::OfNobody => false,
            Self::OfRemoteClients => !peer.is_local(),
            Self::OfEveryone => peer != Peer::Unix,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DoorRules {
    pub max_clients: usize,
    pub max_pending_logins: usize,
    pub login_timeout: Duration,
    pub stall_timeout: Duration,
    pub tls_required: TlsRequired,
}

pub struct Door {
    pub routes: Vec<Arc<Route>>,
    pub users: Users,
    pub tls: Option<Acceptor>,
    pub(super) rules: DoorRules,
    pub(super) registry: Arc<Registry>,
    pending: Semaphore,
    surplus: Semaphore,
    rejections: Mutex<Rejections>,
}

struct Rejections {
    tally: Tally,
    second_began: Instant,
    in_second: u32,
}

struct LoggedIn {
    route: Arc<Route>,
    membership: Membership,
    seat: Option<OwnedSemaphorePermit>,
    link: Link,
    client: Client,
}

impl Door {
    pub fn new(routes: Vec<Arc<Route>>, users: Users, tls: Option<Acceptor>, rules: DoorRules) -> Arc<Self> {
        let pending = Semaphore::new(rules.max_pending_logins);
        let rejections =
            Mutex::new(Rejections { tally: Tally::of(REJECTION_REASONS), second_began: Instant::now(), in_second: 0 });
        Arc::new(Self {
            routes,
            users,
            tls,
            rules,
            registry: Arc::default(),
            pending,
            surplus: Semaphore::new(MOST_SURPLUS),
            rejections,
        })
    }

    pub async fn accept_from(self: Arc<Self>, listener: Listener) {
        let mut is_failing = false;
        loop {
            match listener.accept().await {
                Ok((stream, peer)) => {
                    is_failing = false;
                    tokio::spawn(serve(Box::pin(self.clone().log_in(stream, peer)), peer, self.rules.stall_timeout));
                    // Clients that are already in get a turn between any two newcomers.
                    tokio::task::yield_now().await;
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

    /// `None` if the client was turned away, or has already done all that it came for.
    async fn log_in(self: Arc<Self>, stream: Stream, peer: Peer) -> Option<Box<LoggedIn>> {
        let (mut link, mut admitted) = self.let_in(stream, peer).await?;
        let greeted = match &admitted.startup.replication {
            Some(kind) => replication::serve(&admitted, kind, &mut link).await.map(|()| None),
            None => admitted.greet(&mut link).await.map(Some),
        };
        let Admitted { route, membership, seat, .. } = admitted;
        match greeted {
            Ok(Some(client)) => return Some(Box::new(LoggedIn { route, membership, seat, link, client })),
            Ok(None) => {}
            Err(complaint) => self.turn_away(Rejection { complaint, reason: "backend" }, peer, &mut link.outbox),
        }
        link.hang_up().await;
        None
    }

    /// All that a stranger can make us do happens here, within `max_pending_logins` and `login_timeout`.
    async fn let_in(&self, mut stream: Stream, peer: Peer) -> Option<(Link, Admitted)> {
        let too_many = || {
            let text =
                format!("too many clients are logging in: max_pending_logins = {}", self.rules.max_pending_logins);
            reject("limit", sqlstate::TOO_MANY_CONNECTIONS, text)
        };
        let (_place, is_surplus) = match self.pending.try_acquire().map_err(|_| self.surplus.try_acquire()) {
            Ok(place) => (place, false),
            Err(Ok(place)) => (place, true),
            Err(Err(_)) => {
                let mut error = Vec::new();
                self.turn_away(too_many(), peer, &mut error);
                timeout(ACCEPT_PAUSE, stream.write_all(&error)).await.ok();
                return None;
            }
        };
        let deadline =
            tokio::time::Instant::now() + if is_surplus { SURPLUS_PATIENCE } else { self.rules.login_timeout };
        let (mut link, purpose) = match login::open(self, stream, deadline).await {
            Ok(opened) => opened,
            Err(error) => {
                self.turn_away(
                    reject("tls", sqlstate::PROTOCOL_VIOLATION, format!("the TLS handshake failed: {error}")),
                    peer,
                    &mut Vec::new(),
                );
                return None;
            }
        };
        let outcome = match purpose {
            Ok(Purpose::Login(..)) | Err(_) if is_surplus => Err(too_many()),
            Ok(Purpose::Login(startup, secured)) => {
                let admitting = timeout_at(deadline, login::admit(self, &mut link, peer, startup, secured));
                admitting.await.unwrap_or_else(|_| Err(login::too_slow()))
            }
            Ok(Purpose::Cancel { pid, secret }) => {
                self.registry.cancel(pid, &secret);
                link.hang_up().await;
                return None;
            }
            Err(rejection) => Err(rejection),
        };
        match outcome {
            Ok(admitted) => return Some((link, admitted)),
            // A health check or port scan, or psql going off to ask for a password.
            Err(rejection) if rejection.complaint.code == sqlstate::CONNECTION_FAILURE => return None,
            Err(rejection) => self.turn_away(rejection, peer, &mut link.outbox),
        }
        link.hang_up().await;
        None
    }

    fn turn_away(&self, Rejection { complaint, reason }: Rejection, peer: Peer, out: &mut Vec<u8>) {
        complaint.write_fatal(out);
        let mut rejections = self.rejections.lock();
        rejections.tally.count(reason);
        if rejections.second_began.elapsed().as_secs() > 0 {
            (rejections.second_began, rejections.in_second) = (Instant::now(), 0);
        }
        rejections.in_second = rejections.in_second.saturating_add(1);
        if rejections.in_second <= REJECTIONS_LOGGED_A_SECOND {
            drop(rejections);
            warn!(%peer, reason, error = complaint.text, "login failed");
        }
    }

    /// Ends each client when it is between transactions, and returns when none is left.
    pub async fn drain(&self) {
        self.registry.drain().await;
    }

    pub fn report(&self, scrape: &mut Scrape) {
        let pending = self.rules.max_pending_logins - self.pending.available_permits();
        let rejections = self.rejections.lock().tally.clone();
        scrape.gauge("clients", "Clients that are logged in.", &[], self.registry.len() as f64);
        scrape.gauge("pending_logins", "Connections that have not logged in yet.", &[], pending as f64);
        scrape.tally("login_failures_total", "Logins refused.", &[], "reason", &rejections);
        self.routes.iter().for_each(|route| route.report(scrape));
    }
}

/// The login is boxed, so that its large future is gone once it is over.
async fn serve(login: impl Future<Output = Option<Box<LoggedIn>>>, peer: Peer, stall_timeout: Duration) {
    let Some(logged_in) = login.await else { return };
    let LoggedIn { route, membership, seat: _seat, link, client } = *logged_in;
    let mut relay = Relay::new(&route, &membership.doorbell, link, client, stall_timeout);
    match relay.run().await {
        End::Goodbye => {}
        End::Vanished => debug!(pool = route.pool.name(), %peer, "a client left without a goodbye"),
        End::Fatal(complaint) if complaint.code == sqlstate::ADMIN_SHUTDOWN => {
            debug!(pool = route.pool.name(), %peer, error = complaint.text, "ended a client");
        }
        End::Fatal(complaint) => warn!(pool = route.pool.name(), %peer, error = complaint.text, "ended a client"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn by_default_only_remote_clients_need_tls() {
        let needs_tls = |address: &str| TlsRequired::OfRemoteClients.applies_to(Peer::Tcp(address.parse().unwrap()));
        assert_eq!(["127.0.0.2:1", "[::1]:1", "[::ffff:127.0.0.1]:1"].map(needs_tls), [false; 3]);
        assert_eq!(["192.0.2.1:1", "[2001:db8::1]:1", "[::ffff:192.0.2.1]:1"].map(needs_tls), [true; 3]);
    }
}
