//! The functions that a session may use, with the tools of its connections.

use std::sync::Arc;

use futures::future::join_all;

use super::Connections;
use crate::{
    model::*,
    policy::{Asker, Mode, masking::mask},
    supervisor::{
        access::{Authorized, rights},
        gate::verdicts::{Ruling, Subject},
        sessions::Session,
    },
};

/// The limit on the total size of the definitions offered to one session, so that they fit in a message.
const OFFER_BYTES: usize = 3 << 20;

pub struct Offer {
    /// The functions that are not disabled. A tool comes with its definition.
    pub functions: Vec<(Ruling, Option<ToolDefinition>)>,
    /// An error for each connection whose tools are missing.
    pub failures: Vec<Error>,
}

impl Connections {
    pub async fn list_functions(
        self: &Arc<Self>,
        caller: &Authorized<rights::ListFunctions>,
        key: &SessionKey,
    ) -> Result<Offer> {
        let session = self.sessions.find_for(caller, key).await?;
        let this = self.clone();
        self.shared.tasks.detach(async move { Ok(this.offer(&session).await) }).await
    }

    async fn offer(&self, session: &Arc<Session>) -> Offer {
        let record = session.record();
        let (tools, failures) = self.tools_of(session).await;
        let built_in = FunctionName::built_in().map(|function| (function, None));
        let tools = tools.into_iter().map(|tool| (tool.function.clone(), Some(tool)));
        let rulings = built_in.chain(tools).map(|(function, tool)| {
            let subject = Subject { definition: tool.as_ref().map(ToolDefinition::digest), ..Subject::of(function) };
            (self.verdicts.ruling(&record, &subject), tool)
        });
        Offer { functions: rulings.filter(|(ruling, _)| ruling.verdict.mode != Mode::Disabled).collect(), failures }
    }

    /// Asks every server that policy allows the session.
    async fn tools_of(&self, session: &Arc<Session>) -> (Vec<ToolDefinition>, Vec<Error>) {
        let config = self.shared.config();
        let record = session.record();
        let allowed =
            config.connections.keys().filter(|name| config.policy().exclusion(Asker::of(&record), name).is_none());
        let mut all = Vec::new();
        let mut failures = Vec::new();
        let mut bytes = 0;
        for listed in join_all(allowed.map(|name| self.link(session, name))).await {
            let fitting = listed.and_then(|(_, tools)| {
                bytes += serde_json::to_vec(&tools).map_or(0, |json| json.len());
                let too_many = || Error::provider("the connections' definitions are over 3 MiB in all");
                if bytes <= OFFER_BYTES { Ok(tools) } else { Err(too_many()) }
            });
            match fitting {
                Ok(tools) => all.extend(tools),
                Err(error) => {
                    tracing::warn!(session = %session.id, error = &*mask(&error.message), "some tools are not offered");
                    failures.push(error);
                }
            }
        }
        (all, failures)
    }
}
