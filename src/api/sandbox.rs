//! The Sandbox service.

use std::collections::HashSet;

use async_stream::try_stream;
use futures::{StreamExt, TryStreamExt, stream::iter};
use tonic::{Request, Streaming};

use super::{
    auth::enter,
    decode, encode,
    handler::{Api, Items, Reply, broken_off, next, on_behalf_of, reply, stream},
    routing,
};
use crate::{
    cluster::Forwarded,
    model::{
        self, Digest, Error, ForwardRequest, MoveRequest, Outcome, RemoveRequest, SessionFilter, SessionState,
        Timestamp,
    },
    proto::{self, *},
    supervisor::{
        Authorized, Event, Opening, Piece, Reconciliation, Target, Update,
        functions::{self, Download},
    },
};

const MAX_LIVE_CONVERSATIONS: usize = 1_000_000;
/// How many ids of each kind Reconcile's answer lists.
const MAX_REPORTED: usize = 5000;

impl Api {
    /// The target of a request that has paths, and the folders at which those start.
    async fn target<R>(
        &self,
        caller: Authorized<R>,
        session: Option<SessionRef>,
        request_id: &str,
    ) -> model::Result<(Target<R>, model::Folders)> {
        let target = decode::target(caller, session, request_id)?;
        let folders = self.supervisor.sessions.folders(&target.caller, &target.key).await?;
        Ok((target, folders))
    }
}

#[tonic::async_trait]
impl sandbox_server::Sandbox for Api {
    type ReadFileStream = Items<ReadFileResponse>;
    type ReadArtifactStream = Items<ReadFileResponse>;
    type RunCommandStream = Items<CallEvent>;
    type ForwardPortStream = Items<ForwardPortResponse>;

    async fn open_session(&self, request: Request<OpenSessionRequest>) -> Reply<Session> {
        let (caller, request) = enter(request)?;
        let opening = Opening {
            key: decode::key(&caller, &request.org, &request.conversation)?,
            user: decode::name(&request.user)?,
            agent: decode::name(&request.agent)?,
            profile: decode::optional(&request.profile)?,
            scope: decode::optional(&request.scope)?,
            report: request.agent_report.map(|AgentReport { owner, purpose, prompt_digest }| model::AgentReport {
                owner,
                purpose,
                prompt_digest,
            }),
            labels: model::Labels::new(request.labels)?,
            lease: decode::lease(request.lease)?,
            works_in_home: request.works_in_home,
            caller,
        };
        reply(self.supervisor.sessions.open(opening).await?)
    }

    async fn update_session(&self, request: Request<UpdateSessionRequest>) -> Reply<Session> {
        let (caller, UpdateSessionRequest { org, conversation, labels, lease, paused }) = enter(request)?;
        let key = decode::key(&caller, &org, &conversation)?;
        let labels = labels.map(|it| model::Labels::new(it.labels)).transpose()?;
        let update = Update { labels, lease: decode::lease(lease)?, is_paused: paused };
        reply(self.supervisor.sessions.update(caller, key, update).await?)
    }

    async fn create_session_token(
        &self,
        request: Request<CreateSessionTokenRequest>,
    ) -> Reply<CreateSessionTokenResponse> {
        let (caller, CreateSessionTokenRequest { org, conversation, secret, ports_only }) = enter(request)?;
        let key = decode::key(&caller, &org, &conversation)?;
        let role = if ports_only { model::Role::Visitor } else { model::Role::Session };
        self.supervisor.sessions.create_token(&self.supervisor.tokens, &caller, &key, role, &secret).await?;
        reply(CreateSessionTokenResponse {})
    }

    async fn get_session(&self, request: Request<GetSessionRequest>) -> Reply<Session> {
        let (caller, request) = enter(request)?;
        reply(self.supervisor.sessions.get(&caller, &decode::key(&caller, &request.org, &request.conversation)?).await?)
    }

    async fn list_sessions(&self, request: Request<ListSessionsRequest>) -> Reply<ListSessionsResponse> {
        let (caller, request) = enter(request)?;
        let filter = SessionFilter {
            org: decode::optional(&request.org)?,
            user: decode::optional(&request.user)?,
            state: decode::variant::<SessionState, proto::SessionState>(request.state)?,
            scope: decode::optional(&request.scope)?,
            oldest_first: request.oldest_first,
            ..SessionFilter::default()
        };
        let page = decode::page(request.page_size.min(250), &request.page_token)?;
        let (sessions, more) = self.supervisor.sessions.list(&caller, filter, &page).await?;
        reply(ListSessionsResponse {
            next_page_token: encode::text(sessions.last().filter(|_| more).map(|last| &last.record.id)),
            sessions: sessions.into_iter().map(Into::into).collect(),
            server_time: encode::time(Timestamp::now()),
        })
    }

