//! Checks a JSON Web Token that a client gives in place of a password.
//!
//! `source` reads an issuer's public keys from a file or over HTTPS, and `cache` keeps them fresh. `verify` checks one
//! token against them, and does no I/O.

mod cache;
mod source;
#[cfg(test)]
mod tests;
pub mod verify;

use std::sync::Arc;

pub use cache::KeyCache;
pub use source::{KeyLocation, KeySource, discovery_url, is_safe_url};
use tokio::sync::Semaphore;
use verify::{Claims, TokenError, verify};

use super::{Condition, Pattern};

/// A token that lists many groups can have 16 KiB, and must fit with room to spare.
pub const MAX_TOKEN_BYTES: usize = 32 * 1024;

/// A user's `jwt` table.
#[derive(Debug, Clone)]
pub struct JwtRules {
    pub issuer: String,
    audiences: Vec<String>,
    /// Each key is a JSON pointer. The issuer and the audience are among them, so that a reload checks those too.
    pub conditions: Vec<Condition>,
    pub keys: KeySource,
    pub disconnect_on_expiry: bool,
    /// What a client that uses OAUTHBEARER is told to ask the issuer for.
    pub scope: String,
}

impl JwtRules {
    pub fn has_claims(&self) -> bool {
        self.conditions.iter().any(|condition| !["/iss", "/aud"].contains(&&*condition.key))
    }

    pub fn new(issuer: String, audiences: Vec<String>, mut conditions: Vec<Condition>, keys: KeySource) -> Self {
        for (key, values) in [("/iss", std::slice::from_ref(&issuer)), ("/aud", &audiences)] {
            conditions
                .push(Condition { key: key.into(), any_of: values.iter().map(|own| Pattern::literal(own)).collect() });
        }
        Self { issuer, audiences, conditions, keys, disconnect_on_expiry: false, scope: String::new() }
    }
}

/// Checks a token on a thread of the blocking pool. `turns` bounds how many are checked at once.
pub async fn check(
    token: Arc<[u8]>,
    rules: &Arc<JwtRules>,
    cache: &KeyCache,
    turns: &Arc<Semaphore>,
) -> Result<Claims, TokenError> {
    let attempt = async || {
        let turn = turns.clone().acquire_owned().await;
        let (token, rules, keys) = (token.clone(), rules.clone(), cache.keys().ok_or(TokenError::NoKeys)?);
        let task = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            verify(&token, &rules, &keys)
        });
        task.await.unwrap_or(Err(TokenError::Malformed))
    };
    match attempt().await {
        Err(TokenError::NoKeys | TokenError::UnknownKey) if cache.refresh().await => attempt().await,
        outcome => outcome,
    }
}
