//! `GET /metrics`, and `GET /ready` for probes that speak no TLS.

use std::sync::Arc;

use axum::{
    Router,
    http::{StatusCode, header::CONTENT_TYPE},
    routing::get,
};

use crate::supervisor::{Gauge, Supervisor};

pub fn router(supervisor: Arc<Supervisor>) -> Router {
    let kind = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    let draining = supervisor.configuration.watch_draining();
    let ready = async move || if *draining.borrow() { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::OK };
    Router::new().route("/ready", get(ready)).route(
        "/metrics",
        get(async move || ([(CONTENT_TYPE, kind)], supervisor.metrics().render(&gauges(&supervisor)))),
    )
}

fn gauges(Supervisor { sessions, gate, cluster, configuration, .. }: &Supervisor) -> Vec<Gauge> {
    let nodes = cluster.nodes();
    let own_config = cluster.config_digest();
    let differing = nodes.iter().filter(|node| node.config != own_config).count();
    let mut gauges = vec![("live_sessions", "Sessions with a sandbox", sessions.live_count())];
    gauges.extend(gate.gauges());
    gauges.extend([
        ("nodes", "Nodes of the cluster", nodes.len()),
        ("differing_nodes", "Nodes whose configuration is not this one's", differing),
        ("draining", "Whether new work is refused", usize::from(configuration.is_draining())),
    ]);
    gauges
}
