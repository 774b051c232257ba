//! Brings files and folders out of a workspace, whose content is not trusted.

use std::{
    convert::Infallible,
    fs::{self, Permissions},
    io::{self, Write},
    os::unix::fs::{PermissionsExt, symlink},
    path::{Component, Path, PathBuf},
    str::FromStr,
};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use indicatif::ProgressBar;
use tonic::{Response, Status, Streaming};

use super::{Failure, Observer, Workspace, new_request_id};
use crate::{
    model::{Hasher, WorkspacePath, escape},
    proto::*,
};

const FILES_AT_ONCE: usize = 8;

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
        let top: WorkspacePath = path.parse()?;
        let local = destination(&top, dest.as_deref());
        match self.save(&top, &local, None).await {
            Err(error) if Failure::of(&error).reason == "IS_A_DIRECTORY" && local != Path::new("-") => {
                self.save_folder(&top, &local).await
            }
            saved => Ok(vec![saved?]),
        }
    }

    pub async fn fetch_artifact(&self, id: String, dest: Option<&Path>) -> Result<File> {
        let request = ReadArtifactRequest { session: self.session.clone(), request_id: new_request_id(), id };
        let download = self.begin(async || self.client.sandbox().read_artifact(request.clone()).await).await?;
        let local = destination(&download.file.path, dest);
        download.save(&local, None).await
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

    async fn save_folder(&self, top: &str, local: &Path) -> Result<Vec<File>> {
        let make = |dir: &Path| fs::create_dir_all(dir).with_context(|| format!("make {}", dir.display()));
        let stays_inside =
            |path: &Path| path.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        make(local)?;
        let mut wanted = Vec::new();
        for file in self.list(top, true).await? {
            let relative = Path::new(&file.path).strip_prefix(top).ok().filter(|relative| stays_inside(relative));
            let target = local.join(relative.context("the daemon listed a path outside the folder")?);
            match file.kind() {
                _ if file.lossy_path => {
                    self.client.observer().note(format_args!("skipped {}: its name is not UTF-8", escape(&file.path)))
                }
                FileKind::Directory => make(&target)?,
                FileKind::File => wanted.push((file, target)),
                // Any other link could lead a later write out of the folder.
                FileKind::Symlink if stays_inside(file.link_target.as_ref()) => {
                    let _ = fs::remove_file(&target);
                    symlink(&file.link_target, &target).with_context(|| format!("make {}", target.display()))?;
                }
                _ => self.client.observer().note(format_args!(
                    "skipped {}: only files, folders and relative links with no `..` are fetched",
                    escape(&file.path)
                )),
            }
        }
        let progress = self.client.observer().progress(wanted.iter().map(|(file, _)| file.size).sum());
        let saves = stream::iter(&wanted).map(|(file, target)| self.save(&file.path, target, Some(&progress)));
        saves.buffered(FILES_AT_ONCE).try_collect().await
    }

    async fn save(&self, path: &str, local: &Path, progress: Option<&ProgressBar>) -> Result<File> {
        let session = self.session.clone();
        let request_id = new_request_id();
        let request = ReadFileRequest { session, request_id, path: path.into(), ..Default::default() };
        self.begin(async || self.client.sandbox().read_file(request.clone()).await).await?.save(local, progress).await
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
    /// Saves the download. An existing local file is replaced only once the download is complete.
    async fn save(self, local: &Path, progress: Option<&ProgressBar>) -> Result<File> {
        let unwritable = || format!("write {}", local.display());
        if local == "-" {
            return self.copy(&mut io::stdout(), progress).await;
        }
        // A special file, such as /dev/null, is written to instead of replaced.
        if local.metadata().is_ok_and(|found| !found.is_file() && !found.is_dir()) {
            return self.copy(&mut fs::File::create(local).with_context(unwritable)?, progress).await;
        }
        let folder = Path::new(".").join(local.parent().unwrap_or(local));
        fs::create_dir_all(&folder).with_context(unwritable)?;
        let mut partial = tempfile::NamedTempFile::new_in(folder).with_context(unwritable)?;
        let file = self.copy(&mut partial, progress).await?;
        partial.as_file().set_permissions(Permissions::from_mode(file.mode & 0o755))?;
        partial.persist(local).with_context(unwritable)?;
        Ok(file)
    }

    async fn copy(self, sink: &mut impl Write, progress: Option<&ProgressBar>) -> Result<File> {
        let Self { mut file, mut messages, observer } = self;
        let mut hasher = Hasher::default();
        let progress = progress.cloned().unwrap_or_else(|| observer.progress(file.size));
        while let Some(message) = messages.message().await? {
            sink.write_all(&message.data)?;
            hasher.update(&message.data);
            progress.inc(message.data.len() as u64);
            file.sha256 = message.sha256;
        }
        sink.flush()?;
        ensure!(hasher.finish().to_string() == file.sha256, "{} arrived damaged", file.path);
        Ok(file)
    }
}

/// The local path for a download: `dest`, or the file's own name under `dest` if that is a folder or absent.
fn destination(path: &str, dest: Option<&Path>) -> PathBuf {
    match dest {
        Some(dest) if !dest.is_dir() && !dest.as_os_str().as_encoded_bytes().ends_with(b"/") => dest.into(),
        folder => folder.unwrap_or(".".as_ref()).join(Path::new(path).file_name().unwrap_or("workspace".as_ref())),
    }
}
