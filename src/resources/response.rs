//! Counts the bytes of a response that the HTTP server holds because the caller has not read them.

use std::{
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    task::{Context, Poll, ready},
};

use axum::{body::Body, response::Response};
use bytes::Bytes;
use futures::task::AtomicWaker;
use hyper::body::{Body as HttpBody, Frame, SizeHint};
use parking_lot::Mutex;

use super::{Permit, Resources, Tenant, messages::MAX_SMALL_PIECE};
use crate::model::Error;

/// Makes the last frame of a response that is cut short.
type Refuse = fn(Error) -> Result<Frame<Bytes>, axum::Error>;

struct Metered {
    body: Body,
    resources: Arc<Resources>,
    tenant: Tenant,
    meter: Arc<Meter>,
    refuse: Refuse,
}

/// What one response holds. It outlives the body for as long as any of its pieces is unsent.
struct Meter {
    unsent: AtomicUsize,
    all_sent: AtomicWaker,
    /// The most that was ever unsent, since an encoder keeps its buffer until its stream ends.
    peak: Mutex<Permit>,
    _request: Permit,
}

/// A piece of a response, which the server drops once it has written it to the socket.
struct Piece {
    data: Bytes,
    meter: Arc<Meter>,
}

/// Has `response` count against `tenant`, and keep `request` until it has been sent.
pub fn metered(
    resources: &Arc<Resources>,
    tenant: Tenant,
    request: Permit,
    response: Response,
    refuse: Refuse,
) -> Response {
    let peak = Mutex::new(resources.messages.count_unsent(&tenant));
    let meter = Arc::new(Meter { unsent: AtomicUsize::new(0), all_sent: AtomicWaker::new(), peak, _request: request });
    response.map(|body| Body::new(Metered { body, resources: resources.clone(), tenant, meter, refuse }))
}

impl Metered {
    fn is_held_back(&self, context: &Context) -> bool {
        let has_unsent = || self.meter.unsent.load(Ordering::Acquire) > 0;
        if !has_unsent() || !self.resources.messages.must_slow_down(&self.tenant) {
            return false;
        }
        self.meter.all_sent.register(context.waker());
        has_unsent()
    }

    fn count(&mut self, data: Bytes) -> Result<Frame<Bytes>, axum::Error> {
        if data.len() > MAX_SMALL_PIECE
            && let Err(error) = self.resources.messages.check_room_to_send(&self.tenant)
        {
            self.body = Body::empty();
            return (self.refuse)(error);
        }
        let unsent = self.meter.unsent.fetch_add(data.len(), Ordering::AcqRel) + data.len();
        self.meter.peak.lock().raise_to(unsent);
        Ok(Frame::data(Bytes::from_owner(Piece { data, meter: self.meter.clone() })))
    }
}

impl HttpBody for Metered {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        if self.is_held_back(context) {
            return Poll::Pending;
        }
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        Poll::Ready(frame.map(|frame| frame?.into_data().map_or_else(Ok, |data| self.count(data))))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl AsRef<[u8]> for Piece {
    fn as_ref(&self) -> &[u8] {
        &self.data
    }
}

impl Drop for Piece {
    fn drop(&mut self) {
        if self.meter.unsent.fetch_sub(self.data.len(), Ordering::AcqRel) == self.data.len() {
            self.meter.all_sent.wake();
        }
    }
}
