//! The server's side of SCRAM-SHA-256 (RFC 5802 and 7677). Pure.
//!
//! pgwire's exchange is tied to one verifier, and a password that is being rotated has two.

use aws_lc_rs::{digest, hmac};
use base64::{Engine, prelude::BASE64_STANDARD as BASE64};
use pgwire::api::auth::sasl::scram::gen_salted_password;
use postgres_protocol::authentication::sasl::{SCRAM_SHA_256, SCRAM_SHA_256_PLUS};
use subtle::ConstantTimeEq;

use crate::postgres::wire::{Fields, Violation};

pub const ITERATIONS: u32 = 4096;
const PREFIX: &str = "SCRAM-SHA-256$";
const MALFORMED: Violation = Violation("malformed SCRAM message");

type Key = [u8; 32];

/// What PostgreSQL stores for a password. It checks a login, and is of no use for making one.
#[derive(Clone, PartialEq, Eq)]
pub struct Verifier {
    pub salt: Vec<u8>,
    pub iterations: u32,
    stored_key: Key,
    server_key: Key,
}

pub fn sign(key: &[u8], text: &[u8]) -> Key {
    let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), text);
    tag.as_ref().try_into().unwrap_or_default()
}

pub fn hash(bytes: &[u8]) -> Key {
    digest::digest(&digest::SHA256, bytes).as_ref().try_into().unwrap_or_default()
}

impl Verifier {
    /// Slow by design, so never call it on a relay thread.
    pub fn of_password(password: &str, salt: Vec<u8>) -> Self {
        let salted = gen_salted_password(password, &salt, ITERATIONS as usize);
        let (stored_key, server_key) = (hash(&sign(&salted, b"Client Key")), sign(&salted, b"Server Key"));
        Self { salt, iterations: ITERATIONS, stored_key, server_key }
    }

    /// No proof passes it, since none hashes to zeros.
    pub fn unmatchable(salt: Vec<u8>) -> Self {
        Self { salt, iterations: ITERATIONS, stored_key: [0; 32], server_key: [0; 32] }
    }

    /// `Ok(None)` if the text is a plain password.
    pub fn parse(text: &str) -> Result<Option<Self>, &'static str> {
        if text
            .strip_prefix("md5")
            .is_some_and(|hex| hex.len() == 32 && hex.bytes().all(|byte| byte.is_ascii_hexdigit()))
        {
            return Err("an MD5 hash cannot check a SCRAM login; use `leasepool hash-password`");
        }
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

pub fn mechanisms(can_bind: bool) -> Vec<u8> {
    let plus = if can_bind { format!("{SCRAM_SHA_256_PLUS}\0") } else { String::new() };
    format!("{plus}{SCRAM_SHA_256}\0\0").into_bytes()
}

/// An exchange that has had the client's first message.
pub struct Exchange {
    client_first_bare: String,
    pub server_first: String,
    /// How the client's last message must start: its channel binding, and the whole nonce.
    expected_start: String,
}

impl Exchange {
    /// `message` is the body of a SASLInitialResponse, and `binding` the hash of our certificate, if TLS is on.
    pub fn begin(message: &[u8], binding: Option<&[u8]>, verifier: &Verifier, nonce: &[u8]) -> Result<Self, Violation> {
        let mut fields = Fields(message);
        let mechanism = str::from_utf8(fields.text()?).map_err(|_| MALFORMED)?;
        let first = str::from_utf8(fields.value()?.ok_or(MALFORMED)?).map_err(|_| MALFORMED)?;
        let (flag, bare) = first.split_once(",,").ok_or(MALFORMED)?;
        let bound_to = match (mechanism, flag, binding) {
            (SCRAM_SHA_256_PLUS, "p=tls-server-end-point", Some(hash)) => hash,
            (SCRAM_SHA_256, "n", _) | (SCRAM_SHA_256, "y", None) => &[],
            // The client could bind, and was told that we cannot: someone has edited our offer.
            (SCRAM_SHA_256, "y", Some(_)) => return Err(Violation("SCRAM channel binding negotiation error")),
            _ => {
                return Err(Violation(
                    "the SASL mechanism is not on offer, or does not agree with its channel binding",
                ));
            }
        };
        let mut attributes = bare.split(',');
        let user_and_nonce = attributes.next().filter(|user| user.starts_with("n=")).and(attributes.next());
        let client_nonce = user_and_nonce.and_then(|nonce| nonce.strip_prefix("r="));
        let client_nonce =
            client_nonce.filter(|nonce| nonce.bytes().all(|byte| byte.is_ascii_graphic())).ok_or(MALFORMED)?;
        let nonce = format!("r={client_nonce}{}", BASE64.encode(nonce));
        Ok(Self {
            client_first_bare: bare.to_owned(),
            server_first: format!("{nonce},s={},i={}", BASE64.encode(&verifier.salt), verifier.iterations),
            expected_start: format!("c={},{nonce},", BASE64.encode([flag.as_bytes(), b",,", bound_to].concat())),
        })
    }

