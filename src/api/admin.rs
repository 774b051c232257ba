//! The Admin service.

use async_stream::try_stream;
use tonic::{Request, Streaming};

use super::{
    auth::enter,
    decode, encode, encode_tools,
    handler::{Api, Reply, next, reply},
};
use crate::{
    model::{self, Error, Program},
    proto::*,
    supervisor::{Caller, ImageHeader, Inquiry, LayerPart, NewToken, rights},
};

const MAX_NAMED_BY_DRAIN: usize = 100;

#[tonic::async_trait]
impl admin_server::Admin for Api {
    async fn import_image(&self, request: Request<Streaming<ImportImageRequest>>) -> Reply<Image> {
        let (caller, mut messages) = enter(request)?;
        let mut message = next(&mut messages).await?;
        let ImportImageRequest { name, source, manifest, config, .. } = message.clone();
        let parts = try_stream! {
            loop {
                if message.end_of_layer || !message.data.is_empty() {
                    yield LayerPart { data: message.data, is_last: message.end_of_layer };
                }
                if message.complete {
                    break;
                }
                message = next(&mut messages).await?;
            }
        };
        reply(self.supervisor.images.import(caller, ImageHeader { name, source, manifest, config }, parts).await?)
    }

    async fn get_image(&self, request: Request<GetImageRequest>) -> Reply<Image> {
        let (caller, request) = enter(request)?;
        reply(self.supervisor.images.get(&caller, &request.image).await?)
    }

    async fn list_images(&self, request: Request<ListImagesRequest>) -> Reply<ListImagesResponse> {
        let (caller, _) = enter(request)?;
        let images = self.supervisor.images.list(&caller).await?;
        reply(ListImagesResponse { images: images.into_iter().map(Into::into).collect() })
    }

    async fn approve_image(&self, request: Request<ApproveImageRequest>) -> Reply<Image> {
        let (caller, request) = enter(request)?;
        reply(self.supervisor.images.approve(caller, request.digest).await?)
    }

    async fn retire_image(&self, request: Request<RetireImageRequest>) -> Reply<Image> {
        let (caller, request) = enter(request)?;
        reply(self.supervisor.images.retire(caller, request.image).await?)
    }

    async fn create_token(&self, request: Request<CreateTokenRequest>) -> Reply<CreateTokenResponse> {
        let (caller, request) = enter(request)?;
        let asked = NewToken {
            principal: request.principal.parse()?,
            role: decode::variant::<_, Role>(request.role)?.ok_or_else(|| Error::invalid("a token needs a role"))?,
            org: decode::optional(&request.org)?,
            agents: request.agents.iter().map(|agent| agent.parse()).collect::<Result<_, _>>()?,
            user: decode::optional(&request.user)?,
            conversation: decode::optional(&request.conversation)?,
            ttl: decode::span(request.ttl)?,
            is_for_e2b: request.for_e2b,
        };
        let (token, secret) = self.supervisor.tokens.create(&caller, asked).await?;
        reply(CreateTokenResponse { token: Some((&token).into()), secret })
    }

    async fn list_tokens(&self, request: Request<ListTokensRequest>) -> Reply<ListTokensResponse> {
        let (caller, request) = enter(request)?;
        let page = decode::page(request.page_size, &request.page_token)?;
        let tokens = self.supervisor.tokens.list(&caller, decode::optional(&request.org)?, &page).await?;
        reply(ListTokensResponse {
            next_page_token: encode::text((tokens.len() > page.size).then(|| &tokens[page.size - 1].id)),
            tokens: encode::all(tokens.iter().take(page.size)),
        })
    }

    async fn revoke_token(&self, request: Request<RevokeTokenRequest>) -> Reply<Token> {
        let (caller, request) = enter(request)?;
        reply(&self.supervisor.tokens.revoke(caller, request.id.parse()?).await?)
    }

