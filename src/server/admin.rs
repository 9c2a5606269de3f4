//! The admin listener's routes.

use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;

use super::bridge::Bridge;

pub fn routes(bridge: Arc<Bridge>) -> Router {
    Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .route("/metrics", get(metrics))
        .with_state(bridge)
}

async fn ready(State(bridge): State<Arc<Bridge>>) -> (StatusCode, String) {
    match bridge.readiness() {
        Ok(()) => (StatusCode::OK, "ready\n".into()),
        Err(refusal) => (StatusCode::SERVICE_UNAVAILABLE, format!("{}\n", refusal.label())),
    }
}

async fn metrics(State(bridge): State<Arc<Bridge>>) -> impl IntoResponse {
    ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], bridge.metrics.render(bridge.engines()))
}
