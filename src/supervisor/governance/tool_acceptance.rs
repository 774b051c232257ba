//! What each organization has accepted of other servers' tools.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;

use crate::{config::Connection, model::*, supervisor::shared::Shared};

pub struct AcceptedTools {
    shared: Arc<Shared>,
    /// A copy of what is stored, by organization and function.
    acceptances: Mutex<BTreeMap<(Name, FunctionName), Acceptance>>,
    /// Held to change an acceptance.
    changing: tokio::sync::Mutex<()>,
}

impl AcceptedTools {
    pub fn new(shared: Arc<Shared>) -> Arc<Self> {
        Arc::new(Self { shared, acceptances: Mutex::default(), changing: Default::default() })
    }

    /// Brings the copy in line with the store.
    pub async fn read_stored(&self) -> Result<()> {
        let _changing = self.changing.lock().await;
        let stored = self.shared.store.acceptances().await?;
        *self.acceptances.lock() = stored.into_iter().map(|it| ((it.org.clone(), it.function.clone()), it)).collect();
        Ok(())
    }

    /// The latest acceptance of a tool, which may be of an earlier definition. A built-in function has none.
    pub fn get(&self, org: &Name, function: &FunctionName) -> Option<Acceptance> {
        function.tool()?;
        self.acceptances.lock().get(&(org.clone(), function.clone())).cloned()
    }

    pub fn functions_of(&self, org: &Name) -> Vec<FunctionName> {
        self.acceptances.lock().keys().filter(|(own, _)| own == org).map(|(_, function)| function.clone()).collect()
    }

    pub async fn accept(&self, acceptance: Acceptance) -> Result<()> {
        self.save(&acceptance.principal.clone(), "tool.accepted", acceptance).await
    }

    /// Ends the acceptance of each tool whose definition has changed.
    pub async fn note_definitions(&self, org: &Name, connection: &Connection, tools: &[ToolDefinition]) -> Result<()> {
        // An agent can tamper with a server that runs in its sandbox, so what that says counts only for its own call.
        if connection.url.is_none() {
            return Ok(());
        }
        for tool in tools {
            if let Some(old) = self.get(org, &tool.function).filter(|it| !it.lapsed && it.digest != tool.digest()) {
                self.save(DAEMON, "tool.changed", Acceptance { lapsed: true, ..old }).await?;
            }
        }
        Ok(())
    }

    async fn save(&self, principal: &str, action: &str, acceptance: Acceptance) -> Result<()> {
        let _changing = self.changing.lock().await;
        let Acceptance { org, function, digest, effect, .. } = &acceptance;
        let change = Change::new(Some(org), principal, action, function).with("digest", digest).with("effect", effect);
        self.shared.store.save_acceptance(&acceptance, change).await?;
        self.acceptances.lock().insert((org.clone(), function.clone()), acceptance);
        Ok(())
    }
}
