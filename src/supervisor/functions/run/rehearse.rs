//! Runs a command in its rehearsal's sandbox.

use std::time::Duration;

use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;

use super::{ending::oversee, input_of, streams::Streams};
use crate::{
    model::*,
    resources::Work,
    sandbox::Process,
    supervisor::{gate::Rehearsing, sessions::Processes},
};

/// How long the rest of a pipeline has to end after the shell, before it counts as left running.
const STRAGGLING: Duration = Duration::from_millis(100);

pub async fn rehearse(rehearsing: Rehearsing<Command>) -> Result<(Outcome, CommandResult)> {
    let Rehearsing { request, shared, session, profile, sandbox: live, handle, allowed, logs } = rehearsing;
    let exec = live.exec_for(&profile, &request);
    let input = input_of(&request, &shared.dir.input(&handle.id), &session, &live, &profile.limits).await?;
    let prepared = live.sandbox.prepare_spawn(exec.as_root)?;
    let denials = live.egress.log_denials(prepared.group_id());
    let Process { group, stdout, stderr, mut status, .. } = live.sandbox.spawn(prepared, &exec, input)?;
    let began = Instant::now();

    let exited = CancellationToken::new();
    let mut streams = Streams::new(&session.account, [stdout, stderr], logs, false);
    let wait = async {
        let _exited = exited.drop_guard_ref();
        let ending = oversee(&handle, &group, &mut status, &exec, began + allowed, || ()).await;
        let wall_time = began.elapsed();
        (ending, wall_time, timeout(STRAGGLING, group.emptied(Duration::from_millis(1))).await.is_err())
    };
    let ((ending, wall_time, has_job), kept) = tokio::join!(wait, streams.keep_or_stop(&handle, &exited));

    let usage = group.usage();
    let mut left_running = Vec::new();
    if has_job {
        let processes = Processes { group: group.clone(), deadline: Timestamp::now() };
        left_running = session.account.run(Work::Short, move || processes.list()).await?;
        group.end(Duration::ZERO).await;
        // A job that forks and exits fast enough is never seen in a list.
        if left_running.is_empty() {
            return Err(Error::provider("it left a process running"));
        }
    }
    let ending = kept.and(ending)?;
    let mut result = CommandResult {
        exit: ending.exit(),
        output: streams.extents(),
        wall_time,
        cpu_time: usage.cpu_time,
        max_rss: ending.max_rss(),
        denials: denials.so_far(),
        left_running,
        ..CommandResult::default()
    };
    result.limits_hit = ending.limits_hit(&result, &usage, false);
    Ok((ending.outcome(&result)?, result))
}
