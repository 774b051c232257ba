//! The gRPC front door: it authenticates, translates, and calls the supervisor. It decides nothing.

mod admin;
mod auth;
mod decode;
mod encode;
mod encode_admin;
mod encode_tools;
mod handler;
mod intake;
mod metrics;
mod routing;
mod sandbox;
mod status;
mod tool_calls;

use std::sync::Arc;

use handler::Api;
pub use metrics::router as metrics_router;
use tonic::service::Routes;
use tonic_health::ServingStatus;

use crate::{
    cluster::Peers,
    proto::{self, admin_server::AdminServer, sandbox_server::SandboxServer, tool_calls_server::ToolCallsServer},
    supervisor::Supervisor,
};

/// Every service, with health and reflection.
pub async fn routes(supervisor: Arc<Supervisor>, peers: Option<Arc<Peers>>) -> anyhow::Result<Routes> {
    let api = Api { supervisor: supervisor.clone(), peers: peers.clone() };
    let (health, health_service) = tonic_health::server::health_reporter();
    health.set_serving::<SandboxServer<Api>>().await;
    health.set_serving::<AdminServer<Api>>().await;
    health.set_serving::<ToolCallsServer<Api>>().await;
    let mut draining = supervisor.configuration.watch_draining();
    tokio::spawn(async move {
        while draining.changed().await.is_ok() {
            let status = if *draining.borrow() { ServingStatus::NotServing } else { ServingStatus::Serving };
            health.set_service_status("", status).await;
            health.set_service_status(proto::sandbox_server::SERVICE_NAME, status).await;
        }
    });
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(proto::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let routes = Routes::new(health_service)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?)
        .add_service(SandboxServer::new(api.clone()))
        .add_service(AdminServer::new(api.clone()))
        .add_service(ToolCallsServer::new(api));
    let mut router = routes.into_axum_router();
    if let Some(peers) = peers {
        router = router.layer(axum::middleware::from_fn_with_state(peers, routing::route));
    }
    router = router.layer(axum::middleware::from_fn_with_state(supervisor.resources().clone(), intake::bound));
    Ok(router.layer(axum::middleware::from_fn_with_state(supervisor, auth::guard)).into())
}
