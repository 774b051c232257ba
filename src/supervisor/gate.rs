//! The one way to a function: validate, policy, record, approval, slot, act, record.
//!
//! Each call has a task of its own that walks these steps, so no step depends on a connection.

use std::{fs, path::PathBuf, sync::Arc};

use tempfile::TempPath;

use super::{
    Caller, Supervisor,
    call::Call,
    guard,
    links::Link,
    publishing,
    quota::Permit,
    session::{Live, Session},
    verdict::{Subject, refusal_of},
    writes::WorkspaceLock,
};
use crate::{
    model::*,
    policy::{Mode, Verdict},
    sandbox::PreparedSpawn,
    store::format,
};

/// Unfinished calls and background jobs in one session.
const CALLS_PER_SESSION: usize = 1024;

/// Where a function call goes, and under which request id.
#[derive(Clone)]
pub struct Target {
    pub caller: Caller,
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
    /// What was recognized in `input`.
    pub credentials: Vec<Credential>,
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
    /// Absent for a function that needs no sandbox.
    live: Option<Arc<Live>>,
    /// Nothing is written while this is held.
    pub workspace: WorkspaceLock,
    pub slot: Option<Permit>,
    /// For a command, unless it could not be made.
    pub berth: Option<PreparedSpawn>,
    /// For a tool: the link on which its definition was checked.
    pub link: Option<Arc<Link>>,
}

impl Admitted {
    pub fn live(&self) -> Result<Arc<Live>> {
        self.live.clone().ok_or_else(|| Error::provider("the call has no sandbox"))
    }

    /// For a function that need not keep staging out.
    pub fn into_live(self) -> Result<Arc<Live>> {
        self.live()
    }
}

impl Submission {
    pub fn new(target: Target, request: Request) -> Self {
        Self { target, request, files: Vec::new(), input: None, credentials: Vec::new(), refusal: None }
    }
}

impl Supervisor {
    /// Returns the call that the request id already has, or starts a new one.
    pub(super) async fn submit(self: &Arc<Self>, session: &Arc<Session>, submission: Submission) -> Result<Arc<Call>> {
        let Submission { target, request, files, input, mut credentials, refusal } = submission;
        guard::check_names("the request id", target.request_id.as_deref())?;
        let fingerprint_with = |files: &[_]| format::fingerprint(&request, files);
        let fingerprint = fingerprint_with(&files);
        let _admission = session.admission.lock().await;
        self.check_running()?;
        session.check_exists()?;
        if let Some(first) = self.call_for_request(session, target.request_id.as_ref()).await? {
            let reused = || Reason::RequestIdReused.because("this request id belongs to a request with other content");
            let stored = first.current().fingerprint;
            // An upload that was refused on its way in left no files to compare.
            return match stored == fingerprint || stored == fingerprint_with(&[]) {
                true if first.current().can_be_continued() => self.continue_publish(session, &first).await,
                true => Ok(first),
                false => Err(refusal.unwrap_or_else(|| reused().with("call_id", &first.id))),
            };
        }
        if session.calls.lock().len() >= CALLS_PER_SESSION {
            return Err(exceeded("calls_per_session", CALLS_PER_SESSION));
        }

        // Under `admission`, so that a session has one line parsed at a time.
        let script = self.parse(&session.record(), request.command()).await?;
        credentials.splice(..0, guard::in_request(&request));
        let draining = self.check_in_service().err().filter(|_| request.is_work());
        let refusal = refusal.or(guard::check_paths(&request, &files).err()).or(draining);
        let (record, mut masked) = (session.record(), request.clone());
        let subject = Subject { script: script.as_ref(), ..Subject::of_request(&request, &credentials) };
        let verdict = self.verdict(&record, &subject);
        // At once, since a call whose credentials are masked whole must not be let through by a reload.
        let forbidden = credentials.first().and_then(|found| refusal_of(&verdict, &request.function(), Some(found)));
        let refusal = refusal.or(forbidden);
        if !credentials.is_empty() || refusal.is_some() {
            guard::mask_request(&mut masked, refusal.is_none());
        }
        let mut first = ToolCall {
            rule: verdict.rule(),
            generation: target.generation.unwrap_or(record.generation),
            credentials,
            ..ToolCall::new(&record, target.caller.principal, masked, target.request_id, fingerprint)
        };
        first.set_files(files);
        if let Some(input) = input {
            input.persist(self.dir.input(&first.id)).map_err(Error::provider)?;
        }
        let call = Call::new(first);
        if !call.current().credentials.is_empty() {
            let _ = call.exact.set(request);
        }
        if let Some(script) = script {
            let _ = call.script.set(script);
        }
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
            failed => {
                let Some(stored) = self.store.call_for_request(&session.id, id).await? else { return Ok(None) };
                // A failure that is shown and not yet stored has not freed the id, and no task follows its old record.
                Ok(Some(failed.filter(|call| call.id == stored.id).unwrap_or_else(|| Call::new(stored))))
            }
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
            let passed = this.pass(&job).await;
            call.processes.lock().take();
            call.controls.send_replace(None);
            if let Err(error) = passed {
                this.give_up(call, error).await;
            }
            if call.current().is_finished() && !call.current().can_be_continued() {
                for input in this.inputs_of(&call.current()) {
                    let _ = tokio::fs::remove_file(input).await;
                }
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
            self.finish(call, |call| {
                error.details.get("rule").inspect(|rule| call.rule.clone_from(rule));
                publishing::fail(call, error);
            })
            .await;
        }
    }

