//! Holds a sandbox's commands still. Unlike a signal, that cannot be seen or undone by them.

use std::{
    fs,
    path::{Path, PathBuf},
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};

use super::{Cgroup, write};

/// How long to wait for processes to stop. One may be in the middle of a slow disk write.
const FREEZE_TIMEOUT: Duration = Duration::from_secs(30);
const V1_STATE: &str = "freezer.state";

/// On cgroup v1, the group of the freezer's hierarchy that all of one sandbox's commands join.
#[derive(Clone)]
pub struct FreezerGroup(pub PathBuf);

/// Thaws its groups when it is dropped.
pub struct Frozen {
    dirs: Vec<PathBuf>,
    is_unified: bool,
}

impl FreezerGroup {
    pub fn parent(&self) -> Self {
        Self(self.0.join(".."))
    }
}

impl Frozen {
    pub fn new<'a>(commands: impl Iterator<Item = &'a Cgroup>, freezer: Option<&FreezerGroup>) -> Result<Self> {
        let running: Vec<_> = commands.filter(|group| !group.is_empty()).collect();
        let is_unified = running.iter().all(|group| group.unified);
        let dirs = match freezer {
            _ if is_unified => running.iter().map(|group| group.pids.clone()).collect(),
            freezer => vec![
                freezer.context("this host has no cgroup freezer, so the running processes must end first")?.0.clone(),
            ],
        };
        let frozen = Self { dirs, is_unified };
        let (setting, value, status, sign) = if is_unified {
            ("cgroup.freeze", "1", "cgroup.events", "frozen 1")
        } else {
            (V1_STATE, "FROZEN", V1_STATE, "FROZEN")
        };
        let began = Instant::now();
        frozen.dirs.iter().try_for_each(|dir| write(dir, setting, value))?;
        for dir in &frozen.dirs {
            while !fs::read_to_string(dir.join(status))?.contains(sign) {
                ensure!(began.elapsed() < FREEZE_TIMEOUT, "the running processes could not be frozen");
                sleep(Duration::from_millis(1));
                // On v1, a process that was busy forking is missed until it is asked again.
                write(dir, setting, value)?;
            }
        }
        Ok(frozen)
    }
}

impl Drop for Frozen {
    fn drop(&mut self) {
        let (setting, value) = if self.is_unified { ("cgroup.freeze", "0") } else { (V1_STATE, "THAWED") };
        self.dirs.iter().for_each(|dir| drop(write(dir, setting, value)));
    }
}

/// Thaws a group of v1's freezer and those in it, whose processes could not be killed otherwise.
pub fn thaw_tree(dir: &Path) {
    if write(dir, V1_STATE, "THAWED").is_ok() {
        let children = fs::read_dir(dir).into_iter().flatten().flatten();
        children
            .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
            .for_each(|child| thaw_tree(&child.path()));
    }
}