    async fn stage_files(&self, request: Request<Streaming<StageFilesRequest>>) -> Reply<StageFilesResponse> {
        let (caller, mut messages) = enter(request)?;
        let mut message = next(&mut messages).await?;
        let (target, folders) = self.target(caller, message.session.take(), &message.request_id).await?;
        let follow_links = message.follow_links;
        let decode_part = move |part| decode::part(part, follow_links, &folders);
        let parts = try_stream! {
            loop {
                yield message.parts.into_iter().map(&decode_part).collect::<model::Result<Vec<_>>>()?;
                if message.complete {
                    break;
                }
                message = next(&mut messages).await?;
            }
        };
        reply(StageFilesResponse {
            call: Some((&*functions::stage_files(&self.supervisor.gate, target, parts).await?).into()),
        })
    }

    async fn read_file(&self, request: Request<ReadFileRequest>) -> Reply<Self::ReadFileStream> {
        let (caller, mut request) = enter(request)?;
        let (target, folders) = self.target(caller, request.session.take(), &request.request_id).await?;
        let asked = decode::reading(&request, &folders)?;
        let (call, content) = functions::read_file(&self.supervisor.gate, target, asked).await?;
        download(&call, content)
    }

    async fn list_files(&self, request: Request<ListFilesRequest>) -> Reply<ListFilesResponse> {
        let (caller, mut request) = enter(request)?;
        let (target, folders) = self.target(caller, request.session.take(), &request.request_id).await?;
        let call = functions::list_files(&self.supervisor.gate, target, decode::listing(&request, &folders)?).await?;
        reply(ListFilesResponse {
            call: Some(encode::call_from(&call, call.file_count, &[])),
            files: encode::all(call.files.iter()),
            next_page_token: encode::text(call.next_page.as_ref().map(hex::encode)),
        })
    }

    async fn watch_files(&self, request: Request<WatchFilesRequest>) -> Reply<WatchFilesResponse> {
        let (caller, WatchFilesRequest { session, request_id, path, recursive }) = enter(request)?;
        let (target, folders) = self.target(caller, session, &request_id).await?;
        let call = functions::watch_files(&self.supervisor.gate, target, folders.resolve(&path)?, recursive).await?;
        reply(WatchFilesResponse { call: Some((&*call).into()) })
    }

    async fn take_file_events(&self, request: Request<TakeFileEventsRequest>) -> Reply<TakeFileEventsResponse> {
        let (caller, TakeFileEventsRequest { id, wait }) = enter(request)?;
        let wait = decode::span(wait)?.unwrap_or_default();
        let events = functions::take_file_events(&self.supervisor.gate, &caller, &id.parse()?, wait).await?;
        let events = events.into_iter().map(|event| FileEvent { kind: event.kind.into(), path: event.path });
        reply(TakeFileEventsResponse { events: events.collect() })
    }

    async fn move_file(&self, request: Request<MoveFileRequest>) -> Reply<MoveFileResponse> {
        let (caller, MoveFileRequest { session, request_id, path, destination, overwrite }) = enter(request)?;
        let (target, folders) = self.target(caller, session, &request_id).await?;
        let asked = MoveRequest {
            path: decode::path(&path, &folders)?,
            destination: decode::path(&destination, &folders)?,
            overwrite,
        };
        reply(MoveFileResponse {
            call: Some((&*functions::move_file(&self.supervisor.gate, target, asked).await?).into()),
        })
    }

    async fn remove_file(&self, request: Request<RemoveFileRequest>) -> Reply<RemoveFileResponse> {
        let (caller, RemoveFileRequest { session, request_id, path, recursive }) = enter(request)?;
        let (target, folders) = self.target(caller, session, &request_id).await?;
        let asked = RemoveRequest { path: decode::path(&path, &folders)?, recursive };
        reply(RemoveFileResponse {
            call: Some((&*functions::remove_file(&self.supervisor.gate, target, asked).await?).into()),
        })
    }

