//! Signs tokens with every kind of key, and checks which of them pass.

use aws_lc_rs::{
    encoding::AsDer,
    rsa::{self, KeySize},
    signature::{self, EcdsaKeyPair, Ed25519KeyPair},
};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD as BASE64};
use jsonwebtoken::{Algorithm, EncodingKey, Header, get_current_timestamp, jwk::Jwk};
use serde_json::{Value, json};

use super::{verify::*, *};

/// Where the PKCS #1 key starts within the PKCS #8 form of an RSA key.
const PKCS8_PREFIX_BYTES: usize = 26;

fn new_key(algorithm: Algorithm) -> EncodingKey {
    let elliptic =
        |curve| EncodingKey::from_ec_der(EcdsaKeyPair::generate(curve).unwrap().to_pkcs8v1().unwrap().as_ref());
    match algorithm {
        Algorithm::ES256 => elliptic(&signature::ECDSA_P256_SHA256_FIXED_SIGNING),
        Algorithm::ES384 => elliptic(&signature::ECDSA_P384_SHA384_FIXED_SIGNING),
        Algorithm::EdDSA => {
            EncodingKey::from_ed_der(Ed25519KeyPair::generate().unwrap().to_pkcs8v1().unwrap().as_ref())
        }
        _ => {
            let pkcs8 = rsa::KeyPair::generate(KeySize::Rsa2048).unwrap().as_der().unwrap();
            EncodingKey::from_rsa_der(&pkcs8.as_ref()[PKCS8_PREFIX_BYTES..])
        }
    }
}

fn merged(mut object: Value, changes: Value) -> Value {
    object.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    object.as_object_mut().unwrap().retain(|_, value| !value.is_null());
    object
}

fn public(key: &EncodingKey, algorithm: Algorithm, changes: Value) -> Value {
    merged(merged(json!(Jwk::from_encoding_key(key, algorithm).unwrap()), json!({ "kid": "one" })), changes)
}

fn claims(changes: Value) -> Value {
    merged(
        json!({ "iss": "issuer", "aud": ["other", "us"], "sub": "web", "exp": get_current_timestamp() + 600 }),
        changes,
    )
}

fn sign(key: &EncodingKey, algorithm: Algorithm, id: Option<&str>, changes: Value) -> String {
    let header = Header { kid: id.map(Into::into), ..Header::new(algorithm) };
    jsonwebtoken::encode(&header, &claims(changes), key).unwrap()
}

fn outcome(token: &str, keys: &[Value]) -> Result<Claims, TokenError> {
    let source = KeySource {
        location: KeyLocation::Issuer(String::new()),
        ca_file: None,
        bearer_file: None,
        refresh: Default::default(),
    };
    let conditions = ["/groups", "/pod.io/name"].map(|key| Condition { key: key.into(), any_of: Vec::new() });
    let rules = JwtRules::new("issuer".into(), vec!["us".into()], conditions.into(), source);
    verify(token.as_bytes(), &rules, &parse_keys(json!({ "keys": keys }).to_string().as_bytes()).unwrap())
}

#[test]
fn each_asymmetric_algorithm_passes_only_with_the_issuers_key() {
    use Algorithm::*;
    for algorithm in [RS256, PS512, ES256, ES384, EdDSA] {
        let [own, foreign] = [(); 2].map(|()| new_key(algorithm));
        let keys = [json!({ "kty": "new kind", "kid": "one" }), json!(7), public(&own, algorithm, json!({}))];
        let error = |key, id| outcome(&(sign(key, algorithm, id, json!({})) + "\n"), &keys).err();
        assert_eq!([error(&own, Some("one")), error(&own, None)], [None, None], "{algorithm:?}");
        assert_eq!(error(&foreign, Some("one")), Some(TokenError::Signature));
        assert_eq!([error(&own, Some("two")), error(&foreign, None)], [(); 2].map(|()| Some(TokenError::UnknownKey)));
    }
}

#[test]
fn a_token_cannot_choose_how_it_is_checked() {
    let (own, foreign) = (new_key(Algorithm::RS256), new_key(Algorithm::RS256));
    let keys =
        [public(&own, Algorithm::RS256, json!({})), json!({ "kty": "oct", "kid": "shared", "k": BASE64.encode("pw") })];
    let shared = sign(&EncodingKey::from_secret(b"pw").unwrap(), Algorithm::HS256, Some("shared"), json!({}));
    assert_eq!(outcome(&shared, &keys).err(), Some(TokenError::Symmetric));
    for algorithm in ["none", "None", "RS256"] {
        let [header, body] =
            [json!({ "alg": algorithm }), claims(json!({}))].map(|part| BASE64.encode(part.to_string()));
        assert!(outcome(&format!("{header}.{body}."), &keys).is_err());
    }
    let header =
        Header { jwk: Jwk::from_encoding_key(&foreign, Algorithm::RS256).ok(), ..Header::new(Algorithm::RS256) };
    assert!(outcome(&jsonwebtoken::encode(&header, &claims(json!({})), &foreign).unwrap(), &keys).is_err());
    let token = sign(&own, Algorithm::RS256, Some("one"), json!({}));
    for restriction in [json!({ "alg": "PS256" }), json!({ "use": "enc" }), json!({ "key_ops": ["encrypt"] })] {
        assert_eq!(outcome(&token, &[public(&own, Algorithm::RS256, restriction)]).err(), Some(TokenError::UnknownKey));
    }
}

#[test]
fn keys_that_no_token_could_pass_with_are_left_out() {
    let part = |bytes| BASE64.encode(vec![200; bytes]);
    let keys = json!({ "keys": [
        { "kty": "RSA", "n": part(128), "e": "AQAB" },
        { "kty": "EC", "crv": "P-521", "x": part(66), "y": part(66) },
        { "kty": "RSA", "n": part(256), "e": "AQAB" },
    ] });
    assert_eq!(parse_keys(keys.to_string().as_bytes()).unwrap().len(), 1);
}

#[test]
fn a_signed_token_is_refused_with_its_fault_and_its_subject() {
    let (key, now) = (new_key(Algorithm::ES256), get_current_timestamp());
    let check =
        |changes| outcome(&sign(&key, Algorithm::ES256, None, changes), &[public(&key, Algorithm::ES256, json!({}))]);
    for (changes, problem) in [
        (json!({ "exp": now - 1 }), "the token has expired"),
        (json!({ "exp": null }), "the token has no valid `exp`"),
        (json!({ "exp": "never" }), "the token has no valid `exp`"),
        (json!({ "nbf": now + 600 }), "the token is not valid yet"),
        (json!({ "iss": "issuer/" }), "the token's issuer is \"issuer/\""),
        (json!({ "iss": null }), "the token has no valid `iss`"),
        (json!({ "aud": "vault" }), "the token's audience is \"vault\""),
        (json!({ "aud": [] }), "the token's audience is []"),
        (json!({ "aud": null }), "the token has no valid `aud`"),
    ] {
        assert_eq!(
            check(changes).err(),
            Some(TokenError::Invalid { problem: problem.into(), subject: Some("web".into()) })
        );
    }
    assert_eq!(check(json!({ "pad": "x".repeat(MAX_TOKEN_BYTES) })).err(), Some(TokenError::TooLong));

    let kept =
        check(json!({ "nbf": now + 5, "groups": ["a", 7, {}], "pod.io": { "name": true }, "secret": "x" })).unwrap();
    let facts =
        json!([["/groups", ["a", "7"]], ["/pod.io/name", ["true"]], ["/iss", ["issuer"]], ["/aud", ["other", "us"]]]);
    assert_eq!(json!(kept.facts), facts);
}
