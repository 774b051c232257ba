//! Searches files by name and by content. It runs in a file server, so its cost falls on the session's own limits.

use std::{
    fs::File,
    io::{BufRead, BufReader, Read, Write},
    path::Path,
    time::{Duration, Instant},
};

use ignore::{DirEntry, Walk, WalkBuilder, gitignore::GitignoreBuilder};
use regex::bytes::Regex;
use rustix::fs::{MemfdFlags, OFlags};

use super::paths::{Result, open_regular, resolve};
use crate::{
    model::{Digest, FileInfo, FileKind, Search, TOOL_FOLDERS, escape, shorten},
    sandbox::protocol::FileError,
};

const MAX_RESULTS: usize = 256 << 10;
const TIME_LIMIT: Duration = Duration::from_secs(20);
/// The longest line that is matched. The rest of a longer one is skipped.
const MAX_LINE: u64 = 1 << 20;
const SHOWN_OF_LINE: usize = 300;

struct Results {
    text: String,
    deadline: Instant,
}

/// Returns the results as a file in memory, with its description.
pub fn search(top: &str, Search { pattern, glob }: &Search) -> Result<(FileInfo, File)> {
    let unusable = |what: &str, error: &dyn std::fmt::Display| FileError::Invalid(format!("{what}: {error}"));
    let expression = Regex::new(pattern).map_err(|error| unusable("the pattern", &error))?;
    let mut names = GitignoreBuilder::new(".");
    let glob = glob.strip_prefix('.').filter(|rest| rest.starts_with('/')).unwrap_or(glob);
    let names = names.add_line(None, glob).and_then(|it| it.build()).map_err(|error| unusable("the glob", &error))?;
    let is_named = |path: &Path| {
        let relative = path.strip_prefix(top).ok().filter(|it| it.file_name().is_some());
        let relative = relative.unwrap_or(path.file_name().unwrap_or_default().as_ref());
        let matched = names.matched_path_or_any_parents(relative, false);
        matched.is_ignore() || (names.num_ignores() == 0 && matched.is_none())
    };
    resolve(top.as_ref(), OFlags::empty())?;

    // The walk opens each .gitignore itself, and would wait for ever at one that is a FIFO. The alarm ends this process.
    nix::unistd::alarm::set(TIME_LIMIT.as_secs() as u32 + 10);
    let mut results = Results { text: String::new(), deadline: Instant::now() + TIME_LIMIT };
    for entry in walk(top.as_ref()).flatten() {
        if results.is_full() {
            break;
        }
        let is_file = entry.file_type().is_some_and(|kind| kind.is_file());
        match entry.path().to_str().filter(|_| is_file && is_named(entry.path())) {
            Some(path) if pattern.is_empty() => results.text += &format!("{}\n", escape(path)),
            Some(path) => drop(results.add_lines(path, &expression)),
            None => {}
        }
    }
    nix::unistd::alarm::cancel();
    results.into_file(top)
}

fn walk(top: &Path) -> Walk {
    let is_skipped = |entry: &DirEntry| {
        TOOL_FOLDERS.iter().any(|name| entry.file_name() == *name)
            || ["/dev", "/proc", "/sys"].iter().any(|dir| entry.path() == Path::new(dir))
    };
    let mut builder = WalkBuilder::new(top);
    builder.standard_filters(false).git_ignore(true).git_exclude(true).parents(true).require_git(false);
    builder.sort_by_file_name(Ord::cmp).filter_entry(move |entry| !is_skipped(entry)).build()
}

impl Results {
    fn is_full(&self) -> bool {
        self.text.len() >= MAX_RESULTS || Instant::now() > self.deadline
    }

    /// A file that has a NUL near its start is taken to be binary.
    fn add_lines(&mut self, path: &str, expression: &Regex) -> Result<()> {
        let mut content = BufReader::with_capacity(64 << 10, open_regular(path)?);
        if content.fill_buf()?.contains(&0) {
            return Ok(());
        }
        let mut line = Vec::new();
        for number in 1u64.. {
            line.clear();
            if self.is_full() || content.by_ref().take(MAX_LINE).read_until(b'\n', &mut line)? == 0 {
                break;
            }
            if line.pop_if(|last| *last == b'\n').is_none() {
                content.skip_until(b'\n')?;
            }
            line.pop_if(|last| *last == b'\r');
            let text = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line);
            if expression.is_match(text) {
                let shown = String::from_utf8_lossy(text);
                self.text += &format!("{}:{number}:{}\n", escape(path), shorten(&shown, SHOWN_OF_LINE));
            }
        }
        Ok(())
    }

    fn into_file(mut self, path: &str) -> Result<(FileInfo, File)> {
        if self.is_full() {
            self.text += "[The search stopped at its limit. Narrow the path, the glob or the pattern.]\n";
        }
        let mut file = File::from(rustix::fs::memfd_create("results", MemfdFlags::CLOEXEC)?);
        file.write_all(self.text.as_bytes())?;
        let size = self.text.len() as u64;
        let sha256 = Some(Digest::of(self.text.as_bytes()));
        Ok((FileInfo { path: path.into(), kind: FileKind::File, size, sha256, ..FileInfo::default() }, file))
    }
}
