//! Calls across time: picking up those that the last daemon left, and removing old ones.

use std::{path::PathBuf, sync::Arc};

use super::{
    Gate,
    call::{Call, Job},
    function::function_of,
    inputs,
    output::salvage,
    states,
};
use crate::{
    model::*,
    resources::{blocking, remove},
    supervisor::{sessions::Session, shared::remove_all_but},
};

impl Gate {
    /// Pending and approved calls go on. Every other unfinished call ends, however the last daemon did.
    pub(in crate::supervisor) async fn recover(self: &Arc<Self>) -> anyhow::Result<()> {
        self.calls.end_jobs_of(self.shared.store.node(), "the daemon died").await?;
        let mut waiting = Vec::new();
        for record in self.shared.store.unfinished_calls(self.shared.store.node()).await? {
            let session = match self.sessions.find(&record.key).await {
                Ok(session) => session,
                Err(error) if error.recoverable() => return Err(error.into()),
                Err(gone) => {
                    let cancel = |call: &mut ToolCall| call.fail(Reason::Cancelled.because(gone));
                    self.calls.finish_stored(record, cancel).await?;
                    continue;
                }
            };
            match record.survives_restart().then(|| inputs::exact_request(&self.shared.dir, &record)).flatten() {
                Some(request) => {
                    let takes_slot = function_of(&request).needs().is_work();
                    waiting.push(Job { session, call: Call::new(record, request, takes_slot) });
                }
                None => self.interrupt(&session, record).await?,
            }
        }
        remove_all_but(&self.shared.dir.inputs(), waiting.iter().map(|job| job.call.id.to_string()).collect())?;
        waiting.into_iter().for_each(|job| self.drive(job));
        Ok(())
    }

    /// The files outside a session's folder that its unfinished calls hold.
    pub(in crate::supervisor) fn inputs_of(&self, session: &Session) -> Vec<PathBuf> {
        let all = session.calls().into_iter().flat_map(|call| inputs::all_of(&self.shared.dir, &call.current()));
        all.filter(|path| path.starts_with(self.shared.dir.inputs())).collect()
    }

    /// Removes the calls that finished before `time`, with their inputs and output.
    pub(in crate::supervisor) async fn expire_calls(&self, time: Timestamp) -> Result<()> {
        for call in self.shared.store.expire_calls(time).await? {
            let outputs = Stream::BOTH.map(|stream| self.shared.dir.output(&call.session_id, &call.id, stream));
            let inputs = inputs::all_of(&self.shared.dir, &call);
            let account = self.calls.account_of(&call);
            blocking(move || inputs.iter().chain(&outputs).try_for_each(|path| account.remove(path))).await??;
        }
        Ok(())
    }

    /// Ends a call that was cut short, and keeps what can be trusted of its output.
    async fn interrupt(&self, session: &Session, record: ToolCall) -> anyhow::Result<()> {
        let end = |call: &mut ToolCall| {
            if call.started_at.is_some() && call.request.command().is_some() {
                let limit =
                    self.shared.profile(&session.record()).map(|profile| profile.limits).unwrap_or_default().output.0;
                let output =
                    Stream::BOTH.map(|stream| salvage(&self.shared.dir.output(&session.id, &call.id, stream), limit));
                call.result = Some(CommandResult { output, ..CommandResult::default() });
            }
            states::interrupt(call);
        };
        let call = self.calls.finish_stored(record, end).await?;
        if !call.can_be_continued() {
            remove(&self.shared.dir.frozen(&session.id, &call.id))?;
        }
        Ok(())
    }
}
