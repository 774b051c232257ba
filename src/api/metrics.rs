//! `GET /metrics`, and `GET /ready` for probes that speak no TLS.

use std::sync::Arc;

use axum::{
    Router,
    http::{StatusCode, header::CONTENT_TYPE},
    routing::get,
};

use crate::supervisor::Supervisor;

pub fn router(supervisor: Arc<Supervisor>) -> Router {
    let kind = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    let draining = supervisor.watch_draining();
    let ready = async move || if *draining.borrow() { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::OK };
    Router::new()
        .route("/ready", get(ready))
        .route("/metrics", get(async move || ([(CONTENT_TYPE, kind)], supervisor.metrics())))
}
