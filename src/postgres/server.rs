//! The task of one connection: it logs the client in, and then relays for it.

use std::{io::ErrorKind, sync::Arc, time::Duration};

use tokio::{io::AsyncWriteExt, sync::mpsc, time::timeout};
use tracing::debug;

use super::{
    PgPool,
    console::ConsoleSession,
    login::{
        self, Admission, Admitted, FirstRequest, LoginError,
        startup::{Cancel, Startup},
    },
    peers::Peers,
    relay::{Disconnect, Relay, RelayStart},
    replication,
};
use crate::{
    frontend::{Attempt, Frontend, LoginPermit, Registration, Rejection},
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
        // The login is boxed, so that its future is freed once it is over. Its rare steps are boxed too, to keep it small.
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
            Some(kind) => Box::pin(replication::serve(&pool, &admitted, kind, &mut link)).await.map(|()| None),
            None => admitted.greet(&pool, &mut link, &self.frontend.statement_texts).await.map(Some),
        };
        match greeted {
            Ok(Some(session)) => {
                let stall_timeout = self.frontend.directory().rules.stall_timeout;
                return Some((pool, admitted.registration, Box::new(RelayStart { link, session, stall_timeout })));
            }
            Ok(None) => {}
            Err(error) => {
                error.write_fatal(&mut link.outbox);
                let (database, is_health_check) = (&admitted.startup.database, admitted.startup.is_health_check);
                self.frontend.report_late_refusal(&admitted.registration, database, is_health_check, &error.text);
            }
        }
        // A client that tries again at once must not find its own place still taken.
        drop(admitted);
        Box::pin(link.hang_up()).await;
        None
    }

    /// All the work that a stranger can cause happens here, within `max_pending_logins` and `login_timeout`.
    async fn admit(&self, mut stream: Stream, peer: Peer) -> Option<(Link, Admitted)> {
        let frontend = &*self.frontend;
        let permit = match frontend.begin_login() {
            Ok(permit) => permit,
            Err(rejection) => {
                let mut error = Vec::new();
                self.reject(rejection.into(), &Attempt::anonymous(peer), &mut error);
                timeout(REFUSAL_TIMEOUT, stream.write_all(&error)).await.ok();
                return None;
            }
        };
        let (peer, header_error) = match frontend.locate(&mut stream, peer, permit.deadline).await {
            Ok(client) => (client, None),
            Err(HeaderError::Closed) => return None,
            Err(error) => (peer, Some(error)),
        };
        let handshake = login::read_first_request(frontend, stream, permit.deadline).await.inspect_err(|error| {
            let is_health_check = matches!(error.kind(), ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset);
            let attempt = Attempt { is_health_check, ..Attempt::anonymous(peer) };
            frontend.report_refusal(&attempt, "tls", &format!("the TLS handshake failed: {error}"));
        });
        let (mut link, request) = handshake.ok()?;
        let anonymous = Attempt { is_health_check: link.bytes_read == 0, ..Attempt::anonymous(peer) };
        match (request, header_error) {
            // Another replica may be in the balancers' network, and a cancel's secret is good from any address.
            (Ok(FirstRequest::Cancel(cancel @ Cancel { is_forwarded: true, .. })), _)
            | (Ok(FirstRequest::Cancel(cancel)), None) => Box::pin(self.cancel(cancel, &link)).await,
            (_, Some(error)) => {
                self.reject(Rejection::bad_proxy_header(error).into(), &Attempt::anonymous(peer), &mut link.outbox)
            }
            (Ok(FirstRequest::Login(startup, tls)), None) => {
                let application_name = &startup.application_name();
                let Startup { user, database, is_health_check, .. } = &*startup;
                let (tls, is_health_check) = (tls.as_ref(), *is_health_check);
                let attempt = Attempt { tls, user, database, application_name, is_health_check, ..anonymous };
                match self.authenticate(&mut link, &attempt, &startup, &permit).await {
                    Ok(admission) => return Some((link, Admitted::new(admission, startup))),
                    Err(failure) if failure.is_departure() => {
                        frontend.report_departure(&attempt);
                        return None;
                    }
                    Err(failure) => self.reject(failure, &attempt, &mut link.outbox),
                }
            }
            (Err(failure), None) => match permit.check(false) {
                Ok(()) if failure.is_departure() => return None,
                outcome => self.reject(outcome.map_or_else(Into::into, |()| failure), &anonymous, &mut link.outbox),
            },
        }
        Box::pin(link.hang_up()).await;
        None
    }

    async fn authenticate(
        &self,
        link: &mut Link,
        attempt: &Attempt<'_>,
        startup: &Startup,
        permit: &LoginPermit<'_>,
    ) -> Result<Admission, LoginError> {
        let (frontend, directory) = (&*self.frontend, self.frontend.directory());
        let within_limits = permit.check(directory.is_console(&startup.database));
        within_limits.inspect_err(|overload| directory.note_refused_login(&startup.database, overload))?;
        let login = frontend.timers.timeout_at(permit.deadline, login::admit(frontend, link, attempt, startup));
        login.await.unwrap_or_else(|_| Err(Rejection::timed_out().into()))
    }

    async fn cancel(&self, Cancel { pid, secret, is_forwarded }: Cancel, link: &Link) {
        let frontend = &*self.frontend;
        let is_taken = frontend.clients.cancel(pid, &secret) || frontend.cancel_at_sibling(pid, &secret).await;
        if !is_taken && !is_forwarded {
            self.peers.forward(&frontend.directory().rules.peers, link.stream.local_address(), pid, &secret).await;
        }
    }

    fn reject(&self, LoginError { reason, error }: LoginError, attempt: &Attempt, out: &mut Vec<u8>) {
        error.write_fatal(out);
        self.frontend.report_refusal(attempt, reason, &error.text);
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
