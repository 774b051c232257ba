//! Reading and following the records of calls.

use std::sync::Arc;

use async_stream::try_stream;
use futures::Stream as AsyncStream;

use super::{Chunk, Supervisor, call::Call, output, stopping};
use crate::model::*;

pub enum Event {
    Call(Arc<ToolCall>),
    Output(Chunk),
}

impl Supervisor {
    pub async fn get_call(&self, id: &Id) -> Result<Arc<ToolCall>> {
        Ok(self.call(id).await?.current())
    }

    /// The flag says whether another page follows.
    pub async fn list_calls(&self, filter: &CallFilter, page: &Page) -> Result<(Vec<ToolCall>, bool)> {
        self.store.list_calls(filter, page).await
    }

    pub async fn watch_call(
        self: &Arc<Self>,
        id: &Id,
        offsets: [u64; 2],
    ) -> Result<impl AsyncStream<Item = Result<Event>> + use<>> {
        Ok(self.follow(self.call(id).await?, offsets))
    }

    /// The pending calls, oldest first, then every change to or from pending.
    pub fn watch_pending(&self, org: Option<Name>) -> impl AsyncStream<Item = Result<Arc<ToolCall>>> + use<> {
        let (mut feed, stopped) = (self.pending_feed.subscribe(), self.stopping.clone());
        let mut pending: Vec<_> = self.calls.lock().values().map(|call| call.current()).collect();
        pending.retain(|call| call.state == CallState::Pending);
        pending.sort_by(|a, b| a.id.cmp(&b.id));
        let is_wanted = move |call: &ToolCall| org.as_ref().is_none_or(|org| *org == call.key.org);
        try_stream! {
            for call in pending.into_iter().filter(|call| is_wanted(call)) {
                yield call;
            }
            loop {
                let change = stopped.run_until_cancelled(feed.recv()).await.ok_or_else(stopping)?;
                let call = change.map_err(|_| Reason::Interrupted.because("this watcher fell too far behind"))?;
                if is_wanted(&call) {
                    yield call;
                }
            }
        }
    }

    pub(super) async fn call(&self, id: &Id) -> Result<Arc<Call>> {
        if let Some(call) = self.calls.lock().get(id) {
            return Ok(call.clone());
        }
        match self.store.call(id).await? {
            Some(call) if call.is_finished() => Ok(Call::new(call)),
            // An unfinished call has no task only while the daemon stops.
            Some(_) => Err(stopping()),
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
                for (at, stream) in Stream::BOTH.into_iter().enumerate() {
                    let path = this.dir.output(&record.session_id, &record.id, stream);
                    if let Some(chunk) = output::read(path, stream, offsets[at], extents[at], record.is_finished()).await? {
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
