//! Runs a command to its end, and then watches over what it left running.

use std::{io::Write, os::fd::OwnedFd, sync::Arc, time::Duration};

use bytes::Bytes;
use futures::Stream as AsyncStream;
use tokio::{
    net::unix::pipe::Receiver,
    task::spawn_blocking,
    time::{Instant, sleep_until, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{
    Event, Supervisor, Target,
    call::Call,
    environment::exec_for,
    gate::{Admitted, Job, Submission},
    guard,
    interactive::{Controls, resize},
    output,
    review::MAX_PROCESSES,
    session::Live,
    workspace::Workspace,
};
use crate::{
    model::*,
    policy::credentials,
    sandbox::{Ended, Exec, Group, Input, Process, Status, Usage},
};

/// Between SIGTERM and SIGKILL.
const GRACE: Duration = Duration::from_secs(2);

/// Why a command was ended before it ended by itself.
enum Cut {
    Timeout,
    Stopped(Error),
}

struct Ending {
    /// Absent if the sandbox died.
    ended: Option<Ended>,
    cut: Option<Cut>,
    /// As of the cut, since killing a group refuses its forks too.
    refused_forks: Option<u64>,
}

impl Supervisor {
    /// Streams the call's states, and its output from `offsets` on.
    pub async fn run_command(
        self: &Arc<Self>,
        target: Target,
        mut command: Command,
        stdin: Option<Bytes>,
        offsets: [u64; 2],
    ) -> Result<impl AsyncStream<Item = Result<Event>> + use<>> {
        let session = self.session_for(&target.caller, &target.key).await?;
        let (mut input, mut found) = (None, None);
        if let Some(bytes) = stdin {
            let spool = self.dir.spool();
            let write = move || {
                let mut file = tempfile::NamedTempFile::new_in(spool)?;
                file.write_all(&bytes)?;
                let stdin = Stdin::Bytes { size: bytes.len() as u64, sha256: Digest::of(&bytes) };
                std::io::Result::Ok((stdin, Some(file.into_temp_path()), credentials::find(&bytes)))
            };
            (command.stdin, input, found) = spawn_blocking(write).await?.map_err(Error::provider)?;
        }
        command.check()?;
        let credentials = found.map(|found| guard::at(found, "stdin")).into_iter().collect();
        let submission = Submission { input, credentials, ..Submission::new(target, Request::RunCommand(command)) };
        Ok(self.follow(self.submit(&session, submission).await?, offsets))
    }

    pub(super) async fn run(&self, job: &Job, admitted: Admitted, command: &Command) -> Result<()> {
        let Job { session, call } = job;
        let (live, Admitted { mut workspace, slot, berth, .. }) = (admitted.live()?, admitted);
        let profile = self.profile(&session.record())?;
        if command.as_root && !session.record().writable_root {
            return Err(Error::invalid("this sandbox started before its root was made writable; reset the workspace"));
        }
        let (exec, limits) = (exec_for(&live, &profile, command), profile.limits);
        let input = self.input_of(job, &live, command, &limits).await?;
        let before = if command.list_changes { live.with_files(|files| files.snapshot()).await.ok() } else { None };

        let (denials, berth) = (live.egress.log_denials(), berth.map_or_else(|| live.sandbox.prepare_spawn(), Ok)?);
        let Process { group, stdin, mut stdout, mut stderr, mut status } = live.sandbox.spawn(berth, &exec, input)?;
        let (began, allowed) = (Instant::now(), command.timeout.unwrap_or(limits.command_timeout));
        let deadline = Timestamp::now() + allowed;
        *call.processes.lock() = Some((group.clone(), deadline));
        let is_approved = call.current().decision.is_some();
        let approved_position = workspace.as_mut().filter(|_| is_approved).map(Workspace::approve);
        session.edit(|record| {
            record.last_command_at = Timestamp::now();
            record.approved_position = approved_position.unwrap_or(record.approved_position);
        });

        let exited = CancellationToken::new();
        let keep = |pipe, stream| {
            let path = self.dir.output(&session.id, &call.id, stream);
            output::keep(pipe, output::Writer::new(path, call, stream, limits.output.0), &exited, exec.on_terminal)
        };
        let oversee = async {
            let _exited = exited.drop_guard_ref();
            let controls = Controls::new(session, &group, stdin, exec.on_terminal, &exited);
            // A command that is stopped before it has started keeps writes out until it is gone.
            let mut workspace = Some(workspace);
            let on_start = || {
                workspace = None;
                call.controls.send_replace(Some(controls));
            };
            let ending = oversee(call, &group, &mut status, &exec, began + allowed, on_start).await;
            drop(workspace);
            session.edit(|record| record.last_command_at = Timestamp::now());
            (ending, began.elapsed())
        };
        let ((ending, wall_time), kept_out, kept_err) =
            tokio::join!(oversee, keep(&mut stdout, Stream::Stdout), keep(&mut stderr, Stream::Stderr));
        drop(slot);
        let Ending { ended, cut, refused_forks } = ending?;

        let (mut usage, output) = (group.usage(), *call.output.borrow());
        usage.refused_forks = refused_forks.unwrap_or(usage.refused_forks);
        let mut result = CommandResult {
            exit: ended.as_ref().map(|ended| ended.exit),
            output,
            wall_time,
            cpu_time: usage.cpu_time,
            max_rss: ended.as_ref().map_or(0, |ended| ended.max_rss),
            limits_hit: Vec::new(),
            denials: denials.take(),
            left_running: left_running(&group, deadline).await?,
            changes: if command.list_changes { Some(changes(&live, before).await) } else { None },
        };
        result.limits_hit = limits_hit(&result, &usage, ended.as_ref(), cut.as_ref());
        let outcome = kept_out.and(kept_err).and_then(|()| outcome(&result, cut));
        let recording = async {
            self.finish(call, |call| {
                call.result = Some(result);
                match outcome {
                    Ok(outcome) => call.finish(outcome),
                    Err(error) => call.fail(error.after_start()),
                }
            })
            .await;
            session.files_changed.send_replace(());
            self.prune_output(session, output).await;
        };
        let watching = async {
            if !group.is_empty() {
                outlast(call, &group, began + allowed, [stdout, stderr]).await;
                session.files_changed.send_replace(());
            }
        };
        // Together, so that background jobs keep their deadline while the store is down.
        tokio::join!(biased; recording, watching);
        Ok(())
    }

    async fn input_of(&self, job: &Job, live: &Arc<Live>, command: &Command, limits: &Limits) -> Result<Input> {
        let (size, sha256) = match command.stdin {
            Stdin::Null | Stdin::File(_) => return Ok(Input::None),
            Stdin::Open => return Ok(Input::Pipe),
            Stdin::Terminal(size) => {
                let sides = live.with_files(|files| files.terminal()).await?;
                return resize(&sides[0], size).map(|()| Input::Terminal(sides));
            }
            Stdin::Bytes { size, sha256 } => (size, sha256),
        };
        let bytes = tokio::fs::read(self.dir.input(&job.call.id)).await.map_err(Error::provider)?;
        if Digest::of(&bytes) != sha256 {
            return Err(Error::provider("the stored stdin is damaged"));
        }
        job.session.spend_in(size, limits)?;
        Ok(Input::Bytes(bytes))
    }
}

/// Waits for the first process to end, and ends the whole command if it is stopped or late first.
/// `on_start` is called once the program has been executed.
async fn oversee(
    call: &Call,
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
    // Again until init reports, since a command that has only just been ordered is not yet in its group.
    loop {
        group.end(GRACE).await;
        if let Ok(ended) = timeout(Duration::from_millis(100), status.ended()).await {
            return Ok(Ending { ended, cut: Some(cut), refused_forks });
        }
    }
}

/// Lets background jobs run until the command's deadline, with their output drained.
async fn outlast(call: &Call, group: &Arc<Group>, deadline: Instant, [mut stdout, mut stderr]: [Receiver; 2]) {
    let watch = async {
        let _ = call.unless_stopped(tokio::time::timeout_at(deadline, group.emptied(Duration::from_millis(500)))).await;
        group.end(GRACE).await;
    };
    let drain = async {
        let (mut out, mut err) = (tokio::io::sink(), tokio::io::sink());
        let _ = tokio::join!(tokio::io::copy(&mut stdout, &mut out), tokio::io::copy(&mut stderr, &mut err));
        std::future::pending().await
    };
    tokio::select! {
        () = watch => {}
        () = drain => {}
    }
}

async fn left_running(group: &Arc<Group>, deadline: Timestamp) -> Result<Vec<ProcessInfo>> {
    if group.is_empty() {
        return Ok(Vec::new());
    }
    let group = group.clone();
    Ok(spawn_blocking(move || group.processes(MAX_PROCESSES, deadline)).await?)
}

async fn changes(live: &Arc<Live>, before: Option<OwnedFd>) -> Changes {
    let compared = async {
        live.with_files({
            let before = before?;
            move |files| files.changes_since(&before)
        })
        .await
        .ok()
    };
    compared.await.unwrap_or(Changes { incomplete: true, ..Changes::default() })
}

fn limits_hit(result: &CommandResult, usage: &Usage, ended: Option<&Ended>, cut: Option<&Cut>) -> Vec<Limit> {
    let limits = [
        (Limit::Timeout, matches!(cut, Some(Cut::Timeout))),
        (Limit::Memory, usage.oom_kills > 0),
        // A brief burst is throttled too, and nobody notices.
        (Limit::Cpu, usage.throttled > (result.wall_time / 10).max(Duration::from_millis(50))),
        (Limit::Processes, usage.refused_forks > 0),
        (Limit::Disk, ended.is_some_and(|ended| ended.disk_full)),
        (Limit::Output, result.output.iter().any(|stream| stream.truncated())),
        (Limit::Connections, result.denials.iter().any(|denial| denial.reason == DenialReason::TooManyConnections)),
    ];
    limits.into_iter().filter_map(|(limit, hit)| hit.then_some(limit)).collect()
}

fn outcome(result: &CommandResult, cut: Option<Cut>) -> Result<Outcome> {
    const KILLED: [Exit; 2] = [Exit::Signal(libc::SIGKILL), Exit::Code(128 + libc::SIGKILL)];
    match (cut, result.exit) {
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
