//! Compares the files before a rehearsal with those after it.

use std::{
    collections::{BTreeMap, HashMap},
    ffi::OsString,
    path::Path,
};

use crate::{
    model::{ChangeKind, Result},
    sandbox::{FileTime, Manifest, Node},
    supervisor::sessions::Side,
};

pub type Named<'a> = (&'a OsString, &'a Node);

pub struct Difference<'a> {
    pub kind: ChangeKind,
    /// At least one of the two is present.
    pub old: Option<Named<'a>>,
    pub new: Option<Named<'a>>,
    /// Whether a file's bytes, or a link's target, differ between the two.
    pub has_new_content: bool,
    /// Whether the other names that it has as a hard link differ.
    pub has_new_links: bool,
    /// It has only moved along with its folder.
    pub is_implied: bool,
}

/// One file as it was and as it is, perhaps under another name.
struct Pair<'a> {
    old: Named<'a>,
    new: Named<'a>,
    is_in_renamed_folder: bool,
}

impl<'a> Difference<'a> {
    pub fn files(&self) -> impl Iterator<Item = Named<'a>> + use<'a> {
        self.new.into_iter().chain(self.old)
    }

    pub fn path(&self) -> &'a Path {
        self.files().next().map_or(Path::new(""), |(path, _)| path.as_ref())
    }

    fn created(new: Named<'a>) -> Self {
        Self {
            kind: ChangeKind::Created,
            old: None,
            new: Some(new),
            has_new_content: true,
            has_new_links: false,
            is_implied: false,
        }
    }

    fn removed(old: Named<'a>) -> Self {
        Self {
            kind: ChangeKind::Removed,
            old: Some(old),
            new: None,
            has_new_content: false,
            has_new_links: false,
            is_implied: false,
        }
    }
}

/// The differences by path. A file that was written to since `began` is read, so one with the same bytes has not changed.
pub fn compare(sides: &[Side; 2], began: FileTime, keeps_inodes: bool) -> Result<Vec<Difference<'_>>> {
    let [before, after] = sides;
    let (pairs, mut differences) = pair_up(&before.files, &after.files, keeps_inodes);
    let must_be_read = |Pair { old: (_, old), new: (_, new), .. }: &Pair| {
        let is_untouched = (old.inode, old.changed) == (new.inode, new.changed) && new.changed < began;
        new.is_file() && old.size == new.size && new.size > 0 && !is_untouched
    };
    let (old_paths, new_paths): (Vec<_>, Vec<_>) =
        pairs.iter().filter(|it| must_be_read(it)).map(|it| (it.old.0, it.new.0)).unzip();
    let mut digests = before.server.digests(&old_paths)?.into_iter().zip(after.server.digests(&new_paths)?);
    let [old_names, new_names] = [&before.files, &after.files].map(first_names);

    for pair in pairs {
        let has_other_bytes = must_be_read(&pair) && digests.next().is_none_or(|(old, new)| old != new);
        let Pair { old: old @ (old_path, was), new: new @ (path, is), is_in_renamed_folder } = pair;
        let has_new_content = has_other_bytes || (was.size, &was.link_target) != (is.size, &is.link_target);
        let has_new_links = !is.is_folder()
            && (was.links != is.links || (old_path == path && old_names.get(&was.inode) != new_names.get(&is.inode)));
        let change = match () {
            _ if has_new_content || has_new_links => Some(ChangeKind::Changed),
            _ if (was.mode, was.owner, was.attributes) != (is.mode, is.owner, is.attributes) => Some(ChangeKind::Mode),
            _ => (!is.is_folder() && was.modified != is.modified).then_some(ChangeKind::Touched),
        };
        let is_implied = is_in_renamed_folder && change.is_none();
        match if old_path == path { change } else { Some(ChangeKind::Renamed) } {
            // The two only looked alike.
            Some(ChangeKind::Renamed) if has_new_content && !keeps_inodes && !is_in_renamed_folder => {
                differences.extend([Difference::removed(old), Difference::created(new)]);
            }
            Some(kind) => differences.push(Difference {
                kind,
                old: Some(old),
                new: Some(new),
                has_new_content,
                has_new_links,
                is_implied,
            }),
            None => {}
        }
    }
    differences.sort_by_key(|it| (it.path(), it.new.is_some()));
    Ok(differences)
}

/// The first name of each file that has several, by its inode.
fn first_names(files: &Manifest) -> HashMap<u64, &OsString> {
    let linked = files.iter().rev().filter(|(_, node)| node.links > 1 && !node.is_folder());
    linked.map(|(path, node)| (node.inode, path)).collect()
}

/// Returns the files that are on both sides, and those that were created or removed. A renamed file is known by its inode
/// or, in a copy, by its size and time.
fn pair_up<'a>(before: &'a Manifest, after: &'a Manifest, keeps_inodes: bool) -> (Vec<Pair<'a>>, Vec<Difference<'a>>) {
    let counterpart = |side: &'a Manifest, path: &OsString, node: &Node| {
        side.get_key_value(path).filter(|(_, it)| it.kind() == node.kind())
    };
    let mark_of = |node: &Node| {
        let kind = node.mode & libc::S_IFMT;
        if keeps_inodes { (kind, node.inode, (0, 0)) } else { (kind, node.size, node.modified) }
    };
    let mut gone: BTreeMap<_, _> =
        before.iter().filter(|(path, node)| counterpart(after, path, node).is_none()).collect();
    let mut gone_by_mark = HashMap::<_, Vec<_>>::new();
    gone.iter().rev().for_each(|(path, node)| gone_by_mark.entry(mark_of(node)).or_default().push(*path));

    let (mut pairs, mut unpaired) = (Vec::new(), Vec::new());
    let mut renamed_folders = HashMap::<&Path, &Path>::new();
    for new @ (path, node) in after {
        if let Some(old) = counterpart(before, path, node) {
            pairs.push(Pair { old, new, is_in_renamed_folder: false });
            continue;
        }
        let path = Path::new(path);
        let beside = || Some(renamed_folders.get(path.parent()?)?.join(path.file_name()?).into_os_string());
        let with_folder =
            beside().and_then(|old| counterpart(before, &old, node)).and_then(|(old, _)| gone.remove_entry(old));
        let candidates = gone_by_mark.entry(mark_of(node)).or_default();
        match with_folder.or_else(|| std::iter::from_fn(|| candidates.pop()).find_map(|old| gone.remove_entry(old))) {
            Some(old) => {
                renamed_folders.extend(node.is_folder().then_some((path, Path::new(old.0))));
                pairs.push(Pair { old, new, is_in_renamed_folder: with_folder.is_some() });
            }
            None => unpaired.push(Difference::created(new)),
        }
    }
    unpaired.extend(gone.into_iter().map(Difference::removed));
    (pairs, unpaired)
}
