//! Parses a set of public keys, and checks a token's signature, issuer, audience and times. This file does no I/O.

use std::time::{Duration, SystemTime};

use jsonwebtoken::{
    Algorithm, AlgorithmFamily, DecodingKey, DecodingKeyKind, Validation, decode, decode_header,
    errors::ErrorKind,
    jwk::{AlgorithmParameters, EllipticCurve, Jwk, KeyAlgorithm, KeyOperations, PublicKeyUse},
};
use serde_json::Value;

use super::{JwtRules, MAX_TOKEN_BYTES};

/// An issuer whose clock is ahead gives out tokens that are not valid here yet. An expired token gets no such grace.
const CLOCK_SKEW_SECONDS: u64 = 10;
/// A token that names no key is tried with at most this many.
const MAX_KEYS_TRIED: usize = 16;
/// aws-lc-rs checks no signature with a key of under 2048 bits.
const MIN_RSA_BYTES: usize = 256;

pub struct Key {
    id: Option<String>,
    algorithm: Option<KeyAlgorithm>,
    public: DecodingKey,
}

/// What is kept of a good token.
#[derive(Debug)]
pub struct Claims {
    pub subject: Option<Box<str>>,
    pub expires_at: Option<SystemTime>,
    /// The values of the claims that the rules have a pattern for.
    pub facts: Vec<(Box<str>, Vec<Box<str>>)>,
}

/// The text is for the operator. It quotes a token's claims only if the issuer has signed them.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum TokenError {
    #[error("no read has worked yet, and the line \"cannot read the keys for tokens\" says why")]
    NoKeys,
    #[error("the password is not a signed JSON Web Token, or its algorithm is not supported")]
    Malformed,
    #[error("the token is longer than {MAX_TOKEN_BYTES} bytes")]
    TooLong,
    #[error("the token is signed with a shared secret")]
    Symmetric,
    #[error("none of the issuer's keys fits the token")]
    UnknownKey,
    #[error("the token's signature is wrong")]
    Signature,
    #[error("{problem}")]
    Invalid { problem: String, subject: Option<Box<str>> },
}

/// Leaves out the keys that cannot check a signature, so that a new kind of key does not spoil the others.
pub fn parse_keys(json: &[u8]) -> Result<Vec<Key>, &'static str> {
    let expected = "expected a JSON Web Key Set, which looks like {\"keys\": [...]}, and not PEM or a discovery document; \
        an issuer serves one at its jwks_uri";
    let set: Value = serde_json::from_slice(json).map_err(|_| expected)?;
    let usable = |key: &Value| {
        let jwk: Jwk = serde_json::from_value(key.clone()).ok()?;
        let public = DecodingKey::from_jwk(&jwk).ok().filter(|public| public.family() != AlgorithmFamily::Hmac)?;
        let is_for_signatures = jwk.common.public_key_use.is_none_or(|purpose| purpose == PublicKeyUse::Signature)
            && jwk.common.key_operations.is_none_or(|operations| operations.contains(&KeyOperations::Verify));
        let is_supported = match (public.kind(), &jwk.algorithm) {
            (DecodingKeyKind::RsaModulusExponent { n: modulus, .. }, _) => modulus.len() >= MIN_RSA_BYTES,
            (_, AlgorithmParameters::EllipticCurve(key)) => key.curve != EllipticCurve::P521,
            _ => true,
        };
        (is_for_signatures && is_supported).then_some(Key {
            id: jwk.common.key_id,
            algorithm: jwk.common.key_algorithm,
            public,
        })
    };
    Ok(set["keys"].as_array().ok_or(expected)?.iter().filter_map(usable).collect())
}

