//! Works out what a rehearsal has done to the files. Everything here blocks.

use std::{collections::HashSet, fs, io::Read, path::PathBuf, sync::Arc};

use super::{
    compare::{Difference, Named, compare},
    diff, git_index, summary,
};
use crate::{
    model::*,
    policy::Discard,
    sandbox::FileTime,
    supervisor::sessions::{RehearsalSandbox, Side},
};

const MAX_INDEX_BYTES: u64 = 64 << 20;

pub struct Examination {
    pub sandbox: Arc<RehearsalSandbox>,
    /// When the rehearsal began, by the clock that stamps files.
    pub began: FileTime,
    pub discard: Discard,
    /// Whether it is complete as far as is known, and whether it then needs no decision if it is harmless.
    pub may_be_kept: bool,
    pub may_pass: bool,
    /// Where the diff goes.
    pub diff: PathBuf,
}

#[derive(Default)]
pub struct Findings {
    pub summary: Vec<FileChange>,
    pub count: usize,
    /// What the agent is told of the changes that are kept, if it has asked.
    pub list: Changes,
    /// Why they cannot be kept.
    pub gap: Option<String>,
    pub has_written: bool,
    pub is_harmless: bool,
}

impl Examination {
    pub fn run(self) -> Result<Findings> {
        let may_pass = self.may_pass && self.may_be_kept;
        let Some(sides) = self.sandbox.sides()? else {
            return Ok(Findings { is_harmless: may_pass, ..Findings::default() });
        };
        let live = &self.sandbox.live;
        let folders = live.spec.folders();
        let is_in_root = |it: &Difference| !folders.iter().any(|(_, folder)| it.path().starts_with(folder));
        let is_cache = |it: &Difference| {
            it.files().all(|(path, node)| self.discard.covers(path.as_ref(), node.is_folder(), live.layout.home()))
        };

        let mut differences = compare(&sides, self.began, self.sandbox.keeps_inodes())?;
        differences.retain(|it| !(is_in_root(it) && is_cache(it)));
        differences.sort_by_cached_key(is_cache);
        let shown: Vec<_> = differences.iter().filter(|it| !it.is_implied).collect();
        let mut findings = Findings { summary: summary::of(&shown), count: shown.len(), ..Findings::default() };
        // A command that only removes caches is meant to do that.
        let only_removes = !differences.is_empty() && differences.iter().all(|it| it.new.is_none());
        if may_pass
            && !only_removes
            && differences.iter().all(is_cache)
            && !differences.iter().any(|it| is_restaged(it, &sides))
        {
            return Ok(Findings { is_harmless: true, ..findings });
        }

        let text = diff::of(&shown, &sides);
        let room = live.account.reserve(text.len() as u64)?;
        fs::write(&self.diff, text).map_err(Error::provider)?;
        room.keep();
        if differences.iter().any(is_in_root) {
            findings.gap = Some("it changed the writable root, whose changes cannot be kept".into());
        } else if self.may_be_kept {
            let differing: HashSet<_> = differences.iter().flat_map(Difference::files).map(|(path, _)| path).collect();
            findings.gap =
                self.sandbox.hold_changes(&sides, |path| differing.contains(path)).err().map(|it| it.message);
        }
        Ok(Findings { list: summary::list(&differences, live.layout.working_dir()), has_written: true, ..findings })
    }
}

/// Whether this is a change to an index, and more than a refresh. One that cannot be understood counts as more.
fn is_restaged(difference: &Difference, [before, after]: &[Side; 2]) -> bool {
    let staged = |file: Option<Named>, side: &Side| {
        let mut bytes = Vec::new();
        side.server.open(file?.0).ok()?.file.take(MAX_INDEX_BYTES).read_to_end(&mut bytes).ok()?;
        git_index::staged_in(&bytes)
    };
    difference.path().ends_with(".git/index")
        && difference.has_new_content
        && staged(difference.old, before).is_none_or(|old| Some(old) != staged(difference.new, after))
}
