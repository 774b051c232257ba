//! Picks up after the last daemon, however it ended.

use std::{collections::HashSet, fs, path::Path, sync::Arc};

use super::{Supervisor, call::Call, gate::Job, output::salvage, publishing, state_dir::remove};
use crate::{model::*, store::format};

impl Supervisor {
    pub(super) async fn recover(self: &Arc<Self>) -> anyhow::Result<()> {
        for record in self.store.sessions_to_recover().await? {
            let session = self.session(&record.key).await?;
            let life = &mut *session.life.lock().await;
            if record.state == SessionState::Live {
                // Its latest use may not have been saved.
                session.touch();
                self.rest(&session, life, SessionState::Suspended, None).await?;
            }
            if record.storage == Some(WorkspaceStorage::Memory) {
                self.erase(&session, life, ResetCause::Restarted).await?;
            }
        }
        remove_all_but(&self.dir.sessions(), self.store.session_ids().await?.into_iter().collect())?;
        if fs::read_dir(self.dir.artifacts())?.next().is_some() {
            remove_all_but(&self.dir.artifacts(), self.store.artifact_ids().await?.into_iter().collect())?;
        }
        let mut waiting = Vec::new();
        for record in self.store.unfinished_calls(self.store.node()).await? {
            let (session, call) = (self.session(&record.key).await, Call::new(record));
            match session {
                Err(error) if error.recoverable() => return Err(error.into()),
                Err(gone) => self.finish(&call, |call| call.fail(Reason::Cancelled.because(gone))).await,
                Ok(session) if call.current().survives_restart() && self.unmask(&call) => {
                    waiting.push(Job { session, call })
                }
                Ok(session) => {
                    self.finish(&call, |call| self.interrupt(call, &session.record())).await;
                    if !call.current().can_be_continued() {
                        remove(&self.dir.frozen(&session.id, &call.id))?;
                    }
                }
            }
        }
        remove_all_but(&self.dir.inputs(), waiting.iter().map(|job| job.call.id.to_string()).collect())?;
        waiting.into_iter().for_each(|job| self.drive(job));
        Ok(())
    }

    /// Brings back the request of a command whose record is masked. Returns whether the call has its request.
    fn unmask(&self, call: &Call) -> bool {
        let path = self.dir.exact_request(&call.id);
        let exact = fs::read_to_string(&path).ok().and_then(|json| format::decode(&json).ok());
        exact.is_some_and(|exact| call.exact.set(exact).is_ok()) || !self.inputs_of(&call.current()).contains(&path)
    }

    /// A call that may have started is never started again.
    fn interrupt(&self, call: &mut ToolCall, session: &SessionRecord) {
        let started = call.started_at.is_some();
        if started && call.request.command().is_some() {
            let limit = self.profile(session).map(|profile| profile.limits).unwrap_or_default().output.0;
            let output = Stream::BOTH.map(|stream| salvage(&self.dir.output(&session.id, &call.id, stream), limit));
            call.result = Some(CommandResult { output, ..CommandResult::default() });
        }
        publishing::fail(
            call,
            Error { started, ..Reason::Interrupted.because("the daemon died before the call had finished") },
        );
    }
}

/// Removes what the daemon put in `dir` and no longer has a record of.
fn remove_all_but(dir: &Path, known: HashSet<String>) -> anyhow::Result<()> {
    for entry in fs::read_dir(dir)? {
        let path = entry?.path();
        let name = path.file_stem().and_then(|stem| stem.to_str());
        if name.is_some_and(|name| !known.contains(name) && name.parse::<Id>().is_ok()) {
            remove(&path)?;
        }
    }
    Ok(())
}
