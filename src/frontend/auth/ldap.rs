//! Checks a password by binding to an LDAP server as its user.

use std::{sync::Arc, time::Duration};

use ldap3::{LdapConnAsync, LdapConnSettings, Scope, SearchEntry, SearchOptions, dn_escape, ldap_escape};
use secrecy::{ExposeSecret, SecretString};
use tokio::{runtime::Handle, sync::Semaphore, time::timeout};
use tokio_util::task::AbortOnDropHandle;
use url::Url;

use super::USER;
use crate::net::tls::{self, Verify};

const MAX_CONNECTIONS: usize = 16;
/// This is for each server, and lets a login try a second one within the default `login_timeout`.
const TIMEOUT: Duration = Duration::from_secs(4);
const SIZE_LIMIT_EXCEEDED: u32 = 4;
/// Result codes that say nothing about the password: the server is busy, is unavailable or wants TLS.
const SERVER_FAULTS: [u32; 6] = [1, 8, 13, 51, 52, 80];

type Error = Box<dyn std::error::Error + Send + Sync>;

/// How a user's name leads to its entry.
#[derive(Debug, Clone)]
pub enum LdapLogin {
    /// The entry's name, with [`USER`] in it.
    Direct(String),
    /// The filter has [`USER`] in it. With no `bind`, the search is anonymous.
    Search { base: String, scope: Scope, filter: String, bind: Option<(String, SecretString)> },
}

#[derive(Debug, Clone)]
pub struct Ldap {
    /// They are tried in order, until one answers.
    servers: Vec<Url>,
    starts_tls: bool,
    verify: Verify,
    login: LdapLogin,
    connections: Arc<Semaphore>,
}

impl Ldap {
    pub fn new(servers: Vec<Url>, starts_tls: bool, verify: Verify, login: LdapLogin) -> Self {
        Self { servers, starts_tls, verify, login, connections: Arc::new(Semaphore::new(MAX_CONNECTIONS)) }
    }

    /// Returns whether the password is right. The work runs on `runtime`, so that no handshake holds up a query.
    pub(super) async fn check(&self, user: &str, password: &str, runtime: &Handle) -> Result<bool, Error> {
        // A bind with no password is anonymous, and succeeds. A server also ignores the spaces around a name.
        if password.is_empty() || user.trim() != user {
            return Ok(false);
        }
        let (_turn, mut failures) = (self.connections.acquire().await, Vec::new());
        for server in &self.servers {
            let attempt = self.clone().ask(server.clone(), user.to_owned(), password.into());
            // ldap3 panics on a malformed reply, which then ends only this task.
            match timeout(TIMEOUT, AbortOnDropHandle::new(runtime.spawn(attempt))).await {
                Ok(Ok(Ok(is_right))) => return Ok(is_right),
                Ok(Ok(Err(error))) => failures.push(format!("{server}: {error}")),
                Ok(Err(_)) => failures.push(format!("{server}: its reply is malformed")),
                Err(_) => failures.push(format!("{server}: it has not answered in {} s", TIMEOUT.as_secs())),
            }
        }
        Err(failures.join("; ").into())
    }

    async fn ask(self, server: Url, user: String, password: SecretString) -> Result<bool, Error> {
        let config = Arc::new(tls::client_config(&self.verify, None)?);
        let settings = LdapConnSettings::new().set_config(config).set_starttls(self.starts_tls);
        let (connection, mut ldap) = LdapConnAsync::from_url_with_settings(settings, &server).await?;
        let _driver = AbortOnDropHandle::new(tokio::spawn(connection.drive()));
        let Some(entry) = self.find(&mut ldap, &user).await? else { return Ok(false) };
        let result = ldap.simple_bind(&entry, password.expose_secret()).await?;
        ldap.unbind().await.ok();
        if SERVER_FAULTS.contains(&result.rc) { Err(result.into()) } else { Ok(result.rc == 0) }
    }

    /// Returns `None` unless exactly one entry is the user's.
    async fn find(&self, ldap: &mut ldap3::Ldap, user: &str) -> Result<Option<String>, Error> {
        let (base, scope, filter, bind) = match &self.login {
            LdapLogin::Direct(name) => return Ok(Some(name.replace(USER, &dn_escape(user)))),
            LdapLogin::Search { base, scope, filter, bind } => (base, *scope, filter, bind),
        };
        if let Some((name, password)) = bind {
            let bound = ldap.simple_bind(name, password.expose_secret()).await?.success();
            bound.map_err(|error| format!("cannot bind as bind_dn: {error}"))?;
        }
        let (filter, no_attributes) = (filter.replace(USER, &ldap_escape(user)), ["1.1"]);
        let found = ldap
            .with_search_options(SearchOptions::new().sizelimit(2))
            .search(base, scope, &filter, no_attributes)
            .await?;
        if found.1.rc == SIZE_LIMIT_EXCEEDED {
            return Ok(None);
        }
        let mut entries = found.success()?.0.into_iter().filter(|entry| !(entry.is_ref() || entry.is_intermediate()));
        Ok(entries.next().filter(|_| entries.next().is_none()).map(|entry| SearchEntry::construct(entry).dn))
    }
}
