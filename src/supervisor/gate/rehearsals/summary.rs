//! Puts a rehearsal's changes into words, and sums them up by folder where they are many.

use std::{
    collections::BTreeMap,
    ffi::OsStr,
    path::{Path, PathBuf},
    str::Utf8Chunk,
};

use rustix::fs::FileType;

use super::compare::Difference;
use crate::{model::*, policy::masking::mask_for_review, sandbox::Node};

const MAX_LINES: usize = 40;
/// A folder with no more changes than this keeps a line for each, if there is room.
const FEW: usize = 8;
/// No sum is for a folder deeper than this.
const DEEPEST: usize = 8;
const MAX_TEXT_BYTES: usize = 1024;
const MAX_LISTED: usize = 1000;
const MAX_LISTED_BYTES: usize = 128 << 10;

/// Every change is in one of the lines.
pub fn of(differences: &[&Difference]) -> Vec<FileChange> {
    if differences.len() <= MAX_LINES {
        return differences.iter().map(|it| describe(it)).collect();
    }
    let by_depth = (0..=DEEPEST).rev().flat_map(|depth| [FEW, 1].map(|few| (depth, few)));
    let mut summaries = by_depth.map(|(depth, few)| (by_folder(differences, depth), few));
    let lines = |group: &Vec<_>, few| if group.len() <= few { group.len() } else { 1 };
    let fitting =
        summaries.find(|(groups, few)| groups.values().map(|group| lines(group, *few)).sum::<usize>() <= MAX_LINES);
    let (groups, few) = fitting.unwrap_or_default();
    let in_lines = |(folder, group): (PathBuf, Vec<&Difference>)| match group.len() <= few {
        true => group.into_iter().map(describe).collect(),
        false => vec![sum(&folder, &group)],
    };
    groups.into_iter().flat_map(in_lines).collect()
}

/// What a review says of a rehearsal that failed, so that it does not read as no change.
pub fn unknown() -> Vec<FileChange> {
    vec![FileChange { kind: ChangeKind::Many, path: "/".into(), detail: "UNKNOWN: they could not be listed".into() }]
}

fn by_folder<'a, 'b>(differences: &[&'a Difference<'b>], depth: usize) -> BTreeMap<PathBuf, Vec<&'a Difference<'b>>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for difference in differences {
        let is_folder = difference.files().all(|(_, node)| node.is_folder());
        let folder = difference.path().ancestors().nth(usize::from(!is_folder)).unwrap_or(difference.path());
        groups.entry(folder.iter().take(1 + depth).collect()).or_default().push(*difference);
    }
    groups
}

fn sum(folder: &Path, group: &[&Difference]) -> FileChange {
    let mut counts = BTreeMap::<_, usize>::new();
    group.iter().for_each(|it| *counts.entry(it.kind).or_default() += 1);
    let word = |kind| if kind == ChangeKind::Mode { "with a new mode".into() } else { ChangeKind::to_string(&kind) };
    let counts: Vec<_> = counts.into_iter().map(|(kind, count)| format!("{count} {}", word(kind))).collect();
    FileChange { kind: ChangeKind::Many, path: shown(folder), detail: counts.join(", ") }
}

pub fn describe(difference: &Difference) -> FileChange {
    let remarks = match (difference.old, difference.new) {
        (Some((old_path, was)), Some((path, is))) => vec![
            (old_path != path).then(|| format!("from {}", shown(old_path))),
            difference.has_new_content.then(|| format!("{}, was {}", what_it_is(is), what_it_is(was))),
            difference.has_new_links.then(|| format!("other hard links ({}, was {})", is.links, was.links)),
            (was.mode != is.mode).then(|| format!("mode {:o}, was {:o}", is.mode & 0o7777, was.mode & 0o7777)),
            (was.owner != is.owner).then(|| format!("owner {}:{}", is.owner.0, is.owner.1)),
            (was.attributes != is.attributes).then(|| "other extended attributes".into()),
        ],
        (None, Some((_, is))) => {
            let usual = if is.is_folder() { 0o755 } else { 0o644 };
            vec![
                Some(what_it_is(is)),
                (is.link_target.is_none() && is.mode & 0o7777 != usual).then(|| format!("mode {:o}", is.mode & 0o7777)),
                (is.links > 1 && !is.is_folder()).then(|| format!("one file under {} names", is.links)),
                is.attributes.map(|_| "with extended attributes".into()),
            ]
        }
        (old, None) => vec![old.map(|(_, was)| what_it_is(was))],
    };
    let detail = remarks.into_iter().flatten().collect::<Vec<_>>().join("; ");
    FileChange { kind: difference.kind, path: shown(difference.path()), detail }
}

fn what_it_is(node: &Node) -> String {
    match (node.kind(), &node.link_target) {
        (_, Some(target)) => format!("link to {}", shown(target)),
        (FileType::RegularFile, _) => Size(node.size).to_string(),
        (FileType::Directory, _) => "folder".into(),
        (FileType::Fifo, _) => "FIFO".into(),
        _ => "socket".into(),
    }
}

fn shown(path: impl AsRef<OsStr>) -> String {
    let spelled = |chunk: Utf8Chunk| format!("{}{}", chunk.valid(), chunk.invalid().escape_ascii());
    let text: String = path.as_ref().as_encoded_bytes().utf8_chunks().map(spelled).collect();
    shorten(&mask_for_review(&text), MAX_TEXT_BYTES).into_owned()
}

/// The changes as a command's `list_changes` gives them: no folders, and a rename as a removal and a creation.
pub fn list(differences: &[Difference], working_dir: &str) -> Changes {
    let mut list = Changes::default();
    let (mut count, mut bytes) = (0, 0);
    for difference in differences {
        let Changes { created, changed, removed, incomplete } = &mut list;
        let entries = match difference.kind {
            ChangeKind::Changed | ChangeKind::Mode | ChangeKind::Touched => vec![(changed, difference.new)],
            _ => vec![(created, difference.new), (removed, difference.old)],
        };
        for (paths, file) in entries {
            let is_listed = |path: &&std::ffi::OsString| {
                [WORKSPACE, working_dir].iter().any(|top| Path::new(path).starts_with(top))
            };
            let Some(path) = file.filter(|(_, node)| !node.is_folder()).map(|(path, _)| path).filter(is_listed) else {
                continue;
            };
            (count, bytes) = (count + 1, bytes + path.len());
            *incomplete = count > MAX_LISTED || bytes > MAX_LISTED_BYTES;
            paths.extend((!*incomplete).then(|| path.to_string_lossy().into_owned()));
        }
    }
    list
}
