//! Other MCP servers, whose tools are functions too.
//!
//! A tool's definition must be known before a call to it is reviewed. So the gate itself reaches a server, and starts
//! one that is a command, for a caller whom policy allows that connection. No function can.

mod inspection;
mod offer;
mod server;

use std::{collections::HashSet, sync::Arc};

use parking_lot::Mutex;

pub use inspection::{ConnectionView, ToolView};
pub use offer::Offer;

use super::{
    call::Job,
    calls::Calls,
    function::{Needs, function_of},
    verdicts::{Subject, Verdicts},
};
use crate::{
    config::Connection,
    mcp_client::within,
    model::*,
    supervisor::{
        governance::AcceptedTools,
        sessions::{ServerLink, Session, Sessions},
        shared::Shared,
    },
};

/// How much of a tool's description a call's record keeps.
const DESCRIPTION_BYTES: usize = 1000;

pub struct Connections {
    shared: Arc<Shared>,
    sessions: Arc<Sessions>,
    calls: Arc<Calls>,
    verdicts: Arc<Verdicts>,
    accepted_tools: Arc<AcceptedTools>,
    /// The connections whose commands answer only to `initialize`, as each organization has found.
    legacy: Mutex<HashSet<(Name, String)>>,
}

impl Connections {
    pub(super) fn new(
        shared: Arc<Shared>,
        sessions: Arc<Sessions>,
        calls: Arc<Calls>,
        verdicts: Arc<Verdicts>,
        accepted_tools: Arc<AcceptedTools>,
    ) -> Arc<Self> {
        Arc::new(Self { shared, sessions, calls, verdicts, accepted_tools, legacy: Mutex::default() })
    }

    /// If the call is to a tool, has its record say how the server defines that tool now. Policy and the review go by
    /// that. Returns the link on which the server said so.
    pub(super) async fn pin_definition(&self, Job { session, call }: &Job) -> Result<Option<Arc<ServerLink>>> {
        let Needs::Connection(function) = function_of(&call.request).needs() else { return Ok(None) };
        if self.connection(function.connection())?.url.is_none() {
            // The sandbox starts here, where a cancellation cannot cut that short.
            self.sessions.resume(session).await?;
        }
        let (link, tools) = call.unless_stopped(self.link(session, function.connection())).await??;
        let tool = pick(tools, function)?;
        let pin =
            Some(ToolPin { digest: tool.digest(), description: shorten(&tool.description, DESCRIPTION_BYTES).into() });
        if call.current().tool != pin {
            let store_pin = |record: &mut ToolCall| {
                record.tool = pin;
                record.rule = self.verdicts.verdict(&session.record(), &Subject::of_call(record, &call.request)).rule();
                Ok(())
            };
            self.calls.update(call, Box::new(store_pin)).await?;
        }
        Ok(Some(link))
    }

    /// A link that works, with the tools that its server has now.
    async fn link(&self, session: &Arc<Session>, name: &str) -> Result<(Arc<ServerLink>, Vec<ToolDefinition>)> {
        let settings = &self.connection(name)?;
        // This is outside the time limit, since a sandbox must not be left half started.
        let live = match settings.command() {
            Some(_) => Some(self.sessions.resume(session).await?),
            None => None,
        };
        let slot = session.server_links.slot(name);
        let linked = within(name, settings, async {
            let mut slot = slot.lock().await;
            // Listing is safe to repeat, on a new link if the server has forgotten the old one.
            if let Some(link) = slot.take().filter(|link| link.settings == *settings && !link.is_closed())
                && let Ok(tools) = link.tools().await
            {
                return Ok((slot.insert(link).clone(), tools));
            }
            let link = Arc::new(self.connect(name, settings, session, live.as_deref()).await?);
            let tools = link.tools().await?;
            Ok((slot.insert(link).clone(), tools))
        });
        let (link, tools) = linked.await?;
        self.accepted_tools.note_definitions(&session.key.org, settings, &tools).await?;
        Ok((link, tools))
    }

    fn connection(&self, name: &str) -> Result<Connection> {
        let unknown = || Reason::NotFound.because(format_args!("there is no connection {name:?}"));
        self.shared.config().connection(name).cloned().ok_or_else(unknown)
    }
}

fn pick(tools: Vec<ToolDefinition>, function: &FunctionName) -> Result<ToolDefinition> {
    let found = tools.into_iter().find(|tool| tool.function == *function);
    found.ok_or_else(|| Reason::NotFound.because(format_args!("the server has no tool {function}")))
}
