//! Ends a call with the result of its rehearsal, in place of running its command.

use std::{fs, io::ErrorKind, sync::Arc};

use super::{Rehearsals, Rehearsed};
use crate::{model::*, resources::Work, supervisor::gate::admitted::Admission};

impl Rehearsals {
    /// An approved rehearsal's changes are kept. Those of a harmless one are thrown away.
    pub(in crate::supervisor::gate) async fn conclude(
        &self,
        mut admission: Admission,
        rehearsed: Arc<Rehearsed>,
    ) -> Result<()> {
        let (Some(outcome), Some(result)) = (rehearsed.report.outcome, rehearsed.report.result.clone()) else {
            return Err(Error::provider("the rehearsal has no result"));
        };
        let job = admission.job.clone();
        let session = &job.session;
        let mut workspace = Some(admission.take_workspace()?).filter(|_| !rehearsed.is_harmless);
        for (stream, part) in Stream::BOTH.into_iter().zip([RehearsalPart::Stdout, RehearsalPart::Stderr]) {
            match fs::rename(rehearsed.path_of(part), self.shared.dir.output(&session.id, &job.call.id, stream)) {
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(Error::provider(error)),
                _ => {}
            }
        }
        if let Some(workspace) = &mut workspace {
            let kept = self.keep_changes(&admission, &rehearsed).await;
            session.outdate_reviews();
            kept?;
            workspace.mark_approved();
            session.edit(|record| record.last_command_at = Timestamp::now());
        }

        job.call.output.take_over(result.output);
        admission.release_slot();
        let end = |call: &mut ToolCall| {
            call.rehearsal = Some(rehearsed.report.clone());
            call.result = Some(CommandResult { ended_jobs: session.take_untold_jobs(), is_rehearsed: true, ..result });
            call.finish(outcome);
        };
        admission.finish(end).await;
        // What is left of kept changes may hold further names of their files, so no command starts before it is gone.
        self.discard(&job).await;
        drop(workspace);
        admission.prune_output(false).await;
        Ok(())
    }

    async fn keep_changes(&self, admission: &Admission, rehearsed: &Rehearsed) -> Result<()> {
        let sandbox = rehearsed.sandbox.clone().filter(|_| rehearsed.has_written);
        let (Some(sandbox), Some(base)) = (sandbox, &admission.sandbox) else { return Ok(()) };
        let _allowance = base.allow_writes(0, drop)?;
        base.account.run(Work::Long, move || sandbox.keep_changes()).await?
    }
}
