//! Looks at a workspace's files as they are now, whatever their modes. Everything here blocks.

use std::{
    collections::HashMap,
    fs::File,
    io::{BufRead, BufReader, Read},
};

use super::record::Workspace;
use crate::{
    model::*,
    policy::{credentials::Scanner, guard},
    sandbox::{Files, Placement, Stamp, Stat, Stillness},
    supervisor::sessions::LiveSandbox,
};

/// How many paths are described at once, which bounds the memory used.
const BATCH: usize = 4096;

pub struct Inspector {
    server: Files,
    /// Bytes left to read. Only sparse files can add up to more than their disk.
    allowance: u64,
    /// What was read through links, many of which may lead to one file.
    linked: HashMap<Stamp, (Digest, bool)>,
}

impl Inspector {
    pub fn new(live: &LiveSandbox) -> Result<Self> {
        Ok(Self { server: live.sandbox.files_for_review()?, allowance: live.limits.disk.0, linked: HashMap::new() })
    }

    /// Where each path leads, without following a link at its end. One that leads nowhere stays as it is.
    pub fn locate(&self, paths: impl Iterator<Item = impl AsRef<str>>) -> Result<Vec<String>> {
        let asked: Vec<_> = paths.map(|path| Placement::at(path.as_ref())).collect();
        let places = self.server.locate(&asked)?;
        Ok(asked.into_iter().zip(places).map(|(asked, place)| place.unwrap_or(asked.path)).collect())
    }

    /// Describes each path, with no digest. One that is not there has the kind `Missing`.
    pub fn stat(&self, paths: &[String]) -> Result<Vec<Stat>> {
        let missing =
            |path: &String| Stat { info: FileInfo { path: path.clone(), ..FileInfo::default() }, stamp: None };
        let mut found: Vec<_> = paths
            .iter()
            .zip(self.server.stat(paths)?)
            .map(|(path, stat)| stat.unwrap_or_else(|| missing(path)))
            .collect();
        found.iter_mut().for_each(|stat| guard::mask_link_target(&mut stat.info));
        Ok(found)
    }

    /// Describes each path, with a regular file's digest. A file that is too large to read has none, so that it can
    /// still be replaced or removed.
    pub fn describe(&mut self, paths: &[String]) -> Result<Vec<FileInfo>> {
        let mut files: Vec<_> = self.stat(paths)?.into_iter().map(|stat| stat.info).collect();
        for file in files.iter_mut().filter(|file| file.kind == FileKind::File) {
            match self.read_into(file) {
                Err(error) if error.reason == Reason::DiskLimit => {}
                other => other?,
            }
        }
        Ok(files)
    }

    /// Adds the digest of what reading the path gives, which for a link is its target's content.
    pub fn read_into(&mut self, file: &mut FileInfo) -> Result<()> {
        let opened = match self.server.open(&file.path) {
            Ok(opened) => opened,
            Err(error) if error.recoverable() => return Err(error),
            // The file has just gone, or it is a link that leads to no regular file.
            Err(_) => return Ok(()),
        };
        file.size = opened.stat.info.size;
        let (digest, has_credential) = match opened.stat.stamp.and_then(|stamp| self.linked.get(&stamp)) {
            Some(known) => *known,
            None => self.read(&opened.file, file)?,
        };
        if let Some(stamp) = opened.stat.stamp.filter(|_| file.kind == FileKind::Symlink) {
            self.linked.insert(stamp, (digest, has_credential));
        }
        file.sha256 = Some(digest);
        if has_credential && !file.has(FileMark::Credential) {
            file.marks.push(FileMark::Credential);
        }
        Ok(())
    }

    /// Returns the content's digest, and whether it holds a credential.
    fn read(&mut self, content: &File, FileInfo { path, size, .. }: &FileInfo) -> Result<(Digest, bool)> {
        self.allowance = self.allowance.checked_sub(*size).ok_or_else(|| {
            let message = format_args!("{path} has grown too large to review; stage it again, or remove it");
            Error::limit(Reason::DiskLimit, "disk", message)
        })?;
        let mut hasher = Hasher::default();
        let mut scanner = Scanner::default();
        let mut content = BufReader::with_capacity((*size).clamp(1, 256 << 10) as usize, content.take(*size));
        while let data @ [_, ..] = content.fill_buf().map_err(Error::provider)? {
            hasher.update(data);
            scanner.update(data);
            let length = data.len();
            content.consume(length);
        }
        Ok((hasher.finish(), !scanner.finish().is_empty()))
    }

