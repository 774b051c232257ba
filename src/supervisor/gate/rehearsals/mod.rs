//! Rehearses a command in a throwaway sandbox, so that an approver decides on what it did, and keeps exactly that.
//!
//! Only the call's own task rehearses it. This file says when that happens. `perform` does it, and `conclude` gives the
//! result out.

mod compare;
mod conclude;
mod diff;
mod examine;
mod git_index;
mod parts;
mod perform;
mod summary;

use std::{
    path::PathBuf,
    sync::{
        Arc, Weak,
        atomic::{AtomicU32, Ordering},
    },
};

use parking_lot::Mutex;
pub use perform::Rehearsing;
use strum::IntoEnumIterator;
use tokio::sync::{Notify, oneshot};

use super::{
    call::Job,
    calls::Calls,
    reviews::{Locked, Reviews},
    slots::Slots,
    verdicts::Verdicts,
};
use crate::{
    model::*,
    policy::{RehearsalRules, Rehearse, Verdict},
    resources::blocking,
    sandbox::Stillness,
    supervisor::{
        access::{Authorized, rights},
        sessions::{LiveSandbox, RehearsalSandbox, Sessions},
        shared::Shared,
    },
};

/// How often the daemon rehearses one call by itself, however often its workspace changes.
const MOST_UNASKED: u32 = 3;

pub struct Rehearsals {
    pub(super) shared: Arc<Shared>,
    pub(super) sessions: Arc<Sessions>,
    pub(super) calls: Arc<Calls>,
    pub(super) verdicts: Arc<Verdicts>,
    pub(super) reviews: Arc<Reviews>,
    pub(super) slots: Arc<Slots>,
}

/// What a call in memory has of its rehearsals. None of it outlasts the daemon.
#[derive(Default)]
pub struct OfCall {
    latest: Mutex<Option<Arc<Rehearsed>>>,
    /// The approvers who wait for one.
    requests: Mutex<Vec<(String, oneshot::Sender<Result<()>>)>>,
    requested: Notify,
    unasked: AtomicU32,
}

/// A rehearsal that has ended.
pub struct Rehearsed {
    pub report: Rehearsal,
    /// The workspace that it was made over.
    base: Weak<LiveSandbox>,
    revision: Digest,
    stillness: Option<Stillness>,
    sandbox: Option<Arc<RehearsalSandbox>>,
    has_written: bool,
    /// Its result may be given out with no decision. Its changes are not held, and so cannot be kept.
    is_harmless: bool,
    /// The path of its output and its diff, but for their extensions.
    files: PathBuf,
}

impl OfCall {
    /// The latest rehearsal, unless the workspace may have changed since.
    pub(super) fn current(&self, Locked { sandbox, workspace }: &Locked) -> Option<Arc<Rehearsed>> {
        let (live, workspace) = (sandbox.as_ref()?, workspace.as_ref()?.loaded()?);
        self.latest.lock().clone().filter(|it| {
            it.base.as_ptr() == Arc::as_ptr(live)
                && it.revision == workspace.head().revision
                && it.stillness == live.sandbox.stillness()
        })
    }

    pub(super) async fn requested(&self) {
        self.requested.notified().await;
    }

    pub(super) fn answer_requests(&self, outcome: &Result<()>) {
        self.requests.lock().drain(..).for_each(|(_, answer)| drop(answer.send(outcome.clone())));
    }
}

impl Rehearsed {
    fn path_of(&self, part: RehearsalPart) -> PathBuf {
        self.files.with_extension(part.to_string())
    }

    fn is_shown_in(&self, call: &ToolCall) -> bool {
        call.rehearsal.as_ref().is_some_and(|shown| (&shown.id, shown.state) == (&self.report.id, self.report.state))
    }
}

impl Rehearsals {
    /// Returns the pending call once its review has a rehearsal. One that still holds is not repeated.
    pub async fn request(&self, caller: &Authorized<rights::RehearseToolCall>, id: &Id) -> Result<Arc<ToolCall>> {
        let call = self.calls.find_for(caller, id).await?;
        let record = call.current();
        let decided = || Reason::AlreadyDecided.because("only a pending call is rehearsed");
        if !caller.sees_rehearsal_of(&record) {
            return Err(Reason::PermissionDenied.because("no principal has its own call rehearsed"));
        } else if record.state != CallState::Pending {
            return Err(decided());
        }
        self.check_possible(&record)?;
        let (answer, answered) = oneshot::channel();
        {
            let mut requests = call.rehearsals.requests.lock();
            requests.retain(|(_, answer)| !answer.is_closed());
            requests.push((caller.principal(), answer));
        }
        call.rehearsals.requested.notify_one();
        let mut records = call.watch();
        tokio::select! {
            biased;
            Ok(outcome) = answered => outcome.map(|()| call.current()),
            _ = call.unless_over(async { records.wait_for(|it| it.state != CallState::Pending).await.map(drop) }) => Err(decided()),
        }
    }

