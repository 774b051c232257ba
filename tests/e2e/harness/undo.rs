//! Requests for rehearsals, snapshots and forks.

use tonic::Status;

use super::*;

impl Api {
    pub async fn rehearse(&self, call: &ToolCall) -> Result<ToolCall, Status> {
        Ok(self.calls().rehearse_tool_call(RehearseToolCallRequest { id: call.id.clone() }).await?.into_inner())
    }

    pub async fn rehearsal_part(&self, call: &ToolCall, part: RehearsalPart) -> Result<String, Status> {
        let request = ReadReviewFileRequest { id: call.id.clone(), rehearsal_part: part.into(), ..Default::default() };
        Ok(String::from_utf8_lossy(&self.read_for_review(request).await?).into_owned())
    }
}

impl Workspace {
    /// Starts a line, and returns once it waits for approval with a rehearsal.
    pub async fn rehearsed(&self, line: &str) -> Running {
        let mut running = self.ask(line).await;
        running.call = self.api.rehearse(&running.call).await.unwrap();
        running
    }

    /// Whether a line runs to its end with no decision. It is cancelled if it waits for one.
    pub async fn passes(&self, line: &str) -> Option<Running> {
        let is_settled = |it: &Running| matches!(it.call.state(), CallState::Pending | CallState::Finished);
        let running = self.start(shell(line)).await.until(is_settled).await;
        if running.call.state() == CallState::Pending {
            self.api.cancel(&running.call).await;
            return None;
        }
        Some(running)
    }

    pub async fn snapshot(&self, name: &str) -> Result<Snapshot, Status> {
        let request = CreateSnapshotRequest { session: self.session(), name: name.into(), ..Default::default() };
        Ok(self.api.sandbox().create_snapshot(request).await?.into_inner().call.unwrap().snapshots.remove(0))
    }

    pub async fn snapshots(&self) -> Vec<String> {
        let request = ListSnapshotsRequest { session: self.session(), ..Default::default() };
        let call = self.api.sandbox().list_snapshots(request).await.unwrap().into_inner().call.unwrap();
        call.snapshots.into_iter().map(|snapshot| snapshot.name).collect()
    }

    /// Restoring must be enabled. This goes on at the new generation.
    pub async fn restore(&mut self, name: &str) -> Result<(), Status> {
        let request = RestoreSnapshotRequest { session: self.session(), name: name.into(), ..Default::default() };
        let answer = self.api.sandbox().restore_snapshot(request).await?.into_inner();
        assert_eq!(answer.call.unwrap().outcome(), Outcome::Succeeded);
        self.at.generation = answer.session.unwrap().generation;
        Ok(())
    }

    pub async fn fork(&self, conversation: &str, snapshot: &str) -> Result<Workspace, Status> {
        let [new_conversation, snapshot] = [conversation, snapshot].map(String::from);
        let request = ForkSessionRequest { session: self.session(), new_conversation, snapshot, ..Default::default() };
        self.api.sandbox().fork_session(request).await?;
        let at = SessionRef {
            org: self.at.org.clone(),
            conversation: conversation.into(),
            generation: 1,
            ..Default::default()
        };
        Ok(Workspace { api: self.api.clone(), at })
    }
}

impl Running {
    #[track_caller]
    pub fn rehearsal(&self) -> &Rehearsal {
        self.call.rehearsal.as_ref().expect("the call has no rehearsal")
    }

    /// Approves the call as it was last seen, and waits for its end.
    pub async fn approve(self, approver: &Api) -> Self {
        approver.approve(&self.call).await.unwrap();
        self.end().await
    }
}
