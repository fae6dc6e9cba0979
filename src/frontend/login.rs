//! Decides whether a client may come in, and to which pool.

use std::{any::TypeId, net::SocketAddr, sync::Arc};

use super::{
    Attempt, AuthMethod, Authenticated, ClientErrorKind, ConsoleAccess, Directory, Frontend, PoolEntry, ProtocolPool,
    Registration, Rejection,
    auth::{Arrival, Grants, certificate_evidence},
    directory::CONSOLE_IN_RULES,
    registry::{Entrant, Placement},
};
use crate::{
    net::{Peer, tls::TlsInfo},
    pool::ClientIdentity,
    telemetry::AuditEvent,
};

/// One client's login. It keeps the directory that was in force when it started.
///
/// Call [`start`](Self::start) once the client has named its database. If it
/// [`needs_authentication`](Self::needs_authentication), run an [`Authentication`](super::Authentication). Then call
/// [`admit`](Self::admit).
pub struct Login<'a> {
    pub(super) directory: Arc<Directory>,
    pub(super) frontend: &'a Frontend,
    pub(super) attempt: &'a Attempt<'a>,
    pub(super) peer: Peer,
    pub(super) tls: Option<&'a TlsInfo>,
    pub(super) database: &'a [u8],
    pub(super) is_console: bool,
    protocol: TypeId,
}

/// What a protocol says about a client that has authenticated.
pub struct NewClient<'a> {
    /// The address that it reached, and its TLS version and cipher.
    pub local: Option<SocketAddr>,
    pub tls: Option<Box<str>>,
    pub is_replication: bool,
    /// A cancel request must show this secret.
    pub cancel_secret: &'a [u8],
    /// Proposes the number by which the client will know its connection, given the address that it reached.
    pub draw_pid: &'a dyn Fn(Option<SocketAddr>) -> i32,
}

impl<'a> Login<'a> {
    /// `P` is the type of the pools that the client's protocol can use.
    pub fn start<P: ProtocolPool>(frontend: &'a Frontend, attempt: &'a Attempt<'a>) -> Result<Self, Rejection> {
        let (directory, &Attempt { peer, tls, database, .. }) = (frontend.directory(), attempt);
        let is_console = directory.is_console(database);
        if frontend.clients.is_closed() && !is_console {
            return Err(Rejection::unavailable("leasepool is shutting down"));
        }
        if frontend.audit.refuses_logins() && !is_console {
            let text = "leasepool takes no new clients while its audit trail cannot be written";
            let rejection = Rejection::new("audit", ClientErrorKind::Unavailable, text);
            directory.note_refused_login(database, &rejection);
            return Err(rejection);
        }
        if directory.rules.tls_required.applies_to(peer) && tls.is_none() {
            return Err(Rejection::new("tls", ClientErrorKind::TlsRequired, "TLS is required"));
        }
        if directory.rules.requires_certificate && tls.is_some_and(|tls| tls.names.is_none()) {
            return Err(Rejection::new(
                "certificate",
                ClientErrorKind::WrongPassword,
                "a client certificate is required",
            ));
        }
        Ok(Self { directory, frontend, attempt, peer, tls, database, is_console, protocol: TypeId::of::<P>() })
    }

    pub fn needs_authentication(&self) -> bool {
        !(self.directory.users.is_empty() || self.is_console && self.directory.access_of(self.peer, None).is_some())
    }

    /// A login that names no database is judged by the one that it will get.
    pub(super) fn arrival<'s>(&'s self, user: &'s str) -> Arrival<'s> {
        let database = match self.database {
            _ if self.is_console => CONSOLE_IN_RULES,
            [] => self
                .only_entry(self.directory.users.find(user.as_bytes()).map(|user| Grants::fixed(user)).as_ref())
                .map_or("", |entry| &entry.database),
            named => str::from_utf8(named).unwrap_or_default(),
        };
        Arrival { user, database, peer: self.peer, has_tls: self.tls.is_some() }
    }

    pub(super) fn unknown_database(&self) -> Rejection {
        Rejection::unknown_database(&String::from_utf8_lossy(self.database))
    }

