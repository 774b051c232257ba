//! What the commands share in talking to a daemon: whose session, waiting for a call, and pages.

use anyhow::{Context, Result, ensure};
use clap::Args;

use super::{Global, failure::Failure, link, print};
pub use crate::client::{Client, new_request_id};
use crate::proto::{call_event::Event, *};

/// Which conversation, and for whom.
#[derive(Args)]
pub struct Conversation {
    /// The conversation whose workspace to use; its session is opened if need be
    #[arg(short, long, value_name = "ID", required = true)]
    pub conversation: Option<String>,
    /// [default: the token's, or "default"]
    #[arg(long)]
    pub org: Option<String>,
    #[arg(long, default_value = "default")]
    pub user: String,
    #[arg(long, default_value = "default")]
    pub agent: String,
    /// The profile of a new session
    #[arg(long)]
    pub profile: Option<String>,
    /// The label under which `sessions reconcile` finds a new session
    #[arg(long)]
    pub scope: Option<String>,
}

/// An organization, where the token does not imply one.
#[derive(Args)]
pub struct Org {
    /// [default: the token's; without one, all in a listing and "default" elsewhere]
    #[arg(long)]
    org: Option<String>,
}

impl Conversation {
    pub fn opening(&self) -> OpenSessionRequest {
        OpenSessionRequest {
            org: self.org.clone().unwrap_or_default(),
            conversation: self.conversation.clone().unwrap_or_else(|| "standalone".into()),
            user: self.user.clone(),
            agent: self.agent.clone(),
            profile: self.profile.clone().unwrap_or_default(),
            scope: self.scope.clone().unwrap_or_default(),
            agent_report: None,
        }
    }
}

impl Org {
    pub fn name(&self) -> String {
        self.org.clone().unwrap_or_default()
    }
}

/// An open session, at the generation that it had then.
#[derive(Clone)]
pub struct Workspace {
    pub client: Client,
    pub session: Option<SessionRef>,
}

impl Client {
    pub(super) async fn connect(global: &Global) -> Result<Self> {
        link::open(global, link::token("SANDBOXD_TOKEN")).await
    }

    pub async fn open(&self, whose: &Conversation) -> Result<Workspace> {
        Ok(self.workspace(self.open_session(whose).await?))
    }

    pub async fn open_session(&self, whose: &Conversation) -> Result<Session> {
        Ok(self.sandbox().open_session(whose.opening()).await?.into_inner())
    }

    pub fn workspace(&self, Session { org, conversation, generation, .. }: Session) -> Workspace {
        Workspace { client: self.clone(), session: Some(SessionRef { org, conversation, generation }) }
    }

    /// The call, with every page of its files.
    pub async fn whole(&self, mut call: ToolCall) -> Result<ToolCall> {
        while !call.next_file_page_token.is_empty() {
            let request = GetToolCallRequest { id: call.id.clone(), file_page_token: call.next_file_page_token };
            let page = self.calls().get_tool_call(request).await?.into_inner();
            let digest = |review: &Option<Review>| review.as_ref().map(|review| review.digest.clone());
            ensure!(digest(&page.review) == digest(&call.review), "the review changed while it was read; try again");
            call.files.extend(page.files);
            call.next_file_page_token = page.next_file_page_token;
        }
        Ok(call)
    }

    /// With the first page of its files.
    pub async fn call(&self, id: &str) -> Result<ToolCall> {
        let request = GetToolCallRequest { id: id.into(), ..Default::default() };
        Ok(self.calls().get_tool_call(request).await?.into_inner())
    }

    /// Waits for a pending call to be decided and done. If it has failed, that is the error.
    pub async fn finished(&self, call: Option<ToolCall>) -> Result<ToolCall> {
        let mut call = call.context("the daemon's answer has no call")?;
        if call.state() != CallState::Finished {
            if call.state() == CallState::Pending {
                print::waiting(&call);
            }
            let request = WatchToolCallRequest { id: call.id.clone(), ..Default::default() };
            let mut events = self.calls().watch_tool_call(request).await?.into_inner();
            while let Some(event) = events.message().await? {
                if let Some(Event::Call(latest)) = event.event {
                    call = *latest;
                }
            }
        }
        match call.error.take() {
            Some(error) => Err(Failure::from(error).into()),
            None => Ok(call),
        }
    }
}

/// The first `limit` items of a listing. `page` takes a page token, and gives that page with the next token.
pub async fn pages<T>(limit: usize, mut page: impl AsyncFnMut(String) -> Result<(Vec<T>, String)>) -> Result<Vec<T>> {
    let (mut items, mut token) = page(String::new()).await?;
    while items.len() < limit && !token.is_empty() {
        let (more, next) = page(token).await?;
        items.extend(more);
        token = next;
    }
    if items.len() > limit || !token.is_empty() {
        print::note(format_args!("these are the newest {limit}; raise --limit for more"));
        items.truncate(limit);
    }
    Ok(items)
}
