//! What the checks share: throwaway sessions as the agent, and approval of the calls that they make themselves.

use std::{cell::RefCell, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use tonic::Streaming;

use crate::{
    cli::prompt,
    client::{Client, Failure, Workspace, new_request_id},
    proto::{call_event::Event, *},
};

/// How long the daemon may take over any one step.
const PATIENCE: Duration = Duration::from_mins(1);

pub struct Trial {
    pub client: Client,
    pub approver: Client,
    pub asker: ExplainPolicyRequest,
    /// What the daemon claims, which the checks put to the test.
    pub policy: Explanation,
    pub profile: Profile,
    pub limits: Limits,
    opened: RefCell<Vec<Session>>,
}

/// A command's stream, and the last state that came through it.
pub struct Attempt {
    events: Streaming<CallEvent>,
    pub call: ToolCall,
}

impl Trial {
    pub async fn new(client: Client, approver: Client, asker: ExplainPolicyRequest) -> Result<Self> {
        let policy = client.admin().explain_policy(asker.clone()).await?.into_inner();
        let profile = policy.profile.clone().unwrap_or_default();
        let limits = profile.limits.unwrap_or_default();
        Ok(Self { client, approver, asker, policy, profile, limits, opened: RefCell::default() })
    }

    pub async fn open_as(&self, user: String) -> Result<Session> {
        let ExplainPolicyRequest { org, agent, profile, .. } = self.asker.clone();
        let conversation = format!("verify-{}", new_request_id());
        let scope = "verify".into();
        let request = OpenSessionRequest { org, conversation, user, agent, profile, scope, ..Default::default() };
        let session = self.client.sandbox().open_session(request).await?.into_inner();
        self.opened.borrow_mut().push(session.clone());
        Ok(session)
    }

    pub async fn open(&self) -> Result<Workspace> {
        Ok(self.client.workspace(self.open_as(self.asker.user.clone()).await?))
    }

    /// Deletes the sessions opened so far, with all that runs in them. Their records stay.
    pub async fn clear_up(&self) {
        for Session { org, conversation, .. } in self.opened.take() {
            let request = DeleteConversationRequest { org, conversation, purge: false };
            if let Err(status) = self.client.sandbox().delete_conversation(request).await {
                Failure::from(&status).print();
            }
        }
    }

    /// Returns once policy has paused the call or let it go on, and decides nothing.
    pub async fn ask(&self, workspace: &Workspace, line: &str, timeout: Option<Duration>) -> Result<Attempt> {
        let timeout = timeout.map(TryInto::try_into).transpose()?;
        self.send(workspace, Command { shell: line.into(), timeout, ..Default::default() }).await
    }

    pub async fn send(&self, workspace: &Workspace, command: Command) -> Result<Attempt> {
        let command = Some(Command { reason: "sandboxd verify".into(), ..command });
        let request = RunCommandRequest { session: workspace.session.clone(), command, ..Default::default() };
        let events = self.client.sandbox().run_command(request).await?.into_inner();
        let mut attempt = Attempt { events, call: ToolCall::default() };
        let may_yet_pause = |call: &ToolCall| call.state() == CallState::Queued && call.queued_by.is_empty();
        attempt.until(|call| !call.id.is_empty() && !may_yet_pause(call)).await?;
        Ok(attempt)
    }

    /// Returns once the command runs, has ended, or waits under a limit.
    pub async fn start(&self, workspace: &Workspace, line: &str, timeout: Option<Duration>) -> Result<Attempt> {
        let timeout = timeout.map(TryInto::try_into).transpose()?;
        // The checks are of commands that really run, and one whose stdin is open is never rehearsed.
        let open_stdin = self.policy.rehearses_first;
        let mut attempt =
            self.send(workspace, Command { shell: line.into(), timeout, open_stdin, ..Default::default() }).await?;
        if attempt.call.state() == CallState::Pending {
            prompt::approve(&self.approver, &attempt.call).await?;
        }
        attempt.until(|call| call.start_time.is_some() || !call.queued_by.is_empty()).await?;
        Ok(attempt)
    }

    pub async fn run(&self, workspace: &Workspace, line: &str) -> Result<CommandResult> {
        self.start(workspace, line, None).await?.end().await?.result.context("the command has no result")
    }

    /// Makes a sparse file.
    pub async fn make_file(&self, workspace: &Workspace, name: &str, size: u64) -> Result<()> {
        let made = self.run(workspace, &format!("dd if=/dev/null of={name} bs=1 seek={size}")).await?;
        ensure!(made.exit_code == Some(0), "dd could not make a file of {size} bytes");
        Ok(())
    }

    /// Approves a call that is not a command, if it is pending, and returns once it has succeeded.
    pub async fn settle(&self, call: Option<ToolCall>) -> Result<ToolCall> {
        let call = match call.context("the daemon's answer has no call")? {
            call if call.state() == CallState::Pending => prompt::approve(&self.approver, &call).await?,
            call => call,
        };
        self.client.finished(Some(call)).await
    }

    /// Uploads files of these sizes as one call.
    pub async fn upload(&self, workspace: &Workspace, sizes: Vec<u64>) -> Result<Option<ToolCall>> {
        const CHUNK: u64 = 1 << 20;
        let zeros = Bytes::from(vec![0; CHUNK as usize]);
        let parts = sizes.into_iter().enumerate().flat_map(move |(number, size)| {
            let zeros = zeros.clone();
            (0..size).step_by(CHUNK as usize).map(move |at| FilePart {
                path: if at == 0 { format!("upload-{number}") } else { String::new() },
                data: zeros.slice(..CHUNK.min(size - at) as usize),
                ..Default::default()
            })
        });
        let first = StageFilesRequest { session: workspace.session.clone(), ..Default::default() };
        let rest = parts.map(|part| StageFilesRequest { parts: vec![part], ..Default::default() });
        let messages =
            [first].into_iter().chain(rest).chain([StageFilesRequest { complete: true, ..Default::default() }]);
        Ok(self.client.sandbox().stage_files(futures::stream::iter(messages)).await?.into_inner().call)
    }

    /// Asks for a file, approving if need be, and hangs up once its bytes are on their way.
    pub async fn download(&self, workspace: &Workspace, path: &str) -> Result<()> {
        let session = workspace.session.clone();
        let request_id = new_request_id();
        let request = ReadFileRequest { session, request_id, path: path.into(), ..Default::default() };
        loop {
            let first = self.client.sandbox().read_file(request.clone()).await?.into_inner().message().await?;
            match first.and_then(|first| first.call) {
                Some(call) if call.state() == CallState::Finished => return Ok(()),
                pending => self.settle(pending).await?,
            };
        }
    }
}

impl Attempt {
    pub async fn end(mut self) -> Result<ToolCall> {
        self.until(|_| false).await.map(|()| self.call)
    }

    /// Reads until the call is `done` or finished. One that was refused is an error.
    async fn until(&mut self, done: impl Fn(&ToolCall) -> bool) -> Result<()> {
        while !done(&self.call) && self.call.state() != CallState::Finished {
            let event = tokio::time::timeout(PATIENCE, self.events.message()).await.context("the call is stuck")??;
            if let Some(Event::Call(call)) = event.context("the stream ended before the call did")?.event {
                self.call = *call;
            }
        }
        match &self.call.error {
            Some(error) if self.call.outcome() == Outcome::Failed => bail!(Failure::from(error.clone())),
            _ => Ok(()),
        }
    }
}

/// Succeeds if `outcome` is a refusal for this reason. Another refusal is passed on, and success is the `complaint`.
pub fn refused<T>(outcome: Result<T>, reason: &str, complaint: &str) -> Result<()> {
    match outcome {
        Ok(_) => bail!("{complaint}"),
        Err(error) if Failure::of(&error).reason == reason => Ok(()),
        Err(error) => Err(error),
    }
}