    /// A login that names no database gets the only pool of its protocol that the user may use.
    fn only_entry(&self, user: Option<&Grants>) -> Result<&PoolEntry, Rejection> {
        let is_usable = |entry: &&PoolEntry| entry.protocol == self.protocol && entry.is_granted(&entry.database, user);
        let mut entries = self.directory.entries().filter(is_usable);
        let problem = match (entries.next(), entries.next()) {
            (Some(only), None) if !only.is_pattern() => return Ok(only),
            (None, _) => "this user may use no pool on this address",
            _ => "this user may use several pools; name one of them as the database",
        };
        let text = format!("the login names no database, and {problem}");
        Err(Rejection::new("database", ClientErrorKind::UnknownDatabase, text))
    }

    /// A pool that the user may not use looks like one that does not exist.
    fn find_entry(&self, user: Option<&Grants>) -> Result<(&PoolEntry, &str), Rejection> {
        if self.database.is_empty() {
            return self.only_entry(user).map(|entry| (entry, &*entry.database));
        }
        let database = str::from_utf8(self.database).map_err(|_| self.unknown_database())?;
        let entry = self.directory.find(database, user, Some(self.protocol)).ok_or_else(|| {
            let (mut rejection, elsewhere) = (self.unknown_database(), self.directory.find(database, user, None));
            rejection.error.text.extend(elsewhere.map(|_| " on this address; its pool speaks another protocol"));
            rejection
        })?;
        Ok((entry, database))
    }

    fn place(&self, user: Option<&Authenticated>, name: &str) -> Result<Placement, Rejection> {
        let (entry, database) = self.find_entry(user.map(|user| &user.grants))?;
        // Captures may lead a login that names no database to another one than the access rules were asked about.
        if self.database.is_empty() && !self.directory.access.is_empty() && self.arrival(name).database != database {
            return Err(Rejection::new(
                "database",
                ClientErrorKind::UnknownDatabase,
                "the login must name its database",
            ));
        }
        let (route, claim) = self.directory.route_to(entry, database, user.map(|user| (name, user.secret.clone())))?;
        if route.pool.is_disabled() {
            return Err(Rejection::unavailable(format!(
                "database \"{database}\" is disabled, and takes no new clients"
            )));
        }
        let max_db_clients = entry.rules.max_db_clients.map(|most| (most, self.directory.routes_of_database(database)));
        Ok(Placement { route, claim, max_db_clients })
    }

    /// Registers the client, and returns its pool, or `None` for the console.
    pub fn admit<P: ProtocolPool>(
        &self,
        user: Option<&Authenticated>,
        mut client: NewClient,
    ) -> Result<(Registration, Option<Arc<P>>), Rejection> {
        let identity = ClientIdentity {
            peer: self.peer,
            local: client.local,
            user: String::from_utf8_lossy(self.attempt.user).into(),
            tls: client.tls.take(),
            is_replication: client.is_replication,
            evidence: self
                .attempt
                .progress
                .evidence
                .get()
                .cloned()
                .or_else(|| certificate_evidence(self.tls))
                .map(Box::new),
        };
        let access = self.directory.access_of(self.peer, user.map(|user| user.grants.user));
        let placement = match (self.is_console, access) {
            (true, Some(_)) => None,
            (true, None) => return Err(self.unknown_database()),
            (false, _) => Some(self.place(user, &identity.user)?),
        };
        let (route, is_admin) = (placement.as_ref().map(|own| own.route.clone()), access == Some(ConsoleAccess::Full));
        let pool =
            route.as_ref().map(|route| route.protocol_pool().ok_or_else(|| self.unknown_database())).transpose()?;
        let entrant = Entrant { identity, application_name: self.attempt.application_name, client };
        let added = self.frontend.clients.add(entrant, user, placement, is_admin, self.directory.rules.max_clients);
        let registration = added
            .inspect_err(|limit| route.iter().for_each(|route| route.pool.note_refused_login(&limit.error.text)))?;
        self.frontend.audit.record(AuditEvent::Login, |line| {
            let method = user.map_or(AuthMethod::Trust, |user| user.method);
            registration.describe(line).add("method", method).add("tls", &registration.borrower.identity.tls);
        });
        // An update that came during the login has not seen this client.
        let is_admitted = self.frontend.directory().still_admits(&registration);
        is_admitted.then_some((registration, pool)).ok_or_else(|| self.unknown_database())
    }
}
