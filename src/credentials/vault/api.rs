//! One HTTP request to Vault: sending it, counting it, and describing its failure without secrets.

use std::{collections::BTreeMap, fmt, io, time::Instant};

use parking_lot::Mutex;
use reqwest::redirect;
use rustify::{
    Endpoint,
    client::Client as _,
    clients::reqwest::Client,
    enums::{RequestMethod, RequestType, ResponseType},
    errors::ClientError,
};
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use serde_json::{Map, Value};
use tracing::debug;
use url::Host;
use vaultrs::api::{EndpointError, EndpointMiddleware};

use super::Settings;
use crate::{
    net::tls,
    telemetry::{Histogram, Scrape, Tally},
};

const OUTCOMES: &[&str] = &["ok", "denied", "rejected", "rate_limited", "unavailable", "unreachable"];
/// Requests pile up while Vault hangs, and their connections are not worth keeping.
const IDLE_CONNECTIONS: usize = 2;
const MOST_REDIRECTS: usize = 3;
const LONGEST_REASON: usize = 300;

/// Vault's envelope. vaultrs's own type fails on the `null` policy lists that some logins return.
#[derive(Deserialize, Default)]
#[serde(default)]
pub struct Reply {
    pub lease_id: String,
    pub lease_duration: u32,
    pub renewable: bool,
    pub data: Option<Map<String, Value>>,
    pub auth: Option<Authenticated>,
}

#[derive(Deserialize)]
pub struct Authenticated {
    pub client_token: SecretString,
    pub lease_duration: u32,
    pub renewable: bool,
    #[serde(default)]
    pub num_uses: u64,
}

impl Reply {
    pub fn field(&self, name: &str) -> &Value {
        self.data.as_ref().and_then(|data| data.get(name)).unwrap_or(&Value::Null)
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Failure {
    /// `None` if no answer came.
    pub status: Option<u16>,
    pub reason: String,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.status {
            Some(status) if self.reason.is_empty() => write!(f, "Vault answered {status}"),
            Some(status) => write!(f, "Vault answered {status}: {}", self.reason),
            None => write!(f, "Vault did not answer: {}", self.reason),
        }
    }
}

/// A GET, or with a body a POST.
pub struct Request<'a> {
    pub operation: &'static str,
    pub path: &'a str,
    pub body: Option<Value>,
}

impl Endpoint for &Request<'_> {
    type Response = Value;
    const REQUEST_BODY_TYPE: RequestType = RequestType::JSON;
    const RESPONSE_BODY_TYPE: ResponseType = ResponseType::JSON;

    fn path(&self) -> String {
        self.path.to_owned()
    }

    fn method(&self) -> RequestMethod {
        if self.body.is_some() { RequestMethod::POST } else { RequestMethod::GET }
    }

    fn body(&self) -> Result<Option<Vec<u8>>, ClientError> {
        Ok(self.body.as_ref().map(|body| body.to_string().into_bytes()))
    }
}

pub struct Api {
    settings: Settings,
    http: Mutex<reqwest::Client>,
    requests: Mutex<BTreeMap<&'static str, (Tally, Histogram)>>,
}

