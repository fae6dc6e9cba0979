//! A password in the forms that an operator or a database may give, and the hashes that check a login against it.

use std::fmt;

use md5::{Digest, Md5};
use secrecy::{ExposeSecret, SecretString};
use subtle::ConstantTimeEq;

use crate::frontend::{scram::Verifier, scramble::ScrambleHashes};

#[derive(Clone)]
pub enum Password {
    Plain(SecretString),
    Stored(Verifier),
    /// PostgreSQL's hash of the password and the user's name, with `md5` in front.
    Md5(SecretString),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PasswordKind {
    Plain,
    Stored,
    Md5,
}

/// PostgreSQL takes any password of this form for a hash.
pub fn is_md5_hash(text: &str) -> bool {
    let is_digit = |byte: u8| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
    text.strip_prefix("md5").is_some_and(|hex| hex.len() == 32 && hex.bytes().all(is_digit))
}

fn md5_of(first: &[u8], second: &[u8]) -> String {
    format!("md5{:032x}", u128::from_be_bytes(Md5::new().chain_update(first).chain_update(second).finalize().into()))
}

/// Returns the answer to PostgreSQL's MD5 challenge. `password` may be a hash already.
pub fn md5_response(user: &[u8], password: &str, salt: [u8; 4]) -> String {
    let hash = if is_md5_hash(password) { password.to_owned() } else { md5_of(password.as_bytes(), user) };
    md5_of(&hash.as_bytes()["md5".len()..], &salt)
}

impl Password {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        match Verifier::parse(text)? {
            Some(verifier) => Ok(Self::Stored(verifier)),
            None if text.is_empty() => Err("the password is empty"),
            None if is_md5_hash(text) => Ok(Self::Md5(text.into())),
            None => Ok(Self::Plain(text.into())),
        }
    }
}

impl PartialEq for Password {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Plain(own), Self::Plain(other)) | (Self::Md5(own), Self::Md5(other)) => {
                own.expose_secret() == other.expose_secret()
            }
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

/// One password, in each form that a protocol checks. A form that cannot be derived from it matches nothing.
#[derive(Clone, PartialEq)]
pub struct PasswordHashes {
    pub scram: Verifier,
    pub scramble: ScrambleHashes,
    pub(super) password: Option<Password>,
}

impl PasswordHashes {
    /// With no password, nothing matches. A plain one is hashed slowly, so never pass that on a relay thread.
    pub fn new(password: Option<Password>, salt: Vec<u8>) -> Self {
        let (scram, scramble) = match &password {
            Some(Password::Plain(text)) => {
                (Verifier::of_password(text.expose_secret(), salt), ScrambleHashes::of_password(text.expose_secret()))
            }
            Some(Password::Stored(verifier)) => (verifier.clone(), ScrambleHashes::default()),
            Some(Password::Md5(_)) | None => (Verifier::unmatchable(salt), ScrambleHashes::default()),
        };
        Self { scram, scramble, password }
    }

    pub fn kind(&self) -> Option<PasswordKind> {
        Some(match self.password.as_ref()? {
            Password::Plain(_) => PasswordKind::Plain,
            Password::Stored(_) => PasswordKind::Stored,
            Password::Md5(_) => PasswordKind::Md5,
        })
    }

    pub(super) fn accepts_md5(&self, user: &[u8], salt: [u8; 4], response: &[u8]) -> bool {
        let Some(Password::Plain(known) | Password::Md5(known)) = &self.password else { return false };
        md5_response(user, known.expose_secret(), salt).as_bytes().ct_eq(response).into()
    }

    /// This is as slow as [`new`](Self::new), whatever is known.
    pub(super) fn accepts(&self, user: &[u8], password: &str) -> bool {
        let is_hashed_to = |hash: &str| md5_of(password.as_bytes(), user).as_bytes().ct_eq(hash.as_bytes()).into();
        self.scram.accepts(password)
            || matches!(&self.password, Some(Password::Md5(hash)) if is_hashed_to(hash.expose_secret()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_password_and_its_md5_hash_give_the_answer_that_a_driver_gives() {
        let (salt, hash) = ([1, 2, 3, 4], "md545f2603610af569b6155c45067268c6b");
        let expected = postgres_protocol::authentication::md5_hash(b"admin", b"1234", salt);
        for known in ["1234", hash] {
            let hashes = PasswordHashes::new(Password::parse(known).ok(), vec![0]);
            assert!(hashes.accepts_md5(b"admin", salt, expected.as_bytes()) && hashes.accepts(b"admin", "1234"));
            assert!(!hashes.accepts_md5(b"admin", [0; 4], expected.as_bytes()) && !hashes.accepts(b"admin", hash));
        }
        assert!(!PasswordHashes::new(None, vec![0]).accepts_md5(b"admin", salt, b""));
    }
}
