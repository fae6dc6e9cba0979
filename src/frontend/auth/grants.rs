//! Matches a client's token and certificate against its user's patterns, and says which pools that gives it.

use std::collections::BTreeSet;

use super::{Captures, Pattern};
use crate::{
    frontend::{User, scram},
    net::tls::TlsInfo,
    pool::Evidence,
    text,
};

/// The capture that holds the name that the client has logged in with.
pub const USER_CAPTURE: &str = "user";
/// The key of a certificate's names among the facts. A claim's key starts with a slash.
const CERTIFICATE: &str = "certificate";
/// Two claims that are lists multiply, so their combinations have a limit.
const MAX_COMBINATIONS: usize = 8192;

/// One of the values under `key` must fit one of the patterns.
#[derive(Debug, Clone)]
pub struct Condition {
    pub key: String,
    pub any_of: Vec<Pattern>,
}

impl Condition {
    pub fn on_certificate(name: Pattern) -> Self {
        Self { key: CERTIFICATE.to_owned(), any_of: vec![name] }
    }
}

/// Says why a client does not fit its user.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Mismatch {
    #[error("the claim {0} is missing")]
    Missing(String),
    #[error("the claim {0} does not fit its pattern")]
    Claim(String),
    #[error("the claims give more than {MAX_COMBINATIONS} combinations")]
    TooMany,
}

/// The pools that one client may use.
pub struct Grants<'u> {
    pub user: &'u User,
    /// A list, such as of groups, may fit in several ways, and each of them grants.
    captures: BTreeSet<Captures>,
}

impl<'u> Grants<'u> {
    /// Returns what a user has without any capture.
    pub fn fixed(user: &'u User) -> Self {
        Self { user, captures: BTreeSet::new() }
    }

    /// Checks the user's `certificate`, and its claims too if the client `needs_token`.
    pub fn of(user: &'u User, name: &str, evidence: Option<&Evidence>, needs_token: bool) -> Result<Self, Mismatch> {
        let claims = user.rules.jwt.iter().filter(|_| needs_token).flat_map(|jwt| &jwt.conditions);
        let mut conditions = user.rules.certificate.iter().chain(claims).peekable();
        let mut captures = BTreeSet::from_iter(conditions.peek().map(|_| only_user(name)));
        for Condition { key, any_of } in conditions {
            let values = evidence.map_or(&[][..], |evidence| evidence.values_of(key));
            if captures.len() * values.len() > MAX_COMBINATIONS {
                return Err(Mismatch::TooMany);
            }
            let pairs = captures.iter().flat_map(|known| values.iter().map(move |value| (known, value)));
            captures =
                pairs.flat_map(|(known, value)| any_of.iter().filter_map(|own| own.capture(value, known))).collect();
            if captures.is_empty() {
                let name = key.trim_start_matches('/').replace("~1", "/").replace("~0", "~");
                return Err(if values.is_empty() { Mismatch::Missing(name) } else { Mismatch::Claim(name) });
            }
        }
        Ok(Self { user, captures })
    }

    pub fn may_use(&self, pool: &str) -> bool {
        let (rules, is_filled) =
            (&self.user.rules, |grant: &Pattern| self.captures.iter().any(|captures| grant.matches(pool, captures)));
        rules.pools.iter().any(|granted| text::matches(granted, pool)) || rules.captured_pools.iter().any(is_filled)
    }

    /// Whether a grant has this very name, and not just a pattern or a capture that fits it.
    pub fn names(&self, pool: &str) -> bool {
        self.user.rules.pools.iter().any(|granted| granted == pool)
    }

    /// Adds which of the certificate's names has counted, and which workload the client is.
    pub(super) fn complete(&self, name: &str, evidence: &mut Evidence, has_token: bool) {
        let wanted = self.user.rules.certificate.iter().flat_map(|condition| &condition.any_of);
        let fits = |own: &&str| wanted.clone().any(|pattern| pattern.capture(own, &only_user(name)).is_some());
        if let Some(matched) = evidence.values_of(CERTIFICATE).iter().map(|own| &**own).find(fits) {
            evidence.certificate = Some(matched.into());
        }
        let has_many_certificates = wanted.flat_map(Pattern::names).any(|capture| capture != USER_CAPTURE);
        if has_token || has_many_certificates {
            let certificate = evidence.certificate.as_ref().filter(|_| has_many_certificates);
            let all = serde_json::json!([evidence.subject, certificate, self.captures]).to_string();
            evidence.workload = scram::hash(all.as_bytes()).first_chunk().copied().map_or(0, u64::from_le_bytes) | 1;
        }
    }
}

fn only_user(name: &str) -> Captures {
    Captures::from([(USER_CAPTURE.to_owned(), name.to_owned())])
}

/// Returns `None` unless the client has shown a certificate that `client_ca` has signed.
pub fn certificate_evidence(tls: Option<&TlsInfo>) -> Option<Evidence> {
    let names: Vec<Box<str>> = tls?.names.as_ref()?.all().map(Into::into).collect();
    let certificate = names.first().cloned();
    Some(Evidence { certificate, facts: vec![(CERTIFICATE.into(), names)], ..Evidence::default() })
}
