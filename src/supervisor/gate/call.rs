//! One call in memory, with what the gate keeps about it besides its record.

use std::{
    any::Any,
    ops::Deref,
    sync::{Arc, OnceLock},
};

use parking_lot::Mutex;
use tokio::sync::watch;

use super::{output::Progress, rehearsals, reviews::Looks};
use crate::{
    model::*,
    policy::Script,
    resources::SteadyWrites,
    sandbox::Stillness,
    supervisor::sessions::{CallHandle, Session},
};

/// A call with its session.
#[derive(Clone)]
pub struct Job {
    pub session: Arc<Session>,
    pub call: Arc<Call>,
}

pub struct Call {
    pub(super) handle: Arc<CallHandle>,
    /// The request as it was sent. The record may have it masked.
    pub(super) request: Request,
    pub(super) takes_slot: bool,
    pub(super) record: watch::Sender<Arc<ToolCall>>,
    /// Held to change the record.
    pub(super) writing: tokio::sync::Mutex<()>,
    /// The parsed command line. It is set only if policy has command rules to check it against.
    pub(super) script: OnceLock<Script>,
    /// The digest of the review that was last drafted, if no process ran meanwhile.
    pub(super) drafted: Mutex<Option<(Digest, Stillness)>>,
    pub(super) output: Arc<Progress>,
    pub(super) rehearsals: rehearsals::OfCall,
    pub(super) looks: Mutex<Looks>,
    /// What its function has left for the requests that follow the call.
    pub(super) handover: watch::Sender<Option<Arc<dyn Any + Send + Sync>>>,
}

impl Call {
    pub(super) fn new(record: ToolCall, request: Request, takes_slot: bool) -> Arc<Self> {
        let output = Progress::new(record.result.as_ref());
        let record = watch::Sender::new(Arc::new(record));
        let (writing, script, drafted, rehearsals, looks, handover) = Default::default();
        let handle = CallHandle::new(record.subscribe());
        Arc::new(Self {
            handle,
            request,
            takes_slot,
            record,
            writing,
            script,
            drafted,
            output,
            rehearsals,
            looks,
            handover,
        })
    }

    /// A stored call that no task drives.
    pub(super) fn stored(record: ToolCall) -> Arc<Self> {
        let request = record.request.clone();
        Self::new(record, request, false)
    }

    /// What its function has handed over, if that is a `T`.
    pub fn handed_over<T: Any + Send + Sync>(&self) -> Option<Arc<T>> {
        self.handover.borrow().clone()?.downcast().ok()
    }

    /// Waits for its function to hand something over. It is `None` if the call is over first.
    pub async fn await_handover<T: Any + Send + Sync>(&self) -> Option<Arc<T>> {
        let mut handover = self.handover.subscribe();
        self.unless_over(async { handover.wait_for(Option::is_some).await.map(drop) }).await?.ok()?;
        self.handed_over()
    }
}

impl Deref for Call {
    type Target = CallHandle;

    fn deref(&self) -> &CallHandle {
        &self.handle
    }
}

impl Job {
    /// For a large copy. It hurries once the call has been stopped, since whoever stopped the call waits for it.
    pub(super) fn steady_writes(&self) -> SteadyWrites {
        let handle = self.call.handle.clone();
        self.session.account.steady_writes(move || handle.why_stopped().is_some())
    }
}
