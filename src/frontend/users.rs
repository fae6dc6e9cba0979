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

use super::{
    ClientErrorKind, ConsoleAccess, Rejection,
    scram::{self, Verifier},
    scramble::ScrambleHashes,
};
use crate::net::Peer;

const SALT_LENGTH: usize = 16;
const FIRST_READ_TIMEOUT: Duration = Duration::from_secs(3);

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
    /// A name that the client's certificate must have.
    pub certificate: Option<String>,
    pub pools: Vec<String>,
    /// `None` allows any address.
    pub networks: Option<Vec<IpNet>>,
    pub max_clients: Option<usize>,
    pub admin: Option<ConsoleAccess>,
    pub may_replicate: bool,
}

pub struct User {
    /// It is never zero, and stays the same across reloads.
    pub(super) id: u64,
    pub rules: UserRules,
    salt: Vec<u8>,
    /// `None` until the password's source has answered once. A reload passes these on to the user's new version.
    passwords: Arc<Mutex<Option<Passwords>>>,
    /// Notified at each login with a wrong password. A reload passes this on too.
    wrong_passwords: Arc<Notify>,
}

/// One password, in each form that a protocol checks.
#[derive(Clone, PartialEq, Eq)]
pub struct PasswordHashes {
    pub scram: Verifier,
    /// These match nothing if the operator gave only a verifier.
    pub scramble: ScrambleHashes,
}

impl PasswordHashes {
    pub fn is_verifier_only(&self) -> bool {
        self.scramble == ScrambleHashes::default() && self.scram.stored_key != scram::Key::default()
    }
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
}

impl Users {
    pub fn none() -> io::Result<Self> {
        let (salt_key, wait_until) = (scram::random()?, Instant::now());
        Ok(Self { by_name: HashMap::new(), unread: Mutex::default(), salt_key, wait_until, last_id: 0 })
    }

    /// Returns the users after a reload. A user that stays keeps its passwords and its clients.
    pub fn successor(&self, rules: impl IntoIterator<Item = UserRules>) -> Self {
        let wait_until = Instant::now() + FIRST_READ_TIMEOUT;
        let mut next = Self { by_name: HashMap::new(), unread: Mutex::default(), wait_until, ..*self };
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

    /// Finds the user, and checks its address and certificate. The error is the reason for the log.
    ///
    /// After an error, still run the password exchange, so that the client cannot tell what was wrong.
    pub fn identify(&self, name: &[u8], peer: Peer, certificate_names: &[String]) -> Result<&User, &'static str> {
        let user = self.get(name).ok_or("user")?;
        match &user.rules.certificate {
            _ if !user.may_come_from(peer) => Err("network"),
            Some(wanted) if !certificate_names.contains(wanted) => Err("certificate"),
            _ => Ok(user),
        }
    }

    /// Returns the error for a failed exchange. `identified` is what [`identify`](Self::identify) returned.
    pub fn reject(&self, name: &[u8], identified: Result<&User, &'static str>) -> Rejection {
        identified.iter().for_each(|user| user.wrong_passwords.notify_one());
        if !self.are_all_read() {
            return Rejection::unavailable("the login failed, and some passwords have not been read from Vault yet");
        }
        let text = format!("password authentication failed for user \"{}\"", String::from_utf8_lossy(name));
        Rejection::new(identified.err().unwrap_or("password"), ClientErrorKind::WrongPassword, text)
    }

    fn salt_for(&self, name: &[u8]) -> Vec<u8> {
        scram::sign(&self.salt_key, name)[..SALT_LENGTH].to_vec()
    }

    /// Returns the current and the previous password. A missing one is faked, so that a client cannot tell.
    pub async fn hashes_for(&self, name: &[u8]) -> [PasswordHashes; 2] {
        // Unknown names wait too, so that the delay does not reveal which users exist.
        while Instant::now() < self.wait_until && !self.are_all_read() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        let fake = PasswordHashes { scram: Verifier::unmatchable(self.salt_for(name)), scramble: Default::default() };
        let passwords = self.get(name).map(|user| user.passwords.lock());
        let passwords = passwords.as_deref().and_then(Option::as_ref);
        let current = passwords.and_then(|known| known.current.as_ref());
        let previous = passwords.and_then(|known| known.previous.as_ref()).filter(|(_, until)| Instant::now() < *until);
        [current, previous.map(|(hashes, _)| hashes)].map(|hashes| hashes.unwrap_or(&fake).clone())
    }
}

impl User {
    /// The old password stays good for `overlap`. This hashes, so never call it on a relay thread.
    pub fn set_password(&self, password: &Password, overlap: Duration) {
        let hashes = match password {
            Password::Plain(text) => PasswordHashes {
                scram: Verifier::of_password(text.expose_secret(), self.salt.clone()),
                scramble: ScrambleHashes::of_password(text.expose_secret()),
            },
            Password::Stored(verifier) => PasswordHashes { scram: verifier.clone(), scramble: Default::default() },
        };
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

    pub fn may_use(&self, pool: &str) -> bool {
        self.rules.pools.iter().any(|granted| granted == pool)
    }
}