    /// Our last message, if the proof fits one of `verifiers`. It costs the same whichever does, or none.
    pub fn finish(&self, message: &[u8], verifiers: [&Verifier; 2]) -> Result<Option<String>, Violation> {
        let last = str::from_utf8(message).map_err(|_| MALFORMED)?;
        let (without_proof, proof) = last.rsplit_once(",p=").ok_or(MALFORMED)?;
        let proof: Key = BASE64.decode(proof).ok().and_then(|proof| proof.try_into().ok()).ok_or(MALFORMED)?;
        if !last.starts_with(&self.expected_start) {
            return Err(Violation("the SCRAM channel binding or nonce does not match"));
        }
        let signed = format!("{},{},{without_proof}", self.client_first_bare, self.server_first);
        let [current, previous] = verifiers.map(|verifier| {
            let signature = sign(&verifier.stored_key, signed.as_bytes());
            let client_key: Key = std::array::from_fn(|index| proof[index] ^ signature[index]);
            let answer = format!("v={}", BASE64.encode(sign(&verifier.server_key, signed.as_bytes())));
            bool::from(hash(&client_key).ct_eq(&verifier.stored_key)).then_some(answer)
        });
        Ok(current.or(previous))
    }
}

#[cfg(test)]
mod tests {
    use postgres_protocol::authentication::sasl::{ChannelBinding, ScramSha256};

    use super::*;

    fn log_in(
        password: &str,
        mechanism: &str,
        binding: ChannelBinding,
        ours: Option<&[u8]>,
    ) -> Result<bool, Violation> {
        let verifiers = ["new", "o\u{ad}ld"].map(|password| Verifier::of_password(password, b"salt".to_vec()));
        let mut client = ScramSha256::new(password.as_bytes(), binding);
        let length = (client.message().len() as u32).to_be_bytes();
        let first = [mechanism.as_bytes(), b"\0", &length, client.message()].concat();
        let exchange = Exchange::begin(&first, ours, &verifiers[0], b"nonce")?;
        client.update(exchange.server_first.as_bytes()).unwrap();
        let last = exchange.finish(client.message(), verifiers.each_ref())?;
        Ok(last.map(|last| client.finish(last.as_bytes()).unwrap()).is_some())
    }

    #[test]
    fn either_password_passes_and_no_other() {
        let passes = |password| log_in(password, SCRAM_SHA_256, ChannelBinding::unsupported(), None).unwrap();
        assert_eq!(["new", "old", "other", ""].map(passes), [true, true, false, false]);
    }

    #[test]
    fn the_mechanism_the_flag_and_the_certificate_must_agree() {
        let (bound, ours) = (|hash: &[u8]| ChannelBinding::tls_server_end_point(hash.to_vec()), Some(&b"ours"[..]));
        assert_eq!(log_in("new", SCRAM_SHA_256_PLUS, bound(b"ours"), ours), Ok(true));
        assert_eq!(log_in("new", SCRAM_SHA_256, ChannelBinding::unrequested(), None), Ok(true));
        assert!(log_in("new", SCRAM_SHA_256_PLUS, bound(b"theirs"), ours).is_err());
        assert!(log_in("new", SCRAM_SHA_256_PLUS, bound(b""), None).is_err());
        assert!(log_in("new", SCRAM_SHA_256_PLUS, ChannelBinding::unsupported(), ours).is_err());
        assert!(log_in("new", SCRAM_SHA_256, bound(b"ours"), ours).is_err());
        assert!(log_in("new", SCRAM_SHA_256, ChannelBinding::unrequested(), ours).is_err());
    }
}
