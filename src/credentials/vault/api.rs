//! Sends one HTTP request to Vault, and counts it.
//!
//! A request is a rustify [`Endpoint`]: vaultrs's own type where that sends what we need, or else a [`JsonEndpoint`].

use std::{
    collections::BTreeMap,
    io,
    time::{Duration, Instant, SystemTime},
};

use hyper::{HeaderMap, Method, Response, header::RETRY_AFTER};
use parking_lot::Mutex;
use rustify::{
    Endpoint,
    client::Client as _,
    enums::{RequestMethod, RequestType, ResponseType},
    errors::ClientError,
};
use secrecy::{ExposeSecret, SecretString};
use serde_json::Value;
use tracing::debug;
use vaultrs::api::EndpointMiddleware;

use super::{
    VaultSettings,
    limiter::{RequestLimiter, RequestPermit},
    response::{VaultError, VaultResponse, VaultResult},
    throttle::HttpOutcome,
    transport::Transport,
};
use crate::telemetry::{Histogram, LabeledCounter, Scrape};

const OUTCOMES: &[&str] = &["ok", "denied", "rejected", "rate_limited", "unavailable", "unreachable"];
/// The fields of a request body that must be removed from any error that quotes them.
const SECRET_FIELDS: [&str; 3] = ["role_id", "secret_id", "jwt"];

type HttpResult = Result<Response<Vec<u8>>, ClientError>;

/// What a request is for. This labels its metrics, and decides whether a cache may answer it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct VaultOperation {
    label: &'static str,
    /// A caching Vault Agent or Proxy answers a repeated request with the lease or token that it gave before.
    must_not_be_cached: bool,
}

impl VaultOperation {
    pub const LOGIN: Self = Self { label: "login", must_not_be_cached: true };
    pub const UNWRAP: Self = Self { label: "unwrap", must_not_be_cached: false };
    pub const TOKEN_LOOKUP: Self = Self { label: "token_lookup", must_not_be_cached: false };
    pub const TOKEN_RENEW: Self = Self { label: "token_renew", must_not_be_cached: true };
    pub const TOKEN_REVOKE: Self = Self { label: "token_revoke", must_not_be_cached: false };
    pub const CAPABILITIES: Self = Self { label: "capabilities", must_not_be_cached: false };
    pub const READ: Self = Self { label: "read", must_not_be_cached: true };
    /// A read of a path that gave no lease last time.
    pub const READ_UNLEASED: Self = Self { label: "read", must_not_be_cached: false };
    pub const LOOKUP: Self = Self { label: "lookup", must_not_be_cached: false };
    pub const RENEW: Self = Self { label: "renew", must_not_be_cached: true };
    pub const REVOKE: Self = Self { label: "revoke", must_not_be_cached: false };
}

/// A request that vaultrs has no fitting type for. It is a POST if it has a body, and otherwise a GET.
pub struct JsonEndpoint<'a>(pub &'a str, pub Option<Value>);

impl Endpoint for JsonEndpoint<'_> {
    type Response = Value;
    const REQUEST_BODY_TYPE: RequestType = RequestType::JSON;
    const RESPONSE_BODY_TYPE: ResponseType = ResponseType::JSON;

    fn path(&self) -> String {
        self.0.to_owned()
    }

    fn method(&self) -> RequestMethod {
        if self.1.is_some() { RequestMethod::POST } else { RequestMethod::GET }
    }

    fn body(&self) -> Result<Option<Vec<u8>>, ClientError> {
        Ok(self.1.as_ref().map(|body| body.to_string().into_bytes()))
    }
}

/// Vault's HTTP API. Take a permit from `limiter`, and then call [`send`](Self::send).
pub struct VaultApi {
    pub settings: VaultSettings,
    pub limiter: RequestLimiter,
    pub transport: Transport,
    requests: Mutex<BTreeMap<&'static str, (LabeledCounter, Histogram)>>,
}

impl VaultApi {
    pub fn new(settings: VaultSettings) -> io::Result<Self> {
        let transport = Transport::new(&settings)?;
        Ok(Self { settings, limiter: RequestLimiter::new(), transport, requests: Mutex::default() })
    }

    /// Sends one request. The timeout starts here, so time spent waiting for the permit is not held against Vault.
    ///
    /// Do not add a `Debug` bound to `endpoint`: vaultrs's login requests print their secrets.
    pub async fn send(
        &self,
        permit: &RequestPermit<'_>,
        token: Option<&SecretString>,
        operation: VaultOperation,
        endpoint: impl Endpoint,
    ) -> VaultResult {
        let (sent_at, token) = (Instant::now(), token.map_or("", ExposeSecret::expose_secret));
        let body = endpoint.body().ok().flatten().and_then(|body| serde_json::from_slice::<Value>(&body).ok());
        let http = self.fetch(token, operation, endpoint).await.map_err(unanswered);
        let status = http.as_ref().ok().map(|http| http.status().as_u16());
        let retry_after = http.as_ref().ok().and_then(|http| retry_after(http.headers(), SystemTime::now()));
        let may_be_empty = matches!(operation, VaultOperation::REVOKE | VaultOperation::TOKEN_REVOKE);
        let result = http.and_then(|http| VaultResponse::parse(http.status().as_u16(), http.body(), may_be_empty));

        let is_foreign = matches!(result, Err(VaultError::Foreign(_)));
        self.limiter.record(permit, HttpOutcome { status, is_foreign, retry_after, sent_at });
        self.count(operation, result.as_ref().err(), sent_at.elapsed());
        let secrets = SECRET_FIELDS.into_iter().filter_map(|field| body.as_ref()?[field].as_str());
        result.map_err(|error| error.redacted(secrets.chain([token])))
    }

