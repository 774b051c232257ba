//! Turns the body of an upload into the messages of StageFiles. It is one file's bytes, or a form of several files.

use std::{convert::Infallible, pin::pin};

use async_compression::tokio::bufread::GzipDecoder;
use axum::{
    body::{Body, Bytes},
    http::{HeaderMap, header::CONTENT_DISPOSITION},
};
use futures::{FutureExt, SinkExt, StreamExt, TryStreamExt, channel::mpsc, stream::BoxStream};
use multer::{Field, Multipart};
use tokio_util::io::ReaderStream;

use crate::{
    e2b::{
        body::{reader, unfinished},
        header,
        problem::{Answer, Kind, not_offered},
    },
    proto::{FilePart, StageFilesRequest},
};

const CHUNK: usize = 128 << 10;
/// The most that a form's parser may take in without giving anything out.
const MAX_UNPARSED: usize = 2 * CHUNK;
/// About the most that one upload holds in memory.
pub const MOST_HELD: usize = MAX_UNPARSED + 2 * CHUNK;

type Chunks = BoxStream<'static, std::io::Result<Bytes>>;
type Sender = mpsc::Sender<StageFilesRequest>;

/// Gives a form's parser a chunk only when it waits for one. Left to itself, it would read ahead without limit.
struct Feeder {
    source: Chunks,
    parser: mpsc::UnboundedSender<Result<Bytes, Infallible>>,
}

/// `path` is that of the only file. Without it, each file of a form has its own.
pub async fn send(headers: &HeaderMap, path: Option<String>, body: Body, mut sender: Sender) -> Answer<()> {
    if headers.keys().any(|name| name.as_str().starts_with("x-metadata-")) {
        return Err(not_offered("files' metadata"));
    }
    let mut chunks: Chunks = match header(headers, "content-encoding") {
        None | Some("identity") => ReaderStream::with_capacity(reader(body), CHUNK).boxed(),
        Some("gzip") => {
            let mut decoder = GzipDecoder::new(reader(body));
            decoder.multiple_members(true);
            ReaderStream::with_capacity(decoder, CHUNK).boxed()
        }
        Some(other) => return Err(not_offered(format_args!("uploads in the encoding {other:?}"))),
    };
    if let Ok(boundary) = multer::parse_boundary(header(headers, "content-type").unwrap_or_default()) {
        send_form(chunks, boundary, path, &mut sender).await?;
    } else {
        start_file(&mut sender, path).await?;
        while let Some(data) = chunks.try_next().await.map_err(unfinished)? {
            send_part(&mut sender, FilePart { data, ..Default::default() }).await;
        }
    }
    deliver(&mut sender, StageFilesRequest { complete: true, ..Default::default() }).await;
    Ok(())
}

async fn send_form(source: Chunks, boundary: String, path: Option<String>, sender: &mut Sender) -> Answer<()> {
    let (parser, fed) = mpsc::unbounded();
    let mut feeder = Feeder { source, parser };
    let mut form = Multipart::new(fed, boundary);
    while let Some(mut field) = feeder.run(form.next_field()).await? {
        if field.name() != Some("file") || (path.is_some() && field.index() > 0) {
            return Err(Kind::Invalid.because("a form has only parts named \"file\", and with a path only one"));
        }
        start_file(sender, Some(path.clone().map_or_else(|| name_of(&field), Ok)?)).await?;
        while let Some(data) = feeder.run(field.chunk()).await? {
            send_part(sender, FilePart { data, ..Default::default() }).await;
        }
    }
    // The server notices that a client has gone only once the request has been read to its end.
    feeder.source.next().await;
    Ok(())
}

/// Clients escape quotes, backslashes and controls, each in its own way and with no way back. So a name that may have
/// been escaped is refused, and never written to another path.
fn name_of(field: &Field) -> Answer<String> {
    let disposition = field.headers().get(CONTENT_DISPOSITION).map_or(&[][..], |it| it.as_bytes());
    let is_escape = |bytes: &[u8]| matches!(bytes, [b'%', b'0' | b'1', b'0'..=b'9' | b'A'..=b'F'] | b"%22");
    if disposition.contains(&b'\\') || disposition.windows(3).any(is_escape) {
        return Err(
            Kind::Invalid.because("a path has a quote, a backslash, a control or an escape; write that file alone")
        );
    }
    Ok(field.file_name().unwrap_or_default().into())
}

impl Feeder {
    async fn run<T>(&mut self, step: impl Future<Output = multer::Result<T>>) -> Answer<T> {
        let mut step = pin!(step);
        let mut unparsed = 0;
        loop {
            if let Some(done) = step.as_mut().now_or_never() {
                return done.map_err(unfinished);
            } else if unparsed > MAX_UNPARSED || self.parser.is_closed() {
                return Err(unfinished("a part of its form is cut off, or has headers of over 256 KiB"));
            }
            match self.source.try_next().await.map_err(unfinished)? {
                Some(chunk) => {
                    unparsed += chunk.len();
                    let _ = self.parser.unbounded_send(Ok(chunk));
                }
                None => self.parser.close_channel(),
            }
        }
    }
}

async fn start_file(sender: &mut Sender, path: Option<String>) -> Answer<()> {
    let path = path.filter(|path| !path.is_empty()).ok_or_else(|| Kind::Invalid.because("a file needs a path"))?;
    send_part(sender, FilePart { path, ..Default::default() }).await;
    Ok(())
}

async fn send_part(sender: &mut Sender, part: FilePart) {
    deliver(sender, StageFilesRequest { parts: vec![part], ..Default::default() }).await;
}

/// If the daemon has stopped reading, this waits for good, since its answer has the reason and ends the upload.
async fn deliver(sender: &mut Sender, message: StageFilesRequest) {
    if sender.feed(message).await.is_err() {
        std::future::pending::<()>().await;
    }
}
