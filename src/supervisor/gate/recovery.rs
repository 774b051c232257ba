//! Calls across time: picking up those that the last daemon left, and removing old ones.

use std::sync::Arc;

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
    supervisor::{
        sessions::Session,
        shared::{remove, remove_all_but},
    },
};

impl Gate {
    /// Pending and approved calls go on. Every other unfinished call ends, however the last daemon did.
    pub(in crate::supervisor) async fn recover(self: &Arc<Self>) -> anyhow::Result<()> {
        let mut waiting = Vec::new();
        for record in self.shared.store.unfinished_calls(self.shared.store.node()).await? {
            let session = match self.sessions.find(&record.key).await {
                Ok(session) => session,
                Err(error) if error.recoverable() => return Err(error.into()),
                Err(gone) => {
                    let cancel = |call: &mut ToolCall| call.fail(Reason::Cancelled.because(gone));
                    self.calls.finish(&Call::stored(record), Box::new(cancel)).await;
                    continue;
                }
            };
            match record.survives_restart().then(|| inputs::exact_request(&self.shared.dir, &record)).flatten() {
                Some(request) => {
                    let takes_slot = function_of(&request).needs().is_work();
                    waiting.push(Job { session, call: Call::new(record, request, takes_slot) });
                }
                None => self.interrupt(&session, &Call::stored(record)).await?,
            }
        }
        remove_all_but(&self.shared.dir.inputs(), waiting.iter().map(|job| job.call.id.to_string()).collect())?;
        waiting.into_iter().for_each(|job| self.drive(job));
        Ok(())
    }

    /// Removes the calls that finished before `time`, with their inputs and output.
    pub(in crate::supervisor) async fn expire_calls(&self, time: Timestamp) -> Result<()> {
        for call in self.shared.store.expire_calls(time).await? {
            let outputs = Stream::BOTH.map(|stream| self.shared.dir.output(&call.session_id, &call.id, stream));
            inputs::all_of(&self.shared.dir, &call).iter().chain(&outputs).try_for_each(|path| remove(path))?;
        }
        Ok(())
    }

    /// Ends a call that was cut short, and keeps what can be trusted of its output.
    async fn interrupt(&self, session: &Session, call: &Call) -> anyhow::Result<()> {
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
        self.calls.finish(call, Box::new(end)).await;
        if !call.current().can_be_continued() {
            remove(&self.shared.dir.frozen(&session.id, &call.id))?;
        }
        Ok(())
    }
}
