//! The functions `move_file` and `remove_file`. The staged files' entries follow them.

use std::sync::Arc;

use super::{
    Supervisor, Target,
    gate::{Admitted, Job, Submission},
    guard,
    survey::Inspector,
    workspace::Workspace,
};
use crate::{
    model::*,
    sandbox::{Files, Placement, Stat},
};

impl Supervisor {
    pub async fn move_file(self: &Arc<Self>, target: Target, request: MoveRequest) -> Result<Arc<ToolCall>> {
        let session = self.session_for(&target.caller, &target.key).await?;
        self.submit(&session, Submission::new(target, Request::MoveFile(request))).await?.settled().await
    }

    pub async fn remove_file(self: &Arc<Self>, target: Target, request: RemoveRequest) -> Result<Arc<ToolCall>> {
        let session = self.session_for(&target.caller, &target.key).await?;
        self.submit(&session, Submission::new(target, Request::RemoveFile(request))).await?.settled().await
    }

    pub(super) async fn rename(&self, job: &Job, admitted: Admitted, request: &MoveRequest) -> Result<()> {
        let (live, mut lock, asked) = (admitted.live()?, admitted.workspace, request.clone());
        let plan = move |workspace: &Workspace, server: &Files| {
            let path = locate(server, &asked.path)?;
            let destination = locate(server, &asked.destination)?;
            workspace.check_room_for(usize::from(!workspace.files().contains_key(&*path)))?;
            let longest = workspace.beneath(&path).map(|(staged, _)| staged.len() - path.len()).max().unwrap_or(0);
            if destination.len() + longest > MAX_PATH_BYTES {
                return Err(Error::invalid("a staged file in that folder would get a path of over 4000 bytes"));
            }
            let paths = WritePaths::Move { from: path.to_string(), to: destination.to_string() };
            Ok((paths, MoveRequest { path, destination, ..asked }))
        };
        let sandbox = live.clone();
        let act = move |workspace: &mut Workspace, server: &Files, located: MoveRequest, temporary_name: &str| {
            server.rename(&located, temporary_name)?;
            // Even what was never staged is bound from now on, or a move could swap a script under a review.
            let destination = [located.destination.to_string()];
            let described = Inspector::new(&sandbox).and_then(|mut inspector| inspector.describe(&destination));
            let moved = described.map_err(Error::after_start)?.swap_remove(0);
            workspace.add_removal(located.path.to_string());
            workspace.move_content(&located.path, &located.destination);
            workspace.add_written(Stat { info: moved.clone(), stamp: None });
            Ok(moved)
        };
        let moved = self.write(job, &live, &mut lock, plan, act).await?;

        let place = moved.path.clone();
        self.succeed(job, vec![FileInfo { path: request.destination.to_string(), ..moved }.resolved_to(place)]).await
    }

    pub(super) async fn remove(&self, job: &Job, admitted: Admitted, request: &RemoveRequest) -> Result<()> {
        let (live, mut lock, asked) = (admitted.live()?, admitted.workspace, request.clone());
        let plan = move |_: &Workspace, server: &Files| {
            let path = locate(server, &asked.path)?;
            Ok((WritePaths::Remove(path.to_string()), RemoveRequest { path, ..asked }))
        };
        let act = |workspace: &mut Workspace, server: &Files, located: RemoveRequest, _: &str| {
            server.remove(&located)?;
            workspace.take_beneath(&located.path);
            workspace.add_removal(located.path.to_string());
            Ok(())
        };
        self.write(job, &live, &mut lock, plan, act).await?;
        self.succeed(job, Vec::new()).await
    }

    async fn succeed(&self, job: &Job, files: Vec<FileInfo>) -> Result<()> {
        self.finish(&job.call, |call| {
            call.set_files(files);
            call.finish(Outcome::Succeeded);
        })
        .await;
        Ok(())
    }
}

fn locate(server: &Files, path: &WorkspacePath) -> Result<WorkspacePath> {
    guard::check_resolved(path, server.locate(&[Placement::at(path)])?.swap_remove(0)?)?.parse()
}
