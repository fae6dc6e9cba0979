//! The login of a pool whose backends log in as its clients did.

use parking_lot::Mutex;
use secrecy::SecretString;

use super::{Conninfo, Syntax};

/// The keys with which a SCRAM login can be made without the password. They fit only the salt that they came from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct ScramKeys {
    pub client_key: [u8; 32],
    pub server_key: [u8; 32],
}

/// What a client's login has left leasepool with.
#[derive(Clone)]
pub enum ClientSecret {
    /// A password, or PostgreSQL's MD5 hash of one.
    Password(SecretString),
    Scram(ScramKeys),
}

/// One user's name, and the secret from its newest login.
pub struct ClientLogin {
    user: String,
    secret: Mutex<Option<ClientSecret>>,
}

impl ClientLogin {
    pub fn new(user: &str) -> Self {
        Self { user: user.to_owned(), secret: Mutex::default() }
    }

    pub fn set_secret(&self, secret: ClientSecret) {
        *self.secret.lock() = Some(secret);
    }

    pub(super) fn read(&self, syntax: &'static Syntax) -> Conninfo {
        Conninfo::of_login(syntax, Some(&self.user), self.secret.lock().clone())
    }
}
