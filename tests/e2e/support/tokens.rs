//! An issuer of tokens that look like those of Kubernetes.

use std::{fs, path::PathBuf};

use jsonwebtoken::{Algorithm, EncodingKey, Header, get_current_timestamp, jwk::Jwk};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{folder, merged};

pub const ISSUER: &str = "https://cluster.example";
pub const TEAM_CLAIMS: &str = "claims = { sub = 'system:serviceaccount:{team}:*' }";

pub struct Issuer {
    key: EncodingKey,
    id: String,
    pub file: PathBuf,
    _folder: TempDir,
}

impl Issuer {
    pub fn with_key_id(id: &str) -> Self {
        let (key, folder) = (
            EncodingKey::from_ec_der(
                &rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap().serialize_der(),
            ),
            folder(),
        );
        let issuer = Self { key, id: id.to_owned(), file: folder.path().join("keys.json"), _folder: folder };
        fs::write(&issuer.file, issuer.keys()).unwrap();
        issuer
    }

    pub fn keys(&self) -> String {
        let key = json!(Jwk::from_encoding_key(&self.key, Algorithm::ES256).unwrap());
        json!({ "keys": [merged(key, json!({ "kid": self.id }))] }).to_string()
    }

    /// Returns the user `pod`, which may use the pools `pools`. `jwt` adds keys.
    pub fn user(&self, pools: &[&str], jwt: &str) -> String {
        format!(
            "[users.pod]\npools = {pools:?}\n[users.pod.jwt]\nissuer = '{ISSUER}'\naudience = 'leasepool'\njwks_file = {:?}\n{jwt}\n",
            self.file
        )
    }

    /// `account` is a namespace and a name, as in `shop:web`.
    pub fn token(&self, account: &str) -> String {
        self.token_with(account, json!({}))
    }

    pub fn token_with(&self, account: &str, changes: Value) -> String {
        let claims = json!({ "iss": ISSUER, "aud": ["leasepool"], "exp": get_current_timestamp() + 600,
            "sub": format!("system:serviceaccount:{account}") });
        let header = Header { kid: Some(self.id.clone()), ..Header::new(Algorithm::ES256) };
        jsonwebtoken::encode(&header, &merged(claims, changes), &self.key).unwrap()
    }

    /// Returns tokens for `account` that must all be refused, each with words from its cause.
    pub fn bad_tokens(&self, account: &str) -> Vec<(String, &'static str)> {
        let (good, now) = (self.token(account), get_current_timestamp());
        let claims = good.split('.').nth(1).unwrap();
        vec![
            (self.token_with(account, json!({ "exp": now - 1 })), "has expired"),
            (self.token_with(account, json!({ "nbf": now + 600 })), "not valid yet"),
            (self.token_with(account, json!({ "aud": "vault" })), "audience is \"vault\""),
            (self.token_with(account, json!({ "iss": "https://other.example" })), "issuer is"),
            (self.token_with(account, json!({ "sub": "system:node:one" })), "claim sub"),
            (Self::with_key_id(&self.id).token(account), "signature is wrong"),
            (Self::with_key_id("unknown").token(account), "none of the issuer's keys"),
            // The header is {"alg":"none"}.
            (format!("eyJhbGciOiJub25lIn0.{claims}."), "not a signed"),
            ("a password".to_owned(), "not a signed"),
        ]
    }
}
