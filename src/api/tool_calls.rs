//! The ToolCalls service.

use futures::{StreamExt, TryStreamExt};
use tonic::Request;

use super::{
    auth::enter,
    decode, encode,
    handler::{Api, Items, Reply, reply, stream},
};
use crate::{
    model::{self, CallFilter, GrantFilter, LinkFilter},
    proto::*,
    supervisor::Giving,
};

/// How many files a page after the first holds.
const FILES_PER_PAGE: usize = 5000;

const MAX_KNOWN_IDS: usize = 10_000;

#[tonic::async_trait]
impl tool_calls_server::ToolCalls for Api {
    type WatchToolCallStream = Items<CallEvent>;
    type WatchPendingStream = Items<ToolCall>;
    type ReadReviewFileStream = Items<ReadReviewFileResponse>;

    async fn get_tool_call(&self, request: Request<GetToolCallRequest>) -> Reply<ToolCall> {
        let (caller, request) = enter(request)?;
        let first = decode::position(&request.file_page_token)?;
        let call = self.supervisor.gate.calls().get(&caller, &request.id.parse()?).await?;
        match first {
            None => reply(encode::call_for(&caller, &call)),
            Some(first) => reply(encode::call_from(
                &call,
                first,
                &self.supervisor.gate.reviews().page_of_files(&caller, &call, first, FILES_PER_PAGE).await?,
            )),
        }
    }

    async fn list_tool_calls(&self, request: Request<ListToolCallsRequest>) -> Reply<ListToolCallsResponse> {
        let (caller, request) = enter(request)?;
        let filter = CallFilter {
            org: decode::optional(&request.org)?,
            conversation: decode::optional(&request.conversation)?,
            user: decode::optional(&request.user)?,
            agent: decode::optional(&request.agent)?,
            function: decode::optional(&request.function)?,
            state: decode::variant::<model::CallState, CallState>(request.state)?,
            is_unfinished: request.unfinished,
            outcome: decode::variant::<model::Outcome, Outcome>(request.outcome)?,
            since: request.since.map(decode::time),
            until: request.until.map(decode::time),
            ..CallFilter::default()
        };
        let (calls, more) = self
            .supervisor
            .gate
            .calls()
            .list(&caller, filter, &decode::page(request.page_size, &request.page_token)?)
            .await?;
        reply(ListToolCallsResponse {
            next_page_token: encode::text(calls.last().filter(|_| more).map(|last| &last.id)),
            calls: encode::all(&calls),
        })
    }

    async fn watch_tool_call(&self, request: Request<WatchToolCallRequest>) -> Reply<Self::WatchToolCallStream> {
        let (caller, request) = enter(request)?;
        let offsets = (!request.from_now).then_some([request.stdout_offset, request.stderr_offset]);
        let events = self.supervisor.gate.calls().watch(&caller, &request.id.parse()?, offsets).await?;
        stream(events.map_ok(Into::into))
    }

    async fn watch_pending(&self, request: Request<WatchPendingRequest>) -> Reply<Self::WatchPendingStream> {
        let (caller, request) = enter(request)?;
        let org = caller.org_filter(decode::optional(&request.org)?)?;
        let conversation = decode::optional(&request.conversation)?;
        if request.known_ids.len() > MAX_KNOWN_IDS {
            return Err(model::Error::invalid("known_ids holds at most 10,000 calls").into());
        }
        let known = request.known_ids.iter().map(|id| id.parse()).collect::<Result<_, _>>()?;
        let pending = self.supervisor.gate.calls().watch_pending(caller.clone(), org, conversation, known);
        stream(pending.map_ok(move |call| encode::call_for(&caller, &call)))
    }

