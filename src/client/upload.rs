//! Sends local files and folders to a workspace.

use std::{
    fs,
    io::Read,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    str::FromStr,
};

use anyhow::{Context, Result, bail};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use walkdir::WalkDir;

use super::{Observer, Workspace};
use crate::proto::{FileKind, FilePart, StageFilesRequest, ToolCall};

const MESSAGE_BYTES: usize = 512 << 10;

/// A local file or folder, and its path in the workspace.
#[derive(Clone)]
pub struct Stage {
    source: PathBuf,
    dest: PathBuf,
}

impl Stage {
    /// If `dest` is empty, is `.` or ends in a slash, it is the folder in which `source` is put under its own name.
    pub fn new(source: &str, dest: &str) -> Result<Self> {
        fs::metadata(source).with_context(|| format!("read {source}"))?;
        let name = Path::new(source).file_name().filter(|_| matches!(dest, "" | ".") || dest.ends_with('/'));
        Ok(Self { source: source.into(), dest: Path::new(".").join(dest).join(name.unwrap_or_default()) })
    }
}

impl FromStr for Stage {
    type Err = anyhow::Error;

    /// `SRC[:DEST]`.
    fn from_str(text: &str) -> Result<Self> {
        let (source, dest) = text.rsplit_once(':').filter(|_| !Path::new(text).exists()).unwrap_or((text, ""));
        Self::new(source, dest)
    }
}

impl Workspace {
    /// Sends everything as one call.
    pub async fn stage(&self, stages: Vec<Stage>, request_id: String) -> Result<ToolCall> {
        let (sender, messages) = mpsc::channel(2);
        let first = StageFilesRequest { session: self.session.clone(), request_id, ..Default::default() };
        // This keeps the stream open, so that a file which cannot be read is reported as that,
        // and not as a stream that ended early.
        let open = sender.clone();
        let observer = self.client.observer();
        let sending = async {
            tokio::task::spawn_blocking(move || send(&stages, first, &sender, observer)).await??;
            drop(open);
            Ok(())
        };
        let mut sandbox = self.client.sandbox();
        let answer = tokio::select! {
            Err(unreadable) = sending => return Err(unreadable),
            answer = sandbox.stage_files(ReceiverStream::new(messages)) => answer,
        };
        self.client.finished(answer?.into_inner().call).await
    }
}

fn send(
    stages: &[Stage],
    mut message: StageFilesRequest,
    sender: &mpsc::Sender<StageFilesRequest>,
    observer: &dyn Observer,
) -> Result<()> {
    let entries = stages.iter().map(walk).collect::<Result<Vec<_>>>()?.concat();
    let progress = observer.progress(entries.iter().map(|(_, _, size)| size).sum());
    let mut bytes = 0;
    for (source, mut part, _) in entries {
        let unreadable = || format!("read {}", source.display());
        let mut file =
            (part.kind() == FileKind::File).then(|| fs::File::open(&source)).transpose().with_context(unreadable)?;
        loop {
            let mut data = Vec::new();
            if let Some(file) = &mut file {
                file.take(MESSAGE_BYTES as u64).read_to_end(&mut data).with_context(unreadable)?;
            }
            progress.inc(data.len() as u64);
            let is_last = data.len() < MESSAGE_BYTES;
            bytes += data.len() + part.path.len() + part.link_target.len() + 16;
            message.parts.push(FilePart { data: data.into(), ..std::mem::take(&mut part) });
            if bytes >= MESSAGE_BYTES {
                // A failed send means that the daemon has already answered, with the reason.
                if sender.blocking_send(std::mem::take(&mut message)).is_err() {
                    return Ok(());
                }
                bytes = 0;
            }
            if is_last {
                break;
            }
        }
    }
    let _ = sender.blocking_send(StageFilesRequest { complete: true, ..message });
    Ok(())
}

/// Each entry's local path, first part and size. A link is followed only if it is the source itself.
fn walk(stage: &Stage) -> Result<Vec<(PathBuf, FilePart, u64)>> {
    let top = fs::canonicalize(&stage.source).with_context(|| format!("read {}", stage.source.display()))?;
    let describe = |local: &Path| {
        let found = fs::symlink_metadata(local)?;
        let text =
            |path: &Path| path.to_str().map(String::from).context("its name is not UTF-8; stage an archive of it");
        let (kind, link_target) = match found.file_type() {
            kind if kind.is_file() => (FileKind::File, String::new()),
            kind if kind.is_dir() => (FileKind::Directory, String::new()),
            kind if kind.is_symlink() => (FileKind::Symlink, text(&fs::read_link(local)?)?),
            _ => bail!("it is not a file, a folder or a link"),
        };
        // The top folder gets no mode: it may already exist in the workspace, and its mode must not change.
        let mode =
            (kind == FileKind::File || (kind == FileKind::Directory && local != top)).then_some(found.mode() & 0o777);
        let path = text(&stage.dest.join(local.strip_prefix(&top)?))?;
        let size = if found.is_file() { found.len() } else { 0 };
        Ok((local.to_owned(), FilePart { path, kind: kind.into(), mode, link_target, ..Default::default() }, size))
    };
    let entries = WalkDir::new(&top).sort_by(|a, b| a.file_name().cmp(b.file_name())).into_iter();
    entries
        .map(|entry| {
            let entry = entry?;
            describe(entry.path()).with_context(|| format!("read {}", entry.path().display()))
        })
        .collect()
}
