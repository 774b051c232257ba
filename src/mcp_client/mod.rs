//! A client of other MCP servers. It limits the size of what they send, and never retries a request.

use std::{collections::BTreeMap, fmt::Display};

use http::{HeaderName, HeaderValue};
use rmcp::{
    RoleClient,
    model::{CallToolRequestParams, CallToolResponse, ProtocolVersion, Tool},
    service::{
        ClientCacheConfig, ClientInitializeError, ClientLifecycleMode, ClientServiceExt, RunningService, ServiceError,
    },
    transport::{
        IntoTransport, StreamableHttpClientTransport, async_rw::AsyncRwTransport,
        streamable_http_client::StreamableHttpClientTransportConfig,
    },
};
use serde::Serialize;
use serde_json::Value;
use tokio::net::unix::pipe::{Receiver, Sender};
use url::Url;

use crate::{config::Connection, model::*};

const MAX_MESSAGE_BYTES: usize = 4 << 20;
const MAX_PAGES: usize = 1000;
const MAX_TOOLS: usize = 1000;
/// The size limit of all of one server's tool definitions together.
const MAX_LIST_BYTES: usize = 2 << 20;

/// How a server is first addressed.
#[derive(Clone, Copy)]
pub enum Greeting {
    /// With `server/discover`, and then `initialize` if it does not know that.
    Newest,
    /// With `initialize` alone, for a server that dies of a request that it does not know.
    Initialize,
}

/// A connection to another MCP server. Dropping it ends the session.
pub struct Server {
    name: String,
    pub settings: Connection,
    service: RunningService<RoleClient, ()>,
}

impl Server {
    pub async fn at_url(name: &str, settings: &Connection, url: &Url, client: reqwest::Client) -> Result<Self> {
        let mut config = StreamableHttpClientTransportConfig::with_uri(url.as_str());
        config.max_sse_event_size = MAX_MESSAGE_BYTES;
        config.max_json_response_size = MAX_MESSAGE_BYTES;
        config.reinit_on_expired_session = false;
        match (&settings.header, settings.credential.0.as_str()) {
            (_, "") => {}
            (None, credential) => config.auth_header = Some(credential.into()),
            (Some(header), credential) => {
                let mut value = HeaderValue::try_from(credential).map_err(Error::provider)?;
                value.set_sensitive(true);
                config.custom_headers.insert(HeaderName::try_from(header).map_err(Error::provider)?, value);
            }
        }
        Self::greet(name, settings, Greeting::Newest, StreamableHttpClientTransport::with_client(client, config)).await
    }

    pub async fn on_pipes(
        name: &str,
        settings: &Connection,
        greeting: Greeting,
        stdout: Receiver,
        stdin: Sender,
    ) -> Result<Self> {
        Self::greet(
            name,
            settings,
            greeting,
            AsyncRwTransport::new_client(stdout, stdin).with_max_line_length(MAX_MESSAGE_BYTES),
        )
        .await
    }

