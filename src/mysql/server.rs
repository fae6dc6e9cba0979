//! The task of one connection: it logs the client in, and then relays for it.

use std::{pin::Pin, sync::Arc, time::Instant};

use tokio::sync::{Semaphore, mpsc};
use tracing::{debug, warn};

use super::{
    MyPool,
    backend::variant_of,
    console::ConsoleSession,
    login::{self, Admitted, Handshake, LoginError},
    relay::{Disconnect, Relay},
    state::{Database, Product, Settings},
    tracker::ClientSession,
    wire::{Capabilities, MyError, handshake::Response, marker, write_ok},
};
use crate::{
    frontend::{Attempt, Frontend, LoginPermit, Registration, Rejection},
    net::{Link, Peer, Stream, proxy::HeaderError},
};

/// This many passwords are hashed at once, since any stranger can cause that work.
const MAX_HASHING: usize = 2;

/// Serves the MySQL protocol to the connections of any number of listeners.
pub struct MyServer {
    frontend: Arc<Frontend>,
    consoles: mpsc::UnboundedSender<ConsoleSession>,
    hashing: Semaphore,
}

/// The last part is boxed, or else the client's task would keep space for it beside the relay.
type LoggedIn = (Arc<MyPool>, Registration, Box<Handshake>, Box<(Link, ClientSession)>);

impl MyServer {
    /// Clients of the console come out of the receiver, so that another thread can serve them.
    pub fn new(frontend: Arc<Frontend>) -> (Arc<Self>, mpsc::UnboundedReceiver<ConsoleSession>) {
        let (consoles, at_console) = mpsc::unbounded_channel();
        (Arc::new(Self { frontend, consoles, hashing: Semaphore::new(MAX_HASHING) }), at_console)
    }

    pub fn spawn_client(self: &Arc<Self>, stream: Stream, peer: Peer) {
        let server = self.clone();
        self.clone().spawn(Box::pin(async move { server.log_in(stream, peer).await }));
    }

    /// The login is boxed, so that its large future is freed once it is over.
    fn spawn(self: Arc<Self>, login: Pin<Box<dyn Future<Output = Option<LoggedIn>> + Send>>) {
        tokio::spawn(async move {
            let Some((pool, registration, handshake, start)) = login.await else { return };
            // The braces move the box, so that it is freed here and not when the client leaves.
            let mut relay = Relay::new(&self.frontend, &pool, &registration, *{ start });
            match relay.run().await {
                Disconnect::ChangeUser(payload) => {
                    let (server, parts) = (self.clone(), relay.into_parts());
                    drop(registration);
                    self.spawn(Box::pin(async move { server.change_user(parts, handshake, payload).await }));
                }
                Disconnect::Vanished => {
                    debug!(pool = pool.name(), peer = %handshake.peer, "a client left without a goodbye")
                }
                _ => {}
            }
        });
    }

    /// All the work that a stranger can cause happens here, within `max_pending_logins` and `login_timeout`.
    async fn log_in(&self, mut stream: Stream, peer: Peer) -> Option<LoggedIn> {
        let frontend = &*self.frontend;
        let permit = match frontend.begin_login() {
            Ok(permit) => permit,
            Err(rejection) => return self.turn_away(stream, peer, rejection).await,
        };
        let peer = match frontend.locate(&mut stream, peer, permit.deadline).await {
            Ok(client) => client,
            Err(HeaderError::Closed) => return None,
            Err(error) => return self.turn_away(stream, peer, Rejection::bad_proxy_header(error)).await,
        };
        let mut handshake = Box::new(Handshake::new(frontend, peer).ok()?);
        let first = match self.in_time(permit.deadline, handshake.greet(frontend, &mut stream)).await {
            Ok(first) => first,
            Err(failure) => return self.reject(Link::new(stream), &mut handshake, failure).await,
        };
        let secured = frontend.timers.timeout_at(permit.deadline, handshake.secure(frontend, stream, &first)).await;
        let secured = secured.map_err(std::io::Error::from).flatten();
        let log = |error: &_| {
            frontend.report_refusal(&Attempt::anonymous(peer), "tls", &format!("the TLS handshake failed: {error}"))
        };
        let mut link = secured.inspect_err(log).ok()?;
        let response = self.in_time(permit.deadline, handshake.read_response(&mut link, first)).await;
        self.admit(link, handshake, response, permit).await
    }

    /// The client starts anew, perhaps as another user or in another pool. It keeps its id.
    async fn change_user(
        &self,
        (link, session): (Link, ClientSession),
        mut handshake: Box<Handshake>,
        payload: Box<[u8]>,
    ) -> Option<LoggedIn> {
        handshake.sequence = session.sequence();
        let response = Response::parse_change_user(&payload, session.capabilities, session.settings.collation);
        drop(session);
        match self.frontend.begin_login() {
            Ok(permit) => self.admit(link, handshake, response.map_err(LoginError::from), permit).await,
            Err(rejection) => self.reject(link, &mut handshake, rejection.into()).await,
        }
    }

