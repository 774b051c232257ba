//! What an approver is shown, the digest that binds it, and the files that they can read.

mod draft;
mod files;
mod looks;
mod named_files;
mod versions;

use std::sync::Arc;

pub use looks::Looks;

use super::{call::Job, calls::Calls, function::function_of};
use crate::{
    model::Result,
    supervisor::{
        sessions::{LiveSandbox, Sessions, workspace::LockedWorkspace},
        shared::Shared,
    },
};

pub struct Reviews {
    shared: Arc<Shared>,
    sessions: Arc<Sessions>,
    calls: Arc<Calls>,
}

/// A call's workspace while no write can change it.
pub struct Locked {
    /// Present if the call's function needs one.
    pub sandbox: Option<Arc<LiveSandbox>>,
    /// Present if what its review binds depends on it. Other calls need not wait for a rehearsal or a snapshot.
    pub workspace: Option<LockedWorkspace>,
}

impl Reviews {
    pub(super) fn new(shared: Arc<Shared>, sessions: Arc<Sessions>, calls: Arc<Calls>) -> Arc<Self> {
        Arc::new(Self { shared, sessions, calls })
    }

    pub(super) async fn lock(&self, Job { session, call }: &Job) -> Result<Locked> {
        let sandbox = match function_of(&call.request).needs().includes_sandbox() {
            true => Some(self.sessions.resume(session).await?),
            false => None,
        };
        let workspace = match function_of(&call.request).binds().depends_on_workspace() {
            true => Some(call.unless_stopped(LockedWorkspace::acquire(&self.shared, session)).await?),
            false => None,
        };
        Ok(Locked { sandbox, workspace })
    }
}
