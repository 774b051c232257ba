//! The copies that a publish takes out of the workspace before anyone reviews them.

use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom},
    path::Path,
};

use tempfile::NamedTempFile;

use crate::{
    model::*,
    policy::{Findings, credentials::Scanner, guard},
    resources::{Reservation, SteadyWrites},
    sandbox::OpenFile,
    supervisor::gate::{ReadOnlyFiles, Screened, Spooled},
};

const MAX_FILES: usize = 1000;
/// The limit on the total length of the paths. A record names each path four times, and must fit in a message.
const MAX_NAME_BYTES: usize = 256 << 10;

/// The copies, one after another in one file.
struct Frozen {
    spool: NamedTempFile,
    writes: SteadyWrites,
    limits: Limits,
    room: Reservation,
    files: Vec<FileInfo>,
    published: Vec<Publication>,
    findings: Findings,
}

pub async fn copy_all(call: Screened<PublishRequest>) -> Result<()> {
    let spool = call.shared().dir.spool();
    let limits = call.profile()?.limits;
    let room = call.account().reservation();
    let writes = call.steady_writes();
    let PublishRequest(paths) = call.request.clone();
    let place = call.path_of_copies();
    let findings = call.findings();
    let copy = move |server: &ReadOnlyFiles| {
        let spool = NamedTempFile::new_in(spool).map_err(Error::provider)?;
        let (files, published) = Default::default();
        let mut frozen = Frozen { spool, writes, limits, room, files, published, findings };
        for path in expand(server, paths)? {
            frozen.add(server, path)?;
        }
        frozen.keep(&place)
    };
    let (files, published, findings) = call.reader().read(copy).await?;
    call.record_copies(files, published, findings).await
}

pub fn check_extent<'a>(paths: impl ExactSizeIterator<Item = &'a str>) -> Result<()> {
    match (paths.len(), paths.map(str::len).sum::<usize>()) {
        (0, _) => Err(Error::invalid("there is no file to publish")),
        (..=MAX_FILES, ..=MAX_NAME_BYTES) => Ok(()),
        _ => Err(Error::limit(
            Reason::TransferLimit,
            "files_per_publish",
            "a publish holds at most 1000 files, and 256 KiB of names; publish an archive",
        )),
    }
}

/// Replaces each folder with the regular files in it, and names each file once.
fn expand(server: &ReadOnlyFiles, paths: Vec<WorkspacePath>) -> Result<Vec<String>> {
    let mut all = Vec::new();
    for path in paths {
        let mut request = ListRequest::everything_in(&path, MAX_FILES);
        loop {
            let Ok(listing) = server.list(request.clone()) else {
                // The path is kept, so that the attempt to copy it reports the error.
                break all.push(path.to_string());
            };
            let wanted = listing.files.into_iter().filter(|file| file.kind == FileKind::File || file.path == *path);
            all.extend(wanted.map(|file| file.path));
            match listing.next {
                Some(next) if all.len() <= MAX_FILES => request.after = next,
                _ => break,
            }
        }
    }
    all.sort();
    all.dedup();
    check_extent(all.iter().map(String::as_str))?;
    guard::check_names("a file name", all.iter().map(String::as_str)).map(|()| all)
}

impl Frozen {
    fn add(&mut self, server: &ReadOnlyFiles, path: String) -> Result<()> {
        let opened =
            server.open(&path).and_then(|opened| self.limits.check_file_size(&opened.stat.info).map(|()| opened));
        let (copy, error) = match opened {
            Ok(opened) => (Some(self.copy(opened)?), None),
            Err(error) if error.recoverable() => return Err(error),
            Err(error) => (None, Some(error)),
        };
        self.published.push(Publication { path, copy, artifact: None, error });
        Ok(())
    }

    fn copy(&mut self, OpenFile { file, stat }: OpenFile) -> Result<usize> {
        let mut info = stat.info;
        let total = self.files.iter().map(|file| file.size).sum::<u64>() + info.size;
        if total > self.limits.disk.0 {
            return Err(Error::limit(Reason::TransferLimit, "disk", "a publish is no larger than the disk"));
        }
        let expected_size = info.size;
        self.room.grow(expected_size)?;
        let mut hasher = Hasher::default();
        let mut scanner = Scanner::default();
        info.size = pump(file.take(expected_size), |data| {
            hasher.update(data);
            scanner.update(data);
            self.writes.append(self.spool.as_file(), data)
        })
        .map_err(Error::provider)?;
        self.room.shrink(expected_size - info.size);
        let found = scanner.finish();
        if !found.is_empty() {
            info.marks.push(FileMark::Credential);
            self.findings.add_file(found, &info.path);
        }
        self.files.push(FileInfo { sha256: Some(hasher.finish()), ..info });
        Ok(self.files.len() - 1)
    }

    fn keep(mut self, place: &Path) -> Result<(Vec<FileInfo>, Vec<Publication>, Findings)> {
        // If not one file could be copied, the call fails as the first of them did.
        if self.files.is_empty()
            && let Some(error) = self.published.first_mut().and_then(|first| first.error.take())
        {
            return Err(error);
        }
        Spooled { path: self.spool.into_temp_path(), room: self.room }.keep_at(place)?;
        Ok((self.files, self.published, self.findings))
    }
}

/// Copies part of `from` to a new file, which is on the disk and has the expected digest if this succeeds.
pub fn extract(
    from: &Path,
    offset: u64,
    size: u64,
    expected: Digest,
    to: &Path,
    mut writes: SteadyWrites,
) -> Result<()> {
    let mut copy = || {
        let mut source = File::open(from)?;
        let mut hasher = Hasher::default();
        let target = File::create_new(to)?;
        source.seek(SeekFrom::Start(offset))?;
        pump(source.take(size), |data| {
            hasher.update(data);
            writes.append(&target, data)
        })?;
        target.sync_all()?;
        File::open(to.with_file_name(""))?.sync_all().map(|()| hasher.finish())
    };
    match copy() {
        Ok(digest) if digest == expected => Ok(()),
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(Error::provider(error)),
        _ => Err(Reason::FileNotFound.because("its frozen copy is lost or damaged")),
    }
}

/// Passes all of `source` to `take` in chunks, and returns the number of bytes.
fn pump(mut source: impl Read, mut take: impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<u64> {
    let mut buffer = vec![0; 256 << 10];
    let mut total = 0;
    loop {
        match source.read(&mut buffer)? {
            0 => return Ok(total),
            length => take(&buffer[..length]).map(|()| total += length as u64)?,
        }
    }
}
