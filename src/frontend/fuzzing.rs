//! What the targets in `fuzz/` run on the input that no protocol parses itself. Each panics only on a bug.

use std::sync::LazyLock;

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD as BASE64};
use jsonwebtoken::{Algorithm, EncodingKey, get_current_timestamp, jwk::Jwk};
use serde_json::{Value, json};

use super::{
    Condition, Pattern,
    auth::Captures,
    jwt::{
        JwtRules, KeyLocation, KeySource,
        verify::{Key, parse_keys, verify},
    },
};
use crate::net::proxy;

/// A header must read the same in any pieces, and whatever follows it.
pub fn proxy_header(input: &[u8]) {
    let Ok(Some(header)) = proxy::parse(input) else { return };
    assert!(proxy::is_header_start(&input[..4]));
    for length in 0..header.length.min(300) {
        assert!(!matches!(proxy::parse(&input[..length]), Ok(Some(_))), "a part of a header has passed");
    }
    assert_eq!(proxy::parse(&input[..header.length]), Ok(Some(header)));
}

struct Issuer {
    secret: EncodingKey,
    keys: Vec<Key>,
    rules: JwtRules,
}

static ISSUER: LazyLock<Issuer> = LazyLock::new(|| {
    let pair = aws_lc_rs::signature::Ed25519KeyPair::generate().unwrap();
    let secret = EncodingKey::from_ed_der(pair.to_pkcs8v1().unwrap().as_ref());
    let keys = json!({ "keys": [Jwk::from_encoding_key(&secret, Algorithm::EdDSA).unwrap()] }).to_string();
    let location = KeyLocation::Issuer(String::new());
    let source = KeySource { location, ca_file: None, bearer_file: None, refresh: Default::default() };
    let conditions = vec![Condition { key: "/sub".into(), any_of: Vec::new() }];
    let rules = JwtRules::new("i".into(), vec!["a".into()], conditions, source);
    Issuer { secret, keys: parse_keys(keys.as_bytes()).unwrap(), rules }
});

/// A token's header, its claims, a set of keys and a pattern, split at 0xFF.
pub fn token(input: &[u8]) {
    let mut parts = input.split(|byte| *byte == 0xFF);
    let [header, claims, keys, pattern] = [(); 4].map(|()| parts.next().unwrap_or_default());
    let Issuer { secret, keys: own_keys, rules } = &*ISSUER;
    let message = format!("{}.{}", BASE64.encode(header), BASE64.encode(claims));
    for forged in [input, format!("{message}.").as_bytes(), format!("{message}.{}", BASE64.encode(pattern)).as_bytes()]
    {
        assert!(verify(forged, rules, own_keys).is_err(), "a token with no signature has passed");
        // The input's own keys may well fit, so this looks only for panics.
        verify(forged, rules, &parse_keys(keys).unwrap_or_default()).ok();
    }

    let signature = jsonwebtoken::crypto::sign(message.as_bytes(), secret, Algorithm::EdDSA).unwrap();
    if verify(format!("{message}.{signature}").as_bytes(), rules, own_keys).is_ok() {
        let claims: Value = serde_json::from_slice(claims).unwrap();
        let has = |key: &str, value: &str| {
            claims[key] == value || claims[key].as_array().is_some_and(|all| all.contains(&value.into()))
        };
        assert!(has("iss", "i") && has("aud", "a"), "another's token has passed");
        assert!(claims["exp"].as_f64().is_some_and(|at| at + 60.0 > get_current_timestamp() as f64));
    }

    let (pattern, text) = (Pattern::parse(&String::from_utf8_lossy(pattern)), String::from_utf8_lossy(claims));
    if let Some(captures) = pattern.capture(&text, &Captures::new()) {
        assert!(pattern.matches(&text, &captures), "a name does not fit its own captures");
    }
}
