//! E2B's sandbox plane: commands and files, over the Connect protocol in JSON, and files' content over plain HTTP.

mod command;
mod events;
mod files;
mod processes;
mod transfer;
mod upload;
mod watch;

use std::time::Duration;

use axum::{
    body::Body,
    extract::Request,
    http::{HeaderMap, Method, StatusCode, request::Parts},
    response::{IntoResponse, Response},
};
use base64::prelude::*;
use futures::stream::iter;
use tokio::time::Instant;

use super::{
    Door,
    body::{Intake, STREAM_TYPE, json_response, stream_response},
    header,
    ids::SandboxId,
    problem::{Answer, Kind, Problem, not_offered, with_session_token},
    session_of,
    waiting::{USUAL_PATIENCE, reached},
};
use crate::{client::Client, model::HOME_USER, proto::*};

/// The longest silence in a stream. Proxies commonly give up after a minute, and some after half of that.
const KEEPALIVE: Duration = Duration::from_secs(15);

/// One sandbox, as one request has it.
struct Sandbox {
    client: Client,
    session: Session,
    /// When the client stops waiting, if it has said so.
    deadline: Option<Instant>,
    keepalive: Duration,
    /// The user that the request names.
    user: Option<String>,
}

pub async fn answer(door: &Door, id: SandboxId, request: Request) -> Response {
    let (head, body) = request.into_parts();
    let answer = async {
        let sandbox = Sandbox::enter(door, &id, &head).await?;
        let org = sandbox.session.org.clone();
        door.within_share(&org, async |intake| sandbox.route(intake, &head, body).await).await
    };
    answer.await.unwrap_or_else(|problem| match head.uri.path() {
        "/files" | "/health" => problem.of_sandbox(),
        _ if header(&head.headers, "content-type") == Some(STREAM_TYPE) => stream_response(iter([Err(problem)])),
        _ => problem.of_rpc(),
    })
}

/// To a program, a sandbox that has lost its files has ended.
pub fn check_alive(session: &Session) -> Answer<()> {
    match session.last_reset.as_ref().map(WorkspaceReset::cause) {
        _ if session.state() == SessionState::Retired => Err(Kind::Gone.because("it has been retired")),
        None | Some(ResetCause::Requested | ResetCause::Restored) => Ok(()),
        Some(_) => Err(Kind::Gone.because("it has lost its files")),
    }
}

pub fn no_signed_urls() -> Problem {
    not_offered("signed URLs for files; use files.read and files.write, or publish a file and make a link to it")
}

impl Sandbox {
    async fn enter(door: &Door, id: &SandboxId, head: &Parts) -> Answer<Self> {
        let number = |name| header(&head.headers, name).and_then(|text| text.parse::<u32>().ok()).filter(|&it| it > 0);
        let deadline = number("connect-timeout-ms").map(|limit| Instant::now() + Duration::from_millis(limit.into()));
        let client = match header(&head.headers, "x-access-token") {
            Some(token) => door.client(token)?,
            None if head.uri.query().is_some_and(|query| query.contains("signature=")) => return Err(no_signed_urls()),
            None => return Err(Kind::Unauthenticated.because("the request lacks the sandbox's access token")),
        };
        let session = session_of(&client, id).await.map_err(with_session_token)?;
        check_alive(&session)?;
        if session.paused && !session.lease.is_some_and(|lease| lease.resumes_on_use) {
            return Err(Kind::Paused.because("it is paused"));
        }
        let keepalive = number("keepalive-ping-interval").map_or(KEEPALIVE, |it| Duration::from_secs(it.into()));
        Ok(Self { client, session, deadline, keepalive: keepalive.min(KEEPALIVE), user: user_in(&head.headers) })
    }

