//! Limits the time and memory that a request may take on its way in, and that its response may take on its way out.
//! Each gRPC message is buffered until it is complete.

use std::{sync::Arc, time::Duration};

use axum::{
    BoxError,
    body::{Body, BodyDataStream},
    extract::{Request, State},
    middleware::Next,
    response::Response,
};
use bytes::{Bytes, BytesMut};
use futures::{FutureExt, Stream, TryStreamExt};
use parking_lot::Mutex;
use prost::encoding::{DecodeContext, decode_key, skip_field};
use tokio::time::timeout;
use tonic::Status;

use super::status;
use crate::{
    model::{Error, Name},
    resources::{Permit, Resources, Tenant, metered},
    supervisor::Caller,
};

/// The size of gRPC's message prefix: a compression flag and a length.
pub const PREFIX: usize = 5;
const MAX_MESSAGE: usize = 4 << 20;
/// Health checks need no token, so their messages are kept small.
const MAX_HEALTH_MESSAGE: usize = 1 << 10;
/// The most top-level fields in a message. A two-byte field can take hundreds of bytes once it is decoded.
const MAX_FIELDS: usize = 250_000;
/// The time allowed from a message's first byte to its last.
const RECEIVE_TIMEOUT: Duration = Duration::from_secs(30);

/// The room of the request's latest large message. That is kept until the handler wants the next one, or has answered.
type Room = Arc<Mutex<Option<Permit>>>;

/// A handler puts this in its response to have that count against an organization, whoever the caller is.
#[derive(Clone)]
pub struct OnBehalfOf(pub Name);

pub async fn bound(State(resources): State<Arc<Resources>>, request: Request, next: Next) -> Response {
    // Only health checks have no caller.
    let caller = request.extensions().get::<Caller>().map(Caller::tenant);
    let most = if caller.is_some() { MAX_MESSAGE } else { MAX_HEALTH_MESSAGE };
    let tenant = caller.clone().unwrap_or_else(|| Tenant::new("", ""));
    let room = Room::default();
    let arriving = |body: Body| Arriving {
        data: body.into_data_stream(),
        held: BytesMut::new(),
        most,
        resources: resources.clone(),
        tenant: tenant.clone(),
        room: room.clone(),
    };
    let request = request.map(|body| Body::from_stream(messages(arriving(body))));
    if caller.is_none() {
        return next.run(request).await;
    }
    let counted = match resources.messages.open(&tenant) {
        Ok(counted) => counted,
        Err(error) => return Status::from(error).into_http(),
    };
    let response = next.run(request).await;
    let tenant = response.extensions().get().map_or(tenant, |OnBehalfOf(org)| Tenant::new(org, ""));
    metered(&resources, tenant, counted, response, |error| Ok(status::as_trailers(error)))
}

fn messages(mut arriving: Arriving) -> impl Stream<Item = Result<Bytes, BoxError>> {
    async_stream::try_stream! {
        while arriving.has_more().await? {
            let late = |_| Status::from(Error::invalid("a message took over 30 seconds to arrive; send smaller ones"));
            yield timeout(RECEIVE_TIMEOUT, arriving.message()).await.map_err(late)??;
        }
    }
}

struct Arriving {
    data: BodyDataStream,
    held: BytesMut,
    /// The size limit of a message.
    most: usize,
    resources: Arc<Resources>,
    tenant: Tenant,
    room: Room,
}

impl Arriving {
    /// Waits for the next message to begin. The previous message gives up its room, unless the stream has already
    /// ended: then it keeps the room while it is being handled.
    async fn has_more(&mut self) -> Result<bool, BoxError> {
        let last = self.room.lock().take();
        if let Some(has_more) = self.reaches(1).now_or_never().transpose()? {
            *self.room.lock() = last.filter(|_| !has_more);
            return Ok(has_more);
        }
        drop(last);
        self.reaches(1).await
    }

    /// Reads one complete message, including its prefix.
    async fn message(&mut self) -> Result<Bytes, BoxError> {
        let most = self.most;
        self.reaches(PREFIX).await?;
        let length = self.held.first_chunk().map_or(0, |&[_, a, b, c, d]| u32::from_be_bytes([a, b, c, d]));
        let end = PREFIX + length as usize;
        if length as usize > most {
            return Err(Status::out_of_range(format!("a message is at most {most} bytes, not {length}")).into());
        }
        let room = self.resources.messages.room_to_arrive(&self.tenant, length as usize).await.map_err(Status::from)?;
        *self.room.lock() = room;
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
