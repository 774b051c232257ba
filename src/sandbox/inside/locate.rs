//! Works out where a path really leads, before anything is written there.
//!
//! The kernel cannot say, since the folders and links of an upload's later paths may come with its earlier ones.

use std::{
    collections::HashMap,
    ffi::OsString,
    fs,
    io::ErrorKind,
    path::{Path, PathBuf},
};

use rustix::io::Errno;

use crate::{
    model::{FileKind, MAX_PATH_BYTES},
    sandbox::protocol::{FileError, Placement},
};

/// The most symbolic links followed in one path, as in Linux.
const MAX_LINKS: usize = 40;

/// Resolves paths against the file tree as it will be once the files located so far are in place.
#[derive(Default)]
pub struct Locator {
    nodes: HashMap<PathBuf, Node>,
}

#[derive(Clone)]
enum Node {
    Directory,
    Link(PathBuf),
    Other,
}

/// One name of a path that is still to be followed.
struct Step {
    name: OsString,
    /// Whether the name comes from a link's target. No folder is made for such a name.
    is_from_link: bool,
}

impl Locator {
    /// Resolves a path to one with no link and no `..` in it. A final link is followed only on request, or when
    /// placing a folder.
    pub fn locate(
        &mut self,
        Placement { path, kind, link_target, follows_link }: &Placement,
    ) -> Result<String, FileError> {
        if *kind != FileKind::Directory && Path::new(path).file_name().is_none() {
            return Err(if *kind == FileKind::Missing { Errno::INVAL } else { Errno::ISDIR }.into());
        }
        let place = self.follow(path.as_ref(), *kind, *follows_link)?;
        let node = match (kind, link_target) {
            (FileKind::Missing, _) => None,
            (FileKind::Directory, _) => Some(Node::Directory),
            (_, Some(target)) => Some(Node::Link(target.into())),
            (_, None) => Some(Node::Other),
        };
        self.nodes.extend(node.map(|node| (place.clone(), node)));
        match place.into_os_string().into_string() {
            Ok(place) if place.len() <= MAX_PATH_BYTES => Ok(place),
            _ => Err(FileError::Unnameable),
        }
    }

    fn follow(&mut self, path: &Path, kind: FileKind, follows_link: bool) -> Result<PathBuf, FileError> {
        let mut place = PathBuf::new();
        let mut links = 0;
        let mut steps = steps_of(path, false);
        while let Some(Step { name, is_from_link }) = steps.pop() {
            if name == ".." {
                place.pop();
                continue;
            }
            place.push(name);
            // Refuse /proc, which would describe this process, and whose links lead to the descriptors that it holds.
            if place.starts_with("/proc") {
                return Err(Errno::ACCESS.into());
            }
            let is_last = steps.is_empty() && kind != FileKind::Directory;
            if is_last && !(follows_link && matches!(self.node_at(&place)?, Some(Node::Link(_)))) {
                break;
            }
            match self.node_at(&place)? {
                Some(Node::Directory) => {}
                Some(Node::Other) => return Err(Errno::NOTDIR.into()),
                Some(Node::Link(_)) if links == MAX_LINKS => return Err(Errno::LOOP.into()),
                Some(Node::Link(target)) => {
                    links += 1;
                    place.pop();
                    steps.extend(steps_of(&target, true));
                }
                None if is_from_link || steps.iter().any(|step| step.name == "..") => return Err(Errno::NOENT.into()),
                None if kind == FileKind::Missing => {}
                None => drop(self.nodes.insert(place.clone(), Node::Directory)),
            }
        }
        Ok(place)
    }

    fn node_at(&mut self, place: &Path) -> Result<Option<Node>, FileError> {
        if let Some(node) = self.nodes.get(place) {
            return Ok(Some(node.clone()));
        }
        let node = match fs::symlink_metadata(place) {
            Ok(found) if found.is_dir() => Node::Directory,
            Ok(found) if found.is_symlink() => Node::Link(fs::read_link(place)?),
            Ok(_) => Node::Other,
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            Err(error) => return Err(error.into()),
        };
        self.nodes.insert(place.to_owned(), node.clone());
        Ok(Some(node))
    }
}

/// A path's components as a stack, last first. An absolute path begins with `/`, which replaces all before it.
fn steps_of(path: &Path, is_from_link: bool) -> Vec<Step> {
    let names = path.iter().rev().filter(|name| *name != ".");
    names.map(|name| Step { name: name.to_owned(), is_from_link }).collect()
}
