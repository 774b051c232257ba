//! Brings files and folders out of a workspace, whose content is not trusted.

use std::{
    convert::Infallible,
    fs::{self, Permissions},
    io::{self, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    str::FromStr,
    time::SystemTime,
};

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;
use tonic::{Response, Status, Streaming};

use super::{Failure, Observer, Workspace, download_folder::FolderWriter, new_request_id};
use crate::{model::Hasher, proto::*};

/// A workspace path to download, and its local destination.
#[derive(Clone)]
pub struct Fetch {
    pub path: String,
    pub dest: Option<PathBuf>,
}

type Sent = Result<Response<Streaming<ReadFileResponse>>, Status>;

/// What a read's first message says.
enum Answer {
    Ready(Box<Download>),
    Pending(Box<ToolCall>),
}

/// A download in progress.
struct Download {
    file: File,
    messages: Streaming<ReadFileResponse>,
    observer: &'static dyn Observer,
}

/// A local file that takes its name only once it is complete.
pub(super) struct PartialFile {
    content: NamedTempFile,
    hasher: Hasher,
    local: PathBuf,
}

impl FromStr for Fetch {
    type Err = Infallible;

    /// `PATH[:DEST]`.
    fn from_str(text: &str) -> Result<Self, Infallible> {
        let (path, dest) = text.split_once(':').map_or((text, None), |(path, dest)| (path, Some(dest.into())));
        Ok(Self { path: path.into(), dest })
    }
}

impl Workspace {
    pub async fn fetch(&self, Fetch { path, dest }: &Fetch) -> Result<Vec<File>> {
        let download = self.read(path, dest.as_ref().is_none_or(|dest| dest != "-")).await?;
        let local = destination(&download.file.path, dest.as_deref());
        match download.file.kind() {
            FileKind::Directory => download.save_folder(&local).await,
            _ => Ok(vec![download.save(&local).await?]),
        }
    }

    /// Starts to read a file, or with `recursive` a file or a folder.
    async fn read(&self, path: &str, recursive: bool) -> Result<Download> {
        let session = self.session.clone();
        let request = ReadFileRequest {
            session,
            request_id: new_request_id(),
            path: path.into(),
            recursive,
            ..Default::default()
        };
        let send = async |request: &ReadFileRequest| self.client.sandbox().read_file(request.clone()).await;

        let first = self.answer(send(&request).await).await;
        if is_held_up_by_listing(&first) {
            let plain = ReadFileRequest { request_id: new_request_id(), recursive: false, ..request.clone() };
            let download = self.begin(async || send(&plain).await).await;
            if !download.as_ref().is_err_and(|error| Failure::of(error).reason == "IS_A_DIRECTORY") {
                if let Ok(Answer::Pending(call)) = first {
                    self.client
                        .calls()
                        .cancel_tool_call(CancelToolCallRequest { id: call.id, ..Default::default() })
                        .await?;
                }
                return download;
            }
        }
        self.wait(first?, async || send(&request).await).await
    }

    pub async fn fetch_artifact(&self, id: String, dest: Option<&Path>) -> Result<File> {
        let request = ReadArtifactRequest { session: self.session.clone(), request_id: new_request_id(), id };
        let download = self.begin(async || self.client.sandbox().read_artifact(request.clone()).await).await?;
        let local = destination(&download.file.path, dest);
        download.save(&local).await
    }

    pub async fn list(&self, path: &str, recursive: bool) -> Result<Vec<File>> {
        let mut request =
            ListFilesRequest { session: self.session.clone(), path: path.into(), recursive, ..Default::default() };
        let mut files = Vec::new();
        loop {
            request.request_id = new_request_id();
            let mut page = self.client.sandbox().list_files(request.clone()).await?.into_inner();
            if let Some(pending) = page.call.take_if(|call| call.state() != CallState::Finished) {
                self.client.finished(Some(pending)).await?;
                page = self.client.sandbox().list_files(request.clone()).await?.into_inner();
            }
            files.extend(page.files);
            request.page_token = page.next_page_token;
            if request.page_token.is_empty() {
                return Ok(files);
            }
        }
    }

    /// Sends the request. If the call needs approval, waits for it and sends the request again.
    async fn begin(&self, send: impl AsyncFn() -> Sent) -> Result<Download> {
        self.wait(self.answer(send().await).await?, send).await
    }

    async fn wait(&self, mut answer: Answer, send_again: impl AsyncFn() -> Sent) -> Result<Download> {
        loop {
            match answer {
                Answer::Ready(download) => return Ok(*download),
                Answer::Pending(call) => self.client.finished(Some(*call)).await?,
            };
            answer = self.answer(send_again().await).await?;
        }
    }

    async fn answer(&self, sent: Sent) -> Result<Answer> {
        let mut messages = sent?.into_inner();
        let mut call = messages.message().await?.and_then(|first| first.call).context("the answer has no call")?;
        if call.state() != CallState::Finished {
            return Ok(Answer::Pending(call.into()));
        }
        let file = call.files.pop().unwrap_or_default();
        Ok(Answer::Ready(Download { file, messages, observer: self.client.observer() }.into()))
    }
}

/// A read that may be of a folder obeys the mode of `list_files` too. A plain read of one file does not.
fn is_held_up_by_listing(answer: &Result<Answer>) -> bool {
    match answer {
        Ok(Answer::Pending(call)) => call.rule.ends_with("list_files"),
        Ok(Answer::Ready(_)) => false,
        Err(refusal) => Failure::of(refusal).reason == "FUNCTION_DISABLED",
    }
}

impl Download {
    async fn save(mut self, local: &Path) -> Result<File> {
        // A special file, such as /dev/null, is written to instead of replaced.
        let is_special = local.metadata().is_ok_and(|found| !found.is_file() && !found.is_dir());
        if local == "-" {
            self.copy_to(io::stdout()).await?;
        } else if is_special {
            self.copy_to(fs::File::create(local).with_context(|| format!("write {}", local.display()))?).await?;
        } else {
            let mut partial = PartialFile::new(local)?;
            self.receive(|data| partial.write(data)).await?;
            partial.keep(&self.file)?;
        }
        Ok(self.file)
    }

    async fn save_folder(mut self, local: &Path) -> Result<Vec<File>> {
        let mut writer = FolderWriter::new(&self.file.path, local, self.observer)?;
        let progress = self.observer.progress(self.file.size);
        while let Some(message) = self.messages.message().await? {
            for part in message.parts {
                progress.inc(part.data.len() as u64);
                writer.write(part)?;
            }
        }
        writer.finish()
    }

    async fn copy_to(&mut self, mut sink: impl Write) -> Result<()> {
        let mut hasher = Hasher::default();
        let write = |data: &[u8]| {
            hasher.update(data);
            Ok(sink.write_all(data)?)
        };
        self.receive(write).await?;
        sink.flush()?;
        check_digest(hasher, &self.file)
    }

    async fn receive(&mut self, mut write: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let progress = self.observer.progress(self.file.size);
        while let Some(message) = self.messages.message().await? {
            write(&message.data)?;
            progress.inc(message.data.len() as u64);
            self.file.sha256 = message.sha256;
        }
        Ok(())
    }
}

impl PartialFile {
    pub fn new(local: &Path) -> Result<Self> {
        let folder = Path::new(".").join(local.parent().unwrap_or(local));
        let create = || NamedTempFile::new_in(&folder);
        let content = create().or_else(|_| fs::create_dir_all(&folder).and_then(|()| create()));
        let content = content.with_context(|| format!("write {}", local.display()))?;
        Ok(Self { content, hasher: Hasher::default(), local: local.into() })
    }

    pub fn write(&mut self, data: &[u8]) -> Result<()> {
        self.hasher.update(data);
        self.content.write_all(data).with_context(|| format!("write {}", self.local.display()))
    }

    /// Checks the digest, gives the file its mode and time, and puts it in place.
    pub fn keep(self, file: &File) -> Result<()> {
        check_digest(self.hasher, file)?;
        self.content.as_file().set_permissions(Permissions::from_mode(file.mode & 0o755))?;
        if let Some(time) = modification_time(file) {
            self.content.as_file().set_modified(time)?;
        }
        self.content.persist(&self.local).map(drop).with_context(|| format!("write {}", self.local.display()))
    }
}

pub(super) fn modification_time(file: &File) -> Option<SystemTime> {
    file.modify_time?.try_into().ok()
}

fn check_digest(received: Hasher, file: &File) -> Result<()> {
    ensure!(received.finish().to_string() == file.sha256, "{} arrived damaged", file.path);
    Ok(())
}

/// The local path for a download: `dest`, or the file's own name under `dest` if that is a folder or absent.
fn destination(path: &str, dest: Option<&Path>) -> PathBuf {
    match dest {
        Some(dest) if !dest.is_dir() && !dest.as_os_str().as_encoded_bytes().ends_with(b"/") => dest.into(),
        folder => folder.unwrap_or(".".as_ref()).join(Path::new(path).file_name().unwrap_or("workspace".as_ref())),
    }
}
