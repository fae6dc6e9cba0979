//! Who may log in, from where, with what, and to which pools.

use std::{
    collections::HashMap,
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use ipnet::IpNet;
use parking_lot::Mutex;
use tokio::{runtime::Handle, sync::Notify};

use super::{
    ClientErrorKind, ConsoleAccess, Rejection,
    auth::{
        AuthMethod, AuthQuery, Condition, Ldap, Lookups, Password, PasswordHashes, PasswordKind, Pattern,
        jwt::{JwtRules, KeyCache, KeySource},
    },
    scram,
};
use crate::net::Peer;

/// The user that stands for every name that is not listed.
pub const ANY_USER: &str = "*";
const SALT_LENGTH: usize = 16;
const FIRST_READ_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Debug, Clone)]
pub struct UserRules {
    pub name: String,
    pub method: AuthMethod,
    pub has_password: bool,
    /// The first that applies to a client's database gives its password.
    pub auth_queries: Vec<AuthQuery>,
    pub ldap: Option<Ldap>,
    /// The system users that `peer` accepts, in place of the user's own name.
    pub system_users: Option<Vec<String>>,
    /// A name that the client's certificate must have.
    pub certificate: Option<Condition>,
    pub jwt: Option<Arc<JwtRules>>,
    /// Each is a pool's name, or a pattern of names.
    pub pools: Vec<String>,
    /// The grants that a token's claims or a certificate's name fill in.
    pub captured_pools: Vec<Pattern>,
    /// `None` allows any address.
    pub networks: Option<Vec<IpNet>>,
    pub max_clients: Option<usize>,
    pub admin: Option<ConsoleAccess>,
    pub may_replicate: bool,
}

pub struct User {
    /// It is never zero, and stays the same across reloads.
    id: u64,
    pub rules: UserRules,
    pub(super) keys: Option<Arc<KeyCache>>,
    salt: Vec<u8>,
    /// `None` until the password's source has answered once. A reload passes these on to the user's new version.
    passwords: Arc<Mutex<Option<Passwords>>>,
    /// Notified at each login with a wrong password. A reload passes this on too.
    wrong_passwords: Arc<Notify>,
}

#[derive(Default)]
struct Passwords {
    current: Option<PasswordHashes>,
    previous: Option<(PasswordHashes, Instant)>,
}

/// The configured users. If there are none, every client is let in.
pub struct Users {
    by_name: HashMap<Vec<u8>, Arc<User>>,
    /// The users whose passwords may not have been read yet.
    unread: Mutex<Vec<Arc<User>>>,
    /// Gives each name, known or not, a salt that stays the same.
    salt_key: [u8; 32],
    /// Until this time, a login waits for passwords that are still being read.
    wait_until: Instant,
    last_id: u64,
    /// How the last good login with a password went.
    usual_login: Mutex<Option<(AuthMethod, PasswordKind)>>,
    pub(super) lookups: Lookups,
    /// A reload passes these on, so that it loses no keys while their issuer is down.
    keys: HashMap<KeySource, Arc<KeyCache>>,
    /// Whether any user has `disconnect_on_expiry`.
    pub(super) has_expiring_clients: bool,
}

impl Users {
    pub fn none() -> io::Result<Self> {
        Ok(Self::empty(scram::random()?, Instant::now(), 0))
    }

    fn empty(salt_key: [u8; 32], wait_until: Instant, last_id: u64) -> Self {
        let (by_name, unread, usual_login, lookups, keys) = Default::default();
        Self { by_name, unread, salt_key, wait_until, last_id, usual_login, lookups, keys, has_expiring_clients: false }
    }

    /// Returns the users after a reload. A user that stays keeps its passwords and its clients. The keys for
    /// tokens are read on `runtime`.
    pub fn successor(&self, rules: impl IntoIterator<Item = UserRules>, runtime: &Handle) -> Self {
        let mut next = Self::empty(self.salt_key, Instant::now() + FIRST_READ_TIMEOUT, self.last_id);
        for rules in rules {
            let name = rules.name.clone().into_bytes();
            let known = self.get(&name);
            next.last_id += 1;
            let passwords = match known {
                Some(known) if known.rules.has_password == rules.has_password => known.passwords.clone(),
                _ => Arc::new(Mutex::new((!rules.has_password).then(Passwords::default))),
            };
            let (id, wrong_passwords) =
                known.map_or_else(|| (next.last_id, Arc::default()), |known| (known.id, known.wrong_passwords.clone()));
            let keys = rules.jwt.as_ref().map(|jwt| {
                next.has_expiring_clients |= jwt.disconnect_on_expiry;
                let kept = || self.keys.get(&jwt.keys).cloned().inspect(|keys| keys.request_refresh());
                let start = || Arc::new(KeyCache::start(jwt.keys.clone(), runtime));
                next.keys.entry(jwt.keys.clone()).or_insert_with(|| kept().unwrap_or_else(start)).clone()
            });
            let user = Arc::new(User { id, rules, keys, salt: self.salt_for(&name), passwords, wrong_passwords });
            next.unread.get_mut().push(user.clone());
            next.by_name.insert(name, user);
        }
        next
    }

    pub fn is_empty(&self) -> bool {
        self.by_name.is_empty()
    }

    pub fn take_tokens(&self) -> bool {
        !self.keys.is_empty()
    }

    /// Returns how long ago the keys were read that are most out of date, or `None` if some never were.
    pub fn age_of_keys(&self) -> Option<Duration> {
        self.keys.values().try_fold(Duration::ZERO, |oldest, keys| Some(oldest.max(keys.age()?)))
    }

