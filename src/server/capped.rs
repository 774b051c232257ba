//! A limit on the connections that one gRPC listener holds at a time.

use std::{
    future::ready,
    io::{IoSlice, Result},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use futures::{Stream, TryStreamExt};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    sync::{OwnedSemaphorePermit, Semaphore},
};
use tonic::transport::server::Connected;

const MAX_CONNECTIONS: usize = 4096;

/// A connection that counts against the limit until it is dropped.
pub struct Counted<T> {
    stream: T,
    _place: OwnedSemaphorePermit,
}

/// Closes connections over the limit at once, so that callers cannot use up the descriptors that sandboxes need.
pub fn capped<T>(connections: impl Stream<Item = Result<T>>) -> impl Stream<Item = Result<Counted<T>>> {
    let room = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    let mut was_full = false;
    connections.try_filter_map(move |stream| {
        let place = room.clone().try_acquire_owned().ok();
        if place.is_none() && !was_full {
            tracing::warn!("refusing gRPC connections: {MAX_CONNECTIONS} are open; have callers share or close theirs");
        }
        was_full = place.is_none();
        ready(Ok(place.map(|place| Counted { stream, _place: place })))
    })
}

impl<T: Connected> Connected for Counted<T> {
    type ConnectInfo = T::ConnectInfo;

    fn connect_info(&self) -> Self::ConnectInfo {
        self.stream.connect_info()
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for Counted<T> {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for Counted<T> {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_write_vectored(mut self: Pin<&mut Self>, context: &mut Context, parts: &[IoSlice]) -> Poll<Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(context, parts)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
