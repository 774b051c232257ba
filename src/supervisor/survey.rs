//! Looks at a workspace's files as they are now, whatever their modes. Everything here blocks.

use std::io::{BufRead, BufReader, Read};

use super::{guard, session::Live, workspace::Workspace};
use crate::{
    model::*,
    policy::credentials::Scanner,
    sandbox::{Activity, Files, Placement, Stat},
};

/// Paths whose descriptions are in memory at once.
const BATCH: usize = 4096;

pub struct Inspector {
    server: Files,
    /// Bytes left to read. Only sparse files can add up to more than their disk.
    allowance: u64,
}

impl Inspector {
    pub fn new(live: &Live) -> Result<Self> {
        Ok(Self { server: live.sandbox.files_for_review()?, allowance: live.limits.disk.0 })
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
            // It has just gone, or it is a link that leads to no regular file.
            Err(_) => return Ok(()),
        };
        file.size = opened.stat.info.size;
        self.allowance = self.allowance.checked_sub(file.size).ok_or_else(|| {
            let message = format_args!("{} has grown too large to review; stage it again", file.path);
            Error::limit(Reason::DiskLimit, "disk", message)
        })?;
        let (mut hasher, mut scanner) = (Hasher::default(), Scanner::default());
        let buffer_size = file.size.clamp(1, 256 << 10) as usize;
        let mut content = BufReader::with_capacity(buffer_size, opened.file.take(file.size));
        while let data @ [_, ..] = content.fill_buf().map_err(Error::provider)? {
            hasher.update(data);
            scanner.update(data);
            let length = data.len();
            content.consume(length);
        }
        file.sha256 = Some(hasher.finish());
        if scanner.finish().is_some() && !file.has(FileMark::Credential) {
            file.marks.push(FileMark::Credential);
        }
        Ok(())
    }

    /// Brings the entries in line with the files. It reads none of them if no process has run and there is no link.
    pub fn survey(&mut self, workspace: &mut Workspace, activity: Activity, last_command_at: Timestamp) -> Result<()> {
        let (stillness, began_at) = (activity.stillness(), Timestamp::now());
        for batch in paths_to_survey(workspace, activity).chunks(BATCH) {
            for (path, Stat { mut info, stamp }) in batch.iter().zip(self.stat(batch)?) {
                let (staged, is_link) = (&workspace.files()[path], info.kind == FileKind::Symlink);
                if staged.stamp.is_some() && staged.stamp == stamp && !is_link {
                    continue;
                }
                if info.kind == FileKind::File || is_link {
                    self.read_into(&mut info)?;
                }
                // A change that came after the last command's start or return is the work of a job that is running.
                let is_recent = info.modified.max(Some(workspace.surveyed_at)) > Some(last_command_at);
                let may_be_by_job = stillness.is_none() && is_recent && !(is_link && workspace.is_written_since_survey);
                if may_be_by_job && info.content() != staged.entry.file.content() {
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

fn paths_to_survey(workspace: &Workspace, activity: Activity) -> Vec<String> {
    match activity {
        Activity::Still(stillness) if workspace.surveyed_during == Some(stillness) => {
            workspace.links().iter().filter(|_| workspace.is_written_since_survey).cloned().collect()
        }
        Activity::Still(_) => workspace.files().keys().cloned().collect(),
        // A file that is being written stays unbound for as long as its writer may be running.
        Activity::BusySince(start) => {
            let bound = workspace.files().iter().filter(|(_, staged)| staged.unbound_at.is_none_or(|at| at < start));
            bound.map(|(path, _)| path.clone()).collect()
        }
    }
}