    async fn read_review_file(&self, request: Request<ReadReviewFileRequest>) -> Reply<Self::ReadReviewFileStream> {
        let (caller, request) = enter(request)?;
        let gate = &self.supervisor.gate;
        let id = request.id.parse()?;
        let part = decode::variant::<model::RehearsalPart, RehearsalPart>(request.rehearsal_part)?;
        let content = match (part, decode::optional(&request.path)?) {
            (None, path) => gate.reviews().read_file(&caller, &id, path, None).await?.left_stream(),
            (Some(part), None) => gate.rehearsals().read(&caller, &id, part).await?.right_stream(),
            (Some(_), Some(_)) => {
                return Err(model::Error::invalid("give a path or a rehearsal_part, and not both").into());
            }
        };
        stream(content.map_ok(|data| ReadReviewFileResponse { data }))
    }

    async fn rehearse_tool_call(&self, request: Request<RehearseToolCallRequest>) -> Reply<ToolCall> {
        let (caller, request) = enter(request)?;
        let call = self.supervisor.gate.rehearsals().request(&caller, &request.id.parse()?).await?;
        reply(encode::call_for(&caller, &call))
    }

    async fn approve_tool_call(&self, request: Request<ApproveToolCallRequest>) -> Reply<ToolCall> {
        let (caller, request) = enter(request)?;
        let giving = Giving {
            scopes: request.grants.iter().map(|scope| scope.parse()).collect::<Result<_, _>>()?,
            duration: decode::span(request.grant_duration)?,
            snapshot_first: request.snapshot_first,
        };
        let approvals = self.supervisor.gate.approvals();
        reply(&*approvals.approve(&caller, &request.id.parse()?, request.digest.parse()?, giving).await?)
    }

    async fn reject_tool_call(&self, request: Request<RejectToolCallRequest>) -> Reply<ToolCall> {
        let (caller, request) = enter(request)?;
        reply(&*self.supervisor.gate.approvals().reject(&caller, &request.id.parse()?, None, request.reason).await?)
    }

    async fn cancel_tool_call(&self, request: Request<CancelToolCallRequest>) -> Reply<ToolCall> {
        let (caller, request) = enter(request)?;
        let gate = &self.supervisor.gate;
        let id = match decode::optional(&request.request_id)? {
            None => request.id.parse()?,
            Some(_) if !request.id.is_empty() => {
                return Err(model::Error::invalid("give an id or a request id, not both").into());
            }
            Some(id) => gate.withdraw(&caller, &decode::key(&caller, &request.org, &request.conversation)?, id).await?,
        };
        reply(&*gate.calls().cancel(&caller, &id).await?)
    }

    async fn list_grants(&self, request: Request<ListGrantsRequest>) -> Reply<ListGrantsResponse> {
        let (caller, request) = enter(request)?;
        let filter = GrantFilter {
            org: decode::optional(&request.org)?,
            conversation: decode::optional(&request.conversation)?,
            ..GrantFilter::default()
        };
        let page = decode::page(request.page_size, &request.page_token)?;
        let (grants, next) = self.supervisor.gate.grants().list(&caller, filter, &page).await?;
        reply(ListGrantsResponse { grants: encode::all(&grants), next_page_token: encode::text(next) })
    }

    async fn revoke_grant(&self, request: Request<RevokeGrantRequest>) -> Reply<Grant> {
        let (caller, request) = enter(request)?;
        reply(&self.supervisor.gate.grants().revoke(caller, request.id.parse()?).await?)
    }

    async fn list_links(&self, request: Request<ListLinksRequest>) -> Reply<ListLinksResponse> {
        let (caller, ListLinksRequest { org, conversation, page_size, page_token }) = enter(request)?;
        let filter = LinkFilter { org: decode::optional(&org)?, conversation: decode::optional(&conversation)? };
        let (links, next) = self.supervisor.links.list(&caller, filter, &decode::page(page_size, &page_token)?).await?;
        reply(ListLinksResponse { links: encode::all(&links), next_page_token: encode::text(next) })
    }

    async fn revoke_link(&self, request: Request<RevokeLinkRequest>) -> Reply<Link> {
        let (caller, request) = enter(request)?;
        reply(&self.supervisor.links.revoke(caller, request.id.parse()?).await?)
    }
}
