//! The MCP server. It is a client of the gRPC API, over stdio and inside the daemon alike, so it has no right that its
//! token lacks, and decides nothing.

mod annotations;
mod arguments;
mod catalog;
mod coerce;
mod edit;
mod files;
mod http;
mod names;
mod records;
mod report;
mod snapshots;
mod window;
mod work;

use std::{collections::HashMap, pin::pin, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
pub use http::router;
use parking_lot::Mutex;
use rmcp::{
    ErrorData, RoleServer, ServerHandler, ServiceExt,
    model::{
        CallToolRequestParams, CallToolResponse, Implementation, ListToolsResult, PaginatedRequestParams,
        ProgressNotificationParam, ServerCapabilities, ServerConfig,
    },
    service::RequestContext,
    transport::async_rw::AsyncRwTransport,
};
use tokio::{sync::watch, time::Instant};

use self::report::Report;
use crate::{
    client::{Client, Failure},
    proto::{GetIdentityRequest, OpenSessionRequest, Role, SessionRef},
    resources::{Permit, Resources, Tenant},
};

/// How long a tool waits for its call by default. Most clients give up after a minute.
const DEFAULT_WAIT: Duration = Duration::from_secs(45);
const MAX_WAIT: Duration = Duration::from_hours(1);
const PROGRESS_EVERY: Duration = Duration::from_secs(5);
const MAX_MESSAGE_BYTES: usize = 16 << 20;
const MAX_REMEMBERED: usize = 100_000;

const INSTRUCTIONS: &str = "A private Linux workspace for this conversation. Its files last between calls; \
each command is a fresh process. The network reaches only allowed hosts. The server may pause a call for a person's \
approval: the result then has state \"pending\" and an id. Do not send that call again; get_tool_call with its id waits \
for it and gives its result. When a result has `next`, follow it.";

/// One client's connection. Its identity and conversation are fixed here, where the model cannot change them.
#[derive(Clone)]
struct Server {
    client: Client,
    role: Role,
    tenant: Tenant,
    opening: OpenSessionRequest,
    wait: Duration,
    generations: Generations,
    /// The daemon's, if the server runs inside it.
    resources: Option<Arc<Resources>>,
}

/// The workspace generation that the model last saw, by organization and conversation.
type Generations = Arc<Mutex<HashMap<(String, String), u32>>>;

/// One use of a tool.
struct Turn<'a> {
    server: &'a Server,
    deadline: Instant,
    /// What to tell a client that asked for progress.
    status: watch::Sender<String>,
}

pub async fn serve_stdio(client: Client, opening: OpenSessionRequest, wait: Option<Duration>) -> Result<()> {
    let server = Server::new(client, opening, wait, Generations::default()).await?;
    let transport = AsyncRwTransport::new_server(tokio::io::stdin(), tokio::io::stdout());
    let running =
        server.serve(transport.with_max_line_length(MAX_MESSAGE_BYTES)).await.context("greet the MCP client")?;
    Ok(running.waiting().await.map(drop)?)
}

impl Server {
    async fn new(
        client: Client,
        mut opening: OpenSessionRequest,
        wait: Option<Duration>,
        generations: Generations,
    ) -> Result<Self> {
        let identity = client.admin().get_identity(GetIdentityRequest {}).await?.into_inner();
        if let ([only], "" | "default") = (&identity.agents[..], opening.agent.as_str()) {
            opening.agent.clone_from(only);
        }
        let tenant = Tenant::new(&identity.org, &identity.principal);
        let wait = wait.unwrap_or(DEFAULT_WAIT);
        let server = Self { client, role: identity.role(), tenant, opening, wait, generations, resources: None };
        ensure!(server.wait <= MAX_WAIT, "the wait is at most an hour");
        let missing = "name the conversation, with -c or the header Sandboxd-Conversation";
        ensure!(!server.is_agent() || !server.opening.conversation.is_empty(), missing);
        Ok(server)
    }

    /// Whether the client gets an agent's tools. A caller with no token has every right, but gets only those tools.
    fn is_agent(&self) -> bool {
        matches!(self.role, Role::Runtime | Role::Unspecified)
    }

    /// Counts a file that a tool holds in the daemon's memory.
    async fn room_for(&self, bytes: usize) -> Result<Option<Permit>> {
        let Some(resources) = &self.resources else { return Ok(None) };
        Ok(resources.messages.room_to_arrive(&self.tenant, bytes).await?)
    }

    /// Opens the session, and returns it at its current generation.
    async fn open(&self) -> Result<SessionRef> {
        Ok(self.client.sandbox().open_session(self.opening.clone()).await?.into_inner().reference(None))
    }

    /// The session at the generation that the model last saw, so that each reset is reported to the model once.
    async fn workspace(&self) -> Result<Option<SessionRef>> {
        let session = self.open().await?;
        let mut known = self.generations.lock();
        if known.len() >= MAX_REMEMBERED {
            known.clear();
        }
        let last = known.insert((session.org.clone(), session.conversation.clone()), session.generation);
        Ok(Some(SessionRef { generation: last.unwrap_or(u32::MAX).min(session.generation), ..session }))
    }
}

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        let info = ServerConfig::new(ServerCapabilities::builder().enable_tools().build());
        let info = info.with_server_info(Implementation::new("sandboxd", env!("CARGO_PKG_VERSION")));
        if self.is_agent() { info.with_instructions(INSTRUCTIONS) } else { info }
    }

    async fn list_tools(
        &self,
        request: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        rmcp::handler::server::common::reject_cursor(request.as_ref())?;
        let failed = |error| ErrorData::internal_error(Failure::of(&error).message, None);
        Ok(ListToolsResult::with_all_items(self.tools().await.map_err(failed)?))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        if !self.knows(&request.name) {
            return Err(ErrorData::invalid_params(format!("there is no tool {:?}", request.name), None));
        }
        let turn =
            Turn { server: self, deadline: Instant::now() + self.wait, status: watch::Sender::new("working".into()) };
        let mut work = pin!(turn.dispatch(&request.name, request.arguments.unwrap_or_default()));
        tokio::select! {
            answer = &mut work => Ok(answer.unwrap_or_else(|error| Report::failed(Failure::of(&error)).into()).into()),
            // The call itself goes on, as it does when a connection breaks.
            () = context.ct.cancelled() => Err(ErrorData::internal_error("the request was cancelled", None)),
            never = report_progress(&context, turn.status.subscribe()) => match never {},
        }
    }
}

async fn report_progress(
    context: &RequestContext<RoleServer>,
    mut status: watch::Receiver<String>,
) -> std::convert::Infallible {
    if let Some(token) = context.meta.get_progress_token() {
        for step in 1u32.. {
            let _ = tokio::time::timeout(PROGRESS_EVERY, status.changed()).await;
            let message = status.borrow_and_update().clone();
            let progress = ProgressNotificationParam::new(token.clone(), step.into()).with_message(message);
            let _ = context.peer.notify_progress(progress).await;
        }
    }
    std::future::pending().await
}
