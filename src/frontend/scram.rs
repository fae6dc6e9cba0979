//! The keys of SCRAM-SHA-256 (RFC 5802 and 7677), in which users' passwords are kept.

use std::io;

use aws_lc_rs::{digest, hmac};
use base64::{Engine, prelude::BASE64_STANDARD as BASE64};
use pgwire::api::auth::sasl::scram::gen_salted_password;
use subtle::ConstantTimeEq;

const ITERATIONS: u32 = 4096;
const PREFIX: &str = "SCRAM-SHA-256$";

pub type Key = [u8; 32];

/// What a server stores for a password. It can check a login, and cannot be used to make one.
#[derive(Clone, PartialEq, Eq)]
pub struct Verifier {
    pub salt: Vec<u8>,
    pub iterations: u32,
    pub stored_key: Key,
    pub server_key: Key,
}

pub fn sign(key: &[u8], text: &[u8]) -> Key {
    let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), text);
    tag.as_ref().try_into().unwrap_or_default()
}

pub fn hash(bytes: &[u8]) -> Key {
    digest::digest(&digest::SHA256, bytes).as_ref().try_into().unwrap_or_default()
}

impl Verifier {
    /// This is slow by design, so never call it on a relay thread.
    pub fn of_password(password: &str, salt: Vec<u8>) -> Self {
        let salted = gen_salted_password(password, &salt, ITERATIONS as usize);
        let (stored_key, server_key) = (hash(&sign(&salted, b"Client Key")), sign(&salted, b"Server Key"));
        Self { salt, iterations: ITERATIONS, stored_key, server_key }
    }

    /// Checks a password that a client has sent in clear text. This is as slow as [`of_password`](Self::of_password).
    pub fn accepts(&self, password: &str) -> bool {
        let salted = gen_salted_password(password, &self.salt, self.iterations as usize);
        hash(&sign(&salted, b"Client Key")).ct_eq(&self.stored_key).into()
    }

    /// Returns a verifier that no proof passes, since none hashes to zeros.
    pub fn unmatchable(salt: Vec<u8>) -> Self {
        Self { salt, iterations: ITERATIONS, stored_key: [0; 32], server_key: [0; 32] }
    }

    /// Returns `Ok(None)` if the text is not meant as a verifier.
    pub fn parse(text: &str) -> Result<Option<Self>, &'static str> {
        let Some(rest) = text.strip_prefix(PREFIX) else { return Ok(None) };
        let parsed = || {
            let ((iterations, salt), keys) =
                rest.split_once('$').and_then(|(first, keys)| Some((first.split_once(':')?, keys)))?;
            let [stored_key, server_key] =
                <[_; 2]>::from(keys.split_once(':')?).map(|key| BASE64.decode(key).ok()?.try_into().ok());
            let iterations = iterations.parse().ok().filter(|count| *count > 0)?;
            Some(Self { salt: BASE64.decode(salt).ok()?, iterations, stored_key: stored_key?, server_key: server_key? })
        };
        parsed()
            .map(Some)
            .ok_or("it starts like a SCRAM verifier but is damaged; make it again with `leasepool hash-password`")
    }
}

pub fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    aws_lc_rs::rand::fill(&mut bytes).map_err(io::Error::other)?;
    Ok(bytes)
}
