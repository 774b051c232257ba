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
        let to_stdout = dest.as_ref().is_some_and(|dest| dest == "-");
        let read = async |recursive| {
            let session = self.session.clone();
            let request_id = new_request_id();
            let request = ReadFileRequest { session, request_id, path: path.clone(), recursive, ..Default::default() };
            self.begin(async || self.client.sandbox().read_file(request.clone()).await).await
        };
        let download = match read(!to_stdout).await {
            // An agent that may not list files can still read one.
            Err(refusal) if Failure::of(&refusal).reason == "FUNCTION_DISABLED" => match read(false).await {
                Err(error) if Failure::of(&error).reason == "IS_A_DIRECTORY" => return Err(refusal),
                other => other?,
            },
            other => other?,
        };
        let local = destination(&download.file.path, dest.as_deref());
        match download.file.kind() {
            FileKind::Directory => download.save_folder(&local).await,
            _ => Ok(vec![download.save(&local).await?]),
        }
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
    async fn begin(
        &self,
        send: impl AsyncFn() -> Result<Response<Streaming<ReadFileResponse>>, Status>,
    ) -> Result<Download> {
        loop {
            let mut messages = send().await?.into_inner();
            match messages.message().await?.and_then(|first| first.call) {
                Some(mut call) if call.state() == CallState::Finished => {
                    return Ok(Download {
                        file: call.files.pop().unwrap_or_default(),
                        messages,
                        observer: self.client.observer(),
                    });
                }
                pending => self.client.finished(pending).await?,
            };
        }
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
