//! One rehearsal, from its record to its report.

use std::{pin::pin, sync::Arc, time::Duration};

use humantime::format_duration;

use super::{
    Rehearsals, Rehearsed,
    examine::{Examination, Findings},
    summary,
};
use crate::{
    config::Profile,
    model::*,
    policy::masking::mask,
    resources::Work,
    sandbox::file_clock,
    supervisor::{
        gate::{
            Function,
            call::{Call, Job},
            output::{OutputLog, Progress},
        },
        sessions::{CallHandle, LiveSandbox, Session},
        shared::Shared,
    },
};

/// Proof that this request may run in a throwaway sandbox, and that its record says so. Nothing in it reaches the session's.
pub struct Rehearsing<F> {
    pub request: F,
    pub shared: Arc<Shared>,
    pub session: Arc<Session>,
    pub profile: Profile,
    pub sandbox: Arc<LiveSandbox>,
    /// It has the call's id. Stopping it ends the rehearsal, and not the call.
    pub handle: Arc<CallHandle>,
    pub allowed: Duration,
    pub logs: [OutputLog; 2],
}

impl Rehearsals {
    /// An error means that no rehearsal began. One that fails later is incomplete, and says why.
    pub(super) async fn rehearse(
        &self,
        job @ Job { session, call }: &Job,
        asked_by: &str,
        may_pass: bool,
    ) -> Result<()> {
        self.discard(job).await;
        self.shared.check_in_service()?;
        let _slot = tokio::select! {
            why = overtaken(call) => return Err(why),
            slot = self.slots.take_for_rehearsal(job) => slot?,
        };
        let mut locked = self.reviews.lock(job).await?;
        self.verdicts.screen_job(job)?;
        let (Some(base), Some(workspace)) = (&locked.sandbox, &mut locked.workspace) else {
            return Err(Error::provider("a rehearsal needs a sandbox"));
        };
        let report = Rehearsal::begin(asked_by);
        let mut rehearsed = Rehearsed {
            base: Arc::downgrade(base),
            revision: workspace.revision(base).await?,
            stillness: base.sandbox.stillness(),
            sandbox: None,
            has_written: false,
            is_harmless: false,
            files: self.shared.dir.spool().join(&*report.id),
            report: report.clone(),
        };
        let begin = |record: &mut ToolCall| {
            record.decision.is_none().then_some(()).ok_or_else(decided)?;
            record.rehearsal = Some(report);
            Ok(())
        };
        self.calls.update(call, Box::new(begin)).await?;

        if let Err(error) = self.perform(job, base, &mut rehearsed, may_pass).await {
            rehearsed.report.gaps.push(format!("its rehearsal failed: {}", mask(&error.message)));
            rehearsed.report.changes = summary::unknown();
        }
        let is_complete = rehearsed.report.gaps.is_empty();
        rehearsed.report.state = if is_complete { RehearsalState::Complete } else { RehearsalState::Incomplete };
        // A harmless one is removed once its result is out. Of an incomplete one, only the output and the diff are of use.
        if let Some(sandbox) = rehearsed.sandbox.clone().filter(|_| !rehearsed.is_harmless) {
            let _ = session
                .account
                .run(Work::Long, move || if is_complete { sandbox.stop() } else { sandbox.remove() })
                .await;
        }
        *call.rehearsals.latest.lock() = Some(Arc::new(rehearsed));
        Ok(())
    }

    async fn perform(
        &self,
        job: &Job,
        base: &Arc<LiveSandbox>,
        rehearsed: &mut Rehearsed,
        may_pass: bool,
    ) -> Result<()> {
        let Job { session, call } = job;
        let rules = self.rules_for(&call.current());
        let profile = self.shared.profile(&session.record())?;
        let command = call.request.command().cloned().ok_or_else(|| Error::provider("it is no command"))?;
        let allowed = rules.timeout.min(command.timeout.unwrap_or(profile.limits.command_timeout));
        let lists_changes = command.list_changes;

        let handle = CallHandle::new(call.watch());
        let stopped = handle.clone();
        let allowance = base.allow_writes(0, move |refusal| stopped.stop(refusal))?;
        let began = file_clock();
        let sandbox = self.sessions.start_rehearsal(session, base).await?;
        let live = rehearsed.sandbox.insert(sandbox.clone()).live.clone();
        let count_files_in_memory = || live.with_files(|files| files.count_in_memory());
        let files_in_memory = count_files_in_memory().await?;

        let progress = Progress::new(None);
        let logs =
            [(Stream::Stdout, RehearsalPart::Stdout), (Stream::Stderr, RehearsalPart::Stderr)].map(|(stream, part)| {
                OutputLog::new(session, rehearsed.path_of(part), progress.clone(), stream, profile.limits.output.0)
            });
        let (shared, session) = (self.shared.clone(), session.clone());
        let rehearsing = Rehearsing {
            request: command,
            shared,
            session,
            profile,
            sandbox: live.clone(),
            handle: handle.clone(),
            allowed,
            logs,
        };
        let mut running = pin!(Command::rehearse(rehearsing));
        let (outcome, mut result) = tokio::select! {
            ended = &mut running => ended?,
            why = overtaken(call) => {
                handle.stop(why);
                running.await?
            }
        };

        let is_short_of_room =
            result.limits_hit.contains(&Limit::Disk) || allowance.is_some_and(|it| it.has_reached_ceiling());
        let is_alone = rehearsed.stillness.is_some() && rehearsed.stillness == base.sandbox.stillness();
        let has_left_files = !count_files_in_memory().await.is_ok_and(|count| count <= files_in_memory);
        let gaps = [
            (outcome == Outcome::TimedOut, &*format!("it did not end within {}", format_duration(allowed))),
            (!result.denials.is_empty() || live.sandbox.has_used_network(), "it tried the network"),
            (!result.left_running.is_empty(), "it left processes running"),
            (!is_alone, "the session has other processes"),
            (is_short_of_room, "the disk filled up"),
            (has_left_files, "it left files in /run or /dev/shm"),
        ];
        rehearsed.report.gaps =
            gaps.into_iter().filter(|(applies, _)| *applies).map(|(_, gap)| gap.to_owned()).collect();
        (rehearsed.report.outcome, rehearsed.report.result) = (Some(outcome), Some(result.clone()));

        let may_be_kept = rehearsed.report.gaps.is_empty();
        let diff = rehearsed.path_of(RehearsalPart::Diff);
        let examination = Examination { sandbox, began, discard: rules.discard, may_be_kept, may_pass, diff };
        let Findings { summary, count, list, gap, has_written, is_harmless } =
            base.turn_for_files().await?.run(move || examination.run()).await??;
        result.changes = lists_changes.then_some(list);
        (rehearsed.has_written, rehearsed.is_harmless) = (has_written, is_harmless);
        let report = &mut rehearsed.report;
        (report.result, report.changes, report.change_count) = (Some(result), summary, count);
        report.gaps.extend(gap);
        Ok(())
    }
}

/// Resolves once a rehearsal is of no more use: its call has been stopped or decided, or has expired.
async fn overtaken(call: &Call) -> Error {
    let mut record = call.watch();
    let expired = async {
        let Some(review) = call.current().review.clone() else { return std::future::pending().await };
        tokio::time::sleep(review.expires_at.remaining()).await;
        review.expired()
    };
    tokio::select! {
        why = call.stopped() => why,
        why = expired => why,
        _ = async { record.wait_for(|it| it.decision.is_some()).await.map(drop) } => decided(),
    }
}

fn decided() -> Error {
    Reason::AlreadyDecided.because("the call has been decided")
}