    async fn in_time<T>(
        &self,
        deadline: Instant,
        work: impl Future<Output = Result<T, LoginError>>,
    ) -> Result<T, LoginError> {
        self.frontend.timers.timeout_at(deadline, work).await.unwrap_or_else(|_| Err(Rejection::timed_out().into()))
    }

    /// Returns `None` if the client was refused, or is served elsewhere.
    async fn admit(
        &self,
        mut link: Link,
        mut handshake: Box<Handshake>,
        response: Result<Response, LoginError>,
        permit: LoginPermit<'_>,
    ) -> Option<LoggedIn> {
        let (frontend, directory) = (&*self.frontend, self.frontend.directory());
        let response = match response {
            Ok(response) => response,
            Err(failure) => return self.reject(link, &mut handshake, failure).await,
        };
        let (tls, Response { user, database, program, .. }) = (handshake.tls.clone(), &response);
        let attempt = Attempt {
            tls: tls.as_deref(),
            user,
            database,
            application_name: program,
            ..Attempt::anonymous(handshake.peer)
        };
        let admission = async {
            let within_limits = permit.check(directory.is_console(&response.database));
            within_limits.inspect_err(|overload| directory.note_refused_login(&response.database, overload))?;
            login::admit(frontend, &self.hashing, &mut link, &mut handshake, &attempt, &response).await
        };
        let Admitted { pool, registration } = match self.in_time(permit.deadline, admission).await {
            Ok(admitted) => admitted,
            Err(failure) => return self.reject_attempt(link, &mut handshake, &attempt, failure).await,
        };
        drop(permit);
        let Some(pool) = pool else {
            let console = ConsoleSession::greet(
                self.frontend.clone(),
                registration,
                link,
                response.capabilities,
                handshake.sequence,
            );
            return self.consoles.send(console).ok().and(None);
        };
        pool.backends.connector.prefer(variant_of(response.capabilities));
        let defaults = match pool.defaults(&registration.borrower).await {
            Ok(defaults) => defaults,
            Err(error) => {
                frontend.report_late_refusal(&registration, database, false, &error.text);
                // A client that tries again at once must not find its own place still taken.
                drop(registration);
                return hang_up(link, &mut handshake, &error).await;
            }
        };
        if handshake.has_shown_mariadb() == (defaults.product == Product::MySql) {
            warn!(
                pool = pool.name(),
                "a client was greeted as by another product than its pool's; run a process for each"
            );
        }
        write_ok(&mut link.outbox, &mut handshake.sequence, marker::OK, defaults.status);
        let Response { capabilities, collation, .. } = response;
        let database = if response.database.is_empty() { Database::None } else { Database::OfPool };
        let settings = Settings::new(database, collation, capabilities.contains(Capabilities::CLIENT_IGNORE_SPACE));
        let (ids, texts) = ((registration.borrower.id, registration.user_id), frontend.statement_texts.clone());
        let mut session = ClientSession::new(ids, pool.rules_for(&defaults), capabilities, settings, &defaults, texts);
        pool.share_settings(&mut session.settings);
        Some((pool, registration, handshake, Box::new((link, session))))
    }

    /// Rejects a client that has not named its user.
    async fn reject(&self, link: Link, handshake: &mut Handshake, failure: LoginError) -> Option<LoggedIn> {
        let is_health_check = handshake.sequence <= 1 && link.bytes_read == 0;
        self.reject_attempt(
            link,
            handshake,
            &Attempt { is_health_check, ..Attempt::anonymous(handshake.peer) },
            failure,
        )
        .await
    }

    async fn reject_attempt(
        &self,
        link: Link,
        handshake: &mut Handshake,
        attempt: &Attempt<'_>,
        failure: LoginError,
    ) -> Option<LoggedIn> {
        let LoginError::Refused { reason, error } = failure else {
            self.frontend.report_departure(attempt);
            return None;
        };
        self.frontend.report_refusal(attempt, reason, &error.text);
        hang_up(link, handshake, &error).await
    }

    /// A new socket always has room for this error, so the write does not wait.
    async fn turn_away(&self, stream: Stream, peer: Peer, Rejection { reason, error }: Rejection) -> Option<LoggedIn> {
        self.frontend.report_refusal(&Attempt::anonymous(peer), reason, &error.text);
        let mut link = Link::new(stream);
        MyError::from(error).write_in_place_of_greeting(&mut link.outbox);
        link.flush().await;
        None
    }
}

async fn hang_up(mut link: Link, handshake: &mut Handshake, error: &MyError) -> Option<LoggedIn> {
    error.write(&mut link.outbox, &mut handshake.sequence);
    link.hang_up().await;
    None
}
