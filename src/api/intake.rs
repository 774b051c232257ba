//! Buffers each gRPC message until it is complete, and limits the time and memory that receiving it may take.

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

/// The size of gRPC's message prefix: a compression flag and a length.
pub const PREFIX: usize = 5;
/// The memory budget shared by all large messages that are being received.
pub const MAX_ARRIVING_BYTES: usize = 128 << 20;
/// Messages up to this size are exempt from the budget, so that large ones cannot starve ordinary calls.
const MAX_SMALL: usize = 64 << 10;
const MAX_MESSAGE: usize = 4 << 20;
/// Health checks need no token, so their messages are kept small.
const MAX_HEALTH_MESSAGE: usize = 1 << 10;
/// The most top-level fields in a message. A two-byte field can take hundreds of bytes once it is decoded.
const MAX_FIELDS: usize = 250_000;
/// The time allowed from a message's first byte to its last.
const RECEIVE_TIMEOUT: Duration = Duration::from_secs(30);

pub async fn bound(State(room): State<Arc<Semaphore>>, request: Request, next: Next) -> Response {
    let most = if is_health(request.uri()) { MAX_HEALTH_MESSAGE } else { MAX_MESSAGE };
    next.run(request.map(|body| Body::from_stream(messages(body, room, most)))).await
}

fn messages(body: Body, room: Arc<Semaphore>, most: usize) -> impl Stream<Item = Result<Bytes, BoxError>> {
    async_stream::try_stream! {
        let mut arriving = Arriving { data: body.into_data_stream(), held: BytesMut::new() };
        while arriving.reaches(1).await? {
            let late = |_| Status::from(Error::invalid("a message took over 30 seconds to arrive; send smaller ones"));
            yield timeout(RECEIVE_TIMEOUT, arriving.message(&room, most)).await.map_err(late)??;
        }
    }
}

struct Arriving {
    data: BodyDataStream,
    held: BytesMut,
}

impl Arriving {
    /// Reads one complete message, including its prefix.
    async fn message(&mut self, room: &Semaphore, most: usize) -> Result<Bytes, BoxError> {
        self.reaches(PREFIX).await?;
        let length = self.held.first_chunk().map_or(0, |&[_, a, b, c, d]| u32::from_be_bytes([a, b, c, d]));
        let end = PREFIX + length as usize;
        if length as usize > most {
            return Err(Status::out_of_range(format!("a message is at most {most} bytes, not {length}")).into());
        }
        // Fail instead of waiting: a wait would stall the connection, including messages that would free memory.
        let busy = |_| Status::from(Error::provider("too many large messages are arriving at once"));
        let _room = (length as usize > MAX_SMALL).then(|| room.try_acquire_many(length)).transpose().map_err(busy)?;
        if !self.reaches(end).await? {
            return Err(Status::from(Error::invalid("the stream ended inside a message")).into());
        }
        // Copy the remainder, so that a stream which now goes idle does not keep this message's buffer alive.
        let rest = BytesMut::from(&self.held.split_off(end)[..]);
        let message = std::mem::replace(&mut self.held, rest).freeze();
        if fields(&message[PREFIX..]).nth(MAX_FIELDS).is_some() {
            let refusal = Error::invalid(format_args!("a message holds at most {MAX_FIELDS} items; send several"));
            return Err(Status::from(refusal).into());
        }
        Ok(message)
    }

    /// Reads until `length` bytes are buffered. Returns false if the stream ends first.
    async fn reaches(&mut self, length: usize) -> Result<bool, BoxError> {
        while self.held.len() < length {
            let Some(data) = self.data.try_next().await? else { return Ok(false) };
            self.held.extend_from_slice(&data);
        }
        Ok(true)
    }
}

/// Yields once for each top-level field of a protobuf message, stopping at the first malformed one.
fn fields(mut message: &[u8]) -> impl Iterator<Item = ()> {
    std::iter::from_fn(move || {
        let (tag, kind) = (!message.is_empty()).then(|| decode_key(&mut message))?.ok()?;
        skip_field(kind, tag, &mut message, DecodeContext::default()).ok()
    })
}
