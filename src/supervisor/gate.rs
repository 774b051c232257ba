//! The one way to a function: validate, policy, record, approval, slot, act, record.
//!
//! Each call has a task of its own that walks these steps, so no step depends on a connection.

use std::{fs, sync::Arc};

use tempfile::TempPath;
use tokio::{sync::OwnedMutexGuard, time::timeout};

use super::{
    Supervisor,
    call::Call,
    quota::{Permit, exceeded},
    session::{Live, Session, Staged},
};
use crate::{
    model::*,
    policy::{self, Mode, Verdict},
};

/// Unfinished calls and background jobs in one session.
const CALLS_PER_SESSION: usize = 1024;

/// Where a function call goes, and under which request id.
#[derive(Clone)]
pub struct Target {
    pub key: SessionKey,
    pub generation: Option<u32>,
    pub request_id: Option<RequestId>,
}

pub(super) struct Submission {
    pub target: Target,
    pub request: Request,
    pub files: Vec<FileInfo>,
    /// Stdin, or an upload's data.
    pub input: Option<TempPath>,
    /// Why the call is only to be recorded as refused.
    pub refusal: Option<Error>,
}

/// A call with its session.
pub(super) struct Job {
    pub session: Arc<Session>,
    pub call: Arc<Call>,
}

/// Proof that a call has passed policy and, where needed, approval, and is stored as running. Only the gate makes one.
pub(super) struct Admitted {
    pub live: Arc<Live>,
    /// Nothing is staged while this is held.
    pub staged: OwnedMutexGuard<Staged>,
    pub slot: Option<Permit>,
    _only_the_gate: (),
}

impl Admitted {
    /// For a function that need not keep staging out.
    pub fn into_live(self) -> Arc<Live> {
        self.live
    }
}

impl Submission {
    pub fn new(target: Target, request: Request) -> Self {
        Self { target, request, files: Vec::new(), input: None, refusal: None }
    }
}

impl Supervisor {
    /// Returns the call that the request id already has, or starts a new one.
    pub(super) async fn submit(self: &Arc<Self>, session: &Arc<Session>, submission: Submission) -> Result<Arc<Call>> {
        let Submission { target, request, files, input, refusal } = submission;
        let fingerprint = Digest::of_value(&(&request, &files));
        let _admission = session.admission.lock().await;
        self.check_running()?;
        session.check_exists()?;
        if let Some(first) = self.call_for_request(session, target.request_id.as_ref()).await? {
            let reused = || Reason::RequestIdReused.because("this request id belongs to a request with other content");
            return match first.current().fingerprint == fingerprint {
                true => Ok(first),
                false => Err(refusal.unwrap_or_else(|| reused().with("call_id", &first.id))),
            };
        }
        if session.calls.lock().len() >= CALLS_PER_SESSION {
            return Err(exceeded("calls_per_session", CALLS_PER_SESSION));
        }

        let (id, record) = (Id::generate(), session.record());
        if let Some(input) = input {
            input.persist(self.dir.input(&id)).map_err(Error::provider)?;
        }
        let call = Call::new(ToolCall {
            request_id: target.request_id.unwrap_or_else(|| RequestId::from(&id)),
            id,
            rule: self.verdict(&record, &request).rule,
            session_id: record.id,
            key: record.key,
            user: record.user,
            agent: record.agent,
            generation: target.generation.unwrap_or(record.generation),
            request,
            fingerprint,
            revision: 0,
            state: CallState::Queued,
            outcome: None,
            error: None,
            review: None,
            decision: None,
            result: None,
            next_page: None,
            file_count: files.len(),
            files: Arc::new(files),
            created_at: Timestamp::now(),
            started_at: None,
            finished_at: None,
        });
        if let Some(refusal) = refusal {
            call.stop(refusal);
        }
        if record.state != SessionState::Retired {
            session.touch();
        }
        self.drive(Job { session: session.clone(), call: call.clone() });
        Ok(call)
    }

    pub(super) async fn call_for_request(
        &self,
        session: &Session,
        id: Option<&RequestId>,
    ) -> Result<Option<Arc<Call>>> {
        let Some(id) = id else { return Ok(None) };
        // Memory first: a call leaves it only once its last record is stored.
        let in_memory = session.calls.lock().iter().rfind(|call| call.record.borrow().request_id == *id).cloned();
        match in_memory {
            Some(call) if call.record.borrow().holds_request_id() => Ok(Some(call)),
            _ => Ok(self.store.call_for_request(&session.id, id).await?.map(Call::new)),
        }
    }

    /// Gives a new or a recovered call its task.
    pub(super) fn drive(self: &Arc<Self>, job: Job) {
        self.calls.lock().insert(job.call.id.clone(), job.call.clone());
        job.session.calls.lock().push(job.call.clone());
        let this = self.clone();
        self.tasks.spawn(async move {
            let Job { session, call } = &job;
            let _over = call.over.clone().drop_guard();
            if let Err(error) = this.pass(&job).await {
                this.give_up(call, error).await;
            }
            if call.current().is_finished() && call.current().request.has_input() {
                let _ = tokio::fs::remove_file(this.dir.input(&call.id)).await;
            }
            if call.current().started_at.is_some() {
                session.touch();
            }
            session.calls.lock().retain(|own| own.id != call.id);
            this.calls.lock().remove(&call.id);
        });
    }

