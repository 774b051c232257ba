//! A client of the gRPC API, for the command line and the MCP server.

mod calls;
mod connect;
mod download;
mod download_folder;
mod failure;
mod grants;
pub mod images;
pub mod json;
mod links;
mod local_tree;
mod observer;
mod upload;
mod workspace;

use anyhow::{Context, Result};
pub use calls::{describe_end, destination, hosts_to_ask_for, named_in_arguments};
pub use download::Fetch;
pub use failure::Failure;
pub use grants::{Giving, describe_grant};
pub use observer::Observer;
use tonic::{
    Request, Status,
    metadata::AsciiMetadataValue,
    service::{Interceptor, interceptor::InterceptedService},
    transport::Channel,
};
pub use upload::{Stage, StageOptions};
pub use workspace::Workspace;

use crate::{
    model::FunctionName,
    proto::{ToolCall, admin_client::AdminClient, sandbox_client::SandboxClient, tool_calls_client::ToolCallsClient},
};

type Link = InterceptedService<Channel, Bearer>;

#[derive(Clone)]
pub struct Client {
    link: Link,
    observer: &'static dyn Observer,
}

#[derive(Clone)]
pub struct Bearer(Option<AsciiMetadataValue>);

impl Client {
    pub fn new(channel: Channel, token: Option<&str>) -> Result<Self> {
        let header =
            token.map(|token| format!("Bearer {token}").parse()).transpose().context("the token is not valid")?;
        Ok(Self { link: InterceptedService::new(channel, Bearer(header)), observer: &observer::Silent })
    }

    pub fn observed_by(self, observer: &'static dyn Observer) -> Self {
        Self { observer, ..self }
    }

    fn observer(&self) -> &'static dyn Observer {
        self.observer
    }

    pub fn sandbox(&self) -> SandboxClient<Link> {
        SandboxClient::new(self.link.clone())
    }

    pub fn calls(&self) -> ToolCallsClient<Link> {
        ToolCallsClient::new(self.link.clone())
    }

    pub fn admin(&self) -> AdminClient<Link> {
        AdminClient::new(self.link.clone())
    }
}

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(header) = &self.0 {
            request.metadata_mut().insert("authorization", header.clone());
        }
        Ok(request)
    }
}

/// Whether a call is a write that waits for approval beside a running process.
pub fn is_write_beside_process(call: &ToolCall) -> bool {
    let is_write = call.function.parse::<FunctionName>().is_ok_and(|function| function.is_write());
    is_write && call.review.as_ref().is_some_and(|review| !review.background.is_empty())
}

pub fn new_request_id() -> String {
    uuid::Uuid::new_v4().to_string()
}
