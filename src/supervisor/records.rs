//! Reading and following the records of calls.

use std::sync::Arc;

use async_stream::try_stream;
use futures::{Stream as AsyncStream, StreamExt};

use super::{Caller, Chunk, Supervisor, call::Call, output, stopping};
use crate::{
    model::*,
    policy::{credentials::WINDOW, masking::Masker},
};

pub enum Event {
    Call(Arc<ToolCall>),
    Output(Chunk),
}

impl Supervisor {
    pub async fn get_call(&self, caller: &Caller, id: &Id) -> Result<Arc<ToolCall>> {
        let call = self.call_for(caller, id).await?;
        // A review that cannot be brought up to date can still be read. It cannot be approved.
        let _ = self.refresh_review(&call).await;
        Ok(call.current())
    }

    /// The flag says whether another page follows.
    pub async fn list_calls(&self, caller: &Caller, filter: CallFilter, page: &Page) -> Result<(Vec<ToolCall>, bool)> {
        let principal = (caller.role() == Some(Role::Runtime)).then(|| caller.principal.clone());
        let filter =
            CallFilter { org: caller.org_filter(filter.org)?, agents: caller.agents().into(), principal, ..filter };
        self.store.list_calls(&filter, page).await
    }

    pub async fn denied_hosts(&self, caller: &Caller, since: Timestamp, limit: usize) -> Result<Vec<DeniedHost>> {
        self.store.denied_hosts(&caller.org_filter(None)?, since, limit).await
    }

    /// Only the principal that made the call gets its output unmasked.
    pub async fn watch_call(
        self: &Arc<Self>,
        caller: &Caller,
        id: &Id,
        offsets: [u64; 2],
    ) -> Result<impl AsyncStream<Item = Result<Event>> + use<>> {
        let call = self.call_for(caller, id).await?;
        if caller.made(&call.current()) {
            return Ok(self.follow(call, offsets).left_stream());
        }
        // From earlier on, since the offset may be in the middle of a credential.
        let earlier = offsets.map(|offset| offset.saturating_sub(WINDOW as u64));
        Ok(masked(self.follow(call, earlier), offsets).right_stream())
    }

    /// The pending calls, oldest first, then every change to or from pending.
    pub fn watch_pending(
        self: &Arc<Self>,
        caller: Caller,
        org: Option<Name>,
    ) -> impl AsyncStream<Item = Result<Arc<ToolCall>>> + use<> {
        let (this, mut feed) = (self.clone(), self.pending_feed.subscribe());
        try_stream! {
            let filter = CallFilter { org: org.clone(), state: Some(CallState::Pending), oldest_first: true, ..Default::default() };
            let mut next = Some(Page { size: 200, before: None });
            while let Some(page) = next {
                let (calls, more) = this.list_calls(&caller, filter.clone(), &page).await?;
                next = calls.last().filter(|_| more).map(|last| Page { before: Some(last.id.clone()), ..page });
                for listed in calls {
                    // Again, for its files.
                    if let Some(call) = this.store.call(&listed.id).await?.filter(|call| call.state == CallState::Pending) {
                        yield Arc::new(call);
                    }
                }
            }
            loop {
                let change = this.stopping.run_until_cancelled(feed.recv()).await.ok_or_else(stopping)?.ok().flatten();
                let call = change.ok_or_else(|| Reason::Interrupted.because("this watcher has missed some changes"))?;
                if caller.sees(&call) && org.as_ref().is_none_or(|org| *org == call.key.org) {
                    yield call;
                }
            }
        }
    }

    pub(super) async fn call_for(&self, caller: &Caller, id: &Id) -> Result<Arc<Call>> {
        let in_memory = self.calls.lock().get(id).cloned();
        let (has_task, call) = match in_memory {
            Some(call) => (true, Some(call)),
            None => (false, self.store.call(id).await?.map(Call::new)),
        };
        match call.filter(|call| caller.sees(&call.current())) {
            Some(call) if has_task || call.current().is_finished() => Ok(call),
            Some(_) => Err(Reason::Interrupted.because("the daemon that has the call is stopping, or has stopped")),
            None => Err(Reason::CallNotFound.because(format_args!("there is no call {id}"))),
        }
    }