    /// Fails, with the cause, unless an approver can have this call rehearsed.
    pub fn check_possible(&self, call: &ToolCall) -> Result<()> {
        if call.request.function() != FunctionName::RunCommand {
            Err(Error::invalid("only a command with no terminal and no open stdin can be rehearsed"))
        } else if self.rules_for(call).when == Rehearse::Never {
            Err(Reason::FunctionDisabled.because("commands.rehearse is \"never\" for this agent"))
        } else {
            Ok(())
        }
    }

    /// Rehearses a call that is about to pause, if policy wants that. Returns whether it has proved harmless.
    pub(super) async fn rehearse_first(&self, job: &Job) -> Result<bool> {
        let record = job.call.current();
        if record.review.is_some() || record.rehearsal.is_some() || self.check_possible(&record).is_err() {
            self.discard_if(job, |it| it.is_harmless).await;
            return Ok(false);
        }
        let may_pass = self.verdicts.if_harmless(job).is_some()
            && self.sessions.running_sandbox(&job.session).await.is_none_or(|live| live.sandbox.stillness().is_some());
        if may_pass {
            self.rehearse(job, DAEMON, true).await?;
        } else {
            self.rehearse_if_due(job).await;
        }
        Ok(self.latest(job).is_some_and(|it| it.is_harmless))
    }

    /// Under `rehearse = "always"`, rehearses a call that has no rehearsal that holds. Returns whether it has.
    pub(super) async fn rehearse_if_due(&self, job: &Job) -> bool {
        let record = job.call.current();
        self.check_possible(&record).is_ok()
            && self.rules_for(&record).when == Rehearse::Always
            && self.latest(job).is_none()
            && job.call.rehearsals.unasked.fetch_add(1, Ordering::Relaxed) < MOST_UNASKED
            && self.rehearse(job, DAEMON, false).await.is_ok()
    }

    /// Rehearses if an approver waits for that, and the call has no rehearsal in which its command ran.
    pub(super) async fn rehearse_if_asked(&self, job: &Job) -> Result<()> {
        let asked_by = job.call.rehearsals.requests.lock().first().map(|(principal, _)| principal.clone());
        match asked_by.filter(|_| self.latest(job).is_none_or(|it| it.report.result.is_none())) {
            Some(asked_by) => self.rehearse(job, &asked_by, false).await,
            None => Ok(()),
        }
    }

    /// The rehearsal whose result the call gives with no decision, and the verdict that lets it.
    pub(super) fn harmless(&self, job: &Job) -> Option<(Arc<Rehearsed>, Verdict)> {
        Some((self.latest(job).filter(|it| it.is_harmless)?, self.verdicts.if_harmless(job)?))
    }

    /// The rehearsal that the call's approval keeps. If there is none, the command runs.
    pub(super) fn approved(&self, job: &Job, locked: &Locked) -> Result<Option<Arc<Rehearsed>>> {
        let record = job.call.current();
        if record.decision.is_none() || record.rehearsal.as_ref().is_none_or(|it| it.state != RehearsalState::Complete)
        {
            return Ok(None);
        }
        let lost = || Reason::ReviewChanged.because("the rehearsal that was approved no longer holds");
        job.call.rehearsals.current(locked).filter(|it| it.is_shown_in(&record)).map(Some).ok_or_else(lost)
    }

    /// Throws away a rehearsal that the call's record does not show, or no longer does.
    pub(super) async fn discard_unless_shown(&self, job: &Job) {
        self.discard_if(job, |it| !it.is_shown_in(&job.call.current())).await;
    }

    pub(super) async fn discard(&self, job: &Job) {
        self.discard_if(job, |_| true).await;
    }

    async fn discard_if(&self, job: &Job, condition: impl FnOnce(&Rehearsed) -> bool) {
        let Some(rehearsed) = job.call.rehearsals.latest.lock().take_if(|it| condition(it)) else { return };
        let account = job.session.account.clone();
        let remove = move || {
            rehearsed.sandbox.iter().for_each(|sandbox| sandbox.remove());
            RehearsalPart::iter().for_each(|part| drop(account.remove(&rehearsed.path_of(part))));
        };
        let _ = blocking(remove).await;
    }

    fn latest(&self, job: &Job) -> Option<Arc<Rehearsed>> {
        job.call.rehearsals.latest.lock().clone()
    }

    fn rules_for(&self, call: &ToolCall) -> RehearsalRules {
        self.shared.config().policy().rehearsal(&call.key.org, &call.agent)
    }
}
