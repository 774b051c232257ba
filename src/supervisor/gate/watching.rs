//! Following calls as they change: one call with its output, or all that are pending.

use std::sync::Arc;

use async_stream::try_stream;
use futures::{Stream as AsyncStream, StreamExt};

use super::{
    call::Call,
    calls::Calls,
    output::{self, Chunk},
};
use crate::{
    model::*,
    policy::{credentials::WINDOW, masking::Masker},
    supervisor::{
        access::{Authorized, Caller, rights},
        shared::stopping,
    },
};

pub enum Event {
    Call(Arc<ToolCall>),
    Output(Chunk),
}

impl Calls {
    /// Only the principal that made the call gets its output unmasked. If the call has finished already, its output is
    /// followed by what its background job has written so far. Without offsets, only new output is given.
    pub async fn watch(
        self: &Arc<Self>,
        caller: &Authorized<rights::WatchToolCall>,
        id: &Id,
        offsets: Option<[u64; 2]>,
    ) -> Result<impl AsyncStream<Item = Result<Event>> + use<>> {
        let call = self.find_for(caller, id).await?;
        let offsets = offsets.unwrap_or_else(|| call.output.extents().map(|extent| extent.written));
        let with_background = call.current().is_finished().then(|| call.output.extents());
        if caller.made(&call.current()) && caller.user().is_none() {
            return Ok(self.follow(call, offsets, with_background).left_stream());
        }
        // The reading begins earlier, since the offset may be in the middle of a credential.
        let earlier = offsets.map(|offset| offset.saturating_sub(WINDOW as u64));
        Ok(masked(self.follow(call, earlier, with_background), offsets).right_stream())
    }

    /// Whether a finished call had output, and all of that has gone with its workspace or to make room.
    pub fn is_output_erased(&self, call: &ToolCall) -> bool {
        let Some(result) = call.result.as_ref().filter(|_| call.is_finished()) else { return false };
        let mut written =
            Stream::BOTH.into_iter().filter(|it| result.all_output()[*it as usize].written > 0).peekable();
        written.peek().is_some() && written.all(|it| !self.shared.dir.output(&call.session_id, &call.id, it).exists())
    }

    /// Those of `known` that are not pending, then the pending calls, oldest first, then every change to or from pending.
    pub fn watch_pending(
        self: &Arc<Self>,
        caller: Authorized<rights::WatchPending>,
        org: Option<Name>,
        conversation: Option<ConversationId>,
        known: Vec<Id>,
    ) -> impl AsyncStream<Item = Result<Arc<ToolCall>>> + use<> {
        let this = self.clone();
        let mut feed = self.subscribe_to_pending();
        let filter =
            CallFilter { org, conversation, state: Some(CallState::Pending), oldest_first: true, ..Default::default() };
        try_stream! {
            for id in known {
                let settled = this.call_in_task(id).await?.filter(|call| call.state != CallState::Pending);
                if let Some(call) = settled.filter(|call| caller.sees(call, this.shared.config().policy())) {
                    yield Arc::new(call);
                }
            }
            let mut next = Some(Page { size: 200, before: None });
            while let Some(page) = next {
                let (calls, more) = this.page_in_task(&caller, &filter, &page).await?;
                next = calls.last().filter(|_| more).map(|last| Page { before: Some(last.id.clone()), ..page });
                for listed in calls {
                    // A listing leaves out the files, so the call is read again.
                    let whole = this.call_in_task(listed.id).await?;
                    if let Some(call) = whole.filter(|call| call.state == CallState::Pending) {
                        yield Arc::new(call);
                    }
                }
            }
            loop {
                let change = this.shared.tasks.unless_stopping(feed.recv()).await?.ok().flatten();
                let call = change.ok_or_else(|| Reason::Interrupted.because("this watcher has missed some changes"))?;
                let is_wanted = filter.org.iter().all(|org| *org == call.key.org)
                    && filter.conversation.iter().all(|conversation| *conversation == call.key.conversation);
                if is_wanted && caller.sees(&call, this.shared.config().policy()) {
                    yield call;
                }
            }
        }
    }

    /// A stream is not polled while its caller does not read, so a query inside it could keep its connection for good.
    async fn page_in_task(
        self: &Arc<Self>,
        caller: &Caller,
        filter: &CallFilter,
        page: &Page,
    ) -> Result<(Vec<ToolCall>, bool)> {
        let (this, caller, filter, page) = (self.clone(), caller.clone(), filter.clone(), page.clone());
        self.shared.tasks.detach(async move { this.list_visible(&caller, filter, &page).await }).await
    }

    async fn call_in_task(&self, id: Id) -> Result<Option<ToolCall>> {
        let shared = self.shared.clone();
        self.shared.tasks.detach(async move { shared.store.call(&id).await }).await
    }

    /// Each state of the call and its output from `offsets` on, ending with the finished call. The output ends
    /// where the command's own does, unless `up_to` says otherwise.
    pub(super) fn follow(
        self: &Arc<Self>,
        call: Arc<Call>,
        mut offsets: [u64; 2],
        up_to: Option<[OutputExtent; 2]>,
    ) -> impl AsyncStream<Item = Result<Event>> + use<> {
        let this = self.clone();
        let account = self.account_of(&call.current());
        try_stream! {
            let mut records = call.watch();
            let mut outputs = call.output.watch();
            let mut shown = 0;
            loop {
                // The order matters: a call that was over or finished had written all its output by then.
                let is_over = call.is_over();
                let record = records.borrow_and_update().clone();
                let written = *outputs.borrow_and_update();
                let extents = up_to.unwrap_or_else(|| call.output.without_background(written));
                if record.revision > shown && !record.is_finished() {
                    shown = record.revision;
                    yield Event::Call(record.clone());
                }

                let before = offsets;
                let with_ring = record.is_finished() || record.request.command().is_some_and(Command::is_interactive);
                for (at, stream) in Stream::BOTH.into_iter().enumerate() {
                    let path = this.shared.dir.output(&record.session_id, &record.id, stream);
                    let next = output::read(&account, path, &call.output, stream, offsets[at], extents[at], with_ring);
                    if let Some(chunk) = next.await? {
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
                    () = call.over() => {}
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
        let wanted_from = from[stream as usize];
        let data = Default::default();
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
                    masking.next.offset = chunk.offset;
                    masking.next.skipped = chunk.skipped;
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
