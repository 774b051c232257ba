//! Takes a request in: finds its session, recognizes a repeat, scans it, and makes it a call.

use std::{ops::Deref, sync::Arc, time::Duration};

use futures::Stream as AsyncStream;

use super::{
    Gate,
    call::{Call, Job},
    credentials::{findings_for, weigh_credentials},
    function::{Function, Needs, fields_of, function_of},
    inputs::Spooled,
    loopback::Loopback,
    reader::WorkspaceReader,
    states,
    verdicts::{Subject, refusal_of},
    watching::Event,
};
use crate::{
    config::Profile,
    model::*,
    policy::{Findings, Weighed, guard},
    store::format,
    supervisor::{
        access::{
            Authorized, Caller,
            rights::{self, Right},
        },
        sessions::{CallHandle, Session, SessionView},
        shared::Shared,
    },
};

/// The most calls in one session that are unfinished, or still have background jobs.
const CALLS_PER_SESSION: usize = 1024;

/// Where a function call goes, and under which request id. `R` is the right that the function needs.
pub struct Target<R> {
    pub caller: Authorized<R>,
    pub key: SessionKey,
    pub generation: Option<u32>,
    pub request_id: Option<RequestId>,
    /// How long the caller will wait for a new call.
    pub time_limit: Option<Duration>,
    /// The caller acts for themselves, and not for the session's agent.
    pub as_operator: bool,
}

/// A request on its way in, for a function that has more to receive first.
pub struct Submission<F> {
    pub request: F,
    pub attachments: Attachments,
    origin: Origin,
}

/// What comes with a request, and is kept outside it.
#[derive(Default)]
pub struct Attachments {
    pub files: Vec<FileInfo>,
    /// Stdin, or an upload's data.
    pub input: Option<Spooled>,
    /// The credentials that were recognized in `input`.
    pub findings: Option<Findings>,
    /// Why the call is only to be recorded as refused.
    pub refusal: Option<Error>,
}

/// A [`Target`] whose session has been found.
struct Origin {
    gate: Arc<Gate>,
    session: Arc<Session>,
    principal: String,
    generation: Option<u32>,
    request_id: Option<RequestId>,
    time_limit: Option<Duration>,
    /// When that limit began.
    arrived_at: Timestamp,
    as_operator: bool,
}

/// The call that a request has started, or that an earlier one with its id had.
pub struct Submitted {
    gate: Arc<Gate>,
    job: Job,
}

impl<R> Target<R> {
    /// The same, for a function that needs another of the caller's rights.
    pub(in crate::supervisor) fn with_right<S: Right>(self) -> Result<Target<S>> {
        let Self { caller, key, generation, request_id, time_limit, as_operator } = self;
        Ok(Target { caller: caller.authorize()?, key, generation, request_id, time_limit, as_operator })
    }
}

impl Gate {
    /// Submits a request that comes with nothing else.
    pub(in crate::supervisor) async fn call<F>(
        self: &Arc<Self>,
        target: Target<F::Right>,
        request: F,
    ) -> Result<Submitted>
    where
        F: Function + Clone + Into<Request>,
    {
        self.begin(target, request).await?.submit().await
    }

    /// One of a session's calls, as a repeat of its request would find it.
    pub(in crate::supervisor) async fn rejoin(
        self: &Arc<Self>,
        caller: &Caller,
        key: &SessionKey,
        id: &Id,
    ) -> Result<Submitted> {
        let (session, call) = (self.sessions.find_for(caller, key).await?, self.calls.find_for(caller, id).await?);
        Ok(Submitted { gate: self.clone(), job: Job { session, call } })
    }

    /// The id of the call that a request has made. If it has made none yet, it never will.
    pub async fn withdraw(
        &self,
        caller: &Authorized<rights::CancelToolCall>,
        key: &SessionKey,
        request_id: RequestId,
    ) -> Result<Id> {
        let session = self.sessions.find_for(caller, key).await?;
        let _admission = session.lock_admission().await;
        let call = self.calls.find_by_request(&session, Some(&request_id)).await?;
        call.map(|call| call.id.clone()).ok_or_else(|| {
            session.note_withdrawn(request_id);
            Reason::CallNotFound.because("no call has that request id")
        })
    }

