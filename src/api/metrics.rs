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

fn gauges(supervisor: &Supervisor) -> Vec<Gauge> {
    let Supervisor { sessions, gate, cluster, configuration, .. } = supervisor;
    let resources = supervisor.resources();
    let nodes = cluster.nodes();
    let own_config = cluster.config_digest();
    let differing = nodes.iter().filter(|node| node.config != own_config).count();
    let mut gauges = vec![("live_sessions", "Sessions with a sandbox", sessions.live_count())];
    gauges.extend(gate.gauges());
    gauges.extend([
        (
            "storage_room_bytes",
            "Free space above min_free that nobody has been granted",
            resources.space.room() as usize,
        ),
        ("open_requests", "Requests whose responses have not ended", resources.messages.open_requests()),
        ("unsent_bytes", "Memory held by responses that are still being sent", resources.messages.unsent_bytes()),
        ("tenant_threads", "Threads at work for sessions", resources.busy_threads()),
        ("nodes", "Nodes of the cluster", nodes.len()),
        ("differing_nodes", "Nodes whose configuration is not this one's", differing),
        ("draining", "Whether new work is refused", usize::from(configuration.is_draining())),
    ]);
    gauges
}
