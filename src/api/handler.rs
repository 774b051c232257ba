//! What the handlers of all three services share.

use std::{pin::Pin, sync::Arc, time::Duration};

use futures::{Stream, TryStreamExt};
use tonic::{Response, Status, Streaming};

use super::intake::OnBehalfOf;
use crate::{
    cluster::Peers,
    model::{self, Error},
    supervisor::Supervisor,
};

/// How long the next message of a client's stream may take.
pub const MESSAGE_TIMEOUT: Duration = Duration::from_mins(5);

pub type Reply<T> = Result<Response<T>, Status>;
pub type Items<T> = Pin<Box<dyn Stream<Item = Result<T, Status>> + Send>>;

#[derive(Clone)]
pub struct Api {
    pub supervisor: Arc<Supervisor>,
    /// Absent outside a cluster.
    pub peers: Option<Arc<Peers>>,
}

pub fn reply<T>(message: impl Into<T>) -> Reply<T> {
    Ok(Response::new(message.into()))
}

pub fn stream<T: 'static>(items: impl Stream<Item = model::Result<T>> + Send + 'static) -> Reply<Items<T>> {
    Ok(Response::new(Box::pin(items.map_err(Status::from))))
}

/// Has what the caller leaves unread count against the organization whose files or output it is.
pub fn on_behalf_of<T>(org: model::Name, reply: Reply<T>) -> Reply<T> {
    let mut response = reply?;
    response.extensions_mut().insert(OnBehalfOf(org));
    Ok(response)
}

/// The next message of a client stream. It is an error for the stream to end before a message with `complete`.
pub async fn next<T>(messages: &mut Streaming<T>) -> model::Result<T> {
    match tokio::time::timeout(MESSAGE_TIMEOUT, messages.message()).await {
        Ok(Ok(Some(message))) => Ok(message),
        Ok(Ok(None)) => {
            Err(Error::invalid("the stream ended before a message with `complete`, so nothing was changed"))
        }
        Ok(Err(status)) => Err(broken_off(status)),
        Err(_) => Err(Error::invalid("the stream was silent for five minutes, so nothing was changed")),
    }
}

/// The error for a client stream that failed. It is retryable only for a full buffer or a lost connection.
pub fn broken_off(status: Status) -> Error {
    let message = format!("the stream broke off: {}", status.message());
    if status.code() == tonic::Code::Unavailable { Error::provider(message) } else { Error::invalid(message) }
}
