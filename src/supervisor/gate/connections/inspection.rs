//! An operator's look at other servers' tools: listing, accepting and testing them, outside any conversation.

use std::sync::Arc;

use futures::future::join_all;

use super::{Connections, pick};
use crate::{
    config::Connection,
    mcp_client::within,
    model::*,
    policy::{Mode, claims, guard},
    supervisor::gate::credentials::{findings_for, first_unwaived},
    supervisor::{
        access::{Authorized, rights},
        sessions::{ServerLink, Session},
    },
};

pub struct ConnectionView {
    pub name: Name,
    pub settings: Connection,
    pub tools: Result<Vec<ToolView>>,
}

pub struct ToolView {
    pub definition: ToolDefinition,
    pub proposed_effect: Effect,
    pub doubts: Vec<String>,
    /// The acceptance of this definition, or of an earlier one.
    pub acceptance: Option<Acceptance>,
}

impl Connections {
    /// The connections that the organization may use, or the one that is named.
    pub async fn list(
        self: &Arc<Self>,
        caller: &Authorized<rights::ListConnections>,
        org: Option<Name>,
        only: Option<Name>,
    ) -> Result<Vec<ConnectionView>> {
        let org = caller.org(org)?;
        only.iter().try_for_each(|name| self.connection_for(&org, name).map(drop))?;
        let this = self.clone();
        let work = async move {
            let config = this.shared.config();
            let is_wanted =
                |name: &Name| config.policy().allows(&org, name) && only.as_ref().is_none_or(|it| it == name);
            let this = &this;
            let org = &org;
            let views =
                config.connections.iter().filter(|(name, _)| is_wanted(name)).map(|(name, settings)| async move {
                    let tools = this.inspect(org, name, |_, tools| async { Ok(tools) }).await;
                    let tools = tools.map(|tools| tools.into_iter().map(|tool| this.tool_view(org, tool)).collect());
                    ConnectionView { name: name.clone(), settings: settings.clone(), tools }
                });
            Ok(join_all(views).await)
        };
        self.shared.tasks.detach(work).await
    }

    /// `digest` is that of the definition which the operator saw.
    pub async fn accept_tool(
        self: &Arc<Self>,
        caller: Authorized<rights::AcceptTool>,
        org: Option<Name>,
        function: FunctionName,
        digest: Digest,
        effect: Effect,
    ) -> Result<ToolView> {
        let org = caller.org(org)?;
        let this = self.clone();
        let work = async move {
            let tool = this.inspect(&org, function.connection(), |_, tools| async { pick(tools, &function) }).await?;
            if tool.digest() != digest {
                return Err(Reason::ReviewChanged.because("that is not the digest of the tool as it is now defined"));
            }
            let principal = caller.principal();
            let at = Timestamp::now();
            let acceptance = Acceptance { org: org.clone(), function, digest, effect, principal, at, lapsed: false };
            this.accepted_tools.accept(acceptance).await?;
            Ok(this.tool_view(&org, tool))
        };
        self.shared.tasks.detach(work).await
    }

    /// A real call, outside any conversation. It is in the audit log before it is made.
    pub async fn test_tool(
        self: &Arc<Self>,
        caller: Authorized<rights::TestTool>,
        org: Option<Name>,
        request: ToolRequest,
    ) -> Result<String> {
        let org = caller.org(org)?;
        let config = self.shared.config();
        let function = request.function.clone();
        let mut findings = findings_for(&self.shared, &org);
        guard::scan_arguments(&request, &mut findings);
        // The operator is the one who could tell a doubtful value from a secret, and has typed it.
        if let Some(credential) = first_unwaived(findings).filter(|it| it.certainty == Certainty::Certain) {
            return Err(guard::refusal(&credential));
        } else if config.orgs.get(&org).and_then(|own| own.overrides.functions.get(&function)) == Some(&Mode::Disabled)
        {
            return Err(Reason::FunctionDisabled.because(format_args!("the organization has disabled {function}")));
        }
        let this = self.clone();
        let work = async move {
            let change = Change::new(Some(&org), &caller.principal(), "tool.tested", &function);
            let change = change.with("arguments", shorten(&request.arguments, 4096));
            let call = |link: ServerLink, tools| async {
                let link = link;
                pick(tools, &function)?;
                this.shared.store.audit(change).await?;
                link.call(&request).await
            };
            this.inspect(&org, function.connection(), call).await
        };
        self.shared.tasks.detach(work).await
    }

    fn tool_view(&self, org: &Name, definition: ToolDefinition) -> ToolView {
        let proposed_effect = claims::proposed_effect(&definition);
        let doubts = claims::doubts(&definition);
        ToolView { acceptance: self.accepted_tools.get(org, &definition.function), definition, proposed_effect, doubts }
    }

    fn connection_for(&self, org: &Name, name: &str) -> Result<Connection> {
        let unknown = || Reason::NotFound.because(format_args!("\"{org}\" has no connection {name:?}"));
        self.connection(name).ok().filter(|_| self.shared.config().policy().allows(org, name)).ok_or_else(unknown)
    }

    /// Gives `work` a link of its own. A command runs in a throwaway sandbox, which no agent has touched.
    async fn inspect<T, F: Future<Output = Result<T>>>(
        &self,
        org: &Name,
        name: &str,
        work: impl FnOnce(ServerLink, Vec<ToolDefinition>) -> F,
    ) -> Result<T> {
        let settings = self.connection_for(org, name)?;
        let key = SessionKey { org: org.clone(), conversation: format!("inspection of {name}").parse()? };
        let owner = Provenance { session_id: Id::generate(), key, user: Name::default(), agent: Name::default() };
        let profile = settings.profile.clone().unwrap_or_default();
        let session =
            Session::new(SessionRecord::new(owner, profile, Name::default(), String::new()), &self.shared.resources);
        let outcome = async {
            let sandbox = match settings.url {
                Some(_) => None,
                None => self.sessions.start_throwaway(&session).await?,
            };
            let listed = within(name, &settings, async {
                let link = self.connect(name, &settings, &session, sandbox.as_deref()).await?;
                link.tools().await.map(|tools| (link, tools))
            });
            let (link, tools) = listed.await?;
            self.accepted_tools.note_definitions(org, &settings, &tools).await?;
            work(link, tools).await
        };
        let outcome = self.shared.tasks.unless_stopping(outcome).await;
        self.sessions.end_throwaway(&session).await?;
        outcome?
    }
}
