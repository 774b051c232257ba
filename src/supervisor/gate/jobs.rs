//! What outlasts a call's end: the background job of a command, until its record says how that ended too.

use std::sync::Arc;

use super::{
    call::{Call, Job},
    calls::Calls,
    output::salvage_with_job,
};
use crate::{
    model::*,
    supervisor::access::{Authorized, rights},
};

const SUMMARY_BYTES: usize = 200;

/// A call that a drain waits for.
pub struct AtWork {
    pub call: Arc<ToolCall>,
    pub summary: String,
    /// When its processes will be killed. It is absent until it has any.
    pub deadline: Option<Timestamp>,
}

impl Calls {
    /// The commands and tool calls that are queued or running, or have left processes running, oldest first.
    pub fn at_work(&self, _: &Authorized<rights::Drain>) -> Vec<AtWork> {
        let is_at_work = |call: &&Arc<Call>| call.takes_slot && call.current().state != CallState::Pending;
        let mut calls: Vec<_> = self.active.lock().values().filter(is_at_work).cloned().collect();
        calls.sort_by(|a, b| a.id.cmp(&b.id));
        let describe = |call: Arc<Call>| AtWork {
            call: call.current(),
            summary: (self.summarize)(&call.current(), SUMMARY_BYTES),
            deadline: call.processes().map(|processes| processes.deadline),
        };
        calls.into_iter().map(describe).collect()
    }

    /// Amends a finished command's record with what has been denied to its job. If the store fails, a later amendment
    /// makes up for it.
    pub(super) async fn note_denials(&self, Job { call, .. }: &Job, denials: Vec<Denial>) {
        let _writing = call.writing.lock().await;
        if call.current().result.as_ref().is_some_and(|result| result.denials != denials) {
            let record = with_denials(&call.current(), denials);
            if self.shared.store.amend_for_job(&record).await.is_ok() {
                call.record.send_replace(record.into());
            }
        }
    }

    /// Amends a finished command's record, now that everything that it left running has ended.
    pub(super) async fn end_job(&self, Job { call, .. }: &Job, outcome: Outcome, cause: &str, denials: Vec<Denial>) {
        let writing = call.writing.lock().await;
        let mut record = with_denials(&call.current(), denials);
        record.end_background(outcome, cause, call.output.extents());
        let record = Arc::new(record);
        self.tell_session(&record);
        let stored = self.shared.store.amend_for_job(&record).await;
        call.record.send_replace(record.clone());
        drop(writing);
        // If the daemon stops first, the next start ends the job as interrupted.
        self.keep_saving(&call.id, stored, || self.shared.store.amend_for_job(&record)).await;
    }

    /// Ends the jobs that a daemon had running when it died.
    pub(super) async fn end_jobs_of(&self, node: &str, cause: &str) -> Result<()> {
        for stored in self.shared.store.calls_with_running_jobs(node).await? {
            let Some(result) = &stored.result else { continue };
            let output = Stream::BOTH.map(|stream| {
                let path = self.shared.dir.output(&stored.session_id, &stored.id, stream);
                salvage_with_job(&path, result.output[stream as usize])
            });
            let mut record = stored.next_revision();
            record.end_background(Outcome::Interrupted, cause, output);
            self.tell_session(&record);
            self.shared.store.amend_for_job(&record).await?;
        }
        Ok(())
    }

    /// A session that is not in memory finds the job in the store when it is loaded.
    fn tell_session(&self, record: &ToolCall) {
        let session = self.sessions.loaded(&record.key).filter(|session| session.id == record.session_id);
        if let Some((session, job)) = session.zip(record.ended_job()) {
            session.note_ended_job(job.clone());
        }
    }
}

fn with_denials(call: &ToolCall, denials: Vec<Denial>) -> ToolCall {
    let mut record = call.next_revision();
    if let Some(result) = &mut record.result {
        result.denials = denials;
    }
    record
}
