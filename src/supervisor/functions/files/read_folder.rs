//! Streams all that a folder holds, for `read_file`. Only one page of its listing is in memory at a time.

use std::{collections::VecDeque, io::Read, mem::take, ops::Range, sync::Arc};

use async_stream::try_stream;
use bytes::Bytes;
use futures::{TryStreamExt, stream::BoxStream};

use crate::{
    model::*,
    sandbox::OpenFile,
    supervisor::{
        gate::{Piece, ReadOnlyFiles, WorkspaceReader},
        sessions::Session,
    },
};

const PAGE_SIZE: usize = 1000;
/// About what an entry takes in a message, besides its names and its data.
const ENTRY_BYTES: usize = 100;

/// A folder's entries on their way to a caller, as many at a time as fit in a message.
pub type FolderContent = BoxStream<'static, Result<Vec<FolderPart>>>;

pub struct FolderPart {
    /// Starts an entry.
    pub file: Option<FileInfo>,
    pub data: Bytes,
    /// Ends a regular file.
    pub sha256: Option<Digest>,
}

/// A walk through a folder's entries, by name and each directory before its content.
struct Walk {
    /// The request for the next page, until there is none.
    next_page: Option<ListRequest>,
    entries: VecDeque<FileInfo>,
}

/// The entries that fit in one message.
#[derive(Default)]
struct Batch {
    /// Each entry, with the range of `data` that it has if it is a regular file.
    entries: Vec<(FileInfo, Option<Range<usize>>)>,
    data: Vec<u8>,
    /// The next entry, if it is a file too large for any batch.
    large_file: Option<OpenFile>,
}

/// Describes a folder as a whole: its size is that of all its files, and its digest is that of its listing.
pub fn describe(files: &ReadOnlyFiles, path: &WorkspacePath, limits: &Limits) -> Result<FileInfo> {
    let mut walk = Walk::of(path);
    let mut listing = Hasher::default();
    let mut size = 0;
    let mut count = 0;
    while let Some(entry) = walk.next(files)? {
        count += 1;
        check_count(count, limits)?;
        limits.check_file_size(&entry)?;
        size += entry.size;
        listing.update(Digest::of_value(&entry).to_string().as_bytes());
    }
    Ok(FileInfo {
        path: path.to_string(),
        kind: FileKind::Directory,
        size,
        sha256: Some(listing.finish()),
        ..FileInfo::default()
    })
}

/// Each file is sent as it is when its turn comes, and is charged to the session's budget then.
pub fn stream(reader: WorkspaceReader, path: &WorkspacePath, session: Arc<Session>, limits: Limits) -> FolderContent {
    let mut walk = Walk::of(path);
    let mut count = 0;
    Box::pin(try_stream! {
        while !walk.is_done() {
            let fill = move |files: &ReadOnlyFiles, size| Ok((Batch::read(&mut walk, files, size)?, walk));
            let (room, (mut batch, rest)) = reader.read_chunk(fill).await?;
            walk = rest;
            let _page_room = session.account.keep_unsent(walk.entries.iter().map(size_of_entry).sum())?;
            count += batch.entries.len() + batch.large_file.iter().len();
            check_count(count, &limits)?;
            session.spend_out(batch.data.len() as u64, &limits)?;

            let data = room.fill(take(&mut batch.data));
            let large_file = batch.large_file.take().map(|OpenFile { file, stat }| {
                (reader.clone().stream(file, 0..stat.info.size), stat.info)
            });
            yield batch.into_parts(data);

            if let Some((mut content, info)) = large_file {
                limits.check_file_size(&info)?;
                session.spend_out(info.size, &limits)?;
                let mut file = Some(info);
                while let Some(piece) = content.try_next().await? {
                    yield vec![match piece {
                        Piece::Data(data) => FolderPart { file: file.take(), data, sha256: None },
                        Piece::End(digest) => FolderPart { file: file.take(), data: Bytes::new(), sha256: Some(digest) },
                    }];
                }
            }
        }
    })
}

fn size_of_entry(entry: &FileInfo) -> usize {
    ENTRY_BYTES + entry.path.len() + entry.link_target.as_ref().map_or(0, String::len)
}

fn check_count(count: usize, limits: &Limits) -> Result<()> {
    let most = limits.files_per_transfer;
    let too_many = format_args!("a folder is read with at most {most} entries; read its parts, or an archive of it");
    if count > most as usize {
        Err(Error::limit(Reason::TransferLimit, "files_per_transfer", too_many))
    } else {
        Ok(())
    }
}

impl Walk {
    fn of(path: &WorkspacePath) -> Self {
        Self { next_page: Some(ListRequest::everything_in(path, PAGE_SIZE)), entries: VecDeque::new() }
    }

    fn is_done(&self) -> bool {
        self.entries.is_empty() && self.next_page.is_none()
    }

    fn next(&mut self, files: &ReadOnlyFiles) -> Result<Option<FileInfo>> {
        if let Some(request) = self.next_page.take_if(|_| self.entries.is_empty()) {
            let page = files.list(request.clone())?;
            self.entries = page.files.into();
            self.next_page = page.next.map(|after| ListRequest { after, ..request });
        }
        Ok(self.entries.pop_front())
    }
}

impl Batch {
    /// Takes entries from `walk` until they fill about `size` bytes. A file that has vanished since is left out.
    fn read(walk: &mut Walk, files: &ReadOnlyFiles, size: usize) -> Result<Self> {
        let mut batch = Self::default();
        let mut used = 0;
        while let Some(entry) = walk.next(files)? {
            let entry_bytes = size_of_entry(&entry);
            if used > 0 && (used + entry_bytes) as u64 + entry.size > size as u64 {
                walk.entries.push_front(entry);
                break;
            }
            used += entry_bytes;
            if entry.kind != FileKind::File || entry.lossy_path {
                batch.entries.push((entry, None));
                continue;
            }
            match files.open(&entry.path) {
                Ok(opened) if used as u64 + opened.stat.info.size > size as u64 => {
                    batch.large_file = Some(opened);
                    break;
                }
                Ok(opened) => used += batch.add_file(opened)?,
                Err(error) if error.reason == Reason::FileNotFound => {}
                Err(error) => return Err(error),
            }
        }
        Ok(batch)
    }

    fn add_file(&mut self, OpenFile { file, stat }: OpenFile) -> Result<usize> {
        let start = self.data.len();
        let size = file.take(stat.info.size).read_to_end(&mut self.data).map_err(Error::provider)?;
        let sha256 = Some(Digest::of(&self.data[start..]));
        self.entries.push((FileInfo { size: size as u64, sha256, ..stat.info }, Some(start..start + size)));
        Ok(size)
    }

    fn into_parts(self, data: Bytes) -> Vec<FolderPart> {
        let part = |(mut file, range): (FileInfo, Option<Range<usize>>)| FolderPart {
            sha256: file.sha256.take(),
            file: Some(file),
            data: data.slice(range.unwrap_or_default()),
        };
        self.entries.into_iter().map(part).collect()
    }
}