    /// Brings the entries in line with the files. It reads none of them if no process has run and there is no link.
    pub fn survey(
        &mut self,
        workspace: &mut Workspace,
        stillness: Option<Stillness>,
        last_command_at: Timestamp,
    ) -> Result<()> {
        let paths: Vec<_> = match stillness.is_some() && workspace.surveyed_during == stillness {
            true => workspace.links().iter().filter(|_| workspace.is_written_since_survey).cloned().collect(),
            false => workspace.files().keys().cloned().collect(),
        };
        let jobs =
            stillness.is_none().then_some(Jobs { alone_since: last_command_at, last_survey_at: workspace.surveyed_at });
        let began_at = Timestamp::now();
        for batch in paths.chunks(BATCH) {
            for (path, Stat { mut info, stamp }) in batch.iter().zip(self.stat(batch)?) {
                let staged = &workspace.files()[path];
                let is_link = info.kind == FileKind::Symlink;
                if staged.stamp.is_some() && staged.stamp == stamp && !is_link {
                    continue;
                }
                let mut is_being_written = jobs.is_some_and(|jobs| jobs.may_still_write(staged.unbound_at, &info));
                if !is_being_written && (info.kind == FileKind::File || is_link) {
                    self.read_into(&mut info)?;
                }
                // What a link leads to may have been changed through the API.
                if info.content() != staged.entry.file.content() && !(is_link && workspace.is_written_since_survey) {
                    is_being_written |=
                        staged.unbound_at.is_none() && jobs.is_some_and(|jobs| jobs.have_changed(&info));
                }
                if is_being_written {
                    info.sha256 = None;
                    info.marks.push(FileMark::BeingWritten);
                }
                // A process may have the file mapped, and so write to it without changing its stamp.
                workspace.observe(Stat { info, stamp: stamp.filter(|_| stillness.is_some()) });
            }
        }
        workspace.surveyed_at = began_at;
        workspace.surveyed_during = stillness;
        workspace.is_written_since_survey = false;
        Ok(())
    }
}

/// Tells the work of processes that are still running from that of commands that have returned.
#[derive(Clone, Copy)]
struct Jobs {
    /// When a command last started or returned. Any later change was made by a process that is still running.
    alone_since: Timestamp,
    last_survey_at: Timestamp,
}

impl Jobs {
    /// Whether running jobs changed a file that differs from its entry. A job can fake the file's time, so a change
    /// since a survey that followed the last command counts too.
    fn have_changed(self, file: &FileInfo) -> bool {
        file.modified > Some(self.alone_since) || self.last_survey_at > self.alone_since
    }

    /// A file that was being written binds again once it has stayed the same from one command to the next.
    fn may_still_write(self, unbound_at: Option<Timestamp>, file: &FileInfo) -> bool {
        unbound_at.is_some_and(|at| at > self.alone_since || file.modified > Some(at))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_counts_as_being_written_only_while_a_job_may_be_its_writer() {
        let modified = |at| FileInfo { modified: Some(Timestamp(at)), ..FileInfo::default() };
        let jobs = Jobs { alone_since: Timestamp(10), last_survey_at: Timestamp(5) };
        assert_eq!([9, 11].map(|at| jobs.have_changed(&modified(at))), [false, true]);
        assert!(Jobs { last_survey_at: Timestamp(12), ..jobs }.have_changed(&modified(1)));

        let is_still_written = |(unbound_at, at)| jobs.may_still_write(Some(Timestamp(unbound_at)), &modified(at));
        assert_eq!([(5, 4), (5, 6), (11, 4)].map(is_still_written), [false, true, true]);
        assert!(!jobs.may_still_write(None, &modified(11)));
    }
}
