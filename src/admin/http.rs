//! Metrics, health and the status page over HTTP.

use std::{
    collections::{HashMap, VecDeque},
    convert::Infallible,
    net::IpAddr,
    sync::Arc,
    time::Duration,
};

use axum::{
    BoxError, Extension, Router,
    body::{Body, Bytes},
    extract::{RawQuery, Request, State},
    http::{
        HeaderMap, StatusCode,
        header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, HOST, X_CONTENT_TYPE_OPTIONS},
        uri::Authority,
    },
    middleware::{self, Next},
    response::{Html, IntoResponse, Response},
    routing::get,
};
use futures_util::{StreamExt, stream};
use hyper::server::conn::http1;
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use tokio::{
    net::TcpListener,
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use super::{PoolerHandle, status, summary};
use crate::{net::Peer, telemetry::Scrape};

/// Past this the oldest connection is closed, so that silent ones cannot use up descriptors or block a health check.
const MAX_CONNECTIONS: usize = 32;
const LONGEST_CONNECTION: Duration = Duration::from_secs(10);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
const MAX_FILTER_BYTES: usize = 256;
/// The parts are served as one document, so that the page needs no second request and works under any path.
const PAGE: &str = concat!(
    include_str!("page/head.html"),
    "<style>\n",
    include_str!("page/style.css"),
    "</style>\n",
    include_str!("page/body.html"),
    "<script>\n\"use strict\";\n",
    include_str!("page/dom.js"),
    include_str!("page/details.js"),
    include_str!("page/overview.js"),
    "</script>\n</html>\n",
);
const PAGE_POLICY: &str =
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'; img-src data:";

pub async fn serve_http<P: PoolerHandle>(listener: TcpListener, pooler: Arc<P>) {
    let guard = middleware::from_fn_with_state(pooler.clone(), guard::<P>);
    let routes = Router::new()
        .route("/", get(Html(PAGE)).route_layer(guard.clone()))
        .route("/status", get(status::<P>).route_layer(guard))
        .route("/metrics", get(metrics::<P>))
        .route("/healthz", get(liveness::<P>))
        .route("/readyz", get(readiness::<P>))
        .with_state(pooler);
    let mut open = VecDeque::new();
    loop {
        let Ok((socket, address)) = listener.accept().await else {
            sleep(ACCEPT_PAUSE).await;
            continue;
        };
        open.retain(|connection: &AbortOnDropHandle<_>| !connection.is_finished());
        open.truncate(MAX_CONNECTIONS - 1);
        let service = TowerToHyperService::new(routes.clone().layer(Extension(Peer::Tcp(address))));
        let connection = http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(socket), service);
        open.push_front(AbortOnDropHandle::new(tokio::spawn(timeout(LONGEST_CONNECTION, connection))));
        tokio::task::yield_now().await;
    }
}

/// Guards the responses that name clients, users and servers.
async fn guard<P: PoolerHandle>(State(pooler): State<Arc<P>>, request: Request, next: Next) -> Response {
    let may_see =
        |peer: &Peer| peer.is_local() && asks_for_this_machine(request.headers()) || pooler.shows_status_to(*peer);
    if !request.extensions().get().is_some_and(may_see) {
        let why = "served only to loopback, as localhost or by address, and to `networks` in [http]\n";
        return (StatusCode::FORBIDDEN, why).into_response();
    }
    let headers =
        [(CONTENT_SECURITY_POLICY, PAGE_POLICY), (X_CONTENT_TYPE_OPTIONS, "nosniff"), (CACHE_CONTROL, "no-store")];
    (headers, next.run(request).await).into_response()
}

async fn status<P: PoolerHandle>(State(pooler): State<Arc<P>>, RawQuery(query): RawQuery) -> Response {
    match status_json(pooler, &query.unwrap_or_default()) {
        Ok(json) => ([(CONTENT_TYPE, "application/json")], json).into_response(),
        Err((code, why)) => (code, why + "\n").into_response(),
    }
}

/// Unknown parameters are ignored, since clients add their own to get past caches.
fn status_json(pooler: Arc<impl PoolerHandle>, query: &str) -> Result<Body, (StatusCode, String)> {
    let parameters: HashMap<_, _> = url::form_urlencoded::parse(query.as_bytes()).collect();
    let (get, bad) =
        (|name| parameters.get(name).map(|value| &**value), |why: &str| (StatusCode::BAD_REQUEST, why.to_owned()));
    let limit = get("limit").map(str::parse).transpose().map_err(|_| bad("limit must be a whole number"))?;
    let directory = pooler.frontend().directory();
    match (get("view"), get("pool"), get("filter")) {
        (None, None, None) => Ok(in_parts(status::of(pooler, directory.routes(), limit))),
        (None, Some(name), None) => {
            let route =
                directory.get(name).ok_or_else(|| (StatusCode::NOT_FOUND, format!("no pool is named {name:?}")))?;
            Ok(in_parts(status::of(pooler, vec![route], limit)))
        }
        (_, _, Some(filter)) if filter.len() > MAX_FILTER_BYTES => {
            Err(bad(&format!("filter may have at most {MAX_FILTER_BYTES} bytes")))
        }
        (Some("summary"), None, filter) => {
            let summary = summary::of(&*pooler, filter.unwrap_or_default(), limit.unwrap_or(summary::DEFAULT_LIMIT));
            let json =
                serde_json::to_vec(&summary).map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()));
            json.map(Body::from)
        }
        _ => Err(bad("use /status, /status?pool=NAME, or /status?view=summary with an optional filter")),
    }
}

/// Other tasks get a turn between two parts.
fn in_parts<T, E>(parts: impl Iterator<Item = Result<T, E>> + Send + 'static) -> Body
where
    T: Into<Bytes> + Send + 'static,
    E: Into<BoxError> + Send + 'static,
{
    Body::from_stream(stream::iter(parts).then(|part| async {
        tokio::task::yield_now().await;
        part
    }))
}

/// This guards against DNS rebinding, where a web page points a name of its own at loopback.
fn asks_for_this_machine(request: &HeaderMap) -> bool {
    let Some(host) = request.get(HOST) else { return true };
    let Ok(authority) = Authority::try_from(host.as_bytes()) else { return false };
    authority.host().eq_ignore_ascii_case("localhost")
        || authority.host().trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
}

async fn metrics<P: PoolerHandle>(State(pooler): State<Arc<P>>) -> Response {
    let mut scrape = Scrape::default();
    pooler.report(&mut scrape);
    match scrape.into_text() {
        Ok(parts) => {
            let text = in_parts(parts.into_iter().map(Ok::<_, Infallible>));
            ([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], text).into_response()
        }
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
    }
}

async fn liveness<P: PoolerHandle>(State(pooler): State<Arc<P>>) -> (StatusCode, String) {
    health(pooler.liveness().await, "ok")
}

async fn readiness<P: PoolerHandle>(State(pooler): State<Arc<P>>) -> (StatusCode, String) {
    health(pooler.readiness(), "ready")
}

fn health(outcome: Result<(), &str>, good: &str) -> (StatusCode, String) {
    let status = if outcome.is_ok() { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    (status, format!("{}\n", outcome.err().unwrap_or(good)))
}