    pub(in crate::supervisor) async fn begin<F: Function>(
        self: &Arc<Self>,
        target: Target<F::Right>,
        request: F,
    ) -> Result<Submission<F>> {
        let Target { caller, key, generation, request_id, time_limit, as_operator } = target;
        let arrived_at = Timestamp::now();
        let session = match request.needs() == Needs::Records {
            true => self.sessions.find_or_archived(&caller, &key).await?,
            false => self.sessions.find_for(&caller, &key).await?,
        };
        // A pause has ended every server that a visitor could want.
        if request.needs() != Needs::Records && !as_operator && caller.role() != Some(Role::Visitor) {
            self.sessions.resume_on_use(&caller, &session).await?;
        }
        let origin = Origin {
            gate: self.clone(),
            session,
            principal: caller.principal(),
            generation,
            request_id,
            time_limit,
            arrived_at,
            as_operator,
        };
        Ok(Submission { request, attachments: Attachments::default(), origin })
    }
}

impl<F: Clone + Into<Request>> Submission<F> {
    pub fn shared(&self) -> &Arc<Shared> {
        &self.origin.gate.shared
    }

    pub fn session(&self) -> &Arc<Session> {
        &self.origin.session
    }

    /// An upload's time limit begins with its last byte.
    pub fn note_arrival(&mut self) {
        self.origin.arrived_at = Timestamp::now();
    }

    pub async fn is_repeat(&self) -> Result<bool> {
        Ok(self.origin.earlier_call().await?.is_some())
    }

    /// Fails if policy would refuse the request whatever came with it, so that nothing is received in vain.
    pub fn screen(&self) -> Result<()> {
        let Origin { gate, session, generation, .. } = &self.origin;
        gate.verdicts.screen(session, *generation, &self.request.clone().into(), None).map(drop)
    }

    pub async fn submit(self) -> Result<Submitted> {
        let call = self.origin.submit(self.request.into(), self.attachments).await?;
        let Origin { gate, session, .. } = self.origin;
        Ok(Submitted { gate, job: Job { session, call } })
    }
}

impl Origin {
    /// Returns the call that the request id already has, or starts a new one.
    async fn submit(&self, request: Request, attachments: Attachments) -> Result<Arc<Call>> {
        let Self { gate, session, .. } = self;
        guard::check_names("the request id", self.request_id.as_deref())?;
        let fingerprint = format::fingerprint(&request, &attachments.files);

        let _admission = session.lock_admission().await;
        gate.shared.tasks.check_running()?;
        session.check_exists()?;
        if let Some(first) = self.earlier_call().await? {
            let stored = first.current().fingerprint;
            // An upload that was refused on its way in left no files to compare.
            if stored != fingerprint && stored != format::fingerprint(&request, &[]) {
                let reused = Reason::RequestIdReused.because("this request id belongs to a request with other content");
                return Err(attachments.refusal.unwrap_or(reused.with("call_id", &first.id)));
            }
            return Ok(if first.current().can_be_continued() { self.continue_call(&first).await } else { first });
        }
        if self.request_id.as_ref().is_some_and(|id| session.is_withdrawn(id)) {
            return Err(Reason::Cancelled.because("the request was cancelled before it arrived"));
        }
        if session.call_count() >= CALLS_PER_SESSION {
            return Err(exceeded("calls_per_session", CALLS_PER_SESSION));
        }
        self.check_room_for_record(&request, &attachments.files)?;

        let call = self.new_call(request, attachments, fingerprint).await?;
        if session.state_and_last_use().0 != SessionState::Retired {
            session.touch();
        }
        gate.drive(Job { session: session.clone(), call: call.clone() });
        Ok(call)
    }

    fn check_room_for_record(&self, request: &Request, files: &[FileInfo]) -> Result<()> {
        let account = &self.session.account;
        let size = format::size_of_record(request) + size_in_records(files);
        let Err(refusal) = account.check_room_for_record(size) else { return Ok(()) };
        let would_free_room = function_of(request).frees_room() && self.session.record().storage.is_some();
        if would_free_room && account.take_last_resort() {
            return Ok(());
        }
        self.gate.shared.metrics.observe_refusal(&refusal);
        Err(refusal)
    }

    async fn earlier_call(&self) -> Result<Option<Arc<Call>>> {
        self.gate.calls.find_by_request(&self.session, self.request_id.as_ref()).await
    }

