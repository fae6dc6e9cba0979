//! Decides whether a client is who it says that it is, in no protocol's terms.
//!
//! [`Authentication::begin`] finds the user, picks the [`AuthMethod`] by the [`AccessRule`]s, and gets the password's
//! hashes from the config or from an [`AuthQuery`]. The protocol then runs the [`Challenge`], and ends with
//! [`finish`](Authentication::finish). [`jwt`] checks a token, and [`Grants`] turns its claims, or a certificate's name,
//! into the pools that the client may use.
//!
//! A client that cannot get in whatever it sends is still challenged as the last good login was, and then gets the
//! error for a wrong password.

mod access;
mod grants;
pub mod jwt;
mod ldap;
mod lookup;
mod password;
mod pattern;

use std::sync::atomic::Ordering::Relaxed;

pub use access::{AccessRule, Arrival, AuthMethod, Sources, USER};
pub use grants::{Condition, Grants, USER_CAPTURE, certificate_evidence};
use jwt::{JwtRules, verify::TokenError};
pub use ldap::{Ldap, LdapLogin};
use lookup::Lookup;
pub use lookup::{AuthQuery, LookupError, Lookups};
pub use password::{Password, PasswordHashes, PasswordKind, is_md5_hash, md5_response};
pub use pattern::{Captures, Pattern};
use tracing::warn;

use super::{ClientErrorKind, Login, Rejection, User};
use crate::{
    credentials::{ClientSecret, ScramKeys},
    pool::Evidence,
};

/// What the client must be asked for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Challenge {
    None,
    Scram,
    Md5,
    /// The password itself, which [`Authentication::check_text`] checks.
    Text,
    /// A token in the password's place, which [`Authentication::check_token`] checks.
    Token,
    /// The same, but by OAUTHBEARER if the protocol has it.
    Bearer,
}

impl Challenge {
    pub fn is_for_token(self) -> bool {
        matches!(self, Self::Token | Self::Bearer)
    }
}

/// A client that has shown who it is.
pub struct Authenticated<'u> {
    pub grants: Grants<'u>,
    pub method: AuthMethod,
    /// Each name has its own, also among the names that `[users."*"]` stands for. So has each workload.
    pub id: u64,
    /// What a backend can log in with as this client.
    pub secret: Option<ClientSecret>,
}

pub struct Authentication<'l> {
    pub challenge: Challenge,
    /// The current and the previous password. A missing one is faked, so that a client cannot tell.
    pub hashes: [PasswordHashes; 2],
    login: &'l Login<'l>,
    name: &'l [u8],
    method: AuthMethod,
    /// The error is the reason for the log.
    user: Result<&'l User, &'static str>,
    ldap: Option<&'l Ldap>,
    /// Where the hashes came from, if they came from a cache and so may be out of date.
    cached: Option<Lookup<'l>>,
    text: Option<String>,
    evidence: Option<Evidence>,
}

impl<'l> Authentication<'l> {
    /// `uid` is the system user at the other end of a Unix socket.
    pub async fn begin(login: &'l Login<'l>, name: &'l [u8], uid: Option<u32>) -> Result<Self, Rejection> {
        let (users, text) = (&login.directory.users, str::from_utf8(name).ok());
        let (user, arrival) = (users.find(name), login.arrival(text.unwrap_or_default()));
        let rule = login.directory.access.iter().find(|rule| rule.applies_to(&arrival));
        let (usual_method, usual_kind) = users.usual_login();
        let method = rule.and_then(|rule| rule.method).or(user.map(|user| user.rules.method)).unwrap_or(usual_method);
        let mut own = Self {
            challenge: Challenge::None,
            hashes: users.hashes_for(name).await,
            login,
            name,
            method,
            user: user.map(|user| &**user).ok_or("user"),
            ldap: rule.and_then(|rule| rule.ldap.as_ref()).or(user.and_then(|user| user.rules.ldap.as_ref())),
            cached: None,
            text: None,
            evidence: certificate_evidence(login.tls),
        };
        if let Ok(user) = own.user {
            own.user = own.check_identity(user, &arrival, rule, uid).await.map(|()| user);
        }
        if method != AuthMethod::Ldap && !method.takes_token() {
            own.look_up(arrival.user).await?;
        }
        own.challenge = match (own.user, method) {
            (Ok(_), AuthMethod::Trust | AuthMethod::Peer | AuthMethod::Cert) => Challenge::None,
            (Ok(_), _) => method.challenge(own.hashes[0].kind().unwrap_or(usual_kind)),
            (Err(_), _) if method.takes_password() => method.challenge(usual_kind),
            (Err(_), _) => usual_method.challenge(usual_kind),
        };
        let verdict = own.user.err().inspect(|reason| _ = login.attempt.progress.verdict.set(reason));
        let is_in_clear = own.challenge == Challenge::Text || own.challenge.is_for_token();
        if is_in_clear && login.tls.is_none() && !login.peer.is_local() {
            let how = if own.challenge == Challenge::Text { "LDAP" } else { "token" };
            let text = format!("TLS is required for a login by {how}");
            return Err(Rejection::new(verdict.unwrap_or("tls"), ClientErrorKind::TlsRequired, text));
        }
        Ok(own)
    }

