//! Streams a call's state changes and output to the browser.

use std::pin::pin;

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

use super::{
    page::Answer,
    preview::inert,
    text::Show,
    viewer::{Shared, Viewing},
};
use crate::{
    model::*,
    supervisor::{Chunk, Event},
};

/// The most bytes of each output stream that a page shows.
const SHOWN_BYTES: u64 = 256 << 10;

#[derive(Deserialize)]
pub struct Which {
    #[serde(default)]
    stderr: bool,
}

pub async fn events(State(supervisor): Shared, Extension(viewer): Viewing, Path(id): Path<Id>) -> Answer {
    let events = supervisor.gate.calls().watch(&viewer.authorize()?, &id, [0, 0]).await?;
    let send = |name, data: serde_json::Value| sse::Event::default().event(name).data(data.to_string());
    let messages = async_stream::stream! {
        let mut events = pin!(events);
        let mut unfinished = [Vec::new(), Vec::new()];
        let mut is_cut = [false; 2];
        while let Ok(Some(event)) = events.try_next().await {
            match event {
                Event::Call(call) => {
                    let digest = call.review.as_ref().map(|review| review.digest);
                    yield Ok::<_, Error>(send("call", json!({ "state": call.state, "digest": digest })));
                }
                Event::Output(Chunk { stream, .. }) if is_cut[stream as usize] => {}
                Event::Output(Chunk { stream, offset, data, skipped }) => {
                    let room = if skipped > 0 { 0 } else { SHOWN_BYTES.saturating_sub(offset) as usize };
                    let text = whole_characters(&mut unfinished[stream as usize], &data[..data.len().min(room)]);
                    let cut = skipped > 0 || data.len() > room;
                    is_cut[stream as usize] = cut;
                    let spans = text.replace("\r\n", "\n").in_lines().0;
                    yield Ok(send("output", json!({ "stream": stream.to_string(), "spans": spans, "cut": cut })));
                }
            }
        }
    };
    Ok(Sse::new(viewer.while_signed_in(&supervisor, messages)).keep_alive(KeepAlive::default()).into_response())
}

pub async fn download(
    State(supervisor): Shared,
    Extension(viewer): Viewing,
    Path(id): Path<Id>,
    Query(Which { stderr }): Query<Which>,
) -> Answer {
    let wanted = if stderr { Stream::Stderr } else { Stream::Stdout };
    let events = supervisor.gate.calls().watch(&viewer.authorize()?, &id, [0, 0]).await?;
    let content = events.try_filter_map(move |event| {
        std::future::ready(Ok(match event {
            Event::Output(Chunk { stream, data, skipped, .. }) if stream == wanted => {
                let gap = if skipped > 0 { format!("\n[{skipped} bytes are not kept]\n") } else { String::new() };
                Some([gap.as_bytes(), &data].concat().into())
            }
            _ => None,
        }))
    });
    Ok(inert(None, viewer.while_signed_in(&supervisor, content)))
}

/// Decodes the complete characters received so far. An incomplete UTF-8 sequence at the end stays in `held`.
fn whole_characters(held: &mut Vec<u8>, data: &[u8]) -> String {
    held.extend(data);
    let length = whole_length(held);
    let whole: Vec<_> = held.drain(..length).collect();
    String::from_utf8_lossy(&whole).into_owned()
}
