//! The server's side of OAUTHBEARER (RFC 7628), which PostgreSQL 18 has added. This file does no I/O.

use serde_json::json;

use crate::{
    frontend::jwt::{JwtRules, discovery_url},
    postgres::wire::{Fields, Violation},
};

pub const MECHANISM: &str = "OAUTHBEARER";
const MALFORMED: Violation = Violation("malformed OAUTHBEARER message");
const SEPARATOR: char = '\x01';

/// Returns the token in a SASLInitialResponse. It is empty if the client only asks where to get one.
pub fn token_in(message: &[u8]) -> Result<&str, Violation> {
    let mut fields = Fields(message);
    if fields.text()? != MECHANISM.as_bytes() {
        return Err(Violation("the SASL mechanism is not on offer"));
    }
    let response = str::from_utf8(fields.value()?.ok_or(MALFORMED)?).map_err(|_| MALFORMED)?;
    let mut parts = response.strip_suffix([SEPARATOR]).ok_or(MALFORMED)?.split_terminator(SEPARATOR);
    // The mechanism has no channel binding. A name in the header is ignored, since the startup packet's counts.
    parts.next().filter(|header| header.starts_with("n,") || header.starts_with("y,")).ok_or(MALFORMED)?;
    let mut values = parts.filter_map(|pair| pair.strip_prefix("auth="));
    match (values.next().ok_or(MALFORMED)?, values.next()) {
        ("", None) => Ok(""),
        (value, None) => {
            let (scheme, token) = value.split_once(' ').ok_or(MALFORMED)?;
            Some(token.trim_start())
                .filter(|token| scheme.eq_ignore_ascii_case("bearer") && !token.is_empty())
                .ok_or(MALFORMED)
        }
        _ => Err(MALFORMED),
    }
}

/// Returns the answer to a missing or a bad token, which tells the client where to get a good one.
pub fn refusal(rules: Option<&JwtRules>) -> String {
    let mut answer = json!({ "status": "invalid_token" });
    if let Some(rules) = rules {
        (answer["openid-configuration"], answer["scope"]) =
            (discovery_url(&rules.issuer).into(), rules.scope.as_str().into());
    }
    answer.to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_one_bearer_token_or_none_is_taken() {
        for (response, expected) in [
            ("n,,^auth=Bearer a.b.c^^", Some("a.b.c")),
            ("y,a=ann,^host=db^auth=bearer  a.b.c^port=1^^", Some("a.b.c")),
            ("n,,^auth=^^", Some("")),
            ("p=tls-server-end-point,,^auth=Bearer a^^", None),
            ("n,,^auth=Basic a^^", None),
            ("n,,^auth=Bearer ^^", None),
            ("n,,^auth=Bearer a^auth=Bearer b^^", None),
            ("n,,^auth=Bearer a", None),
            ("n,,^^", None),
        ] {
            let length = (response.len() as u32).to_be_bytes();
            let message = [b"OAUTHBEARER\0", &length[..], response.replace('^', "\x01").as_bytes()].concat();
            assert_eq!(token_in(&message).ok(), expected, "{response}");
        }
    }
}
