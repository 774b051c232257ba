//! Reading requests within limits, and writing JSON: plain, or in the envelopes of a Connect stream.

use std::{convert::Infallible, io, pin::pin, sync::Arc, time::Duration};

use async_stream::stream;
use axum::{
    body::{Body, Bytes, HttpBody},
    extract::Query,
    http::{Uri, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
};
use futures::{Stream, StreamExt, TryStreamExt};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt},
    time::timeout,
};
use tokio_util::io::StreamReader;

use super::problem::{Answer, Kind, Problem};
use crate::resources::{Permit, Resources, Tenant};

const MAX_MESSAGE: usize = 4 << 20;
/// The time allowed from a message's first byte to its last.
const RECEIVE_TIMEOUT: Duration = Duration::from_secs(30);
const LONGEST_SILENCE: Duration = Duration::from_mins(5);
pub const STREAM_TYPE: &str = "application/connect+json";
/// The flags of an envelope.
const MESSAGE: u8 = 0;
const END_OF_STREAM: u8 = 2;

/// Reads one request's messages. The room of the latest is kept until the next, or until this is dropped.
pub struct Intake {
    resources: Arc<Resources>,
    tenant: Tenant,
    room: Option<Permit>,
}

impl Intake {
    pub fn new(resources: Arc<Resources>, tenant: Tenant) -> Self {
        Self { resources, tenant, room: None }
    }

    pub async fn take_room(&mut self, size: usize) -> Answer<()> {
        self.room = None;
        self.room = self.resources.messages.room_to_arrive(&self.tenant, size).await?;
        Ok(())
    }

    /// A body that is one JSON object. An empty body is an empty object.
    pub async fn json<T: DeserializeOwned>(&mut self, body: Body) -> Answer<T> {
        let size = body.size_hint().upper().map_or(MAX_MESSAGE, |size| size as usize);
        let bytes = self.read(reader(body), size).await?;
        parse(if bytes.is_empty() { b"{}" } else { &bytes })
    }

    /// The next message of a Connect stream, unless that has ended.
    pub async fn next<T: DeserializeOwned>(&mut self, stream: &mut (impl AsyncBufRead + Unpin)) -> Answer<Option<T>> {
        let head = async {
            match stream.fill_buf().await?.is_empty() {
                true => Ok(None),
                false => io::Result::Ok(Some((stream.read_u8().await?, stream.read_u32().await? as usize))),
            }
        };
        match timeout(LONGEST_SILENCE, head).await.map_err(unfinished)?.map_err(unfinished)? {
            None => Ok(None),
            Some((MESSAGE, size)) => parse(&self.read(stream.take(size as u64), size).await?).map(Some),
            Some(_) => Err(Kind::Invalid.because("a request's messages must not be compressed")),
        }
    }

    /// The one message of a request whose answer is a stream.
    pub async fn only<T: DeserializeOwned>(&mut self, body: Body) -> Answer<T> {
        let mut stream = reader(body);
        let message = self.next(&mut stream).await?.ok_or_else(|| Kind::Invalid.because("the request is empty"))?;
        // The server notices that a client has gone only once the request has been read to its end.
        match self.read(stream, 0).await?.is_empty() {
            true => Ok(message),
            false => Err(Kind::Invalid.because("the request has more than one message")),
        }
    }

    async fn read(&mut self, source: impl AsyncBufRead + Unpin, size: usize) -> Answer<Vec<u8>> {
        let too_large = || Kind::Invalid.because("a message is at most 4 MiB; send more in several, or as a file");
        if size > MAX_MESSAGE {
            return Err(too_large());
        } else if size > 0 {
            self.take_room(size).await?;
        }
        let mut bytes = Vec::new();
        let mut source = source.take(size as u64 + 1);
        timeout(RECEIVE_TIMEOUT, source.read_to_end(&mut bytes)).await.map_err(unfinished)?.map_err(unfinished)?;
        if bytes.len() > MAX_MESSAGE { Err(too_large()) } else { Ok(bytes) }
    }
}

pub fn reader(body: Body) -> impl AsyncBufRead + Unpin + Send {
    StreamReader::new(body.into_data_stream().map_err(io::Error::other))
}

pub fn unfinished(cause: impl std::fmt::Display) -> Problem {
    Kind::Invalid.because(format_args!("the request could not be read to its end: {cause}"))
}

pub fn query<T: DeserializeOwned>(uri: &Uri) -> Answer<T> {
    Query::try_from_uri(uri).map(|Query(query)| query).map_err(|error| Kind::Invalid.because(error.body_text()))
}

fn parse<T: DeserializeOwned>(json: &[u8]) -> Answer<T> {
    let unusable = |error| Kind::Invalid.because(format_args!("sandboxd cannot use this request: {error}"));
    serde_json::from_slice(json).map_err(unusable)
}

pub fn json_response(value: &Value) -> Response {
    ([(CONTENT_TYPE, "application/json")], value.to_string()).into_response()
}

/// A Connect stream. It ends at the first error, which its last envelope has.
pub fn stream_response(messages: impl Stream<Item = Answer<Value>> + Send + 'static) -> Response {
    let envelopes = stream! {
        let mut messages = pin!(messages);
        let end = loop {
            match messages.next().await {
                Some(Ok(message)) => yield envelope(MESSAGE, &message),
                Some(Err(problem)) => break json!({ "error": problem.in_connect() }),
                None => break json!({}),
            }
        };
        yield envelope(END_OF_STREAM, &end);
    };
    // Without the second header, nginx would hold output back.
    let headers = [("content-type", STREAM_TYPE), ("x-accel-buffering", "no")];
    (headers, Body::from_stream(envelopes.map(Ok::<_, Infallible>))).into_response()
}

fn envelope(flags: u8, message: &Value) -> Bytes {
    let json = message.to_string();
    [&[flags][..], &(json.len() as u32).to_be_bytes(), json.as_bytes()].concat().into()
}
