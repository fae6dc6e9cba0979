//! The task of one connection: it logs the client in, and then relays for it.

use std::{io::ErrorKind, sync::Arc, time::Duration};

use tokio::{io::AsyncWriteExt, sync::mpsc, time::timeout};
use tracing::debug;

use super::{
    PgPool,
    console::ConsoleSession,
    login::{self, Admitted, FirstRequest, LoginError, startup::Cancel},
    peers::Peers,
    relay::{Disconnect, Relay, RelayStart},
    replication,
    wire::sqlstate,
};
use crate::{
    frontend::{Frontend, Registration, Rejection},
    net::{Link, Peer, Stream, proxy::HeaderError},
};

/// How long a connection that is refused at once may take to accept its error.
const REFUSAL_TIMEOUT: Duration = Duration::from_millis(100);

/// Serves PostgreSQL's protocol to the connections of any number of listeners.
pub struct PgServer {
    frontend: Arc<Frontend>,
    consoles: mpsc::UnboundedSender<ConsoleSession>,
    peers: Peers,
}

impl PgServer {
    /// Clients of the console come out of the receiver, so that another thread can serve them.
    pub fn new(frontend: Arc<Frontend>) -> (Arc<Self>, mpsc::UnboundedReceiver<ConsoleSession>) {
        let (consoles, at_console) = mpsc::unbounded_channel();
        (Arc::new(Self { frontend, consoles, peers: Peers::default() }), at_console)
    }

    pub fn spawn_client(self: &Arc<Self>, stream: Stream, peer: Peer) {
        // The login is boxed, so that its large future is freed once it is over.
        tokio::spawn(serve(Box::pin(self.clone().log_in(stream, peer))));
    }

    /// Returns `None` if the client was refused, is served elsewhere, or has already done what it came for.
    async fn log_in(self: Arc<Self>, stream: Stream, peer: Peer) -> Option<LoggedIn> {
        let (mut link, mut admitted) = self.admit(stream, peer).await?;
        let Some(pool) = admitted.pool.take() else {
            self.consoles.send(ConsoleSession::greet(self.frontend.clone(), admitted, link)).ok();
            return None;
        };
        let greeted = match admitted.startup.replication {
            Some(kind) => replication::serve(&pool, &admitted, kind, &mut link).await.map(|()| None),
            None => admitted.greet(&pool, &mut link, &self.frontend.statement_texts).await.map(Some),
        };
        match greeted {
            Ok(Some(session)) => {
                let stall_timeout = self.frontend.directory().rules.stall_timeout;
                return Some((pool, admitted.registration, Box::new(RelayStart { link, session, stall_timeout })));
            }
            Ok(None) => {}
            Err(error) => {
                let is_health_check = admitted.startup.is_health_check;
                self.reject(LoginError { reason: "backend", error }, peer, is_health_check, &mut link.outbox)
            }
        }
        // A client that tries again at once must not find its own place still taken.
        drop(admitted);
        link.hang_up().await;
        None
    }

    /// All the work that a stranger can cause happens here, within `max_pending_logins` and `login_timeout`.
    async fn admit(&self, mut stream: Stream, peer: Peer) -> Option<(Link, Admitted)> {
        let (frontend, directory) = (&*self.frontend, self.frontend.directory());
        let permit = match frontend.begin_login() {
            Ok(permit) => permit,
            Err(rejection) => {
                let mut error = Vec::new();
                self.reject(rejection.into(), peer, false, &mut error);
                timeout(REFUSAL_TIMEOUT, stream.write_all(&error)).await.ok();
                return None;
            }
        };
        let (peer, header) = match frontend.locate(&mut stream, peer, permit.deadline).await {
            Ok(client) => (client, Ok(())),
            Err(HeaderError::Closed) => return None,
            Err(error) => (peer, Err(error)),
        };
        let handshake = login::read_first_request(frontend, stream, permit.deadline).await.inspect_err(|error| {
            let is_health_check = matches!(error.kind(), ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset);
            frontend.log_rejection("tls", &format!("the TLS handshake failed: {error}"), peer, is_health_check);
        });
        let (mut link, request) = handshake.ok()?;
        let startup = if let Ok(FirstRequest::Login(startup, _)) = &request { Some(startup) } else { None };
        let is_health_check = link.bytes_read == 0 || startup.is_some_and(|startup| startup.is_health_check);
        let within_limits = permit.check(startup.is_some_and(|startup| directory.is_console(&startup.database)));
        if let (Some(startup), Err(overload)) = (startup, &within_limits) {
            directory.note_refused_login(&startup.database, overload);
        }
        let outcome = match (request, header, within_limits) {
            // Another replica may be in the balancers' network, and a cancel's secret is good from any address.
            (Ok(FirstRequest::Cancel(Cancel { pid, secret, is_forwarded })), ..) if is_forwarded || header.is_ok() => {
                let is_taken =
                    frontend.clients.cancel(pid, &secret) || Box::pin(frontend.cancel_at_sibling(pid, &secret)).await;
                if !is_taken && !is_forwarded {
                    Box::pin(self.peers.forward(&directory.rules.peers, link.stream.local_address(), pid, &secret))
                        .await;
                }
                link.hang_up().await;
                return None;
            }
            (_, Err(error), _) => Err(Rejection::bad_proxy_header(error).into()),
            (.., Err(overload)) => Err(overload.into()),
            (Ok(FirstRequest::Login(startup, tls)), ..) => {
                let login =
                    frontend.timers.timeout_at(permit.deadline, login::admit(frontend, &mut link, peer, startup, tls));
                login.await.unwrap_or_else(|_| Err(Rejection::timed_out().into()))
            }
            (Err(error), ..) => Err(error),
            (Ok(FirstRequest::Cancel(_)), ..) => return None,
        };
        match outcome {
            Ok(admitted) => return Some((link, admitted)),
            // The client has left. It was a health check or a port scan, or psql going off to ask for a password.
            Err(failure) if failure.error.code == sqlstate::CONNECTION_FAILURE => return None,
            Err(failure) => self.reject(failure, peer, is_health_check, &mut link.outbox),
        }
        link.hang_up().await;
        None
    }

    fn reject(&self, LoginError { reason, error }: LoginError, peer: Peer, is_health_check: bool, out: &mut Vec<u8>) {
        error.write_fatal(out);
        self.frontend.log_rejection(reason, &error.text, peer, is_health_check);
    }
}

/// The last part is boxed, or else the client's task would keep space for it beside the relay.
type LoggedIn = (Arc<PgPool>, Registration, Box<RelayStart>);

async fn serve(login: impl Future<Output = Option<LoggedIn>>) {
    let Some((pool, registration, start)) = login.await else { return };
    // The braces move the box, so that it is freed here and not when the client leaves.
    let mut relay = Relay::new(&pool, &registration.borrower, *{ start });
    let disconnect = relay.run().await;
    drop(relay);
    if let Disconnect::Vanished = disconnect {
        debug!(pool = pool.name(), peer = %registration.borrower.identity.peer, "a client left without a goodbye");
    }
}
