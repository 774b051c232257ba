//! The functions `move_file` and `remove_file`. The staged files' entries follow them.

use std::{sync::Arc, time::Duration};

use crate::{
    model::*,
    policy::guard::{self, Field},
    sandbox::{Files, Placement, Stat},
    supervisor::{
        access::rights,
        gate::{Admitted, Binds, Function, Gate, Needs, Target},
        sessions::workspace::Workspace,
    },
};

pub async fn move_file(
    gate: &Arc<Gate>,
    target: Target<rights::MoveFile>,
    request: MoveRequest,
) -> Result<Arc<ToolCall>> {
    gate.call(target, request).await?.settled().await
}

pub async fn remove_file(
    gate: &Arc<Gate>,
    target: Target<rights::RemoveFile>,
    request: RemoveRequest,
) -> Result<Arc<ToolCall>> {
    gate.call(target, request).await?.settled().await
}

impl Function for MoveRequest {
    type Right = rights::MoveFile;

    fn needs(&self) -> Needs<'_> {
        Needs::Sandbox
    }

    fn binds(&self) -> Binds<'_> {
        Binds::Paths(vec![&self.path, &self.destination])
    }

    fn fields(&mut self) -> Vec<Field<'_>> {
        vec![Field::Path(&mut self.path), Field::Path(&mut self.destination)]
    }

    fn summary(&self, _: &ToolCall) -> String {
        format!("{} to {}", self.path, self.destination)
    }

    fn subject(&self) -> Option<&str> {
        Some(&self.path)
    }

    fn arguments(&self) -> Vec<(&'static str, String)> {
        vec![("destination", self.destination.to_string()), ("overwrite", self.overwrite.to_string())]
    }

    fn timeout(&self) -> Option<Duration> {
        None
    }

    async fn act(mut call: Admitted<Self>) -> Result<()> {
        let asked = call.request.clone();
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
        let reader = call.reader()?;
        let act = move |workspace: &mut Workspace, server: &Files, located: MoveRequest, temporary_name: &str| {
            server.rename(&located, temporary_name)?;
            // Even what was never staged is bound from now on, or a move could swap a script under a review.
            let moved = reader.describe(located.destination.to_string()).map_err(Error::after_start)?;
            workspace.add_removal(located.path.to_string());
            workspace.move_content(&located.path, &located.destination);
            workspace.add_written(Stat { info: moved.clone(), stamp: None });
            Ok(moved)
        };
        let moved = call.write(0, plan, act).await?;

        let place = moved.path.clone();
        let as_asked = FileInfo { path: call.request.destination.to_string(), ..moved }.resolved_to(place);
        call.succeed(|record| record.set_files(vec![as_asked])).await
    }
}

impl Function for RemoveRequest {
    type Right = rights::RemoveFile;

    fn needs(&self) -> Needs<'_> {
        Needs::Sandbox
    }

    fn binds(&self) -> Binds<'_> {
        Binds::Paths(vec![&self.path])
    }

    fn fields(&mut self) -> Vec<Field<'_>> {
        vec![Field::Path(&mut self.path)]
    }

    fn summary(&self, _: &ToolCall) -> String {
        self.path.to_string()
    }

    fn subject(&self) -> Option<&str> {
        Some(&self.path)
    }

    fn arguments(&self) -> Vec<(&'static str, String)> {
        vec![("recursive", self.recursive.to_string())]
    }

    fn timeout(&self) -> Option<Duration> {
        None
    }

    async fn act(mut call: Admitted<Self>) -> Result<()> {
        let asked = call.request.clone();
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
        call.write(0, plan, act).await?;
        call.succeed(|record| record.set_files(Vec::new())).await
    }
}

fn locate(server: &Files, path: &WorkspacePath) -> Result<WorkspacePath> {
    guard::check_resolved(path, server.locate(&[Placement::at(path)])?.swap_remove(0)?)?.parse()
}