    async fn run_command(&self, request: Request<RunCommandRequest>) -> Reply<Self::RunCommandStream> {
        let (caller, request) = enter(request)?;
        let (target, folders) = self.target(caller, request.session, &request.request_id).await?;
        let command = decode::command(request.command, request.stdin.is_some(), &folders)?;
        let offsets = [request.stdout_offset, request.stderr_offset];
        let org = target.key.org.clone();
        let events = functions::run_command(&self.supervisor.gate, target, command, request.stdin, offsets).await?;
        let messages = events.flat_map(|event| {
            let failure = match &event {
                Ok(Event::Call(call)) if call.outcome == Some(Outcome::Failed) => call.error.clone(),
                _ => None,
            };
            iter([event.map(Into::into)].into_iter().chain(failure.map(Err)))
        });
        on_behalf_of(org, stream(messages))
    }

    async fn write_stdin(&self, request: Request<WriteStdinRequest>) -> Reply<WriteStdinResponse> {
        let (caller, WriteStdinRequest { id, offset, data, eof }) = enter(request)?;
        reply(WriteStdinResponse {
            offset: functions::write_stdin(&self.supervisor.gate, &caller, &id.parse()?, offset, &data, eof).await?,
        })
    }

    async fn signal_command(&self, request: Request<SignalCommandRequest>) -> Reply<SignalCommandResponse> {
        let (caller, request) = enter(request)?;
        functions::signal_command(&self.supervisor.gate, &caller, &request.id.parse()?, request.signal).await?;
        reply(SignalCommandResponse {})
    }

    async fn resize_terminal(&self, request: Request<ResizeTerminalRequest>) -> Reply<ResizeTerminalResponse> {
        let (caller, request) = enter(request)?;
        functions::resize_terminal(
            &self.supervisor.gate,
            &caller,
            &request.id.parse()?,
            decode::terminal_size(request.size.unwrap_or_default())?,
        )
        .await?;
        reply(ResizeTerminalResponse {})
    }

    async fn forward_port(&self, request: Request<Streaming<ForwardPortRequest>>) -> Reply<Self::ForwardPortStream> {
        let (caller, mut messages) = enter(request)?;
        let ForwardPortRequest { session, request_id, port, duration, open_only, data } = next(&mut messages).await?;
        let target = decode::target(caller, session, &request_id)?;
        let (port, duration) = (decode::positive(port, "a port")?, decode::span(duration)?);
        let rest = messages.map_ok(|message| message.data).map_err(broken_off);
        if target.caller.role() == Some(model::Role::Visitor) {
            if open_only || duration.is_some() || target.request_id.is_some() {
                return Err(Error::invalid("a visitor gives only a session, a port and data").into());
            }
            let answers =
                functions::visit_port(&self.supervisor.gate, target, port, iter([Ok(data)]).chain(rest)).await?;
            return stream(answers.map_ok(|data| ForwardPortResponse { call: None, data }));
        }
        let asked = ForwardRequest { port, duration, is_for_link: false };
        let (call, answers) = functions::forward_port(
            &self.supervisor.gate,
            target,
            asked,
            (!open_only).then(|| iter([Ok(data)]).chain(rest)),
        )
        .await?;
        let first = ForwardPortResponse { call: Some((&*call).into()), ..Default::default() };
        stream(iter([Ok(first)]).chain(iter(answers).flatten().map_ok(|data| ForwardPortResponse { call: None, data })))
    }

    async fn request_host(&self, request: Request<RequestHostRequest>) -> Reply<RequestHostResponse> {
        let (caller, RequestHostRequest { session, request_id, host, reason }) = enter(request)?;
        let target = decode::target(caller, session, &request_id)?;
        let asked = model::HostRequest { host: decode::requested_host(&host)?, reason };
        let call = functions::request_host(&self.supervisor.gate, target, asked).await?;
        reply(RequestHostResponse { call: Some((&*call).into()) })
    }

    async fn publish_files(&self, request: Request<PublishFilesRequest>) -> Reply<PublishFilesResponse> {
        let (caller, request) = enter(request)?;
        let (target, folders) = self.target(caller, request.session, &request.request_id).await?;
        let paths = request.paths.iter().map(|path| decode::path(path, &folders)).collect::<Result<_, _>>()?;
        reply(PublishFilesResponse {
            call: Some((&*functions::publish_files(&self.supervisor.gate, target, paths).await?).into()),
        })
    }