    /// Each state of the call and its output from `offsets` on, ending with the finished call.
    pub(super) fn follow(
        self: &Arc<Self>,
        call: Arc<Call>,
        mut offsets: [u64; 2],
    ) -> impl AsyncStream<Item = Result<Event>> + use<> {
        let this = self.clone();
        try_stream! {
            let (mut records, mut outputs, mut shown) = (call.record.subscribe(), call.output.subscribe(), 0);
            loop {
                // In this order: whatever was over or finished had all its output by then.
                let is_over = call.over.is_cancelled();
                let record = records.borrow_and_update().clone();
                let extents = *outputs.borrow_and_update();
                if record.revision > shown && !record.is_finished() {
                    shown = record.revision;
                    yield Event::Call(record.clone());
                }

                let before = offsets;
                let with_ring = record.is_finished() || record.request.command().is_some_and(Command::is_interactive);
                for (at, stream) in Stream::BOTH.into_iter().enumerate() {
                    let path = this.dir.output(&record.session_id, &record.id, stream);
                    if let Some(chunk) = output::read(path, &call, stream, offsets[at], extents[at], with_ring).await? {
                        offsets[at] = chunk.offset + chunk.data.len() as u64;
                        yield Event::Output(chunk);
                    }
                }
                if offsets != before {
                    continue;
                } else if record.is_finished() {
                    yield Event::Call(record);
                    break;
                } else if is_over {
                    Err(stopping())?;
                }
                tokio::select! {
                    _ = records.changed() => {}
                    _ = outputs.changed() => {}
                    () = call.over.cancelled() => {}
                }
            }
        }
    }
}

/// One stream of output on its way to a third party.
struct Masking {
    masker: Masker,
    /// Describes the next chunk, and has no data.
    next: Chunk,
    wanted_from: u64,
}

impl Masking {
    fn chunk(&mut self, data: Vec<u8>) -> Option<Event> {
        let unwanted = self.wanted_from.saturating_sub(self.next.offset).min(data.len() as u64);
        let offset = self.next.offset + unwanted;
        self.next.offset += data.len() as u64;
        let skipped = std::mem::take(&mut self.next.skipped).min(offset.saturating_sub(self.wanted_from));
        let data = bytes::Bytes::from(data).split_off(unwanted as usize);
        (!data.is_empty() || skipped > 0).then(|| Event::Output(Chunk { offset, data, skipped, ..self.next }))
    }

    fn flush(&mut self) -> Option<Event> {
        let rest = std::mem::take(&mut self.masker).finish();
        self.chunk(rest)
    }
}

fn masked(events: impl AsyncStream<Item = Result<Event>>, from: [u64; 2]) -> impl AsyncStream<Item = Result<Event>> {
    let mut streams = Stream::BOTH.map(|stream| {
        let (wanted_from, data) = (from[stream as usize], Default::default());
        let next = Chunk { stream, offset: wanted_from.saturating_sub(WINDOW as u64), data, skipped: 0 };
        Masking { masker: Masker::default(), next, wanted_from }
    });
    events.flat_map(move |event| {
        let mut shown = Vec::new();
        match event {
            Ok(Event::Output(chunk)) => {
                let masking = &mut streams[chunk.stream as usize];
                if chunk.skipped > 0 {
                    shown.extend(masking.flush().map(Ok));
                    (masking.next.offset, masking.next.skipped) = (chunk.offset, chunk.skipped);
                }
                let data = masking.masker.update(&chunk.data);
                shown.extend(masking.chunk(data).map(Ok));
            }
            Ok(Event::Call(call)) if call.is_finished() => {
                shown.extend(streams.iter_mut().filter_map(Masking::flush).chain([Event::Call(call)]).map(Ok));
            }
            other => shown.push(other),
        }
        futures::stream::iter(shown)
    })
}