    async fn list_agents(&self, request: Request<ListAgentsRequest>) -> Reply<ListAgentsResponse> {
        let (caller, request) = enter(request)?;
        let agents = self.supervisor.agents.list(&caller, decode::optional(&request.org)?)?;
        let first: usize = decode::position(&request.page_token)?.unwrap_or(0);
        let size = decode::page_size(request.page_size.min(250));
        reply(ListAgentsResponse {
            next_page_token: encode::text(first.checked_add(size).filter(|&next| next < agents.len())),
            agents: encode::all(agents.iter().skip(first).take(size)),
        })
    }

    async fn review_agent(&self, request: Request<ReviewAgentRequest>) -> Reply<Agent> {
        let (caller, request) = enter(request)?;
        let org = org_within_reach(&caller, &request.org)?;
        reply(&self.supervisor.agents.review(caller, org, decode::name(&request.name)?, request.digest.parse()?).await?)
    }

    async fn explain_policy(&self, request: Request<ExplainPolicyRequest>) -> Reply<Explanation> {
        let (caller, request) = enter(request)?;
        let command = Some(request.command).filter(|line| !line.is_empty()).map(|line| model::Command {
            env: request.env.into_iter().collect(),
            ..model::Command::new(Program::Shell(line))
        });
        command.iter().try_for_each(model::Command::check)?;
        let inquiry = Inquiry {
            org: caller.org(decode::optional(&request.org)?)?,
            user: decode::name(&request.user)?,
            agent: decode::name(&request.agent)?,
            profile: decode::optional(&request.profile)?,
            conversation: decode::optional(&request.conversation)?,
            function: decode::optional(&request.function)?,
            command,
            host: (!request.host.is_empty()).then(|| decode::host(&request.host)).transpose()?,
        };
        reply(self.supervisor.gate.verdicts().explain(&caller, inquiry).await?)
    }

    async fn list_connections(&self, request: Request<ListConnectionsRequest>) -> Reply<ListConnectionsResponse> {
        let (caller, ListConnectionsRequest { org, name }) = enter(request)?;
        let org = org_within_reach(&caller, &org)?;
        let views = self.supervisor.gate.connections().list(&caller, org, decode::optional(&name)?).await?;
        let connections = views.into_iter().map(|view| encode_tools::connection(view, !name.is_empty())).collect();
        reply(ListConnectionsResponse { connections })
    }

    async fn accept_tool(&self, request: Request<AcceptToolRequest>) -> Reply<Tool> {
        let (caller, AcceptToolRequest { org, function, digest, effect }) = enter(request)?;
        let org = org_within_reach(&caller, &org)?;
        let connections = self.supervisor.gate.connections();
        reply(connections.accept_tool(caller, org, function.parse()?, digest.parse()?, effect.parse()?).await?)
    }

    async fn test_tool(&self, request: Request<TestToolRequest>) -> Reply<TestToolResponse> {
        let (caller, TestToolRequest { org, function, arguments_json }) = enter(request)?;
        let org = org_within_reach(&caller, &org)?;
        let asked = model::ToolRequest::new(function.parse()?, &arguments_json)?;
        reply(TestToolResponse { result_json: self.supervisor.gate.connections().test_tool(caller, org, asked).await? })
    }

    async fn get_identity(&self, request: Request<GetIdentityRequest>) -> Reply<Identity> {
        let (caller, _) = enter::<rights::GetIdentity, _>(request)?;
        reply(Identity {
            role: caller.role().map_or(0, Into::into),
            org: encode::text(caller.own_org()),
            agents: caller.agents().iter().map(ToString::to_string).collect(),
            user: encode::text(caller.user()),
            conversation: encode::text(caller.conversation()),
            principal: caller.principal(),
        })
    }

    async fn list_audit_entries(&self, request: Request<ListAuditEntriesRequest>) -> Reply<ListAuditEntriesResponse> {
        let (caller, request) = enter(request)?;
        let org = decode::optional(&request.org)?;
        let beyond = decode::position(&request.page_token)?;
        let size = decode::page_size(request.page_size);
        let (entries, more) = self.supervisor.audit.list(&caller, org, request.oldest_first, beyond, size).await?;
        reply(ListAuditEntriesResponse {
            next_page_token: encode::text(entries.last().filter(|_| more).map(|last| last.sequence)),
            entries: entries.into_iter().map(Into::into).collect(),
        })
    }