    async fn list_artifacts(&self, request: Request<ListArtifactsRequest>) -> Reply<ListArtifactsResponse> {
        let (caller, request) = enter(request)?;
        let target = decode::target(caller, request.session, &request.request_id)?;
        let call = functions::list_artifacts(
            &self.supervisor.gate,
            target,
            decode::page(request.page_size.min(100), &request.page_token)?,
        )
        .await?;
        reply(ListArtifactsResponse {
            call: Some((&*call).into()),
            artifacts: encode::all(&call.artifacts),
            next_page_token: encode::text(call.next_page.as_deref().map(String::from_utf8_lossy)),
        })
    }

    async fn read_artifact(&self, request: Request<ReadArtifactRequest>) -> Reply<Self::ReadArtifactStream> {
        let (caller, request) = enter(request)?;
        let target = decode::target(caller, request.session, &request.request_id)?;
        let (call, content) = functions::read_artifact(&self.supervisor.gate, target, request.id.parse()?).await?;
        download(&call, content.map(|pieces| Download::File(pieces.boxed())))
    }

    async fn create_link(&self, request: Request<CreateLinkRequest>) -> Reply<CreateLinkResponse> {
        let (caller, CreateLinkRequest { session, request_id, target, duration }) = enter(request)?;
        let to = decode::target(caller, session, &request_id)?;
        let (call, made) =
            self.supervisor.links.create(to, decode::link_target(target)?, decode::span(duration)?).await?;
        reply(CreateLinkResponse {
            call: Some((&*call).into()),
            link: made.map(|(link, url)| Link { url, ..(&link).into() }),
        })
    }

    async fn list_functions(&self, request: Request<ListFunctionsRequest>) -> Reply<ListFunctionsResponse> {
        let (caller, request) = enter(request)?;
        reply(
            self.supervisor
                .gate
                .connections()
                .list_functions(&caller, &decode::key(&caller, &request.org, &request.conversation)?)
                .await?,
        )
    }

    async fn call_tool(&self, request: Request<CallToolRequest>) -> Reply<CallToolResponse> {
        let (caller, request) = enter(request)?;
        let target = decode::target(caller, request.session, &request.request_id)?;
        let asked = model::ToolRequest::new(request.function.parse()?, &request.arguments_json)?;
        let (call, result) = functions::call_tool(&self.supervisor.gate, target, asked, !request.no_wait).await?;
        reply(CallToolResponse { call: Some((&*call).into()), result_json: result.unwrap_or_default() })
    }

    async fn create_snapshot(&self, request: Request<CreateSnapshotRequest>) -> Reply<CreateSnapshotResponse> {
        let (caller, CreateSnapshotRequest { session, request_id, name }) = enter(request)?;
        let target = decode::target(caller, session, &request_id)?;
        let call = functions::create_snapshot(&self.supervisor.gate, target, decode::optional(&name)?).await?;
        reply(CreateSnapshotResponse { call: Some((&*call).into()) })
    }

    async fn list_snapshots(&self, request: Request<ListSnapshotsRequest>) -> Reply<ListSnapshotsResponse> {
        let (caller, ListSnapshotsRequest { session, request_id }) = enter(request)?;
        let call =
            functions::list_snapshots(&self.supervisor.gate, decode::target(caller, session, &request_id)?).await?;
        reply(ListSnapshotsResponse { call: Some((&*call).into()) })
    }

    async fn delete_snapshot(&self, request: Request<DeleteSnapshotRequest>) -> Reply<DeleteSnapshotResponse> {
        let (caller, DeleteSnapshotRequest { session, request_id, name }) = enter(request)?;
        let target = decode::target(caller, session, &request_id)?;
        let call = functions::delete_snapshot(&self.supervisor.gate, target, name.parse()?).await?;
        reply(DeleteSnapshotResponse { call: Some((&*call).into()) })
    }

    async fn restore_snapshot(&self, request: Request<RestoreSnapshotRequest>) -> Reply<RestoreSnapshotResponse> {
        let (caller, RestoreSnapshotRequest { session, request_id, name }) = enter(request)?;
        let target = decode::target(caller, session, &request_id)?;
        let (call, session) = functions::restore_snapshot(&self.supervisor.gate, target, name.parse()?).await?;
        reply(RestoreSnapshotResponse { call: Some((&*call).into()), session: Some(session.into()) })
    }

