//! Decides whether a client may come in, and to which pool.

use std::{net::SocketAddr, sync::Arc};

use super::{ClientErrorKind, ConsoleAccess, Directory, Frontend, ProtocolPool, Registration, Rejection, Route, User};
use crate::{net::Peer, pool::ClientIdentity};

/// One client's login. It keeps the directory that was in force when it started.
///
/// Call [`start`](Self::start) once the client has named its database. If it
/// [`needs_authentication`](Self::needs_authentication), run the protocol's exchange against
/// [`Users`](super::Users). Then call [`admit`](Self::admit).
pub struct Login<'a> {
    pub directory: Arc<Directory>,
    frontend: &'a Frontend,
    peer: Peer,
    database: &'a [u8],
    is_console: bool,
}

/// What a protocol says about a client that has authenticated.
pub struct NewClient<'a> {
    pub identity: ClientIdentity,
    pub application_name: &'a str,
    /// A cancel request must show this secret.
    pub cancel_secret: &'a [u8],
    /// Proposes the number by which the client will know its connection, given the address that it reached.
    pub draw_pid: &'a dyn Fn(Option<SocketAddr>) -> i32,
}

type FoundPool<'d, P> = (&'d Arc<Route>, Arc<P>);

impl<'a> Login<'a> {
    pub fn start(frontend: &'a Frontend, peer: Peer, database: &'a [u8], has_tls: bool) -> Result<Self, Rejection> {
        let directory = frontend.directory();
        let is_console = directory.is_console(database);
        if frontend.clients.is_draining() && !is_console {
            return Err(Rejection::unavailable("leasepool is shutting down"));
        }
        if directory.rules.tls_required.applies_to(peer) && !has_tls {
            return Err(Rejection::new("tls", ClientErrorKind::TlsRequired, "TLS is required"));
        }
        Ok(Self { directory, frontend, peer, database, is_console })
    }

    pub fn needs_authentication(&self) -> bool {
        !(self.directory.users.is_empty() || self.is_console && self.directory.access_of(self.peer, None).is_some())
    }

    /// Returns the error for a failed exchange. `identified` is what [`Users::identify`](super::Users::identify) gave.
    pub fn reject(&self, name: &[u8], identified: Result<&User, &'static str>) -> Rejection {
        let rejection = self.directory.users.reject(name, identified);
        if rejection.error.kind == ClientErrorKind::Unavailable {
            self.directory.note_refused_login(self.database, &rejection);
        }
        rejection
    }

    /// A login that names no database gets the only pool of its protocol that the user may use.
    fn find_pool<P: ProtocolPool>(&self, user: Option<&User>) -> Result<Option<FoundPool<'_, P>>, Rejection> {
        if !self.database.is_empty() {
            let mut routes = self.directory.routes_for(self.database, user);
            return Ok(routes.find_map(|route| Some((route, route.protocol_pool()?))));
        }
        let mut pools = self.directory.pools_of(user);
        let problem = match (pools.next(), pools.next()) {
            (Some(only), None) => return Ok(Some(only)),
            (None, _) => "this user may use no pool on this address",
            _ => "this user may use several pools; name one of them as the database",
        };
        let text = format!("the login names no database, and {problem}");
        Err(Rejection::new("database", ClientErrorKind::UnknownDatabase, text))
    }

    /// Registers the client, and returns its pool, or `None` for the console.
    ///
    /// A pool that the user may not use looks like one that does not exist.
    pub fn admit<P: ProtocolPool>(
        &self,
        user: Option<&User>,
        client: NewClient,
    ) -> Result<(Registration, Option<Arc<P>>), Rejection> {
        let unknown = || {
            let text = format!("database \"{}\" does not exist", String::from_utf8_lossy(self.database));
            Rejection::new("database", ClientErrorKind::UnknownDatabase, text)
        };
        let (directory, access) = (&self.directory, self.directory.access_of(self.peer, user));
        let (route, pool) = self.find_pool(user)?.unzip();
        if let Some(route) = route.filter(|route| route.pool.is_disabled()) {
            let text = format!("database \"{}\" is disabled, and takes no new clients", route.database);
            return Err(Rejection::unavailable(text));
        }
        if route.is_none() && !(self.is_console && access.is_some()) {
            let mut rejection = unknown();
            let elsewhere = directory.routes_for(self.database, user).next();
            rejection.error.text.extend(elsewhere.map(|_| " on this address; its pool speaks another protocol"));
            return Err(rejection);
        }
        let is_admin = access == Some(ConsoleAccess::Full);
        let added = self.frontend.clients.add(client, user, route, is_admin, directory.rules.max_clients);
        let registration = added
            .inspect_err(|limit| route.iter().for_each(|route| route.pool.note_refused_login(&limit.error.text)))?;
        // An update that came during the login has not seen this client.
        self.frontend.directory().still_admits(&registration).then_some((registration, pool)).ok_or_else(unknown)
    }
}
