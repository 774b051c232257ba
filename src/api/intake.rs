//! Hands each request's messages on whole, and bounds the time and memory that one may take while it arrives.

use std::{sync::Arc, time::Duration};

use axum::{
    BoxError,
    body::{Body, BodyDataStream},
    extract::{Request, State},
    middleware::Next,
    response::Response,
};
use bytes::{Bytes, BytesMut};
use futures::{Stream, TryStreamExt};
use prost::encoding::{DecodeContext, decode_key, skip_field};
use tokio::{sync::Semaphore, time::timeout};
use tonic::Status;

use super::auth::is_health;
use crate::model::Error;

/// A flag and a length come before each message.
pub const PREFIX: usize = 5;
/// For all the messages that are arriving.
pub const ROOM: usize = 128 << 20;
/// One of this size needs no room, so that large ones cannot keep ordinary calls out.
const SMALL: usize = 64 << 10;
const MAX_MESSAGE: usize = 4 << 20;
/// Whoever asks needs no token.
const MAX_HEALTH_MESSAGE: usize = 1 << 10;
/// A field of two bytes can take hundreds once it is decoded.
const MAX_FIELDS: usize = 250_000;
/// From a message's first byte to its last.
const PATIENCE: Duration = Duration::from_secs(30);

pub async fn bound(State(room): State<Arc<Semaphore>>, request: Request, next: Next) -> Response {
    let most = if is_health(request.uri()) { MAX_HEALTH_MESSAGE } else { MAX_MESSAGE };
    next.run(request.map(|body| Body::from_stream(messages(body, room, most)))).await
}

fn messages(body: Body, room: Arc<Semaphore>, most: usize) -> impl Stream<Item = Result<Bytes, BoxError>> {
    async_stream::try_stream! {
        let mut arriving = Arriving { data: body.into_data_stream(), held: BytesMut::new() };
        while arriving.reaches(1).await? {
            let late = |_| Status::from(Error::invalid("a message took over 30 seconds to arrive; send smaller ones"));
            yield timeout(PATIENCE, arriving.message(&room, most)).await.map_err(late)??;
        }
    }
}

struct Arriving {
    data: BodyDataStream,
    held: BytesMut,
}

impl Arriving {
    /// With its prefix.
    async fn message(&mut self, room: &Semaphore, most: usize) -> Result<Bytes, BoxError> {
        self.reaches(PREFIX).await?;
        let length = self.held.first_chunk().map_or(0, |&[_, a, b, c, d]| u32::from_be_bytes([a, b, c, d]));
        let end = PREFIX + length as usize;
        if length as usize > most {
            return Err(Status::out_of_range(format!("a message is at most {most} bytes, not {length}")).into());
        }
        // To wait for room would stall the connection, and with it the messages that are to give some back.
        let busy = |_| Status::from(Error::provider("too many large messages are arriving at once"));
        let _room = (length as usize > SMALL).then(|| room.try_acquire_many(length)).transpose().map_err(busy)?;
        if !self.reaches(end).await? {
            return Err(Status::from(Error::invalid("the stream ended inside a message")).into());
        }
        // A copy, so that a stream which now falls silent keeps nothing of this message's buffer.
        let rest = BytesMut::from(&self.held.split_off(end)[..]);
        let message = std::mem::replace(&mut self.held, rest).freeze();
        if fields(&message[PREFIX..]).nth(MAX_FIELDS).is_some() {
            let refusal = Error::invalid(format_args!("a message holds at most {MAX_FIELDS} items; send several"));
            return Err(Status::from(refusal).into());
        }
        Ok(message)
    }

    /// False if the stream ends first.
    async fn reaches(&mut self, length: usize) -> Result<bool, BoxError> {
        while self.held.len() < length {
            let Some(data) = self.data.try_next().await? else { return Ok(false) };
            self.held.extend_from_slice(&data);
        }
        Ok(true)
    }
}

/// Those at the top level, for as long as they are well-formed.
fn fields(mut message: &[u8]) -> impl Iterator<Item = ()> {
    std::iter::from_fn(move || {
        let (tag, kind) = (!message.is_empty()).then(|| decode_key(&mut message))?.ok()?;
        skip_field(kind, tag, &mut message, DecodeContext::default()).ok()
    })
}