    async fn fork_session(&self, request: Request<ForkSessionRequest>) -> Reply<ForkSessionResponse> {
        let (caller, ForkSessionRequest { session, request_id, new_conversation, snapshot, user }) = enter(request)?;
        let target = decode::target(caller, session, &request_id)?;
        let asked = model::ForkRequest {
            conversation: new_conversation.parse()?,
            snapshot: decode::optional(&snapshot)?,
            user: decode::optional(&user)?,
        };
        let call = functions::fork_session(&self.supervisor.gate, target, asked).await?;
        reply(ForkSessionResponse { call: Some((&*call).into()) })
    }

    async fn reset_workspace(&self, request: Request<ResetWorkspaceRequest>) -> Reply<ResetWorkspaceResponse> {
        let (caller, request) = enter(request)?;
        let (call, session) = functions::reset_workspace(
            &self.supervisor.gate,
            decode::target(caller, request.session, &request.request_id)?,
        )
        .await?;
        reply(ResetWorkspaceResponse { call: Some((&*call).into()), session: Some(session.into()) })
    }

    async fn delete_conversation(
        &self,
        request: Request<DeleteConversationRequest>,
    ) -> Reply<DeleteConversationResponse> {
        let (caller, request) = enter(request)?;
        let key = decode::key(&caller, &request.org, &request.conversation)?;
        reply(DeleteConversationResponse {
            existed: self.supervisor.sessions.delete_conversation(caller, key, request.purge).await?,
        })
    }

    async fn reconcile(&self, request: Request<Streaming<ReconcileRequest>>) -> Reply<ReconcileResponse> {
        let is_forwarded = request.extensions().get::<Forwarded>().is_some();
        let (caller, mut messages) = enter(request)?;
        let mut message = next(&mut messages).await?;
        let heading = ReconcileRequest { live_conversations: Vec::new(), complete: false, ..message.clone() };
        let as_of = message.as_of.ok_or_else(|| Error::invalid("as_of is missing; take it from ListSessions"))?;
        let mut asked = Reconciliation {
            org: caller.org(decode::optional(&message.org)?)?,
            caller: caller.clone(),
            is_forwarded,
            scope: decode::name(&message.scope)?,
            as_of: decode::time(as_of),
            live: HashSet::new(),
            allow_empty: message.allow_empty,
            dry_run: message.dry_run,
        };
        loop {
            for id in message.live_conversations {
                asked.live.insert(Digest::of(model::ConversationId::try_from(id)?.as_bytes()));
            }
            if asked.live.len() > MAX_LIVE_CONVERSATIONS {
                return Err(Error::invalid("a list holds at most 1,000,000 conversations; use several scopes").into());
            }
            if message.complete {
                break;
            }
            message = next(&mut messages).await?;
        }
        let changed = self.supervisor.sessions.reconcile(asked).await?;
        let texts = |ids: &[model::ConversationId]| ids.iter().take(MAX_REPORTED).map(ToString::to_string).collect();
        let mut all = ReconcileResponse {
            retired: texts(&changed.retired),
            restored: texts(&changed.restored),
            retired_count: changed.retired.len() as u32,
            restored_count: changed.restored.len() as u32,
        };
        for (peers, part) in self.peers.iter().cycle().zip(changed.elsewhere) {
            let theirs = routing::reconcile_on(peers, &caller, part, &heading).await?;
            all.retired.extend(theirs.retired.into_iter().take(MAX_REPORTED - all.retired.len()));
            all.restored.extend(theirs.restored.into_iter().take(MAX_REPORTED - all.restored.len()));
            all.retired_count += theirs.retired_count;
            all.restored_count += theirs.restored_count;
        }
        reply(all)
    }
}

fn download(call: &model::ToolCall, content: Option<Download>) -> Reply<Items<ReadFileResponse>> {
    let first = ReadFileResponse { call: Some(call.into()), ..Default::default() };
    let of_piece = |piece| match piece {
        Piece::Data(data) => ReadFileResponse { data, ..Default::default() },
        Piece::End(digest) => ReadFileResponse { sha256: digest.to_string(), ..Default::default() },
    };
    let of_parts = |parts: Vec<_>| ReadFileResponse { parts: encode::all(&parts), ..Default::default() };
    let rest = content.map(|content| match content {
        Download::File(pieces) => pieces.map_ok(of_piece).left_stream(),
        Download::Folder(parts) => parts.map_ok(of_parts).right_stream(),
    });
    on_behalf_of(call.key.org.clone(), stream(iter([Ok(first)]).chain(iter(rest).flatten())))
}
