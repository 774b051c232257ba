//! Giving grants with an approval, and listing them.

use std::time::Duration;

use anyhow::Result;

use super::Client;
use crate::{model::describe_approver, proto::*};

/// What an approver adds to an approval.
#[derive(Clone, Default, clap::Args)]
pub struct Giving {
    /// Also let the conversation run prefix:WORDS, commands or edits with no further decision; may be repeated
    #[arg(long = "grant", value_name = "GRANT")]
    pub grants: Vec<String>,
    /// How long the grants last, or a requested host stays open [default: 1h]
    #[arg(long = "for", value_name = "DURATION", value_parser = humantime::parse_duration)]
    pub duration: Option<Duration>,
    /// Take a snapshot of the workspace just before the call acts
    #[arg(long = "snapshot")]
    pub snapshot_first: bool,
}

impl Client {
    pub async fn approve(&self, id: String, digest: String, giving: Giving) -> Result<ToolCall> {
        let Giving { grants, duration, snapshot_first } = giving;
        let grant_duration = duration.map(TryInto::try_into).transpose()?;
        let request = ApproveToolCallRequest { id, digest, grants, grant_duration, snapshot_first };
        Ok(self.calls().approve_tool_call(request).await?.into_inner())
    }
}

/// Says what a grant is, and whose.
pub fn describe_grant(Grant { id, scope, giver, giver_user, .. }: &Grant) -> String {
    format!("{scope} from {} ({id})", describe_approver(giver, Some(giver_user)))
}