    async fn give_up(&self, call: &Call, error: Error) {
        // What fails after a call is stopped fails because of that.
        let error = Error { started: error.started, ..call.why_stopped().unwrap_or(error) };
        if !(self.stopping.is_cancelled() && error.reason == Reason::Interrupted && call.current().survives_restart()) {
            self.finish(call, |call| call.fail(error)).await;
        }
    }

    async fn pass(&self, job: &Job) -> Result<()> {
        let admitted = self.admit(job).await?;
        match &job.call.current().request {
            Request::RunCommand(command) => self.run(job, admitted, command).await,
            Request::StageFiles => self.stage(job, admitted).await,
            Request::ReadFile(request) => self.open_for_reading(job, admitted, request).await,
            Request::ListFiles(request) => self.list(job, admitted, request).await,
            Request::ResetWorkspace => {
                drop(admitted);
                self.reset(job).await
            }
        }
    }

    async fn admit(&self, job: &Job) -> Result<Admitted> {
        let Job { session, call } = job;
        loop {
            if self.needs_approval(job)? {
                self.await_approval(job).await?;
            }
            let slot = match call.current().request.command() {
                Some(_) => Some(self.await_slot(job).await?),
                None => None,
            };
            let live = self.resume(session).await?;
            let mut staged = call.unless_stopped(session.files.clone().lock_owned()).await?;
            // Time has passed, so everything is checked again, now that nothing can be staged.
            if self.needs_approval(job)? {
                let approved;
                (approved, staged) = self.confirm_approval(job, &live, staged).await?;
                if !approved {
                    continue;
                }
            }
            self.update(call, |call| {
                (call.state, call.started_at) = (CallState::Running, Some(Timestamp::now()));
                Ok(())
            })
            .await?;
            return Ok(Admitted { live, staged, slot, _only_the_gate: () });
        }
    }

    /// Fails if the call may not run at all. One that has paused stays bound to its review, whatever the policy now is.
    fn needs_approval(&self, Job { session, call }: &Job) -> Result<bool> {
        call.why_stopped().map_or(Ok(()), Err)?;
        let record = call.current();
        let mode = self.screen(session, Some(record.generation), &record.request)?;
        Ok(mode == Mode::Confirm || record.review.is_some())
    }

    /// The checks that need no waiting.
    pub(super) fn screen(&self, session: &Session, generation: Option<u32>, request: &Request) -> Result<Mode> {
        session.check_usable()?;
        let record = session.record();
        let longest = self.profile(&record)?.limits.max_command_timeout;
        if request.command().is_some_and(|command| command.timeout > Some(longest)) {
            let message = format!("the timeout is over {}", humantime::format_duration(longest));
            return Err(Error::limit(Reason::InvalidArgument, "max_command_timeout", message));
        }
        let Verdict { mode, rule } = self.verdict(&record, request);
        if mode == Mode::Disabled {
            let function = request.function();
            return Err(Reason::FunctionDisabled.because(format_args!("{function} is disabled by {rule}")));
        }
        record.check_generation(generation.unwrap_or(record.generation))?;
        Ok(mode)
    }

    fn verdict(&self, _session: &SessionRecord, request: &Request) -> Verdict {
        policy::verdict(&self.config().functions, request.function())
    }

    async fn await_slot(&self, Job { session, call }: &Job) -> Result<Permit> {
        let limits = &self.config().concurrency;
        let claim =
            session.claim("commands", [limits.commands_per_user, limits.commands_per_org, limits.commands_per_host]);
        let full = match self.running_commands.take(&claim) {
            Ok(slot) => return Ok(slot),
            Err(full) => full,
        };
        let turn = self.running_commands.queue(&claim, limits.queued_per_user)?;
        let (patience, too_late) = match &call.current().review {
            Some(review) => (review.expires_at.remaining(), review.expired()),
            None => {
                self.update(call, |_| Ok(())).await?;
                (limits.queue_timeout, full)
            }
        };
        call.unless_stopped(timeout(patience, turn)).await?.ok().and_then(Result::ok).ok_or(too_late)
    }

    /// Makes a call's input outlast a crash of the host, as its pending record will.
    pub(super) async fn sync_input(&self, call: &Call) -> Result<()> {
        if !call.current().request.has_input() {
            return Ok(());
        }
        let paths = [self.dir.input(&call.id), self.dir.inputs()];
        let sync = move || paths.iter().try_for_each(|path| fs::File::open(path)?.sync_all());
        tokio::task::spawn_blocking(sync).await?.map_err(Error::provider)
    }
}
