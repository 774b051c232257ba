//! `sandboxd snapshots`.

use anyhow::{Context, Result};
use clap::{Args, Subcommand};

use crate::{
    cli::{
        options::{Global, Org},
        prompt,
        render::print,
    },
    client::new_request_id,
    proto::*,
};

#[derive(Subcommand)]
pub enum Snapshots {
    /// Copy a workspace's files as they are now
    Create {
        #[command(flatten)]
        whose: Whose,
        /// [default: the next number]
        name: Option<String>,
    },
    /// List a conversation's snapshots, oldest first
    List(Whose),
    /// Stop a session's processes and put a snapshot's files back; this needs approval by default
    Restore(Named),
    /// Delete a snapshot; this needs approval by default
    Delete(Named),
}

#[derive(Args)]
pub struct Whose {
    #[arg(short, long, value_name = "ID")]
    conversation: String,
    #[command(flatten)]
    org: Org,
}

#[derive(Args)]
pub struct Named {
    #[command(flatten)]
    whose: Whose,
    name: String,
    /// Approve it too
    #[arg(long, short)]
    yes: bool,
}

impl Snapshots {
    pub async fn execute(self, global: &Global) -> Result<()> {
        let client = global.connect().await?;
        let mut sandbox = client.sandbox();
        let request_id = new_request_id();
        let (call, yes, verb) = match self {
            Self::List(whose) => {
                let answer =
                    sandbox.list_snapshots(ListSnapshotsRequest { session: whose.session(), request_id }).await?;
                return list(&client.finished(answer.into_inner().call).await?.snapshots, global.json);
            }
            Self::Create { whose, name } => {
                let request =
                    CreateSnapshotRequest { session: whose.session(), request_id, name: name.unwrap_or_default() };
                (sandbox.create_snapshot(request).await?.into_inner().call, false, "created")
            }
            Self::Restore(Named { whose, name, yes }) => {
                let request = RestoreSnapshotRequest { session: whose.session(), request_id, name };
                (sandbox.restore_snapshot(request).await?.into_inner().call, yes, "restored")
            }
            Self::Delete(Named { whose, name, yes }) => {
                let request = DeleteSnapshotRequest { session: whose.session(), request_id, name };
                (sandbox.delete_snapshot(request).await?.into_inner().call, yes, "deleted")
            }
        };
        let snapshot = prompt::finish(&client, call, yes).await?.snapshots.pop().context("the call has no snapshot")?;
        print::outcome(
            global.json,
            &snapshot,
            format_args!("{verb} {} ({})", snapshot.name, print::size(snapshot.size)),
        )
    }
}

impl Whose {
    fn session(self) -> Option<SessionRef> {
        Some(SessionRef { org: self.org.name(), conversation: self.conversation, ..Default::default() })
    }
}

fn list(snapshots: &[Snapshot], as_json: bool) -> Result<()> {
    print::listing(as_json, snapshots, ["NAME", "MADE", "BY", "SIZE", "BEFORE CALL"], |snapshot| {
        let Snapshot { name, create_time, created_by, size, before_call_id, .. } = snapshot.clone();
        [name, print::time(create_time), created_by, print::size(size), before_call_id]
    })
}