    async fn verify_audit(&self, request: Request<VerifyAuditRequest>) -> Reply<VerifyAuditResponse> {
        let (caller, request) = enter(request)?;
        let saved = Some(request.head.as_str()).filter(|head| !head.is_empty());
        let (entry_count, head) = self.supervisor.audit.verify(&caller, saved).await?;
        reply(VerifyAuditResponse { entry_count, head })
    }

    async fn reload_config(&self, request: Request<ReloadConfigRequest>) -> Reply<ReloadConfigResponse> {
        let (caller, _) = enter(request)?;
        reply(ReloadConfigResponse {
            changes: self.supervisor.configuration.reload(caller).await?.into_iter().collect(),
        })
    }

    async fn list_nodes(&self, request: Request<ListNodesRequest>) -> Reply<ListNodesResponse> {
        let (caller, _) = enter(request)?;
        let cluster = &self.supervisor.cluster;
        let nodes = cluster.list_nodes(&caller).await?;
        let own = cluster.config_digest();
        let nodes = nodes.iter().cloned().map(|node| Node {
            answering: node.id == cluster.node_id(),
            config_differs: node.config != own,
            config_digest: node.config.to_string(),
            state: node.state.into(),
            live_sessions: node.live_sessions as u32,
            id: node.id,
            host: node.host,
            address: node.address,
            version: node.version,
            images: node.images,
        });
        reply(ListNodesResponse { nodes: nodes.collect() })
    }

    async fn create_sign_in_link(&self, request: Request<CreateSignInLinkRequest>) -> Reply<SignInLink> {
        let (caller, request) = enter(request)?;
        let guest = guest_of(&caller, request)?;
        let (url, ends_at) = self.supervisor.sign_ins.create_link(&caller, guest).await?;
        reply(SignInLink { url, expire_time: encode::time(ends_at) })
    }

    async fn drain(&self, request: Request<DrainRequest>) -> Reply<DrainResponse> {
        let (caller, DrainRequest { undo, observe }) = enter(request)?;
        match (observe, undo) {
            (false, _) => self.supervisor.configuration.set_draining(&caller, !undo).await?,
            (true, false) => {}
            (true, true) => return Err(Error::invalid("`observe` changes nothing, so leave it or `undo` out").into()),
        }
        let draining = self.supervisor.configuration.is_draining();
        let at_work = self.supervisor.gate.calls().at_work(&caller);
        reply(DrainResponse {
            draining,
            active_commands: at_work.len() as u32,
            waiting_for: at_work.into_iter().take(MAX_NAMED_BY_DRAIN).map(Into::into).collect(),
        })
    }
}

/// Decoded before the other fields, so that a request about another's organization is refused whatever else it holds.
fn org_within_reach(caller: &Caller, org: &str) -> model::Result<Option<model::Name>> {
    caller.org_filter(decode::optional(org)?)
}

/// The token behind a link that is for a user. `None` means that the link is for the caller.
fn guest_of(caller: &Caller, request: CreateSignInLinkRequest) -> model::Result<Option<NewToken>> {
    let org = org_within_reach(caller, &request.org)?;
    let Some(user) = decode::optional::<model::Name>(&request.user)? else {
        let is_empty = request == CreateSignInLinkRequest::default();
        return if is_empty { Ok(None) } else { Err(Error::invalid("a link for someone else needs a user")) };
    };
    Ok(Some(NewToken {
        principal: decode::optional(&request.principal)?.unwrap_or_else(|| user.clone()),
        role: model::Role::Approver,
        org,
        agents: Vec::new(),
        user: Some(user),
        conversation: decode::optional(&request.conversation)?,
        ttl: Some(NewToken::LONGEST_FOR_USER),
        is_for_e2b: false,
    }))
}
