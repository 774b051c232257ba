//! The functions `run_command` and `run_interactive`: runs a command to its end, and then watches over what it left
//! running.

mod ending;
mod interactive;
mod rehearse;
mod streams;

use std::{io::Write, os::fd::OwnedFd, path::Path, sync::Arc, time::Duration};

use bytes::Bytes;
use ending::{out_of_room, outlast, oversee};
use futures::Stream as AsyncStream;
use interactive::{Controls, resize};
pub use interactive::{resize_terminal, signal_command, write_stdin};
use streams::Streams;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::{
    egress::DenialLog,
    model::*,
    policy::{credentials, guard::Field},
    resources::{Allowance, Work},
    sandbox::{Group, Input, Process},
    supervisor::{
        access::rights,
        gate::{
            Admission, Admitted, Binds, Event, Function, Gate, Needs, Rehearsing, Spooled, Submission, Target,
            findings_for,
        },
        sessions::{LiveSandbox, OpenHosts, Processes, Session},
    },
};

const LONGEST_PAUSE_OF_DENIALS: Duration = Duration::from_mins(1);

/// What a command's background job takes over of its network.
struct JobNetwork {
    denials: DenialLog,
    hosts: Option<OpenHosts>,
}

/// Streams the call's states, and its output from `offsets` on.
pub async fn run_command(
    gate: &Arc<Gate>,
    target: Target<rights::RunCommand>,
    command: Command,
    stdin: Option<Bytes>,
    offsets: [u64; 2],
) -> Result<impl AsyncStream<Item = Result<Event>> + use<>> {
    let mut submission = gate.begin(target, command).await?;
    if let Some(bytes) = stdin {
        attach_stdin(&mut submission, bytes).await?;
    }
    submission.request.check()?;
    Ok(submission.submit().await?.follow(offsets))
}

impl Function for Command {
    type Right = rights::RunCommand;

    fn needs(&self) -> Needs<'_> {
        Needs::Process
    }

    fn binds(&self) -> Binds<'_> {
        Binds::Workspace(self)
    }

    fn fields(&mut self) -> Vec<Field<'_>> {
        vec![Field::Command(self)]
    }

    fn summary(&self, _: &ToolCall) -> String {
        self.program.line()
    }

    fn subject(&self) -> Option<&str> {
        None
    }

    fn arguments(&self) -> Vec<(&'static str, String)> {
        Vec::new()
    }

    fn timeout(&self) -> Option<Duration> {
        self.timeout
    }

    async fn rehearse(rehearsing: Rehearsing<Self>) -> Result<(Outcome, CommandResult)> {
        rehearse::rehearse(rehearsing).await
    }

    async fn act(mut call: Admitted<Self>) -> Result<()> {
        let outcome = run(&mut call).await;
        // The controls hold the command's cgroup and its stdin.
        call.withdraw_handover();
        outcome
    }
}

/// Keeps the bytes in a file. The request gets only their size and digest.
async fn attach_stdin(submission: &mut Submission<Command>, bytes: Bytes) -> Result<()> {
    let spool = submission.shared().dir.spool();
    let account = submission.session().account.clone();
    let mut room = account.reserve_or_overdraw(bytes.len() as u64, bytes.len() as u64)?;
    let write = move || {
        let mut file = tempfile::NamedTempFile::new_in(spool)?;
        file.write_all(&bytes)?;
        room.mark_written();
        let stdin = Stdin::Bytes { size: bytes.len() as u64, sha256: Digest::of(&bytes) };
        std::io::Result::Ok((stdin, Spooled { path: file.into_temp_path(), room }, credentials::find_all(&bytes)))
    };
    let (stdin, input, found) = account.run(Work::Short, write).await?.map_err(Error::provider)?;
    submission.request.stdin = stdin;
    submission.attachments.input = Some(input);
    let mut findings = findings_for(submission.shared(), &submission.session().key.org);
    findings.add_text(found, "stdin");
    submission.attachments.findings = Some(findings);
    Ok(())
}

