//! What an admitted call can do with its session's snapshots.

use super::admitted::{Admission, Admitted};
use crate::{
    model::*,
    supervisor::sessions::{Copier, Wanted, workspace::LockedWorkspace},
};

impl Admission {
    /// Takes the snapshot that the call's approver has asked for, if they have.
    pub(super) async fn snapshot_for_approver(&mut self) -> Result<()> {
        let record = self.job.call.current();
        // A publish that is being continued has had its snapshot.
        let is_first_attempt = record.published.iter().all(|it| it.artifact.is_none() && it.error.is_none());
        let Some(Decision { snapshot: Some(name), principal, .. }) =
            record.decision.clone().filter(|_| is_first_attempt)
        else {
            return Ok(());
        };
        let taken = self.take_snapshot(Wanted::ByApprover { name, approver: principal }).await;
        taken.map(drop).map_err(|error| Error { message: format!("the approver's snapshot failed: {error}"), ..error })
    }

    async fn take_snapshot(&mut self, wanted: Wanted) -> Result<Snapshot> {
        let copier = self.copier();
        if let (Some(live), Some(workspace)) = (&self.sandbox, &mut self.workspace) {
            return self.sessions.create_snapshot(copier, live, workspace, wanted).await;
        }
        let live = self.sessions.resume(&copier.source).await?;
        let mut workspace = copier.call.unless_stopped(LockedWorkspace::acquire(&self.shared, &copier.source)).await?;
        self.sessions.create_snapshot(copier, &live, &mut workspace, wanted).await
    }

    fn copier(&self) -> Copier {
        Copier::new(self.session(), self.handle())
    }
}

impl Admitted<CreateSnapshotRequest> {
    pub async fn create_snapshot(&mut self) -> Result<Snapshot> {
        self.admission.take_snapshot(Wanted::ByAgent(self.request.0.clone())).await
    }
}

impl Admitted<ListSnapshotsRequest> {
    pub async fn snapshots(&self) -> Result<Vec<Snapshot>> {
        self.sessions.snapshots(self.session()).await
    }
}

impl Admitted<DeleteSnapshotRequest> {
    pub async fn delete_snapshot(&self) -> Result<Snapshot> {
        self.sessions.delete_snapshot(&self.copier(), &self.request.0).await
    }
}

impl Admitted<RestoreSnapshotRequest> {
    /// It finishes this call before any new one can begin.
    pub async fn restore_snapshot(&self) -> Result<()> {
        let finish = |snapshot| self.succeed(|call| call.snapshots = vec![snapshot]);
        self.sessions.restore(self.copier(), &self.request.0, finish).await
    }
}

impl Admitted<ForkRequest> {
    pub async fn fork(&self) -> Result<()> {
        self.sessions.fork(self.copier(), &self.request).await
    }
}
