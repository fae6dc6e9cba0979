//! What operators and their tools see: metrics and health over HTTP.

use std::{io, sync::Arc};

use axum::{
    Router,
    extract::State,
    http::{StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
    routing::get,
};
use tokio::net::TcpListener;

use crate::telemetry::Scrape;

/// The running pooler, as far as HTTP may see it.
pub trait Observed: Send + Sync + 'static {
    fn report(&self, scrape: &mut Scrape);

    /// If not, why.
    fn readiness(&self) -> Result<(), &'static str>;
}

pub async fn serve(listener: TcpListener, pooler: Arc<dyn Observed>) -> io::Result<()> {
    let routes = Router::new()
        .route("/metrics", get(metrics))
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(readiness))
        .with_state(pooler);
    axum::serve(listener, routes).await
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