async fn run(call: &mut Admitted<Command>) -> Result<()> {
    let live = call.sandbox_for_process()?;
    let session = call.session().clone();
    let profile = call.profile()?;
    if call.request.as_root && !session.record().writable_root {
        return Err(Error::invalid("this sandbox started before its root was made writable; reset the workspace"));
    }
    let exec = live.exec_for(&profile, &call.request);
    let limits = profile.limits;
    let input = input_of(&call.request, &call.shared().dir.input(&call.handle().id), &session, &live, &limits).await?;
    let files_before =
        if call.request.list_changes { live.with_files(|files| files.snapshot()).await.ok() } else { None };

    // Start it.
    let mut workspace = call.take_workspace()?;
    let prepared = call.take_prepared_spawn()?;
    let denials = live.egress.log_denials(prepared.group_id());
    let hosts = call.open_hosts();
    let handle = call.handle().clone();
    let allowance = live.allow_writes(0, move |refusal| handle.stop(out_of_room(refusal)))?;
    let Process { group, stdin, stdout, stderr, mut status } = live.sandbox.spawn(prepared, &exec, input)?;
    let began = Instant::now();
    let allowed = call.request.timeout.unwrap_or(limits.command_timeout);
    let processes = Processes { group: group.clone(), deadline: Timestamp::now() + allowed };
    call.handle().set_processes(Some(processes.clone()));
    if call.handle().current().decision.is_some() {
        workspace.mark_approved();
    }
    session.edit(|record| record.last_command_at = Timestamp::now());

    // Keep its output until its first process ends.
    let exited = CancellationToken::new();
    let logs = Stream::BOTH.map(|stream| call.output_log(stream, limits.output.0));
    let mut streams = Streams::new(&session.account, [stdout, stderr], logs, exec.on_terminal);
    let wait = async {
        let _exited = exited.drop_guard_ref();
        let controls = Controls::new(call, &group, stdin, exec.on_terminal, &exited);
        // A command that is stopped before it has started keeps writes out until it is gone.
        let mut workspace = Some(workspace);
        let on_start = || {
            workspace = None;
            call.hand_over(controls);
        };
        // The caller's time limit ends the command, and not a job that the command has left running.
        let awaited = call.handle().current().deadline.map_or(allowed, |deadline| allowed.min(deadline.remaining()));
        let ending = oversee(call.handle(), &group, &mut status, &exec, began + awaited, on_start).await;
        drop(workspace);
        session.edit(|record| record.last_command_at = Timestamp::now());
        (ending, began.elapsed())
    };
    let ((ending, wall_time), kept) = tokio::join!(wait, streams.keep_or_stop(call.handle(), &exited));
    call.release_slot();
    let ending = ending?;

    // Say what it did.
    let usage = group.usage();
    let has_job = !group.is_empty();
    let network = JobNetwork { denials, hosts: hosts.filter(|_| has_job) };
    let list = move || processes.list();
    let left_running = if has_job { session.account.run(Work::Short, list).await? } else { Vec::new() };
    let mut result = CommandResult {
        exit: ending.exit(),
        output: call.finish_output(),
        wall_time,
        cpu_time: usage.cpu_time,
        max_rss: ending.max_rss(),
        limits_hit: Vec::new(),
        denials: network.denials.so_far(),
        left_running,
        changes: if call.request.list_changes { Some(changes_since(&live, files_before).await) } else { None },
        background: None,
        ended_jobs: session.take_untold_jobs(),
        is_rehearsed: false,
    };
    let was_stopped_for_room = call.handle().why_stopped().is_some_and(|why| why.is_about_storage());
    let is_out_of_room = was_stopped_for_room || allowance.as_ref().is_some_and(Allowance::has_reached_ceiling);
    result.limits_hit = ending.limits_hit(&result, &usage, is_out_of_room);
    let outcome = kept.as_ref().map_err(Error::clone).and_then(|()| ending.outcome(&result));
    let recording = async {
        let end = |record: &mut ToolCall| {
            record.result = Some(result);
            match outcome {
                Ok(outcome) => record.finish(outcome),
                Err(error) => record.fail(error.after_start()),
            }
        };
        call.finish(end).await;
        session.outdate_reviews();
        // The reply goes out before anything is cleared away.
        tokio::task::yield_now().await;
        call.prune_output(kept.is_err_and(|error| error.is_about_storage())).await;
    };
    // A job may have written something, and ended, since the command's own output was taken.
    if has_job || (streams.have_more() && call.handle().why_stopped().is_none()) {
        follow_job(call, &live, &group, streams, network, began + allowed, recording).await;
    } else {
        recording.await;
    }
    Ok(())
}

