//! The client's side of SCRAM-SHA-256 (RFC 5802 and 7677). This file does no I/O.
//!
//! The client in postgres-protocol refuses more than 100,000 iterations, and common advice is now 600,000.

use base64::{Engine, prelude::BASE64_STANDARD as BASE64};
use pgwire::api::auth::sasl::scram::gen_salted_password;
use secrecy::ExposeSecret;
use subtle::ConstantTimeEq;

use crate::{
    credentials::{ClientSecret, ScramKeys},
    frontend::scram::{hash, sign},
    postgres::wire::Violation,
};

/// This many take a few seconds, and nothing can interrupt them.
const MAX_ITERATIONS: usize = 10_000_000;
const MALFORMED: Violation = Violation("the server sent a malformed SCRAM message");

pub enum Binding {
    Unsupported,
    /// We could bind, and the server did not offer it.
    NotOffered,
    /// The hash of the server's certificate.
    EndPoint(Vec<u8>),
}

pub struct ClientExchange {
    binding: Binding,
    nonce: String,
}

/// What the server must send last, to show that it knows the password too.
pub struct Signature(String);

impl ClientExchange {
    pub fn new(binding: Binding, nonce: &[u8]) -> Self {
        Self { binding, nonce: BASE64.encode(nonce) }
    }

    fn header(&self) -> (&'static str, &[u8]) {
        match &self.binding {
            Binding::Unsupported => ("n,,", &[]),
            Binding::NotOffered => ("y,,", &[]),
            Binding::EndPoint(hash) => ("p=tls-server-end-point,,", hash),
        }
    }

    /// The server takes the user's name from the startup packet.
    fn first_bare(&self) -> String {
        format!("n=,r={}", self.nonce)
    }

    pub fn first_message(&self) -> String {
        format!("{}{}", self.header().0, self.first_bare())
    }

    /// With a password this is slow by design, so never call it on a relay thread.
    pub fn last_message(&self, secret: &ClientSecret, server_first: &[u8]) -> Result<(String, Signature), Violation> {
        let server_first = str::from_utf8(server_first).map_err(|_| MALFORMED)?;
        let mut attributes = server_first.split(',');
        let mut next = |name| attributes.next().and_then(|text| text.strip_prefix(name)).ok_or(MALFORMED);
        let (nonce, salt, iterations) = (next("r=")?, next("s=")?, next("i=")?);
        if nonce.strip_prefix(&self.nonce).is_none_or(str::is_empty) {
            return Err(Violation("the server's SCRAM nonce does not extend ours"));
        }
        let salt = BASE64.decode(salt).map_err(|_| MALFORMED)?;
        let iterations = iterations.parse().ok().filter(|count| (1..=MAX_ITERATIONS).contains(count));
        let iterations = iterations.ok_or(Violation("the server's SCRAM iterations are not from 1 to 10,000,000"))?;
        let ScramKeys { client_key, server_key } = match secret {
            ClientSecret::Scram(keys) => *keys,
            ClientSecret::Password(password) => {
                let salted = gen_salted_password(password.expose_secret(), &salt, iterations);
                ScramKeys { client_key: sign(&salted, b"Client Key"), server_key: sign(&salted, b"Server Key") }
            }
        };

        let (header, bound_to) = self.header();
        let without_proof = format!("c={},r={nonce}", BASE64.encode([header.as_bytes(), bound_to].concat()));
        let signed = format!("{},{server_first},{without_proof}", self.first_bare());
        let signature = sign(&hash(&client_key), signed.as_bytes());
        let proof: Vec<_> = client_key.iter().zip(signature).map(|(key, signature)| key ^ signature).collect();
        let expected = format!("v={}", BASE64.encode(sign(&server_key, signed.as_bytes())));
        Ok((format!("{without_proof},p={}", BASE64.encode(proof)), Signature(expected)))
    }
}

impl Signature {
    pub fn verify(&self, server_last: &[u8]) -> Result<(), Violation> {
        let given = server_last.split(|byte| *byte == b',').next().unwrap_or_default();
        bool::from(given.ct_eq(self.0.as_bytes()))
            .then_some(())
            .ok_or(Violation("the server does not know the password"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{frontend::scram::Verifier, postgres::login::scram::ServerExchange};

    #[test]
    fn only_a_server_that_knows_the_password_and_answers_this_exchange_is_believed() {
        let (client, verifier) =
            (ClientExchange::new(Binding::Unsupported, b"ours"), Verifier::of_password("pw", b"salt".to_vec()));
        let first = client.first_message();
        let first = [b"SCRAM-SHA-256\0", &(first.len() as u32).to_be_bytes()[..], first.as_bytes()].concat();
        let server = ServerExchange::begin(&first, None, &verifier, b"theirs").unwrap();
        let password = ClientSecret::Password("pw".into());
        let (last, signature) = client.last_message(&password, server.server_first.as_bytes()).unwrap();
        let (answer, keys) = server.finish(last.as_bytes(), [&verifier; 2]).unwrap().unwrap();
        assert_eq!(client.last_message(&ClientSecret::Scram(keys), server.server_first.as_bytes()).unwrap().0, last);
        assert_eq!(signature.verify(answer.as_bytes()), Ok(()));
        for forged in ["", "v=", "e=invalid-proof", &answer.to_lowercase()] {
            assert!(signature.verify(forged.as_bytes()).is_err(), "{forged}");
        }
        for (from, to) in [("r=b3Vycw==", "r=other"), ("dGhlaXJz", ""), ("i=4096", "i=0"), ("i=4096", "i=10000001")] {
            assert!(client.last_message(&password, server.server_first.replace(from, to).as_bytes()).is_err(), "{to}");
        }
    }
}