/// Only `keys` are ever trusted, and never a key or a URL in the token's own header.
pub fn verify(token: &[u8], rules: &JwtRules, keys: &[Key]) -> Result<Claims, TokenError> {
    // A token that was read from a file may end in a line break.
    let token = Some(token.trim_ascii()).filter(|token| token.len() <= MAX_TOKEN_BYTES).ok_or(TokenError::TooLong)?;
    let header = decode_header(token).map_err(|_| TokenError::Malformed)?;
    if header.alg.family() == AlgorithmFamily::Hmac {
        return Err(TokenError::Symmetric);
    }
    let fits = |key: &&Key| {
        key.public.family() == header.alg.family()
            && key.algorithm.is_none_or(|own| own == header.alg.into())
            && (key.id.is_none() || header.kid.is_none() || key.id == header.kid)
    };
    let mut failure = TokenError::UnknownKey;
    for key in keys.iter().filter(fits).take(MAX_KEYS_TRIED) {
        match decode::<Value>(token, &key.public, &validation(header.alg, rules)) {
            Ok(decoded) => return Ok(keep(&decoded.claims, rules)),
            // With no id, the right key may be one that the issuer has added since.
            Err(error)
                if *error.kind() == ErrorKind::InvalidSignature
                    && key.id.as_ref().and(header.kid.as_ref()).is_none() => {}
            Err(error) if *error.kind() == ErrorKind::InvalidSignature => failure = TokenError::Signature,
            Err(error) => return Err(explain(error.kind(), token, header.alg, key).unwrap_or(TokenError::Malformed)),
        }
    }
    Err(failure)
}

fn validation(algorithm: Algorithm, rules: &JwtRules) -> Validation {
    let mut validation = Validation::new(algorithm);
    validation.set_issuer(&[&rules.issuer]);
    validation.set_audience(&rules.audiences);
    validation.set_required_spec_claims(&["iss", "aud", "exp"]);
    validation.validate_nbf = true;
    // The second takes back what the first would add to `exp`.
    (validation.leeway, validation.reject_tokens_expiring_in_less_than) = (CLOCK_SKEW_SECONDS, CLOCK_SKEW_SECONDS);
    validation
}

/// Returns `None` unless the signature is good.
fn explain(error: &ErrorKind, token: &[u8], algorithm: Algorithm, key: &Key) -> Option<TokenError> {
    let mut only_signature = Validation::new(algorithm);
    (only_signature.validate_exp, only_signature.validate_aud) = (false, false);
    only_signature.required_spec_claims.clear();
    let claims = decode::<Value>(token, &key.public, &only_signature).ok()?.claims;
    let problem = match error {
        ErrorKind::ExpiredSignature => "the token has expired".to_owned(),
        ErrorKind::ImmatureSignature => "the token is not valid yet".to_owned(),
        ErrorKind::InvalidIssuer => format!("the token's issuer is {}", claims["iss"]),
        ErrorKind::InvalidAudience => format!("the token's audience is {}", claims["aud"]),
        ErrorKind::MissingRequiredClaim(name) | ErrorKind::InvalidClaimFormat(name) => {
            format!("the token has no valid `{name}`")
        }
        _ => "the token's claims are malformed".to_owned(),
    };
    Some(TokenError::Invalid { problem, subject: claims["sub"].as_str().map(Into::into) })
}

fn keep(claims: &Value, rules: &JwtRules) -> Claims {
    let as_text = |value: &Value| match value {
        Value::String(text) => Some(text.as_str().into()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string().into()),
        _ => None,
    };
    let values_of = |key: &str| {
        let claim = claims.pointer(key).unwrap_or(&Value::Null);
        claim.as_array().map_or(std::slice::from_ref(claim), Vec::as_slice).iter().filter_map(as_text).collect()
    };
    let since_epoch = claims["exp"].as_f64().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    Claims {
        subject: as_text(&claims["sub"]),
        expires_at: since_epoch.and_then(|span| SystemTime::UNIX_EPOCH.checked_add(span)),
        facts: rules.conditions.iter().map(|own| (own.key.as_str().into(), values_of(&own.key))).collect(),
    }
}