    /// Scans the request, and masks it for its record. A call that is refused here is created already stopped.
    async fn new_call(&self, request: Request, attachments: Attachments, fingerprint: Digest) -> Result<Arc<Call>> {
        let Self { gate, session, .. } = self;
        let Attachments { files, input, findings, refusal } = attachments;
        // The caller holds the session's admission lock, so a session has one line parsed at a time.
        let script = gate.verdicts.parse(&session.record(), &session.grants(), request.command()).await?;
        let takes_slot = function_of(&request).needs().is_work();

        let mut masked = request.clone();
        let fields = fields_of(&mut masked);
        let record = session.record();
        let mut findings = findings.unwrap_or_else(|| findings_for(&gate.shared, &record.key.org));
        guard::scan_fields(&fields, &mut findings);
        let Weighed { credentials, to_remember } =
            weigh_credentials(&gate.shared, &record, &request.function(), findings).await?;
        let subject = Subject { script: script.as_ref(), ..Subject::of_request(&request, &credentials) };
        let verdict = gate.verdicts.verdict(&record, &subject);
        let refusal = refusal
            .or_else(|| guard::check_file_names(&fields, &files).err())
            .or_else(|| gate.shared.check_in_service().err().filter(|_| takes_slot))
            // This is settled now, since a reload must not let through a call whose credentials are masked whole.
            .or_else(|| refusal_of(&verdict, &request.function(), Some(credentials.first()?)));
        if !credentials.is_empty() || refusal.is_some() {
            fields.into_iter().for_each(|field| guard::mask_field(field, refusal.is_none()));
        }

        let mut first = ToolCall {
            rule: if self.as_operator { OPERATOR.into() } else { verdict.rule() },
            generation: self.generation.unwrap_or(record.generation),
            deadline: self.time_limit.map(|limit| self.arrived_at + limit),
            credentials,
            credentials_to_remember: to_remember,
            ..ToolCall::new(&record, self.principal.clone(), masked, self.request_id.clone(), fingerprint)
        };
        first.set_files(files);
        if let Some(input) = input {
            input.keep_at(&gate.shared.dir.input(&first.id))?;
        }
        let call = Call::new(first, request, takes_slot);
        if let Some(script) = script {
            let _ = call.script.set(script);
        }
        if let Some(refusal) = refusal {
            call.stop(refusal);
        }
        Ok(call)
    }

    /// Gives a partial publish a task again.
    async fn continue_call(&self, first: &Call) -> Arc<Call> {
        first.over().await;
        let mut record = ToolCall::clone(&first.current());
        states::reopen(&mut record);
        let call = Call::new(record, first.request.clone(), function_of(&first.request).needs().is_work());
        self.gate.drive(Job { session: self.session.clone(), call: call.clone() });
        call
    }
}

impl Submitted {
    pub fn shared(&self) -> &Shared {
        &self.gate.shared
    }

    pub fn session(&self) -> &Arc<Session> {
        &self.job.session
    }

    pub fn handle(&self) -> &Arc<CallHandle> {
        &self.job.call.handle
    }

    pub fn session_view(&self) -> SessionView {
        self.gate.sessions.view(self.job.session.record())
    }

    pub fn profile(&self) -> Result<Profile> {
        self.gate.shared.profile(&self.job.session.record())
    }

    /// Each state of the call and its output from `offsets` on, ending with the finished call.
    pub fn follow(self, offsets: [u64; 2]) -> impl AsyncStream<Item = Result<Event>> + use<> {
        self.gate.calls.follow(self.job.call, offsets, None)
    }

    /// Fails unless the call has been admitted, and policy would still let it run. A repeat asks this before it gives
    /// anything out again.
    pub fn check_still_allowed(&self) -> Result<()> {
        if self.current().started_at.is_none() {
            return Err(Error::provider("the call has not been admitted"));
        }
        self.gate.verdicts.screen_job(&self.job).map(drop)
    }

    /// Lets the repeat of a call that has been admitted read the workspace again.
    pub async fn reader_for_repeat(&self) -> Result<WorkspaceReader> {
        self.check_still_allowed()?;
        let sessions = self.gate.sessions.clone();
        let session = self.job.session.clone();
        self.gate.shared.tasks.detach(async move { sessions.resume(&session).await }).await.map(WorkspaceReader::new)
    }

    /// Lets the repeat of a call that has been admitted connect to the sandbox's ports, for as long as that call runs.
    pub async fn loopback_while_running(&self) -> Result<Option<Loopback>> {
        self.check_still_allowed()?;
        let sandbox = self.gate.sessions.running_sandbox(&self.job.session).await;
        Ok(sandbox.filter(|_| self.current().state == CallState::Running).map(Loopback::new))
    }
}

impl Deref for Submitted {
    type Target = Call;

    fn deref(&self) -> &Call {
        &self.job.call
    }
}
