//! What operators and their tools see: metrics and health over HTTP.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use axum::{
    Router,
    extract::State,
    http::{StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
    routing::get,
};
use hyper::server::conn::http1;
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use tokio::{
    net::TcpListener,
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use crate::telemetry::Scrape;

/// Past this the oldest is closed, so that silent ones take neither our descriptors nor a health check's place.
const MOST_CONNECTIONS: usize = 32;
const LONGEST_CONNECTION: Duration = Duration::from_secs(10);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// The running pooler, as far as HTTP may see it.
pub trait Observed: Send + Sync + 'static {
    fn report(&self, scrape: &mut Scrape);

    /// If not, why.
    fn readiness(&self) -> Result<(), &'static str>;
}

pub async fn serve(listener: TcpListener, pooler: Arc<dyn Observed>) {
    let routes = Router::new()
        .route("/metrics", get(metrics))
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(readiness))
        .with_state(pooler);
    let mut open = VecDeque::new();
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            sleep(ACCEPT_PAUSE).await;
            continue;
        };
        open.retain(|connection: &AbortOnDropHandle<_>| !connection.is_finished());
        open.truncate(MOST_CONNECTIONS - 1);
        let service = TowerToHyperService::new(routes.clone());
        let connection = http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(socket), service);
        open.push_front(AbortOnDropHandle::new(tokio::spawn(timeout(LONGEST_CONNECTION, connection))));
        tokio::task::yield_now().await;
    }
}

async fn metrics(State(pooler): State<Arc<dyn Observed>>) -> Response {
    let mut scrape = Scrape::default();
    pooler.report(&mut scrape);
    match scrape.into_text() {
        Ok(text) => ([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], text).into_response(),
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
    }
}

async fn readiness(State(pooler): State<Arc<dyn Observed>>) -> (StatusCode, String) {
    match pooler.readiness() {
        Ok(()) => (StatusCode::OK, "ready\n".to_owned()),
        Err(why) => (StatusCode::SERVICE_UNAVAILABLE, format!("{why}\n")),
    }
}
