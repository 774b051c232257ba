//! A client of the gRPC API, for the command line and the MCP server.

mod failure;
pub mod json;

use anyhow::{Context, Result};
pub use failure::Failure;
use tonic::{
    Request, Status,
    metadata::AsciiMetadataValue,
    service::{Interceptor, interceptor::InterceptedService},
    transport::Channel,
};

use crate::{
    model::FunctionName,
    proto::{ToolCall, admin_client::AdminClient, sandbox_client::SandboxClient, tool_calls_client::ToolCallsClient},
};

type Link = InterceptedService<Channel, Bearer>;

#[derive(Clone)]
pub struct Client(Link);

#[derive(Clone)]
pub struct Bearer(Option<AsciiMetadataValue>);

impl Client {
    pub fn new(channel: Channel, token: Option<&str>) -> Result<Self> {
        let header =
            token.map(|token| format!("Bearer {token}").parse()).transpose().context("the token is not valid")?;
        Ok(Self(InterceptedService::new(channel, Bearer(header))))
    }

    pub fn sandbox(&self) -> SandboxClient<Link> {
        SandboxClient::new(self.0.clone())
    }

    pub fn calls(&self) -> ToolCallsClient<Link> {
        ToolCallsClient::new(self.0.clone())
    }

    pub fn admin(&self) -> AdminClient<Link> {
        AdminClient::new(self.0.clone())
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
