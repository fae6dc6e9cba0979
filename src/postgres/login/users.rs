//! Who may log in, from where, with what, and to which pools.

use std::{
    collections::HashMap,
    fmt, io,
    sync::Arc,
    time::{Duration, Instant},
};

use ipnet::IpNet;
use parking_lot::Mutex;
use secrecy::{ExposeSecret, SecretString};
use tokio::sync::Notify;

use super::scram::{self, Verifier};
use crate::{net::Peer, postgres::Access};

const SALT_LENGTH: usize = 16;
const FIRST_READ_PATIENCE: Duration = Duration::from_secs(3);

/// A password as an operator may give it: plainly, or as a verifier.
#[derive(Clone)]
pub enum Password {
    Plain(SecretString),
    Stored(Verifier),
}

impl Password {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        match Verifier::parse(text)? {
            Some(verifier) => Ok(Self::Stored(verifier)),
            None if text.is_empty() => Err("the password is empty"),
            None => Ok(Self::Plain(text.into())),
        }
    }
}

impl PartialEq for Password {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Plain(own), Self::Plain(other)) => own.expose_secret() == other.expose_secret(),
            (Self::Stored(own), Self::Stored(other)) => own == other,
            _ => false,
        }
    }
}

impl fmt::Debug for Password {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("[redacted]")
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct UserRules {
    pub name: String,
    pub has_password: bool,
    /// A name that its client certificate must bear.
    pub certificate: Option<String>,
    pub pools: Vec<String>,
    /// `None` is anywhere.
    pub networks: Option<Vec<IpNet>>,
    pub max_clients: Option<usize>,
    pub admin: Option<Access>,
    pub may_replicate: bool,
}

pub struct User {
    /// Never zero.
    pub(in crate::postgres) id: u64,
    pub rules: UserRules,

    salt: Vec<u8>,
    /// `None` until its source has answered once. They are shared with what a reload makes of this user.
    passwords: Arc<Mutex<Option<Passwords>>>,
    /// Shared in the same way.
    wrong_passwords: Arc<Notify>,
}

#[derive(Default)]
struct Passwords {
    current: Option<Verifier>,
    previous: Option<(Verifier, Instant)>,
}

/// With none, every client is let in.
pub struct Users {
    by_name: HashMap<Vec<u8>, Arc<User>>,
    /// Those whose passwords may not have been read yet.
    unread: Mutex<Vec<Arc<User>>>,
    /// Gives each name, known or not, a salt that stays the same.
    salt_key: [u8; 32],
    /// Until then, a login waits for passwords that are still being read.
    patient_until: Instant,
    last_id: u64,
}

impl Users {
    pub fn none() -> io::Result<Self> {
        Ok(Self {
            by_name: HashMap::new(),
            unread: Mutex::default(),
            salt_key: super::random()?,
            patient_until: Instant::now(),
            last_id: 0,
        })
    }

    /// A user that stays keeps its passwords and its clients.
    pub fn successor(&self, rules: impl IntoIterator<Item = UserRules>) -> Self {
        let mut next = Self {
            by_name: HashMap::new(),
            unread: Mutex::default(),
            patient_until: Instant::now() + FIRST_READ_PATIENCE,
            ..*self
        };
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
            let user = Arc::new(User { id, rules, salt: self.salt_for(&name), passwords, wrong_passwords });
            next.unread.get_mut().push(user.clone());
            next.by_name.insert(name, user);
        }
        next
    }

    pub fn is_empty(&self) -> bool {
        self.by_name.is_empty()
    }

    pub fn get(&self, name: &[u8]) -> Option<&Arc<User>> {
        self.by_name.get(name)
    }

    /// By name.
    pub fn all(&self) -> Vec<&UserRules> {
        let mut all: Vec<_> = self.by_name.values().map(|user| &user.rules).collect();
        all.sort_unstable_by_key(|rules| &rules.name);
        all
    }

    /// Logins ask this, so it passes over each user only once: one that was read stays so.
    pub fn are_all_read(&self) -> bool {
        let mut unread = self.unread.lock();
        while unread.pop_if(|user| user.passwords.lock().is_some()).is_some() {}
        unread.is_empty()
    }

    fn salt_for(&self, name: &[u8]) -> Vec<u8> {
        scram::sign(&self.salt_key, name)[..SALT_LENGTH].to_vec()
    }

    /// The current and the previous password. What is missing is made up, so that nothing shows it is.
    pub(super) async fn verifiers_for(&self, name: &[u8]) -> [Verifier; 2] {
        // For every name alike, so that the wait tells nothing.
        while Instant::now() < self.patient_until && !self.are_all_read() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        let fake = Verifier::unmatchable(self.salt_for(name));
        let passwords = self.get(name).map(|user| user.passwords.lock());
        let passwords = passwords.as_deref().and_then(Option::as_ref);
        let current = passwords.and_then(|known| known.current.as_ref());
        let previous = passwords.and_then(|known| known.previous.as_ref()).filter(|(_, until)| Instant::now() < *until);
        [current, previous.map(|(verifier, _)| verifier)].map(|verifier| verifier.unwrap_or(&fake).clone())
    }
}

impl User {
    /// The one before stays good for `overlap`. Hashes, so never call it on a relay thread.
    pub fn set_password(&self, password: &Password, overlap: Duration) {
        let verifier = match password {
            Password::Plain(text) => Verifier::of_password(text.expose_secret(), self.salt.clone()),
            Password::Stored(verifier) => verifier.clone(),
        };
        let mut passwords = self.passwords.lock();
        let passwords = passwords.get_or_insert_default();
        if let Some(old) = passwords.current.replace(verifier.clone()).filter(|old| *old != verifier) {
            passwords.previous = Some((old, Instant::now() + overlap));
        }
    }

    /// It stays good for `overlap`, and has no successor yet.
    pub fn retire_password(&self, overlap: Duration) {
        if let Some(passwords) = &mut *self.passwords.lock()
            && let Some(old) = passwords.current.take()
        {
            passwords.previous = Some((old, Instant::now() + overlap));
        }
    }

    /// Its source says that there is none.
    pub fn withdraw_password(&self) {
        *self.passwords.lock() = Some(Passwords::default());
    }

    pub(super) fn report_wrong_password(&self) {
        self.wrong_passwords.notify_one();
    }

    /// Returns once a login has had a wrong password, at once if one has since the last call.
    pub async fn wrong_password(&self) {
        self.wrong_passwords.notified().await;
    }

    pub fn may_come_from(&self, peer: Peer) -> bool {
        self.rules.networks.as_ref().is_none_or(|networks| peer.is_within(networks))
    }

    pub fn may_use(&self, pool: &str) -> bool {
        self.rules.pools.iter().any(|granted| granted == pool)
    }
}
