//! The functions `create_snapshot`, `list_snapshots`, `restore_snapshot` and `delete_snapshot`.
//!
//! A name that holds a credential is refused before its call is made, so none has a field to scan.

use std::{sync::Arc, time::Duration};

use crate::{
    model::*,
    policy::guard::{self, Field},
    supervisor::{
        access::rights,
        gate::{Admitted, Binds, Function, Gate, Needs, Target},
        sessions::SessionView,
    },
};

pub async fn create_snapshot(
    gate: &Arc<Gate>,
    target: Target<rights::CreateSnapshot>,
    name: Option<Name>,
) -> Result<Arc<ToolCall>> {
    guard::check_names("a name", name.as_deref())?;
    gate.call(target, CreateSnapshotRequest(name)).await?.settled().await
}

pub async fn list_snapshots(gate: &Arc<Gate>, target: Target<rights::ListSnapshots>) -> Result<Arc<ToolCall>> {
    gate.call(target, ListSnapshotsRequest).await?.settled().await
}

pub async fn restore_snapshot(
    gate: &Arc<Gate>,
    target: Target<rights::RestoreSnapshot>,
    name: Name,
) -> Result<(Arc<ToolCall>, SessionView)> {
    guard::check_names("a name", [&*name])?;
    let call = gate.call(target, RestoreSnapshotRequest(name)).await?;
    Ok((call.settled().await?, call.session_view()))
}

pub async fn delete_snapshot(
    gate: &Arc<Gate>,
    target: Target<rights::DeleteSnapshot>,
    name: Name,
) -> Result<Arc<ToolCall>> {
    guard::check_names("a name", [&*name])?;
    gate.call(target, DeleteSnapshotRequest(name)).await?.settled().await
}

impl Function for CreateSnapshotRequest {
    type Right = rights::CreateSnapshot;

    fn needs(&self) -> Needs<'_> {
        Needs::Sandbox
    }

    fn binds(&self) -> Binds<'_> {
        Binds::Nothing
    }

    fn fields(&mut self) -> Vec<Field<'_>> {
        Vec::new()
    }

    fn summary(&self, _: &ToolCall) -> String {
        self.0.as_deref().unwrap_or("the workspace").into()
    }

    fn subject(&self) -> Option<&str> {
        None
    }

    fn arguments(&self) -> Vec<(&'static str, String)> {
        self.0.iter().map(|name| ("snapshot", name.to_string())).collect()
    }

    fn timeout(&self) -> Option<Duration> {
        None
    }

    async fn act(mut call: Admitted<Self>) -> Result<()> {
        let snapshot = call.create_snapshot().await?;
        call.succeed(|record| record.snapshots = vec![snapshot]).await
    }
}

impl Function for ListSnapshotsRequest {
    type Right = rights::ListSnapshots;

    fn needs(&self) -> Needs<'_> {
        Needs::Session
    }

    fn binds(&self) -> Binds<'_> {
        Binds::Nothing
    }

    fn fields(&mut self) -> Vec<Field<'_>> {
        Vec::new()
    }

    fn summary(&self, _: &ToolCall) -> String {
        "the snapshots".into()
    }

    fn subject(&self) -> Option<&str> {
        None
    }

    fn arguments(&self) -> Vec<(&'static str, String)> {
        Vec::new()
    }

    fn timeout(&self) -> Option<Duration> {
        None
    }

    async fn act(call: Admitted<Self>) -> Result<()> {
        let snapshots = call.snapshots().await?;
        call.succeed(|record| record.snapshots = snapshots).await
    }
}

impl Function for RestoreSnapshotRequest {
    type Right = rights::RestoreSnapshot;

    fn needs(&self) -> Needs<'_> {
        Needs::Session
    }

    fn binds(&self) -> Binds<'_> {
        Binds::Nothing
    }

    fn fields(&mut self) -> Vec<Field<'_>> {
        Vec::new()
    }

    fn summary(&self, _: &ToolCall) -> String {
        self.0.to_string()
    }

    fn subject(&self) -> Option<&str> {
        None
    }

    fn arguments(&self) -> Vec<(&'static str, String)> {
        let loses = "every change since the snapshot, and the session's processes, calls and grants";
        vec![("snapshot", self.0.to_string()), ("loses", loses.into())]
    }

    fn timeout(&self) -> Option<Duration> {
        None
    }

    async fn act(call: Admitted<Self>) -> Result<()> {
        call.restore_snapshot().await
    }
}

impl Function for DeleteSnapshotRequest {
    type Right = rights::DeleteSnapshot;

    fn needs(&self) -> Needs<'_> {
        Needs::Session
    }

    fn binds(&self) -> Binds<'_> {
        Binds::Nothing
    }

    fn fields(&mut self) -> Vec<Field<'_>> {
        Vec::new()
    }

    fn summary(&self, _: &ToolCall) -> String {
        self.0.to_string()
    }

    fn subject(&self) -> Option<&str> {
        None
    }

    fn arguments(&self) -> Vec<(&'static str, String)> {
        vec![("snapshot", self.0.to_string())]
    }

    fn timeout(&self) -> Option<Duration> {
        None
    }

    fn frees_room(&self) -> bool {
        true
    }

    async fn act(call: Admitted<Self>) -> Result<()> {
        let snapshot = call.delete_snapshot().await?;
        call.succeed(|record| record.snapshots = vec![snapshot]).await
    }
}
