//! Streams a call's state changes and output to the browser.

use std::{pin::pin, time::Duration};

use axum::{
    Extension,
    extract::{Path, Query, State},
    response::{
        IntoResponse,
        sse::{self, KeepAlive, Sse},
    },
};
use futures::TryStreamExt;
use serde::Deserialize;
use serde_json::json;
use tokio::time::{Instant, timeout_at};

use super::{
    page::Answer,
    text::Show,
    viewer::{Shared, Viewing},
};
use crate::{
    model::*,
    supervisor::{Chunk, Event},
};

/// The most bytes of each output stream that a page shows.
const SHOWN_BYTES: u64 = 256 << 10;
const BRIEF: Duration = Duration::from_millis(300);

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Wanted {
    /// How much of each stream the page has already.
    stdout: u32,
    stderr: u32,
    /// A brief stream holds none of a browser's few connections for long, and passes a proxy that buffers. Its last
    /// event, `end`, says whether all has been sent.
    brief: bool,
}

pub async fn events(
    State(supervisor): Shared,
    Extension(viewer): Viewing,
    Path(id): Path<Id>,
    Query(Wanted { stdout, stderr, brief }): Query<Wanted>,
) -> Answer {
    let events =
        supervisor.gate.calls().watch(&viewer.authorize()?, &id, Some([stdout, stderr].map(u64::from))).await?;
    let send = |name, data: serde_json::Value| sse::Event::default().event(name).data(data.to_string());
    let messages = async_stream::stream! {
        let mut events = pin!(events);
        let mut unfinished = [Vec::new(), Vec::new()];
        let mut is_cut = [false; 2];
        let deadline = Instant::now() + BRIEF;
        loop {
            let next = if brief { timeout_at(deadline, events.try_next()).await } else { Ok(events.try_next().await) };
            let Ok(Ok(Some(event))) = next else {
                if brief {
                    yield Ok(send("end", json!({ "complete": matches!(next, Ok(Ok(None))) })));
                }
                break;
            };
            match event {
                Event::Call(call) => {
                    let digest = call.review.as_ref().map(|review| review.digest);
                    let (state, revision, is_over) = (call.state, call.revision, !call.can_be_cancelled());
                    let news = json!({ "state": state, "digest": digest, "revision": revision, "over": is_over });
                    yield Ok::<_, Error>(send("call", news));
                }
                Event::Output(Chunk { stream, .. }) if is_cut[stream as usize] => {}
                Event::Output(Chunk { stream, offset, data, skipped }) => {
                    let room = if skipped > 0 { 0 } else { SHOWN_BYTES.saturating_sub(offset) as usize };
                    let text = whole_characters(&mut unfinished[stream as usize], &data[..data.len().min(room)]);
                    let cut = skipped > 0 || data.len() > room;
                    is_cut[stream as usize] = cut;
                    let spans = text.replace("\r\n", "\n").in_lines().0;
                    let end = offset + data.len() as u64 - unfinished[stream as usize].len() as u64;
                    let next = if cut { u32::MAX.into() } else { end };
                    let stream = stream.to_string();
                    yield Ok(send("output", json!({ "stream": stream, "spans": spans, "cut": cut, "next": next })));
                }
            }
        }
    };
    Ok(Sse::new(viewer.while_signed_in(&supervisor, messages)).keep_alive(KeepAlive::default()).into_response())
}

/// Decodes the complete characters received so far. An incomplete UTF-8 sequence at the end stays in `held`.
fn whole_characters(held: &mut Vec<u8>, data: &[u8]) -> String {
    held.extend(data);
    let length = whole_length(held);
    let whole: Vec<_> = held.drain(..length).collect();
    String::from_utf8_lossy(&whole).into_owned()
}
