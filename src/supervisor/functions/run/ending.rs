//! How a command ends: by itself, at its deadline, or because its call is stopped.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep_until, timeout, timeout_at};

use crate::{
    model::*,
    sandbox::{Ended, Exec, Group, Sandbox, Status, Usage},
    supervisor::sessions::CallHandle,
};

/// The time between SIGTERM and SIGKILL.
const GRACE: Duration = Duration::from_secs(2);
const JOB_POLL: Duration = Duration::from_millis(500);

/// Why a command was ended before it ended by itself.
enum Cut {
    Timeout,
    Stopped(Error),
}

pub struct Ending {
    /// Absent if the sandbox died.
    ended: Option<Ended>,
    cut: Option<Cut>,
    /// How many forks were refused before the command was killed. Killing a group refuses its forks too.
    refused_forks: Option<u64>,
}

/// Waits for the first process to end, and ends the whole command if it is stopped or late first.
/// `on_start` is called once the program has been executed.
pub async fn oversee(
    call: &CallHandle,
    group: &Arc<Group>,
    status: &mut Status,
    exec: &Exec,
    deadline: Instant,
    on_start: impl FnOnce(),
) -> Result<Ending> {
    let by_itself = async {
        let started = status.started(exec).await;
        on_start();
        let ended = status.ended().await;
        started.map(|()| ended)
    };
    let cut = tokio::select! {
        biased;
        why = call.stopped() => Cut::Stopped(why),
        ended = by_itself => return Ok(Ending { ended: ended?, cut: None, refused_forks: None }),
        () = sleep_until(deadline) => Cut::Timeout,
    };
    let refused_forks = Some(group.usage().refused_forks);
    // This is repeated until init reports, since a command that has only just been ordered is not yet in its group.
    loop {
        group.end(GRACE).await;
        if let Ok(ended) = timeout(Duration::from_millis(100), status.ended()).await {
            return Ok(Ending { ended, cut: Some(cut), refused_forks });
        }
    }
}

/// Lets a background job run until the command's deadline. Returns how it ended, and why.
pub async fn outlast(call: &CallHandle, sandbox: &Sandbox, group: &Arc<Group>, deadline: Instant) -> (Outcome, String) {
    let oom_kills = group.usage().oom_kills;
    let waited = call.unless_stopped(timeout_at(deadline, group.emptied(JOB_POLL))).await;
    group.end(GRACE).await;
    match waited {
        Err(why) => (Outcome::of_error(&why), why.message),
        Ok(Err(_)) => (Outcome::TimedOut, "the timeout of the command that started it was reached".into()),
        Ok(Ok(())) if !sandbox.is_alive() => (Outcome::Interrupted, "the sandbox died".into()),
        Ok(Ok(())) if group.usage().oom_kills > oom_kills => (Outcome::OutOfMemory, "it ran out of memory".into()),
        Ok(Ok(())) => (Outcome::Exited, "it ended by itself".into()),
    }
}

/// The error of a command that is stopped because the state disk has no room for it. Sending it again would not help.
pub fn out_of_room(refusal: Error) -> Error {
    Error { reason: Reason::DiskLimit, retry_after: None, ..refusal }
}

impl Ending {
    pub fn exit(&self) -> Option<Exit> {
        self.ended.as_ref().map(|ended| ended.exit)
    }

    pub fn max_rss(&self) -> u64 {
        self.ended.as_ref().map_or(0, |ended| ended.max_rss)
    }

    pub fn limits_hit(&self, result: &CommandResult, usage: &Usage, is_out_of_room: bool) -> Vec<Limit> {
        let limits = [
            (Limit::Timeout, matches!(self.cut, Some(Cut::Timeout))),
            (Limit::Memory, usage.oom_kills > 0 || usage.refused_buffers > 0),
            // Brief bursts are throttled too, so only noticeable throttling counts as hitting the limit.
            (Limit::Cpu, usage.throttled > (result.wall_time / 10).max(Duration::from_millis(50))),
            (Limit::Processes, self.refused_forks.unwrap_or(usage.refused_forks) > 0),
            (Limit::Disk, self.ended.as_ref().is_some_and(|ended| ended.disk_full)),
            (Limit::Output, result.output.iter().any(|stream| stream.truncated())),
            (Limit::Connections, result.denials.iter().any(|denial| denial.reason == DenialReason::TooManyConnections)),
            (Limit::Storage, is_out_of_room),
        ];
        limits.into_iter().filter_map(|(limit, hit)| hit.then_some(limit)).collect()
    }

    pub fn outcome(self, result: &CommandResult) -> Result<Outcome> {
        const KILLED: [Exit; 2] = [Exit::Signal(libc::SIGKILL), Exit::Code(128 + libc::SIGKILL)];
        match (self.cut, result.exit) {
            (Some(Cut::Stopped(why)), _) => Err(why),
            (Some(Cut::Timeout), _) => Ok(Outcome::TimedOut),
            (None, None) => Err(Reason::Interrupted.because("the sandbox died while the command was running")),
            (None, Some(exit)) if KILLED.contains(&exit) && result.limits_hit.contains(&Limit::Memory) => {
                Ok(Outcome::OutOfMemory)
            }
            (None, Some(Exit::Signal(_))) => Ok(Outcome::Signaled),
            (None, Some(Exit::Code(_))) => Ok(Outcome::Exited),
        }
    }
}
