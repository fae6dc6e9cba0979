//! The server's side of SCRAM-SHA-256 (RFC 5802 and 7677). This file does no I/O.
//!
//! pgwire's exchange is tied to one verifier, and a password that is being rotated has two.

use base64::{Engine, prelude::BASE64_STANDARD as BASE64};
use postgres_protocol::authentication::sasl::{SCRAM_SHA_256, SCRAM_SHA_256_PLUS};
use subtle::ConstantTimeEq;

use crate::{
    credentials::ScramKeys,
    frontend::scram::{Key, Verifier, hash, sign},
    postgres::wire::{Fields, Violation},
};

const MALFORMED: Violation = Violation("malformed SCRAM message");

pub fn mechanisms(can_bind: bool) -> Vec<String> {
    can_bind.then_some(SCRAM_SHA_256_PLUS).into_iter().chain([SCRAM_SHA_256]).map(String::from).collect()
}

/// An exchange that has had the client's first message.
pub struct ServerExchange {
    client_first_bare: String,
    pub server_first: String,
    /// How the client's last message must start: its channel binding, and the whole nonce.
    expected_start: String,
}

impl ServerExchange {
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

    /// Returns the server's last message and the client's keys, if the proof fits one of `verifiers`. It takes the same
    /// time in every case.
    pub fn finish(&self, message: &[u8], verifiers: [&Verifier; 2]) -> Result<Option<(String, ScramKeys)>, Violation> {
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
            bool::from(hash(&client_key).ct_eq(&verifier.stored_key))
                .then_some((answer, ScramKeys { client_key, server_key: verifier.server_key }))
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
        let exchange = ServerExchange::begin(&first, ours, &verifiers[0], b"nonce")?;
        client.update(exchange.server_first.as_bytes()).unwrap();
        let last = exchange.finish(client.message(), verifiers.each_ref())?;
        Ok(last.map(|(last, _)| client.finish(last.as_bytes()).unwrap()).is_some())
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