    async fn greet<E: std::error::Error + Send + Sync + 'static, A>(
        name: &str,
        settings: &Connection,
        greeting: Greeting,
        transport: impl IntoTransport<RoleClient, E, A>,
    ) -> Result<Self> {
        let lifecycle = match greeting {
            Greeting::Newest => ClientLifecycleMode::Auto {
                preferred_versions: vec![ProtocolVersion::LATEST],
                legacy_version: Some(ProtocolVersion::LATEST_WITH_INITIALIZE),
            },
            Greeting::Initialize => ClientLifecycleMode::Initialize,
        };
        let service = ().serve_with_lifecycle(transport, lifecycle).await.map_err(|error| match error {
            ClientInitializeError::LegacyFallbackFailed { fallback, .. } => failure(name, settings, fallback),
            other => failure(name, settings, other),
        })?;
        // Always check a tool's current definition, however long its server says that it may be cached.
        service.set_response_cache_config(ClientCacheConfig::disabled()).await;
        Ok(Self { name: name.into(), settings: settings.clone(), service })
    }

    pub fn is_closed(&self) -> bool {
        self.service.is_transport_closed()
    }

    /// Lists the server's tools, sorted by name. A tool whose name is not a valid function name is left out.
    pub async fn tools(&self) -> Result<Vec<ToolDefinition>> {
        let mut tools = BTreeMap::new();
        let mut bytes = 0;
        let mut cursor = None;
        for _ in 0..MAX_PAGES {
            let asked = rmcp::model::PaginatedRequestParams::default().with_cursor(cursor);
            let page = self.service.list_tools(Some(asked)).await.map_err(|error| self.failure(error))?;
            for tool in page.tools.iter().filter_map(|tool| self.define(tool)) {
                bytes += serde_json::to_vec(&tool).map_or(0, |json| json.len());
                if let Some(twin) = tools.insert(tool.function.clone(), tool) {
                    return Err(self.failure(format_args!("it lists {} twice", twin.function)));
                }
            }
            if tools.len() > MAX_TOOLS || bytes > MAX_LIST_BYTES {
                break;
            } else if page.next_cursor.is_none() {
                return Ok(tools.into_values().collect());
            }
            cursor = page.next_cursor;
        }
        Err(self.failure("its list is over 1000 tools, 1000 pages or 2 MiB"))
    }

    /// Calls a tool, and returns its result as JSON. Failures are marked as started, since the request
    /// may have arrived.
    pub async fn call(&self, request: &ToolRequest) -> Result<String> {
        let name = request.function.tool().map_or("", |(_, name)| name).to_owned();
        let arguments = serde_json::from_str(&request.arguments).map_err(Error::provider)?;
        let answer = self.service.call_tool_once(CallToolRequestParams::new(name).with_arguments(arguments));
        let refused = |why: &str| {
            Reason::ToolFailed.because(format_args!("{}: {}", request.function, scrub(&self.settings, why)))
        };
        let outcome = match within(&self.name, &self.settings, async { Ok(answer.await) }).await {
            Ok(Ok(CallToolResponse::Complete(result))) if result.is_error == Some(true) => {
                let texts: Vec<_> = result.content.iter().filter_map(|it| Some(&*it.as_text()?.text)).collect();
                Err(refused(&texts.join("\n")))
            }
            Ok(Ok(CallToolResponse::Complete(result))) => Ok(self.scrubbed(&result).to_string()),
            Ok(Ok(_)) => Err(refused("it asks for more input or makes a task, which sandboxd does not relay")),
            Ok(Err(ServiceError::McpError(error))) if error.code == rmcp::model::ErrorCode::INVALID_PARAMS => {
                Err(refused(&error.message))
            }
            Ok(Err(error)) => Err(self.failure(error)),
            Err(late) => Err(late),
        };
        let limit = self.settings.max_result;
        let too_large = || {
            Error::limit(
                Reason::TransferLimit,
                "max_result",
                format_args!("the tool ran, and its result is over {limit}"),
            )
        };
        outcome
            .and_then(|json| if json.len() as u64 <= limit.0 { Ok(json) } else { Err(too_large()) })
            .map_err(Error::after_start)
    }

    fn define(&self, tool: &Tool) -> Option<ToolDefinition> {
        let text = |text: Option<&str>| scrub(&self.settings, text.unwrap_or_default());
        Some(ToolDefinition {
            function: format!("{}.{}", self.name, text(Some(&tool.name))).parse().ok()?,
            title: text(tool.title.as_deref()),
            description: text(tool.description.as_deref()),
            input_schema: self.scrubbed(&tool.input_schema),
            output_schema: self.scrubbed(&tool.output_schema),
            annotations: self.scrubbed(&tool.annotations),
        })
    }

    /// Converts a value to JSON, with its keys sorted and the credential masked.
    fn scrubbed(&self, value: &impl Serialize) -> Value {
        let mut value = serde_json::to_value(value).unwrap_or_default();
        rewrite_strings(&mut value, |text| scrub(&self.settings, text));
        value.sort_all_objects();
        value
    }

    fn failure(&self, cause: impl Display) -> Error {
        failure(&self.name, &self.settings, cause)
    }
}

/// Runs `work` under the connection's time limit.
pub async fn within<T>(name: &str, settings: &Connection, work: impl Future<Output = Result<T>>) -> Result<T> {
    let late = |_| {
        let cause = format!("it gave no answer in {}", humantime::format_duration(settings.timeout));
        failure(name, settings, cause).with("limit", "timeout")
    };
    tokio::time::timeout(settings.timeout, work).await.map_err(late)?
}

pub fn failure(name: &str, settings: &Connection, cause: impl Display) -> Error {
    let cause = cause.to_string();
    // Drop the start of rmcp's message, which is the name of a Rust type.
    let mut cause = scrub(settings, cause.split_once(">] error: ").map_or(&cause, |(_, rest)| rest));
    if let Some(url) = &settings.url {
        cause = cause.replace(url.as_str(), &url.origin().ascii_serialization());
    }
    Error::transient(format_args!("the connection \"{name}\" failed: {cause}")).with("connection", name)
}

/// Masks the connection's credential, in case the server echoes it.
fn scrub(settings: &Connection, text: &str) -> String {
    match settings.credential.0.as_str() {
        "" => text.into(),
        credential => text.replace(credential, "[masked credential]"),
    }
}