    /// Checks all but the password.
    async fn check_identity(
        &self,
        user: &User,
        arrival: &Arrival<'_>,
        rule: Option<&AccessRule>,
        uid: Option<u32>,
    ) -> Result<(), &'static str> {
        let (names, rules) = (self.login.tls.and_then(|tls| tls.names.as_ref()), &user.rules);
        let is_accepted = |identity: &str, own: Option<&Vec<String>>| {
            let listed = rule.and_then(|rule| rule.identities.as_ref()).or(own);
            listed.map_or(identity == arrival.user, |listed| listed.iter().any(|each| each == identity))
        };
        let common_name = names.and_then(|names| names.common.as_deref());
        match self.method {
            _ if !user.may_come_from(arrival.peer) => Err("network"),
            _ if rule.is_none() && !self.login.directory.access.is_empty() => Err("access"),
            _ if Grants::of(user, arrival.user, self.evidence.as_ref(), false).is_err() => Err("certificate"),
            AuthMethod::Reject => Err("access"),
            AuthMethod::Cert if !common_name.is_some_and(|name| is_accepted(name, None)) => Err("certificate"),
            AuthMethod::Peer => {
                let name = system_user(uid.ok_or("peer")?).await.ok_or("peer")?;
                is_accepted(&name, rules.system_users.as_ref()).then_some(()).ok_or("peer")
            }
            _ => Ok(()),
        }
    }

    /// Gets the hashes from the user's `auth_query`, if it has one.
    async fn look_up(&mut self, name: &'l str) -> Result<(), Rejection> {
        let Some(user) = self.user.ok().filter(|user| !user.rules.auth_queries.is_empty()) else { return Ok(()) };
        let Some(lookup) = Lookup::of(self.login, user, name) else {
            self.user = Err("user");
            return Ok(());
        };
        match lookup.get().await {
            Ok((Some(hashes), is_cached)) => (self.hashes[0], self.cached) = (hashes, is_cached.then_some(lookup)),
            Ok((None, _)) => self.user = Err("user"),
            Err(LookupError::Throttled) => self.user = Err("lookup"),
            Err(LookupError::NoDatabase) if lookup.is_in_clients_database() => {
                return Err(self.login.unknown_database());
            }
            Err(error) => return Err(self.unavailable("auth_query", &error)),
        }
        Ok(())
    }

    /// The cause is only logged, since the client is still a stranger.
    fn unavailable(&self, what: &str, cause: &dyn std::fmt::Display) -> Rejection {
        warn!(error = cause.to_string(), "{what} has failed");
        let rejection =
            Rejection::unavailable(format!("the password cannot be checked now, because {what} has failed"));
        self.login.directory.note_refused_login(self.login.database, &rejection);
        rejection
    }

    /// Reads a cached password again, since the client may have a newer one. Returns whether it did.
    async fn refresh(&mut self) -> bool {
        let Some(lookup) = self.cached.take() else { return false };
        lookup.get_again().await.map(|hashes| self.hashes[0] = hashes).is_some()
    }

    pub async fn check_md5(&mut self, salt: [u8; 4], response: &[u8]) -> bool {
        let is_right = |own: &Self| own.hashes.each_ref().map(|hashes| hashes.accepts_md5(own.name, salt, response));
        is_right(self).contains(&true) || self.refresh().await && is_right(self).contains(&true)
    }

    /// Checks a password that the client has sent as it is. Hashing it is slow, so the caller bounds how many run.
    pub async fn check_text(&mut self, password: String) -> Result<bool, Rejection> {
        let is_right = match (self.method, self.ldap.zip(str::from_utf8(self.name).ok()), self.user) {
            (AuthMethod::Ldap, Some((ldap, name)), Ok(_)) => {
                let answer = ldap.check(name, &password, &self.login.frontend.control).await;
                answer.map_err(|error| self.unavailable("LDAP", &error))?
            }
            (AuthMethod::Ldap, ..) => false,
            _ => self.has_hash_of(&password).await || self.refresh().await && self.has_hash_of(&password).await,
        };
        self.text = Some(password).filter(|_| is_right);
        Ok(is_right)
    }

    /// Returns the rules of the user that the client has named, even if the client cannot get in.
    pub fn token_rules(&self) -> Option<&'l JwtRules> {
        self.login.directory.users.find(self.name)?.rules.jwt.as_deref()
    }

    /// Checks a token, and its claims. It fails only if no token of this user can be checked now.
    pub async fn check_token(&mut self, token: &[u8]) -> Result<bool, Rejection> {
        let Ok(user) = self.user else { return Ok(false) };
        let Some((rules, keys)) = user.rules.jwt.as_ref().zip(user.keys.as_ref()) else {
            return Ok(self.refuse_token(&"an access rule asks for a token, and the user has no `jwt`"));
        };
        let outcome = jwt::check(token.into(), rules, keys, &self.login.frontend.token_checks).await;
        let evidence = self.evidence.get_or_insert_default();
        match outcome {
            Ok(claims) => {
                (evidence.subject, evidence.expires_at) = (claims.subject, claims.expires_at);
                evidence.facts.extend(claims.facts);
                let grants = Grants::of(user, &String::from_utf8_lossy(self.name), Some(evidence), true);
                Ok(grants.map_or_else(|mismatch| self.refuse_token(&mismatch), |_| true))
            }
            Err(error @ TokenError::NoKeys) => Err(self.unavailable("reading the issuer's keys", &error)),
            Err(error) => {
                if let TokenError::Invalid { subject, .. } = &error {
                    evidence.subject.clone_from(subject);
                }
                Ok(self.refuse_token(&error))
            }
        }
    }

    fn refuse_token(&mut self, cause: &dyn std::fmt::Display) -> bool {
        self.login.attempt.progress.cause.get_or_init(|| cause.to_string());
        self.user = Err("token");
        false
    }

    async fn has_hash_of(&self, password: &str) -> bool {
        let (hashes, name, password) = (self.hashes.clone(), self.name.to_vec(), password.to_owned());
        let check = move || hashes.map(|hashes| hashes.accepts(&name, &password)).contains(&true);
        tokio::task::spawn_blocking(check).await.unwrap_or(false)
    }

    /// Whether the right password would let the client in.
    pub fn may_succeed(&self) -> bool {
        self.user.is_ok()
    }

    /// Call it with whether the client has met the challenge. Even then it fails if that was only for show.
    pub async fn finish(mut self, is_right: bool, keys: Option<ScramKeys>) -> Result<Authenticated<'l>, Rejection> {
        let has_tried = self.challenge != Challenge::None || self.evidence.is_some();
        self.login.attempt.progress.has_tried.store(has_tried, Relaxed);
        let (name, has_token) = (String::from_utf8_lossy(self.name), self.method.takes_token());
        let grants = self
            .user
            .ok()
            .filter(|_| is_right)
            .and_then(|user| Grants::of(user, &name, self.evidence.as_ref(), has_token).ok());
        let Some(grants) = grants else { return Err(self.reject().await) };
        let (users, current) = (&self.login.directory.users, &self.hashes[0]);
        let mut id = users.id_of(grants.user, self.name);
        if let Some(mut evidence) = self.evidence.take() {
            grants.complete(&name, &mut evidence, has_token);
            id ^= self.login.attempt.progress.evidence.get_or_init(|| evidence).workload;
        }
        if self.method.takes_password() {
            users.note_login(self.method, current.kind());
        }
        // During an overlap the client may have the old password, and the server has the new one.
        let secret = match (&current.password, self.text, keys) {
            (Some(Password::Plain(text)), ..) if self.method != AuthMethod::Ldap => {
                Some(ClientSecret::Password(text.clone()))
            }
            (_, Some(text), _) => Some(ClientSecret::Password(text.into())),
            (Some(Password::Md5(hash)), ..) => Some(ClientSecret::Password(hash.clone())),
            (.., keys) => keys.map(ClientSecret::Scram),
        };
        Ok(Authenticated { grants, method: self.method, id, secret })
    }

    async fn reject(mut self) -> Rejection {
        self.refresh().await;
        self.evidence.take().map(|evidence| self.login.attempt.progress.evidence.set(evidence));
        let rejection = self.login.directory.users.reject(self.name, self.user);
        if rejection.error.kind == ClientErrorKind::Unavailable {
            self.login.directory.note_refused_login(self.login.database, &rejection);
        }
        rejection
    }
}

/// The system may ask a directory server, so this runs off the relay's thread.
async fn system_user(uid: u32) -> Option<String> {
    tokio::task::spawn_blocking(move || uzers::get_user_by_uid(uid)?.name().to_str().map(str::to_owned)).await.ok()?
}