/// Watches over what a command has left running, and keeps its output. `recording` stores the command's own end. It
/// runs meanwhile, so that the job keeps its deadline while the store is down.
async fn follow_job(
    call: &Admission,
    live: &LiveSandbox,
    group: &Arc<Group>,
    mut streams: Streams,
    JobNetwork { denials, hosts }: JobNetwork,
    deadline: Instant,
    recording: impl Future<Output = ()>,
) {
    group.close_files();
    let ended = CancellationToken::new();
    let watching = async {
        let _ended = ended.drop_guard_ref();
        let _open_meanwhile = hosts;
        outlast(call.handle(), &live.sandbox, group, deadline).await
    };
    let recording = async {
        recording.await;
        record_denials(call, &denials, &ended).await;
    };
    // A job that finds no room loses its output and goes on, since a server's log line is no reason to kill it.
    let ((), (outcome, mut cause), kept) = tokio::join!(biased; recording, watching, streams.keep(&ended, |_| ()));
    if let Err(error) = kept {
        cause = format!("{cause}; the end of its output was not kept, since {}", error.message);
    }
    call.end_background(outcome, &cause, denials.so_far()).await;
    call.session().outdate_reviews();
    call.prune_output(false).await;
}

/// Keeps the record up with a job's denials until it has `ended`. The pauses grow, so that a flood costs few writes.
async fn record_denials(call: &Admission, denials: &DenialLog, ended: &CancellationToken) {
    let mut pause = Duration::from_millis(100);
    while ended.run_until_cancelled(denials.changed()).await.is_some() {
        call.note_denials(denials.so_far()).await;
        ended.run_until_cancelled(tokio::time::sleep(pause)).await;
        pause = LONGEST_PAUSE_OF_DENIALS.min(2 * pause);
    }
}

/// `stored` is where the bytes that came with the command lie.
async fn input_of(
    command: &Command,
    stored: &Path,
    session: &Session,
    live: &Arc<LiveSandbox>,
    limits: &Limits,
) -> Result<Input> {
    match command.stdin {
        Stdin::Null | Stdin::File(_) => Ok(Input::None),
        Stdin::Open => Ok(Input::Pipe),
        Stdin::Terminal(size) => {
            let sides = live.with_files(|files| files.terminal()).await?;
            resize(&sides[0], size).map(|()| Input::Terminal(sides))
        }
        Stdin::Bytes { size, sha256 } => {
            let bytes = tokio::fs::read(stored).await.map_err(Error::provider)?;
            if Digest::of(&bytes) != sha256 {
                return Err(Error::provider("the stored stdin is damaged"));
            }
            session.spend_in(size, limits)?;
            Ok(Input::Bytes(bytes))
        }
    }
}

/// `snapshot` is absent if it could not be taken. The list then says that it is incomplete.
async fn changes_since(live: &Arc<LiveSandbox>, snapshot: Option<OwnedFd>) -> Changes {
    let unknown = || Changes { incomplete: true, ..Changes::default() };
    let Some(snapshot) = snapshot else { return unknown() };
    live.with_files(move |files| files.changes_since(&snapshot)).await.unwrap_or_else(|_| unknown())
}