    async fn route(self, mut intake: Intake, head: &Parts, body: Body) -> Answer {
        let is_json = header(&head.headers, "content-type").is_some_and(|kind| kind.contains("json"));
        let reply = match (&head.method, head.uri.path()) {
            (&Method::GET, "/health") => return Ok(StatusCode::NO_CONTENT.into_response()),
            (&Method::GET, "/files") => return self.download(head).await,
            (&Method::POST, "/files") => self.upload(intake, head, body).await?,
            (&Method::POST, _) if !is_json => return Err(not_offered("RPCs in any encoding but JSON")),
            (&Method::POST, rpc) => match rpc.strip_prefix("/filesystem.Filesystem/") {
                Some(method) => return self.route_for_files(method, intake, body).await,
                None => match rpc.strip_prefix("/process.Process/").unwrap_or(rpc) {
                    "Start" => return self.start(intake.only(body).await?).await,
                    "Connect" => return self.reconnect(intake.only(body).await?).await,
                    "StreamInput" => return self.stream_input(intake, body).await,
                    "List" => self.list_processes().await?,
                    "SendInput" => self.send_input(intake.json(body).await?).await?,
                    "CloseStdin" => self.close_stdin(intake.json(body).await?).await?,
                    "SendSignal" => self.send_signal(intake.json(body).await?).await?,
                    "Update" => self.resize(intake.json(body).await?).await?,
                    _ => return Err(not_offered(rpc)),
                },
            },
            (method, path) => return Err(not_offered(format_args!("{method} {path}"))),
        };
        Ok(json_response(&reply))
    }

    async fn route_for_files(self, method: &str, mut intake: Intake, body: Body) -> Answer {
        self.check_file_user(self.user.as_deref())?;
        let reply = match method {
            "WatchDir" => return self.watch(intake.only(body).await?).await,
            "Stat" => self.stat(intake.json(body).await?).await?,
            "ListDir" => self.list_folder(intake.json(body).await?, &mut intake).await?,
            "MakeDir" => self.make_folder(intake.json(body).await?).await?,
            "Move" => self.rename(intake.json(body).await?).await?,
            "Remove" => self.remove(intake.json(body).await?).await?,
            "CreateWatcher" => self.create_watcher(intake.json(body).await?).await?,
            "GetWatcherEvents" => self.watcher_events(intake.json(body).await?).await?,
            "RemoveWatcher" => self.remove_watcher(intake.json(body).await?).await?,
            _ => return Err(not_offered(method)),
        };
        Ok(json_response(&reply))
    }

    /// Names the session in a request for a function, with the time that the client has left.
    fn reference(&self) -> Option<SessionRef> {
        Some(self.session.reference(Some(self.time_left().unwrap_or(USUAL_PATIENCE))))
    }

    fn time_left(&self) -> Option<Duration> {
        self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()))
    }

    async fn finished(&self, call: Option<ToolCall>) -> Answer<ToolCall> {
        reached(&self.client, call, CallState::Finished).await
    }

    /// The name of the user that commands run as.
    fn own_user(&self) -> &str {
        let of_profile = self.session.profile.as_ref().map(|profile| &*profile.user);
        of_profile.filter(|user| !user.is_empty()).unwrap_or(HOME_USER)
    }

    fn is_own_user(&self, user: Option<&str>) -> bool {
        user.is_none_or(|user| user == self.own_user())
    }

    fn check_file_user(&self, user: Option<&str>) -> Answer<()> {
        let other = || not_offered(format_args!("file calls as anyone but {:?}; run a command", self.own_user()));
        self.is_own_user(user).then_some(()).ok_or_else(other)
    }

    /// A call that was cancelled or interrupted may have ended with its sandbox, which is then what to report.
    async fn explain(&self, problem: Problem) -> Problem {
        if !matches!(problem.kind, Kind::Conflict | Kind::Unauthenticated) {
            return problem;
        }
        match session_of(&self.client, &self.session.conversation).await {
            Err(status) => with_session_token(status),
            Ok(session) if session.paused => Kind::Paused.because("it is paused"),
            Ok(_) => problem,
        }
    }
}

/// An RPC names its user in HTTP's basic authentication.
fn user_in(headers: &HeaderMap) -> Option<String> {
    let credentials = BASE64_STANDARD.decode(header(headers, "authorization")?.strip_prefix("Basic ")?).ok()?;
    String::from_utf8_lossy(&credentials).split(':').next().map(String::from)
}
