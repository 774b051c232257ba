//! An operator's look at other servers' tools, and what each organization has accepted of them.

use std::sync::Arc;

use futures::future::join_all;

use super::{
    Caller, Supervisor, guard,
    lifecycle::halt,
    links::Link,
    session::{Life, Session},
};
use crate::{
    config::Connection,
    mcp_client::within,
    model::*,
    policy::{Mode, claims},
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
    /// Of this definition, or of an earlier one.
    pub acceptance: Option<Acceptance>,
}

impl Supervisor {
    /// Those that the organization may use, or the one that is named.
    pub async fn list_connections(self: &Arc<Self>, org: Name, only: Option<Name>) -> Result<Vec<ConnectionView>> {
        only.iter().try_for_each(|name| self.connection_for(&org, name).map(drop))?;
        self.detached(async move |this| {
            let config = this.config();
            let is_wanted =
                |name: &Name| config.policy().allows(&org, name) && only.as_ref().is_none_or(|it| it == name);
            let (this, org) = (&this, &org);
            let views =
                config.connections.iter().filter(|(name, _)| is_wanted(name)).map(|(name, settings)| async move {
                    let tools = this.inspect(org, name, |_, tools| async { Ok(tools) }).await;
                    let tools = tools.map(|tools| tools.into_iter().map(|tool| this.tool_view(org, tool)).collect());
                    ConnectionView { name: name.clone(), settings: settings.clone(), tools }
                });
            Ok(join_all(views).await)
        })
        .await
    }

    /// `digest` is that of the definition which the operator saw.
    pub async fn accept_tool(
        self: &Arc<Self>,
        caller: Caller,
        org: Name,
        function: FunctionName,
        digest: Digest,
        effect: Effect,
    ) -> Result<ToolView> {
        self.detached(async move |this| {
            let tool = this.inspect(&org, function.connection(), |_, tools| async { pick(tools, &function) }).await?;
            if tool.digest() != digest {
                return Err(Reason::ReviewChanged.because("that is not the digest of the tool as it is now defined"));
            }
            let (principal, at) = (caller.principal, Timestamp::now());
            let acceptance = Acceptance { org: org.clone(), function, digest, effect, principal, at, lapsed: false };
            this.save_acceptance(&acceptance.principal.clone(), "tool.accepted", acceptance).await?;
            Ok(this.tool_view(&org, tool))
        })
        .await
    }

    /// A real call, outside any conversation. It is in the audit log before it is made.
    pub async fn test_tool(self: &Arc<Self>, caller: Caller, org: Name, request: ToolRequest) -> Result<String> {
        let (config, function) = (self.config(), request.function.clone());
        if let Some(credential) = guard::in_arguments(&request).first() {
            return Err(guard::refusal(credential));
        } else if config.orgs.get(&org).and_then(|own| own.overrides.functions.get(&function)) == Some(&Mode::Disabled)
        {
            return Err(Reason::FunctionDisabled.because(format_args!("the organization has disabled {function}")));
        }
        self.detached(async move |this| {
            let change = Change::new(Some(&org), &caller.principal, "tool.tested", &function);
            let change = change.with("arguments", shorten(&request.arguments, 4096));
            let call = |link: Link, tools| async {
                let link = link;
                pick(tools, &function)?;
                this.store.audit(change).await?;
                link.call(&request).await
            };
            this.inspect(&org, function.connection(), call).await
        })
        .await
    }

    pub(super) fn acceptance(&self, org: &Name, function: &FunctionName) -> Option<Acceptance> {
        function.tool().and_then(|_| self.acceptances.lock().get(&(org.clone(), function.clone())).cloned())
    }

    /// Ends the acceptance of each tool that is now defined otherwise. A command's word counts only for its own call,
    /// since an agent can tamper with what runs in its sandbox.
    pub(super) async fn note_definitions(
        &self,
        org: &Name,
        settings: &Connection,
        tools: &[ToolDefinition],
    ) -> Result<()> {
        for tool in tools.iter().filter(|_| settings.url.is_some()) {
            if let Some(old) =
                self.acceptance(org, &tool.function).filter(|it| !it.lapsed && it.digest != tool.digest())
            {
                self.save_acceptance(DAEMON, "tool.changed", Acceptance { lapsed: true, ..old }).await?;
            }
        }
        Ok(())
    }

    async fn save_acceptance(&self, principal: &str, action: &str, it: Acceptance) -> Result<()> {
        let _governing = self.governing.lock().await;
        let change = Change::new(Some(&it.org), principal, action, &it.function);
        self.store.save_acceptance(&it, change.with("digest", it.digest).with("effect", it.effect)).await?;
        self.acceptances.lock().insert((it.org.clone(), it.function.clone()), it);
        Ok(())
    }

    fn tool_view(&self, org: &Name, definition: ToolDefinition) -> ToolView {
        let (proposed_effect, doubts) = (claims::proposed_effect(&definition), claims::doubts(&definition));
        ToolView { acceptance: self.acceptance(org, &definition.function), definition, proposed_effect, doubts }
    }

    fn connection_for(&self, org: &Name, name: &str) -> Result<Connection> {
        let unknown = || Reason::NotFound.because(format_args!("\"{org}\" has no connection {name:?}"));
        self.connection(name).ok().filter(|_| self.config().policy().allows(org, name)).ok_or_else(unknown)
    }

    /// Gives `work` a link of its own. A command runs in a throwaway sandbox, which no agent has touched.
    async fn inspect<T, F: Future<Output = Result<T>>>(
        &self,
        org: &Name,
        name: &str,
        work: impl FnOnce(Link, Vec<ToolDefinition>) -> F,
    ) -> Result<T> {
        let settings = self.connection_for(org, name)?;
        let key = SessionKey { org: org.clone(), conversation: format!("inspection of {name}").parse()? };
        let owner = Provenance { session_id: Id::generate(), key, user: Name::default(), agent: Name::default() };
        let profile = settings.profile.clone().unwrap_or_default();
        let session = Session::new(SessionRecord::new(owner, profile, Name::default(), String::new()));
        let mut life = Life::default();
        let outcome = async {
            if settings.url.is_none() {
                let _image_kept = self.image_lock.read().await;
                life.permit = Some(self.permit_to_live(&session)?);
                life.live = self.launch(&session).await?;
            }
            let listed = within(name, &settings, async {
                let link = self.connect(name, &settings, &session, life.live.as_deref()).await?;
                link.tools().await.map(|tools| (link, tools))
            });
            let (link, tools) = listed.await?;
            self.note_definitions(org, &settings, &tools).await?;
            work(link, tools).await
        };
        let outcome = self.stopping.run_until_cancelled(outcome).await;
        halt(&mut life).await;
        self.discard(&session).await?;
        outcome.unwrap_or_else(|| Err(super::stopping()))
    }
}

pub(super) fn pick(tools: Vec<ToolDefinition>, function: &FunctionName) -> Result<ToolDefinition> {
    let found = tools.into_iter().find(|tool| tool.function == *function);
    found.ok_or_else(|| Reason::NotFound.because(format_args!("the server has no tool {function}")))
}