    async fn pass(&self, job: &Job) -> Result<()> {
        let record = job.call.current();
        let request = job.call.exact.get().unwrap_or(&record.request);
        if let (Request::PublishFiles(paths), []) = (request, &record.published[..]) {
            self.freeze(job, paths.clone()).await?;
        }
        let admitted = self.admit(job).await?;
        tokio::join!(biased; self.act(job, admitted, request), self.note_approved(job)).0
    }

    async fn act(&self, job: &Job, admitted: Admitted, request: &Request) -> Result<()> {
        match request {
            Request::RunCommand(command) => self.run(job, admitted, command).await,
            Request::StageFiles => self.stage(job, admitted).await,
            Request::ReadFile(request) => self.open_for_reading(job, admitted, request).await,
            Request::ListFiles(request) => self.list(job, admitted, request).await,
            Request::MoveFile(request) => self.rename(job, admitted, request).await,
            Request::RemoveFile(request) => self.remove(job, admitted, request).await,
            Request::ForwardPort(request) => self.hold_open(job, admitted, request).await,
            Request::PublishFiles(_) => self.release(job, admitted).await,
            Request::ListArtifacts(page) => self.find_artifacts(job, page).await,
            Request::ReadArtifact(id) => self.find_artifact(job, id).await,
            Request::CallTool(request) => self.use_tool(job, admitted, request).await,
            Request::ResetWorkspace => {
                drop(admitted);
                self.reset(job).await
            }
        }
    }

    async fn admit(&self, job: &Job) -> Result<Admitted> {
        let Job { session, call } = job;
        // This node's slot, kept while the call waits for one of the cluster's.
        let mut kept = None;
        loop {
            self.await_approved_processes(job).await?;
            self.parse_once(job).await?;
            if kept.is_none()
                && let Some(verdict) = self.needs_approval(job)?
            {
                self.await_approval(job, &verdict).await?;
            }
            let slot = match kept.take() {
                None if call.current().request.is_work() => Some(self.await_slot(job).await?),
                kept => kept,
            };
            self.parse_once(job).await?;
            let link = self.look_up(job).await?;
            let live = self.sandbox_for(job).await?;
            let mut workspace = call.unless_stopped(session.workspace.clone().lock_owned()).await?;
            // Time has passed, so everything is checked again, now that nothing can be written.
            if self.needs_approval(job)?.is_some() && !self.confirm_approval(job, &live, &mut workspace).await? {
                continue;
            }
            let started = self.update(call, |call| {
                (call.state, call.queued_by) = (CallState::Running, None);
                call.started_at.get_or_insert_with(Timestamp::now);
                Ok(())
            });
            // While the record is being synced, and so only once the store has had its turn.
            let berth = async {
                let live = live.as_ref().filter(|_| call.current().request.command().is_some())?;
                tokio::task::yield_now().await;
                live.sandbox.prepare_spawn().ok()
            };
            let (started, berth) = tokio::join!(biased; started, berth);
            match started {
                Err(full) if full.reason == Reason::ConcurrencyLimit => {
                    drop((workspace, berth));
                    self.await_room(job, full).await?;
                    kept = slot;
                }
                started => return started.map(|_| Admitted { live, workspace, slot, berth, link }),
            }
        }
    }

    /// The session's sandbox, if the call needs one. A publish has finished with it once its copies are frozen.
    pub(super) async fn sandbox_for(&self, Job { session, call }: &Job) -> Result<Option<Arc<Live>>> {
        let record = call.current();
        let function = record.request.function();
        // A reset must work even when no sandbox can start.
        let needs_one =
            function.uses_workspace() && function.tool().is_none() && function != FunctionName::ResetWorkspace;
        match needs_one && record.published.is_empty() {
            true => self.resume(session).await.map(Some),
            false => Ok(None),
        }
    }

    /// Fails if the call may not run at all. One that has paused stays bound to its review, whatever the policy now is.
    /// A publish that is being continued has had all the approval that it needs.
    fn needs_approval(&self, job: &Job) -> Result<Option<Verdict>> {
        job.call.why_stopped().map_or(Ok(()), Err)?;
        let (verdict, record) = (self.screen_job(job)?, job.call.current());
        let is_paused = verdict.mode == Mode::Confirm || record.review.is_some();
        Ok((record.started_at.is_none() && is_paused).then_some(verdict))
    }

    /// The files that hold what a call brings and its record does not. The first has its bytes.
    pub(super) fn inputs_of(&self, call: &ToolCall) -> Vec<PathBuf> {
        let is_masked = call.request.is_work() && !call.credentials.is_empty();
        let inputs = [
            call.request.has_input().then(|| self.dir.input(&call.id)),
            matches!(call.request, Request::PublishFiles(_)).then(|| self.dir.frozen(&call.session_id, &call.id)),
            is_masked.then(|| self.dir.exact_request(&call.id)),
        ];
        inputs.into_iter().flatten().collect()
    }

    /// Makes a call's inputs outlast a crash of the host, as its pending record will.
    pub(super) async fn sync_inputs(&self, call: &Call) -> Result<()> {
        let (paths, place) = (self.inputs_of(&call.current()), self.dir.exact_request(&call.id));
        let exact = call.exact.get().filter(|_| paths.contains(&place)).map(format::encode);
        let sync = move || {
            exact.map_or(Ok(()), |exact| fs::write(place, exact))?;
            let with_folders = paths.iter().flat_map(|path| path.ancestors().take(2));
            with_folders.into_iter().try_for_each(|path| fs::File::open(path)?.sync_all())
        };
        tokio::task::spawn_blocking(sync).await?.map_err(Error::provider)
    }
}
