//! Sends local files and folders to a workspace.

use std::{
    fs,
    io::Read,
    path::{Path, PathBuf},
    str::FromStr,
};

use anyhow::{Context, Result};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use super::{
    Observer, Workspace,
    local_tree::{self, Filter, LocalFile},
};
use crate::proto::{FileKind, FilePart, StageFilesRequest, ToolCall};

const MESSAGE_BYTES: usize = 512 << 10;

/// A local file or folder, and its path in the workspace.
#[derive(Clone)]
pub struct Stage {
    source: PathBuf,
    dest: PathBuf,
}

#[derive(Clone, Default, clap::Args)]
pub struct StageOptions {
    #[command(flatten)]
    filter: Filter,
    /// Write a file to the target of a link that has its path in the workspace, and keep the link
    #[arg(long)]
    follow_links: bool,
}

impl StageOptions {
    pub fn is_default(&self) -> bool {
        self.filter.is_empty() && !self.follow_links
    }
}

impl Stage {
    /// If `dest` is empty, is `.` or `~`, or ends in a slash, it is the folder in which `source` is put under its own name.
    pub fn new(source: &str, dest: &str) -> Result<Self> {
        fs::metadata(source).with_context(|| format!("read {source}"))?;
        let name = Path::new(source).file_name().filter(|_| matches!(dest, "" | "." | "~") || dest.ends_with('/'));
        let is_in_home = dest == "~" || dest.starts_with("~/");
        let folder = if is_in_home { Path::new(dest).into() } else { Path::new(".").join(dest) };
        Ok(Self { source: source.into(), dest: folder.join(name.unwrap_or_default()) })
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
    pub async fn stage(&self, stages: Vec<Stage>, options: StageOptions, request_id: String) -> Result<ToolCall> {
        let (sender, messages) = mpsc::channel(2);
        let StageOptions { filter, follow_links } = options;
        let first = StageFilesRequest { session: self.session.clone(), request_id, follow_links, ..Default::default() };
        // This keeps the stream open, so that a file which cannot be read is reported as that,
        // and not as a stream that ended early.
        let open = sender.clone();
        let observer = self.client.observer();
        let sending = async {
            tokio::task::spawn_blocking(move || send(&stages, &filter, first, &sender, observer)).await??;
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
    filter: &Filter,
    mut message: StageFilesRequest,
    sender: &mpsc::Sender<StageFilesRequest>,
    observer: &dyn Observer,
) -> Result<()> {
    let mut files = Vec::new();
    for Stage { source, dest } in stages {
        files.extend(local_tree::collect(source, dest, filter, observer)?);
    }
    let progress = observer.progress(files.iter().map(|file| file.size).sum());
    let mut bytes = 0;
    for LocalFile { source, first_part: mut part, size } in files {
        let unreadable = || format!("read {}", source.display());
        let mut file =
            (part.kind() == FileKind::File).then(|| fs::File::open(&source)).transpose().with_context(unreadable)?;
        loop {
            // With room to spare, a small file is read in one call.
            let mut data = Vec::with_capacity(size.min(MESSAGE_BYTES as u64) as usize + 1);
            if let Some(file) = &mut file {
                file.take(MESSAGE_BYTES as u64).read_to_end(&mut data).with_context(unreadable)?;
            }
            progress.inc(data.len() as u64);
            let is_last = data.len() < MESSAGE_BYTES;
            bytes += data.len() + part.path.len() + part.link_target.len() + 32;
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
