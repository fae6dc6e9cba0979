//! What came back from Vault's address, and whether Vault said it. Pure.
//!
//! A gateway or load balancer answers with the same statuses as Vault, so the status alone decides nothing.

use std::fmt;

use secrecy::SecretString;
use serde::Deserialize;
use serde_json::{Map, Value};
use vaultrs::api::EndpointError;

const LONGEST_REASON: usize = 300;

/// Vault's envelope. vaultrs's own type fails on the `null` policy lists that some logins return.
///
/// Vault always sends the first three fields, which is what tells its envelope from other JSON.
#[derive(Deserialize, Default)]
pub struct Reply {
    pub lease_id: String,
    pub lease_duration: u32,
    pub renewable: bool,
    pub data: Option<Map<String, Value>>,
    pub auth: Option<Authenticated>,
    warnings: Option<Vec<String>>,
}

#[derive(Deserialize)]
pub struct Authenticated {
    pub client_token: SecretString,
    pub lease_duration: u32,
    pub renewable: bool,
    pub policies: Option<Vec<String>>,
    #[serde(default)]
    pub num_uses: u64,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Failure {
    /// Vault's own error.
    Refused {
        status: u16,
        reason: String,
    },
    /// A reply that is not Vault's. Its body is never quoted, since it may hold anything.
    Foreign {
        status: u16,
    },
    Unanswered {
        reason: String,
    },
}

impl Reply {
    /// `may_be_empty` is for requests that Vault answers with 204.
    pub fn parse(status: u16, body: &[u8], may_be_empty: bool) -> Result<Self, Failure> {
        if status == 204 && may_be_empty {
            return Ok(Self::default());
        }
        // serde would also take an array for a struct.
        let Ok(json @ Value::Object(_)) = serde_json::from_slice(body) else { return Err(Failure::Foreign { status }) };
        match (status, Self::deserialize(&json), EndpointError::deserialize(&json)) {
            (200..300, Ok(reply), _) => Ok(reply),
            (400.., _, Ok(listed)) => Err(Failure::refused(status, &listed.errors)),
            // As for a deleted version in KV version 2.
            (400.., Ok(reply), _) => Err(Failure::refused(status, &reply.warnings.unwrap_or_default())),
            _ => Err(Failure::Foreign { status }),
        }
    }

    pub fn field(&self, name: &str) -> &Value {
        self.data.as_ref().and_then(|data| data.get(name)).unwrap_or(&Value::Null)
    }
}

impl Failure {
    fn refused(status: u16, messages: &[String]) -> Self {
        let joined = messages.join("; ");
        let words: Vec<_> = joined.split_whitespace().filter(|word| *word != "*").collect();
        Self::Refused { status, reason: words.join(" ").replace("1 error occurred: ", "") }
    }

    /// The status, if Vault itself gave it.
    pub fn verdict(&self) -> Option<u16> {
        match self {
            Self::Refused { status, .. } => Some(*status),
            Self::Foreign { .. } | Self::Unanswered { .. } => None,
        }
    }

    /// Whether Vault's own error has these words.
    pub fn says(&self, words: &str) -> bool {
        matches!(self, Self::Refused { reason, .. } if reason.contains(words))
    }

    /// Recent versions of Vault say so. OpenBao and older versions only deny the request.
    pub fn names_invalid_token(&self) -> bool {
        self.verdict() == Some(403) && self.says("invalid token")
    }

    /// Vault quotes what it was sent in some errors.
    pub fn redacted<'a>(mut self, secrets: impl IntoIterator<Item = &'a str>) -> Self {
        if let Self::Refused { reason, .. } | Self::Unanswered { reason } = &mut self {
            for secret in secrets.into_iter().filter(|secret| !secret.is_empty()) {
                *reason = reason.replace(secret, "[redacted]");
            }
            *reason = reason.chars().take(LONGEST_REASON).collect();
        }
        self
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Refused { status, reason } if reason.is_empty() => write!(f, "Vault answered {status}"),
            Self::Refused { status, reason } => write!(f, "Vault answered {status}: {reason}"),
            Self::Foreign { status } => write!(f, "Vault's address answered {status}, but not with Vault's JSON"),
            Self::Unanswered { reason } => write!(f, "Vault did not answer: {reason}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ENVELOPE: &str = r#"{"request_id":"1","lease_id":"","renewable":false,"lease_duration":0,
        "data":{"data":null},"wrap_info":null,"warnings":null,"auth":null}"#;

    fn failure(status: u16, body: &str) -> Option<Failure> {
        Reply::parse(status, body.as_bytes(), false).err()
    }

    #[test]
    fn what_gateways_send_is_no_verdict_with_any_status() {
        let bodies = [
            "",
            "404 page not found",
            "<html>lease not found</html>",
            "{}",
            "null",
            r#"[["invalid token"]]"#,
            r#"["", 0, false, null, null, null]"#,
            r#"{"message":"no Route matched with those values","request_id":"1"}"#,
            r#"{"errors":[{"code":"NOT_FOUND"}]}"#,
            r#"{"errors":"not found"}"#,
            r#"{"data":{"status":"maintenance"}}"#,
        ];
        for status in [200, 204, 302, 400, 401, 403, 404, 429, 500, 503] {
            for body in bodies {
                assert_eq!(failure(status, body), Some(Failure::Foreign { status }), "{body}");
            }
        }
        assert_eq!(failure(200, r#"{"errors":[]}"#), Some(Failure::Foreign { status: 200 }));
    }

    #[test]
    fn vaults_errors_and_envelope_are_verdicts() {
        assert_eq!(failure(200, ENVELOPE), None);
        for body in [ENVELOPE, r#"{"errors":[]}"#] {
            assert_eq!(failure(404, body).unwrap().verdict(), Some(404));
        }
        let denial = failure(403, r#"{"errors":["1 error occurred:\n\t* permission denied\n\n"]}"#).unwrap();
        assert_eq!(denial.to_string(), "Vault answered 403: permission denied");
    }

    #[test]
    fn only_204_may_be_empty() {
        assert_eq!([204, 200, 404].map(|status| Reply::parse(status, b"", true).is_ok()), [true, false, false]);
    }
}
