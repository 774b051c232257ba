//! The gRPC front door: it authenticates, translates, and calls the supervisor. It decides nothing.

mod auth;
mod decode;
mod encode;
mod sandbox;
mod status;
mod tool_calls;

use std::{pin::Pin, sync::Arc};

use futures::{Stream, TryStreamExt};
use tonic::{Response, Status, service::Routes};

use crate::{
    model,
    proto::{self, sandbox_server::SandboxServer, tool_calls_server::ToolCallsServer},
    supervisor::Supervisor,
};

type Reply<T> = Result<Response<T>, Status>;
type Items<T> = Pin<Box<dyn Stream<Item = Result<T, Status>> + Send>>;

#[derive(Clone)]
struct Api(Arc<Supervisor>);

/// Every service, with health and reflection.
pub async fn routes(supervisor: Arc<Supervisor>) -> anyhow::Result<Routes> {
    let api = Api(supervisor);
    let (health, health_service) = tonic_health::server::health_reporter();
    health.set_serving::<SandboxServer<Api>>().await;
    health.set_serving::<ToolCallsServer<Api>>().await;
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(proto::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    Ok(Routes::new(health_service)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?)
        .add_service(SandboxServer::new(api.clone()))
        .add_service(ToolCallsServer::new(api)))
}

fn reply<T>(message: impl Into<T>) -> Reply<T> {
    Ok(Response::new(message.into()))
}

fn stream<T: 'static>(items: impl Stream<Item = model::Result<T>> + Send + 'static) -> Reply<Items<T>> {
    Ok(Response::new(Box::pin(items.map_err(Status::from))))
}