    pub fn get(&self, name: &[u8]) -> Option<&Arc<User>> {
        self.by_name.get(name)
    }

    /// Returns the user that a client of this name logs in as.
    pub(super) fn find(&self, name: &[u8]) -> Option<&Arc<User>> {
        let is_fit = |name: &str| !name.is_empty() && !name.contains(char::is_control);
        self.get(name).or_else(|| self.get(ANY_USER.as_bytes()).filter(|_| str::from_utf8(name).is_ok_and(is_fit)))
    }

    /// The top bit keeps the ids of unlisted names apart from those of listed users.
    pub(super) fn id_of(&self, user: &User, name: &[u8]) -> u64 {
        let hashed = || scram::sign(&scram::hash(&self.salt_key), name).first_chunk().copied().map(u64::from_le_bytes);
        if user.rules.name == ANY_USER { hashed().unwrap_or_default() | 1 << 63 } else { user.id }
    }

    /// Returns what a login that cannot succeed should look like. Before any has, it goes by the first listed user.
    pub(super) fn usual_login(&self) -> (AuthMethod, PasswordKind) {
        let (method, kind) = *self.usual_login.lock().get_or_insert_with(|| {
            let of_user = |user: &Arc<User>| {
                let kind = user.passwords.lock().as_ref().and_then(|known| known.current.as_ref()?.kind());
                let method = Some(user.rules.method).filter(|method| method.takes_password());
                (kind.is_some() || method.is_some()).then_some((user.id, method, kind))
            };
            let (_, method, kind) =
                self.by_name.values().filter_map(of_user).min_by_key(|(id, ..)| *id).unwrap_or_default();
            (method.unwrap_or(AuthMethod::Password), kind.unwrap_or(PasswordKind::Stored))
        });
        // OAUTHBEARER must name an issuer, which an unknown user does not have.
        (if method == AuthMethod::Oauth { AuthMethod::Jwt } else { method }, kind)
    }

    pub(super) fn note_login(&self, method: AuthMethod, kind: Option<PasswordKind>) {
        *self.usual_login.lock() = Some((method, kind.unwrap_or(PasswordKind::Stored)));
    }

    /// Lists the users in the order of their names.
    pub fn all(&self) -> Vec<&UserRules> {
        let mut all: Vec<_> = self.by_name.values().map(|user| &user.rules).collect();
        all.sort_unstable_by_key(|rules| &rules.name);
        all
    }

    /// Logins call this, so it looks at each user only until that user has been read.
    pub fn are_all_read(&self) -> bool {
        let mut unread = self.unread.lock();
        while unread.pop_if(|user| user.passwords.lock().is_some()).is_some() {}
        unread.is_empty()
    }

    /// Returns the error for a failed login. `identified` is the user, or else the reason for the log.
    pub(super) fn reject(&self, name: &[u8], identified: Result<&User, &'static str>) -> Rejection {
        identified.iter().for_each(|user| user.wrong_passwords.notify_one());
        if !self.are_all_read() {
            return Rejection::unavailable("the login failed, and some passwords have not been read from Vault yet");
        }
        let text = format!("password authentication failed for user \"{}\"", String::from_utf8_lossy(name));
        Rejection::new(identified.err().unwrap_or("password"), ClientErrorKind::WrongPassword, text)
    }

    pub(super) fn salt_for(&self, name: &[u8]) -> Vec<u8> {
        scram::sign(&self.salt_key, name)[..SALT_LENGTH].to_vec()
    }

    /// Returns the current and the previous password. A missing one is faked, so that a client cannot tell.
    pub(super) async fn hashes_for(&self, name: &[u8]) -> [PasswordHashes; 2] {
        // Unknown names wait too, so that the delay does not reveal which users exist.
        while Instant::now() < self.wait_until && !self.are_all_read() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        let fake = PasswordHashes::new(None, self.salt_for(name));
        let passwords = self.find(name).map(|user| user.passwords.lock());
        let passwords = passwords.as_deref().and_then(Option::as_ref);
        let current = passwords.and_then(|known| known.current.as_ref());
        let previous = passwords.and_then(|known| known.previous.as_ref()).filter(|(_, until)| Instant::now() < *until);
        [current, previous.map(|(hashes, _)| hashes)].map(|hashes| hashes.unwrap_or(&fake).clone())
    }
}

impl User {
    /// The old password stays good for `overlap`. This hashes, so never call it on a relay thread.
    pub fn set_password(&self, password: &Password, overlap: Duration) {
        let hashes = PasswordHashes::new(Some(password.clone()), self.salt.clone());
        let mut passwords = self.passwords.lock();
        let passwords = passwords.get_or_insert_default();
        if let Some(old) = passwords.current.replace(hashes.clone()).filter(|old| *old != hashes) {
            passwords.previous = Some((old, Instant::now() + overlap));
        }
    }

    /// Lets the current password expire after `overlap`, with no new one yet.
    pub fn retire_password(&self, overlap: Duration) {
        if let Some(passwords) = &mut *self.passwords.lock()
            && let Some(old) = passwords.current.take()
        {
            passwords.previous = Some((old, Instant::now() + overlap));
        }
    }

    /// Ends both passwords at once, since their source says that there is none.
    pub fn withdraw_password(&self) {
        *self.passwords.lock() = Some(Passwords::default());
    }

    /// Waits for a login with a wrong password. It returns at once if there was one since the last call.
    pub async fn wrong_password(&self) {
        self.wrong_passwords.notified().await;
    }

    pub fn may_come_from(&self, peer: Peer) -> bool {
        self.rules.networks.as_ref().is_none_or(|networks| peer.is_within(networks))
    }
}
