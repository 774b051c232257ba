//! The tools for snapshots and forks.

use anyhow::Result;
use rmcp::model::CallToolResult;

use super::{
    Turn,
    arguments::{CreateSnapshot, ForkSession, NamedSnapshot, Nothing},
};
use crate::{client::new_request_id, proto::*};

impl Turn<'_> {
    pub async fn create_snapshot(&self, CreateSnapshot { name }: CreateSnapshot) -> Result<CallToolResult> {
        let request =
            CreateSnapshotRequest { session: self.server.workspace().await?, request_id: new_request_id(), name };
        self.settle(self.server.client.sandbox().create_snapshot(request).await?.into_inner().call).await
    }

    pub async fn list_snapshots(&self, _: Nothing) -> Result<CallToolResult> {
        let request = ListSnapshotsRequest { session: Some(self.server.open().await?), request_id: new_request_id() };
        self.settle(self.server.client.sandbox().list_snapshots(request).await?.into_inner().call).await
    }

    pub async fn restore_snapshot(&self, NamedSnapshot { name }: NamedSnapshot) -> Result<CallToolResult> {
        let request =
            RestoreSnapshotRequest { session: Some(self.server.open().await?), request_id: new_request_id(), name };
        self.settle(self.server.client.sandbox().restore_snapshot(request).await?.into_inner().call).await
    }

    pub async fn delete_snapshot(&self, NamedSnapshot { name }: NamedSnapshot) -> Result<CallToolResult> {
        let request =
            DeleteSnapshotRequest { session: Some(self.server.open().await?), request_id: new_request_id(), name };
        self.settle(self.server.client.sandbox().delete_snapshot(request).await?.into_inner().call).await
    }

    /// The model chooses only the end of the id, so it cannot take one that the runtime will give to another conversation.
    pub async fn fork_session(&self, ForkSession { name, snapshot }: ForkSession) -> Result<CallToolResult> {
        let new_conversation = format!("{}.{name}", self.server.opening.conversation);
        let session = self.server.workspace().await?;
        let request = ForkSessionRequest {
            session,
            request_id: new_request_id(),
            new_conversation,
            snapshot,
            ..Default::default()
        };
        self.settle(self.server.client.sandbox().fork_session(request).await?.into_inner().call).await
    }
}