    async fn fetch(&self, token: &str, operation: VaultOperation, endpoint: impl Endpoint) -> HttpResult {
        let address = &self.settings.address;
        // The middleware puts the version before the whole path, so the address's own path has to go in front of it.
        let version = format!("{}/v1", address.path().trim_end_matches('/'));
        let namespace = self.settings.namespace.clone();
        let middleware = EndpointMiddleware { token: token.to_owned(), version, wrap: None, namespace };
        let base = address.origin().ascii_serialization();
        let mut request = endpoint.with_middleware(&middleware).request(&base)?;
        if request.method() == Method::POST && request.body().is_empty() {
            // rustify leaves out an empty object, and some gateways refuse a POST that has no body.
            request.body_mut().extend(b"{}");
        }
        if operation.must_not_be_cached {
            // The cache's key covers the headers, so a random header defeats it.
            request.headers_mut().insert("x-request-id", fastrand::u64(..).into());
        }
        rustify::clients::reqwest::Client::new(&base, self.transport.client()).send(request).await
    }

    fn count(&self, operation: VaultOperation, error: Option<&VaultError>, took: Duration) {
        let outcome = match error {
            None => "ok",
            Some(VaultError::Refused { status: 429, .. } | VaultError::Foreign(429)) => "rate_limited",
            Some(VaultError::Refused { status: 401 | 403, .. }) => "denied",
            Some(VaultError::Refused { status: 400..500, .. }) => "rejected",
            Some(VaultError::Refused { .. } | VaultError::Foreign(_)) => "unavailable",
            Some(VaultError::Unanswered(_)) => "unreachable",
        };
        debug!(operation = operation.label, outcome, "Vault request");
        let mut requests = self.requests.lock();
        let (outcomes, times) = requests
            .entry(operation.label)
            .or_insert_with(|| (LabeledCounter::of(OUTCOMES), Histogram::of_latencies()));
        outcomes.count(outcome);
        times.observe(took);
    }

    /// Returns how many requests of this kind have succeeded.
    pub fn successes(&self, operation: VaultOperation) -> u64 {
        let requests = self.requests.lock();
        let outcomes = requests.get(operation.label).into_iter().flat_map(|(outcomes, _)| outcomes.iter());
        outcomes.filter(|(outcome, _)| *outcome == "ok").map(|(_, count)| count).sum()
    }

    pub fn report(&self, scrape: &mut Scrape, labels: &[(&str, &str)]) {
        for (operation, (outcomes, times)) in self.requests.lock().iter() {
            let labels = [labels, &[("operation", *operation)]].concat();
            scrape.counters("vault_requests_total", "Requests sent to Vault.", &labels, "outcome", outcomes);
            scrape.histogram("vault_request_seconds", "Time that Vault took to answer.", &labels, times);
        }
    }
}

/// Reads the `Retry-After` header. Vault gives seconds, and a gateway may give a date.
fn retry_after(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let text = headers.get(RETRY_AFTER)?.to_str().ok()?;
    text.parse()
        .ok()
        .map(Duration::from_secs)
        .or_else(|| httpdate::parse_http_date(text).ok()?.duration_since(now).ok())
}

/// Keeps only the root cause, because rustify's own text for an error can hold the URL or a whole body.
fn unanswered(error: ClientError) -> VaultError {
    let reason = match error {
        ClientError::RequestError { source, .. } | ClientError::ResponseError { source } => {
            source.root_cause().to_string()
        }
        _ => "the request could not be built".into(),
    };
    VaultError::Unanswered(reason)
}

#[cfg(test)]
mod tests {
    use vaultrs::api::token::requests::{LookupTokenSelfRequest, RevokeTokenSelfRequest};

    use super::*;

    /// vaultrs writes the revocation's path with a leading tab, and a failed revocation is not logged.
    #[test]
    fn vaultrs_token_requests_have_the_right_paths() {
        let urls = [LookupTokenSelfRequest {}.url("http://vault"), RevokeTokenSelfRequest {}.url("http://vault")];
        assert_eq!(
            urls.map(|url| url.unwrap().path().to_owned()),
            ["/auth/token/lookup-self", "/auth/token/revoke-self"]
        );
    }

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        let now = httpdate::parse_http_date("Sun, 06 Nov 1994 08:49:30 GMT").unwrap();
        let seconds = |text: &str| {
            retry_after(&[(RETRY_AFTER, text.parse().unwrap())].into_iter().collect(), now).map(|wait| wait.as_secs())
        };
        assert_eq!(["7", "Sun, 06 Nov 1994 08:49:37 GMT"].map(seconds), [Some(7); 2]);
        assert_eq!(["", "-1", "soon", "Sun, 06 Nov 1994 08:49:00 GMT"].map(seconds), [None; 4]);
    }
}