impl Api {
    pub fn new(settings: Settings) -> io::Result<Self> {
        Ok(Self { http: Mutex::new(http_client(&settings)?), settings, requests: Mutex::default() })
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// Picks up renewed certificate files.
    pub fn reload_certificates(&self) -> io::Result<()> {
        if self.settings.address.scheme() == "https" {
            *self.http.lock() = http_client(&self.settings)?;
        }
        Ok(())
    }

    pub async fn call(&self, token: Option<&SecretString>, request: Request<'_>) -> Result<Reply, Failure> {
        let began = Instant::now();
        let token = token.map_or("", ExposeSecret::expose_secret);
        let outcome = self.send(token, &request).await.map_err(|failure| redact(failure, token, &request));
        let label = match outcome.as_ref().map_err(|failure| failure.status) {
            Ok(_) => "ok",
            Err(Some(401 | 403)) => "denied",
            Err(Some(429)) => "rate_limited",
            Err(Some(400..500)) => "rejected",
            Err(Some(_)) => "unavailable",
            Err(None) => "unreachable",
        };
        debug!(operation = request.operation, outcome = label, "Vault request");
        let mut requests = self.requests.lock();
        let (outcomes, times) =
            requests.entry(request.operation).or_insert_with(|| (Tally::of(OUTCOMES), Histogram::of_latencies()));
        outcomes.count(label);
        times.observe(began.elapsed());
        outcome
    }

    async fn send(&self, token: &str, request: &Request<'_>) -> Result<Reply, Failure> {
        let address = &self.settings.address;
        let middleware = EndpointMiddleware {
            token: token.to_owned(),
            // The middleware puts this before the whole path, so an address's own path goes in front of it.
            version: format!("{}/v1", address.path().trim_end_matches('/')),
            wrap: None,
            namespace: self.settings.namespace.clone(),
        };
        let base = address.origin().ascii_serialization();
        let mut request = request.with_middleware(&middleware).request(&base).map_err(describe)?;
        // A caching Vault Agent or Proxy would answer a repeated request with the lease that we already have.
        request.headers_mut().insert("x-request-id", fastrand::u64(..).into());
        let client = Client::new(&base, self.http.lock().clone());
        let body = client.execute(request).await.map_err(describe)?.into_body();
        if body.is_empty() {
            return Ok(Reply::default());
        }
        serde_json::from_slice(&body)
            .map_err(|_| Failure { status: None, reason: "its reply is not Vault's JSON".into() })
    }

    pub fn report(&self, scrape: &mut Scrape) {
        for (operation, (outcomes, times)) in self.requests.lock().iter() {
            let labels = [("operation", *operation)];
            scrape.tally("vault_requests_total", "Requests sent to Vault.", &labels, "outcome", outcomes);
            scrape.histogram("vault_request_seconds", "Time that Vault took to answer.", &labels, times);
        }
    }
}

fn http_client(settings: &Settings) -> io::Result<reqwest::Client> {
    let identity = settings.identity.as_ref().map(|(certificate, key)| (certificate.as_path(), key.as_path()));
    let is_tls = settings.address.scheme() == "https";
    let follow = settings.follow_redirects;
    // A standby answers 307. The token goes along, so never from https to http.
    let redirects = redirect::Policy::custom(move |attempt| {
        let is_safe = !is_tls || attempt.url().scheme() == "https";
        if follow && is_safe && attempt.previous().len() <= MOST_REDIRECTS { attempt.follow() } else { attempt.stop() }
    });
    let mut builder = reqwest::Client::builder()
        .tls_backend_preconfigured(tls::client_config(&settings.verify, identity)?)
        .timeout(settings.timeout)
        .pool_max_idle_per_host(IDLE_CONNECTIONS)
        .redirect(redirects)
        .default_headers(settings.headers.clone())
        .user_agent(concat!("leasepool/", env!("CARGO_PKG_VERSION")));
    let is_loopback = match settings.address.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        name => name == Some(Host::Domain("localhost")),
    };
    builder = match (&settings.socket, &settings.proxy) {
        (Some(socket), _) => builder.unix_socket(socket.as_path()),
        (None, Some(proxy)) => builder.proxy(reqwest::Proxy::all(proxy.clone()).map_err(io::Error::other)?),
        // As with Vault's CLI. HTTP_PROXY would otherwise be sent the token meant for an Agent beside us.
        (None, None) if is_loopback => builder.no_proxy(),
        (None, None) => builder,
    };
    builder.build().map_err(io::Error::other)
}

/// Only the error list of a reply is ever quoted: rustify's own errors can hold a whole body.
fn describe(error: ClientError) -> Failure {
    match error {
        ClientError::ServerResponseError { code, content } => {
            let listed = content.and_then(|content| serde_json::from_str::<EndpointError>(&content).ok());
            let words = listed.map(|listed| listed.errors.join("; ")).unwrap_or_default();
            let words: Vec<_> = words.split_whitespace().filter(|word| *word != "*").collect();
            Failure { status: Some(code), reason: words.join(" ").replace("1 error occurred: ", "") }
        }
        ClientError::RequestError { source, .. } | ClientError::ResponseError { source } => {
            Failure { status: None, reason: source.root_cause().to_string() }
        }
        _ => Failure { status: None, reason: "the request could not be built".into() },
    }
}

/// Vault quotes what it was sent in some errors.
fn redact(mut failure: Failure, token: &str, request: &Request) -> Failure {
    let sent = ["role_id", "secret_id", "jwt"].map(|key| request.body.as_ref().and_then(|body| body[key].as_str()));
    for secret in sent.into_iter().flatten().chain([token]).filter(|secret| !secret.is_empty()) {
        failure.reason = failure.reason.replace(secret, "[redacted]");
    }
    failure.reason = failure.reason.chars().take(LONGEST_REASON).collect();
    failure
}
